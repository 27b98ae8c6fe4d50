"""What the pipeline leaves out or masks is nowhere in the lake, nor in what the job says."""

import json

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from live import Job
from support import lakerace

SECRET = "778051120"
PEOPLE = "CREATE TABLE people (id int PRIMARY KEY, ssn text, name text)"


def has_secret(job):
    """Parquet is read as rows, since it may be compressed."""
    for path in (job.folder / "lake").rglob("*"):
        if path.is_file():
            is_parquet = path.suffix == ".parquet"
            content = repr(pq.read_table(path).to_pylist()).encode() if is_parquet else path.read_bytes()
            if SECRET.encode() in content:
                return True
    return False


def files_job(folder, lines, source, **table):
    (folder / "in").mkdir()
    (folder / "in/1").write_text("".join(f"{line}\n" for line in lines))
    return Job(folder, {"type": "files", "path": "in"} | source, {"t": {"from": "db", "key": ["id"]} | table})


def as_message(format, row):
    statement = f"INSERT INTO t VALUES ('{SECRET}')"
    return {
        "json": row,
        "debezium-json": {"op": "u", "before": row, "after": row, "source": {"query": statement}},
        "maxwell-json": {"type": "insert", "data": row, "query": statement},
        "canal-json": {"type": "INSERT", "data": [row], "sql": statement},
    }[format]


@pytest.mark.parametrize(
    "format, mask",
    [("json", None), ("debezium-json", "md5(CAST(ssn AS text))"), ("maxwell-json", None), ("canal-json", None)],
)
def test_bad_messages_are_stored_and_reported_without_it(tmp_path, format, mask):
    rows = [
        {"id": 1, "SSN": f"x{SECRET}", "n": 1},
        {"id": 2, "SSN": int(SECRET), "n": "many"},
        {"id": None, "SSN": int(SECRET), "n": 3},
    ]
    lines = [json.dumps(as_message(format, row)) for row in rows]
    lines.append(f'{{"id": 4, oops "ssn": "{SECRET}"}}')
    source = {"format": format, "schema": {"id": "int", "ssn": "bigint", "n": "int"}}
    job = files_job(tmp_path, lines, source, columns={"ssn": mask})
    said = job.once(status=1)
    assert "in/1:1" in said and SECRET not in said
    job.source["on_error"] = "dead_letter"
    assert SECRET not in job.once() and not has_secret(job)
    rejects = sorted(job.rows("db_rejects"), key=lambda row: row["position"])
    assert [row["raw"] is not None for row in rejects] == [True, True, True, False]
    assert '{"id":2,"n":"many"}' in rejects[1]["raw"] and '"many"' in rejects[1]["error"]


def test_bad_lines_of_csv_are_stored_without_it(tmp_path):
    lines = ["id,ssn,n", f"1,{SECRET},many", f"2,,{SECRET}x", f",{SECRET},3", f"4,x{SECRET},4", f"5,1,5,{SECRET}"]
    source = {"format": "csv", "schema": {"id": "int", "ssn": "string", "n": "int"}, "on_error": "dead_letter"}
    job = files_job(tmp_path, lines, source, columns={"ssn": None, "area": "CAST(ssn AS bigint) / 1000000"})
    assert SECRET not in job.once() and not has_secret(job)
    raws = {row["position"]: row["raw"] and json.loads(row["raw"]) for row in job.rows("db_rejects")}
    assert raws == {
        "in/1:2": None,
        "in/1:3": None,
        "in/1:4": {"id": None, "n": 3},
        "in/1:5": {"id": 4, "n": 4},
        "in/1:6": None,
    }


@pytest.mark.parametrize("format", ["json", "debezium-json", "maxwell-json", "canal-json"])
def test_a_field_that_the_schema_lacks_is_not_stored_with_a_bad_message(tmp_path, format):
    leaking = json.dumps(as_message(format, {"id": 1, "n": "many", "ssn": SECRET}))
    harmless = json.dumps(as_message(format, {"id": 2, "n": "many"})).replace(SECRET, "")
    lines = [leaking, harmless, leaking[:-1], "oops"]
    job = files_job(tmp_path, lines, {"format": format, "schema": {"id": "int", "n": "int"}, "on_error": "dead_letter"})
    assert SECRET not in job.once() and not has_secret(job)
    first, *others = (row["raw"] for row in sorted(job.rows("db_rejects"), key=lambda row: row["position"]))
    assert '{"id":1,"n":"many"}' in first and others == [harmless, None, "oops"]


