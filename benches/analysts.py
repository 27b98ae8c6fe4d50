#!/usr/bin/env python3
"""Run analysts' SQL as stages.

    analysts.py [tpcds] [window] [event-time] [--runs 1] [--folder target/bench]

tpcds       the 99 TPC-DS queries in one job, beside DuckDB after a load and after inserts and deletes
window      what a change to one partition of a window function costs, on 1 and on 10 million rows
event-time  the state of a window and an interval join over 30 days, and what a row costs that is 20 days late

It needs a release build, and prints one JSON line for each.
"""

import json
import math
import re
import shutil
import statistics
import subprocess
import sys
import time
import urllib.request
from decimal import Decimal
from pathlib import Path
from typing import Any

import duckdb
import pyarrow.parquet as pq
from duckdb_extensions import import_extension
from harness import BINARY, Job, duckdb_rows, lakerace, main, quoted, running

Rows = list[tuple[Any, ...]]

SCALE_FACTOR = 0.03
PARTITION_ROWS, COMMITS = 100, 20
DAYS, ROWS_AN_HOUR = 30, 28_800
# So a click has one view of its visitor in its ten minutes, on average.
VISITORS = ROWS_AN_HOUR // 6
# For each step, the sales and returns that are not there.
ABSENT = ["hash(rowid) % 10 = 0", "hash(rowid) % 16 = 1"]
# A job that has said nothing for so long, and takes no processor time, has done all.
QUIET_SECONDS = 3


def is_same(ours: Any, theirs: Any) -> bool:  # noqa: ANN401
    """DuckDB divides decimals as floats, and DataFusion to four more digits."""
    if isinstance(ours, int | float | Decimal) and isinstance(theirs, int | float | Decimal):
        return math.isclose(ours, theirs, rel_tol=1e-5, abs_tol=1e-4)
    return bool(ours == theirs)


def are_among(ours: Rows, theirs: Rows) -> bool:
    unmatched = list(theirs)
    for row in ours:
        partner = next((other for other in unmatched if all(map(is_same, row, other))), None)
        if partner is None:
            return False
        unmatched.remove(partner)
    return True


def wait_until_quiet(job: Job) -> None:
    while True:
        lines, cpu_seconds = len(job.lines), job.cpu_seconds()
        time.sleep(QUIET_SECONDS)
        if len(job.lines) == lines and job.cpu_seconds() - cpu_seconds < QUIET_SECONDS / 5:
            return


class Tpcds:
    def __init__(self, home: Path) -> None:
        import_extension("tpcds")
        self.home, self.duck = home, duckdb.connect(config={"integer_division": True})
        self.duck.execute("SET default_null_order = 'nulls_last_on_asc_first_on_desc'; SET enable_progress_bar = false")
        self.duck.execute(f"LOAD tpcds; CREATE SCHEMA whole; CALL dsdgen(sf = {SCALE_FACTOR}, schema = 'whole')")
        self.inputs = [name for (name,) in self.duck.sql("SELECT table_name FROM duckdb_tables()").fetchall()]
        numbered = self.duck.sql("FROM tpcds_queries()").fetchall()
        self.queries: dict[str, str] = {f"q{number}": text.strip().rstrip(";") for number, text in numbered}

    def change(self, step: int) -> None:
        for name in self.inputs:
            is_fact = name.endswith(("_sales", "_returns")) or name == "inventory"
            absent = ABSENT[step] if is_fact else "false"
            changed = f"({ABSENT[step - 1]}) != ({absent})" if step else f"NOT ({absent})"
            self.duck.execute(f"CREATE OR REPLACE TABLE {name} AS FROM whole.{name} WHERE NOT ({absent})")
            if is_fact or not step:
                (self.home / name).mkdir(parents=True, exist_ok=True)
                rows = f"SELECT rowid AS number, {absent} AS gone, * FROM whole.{name} WHERE {changed}"
                self.duck.execute(f"COPY ({rows}) TO {quoted(self.home / 'next')} (FORMAT parquet)")
                (self.home / "next").rename(self.home / name / f"{step}.parquet")

    def write_pipeline(self, stages: list[str]) -> Path:
        sources = {name: {"type": "files", "path": name, "format": "parquet"} for name in self.inputs}
        fed = {"key": ["number"], "delete_when": "gone", "columns": {"gone": None}}
        tables: dict[str, object] = {name: fed | {"from": name} for name in self.inputs}
        for name in stages:
            # Hudi allows few names for a column.
            columns = ", ".join(f"c{number}" for number in range(len(self.duck.sql(self.queries[name]).columns)))
            tables[name] = {"sql": f"SELECT * FROM ({self.queries[name]}\n) AS result({columns})"}
        top = {"warehouse": "lake", "runtime": {"memory": "8GiB"}, "checkpoint": {"interval": "1s"}}
        (self.home / "pipeline.yaml").write_text(json.dumps(top | {"sources": sources, "tables": tables}))
        return self.home / "pipeline.yaml"

    def refusal(self, name: str) -> str:
        command: list[str | Path] = [BINARY, "--quiet", "validate", self.write_pipeline([name])]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        return done.stderr.strip()[-200:] if done.returncode else ""

    def is_right(self, name: str) -> bool:

        lakerace("read", self.home / "lake" / name, "--output", self.home / "rows.parquet")
        rows = pq.read_table(self.home / "rows.parquet").to_pylist()
        ours = [tuple(value for column, value in row.items() if column != "_row_id") for row in rows]
        theirs = self.duck.sql(self.queries[name]).fetchall()
        return len(ours) == len(theirs) and are_among(ours, theirs)


