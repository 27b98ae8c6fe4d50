"""What Postgres's tables can undergo: DDL, truncates, moves, and values that the log leaves out."""

import pytest
from support import TYPES, lakerace, ordered, wait_for, writes

ITEMS = "CREATE TABLE items (id int PRIMARY KEY, n int, v varchar(5), d numeric(4,1), f real)"
ROWS = "INSERT INTO items VALUES (1, 1, '1', 1.5, 0.1), (2, 2, '2', 2.5, 0.2)"
DOCS = """CREATE TABLE docs (id int PRIMARY KEY, part text, n int, body text, blob bytea);
          ALTER TABLE docs ALTER body SET STORAGE EXTERNAL, ALTER blob SET STORAGE EXTERNAL"""
# Each with whether it loads the table again.
DDL = {
    "add": ("ALTER TABLE items ADD extra text", False),
    "widen": ("ALTER TABLE items ALTER v TYPE text, ALTER d TYPE numeric(9,1)", False),
    "wider integer": ("ALTER TABLE items ALTER n TYPE bigint", True),
    "harmless": ("CREATE INDEX ON items (n); ALTER TABLE items ALTER n SET DEFAULT 4", False),
    "cluster": ("CLUSTER items USING items_pkey", False),
    "default": ("ALTER TABLE items ADD extra int DEFAULT 11", False),
    "dropped default": (
        "ALTER TABLE items ADD extra int DEFAULT 11; ALTER TABLE items ALTER extra DROP DEFAULT",
        False,
    ),
    "volatile default": ("ALTER TABLE items ADD extra int DEFAULT random() * 1000", True),
    "drop": ("ALTER TABLE items DROP n", False),
    "drop and add": ("ALTER TABLE items DROP n, ADD n int", False),
    "drop and rewrite": ("ALTER TABLE items DROP n, ALTER d TYPE numeric(9,2)", True),
    "rename": ("ALTER TABLE items RENAME n TO m", False),
    "new type": ("ALTER TABLE items ALTER v TYPE int USING v::int, ALTER f TYPE float8", True),
    "rewrite": ("ALTER TABLE items ALTER n TYPE int USING n * 2", True),
    "swap": ("CREATE TABLE new (LIKE items INCLUDING ALL); DROP TABLE items; ALTER TABLE new RENAME TO items", True),
}


def mirror(db, table):
    """The rows that the lake should have, with `f` to its last bit."""
    rows = db.sql(f"SELECT * FROM {table}")
    floats = {row["id"]: row["f"] for row in db.sql(f"SELECT id, f::float8 AS f FROM {table}")}
    return ordered([row | {"f": floats[row["id"]]} for row in rows])


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("kind", DDL)
def test_ddl(db, job, hudi_rs, kind, is_running):
    ddl, loads_again = DDL[kind]
    db.sql(ITEMS, ROWS)
    job.once()
    if is_running:
        job.start().wait_for(lambda: db.slot("active"))
    db.sql(f"INSERT INTO items (id, v) VALUES (3, '3'); {ddl}; INSERT INTO items (id, v) VALUES (4, '4')")
    if is_running:
        job.wait_for(lambda: job.rows("items") == mirror(db, "items"))
        job.stop()
    db.sql("UPDATE items SET v = '9' WHERE id = 4")
    said = job.once() + (job.log() if is_running else "")
    assert job.rows("items") == hudi_rs.read(job.table("items")) == mirror(db, "items")
    assert ("loading" in said) == loads_again, said


def test_spark_reads_a_table_that_was_loaded_again_in_new_types(db, job, all_read):
    db.sql(ITEMS, ROWS)
    job.tables["{table}"]["partition_by"] = ["n"]
    job.once()
    db.sql("UPDATE items SET v = '7'")
    job.once()
    db.sql(DDL["new type"][0], "DELETE FROM items WHERE id = 1")
    job.once()
    db.sql("INSERT INTO items (id, n, v) VALUES (3, 1, 3), (4, 2, 4)")
    job.once()
    all_read(job.table("items"), mirror(db, "items"))


def test_schema_changes_can_be_refused(db, job):
    db.sql(ITEMS, ROWS, "CREATE TABLE other (id int PRIMARY KEY)")
    job.source["schema_changes"] = "fail"
    job.once()
    before = job.rows("items")
    job.start().wait_for(lambda: db.slot("active"))
    db.sql("ALTER TABLE items ADD extra int", "UPDATE items SET extra = 1", "INSERT INTO other VALUES (1)")
    job.wait_for_rows("other", [{"id": 1}])
    job.stop(status=1)
    assert "columns of public.items have changed" in job.once(status=1) and job.rows("items") == before
    job.once("--set=sources.db.schema_changes=evolve")
    job.once()
    assert job.rows("items") == mirror(db, "items")


