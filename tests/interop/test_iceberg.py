"""The Iceberg view of a table, in the engines that need no catalog."""

import json
import math
import os
import random
import re
import shutil

import polars as pl
import pytest
from live import Job
from pyiceberg.expressions import EqualTo, GreaterThan, IsNull, LessThanOrEqual
from support import ROOT, TYPES, Pipeline, lakerace, ordered, read, timeline, writes
from test_values import COLUMNS, typed_rows
from views import PUBLISH, View, database

SEEDS = range(int(os.environ.get("SEEDS", "1")))
STEPS = 24
UPKEEP = {"compaction": {"delta_commits": 4}, "cleaning": {"retain_commits": 3}}
TABLES = {
    "logs": {"from": "db.t", "partition_by": ["part"]} | UPKEEP,
    "copies": {"from": "db.t", "partition_by": ["part"], "type": "copy_on_write", "cleaning": UPKEEP["cleaning"]},
    "by_id": {"from": "db.t", "schema_evolution": "by_id", "index": {"buckets": 2}} | UPKEEP,
}
IDS = {"id": "int", "p": "string", "v": "string"}


class Application:
    """Each statement changes the table's rows or its columns."""

    def __init__(self, seed):
        self.rng, self.columns, self.last_id, self.last_column = random.Random(seed), {}, 0, 0

    def some_rows(self):
        return f"id % 5 = {self.rng.randrange(5)}"

    def part(self):
        return self.rng.choice(["'a'", "'b/c d'", "'é'", "NULL"])

    def insert(self):
        first, self.last_id = self.last_id + 1, self.last_id + 50
        return f"INSERT INTO t SELECT n, {self.part()}, n FROM generate_series({first}, {self.last_id}) n"

    def update(self):
        values = [f"{name} = id + {self.rng.randrange(100)}" for name in self.columns]
        return f"UPDATE t SET {', '.join(['note = md5(note)', *values])} WHERE {self.some_rows()}"

    def update_with_much_text(self):
        """A log block of this size is copied as it is."""
        text = f"SELECT string_agg(md5(t.id * n + {self.rng.random()} || ''), '') FROM generate_series(1, 700) n"
        return f"UPDATE t SET note = ({text}) WHERE id > {self.last_id - 50}"

    def move(self):
        return f"UPDATE t SET part = {self.part()} WHERE {self.some_rows()}"

    def delete(self):
        return f"DELETE FROM t WHERE {self.some_rows()}"

    def truncate(self):
        return f"TRUNCATE t; {self.insert()}"

    def new_name(self):
        """One that was used before comes back at times."""
        return self.rng.choice([name for name in ("a", "b", "c", "d", "e") if name not in self.columns])

    def alter(self):
        if len(self.columns) < 2:
            name, kind = self.new_name(), self.rng.choice(["int", "text", "numeric(6,1)"])
            self.columns[name] = kind
            return f"ALTER TABLE t ADD {name} {kind} {self.rng.choice(['', 'DEFAULT 7'])}"
        name, other = self.rng.choice(sorted(self.columns)), self.new_name()
        kind, clause = self.columns.pop(name), self.rng.choice(["DROP", "RENAME", "TYPE"])
        if clause == "DROP":
            return f"ALTER TABLE t DROP {name}"
        if clause == "RENAME":
            self.columns[other] = kind
            return f"ALTER TABLE t RENAME {name} TO {other}"
        self.columns[name] = {"int": "bigint", "numeric(6,1)": "numeric(20,1)"}.get(kind, "text")
        return f"ALTER TABLE t ALTER {name} TYPE {self.columns[name]}"

    def statement(self):
        kinds = [self.insert, self.update, self.update_with_much_text, self.move, self.delete, self.truncate]
        return self.rng.choices([*kinds, self.alter], [2, 3, 1, 2, 2, 0.3, 4])[0]()