def tpcds(folder: Path, runs: int) -> dict[str, object]:
    home = folder / "analysts-tpcds"
    shutil.rmtree(home, ignore_errors=True)
    suite = Tpcds(home)
    suite.change(0)
    failed = {name: why for name in suite.queries if (why := suite.refusal(name))}
    print(failed, file=sys.stderr)
    stages, seconds = [name for name in suite.queries if name not in failed], []
    with running(suite.write_pipeline(stages)) as job:
        job.wait_for("starting with")
        for step in range(len(ABSENT)):
            start = time.time()
            if step:
                suite.change(step)
            wait_until_quiet(job)
            seconds.append(round(job.heard_at[-1] - start))
            for line in job.lines:
                failed |= {name: line.strip()[:200] for name in re.findall(r"(q\d+) has stopped", line)}
            failed |= {
                name: f"differs at step {step}" for name in stages if name not in failed and not suite.is_right(name)
            }
    with_rows = sum(
        name not in failed and bool(suite.duck.sql(query).fetchall()) for name, query in suite.queries.items()
    )
    return {
        "equal": len(suite.queries) - len(failed),
        "of those with rows": with_rows,
        "seconds": seconds,
        "failed": failed,
    }


def window(folder: Path, runs: int) -> dict[str, object]:
    home = folder / "analysts-window"
    query = (
        "SELECT id, rank() OVER w AS place, sum(v) OVER w AS total FROM t WINDOW w AS (PARTITION BY g ORDER BY v, id)"
    )

    def add(name: str, keys: str, value: str) -> None:
        rows = f"SELECT range AS id, range // {PARTITION_ROWS} AS g, ({value})::bigint AS v FROM {keys}"
        duckdb_rows(f"COPY ({rows}) TO {quoted(home / 'next')} (FORMAT parquet)")
        (home / "next").rename(home / f"rows/{name}.parquet")

    def measure(rows: int) -> dict[str, float]:
        shutil.rmtree(home, ignore_errors=True)
        (home / "rows").mkdir(parents=True)
        add("0", f"range({rows})", "hash(range) % 1000")
        sources = {"rows": {"type": "files", "path": "rows", "format": "parquet", "check_interval": "5ms"}}
        tables = {"t": {"from": "rows", "key": ["id"]}, "ranked": {"sql": query}}
        top = {"warehouse": "lake", "checkpoint": {"interval": "1ms"}}
        (home / "pipeline.yaml").write_text(json.dumps(top | {"sources": sources, "tables": tables}))
        first, costs = lakerace("run", home / "pipeline.yaml", "--once", "--set=checkpoint.interval=1m")[1], []
        with running(home / "pipeline.yaml") as job:
            wait_until_quiet(job)
            for number in range(1, COMMITS * runs + 1):
                key = number * 7919 * PARTITION_ROWS % rows
                add(f"1-{number:04}", f"range({key}, {key + 1})", "-1")
                start = time.time()
                job.wait_for("ranked: committed", number)
                costs.append(time.time() - start)
        latest = f"SELECT id, any_value(g) AS g, min(v) AS v FROM {quoted(home / 'rows/*.parquet')} GROUP BY id"
        digest = "SELECT count(*), sum(place * (id % 7))::bigint, sum(total)::bigint FROM"
        [expected] = duckdb_rows(f"WITH t AS ({latest}) {digest} ({query})")
        found = lakerace("sql", f"{digest} ranked", "--warehouse", home / "lake", "--format=csv")[0].splitlines()[1]
        if found != ",".join(map(str, expected)):
            sys.exit(f"{home}/lake/ranked is wrong")
        shutil.rmtree(home)
        return {"first_seconds": first["seconds"], "peak_mib": first["peak_mib"], "ms": 1000 * statistics.median(costs)}

    return {"1 million": measure(1_000_000), "10 million": measure(10_000_000)}


