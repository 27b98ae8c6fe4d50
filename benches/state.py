#!/usr/bin/env python3
"""Measure state that is larger than memory, and restarts, with the default budget of 1 GiB.

    state.py [keys] [join] [self-join] [--runs 1] [--folder target/bench]

keys       200 million keys are loaded, and take 20 million uniform and 20 million skewed updates; then restarts
join       the join and sum of stages.py on 50 million rows, what 1,000 changes cost, and restarts
self-join  20,000 rows joined to themselves on four values, within 256 MiB

A restart commits ten changes: as it was, and then from MinIO with an empty `state_dir` and three workers. The last
comes after a kill, and has 1,000 changes to replay.
SCALE=0.1 makes the first two a tenth as large. It needs a release build and 30 GB of disk, and prints one JSON line
for each benchmark.
"""

import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import stages
from harness import SERVERS, Figures, duckdb_rows, in_turn, lakerace, main, measure, quoted, running

SCALE = float(os.environ.get("SCALE", 1))
KEYS, UPDATES, ROWS = (int(count * SCALE) for count in (200e6, 20e6, 50e6))
# Their index fits in memory.
FEW_KEYS = KEYS // 20
HOT_KEYS = KEYS // 100
LEASE_SECONDS = 5
UPLOAD = """import json, pathlib, pyarrow.fs, sys
lake, options = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])
keys = {"access_key": options["aws_access_key_id"], "secret_key": options["aws_secret_access_key"]}
s3 = pyarrow.fs.S3FileSystem(endpoint_override=options["aws_endpoint"], region=options["aws_region"], **keys)
for path in filter(pathlib.Path.is_file, list(lake.rglob("*"))):
    if path.name != "lock":
        with path.open("rb") as source, s3.open_output_stream(f"lake/{path.relative_to(lake)}", None) as target:
            target.upload(source)
    path.unlink()"""


def generate(path: Path, query: str) -> None:
    duckdb_rows(f"COPY ({query}) TO {quoted(path)} (COMPRESSION zstd)")


def restarts(pipeline: Path, last_table: str, change: Callable[[int, int], None]) -> dict[str, Figures]:
    """From the start of the process until the last table has committed the changes."""

    def restart(changes: int, *flags: str, is_killed: bool = False) -> Figures:
        change(next(numbers), changes)
        shutil.rmtree(home / "empty", ignore_errors=True)
        os.sync()
        start = time.time()
        with running(pipeline, "--set=checkpoint.interval=1ms", *flags) as job:
            job.wait_for(f"{last_table}: committed")
            if job.count("no longer fits") or job.count("computed its query in"):
                sys.exit("".join(job.lines))
            figures = {"seconds": time.time() - start, "cpu_seconds": job.cpu_seconds(), "peak_mib": job.mib("VmHWM")}
            if is_killed:
                job.process.kill()
                time.sleep(LEASE_SECONDS)
            return figures

    numbers, home = itertools.count(), pipeline.parent
    results = in_turn(3, {"restart": lambda: restart(10)})
    facts = json.loads(measure(*SERVERS, "start", "s3", home / "s3")[0])
    try:
        measure(sys.executable, "-c", UPLOAD, home / "lake", json.dumps(facts["storage"]))
        runtime = {"state_dir": "empty", "lease": f"{LEASE_SECONDS}s"}
        remote = {"warehouse": facts["url"], "storage": facts["storage"], "runtime": runtime}
        pipeline.write_text(json.dumps(json.loads(pipeline.read_text()) | remote))
        results["from MinIO"] = restart(10, "--workers=3")
        results["from MinIO, 1,000 changes"] = restart(1000, is_killed=True)
        return results | {"from MinIO, after a kill": restart(10, "--workers=3")}
    finally:
        subprocess.run([*SERVERS, "stop", home / "s3"], check=True)
        shutil.rmtree(home)


def keyed_table(home: Path) -> Path:
    shutil.rmtree(home, ignore_errors=True)
    (home / "rows").mkdir(parents=True)
    source = {"type": "files", "path": "rows", "format": "parquet"}
    table = {"from": "rows", "key": ["id"], "ordering": "v"}
    pipeline = home / "pipeline.yaml"
    pipeline.write_text(json.dumps({"warehouse": "lake", "sources": {"rows": source}, "tables": {"t": table}}))
    return pipeline


def add_changes(home: Path, phase: str, keys: int) -> int:
    """Returns how many they are. Nine in ten of the skewed updates go to the hot keys, which are spread over all."""
    hot = f"hash(range, 2) % {HOT_KEYS} * {keys // HOT_KEYS}"
    skewed = f"CASE WHEN range % 10 = 0 THEN hash(range, 2) % {keys} ELSE {hot} END"
    number, key = {"load": (0, "range"), "uniform": (1, f"hash(range) % {keys}"), "skewed": (2, skewed)}[phase]
    rows = keys if phase == "load" else UPDATES
    generate(home / f"rows/{number}.parquet", f"SELECT ({key})::bigint AS id, {number}::bigint AS v FROM range({rows})")
    os.sync()
    return rows


