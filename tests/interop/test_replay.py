"""`replay`, after the pipeline has learned to take what it had rejected."""

import json
import os
import random
import shutil

import pytest
from live import Job
from support import ordered, read, timeline
from topics import Broker

SCHEMA = {"id": "int", "v": "string", "at": "int", "gone": "boolean"}
STRICT, LENIENT = "CAST(v AS INT)", "CAST(replace(v, '$', '') AS INT)"


def tables(cast):
    columns = {"v": cast, "gone": None}
    keyed = {"from": "db", "key": ["id"], "delete_when": "gone", "columns": columns}
    return {
        "last": keyed,
        "newest": keyed | {"ordering": "at", "type": "copy_on_write"},
        "log": {"from": "db", "operation": "insert", "columns": {"v": cast}},
        "plain": {"from": "db", "operation": "insert"},
        "total": {"sql": "SELECT count(*) AS n, sum(v) AS v FROM last"},
    }


def records(seed):
    """Those with `$` are taken after the edit, and those with `?` never."""
    rng = random.Random(seed)
    for number in range(400):
        value = rng.choices(["", "$", "?"], [12, 7, 1])[0] + str(number)
        gone = rng.random() < 0.15
        yield {"id": rng.randrange(60), "v": str(number) if gone else value, "at": number + 1, "gone": gone}


def assert_as_if_never_rejected(job, given, hudi_rs):
    good = [row | {"v": int(row["v"].lstrip("$"))} for row in given if "?" not in row["v"]]
    last = {row["id"]: row for row in good}
    rows = [{name: row[name] for name in ("id", "v", "at")} for row in last.values() if not row["gone"]]
    for name, expected in {"last": rows, "newest": rows, "log": good, "plain": given}.items():
        assert job.rows(name) == hudi_rs.read(job.table(name)) == ordered(expected), name
    assert [(row["n"], row["v"]) for row in job.rows("total")] == [(len(rows), sum(row["v"] for row in rows))]
    left = [json.loads(row["raw"])["at"] for row in job.rows("db_rejects")]
    assert sorted(left) == sorted(row["at"] for row in given if "?" in row["v"])


def files_job(folder, *contents, **more):
    (folder / "in").mkdir()
    for number, rows in enumerate(contents):
        (folder / f"in/{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = {"type": "files", "path": "in", "format": "json", "schema": SCHEMA, "on_error": "dead_letter"}
    return Job(folder, source, tables(STRICT), **more)


def make_lenient(job):
    for name, table in tables(LENIENT).items():
        job.tables[name] = table | ({"keep_unmasked": ["v"]} if "columns" in table else {})


@pytest.mark.parametrize("seed", range(2))
def test_tables_become_what_they_would_have_been(tmp_path, hudi_rs, seed):
    given = list(records(seed))
    job = files_job(tmp_path, given[:150], given[150:300], given[300:], checkpoint={"max_records": 90})
    assert "db_rejects: it has new rejected records, beginning with in/0.jsonl:" in job.once()
    make_lenient(job)
    job.once()
    rejects = job.table("db_rejects")
    commit = [one["instant"] for one in timeline(rejects)][-1]
    job.command("replay", "--source=db")
    assert_as_if_never_rejected(job, given, hudi_rs)
    assert len(read(rejects, "--as-of", commit)) > len(read(rejects))
    assert "replayed 0 of" in job.command("replay")
    assert_as_if_never_rejected(job, given, hudi_rs)


def test_a_replay_that_ends_before_it_removes_its_records_is_repeated(tmp_path, hudi_rs):
    job = files_job(tmp_path, given := list(records(2)))
    job.once()
    make_lenient(job)
    job.once()
    shutil.copytree(job.table("db_rejects"), tmp_path / "before")
    job.command("replay")
    job.table("db_rejects").rename(tmp_path / "after")
    (tmp_path / "before").rename(job.table("db_rejects"))
    job.command("replay")
    assert_as_if_never_rejected(job, given, hudi_rs)


def test_more_records_than_one_condition_can_name(tmp_path, hudi_rs):
    given = [{"id": number % 60, "v": f"${number}", "at": number + 1, "gone": False} for number in range(30_000)]
    given[0]["v"] = "0"
    job = files_job(tmp_path, given)
    job.once()
    make_lenient(job)
    job.once()
    job.command("replay")
    assert_as_if_never_rejected(job, given, hudi_rs)


def test_a_record_stays_unless_it_is_known_to_be_the_last_of_its_row(tmp_path):
    def row(key, value):
        return {"id": key, "v": value, "at": 1, "gone": False}

    job = files_job(tmp_path, [row(1, "1")], [row(1, "$2"), row(2, "$3")], [row(3, "$4")])
    os.utime(tmp_path / "in/0.jsonl", (2**31, 2**31))
    job.once()
    make_lenient(job)
    with job.start():
        job.wait_for(lambda: "starting" in job.log() and "holds the tables" in job.command("replay", status=None))
    (tmp_path / "in/2.jsonl").rename(tmp_path / "2.jsonl")
    said = job.command("replay")
    assert "2.jsonl is gone, and may have changed its row" in said and "its source no longer has it" in said
    (tmp_path / "2.jsonl").rename(tmp_path / "in/2.jsonl")
    assert "in/0.jsonl:1 changes the same row, and it is not known which" in job.command("replay")
    assert [(one["id"], one["v"]) for one in job.rows("last")] == [(1, 1), (2, 3), (3, 4)]
    assert [one["position"] for one in job.rows("db_rejects")] == ["in/1.jsonl:1"]
    assert "has no source named other" in job.command("replay", "--source=other", status=2)


def test_from_kafka(tmp_path, hudi_rs):
    given = list(records(3))
    with Broker() as broker:
        topic = broker.create(partitions=2)
        job = Job(tmp_path, broker.source(topic, format="json", schema=SCHEMA, on_error="dead_letter"), tables(STRICT))
        for partition in (0, 1):
            broker.send(topic, *(row for row in given[:300] if row["id"] % 2 == partition), partition=partition)
        job.once()
        for partition in (0, 1):
            broker.send(topic, *(row for row in given[300:] if row["id"] % 2 == partition), partition=partition)
        make_lenient(job)
        job.command("replay")
        job.once()
    assert_as_if_never_rejected(job, given, hudi_rs)


def test_a_database_gives_its_rows_as_they_are_now(db, job):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, v numeric(4, 1))", "INSERT INTO t VALUES (1, 1), (2, 'NaN'), (3, 3)")
    job.source |= {"on_error": "dead_letter", "special_values": "reject"}
    job.once()
    db.sql("UPDATE t SET v = 'NaN' WHERE id <> 2", "DELETE FROM t WHERE id = 3")
    assert "3 stay" not in job.command("replay") and len(job.rows("db_rejects")) == 2
    job.source["special_values"] = "set_null"
    job.command("replay")
    assert job.rows("t") == [{"id": 1, "v": None}, {"id": 2, "v": None}] and job.rows("db_rejects") == []
