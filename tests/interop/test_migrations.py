"""A generated application migrates its database beside a job, from the job's first load on and through its kills.

The server itself fails any statement that waits 2 seconds for a lock. benches/migrations.py runs many more seeds.
"""

import contextlib
import itertools
import os
import random
import time

import pytest
from application import MysqlApplication, PostgresApplication
from cable import StartGate, Throttle
from live import ARE_OLDEST, Job
from mysql import on
from support import plain

SEEDS = range(*map(int, os.environ.get("LAKERACE_MIGRATION_SEEDS", "0:2").split(":")))
# Every so many seeds, the first load lasts through the first period, which takes at least so long.
SLOW_EVERY, SLOW_SECONDS = 20, float(os.environ.get("LAKERACE_SLOW_LOAD_SECONDS", "0"))
PERIODS, STEPS = 3, 14


class OnPostgres:
    Application = PostgresApplication
    BALLAST = "SELECT n FROM generate_series(1000001, 1001000) n"

    def __init__(self, db):
        self.db, self.source = db, {"type": "postgres", "url": db.url}

    def connect(self):
        session = self.db.connect(autocommit=True, prepare_threshold=None, application_name="application")
        session.execute("SET lock_timeout = '2s'")
        return session

    def run(self, session, statement):
        cursor = session.execute(statement)
        return cursor.fetchall() if cursor.description else None

    def flush_statistics(self, session):
        """They alone tell of updates to a table without a key, and a session may hold them back for 10 seconds."""
        for statement in ["SELECT pg_sleep(0.6)"] * 2 if ARE_OLDEST else ["SELECT pg_stat_force_next_flush()"]:
            session.execute(statement)

    def open_transactions(self):
        ours = "datname = current_database() AND application_name != 'application'"
        return self.db.sql(f"SELECT query FROM pg_stat_activity WHERE {ours} AND state LIKE 'idle in transaction%'")


class OnMysql:
    Application = MysqlApplication
    DIGITS = " UNION ".join(f"SELECT {n} n" for n in range(10))
    BALLAST = f"SELECT 1000001 + a.n * 100 + b.n * 10 + c.n n FROM ({DIGITS}) a, ({DIGITS}) b, ({DIGITS}) c"

    def __init__(self, db):
        url = db.user("SELECT, REPLICATION SLAVE, REPLICATION CLIENT" + ", LOCK TABLES" * (not db.is_mariadb))
        self.db, self.source = db, {"type": "mysql", "url": url}

    def connect(self):
        return self.db.connect(init_command="SET lock_wait_timeout = 2, innodb_lock_wait_timeout = 2")

    def run(self, session, statement):
        return self.db.run(statement, session=session)

    def flush_statistics(self, _):
        pass

    def open_transactions(self):
        # The server renews this table only once nobody has read it for a tenth of a second.
        time.sleep(0.11)
        tables = "information_schema.innodb_trx JOIN information_schema.processlist ON id = trx_mysql_thread_id"
        return self.db.run(f"SELECT id FROM {tables} WHERE user = '{self.db.name}'")


