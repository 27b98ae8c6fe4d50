"""The SQL dialect: what generated queries do not reach, in each place that takes SQL."""

import datetime
import json
import math
import random
import re
import shutil
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from live import Job
from support import ROOT, lakerace, output_of, read

SCHEMA = {"id": "int", "price": "double", "amount": "decimal(9,2)", "n": "bigint", "at": "timestamp"}
ROWS = [
    {"id": 1, "price": 69.99, "amount": "1.00", "n": 2**63 - 1, "at": "2026-01-05 13:04:05.678"},
    {"id": 2, "price": 2e15, "amount": "2.00", "n": 1, "at": "9999-12-31 00:00:00"},
]


def job_of(folder, tables, rows=ROWS, schema=SCHEMA):
    """The table `t` has the rows."""
    (folder / "in").mkdir(exist_ok=True)
    (folder / "in/rows").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = {"type": "files", "path": "in", "format": "json", "schema": schema}
    return Job(folder, source, {"t": {"from": "db", "key": ["id"]}} | tables)


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    job = job_of(tmp_path_factory.mktemp("sql"), {})
    job.once()
    return job.folder / "lake"


def query(lake, sql):
    return output_of("sql", "--warehouse", lake, sql)


def refusal(lake, sql, status=2):
    return lakerace("sql", "--warehouse", lake, sql, status=status).stderr


def test_an_expression_has_one_value_wherever_it_is_written(tmp_path):
    values = {
        "price >= 69.99 AND price <= 69.99": True,
        "coalesce(price, 0.0)": repr(69.99),
        "0.1 + 0.2": Decimal("0.3"),
        "id / 3.0": repr(1 / 3),
        "amount / 3": Decimal("0.333333"),
        "power(1.05, 2)": repr(1.05**2),
        "at < TIMESTAMP '9999-12-31 00:00:00'": True,
        "CAST(253402214400 AS timestamp)": datetime.datetime(9999, 12, 31),
        "to_timestamp('31.12.9999', '%d/%m/%Y', '%d.%m.%Y')": datetime.datetime(9999, 12, 31),
        "to_timestamp_millis('0001-01-01 00:00:00.5')": datetime.datetime(1, 1, 1, 0, 0, 0, 500000),
        "to_timestamp(1.25)": datetime.datetime(1970, 1, 1, 0, 0, 1, 250000),
        "to_unixtime('9999-12-31')": 253402214400,
        "CAST(from_unixtime(253402214400) AS timestamp)": datetime.datetime(9999, 12, 31),
        "to_date('31.12.9999', '%d.%m.%Y')": datetime.date(9999, 12, 31),
        "date_part('year', '9999-12-31')": 9999,
        "date_bin(INTERVAL '1 hour', at)": datetime.datetime(2026, 1, 5, 13),
        "to_unixtime(date_trunc('day', at AT TIME ZONE 'Asia/Tokyo'))": 1767538800,
        "TIMESTAMPTZ '2026-01-01 00:00:00Z' AT TIME ZONE 'Asia/Tokyo'": datetime.datetime(2026, 1, 1, 9),
        "INTERVAL '36 hours' > INTERVAL '1 day'": True,
        "to_char(at, 'YYYY-MM')": "2026-01",
        "date_format(at, 'yyyyMMdd')": "20260105",
        "date_format(at, 'EEE, d MMM yy ''at'' h:mm:ss.SSS a XXX')": "Mon, 5 Jan 26 at 1:04:05.678 PM Z",
        "date_format(at, '%Y/%j')": "2026/005",
    }
    columns = {f"c{number}": sql for number, sql in enumerate(values)}
    select = f"SELECT id, {', '.join(f'{sql} AS {name}' for name, sql in columns.items())} FROM t WHERE price = 69.99"
    computed = {"from": "db", "key": ["id"], "where": "price = 69.99", "columns": columns}
    job = job_of(tmp_path, {"stage": {"sql": select}, "computed": computed})
    job.once()
    for [row] in (job.rows("stage"), job.rows("computed"), query(tmp_path / "lake", select)):
        assert {sql: row[name] for name, sql in columns.items()} == values


