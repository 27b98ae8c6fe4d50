"""Replication from a real Postgres: crashes, positions, access, and `verify`."""

import json
import random
import shutil
import time

import pytest
from cable import Gate
from live import Job, Server
from postgres import Database
from support import ENVIRONMENT, ROOT, lakerace, ordered, read, timeline, wait_for, writes

BANK = [f"pgbench_{name}" for name in ("accounts", "branches", "history", "tellers")]
ITEMS = "CREATE TABLE items (id int PRIMARY KEY, v text)"


def test_pgbench_through_kills_and_server_restarts(db, job, hudi_rs):
    assert db.pgbench("-i", "-s", 2).wait() == 0
    job.pipeline["runtime"] = {"memory": "64MiB"}
    chance, load = random.Random(5), db.pgbench("-n", "-c", 2, "-R", 300, "-T", 600)
    # The accounts are 20 MB as sent, mostly padding. This memory buffers fewer of their rows than the gate passes.
    with Gate(job, 19_000_000):
        job.start("--workers=2", "--set=runtime.memory=16MiB")
        job.wait_for(lambda: list(job.table(BANK[0]).glob("*.parquet")))
        job.kill()
    assert not writes(job.table(BANK[0])), "the kill was to come during the first load"
    for workers in (3, 1, 2, 3):
        job.start(f"--workers={workers}").wait_for_commits(BANK[0], 2)
        time.sleep(chance.random() * 0.4)
        job.kill()
    job.start().wait_for_commits(BANK[0], 1)
    for is_crash in (False, True):
        db.server.stop(kill=is_crash)
        load.wait()
        db.server.start()
        load = db.pgbench("-n", "-c", 2, "-R", 300, "-T", 600)
        job.wait_for_commits(BANK[0], 3)
    assert job.command("verify", "--table", BANK[0]) == ""
    load.kill()
    load.wait()
    job.stop()
    assert "trying again" in job.log()
    job.once()
    # The cast takes the padding off `char(n)`, and its column takes the place of the first.
    expected = {table: db.rows(table, "*, filler::text") for table in BANK}
    for table in BANK:
        assert job.rows(table) == expected[table], table
    assert hudi_rs.read(job.table(BANK[0])) == expected[BANK[0]]


def test_each_commit_holds_whole_transactions(db, job):
    db.sql("CREATE TABLE funds AS SELECT id, 100 AS amount FROM generate_series(1, 3000) id")
    db.sql("ALTER TABLE funds ADD PRIMARY KEY (id)")
    job.once()
    shift = "UPDATE funds SET amount = amount + CASE WHEN id <= 1500 THEN 1 ELSE -1 END"
    db.sql(*[shift] * 5)
    job.once("--set=checkpoint.max_records=100", "--set=runtime.memory=1MiB")
    commits = writes(job.table("funds"))
    assert len(commits) == 6
    for commit in commits:
        assert sum(row["amount"] for row in read(job.table("funds"), "--as-of", commit["instant"])) == 300_000


def test_the_slot_follows_idle_tables_but_not_past_a_stopped_one(db, job):
    db.sql(ITEMS, "CREATE TABLE calm (id int PRIMARY KEY)", "CREATE TABLE noise (v int)", "INSERT INTO calm VALUES (1)")
    job.source["exclude"] = ["noise"]
    job.tables["items"] = {"from": "db.items", "columns": {"n": "CAST(v AS int)"}}
    job.start().wait_for(lambda: job.rows("calm") and job.rows("items") == [] and writes(job.table("items")))
    files = {path: path.stat().st_mtime_ns for path in job.table("calm").rglob("*")}

    def write_elsewhere():
        db.sql("INSERT INTO noise SELECT generate_series(1, 1000)")
        return db.value("SELECT pg_current_wal_lsn() - '0/0'")

    end = write_elsewhere()
    job.wait_for(lambda: db.slot("confirmed_flush_lsn - '0/0'") >= end)
    assert files == {path: path.stat().st_mtime_ns for path in job.table("calm").rglob("*")}

    db.sql("INSERT INTO items VALUES (1, 'one')")
    bad = db.value("SELECT pg_current_wal_lsn() - '0/0'")
    job.wait_for(lambda: "items has stopped" in job.log())
    write_elsewhere()
    db.sql("INSERT INTO calm VALUES (2)")
    job.wait_for_rows("calm", [{"id": 1}, {"id": 2}])
    job.stop(status=1)
    assert "public.items, change 1 of the transaction at" in job.log()
    assert db.slot("confirmed_flush_lsn - '0/0'") < bad
    job.tables["items"]["columns"]["n"] = "TRY_CAST(v AS int)"
    assert "loading" not in job.once()
    assert job.rows("items") == ordered([{"id": 1, "v": "one", "n": None}])