class Migration:
    """One seed. Its statements are kept in the file `statements`, beside the job's log."""

    def __init__(self, server, job, seed):
        self.server, self.job, self.rng = server, job, random.Random(seed)
        self.application = server.Application(self.rng)
        self.session, self.other_session = server.connect(), server.connect()
        # The tables that the other session holds, and the statements that release them.
        self.held, self.release = [], []
        self.ticks = itertools.count(1)

    def run(self, statements, session=None):
        for statement in statements:
            with (self.job.folder / "statements").open("a") as log:
                print(time.strftime("%X"), "  other:" if session else "", statement[:200], file=log)
            self.server.run(session or self.session, statement)

    def set_up(self, is_slow):
        self.run(self.application.schema())
        self.run(["CREATE TABLE clock (tick int PRIMARY KEY)"])
        if is_slow:
            large = self.application.tables[0].name
            self.run([f"ALTER TABLE {large} ADD ballast text"])
            rows = f"SELECT n, 1, repeat('x', 4000) FROM ({self.server.BALLAST}) numbers"
            self.run([f"INSERT INTO {large} (id, part, ballast) {rows}"])

    def start(self):
        self.job.start(f"--workers={self.rng.randint(1, 3)}")

    def end_other_session(self):
        self.run(self.release, self.other_session)
        self.held, self.release = [], []

    def step(self, may_kill):
        application, rng = self.application, self.rng
        table = rng.choice([table for table in application.tables if table not in self.held])
        kind = rng.choices(["rows", "schema", "transaction", "other session", "kill"], [4, 5, 2, 2, may_kill])[0]
        if kind == "rows":
            self.run(application.statements(application.ROW_CHANGES, table))
        elif kind == "schema":
            self.run(application.statements(application.CHANGES, table))
        elif kind == "transaction":
            self.transaction(table)
        elif kind == "kill":
            self.job.kill()
            self.start()
        elif self.held:
            self.end_other_session()
        else:
            writing = ["BEGIN", *application.statements(application.ROW_CHANGES, table)]
            begin, self.release = rng.choice([application.lock(table), (writing, ["COMMIT"]), (writing, ["ROLLBACK"])])
            self.held = application.related(table)
            self.run(begin, self.other_session)

    def transaction(self, table):
        application = self.application
        self.run(["BEGIN"])
        for _ in range(3):
            self.run(application.statements(application.ROW_CHANGES + application.TRANSACTIONAL, table))
        self.run(["SAVEPOINT s", *application.statements(application.ROW_CHANGES, table)])
        self.run([self.rng.choice(["ROLLBACK TO SAVEPOINT s", "RELEASE SAVEPOINT s"]), "COMMIT"])

    def period(self, seconds=0, may_kill=True):
        for _ in range(STEPS):
            self.step(may_kill)
            time.sleep(seconds / STEPS + self.rng.choice([0, 0, 0.01, 0.1]))
        self.end_other_session()
        for session in (self.session, self.other_session):
            self.server.flush_statistics(session)

    def assert_job_goes_on(self):
        tick = {"tick": next(self.ticks)}
        self.run([f"INSERT INTO clock VALUES ({tick['tick']})"])
        self.job.wait_for(lambda: tick in (self.job.rows("clock") or []))
        self.job.wait_for(lambda: not self.server.open_transactions())
        self.job.kill()

    def assert_lake_equals_database(self):
        said = self.job.once(status=None)
        with (self.job.folder / "log").open("a") as log:
            log.write(said)
        assert "error" not in said and "panicked" not in self.job.log(), said
        for table in self.application.tables:
            expected = self.server.run(self.session, f"SELECT * FROM {table.name}")
            assert values(self.job.rows(table.name)) == values(expected), table.name


def values(rows):
    """Without nulls, since a table that has lost its position keeps a column that is gone, as null."""
    rows = [{name: value for name, value in plain(row).items() if value is not None} for row in rows]
    return sorted(rows, key=lambda row: row["id"])


def migrate(server, folder, seed):
    is_slow = seed % SLOW_EVERY == 0
    with Job(folder, server.source) as job, Throttle(job) if is_slow else contextlib.nullcontext() as throttle:
        migration = Migration(server, job, seed)
        with migration.session, migration.other_session:
            migration.set_up(is_slow)
            for period in range(PERIODS):
                if is_slow and period == 0:
                    migration.start()
                    job.wait_for(throttle.is_holding.is_set)
                    migration.run(migration.application.add_column(migration.application.tables[0]))
                    migration.period(SLOW_SECONDS, may_kill=False)
                    throttle.is_open.set()
                    migration.assert_job_goes_on()
                elif period == 0 or migration.rng.random() < 0.7:
                    migration.start()
                    migration.period()
                    migration.assert_job_goes_on()
                else:
                    migration.period(may_kill=False)
                migration.assert_lake_equals_database()


@pytest.mark.parametrize("seed", SEEDS)
def test_postgres(db, tmp_path, seed):
    migrate(OnPostgres(db), tmp_path, seed)


@on("mysql", "mariadb")
@pytest.mark.parametrize("seed", SEEDS)
def test_mysql(mysql, tmp_path, seed):
    migrate(OnMysql(mysql), tmp_path, seed)


def start_beside(ddl, server, folder):
    with server.connect() as session, Job(folder, server.source) as job, StartGate(job) as gate:
        for table, key in [("t", 1), ("shadow", 2), ("other", 3)]:
            server.run(session, f"CREATE TABLE {table} (id int PRIMARY KEY)")
            server.run(session, f"INSERT INTO {table} VALUES ({key})")
        job.start().wait_for(gate.is_holding.is_set)
        for statement in ddl:
            server.run(session, statement)
        gate.is_open.set()
        job.wait_for_rows("other", [{"id": 3}])
        job.wait_for_rows("t", list(server.run(session, "SELECT * FROM t")))
        job.stop()


AT_THE_START = [["DROP TABLE shadow"], ["DROP TABLE t", "ALTER TABLE shadow RENAME TO t"]]


@pytest.mark.parametrize("ddl", AT_THE_START)
def test_postgres_changes_between_the_plan_and_the_first_round(db, tmp_path, ddl):
    start_beside(ddl, OnPostgres(db), tmp_path)


@on("mysql", "mariadb")
@pytest.mark.parametrize("ddl", AT_THE_START)
def test_mysql_changes_between_the_plan_and_the_first_round(mysql, tmp_path, ddl):
    start_beside(ddl, OnMysql(mysql), tmp_path)
