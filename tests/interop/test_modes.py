"""Spark's other queries agree with ours on our tables, also after table upkeep."""

import random

import pytest
from support import TYPES, Pipeline, lakerace, read, writes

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
