"""`run --standby` beside the job that it follows."""

import contextlib

import pytest
from live import Job
from support import ordered


@pytest.mark.parametrize("warehouse", ["folder", "s3"])
def test_one_of_two_standbys_takes_over_each_time(db, tmp_path, s3, hudi_rs, warehouse):
    db.sql("CREATE TABLE t (id serial PRIMARY KEY, v int)")
    top = s3.settings(lease="2s") if warehouse == "s3" else {"warehouse": str(tmp_path / "lake")}
    tables = {"log": {"from": "db.t", "operation": "insert"}, "n": {"sql": "SELECT count(*) AS n FROM log"}}

    def write_and_wait(job):
        commits = job.log().count("n: committed")
        db.sql(*["INSERT INTO t (v) SELECT generate_series(1, 20)"] * 5)
        job.wait_for(lambda: job.log().count("n: committed") > commits)

    with contextlib.ExitStack() as stack:
        jobs = []
        for name in "abc":
            (tmp_path / name).mkdir()
            jobs.append(stack.enter_context(Job(tmp_path / name, {"type": "postgres", "url": db.url}, tables, **top)))
        first, *standbys = jobs
        first.start("--standby").wait_for(lambda: "n: committed" in first.log())
        for job in standbys:
            job.serve("--standby").wait_for(lambda job=job: job.get("ready") == (503, "the job is standing by\n"))
        write_and_wait(first)
        db.sql("INSERT INTO t (v) VALUES (0)")
        first.stop()
        standbys[0].wait_for(lambda: any(job.get("ready")[0] == 200 for job in standbys))
        second, third = sorted(standbys, key=lambda job: job.get("ready"))
        write_and_wait(second)
        third.wait_for(lambda: third.get("ready") == (503, "the job is standing by\n"))
        db.sql("INSERT INTO t (v) VALUES (0)")
        second.kill()
        write_and_wait(third)
        first.start("--standby").wait_for(lambda: "standing by" in first.log())
        first.stop()
        third.stop()
        third.once()
    expected = db.rows("t")
    if warehouse == "s3":
        s3.assert_holds("log", expected, hudi_rs)
    else:
        assert ordered(hudi_rs.read(tmp_path / "lake/log")) == expected
