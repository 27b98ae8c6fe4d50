"""Change logs and Avro files whose tables, columns and types change, or whose messages leave values out."""

import base64
import datetime
import json
from decimal import Decimal

import fastavro
import pytest
from live import Job
from support import lakerace, ordered, output_of

KEYED = {"t": {"from": "db.t", "key": ["id"]}}
DAY = datetime.date(2024, 5, 7)
FIRST, LAST = datetime.datetime.min, datetime.datetime.max


class Log(Job):
    """A pipeline over a folder of messages."""

    def __init__(self, folder, form, tables=KEYED, **source):
        (folder / "in").mkdir()
        super().__init__(folder, {"type": "files", "path": "in", "format": form} | source, dict(tables))
        self.files = 0

    def next_file(self):
        self.files += 1
        return self.folder / f"in/{self.files:03}"

    def send(self, *messages):
        self.next_file().write_text("".join(json.dumps(message) + "\n" for message in messages))
        return self

    def send_avro(self, fields, *rows):
        with self.next_file().open("wb") as file:
            fastavro.writer(file, {"type": "record", "name": "Row", "fields": fields}, rows)
        return self

    def column(self, name, table="t"):
        return {row["id"]: row[name] for row in self.rows(table)}


def field(name, kind, logical=None, **more):
    return {"field": name, "type": kind} | ({"name": f"io.debezium.time.{logical}"} if logical else {}) | more


def debezium(op, row, fields=None, **source):
    source = {"connector": "postgresql", "db": "shop", "schema": "public", "table": "t"} | source
    event = {"op": op, "before" if op == "d" else "after": row, "source": source}
    schema = {"type": "struct", "fields": [field("after", "struct", fields=fields)]}
    return {"schema": schema, "payload": event} if fields else event


def canal(types, *rows, kind="INSERT"):
    return {"database": "d", "table": "t", "type": kind, "isDdl": False, "mysqlType": types, "data": rows}


def maxwell(kind, data, table="t", **more):
    return {"database": "d", "table": table, "type": kind, "primary_key_columns": ["id"], "data": data} | more


# Canal's two types with a value of each, and what a new table makes of the values.
RETYPED = [
    ("int", "42", "varchar(8)", "0042", ["42", "0042"]),
    ("float", "1.5", "decimal(12,2)", "7654321.09", ["1.5", "7654321.09"]),
    ("int", "7", "decimal(4,3)", "1.125", [Decimal(7), Decimal("1.125")]),
    ("decimal(4,1)", "123.5", "decimal(4,3)", "1.125", [Decimal("123.5"), Decimal("1.125")]),
    ("float", "0.1", "int", "16777217", ["0.1", "16777217.0"]),
    ("bigint", "9007199254740993", "double", "0.5", ["9007199254740993", "0.5"]),
    (
        "date",
        "2024-05-07",
        "datetime(6)",
        "2024-05-07 00:00:00.000001",
        [datetime.datetime(2024, 5, 7, 0, 0, 0, n) for n in (0, 1)],
    ),
    ("blob", "\xff", "text", "AQID", [b"\xff", b"AQID"]),
]


def test_a_new_table_takes_types_that_hold_both(tmp_path):
    def message(number, side):
        types = {f"c{n}": case[side] for n, case in enumerate(RETYPED)}
        return canal(
            {"id": "int"} | types, {"id": number} | {f"c{n}": case[side + 1] for n, case in enumerate(RETYPED)}
        )

    log = Log(tmp_path, "canal-json").send(message("1", 0), message("2", 2))
    log.once()
    for n, case in enumerate(RETYPED):
        assert log.column(f"c{n}") == dict(zip((1, 2), case[4], strict=True)), case


def test_keys_stay_apart_when_their_type_changes(tmp_path):
    log = Log(tmp_path, "canal-json").send(canal({"id": "int"}, {"id": "42"}))
    log.send(canal({"id": "varchar(8)"}, {"id": "0042"})).once()
    assert log.rows("t") == [{"id": "0042"}, {"id": "42"}]


