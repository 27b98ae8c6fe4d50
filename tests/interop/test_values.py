"""Every column type, key shape and partition value reads the same in Hudi's readers."""

import random
from datetime import date, datetime, time
from decimal import Decimal

import pytest
from support import TYPES, Pipeline, lakerace, ordered, read

# For each column: its type, and pairs of what is written and what must be read.
COLUMNS = {
    "flag": ("boolean", [(True, True), (False, False)]),
    "small": ("int", [(-(2**31), -(2**31)), (2**31 - 1, 2**31 - 1)]),
    "large": ("bigint", [(-(2**63), -(2**63)), (2**63 - 1, 2**63 - 1)]),
    "single": ("float", [(1.5, 1.5), ("-Infinity", float("-inf"))]),
    "dual": ("double", [(0.1, 0.1), ("NaN", float("nan"))]),
    "tiny": ("decimal(4,4)", [("-0.9999", Decimal("-0.9999")), ("0.1032", Decimal("0.1032"))]),
    "money": ("decimal(12,2)", [("9999999999.99", Decimal("9999999999.99")), ("-0.01", Decimal("-0.01"))]),
    "huge": (
        "decimal(38,10)",
        [("-" + "9" * 28, Decimal("-" + "9" * 28 + "." + "0" * 10)), (1, Decimal("1." + "0" * 10))],
    ),
    "text": ("string", [('é😀\n"', 'é😀\n"'), ("", "")]),
    "blob": ("binary", [("AP8=", b"\x00\xff"), ("", b"")]),
    "day": ("date", [("1901-02-03", date(1901, 2, 3)), ("9999-12-31", date(9999, 12, 31))]),
    "clock": ("time", [("23:59:59.999999", time(23, 59, 59, 999999)), ("00:00", time())]),
    "at3": (
        "timestamp(3)",
        [
            ("1969-12-31 23:59:59.999", datetime(1969, 12, 31, 23, 59, 59, 999000)),
            (1000, datetime(1970, 1, 1, 0, 0, 1)),
        ],
    ),
    "at6": ("timestamp(6)", [("9999-12-31 23:59:59.999999", datetime.max), (1, datetime(1970, 1, 1, 0, 0, 0, 1))]),
    "zoned3": (
        "timestamptz(3)",
        [("2026-01-01T02:00:00.5+02:00", datetime(2026, 1, 1, 0, 0, 0, 500000)), (0, datetime(1970, 1, 1))],
    ),
    "zoned6": (
        "timestamptz(6)",
        [("2026-01-01T00:00:00.000001Z", datetime(2026, 1, 1, 0, 0, 0, 1)), (0, datetime(1970, 1, 1))],
    ),
    "numbers": ("array<int>", [([1, None, 3], [1, None, 3]), ([], [])]),
    "pairs": ("map<string,bigint>", [({"a": 1, "b": None}, [("a", 1), ("b", None)]), ({}, [])]),
    "point": (
        "struct<x double, price decimal(5,1)>",
        [({"x": 1, "price": 2}, {"x": 1.0, "price": Decimal("2.0")}), ({}, {"x": None, "price": None})],
    ),
    "nested": (
        "array<struct<tags array<string>, days map<string,date>>>",
        [
            (
                [{"tags": ["a"], "days": {"k": "2026-01-01"}}, None],
                [{"tags": ["a"], "days": [("k", date(2026, 1, 1))]}, None],
            ),
            ([], []),
        ],
    ),
}


def typed_rows(side, shift):
    """Two rows with values and one with nulls. `side` 0 is what is written, and 1 what is read."""

    def value(pairs, index):
        return pairs[index][side] if index < 2 else None

    return [
        {"id": i, "o": "tie"} | {name: value(pairs, (i + shift) % 3) for name, (_, pairs) in COLUMNS.items()}
        for i in range(3)
    ]


# A string ordering column makes the logs Avro instead of Parquet.
@pytest.mark.parametrize(("table_type", "ordering"), [(TYPES[0], None), (TYPES[0], "o"), (TYPES[1], None)])
def test_every_type_in_base_files_logs_and_compacted_files(tmp_path, table_type, ordering, all_read):
    schema = {"id": "int", "o": "string"} | {name: kind for name, (kind, _) in COLUMNS.items()}
    pipeline = Pipeline(tmp_path, schema, type=table_type, ordering=ordering)
    for shift in (0, 1):
        pipeline.run(*typed_rows(0, shift))
        all_read(pipeline.table, ordered(typed_rows(1, shift)))
    lakerace("compact", pipeline.table)
    all_read(pipeline.table, ordered(typed_rows(1, 1)))


@pytest.mark.parametrize("table_type", TYPES)
def test_odd_partition_values(tmp_path, table_type, all_read, spark):
    values = ["a?b", "é😀", "end/", "50% off", "a b+c", "x=y", "..", "#[1]{2}*", "a%2Fb", "line\nbreak", " ", None]
    pipeline = Pipeline(tmp_path, {"id": "int", "p": "string", "v": "int"}, type=table_type, partition_by=["p"])
    for version in (0, 1):
        rows = [{"id": i, "p": value, "v": version} for i, value in enumerate(values)]
        pipeline.run(*rows)
        all_read(pipeline.table, ordered(rows))
    assert spark.read(pipeline.table, meta=True) == read(pipeline.table, "--meta")


@pytest.mark.parametrize("text", ["", "__HIVE_DEFAULT_PARTITION__"])
def test_a_partition_value_that_spark_reads_as_null_is_refused(tmp_path, text, hudi_rs):
    pipeline = Pipeline(tmp_path, {"id": "int", "p": "string"}, partition_by=["p"])
    assert f"NULLIF(p, '{text}')" in pipeline.run({"id": 1, "p": text}, {"id": 2}, status=1).stderr
    pipeline.run(columns={"gone": None, "p": f"NULLIF(p, '{text}')"})
    assert read(pipeline.table) == hudi_rs.read(pipeline.table) == [{"id": 1, "p": None}, {"id": 2, "p": None}]


