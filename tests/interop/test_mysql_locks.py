"""The application's statements come first: no load, check or comparison holds them up."""

import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from cable import Gate
from mysql import on_both
from support import BINARY, ENVIRONMENT, wait_for

# A statement of the application fails if it waits longer than this for a lock.
IMPATIENT = "SET lock_wait_timeout = 2"


class Stall(Gate):
    """Holds each connection that has brought many rows, as a job that cannot write fast enough does."""

    def __init__(self, job):
        self.carried = threading.local()
        super().__init__(job, 200_000)

    def admit(self, size):
        self.carried.size = getattr(self.carried, "size", 0) + size
        if self.carried.size > self.allowance:
            self.is_holding.set()
            self.is_open.wait()


def fill(mysql, rows, length):
    mysql.fill("t", rows, f"n, REPEAT('x', {length})")
    # A look at the start of the log's file must not bring these rows too.
    mysql.run("FLUSH BINARY LOGS")


def reader(mysql):
    """A job whose user has only the grants that the manual asks for."""
    grants = "SELECT, REPLICATION SLAVE, REPLICATION CLIENT"
    return mysql.job(url=mysql.user(grants if mysql.is_mariadb else f"{grants}, LOCK TABLES"))


def sessions(mysql):
    return mysql.run(f"SELECT id, command, state FROM information_schema.processlist WHERE user = '{mysql.name}'")


def transactions(mysql):
    ids = {next(iter(session.values())) for session in sessions(mysql)}
    open_now = mysql.run("SELECT trx_mysql_thread_id id FROM information_schema.innodb_trx")
    return [transaction for transaction in open_now if transaction["id"] in ids]


@on_both
def test_a_load_leaves_no_transaction_and_no_connection_behind(mysql):
    for table in ("a", "b"):
        mysql.run(f"CREATE TABLE {table} (id int PRIMARY KEY)", f"INSERT INTO {table} VALUES (1)")
    with reader(mysql).start("--workers", "4") as job:
        job.wait_for(lambda: job.rows("a") and job.rows("b"))
        job.wait_for(lambda: not transactions(mysql))
        mysql.run(IMPATIENT, "TRUNCATE a", "ALTER TABLE b ADD n int", "INSERT INTO b VALUES (2, 2)")
        for table in ("a", "b"):
            job.wait_for_rows(table, mysql.rows(table))
        # One for the log, and one for questions.
        job.wait_for(lambda: len(sessions(mysql)) <= 2)


@on_both
@pytest.mark.parametrize(
    "engine, statements",
    [
        ("InnoDB", ["ALTER TABLE t ADD n int"]),
        ("InnoDB", ["LOCK TABLES t WRITE", "DELETE FROM t WHERE id = 1", "UNLOCK TABLES"]),
        ("InnoDB", ["FLUSH TABLES WITH READ LOCK", "UNLOCK TABLES"]),
        ("MyISAM", ["DELETE FROM t WHERE id = 1"]),
    ],
    ids=["alter", "lock", "flush", "myisam"],
)
def test_a_stalled_load_gives_way_and_starts_again(mysql, engine, statements):
    mysql.run(f"CREATE TABLE t (id int PRIMARY KEY, body longtext) ENGINE = {engine}")
    # More than the sockets hold, so that the server is in the middle of its statement.
    fill(mysql, 300, 100_000)
    with reader(mysql) as job, Stall(job) as stall:
        job.tables["{table}"]["columns"] = {"body": None}
        job.start("--workers", "2").wait_for(stall.is_holding.is_set)
        mysql.run(IMPATIENT, *statements)
        stall.is_open.set()
        job.wait_for(lambda: len(job.rows("t") or []) == len(mysql.run("SELECT id FROM t")))
        # MariaDB's flush does not wait for readers.
        assert "has given way" in job.log() or (mysql.is_mariadb and "FLUSH" in statements[0])


@on_both
def test_a_stalled_comparison_gives_way_and_starts_again(mysql):
    mysql.run("CREATE TABLE t (id int PRIMARY KEY, body text)")
    fill(mysql, 1000, 1000)
    job = reader(mysql)
    job.once()
    with Stall(job) as stall:
        job.command("validate")
        with subprocess.Popen([BINARY, "verify", job.file], env=ENVIRONMENT, stderr=subprocess.PIPE) as verify:
            try:
                wait_for(stall.is_holding.is_set)
                assert transactions(mysql)
                mysql.run(IMPATIENT, "ALTER TABLE t COMMENT 'altered'")
            finally:
                stall.is_open.set()
            said = verify.communicate(timeout=120)[1]
        assert verify.returncode == 0, said


@on_both
def test_a_locked_table_holds_up_no_check_and_no_other_table(mysql):
    mysql.run("CREATE TABLE locked (id int PRIMARY KEY)", "CREATE TABLE t LIKE locked")
    job = reader(mysql)
    job.once()
    with mysql.connect() as session:
        mysql.run("LOCK TABLES locked WRITE", session=session)
        mysql.run("INSERT INTO t VALUES (1)")
        job.once()
    assert job.rows("t") == [{"id": 1}]


def test_a_load_that_waits_for_its_lock_is_in_no_writer_s_way(mysql):
    for table in ("a", "b"):
        mysql.run(f"CREATE TABLE {table} (id int PRIMARY KEY)", f"INSERT INTO {table} VALUES (1)")
    job = reader(mysql)
    with mysql.connect() as owner, mysql.connect() as writer, ThreadPoolExecutor() as pool:
        # A session that owns a GTID looks like a commit in progress, so no moment is quiet.
        mysql.run(f"SET gtid_next = '{uuid.uuid4()}:1'", session=owner)
        mysql.run(IMPATIENT, "BEGIN", "INSERT INTO b VALUES (2)", session=writer)
        loading = pool.submit(job.once)
        wait_for(lambda: "metadata lock" in str(sessions(mysql)) or loading.done())
        # With both tables under one lock, this would be a deadlock.
        mysql.run("INSERT INTO a VALUES (2)", "INSERT INTO b VALUES (3)", "COMMIT", session=writer)
        loading.result()
    assert (job.rows("a"), job.rows("b")) == (mysql.rows("a"), mysql.rows("b"))


def test_validate_does_not_accept_a_flush_that_cannot_look_first(mysql):
    mysql.run("CREATE TABLE t (id int PRIMARY KEY)")
    job = mysql.job(url=mysql.user("SELECT, RELOAD, REPLICATION SLAVE, REPLICATION CLIENT"))
    assert "GRANT LOCK TABLES" in job.command("validate", "--connect", status=1)
