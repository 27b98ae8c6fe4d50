#!/usr/bin/env python3
"""Measure SQL stages, and check every result with DuckDB.

    stages.py [rate] [freshness] [scale] [latency] [--runs 3] [--folder target/bench]

rate       the `orders` workload through a join (DWD) and an aggregate (DWS), flat out and at 200,000 changes/s
freshness  the same at 100,000 changes/s
scale      what 1,000 changes cost on 1 and on 10 million rows, with the state's size and the restart time
latency    how long a change takes to reach DWS, at 10,000 changes/s with checkpoints of one second

It needs a release build. Each benchmark prints one JSON line.
"""

import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
from harness import Figures, commits, duckdb_rows, in_turn, lakerace, main, pause_until, running, visible_at
from shapes import ORDERS

DWD = """SELECT o.order_id, o.region, o.amount, o.updated_at, c.segment
FROM orders o LEFT JOIN customers c ON o.customer_id = c.id"""
DWS = "SELECT region, segment, sum(amount) AS revenue, count(*) AS orders FROM dwd GROUP BY ALL"
CUSTOMERS = "SELECT range AS id, ['consumer', 'business', 'public'][1 + range % 3] AS segment FROM range(200000)"
COLUMNS = {"order_id": "bigint", "customer_id": "bigint", "amount": "decimal(12,2)", "region": "string"}
PIECE_LINES = 20_000


def prepare(home: Path, source: dict[str, Any], table: dict[str, Any], **top: object) -> Path:
    shutil.rmtree(home, ignore_errors=True)
    (home / "rows").mkdir(parents=True)
    duckdb.sql(CUSTOMERS).write_parquet(str(home / "customers.parquet"))
    sources = {
        "changes": {"type": "files", "path": "rows", "check_interval": "10ms"} | source,
        "people": {"type": "files", "path": "customers.parquet", "format": "parquet"},
    }
    tables: dict[str, dict[str, Any]] = {
        "orders": {"from": "changes", "key": ["order_id"], "partition_by": ["region"]} | table,
        "customers": {"from": "people", "key": ["id"]},
        "dwd": {"sql": DWD},
        "dws": {"sql": DWS},
    }
    # Delays are read from the timelines, so nothing may be archived.
    tables = {name: entry | {"cleaning": {"retain_commits": 1000}} for name, entry in tables.items()}
    (home / "pipeline.yaml").write_text(json.dumps({"warehouse": "lake", "sources": sources, "tables": tables} | top))
    return home / "pipeline.yaml"


def check(home: Path, right_orders: Path | None = None) -> None:
    for table in ["dws"] + ["orders"] * (right_orders is None):
        lakerace("read", home / "lake" / table, "--output", home / f"{table}.parquet")
    script = f"""WITH orders AS (FROM '{right_orders or home / "orders.parquet"}'), customers AS ({CUSTOMERS}),
        dwd AS ({DWD}), right_ AS ({DWS}), found AS (FROM '{home}/dws.parquet')
        SELECT count(*) FROM ((FROM right_ EXCEPT FROM found) UNION ALL (FROM found EXCEPT FROM right_))"""
    if duckdb_rows(script) != [[0]]:
        sys.exit(f"{home}/lake/dws is wrong")


def lines_in(position: dict[str, Any]) -> int:
    """Of many files it has only the newest. Those before them are whole pieces, and their names count them."""
    files = position.get("newest", position)["files"]
    earlier = int(min(files).removeprefix("x")) * PIECE_LINES if "newest" in position else 0
    return earlier + sum(file["lines"] for file in files.values())


def arrivals(lake: Path) -> list[tuple[float, int]]:
    """When each commit of DWS became visible, and how many lines of the source it has."""
    ods, dwd, found = commits(lake / "orders"), commits(lake / "dwd"), []
    for completed, positions in commits(lake / "dws").items():
        source = dwd.get(positions["(sql)"]["inputs"]["dwd"], {}).get("(sql)", {}).get("inputs", {}).get("orders")
        if source in ods:
            found.append((visible_at(lake / "dws", completed), lines_in(ods[source]["changes"])))
    return found


def delays(lake: Path, written: list[tuple[float, int]]) -> list[float]:
    """For each write of the source, with the number of lines so far, how long it took to reach DWS."""
    while not (arrived := arrivals(lake)) or arrived[-1][1] < written[-1][1]:
        time.sleep(0.2)
    return [next(at for at, has in arrived if has >= lines) - since for since, lines in written]