def test_a_field_that_the_schema_lacks_is_not_stored_with_a_bad_line_of_csv(tmp_path):
    lines = ["id,ssn,n", f"1,{SECRET},many", f",{SECRET},3", f"3,x,{SECRET}x,3"]
    job = files_job(tmp_path, lines, {"format": "csv", "schema": {"id": "int", "n": "int"}, "on_error": "dead_letter"})
    assert SECRET not in job.once() and not has_secret(job)
    assert {row["raw"] for row in job.rows("db_rejects")} == {None, '{"id":null,"n":3}'}


@pytest.mark.parametrize("how", ["columns", "schema"])
@pytest.mark.parametrize("format", ["avro", "parquet"])
def test_bad_rows_of_typed_files_are_stored_without_it(tmp_path, format, how):
    rows = [{"id": None, "ssn": SECRET, "n": "1"}, {"id": 2, "ssn": SECRET, "n": "many"}]
    source = {"format": format, "schema": {"id": "int", "n": "int"}, "on_error": "dead_letter"}
    job = files_job(tmp_path, [], source)
    if how == "columns":
        job.source["schema"]["ssn"], job.tables["t"]["columns"] = "string", {"ssn": None}
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in/1")
    else:
        fields = [{"name": name, "type": ["null", "int", "string"][:: 1 if name == "id" else 2]} for name in rows[0]]
        with (tmp_path / "in/1").open("wb") as file:
            fastavro.writer(file, {"type": "record", "name": "Row", "fields": fields}, rows)
    assert SECRET not in job.once() and not has_secret(job)
    assert [set(json.loads(row["raw"])) for row in job.rows("db_rejects")] == [{"id", "n"}] * 2


def assert_bad_rows_are_stored_without_it(job, insert):
    """Those of the load, and those of the log."""
    job.source["on_error"] = "dead_letter"
    job.tables["people"] = {"from": "db.people", "columns": {"ssn": None, "name": "CAST(name AS int)"}}
    for number in (1, 2):
        insert(f"INSERT INTO people VALUES ({number}, '{SECRET}', 'many')")
        assert SECRET not in job.once() and not has_secret(job)
    assert [set(json.loads(row["raw"])) for row in job.rows("db_rejects")] == [{"id", "name"}] * 2


def test_bad_rows_of_postgres_are_stored_without_it(db, job):
    db.sql(PEOPLE)
    assert_bad_rows_are_stored_without_it(job, db.sql)


def test_bad_rows_of_mysql_are_stored_without_it(mysql):
    mysql.run(PEOPLE)
    assert_bad_rows_are_stored_without_it(mysql.job(), mysql.run)


def test_a_renamed_or_cast_column_is_no_secret(tmp_path):
    source = {"format": "json", "schema": {"id": "int", "a": "string", "b": "string"}, "on_error": "dead_letter"}
    columns = {"a": "CAST(a AS int)", "c": "b", "b": None}
    job = files_job(tmp_path, ['{"id": 1, "a": "x", "b": "y"}', "oops"], source, columns=columns)
    job.once()
    assert sorted(row["raw"] for row in job.rows("db_rejects")) == ["oops", '{"id": 1, "a": "x", "b": "y"}']


@pytest.mark.parametrize("mask", [None, "left(ssn, 1)"])
def test_a_new_mask_stops_a_table_that_cannot_be_loaded_again(tmp_path, mask):
    source = {"format": "json", "schema": {"id": "int", "ssn": "string"}}
    job = files_job(tmp_path, [json.dumps({"id": 1, "ssn": SECRET})], source)
    job.once()
    job.tables["t"]["columns"] = {"ssn": mask}
    (tmp_path / "in/2").write_text('{"id": 2, "ssn": "9999"}\n')
    for _ in range(2):
        assert "keep_unmasked: [ssn]" in job.once(status=1) and len(job.rows("t")) == 1
    job.once("--set=tables.t.keep_unmasked=[ssn]")
    job.once()
    assert job.rows("t") == [{"id": 1, "ssn": SECRET}, {"id": 2, "ssn": mask and "9"}]


