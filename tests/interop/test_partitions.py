"""Partitions that a database drops or truncates, which takes their rows without logging them."""

import datetime
import itertools
import random
import time

import pytest
from live import Job
from mysql import on
from support import ordered
from test_migrations import SEEDS, OnMysql, OnPostgres

TABLES = {
    "mirror": {"from": "db.sales"},
    "by_id": {"from": "db.sales", "key": ["id"], "partition_by": ["day"], "ordering": "v", "type": "copy_on_write"},
    "counted": {"sql": "SELECT count(*) AS n FROM mirror"},
    "clock": {"from": "db.clock"},
}
COLUMNS = "id int, day date, v int, PRIMARY KEY (id, day)"


def first_day(month):
    return datetime.date(2020 + month // 12, month % 12 + 1, 1)


class PostgresMonths:
    create = f"CREATE TABLE sales ({COLUMNS}) PARTITION BY RANGE (day)"

    def add(self, month):
        bounds = f"FROM ('{first_day(month)}') TO ('{first_day(month + 1)}')"
        return f"CREATE TABLE m{month} PARTITION OF sales FOR VALUES {bounds}"

    def drop(self, month):
        return f"DROP TABLE m{month}"

    def truncate(self, month):
        return f"TRUNCATE m{month}"


class MysqlMonths:
    LAST = "PARTITION later VALUES LESS THAN (MAXVALUE)"

    def __init__(self, number):
        self.has_function = number % 2 == 1
        by = "(TO_DAYS(day))" if self.has_function else "COLUMNS (day)"
        self.create = f"CREATE TABLE sales ({COLUMNS}) PARTITION BY RANGE {by} ({self.LAST})"

    def add(self, month):
        day = f"'{first_day(month + 1)}'"
        new = f"PARTITION m{month} VALUES LESS THAN ({f'TO_DAYS({day})' if self.has_function else day})"
        return f"ALTER TABLE sales REORGANIZE PARTITION later INTO ({new}, {self.LAST})"

    def drop(self, month):
        return f"ALTER TABLE sales DROP PARTITION m{month}"

    def truncate(self, month):
        return f"ALTER TABLE sales TRUNCATE PARTITION m{month}"


def follow_partitions(server, months, folder, seed):
    rng, numbers = random.Random(seed), itertools.count(1)
    with server.connect() as session, Job(folder, server.source, TABLES) as job:

        def run(*statements):
            return [server.run(session, statement) for statement in statements][-1]

        def change_rows():
            day = f"'{first_day(rng.choice(written)) + datetime.timedelta(rng.choice([0, 0, 27]))}'"
            key = next(numbers)
            insert = f"INSERT INTO sales VALUES ({key}, {day}, {key})"
            move = f"UPDATE sales SET day = {day}, v = {key} WHERE id = {rng.randrange(key)}"
            run(rng.choice([insert, insert, move, f"DELETE FROM sales WHERE id = {rng.randrange(key)}"]))

        present = list(range(5))
        run("CREATE TABLE clock (tick int PRIMARY KEY)", months.create, *map(months.add, present))
        job.once()
        for period in range(4):
            is_running, said, written = rng.random() < 0.7, "", list(present)
            if is_running:
                job.start(f"--workers={rng.randint(1, 2)}")
            emptied = rng.choice([present[0], rng.choice(present)])
            for step in range(40):
                change_rows()
                if step == 20:
                    present.append(5 + period)
                    run(months.add(present[-1]))
                    written = list(present)
                if step == 30 and rng.random() < 0.6:
                    run(months.drop(emptied))
                    present.remove(emptied)
                    written.remove(emptied)
                elif step == 30:
                    run(months.truncate(emptied))
                    # Postgres does not log which rows came after the truncate.
                    written = [month for month in written if month != emptied or isinstance(months, MysqlMonths)]
                time.sleep(rng.choice([0, 0, 0.01, 0.1]) * is_running)
                if is_running and rng.random() < 0.05:
                    job.kill()
                    job.start()
            run(f"INSERT INTO clock VALUES ({period})")
            expected = ordered(run("SELECT * FROM sales"))
            if is_running:
                job.wait_for_rows("mirror", expected)
                job.kill()
                said += job.log()
            said += job.once()
            assert "loading" not in said, said
            assert job.rows("mirror") == job.rows("by_id") == expected
            assert job.rows("counted") == [{"n": len(expected)}]


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_postgres_s_partitions_go_without_a_load(db, tmp_path, seed):
    follow_partitions(OnPostgres(db), PostgresMonths(), tmp_path, seed)


@on("mysql", "mariadb")
@pytest.mark.parametrize("seed", SEEDS[1::2])
def test_mysql_s_partitions_go_without_a_load(mysql, tmp_path, seed):
    follow_partitions(OnMysql(mysql), MysqlMonths(seed // 2 + mysql.is_mariadb), tmp_path, seed)


def test_postgres_s_bounds_tell_the_rows_or_else_a_load_does(db, job):
    # The type, the bound of the partition that is dropped, its values, another value, and whether it takes a load.
    cases = {
        "texts": ("text", "IN ('it''s, (a)', 'NULL', NULL)", ["'it''s, (a)'", "'NULL'", "NULL"], "'it'", False),
        "truths": ("boolean", "IN (true)", ["true"], "false", False),
        "low": ("bigint", "FROM (MINVALUE) TO (-5)", ["-6"], "NULL", False),
        "high": ("timestamptz", "FROM ('2024-01-01 00:00+02') TO (MAXVALUE)", ["'2023-12-31 22:00Z'", "'infinity'"],
                 "'2023-12-31 21:59:59.999999Z'", False),
        "endless": ("date", "FROM ('-infinity') TO ('2024-01-01')", ["'2020-01-01'"], "'2024-01-01'", True),
        "collated": ("text", "FROM ('a') TO ('c')", ["'b'"], "'d'", True),
    }  # fmt: skip
    for name, (type, bound, values, other, _) in cases.items():
        db.sql(f"CREATE TABLE {name} (id serial, k {type}) PARTITION BY {'LIST' if 'IN (' in bound else 'RANGE'} (k)")
        db.sql(f"CREATE TABLE {name}_1 PARTITION OF {name} FOR VALUES {bound}")
        db.sql(f"CREATE TABLE {name}_2 PARTITION OF {name} DEFAULT")
        db.sql(f"INSERT INTO {name} (k) VALUES ({'), ('.join([*values, other])})")
    job.once()
    for name, (_, _, values, other, _) in cases.items():
        db.sql(f"INSERT INTO {name} (k) VALUES ({values[0]}), ({other})", f"DROP TABLE {name}_1")
    said = job.once()
    for name, (*_, is_loaded) in cases.items():
        assert (f"{name}: it will be loaded again" in said, job.rows(name)) == (is_loaded, db.rows(name)), said


@on("mysql", "mariadb")
def test_mysql_s_bounds_tell_the_rows_or_else_a_load_does(mysql):
    # The type, the expression, the bound of the lower partition, its values, the least value above it.
    cases = {
        "numbers": ("int", "k", "-5", ["-6", "NULL"], "-5"),
        "years": ("datetime(3)", "YEAR(k)", "2024", ["'2023-12-31 23:59:59.999'"], "'2024-01-01'"),
        "seconds": ("timestamp NULL", "UNIX_TIMESTAMP(k)", "9999", ["FROM_UNIXTIME(9998)"], "FROM_UNIXTIME(9999)"),
        "loaded": ("date", "MONTH(k)", "7", ["'2024-06-30'"], "'2020-07-01'"),
    }
    mysql.run("SET time_zone = '+00:00'")
    for name, (type, expression, bound, values, other) in cases.items():
        partitions = f"PARTITION a VALUES LESS THAN ({bound}), PARTITION b VALUES LESS THAN MAXVALUE"
        mysql.run(f"CREATE TABLE {name} (k {type}) PARTITION BY RANGE ({expression}) ({partitions})")
        mysql.run(f"INSERT INTO {name} VALUES ({'), ('.join([*values, other])})")
    job = mysql.job()
    job.once()
    for name, (_, _, _, values, _) in cases.items():
        insert = f"INSERT INTO {name} VALUES ({values[0]})"
        mysql.run(insert, f"ALTER TABLE {name} DROP PARTITION a", insert)
    said = job.once()
    for name in cases:
        assert (f"{name}: it will be loaded" in said, job.rows(name)) == (name == "loaded", mysql.rows(name)), said


def test_a_partition_s_rows_follow_on_truncate(db, job):
    db.sql("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id)")
    db.sql(*(f"CREATE TABLE t{id} PARTITION OF t FOR VALUES IN ({id}); INSERT INTO t VALUES ({id})" for id in (1, 2)))
    job.tables["marked"] = {"from": "db.t", "deletes": "mark"}
    job.once()
    db.sql("DROP TABLE t1")
    said = job.once("--set=sources.db.on_truncate=ignore")
    assert "truncates ignored" in said and "loading" not in said and job.rows("t") == [{"id": 1}, {"id": 2}]
    db.sql("DROP TABLE t2")
    job.once()
    assert job.rows("t") == [{"id": 1}] and {"id": 2, "_deleted": True} in job.rows("marked")
