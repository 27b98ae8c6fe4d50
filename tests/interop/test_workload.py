"""Hudi's readers return the workload's right result in every state that a table passes through."""

import shutil
import subprocess
import sys

import duckdb
import pytest
from support import BINARY, ROOT, TYPES, lakerace, ordered, output_of, read, rows_in, timeline, wait_for

ONE_LARGE_CHECKPOINT = ["runtime.memory=1MiB", "checkpoint.max_records=1000000", "checkpoint.interval=1h"]


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workload") / "orders"
    subprocess.run([sys.executable, ROOT / "benches/workload.py", folder, "--events=12000", "--keys=3000"], check=True)
    return folder


class Orders:
    def __init__(self, workload, folder, table_type):
        shutil.copytree(workload, folder)
        self.folder, self.table, self.table_type = folder, folder / "lake/orders", table_type
        self.expected = rows_in(folder / "expected.parquet")
        self.last_lane = folder / "changes/lane-3.jsonl"

    def command(self, *settings):
        settings = (f"tables.orders.type={self.table_type}", "checkpoint.max_records=1000", *settings)
        return ["run", str(self.folder / "pipeline.yaml"), *(f"--set={setting}" for setting in settings)]

    def run(self, *settings):
        lakerace(*self.command(*settings), "--once")

    def run_but_for_the_end(self):
        """Returns a function that adds the rest of the log."""
        lines = self.last_lane.read_bytes().splitlines(keepends=True)
        self.last_lane.write_bytes(b"".join(lines[:500]))
        self.run()
        return lambda: self.last_lane.write_bytes(b"".join(lines))

    def kill_after(self, condition):
        """The job flushes early, and never commits."""
        job = subprocess.Popen([BINARY, *self.command(*ONE_LARGE_CHECKPOINT)])
        try:
            wait_for(condition)
        finally:
            job.kill()
            job.wait()

    def actions(self, *flags):
        return [(instant["action"], instant["state"]) for instant in timeline(self.table, *flags)]


@pytest.fixture(params=TYPES)
def orders(request, workload, tmp_path):
    return Orders(workload, tmp_path / "orders", request.param)


def test_as_written_and_after_compaction_and_cleaning(orders, all_read):
    orders.run()
    assert bool(list(orders.table.glob("*/.*.log.*"))) == (orders.table_type == "merge_on_read")
    all_read(orders.table, orders.expected)

    lakerace("compact", orders.table)
    all_read(orders.table, orders.expected)

    lakerace("clean", orders.table, "--retain-commits=1")
    assert ("clean", "completed") in orders.actions() and not list(orders.table.glob("*/.*.log.*"))
    all_read(orders.table, orders.expected)


def test_during_a_pending_compaction(workload, tmp_path, all_read):
    orders = Orders(workload, tmp_path / "orders", "merge_on_read")
    add_the_rest = orders.run_but_for_the_end()
    before = read(orders.table)
    lakerace("compact", orders.table, "--plan-only")
    assert ("compaction", "requested") in orders.actions()
    all_read(orders.table, before)

    # As a crash leaves it: new base files are written, later commits are made, and it has not completed.
    add_the_rest()
    orders.run()
    [completed] = orders.table.glob(".hoodie/timeline/*_*.commit")
    completed.unlink()
    assert orders.actions()[-4:].count(("deltacommit", "completed")) >= 3
    assert ("compaction", "inflight") in orders.actions()
    all_read(orders.table, orders.expected)

    orders.run()
    assert ("compaction", "completed") in orders.actions()
    all_read(orders.table, orders.expected)


def test_before_and_after_a_rollback(orders, all_read):
    add_the_rest = orders.run_but_for_the_end()
    before = read(orders.table)
    add_the_rest()
    orders.run("checkpoint.max_records=1000000", "checkpoint.interval=1h")
    # As a crash just before the commit leaves it.
    max(orders.table.glob(".hoodie/timeline/*_*commit")).unlink()
    all_read(orders.table, before)

    orders.run()
    assert ("rollback", "completed") in orders.actions()
    all_read(orders.table, orders.expected)