def rate(folder: Path, runs: int, paced_rate: int = 200_000, is_paced_only: bool = False) -> dict[str, object]:
    source, home = ORDERS.made_in(folder), folder / "stages-rate"
    more = {"product_id": "int", "quantity": "int", "status": "string", "tracking": "string", "note": "string"}
    changes = {"format": "debezium-json", "schema": COLUMNS | more | {"updated_at": "bigint"}}
    if not (source / "pieces").exists():
        (source / "pieces").mkdir()
        subprocess.run(
            f"cat ../changes/* | split -d -l {PIECE_LINES} -a 3", shell=True, check=True, cwd=source / "pieces"
        )
    os.sync()
    pieces = sorted((source / "pieces").iterdir())

    def flat_out() -> Figures:
        pipeline = prepare(home, changes | {"path": str(source / "changes")}, {"ordering": "updated_at"})
        _, figures = lakerace("run", pipeline, "--once")
        check(home, source / "expected.parquet")
        return figures | {"changes_per_s": ORDERS.events / figures["seconds"]}

    def paced() -> Figures:
        with running(prepare(home, changes, {"ordering": "updated_at"}, checkpoint={"interval": "1s"})) as job:
            job.wait_for("dws: computed")
            start, written = time.time(), []
            for number, piece in enumerate(pieces, 1):
                pause_until(start + number * PIECE_LINES / paced_rate)
                (home / "rows" / piece.name).hardlink_to(piece)
                written.append((time.time(), min(number * PIECE_LINES, ORDERS.events)))
            waited = delays(home / "lake", written)
            figures = {"cpu_seconds": job.cpu_seconds(), "peak_mib": job.mib("VmHWM")}
        check(home, source / "expected.parquet")
        p99 = statistics.quantiles(waited, n=100, method="inclusive")[98]
        return figures | {"median_delay": statistics.median(waited), "p99": p99, "most": max(waited)}

    return {**in_turn(runs, {"paced": paced} if is_paced_only else {"flat out": flat_out, "paced": paced})}


def order(rng: random.Random, keys: int) -> str:
    key = rng.randrange(keys)
    row = {"order_id": key, "customer_id": rng.randrange(200000), "amount": rng.randrange(10**6) / 100}
    return json.dumps(row | {"region": f"r{key % 8}", "updated_at": 0}) + "\n"


def write_orders(home: Path, rows: int) -> None:
    query = f"""SELECT value AS order_id, value * 7919 % 200000 AS customer_id, value % 1000 AS amount,
        'r' || (value % 8) AS region, 0 AS updated_at FROM range({rows})"""
    lakerace("sql", query, "--warehouse", home, "--format=jsonl", "--output", home / "rows/0")


def loaded(home: Path, rows: int, **top: object) -> Path:
    pipeline = prepare(home, {"format": "json", "schema": COLUMNS | {"updated_at": "bigint"}}, {}, **top)
    write_orders(home, rows)
    lakerace("run", pipeline, "--once", "--set=checkpoint.interval=1h")
    return pipeline


def scale(folder: Path, runs: int) -> dict[str, object]:
    def measure(rows: int) -> Figures:
        home, rng, costs = folder / "stages-scale", random.Random(1), []
        pipeline = loaded(home, rows, checkpoint={"interval": "1ms"}, runtime={"memory": "12GiB"})
        start = time.time()
        with running(pipeline) as job:
            job.wait_for("dws: computed")
            job.wait_for("dwd: computed")
            figures = {"restart_seconds": time.time() - start}
            time.sleep(3)
            state = re.findall(r"(dw.): computed .* (\d+) MiB", "".join(job.lines))
            figures |= {f"{name}_state_bytes_a_row": int(mib) * 2**20 / rows for name, mib in state}
            for number in range(1, 61):
                (home / "next").write_text("".join(order(rng, rows) for _ in range(1000)))
                start, cpu = time.time(), job.cpu_seconds()
                (home / "next").rename(home / f"rows/{number:04}")
                job.wait_for("dws: committed", number)
                costs.append((time.time() - start, job.cpu_seconds() - cpu))
            figures |= {"resident_mib": job.mib("VmRSS"), "peak_mib": job.mib("VmHWM")}
        check(home)
        wall, cpus = zip(*costs, strict=True)
        return figures | {"ms": statistics.mean(wall) * 1000, "cpu_ms": statistics.mean(cpus) * 1000}

    results = in_turn(runs, {"1M": lambda: measure(10**6), "10M": lambda: measure(10**7)})
    return {**results, **{f"{cost} ratio": results["10M"][cost] / results["1M"][cost] for cost in ("ms", "cpu_ms")}}


def latency(folder: Path, runs: int) -> dict[str, object]:
    home, rng, rows = folder / "stages-latency", random.Random(1), 10**6
    with running(loaded(home, rows, checkpoint={"interval": "1s"})) as job, (home / "rows/1").open("a") as file:
        job.wait_for("dws: computed")
        job.wait_for("dwd: computed")
        start, written = time.time(), []
        for number in range(1, 2000 * runs + 1):
            text = "".join(order(rng, rows) for _ in range(100))
            pause_until(start + number / 100)
            written.append((time.time(), rows + 100 * number))
            print(text, end="", file=file, flush=True)
        waited = delays(home / "lake", written)
    check(home)
    return {"median": statistics.median(waited), "p99": statistics.quantiles(waited, n=100)[98], "most": max(waited)}


if __name__ == "__main__":
    freshness = partial(rate, paced_rate=100_000, is_paced_only=True)
    main({"rate": rate, "freshness": freshness, "scale": scale, "latency": latency}, __doc__)