@pytest.mark.parametrize("fault", ["dropped", "moved"])
def test_a_lost_slot_stops_the_job_until_it_is_repaired(db, job, fault):
    db.sql(ITEMS, "INSERT INTO items VALUES (1, 'a'), (2, 'b')")
    job.once()
    db.sql("DELETE FROM items WHERE id = 1", "INSERT INTO items VALUES (3, 'c')")
    if fault == "dropped":
        db.drop_slots()
    else:
        db.slot("pg_replication_slot_advance(slot_name, pg_current_wal_lsn())")
    said = job.once(status=1)
    assert "are missing" in said and "--repair" in said and ("no longer exists" in said) == (fault == "dropped")
    assert len(job.rows("items")) == 2 and job.rows("items") != db.rows("items")
    job.command("verify", status=1)
    job.command("verify", "--repair")
    db.sql("INSERT INTO items VALUES (4, 'd')")
    job.once()
    assert job.rows("items") == db.rows("items")


def test_a_table_that_the_source_went_on_without_is_loaded_again(db, job):
    names = ["kept", "left_out", "removed", "restored"]
    db.sql(*(f"CREATE TABLE {name} (id int PRIMARY KEY); INSERT INTO {name} VALUES (1)" for name in names))
    job.once()
    lakerace("savepoint", job.table("restored"))
    saved = writes(job.table("restored"))[-1]["instant"]
    db.sql(*(f"INSERT INTO {name} VALUES (2)" for name in names))
    job.once("--set=sources.db.exclude=[left_out]")
    lakerace("restore", job.table("restored"), "--to", saved)
    lakerace("compact", job.table("kept"))
    shutil.rmtree(job.table("removed"))
    said = job.once()
    assert [name for name in names if f"loading public.{name}" in said] == names[1:]
    assert all(job.rows(name) == db.rows(name) for name in names)


@pytest.mark.parametrize("is_running", [False, True])
def test_verify_finds_differences_and_repairs_only_their_table(db, job, is_running):
    db.sql(ITEMS, "CREATE TABLE notes (v text)", "INSERT INTO notes VALUES ('x'), ('x')")
    db.sql("INSERT INTO items SELECT id, 'v' FROM generate_series(1, 9) id")
    job.once()
    assert lakerace("verify", job.file).stdout == "items: equal, 9 rows\nnotes: equal, 2 rows\n"
    lakerace("delete", job.table("items"), "--where", "id = 3")
    # No DDL hides changes from a job, so the catalog is edited by hand.
    persistence = "UPDATE pg_class SET relpersistence = '{}' WHERE oid = 'items'::regclass"
    db.sql(persistence.format("u"), "UPDATE items SET v = 'w' WHERE id = 4", "DELETE FROM items WHERE id > 7")
    db.sql(persistence.format("p"))
    if is_running:
        job.start().wait_for(lambda: db.slot("active"))
    found = lakerace("verify", job.file, status=1).stdout
    assert "items: differs: of 7 rows, 1 are missing and 1 different, and it has 2 more" in found
    assert all(f'"{key}"' in found for key in (3, 4, 8, 9))
    assert "no table named item " in job.command("verify", "--table", "item", status=2)
    notes = timeline(job.table("notes"))
    job.command("verify", "--repair")
    assert job.rows("items") == db.rows("items") and timeline(job.table("notes")) == notes
    job.command("verify")


def test_bad_records_are_set_aside_once(db, job):
    db.sql("CREATE TABLE prices (id int PRIMARY KEY, p numeric(5,2))", "INSERT INTO prices VALUES (1, 'NaN'), (2, 2)")
    job.source["special_values"] = "reject"
    said = job.once(status=1)
    assert "public.prices as of" in said and "column `p`" in said and '"NaN"' in said
    job.source["on_error"] = "dead_letter"
    job.once()
    db.sql("INSERT INTO prices VALUES (3, 3), (4, 'NaN')")
    job.once()
    job.once()
    assert [row["id"] for row in job.rows("prices")] == [2, 3]
    raws = sorted((json.loads(row["raw"]) for row in job.rows("db_rejects")), key=lambda raw: raw["id"])
    assert raws == [{"id": "1", "p": "NaN"}, {"id": "4", "p": "NaN"}]


