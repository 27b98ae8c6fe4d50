"""Each of Postgres's types, with its extreme values, by load and by stream."""

import struct
from datetime import date, datetime, time
from decimal import Decimal

from live import needs_newest
from support import ENVIRONMENT, ordered

SAME = object()
LONG = "é世🌊\\\"'\t\n\r\b\f\v,{}" * 900


def single(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def texts(*values):
    return dict.fromkeys(values, SAME)


# For each type, literals and what the lake must hold for them.
VALUES = {
    "boolean": {"t": True, "f": False},
    "smallint": {"-32768": -32768, "32767": 32767},
    "integer": {"-2147483648": -(2**31), "2147483647": 2**31 - 1},
    "bigint": {"-9223372036854775808": -(2**63), "9223372036854775807": 2**63 - 1},
    "oid": {"4294967295": 2**32 - 1},
    "real": {text: single(float(text)) for text in ["-3.4028235e38", "1e-45", "0.1", "NaN", "-Infinity", "-0"]},
    "double precision": {
        text: float(text) for text in ["1.7976931348623157e308", "5e-324", "0.30000000000000004", "NaN", "Infinity"]
    },
    "numeric(4,4)": {"0.1032": Decimal("0.1032"), "-0.9999": Decimal("-0.9999"), "NaN": None},
    "numeric(38,10)": {text: Decimal(text) for text in ["9" * 28 + "." + "9" * 10, "-" + "9" * 28 + "." + "9" * 10]},
    "numeric(3,-2)": {"99949": Decimal(99900)},
    "numeric(2,5)": {"0.00099": Decimal("0.00099")},
    "numeric(50,2)": texts("9" * 48 + ".10"),
    "numeric": texts("1.50", "-0." + "0" * 60 + "1", "1" + "0" * 200, "NaN", "-Infinity"),
    "amount": {"1.50": Decimal("1.5"), "-9" + "0" * 36: Decimal("-9" + "0" * 36 + ".0"), "NaN": None},
    "numeric[]": {"{1.50,NaN}": ["1.50", "NaN"]},
    "money": {text: Decimal(text) for text in ["-92233720368547758.08", "92233720368547758.07", "0.00"]},
    "char(4)": {"ab": "ab", " a\t": " a\t", "": ""},
    "char(4)[]": {"{ab}": ["ab"]},
    "varchar(9)": texts("", "\\N", "NULL", "\\."),
    "text": texts(LONG),
    '"char"': texts("x"),
    "name": texts("a name"),
    "bytea": {"\\x": b"", "\\x00ff5c0a": b"\x00\xff\\\n", "\\x" + "a9" * 9000: b"\xa9" * 9000},
    "date": {"0001-01-01": date.min, "9999-12-31": date.max, "1969-12-31": date(1969, 12, 31)}
    | dict.fromkeys(["infinity", "-infinity", "0001-12-31 BC", "10000-01-01"]),
    "time": {"00:00": time.min, "23:59:59.999999": time.max, "01:02:03.4": time(1, 2, 3, 400000), "24:00": None},
    "timetz": texts("12:34:56.5+05:30", "00:00:00-15:59"),
    "timestamp(0)": {"1972-03-04 05:06:07": datetime(1972, 3, 4, 5, 6, 7)},
    "timestamp(3)": {"1969-12-31 23:59:59.999": datetime(1969, 12, 31, 23, 59, 59, 999000), "-infinity": None},
    "timestamp": {"0001-01-01": datetime.min, "9999-12-31 23:59:59.999999": datetime.max}
    | dict.fromkeys(["infinity", "0044-03-15 12:00 BC", "294276-12-31"]),
    "timestamptz": {
        "2024-02-29 12:34:56.789+08": datetime(2024, 2, 29, 4, 34, 56, 789000),
        "0001-01-01 00:00Z": datetime.min,
    }
    | {"9999-12-31 23:59:59.999999Z": datetime.max, "infinity": None, "0044-03-15 12:00Z BC": None},
    "interval": {"1 year 2 months 3 days 04:05:06.5": "P1Y2M3DT4H5M6.5S", "-1 microsecond": "PT-0.000001S"},
    "uuid": texts("ffffffff-ffff-ffff-ffff-ffffffffffff"),
    "json": texts('{"b": 1,  "a": [1e400]}', "null"),
    "jsonb": {'{"b": 1.10,  "a": "\\n"}': '{"a": "\\n", "b": 1.10}'},
    "jsonpath": texts('$."a"[*]'),
    "xml": texts("<x>&amp;</x>"),
    "mood": texts("so so"),
    "cents": {"12.30": Decimal("12.30")},
    "pair": texts('(1,"a b")'),
    "inet": texts("192.0.2.1/24", "2001:db8::1"),
    "cidr": texts("192.0.2.0/24"),
    "macaddr": texts("00:00:5e:00:53:01"),
    "macaddr8": texts("00:00:5e:ef:10:00:00:01"),
    "bit(1)": {"1": True, "0": False},
    "bit(10)": texts("1000000011"),
    "varbit": texts("", "010"),
    "point": {"(1e308,-0.5)": {"x": 1e308, "y": -0.5}},
    "line": texts("{1,2,3}"),
    "lseg": texts("[(0,0),(1,1)]"),
    "box": texts("(1,1),(0,0)"),
    "path": texts("[(0,0),(1,1)]"),
    "polygon": texts("((0,0),(1,1),(1,0))"),
    "circle": texts("<(0,0),2>"),
    "tsvector": texts("'a':1 'b'"),
    "tsquery": texts("'a' & !'b'"),
    "int4range": texts("[1,10)", "empty"),
    "tstzrange": texts('["2024-01-01 00:00:00+00",)'),
    "int4multirange": texts("{[1,2),[5,6)}"),
    "pg_lsn": texts("16/B374D848"),
    "int[]": {"{1,NULL,-2147483648}": [1, None, -(2**31)], "{}": [], "{{1,2},{3,4}}": None, "[0:1]={1,2}": None},
    "text[]": {'{"a,b","",NULL,"NULL","\\"\\\\{",世}': ["a,b", "", None, "NULL", '"\\{', "世"]},
    "numeric(6,2)[]": {"{1.5,NaN}": [Decimal("1.50"), None]},
    "bytea[]": {'{"\\\\x00ff"}': [b"\x00\xff"]},
    "timestamptz[]": {'{"2024-01-01 01:00+01"}': [datetime(2024, 1, 1)]},
    "box[]": {"{(1,1),(0,0);(2,2),(1,1)}": ["(1,1),(0,0)", "(2,2),(1,1)"]},
    "point[]": {'{"(1,2)",NULL}': [{"x": 1.0, "y": 2.0}, None]},
    "mood[]": {'{"so so",fine}': ["so so", "fine"]},
    "cents[]": {"{1}": [Decimal("1.00")]},
}


@needs_newest
def test_every_type_arrives_alike_by_load_and_by_stream(db, job, spark, hudi_rs):
    job.environment = ENVIRONMENT | {"TZ": "Asia/Shanghai"}
    dates, numbers = (list(VALUES).index(name) for name in ("date", "numeric"))
    job.source |= {"special_values": "set_null", "numeric_as_text": [f"c{numbers}"]}
    columns = ", ".join(f"c{at} {name}" for at, name in enumerate(VALUES))
    db.sql(
        "CREATE TYPE mood AS ENUM ('so so', 'fine'); CREATE DOMAIN cents AS numeric(6,2)",
        "CREATE TYPE pair AS (a int, b text); CREATE DOMAIN amount AS numeric",
        f"CREATE TABLE loaded (id int PRIMARY KEY, {columns}, twice int GENERATED ALWAYS AS (id * 2) STORED)",
        "CREATE TABLE streamed (LIKE loaded INCLUDING ALL); CREATE TABLE updated (LIKE loaded INCLUDING ALL)",
        "ALTER TABLE updated REPLICA IDENTITY FULL",
    )
    cases = [list(values.items()) for values in VALUES.values()]
    rows = [
        [case[row] if row < len(case) else (None, None) for case in cases] for row in range(max(map(len, cases)) + 1)
    ]

    def insert(table):
        with db.connect() as connection:
            for number, row in enumerate(rows):
                connection.execute(
                    f"INSERT INTO {table} VALUES ({number}{', %s' * len(row)})", [text for text, _ in row]
                )

    insert("loaded")
    insert("updated")
    # This row gives the numeric its scale, which would otherwise grow by a load.
    db.sql(f"INSERT INTO streamed (id, c{list(VALUES).index('amount')}) VALUES (-1, 0.5)")
    loading = job.once()
    db.sql("DELETE FROM streamed")
    insert("streamed")
    db.sql("UPDATE updated SET id = id")
    streaming = job.once()
    expected = ordered(
        {"id": number, "twice": number * 2}
        | {f"c{at}": text if value is SAME else value for at, (text, value) in enumerate(row)}
        for number, row in enumerate(rows)
    )
    for table in ("loaded", "streamed", "updated"):
        for name, found in [("ours", job.rows(table))] + [
            (one.name, one.read(job.table(table))) for one in (hudi_rs, spark)
        ]:
            by_id = {row["id"]: row for row in found}
            wrong = [
                (kind, row[f"c{at}"], by_id[row["id"]][f"c{at}"])
                for row in expected
                for at, kind in enumerate(VALUES)
                if row[f"c{at}"] != by_id[row["id"]][f"c{at}"]
            ]
            assert wrong == [] and found == expected, (table, name)
    for table, said in (("loaded", loading), ("streamed", streaming), ("updated", streaming)):
        assert f"public.{table}.c{dates}: special values stored as null: 4" in said
        assert f"public.{table}.c{numbers}: numbers stored as strings: 5" in said
    assert "loading" not in streaming
    job.command("verify")
