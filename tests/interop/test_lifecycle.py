"""Tables fail, load and change alone, a job takes up edits, and its status says what waits."""

import json
import os
import signal
import threading

import pytest
from live import Job
from relay import Request
from support import writes

FILES = {"type": "files", "path": "in", "format": "json", "schema": {"id": "int", "v": "int"}}
KEYED = {"from": "db", "key": ["id"]}


def create(db, *names):
    db.sql(*(f"CREATE TABLE {name} (id int PRIMARY KEY, v int); INSERT INTO {name} VALUES (0, 0)" for name in names))


def assert_follows(db, job, *names):
    for name in names:
        db.sql(f"INSERT INTO {name} (id, v) SELECT max(id) + 1, 0 FROM {name}")
        job.wait_for_rows(name, db.rows(name))


def append(job, *rows):
    with (job.folder / "in").open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def wait_for_health(job, status, saying=""):
    job.wait_for(lambda: (health := job.get("health"))[0] == status and saying in health[1])


def assert_lag_grows(job, table):
    before = job.metric("table_lag_seconds", table=table)
    job.wait_for(lambda: job.metric("table_lag_seconds", table=table) > before + 1)


def test_an_alter_reads_no_other_table(db, job):
    create(db, "altered", "other")
    job.start()
    assert_follows(db, job, "altered", "other")
    files = {file: file.read_bytes() for file in job.table("other").glob("*.parquet")}
    # Opening the table again would read its keys from these.
    for file, content in files.items():
        file.write_bytes(bytes(len(content)))
    db.sql("ALTER TABLE altered ADD note text")
    assert_follows(db, job, "altered")
    commits = len(writes(job.table("other")))
    db.sql("UPDATE other SET v = 1")
    job.wait_for(lambda: len(writes(job.table("other"))) > commits)
    for file, content in files.items():
        file.write_bytes(content)
    job.stop()
    assert files and job.rows("other") == db.rows("other") and "other has stopped" not in job.log()


def test_a_new_table_waits_alone_for_an_open_transaction_and_says_so(db, job):
    create(db, "old")
    job.serve()
    assert_follows(db, job, "old")
    with db.connect() as session:
        session.execute("INSERT INTO old VALUES (-1, 0)")
        create(db, "new")
        wait_for_health(job, 503, "new waits: its load waits for a snapshot")
        assert_follows(db, job, "old")
        assert (job.metric("table_up", table="old"), job.metric("table_up", table="new")) == (1, 0)
        job.wait_for(lambda: "the table new waits" in job.log())
    assert_follows(db, job, "new", "old")
    wait_for_health(job, 200)
    job.stop()


def test_a_table_that_cannot_start_leaves_the_others_and_catches_up_once_it_is_fixed(db, job):
    create(db, "sound", "broken")
    job.tables["counted"] = {"sql": "SELECT count(*) AS n FROM broken"}
    job.once()
    properties = job.table("broken") / ".hoodie/hoodie.properties"
    content = properties.read_bytes()
    properties.write_text("hoodie.table.version=x")
    db.sql("UPDATE broken SET v = 1")
    job.serve()
    wait_for_health(job, 503, "broken")
    assert_follows(db, job, "sound", "sound")
    properties.write_bytes(content)
    assert_follows(db, job, "broken", "sound", "broken")
    job.wait_for_rows("counted", [{"n": 3}])
    wait_for_health(job, 200)
    job.wait_for(lambda: not db.sql("SELECT 1 FROM pg_replication_slots WHERE temporary"))
    job.stop()
    assert "loading" not in job.log() and "all tables wait" not in job.log()


def test_a_stage_whose_table_cannot_be_read_leaves_the_others(tmp_path):
    with Job(tmp_path, FILES, {"t": KEYED, "n": {"sql": "SELECT count(*) AS n FROM t"}}) as job:
        append(job, {"id": 1})
        job.once()
        (job.table("n") / ".hoodie/hoodie.properties").write_text("hoodie.table.version=x")
        append(job, {"id": 2})
        assert "n stopped" in job.once(status=1) and len(job.rows("t")) == 2


def test_a_source_that_is_away_is_not_up_and_its_lag_grows(db, job):
    create(db, "t")
    job.serve()
    assert_follows(db, job, "t")
    db.server.stop()
    try:
        wait_for_health(job, 503, "db is retrying")
        assert job.metric("table_up", table="t") == 0
        assert_lag_grows(job, "t")
    finally:
        db.server.start()
    assert_follows(db, job, "t")
    wait_for_health(job, 200)


