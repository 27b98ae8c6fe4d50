"""Loads that are killed go on from where they were, beside an application that moves rows between their ranges."""

import itertools
import json
import random
import re

import pytest
from live import Job
from mysql import on_both
from support import ordered, writes
from test_migrations import OnMysql, OnPostgres

ROWS = 24_000
TABLES = {
    "mirror": {"from": "db.t", "partition_by": ["part"]},
    "copied": {"from": "db.t", "type": "copy_on_write", "ordering": "v"},
    "versions": {"from": "db.t", "history": True},
    "counted": {"sql": "SELECT count(*) AS n FROM mirror"},
}


def loaded_rows(job, table):
    """How many the table's last part has, by its record."""
    try:
        return json.loads((job.table(table) / ".hoodie/.aux/lakerace/precommit/write.json").read_text())["positions"][
            "db"
        ]["rows"]
    except FileNotFoundError:
        return 0


class Application:
    """Every 40th row has a value that Postgres stores apart, and leaves out of an update."""

    def __init__(self, server, session):
        self.run = lambda statement: server.run(session, statement)
        self.rng, self.numbers = random.Random(1), itertools.count(1)
        self.large = list(range(40, ROWS + 1, 40))
        self.run("CREATE TABLE t (id int PRIMARY KEY, part int NOT NULL, v int NOT NULL, pad text, story text)")

    def change(self):
        """A key moves to the start or to the end, and another row takes the old one."""
        for _ in range(12):
            number, place = next(self.numbers), self.rng.randrange(len(self.large))
            old, new = self.large[place], self.rng.choice([-number, ROWS + number])
            self.large[place] = new
            self.run(f"UPDATE t SET id = {new}, v = v + 1 WHERE id = {old}")
            if number % 2:
                self.run(f"INSERT INTO t VALUES ({old}, 0, 1000, 'taken', repeat('{number}', 3000))")
            self.run(f"UPDATE t SET v = v + 1, part = 1 - part WHERE id = {self.rng.choice(self.large)}")
            self.run(f"DELETE FROM t WHERE id = {self.rng.randrange(0, ROWS, 2) + 1}")

    def load_through_kills(self, job, kills, table="mirror"):
        before = job.rows(table) or []
        for _ in range(kills):
            loaded = loaded_rows(job, table)
            job.start(f"--workers={self.rng.randint(1, 3)}", "--set=sources.db.load_rate=6000")
            job.wait_for(lambda loaded=loaded: loaded_rows(job, table) > loaded)
            job.kill()
            assert job.rows(table) == before
            self.change()
        said = job.once()
        assert re.search(r"going on after \d+ rows", said) and "begins anew" not in job.log() + said

    def assert_kept_by(self, job):
        expected = ordered(self.run("SELECT * FROM t"))
        assert job.rows("mirror") == job.rows("copied") == expected and job.rows("counted") == [{"n": len(expected)}]
        versions = job.rows("versions")
        current = [{name: row[name] for name in expected[0]} for row in versions if row["_valid_to"] is None]
        assert ordered(current) == expected
        assert len({(row["id"], row["v"], row["pad"]) for row in versions}) == len(versions)


def fill_postgres(db):
    db.sql("ALTER TABLE t ALTER story SET STORAGE EXTERNAL")
    values = "n, n % 2, 0, repeat('x', 300), CASE WHEN n % 40 = 0 THEN repeat(n::text, 3000) END"
    db.sql(f"INSERT INTO t SELECT {values} FROM generate_series(1, {ROWS}) n", "ANALYZE t")