def test_to_char_writes_what_postgres_writes(lake, db):
    patterns = [
        'YYYY-MM-DD"T"HH24:MI:SS.MS TZH:TZM',
        "yyyymmdd hh12 am PM",
        "Day, DY Dy dy DD Month MONTH Mon mon YY",
        "FMDay FMDD FMMonth FMHH",
        "IYYY-IW-ID Q WW W D DDD SSSS US FF2",
    ]
    moments = ["0001-01-01 00:00:00", "2024-12-30 12:04:05.678901", "9999-12-31 23:59:59.999999"]
    calls = [f"to_char(TIMESTAMP '{moment}', '{pattern}')" for moment in moments for pattern in patterns]
    select = "SELECT " + ", ".join(f"{call} AS c{number}" for number, call in enumerate(calls))
    assert query(lake, select) == db.sql(select)


def test_a_pattern_without_a_field_is_refused(tmp_path):
    for call, saying in [
        ("to_char(at, '--')", "has no field"),
        ("to_char(at, '100%%')", "has no field"),
        ("to_char(at, 'bucket')", "no field of to_char at `bucket`"),
        ("to_char(at, 'yyyy-MM-dd HH:mm')", "minutes are MI"),
        ("date_format(at, 'YYYY-MM')", "write yyyy"),
    ]:
        job = job_of(tmp_path, {"days": {"from": "db", "key": ["id"], "columns": {"day": call}}})
        assert saying in job.command("validate", status=2)


def test_overflow_is_an_error_everywhere(tmp_path, lake):
    nines = "CAST('" + "9" * 38 + "' AS decimal(38,0))"
    for value in [
        "n + 1",
        "-n - 2",
        "n * 2",
        "-(-n - 1)",
        "9223372036854775807 + 1",
        "sum(n)",
        "sum(n) OVER ()",
        f"{nines} + id",
        f"sum({nines} - id)",
    ]:
        done = lakerace("sql", "--warehouse", lake, f"SELECT {value} FROM t", status=None)
        assert done.returncode and any(word in done.stderr for word in ("verflow", "out of range", "too large")), value
    assert query(lake, "SELECT sum(n - 1) AS total FROM t") == [{"total": 2**63 - 2}]
    assert "verflow" in lakerace("read", lake / "t", "--where", "n + 1 < 0", status=1).stderr
    for entry in [{"columns": {"m": "n + 1"}}, {"where": "n + 1 < 0"}]:
        assert "verflow" in job_of(tmp_path, {"u": {"from": "db", "key": ["id"]} | entry}).once(status=1)


def test_a_joined_column_is_that_of_the_side_with_the_row(lake):
    sides = "WITH z(k) AS (VALUES (1), (2)), y(k) AS (VALUES (2), (3)), x(k) AS (VALUES (3), (4)) "
    for joins, keys in [
        ("z JOIN y USING (k)", [2]),
        ("z NATURAL JOIN y JOIN z AS w USING (k)", [2]),
        ("z LEFT JOIN y USING (k)", [1, 2]),
        ("z RIGHT JOIN y USING (k)", [2, 3]),
        ("z NATURAL FULL JOIN y", [1, 2, 3]),
        ("z FULL JOIN y USING (k) JOIN x USING (k)", [3]),
        ("z FULL JOIN (y FULL JOIN x USING (k)) USING (k)", [1, 2, 3, 4]),
    ]:
        for select in (f"SELECT * FROM {joins}", f"SELECT k FROM {joins} WHERE k > 0 GROUP BY k ORDER BY k"):
            assert query(lake, sides + select) == [{"k": key} for key in keys], select
        inner = f"SELECT k FROM (VALUES (1), (2), (3), (4)) o(k) WHERE k IN (SELECT k FROM {joins} WHERE k > 0)"
        assert query(lake, sides + inner) == [{"k": key} for key in keys], inner
    own = query(lake, sides + "SELECT z.*, k AS joined FROM z RIGHT JOIN y USING (k)")
    assert own == [{"joined": 2, "k": 2}, {"joined": 3, "k": None}]


def test_conditions_of_commands_know_the_time(tmp_path):
    job = job_of(tmp_path, {})
    job.once()
    assert [row["id"] for row in read(job.table("t"), "--where", "at > current_date + 36500")] == [2]
    lakerace("delete", job.table("t"), "--where", "at > now() + INTERVAL '100 years'")
    assert [row["id"] for row in job.rows("t")] == [1]