def test_a_table_with_rows_takes_a_retyped_value_exactly_or_not_at_all(tmp_path):
    kinds = {
        "int": field("v", "int32"),
        "float": field("v", "float"),
        "text": field("v", "string"),
        "bytes": field("v", "bytes"),
        "date": field("v", "int32", "Date"),
        "stamp": field("v", "int64", "Timestamp"),
        "zoned": field("v", "string", "ZonedTimestamp"),
    }
    # The column's type, the message's type and value, and what is stored; None for a bad record.
    cases = [
        ("int", "text", "42", 42),
        ("int", "text", "0042", None),
        ("int", "date", 19850, None),
        ("float", "int", 16777216, "16777216.0"),
        ("float", "int", 16777217, None),
        ("text", "date", 19850, "2024-05-07"),
        ("text", "bytes", base64.b64encode("é".encode()).decode(), "é"),
        ("text", "bytes", "/w==", None),
        ("bytes", "text", "AQID", b"AQID"),
        ("stamp", "date", 19850, datetime.datetime(2024, 5, 7)),
        ("stamp", "int", 5, None),
        ("stamp", "zoned", "2024-05-07T00:00:00Z", None),
        ("date", "stamp", 19850 * 86_400_000, DAY),
        ("date", "stamp", 19850, None),
    ]

    def event(table, kind, number, value):
        return debezium("c", {"id": number, "v": value}, [field("id", "int32"), kinds[kind]], table=table)

    tables = {"{table}": {"from": "db", "key": ["id"]}}
    log = Log(tmp_path, "debezium-json", tables, on_error="dead_letter")
    columns = {case[0] for case in cases}
    log.send(*(event(kind, kind, -1, None) for kind in columns)).once()
    log.send(*(event(column, kind, n, value) for n, (column, kind, value, _) in enumerate(cases))).once()
    for column in columns:
        stored = {n: case[3] for n, case in enumerate(cases) if case[0] == column and case[3] is not None}
        assert log.column("v", column) == {-1: None} | stored, column
    errors = [row["error"] for row in log.rows("db_rejects")]
    assert len(errors) == sum(case[3] is None for case in cases) and all("`schemas`" in error for error in errors)


def test_a_table_that_a_new_type_has_stopped_goes_on_with_a_new_column(tmp_path):
    log = Log(tmp_path, "maxwell-json")
    log.send(maxwell("insert", {"id": 1, "zip": 8001})).once()
    assert "column `zip`" in log.send(maxwell("insert", {"id": 2, "zip": "01067"})).once(status=1)
    log.source["schemas"] = {"t": {"zip": "string"}}
    log.tables["t"] = KEYED["t"] | {"columns": {"zip_text": "zip", "zip": None}}
    log.once()
    assert log.rows("t") == [{"id": 1, "zip": 8001, "zip_text": None}, {"id": 2, "zip": None, "zip_text": "01067"}]


def test_values_without_a_schema_get_a_type_for_all(tmp_path):
    rows = [{"id": 1, "zip": 8001, "ratio": 1}, {"id": 2, "zip": "01067", "ratio": 0.5}, {"id": 3, "ratio": "NaN"}]
    log = Log(tmp_path, "debezium-json").send(*(debezium("c", row) for row in rows))
    log.once()
    assert log.column("zip") == {1: "8001", 2: "01067", 3: None}
    assert log.column("ratio") == {1: "1.0", 2: "0.5", 3: "nan"}


def test_a_date_is_a_date_in_a_declared_column_too(tmp_path):
    fields = [field("id", "int32"), *(field(name, "int32", "Date") for name in ("text", "stamp", "days"))]
    schema = {"id": "int", "text": "string", "stamp": "timestamp", "days": "int"}
    log = Log(tmp_path, "debezium-json", {"t": {"from": "db", "key": ["id"]}}, schema=schema)
    log.send(debezium("c", {"id": 1, "text": 19850, "stamp": 19850, "days": 19850}, fields)).once()
    assert log.rows("t") == [{"id": 1, "text": "2024-05-07", "stamp": datetime.datetime(2024, 5, 7), "days": 19850}]


