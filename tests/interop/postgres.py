"""A database of its own for each test, on a real Postgres."""

import itertools
import subprocess

import psycopg
import pytest
from live import Job, Server
from psycopg.rows import dict_row
from support import ordered, wait_for

NUMBERS = itertools.count()


class Database:
    def __init__(self, server):
        self.server, self.name = server, f"test_{next(NUMBERS)}"
        self.url = server.facts["url"]
        self.sql(f"CREATE DATABASE {self.name}")
        self.url = f"{self.url.rpartition('/')[0]}/{self.name}"

    def connect(self, **options):
        session = "-c timezone=UTC -c datestyle=ISO -c extra_float_digits=3"
        return psycopg.connect(self.url, row_factory=dict_row, options=session, **options)

    def sql(self, *statements):
        """Each is a transaction. Returns the rows of the last."""
        with self.connect(autocommit=True) as connection:
            for statement in statements:
                cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def value(self, query):
        return next(iter(self.sql(query)[0].values()))

    def rows(self, table, columns="*"):
        return ordered(self.sql(f"SELECT {columns} FROM {table}"))

    def slot(self, column):
        return self.value(f"SELECT {column} FROM pg_replication_slots WHERE database = '{self.name}' AND NOT temporary")

    def pgbench(self, *flags):
        command = [f"{self.server.facts['bin']}/pgbench", *map(str, flags), self.url]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def drop_slots(self):
        own = f"FROM pg_replication_slots WHERE database = '{self.name}'"
        wait_for(lambda: not self.sql(f"SELECT 1 {own} AND active"))
        self.sql(f"SELECT pg_drop_replication_slot(slot_name) {own}")


@pytest.fixture(scope="module")
def postgres():
    """Its zone and its ways of writing values are not the usual ones."""
    settings = [
        "timezone=America/St_Johns",
        "datestyle=SQL,DMY",
        "bytea_output=escape",
        "extra_float_digits=0",
        "fsync=off",
    ]
    with Server("postgres", "--tls", *(f"--set={setting}" for setting in settings)) as server:
        yield server


@pytest.fixture
def db(postgres):
    database = Database(postgres)
    yield database
    database.drop_slots()


@pytest.fixture
def job(db, tmp_path):
    with Job(tmp_path, {"type": "postgres", "url": db.url}) as job:
        yield job