def test_with_early_flushes_log_rollover_and_a_kill(orders, all_read):
    orders.kill_after(lambda: list(orders.table.glob(".hoodie/timeline/*inflight")))
    orders.run(*ONE_LARGE_CHECKPOINT, "tables.orders.file_size.max=16KiB")
    assert ("rollback", "completed") in orders.actions()
    assert bool(list(orders.table.glob("*/.*.log.2_*"))) == (orders.table_type == "merge_on_read")
    all_read(orders.table, orders.expected)


def test_spark_rolls_our_failed_write_back_by_its_markers(workload, tmp_path, spark):
    orders = Orders(workload, tmp_path / "orders", "merge_on_read")
    orders.kill_after(lambda: list(orders.table.glob("*/.*.log.*")))
    [failed] = [instant["instant"] for instant in timeline(orders.table)]
    row = "1, 1, 1, 1, 1.0, 'paid', 't', 'n', 1, 'anz'"
    spark.sql(f"CREATE TABLE killed USING hudi LOCATION '{orders.table}'", f"INSERT INTO killed VALUES ({row})")
    assert not list(orders.table.glob(f"region=*/*{failed}*"))
    assert len(read(orders.table)) == 1


def test_after_archiving(orders, all_read, spark):
    services = ["tables.orders.cleaning.retain_commits=2", "tables.orders.compaction.delta_commits=7"]
    orders.run("checkpoint.max_records=70", *services)
    assert list(orders.table.glob(".hoodie/timeline/history/*_1.parquet")), "levels were merged"
    assert len(orders.actions()) < 60 < 170 < len(orders.actions("--archived"))
    all_read(orders.table, orders.expected)

    # Only Java parses the archive's bodies.
    spark.sql(f"CREATE TABLE {orders.table_type} USING hudi LOCATION '{orders.table}'")
    commits = spark.rows(
        sql=f"CALL show_archived_commits(table => '{orders.table_type}', limit => 1000, start_ts => '0', end_ts => '9')"
    )
    active = {instant["instant"] for instant in timeline(orders.table)}
    archived = [
        i for i in timeline(orders.table, "--archived") if i["instant"] not in active and i["operation"] == "upsert"
    ]
    assert {i["instant"]: i["files"] for i in archived}.items() <= {
        c["commit_time"]: c["total_files_added"] + c["total_files_updated"] for c in commits
    }.items()


@pytest.mark.parametrize("operation", ["insert", "bulk_insert"])
def test_a_history_load_and_then_upserts(orders, all_read, operation):
    history = [f"tables.orders.operation={operation}", "tables.orders.drop_duplicates=true", "runtime.memory=1MiB"]
    orders.run("sources.changes.format=parquet", "sources.changes.path=expected.parquet", *history)
    all_read(orders.table, orders.expected)
    orders.run()
    all_read(orders.table, orders.expected)


def test_buckets(orders, all_read):
    orders.run("tables.orders.index={buckets: 3}")
    assert {path.name[:8] for path in orders.table.glob("*/*.parquet")} == {"00000000", "00000001", "00000002"}
    all_read(orders.table, orders.expected)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT region, count(*) AS n, sum(amount) AS total, max(note) AS note FROM orders GROUP BY region",
        "SELECT order_id, amount FROM orders WHERE region IN ('anz', 'dach') AND quantity > 7 AND note IS NULL",
        "SELECT count(*) AS n FROM orders WHERE region > 'india' OR order_id < 20",
        "SELECT a.status, count(*) AS n FROM orders a JOIN orders b ON a.order_id = b.product_id GROUP BY a.status",
    ],
)
def test_sql_agrees_with_duckdb(workload, tmp_path, query):
    orders = Orders(workload, tmp_path / "orders", "merge_on_read")
    orders.run()
    database = duckdb.connect()
    database.read_parquet(str(workload / "expected.parquet")).create_view("orders")
    expected = ordered(database.sql(query).to_arrow_table().to_pylist())
    assert expected and output_of("sql", query, "--warehouse", orders.folder / "lake") == expected
