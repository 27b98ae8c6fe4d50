"""Files that vanish, files that come too late, and disks that are full."""

import json
import shutil
import threading

import pyarrow.fs
import pytest
from disks import fill, mounted
from live import Job
from support import TYPES, lakerace, ordered, read, timeline, writes
from test_adoption import NAMES

SCHEMA = {"id": "int", "p": "int", "text": "string"}
SOURCE = {"type": "files", "path": "in", "format": "json", "schema": SCHEMA, "check_interval": "20ms"}
ONE_BY_ONE = ["--set=checkpoint.max_records=1", "--set=checkpoint.interval=1h"]


def append(job, *rows):
    rows = [{"p": 0, "text": ""} | row for row in rows]
    with (job.folder / "in").open("a") as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def job_in(folder, top=None, **table):
    return Job(folder, SOURCE, {"t": {"from": "db", "key": ["id"]} | table}, **top or {})


@pytest.mark.parametrize("pattern", ["*.parquet", ".*.log.*"])
@pytest.mark.parametrize("later_commits", [0, 25])
def test_a_file_that_a_commit_wrote_and_that_is_gone_is_an_error(tmp_path, pattern, later_commits):
    job = job_in(tmp_path, partition_by=["p"], cleaning={"retain_commits": 1}, compaction={"enabled": False})
    append(job, {"id": 1, "p": 1}, {"id": 1, "p": 1, "text": "new"}, *[{"id": 2, "p": 2}] * (1 + later_commits))
    job.once(*ONE_BY_ONE)
    table = job.table("t")
    rows, [file] = read(table), table.glob(f"p=1/{pattern}")
    assert bool(later_commits) != any(instant["instant"] in file.name for instant in timeline(table))

    file.rename(tmp_path / "aside")
    for command in [
        ["read", table],
        ["read", table, "--where=p = 1"],
        ["sql", "SELECT count(*) FROM t", "--warehouse", table.parent],
        ["compact", table],
        ["run", job.file, "--once"],
    ]:
        assert f"{file} is gone" in lakerace(*command, status=1).stderr, command
    assert read(table, "--where=p = 2") == rows[1:]
    (tmp_path / "aside").rename(file)
    job.once()
    assert read(table) == rows


def test_a_table_whose_folder_is_deleted_under_its_job_is_written_anew(tmp_path):
    job = job_in(tmp_path)
    append(job, {"id": 1})
    with job.start():
        job.wait_for(lambda: "t: committed" in job.log())
        job.table("t").rename(tmp_path / "deleted")
        rows = append(job, {"id": 1, "text": "new"})
        job.wait_for(lambda: "folder was deleted" in job.log())
        job.wait_for_rows("t", rows)
        job.stop()


def test_what_is_left_of_a_deleted_table_is_swept_unless_it_may_have_committed_rows(tmp_path):
    job = job_in(tmp_path)
    *_, row = append(job, {"id": 1}, {"id": 1, "text": "new"})
    job.once(*ONE_BY_ONE)
    table = job.table("t")
    [base], [log] = table.glob("*.parquet"), table.glob(".*.log.*")
    (table / ".hoodie/hoodie.properties").unlink()
    assert "holds .hoodie/timeline/" in job.once(status=2)
    shutil.rmtree(table / ".hoodie")
    assert f"holds {base.name}" in job.once(status=2) and log.exists()
    base.unlink()
    job.once()
    assert read(table) == [row] and not log.exists()


def kill_while_a_log_is_on_its_way(job, relay):
    """Returns that request, which has not landed."""
    held, is_held = [], threading.Event()

    def hold_the_log(request):
        if request.method != "PUT" or ".log." not in request.path or is_held.is_set():
            return request.deliver()
        job.kill()
        held.append(request)
        is_held.set()
        return None

    relay.handle = hold_the_log
    append(job, {"id": 1, "text": "first"})
    job.once()
    committed = (job.folder / "in").read_text()
    append(job, {"id": 1, "text": "never committed"})
    job.start()
    assert is_held.wait(120), job.log()
    (job.folder / "in").write_text(committed)
    return held[0]


