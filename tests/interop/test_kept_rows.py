"""`history`, `deletes` and `_source` on real databases, and what other engines read of such tables."""

import datetime
import itertools
import random
from collections import defaultdict

import pytest
from live import Job
from mysql import on
from support import TYPES, Pipeline, lakerace, ordered
from test_migrations import OnMysql, OnPostgres

ORIGIN = {"op": "_source.op", "changed": "_source.time", "position": "_source.position"}
TABLES = {
    "versions": {"from": "db.items", "history": True, "partition_by": ["part"], "columns": ORIGIN},
    "marked": {"from": "db.items", "deletes": "mark", "type": "copy_on_write", "columns": ORIGIN},
    "blanked": {"from": "db.items", "deletes": "blank", "partition_by": ["part"]},
    "clock": {"from": "db.clock"},
}
COLUMNS = ("id", "part", "v", "body")


def values(row):
    return tuple(row[name] for name in COLUMNS)


class Application:
    """Changes `items` at random, and notes each version that a row has had."""

    def __init__(self, server, session, seed):
        self.server, self.session, self.rng = server, session, random.Random(seed)
        self.numbers, self.rows, self.versions = itertools.count(1), {}, defaultdict(list)
        self.run("CREATE TABLE items (id int PRIMARY KEY, part int NOT NULL, v int, body text)")
        self.run("CREATE TABLE clock (tick int PRIMARY KEY)")

    def run(self, statement):
        return self.server.run(self.session, statement)

    def change(self, statement):
        self.run(statement)
        before, self.rows = self.rows, {row["id"]: values(row) for row in self.run("SELECT * FROM items")}
        for key, row in self.rows.items():
            if before.get(key) != row:
                self.versions[key].append(row)

    def change_at_random(self):
        rng, number = self.rng, next(self.numbers)
        free, some = rng.choice([key for key in range(200) if key not in self.rows]), f"id % 7 = {rng.randrange(7)}"
        # A long one is stored outside its row, and Postgres's log leaves it out of an update.
        body = rng.choice(["short", rng.randbytes(3000).hex()])
        statements = [
            *[f"INSERT INTO items VALUES ({free}, 1, {number}, '{body}')"] * 4,
            f"UPDATE items SET v = {number} WHERE {some}",
            f"UPDATE items SET v = {number}, part = {rng.randint(1, 3)} WHERE {some}",
            f"UPDATE items SET v = {number}, body = '{body}' WHERE {some}",
            f"UPDATE items SET v = {number}, id = {free} WHERE id = {rng.choice([*self.rows, 0])}",
            f"DELETE FROM items WHERE {some} AND id % 2 = {rng.randrange(2)}",
        ]
        self.change(rng.choice(statements))

    def transaction(self):
        self.run("BEGIN")
        for _ in range(self.rng.choice([1, 1, 6])):
            self.change_at_random()
        self.run("COMMIT")

    def assert_kept_by(self, job):
        stored = defaultdict(list)
        for row in sorted(job.rows("versions"), key=lambda row: row["position"]):
            stored[row["id"]].append(row)
        assert {key: [values(row) for row in rows] for key, rows in stored.items()} == self.versions
        for key, rows in stored.items():
            assert (rows[-1]["_valid_to"] is None) == (key in self.rows)
            assert all(row["_valid_from"] == row["changed"] for row in rows)
            times = [row[end] for row in rows for end in ("_valid_from", "_valid_to")][
                : -1 if key in self.rows else None
            ]
            assert times == sorted(times)
        last = {key: rows[-1] for key, rows in self.versions.items()}
        marked = [(*values(row), row["_deleted"], row["op"] == "delete") for row in job.rows("marked")]
        assert sorted(marked) == sorted((*row, *[key not in self.rows] * 2) for key, row in last.items())
        blanked = [(*row, False) if key in self.rows else (*row[:2], None, None, True) for key, row in last.items()]
        assert sorted((*values(row), row["_deleted"]) for row in job.rows("blanked")) == sorted(blanked)
        job.command("verify")


def keep_every_version(server, folder, seed):
    with server.connect() as session, Job(folder, server.source, TABLES) as job:
        application = Application(server, session, seed)
        for key in range(8):
            application.change(f"INSERT INTO items VALUES ({key}, 1, 0, 'loaded')")
        job.once()
        assert {row["op"] for row in job.rows("versions")} == {"load"}
        for tick in range(4):
            job.start(f"--workers={application.rng.randint(1, 3)}")
            for _ in range(15):
                application.transaction()
            application.run(f"INSERT INTO clock VALUES ({tick})")
            job.wait_for(lambda tick=tick: {"tick": tick} in job.rows("clock"))
            for _ in range(15):
                application.transaction()
            job.kill()
        job.once()
        application.assert_kept_by(job)

        application.change("TRUNCATE items")
        for _ in range(10):
            application.transaction()
        assert "merged" in job.once()
        application.assert_kept_by(job)


def test_postgres_keeps_every_version_through_kills_and_a_truncate(db, tmp_path):
    keep_every_version(OnPostgres(db), tmp_path, seed=1)


@on("mysql", "mariadb")
def test_mysql_keeps_every_version_through_kills_and_a_truncate(mysql, tmp_path):
    keep_every_version(OnMysql(mysql), tmp_path, seed=2)