def test_postgres_goes_on_with_a_first_load_and_with_a_repeated_one(db, tmp_path, hudi_rs):
    server = OnPostgres(db)
    with server.connect() as session, Job(tmp_path, server.source, TABLES) as job:
        application = Application(server, session)
        fill_postgres(db)
        application.load_through_kills(job, 3)
        application.assert_kept_by(job)
        for table in ("mirror", "copied"):
            assert len(writes(job.table(table))) == 1 and hudi_rs.read(job.table(table)) == job.rows(table)

        # Rows change and go without being logged.
        db.sql("ALTER TABLE t RENAME TO earlier", "CREATE TABLE t (LIKE earlier INCLUDING ALL)")
        db.sql("INSERT INTO t SELECT * FROM earlier WHERE id % 1000 != 7", "DROP TABLE earlier")
        db.sql("UPDATE t SET v = v + 1 WHERE id % 1000 = 9", "ANALYZE t")
        application.load_through_kills(job, 2)
        application.assert_kept_by(job)
        assert writes(job.table("mirror"))[-1]["updates"] < 200


def test_a_load_that_was_killed_before_its_first_checkpoint_does_not_wait_for_the_next(db, tmp_path):
    server = OnPostgres(db)
    flags = ["--set=sources.db.load_rate=2000", "--set=checkpoint.interval=1h"]
    with server.connect() as session, Job(tmp_path, server.source, {"mirror": TABLES["mirror"]}) as job:
        application = Application(server, session)
        fill_postgres(db)
        job.start(*flags).wait_for(lambda: any(job.table("mirror").glob(".hoodie/timeline/*.inflight")))
        job.kill()
        assert loaded_rows(job, "mirror") == 0
        job.start(*flags).wait_for(lambda: loaded_rows(job, "mirror"))
        job.kill()
        application.change()
        assert "going on after" in job.once()
        assert job.rows("mirror") == db.rows("t")


def test_spark_reads_a_load_only_once_all_its_parts_are_there(db, tmp_path, spark):
    server = OnPostgres(db)
    with server.connect() as session, Job(tmp_path, server.source, {"mirror": TABLES["mirror"]}) as job:
        application = Application(server, session)
        fill_postgres(db)
        job.start("--set=sources.db.load_rate=6000").wait_for(lambda: loaded_rows(job, "mirror"))
        job.stop()
        assert spark.read(job.table("mirror")) == []
        application.change()
        assert "going on after" in job.once()
        assert spark.read(job.table("mirror")) == db.rows("t")


@on_both
def test_mysql_goes_on_with_a_load(mysql, tmp_path):
    server = OnMysql(mysql)
    with server.connect() as session, Job(tmp_path, server.source, TABLES) as job:
        application = Application(server, session)
        mysql.fill("t", ROWS, "n, n % 2, 0, 'x', NULL")
        mysql.run("ANALYZE TABLE t")
        application.load_through_kills(job, 3)
        application.assert_kept_by(job)


@pytest.fixture
def killed_load(db, tmp_path):
    """A job that was killed after the first part of its load."""
    server = OnPostgres(db)
    with server.connect() as session, Job(tmp_path, server.source, {"mirror": TABLES["mirror"]}) as job:
        Application(server, session)
        fill_postgres(db)
        job.start("--set=sources.db.load_rate=6000").wait_for(lambda: loaded_rows(job, "mirror"))
        job.kill()
        yield job


@pytest.mark.parametrize(
    "statement", ["VACUUM FULL t", "TRUNCATE t; INSERT INTO t VALUES (1, 1, 1)", "ALTER TABLE t ADD n int DEFAULT 3"]
)
def test_a_load_begins_anew_if_its_table_was_rewritten_or_altered(db, killed_load, statement):
    job = killed_load
    db.sql("DELETE FROM t WHERE id < 5000", statement)
    job.once()
    assert job.rows("mirror") == db.rows("t")


def test_a_file_that_lands_after_its_part_was_given_up_never_counts(db, killed_load):
    job = killed_load
    job.once()
    part = min((job.table("mirror") / ".hoodie/.aux/lakerace/rolled-back").iterdir()).suffix[1:]
    base = next(job.table("mirror").glob("part=0/*.parquet"))
    late = base.with_name(f"late-0_0-{part}-0_{base.name.rsplit('_', 1)[1]}")
    late.write_bytes(base.read_bytes())
    assert job.rows("mirror") == db.rows("t")
    job.once()
    assert not late.exists()
