"""Changes of which Postgres's log tells nothing, and DDL that is undone before the next look at the catalog."""

import shutil
import subprocess
from pathlib import Path

import pytest
from live import Job, Server, needs_newest
from postgres import Database
from support import ordered, wait_for

PARTITIONED = """CREATE TABLE @ (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
                 CREATE TABLE @_old PARTITION OF @ FOR VALUES FROM (0) TO (10); INSERT INTO @ VALUES (1, 'first')"""
NEW = "CREATE TABLE @_new PARTITION OF @ FOR VALUES FROM (10) TO (20)"
LIKE = "CREATE TABLE @_new (LIKE @)"
ATTACH = "ALTER TABLE @ ATTACH PARTITION @_new FOR VALUES FROM (10) TO (20)"
FILL = "INSERT INTO @ VALUES (11, 'new')"
# `@` is the table. Each statement is a transaction. The cases that begin with `kept` must not load it again.
PARTITIONS = {
    "kept_created": [NEW, FILL],
    "kept_attached_empty": [f"{LIKE}; {ATTACH}"],
    "kept_nested": [f"{NEW} PARTITION BY LIST (id)", "CREATE TABLE @_leaf PARTITION OF @_new DEFAULT", FILL],
    "fixed": [
        "ALTER TABLE @ DETACH PARTITION @_old",
        "UPDATE @_old SET v = 'fixed'",
        "ALTER TABLE @ ATTACH PARTITION @_old FOR VALUES FROM (0) TO (10)",
    ],
    "dropped": [NEW, FILL, "DROP TABLE @_new"],
    "emptied": [NEW, FILL, "TRUNCATE @_new"],
    "emptied_at_once": [f"{NEW}; {FILL}; TRUNCATE @_new"],
    "savepoint": [f"BEGIN; {LIKE}; SAVEPOINT s; INSERT INTO @_new VALUES (11, 'early'); RELEASE s; {ATTACH}; COMMIT"],
    "nested": [
        f"{LIKE} PARTITION BY LIST (id)",
        "CREATE TABLE @_leaf PARTITION OF @_new DEFAULT",
        "INSERT INTO @_new VALUES (11, 'early')",
        ATTACH,
    ],
    "unlogged": ["ALTER TABLE @_old SET UNLOGGED", "INSERT INTO @ VALUES (2, 'x')", "ALTER TABLE @_old SET LOGGED"],
}

PLAIN = """CREATE TYPE @_mood AS ENUM ('fine'); CREATE TYPE @_pair AS (mood @_mood, n int);
           CREATE TABLE @ (id int PRIMARY KEY, n int, a text, b text, net cidr, mood @_mood, pair @_pair[]);
           INSERT INTO @ VALUES (1, 1, 'a', 'b', '192.0.2.1/32', 'fine', ARRAY[('fine', 1)::@_pair])"""
SWAP = "ALTER TABLE @ RENAME a TO x; ALTER TABLE @ RENAME b TO a; ALTER TABLE @ RENAME x TO b"
COLUMNS = {
    "kept_vacuumed": ["ALTER TABLE @ ALTER n SET DEFAULT 1", "VACUUM FULL @"],
    "kept_identity": ["UPDATE @ SET n = 2", "ALTER TABLE @ REPLICA IDENTITY FULL"],
    "default_hidden": ["ALTER TABLE @ ADD c int DEFAULT 7; ALTER TABLE @ ALTER c DROP DEFAULT, ALTER n TYPE bigint"],
    "doubled": ["ALTER TABLE @ ALTER n TYPE bigint USING n * 2"],
    "added_twice": ["ALTER TABLE @ ADD c int", "UPDATE @ SET c = 1", "ALTER TABLE @ DROP c", "ALTER TABLE @ ADD c int"],
    "swapped": [SWAP, "UPDATE @ SET n = 2", SWAP],
    "written_otherwise": ["ALTER TABLE @ ALTER net TYPE inet"],
    "new_label": [
        "ALTER TYPE @_mood ADD VALUE 'ok'",
        "UPDATE @ SET mood = 'ok'",
        "ALTER TYPE @_mood RENAME VALUE 'ok' TO 'good'",
    ],
    "label_and_back": [
        "ALTER TYPE @_mood RENAME VALUE 'fine' TO 'ok'",
        "UPDATE @ SET n = 2",
        "ALTER TYPE @_mood RENAME VALUE 'ok' TO 'fine'",
    ],
    "label_in_composite": ["ALTER TABLE @ ALTER mood TYPE text", None, "ALTER TYPE @_mood RENAME VALUE 'fine' TO 'ok'"],
    "lent": [
        "CREATE TABLE @_root (LIKE @ INCLUDING ALL) PARTITION BY LIST (id)",
        None,
        "ALTER TABLE @_root ATTACH PARTITION @ DEFAULT",
        "UPDATE @ SET n = 2",
        "ALTER TABLE @_root DETACH PARTITION @",
    ],
}


def as_text(db, table):
    """The rows, with the types that the lake has as text so."""
    query = f"SELECT to_jsonb(t) || jsonb_build_object('pair', pair::text[]) AS row FROM {table} t"
    return ordered(row["row"] for row in db.sql(query))