def tell_the_source(server, folder, names, resolution):
    def now():
        return datetime.datetime.now(datetime.UTC).replace(tzinfo=None)

    columns = ORIGIN | {name: f"_source.{name}" for name in ("database", "schema", "table")}
    table = {"from": "db.items", "operation": "insert", "deletes": "mark", "columns": columns}
    with server.connect() as session, Job(folder, server.source, {"t": table}) as job:
        server.run(session, "CREATE TABLE items (id int PRIMARY KEY)")
        server.run(session, "INSERT INTO items VALUES (1)")
        times = [now()]
        job.once()
        for statement in ["INSERT INTO items VALUES (2)", "UPDATE items SET id = 3 WHERE id = 2", "DELETE FROM items"]:
            times.append(now())
            server.run(session, statement)
        times.append(now())
        job.once()
    rows = sorted(job.rows("t"), key=lambda row: (row["position"], row["op"]))
    expected = [("load", 1, 0), ("insert", 2, 1), ("update", 3, 2), ("delete", 1, 3), ("delete", 3, 3)]
    assert [(row["op"], row["id"]) for row in rows] == [(op, key) for op, key, _ in expected]
    for row, (*_, step) in zip(rows, expected, strict=True):
        assert times[step] - resolution <= row["changed"] <= times[step + 1]
        assert (row["database"], row["schema"], row["table"]) == (*names, "items")


def test_postgres_tells_each_changes_operation_time_and_table(db, tmp_path):
    tell_the_source(OnPostgres(db), tmp_path, (db.name, "public"), datetime.timedelta(0))


@on("mysql", "mariadb")
def test_mysql_tells_each_changes_operation_time_and_table(mysql, tmp_path):
    resolution = datetime.timedelta(seconds=mysql.is_mariadb)
    tell_the_source(OnMysql(mysql), tmp_path, (mysql.name, mysql.name), resolution)


def test_a_repeated_load_keeps_marks_and_versions_and_finds_unlogged_deletes(db, job):
    db.sql(
        "CREATE TABLE items (id int PRIMARY KEY, v text) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (10)",
        "CREATE TABLE high PARTITION OF items FOR VALUES FROM (10) TO (20)",
        "INSERT INTO items VALUES (1, 'a'), (2, 'a'), (11, 'a')",
    )
    job.tables.clear()
    job.tables["marked"] = {"from": "db.items", "deletes": "mark", "columns": {"op": "_source.op"}}
    job.tables["versions"] = {"from": "db.items", "history": True}
    job.once()
    db.sql("UPDATE items SET v = 'b' WHERE id = 1", "DELETE FROM items WHERE id = 2")
    job.once()
    db.sql("DROP TABLE high")
    assert "merged" in job.once()
    marked = sorted((row["id"], row["v"], row["op"], row["_deleted"]) for row in job.rows("marked"))
    assert marked == [(1, "b", "update", False), (2, "a", "delete", True), (11, "a", "delete", True)]
    versions = sorted((row["id"], row["v"], row["_valid_to"] is None) for row in job.rows("versions"))
    assert versions == [(1, "a", False), (1, "b", True), (2, "a", False), (11, "a", False)]
    job.command("verify")
    lakerace("delete", job.table("marked"), "--where=id = 1", "--soft")
    job.command("verify", status=1)
    job.command("verify", "--repair")
    assert [row["_deleted"] for row in sorted(job.rows("marked"), key=lambda row: row["id"])] == [False, True, True]


def test_a_column_that_select_leaves_out_stays_out_under_any_name(db, job):
    db.sql("CREATE TABLE items (id int PRIMARY KEY, addr_city text, card text)")
    db.sql("INSERT INTO items VALUES (1, 'Oslo', 'secret')")
    job.tables["{table}"]["select"] = ["id", "addr_*"]
    job.once()
    db.sql("ALTER TABLE items RENAME card TO addr_card", "ALTER TABLE items ADD addr_zip int, ADD pin int")
    db.sql("INSERT INTO items VALUES (2, 'Bern', 'secret', 3000, 1234)")
    job.once()
    expected = [{"id": 1, "addr_city": "Oslo", "addr_zip": None}, {"id": 2, "addr_city": "Bern", "addr_zip": 3000}]
    assert job.rows("items") == ordered(expected)


@pytest.mark.parametrize("table_type", TYPES)
def test_other_engines_read_versions_and_marks(tmp_path, all_read, table_type):
    def day(number):
        return datetime.datetime(2026, 1, number)

    def load(name, **keeps):
        (tmp_path / name).mkdir()
        schema = {"id": "int", "part": "string", "v": "int", "at": "timestamptz"}
        pipeline = Pipeline(tmp_path / name, schema, type=table_type, ordering="at", partition_by=["part"], **keeps)
        for changes in ([(1, "a", 1), (2, "a", 1), (3, "a", 1)], [(1, "a", 2), (1, "b", 3), (2, None, 2), (3, "a", 1)]):
            rows = [
                {"id": key, "part": part, "v": at, "at": f"{day(at)}Z", "gone": not part} for key, part, at in changes
            ]
            pipeline.run(*rows)
        return pipeline.table

    def row(key, part, number, **more):
        return {"id": key, "part": part, "v": number, "at": day(number)} | more

    spans = [(1, "a", 1, 2), (1, "a", 2, 3), (1, "b", 3, None), (2, "a", 1, 2), (3, "a", 1, 1), (3, "a", 1, None)]
    versions = [row(key, part, at, _valid_from=day(at), _valid_to=end and day(end)) for key, part, at, end in spans]
    all_read(load("versions", history=True), ordered(versions))
    marked = [row(1, "b", 3, _deleted=False), row(2, "a", 2, v=1, _deleted=True), row(3, "a", 1, _deleted=False)]
    all_read(load("marked", deletes="mark"), ordered(marked))