def test_avro_fields_that_change_their_type_or_are_missing(tmp_path):
    def record(*fields):
        return {"type": "record", "name": "Home", "fields": list(fields)}

    number, town = {"name": "id", "type": "int"}, {"name": "town", "type": "string"}
    price = {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2}
    old = [number, {"name": "v", "type": "string"}, {"name": "home", "type": record(town)}]
    new = [
        number,
        {"name": "v", "type": {"type": "int", "logicalType": "date"}},
        {"name": "home", "type": record(town, {"name": "zip", "type": "int", "default": 7})},
        {"name": "state", "type": ["string", "null"], "default": "new"},
        {"name": "price", "type": price, "default": "\u0007\u00cf"},
        {"name": "since", "type": {"type": "int", "logicalType": "date"}, "default": 19850},
        {"name": "tags", "type": {"type": "array", "items": "string"}, "default": ["a"]},
    ]
    given = {"home": {"town": "b", "zip": 1}, "state": None, "price": Decimal(1), "since": DAY, "tags": []}
    defaults = {"home": {"town": "a", "zip": 7}, "state": "new", "price": Decimal("19.99"), "since": DAY, "tags": ["a"]}
    log = Log(tmp_path, "avro", {"t": {"from": "db", "key": ["id"]}})
    log.send_avro(old, {"id": 1, "v": "x", "home": {"town": "a"}})
    log.send_avro(new, {"id": 2, "v": DAY} | given).once()
    log.send_avro(old, {"id": 3, "v": "y", "home": {"town": "a"}}).once()
    expected = [{"id": 1, "v": "x"} | defaults, {"id": 2, "v": "2024-05-07"} | given, {"id": 3, "v": "y"} | defaults]
    assert log.rows("t") == ordered(expected)


def test_two_databases_with_one_table_are_kept_apart(tmp_path):
    tables = {"{schema}_{table}": {"from": "db", "key": ["id"]}}
    log = Log(tmp_path, "debezium-json", tables, exclude=["north.public.*"])
    log.send(debezium("c", {"id": 1, "v": "east"}, db="east")).once()
    # As the first release left it.
    catalog = tmp_path / "lake/.lakerace/pipeline/db/tables.json"
    stored = json.loads(catalog.read_text())
    del stored["content"][0]["database"]
    catalog.write_text(json.dumps(stored))
    log.send(*(debezium("c", {"id": 2, "v": name}, db=name) for name in ("east", "west", "north"))).once()
    log.send(debezium("d", {"id": 1}, db="west"), debezium("t", None, db="north")).once()
    assert log.column("v", "public_t") == {1: "east", 2: "east"}
    assert log.column("v", "west_public_t") == {2: "west"} and not log.table("north_public_t").exists()
    log.pipeline["tables"] = {name: {"from": f"db.{name}.public.t", "key": ["id"]} for name in ("east", "west")}
    log.once()
    assert (log.column("v", "east"), log.column("v", "west")) == ({1: "east", 2: "east"}, {2: "west"})


def test_a_delete_by_a_key_that_debezium_made_up_is_a_bad_record(tmp_path):
    tables = {"t": {"from": "db.t", "key": ["code"]}, "by_id": KEYED["t"]}
    log = Log(tmp_path, "debezium-json", tables)
    rows = [{"id": 0, "code": 9, "note": "a"}, {"id": 1, "code": 0, "note": "b"}, {"id": 2, "code": 5, "note": "c"}]
    log.send(*(debezium("c", row) for row in rows)).once()
    said = log.send(debezium("d", {"id": 2, "code": 0, "note": None})).once(status=1)
    assert "column `code`" in said and "REPLICA IDENTITY" in said
    assert (log.rows("t"), log.rows("by_id")) == (ordered(rows), ordered(rows[:2]))
    del log.tables["t"]
    log.send(debezium("d", {"id": 0, "code": 0, "note": None})).once()
    assert log.rows("by_id") == [rows[1]]


def test_a_delete_by_a_default_that_debezium_filled_in_is_a_bad_record(tmp_path):
    fields = [field("id", "int32"), field("code", "string", default="none")]
    log = Log(tmp_path, "debezium-json", {"t": {"from": "db.t", "key": ["code"]}})
    log.send(debezium("c", {"id": 1, "code": "none"}, fields)).once()
    assert "column `code`" in log.send(debezium("d", {"id": 2, "code": "none"}, fields)).once(status=1)
    assert log.rows("t") == [{"id": 1, "code": "none"}]


def test_canal_keeps_the_text_that_an_update_leaves_out(tmp_path):
    types = {"id": "int", "n": "int", "body": "longtext", "dropped": "varchar(8)"}
    log = Log(tmp_path, "canal-json").send(canal(types, {"id": "1", "n": "1", "body": "a", "dropped": "b"}))
    log.send(canal({"id": "int", "n": "int"}, {"id": "1", "n": "2"}, kind="UPDATE") | {"old": [{"n": "1"}]}).once()
    assert log.rows("t") == [{"id": 1, "n": 2, "body": "a", "dropped": None}]