@pytest.mark.parametrize("seed", SEEDS)
def test_every_snapshot_equals_the_hudi_snapshot_that_it_names(db, tmp_path, seed):
    application, views = Application(seed), [View(tmp_path / "lake" / name) for name in TABLES]
    db.sql("CREATE TABLE t (id int PRIMARY KEY, part text, note text); ALTER TABLE t REPLICA IDENTITY FULL")
    db.sql(application.insert())
    checked = set()

    def check_views():
        """The oldest snapshot is read again, since the cleaner must have left its files."""
        for view in views:
            for place, snapshot in enumerate(view.snapshots()):
                if place == 0 or snapshot["snapshot-id"] not in checked:
                    view.assert_equals_hudi(snapshot)
                    checked.add(snapshot["snapshot-id"])

    def is_published(view, step):
        snapshots, done = view.snapshots(), writes(view.table) if view.snapshots() else []
        is_latest = snapshots and done and snapshots[-1]["summary"]["hudi.instant"] == done[-1]["instant"]
        return is_latest and lakerace("read", view.table, f"--where=id = {-step}", "--format=jsonl").stdout

    with Job(tmp_path, {"type": "postgres", "url": db.url}, TABLES, publish=PUBLISH).start() as job:
        for step in range(1, STEPS):
            db.sql(f"{application.statement()}; INSERT INTO t VALUES ({-step}, 'a', '')")
            if step % 5 == 0:
                # Some of the tables have committed, and some of those have published.
                said = job.log()
                job.wait_for(lambda said=said: job.log() != said)
                job.kill()
                check_views()
                job.start()
            job.wait_for(lambda step=step: all(is_published(view, step) for view in views))
            with job.paused():
                check_views()
        job.stop()
    assert len(checked) >= len(views) * (STEPS - 1)
    assert {"compaction", "clean"} <= {instant["action"] for instant in timeline(views[0].table, "--archived")}
    for view in views:
        view.assert_holds(db.rows("t"))


def typed_table(folder, **table):
    """Each row has a partition of its own, so that a wrong bound would hide it. Returns the rows."""
    schema = {"id": "int", "o": "string"} | {name: kind for name, (kind, _) in COLUMNS.items()}
    pipeline = Pipeline(folder, schema, partition_by=["id"], **table)
    pipeline.top["publish"] = PUBLISH
    pipeline.run(*typed_rows(0, 0))
    pipeline.run(*typed_rows(0, 1))
    return pipeline, ordered(typed_rows(1, 1))


def ids(rows):
    return sorted(row["id"] for row in rows)


def sql_literal(value):
    return f"unhex('{value.hex()}')" if isinstance(value, bytes) else f"'{value}'"


@pytest.mark.parametrize(("table_type", "ordering"), [(TYPES[0], None), (TYPES[0], "o"), (TYPES[1], None)])
def test_every_type_is_read_and_filtered(tmp_path, table_type, ordering):
    pipeline, rows = typed_table(tmp_path, type=table_type, ordering=ordering)
    view = View(pipeline.table)
    assert view.duckdb() == view.polars() == rows
    # pyiceberg shows a null array of structs as empty.
    assert view.pyiceberg() == ordered(row | {"nested": row["nested"] or []} for row in rows)
    typed = view.scan().to_arrow().to_pylist()
    for name in COLUMNS:
        values = {row["id"]: row[name] for row in typed}
        nulls = ids(row for row in rows if row[name] is None)
        assert ids(view.duckdb(where=f"{name} IS NULL")) == ids(view.polars(pl.col(name).is_null())) == nulls, name
        if isinstance(next(value for value in values.values() if value is not None), list | dict):
            continue
        assert ids(view.pyiceberg(row_filter=IsNull(name))) == nulls, name
        # Engines differ in how a NaN compares.
        is_ordered = name not in ("dual", "flag")
        comparisons = [("=", "__eq__", EqualTo), ("<=", "__le__", LessThanOrEqual), (">", "__gt__", GreaterThan)]
        for value in (value for value in values.values() if value is not None and value == value):
            for sign, method, expression in comparisons[: 3 if is_ordered else 1]:
                wanted = sorted(key for key, own in values.items() if own is not None and getattr(own, method)(value))
                said = f"{name} {sign} {sql_literal(value)}"
                assert ids(view.duckdb(where=said)) == wanted, f"DuckDB: {said}"
                assert ids(view.polars(getattr(pl.col(name), method)(value))) == wanted, f"polars: {said}"
                # pyiceberg takes an infinite literal for one that no `float` can hold.
                if value != -math.inf:
                    assert ids(view.pyiceberg(row_filter=expression(name, value))) == wanted, f"pyiceberg: {said}"
    for row_filter in (EqualTo("id", 1), EqualTo("small", 2**31 - 1), EqualTo("text", "")):
        assert len(view.scan(row_filter=row_filter).plan_files()) == 1, row_filter