def event_time(folder: Path, _runs: int) -> dict[str, object]:
    home = folder / "analysts-event-time"
    shutil.rmtree(home, ignore_errors=True)
    queries = {
        "minutes": """SELECT window_start, window_end, page, count(*) AS n, CAST(window_start AS date) AS day FROM
            TABLE(TUMBLE(TABLE clicks, DESCRIPTOR(ts), INTERVAL '1' MINUTE)) GROUP BY window_start, window_end, page""",
        "pairs": """SELECT c.id, c.ts, c.day, v.id AS seen FROM clicks c JOIN views v
            ON c.visitor = v.visitor AND v.ts BETWEEN c.ts - INTERVAL '10' MINUTE AND c.ts""",
    }
    timed = {"operation": "insert", "event_time": {"column": "ts", "lateness": "1m"}}
    timed |= {"columns": {"day": "CAST(ts AS date)"}, "partition_by": ["day"]}
    # A day passes in seconds here, and the default would have compacted it.
    timed |= {"compaction": {"interval": "2s"}}
    # A key index would grow with the results.
    in_buckets = {"partition_by": ["day"], "index": {"buckets": 1}}
    inputs = ("clicks", "views")
    pipeline = {
        "warehouse": "lake",
        "checkpoint": {"interval": "1ms"},
        "sources": {
            name: {"type": "files", "path": name, "format": "parquet", "check_interval": "5ms"} for name in inputs
        },
        "tables": {name: {"from": name} | timed for name in inputs}
        | {name: {"sql": sql} | in_buckets for name, sql in queries.items()},
    }
    db = duckdb.connect()

    def add(table: str, name: str, first: int, count: int) -> None:
        (home / table).mkdir(parents=True, exist_ok=True)
        db.sql(f"""SELECT range AS id, (hash(range) % 50)::int AS page,
            (hash(range, '{table}') % {VISITORS})::int AS visitor,
            TIMESTAMP '2026-01-01' + to_milliseconds(range * {3_600_000 // ROWS_AN_HOUR}) AS ts
            FROM range({first}, {first + count})""").write_parquet(str(home / "next"))
        (home / "next").rename(home / table / f"{name}.parquet")

    def state_mib(job: Job) -> float:
        address = re.findall(r"http://\S+", "".join(job.lines))[0]
        metrics = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}metrics").read().decode()
        sizes = re.findall(r"^lakerace_state_(?:memory|file)_bytes\S* (\S+)", metrics, re.M)
        return round(sum(map(float, sizes)) / 2**20, 1)

    def bytes_read(job: Job) -> int:
        return int(re.findall(r"rchar: (\d+)", Path(f"/proc/{job.process.pid}/io").read_text())[0])

    def add_late_rows(job: Job, hour: int, stored_bytes: int) -> dict[str, float]:
        commits = {name: job.count(f"{name}: committed") for name in queries}
        before, start = bytes_read(job), time.time()
        add("clicks", f"late-{hour}", ((DAYS - 21) * 24 + hour) * ROWS_AN_HOUR, 5)
        for name, count in commits.items():
            job.wait_for(f"{name}: committed", count + 1)
        seconds, share = time.time() - start, (bytes_read(job) - before) / stored_bytes
        return {"seconds": round(seconds, 2), "percent_read": round(100 * share, 2)}

    for table in inputs:
        add(table, "0000", 0, ROWS_AN_HOUR)
    (home / "pipeline.yaml").write_text(json.dumps(pipeline))
    with running(home / "pipeline.yaml", "--http=0") as job:
        sizes = []
        for hour in range(1, DAYS * 24):
            for name in queries:
                job.wait_for(f"{name}: committed", hour)
            sizes.append(state_mib(job))
            for table in inputs:
                add(table, f"{hour:04}", hour * ROWS_AN_HOUR, ROWS_AN_HOUR)
        job.wait_for("minutes: committed", DAYS * 24)
        time.sleep(QUIET_SECONDS)
        listed = [lakerace("files", home / "lake" / table, "--format=jsonl")[0] for table in inputs]
        stored = sum(file["base_bytes"] + file["log_bytes"] for file in map(json.loads, "".join(listed).splitlines()))
        late = {name: add_late_rows(job, hour, stored) for name, hour in {"at noon": 12, "at midnight": 24}.items()}
        peak_mib = job.mib("VmHWM")
    print(late, file=sys.stderr)
    for table in inputs:
        db.execute(f"CREATE VIEW {table} AS SELECT *, ts::date AS day FROM {quoted(home / table / '*.parquet')}")
    # DuckDB would compare all rows of a visitor with each other.
    stretch = ROWS_AN_HOUR // 6
    db.execute(f"CREATE VIEW near AS SELECT *, id // {stretch} + range AS stretch FROM views, range(2)")
    pairs = queries["pairs"].replace("views", "near") + f" AND c.id // {stretch} = v.stretch"
    digests = {
        "count(*), sum(n) FROM minutes": "count(DISTINCT (date_trunc('minute', ts), page)), count(*) FROM clicks",
        "count(*), sum(id - seen) FROM pairs": f"count(*), sum(id - seen) FROM ({pairs})",
    }
    for ours, theirs in digests.items():
        found = lakerace("sql", f"SELECT {ours}", "--warehouse", home / "lake", "--format=csv")[0].splitlines()[1]
        if found != ",".join(map(str, db.sql(f"SELECT {theirs}").fetchall()[0])):
            sys.exit(f"{ours} is wrong")
    shutil.rmtree(home)
    most = {f"day {day + 1}": max(sizes[day * 24 : day * 24 + 24]) for day in (0, 1, DAYS // 2, DAYS - 1)}
    return {"most state in MiB": most, "peak_mib": peak_mib, "late rows": late}


if __name__ == "__main__":
    main({"tpcds": tpcds, "window": window, "event-time": event_time}, __doc__, runs=1)
