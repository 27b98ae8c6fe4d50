"""The benchmarks of run.py about a job that keeps running: its freshness, idling, start and standby."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

from harness import (
    SERVERS,
    Figures,
    Job,
    check_table,
    commits,
    in_turn,
    lakerace,
    pause_until,
    running,
    visible_at,
    warm,
)
from shapes import ORDERS

RATE = 100_000
WRITES_A_SECOND = 100
KEYS = 20_000_000


def idle_percent(job: Job, seconds: float = 10) -> float:
    """Of one core."""
    time.sleep(2)
    before = job.cpu_seconds()
    time.sleep(seconds)
    return (job.cpu_seconds() - before) / seconds * 100


def pieces(source: Path) -> list[tuple[BinaryIO, int, int]]:
    """The log in whole lines, with about as many in each piece as one write has: a lane, a start and a length."""
    lanes = sorted((source / "changes").iterdir())
    size = sum(lane.stat().st_size for lane in lanes) // ORDERS.events * RATE // WRITES_A_SECOND
    found: list[tuple[BinaryIO, int, int]] = []
    for lane in lanes:
        file, start = lane.open("rb"), 0
        while start < lane.stat().st_size:
            end = min(file.seek(start + size) + len(file.readline()), lane.stat().st_size)
            found.append((file, start, end - start))
            start = end
    return found


def freshness(folder: Path, runs: int) -> dict[str, object]:
    source, home = ORDERS.made_in(folder), folder / "freshness"
    settings = [f"warehouse={home}", "checkpoint.interval=1s"]
    # Delays are read from the timeline, so nothing may be archived.
    flags = [f"--set={setting}" for setting in [*settings, "tables.orders.cleaning.retain_commits=1000"]]

    def measure() -> Figures:
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir()
        warm(source / "changes")
        table, texts, written = home / "orders", pieces(source), []
        # In memory, as a real source does not fill the lake's disk queue.
        with (
            tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="log", buffering=0) as log,
            running(source / "pipeline.yaml", *flags, f"--set=sources.changes.path={log.name}") as job,
        ):
            time.sleep(1)
            start = time.time()
            for number, (lane, offset, length) in enumerate(texts, 1):
                pause_until(start + number / len(texts) * ORDERS.events / RATE)
                os.sendfile(log.fileno(), lane.fileno(), offset, length)
                written.append((start + number / len(texts) * ORDERS.events / RATE, log.tell()))
            figures = {"cpu_seconds": job.cpu_seconds(), "peak_mib": job.mib("VmHWM")}
            figures |= {"idle_percent": idle_percent(job), "compactions": job.count("compacted")}
        check_table(table, source / "expected.parquet")
        arrived = [
            (visible_at(table, completed), sum(file["read"] for file in positions["changes"]["files"].values()))
            for completed, positions in commits(table).items()
        ]
        waited = [next(at for at, has in arrived if has >= size) - since for since, size in written]
        p99 = statistics.quantiles(waited, n=100)[98]
        return figures | {"median": statistics.median(waited), "p99": p99, "most": max(waited)}

    return {**in_turn(runs, {"lakerace": measure})}


def bootstrap(folder: Path, runs: int) -> dict[str, object]:
    def restart(keys: int) -> Path:
        home = folder / f"keys-{keys}"
        shutil.rmtree(home, ignore_errors=True)
        (home / "rows").mkdir(parents=True)
        source = {"type": "files", "path": "rows", "format": "parquet"}
        table = {"from": "rows", "key": ["id"], "ordering": "v", "partition_by": ["p"]}
        pipeline = home / "pipeline.yaml"
        pipeline.write_text(json.dumps({"warehouse": ".", "sources": {"rows": source}, "tables": {"t": table}}))
        query = f"SELECT value * 7919 % {keys} AS id, value % 8 AS p, value AS v FROM range({keys})"
        lakerace("sql", query, "--warehouse", home, "--output", home / "rows/1.parquet")
        lakerace("run", pipeline, "--once")
        lakerace("compact", home / "t")
        return pipeline

    large, small = restart(KEYS), restart(100)

    def rebuild(pipeline: Path) -> Figures:
        shutil.rmtree(pipeline.parent / "t/.hoodie/.aux/lakerace/state", ignore_errors=True)
        return lakerace("run", pipeline, "--once", "--set=runtime.memory=2GiB")[1]

    results = in_turn(runs, {"20 million": lambda: rebuild(large), "100": lambda: rebuild(small)})
    # Stale changes to stored keys are dropped only if the index has those.
    query = f"SELECT value AS id, value % 8 AS p, CAST(-1 AS bigint) AS v FROM range(0, {KEYS}, 1000)"
    lakerace("sql", query, "--warehouse", large.parent, "--output", large.parent / "rows/2.parquet")
    lakerace("run", large, "--once")
    found = lakerace("sql", "SELECT count(*), min(v) FROM t", "--warehouse", large.parent, "--format=csv")[0]
    if found.splitlines()[1] != f"{KEYS},0":
        sys.exit(f"{large.parent / 't'} is wrong")
    many, few = results.values()
    bytes_a_key = (many["peak_mib"] - few["peak_mib"]) * 2**20 / KEYS
    return {**results, "keys_per_s": round(KEYS / many["seconds"]), "peak_bytes_a_key": round(bytes_a_key, 1)}


def standby(folder: Path, runs: int) -> dict[str, object]:
    home = Path(tempfile.mkdtemp(dir=folder))
    store = json.loads(subprocess.check_output([*SERVERS, "start", "s3", home / "s3"]))
    tables = {
        "{table}": {"from": "shop"},
        "sums": {"sql": "SELECT region, sum(amount) AS a FROM orders GROUP BY 1"},
    }
    top = {"checkpoint": {"interval": "1s"}, "sources": {"shop": {"type": "datagen", "rate": 10_000}}, "tables": tables}

    def take_over(place: dict[str, object]) -> Figures:
        """From SIGTERM until the standby has the tables, and until it has committed a checkpoint of one second."""
        (pipeline := home / "pipeline.yaml").write_text(json.dumps(top | place))
        with running(pipeline) as first:
            first.wait_for("sums: committed", 2)
            with running(pipeline, "--standby") as second:
                second.wait_for("standing by")
                first.wait_for("sums: committed", first.count("sums: committed") + 2)
                start = time.time()
                first.process.terminate()
                second.wait_for("taking over")
                figures = {"takeover_seconds": time.time() - start}
                second.wait_for("orders: committed")
                return figures | {"first_commit_seconds": time.time() - start}

    on_s3 = {"warehouse": store["url"], "storage": store["storage"]}
    try:
        return {**in_turn(runs, {"folder": lambda: take_over({"warehouse": "lake"}), "s3": lambda: take_over(on_s3)})}
    finally:
        subprocess.run([*SERVERS, "stop", home / "s3"], check=True)
        shutil.rmtree(home)
