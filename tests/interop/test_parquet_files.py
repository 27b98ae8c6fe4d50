"""Parquet as other tools write it: no column, row or value of a file is lost."""

import datetime
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from loads import Load
from support import lakerace, read

FIRST, LAST = datetime.datetime(1, 1, 1), datetime.datetime(9999, 12, 31, 23, 59, 59, 999999)


@pytest.fixture
def load(tmp_path):
    return Load(tmp_path, format="parquet")


def test_folders_give_columns(load):
    rows = {"id": [1, 2, 3], "country": ["a/b é", None, "x.tmp"], "_year": [2023, 2024, 2024]}
    pq.write_to_dataset(pa.table(rows), load.input, partition_cols=["country", "_year"])
    load.run()
    assert load.rows("id", "country", "_year") == [(1, "a/b é", "2023"), (2, None, "2024"), (3, "x.tmp", "2024")]
    load.init()
    load.run()
    assert load.rows("id", "country", "_year") == [(1, "a/b é", 2023), (2, None, 2024), (3, "x.tmp", 2024)]


def test_a_schema_takes_from_folders_what_the_file_lacks(load):
    load.define(format="parquet", schema={"id": "int", "day": "date", "n": "int"})
    load.put_parquet("day=2026-01-31/n=many/a.parquet", {"id": [1], "n": [None], "note": ["x"]})
    assert '"note" is not in the source\'s `schema`' in load.run()
    assert load.rows("id", "day", "n") == [(1, "2026-01-31", None)]
    load.put_parquet("day=soon/a.parquet", {"id": [2], "n": [2]})
    assert "column `day`, in its folder's name" in load.run(status=1)


def test_later_files_add_and_widen_columns(load):
    load.put_parquet("a.parquet", {"id": pa.array([1], pa.int32()), "home": [{"zip code": "0150"}]})
    load.put_parquet("b.parquet", {"ID": [2**40], "tags": [["x"]]})
    load.run()
    # One that arrives with an old time is met only while reading.
    load.put_parquet("c/kind=late/c.parquet", {"id": [3], "home": [{"città": "Oslo", "zip code": "1"}]})
    os.utime(load.path("c/kind=late/c.parquet"), (0, 0))
    assert "has new or wider columns" in load.run()
    expected = [
        (1, {"zip_code": "0150", "cittu00e0": None}, None, None),
        (2**40, None, ["x"], None),
        (3, {"zip_code": "1", "cittu00e0": "Oslo"}, None, "late"),
    ]
    assert load.rows("id", "home", "tags", "kind") == expected
    for file in list(load.input.rglob("*.parquet")):
        file.unlink()
    assert "warning: t:" not in load.run()
    assert load.rows("id", "home", "tags", "kind") == expected


@pytest.mark.parametrize(
    ("first", "later", "saying"),
    [(42, "0042", "it is string here, but bigint in the files before"), (0.5, 2**53 + 1, "would round")],
)
def test_a_later_type_that_would_change_values_stops_the_table(load, first, later, saying):
    load.put_parquet("a.parquet", {"v": [first]})
    load.run()
    load.put_parquet("b.parquet", {"v": [later]})
    assert saying in load.run(status=1)
    assert load.rows("v") == [(first,)]


def test_every_codec_and_a_restart_within_a_row_group(load):
    codecs = ["none", "snappy", "gzip", "brotli", "lz4", "zstd"]
    for codec in codecs:
        load.put_parquet(codec, {"codec": [codec] * 2, "n": ["1", "2"]}, compression=codec)
    load.put_parquet("z", {"codec": ["z"] * 7, "n": [*"34567", "x", "9"]}, row_group_size=3)
    load.define(format="parquet", schemas={"src": {"n": "int"}})
    assert "in/z, row 6" in load.run("--set=checkpoint.max_records=4", status=1)
    load.run("--set=sources.src.on_error=dead_letter")
    expected = [(codec, n) for codec in codecs for n in (1, 2)] + [("z", n) for n in (3, 4, 5, 6, 7, 9)]
    assert load.rows("codec", "n") == sorted(expected)


@pytest.mark.parametrize("int96", [False, True])
def test_the_years_1_to_9999_come_in_and_go_out(load, tmp_path, int96):
    rows = [{"at": at, "day": at.date(), "all": [{"at": at}]} for at in (FIRST, LAST)]
    pq.write_table(pa.Table.from_pylist(rows), load.path("a"), use_deprecated_int96_timestamps=int96)
    load.run()
    assert sorted(read(load.table), key=lambda row: row["at"]) == rows
    schema = {"at": "timestamp", "day": "date", "all": "array<struct<at timestamp>>"}
    for printed, format in [("csv", "csv"), ("jsonl", "json")]:
        copy = Load(tmp_path / format, format=format, schema=schema)
        lakerace("read", load.table, "--format", printed, "-o", copy.path("a"))
        copy.run()
        assert read(copy.table) == read(load.table)


def test_a_year_beyond_9999_is_a_bad_record_alone(load):
    load.define(format="parquet", on_error="dead_letter")
    at = pa.array([0, 2**63 - 1, 0], pa.timestamp("us", "UTC"))
    load.put_parquet("a", {"at": at, "day": pa.array([1, 1, 3_000_000], pa.date32())})
    load.run()
    assert load.rows("at", "day") == [("1970-01-01T00:00:00Z", "1970-01-02")]
    assert [row["position"] for row in read(load.folder / "lake/src_rejects")] == ["in/a, row 2", "in/a, row 3"]


def test_the_julian_dates_of_spark_keep_their_names(load):
    # 0001-01-01 and 1582-10-04 in the Julian calendar, and the day after that.
    days = [-719_164, -141_428, -141_427]
    at = pa.array([day * 86_400_000_000 + 1 for day in days], pa.timestamp("us", "UTC"))
    columns = {"day": pa.array(days, pa.date32()), "at": at}
    legacy = {"org.apache.spark.version": "3.5.0", "org.apache.spark.legacyDateTime": ""}
    load.put_parquet("a", columns, legacy | {"org.apache.spark.timeZone": "UTC"})
    load.run()
    names = ["0001-01-01", "1582-10-04", "1582-10-15"]
    assert load.rows("day", "at") == [(day, f"{day}T00:00:00.000001Z") for day in names]
    load.put_parquet("b", columns, legacy | {"org.apache.spark.timeZone": "Europe/Oslo"})
    assert "legacy calendar" in load.run(status=1)


@pytest.mark.parametrize("int96", [False, True])
def test_nanoseconds_are_cut_only_where_the_pipeline_declares_six_digits(load, int96):
    at = pa.array([1000, 1999, -1], pa.timestamp("ns"))
    load.put_parquet("a", {"at": at}, use_deprecated_int96_timestamps=int96)
    said = load.run(status=1)
    assert "in/a, row 2" in said and "fraction of a microsecond" in said
    load.define(format="parquet", schemas={"src": {"at": "timestamp(6)"}})
    load.run()
    assert load.rows("at") == [("1969-12-31T23:59:59.999999",), *[("1970-01-01T00:00:00.000001",)] * 2]


def test_a_page_that_unpacks_to_too_much_is_refused(load):
    load.put_parquet("a", {"v": ["x" * (17 << 20), "y"]}, compression="zstd", write_statistics=False)
    said = load.run("--set=sources.src.max_record_size=1MiB", status=1)
    assert "in/a: a page unpacks to" in said and "max_record_size" in said
