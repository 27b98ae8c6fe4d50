"""Every query in tests/sql, against DuckDB after each checkpoint of random changes."""

import json
import random
import re
import time

import pytest
from live import Job
from stages import assert_equals_query, is_current, judge, standing
from support import ROOT

COLUMNS = {
    "a": {
        "id": "bigint",
        "g": "string",
        "x": "int",
        "d": "decimal(9,2)",
        "f": "double",
        "s": "string",
        "seen": "timestamp(3)",
    },
    "b": {"id": "bigint", "a_id": "bigint", "g": "string", "y": "bigint"},
    "events": {"n": "bigint", "g": "string", "v": "int"},
}
KEYS = 24


def cases():
    """Each file's table, after those that it reads. A line `-- name: value` is a key of its entry."""
    texts = {path.stem: path.read_text() for path in sorted((ROOT / "tests/sql").glob("*.sql"))}
    names = sorted(texts, key=lambda name: name.startswith(("chain", "diamond")))
    return {name: (texts[name], re.findall(r"^-- (\w+): (.*)$", texts[name], re.MULTILINE)) for name in names}


def random_row(rng, table, key):
    def maybe(value):
        return None if rng.random() < 0.15 else value

    # `a` is partitioned by it, and a partition has no empty text.
    group = maybe(rng.choice(["p", "q", "r", " " if table == "a" else ""]))
    if table == "events":
        return {"n": key, "g": group, "v": maybe(rng.randrange(-2, KEYS))}
    if table == "b":
        return {"id": key, "a_id": maybe(rng.randrange(KEYS)), "g": group, "y": maybe(rng.randrange(4))}
    return {
        "id": key,
        "g": group,
        "x": maybe(rng.randrange(-2, 4)),
        "d": maybe(f"{rng.randrange(-9999, 9999) / 100:.2f}"),
        "f": maybe(rng.uniform(-10, 10)),
        "s": maybe(rng.choice(["ab", "ac", "p", "\u00e9t\u00e9", "a text of more than one block of the row format"])),
        "seen": maybe(f"2026-01-01 0{rng.randrange(3)}:{rng.randrange(60):02}:00"),
    }


class World:
    def __init__(self, folder, seed):
        self.folder, self.rng, self.judge, self.files = folder, random.Random(seed), judge(), 0
        self.rows = {table: {} for table in COLUMNS}
        for table, columns in COLUMNS.items():
            (folder / table).mkdir()
            self.judge.execute(f"CREATE TABLE {table} ({', '.join(map(' '.join, columns.items()))})")

    def change(self, share_of_deletes):
        self.files += 1
        for table, rows in self.rows.items():
            records = []
            for _ in range(self.rng.choice([1, 4, 30])):
                key = len(rows) if table == "events" else self.rng.randrange(KEYS)
                if table != "events" and self.rng.random() < share_of_deletes:
                    rows.pop(key, None)
                    records.append({"id": key, "gone": True})
                else:
                    rows[key] = random_row(self.rng, table, key)
                    records.append(rows[key])
            if table != "events" and share_of_deletes == 1:
                records += [{"id": key, "gone": True} for key in rows]
                rows.clear()
            (self.folder / "next").write_text("".join(json.dumps(record) + "\n" for record in records))
            (self.folder / "next").rename(self.folder / table / f"{self.files:04}")
            self.judge.execute(f"DELETE FROM {table}")
            for row in rows.values():
                self.judge.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", list(row.values()))


@pytest.mark.parametrize("workers", [1, 3])
def test_every_case_equals_its_query_after_each_checkpoint_and_kill(tmp_path, workers, hudi_rs):
    world, flags = World(tmp_path, seed=workers), ["--workers", str(workers)]
    changing = {"key": ["id"], "delete_when": "gone", "columns": {"gone": None}}
    tables = {
        "a": {"from": "a", "partition_by": ["g"], "compaction": {"delta_commits": 3}} | changing,
        "b": {"from": "b", "type": "copy_on_write"} | changing,
        "events": {"from": "events", "operation": "insert", "columns": {"gone": None}},
    }
    for name, (sql, settings) in cases().items():
        tables[name] = {"sql": sql}
        flags += [f"--set=tables.{name}.{key}={value}" for key, value in settings]
        world.judge.execute(f'CREATE VIEW "{name}" AS {sql}')
    job = Job(tmp_path, None, tables, checkpoint={"interval": "50ms"})
    files = {"type": "files", "format": "json", "check_interval": "20ms"}
    job.pipeline["sources"] = {
        name: files | {"path": name, "schema": columns | {"gone": "boolean"}} for name, columns in COLUMNS.items()
    }

    def has_read_all(table):
        position = standing(job.table(table))[1].get(table, {"files": {}})
        return position["files"].get(f"{world.files:04}", {}).get("finished")

    with job.start(*flags):
        for step in range(12):
            commits_before = job.log().count("committed")
            world.change(share_of_deletes=1 if step == 9 else 0.25)
            if step % 3 == 1:
                # Once some tables have committed, and others are at work or have yet to begin.
                enough = commits_before + world.rng.randrange(1, 20)
                deadline = time.monotonic() + 5
                job.wait_for(lambda n=enough, end=deadline: job.log().count("committed") >= n or time.monotonic() > end)
                job.kill()
                job.start(*flags)
            job.wait_for(lambda: "stopped" in job.log() or all(map(has_read_all, COLUMNS)))
            for name in cases():
                job.wait_for(lambda name=name: "stopped" in job.log() or is_current(job.table(name)))
                assert "stopped" not in job.log(), job.log()
                assert_equals_query(hudi_rs.read(job.table(name)), world.judge, f'FROM "{name}"')
        job.stop()
    assert job.log().count("computed its query") <= 5 * len(cases())