def test_a_store_that_does_not_answer_is_not_up(tmp_path, s3, relay):
    answers = threading.Event()

    def hold(request):
        answers.wait(120)
        return request.deliver()

    with Job(tmp_path, FILES, {"t": KEYED}, **s3.settings(relay, lease="1h")) as job:
        append(job, {"id": 1})
        job.serve().wait_for(lambda: "committed" in job.log())
        relay.handle = hold
        append(job, {"id": 2})
        wait_for_health(job, 503, "t waits")
        assert job.metric("table_up", table="t") == 0
        assert_lag_grows(job, "t")
        relay.handle = Request.deliver
        answers.set()
        wait_for_health(job, 200)
        job.stop()
    assert len(s3.read("t")) == 2


def test_stages_wait_behind_a_stopped_one_and_all_go_on_once_the_row_is_fixed(tmp_path):
    stages = {"q": {"sql": "SELECT id, 10 / v AS r FROM t"}, "n": {"sql": "SELECT count(*) AS n FROM q"}}
    with Job(tmp_path, FILES, {"t": KEYED} | stages) as job:
        append(job, {"id": 1, "v": 1})
        job.serve().wait_for_rows("n", [{"n": 1}])
        append(job, {"id": 2, "v": 0})
        wait_for_health(job, 503, "n waits: its input q has stopped")
        assert [job.metric("table_up", table=name) for name in ("t", "q", "n")] == [1, 0, 0]
        assert_lag_grows(job, "n")
        append(job, {"id": 2, "v": 5})
        job.wait_for_rows("n", [{"n": 2}])
        wait_for_health(job, 200)
        job.stop()


@pytest.mark.parametrize("flags", [[], ["--watch"]])
def test_an_edited_pipeline_is_applied_and_a_wrong_one_is_not(tmp_path, flags):
    def edit(saying="the edited pipeline is applied"):
        said = job.log().count(saying)
        job.file.with_suffix(".new").write_text(json.dumps(job.pipeline))
        os.replace(job.file.with_suffix(".new"), job.file)
        if not flags:
            job.process.send_signal(signal.SIGHUP)
        job.wait_for(lambda: job.log().count(saying) > said)

    with Job(tmp_path, FILES, {"t": dict(KEYED), "gone": KEYED}) as job:
        append(job, {"id": 1, "v": 1})
        job.serve(*flags).wait_for(lambda: job.rows("t") and job.rows("gone"))
        job.tables |= {"added": KEYED, "total": {"sql": "SELECT sum(v) AS total FROM t"}}
        del job.tables["gone"]
        edit()
        job.wait_for(lambda: job.metric("table_up", table="gone") is None)
        append(job, {"id": 2, "v": 2})
        job.wait_for_rows("total", [{"total": 3}])
        job.wait_for_rows("added", [{"id": 1, "v": 1}, {"id": 2, "v": 2}])

        job.tables["total"] = {"sql": "SELECT sum(nothing) AS total FROM t"}
        edit("the edited pipeline is not applied")
        job.tables["total"] = {"sql": "SELECT sum(v * 10) AS total FROM t"}
        job.pipeline["warehouse"] = "elsewhere"
        edit("the edited pipeline is not applied")
        job.pipeline["warehouse"] = "lake"
        job.tables["t"]["columns"] = {"twice": "v * 2"}
        edit()
        append(job, {"id": 3, "v": 3})
        job.wait_for_rows("total", [{"total": 60}])
        job.wait_for(lambda: {"id": 3, "v": 3, "twice": 6} in job.rows("t"))
        job.stop()
        assert job.rows("gone") == [{"id": 1, "v": 1}] and not (tmp_path / "elsewhere").exists()


def test_an_edit_adds_tables_of_a_database_and_loads_only_those(db, job):
    create(db, "a", "b")
    job.source["tables"] = ["a"]
    job.start()
    assert_follows(db, job, "a")
    job.source["tables"] = ["a", "b"]
    job.tables["copy"] = {"from": "db.a"}
    job.file.write_text(json.dumps(job.pipeline))
    job.process.send_signal(signal.SIGHUP)
    assert_follows(db, job, "b", "a")
    job.wait_for_rows("copy", db.rows("a"))
    job.stop()
    assert job.log().count("from empty") == 3 and job.command("verify") == ""