def test_a_stricter_mask_stops_a_table_that_cannot_be_loaded_again(tmp_path):
    source = {"format": "json", "schema": {"id": "int", "ssn": "string"}}
    job = files_job(tmp_path, [json.dumps({"id": 1, "ssn": SECRET})], source, columns={"ssn": "left(ssn, 4)"})
    job.once()
    job.tables["t"]["columns"]["ssn"] = "left(ssn, 1)"
    assert "has another mask for `ssn`" in job.once(status=1)
    job.once("--set=tables.t.keep_unmasked=[ssn]")
    job.once()


def test_a_table_goes_on_once_its_unmasked_rows_are_purged(tmp_path):
    source = {"format": "json", "schema": {"id": "int", "ssn": "string"}}
    job = files_job(tmp_path, [json.dumps({"id": 1, "ssn": SECRET}), '{"id": 2}'], source)
    job.once()
    job.tables["t"]["columns"] = {"ssn": None}
    lakerace("delete", job.table("t"), "--where", "ssn IS NOT NULL", "--purge")
    job.once()
    assert job.rows("t") == [{"id": 2, "ssn": None}] and not has_secret(job)


@pytest.mark.parametrize("mask", [None, "left(ssn, 1)"])
def test_a_new_mask_loads_a_databases_table_again_and_purges_it(db, job, mask):
    db.sql(PEOPLE, f"INSERT INTO people VALUES (1, '{SECRET}', 'a')")
    job.once()
    db.sql("UPDATE people SET name = 'b'")
    job.once()
    assert has_secret(job)
    job.tables["{table}"]["columns"] = {"ssn": mask}
    assert "older files purged" in job.once()
    assert job.rows("people") == [{"id": 1, "ssn": mask and "7", "name": "b"}] and not has_secret(job)
    assert "loading" not in job.once()


def test_a_column_stays_out_under_any_name_and_may_be_dropped(db, job):
    db.sql(PEOPLE, f"INSERT INTO people VALUES (1, '{SECRET}', 'a')")
    job.tables["{table}"]["columns"] = {"ssn": None}
    job.start().wait_for(lambda: job.rows("people"))
    db.sql("ALTER TABLE people RENAME ssn TO tax_id", f"INSERT INTO people VALUES (2, '{SECRET}', 'b')")
    job.wait_for_rows("people", db.rows("people", "id, name"))
    job.stop()
    for ddl, stored in [
        ("ALTER TABLE people RENAME tax_id TO old; ALTER TABLE people ADD ssn text", "id, name"),
        ("ALTER TABLE people DROP old, DROP ssn, ADD note text DEFAULT 'n'", "id, name, note"),
    ]:
        db.sql(ddl)
        job.once()
        assert job.rows("people") == db.rows("people", stored) and not has_secret(job)
    job.once()
    job.tables["{table}"]["columns"]["snn"] = None
    assert "no column `snn` to drop" in job.once(status=2)


def test_a_mask_whose_column_is_renamed_stops_its_table_alone(db, job):
    db.sql(PEOPLE, f"INSERT INTO people VALUES (1, '{SECRET}', 'a')", "CREATE TABLE other (id int PRIMARY KEY)")
    job.tables["people"] = {"from": "db.people", "columns": {"ssn": "left(ssn, 1)"}}
    job.once()
    db.sql("ALTER TABLE people RENAME ssn TO tax_id", "INSERT INTO other VALUES (1)")
    assert "the columns of public.people have changed" in job.once(status=1)
    assert job.rows("other") == [{"id": 1}]
    job.tables["people"]["columns"]["ssn"] = "left(tax_id, 1)"
    job.once()
    assert job.rows("people") == [{"id": 1, "ssn": "7", "name": "a"}] and not has_secret(job)


@pytest.mark.parametrize("ddl", ["RENAME COLUMN ssn TO tax_id", "CHANGE ssn tax_id text, ADD ssn text"])
def test_without_column_ids_a_possible_new_name_stops_the_table(mysql, ddl):
    mysql.run(PEOPLE, f"INSERT INTO people VALUES (1, '{SECRET}', 'a')")
    job = mysql.job({"people": {"from": "db", "columns": {"ssn": None}}})
    job.once()
    mysql.run(f"ALTER TABLE people {ddl}")
    assert "Add `tax_id: null`" in job.once(status=1)
    job.tables["people"]["columns"]["tax_id"] = None
    job.once()
    mysql.run("ALTER TABLE people DROP tax_id", "INSERT INTO people (id, name) VALUES (2, 'b')")
    job.once()
    assert job.rows("people") == [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}] and not has_secret(job)


