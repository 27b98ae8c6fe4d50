#!/usr/bin/env python3
"""Measure how lakerace behaves as tables grow.

    scale.py [requests] [history] [--runs 3] [--folder target/bench]

requests  the S3 requests of one commit, on a new table and on one with many files and a long history
history   what a commit of 1,000 updates costs on 1 and on 10 million rows, with and without `history`

It needs a release build. Each benchmark prints one JSON line.
"""

import json
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import HERE, SERVERS, Figures, in_turn, lakerace, main, running

INTEROP = HERE.parent / "tests/interop"
sys.path.append(str(INTEROP))
from relay import Relay  # noqa: E402


def requests(folder: Path, runs: int) -> dict[str, object]:
    home = folder / "requests"
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    facts = json.loads(subprocess.run([*SERVERS, "start", "s3", home / "s3"], check=True, capture_output=True).stdout)

    def measure(name: str, partitions: int, history: int) -> dict[str, object]:
        def append(*keys: int) -> None:
            with (home / name).open("a") as file:
                file.writelines(json.dumps({"id": key, "p": key, "v": 1}) + "\n" for key in keys)

        schema = {"id": "int", "p": "int", "v": "int"}
        source = {"type": "files", "path": name, "format": "json", "schema": schema, "check_interval": "10ms"}
        table = {"from": "rows", "key": ["id"], "partition_by": ["p"], "metadata": False}
        storage = facts["storage"] | {"aws_endpoint": relay.endpoint}
        top = {"warehouse": facts["url"], "storage": storage, "checkpoint": {"interval": "1ms"}}
        pipeline = home / "pipeline.yaml"
        pipeline.write_text(json.dumps(top | {"sources": {"rows": source}, "tables": {name: table}}))
        append(*range(partitions))
        lakerace("run", pipeline, "--once", "--set=checkpoint.interval=1h")
        append(*(key % partitions for key in range(history)))
        lakerace("run", pipeline, "--once", "--set=checkpoint.max_records=1")
        counts = []
        with running(pipeline) as job:
            for commit in range(1, 20 * runs + 2):
                relay.requests.clear()
                append(0, 1)
                job.wait_for("committed", commit)
                counts.append(Counter(kind for kind, _ in relay.requests))
        # The first has the start-up in it. The mean has the archiver too.
        totals = [count.total() for count in counts[1:]]
        return {
            "usual": min(counts, key=Counter.total),
            "median": statistics.median(totals),
            "mean": statistics.mean(totals),
        }

    try:
        with Relay(facts["storage"]["aws_endpoint"]) as relay:
            return {"new": measure("new", 2, 0), "grown": measure("grown", 1000, 500)}
    finally:
        subprocess.run([*SERVERS, "stop", home / "s3"], check=True)


def history(folder: Path, runs: int) -> dict[str, object]:
    home, commits, updates = folder / "history", 20, 1000

    def add_rows(number: int, key: str, count: int) -> None:
        columns = f"{key} AS id, value % 1000 AS amount, md5(CAST(value AS text)) AS note, to_timestamp({number}) AS at"
        lakerace("sql", f"SELECT {columns} FROM range({count})", "--warehouse", home, "--output", home / "next.parquet")
        (home / "next.parquet").rename(home / f"rows/{number:03}.parquet")

    def measure(rows: int, has_history: bool, changing_rows: int) -> Figures:
        shutil.rmtree(home, ignore_errors=True)
        (home / "rows").mkdir(parents=True)
        source = {"type": "files", "path": "rows", "format": "parquet", "check_interval": "10ms"}
        table = {"from": "rows", "key": ["id"], "ordering": "at", "history": has_history}
        pipeline = home / "pipeline.yaml"
        pipeline.write_text(json.dumps({"warehouse": ".", "sources": {"rows": source}, "tables": {"t": table}}))
        add_rows(0, "value", rows)
        lakerace("run", pipeline, "--once")
        costs = []
        with running(pipeline, "--set=checkpoint.interval=1ms") as job:
            for number in range(1, commits + 1):
                add_rows(number, f"{rows - 1} - (value * 104729 + {number} * 7919) % {changing_rows}", updates)
                start = time.time()
                job.wait_for("t: committed", number)
                costs.append(time.time() - start)
        found = lakerace("sql", "SELECT count(*) FROM t", "--warehouse", home, "--format=csv")[0]
        if int(found.splitlines()[1]) != rows + has_history * commits * updates:
            sys.exit(f"{home / 't'} is wrong")
        return {"ms": statistics.median(costs) * 1000}

    contenders: dict[str, Callable[[], Figures]] = {}
    for rows in (10**6, 10**7):
        contenders[f"{rows} rows"] = partial(measure, rows, False, rows)
        contenders[f"{rows} rows, history"] = partial(measure, rows, True, rows)
        contenders[f"{rows} rows, history, the newest change"] = partial(measure, rows, True, 10**4)
    return {**in_turn(runs, contenders)}


if __name__ == "__main__":
    main({"requests": requests, "history": history}, __doc__)
