"""MySQL and MariaDB servers that tests share, each test in a database of its own."""

import contextlib
import functools
import itertools
from urllib.parse import urlsplit

import pymysql
import pytest
from live import Job, Server
from support import ordered, wait_for

ZONE = ["--set", "default-time-zone=-03:30"]
FLAVORS = {
    "mysql": ["mysql", "--tls", *ZONE],
    # Before version 9.6 foreign keys always cascade inside InnoDB.
    "mysql-files": ["mysql", *ZONE, "--set", "gtid-mode=OFF", "--set", "innodb-native-foreign-keys=ON"],
    "mariadb": ["mariadb", "--tls", *ZONE],
}
NUMBERS = itertools.count()
on_all = pytest.mark.parametrize("db", FLAVORS, indirect=True)
on_both = pytest.mark.parametrize("db", ["mysql", "mariadb"], indirect=True)


def on(*flavors):
    return pytest.mark.parametrize("db", flavors, indirect=True)


class Database:
    def __init__(self, server, folder):
        self.server, self.folder, self.name = server, folder, f"db{next(NUMBERS)}"
        self.is_mariadb = server.name == "mariadb"
        self.address = urlsplit(server.facts["url"])
        self.url = self.address._replace(path=self.name).geturl()
        self.session = self.connect("test")
        self.run(f"CREATE DATABASE {self.name}", f"USE {self.name}")

    def connect(self, database=None, **options):
        at = self.address
        options = {"database": database or self.name, "autocommit": True, "charset": "utf8mb4"} | options
        return pymysql.connect(host=at.hostname, port=at.port, user=at.username, password=at.password, **options)

    def run(self, *statements, session=None):
        """Returns the rows of the last statement."""
        with (session or self.session).cursor(pymysql.cursors.DictCursor) as cursor:
            for statement in statements:
                cursor.execute(statement)
            return list(cursor.fetchall())

    def rows(self, table):
        return ordered(self.run(f"SELECT * FROM `{table}`"))

    def fill(self, table, count, values):
        """`values` is SQL of `n`, which counts from 0."""
        digit = " UNION ".join(f"SELECT {n} n" for n in range(100))
        numbers = f"WITH d AS ({digit}) SELECT a.n * 10000 + b.n * 100 + c.n n FROM d a, d b, d c"
        self.run(
            f"INSERT INTO {table} SELECT {values} FROM ({numbers} WHERE a.n * 10000 < {count}) t WHERE n < {count}"
        )

    def job(self, lake_tables=None, **source):
        return Job(self.folder, {"type": "mysql", "url": self.url} | source, lake_tables)

    def purge(self):
        self.run("FLUSH BINARY LOGS")
        newest = self.run("SHOW BINARY LOGS")[-1]["Log_name"]
        # A file stays while a reader has it open, or while crash recovery would need it.
        wait_for(lambda: len(self.run(f"PURGE BINARY LOGS TO '{newest}'", "SHOW BINARY LOGS")) == 1)

    def reset(self):
        self.run("RESET MASTER" if self.is_mariadb else "RESET BINARY LOGS AND GTIDS")


@pytest.fixture(scope="session")
def mysql_servers():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda flavor: stack.enter_context(Server(*FLAVORS[flavor])))


@pytest.fixture
def db(request, mysql_servers, tmp_path):
    return Database(mysql_servers(getattr(request, "param", "mysql")), tmp_path)