def test_a_float_sum_is_rounded_once(tmp_path):
    rng = random.Random(1)
    groups = [[3.3, 1.1, -4.4], [2.0**53, 1.0, 1e-300], [-(2.0**53), -1.0, -1e-300], [5e-324, 1e308, -1e308]]
    groups += [[rng.uniform(-1, 1) * 10.0 ** rng.randrange(-12, 12) for _ in range(9)] for _ in range(130)]
    rows = [{"id": 10 * n + at, "n": n, "price": x} for n, values in enumerate(groups) for at, x in enumerate(values)]
    job = job_of(tmp_path, {"sums": {"sql": "SELECT n, sum(price) AS total FROM t GROUP BY n"}}, rows)
    job.once()
    assert {row["n"]: float(row["total"]) for row in job.rows("sums")} == dict(enumerate(map(math.fsum, groups)))


def test_a_nan_with_a_sign_is_the_greatest_too(tmp_path):
    tables = {
        "filtered": {"from": "db", "key": ["id"], "where": "v > 5"},
        "mapped": {"sql": "SELECT id, v FROM t WHERE v > 5"},
        "most": {"sql": "SELECT max(v) AS v FROM t"},
    }
    job, table = job_of(tmp_path, tables, schema={"id": "int", "v": "double"}), tmp_path / "lake/t"
    job.source["format"] = "parquet"
    pq.write_table(pa.table({"id": [1, 2], "v": [math.copysign(math.nan, -1), 1.0]}), tmp_path / "in/rows")
    job.once()
    greatest = [{"id": 1, "v": "nan"}]
    assert job.rows("filtered") == job.rows("mapped") == read(table, "--where=v > 5") == greatest
    assert query(table.parent, "SELECT * FROM t WHERE v > 5") == greatest
    assert job.rows("most") == query(table.parent, "SELECT max(v) AS v FROM t") == [{"v": "nan"}]


def test_both_zeros_are_one_value_to_case_and_to_functions(tmp_path):
    columns = {
        "nulled": ("nullif(a, b)", None),
        "kept": ("nullif(a + 1, b)", "1.0"),
        "chosen": ("CASE a WHEN b THEN 1 END", 1),
        "listed": ("CASE a WHEN 2 THEN 2 WHEN 0 THEN 1 END", 1),
        "found": ("array_has([a], b)", True),
        "place": ("CAST(array_position([1, a], b) AS int)", 2),
        "different": ("CAST(array_length(array_distinct([a, b])) AS int)", 1),
    }
    sql = "SELECT id, " + ", ".join(f"{sql} AS {name}" for name, (sql, _) in columns.items()) + " FROM t"
    schema = {"id": "int", "a": "double", "b": "double"}
    job = job_of(tmp_path, {"staged": {"sql": sql}}, [{"id": 1, "a": -0.0, "b": 0.0}], schema)
    job.once()
    expected = [{"id": 1} | {name: value for name, (_, value) in columns.items()}]
    assert job.rows("staged") == query(tmp_path / "lake", sql) == expected


def test_both_zeros_are_one_distinct_value(tmp_path):
    sql = "SELECT count(DISTINCT v) AS zeros, count(*) FILTER (WHERE id > 1) AS later FROM t"
    rows, schema = [{"id": 1, "v": -0.0}, {"id": 2, "v": 0.0}], {"id": "int", "v": "double"}
    job = job_of(tmp_path, {"staged": {"sql": sql}}, rows, schema)
    job.once()
    assert job.rows("staged") == query(tmp_path / "lake", sql) == [{"zeros": 1, "later": 1}]
    windowed = "SELECT count(DISTINCT v) OVER () AS zeros FROM t"
    assert query(tmp_path / "lake", windowed) == [{"zeros": 1}] * 2


def test_a_correlated_subquery_joins_on_a_structs_field(tmp_path):
    rows = [{"id": 1, "d": 5.0, "point": {"x": 1.0}}, {"id": 2, "point": {"x": 7.0}}, {"id": 3, "d": -1.0}]
    job_of(tmp_path, {}, rows, {"id": "int", "d": "double", "point": "struct<x double>"}).once()
    matches = "greatest(0.0, a.d) = coalesce(b.d, b.point['x']) AND coalesce(b.id, 0) = coalesce(b.id, b.id)"
    sql = f"SELECT a.id FROM t a WHERE EXISTS (SELECT 1 FROM t b WHERE {matches})"
    assert query(tmp_path / "lake", sql) == [{"id": 1}]


