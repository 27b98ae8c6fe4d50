"""Schema evolution by column id, as lakerace writes it and as Spark does."""

import pytest
from support import TYPES, lakerace, ordered, read, writes
from test_adoption import spark_table, upsert
from test_ddl import changes_since

BY_ID = {"hoodie.schema.on.read.enable": "true"}


def data_files(table):
    return {path for path in table.iterdir() if ".log." in path.name or path.suffix == ".parquet"}


@pytest.mark.parametrize("table_type", TYPES)
def test_spark_follows_each_kind_of_ddl_by_id(db, job, spark, first_spark, table_type):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, old text, tags int[], spare int)")
    db.sql("INSERT INTO t SELECT id, id, ARRAY[id], id FROM generate_series(1, 5) id")
    job.tables["{table}"] |= {"type": table_type, "schema_evolution": "by_id"}
    job.tables["counted"] = {"sql": "SELECT count(*) AS n FROM t"}
    table = job.table("t")
    job.once()
    db.sql("UPDATE t SET old = 'logged' WHERE id = 2")
    job.once()
    first, before, files = db.rows("t"), writes(table)[-1]["instant"], data_files(table)

    db.sql("ALTER TABLE t RENAME old TO new; ALTER TABLE t DROP spare")
    assert "loading" not in job.once() and data_files(table) == files
    assert changes_since(job, before) == [("upsert", row["id"], row["new"]) for row in db.rows("t")]
    for ddl in [
        "UPDATE t SET new = 'later' WHERE id = 3",
        "ALTER TABLE t ADD spare int; ALTER TABLE t RENAME tags TO old; INSERT INTO t VALUES (6, 'six', '{6}', 6)",
        "ALTER TABLE t ADD state text DEFAULT 'new'",
    ]:
        db.sql(ddl)
        assert "loading" not in job.once()
        assert read(table) == spark.read(table, options=BY_ID) == db.rows("t"), ddl
        assert read(table, "--as-of", before) == first
    assert first_spark.read(table, options=BY_ID) == db.rows("t") and job.rows("counted") == [{"n": 6}]


def test_without_the_option_a_renamed_column_is_null_until_its_file_is_written_again(db, job, spark, hudi_rs):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, old text); INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    job.once()
    job.tables["{table}"] |= {"schema_evolution": "by_id", "cleaning": {"retain_commits": 1}}
    job.once()
    db.sql("ALTER TABLE t RENAME old TO new")
    job.once()
    assert (
        spark.read(job.table("t")) == hudi_rs.read(job.table("t")) == [{"id": 1, "new": None}, {"id": 2, "new": None}]
    )
    db.sql("UPDATE t SET new = 'c' WHERE id = 2")
    job.once()
    lakerace("compact", job.table("t"))
    assert spark.read(job.table("t")) == hudi_rs.read(job.table("t")) == job.rows("t") == db.rows("t")


def test_a_file_keeps_its_columns_after_its_commit_is_archived(db, job, spark):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, part int, old text); INSERT INTO t VALUES (1, 1, 'a'), (2, 2, 'b')")
    upkeep = {"cleaning": {"retain_commits": 1}, "type": "copy_on_write"}
    job.tables["{table}"] |= {"schema_evolution": "by_id", "partition_by": ["part"]} | upkeep
    job.pipeline["checkpoint"]["interval"] = "20ms"
    job.once()
    first = writes(job.table("t"))[-1]["instant"]
    db.sql("ALTER TABLE t RENAME old TO new")

    def is_archived():
        db.sql("UPDATE t SET new = md5(new) WHERE id = 2")
        return not list((job.table("t") / ".hoodie/timeline").glob(f"{first}*"))

    job.start().wait_for(is_archived)
    job.stop()
    job.once()
    assert job.rows("t") == spark.read(job.table("t"), options=BY_ID) == db.rows("t")


@pytest.mark.parametrize("table_type", TYPES)
def test_spark_s_altered_tables_are_read_by_id(tmp_path, spark, table_type):
    path = tmp_path / "table"
    settings = ["hoodie.schema.on.read.enable", "hoodie.datasource.write.schema.allow.auto.evolution.column.drop"]
    spark.sql(*(f"SET {setting} = true" for setting in settings))
    try:
        name = spark_table(spark, path, table_type, "id string, ts bigint, a string, b string, n int, p string")
        upsert(spark, name, [{"id": key, "ts": 1, "a": "a", "b": "b", "n": 1, "p": "x"} for key in "123"])
        upsert(spark, name, [{"id": "2", "ts": 2, "a": "A", "b": "B", "n": 2, "p": "x"}])
        changes = ["DROP COLUMN b", "RENAME COLUMN a TO b", "ALTER COLUMN n TYPE bigint", "ADD COLUMNS (a string)"]
        spark.sql(*(f"ALTER TABLE {name} {change}" for change in changes))
        spark.sql(f"UPDATE {name} SET a = 'new', n = 5000000000 WHERE id = '3'")
    finally:
        spark.sql(*(f"RESET {setting}" for setting in settings))
    values = [("1", 1, None, "a", 1), ("2", 2, None, "A", 2), ("3", 1, "new", "a", 5000000000)]
    expected = ordered(dict(zip(["id", "ts", "a", "b", "n"], row, strict=True)) | {"p": "x"} for row in values)
    assert read(path) == expected
    assert read(path, "--where", "b = 'a' AND a IS NULL") == [row for row in expected if row["id"] == "1"]