@pytest.fixture
def pipeline(tmp_path):
    pipeline = Pipeline(tmp_path, IDS, partition_by=["p"])
    pipeline.top["publish"] = PUBLISH
    return pipeline


def test_columns_are_added_and_widened(tmp_path):
    before = {"id": "int", "n": "int", "f": "float", "d": "decimal(5,2)", "s": "struct<a int>"}
    pipeline = Pipeline(tmp_path, before, partition_by=["n"])
    pipeline.top["publish"], view = PUBLISH, View(pipeline.table)
    pipeline.run(*({"id": key, "n": key, "f": 0.1, "d": "1.25", "s": {"a": 1}} for key in (1, 2)))
    wider = {"n": "bigint", "f": "double", "d": "decimal(20,2)", "s": "struct<a int, b string>", "more": "string"}
    pipeline.schema = before | wider
    pipeline.run({"id": 1, "n": 2**40, "f": 0.1, "d": "1" * 15, "s": {"a": 2, "b": "x"}, "more": "y"})
    view.assert_holds(read(pipeline.table))
    assert ids(view.duckdb(where="n = 2 AND d = 1.25")) == ids(view.pyiceberg(row_filter="n = 2 AND d = 1.25")) == [2]
    for snapshot in view.snapshots():
        view.assert_equals_hudi(snapshot)


def test_commands_reach_the_view_without_a_job(pipeline):
    table, view = pipeline.table, View(pipeline.table)
    rows = [{"id": key, "p": str(key % 2), "v": "first"} for key in range(4)]
    pipeline.run(*rows)
    first = writes(table)[-1]["instant"]
    lakerace("savepoint", table)
    pipeline.run(rows[0] | {"v": "second"})
    for command in (["delete", "--where=id = 1"], ["compact"], ["clean", "--retain-commits=1"]):
        lakerace(command[0], table, *command[1:])
        view.assert_holds(ordered([rows[0] | {"v": "second"}, *rows[2:]]))
        for snapshot in view.snapshots():
            view.assert_equals_hudi(snapshot)
    lakerace("restore", table, "--to", first)
    view.assert_holds(ordered(rows))
    assert [snapshot["summary"]["hudi.instant"] for snapshot in view.snapshots()] == [first]


@pytest.mark.parametrize("has_job", [False, True])
def test_a_purge_leaves_no_copy_and_no_bound(pipeline, has_job):
    secret, view = "0 very secret", View(pipeline.table)
    pipeline.run({"id": 1, "p": "a", "v": secret}, {"id": 2, "p": "a", "v": "open"})
    pipeline.run({"id": 1, "p": "a", "v": secret})

    def holders():
        """Of the view's own files, decoded."""
        readers = {".avro": "read_avro", ".parquet": "read_parquet"}
        files = [path for path in view.files() if path.suffix in readers]
        read_all = (database().execute(f"FROM {readers[path.suffix]}(?)", [str(path)]) for path in files)
        return [path for path, rows in zip(files, read_all, strict=True) if secret in repr(rows.fetchall())]

    assert {path.suffix for path in holders()} == {".avro", ".parquet"}
    with Job(pipeline.folder, None) as job:
        job.pipeline = json.loads(job.file.read_text())
        if has_job:
            job.serve().wait_for(lambda: job.metric("table_up") == 1)
        lakerace("delete", pipeline.table, "--where=id = 1", "--purge")
        assert holders() == []
    view.assert_holds([{"id": 2, "p": "a", "v": "open"}])


