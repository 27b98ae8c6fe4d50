"""Every type of MySQL and MariaDB arrives as the database has it, by a load and by the log."""

import datetime
import json
import random
import struct

import pytest
from live import needs_newest
from mysql import on, on_both
from support import ordered

LABELS = ", ".join(f"'l{n}'" for n in range(300))
FLAGS = ", ".join(f"'f{n}'" for n in range(64))
TEXTS = ["''", "' a  '", "'héllo 世界 🌊'", r"'\"\\\t\n\0'"]
BYTES = ["''", "x'00'", "x'610020'", "x'ff00fe00'"]
CLOCKS = ["'-838:59:59'", "'838:59:59'", "'00:00:00'", "'-00:00:00.5'", "'-01:02:03.000456'", "'12:34:50.987654'"]
MOMENTS = ["'1000-01-01'", "'1969-12-31 23:59:58.987654'", "'9999-12-31 23:59:59'", "'0001-01-01 00:00:00.000001'"]
INSTANTS = ["'1970-01-01 00:00:01'", "'2038-01-19 03:14:07'", "'2024-02-29 12:34:56.789012'"]
NINES = "9" * 65


def integers():
    for name, bits in {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}.items():
        yield name, "{}", [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, -1, 0]
        yield f"{name} unsigned", "{}", [0, 2 ** (bits - 1), 2**bits - 1]


def trimmed_time(digits):
    return "TRIM(TRAILING '.' FROM TRIM(TRAILING '0' FROM CAST({} AS CHAR)))" if digits else "CAST({} AS CHAR)"


# A type, the SQL that gives what the lake must hold of it, and values.
SHARED = [
    *integers(),
    ("boolean", "{}", ["true", "false", 127]),
    ("int(6) zerofill", "{} + 0", [42, 3349714808]),
    ("year", "{} + 0", [0, 1901, 2155]),
    ("float", "{} + 0e0", ["0.1", "-3.402823466e38", "1.17549435e-38", "16777215"]),
    ("float(7,3)", "CAST({} AS DOUBLE)", ["1234.567"]),
    ("double", "{}", ["0.1", "5e-324", "-1.7976931348623157e308"]),
    ("decimal(4,4)", "{}", ["0.1032", "-0.9999", 0]),
    ("decimal(9,0)", "{}", [-999999999, 100]),
    ("decimal(38,10)", "{}", [f"-{NINES[:28]}.{NINES[:10]}", f"{NINES[:28]}.{NINES[:10]}", "1000000000.000000001"]),
    ("decimal(65,30)", "CAST({} AS CHAR)", [f"{NINES[:35]}.{NINES[:30]}", "-1e-30", 0, 10]),
    ("decimal(65,0)", "CAST({} AS CHAR)", [f"-{NINES}", 0]),
    ("decimal(40,2) zerofill", "CAST({} + 0 AS CHAR)", ["0.5", 100]),
    ("bit(1)", "{} + 0", [0, 1]),
    ("bit(10)", "LPAD(BIN({}), 10, '0')", [0, 515]),
    ("bit(64)", "LPAD(BIN({}), 64, '0')", [1, 2**64 - 1]),
    *((name, "{}", TEXTS) for name in ["char(12)", "char(255)", "varchar(20)", "varchar(300)", "tinytext", "text"]),
    ("mediumtext", "{}", ["REPEAT('long ', 20000)"]),
    ("longtext", "{}", TEXTS),
    *((f"char(12) CHARSET {name}", "{}", TEXTS) for name in ["utf16", "utf16le", "utf32"]),
    ("text CHARSET latin1", "{}", ["'café €'"]),
    *((name, "{}", BYTES) for name in ["binary(4)", "varbinary(4)", "tinyblob", "blob", "mediumblob", "longblob"]),
    (r"enum('low', 'it''s', 'a\\b', 'x,\ny', 'é') CHARSET latin1", "{}", [1, 2, 3, 4, 5, "'none of them'"]),
    (f"enum({LABELS})", "{}", [1, 300]),
    ("set('a', 'b', 'c')", "{}", ["''", "'c,a'"]),
    (f"set({FLAGS})", "{}", ["'f63,f0'"]),
    ("date", "{}", ["'0001-01-01'", "'1969-12-31'", "'2024-02-29'", "'9999-12-31'"]),
    *((f"time({digits})", trimmed_time(digits), CLOCKS) for digits in range(7)),
    *((f"datetime({digits})", "{}", MOMENTS) for digits in range(7)),
    ("datetime(6)", "{}", ["'9999-12-31 23:59:59.999999'"]),
    *((f"timestamp({digits}) NULL", "{}", INSTANTS) for digits in range(7)),
    ("json", "{}", ["'null'", """'{"b": 1.0,  "a": [true, null, {}, []], "é": "🌊\\\\u0001"}'"""]),
    ("point", "{}", ["POINT(1e308, -2)", "ST_GeomFromText('POINT(1 2)', 3857)"]),
    ("geometry", "{}", ["ST_GeomFromText('GEOMETRYCOLLECTION(LINESTRING(0 0, 1 1), POINT(1 2))')"]),
    ("bigint AS (id + 1) VIRTUAL", "{}", []),
    ("bigint AS (id + 2) STORED", "{}", []),
    ("int INVISIBLE", "{}", [7]),
]  # fmt: skip
OPAQUE = """JSON_ARRAY(1.10, -0.5, 18446744073709551615, -9223372036854775808, -32768, 65535, -70000, 4294967295,
    TIMESTAMP '2024-02-29 12:34:56.5', DATE '2024-02-29', TIME '-838:00:01.5', x'cafe', b'101',
    REPEAT(x'ab', 57), REPEAT(x'ab', 200), CHAR(8, 12, 31, 47, 127 USING utf8mb4))"""
