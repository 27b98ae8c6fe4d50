"""The application comes first: none of its statements fails because of a job, or waits for one."""

import subprocess

import psycopg
import pytest
from cable import Gate
from live import needs_newest
from support import BINARY, ENVIRONMENT, wait_for

# It is 30 MB as text, and so few pages that one reader copies it while the others have nothing to do.
BIG = """CREATE TABLE big (id int PRIMARY KEY, v text); CREATE TABLE other (id int PRIMARY KEY);
         INSERT INTO big SELECT id, repeat('v', 100000) FROM generate_series(1, 300) id"""
# A statement that waited for a load which the gate holds would fail by this.
IMPATIENT = "SET lock_timeout = '10s'"
PARCELS = "CREATE TABLE parcels (id int PRIMARY KEY, grams int, kilos int GENERATED ALWAYS AS (grams / 1000) {})"


def ours(db, condition):
    sessions = f"pg_stat_activity WHERE datname = '{db.name}' AND application_name = 'lakerace'"
    return db.sql(f"SELECT state, query FROM {sessions} AND {condition}")


def works(db, statement):
    try:
        db.sql(statement)
    except (psycopg.errors.ObjectNotInPrerequisiteState, psycopg.errors.InvalidColumnReference):
        return False
    return True


@pytest.mark.parametrize("ddl", ["ALTER TABLE big ADD c int DEFAULT 0", "CREATE INDEX CONCURRENTLY ON other (id)"])
def test_a_stalled_load_gives_way_and_starts_again(db, job, ddl):
    db.sql(BIG)
    with Gate(job, 1_000_000) as gate:
        job.start("--workers=3").wait_for(gate.is_holding.is_set)
        wait_for(lambda: not ours(db, "state LIKE 'idle in%'"))
        assert ours(db, "backend_xmin IS NOT NULL")
        db.sql(IMPATIENT, ddl, "DELETE FROM big WHERE id > 2")
        gate.is_open.set()
        job.wait_for_rows("big", db.rows("big"))
        wait_for(lambda: not ours(db, "backend_xmin IS NOT NULL AND now() - xact_start > '1s'"))
        job.stop()
    assert ("public.big has changed" if "big" in ddl else "gave way") in job.log()
    assert job.log().count("loading public.big") == 2


def test_a_stalled_verify_gives_way(db, job):
    db.sql(BIG)
    job.once()
    (job.folder / "log").write_text("loading")
    with Gate(job, 1_000_000) as gate:
        job.command("validate")
        command = [BINARY, "verify", job.file, "--table", "big"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT) as verify:
            wait_for(gate.is_holding.is_set)
            try:
                db.sql(IMPATIENT, "ALTER TABLE big ALTER v SET DEFAULT 'v'")
            finally:
                gate.is_open.set()
            assert verify.communicate()[0] == "big: equal, 300 rows\n"


def test_a_killed_load_leaves_no_session(db, job):
    db.sql(BIG)
    with Gate(job, 1_000_000) as gate:
        job.start().wait_for(gate.is_holding.is_set)
        job.kill()
    wait_for(lambda: not ours(db, "true"))


@pytest.mark.parametrize("statement", ["LOCK TABLE a", "DROP TABLE a"])
def test_a_locked_table_holds_no_other_up(db, job, statement):
    db.sql(*(f"CREATE TABLE {name} (id int PRIMARY KEY)" for name in "ab"))
    job.once()
    with db.connect() as connection:
        connection.execute(statement)
        job.start().wait_for(lambda: db.slot("active"))
        db.sql("ALTER TABLE b ADD v int", "INSERT INTO b VALUES (1, 1)")
        job.wait_for_rows("b", db.rows("b"))
        assert not ours(db, "wait_event_type = 'Lock'")
    db.sql("ALTER TABLE b ADD w int", "INSERT INTO b VALUES (2, 2, 2)")
    job.wait_for_rows("b", db.rows("b"))
    job.stop()


