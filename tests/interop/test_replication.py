"""Which source table has a folder, what a stopped table holds back, and what a repeated load must leave."""

import json

import pytest
from live import Job
from support import lakerace, ordered, read, writes

ITEMS = "CREATE TABLE items (id int PRIMARY KEY, v text)"
# A default for which Postgres rewrites the table.
VOLATILE_7 = "7 + random() * 0"
OTHER = "CREATE TABLE other (id int PRIMARY KEY)"
DOCS = """CREATE TABLE docs (id int PRIMARY KEY, part text, n int, body text);
          ALTER TABLE docs ALTER body SET STORAGE EXTERNAL;
          INSERT INTO docs VALUES (1, 'in', 0, repeat('x', 9000)), (2, 'out', 0, repeat('y', 9000))"""
LACKING = "__debezium_unavailable_value"


def change_log(folder, format, tables, **source):
    """A job, and a function that gives it a file of messages."""
    (folder / "in").mkdir()

    def send(*messages):
        number = len(list((folder / "in").iterdir()))
        (folder / f"in/{number:03}").write_text("".join(json.dumps(message) + "\n" for message in messages))

    return Job(folder, {"type": "files", "path": "in", "format": format} | source, tables), send


def maxwell(database, table, id):
    return {"database": database, "table": table, "type": "insert", "primary_key_columns": ["id"], "data": {"id": id}}


def write_log(db):
    """Writes some MiB to the log, in a table that no job reads, and returns where that ends."""
    db.sql("CREATE TABLE IF NOT EXISTS noise (v int)", "INSERT INTO noise SELECT generate_series(1, 40000)")
    return db.value("SELECT pg_current_wal_lsn() - '0/0'")


@pytest.mark.parametrize(
    "newcomer, name", [("archive.order_items", "archive.order_items"), ('"order items"', "public.order items")]
)
def test_a_folder_belongs_to_the_table_that_first_had_it(db, job, newcomer, name):
    db.sql("CREATE SCHEMA archive", "CREATE TABLE order_items (id int PRIMARY KEY); INSERT INTO order_items VALUES (1)")
    job.start().wait_for_rows("order_items", [{"id": 1}])
    db.sql(f"CREATE TABLE {newcomer} (id int PRIMARY KEY); INSERT INTO {newcomer} VALUES (9)")
    job.wait_for(lambda: f"{name} has stopped" in job.log())
    db.sql("INSERT INTO order_items VALUES (2)")
    job.wait_for_rows("order_items", [{"id": 1}, {"id": 2}])
    job.stop(status=1)
    db.sql("INSERT INTO order_items VALUES (3)")
    assert "belongs to public.order_items" in job.once(status=1)
    db.sql("DROP TABLE order_items")
    job.once(status=1)
    assert job.rows("order_items") == [{"id": 1}, {"id": 2}, {"id": 3}]
    job.tables["order_items"] = {"from": f"db.{name}"}
    job.once()
    assert job.rows("order_items") == [{"id": 9}]


def test_a_change_logs_newcomer_stops_alone_and_loses_nothing(tmp_path):
    job, send = change_log(tmp_path, "maxwell-json", None)
    send(maxwell("east", "carts", 1))
    job.once()
    send(maxwell("west", "carts", 2), maxwell("east", "x" * 300, 7), maxwell("east", "carts", 3))
    said = job.once(status=1)
    assert "west.carts stopped" in said and "its name has 300 bytes" in said
    send(maxwell("east", "carts", 4))
    job.once(status=1)
    assert job.rows("carts") == [{"id": 1}, {"id": 3}, {"id": 4}]
    job.source["exclude"] = ["*.xxx*"]
    job.tables |= {"carts": {"from": "db.east.carts"}, "west_carts": {"from": "db.west.carts"}}
    job.once()
    assert job.rows("west_carts") == [{"id": 2}] and len(job.rows("carts")) == 3


def test_a_refused_table_keeps_its_position(db, job):
    db.sql(ITEMS, OTHER, "INSERT INTO items VALUES (1, 'a')")
    job.source["schema_changes"] = "fail"
    job.start().wait_for(lambda: job.rows("items") and job.rows("other") == [] and db.slot("active"))
    db.sql("ALTER TABLE items ADD extra int", "INSERT INTO items VALUES (2, 'b', 2)")
    job.wait_for(lambda: "items has stopped" in job.log())
    db.sql("INSERT INTO other VALUES (1)")
    job.wait_for_rows("other", [{"id": 1}])
    job.stop(status=1)
    assert "loading" not in job.once("--set=sources.db.schema_changes=evolve")
    assert job.rows("items") == db.rows("items")


