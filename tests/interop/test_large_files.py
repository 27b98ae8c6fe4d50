"""Files with many pages, outgrown dictionaries and row groups that were carried over, as other readers see them."""

import hashlib
import random
from decimal import Decimal

import duckdb
import polars as pl
import pyarrow.parquet as pq
import pytest
from support import TYPES, Pipeline, lakerace, ordered

SCHEMA = {"id": "bigint", "digest": "string", "late": "string", "price": "decimal(12,2)", "few": "int", "none": "date"}
ROWS = 40_000
OWN_FRAME = bytes.fromhex("28b52ffd8438")


def row(key, version=0):
    digest = hashlib.sha256(f"{key}/{version}".encode()).hexdigest()
    late = "é" * 40 + (digest if key > 9000 else "")
    return {"id": key, "digest": digest, "late": late, "price": Decimal(key - 500) / 100, "few": key % 7 or None}


def load_fixed_widths(pipeline):
    """Gives the rows that it has loaded, whose pages are in frames that lakerace has written without the library."""
    rng, rows = random.Random(1), []
    for key in range(ROWS):
        texts = {"digest": f"{rng.getrandbits(128):032x}", "late": f"{'é' * 30}-{key:07}-x" if key % 9 else None}
        rows.append({"id": key, "price": Decimal(rng.randrange(10**7)) / 100, "few": None, "none": None} | texts)
    pipeline.run(*(one | {"price": str(one["price"])} for one in rows))
    [file] = pipeline.table.glob("*.parquet")
    group, content = pq.read_metadata(file).row_group(0), file.read_bytes()
    chunks = {chunk.path_in_schema: chunk for chunk in map(group.column, range(group.num_columns))}
    for name in ("_hoodie_commit_seqno", "digest", "late", "price"):
        assert OWN_FRAME in content[chunks[name].data_page_offset :][: chunks[name].total_compressed_size], name
    return file, rows


def test_pages_of_values_of_one_width(tmp_path, all_read):
    pipeline = Pipeline(tmp_path, SCHEMA, index={"buckets": 1})
    file, rows = load_fixed_widths(pipeline)
    all_read(pipeline.table, ordered(rows))
    by_duckdb = duckdb.sql(f"SELECT * FROM '{file}'").to_arrow_table().to_pylist()
    assert by_duckdb == pl.read_parquet(file).to_dicts() == pq.read_table(file).to_pylist()
    assert len({row["_hoodie_commit_seqno"] for row in by_duckdb}) == ROWS


def run(pipeline, rows):
    pipeline.run(*(one | {"price": str(one["price"])} for one in rows))
    lakerace("compact", pipeline.table)
    newest = max(pipeline.table.glob("*.parquet"), key=lambda path: path.stem.split("_")[-1])
    return newest, pq.read_metadata(newest)


@pytest.mark.parametrize("table_type", TYPES)
def test_untouched_row_groups_are_carried_over(tmp_path, table_type, all_read, spark):
    pipeline = Pipeline(tmp_path, SCHEMA, type=table_type, index={"buckets": 1})
    rows = [row(key) for key in range(ROWS + 3)]
    _, first = run(pipeline, rows[:ROWS])
    assert first.num_row_groups == 1
    run(pipeline, rows[ROWS:])
    rows[-1] = row(ROWS + 2, version=1)
    file, last = run(pipeline, rows[-1:])
    assert [last.row_group(number).num_rows for number in range(last.num_row_groups)] == [ROWS, 3]
    assert duckdb.sql(f"SELECT DISTINCT _hoodie_file_name FROM '{file}'").fetchall() == [(file.name,)]

    # Both skip row groups by their statistics and dictionaries.
    for column, pick in [("late", min), ("late", max), ("digest", max), ("price", min), ("price", max)]:
        value = pick(one[column] for one in rows)
        condition = f"{column} = '{value}'" if column != "price" else f"price = {value}"
        expected = [{"n": sum(one[column] == value for one in rows)}]
        assert spark.rows(sql=f"SELECT count(*) AS n FROM parquet.`{file}` WHERE {condition}") == expected
        assert (
            duckdb.sql(f"SELECT count(*) AS n FROM '{file}' WHERE {condition}").to_arrow_table().to_pylist() == expected
        )

    # So are those of a log.
    rows += [row(key) for key in range(ROWS + 3, ROWS + 3 + ROWS // 2)]
    rows[5] = row(5, version=1)
    file, last = run(pipeline, [rows[5], *rows[ROWS + 3 :]])
    sizes = [last.row_group(number).num_rows for number in range(last.num_row_groups)]
    assert sizes == ([ROWS + 2, ROWS // 2 + 1] if table_type == "merge_on_read" else [len(rows)])
    all_read(pipeline.table, ordered(one | {"none": None} for one in rows))
