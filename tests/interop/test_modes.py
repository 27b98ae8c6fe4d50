"""Spark's other queries agree with ours on our tables, also after table upkeep."""

import json
import random

import pytest
from live import Job
from support import TYPES, Pipeline, lakerace, ordered, read, timeline, writes

SCHEMA = {"id": "bigint", "p": "string", "ts": "bigint", "v": "int"}


@pytest.fixture(params=TYPES)
def history(request, tmp_path):
    """Six commits of updates, moves and deletes, with a compaction after the third."""
    pipeline, chance = (
        Pipeline(tmp_path, SCHEMA, type=request.param, ordering="ts", partition_by=["p"]),
        random.Random(1),
    )
    for commit in range(6):
        ids = chance.sample(range(30), 12)
        pipeline.run(
            *(
                {"id": i, "p": chance.choice("aab"), "ts": commit + 1, "v": i, "gone": chance.random() < 0.2}
                for i in ids
            )
        )
        if commit == 2:
            lakerace("compact", pipeline.table)
    return pipeline


def test_read_optimized(history, spark, hudi_rs):
    ours = read(history.table, "--read-optimized")
    assert (ours == read(history.table)) == (history.settings["type"] == "copy_on_write")
    for reader in (spark, hudi_rs):
        assert reader.read(history.table, mode="read-optimized") == ours


def test_time_travel(history, spark, hudi_rs):
    for commit in writes(history.table):
        ours = read(history.table, "--as-of", commit["instant"])
        for reader in (spark, hudi_rs):
            assert reader.read(history.table, mode="time-travel", as_of=commit["instant"]) == ours


def test_incremental(history, spark):
    times = [commit["completed"] for commit in writes(history.table)]
    for since, until in [(0, 1), (0, 2), (1, 4), (2, 3), (3, 5), (0, 5)]:
        changes = read(history.table, "--since", times[since], "--until", times[until])
        upserts = [{name: row[name] for name in row if name != "_op"} for row in changes if row["_op"] == "upsert"]
        # Spark's incremental query shows no deletes.
        assert spark.read(history.table, mode="incremental", since=times[since], until=times[until]) == upserts, (
            since,
            until,
        )


def test_delete_purge_savepoint_and_restore(history, all_read):
    table, saved = history.table, writes(history.table)[1]["instant"]
    then, now = read(table, "--as-of", saved), read(table)
    lakerace("savepoint", table, "--instant", saved)
    lakerace("delete", table, "--where", "v % 3 = 0", "--purge")
    all_read(table, [row for row in now if row["v"] % 3])
    lakerace("restore", table, "--to", saved)
    all_read(table, then)
    history.run()
    all_read(table, now)


def test_inserts_that_fill_pages_survive_a_kill_and_a_small_budget(tmp_path, spark, hudi_rs):
    """Such rows are encoded as they come, into files that are open until the checkpoint ends."""
    rows = [{"id": id, "p": f"p{id % 3}", "note": f"{id * 7919:x}" * (id % 4 * 25) or None} for id in range(150_000)]
    schema = {"id": "int", "p": "string", "note": "string"}
    table = {"from": "db", "operation": "insert", "partition_by": ["p"]}
    source = {"type": "files", "path": "in", "format": "json", "schema": schema}

    def append(some):
        with (tmp_path / "in").open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in some)

    with Job(tmp_path, source, {"t": table}, runtime={"memory": "32MiB"}, checkpoint={"interval": "1h"}) as job:
        append(rows[:60_000])
        job.once()
        append(rows[60_000:])
        job.start().wait_for(lambda: any(not one["completed"] for one in timeline(job.table("t"))))
        job.kill()
        assert len(job.rows("t")) == 60_000
        job.once()
    assert job.rows("t") == hudi_rs.read(job.table("t")) == spark.read(job.table("t")) == ordered(rows)
    assert len({row["_hoodie_commit_seqno"] for row in read(job.table("t"), "--meta")}) == len(rows)