def test_canal_keeps_that_text_under_a_schema_too(tmp_path):
    schema = {"id": "int", "n": "int", "body": "string", "dropped": "int"}
    log = Log(tmp_path, "canal-json", {"t": {"from": "db", "key": ["id"]}}, schema=schema)
    log.send(canal(schema | {"body": "longtext"}, {"id": "1", "n": "1", "body": "a", "dropped": "7"})).once()
    log.send(canal({"id": "int", "n": "int"}, {"id": "1", "n": "2"}, kind="UPDATE") | {"old": [{"n": "1"}]}).once()
    assert log.rows("t") == [{"id": 1, "n": 2, "body": "a", "dropped": None}]


@pytest.mark.parametrize("proof", ["schema", "row_image", "connector"])
def test_a_zero_in_a_whole_before_image_is_a_key(tmp_path, proof):
    fields = [field("id", "int32"), field("note", "string", optional=True)] if proof == "schema" else None
    source = {"connector": "mysql"} if proof == "connector" else {}
    log = Log(tmp_path, "debezium-json", **({"row_image": "full"} if proof == "row_image" else {}))
    log.send(*(debezium(op, {"id": n, "note": "a"}, fields, **source) for op, n in [("c", 0), ("c", 1), ("d", 0)]))
    log.once()
    assert log.rows("t") == [{"id": 1, "note": "a"}]


def test_maxwell_keeps_what_an_update_leaves_out(tmp_path):
    log = Log(tmp_path, "maxwell-json")
    log.send(*(maxwell("insert", {"id": n, "a": 1, "b": 2}) for n in (1, 2, 3))).once()
    log.send(
        maxwell("update", {"id": 1, "a": 10}),
        maxwell("update", {"id": 1, "b": 20}, old={"b": 2}),
        maxwell("update", {"id": 2}, old={"a": 1}),
        maxwell("update", {"id": 4}, old={"id": 3}),
    ).once()
    assert log.rows("t") == ordered(
        [{"id": 1, "a": 10, "b": 20}, {"id": 2, "a": None, "b": 2}, {"id": 4, "a": 1, "b": 2}]
    )
    assert "row_image: full" in log.send(maxwell("update", {"id": 5, "a": 5})).once(status=1)
    log.once("--set=sources.db.row_image=full")
    assert log.column("b")[5] is None


def test_a_column_keeps_its_name_in_the_lake(tmp_path):
    log = Log(tmp_path, "maxwell-json", schemas={"t": {"net_price": "int"}})
    log.send(maxwell("insert", {"id": 1, "name": "a"})).once()
    log.send(maxwell("insert", {"ID": 2, "net-price": 7, "net_price": 8, "Name": "b"}, primary_key_columns=["ID"]))
    log.send(maxwell("update", {"ID": 1, "NAME": None})).once()
    assert log.rows("t") == [
        {"id": 1, "name": None, "net_price": None, "net_price_": None},
        {"id": 2, "name": "b", "net_price": 8, "net_price_": 7},
    ]


def test_names_that_differ_in_case_within_one_message_are_two_columns(tmp_path):
    log = Log(tmp_path, "debezium-json")
    log.send(debezium("c", {"id": 1, "a": 1})).once()
    log.send(debezium("c", {"id": 2, "A": 3, "a": 2})).once()
    assert (log.column("a"), log.column("A_")) == ({1: 1, 2: 2}, {1: None, 2: 3})


@pytest.mark.parametrize("declared", [None, 'struct<zip_code string, "größe" int, `a.b` int>'])
def test_nested_fields_with_any_names(tmp_path, declared):
    inner = [field("zip code", "string"), field("größe", "int32"), field("a.b", "int32")]
    fields = None if declared else [field("id", "int32"), field("home", "struct", fields=inner)]
    log = Log(tmp_path, "debezium-json", schemas={"t": {"home": declared}} if declared else {})
    log.send(debezium("c", {"id": 1, "home": {"zip code": "0150", "größe": 2, "a.b": 3}}, fields)).once()
    assert log.column("home") == {1: {"zip_code": "0150", "gru00f6u00dfe": 2, "a_b": 3}}


