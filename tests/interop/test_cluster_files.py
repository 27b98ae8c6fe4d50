"""Large files of JSON lines, which a cluster's leader deals out without reading them."""

import itertools
import json
import os
import random
import re
from pathlib import Path

import pytest
from clusters import Cluster
from live import Job
from support import ordered, read

SOURCE = {"type": "files", "path": "../in", "format": "json", "schema": {"id": "int", "v": "string"}}
LOG = {"log": {"from": "db", "operation": "insert"}}
# Chunks then have 256 KiB.
SMALL = "--set=runtime.memory=16MiB"


def made_up(count, seed=1, first=0):
    rng = random.Random(seed)
    return [{"id": at, "v": f"{rng.random():.6f}" * rng.randrange(1, 200)} for at in range(first, first + count)]


def text_of(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(folder, name, text):
    (folder / "in").mkdir(exist_ok=True)
    with (folder / "in" / name).open("a") as file:
        file.write(text)


def alone(folder, source=SOURCE, tables=LOG):
    """One process, on the tables of a cluster in `folder`."""
    (folder / "alone").mkdir(exist_ok=True)
    return Job(folder / "alone", source, tables, warehouse=str(folder / "lake"))


def bytes_read_by(job):
    """Waits for its end."""
    os.waitid(os.P_PID, job.process.pid, os.WEXITED | os.WNOWAIT)
    return int(re.search(r"rchar: (\d+)", Path(f"/proc/{job.process.pid}/io").read_text())[1])


def test_the_leader_reads_only_its_share_and_a_later_job_knows_the_files(tmp_path, hudi_rs):
    rows, more = made_up(40_000), made_up(10, first=40_000)
    write(tmp_path, "a", "\ufeff" + text_of(rows[:30_000]))
    write(tmp_path, "b", text_of(rows[30_000:]).replace("\n", "\r\n\n").strip())
    size = sum(file.stat().st_size for file in (tmp_path / "in").iterdir())
    with Cluster.of(tmp_path, 2, SOURCE, LOG, checkpoint={"interval": "1h"}) as two:
        leader = two.start_all("--once", SMALL)
        read_by_leader = bytes_read_by(leader) / size
        two.assert_all_end(0)
        # It also reads the ends of all ranges, which are a seventh of such small ones, and the last ranges whole.
        assert two.decoded_by(1) > 0 and read_by_leader < 1.3 - two.decoded_by(1) / 50_000
    assert hudi_rs.read(tmp_path / "lake/log") == ordered(rows)

    write(tmp_path, "a", text_of(more[:5]))
    write(tmp_path, "b", "\n" + text_of(more[5:]))
    alone(tmp_path).once()
    assert read(tmp_path / "lake/log") == ordered(rows + more)
    write(tmp_path, "b", '{"id": "bad"}\n')
    assert "in/b:20005: " in alone(tmp_path).once(status=1)


@pytest.mark.parametrize("bad", [3, 9000, 19_999])
def test_a_bad_record_is_named_by_its_line(tmp_path, bad):
    rows = made_up(20_000)
    rows[bad]["id"] = "bad"
    write(tmp_path, "a", text_of(rows))
    with Cluster.of(tmp_path, 2, SOURCE, LOG) as two:
        leader = two.start_all("--once", SMALL)
        two.assert_all_end(1)
        assert f"in/a:{bad + 1}: " in leader.log()


@pytest.mark.parametrize("differs", [False, True])
def test_a_copy_of_a_file_is_decoded_only_where_it_is_the_same(tmp_path, differs):
    rows = made_up(40_000)
    copy = [row | {"v": row["v"][::-1]} if differs and row["id"] % 50 == 0 else row for row in rows]
    with Cluster.of(tmp_path, 2, SOURCE | {"path": "in"}, LOG) as two:
        for job, own in zip(two.jobs, [rows, copy], strict=True):
            write(job.folder, "a", text_of(own))
        two.start_all("--once", SMALL)
        two.assert_all_end(0)
        assert differs or two.decoded_by(1) > 0
    assert read(tmp_path / "lake/log") == ordered(rows)


def test_objects_are_dealt_out_and_their_records_counted(tmp_path, s3):
    rows = made_up(20_000)
    s3.put("in/a", text_of(rows[:15_000]).encode())
    s3.put("in/b", text_of(rows[15_000:]).encode())
    with Cluster.of(tmp_path, 2, SOURCE | {"path": f"{s3.url}/in/"}, LOG, storage=s3.options) as two:
        leader, flags = two.jobs[0], [SMALL, f"--hosts={','.join(two.hosts)}"]
        two.start(1, SMALL)
        leader.serve(*flags, "--process=0")
        leader.wait_for(lambda: "log: committed" in leader.log() and len(read(tmp_path / "lake/log")) == len(rows))
        leader.wait_for(lambda: leader.metric("source_records_total") == len(rows))
        two.stop()
        assert two.decoded_by(1) > 0
    assert read(tmp_path / "lake/log") == ordered(rows)


def test_a_changed_key_keeps_the_values_that_its_insert_lacks(tmp_path):
    rows, events = made_up(12_000), []
    for row in rows:
        moved = {"id": -1 - row["id"], "v": "__debezium_unavailable_value"}
        events += [{"op": "c", "after": row}, {"op": "d", "before": row}, None, {"op": "c", "after": moved}]
    write(tmp_path, "a", text_of(events))
    with Cluster.of(tmp_path, 2, SOURCE | {"format": "debezium-json"}, {"t": {"from": "db", "key": ["id"]}}) as two:
        two.start_all("--once", SMALL)
        two.assert_all_end(0)
    assert read(tmp_path / "lake/t") == ordered(row | {"id": -1 - row["id"]} for row in rows)


@pytest.mark.parametrize("seed", [1, 2])
def test_kills_while_files_come_and_grow_lose_and_repeat_no_row(tmp_path, seed):
    rng, rows, names = random.Random(seed), [], map(str, itertools.count())
    name = next(names)

    def add_rows():
        nonlocal name
        name = rng.choice([name, next(names)])
        more = made_up(rng.choice([20, 1000, 6000]), rng.random(), len(rows))
        write(tmp_path, name, text_of(more))
        rows.extend(more)

    for _ in range(4):
        add_rows()
        add_rows()
        with Cluster.of(tmp_path, 2, SOURCE, LOG, checkpoint={"interval": "50ms"}) as two:
            leader = two.start_all(SMALL)
            leader.wait_for(lambda leader=leader: "log: committed" in leader.log())
            add_rows()
            rng.choice(two.jobs).kill()
    # It checks every file against its stored checksum.
    for file in (tmp_path / "in").iterdir():
        file.touch()
    alone(tmp_path).once()
    assert read(tmp_path / "lake/log") == ordered(rows)