def test_validate_names_statements_that_fix_everything(tmp_path):
    with Server("postgres") as server:
        db = Database(server)
        db.sql("CREATE ROLE reader LOGIN PASSWORD 'p@ss/word'", "CREATE SCHEMA shop", "CREATE TABLE shop.log (v int)")
        db.sql('CREATE TABLE shop."Odd ""one""" (id int PRIMARY KEY, code text NOT NULL)')
        db.sql("ALTER TABLE shop.log ENABLE ROW LEVEL SECURITY", "INSERT INTO shop.log VALUES (1)")
        server.start("--set=wal_level=replica", "--set=max_replication_slots=1")
        url = db.url.replace("lakerace:lakerace-secret", "reader:p%40ss%2Fword")
        tables = {"{table}": {"from": "db"}, "Odd__one_": {"from": 'db.Odd "one"', "key": ["code"]}}
        job = Job(tmp_path, {"type": "postgres", "url": url}, tables)
        said = job.command("validate", "--connect", status=1)
        assert "p@ss" not in said and "p%40ss" not in said and not (tmp_path / "lake").exists()
        assert "ALTER SYSTEM SET wal_level = logical;" in said and "SET max_replication_slots" in said
        lines = [line for line in said.splitlines() if line.endswith(";")]
        statements = [one for line in lines for one in line.rpartition(": ")[2].split(";") if one]
        db.sql(*dict.fromkeys(statement.strip() for statement in statements))
        server.start("--set=max_replication_slots=2")
        job.command("validate", "--connect")
        job.once()
        db.sql("INSERT INTO shop.log VALUES (2)")
        job.once()
        assert job.rows("log") == db.rows("shop.log")


def test_tls_is_checked_and_passwords_stay_secret(db, job):
    db.sql(ITEMS, "INSERT INTO items VALUES (1, 'a')")
    job.source["url"] = f"{db.url}?sslmode=verify-full"
    assert "sslrootcert" in job.once(status=1)
    job.source["url"] = db.url.replace("lakerace-secret", "wrong-secret")
    said = job.once(status=1)
    assert "password authentication failed" in said and "wrong-secret" not in said
    job.source["url"] = f"{db.url}?sslmode=verify-full&sslrootcert={db.server.facts['ca']}"
    job.start().wait_for(lambda: job.rows("items") and db.slot("active"))
    ours = f"datname = '{db.name}' AND application_name = 'lakerace'"
    assert db.value(f"SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE {ours}")
    job.stop()
    stored = b"".join(path.read_bytes() for path in (job.folder / "lake").rglob("*") if path.is_file())
    assert b"lakerace-secret" not in stored and "lakerace-secret" not in job.log()


def test_a_job_that_waits_for_an_open_transaction_still_stops(db, job):
    db.sql(ITEMS)
    with db.connect() as connection:
        connection.execute("INSERT INTO items VALUES (1, 'a')")
        job.start().wait_for(lambda: "creating the replication slot" in job.log())
        job.stop()
    wait_for(lambda: not db.sql(f"SELECT 1 FROM pg_replication_slots WHERE database = '{db.name}' AND active"))
    job.once()
    assert job.rows("items") == db.rows("items")


def test_the_example_runs(db, tmp_path):
    db.sql(ITEMS, "INSERT INTO items VALUES (1, 'a')", "CREATE TABLE tmp_items (id int)")
    example, environment = ROOT / "pipelines/postgres.yaml", ENVIRONMENT | {"POSTGRES_URL": db.url}
    lakerace("run", example, "--once", f"--set=warehouse={tmp_path}", environment=environment)
    assert read(tmp_path / "ods_items") == db.rows("items") and not (tmp_path / "ods_tmp_items").exists()


def test_a_pattern_that_matches_no_table_is_blamed(db, job):
    db.sql("CREATE TABLE t (id int PRIMARY KEY)")
    job.source["tables"] = ["t", "sale.*"]
    assert "no table that this user can see matches `sale.*`" in job.command("validate", "--connect")