def test_tables_come_and_go_by_pattern(db, job):
    job.source |= {"tables": ["*.*"], "exclude": ["tmp_*"]}
    job.pipeline["tables"] = {"{schema}_{table}": {"from": "db"}}
    job.start().wait_for(lambda: "no table yet" in job.log())
    db.sql("CREATE TABLE a (id int PRIMARY KEY); INSERT INTO a VALUES (1); CREATE TABLE tmp_a (id int)")
    job.wait_for_rows("public_a", [{"id": 1}])
    db.sql('CREATE SCHEMA "S 2"; CREATE TABLE "S 2".a (key bytea PRIMARY KEY, "1st col" int, "名" text)')
    db.sql("""INSERT INTO "S 2".a VALUES ('\\x00ff', 1, 'x'), ('\\x01', 2, 'y')""", "INSERT INTO a VALUES (2)")
    job.wait_for(lambda: len(job.rows("S_2_a") or []) == 2)
    job.wait_for_rows("public_a", [{"id": 1}, {"id": 2}])
    db.sql("DROP TABLE a", 'DELETE FROM "S 2".a WHERE "1st col" = 2')
    job.wait_for_rows("S_2_a", [{"key": b"\x00\xff", "_1st_col": 1, "u540d": "x"}])
    job.stop()
    assert len(job.rows("public_a")) == 2 and job.rows("public_tmp_a") is None
    changes = lakerace(
        "read", job.table("S_2_a"), "--since", writes(job.table("S_2_a"))[-2]["instant"], "--format=jsonl"
    )
    assert '"_op":"delete"' in changes.stdout and '"key":null' not in changes.stdout


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
@pytest.mark.parametrize("table_type", TYPES)
def test_unchanged_values_follow_their_row(db, job, table_type, identity):
    def insert(first, last):
        values = "id, 'p' || id % 3, 0, repeat(md5(id::text), 200), decode(repeat(md5(id::text), 300), 'hex')"
        return f"INSERT INTO docs SELECT {values} FROM generate_series({first}, {last}) id"

    db.sql(DOCS, f"ALTER TABLE docs REPLICA IDENTITY {identity}", insert(1, 60))
    job.tables["{table}"] |= {"type": table_type, "partition_by": ["part"]}
    job.once()
    changes = [
        "UPDATE docs SET n = n + 1",
        "UPDATE docs SET part = 'moved' WHERE id % 4 = 0",
        "UPDATE docs SET body = reverse(body) WHERE id % 5 = 0",
        "UPDATE docs SET id = id + 10000 WHERE id % 6 < 2",
        "UPDATE docs SET blob = NULL WHERE id % 7 = 0",
        "UPDATE docs SET id = id + 100000, part = 'again' WHERE id % 2 = 0",
        "UPDATE docs SET n = n + 1",
    ]
    # In one transaction that is spilled, with stored rows and new ones; then with a commit after each.
    db.sql(";".join([insert(61, 200), *changes]))
    said = job.once("--workers=3", "--set=runtime.memory=4MiB")
    assert job.rows("docs") == db.rows("docs")
    db.sql(*changes)
    said += job.once("--set=checkpoint.max_records=1")
    assert job.rows("docs") == db.rows("docs") and "loading" not in said


def test_an_unchanged_value_that_the_table_does_not_store_loads_it_again(db, job):
    db.sql(
        DOCS, "INSERT INTO docs VALUES (1, 'out', 0, repeat('x', 9000), NULL), (2, 'in', 0, repeat('y', 8000), NULL)"
    )
    job.tables["{table}"] |= {"where": "part = 'in'", "columns": {"body": "length(body)", "blob": None}}
    job.once()
    db.sql("UPDATE docs SET part = 'in', n = 1")
    assert "REPLICA IDENTITY FULL" in job.once()
    assert job.rows("docs") == db.rows("docs", "id, part, n, length(body) AS body")