@pytest.mark.parametrize("cause", ["bad record", "refused", "refused and alone"])
def test_a_stopped_table_holds_the_log_only_up_to_the_limit(db, job, cause):
    db.sql(ITEMS, "INSERT INTO items VALUES (1, '1')", *[OTHER] * (cause != "refused and alone"))
    job.source |= {"exclude": ["noise"], "max_retained_log": "1MiB", "schema_changes": "fail"}
    job.tables["items"] = {"from": "db.items", "columns": {"v": "CAST(v AS int)"}}
    job.start().wait_for(lambda: job.rows("items") and db.slot("active"))
    db.sql("INSERT INTO items VALUES (2, 'two')" if cause == "bad record" else "ALTER TABLE items ADD extra int")
    job.wait_for(lambda: "items has stopped" in job.log())
    assert "max_retained_log" not in job.log()
    db.sql("UPDATE items SET v = '5'")
    updated = db.value("SELECT pg_current_wal_lsn() - '0/0'")
    write_log(db)
    job.wait_for(lambda: db.slot("confirmed_flush_lsn - '0/0'") > updated)
    job.stop(status=1)
    assert "items: it has stopped, and the server's log has grown by more than `max_retained_log`" in job.log()
    assert "loading public.items" in job.once("--set=sources.db.schema_changes=evolve")
    assert {row["v"] for row in job.rows("items")} == {5}


def test_a_gap_in_a_tables_history_needs_consent(db, job):
    db.sql(ITEMS, OTHER, "INSERT INTO items VALUES (1, 'a'), (2, 'a')")
    job.tables["items"] = {"from": "db.items", "operation": "insert"}
    job.once()
    db.sql("UPDATE items SET v = 'b' WHERE id = 1")
    entry = job.tables.pop("items")
    job.once("--set=sources.db.exclude=[items]")
    job.tables["items"] = entry
    db.sql("INSERT INTO other VALUES (1)")
    assert "verify --repair --table items" in job.once(status=1)
    assert len(job.rows("items")) == 2 and job.rows("other") == [{"id": 1}]
    job.command("verify", "--repair", "--table", "items")
    job.once()
    assert job.rows("items") == [{"id": 1, "v": "a"}, {"id": 1, "v": "b"}, {"id": 2, "v": "a"}]


@pytest.mark.parametrize("is_running", [False, True])
def test_versions_outlast_a_repeated_load(db, job, is_running):
    def versions():
        return sorted((row["id"], row["v"], row.get("n") or 0) for row in job.rows("items"))

    db.sql(ITEMS, "INSERT INTO items VALUES (1, 'a'), (2, 'a')")
    job.tables["{table}"]["operation"] = "insert"
    job.once()
    if is_running:
        job.start().wait_for(lambda: db.slot("active"))
    db.sql("UPDATE items SET v = 'b' WHERE id = 1", "UPDATE items SET v = 'c' WHERE id = 1")
    db.sql(f"ALTER TABLE items ADD n int DEFAULT {VOLATILE_7}")
    expected = [(1, "a", 0), (1, "b", 0), (1, "c", 0), (1, "c", 7), (2, "a", 0), (2, "a", 7)]
    if is_running:
        job.wait_for(lambda: versions() == expected)
        job.stop()
    job.once()
    assert versions() == expected
    db.sql("ALTER TABLE items ALTER n TYPE int USING n * id")
    assert "merged" in job.once()
    assert versions() == [*expected, (2, "a", 14)]
    db.sql("ALTER TABLE items ALTER n TYPE text")
    assert "the new type of `n`" in job.once(status=1) and len(versions()) == 7
    job.tables["{table}"]["columns"] = {"n": "CAST(n AS int)"}
    job.once()
    assert len(versions()) == 7


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_truncated_rows_outlast_a_repeated_load(db, job, key):
    db.sql(f"CREATE TABLE items (id int {key}, v text, gone int)", "INSERT INTO items VALUES (1, 'a', 1)")
    job.source["on_truncate"] = "ignore"
    job.once()
    db.sql("TRUNCATE items", "INSERT INTO items VALUES (2, 'b', 2)")
    job.once()
    db.sql("ALTER TABLE items DROP gone, ALTER id TYPE int USING id + 0", "INSERT INTO items VALUES (3, 'c')")
    assert "loading" in job.once()
    kept = [{"id": 1, "v": "a", "gone": 1}, {"id": 2, "v": "b", "gone": 2}, {"id": 3, "v": "c", "gone": None}]
    assert job.rows("items") == ordered(kept)


def test_verify_does_not_count_the_rows_that_a_truncate_left(db, job):
    db.sql(ITEMS, "INSERT INTO items VALUES (1, 'a')")
    job.source["on_truncate"] = "ignore"
    job.once()
    db.sql("TRUNCATE items", "INSERT INTO items VALUES (2, 'b')")
    job.once()
    assert lakerace("verify", job.file).stdout == "items: equal, 1 rows\n"


