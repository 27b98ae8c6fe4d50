"""Stages over a database whose columns go, whose tables stop, or whose numbers are text."""

from decimal import Decimal

from support import lakerace, output_of


def test_a_stage_stops_for_a_column_that_is_gone(db, job):
    db.sql(
        "CREATE TABLE t (id int PRIMARY KEY, old int, spare int); INSERT INTO t VALUES (1, 10, 100)",
        "CREATE TABLE u (id int PRIMARY KEY, spare int); INSERT INTO u VALUES (1, 5)",
    )
    job.tables |= {
        "renamed": {"sql": "SELECT id, old FROM t"},
        "dropped": {"sql": "SELECT sum(t.spare) AS total FROM t"},
        "inner_name": {"sql": "SELECT id FROM u WHERE spare IN (SELECT spare FROM t)"},
        "other_table": {"sql": "SELECT id, spare FROM u WHERE id IN (SELECT id FROM t)"},
        "everything": {"sql": "SELECT * FROM t"},
        "chained": {"sql": "SELECT id, old FROM everything"},
    }
    gone = {"renamed": "old", "dropped": "spare", "inner_name": "spare", "chained": "old"}

    def has_named_all(log):
        return all(f"{name} has stopped: its query names the column `{gone[name]}`" in log for name in gone)

    job.start().wait_for_rows("chained", [{"id": 1, "old": 10}])
    job.wait_for_rows("renamed", [{"id": 1, "old": 10}])
    job.wait_for_rows("dropped", [{"total": 100}])
    db.sql("ALTER TABLE t DROP spare", "INSERT INTO t VALUES (2, 20)")
    job.wait_for_rows("chained", [{"id": 1, "old": 10}, {"id": 2, "old": 20}])
    job.wait_for(lambda: "dropped has stopped" in job.log())
    job.wait_for_rows("renamed", [{"id": 1, "old": 10}, {"id": 2, "old": 20}])
    db.sql("ALTER TABLE t RENAME old TO new", "INSERT INTO t VALUES (3, 30)", "INSERT INTO u VALUES (3, 6)")
    job.wait_for(lambda: has_named_all(job.log()))
    assert "ALTER TABLE public.t DROP COLUMN spare" in job.log() and "RENAME COLUMN old TO new" in job.log()
    job.wait_for_rows("other_table", [{"id": 1, "spare": 5}, {"id": 3, "spare": 6}])
    job.wait_for_rows("everything", [{"id": n, "new": 10 * n} for n in (1, 2, 3)])
    job.stop(status=1)
    assert has_named_all(job.once(status=1))
    assert job.rows("renamed") == job.rows("chained") == [{"id": 1, "old": 10}, {"id": 2, "old": 20}]
    assert job.rows("dropped") == [{"total": 100}]

    for name in gone:
        del job.tables[name]
    job.tables["renamed"] = {"sql": "SELECT id, new AS old FROM t"}
    job.once()
    assert job.rows("renamed") == [{"id": n, "old": 10 * n} for n in (1, 2, 3)]


def test_a_join_waits_for_a_table_that_has_stopped(db, job):
    db.sql(
        "CREATE TABLE debit (id int PRIMARY KEY, amount int); INSERT INTO debit VALUES (1, 10)",
        "CREATE TABLE credit (id int PRIMARY KEY, amount int); INSERT INTO credit VALUES (1, 10)",
    )
    job.tables |= {
        "debit": {"from": "db.debit", "columns": {"cents": "amount * 100"}},
        "balance": {"sql": "SELECT d.id, cents - 100 * c.amount AS rest FROM debit d JOIN credit c ON d.id = c.id"},
        "credited": {"sql": "SELECT sum(amount) AS total FROM credit"},
    }
    job.start().wait_for_rows("balance", [{"id": 1, "rest": 0}])
    db.sql("ALTER TABLE debit RENAME amount TO value")
    job.wait_for(lambda: "debit has stopped" in job.log())
    for amount in (20, 30):
        db.sql(f"UPDATE debit SET value = {amount}; UPDATE credit SET amount = {amount}")
        job.wait_for_rows("credited", [{"total": amount}])
    job.stop(status=1)
    assert job.rows("balance") == [{"id": 1, "rest": 0}]


def test_numbers_that_are_stored_as_text_are_not_compared_as_text(db, job):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, total numeric(50,2)); INSERT INTO t VALUES (1, 9), (2, 100)")
    job.tables["copy"] = {"sql": "SELECT id, total AS copied FROM t"}
    job.tables["most"] = {"sql": "SELECT max(CAST(total AS decimal(38,2))) AS most FROM t"}
    job.once()
    assert job.rows("most") == [{"most": Decimal(100)}]
    advice, sql = "write CAST(total AS decimal(38,10))", ["sql", "--warehouse", job.folder / "lake"]
    for query in [
        "SELECT max(total) FROM t",
        "SELECT id FROM t ORDER BY total",
        "SELECT id FROM (SELECT * FROM t) x WHERE total BETWEEN '1' AND '2'",
        "SELECT a.id FROM t a JOIN t b USING (total)",
        "SELECT row_number() OVER (ORDER BY total) FROM t",
        "SELECT count(*) FROM t GROUP BY total",
    ]:
        assert advice in lakerace(*sql, query, status=2).stderr, query
    assert output_of(*sql, "SELECT id FROM t WHERE total IS NOT NULL AND CAST(total AS text) = '9.00'") == [{"id": 1}]
    assert advice in lakerace("read", job.table("t"), "--where", "total > 50", status=2).stderr
    for entry, saying in [
        ({"sql": "SELECT max(total) AS most FROM t"}, advice),
        ({"sql": "SELECT max(copied) AS most FROM copy"}, "write CAST(copied AS"),
        ({"from": "db.t", "where": "total > '50'"}, advice),
    ]:
        job.tables["wrong"] = entry
        assert saying in job.command("validate", "--connect", status=2)