def skewed_in_memory(home: Path) -> float:
    """The updates a second of a job that has loaded the keys itself, and so has them all in memory."""
    seconds = []
    for phases in (["load"], ["load", "skewed"]):
        pipeline = keyed_table(home)
        for phase in phases:
            add_changes(home, phase, FEW_KEYS)
        seconds.append(lakerace("run", pipeline, "--once")[1]["seconds"])
    return UPDATES / (seconds[1] - seconds[0])


def keys(folder: Path, runs: int) -> dict[str, object]:
    home = folder / "state-keys"
    results: dict[str, object] = {"skewed_in_memory_per_s": round(skewed_in_memory(home))}
    pipeline = keyed_table(home)
    for phase in ("load", "uniform", "skewed"):
        rows = add_changes(home, phase, KEYS)
        figures = lakerace("run", pipeline, "--once")[1]
        results[phase] = figures | {"per_s": round(rows / figures["seconds"])}
        print(results, file=sys.stderr)
    updated = f"SELECT max(v) AS v FROM read_parquet({quoted(home / 'rows/[12].parquet')}) GROUP BY id"
    total = duckdb_rows(f"SELECT sum(v)::bigint FROM ({updated})")[0][0]
    found = lakerace("sql", "SELECT count(*), sum(v) FROM t", "--warehouse", home / "lake", "--format=csv")[0]
    if found.splitlines()[1] != f"{KEYS},{total}":
        sys.exit(f"{home}/lake/t is wrong")

    def change(number: int, count: int) -> None:
        query = f"SELECT (hash(range, {number}) % {KEYS})::bigint AS id, 9::bigint AS v FROM range({count})"
        generate(home / f"rows/3-{number}.parquet", query)

    return results | restarts(pipeline, "t", change)


def join(folder: Path, runs: int) -> dict[str, object]:
    home, rng, costs = folder / "state-join", random.Random(1), []
    schema = stages.COLUMNS | {"updated_at": "bigint"}
    pipeline = stages.prepare(home, {"format": "json", "schema": schema}, {}, checkpoint={"interval": "1ms"})
    stages.write_orders(home, ROWS)
    os.sync()
    first = lakerace("run", pipeline, "--once", "--set=checkpoint.interval=10s")[1]
    print("first run", first, file=sys.stderr)

    def change(name: str, count: int) -> None:
        (home / "next").write_text("".join(stages.order(rng, ROWS) for _ in range(count)))
        (home / "next").rename(home / f"rows/{name}")

    with running(pipeline) as job:
        job.wait_for("dws: computed")
        time.sleep(3)
        for number in range(1, 40 * runs + 1):
            start = time.time()
            change(f"1-{number:04}", 1000)
            job.wait_for("dws: committed", number)
            costs.append(time.time() - start)
        changes = {"mean": statistics.mean(costs), "most": max(costs), "peak_mib": job.mib("VmHWM")}
    stages.check(home)
    verify = lakerace("verify", pipeline, "--table", "dws")[1]
    restarted = restarts(pipeline, "dws", lambda number, count: change(f"2-{number}", count))
    return {"first run": first, "1,000 changes": changes, "verify": verify, **restarted}


def self_join(folder: Path, runs: int) -> dict[str, object]:
    home = folder / "state-self-join"

    def run() -> Figures:
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir(parents=True)
        generate(home / "rows.parquet", "SELECT range AS id, range % 4 AS k FROM range(20000)")
        tables = {
            "t": {"from": "rows", "key": ["id"]},
            "pairs": {"sql": "SELECT a.id AS a, b.id AS b FROM t a JOIN t b ON a.k = b.k"},
        }
        sources = {"rows": {"type": "files", "path": "rows.parquet", "format": "parquet"}}
        top = {"warehouse": "lake", "runtime": {"memory": "256MiB"}}
        (home / "pipeline.yaml").write_text(json.dumps(top | {"sources": sources, "tables": tables}))
        figures = lakerace("run", home / "pipeline.yaml", "--once")[1]
        query = "SELECT count(*), sum(a * b) FROM pairs"
        found = lakerace("sql", query, "--warehouse", home / "lake", "--format=csv")[0].splitlines()[1]
        if found != f"{4 * 5000**2},{sum(sum(range(k, 20000, 4)) ** 2 for k in range(4))}":
            sys.exit(f"{home}/lake/pairs is wrong")
        shutil.rmtree(home)
        return figures

    return {**in_turn(runs, {"lakerace": run})}


if __name__ == "__main__":
    main({"keys": keys, "join": join, "self-join": self_join}, __doc__, runs=1)