def test_canal_takes_the_first_load_of_dts(tmp_path):
    log = Log(tmp_path, "canal-json")
    log.send(canal({"id": "int"}, {"id": "1"}, {"id": "2"}, kind="INIT")).once()
    assert log.rows("t") == [{"id": 1}, {"id": 2}]


@pytest.mark.parametrize("one_table", [False, True])
def test_bigint_unsigned(tmp_path, one_table):
    types = {"id": "int", "u": "bigint unsigned", "d": "decimal(20,0)"}
    source = {"schema": types} if one_table else {"schemas": {"t": types}}
    log = Log(tmp_path, "debezium-json", {"t": {"from": "db", "key": ["id"]}}, **source)
    fields = [field("id", "int32"), field("u", "int64"), field("d", "int64")]
    log.send(
        debezium("c", {"id": 1, "u": -1, "d": -(2**63)}, connector="mysql"),
        debezium("c", {"id": 2, "u": -1, "d": -(2**63)}, fields, connector="mariadb"),
        debezium("c", {"id": 3, "u": 1, "d": -5}, fields),
    ).once()
    assert (log.column("u"), log.column("d")) == ({1: 2**64 - 1, 2: 2**64 - 1, 3: 1}, {1: 2**63, 2: 2**63, 3: -5})


@pytest.mark.parametrize("name", ["BIGINT UNSIGNED ZEROFILL", "SERIAL", "int8 unsigned"])
def test_bigint_unsigned_by_the_type_in_the_schema(tmp_path, name):
    fields = [field("id", "int64", parameters={"__debezium.source.column.type": name})]
    log = Log(tmp_path, "debezium-json")
    log.send(debezium("c", {"id": -1}, fields, connector="mysql")).once()
    assert log.rows("t") == [{"id": 2**64 - 1}]


def test_numbers_that_are_stored_as_text_are_not_ordered_as_text(tmp_path):
    parts = [field("scale", "int32"), field("value", "bytes")]
    fields = [field("id", "int32"), field("total", "struct", fields=parts)]
    fields[1]["name"] = "io.debezium.data.VariableScaleDecimal"
    rows = [{"id": n, "total": {"scale": 0, "value": base64.b64encode(bytes([n])).decode()}} for n in (9, 100)]
    log = Log(tmp_path, "debezium-json").send(*(debezium("c", row, fields) for row in rows))
    log.once()
    log.pipeline["sources"]["copied"] = {"type": "hudi", "path": "lake/t"}
    log.tables["copy"] = {"from": "copied"}
    log.once()
    for table in ("t", "copy"):
        sql = ["sql", "--warehouse", tmp_path / "lake"]
        assert "holds numbers as text" in lakerace(*sql, f"SELECT max(total) FROM {table}", status=2).stderr
        assert output_of(*sql, f"SELECT max(CAST(total AS int)) AS most FROM {table}") == [{"most": 100}]


def test_nanoseconds_are_cut_only_in_a_declared_column(tmp_path):
    fields = [field("id", "int32"), field("at", "int64", "NanoTimestamp"), field("zoned", "string", "ZonedTimestamp")]
    log = Log(tmp_path, "debezium-json")
    log.send(debezium("c", {"id": 1, "at": -1, "zoned": "1970-01-01T00:00:00.0000019Z"}, fields))
    assert "as in timestamp(6), in `schemas`" in log.once(status=1)
    log.source["schemas"] = {"t": {"at": "timestamp(6)", "zoned": "timestamptz(6)"}}
    log.once()
    epoch, tick = datetime.datetime(1970, 1, 1), datetime.timedelta(microseconds=1)
    assert log.rows("t") == [{"id": 1, "at": epoch - tick, "zoned": epoch + tick}]