def test_migrations_in_the_first_moments_of_loads_all_finish(db, job):
    names = [f"t{number}" for number in range(4)]
    for name in names:
        db.sql(f"CREATE TABLE {name} (id int PRIMARY KEY); INSERT INTO {name} SELECT generate_series(1, 2000)")
    job.start()
    for name in names:
        job.wait_for(lambda name=name: f"loading public.{name}" in job.log())
        db.sql(IMPATIENT, *(f"ALTER TABLE {name} ADD c{number} int DEFAULT 0" for number in range(3)))
    job.stop()
    job.once()
    assert all(job.rows(name) == db.rows(name) for name in names)


@pytest.mark.parametrize("generated", ["VIRTUAL", "STORED"])
@needs_newest
def test_a_generated_column_in_the_identity_does_not_block_updates(db, job, generated):
    db.sql(PARCELS.format(generated), "ALTER TABLE parcels REPLICA IDENTITY FULL")
    db.sql("INSERT INTO parcels VALUES (1, 500), (2, 700)")
    job.once()
    db.sql("UPDATE parcels SET grams = 800 WHERE id = 1", "DELETE FROM parcels WHERE id = 2")
    wait_for(lambda: db.value("SELECT pg_stat_get_tuples_deleted('parcels'::regclass)") == 1)
    assert ("loading" in job.once()) == (generated == "VIRTUAL")
    assert [(row["id"], row["grams"]) for row in job.rows("parcels")] == [(1, 800)]


@needs_newest
def test_a_table_that_loses_its_identity_is_repaired_also_while_a_load_waits(db, job):
    losses = {
        "keyed": "ALTER TABLE keyed DROP CONSTRAINT keyed_pkey",
        "whole": "ALTER TABLE whole ADD twice int GENERATED ALWAYS AS (id * 2) VIRTUAL",
        "parted": "CREATE TABLE part_2 PARTITION OF parted DEFAULT",
    }
    db.sql(
        "CREATE TABLE keyed (id int PRIMARY KEY); CREATE TABLE whole (id int); ALTER TABLE whole REPLICA IDENTITY FULL",
        "CREATE TABLE parted (id int) PARTITION BY LIST (id)",
        "CREATE TABLE part_1 PARTITION OF parted FOR VALUES IN (1)",
        "ALTER TABLE part_1 REPLICA IDENTITY FULL",
    )
    job.once()
    db.sql("CREATE TABLE other (id int PRIMARY KEY)")
    with db.connect() as connection:
        connection.execute("INSERT INTO other VALUES (1)")
        job.start().wait_for(lambda: ours(db, "query LIKE 'CREATE_REPLICATION_SLOT%'"))
        for table, loss in losses.items():
            db.sql(loss)
            job.wait_for(lambda table=table: works(db, f"DELETE FROM {table}"))


def test_a_job_repairs_its_publication_before_it_refuses_the_pipeline(db, job):
    db.sql("CREATE TABLE t (id int PRIMARY KEY)")
    job.once()
    db.sql("ALTER TABLE t DROP CONSTRAINT t_pkey")
    assert "refuses updates and deletes of public.t" in job.command("validate", "--connect", status=None)
    assert not works(db, "DELETE FROM t")
    job.once(status=None)
    assert works(db, "DELETE FROM t")


@needs_newest
def test_the_users_publication_is_reported_and_left_alone(db, job):
    db.sql(PARCELS.format("STORED"), "ALTER TABLE parcels REPLICA IDENTITY FULL", "CREATE TABLE t (id int PRIMARY KEY)")
    db.sql("CREATE PUBLICATION lake WITH (publish_via_partition_root)", "ALTER PUBLICATION lake ADD TABLE t")
    job.source["publication"] = "lake"
    advice = job.command("validate", "--connect", status=1).rpartition("superuser: ")[2]
    db.sql(advice)
    assert works(db, "DELETE FROM parcels")
    job.start().wait_for(lambda: "loading" in job.log())
    db.sql("ALTER TABLE parcels ADD pounds int GENERATED ALWAYS AS (grams / 454) VIRTUAL")
    job.wait_for(lambda: "refuses updates and deletes of public.parcels" in job.log())
    assert db.value("SELECT count(*) FROM pg_publication_tables WHERE pubname = 'lake'") == 2