MYSQL = [
    ("json", "{}", [OPAQUE, f"JSON_OBJECT('big', REPEAT('x', 70000), 'n', -70000, 'in', {OPAQUE})", "'7'", "'\"s\"'"]),
    ("vector(3)", "CAST({} AS BINARY)", ["STRING_TO_VECTOR('[1.5, -2, 3e38]')"]),
]
MARIADB = [
    (
        "uuid",
        "{}",
        ["'123e4567-e89b-12d3-a456-426655440000'", "'f81d4fae-7dec-41d0-a765-00a0c91e6bf6'", "REPEAT(0, 32)"],
    ),
    ("inet4", "{}", ["'192.0.2.0'", "'0.0.0.0'"]),
    ("inet6", "{}", ["'2001:db8::'", "'::ffff:192.0.2.1'", "'::'"]),
    ("text COMPRESSED", "{}", [*TEXTS, "REPEAT('long ', 2000)"]),
    ("varchar(255) CHARSET latin1 COMPRESSED", "{}", ["REPEAT('é', 255)", "'é'"]),
    ("varbinary(254) COMPRESSED", "{}", ["REPEAT('a', 254)"]),
    ("blob UNIQUE", "{}", ["'hashed'"]),
]


def both_ways(mysql, job, columns, fill):
    """Makes the tables `loaded` and `streamed`, which `fill` is to give the same rows."""
    mysql.run(f"CREATE TABLE loaded (id int PRIMARY KEY, {columns})", "CREATE TABLE streamed LIKE loaded")
    mysql.run("SET sql_mode = '', time_zone = '+00:00'")
    fill("loaded")
    said = job.once()
    fill("streamed")
    streaming = job.once()
    assert "loading" in said and "loading" not in streaming, streaming
    return said, streaming


def in_lake_form(kind, value):
    if value is not None and kind in ("point", "geometry"):
        return {"srid": int.from_bytes(value[:4], "little"), "wkb": value[4:]}
    if value is not None and kind.startswith("vector"):
        return list(struct.unpack("<3f", value))
    return value