@pytest.mark.parametrize("index", ["record", {"buckets": 3}])
@pytest.mark.parametrize("table_type", TYPES)
def test_truncate_empties_the_table_at_its_place(db, job, all_read, table_type, index):
    def insert(first, last):
        return f"INSERT INTO t SELECT id, id % 3, repeat('v', 200) FROM generate_series({first}, {last}) id"

    db.sql("CREATE TABLE t (id int PRIMARY KEY, p int, v text); ALTER TABLE t REPLICA IDENTITY FULL", insert(1, 50))
    job.tables["{table}"] |= {"type": table_type, "index": index, "partition_by": ["p"]}
    job.once()
    first = writes(job.table("t"))[-1]["instant"]
    # Files are written before each truncate.
    db.sql(f"{insert(51, 4000)}; TRUNCATE t; {insert(1, 4000)}; TRUNCATE t; {insert(30, 31)}; {insert(9000, 9000)}")
    job.once("--set=runtime.memory=1MiB")
    all_read(job.table("t"), db.rows("t"))
    changes = lakerace("read", job.table("t"), "--since", first, "--format=jsonl").stdout
    assert (changes.count('"delete"'), changes.count('"upsert"')) == (48, 3)
    db.sql("TRUNCATE t")
    job.once()
    assert job.rows("t") == []
    db.sql(insert(1, 2), "TRUNCATE t", insert(3, 3))
    assert "public.t: truncates ignored: 1" in job.once("--set=sources.db.on_truncate=ignore")
    assert [row["id"] for row in job.rows("t")] == [1, 2, 3]


def test_a_partitioned_table_is_one_table(db, job):
    def partition(name, low):
        return f"CREATE TABLE {name} PARTITION OF sales FOR VALUES FROM ({low}) TO ({low + 100})"

    db.sql("CREATE TABLE sales (id int PRIMARY KEY, v text) PARTITION BY RANGE (id)", partition("s0", 0))
    db.sql(partition("s1", 100), "INSERT INTO sales SELECT id, 'a' FROM generate_series(90, 110) id")
    job.once()
    attach = "CREATE TABLE s3 (v text, id int NOT NULL); INSERT INTO s3 VALUES ('early', 300);"
    for statements, loads_again in [
        ([partition("s2", 200), "UPDATE sales SET id = id + 110 WHERE id > 105"], False),
        ([attach + "ALTER TABLE sales ATTACH PARTITION s3 FOR VALUES FROM (300) TO (400)"], True),
        (["INSERT INTO sales VALUES (301, 'late')", "DELETE FROM sales WHERE id = 90"], False),
        (["TRUNCATE s1"], False),
        (["TRUNCATE s3", "INSERT INTO sales VALUES (302, 'again')"], True),
        (["VACUUM FULL s3"], True),
        (["ALTER TABLE sales DETACH PARTITION s0; DROP TABLE s0"], False),
    ]:
        db.sql(*statements)
        assert ("loading" in job.once()) == loads_again, statements
        assert job.rows("sales") == db.rows("sales"), statements
    assert [path.name for path in (job.folder / "lake").glob("[!.]*")] == ["sales"]


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_a_table_without_a_key_is_appended_to_and_loaded_again_if_altered(db, job, identity):
    db.sql(f"CREATE TABLE log (v int); ALTER TABLE log REPLICA IDENTITY {identity}", "INSERT INTO log VALUES (1), (1)")
    job.once()
    db.sql("INSERT INTO log VALUES (1), (2), (2)")
    assert "loading" not in job.once() and job.rows("log") == db.rows("log")
    db.sql("UPDATE log SET v = 3 WHERE v = 2")
    wait_for(lambda: db.value("SELECT pg_stat_get_tuples_updated('log'::regclass)") == 2)
    assert "log: loaded again: 1" in job.once() and job.rows("log") == db.rows("log")
    job.start()
    db.sql("DELETE FROM log WHERE v = 1", "INSERT INTO log VALUES (4)")
    job.wait_for_rows("log", [{"v": 3}, {"v": 3}, {"v": 4}])


def test_another_key_needs_whole_old_rows_for_as_long_as_the_job_runs(db, job):
    db.sql("CREATE TABLE users (id int PRIMARY KEY, mail text)", "INSERT INTO users VALUES (1, 'a'), (2, 'b')")
    job.tables["{table}"]["key"] = ["mail"]
    assert 'ALTER TABLE "public"."users" REPLICA IDENTITY FULL;' in job.once(status=1)
    db.sql("ALTER TABLE users REPLICA IDENTITY FULL")
    job.start().wait_for(lambda: job.rows("users"))
    db.sql("UPDATE users SET mail = 'c' WHERE id = 1", "DELETE FROM users WHERE id = 2")
    job.wait_for_rows("users", [{"id": 1, "mail": "c"}])
    db.sql("ALTER TABLE users REPLICA IDENTITY DEFAULT")
    job.wait_for(lambda: "users has stopped" in job.log())
    job.stop(status=1)