def test_a_load_waits_for_a_lock_while_the_other_tables_go_on(db, job):
    db.sql(ITEMS, OTHER, "INSERT INTO items VALUES (1, 'a')")
    job.once()
    db.sql(f"ALTER TABLE items ADD n int DEFAULT {VOLATILE_7}")
    with db.connect() as application:
        application.execute("LOCK TABLE items")
        job.start().wait_for(lambda: job.log().count("items: its load was interrupted") >= 2)
        db.sql("INSERT INTO other VALUES (1)")
        job.wait_for_rows("other", [{"id": 1}])
    job.wait_for_rows("items", db.rows("items"))
    job.stop()


@pytest.mark.parametrize("on_error", ["fail", "dead_letter"])
def test_an_update_of_a_row_that_the_lake_lacks_loads_its_large_value(db, job, on_error):
    db.sql(DOCS)
    job.source["on_error"] = on_error
    job.once()
    lakerace("delete", job.table("docs"), "--where", "id = 1")
    db.sql("UPDATE docs SET n = 1")
    job.once()
    assert job.rows("docs") == db.rows("docs")


def test_a_filter_loads_a_table_with_large_values_only_for_a_row_that_it_lacks(db, job):
    db.sql(DOCS)
    job.tables["{table}"]["where"] = "part = 'in'"
    job.once()
    leaves = "UPDATE docs SET part = 'out', body = repeat('z', 9000) WHERE id = 1"
    for statements, loads in [
        (["UPDATE docs SET n = 1", "UPDATE docs SET id = id + 10", "UPDATE docs SET id = id - 10"], False),
        ([leaves, "UPDATE docs SET part = 'in' WHERE id = 1"], True),
        (["UPDATE docs SET part = 'in'"], True),
        (["UPDATE docs SET part = 'out' WHERE id = 2", "UPDATE docs SET n = 2"], False),
    ]:
        db.sql(*statements)
        assert ("loading" in job.once()) == loads, statements
        assert job.rows("docs") == db.rows("docs WHERE part = 'in'"), statements


@pytest.mark.parametrize("on_error", ["fail", "dead_letter"])
def test_a_change_of_key_that_is_sent_again_keeps_its_large_value(tmp_path, on_error):
    schema, tables = {"id": "int", "body": "string"}, {"t": {"from": "db", "key": ["id"]}}
    job, send = change_log(tmp_path, "debezium-json", tables, schema=schema, on_error=on_error)
    move = [{"op": "d", "before": {"id": 1}}, {"op": "c", "after": {"id": 2, "body": LACKING}}]
    for messages in [{"op": "c", "after": {"id": 1, "body": "large"}}], move, move, move * 2:
        send(*messages)
        job.once()
    assert job.rows("t") == [{"id": 2, "body": "large"}] and not job.rows("db_rejects")


def test_a_change_log_never_fills_a_row_from_before_its_filter_dropped_it(tmp_path):
    tables = {"t": {"from": "db", "key": ["id"], "where": "n > 0"}}
    job, send = change_log(tmp_path, "debezium-json", tables, schema={"id": "int", "n": "int", "body": "string"})
    send(*({"op": "u", "after": {"id": 1, "n": n, "body": body}} for n, body in [(1, "a"), (0, "b"), (1, LACKING)]))
    assert "no such row" in job.once(status=1) and not writes(job.table("t"))


def test_bad_records_take_no_index_and_are_stored_once(tmp_path):
    tables = {"t": {"from": "db", "key": ["id"]}}
    job, send = change_log(tmp_path, "json", tables, schema={"id": "int"}, on_error="dead_letter")
    # An index of these would outgrow the budget.
    job.pipeline["runtime"] = {"memory": "4MiB", "workers": 2}
    send(*[0] * 150_000, {"id": 1})
    job.once()
    tables["late"] = tables["t"]
    job.once()
    assert job.rows("t") == job.rows("late") == [{"id": 1}]
    count = "SELECT count(*) AS n FROM db_rejects"
    assert lakerace("sql", count, "--warehouse", tmp_path / "lake", "--format=csv").stdout.split() == ["n", "150000"]
    assert read(job.table("db_rejects"), "--where", "position = 'in/000:150000'")[0]["raw"] == "0"


def test_rows_of_one_key_in_several_partitions_stay_apart_downstream(tmp_path):
    def event(op, before=None, after=None):
        return {"op": op, "before": before, "after": after}

    tables = {"t": {"from": "db", "key": ["id"], "partition_by": ["p"], "index": {"buckets": 2}}}
    job, send = change_log(tmp_path, "debezium-json", tables, schema={"id": "int", "p": "int"})
    (tmp_path / "down").mkdir()
    down = Job(tmp_path / "down", {"type": "hudi", "path": str(job.table("t"))}, {"t": {"from": "db"}})
    for messages in [
        [event("c", after={"id": 1, "p": p}) for p in (1, 2, 3)],
        [event("d", before={"id": 1, "p": 1}), event("u", before={"id": 1, "p": 2}, after={"id": 1, "p": 4})],
    ]:
        send(*messages)
        job.once()
        down.once()
        assert down.rows("t") == job.rows("t")
    assert down.rows("t") == [{"id": 1, "p": 3}, {"id": 1, "p": 4}]