def test_long_and_deep_expressions_work_on_every_thread(tmp_path):
    def any_of(count):
        return " OR ".join(f"id={number}" for number in range(2, count))

    def deep(count):
        return "price" + "::float::double" * (count // 2) + ">1000"

    all_of = " AND ".join(f"id+{number}>1" for number in range(300))
    conditions = {"any_of": any_of(1500), "all_of": all_of, "deep": deep(100)}
    tables = {name: {"sql": f"SELECT id FROM t WHERE {condition}"} for name, condition in conditions.items()}
    tables["filtered"] = {"from": "db", "key": ["id"], "where": deep(900)}
    with job_of(tmp_path, tables).start() as job:
        for name in tables:
            job.wait_for(lambda name=name: [row["id"] for row in job.rows(name) or []] == [2])
        assert query(tmp_path / "lake", f"SELECT id FROM t WHERE {any_of(10_000)}") == [{"id": 2}]
        lakerace("delete", job.table("t"), "--where", " OR ".join(f"id>{number}" for number in range(1, 1501)))
        job.wait_for_rows("deep", [])
        job.stop()


def test_expressions_that_double_are_not_copied(lake):
    steps = ", ".join(f"c{n + 1} AS (SELECT x + x AS x FROM c{n})" for n in range(40))
    sql = f"WITH c0 AS (SELECT id * 1e0 AS x FROM t), {steps} SELECT x FROM c40 WHERE x > 2e12"
    assert query(lake, sql) == [{"x": repr(2.0**41)}]
    assert query(lake, f"SELECT max({'coalesce(' * 30}id{', 0)' * 30}) AS x FROM t") == [{"x": 2}]


def test_sql_beyond_a_limit_is_refused(tmp_path, lake):
    steps = ", ".join(f"c{n + 1} AS (SELECT id FROM c{n} UNION ALL SELECT id FROM c{n})" for n in range(20))
    for sql, saying in [
        (f"WITH c0 AS (SELECT id FROM t), {steps} SELECT id FROM c20", "2000 SELECTs and tables"),
        (" UNION ".join(["SELECT 1"] * 5000), "2000 SELECTs and tables"),
        ("SELECT id" + "+1" * 40_000 + " FROM t", "1000 operators deep"),
        ("SELECT id::int" + "[]" * 40_000 + " FROM t", "1000 operators deep"),
        ("SELECT " + "(" * 10_000 + "id" + ")" * 10_000 + " FROM t", "50 deep"),
    ]:
        assert saying in refusal(lake, sql)
        assert saying in job_of(tmp_path, {"q": {"sql": sql}}).command("validate", status=2)
    for condition, saying in [("id" + "+1" * 150_000, "100000 terms"), ("id" + " " * 600_000 + "=1", "512 KiB")]:
        job = job_of(tmp_path, {"q": {"from": "db", "key": ["id"], "where": condition}})
        assert saying in job.command("validate", status=2)


def test_filters_do_not_gather_wide_rows(tmp_path):
    rows = [{"id": number, "text": f"{number:08}" * 25_000} for number in range(130)]
    job = job_of(tmp_path, {}, rows, {"id": "int", "text": "string"})
    job.once()
    plan = query(tmp_path / "lake", "EXPLAIN ANALYZE SELECT text FROM t WHERE id % 2 = 0")[0]["plan"]
    assert int(re.search(r"FilterExec.*?output_batches=(\d+)", plan)[1]) >= 3, plan


def test_a_released_lake_keeps_its_types_and_gets_its_wrong_rows_fixed(tmp_path):
    shutil.copytree(ROOT / "tests/cli/released/sql", tmp_path, dirs_exist_ok=True)
    lakerace("run", tmp_path / "pipeline.yaml", "--once")
    assert read(tmp_path / "lake/dear") == [{"id": 1}, {"id": 2}]
    assert read(tmp_path / "lake/orders", "--columns=gross") == [{"gross": "432.36"}, {"gross": "636.39"}]
    assert read(tmp_path / "lake/priced") == [
        {"id": 1, "third": Decimal("0.3333"), "price": "69.99"},
        {"id": 2, "third": Decimal("0.6667"), "price": "69.99"},
    ]
    lakerace("run", tmp_path / "pipeline.yaml", "--once", "--set=sources.shop.events=40")
    lakerace("verify", tmp_path / "pipeline.yaml", "--table=priced")
