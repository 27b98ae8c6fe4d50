"""Real Debezium through a real broker: the lake equals the database, and what our own sources make of it."""

import contextlib
import datetime
import random
import subprocess
import time
from decimal import Decimal
from urllib.parse import urlsplit

import pyarrow.parquet as pq
import pymysql
import pytest
from live import Job, Server
from support import lakerace, ordered, wait_for
from topics import Broker

BANK = [f"pgbench_{name}" for name in ("accounts", "branches", "history", "tellers")]


@pytest.fixture(scope="module")
def broker():
    with Broker("auto.create.topics.enable=true") as server:
        yield server


@contextlib.contextmanager
def debezium(broker, url, prefix, *properties):
    """From when its snapshot is over."""
    command = [*broker.script, "debezium", f"kafka://{broker.facts['brokers']}", f"url={url}", f"topic.prefix={prefix}"]
    with subprocess.Popen([*command, f"slot.name={prefix}", *properties], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "streaming\n"
            yield
        finally:
            process.kill()


def test_pgbench_through_kills_and_a_broker_restart(broker, db, tmp_path):
    assert db.pgbench("-i", "-I", "dtGp").wait() == 0
    db.sql("DELETE FROM pgbench_accounts WHERE aid > 300")
    script = tmp_path / "bank.sql"
    script.write_text(r"""\set aid random(1, 300)
        \set delta random(-5000, 5000)
        BEGIN;
        DELETE FROM pgbench_accounts WHERE aid = :aid + 1 AND :delta > 4000;
        UPDATE pgbench_accounts SET abalance = abalance + :delta WHERE aid = :aid;
        UPDATE pgbench_tellers SET tbalance = tbalance + :delta WHERE tid = :aid % 10 + 1;
        UPDATE pgbench_branches SET bbalance = bbalance + :delta;
        INSERT INTO pgbench_history VALUES (1, 1, :aid, :delta, CURRENT_TIMESTAMP);
        END;""")
    broker.create(f"bank.public.{BANK[0]}", partitions=3)
    tables = {"{table}": {"from": "db"}, BANK[2]: {"from": f"db.{BANK[2]}", "operation": "insert"}}
    chance = random.Random(5)
    with (
        debezium(broker, db.url, "bank"),
        Job(tmp_path, broker.source("bank.*", format="debezium-json"), tables) as job,
    ):
        job.start().wait_for(lambda: job.rows(BANK[0]))
        load = db.pgbench("-n", "-f", script, "-R", 20, "-T", 600)
        try:
            job.wait_for(lambda: job.rows(BANK[2]))
            for workers in (3, 1, 2):
                job.wait_for_commits(BANK[0], 2)
                time.sleep(chance.random() * 0.4)
                job.kill()
                job.start(f"--workers={workers}")
            job.wait_for_commits(BANK[0], 1)
            broker.stop()
            broker.start()
            job.wait_for_commits(BANK[0], 3)
        finally:
            load.kill()
            load.wait()
        job.wait_for(lambda: all(job.rows(table) == db.rows(table) for table in BANK))
        job.stop()


@pytest.mark.parametrize(
    "properties, amounts",
    [
        (
            ["decimal.handling.mode=string", "column.propagate.source.type=.*", "time.precision.mode=isostring"],
            {"price": Decimal("0.1032"), "free": "1.5", "cash": Decimal("19.99"), "odd": None},
        ),
        (
            ["decimal.handling.mode=double", "time.precision.mode=connect"],
            {"price": 0.1032, "free": 1.5, "cash": 19.99, "odd": float("nan")},
        ),
    ],
    ids=["text", "double"],
)
def test_other_modes_of_decimals_and_times(broker, db, tmp_path, properties, amounts):
    db.sql(
        """CREATE TABLE a (id int PRIMARY KEY, price numeric(4,4), free numeric, cash money, odd numeric(5,1),
            day date, clock time(3), at timestamp(3))""",
        "INSERT INTO a VALUES (1, 0.1032, 1.5, 19.99, 'NaN', '1972-03-04', '05:06:07.089', '1972-03-04 05:06:07.089')",
    )
    at = datetime.datetime(1972, 3, 4, 5, 6, 7, 89000)
    with debezium(broker, db.url, db.name, *properties):
        job = Job(tmp_path, broker.source(f"{db.name}.*", format="debezium-json", special_values="set_null"))
        wait_for(lambda: job.once() and job.rows("a"))
    assert job.rows("a") == ordered([{"id": 1, "day": at.date(), "clock": at.time(), "at": at} | amounts])


def assert_same_tables(broker, folder, kind, url, run, before, changes, *properties):
    """The last change sets a column `added`."""
    run(*before)
    (folder / "own").mkdir()
    as_text = {"numeric_as_text": ["free"]} if kind == "postgres" else {}
    own = Job(folder / "own", {"type": kind, "url": url, "tables": ["things"]} | as_text)
    own.once()
    with (
        debezium(broker, url, kind, *properties),
        Job(folder, broker.source(f"{kind}.*", format="debezium-json")) as job,
    ):
        job.start().wait_for_rows("things", own.rows("things"))
        run(*changes)
        job.wait_for(lambda: any(row.get("added") for row in job.rows("things")))
        job.stop()
    own.once()
    assert job.rows("things") == own.rows("things")
    for one in (job, own):
        lakerace("read", one.table("things"), "--output", one.folder / "rows.parquet")
    assert pq.read_schema(folder / "rows.parquet") == pq.read_schema(folder / "own/rows.parquet")


def test_postgres_gives_the_tables_of_our_own_source(broker, db, tmp_path):
    before = [
        # Debezium misreads the other form.
        f"ALTER DATABASE {db.name} SET bytea_output = hex",
        "CREATE TYPE mood AS ENUM ('low', 'high')",
        """CREATE TABLE things (id int PRIMARY KEY, "Unit Price" numeric(4,4), free numeric, wide numeric(50,2),
            cash money, flag boolean, i2 smallint, i8 bigint, f4 real, f8 float8, fixed char(4), body text, bytes bytea,
            day date, clock time, clock_tz timetz, ts3 timestamp(3), ts6 timestamp, ts_tz timestamptz, span interval,
            uid uuid, doc jsonb, state mood, address inet, bit1 bit(1), bits bit(10), spot point, period int4range,
            ints int[], words text[], prices numeric(6,2)[])""",
        "ALTER TABLE things "
        + ", ".join(f"ALTER {c} SET STORAGE EXTERNAL" for c in ("body", "bytes", "ints", "words")),
        """INSERT INTO things VALUES (1, 0.1032, -1e40, 1.5, 19.99, true, -32768, 9223372036854775807, 'NaN', 5e-324,
            'abcd', repeat('世界', 2000), decode(repeat('00ff', 4000), 'hex'), '0001-01-01', '23:59:59.999999',
            '12:34:56.5+00', '1972-03-04 05:06:07.089', '9999-12-31 23:59:59.999999', '2024-02-29 12:34:56.789012+08',
            '1 year 3 days -04:05:06.5', gen_random_uuid(), '{"b": 1,  "a": [null]}', 'high', '192.0.2.1/24', B'1',
            B'0000000011', '(1.5,-2)', '[1,10)', array_fill(7, ARRAY[3000]), array_fill('a,b'::text, ARRAY[3000]),
            '{1.50,NULL}')""",
        """INSERT INTO things (id, day, clock, ts3, ts6, ts_tz) VALUES
            (2, 'infinity', NULL, '-infinity', 'infinity', 'infinity'), (3, NULL, NULL, NULL, NULL, NULL),
            (0, '-infinity', NULL, 'infinity', '-infinity', '-infinity')""",
    ]
    changes = [
        "CREATE TEMPORARY TABLE kept AS SELECT * FROM things WHERE id < 3",
        "TRUNCATE things",
        "INSERT INTO things SELECT * FROM kept",
        "UPDATE things SET i2 = 13 WHERE id = 1",
        "UPDATE things SET id = 10 WHERE id = 1",
        "INSERT INTO things (id) VALUES (4); DELETE FROM things WHERE id = 4",
        "ALTER TABLE things ADD added text",
        "INSERT INTO things (id, added) VALUES (5, 'last')",
    ]
    assert_same_tables(broker, tmp_path, "postgres", db.url, db.sql, before, changes, "interval.handling.mode=string")


def test_mysql_gives_the_tables_of_our_own_source(broker, tmp_path):
    before = [
        """CREATE TABLE things (id int PRIMARY KEY, `Unit Price` decimal(4,4), widest decimal(65,30), flag boolean,
            u1 tinyint unsigned, u4 int unsigned, u8 bigint unsigned, f4 float, f8 double, bit1 bit(1), bits bit(10),
            latin varchar(8) CHARACTER SET latin1, body text, padded binary(4), day date, clock time(6), dt0 datetime,
            dt6 datetime(6), ts timestamp(6) NULL, yr year, doc json, state enum('low', 'high'),
            tags set('a', 'b', 'c'), spot point, shape geometry)""",
        """INSERT INTO things VALUES (1, 0.1032, -3.14159, true, 255, 3349714808, 18446744073709551615, 1.5, 0.1, 1,
            b'0000000011', 'café €', '世界 🌊', 'a', '1000-01-01', '-838:59:58.5', '1972-03-04 05:06:07',
            '9999-12-31 23:59:59.999999', '2024-02-29 12:34:56.789012+08:00', 2024, '{"b": "x, y",  "a": [1.5, null]}',
            'high', 'c,a', point(1.5, -2), ST_GeomFromText('LINESTRING(0 0, 1 1)', 3857))""",
        "INSERT INTO things (id, day, dt0) VALUES (2, '0000-00-00', '0000-00-00 00:00:00'), (3, NULL, NULL)",
    ]
    changes = [
        "CREATE TEMPORARY TABLE kept AS SELECT * FROM things WHERE id < 3",
        "TRUNCATE things",
        "INSERT INTO things SELECT * FROM kept",
        "UPDATE things SET id = 10, u1 = 0 WHERE id = 1",
        "INSERT INTO things (id) VALUES (4)",
        "DELETE FROM things WHERE id = 4",
        "ALTER TABLE things ADD added text",
        "INSERT INTO things (id, added) VALUES (5, 'last')",
    ]
    with Server("mysql") as server:
        url = server.facts["url"]
        at = urlsplit(url)
        login = {"user": at.username, "password": at.password, "database": "test", "sql_mode": ""}
        with pymysql.connect(host=at.hostname, port=at.port, autocommit=True, **login) as session:

            def run(*statements):
                for statement in statements:
                    session.query(statement)

            assert_same_tables(
                broker, tmp_path, "mysql", url, run, before, changes, "bigint.unsigned.handling.mode=precise"
            )
