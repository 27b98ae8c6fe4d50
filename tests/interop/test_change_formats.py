"""Messages that Debezium, Canal and Maxwell wrote, and Avro files that fastavro wrote.

LAKERACE_REFERENCE names a folder with `change-logs`, from the test resources of apache/flink-connector-kafka, and
`debezium`: what Debezium 3.7 sent for a table of all types, and the database's own dump of it.
"""

import csv
import datetime
import json
import os
import uuid
from decimal import Decimal
from pathlib import Path

import fastavro
import pytest
from live import Job
from support import lakerace, ordered, plain

FOLDER = os.environ.get("LAKERACE_REFERENCE")
needs_reference = pytest.mark.skipif(not FOLDER, reason="LAKERACE_REFERENCE is not set")
WEIGHTS = dict(zip(range(101, 111), [3.14, 8.1, 0.8, 0.75, 0.875, 1, 5.1, 0.1, 22.2, 0.5], strict=True))


def load(folder, path, form, **source):
    job = Job(
        folder, {"type": "files", "path": str(path), "format": form} | source, {"t": {"from": "db", "key": ["id"]}}
    )
    return job.once(), {row["id"]: row for row in job.rows("t")}


@needs_reference
@pytest.mark.parametrize("schema", [None, {"id": "int", "name": "string", "weight": "float"}])
@pytest.mark.parametrize("producer", ["debezium", "canal", "maxwell"])
def test_change_logs(tmp_path, producer, schema):
    _, rows = load(tmp_path, Path(FOLDER, f"change-logs/products-{producer}.jsonl"), f"{producer}-json", schema=schema)
    expected = WEIGHTS if producer == "debezium" else {k: v for k, v in WEIGHTS.items() if k > 103} | {101: 5.17}
    assert {key: float(row["weight"]) for key, row in rows.items()} == pytest.approx(expected)


def when(text):
    return None if "infinity" in text or "-00" in text[:10] else datetime.datetime.fromisoformat(text)


def day(text):
    return when(text) and when(text).date()


def from_hex(text):
    return bytes.fromhex(text[2:])


def array(item):
    def parse(text):
        words = text.replace('"NULL"', '"\0"')[1:-1]
        items = next(csv.reader([words])) if words else []
        return [None if word == "NULL" else item(word.replace("\0", "NULL")) for word in items]

    return parse


def single(text):
    return pytest.approx(float(text), rel=1e-5, nan_ok=True)


def each(names, how):
    return dict.fromkeys(names.split(), how)