def test_another_engine_s_snapshot_stops_publishing_and_nothing_else(pipeline):
    view = View(pipeline.table)
    pipeline.run({"id": 1, "p": "a"})
    number = int(re.search(r"v(\d+)", view.metadata_file().name)[1])
    foreign = shutil.copy(view.metadata_file(), view.metadata_file().with_name(f"v{number + 1}.metadata.json"))
    said = pipeline.run({"id": 2, "p": "a"}, status=1).stderr
    assert "another engine has written to the Iceberg view" in said
    assert ids(read(pipeline.table)) == [1, 2] and foreign.exists() and ids(view.duckdb()) == [1]
    shutil.rmtree(view.folder)
    pipeline.run()
    view.assert_holds(read(pipeline.table))


def test_a_view_follows_its_table_to_another_folder_and_goes_with_its_entry(pipeline, tmp_path):
    pipeline.run({"id": 1, "p": "a"}, {"id": 2, "p": "a"})
    pipeline.run({"id": 1, "p": "a", "v": "later"})
    moved = pipeline.table.rename(tmp_path / "else where")
    pipeline.run(path=str(moved))
    View(moved).assert_holds(read(moved))
    pipeline.top["publish"] = [PUBLISH[0] | {"exclude": ["t*"]}]
    pipeline.run({"id": 3, "p": "a"}, path=str(moved))
    assert not View(moved).folder.exists() and not list(moved.glob(".hoodie/.aux/lakerace/readers/*"))


def test_a_rebuilt_table_has_a_view_of_its_new_partitions(pipeline):
    rows = [{"id": key, "p": "a", "v": str(key)} for key in range(3)]
    pipeline.run(*rows)
    file = pipeline.folder / "pipeline.yaml"
    file.write_text(file.read_text().replace('"partition_by": ["p"]', '"partition_by": ["v"]'))
    lakerace("rebuild", file, "--table=t")
    view = View(pipeline.table)
    view.assert_holds(rows)
    assert [task.file.partition[0] for task in view.scan(row_filter="v = '1'").plan_files()] == ["1"]


@pytest.mark.parametrize("released", ["types-1", "empty-partitions-1", "stages-1"])
def test_the_tables_of_a_released_version_are_published(tmp_path, released):
    folder = shutil.copytree(ROOT / "tests/cli/released" / released, tmp_path / released)
    lakerace("run", folder / "p.yaml", "--once", f"--set=publish={json.dumps(PUBLISH)}")
    for table in (folder / "lake").glob("[a-z]*"):
        View(table).assert_holds(rows := read(table))
        if released == "empty-partitions-1":
            assert View(table).duckdb(where="g = ''") == [row for row in rows if row["g"] == ""] != []


def test_a_commit_to_one_file_group_reads_only_that_group(tmp_path, s3, relay):
    source = {"type": "files", "path": "in", "format": "json", "schema": IDS, "check_interval": "20ms"}
    (tmp_path / "in").write_text("".join(json.dumps({"id": key, "p": str(key)}) + "\n" for key in range(140)))
    tables = {"t": {"from": "db", "key": ["id"], "partition_by": ["p"]}}
    job = Job(tmp_path, source, tables, publish=PUBLISH, **s3.settings(relay))
    job.once()

    def written(ending):
        return [path for kind, path in relay.requests if kind == "PUT" and path.endswith(ending)]

    with job.serve():
        job.wait_for(lambda: job.metric("publish_lag_seconds") == 0)
        relay.requests.clear()
        with (tmp_path / "in").open("a") as file:
            print(json.dumps({"id": 7, "p": "7", "v": "new"}), file=file)
        job.wait_for(lambda: written("version-hint.text"))
    assert {found for _, path in relay.requests for found in re.findall(r"/p=(\d+)/", path)} == {"7"}
    # The manifest of that group's shard, and the list.
    assert len(written(".avro")) == 2


def test_init_publishes_and_shows_a_query_that_works(tmp_path):
    (tmp_path / "it's.csv").write_text("id,v\n1,a\n2,b\n")
    said = lakerace("init", tmp_path / "it's.csv", "-o", tmp_path / "p.yaml").stderr
    lakerace("run", tmp_path / "p.yaml", "--once")
    query = said.splitlines()[-1].partition("DuckDB: ")[2]
    assert sorted(database().execute(query).fetchall()) == [(1, "a"), (2, "b")]
