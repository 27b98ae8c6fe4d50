"""Stages over a real Postgres, and their tables in Hudi's own readers."""

import random
import threading
import time

import pytest
from stages import commits
from support import TYPES, Pipeline, lakerace, ordered, read

TOTAL = 2 * 50 * 1000
BOTH = "SELECT sum(balance) AS total, sum(moves) AS moves FROM (SELECT * FROM {} UNION ALL SELECT * FROM {}) accounts"


def test_every_commit_has_the_same_total_while_money_moves_and_the_job_is_killed(db, job):
    for table in ("checking", "savings"):
        db.sql(
            f"CREATE TABLE {table} (id int PRIMARY KEY, balance numeric(12, 2), moves int)",
            f"INSERT INTO {table} SELECT generate_series(1, 50), 1000, 0",
        )
    # The second way is longer on one side than on the other.
    job.tables |= {
        "direct": {"sql": BOTH.format("checking", "savings")},
        "copy": {"sql": "SELECT * FROM checking"},
        "checked": {"sql": "SELECT sum(balance) AS balance, sum(moves) AS moves FROM copy"},
        "saved": {"sql": "SELECT sum(balance) AS balance, sum(moves) AS moves FROM savings"},
        "staged": {"sql": BOTH.format("checked", "saved")},
    }
    job.tables["direct"]["cleaning"] = job.tables["staged"]["cleaning"] = {"retain_commits": 1000}
    job.pipeline["checkpoint"] = {"interval": "50ms"}
    rng, done = random.Random(6), threading.Event()

    def move_money():
        with db.connect() as connection:
            while not done.is_set():
                amount = rng.randrange(-5000, 5000)
                for table, sign in [("checking", "-"), ("savings", "+")]:
                    change = f"balance = balance {sign} %s / 100.0, moves = moves + 1"
                    connection.execute(f"UPDATE {table} SET {change} WHERE id = %s", [amount, rng.randint(1, 50)])
                connection.commit()
                time.sleep(0.002)

    mover = threading.Thread(target=move_money)
    mover.start()
    try:
        for kill in range(10):
            job.start("--workers", str(1 + kill % 3))
            enough = job.log().count("staged: committed") + 2
            job.wait_for(lambda enough=enough: job.log().count("staged: committed") >= enough)
            time.sleep(rng.random() / 10)
            job.kill()
    finally:
        done.set()
        mover.join()
    job.once()
    for name in ("direct", "staged"):
        seen = [read(job.table(name), "--as-of", instant)[0] for instant, *_ in commits(job.table(name))][::-1]
        assert len(seen) >= 20
        assert {row["total"] for row in seen} == {TOTAL}
        assert [row["moves"] for row in seen] == sorted({row["moves"] for row in seen})
        assert seen[-1] == db.sql(BOTH.format("checking", "savings"))[0]


def test_a_truncate_a_reload_and_a_new_column_reach_later_stages(db, job):
    db.sql(
        "CREATE TABLE items (id int PRIMARY KEY, kind text)",
        "CREATE TABLE notes (item int, note text)",
        "INSERT INTO items VALUES (1, 'a'), (2, 'b')",
        "INSERT INTO notes VALUES (1, 'x'), (1, 'y')",
    )
    query = "SELECT * FROM items LEFT JOIN (SELECT item, count(*) AS n FROM notes GROUP BY item) c ON id = item"
    job.tables["noted"] = {"sql": query}
    assert "only its syntax and its functions are checked" in job.command("validate")
    assert "items, notes -> noted" in job.command("validate", "--connect")
    job.once()
    # Without a key, it is loaded again at the end of the run, and the other table must get as far.
    db.sql("DELETE FROM notes WHERE note = 'y'", "INSERT INTO items VALUES (3, 'c')")
    job.once()
    assert job.rows("noted") == ordered(db.sql(query))
    job.start()
    for statement in [
        "ALTER TABLE items ADD COLUMN size int DEFAULT 3",
        "TRUNCATE notes",
        "INSERT INTO notes VALUES (2, 'z')",
        "TRUNCATE items",
    ]:
        db.sql(statement)
        job.wait_for_rows("noted", db.sql(query))
    job.stop()
    job.command("verify")


@pytest.mark.parametrize("table_type", TYPES)
def test_hudi_reads_groups_whose_key_is_null_empty_or_absent(tmp_path, table_type, all_read):
    pipeline = Pipeline(tmp_path, {"id": "int", "g": "string", "v": "int"})
    stages = {
        "one": "SELECT g, count(*) AS n FROM t GROUP BY g",
        "two": "SELECT g, v, count(*) AS n FROM t GROUP BY g, v",
        "none": "SELECT count(*) AS n FROM t",
    }
    flags = [f"--set=tables.{name}={{sql: '{sql}', type: {table_type}}}" for name, sql in stages.items()]
    for records in [
        [{"id": 1}, {"id": 2, "g": ""}, {"id": 3, "g": "a", "v": 1}],
        [{"id": 4}, {"id": 2, "gone": True}, {"id": 5, "g": "a", "v": 1}],
    ]:
        pipeline.run(*records)
        lakerace("run", tmp_path / "pipeline.yaml", "--once", *flags)
    all_read(tmp_path / "lake/one", ordered([{"g": None, "n": 2}, {"g": "a", "n": 2}]))
    all_read(tmp_path / "lake/two", ordered([{"g": None, "v": None, "n": 2}, {"g": "a", "v": 1, "n": 2}]))
    all_read(tmp_path / "lake/none", [{"n": 4}])