@pytest.mark.parametrize("table_type", TYPES)
def test_typed_partitions_and_one_key_field(tmp_path, table_type, all_read):
    schema = {"id": "string", "day": "date", "n": "bigint", "b": "boolean", "v": "int"}
    pipeline = Pipeline(tmp_path, schema, type=table_type, partition_by=["day", "n", "b"])
    pipeline.run({"id": "a", "day": "2026-01-31", "n": -1, "b": True, "v": 0}, {"id": "b", "v": 0})
    pipeline.run({"id": "a", "day": "2026-01-31", "n": -1, "b": True, "v": 1})
    expected = [
        {"id": "a", "day": date(2026, 1, 31), "n": -1, "b": True, "v": 1},
        {"id": "b", "day": None, "n": None, "b": None, "v": 0},
    ]
    all_read(pipeline.table, ordered(expected))
    assert [row["_hoodie_record_key"] for row in read(pipeline.table, "--columns=_hoodie_record_key")] == ["a", "b"]


ORDERINGS = {
    "int": [1, 2, 3],
    "bigint": [-5, 7, 2**40],
    "string": ["a", "b", "c"],
    "timestamp(6)": ["2026-01-01 00:00", "2026-01-02 00:00", "2026-01-03 00:00"],
    "timestamp(3)": ["2026-01-01 00:00", "2026-01-02 00:00", "2026-01-03 00:00"],
    "date": ["2026-01-01", "2026-01-02", "2026-01-03"],
    "decimal(20,2)": ["-1.5", "0.25", "100"],
    "double": [-1.5, 0.25, 100],
}


# A delete cannot carry these, and Hudi 1.0 cannot merge a row that follows such a delete.
UNCARRIED = ["timestamp(3)", "decimal(20,2)"]


@pytest.mark.parametrize(
    ("kind", "index"),
    [(kind, "record") for kind in ORDERINGS]
    + [(kind, {"buckets": 2}) for kind in list(ORDERINGS) if kind not in UNCARRIED],
    ids=str,
)
def test_ordering_and_deletes(tmp_path, kind, index, all_read, spark, hudi_rs):
    low, middle, high = ORDERINGS[kind]
    pipeline = Pipeline(tmp_path, {"id": "int", "o": kind, "v": "string"}, ordering="o", index=index)
    pipeline.run(*({"id": i, "o": middle, "v": "first"} for i in range(8)))
    pipeline.run(
        *({"id": i, "o": value, "v": "second"} for i, value in enumerate([low, middle, high])),
        *({"id": 3 + i, "o": value, "gone": True} for i, value in enumerate([low, middle, high, None, middle])),
    )
    pipeline.run({"id": 7, "o": high, "v": "back"})
    rows = read(pipeline.table)
    assert {row["id"]: row["v"] for row in rows} == {0: "first", 1: "second", 2: "second", 3: "first", 7: "back"}
    if kind in UNCARRIED:
        assert spark.read(pipeline.table) == hudi_rs.read(pipeline.table) == rows
        lakerace("compact", pipeline.table)
    all_read(pipeline.table, rows)


def test_many_string_ordering_values(tmp_path, all_read):
    pipeline, chance = Pipeline(tmp_path, {"id": "int", "o": "string"}, ordering="o"), random.Random(1)
    latest = {}
    for _ in range(3):
        rows = [
            {"id": i, "o": str(chance.random())[2 : chance.randint(3, 12)]} for i in chance.sample(range(9000), 6000)
        ]
        pipeline.run(*rows)
        latest |= {row["id"]: max(row["o"], latest.get(row["id"], "")) for row in rows}
    all_read(pipeline.table, ordered({"id": i, "o": value} for i, value in latest.items()))


@pytest.mark.parametrize("table_type", TYPES)
def test_added_and_widened_columns(tmp_path, table_type, all_read):
    before = {"id": "int", "p": "int", "n": "int", "f": "float", "d": "decimal(5,2)", "s": "struct<a int>"}
    pipeline = Pipeline(tmp_path, before, type=table_type, partition_by=["p"])
    old = {"n": 1, "f": 0.1, "d": "1.25", "s": {"a": 1}}
    pipeline.run(*({"id": i, "p": i // 2} | old for i in range(4)))
    pipeline.run({"id": 2, "p": 1} | old)
    pipeline.schema = before | {
        "n": "bigint",
        "f": "double",
        "d": "decimal(20,2)",
        "s": "struct<a int, b string>",
        "more": "string",
    }
    new = {"id": 0, "p": 0, "n": 2**40, "f": 0.1, "d": "1" * 15, "s": {"a": 2, "b": "x"}, "more": "y"}
    pipeline.run(new)
    kept = [
        {"id": i, "p": i // 2} | old | {"d": Decimal("1.25"), "s": {"a": 1, "b": None}, "more": None} for i in (1, 2, 3)
    ]
    all_read(pipeline.table, ordered([*kept, new | {"d": Decimal("1" * 15 + ".00")}]))


@pytest.mark.parametrize("table_type", TYPES)
def test_a_table_without_a_key_keeps_every_row(tmp_path, table_type, all_read):
    pipeline = Pipeline(tmp_path, {"id": "int"}, type=table_type, operation="insert", key=None, delete_when=None)
    pipeline.run({"id": 1}, {"id": 1})
    pipeline.run({"id": 1}, {"id": 2})
    all_read(pipeline.table, [{"id": 1}] * 3 + [{"id": 2}])
