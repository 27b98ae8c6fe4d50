#!/usr/bin/env python3
"""Measure what an Iceberg view costs, and check it with DuckDB.

    publishing.py [BENCHMARK...] [--runs 3] [--folder target/bench]

rate    40 million `orders` events with 5 s checkpoints, without a view and with one that is published every 10 s
groups  a commit to one file group of a table that has 1,000
growth  the view's files over 2,000 publications

Each prints one JSON line. `rate` needs 30 GB of disk.
"""

import json
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from harness import BINARY, HERE, Figures, Job, duckdb_rows, in_turn, main, measure, quoted, running

EVENTS, KEYS = 40_000_000, 15_000_000
GROUPS, PUBLICATIONS = 1000, 2000
VIEW, STATE = ".hoodie/iceberg", ".hoodie/.aux/lakerace/iceberg"


def view_rows(table: Path, columns: str) -> list[list[int]]:
    script = "from duckdb_extensions import import_extension as get; get('avro'); get('iceberg')"
    subprocess.run([sys.executable, "-c", script], check=True)
    return duckdb_rows(f"LOAD avro; LOAD iceberg; SELECT {columns} FROM iceberg_scan({quoted(table / VIEW)}) t")


def files_in(folder: Path) -> Figures:
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    return {"files": len(sizes), "kib": round(sum(sizes) / 1024)}


def version(table: Path) -> int:
    hint = table / VIEW / "metadata/version-hint.text"
    return int(hint.read_text()) if hint.exists() else 0


def rate(folder: Path, runs: int) -> dict[str, object]:
    source = folder / "orders-large"
    if not (source / "pipeline.yaml").exists():
        shutil.rmtree(source, ignore_errors=True)
        measure(sys.executable, HERE / "workload.py", source, f"--events={EVENTS}", f"--keys={KEYS}")
    table, digest = source / "lake/orders", "count(*), sum(hash(t))"
    expected = duckdb_rows(f"SELECT {digest} FROM read_parquet({quoted(source / 'expected.parquet')}) t")

    def load(publish: str) -> Figures:
        shutil.rmtree(source / "lake", ignore_errors=True)
        settings = ["--set=runtime.memory=2GiB", f"--set=publish=[{publish}]"]
        _, figures = measure(BINARY, "--quiet", "run", source / "pipeline.yaml", "--once", *settings)
        if publish and view_rows(table, digest) != expected:
            sys.exit(f"the view of {table} is wrong")
        view = {"publications": version(table), "view_mib": files_in(table / VIEW)["kib"] / 1024}
        return figures | view | {"events_per_s": EVENTS / figures["seconds"]}

    results = in_turn(runs, {"without": partial(load, ""), "with": partial(load, "{format: iceberg, interval: 10s}")})
    return {**results, "cost": round(1 - results["with"]["events_per_s"] / results["without"]["events_per_s"], 3)}


class Feed:
    """A table with one file group in each partition, whose every commit is published at once."""

    def __init__(self, folder: Path, groups: int) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self.log, self.pipeline, self.table = folder / "log", folder / "pipeline.yaml", folder / "lake/t"
        self.groups = groups
        source = {"type": "files", "path": "log", "format": "json", "check_interval": "5ms"}
        pipeline = {
            "warehouse": "lake",
            "checkpoint": {"interval": "10ms"},
            "runtime": {"workers": 1},
            "publish": [{"format": "iceberg", "interval": "1ms"}],
            "sources": {"log": source | {"schema": {"id": "int", "p": "int", "v": "int"}}},
            "tables": {"t": {"from": "log", "key": ["id"], "partition_by": ["p"], "cleaning": {"retain_commits": 10}}},
        }
        self.pipeline.write_text(json.dumps(pipeline))
        self.log.write_text("".join(self.record(key, 0) for key in range(groups * 1000)))
        measure(BINARY, "--quiet", "run", self.pipeline, "--once")

    def record(self, key: int, value: int) -> str:
        return json.dumps({"id": key, "p": key % self.groups, "v": value}) + "\n"

    def change(self, job: Job, key: int) -> float:
        """Sets a row to 1, and returns the seconds from its commit to the next publication."""
        commits = job.count("committed")
        with self.log.open("a") as log:
            log.write(self.record(key, 1))
        job.wait_for("committed", commits + 1)
        said = next(at for at in reversed(range(len(job.lines))) if "committed" in job.lines[at])
        instant = job.lines[said].partition("committed ")[2][:17]
        while self.last_instant() < instant:
            time.sleep(0.001)
        return time.time() - job.heard_at[said]

    def last_instant(self) -> str:
        metadata = json.loads((self.table / VIEW / f"metadata/v{version(self.table)}.metadata.json").read_text())
        return metadata["snapshots"][-1]["summary"]["hudi.instant"]

    def check(self, changes: int) -> None:
        if view_rows(self.table, "count(*), sum(v)") != [[self.groups * 1000, changes]]:
            sys.exit(f"the view of {self.table} is wrong")


def groups(folder: Path, _runs: int) -> dict[str, object]:
    """The job would fail if it read another group, since their files are hidden from it."""
    feed = Feed(folder / "publishing", GROUPS)
    with running(feed.pipeline) as job:
        feed.change(job, 0)
        others = [path for path in feed.table.glob("p=*") if path.name != "p=0"]
        for path in others:
            path.rename(f"{path}.hidden")
        seconds = [feed.change(job, number * GROUPS) for number in range(1, 21)]
        for path in others:
            Path(f"{path}.hidden").rename(path)
    feed.check(21)
    return {"milliseconds": round(statistics.median(seconds) * 1000, 1), "warnings": job.count("warning")}


def growth(folder: Path, _runs: int) -> dict[str, object]:
    feed, sizes = Feed(folder / "publishing", 8), {}
    with running(feed.pipeline) as job:
        for number in range(1, PUBLICATIONS + 1):
            feed.change(job, number)
            if number in (100, PUBLICATIONS // 2, PUBLICATIONS):
                time.sleep(1)
                parts = {"metadata": f"{VIEW}/metadata", "data": f"{VIEW}/data", "state": STATE}
                sizes[str(number)] = {name: files_in(feed.table / path) for name, path in parts.items()}
    feed.check(PUBLICATIONS)
    return {**sizes, "versions": version(feed.table)}


if __name__ == "__main__":
    main({"rate": rate, "groups": groups, "growth": growth}, __doc__)