def test_special_values_take_the_nearest_or_are_bad_records(tmp_path):
    fields = [field("id", "int32"), field("day", "int32", "Date"), field("at", "int64", "MicroTimestamp")]
    fields += [field("zoned", "string", "ZonedTimestamp"), field("clock", "int64", "MicroTime")]
    rows = [
        {"id": 1, "day": 2146033979, "at": 2**63 - 1, "zoned": "infinity"},
        {"id": 2, "day": -2147472691, "at": -9223372036832400000, "zoned": "-infinity"},
        {"id": 3, "clock": 86_400_000_000},
        {"id": 4, "day": 2932897},
    ]
    tables = KEYED | {"by_day": {"from": "db.by_day", "key": ["since"]}}
    log = Log(tmp_path, "debezium-json", tables, on_error="dead_letter")
    log.send(*(debezium("c", row, fields) for row in rows))
    log.send(
        *(
            debezium("c", {"since": day}, [field("since", "int32", "Date")], table="by_day")
            for day in (2146033979, 19850)
        )
    )
    assert "stored as the first or last" in log.once()
    nearest = [{"id": n, "day": at.date(), "at": at, "zoned": at, "clock": None} for n, at in [(1, LAST), (2, FIRST)]]
    assert log.rows("t") == ordered(nearest) and log.rows("by_day") == [{"since": DAY}]
    assert len(log.rows("db_rejects")) == 3


def test_the_first_and_last_years_and_zero_dates_in_canal(tmp_path):
    types = {"id": "int", "day": "date", "at": "datetime(6)"}
    texts = [FIRST.isoformat(" "), LAST.isoformat(" "), "0000-00-00 00:00:00"]
    log = Log(tmp_path, "canal-json")
    log.send(canal(types, *({"id": str(n), "day": text[:10], "at": text} for n, text in enumerate(texts)))).once()
    assert log.column("at") == {0: FIRST, 1: LAST, 2: None}
    assert log.column("day") == {0: FIRST.date(), 1: LAST.date(), 2: None}
    assert "special_values: set_null" in log.send(canal(types, {"id": "3", "day": "2024-00-07"})).once(status=1)


def test_the_first_and_last_years_in_avro(tmp_path):
    kinds = {"day": ("int", "date"), "local": ("long", "local-timestamp-micros"), "at": ("long", "timestamp-millis")}
    fields = [{"name": name, "type": {"type": kind, "logicalType": logical}} for name, (kind, logical) in kinds.items()]
    first = {"id": 1, "day": -719162, "local": -62135596800 * 10**6, "at": -62135596800 * 10**3}
    last = {"id": 2, "day": 2932896, "local": 253402300800 * 10**6 - 1, "at": 253402300800 * 10**3 - 1}
    log = Log(tmp_path, "avro", {"t": {"from": "db", "key": ["id"]}})
    log.send_avro([{"name": "id", "type": "int"}, *fields], first, last).once()
    assert log.rows("t") == ordered(
        [
            {"id": 1, "day": FIRST.date(), "local": FIRST, "at": FIRST},
            {"id": 2, "day": LAST.date(), "local": LAST, "at": LAST.replace(microsecond=999000)},
        ]
    )


WIDE = [f"c{n}" for n in range(100_000)]


@pytest.mark.parametrize("form", ["maxwell-json", "canal-json", "debezium-json"])
def test_a_message_with_too_many_fields_is_a_bad_record(tmp_path, form):
    def message(names):
        row = dict.fromkeys(names, 1)
        if form == "debezium-json":
            return debezium("c", row, [field(name, "int32") for name in names])
        return maxwell("insert", row) if form == "maxwell-json" else canal(dict.fromkeys(names, "int"), row)

    log = Log(tmp_path, form, on_error="dead_letter")
    log.send(message(["id", *WIDE]), message(["id"])).once()
    assert log.rows("t") == [{"id": 1}]
    assert ["the limit is 10000" in row["error"] for row in log.rows("db_rejects")] == [True]


def test_an_avro_schema_with_too_many_fields_is_refused(tmp_path):
    log = Log(tmp_path, "avro", {"t": {"from": "db", "operation": "insert"}})
    log.send_avro([{"name": name, "type": "null"} for name in WIDE[:10_001]])
    assert "more than 10000 fields" in log.once(status=1)


def test_a_table_whose_name_no_folder_can_have_stops_alone(tmp_path):
    log = Log(tmp_path, "maxwell-json", {"{table}": {"from": "db"}}, on_error="dead_letter")
    log.send(*(maxwell("insert", {"id": 1}, table) for table in ("x" * 300, "y" * 2000, "t")))
    assert "255" in log.once(status=1)
    assert log.rows("t") == [{"id": 1}]
    assert ["longer than 1000 bytes" in row["error"] for row in log.rows("db_rejects")] == [True]
    log.source["exclude"] = ["xx*"]
    log.once()
