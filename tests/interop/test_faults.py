"""Disks that fail under a running job, and readers beside its services. Mounting needs root."""

import contextlib
import itertools
import json
import random
import signal
import subprocess
import threading
import time

import pytest
from disks import fill, mounted
from live import Job
from support import TYPES, lakerace, ordered, read

SCHEMA = {"id": "int", "v": "int", "text": "string"}
SOURCE = {"type": "files", "path": "in", "format": "json", "schema": SCHEMA, "check_interval": "20ms"}


class Feeder:
    def __init__(self, folder):
        self.file, self.rows, self.rng = folder / "in", [], random.Random(1)

    def add(self, count):
        new = [{"id": len(self.rows) + at, "v": 0, "text": self.rng.randbytes(100).hex()} for at in range(count)]
        with self.file.open("a") as file:
            file.write("".join(json.dumps(row) + "\n" for row in new))
        self.rows += new
        return ordered(self.rows)


@pytest.fixture
def disk(tmp_path):
    with mounted(tmp_path / "disk", "16m") as disk:
        yield disk


@contextlib.contextmanager
def full(disk):
    fill(disk)
    # Enough for an instant to begin, but not for its data.
    with (disk / "ballast").open("ab") as ballast:
        ballast.truncate(ballast.tell() - 5 * 4096)
    yield "No space left on device"
    (disk / "ballast").unlink()


@contextlib.contextmanager
def read_only(disk):
    folder = disk / "t/.hoodie/timeline"
    subprocess.run(["mount", "--bind", "-o", "ro", folder, folder], check=True)
    try:
        yield "timeline"
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("fault", [full, read_only])
@pytest.mark.parametrize("has_company", [False, True])
def test_a_job_names_the_file_that_it_cannot_write_and_goes_on_once_it_can(tmp_path, disk, fault, has_company):
    tables = {"t": {"from": "db", "key": ["id"], "path": "disk/t"}}
    tables |= (
        {"other": {"from": "db", "key": ["id"]}, "n": {"sql": "SELECT count(*) AS n FROM t"}} if has_company else {}
    )
    feeder = Feeder(tmp_path)
    before = feeder.add(10)
    with Job(tmp_path, SOURCE, tables).start() as job:
        job.wait_for(lambda: "t: committed" in job.log())
        with fault(disk) as saying:
            after = feeder.add(2000)
            job.wait_for(lambda: job.log().count("the table t has stopped") >= 2)
            said = next(line for line in job.log().splitlines() if "has stopped" in line)
            assert f"cannot write {disk}/t/" in said and saying in said
            assert read(disk / "t") == before
            if has_company:
                job.wait_for_rows("other", after)
        job.wait_for(lambda: read(disk / "t") == after)
        if has_company:
            job.wait_for_rows("n", [{"n": len(after)}])
        job.stop()


@pytest.mark.parametrize("damaged", ["*.parquet", ".hoodie/timeline/*_*.commit"])
def test_a_job_names_a_damaged_file_and_goes_on_once_it_is_back(tmp_path, damaged):
    feeder = Feeder(tmp_path)
    feeder.add(10)
    tables = {"t": {"from": "db", "key": ["id"], "type": "copy_on_write"}}
    with Job(tmp_path, SOURCE, tables, runtime={"workers": 1}).start() as job:
        job.wait_for(lambda: "t: committed" in job.log())
        (base,), (path,) = job.table("t").glob("*.parquet"), job.table("t").glob(damaged)
        # A running job has no need of its old commits until something makes it open the table again.
        whole = {file: file.read_bytes() for file in (base, path)}
        for file, content in whole.items():
            file.write_bytes(content[: len(content) // 2])
        after = feeder.add(10)
        job.wait_for(lambda: f"{path.name} is damaged" in job.log())
        for file, content in whole.items():
            file.write_bytes(content)
        job.wait_for(lambda: job.log().count("t: committed") == 2)
        assert job.rows("t") == after
        job.stop()


@pytest.mark.parametrize("table_type", TYPES)
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_reader_beside_the_writer_and_its_services_sees_only_whole_commits(tmp_path, s3, table_type, is_remote):
    table = {
        "from": "db",
        "key": ["id"],
        "type": table_type,
        "partition_by": ["text"],
        "cleaning": {"retain_commits": 3},
    }
    table |= {"compaction": {"delta_commits": 2}} if table_type == "merge_on_read" else {}
    job = Job(tmp_path, SOURCE, {"t": table}, **(s3.settings() if is_remote else {}))
    job.pipeline["checkpoint"], done = {"interval": "1h", "max_records": 24}, threading.Event()

    def rewrite_every_row():
        for version in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            rows = [{"id": at, "v": version, "text": f"p{(at + version) % 4}"} for at in range(24)]
            with (tmp_path / "in").open("a") as file:
                file.write("".join(json.dumps(row) + "\n" for row in rows))
            time.sleep(0.1)

    (tmp_path / "in").touch()
    threading.Thread(target=rewrite_every_row, daemon=True).start()
    place, versions = f"{s3.url}/t" if is_remote else job.table("t"), set()
    try:
        with job.start():
            job.wait_for(lambda: "committed" in job.log())
            while len(versions) < 25:
                done_reading = lakerace("read", place, "--format=jsonl", status=None, environment=s3.environment)
                # A reader that is slower than the retention fails, and says which file is gone.
                if done_reading.returncode != 0:
                    assert "cannot read" in done_reading.stderr and job.process.poll() is None
                    continue
                rows = [json.loads(line) for line in done_reading.stdout.splitlines()]
                assert sorted(row["id"] for row in rows) == list(range(24)) and len({row["v"] for row in rows}) == 1
                versions.add(rows[0]["v"])
            job.stop()
    finally:
        done.set()
    assert "clean" in lakerace("timeline", place, environment=s3.environment).stdout


def test_a_database_is_followed_again_once_its_record_can_be_read(db, job):
    db.sql("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    job.once()
    record = job.folder / "lake/.lakerace/pipeline/db/record.json"
    job.start()
    db.sql("INSERT INTO t VALUES (2)")
    job.wait_for_rows("t", db.rows("t"))
    # Nothing can be renamed over a folder, nor can one be read as a file.
    job.process.send_signal(signal.SIGSTOP)
    record.rename(job.folder / "aside")
    record.mkdir()
    job.process.send_signal(signal.SIGCONT)
    db.sql("INSERT INTO t VALUES (3)")
    job.wait_for(lambda: f"cannot read {record}" in job.log())
    record.rmdir()
    (job.folder / "aside").rename(record)
    db.sql("INSERT INTO t VALUES (4)")
    job.wait_for_rows("t", db.rows("t"))
    job.stop()