# For each column: its type where no schema tells it, and the value that the dump's text stands for.
POSTGRES = (
    each("id required i2", ("int", int))
    | each("fixed short body uid doc docb markup state address mac period added free", ("string", str))
    | {
        "flag": ("boolean", lambda text: text == "t"),
        "i8": ("bigint", int),
        "f4": ("float", single),
        "f8": ("double", float),
        "fraction": ("decimal(4,4)", Decimal),
        "wide": ("decimal(38,10)", Decimal),
        "cash": ("decimal(38,2)", lambda text: Decimal(text.replace("$", "").replace(",", ""))),
        "bytes": ("binary", from_hex),
        "day": ("date", day),
        "clock": ("time", lambda text: None if text.startswith("24") else datetime.time.fromisoformat(text)),
        "ts3": ("timestamp(3)", when),
        "ts6": ("timestamp(6)", when),
        "ts_tz": ("timestamptz(6)", when),
        "spot": (
            "struct<x double, y double>",
            lambda text: dict(zip("xy", map(float, text[1:-1].split(",")), strict=True)),
        ),
        "ints": ("array<int>", array(int)),
        "words": ("array<string>", array(str)),
        "prices": ("array<decimal(6,2)>", array(Decimal)),
        "bits": (None, str),
        "clock_tz": (None, str),
        "span": (None, str),
    }
)
MYSQL = (
    each("id flag i1 u1 i2 u2 i3 u3", ("int", int))
    | each("u4 i8 u8", ("bigint", int))
    | each("fixed short latin body state tags added", ("string", str))
    | each("padded bytes", ("binary", from_hex))
    | each("day required_day", ("date", day))
    | {
        "f4": ("float", single),
        "f8": ("double", float),
        "fraction": ("decimal(4,4)", Decimal),
        "wide": ("decimal(38,10)", Decimal),
        "bit1": ("boolean", lambda text: text == "0x01"),
        "dt0": ("timestamp(3)", when),
        "dt6": ("timestamp(6)", when),
        "ts": ("timestamptz(6)", when),
        "widest": (None, str),
        "yr": (None, int),
        "doc": (None, str),
        "bits": (None, lambda text: f"{int(text, 16):010b}"),
        "clock": (None, lambda text: text.rstrip("0").rstrip(".")),
        "spot": (None, lambda text: {"wkb": from_hex(text)[4:], "srid": 0}),
    }
)
# What Debezium sends in place of the database's value, as docs/formats.md lists it.
LOSSES = {
    "postgres": {
        1: {"clock_tz": "07:04:56+00", "span": "PT10303H5M6.5S"},
        2: {"clock_tz": "10:00:00+00", "span": "PT-0.000001S"},
        3: {"clock_tz": "11:59:59.999999+00", "span": "PT8766000H"},
        4: {"fraction": None, "free": None, "ints": "{NULL,NULL}"},
    },
    "mysql": {3: {"u8": "-1"}, 4: {"required_day": "1970-01-01"}},
}


def dump(database):
    if database == "postgres":
        with Path(FOLDER, "debezium/postgres-final.csv").open() as file:
            rows = list(csv.DictReader(file))
        # The reader cannot tell null from empty text, of which only row 2 has any.
        return [{k: v or ("" if row["id"] == "2" and k != "added" else None) for k, v in row.items()} for row in rows]
    names, *rows = (line.split("\t") for line in Path(FOLDER, "debezium/mysql-final.tsv").read_text().splitlines())
    escapes = r"\\\t\n"
    values = ([None if v == "NULL" else v.replace(escapes, "\\\t\n") for v in row] for row in rows)
    return [dict(zip(names, row, strict=True)) for row in values]


@needs_reference
@pytest.mark.parametrize("has_schema", [True, False])
@pytest.mark.parametrize("database, columns", [("postgres", POSTGRES), ("mysql", MYSQL)], ids=["postgres", "mysql"])
def test_all_types_equal_the_dump(tmp_path, database, columns, has_schema):
    schema = {name: kind for name, (kind, _) in columns.items() if kind}
    path = Path(FOLDER, f"debezium/{database}-{'schema' if has_schema else 'plain'}.jsonl")
    said, rows = load(
        tmp_path,
        path,
        "debezium-json",
        special_values="set_null",
        **({} if has_schema else {"schema": schema, "decimals": "base64"}),
    )
    expected = {}
    for row in dump(database):
        row |= LOSSES[database].get(int(row["id"]), {})
        names = row if has_schema else schema
        expected[int(row["id"])] = {name: None if row[name] is None else columns[name][1](row[name]) for name in names}
    for row in rows.values():
        row["f4"] = row["f4"] and float(row["f4"])
    if has_schema and database == "mysql":
        # Debezium writes the opaque binary value within this document in its own way.
        for side in (rows, expected):
            side[3]["doc"] = side[3]["doc"].partition(', "t"')[0]
    assert rows == {key: plain(row) for key, row in expected.items()}
    assert ("ts6: special values stored as null" in said) == (database == "postgres")


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name} | more