def every_type(mysql):
    """Returns the job, and the rows that the database has."""
    cases = SHARED + (MARIADB if mysql.is_mariadb else MYSQL)

    def fill(table):
        for row in range(7):
            given = "".join(f", c{n} = {values[row]}" for n, (*_, values) in enumerate(cases) if row < len(values))
            mysql.run(f"INSERT INTO {table} SET id = {row + 100}{given}")
        mysql.run(f"UPDATE {table} SET id = id - 100")

    job = mysql.job()
    job.environment = job.environment | {"TZ": "Asia/Shanghai"}
    both_ways(mysql, job, ", ".join(f"c{n} {kind}" for n, (kind, *_) in enumerate(cases)), fill)
    selected = ", ".join(f"{sql.format(f'c{n}')} c{n}" for n, (_, sql, _) in enumerate(cases))
    rows = mysql.run(f"SELECT id, {selected} FROM streamed")
    for row in rows:
        row.update({f"c{n}": in_lake_form(kind, row[f"c{n}"]) for n, (kind, *_) in enumerate(cases)})
    return job, ordered(rows)


def assert_same(found, expected):
    by_id = {row["id"]: row for row in found}
    assert len(found) == len(expected)
    for row in expected:
        assert by_id[row["id"]] == row


@on_both
@needs_newest
def test_every_type_arrives_as_the_database_has_it(mysql):
    job, expected = every_type(mysql)
    assert_same(job.rows("loaded"), expected)
    assert_same(job.rows("streamed"), expected)


@on_both
def test_spark_reads_every_type(mysql, spark):
    job, expected = every_type(mysql)
    assert_same(spark.read(job.table("loaded")), expected)
    assert_same(spark.read(job.table("streamed")), expected)


def test_doubles_in_json_are_spelled_as_the_server_spells_them(mysql):
    draw = random.Random(1)
    numbers = [draw.choice([-1, 1]) * draw.random() * 10.0 ** draw.randint(-20, 20) for _ in range(3000)]
    numbers += [float(f"{digits}e{power}") for digits in (1, 12, 1.5) for power in range(-320, 308)]
    numbers += [2.0**50 + n / 4 for n in range(50)] + [2.0**power for power in range(-1074, 1024)] + [0.0, -0.0]
    job = mysql.job()
    both_ways(
        mysql, job, "doc json", lambda table: mysql.run(f"INSERT INTO {table} VALUES (1, '{json.dumps(numbers)}')")
    )
    assert job.rows("streamed")[0]["doc"].split() == mysql.rows("streamed")[0]["doc"].split()


@on_both
def test_text_in_every_character_set_is_what_the_server_converts_it_to(mysql):
    names = [row["Charset"] for row in mysql.run("SHOW CHARSET") if row["Charset"] != "binary"]
    # What a character set lacks becomes a question mark on its way in.
    text = "".join(map(chr, [*range(0x20, 0x1100), *range(0x2000, 0x2700), *range(0x3000, 0xD7A0, 7), 0x1F30A]))

    def fill(table):
        with mysql.session.cursor() as cursor:
            cursor.execute(f"INSERT INTO {table} VALUES (1{', %s' * len(names)})", [text] * len(names))
            cursor.execute(f"INSERT INTO {table} VALUES (2{', %s' * len(names)})", [text[:95]] * len(names))

    job = mysql.job()
    both_ways(mysql, job, ", ".join(f"{name} mediumtext CHARSET {name}" for name in names), fill)
    for table in ("loaded", "streamed"):
        for found, expected in zip(job.rows(table), mysql.rows(table), strict=True):
            assert [name for name in expected if found[name] != expected[name]] == []


