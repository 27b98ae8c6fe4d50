"""Postgres's columns and keys keep their meaning: numbers, padding, encodings, names and the choice of key."""

import json
import subprocess
import tempfile
from datetime import date
from decimal import Decimal
from pathlib import Path

from live import Job, Server
from postgres import Database
from support import lakerace, ordered

BILLS = "CREATE TABLE bills (id int PRIMARY KEY, total numeric, state char(8))"
BILLS_ROWS = "INSERT INTO bills VALUES (1, 9, 'open'), (2, 100, 'done'), (3, 25.50, 'open')"


def totals(job):
    return {row["id"]: row["total"] for row in job.rows("bills")}


def test_stages_compare_numeric_and_char_as_postgres_does(db, job):
    db.sql(BILLS, BILLS_ROWS)
    job.tables["most"] = {"sql": "SELECT max(total) AS total FROM bills WHERE state = 'open'"}
    assert job.once().count("loading") == 1
    assert job.rows("most") == [{"total": Decimal("25.5")}]
    db.sql("INSERT INTO bills VALUES (4, 99.125, 'open')")
    job.once()
    assert job.rows("most") == [{"total": Decimal("99.125")}]


def test_the_scale_of_a_numeric_grows_by_load_and_by_stream(db, job, hudi_rs):
    db.sql(BILLS, "INSERT INTO bills SELECT id, id FROM generate_series(1, 3000) id")
    db.sql("INSERT INTO bills VALUES (0, -0.25)")
    job.start().wait_for(lambda: job.rows("bills") and db.slot("active"))
    assert str(totals(job)[0]) == "-0.25"
    db.sql("DELETE FROM bills WHERE id > 2", "UPDATE bills SET total = 1 / 3.0 WHERE id = 1")
    expected = {row["id"]: row["total"] for row in db.rows("bills")}
    job.wait_for(lambda: totals(job) == expected)
    job.stop()
    db.sql("DELETE FROM bills WHERE id = 1")
    assert "loading" not in job.once()
    assert hudi_rs.read(job.table("bills")) == job.rows("bills") and totals(job) == {0: Decimal("-0.25"), 2: 2}
    job.command("verify")


def test_a_numeric_beyond_38_digits_is_a_bad_record_until_its_column_is_text(db, job):
    db.sql(BILLS, "INSERT INTO bills VALUES (1, 1e30)")
    job.once()
    db.sql("INSERT INTO bills VALUES (2, 1e-9)")
    assert "`numeric_as_text`" in job.once(status=1) and totals(job) == {1: 10**30}
    job.source["numeric_as_text"] = ["bills.total"]
    job.once()
    assert totals(job) == {1: str(10**30), 2: "0.000000001"}


def test_a_table_of_the_first_release_keeps_text_that_is_not_compared(db, job):
    db.sql(BILLS.replace("char(8)", "text"), BILLS_ROWS)
    job.source["numeric_as_text"] = ["total"]
    job.once()
    # That is how the first release left a source: with text, and without this note.
    del job.source["numeric_as_text"]
    (job.folder / "lake/.lakerace/pipeline/db/postgres.json").unlink()
    db.sql("INSERT INTO bills VALUES (4, 1.50)", "CREATE TABLE later AS SELECT 1.5 AS total")
    assert "loading public.bills" not in job.once() + job.once()
    assert totals(job) == {1: "9", 2: "100", 3: "25.50", 4: "1.50"}
    assert job.rows("later") == [{"total": Decimal("1.5")}]
    job.tables["most"] = {"sql": "SELECT max(total) AS total FROM bills"}
    assert "CAST" in job.once(status=2)
    query = "SELECT id FROM bills ORDER BY total"
    assert "CAST" in lakerace("sql", "--warehouse", job.folder / "lake", query, status=None).stderr


def test_a_numeric_is_widened_just_before_a_large_value(db, job):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, n numeric(4,0)); INSERT INTO t VALUES (1, 1)")
    job.start().wait_for(lambda: job.rows("t") and db.slot("active"))
    db.sql("ALTER TABLE t ALTER n TYPE numeric(12,0); INSERT INTO t VALUES (2, 123456789012)")
    job.wait_for_rows("t", db.rows("t"))
    job.stop()
    assert job.log().count("loading") == 1


def test_special_values_become_the_nearest_or_bad_records(db, job):
    db.sql("CREATE TABLE t (day date PRIMARY KEY, until date, days date[], n numeric(3), at time, grid int[])")
    db.sql("ALTER TABLE t REPLICA IDENTITY FULL")
    job.source["on_error"] = "dead_letter"
    rows = [
        "('2024-01-01', 'infinity', '{-infinity}', NULL, NULL, NULL)",
        "('infinity', NULL, NULL, NULL, NULL, NULL)",
        "('-infinity', NULL, NULL, NULL, NULL, NULL)",
        "('2024-01-02', NULL, NULL, 'NaN', NULL, NULL)",
        "('2024-01-03', NULL, NULL, NULL, '24:00', NULL)",
        "('2024-01-04', NULL, NULL, NULL, NULL, '{{1},{2}}')",
    ]
    db.sql(f"INSERT INTO t VALUES {', '.join(rows)}")
    job.once()
    assert [(row["until"], row["days"]) for row in job.rows("t")] == [(date.max, [date.min])]
    db.sql("UPDATE t SET n = 1 WHERE n = 'NaN'", "UPDATE t SET until = '-infinity' WHERE until = 'infinity'")
    job.once()
    assert {(row["until"], row["n"]) for row in job.rows("t")} == {(date.min, None), (None, 1)}
    assert len(job.rows("db_rejects")) == 5