AT = datetime.datetime(1972, 3, 4, 5, 6, 7, 89000)
POINT = {"type": "record", "name": "Point", "fields": [{"name": "x", "type": "float"}]}
# Each field's Avro type, the value written, and the value read if that is another.
FIELDS = {
    "big": ("long", -(2**63)),
    "text": (["null", "string"], 'é"\n\0'),
    "raw": ({"type": "fixed", "name": "Two", "size": 2}, b"\0\xff"),
    "ratio": ("double", float("-inf")),
    "flag": ("boolean", True),
    "state": ({"type": "enum", "name": "State", "symbols": ["low", "high"]}, "high"),
    "price": (logical("bytes", "decimal", precision=38, scale=2), Decimal(f"-{'9' * 26}.99")),
    "huge": (logical("bytes", "decimal", precision=50, scale=1), Decimal("1.5"), "1.5"),
    "day": (logical("int", "date"), AT.date()),
    "clock": (logical("int", "time-millis"), AT.time()),
    "instant": (logical("long", "timestamp-millis"), AT.replace(tzinfo=datetime.UTC)),
    "local": (logical("long", "local-timestamp-micros"), AT),
    "uid": (logical("string", "uuid"), uuid.UUID(int=1), str(uuid.UUID(int=1))),
    "either": (["null", "int", "string"], 7, "7"),
    "points": ({"type": "array", "items": POINT}, [{"x": 1.5}]),
    "named": ({"type": "map", "values": ["null", "Point"]}, {"k": None}, [("k", None)]),
}


def avro_schema(**more):
    types = {"id": "int"} | {name: field[0] for name, field in FIELDS.items()} | more
    return {"type": "record", "name": "Row", "fields": [{"name": name, "type": kind} for name, kind in types.items()]}


def avro_rows(numbers, side, **more):
    return [{"id": number} | {name: field[side] for name, field in FIELDS.items()} | more for number in numbers]


def test_avro_files_that_grow_and_gain_columns(tmp_path):
    (tmp_path / "in").mkdir()
    job = Job(tmp_path, {"type": "files", "path": "in", "format": "avro"}, {"t": {"from": "db", "operation": "insert"}})
    with (tmp_path / "in/a.avro").open("wb") as file:
        fastavro.writer(file, avro_schema(), avro_rows(range(50), 1), codec="deflate", sync_interval=500)
    whole = (tmp_path / "in/a.avro").read_bytes()
    (tmp_path / "in/a.avro").write_bytes(whole[:-30])
    assert "is unfinished" in job.once() and 0 < len(job.rows("t")) < 50
    (tmp_path / "in/a.avro").write_bytes(whole)
    with (tmp_path / "in/b.avro").open("wb") as file:
        fastavro.writer(file, avro_schema(more="int"), avro_rows([50], 1, more=1))
    job.once()
    assert job.rows("t") == ordered(avro_rows(range(50), -1, more=None) + avro_rows([50], -1, more=1))
    row = json.loads(lakerace("read", job.table("t"), "--where=id = 50", "--format=jsonl").stdout)
    assert (row["instant"], row["local"]) == ("1972-03-04T05:06:07.089Z", "1972-03-04T05:06:07.089")


def test_avro_files_in_declared_types_and_bad_ones(tmp_path):
    path, schema = tmp_path / "a.avro", {"id": "int", "big": "int", "instant": "timestamptz(6)"}
    with path.open("wb") as file:
        fastavro.writer(file, avro_schema(), avro_rows([1], 1, big=5) + avro_rows([2], 1))
    _, rows = load(tmp_path, path, "avro", schema=schema, on_error="dead_letter")
    assert rows == {1: {"id": 1, "big": 5, "instant": AT}}
    whole = path.read_bytes()
    job = Job(tmp_path, {"type": "files", "path": str(path), "format": "avro", "schema": schema})
    for content, table, words in [
        (whole, "strict", "a.avro, row 2: column `big`"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "marker", "does not end with the file's marker"),
        (whole.replace("é".encode(), b"\xff\xff", 1), "text", "not UTF-8"),
        (whole[:100], "header", "header is damaged"),
        (b"id\n1\n", "csv", "not an Avro container file"),
        (whole[:-1], "t", "was changed after it was read"),
    ]:
        path.write_bytes(content)
        job.pipeline["tables"] = {table: {"from": "db", "key": ["id"]}}
        assert words in job.once(status=1)