@pytest.mark.parametrize("subject", ["partitions", "columns"])
def test_ddl_between_two_runs(db, job, subject):
    create, cases = (PARTITIONED, PARTITIONS) if subject == "partitions" else (PLAIN, COLUMNS)
    later = []
    for name, statements in cases.items():
        # What comes before a `None` is done before the first run.
        first = statements.index(None) if None in statements else -1
        db.sql(*(statement.replace("@", name) for statement in [create, *statements[: max(first, 0)]]))
        later += [statement.replace("@", name) for statement in statements[first + 1 :]]
    job.once()
    db.sql(*later)
    said = job.once()
    for name in cases:
        assert job.rows(name) == (db.rows(name) if subject == "partitions" else as_text(db, name)), name
        assert (f"loading public.{name} " in said) != name.startswith("kept"), (name, said)


def test_an_unlogged_partition_stops_its_table(db, job):
    db.sql(PARTITIONED.replace("@", "t"), "CREATE TABLE other (id int PRIMARY KEY)")
    job.start().wait_for(lambda: job.rows("t") and db.slot("active"))
    db.sql(NEW.replace("TABLE", "UNLOGGED TABLE").replace("@", "t"), FILL.replace("@", "t"))
    job.wait_for(lambda: 'logs no changes of the partition "t_new"' in job.log())
    db.sql("INSERT INTO other VALUES (1)")
    job.wait_for_rows("other", [{"id": 1}])
    job.stop(status=1)
    db.sql("ALTER TABLE t_new SET LOGGED")
    job.once()
    assert job.rows("t") == db.rows("t")


@pytest.mark.parametrize("tables", ["ALL TABLES", "TABLES IN SCHEMA public"])
@needs_newest
def test_a_table_leaves_the_users_publication_for_a_while(db, job, tables):
    names = ["unlogged", "truncated", "moved"]
    db.sql(*(f"CREATE TABLE {name} (id int PRIMARY KEY, v text)" for name in names), "CREATE SCHEMA elsewhere")
    db.sql(f"CREATE PUBLICATION lake FOR {tables}")
    job.source["publication"] = "lake"
    job.once()
    db.sql("ALTER TABLE unlogged SET UNLOGGED", "INSERT INTO unlogged VALUES (1)", "ALTER TABLE unlogged SET LOGGED")
    db.sql("INSERT INTO truncated VALUES (1)", "TRUNCATE truncated", "INSERT INTO truncated VALUES (2)")
    db.sql("ALTER TABLE moved SET SCHEMA elsewhere", "INSERT INTO elsewhere.moved VALUES (1)")
    db.sql("ALTER TABLE elsewhere.moved SET SCHEMA public")
    assert "loading public.truncated" not in job.once()
    assert all(job.rows(name) == db.rows(name) for name in names)
    db.sql("ALTER PUBLICATION lake SET (publish = 'insert')", "DELETE FROM moved")
    db.sql("ALTER PUBLICATION lake SET (publish = 'insert, update, delete, truncate')")
    job.once()
    assert job.rows("moved") == []


def test_an_identity_that_was_narrowed_for_a_while(db, job):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, mail text); ALTER TABLE t REPLICA IDENTITY FULL")
    db.sql("INSERT INTO t VALUES (1, 'a')")
    job.tables["{table}"]["key"] = ["mail"]
    job.once()
    db.sql("ALTER TABLE t REPLICA IDENTITY DEFAULT", "UPDATE t SET mail = 'b'", "ALTER TABLE t REPLICA IDENTITY FULL")
    job.once()
    assert job.rows("t") == db.rows("t")


def delete_unlogged(db, value):
    db.sql(f"DELETE FROM log WHERE v = {value}")
    wait_for(lambda: db.value("SELECT pg_stat_get_tuples_deleted('log'::regclass)") == 1)


@needs_newest
def test_deletes_without_an_identity_outlast_the_statistics(db, job):
    db.sql("CREATE TABLE log AS SELECT generate_series(1, 3) AS v")
    job.once()
    delete_unlogged(db, 1)
    db.sql("SELECT pg_stat_reset()")
    assert "statistics were reset" in job.once() and job.rows("log") == db.rows("log")
    delete_unlogged(db, 2)
    db.server.stop(kill=True)
    db.server.start()
    assert "statistics were reset" in job.once() and job.rows("log") == db.rows("log")


def test_a_new_timeline_is_followed_only_if_it_has_what_was_read(tmp_path):
    def begin_timeline():
        (data / "recovery.signal").touch()
        server.start()
        wait_for(lambda: not db.value("SELECT pg_is_in_recovery()"))

    with Server("postgres", "--set=restore_command=false", "--set=fsync=off") as server:
        db, data = Database(server), Path(server.folder) / "data"
        db.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)", "CREATE TABLE noise (v int)")
        job = Job(tmp_path, {"type": "postgres", "url": db.url, "tables": ["t"]})
        job.once()
        server.stop()
        begin_timeline()
        db.sql("INSERT INTO t VALUES (2)")
        assert "loading" not in job.once() and job.rows("t") == db.rows("t")

        server.stop()
        subprocess.run(["cp", "-a", data, data.with_name("backup")], check=True)
        server.start()
        db.sql("INSERT INTO t VALUES (3)")
        job.once()
        server.stop()
        shutil.rmtree(data)
        data.with_name("backup").rename(data)
        begin_timeline()
        db.sql("INSERT INTO t VALUES (4)", "INSERT INTO noise SELECT generate_series(1, 9999)")
        db.sql("INSERT INTO t VALUES (5)")
        assert "another timeline" in job.once(status=1)
        job.command("verify", "--repair")
        db.sql("INSERT INTO t VALUES (6)")
        job.once()
        assert [row["id"] for row in job.rows("t")] == [1, 2, 4, 5, 6]

        server.start("--set=synchronous_standby_names=*")
        assert "synchronous_standby_names matches" in job.command("validate", "--connect", status=1)