def test_money_has_the_scale_of_the_databases_locale(tmp_path_factory, monkeypatch):
    with tempfile.TemporaryDirectory() as locales:
        Path(locales).chmod(0o755)
        subprocess.run(["localedef", "-i", "is_IS", "-f", "ISO-8859-1", f"{locales}/is_IS"], check=True)
        monkeypatch.setenv("LOCPATH", locales)
        with Server("postgres", "--set=lc_monetary=is_IS") as server:
            db = Database(server)
            db.sql("CREATE TABLE t (id int PRIMARY KEY, price money); INSERT INTO t VALUES (1, 1234::money)")
            job = Job(tmp_path_factory.mktemp("job"), {"type": "postgres", "url": db.url})
            job.once()
            db.sql("INSERT INTO t VALUES (2, (-5)::money)")
            job.once()
            assert [str(row["price"]) for row in job.rows("t")] == ["1234", "-5"]


def test_bytes_that_are_not_utf8_make_only_their_row_bad(db, tmp_path):
    db.sql(f"CREATE DATABASE {db.name}_ascii ENCODING 'SQL_ASCII' TEMPLATE template0 LOCALE 'C'")
    db.name, db.url = f"{db.name}_ascii", f"{db.url}_ascii?client_encoding=UTF8"
    db.sql("CREATE TABLE menu (id int PRIMARY KEY, dish text); ALTER TABLE menu REPLICA IDENTITY FULL")
    db.sql(r"CREATE TYPE course AS ENUM (E'entr\351e')", "CREATE TABLE seats (id int PRIMARY KEY, course course)")
    db.sql(r"INSERT INTO menu VALUES (1, E'pur\351e'), (2, 'crème')")
    job = Job(tmp_path, {"type": "postgres", "url": db.url.partition("?")[0], "on_error": "dead_letter"})
    job.once()
    db.sql(r"INSERT INTO menu VALUES (3, E'p\342t\351')", "UPDATE menu SET dish = 'mash' WHERE id = 1")
    db.sql("INSERT INTO seats VALUES (7)")
    job.once()
    assert job.rows("menu") == ordered([{"id": 1, "dish": "mash"}, {"id": 2, "dish": "crème"}])
    assert len(job.rows("seats")) == 1
    assert {json.loads(row["raw"])["dish"] for row in job.rows("db_rejects")} == {r"pur\xe9e", r"p\xe2t\xe9"}


def test_the_empty_text_is_a_key(db, job):
    db.sql("CREATE TABLE pages (path text PRIMARY KEY, title text); INSERT INTO pages VALUES ('', 'Home'), ('a', 'A')")
    job.once()
    db.sql("UPDATE pages SET title = 'Start' WHERE path = ''")
    job.once()
    assert job.rows("pages") == db.rows("pages")


def test_a_new_index_does_not_change_the_key(db, job):
    db.sql("CREATE TABLE two (a int NOT NULL UNIQUE, b int NOT NULL UNIQUE)", "CREATE TABLE none (a int NOT NULL)")
    db.sql("ALTER TABLE two REPLICA IDENTITY FULL", "INSERT INTO two VALUES (1, 2)")
    job.once()
    db.sql("REINDEX INDEX CONCURRENTLY two_a_key", "CREATE UNIQUE INDEX ON none (a)")
    db.sql("UPDATE two SET b = 3", "INSERT INTO none VALUES (1)")
    assert "loading" not in job.once()
    assert job.rows("two") == db.rows("two") and job.rows("none") == db.rows("none")


def test_a_column_keeps_its_name_in_the_lake(db, job):
    db.sql('CREATE TABLE t (id int PRIMARY KEY, "net-price" int, net_price int, "Tax" int)')
    db.sql("INSERT INTO t VALUES (1, 10, 20, 30)")
    job.once()
    db.sql('ALTER TABLE t DROP "net-price"', 'ALTER TABLE t RENAME "Tax" TO tax', "INSERT INTO t VALUES (2, 21, 31)")
    job.once()
    assert {(row["net_price_"], row["Tax"]) for row in job.rows("t")} == {(20, 30), (21, 31)}


def test_changes_follow_a_new_type_that_is_the_same_in_the_lake(db, job):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, n smallint, v text); INSERT INTO t VALUES (1, 1, 'a')")
    job.start().wait_for(lambda: job.rows("t") and db.slot("active"))
    db.sql("ALTER TABLE t ALTER n TYPE int USING n + 1, ALTER v TYPE char(3)")
    job.wait_for_rows("t", [{"id": 1, "n": 2, "v": "a"}])
    db.sql("UPDATE t SET n = 99999, v = 'b'")
    job.wait_for_rows("t", [{"id": 1, "n": 99999, "v": "b"}])
    assert job.log().count("loading") == 2