def change(format, table, row):
    """Debezium's and Canal's tell their types, and Maxwell's do not."""
    fields = [{"field": name, "type": "string", "optional": True} for name in row]
    messages = {
        "maxwell-json": {"database": "d", "table": table, "type": "insert", "data": row},
        "canal-json": {"table": table, "type": "INSERT", "mysqlType": dict.fromkeys(row, "char(9)"), "data": [row]},
        "debezium-json": {
            "schema": {"type": "struct", "fields": [{"field": "after", "type": "struct", "fields": fields}]},
            "payload": {"op": "c", "after": row, "source": {"db": "d", "table": table}},
        },
    }
    return json.dumps(messages[format])


def change_log_job(folder, format, rows):
    job = files_job(folder, [change(format, "t", row) for row in rows], {"format": format}, columns={"ssn": None})
    job.tables["t"]["from"] = "db.t"
    return job


@pytest.mark.parametrize("when", ["between runs", "while running", "before the first run", "out of order"])
@pytest.mark.parametrize("format", ["debezium-json", "canal-json", "maxwell-json"])
def test_a_possible_new_name_in_a_change_log_stops_its_table_alone(tmp_path, format, when):
    old, new = {"id": "1", "ssn": SECRET, "name": "a"}, {"id": "2", "tax_id": SECRET, "name": "b"}
    with change_log_job(tmp_path, format, [new if when == "out of order" else old]) as job:
        job.tables["other"] = {"from": "db.other", "key": ["id"]}
        if when == "between runs":
            job.once()
        elif when == "while running":
            job.start().wait_for(lambda: job.rows("t"))
        later = [change(format, "t", old if when == "out of order" else new), change(format, "other", {"id": "3"})]
        (tmp_path / "in/2").write_text("".join(f"{line}\n" for line in later))
        if when == "while running":
            job.wait_for(lambda: "Add `tax_id: null`" in job.log() and job.rows("other"))
            job.kill()
        assert "Add `tax_id: null`" in job.once(status=1)
        assert job.rows("other") == [{"id": "3"}] and not has_secret(job)
        job.tables["t"]["columns"]["tax_id"] = None
        job.once()
        assert job.rows("t") == [{"id": "1", "name": "a"}, {"id": "2", "name": "b"}] and not has_secret(job)


def test_a_change_log_gains_columns_beside_a_masked_one_and_once_that_is_gone(tmp_path):
    job = change_log_job(tmp_path, "canal-json", [{"id": "1", "ssn": SECRET}])
    job.once()
    rows = [{"id": "2", "ssn": SECRET, "a": "a"}, {"id": "3", "a": "a", "b": "b"}, {"id": "4", "b": "b", "c": "c"}]
    for number, row in enumerate(rows, 2):
        (tmp_path / f"in/{number}").write_text(change("canal-json", "t", row) + "\n")
        if number == 3:
            assert "`b: b` to store it" in job.once(status=1)
            job.tables["t"]["columns"]["b"] = "b"
        job.once()
    assert {"id": "4", "a": None, "b": "b", "c": "c"} in job.rows("t") and not has_secret(job)


def test_a_bad_message_is_stored_without_what_a_stopped_table_masks(tmp_path):
    job = change_log_job(tmp_path, "maxwell-json", [{"id": "1", "ssn": SECRET}, {"id": "2", "tax_id": SECRET}])
    job.source["on_error"], job.tables["other"] = "dead_letter", {"from": "db.other", "key": ["id"]}
    cut_off = change("maxwell-json", "t", {"id": "3", "tax_id": SECRET})[:-1]
    (tmp_path / "in/2").write_text(change("maxwell-json", "other", {"id": "4"}) + f"\n{cut_off}\n")
    assert SECRET not in job.once(status=1) and not has_secret(job)
    assert [row["raw"] for row in job.rows("db_rejects")] == [None]


def test_a_nested_field_that_the_schema_lacks_is_not_stored_with_a_bad_message(tmp_path):
    rows = [{"id": "x", "people": [{"name": "a", "ssn": SECRET}]}, {"id": "y", "people": [{"name": "b"}]}]
    schema = {"id": "int", "people": "array<struct<name string>>"}
    job = files_job(tmp_path, map(json.dumps, rows), {"format": "json", "schema": schema, "on_error": "dead_letter"})
    assert SECRET not in job.once() and not has_secret(job)
    assert {row["raw"] for row in job.rows("db_rejects")} == {'{"id":"x"}', json.dumps(rows[1])}
