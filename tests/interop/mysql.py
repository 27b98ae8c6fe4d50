"""MySQL and MariaDB servers that tests share, each test in a database of its own."""

import contextlib
import functools
import itertools
from urllib.parse import urlsplit

import pymysql
import pytest
from live import ARE_OLDEST, Job, Server
from support import ordered, wait_for

ZONE = ["--set", "default-time-zone=-03:30"]
# No GTIDs, and foreign keys that cascade inside InnoDB, as all do before version 9.6.
OLDER = ["--set=gtid-mode=OFF", "--set=enforce-gtid-consistency=OFF", "--set=loose-innodb-native-foreign-keys=ON"]
FLAVORS = {
    "mysql": ["mysql", "--tls", *ZONE],
    "mysql-files": ["mysql", *ZONE, *OLDER],
    "mariadb": ["mariadb", "--tls", *ZONE, "--set", "lower-case-table-names=1"],
}
NUMBERS = itertools.count()
on_all = pytest.mark.parametrize("mysql", FLAVORS, indirect=True)
on_both = pytest.mark.parametrize("mysql", ["mysql", "mariadb"], indirect=True)


def on(*flavors):
    return pytest.mark.parametrize("mysql", flavors, indirect=True)


class Database:
    def __init__(self, server, folder, name=None):
        self.server, self.folder, self.name = server, folder, name or f"db{next(NUMBERS)}"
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

    def user(self, grants, requirement=""):
        """The URL of a new user, who is named after the database."""
        account = f"{self.name}@'%'"
        self.run(
            f"CREATE USER {account} IDENTIFIED BY 'hunter2/@' {requirement}", f"GRANT {grants} ON *.* TO {account}"
        )
        return f"mysql://{self.name}:hunter2%2F%40@{self.url.split('@')[1]}"

    def status(self, name):
        return int(self.run(f"SHOW GLOBAL STATUS LIKE '{name}'")[0]["Value"])

    def purge(self):
        self.run("FLUSH BINARY LOGS")
        newest = self.run("SHOW BINARY LOGS")[-1]["Log_name"]
        # A file stays while a reader has it open, or while crash recovery would need it.
        wait_for(lambda: len(self.run(f"PURGE BINARY LOGS TO '{newest}'", "SHOW BINARY LOGS")) == 1)

    def reset(self):
        self.run("RESET MASTER" if self.is_mariadb or ARE_OLDEST else "RESET BINARY LOGS AND GTIDS")


@pytest.fixture(scope="session")
def mysql_servers():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda flavor: stack.enter_context(Server(*FLAVORS[flavor])))


@pytest.fixture
def mysql(request, mysql_servers, tmp_path):
    return Database(mysql_servers(getattr(request, "param", "mysql")), tmp_path)