def test_a_killed_jobs_file_that_lands_after_archiving_is_not_read_and_is_swept(tmp_path, s3, relay, hudi_rs):
    upkeep = {"cleaning": {"retain_commits": 1}, "compaction": {"enabled": False}}
    job = job_in(tmp_path, s3.settings(relay, lease="1s", workers=1), **upkeep)
    late = kill_while_a_log_is_on_its_way(job, relay)
    rows = [{"id": 1, "p": 0, "text": "first"}, *append(job, *({"id": key} for key in range(2, 27)))]

    # With the usual history, the archiver waits for as long as the store would take the request.
    job.once(*ONE_BY_ONE, "--set=tables.t.cleaning={retain_commits: 1, retain: 1h}")
    assert s3.timeline("t") == s3.timeline("t", "--archived")
    job.once()
    assert not any(instant["action"] == "rollback" for instant in s3.timeline("t"))

    assert late.deliver()[0] == 200
    assert s3.read("t") == ordered(rows)
    job.once()
    s3.assert_holds("t", ordered(rows), hudi_rs)


def test_spark_rolls_back_our_files_though_they_have_no_markers(tmp_path, s3, relay, spark):
    job = job_in(tmp_path, s3.settings(relay, lease="1s", workers=1))
    assert kill_while_a_log_is_on_its_way(job, relay).deliver()[0] == 200
    # This Spark has no client for S3.
    copy, files, root = tmp_path / "copy", s3.files(), f"{s3.url.removeprefix('s3://')}/t/"
    for found in files.get_file_info(pyarrow.fs.FileSelector(root, recursive=True)):
        if found.is_file:
            path = copy / found.path.removeprefix(root)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files.open_input_stream(found.path, compression=None).read())
    [log], name = copy.glob(".*.log.*"), next(NAMES)
    spark.sql(f"CREATE TABLE {name} USING hudi LOCATION '{copy}'", f"INSERT INTO {name} VALUES (2, 0, '')")
    assert "rollback" in [instant["action"] for instant in timeline(copy)] and not log.exists()


@pytest.fixture
def disk(tmp_path):
    with mounted(tmp_path / "lake", "4m") as disk:
        yield disk


@pytest.mark.parametrize("is_running", [False, True])
def test_clean_frees_a_full_disk(tmp_path, disk, is_running):
    job = job_in(tmp_path, type=TYPES[1])
    *_, row = append(job, *({"id": 1, "p": version} for version in range(12)))
    with job.start(*ONE_BY_ONE):
        job.wait_for(lambda: job.log().count("t: committed") == 12)
        if not is_running:
            job.stop()
        fill(disk)
        table = job.table("t")
        assert "deleted 10 files" in lakerace("clean", table, "--retain-commits=1").stderr
    assert len(list(table.glob("*.parquet"))) == 2 and read(table) == [row]
    assert "has been cleaned" in lakerace("read", table, "--as-of", writes(table)[0]["instant"], status=1).stderr


@pytest.mark.parametrize("table_type", TYPES)
def test_reading_changes_passes_over_the_archive_a_fixed_number_of_times(tmp_path, s3, relay, table_type):
    # Each row begins a partition, so that nothing is there to clean.
    job = job_in(tmp_path, s3.settings(), type=table_type, partition_by=["p"], cleaning={"retain_commits": 1})
    rows = append(job, *({"id": key, "p": key} for key in range(36)))
    job.once(*ONE_BY_ONE)
    assert len(s3.timeline("t", "--archived")) - len(s3.timeline("t")) > 20
    s3.environment["AWS_ENDPOINT"], ranges = relay.endpoint, []

    def note_ranges(request):
        if "/history/" in request.path and request.path.endswith(".parquet"):
            ranges.append((request.path, request.headers.get("range")))
        return request.deliver()

    relay.handle = note_ranges
    assert s3.read("t", "--since=2000-01-01") == ordered(row | {"_op": "upsert"} for row in rows)
    assert max(map(ranges.count, ranges)) <= 4