@on_both
def test_a_zero_date_is_null_and_any_other_that_does_not_exist_is_a_bad_record(mysql):
    def fill(table):
        mysql.run(
            "SET sql_mode = 'ALLOW_INVALID_DATES'",
            f"""INSERT INTO {table} VALUES (1, '0000-00-00', '0000-00-00 00:00:00', '-838:59:59'),
                (2, '2024-02-30', NULL, NULL), (3, NULL, '2024-00-15 01:02:03', NULL)""",
        )

    mysql.run("SET sql_mode = ''", "CREATE TABLE keyed (id int, day date, PRIMARY KEY (id, day))")
    mysql.run("INSERT INTO keyed VALUES (1, '0000-00-00'), (1, '2024-01-01')")
    job = mysql.job(on_error="dead_letter")
    loading, _ = both_ways(mysql, job, "day date, at datetime, span time", fill)
    assert job.rows("loaded") == job.rows("streamed") == [{"id": 1, "day": None, "at": None, "span": "-838:59:59"}]
    assert "loaded.day: special values stored as null: 1" in loading and len(job.rows("keyed")) == 1
    rejects = [str(row) for row in job.rows("db_rejects")]
    assert len(rejects) == 5 and sum("in a key" in row for row in rejects) == 1


@on_both
def test_dates_that_do_not_exist_become_null_on_request_and_are_counted(mysql):
    def fill(table):
        mysql.run(
            "SET sql_mode = 'ALLOW_INVALID_DATES'",
            f"""INSERT INTO {table} VALUES (1, '0000-00-00', '2024-00-15 01:02:03', '0000-00-00 00:00:00'),
                (2, '2024-02-30', '0000-01-01', NULL), (3, '2024-02-00', NULL, NULL), (4, '2024-02-29', NULL, NULL)""",
            f"DELETE FROM {table} WHERE id = 3",
        )

    job = mysql.job(special_values="set_null")
    loading, streaming = both_ways(mysql, job, "day date NOT NULL, at datetime(6), ts timestamp NULL", fill)
    days = {1: None, 2: None, 4: datetime.date(2024, 2, 29)}
    expected = ordered({"id": key, "day": day, "at": None, "ts": None} for key, day in days.items())
    assert job.rows("loaded") == job.rows("streamed") == expected
    assert "loaded.day: special values stored as null: 2" in loading
    assert "streamed.day: special values stored as null: 3" in streaming

    job.source["special_values"] = "reject"
    mysql.run("UPDATE streamed SET day = '2024-01-01', at = NULL, ts = NULL WHERE id = 1")
    job.once()
    mysql.run("INSERT INTO streamed (id, day) VALUES (5, '0000-00-00')")
    said = job.once(status=1)
    assert "change 1 of the transaction at" in said and "column `day`" in said and "0000-00-00" in said


@on_both
@needs_newest
def test_labels_that_the_catalog_garbles_come_from_the_log_or_not_at_all(mysql):
    job = mysql.job()
    mysql.run("CREATE TABLE t (id int PRIMARY KEY, mood enum('?', '🌊'), tags set('a', '🔥'))")
    assert "binlog_row_metadata = 'FULL'" in job.once(status=1)
    mysql.run("SET GLOBAL binlog_row_metadata = FULL", "INSERT INTO t VALUES (1, 2, 3)")
    try:
        job.once()
        mysql.run("INSERT INTO t VALUES (2, 2, 3), (3, 1, 1)")
        assert "loading" not in job.once()
    finally:
        mysql.run("SET GLOBAL binlog_row_metadata = DEFAULT")
    assert job.rows("t") == mysql.rows("t")


@on("mysql")
@pytest.mark.parametrize("key", ["binary(4)", "double", "datetime(6)", "enum('1', '2', '3')", "decimal(50,2)"])
def test_a_key_of_any_type_finds_its_loaded_row(mysql, key):
    one, two, three = ("'2024-01-01'", "'2024-01-02'", "'2024-01-03'") if "date" in key else ("'1'", "'2'", "'3'")
    mysql.run(f"CREATE TABLE t (`the key` {key} PRIMARY KEY, n int)", f"INSERT INTO t VALUES ({one}, 1), ({two}, 2)")
    job = mysql.job()
    job.once()
    mysql.run("DELETE FROM t WHERE n = 1", f"UPDATE t SET `the key` = {three}, n = 3")
    job.once()
    assert [(row["n"], sorted(row)) for row in job.rows("t")] == [(3, ["n", "the_key"])]
