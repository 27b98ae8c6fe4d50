"""Runs generated queries in each place that takes SQL, and compares their rows with DuckDB's."""

import datetime
import decimal
import json
import math
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from live import Job
from random_sql import SCHEMA, Generator, Query, random_row
from stages import is_current, standing
from support import lakerace, wait_for

KEYS = 20
TABLES = ["a", "b"]
Rows = list[tuple[Any, ...]]


def plain(value: Any) -> Any:
    """Engines choose other types for one value."""
    if isinstance(value, datetime.datetime):
        return value.replace(tzinfo=None)
    if isinstance(value, datetime.date):
        return datetime.datetime.combine(value, datetime.time.min)
    return decimal.Decimal(value) if type(value) is int else value


def rows_of(table: pa.Table, columns: list[str]) -> Rows:
    def order(value: Any) -> str:
        return f"{float(value) + 0.0:.12e}" if isinstance(value, float | decimal.Decimal) else repr(value)

    rows = [tuple(plain(row[name]) for name in columns) for row in table.select(columns).to_pylist()]
    return sorted(rows, key=lambda row: (list(map(order, row)), [v for v in row if isinstance(v, decimal.Decimal)]))


def is_same(ours: Any, theirs: Any) -> bool:
    if ours is None or theirs is None or float not in (type(ours), type(theirs)):
        return bool(ours == theirs)
    return (math.isnan(ours) and math.isnan(theirs)) or math.isclose(ours, theirs, rel_tol=1e-14)


def difference(ours: pa.Table | str, theirs: pa.Table, columns: list[str] | None = None) -> str | None:
    """`ours` is the rows, or why there are none."""
    if isinstance(ours, str):
        return ours
    got, right = (rows_of(table, columns or theirs.column_names) for table in (ours, theirs))
    if len(got) != len(right):
        return f"{len(got)} rows, not {len(right)}"
    wrong = [f"{one}, not {other}" for one, other in zip(got, right, strict=True) if not all(map(is_same, one, other))]
    return wrong[0] if wrong else None


class Comparison:
    """One seed's tables and queries. Its stages begin on some rows, and follow a change of most of them."""

    def __init__(self, folder: Path, seed: int, count: int) -> None:
        self.folder, self.rng = folder, random.Random(seed)
        self.changes = {table: [self.change(0), self.change(0.2)] for table in TABLES}
        self.judge = duckdb.connect(config={"integer_division": True, "threads": 1})
        self.judge.execute("SET TimeZone = 'UTC'")
        for table, (first, second) in self.changes.items():
            rows = {row["id"]: row for row in first + second}
            self.judge.register("final", pa.Table.from_pylist([r for r in rows.values() if not r["gone"]], SCHEMA))
            # DuckDB's own functions take its milliseconds through nanoseconds.
            self.judge.execute(f"CREATE TABLE {table} AS SELECT * REPLACE (CAST(ms AS timestamp) AS ms) FROM final")
        generator = Generator(self.rng)
        self.queries: dict[str, Query] = {f"q{number}": generator.query() for number in range(count)}

    def change(self, share_of_deletes: float) -> list[dict[str, Any]]:
        keys = self.rng.sample(range(KEYS), KEYS * 3 // 4)
        return [random_row(self.rng, key) | {"gone": self.rng.random() < share_of_deletes} for key in keys]

    def deliver(self, step: int) -> None:
        for table, changes in self.changes.items():
            (self.folder / table).mkdir(parents=True, exist_ok=True)
            rows = pa.Table.from_pylist(changes[step], SCHEMA.append(pa.field("gone", pa.bool_())))
            pq.write_table(rows, self.folder / "next")
            (self.folder / "next").rename(self.folder / table / f"{step}.parquet")

    def run_job(self) -> dict[str, str]:
        """Returns why each table that has stopped did so."""
        fed = {"key": ["id"], "delete_when": "gone", "columns": {"gone": None}}
        tables: dict[str, Any] = {table: fed | {"from": table} for table in TABLES}
        for name, query in self.queries.items():
            tables[name] = {"sql": query.sql.ours, "key": query.key}
            if query.condition:
                tables[f"{name}_columns"] = fed | {"from": "a", "where": query.condition, "columns": query.columns}
        job = Job(self.folder, None, tables, checkpoint={"interval": "100ms"})
        files = {"type": "files", "format": "parquet", "check_interval": "100ms"}
        job.pipeline["sources"] = {table: files | {"path": table} for table in TABLES}

        def has_stopped(name: str) -> bool:
            return f"{name} has stopped" in job.log()

        def has_read(name: str, step: int) -> bool:
            return f"{step}.parquet" in json.dumps(standing(job.table(name))[1])

        self.deliver(0)
        with job:
            refused = self.start(job)
            for step in (0, 1):
                if step:
                    self.deliver(step)
                for name, entry in tables.items():
                    if "from" in entry:
                        job.wait_for(lambda name=name, step=step: has_read(name, step) or has_stopped(name))
                    else:
                        job.wait_for(lambda name=name: is_current(job.table(name)) or has_stopped(name))
        lines = job.log().splitlines()
        return refused | {name: line for name in tables for line in lines if f"{name} has stopped" in line}

    def start(self, job: Job) -> dict[str, str]:
        """Starts it without the tables that it refuses, and returns why it refused each."""
        refused = {}
        while True:
            (self.folder / "log").unlink(missing_ok=True)
            job.start("--workers=2")
            wait_for(lambda: "starting with" in job.log() or job.process.poll() is not None)
            place = re.search(r"error: .*pipeline.yaml:1:(\d+)", job.log())
            if not place:
                return refused
            name = re.findall(r'"(q\d+\w*)": ', job.file.read_text()[: int(place[1])])[-1]
            refused[name] = job.log()
            del job.tables[name]

    def output(self, *arguments: str | Path) -> pa.Table | str:
        done = lakerace(*arguments, "--output", self.folder / "rows.parquet", status=None)
        return str(done.stderr) if done.returncode else pq.read_table(self.folder / "rows.parquet")

    def faults(self) -> Iterator[str]:
        stopped, lake = self.run_job(), self.folder / "lake"
        for name, query in self.queries.items():
            right = self.judge.sql(query.sql.theirs).to_arrow_table()
            found = {
                "the stage": difference(stopped.get(name) or self.output("read", lake / name), right),
                "`sql`": difference(self.output("sql", "--warehouse", lake, query.sql.ours), right),
            }
            if query.condition:
                computed = stopped.get(f"{name}_columns") or self.output("read", lake / f"{name}_columns")
                found["`columns`"] = difference(computed, right)
                matching = self.output("read", lake / "a", "--columns=id", "--where", query.condition)
                found["`--where`"] = difference(matching, right, ["id"])
            for place, fault in found.items():
                if fault:
                    yield f"{name}: {place} gives {fault.strip()}\n    for {query.sql.ours}"
