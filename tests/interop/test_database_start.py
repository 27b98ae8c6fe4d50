"""`start`, by which a database's tables skip their first load."""

from live import ARE_OLDEST, Job
from mysql import on_all
from test_migrations import OnMysql, OnPostgres


def start_at_the_latest(server, folder):
    with server.connect() as session, Job(folder, server.source | {"start": "latest"}) as job:
        server.run(session, "CREATE TABLE t (id int PRIMARY KEY)")
        server.run(session, "INSERT INTO t VALUES (1)")
        assert "loading" not in job.once() and job.rows("t") == []
        server.run(session, "INSERT INTO t VALUES (2)")
        server.run(session, "CREATE TABLE later AS SELECT 3 AS id")
        job.once()
        assert job.rows("t") == [{"id": 2}] and job.rows("later") == [{"id": 3}]
        job.command("verify", "--repair")
        assert job.rows("t") == [{"id": 1}, {"id": 2}]


def test_postgres_starts_at_the_latest(db, tmp_path):
    start_at_the_latest(OnPostgres(db), tmp_path)


@on_all
def test_mysql_starts_at_the_latest(mysql, tmp_path):
    start_at_the_latest(OnMysql(mysql), tmp_path)


def test_postgres_starts_at_a_place_that_its_slot_has(db, job):
    db.sql("CREATE TABLE t (id int PRIMARY KEY)")
    job.source |= {"start": "earliest", "slot": db.name, "publication": "lake"}
    assert "`start` is load, latest, or a place" in job.once(status=2)
    db.sql("CREATE PUBLICATION lake FOR TABLE t", f"SELECT pg_create_logical_replication_slot('{db.name}', 'pgoutput')")
    db.sql("INSERT INTO t VALUES (1)")
    place = db.value("SELECT pg_current_wal_insert_lsn()::text")
    db.sql("INSERT INTO t VALUES (2)")
    for wrong, words in [("12", "16/B374D848"), ("0/1", "are missing")]:
        job.source["start"] = wrong
        assert words in job.once(status=1)
    job.source["start"] = place
    assert "loading" not in job.once() and job.rows("t") == [{"id": 2}]


@on_all
def test_mysql_starts_at_a_place(mysql):
    mysql.run("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    if mysql.is_mariadb:
        place = mysql.run("SELECT @@gtid_binlog_pos AS gtids")[0]["gtids"]
    else:
        status = mysql.run("SHOW MASTER STATUS" if ARE_OLDEST else "SHOW BINARY LOG STATUS")[0]
        place = status["Executed_Gtid_Set"] or f"{status['File']}:{status['Position']}"
    mysql.run("INSERT INTO t VALUES (2)")
    assert "a place in this server's log is" in mysql.job(start="12").once(status=1)
    job = mysql.job(start=place)
    assert "loading" not in job.once() and job.rows("t") == [{"id": 2}]
    mysql.run("INSERT INTO t VALUES (3)")
    job.once()
    assert job.rows("t") == [{"id": 2}, {"id": 3}]
