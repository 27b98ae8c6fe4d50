"""Reading from a standby, and going on with a slot that a promoted standby has synchronized."""

import contextlib
import copy
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from live import Job, Server, needs_newest
from postgres import Database
from support import wait_for

SETTINGS = ["--set=fsync=off", "--set=hot_standby_feedback=on"]


class Standby(Server):
    """A copy of `primary` that streams from it, through a physical slot."""

    def __init__(self, primary):
        self.name, self.folder = "postgres", tempfile.mkdtemp(prefix="lakerace-standby-")
        data = Path(self.folder) / "data"
        options = ["--write-recovery-conf", "--create-slot", "--slot=standby", "--checkpoint=fast", "--no-sync"]
        subprocess.run(
            [f"{primary.facts['bin']}/pg_basebackup", "-d", primary.facts["url"], "-D", data, *options], check=True
        )
        subprocess.run(["chown", "-R", f"--reference={primary.folder}/data", data], check=True)
        os.chmod(self.folder, 0o755)
        self.start(*SETTINGS, "--set=sync_replication_slots=on")


@pytest.fixture
def pair():
    """One database on a primary, and the same on its standby."""
    with contextlib.ExitStack() as stack:
        primary = Database(stack.enter_context(Server("postgres", *SETTINGS)))
        primary.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a')")
        standby = copy.copy(primary)
        standby.server = stack.enter_context(Standby(primary.server))
        standby.url = f"{standby.server.facts['url'].rpartition('/')[0]}/{primary.name}"
        yield primary, standby


def replay(primary, standby):
    end = primary.value("SELECT pg_current_wal_flush_lsn()::text")
    wait_for(lambda: standby.value(f"SELECT pg_last_wal_replay_lsn() >= '{end}'"))


@needs_newest
def test_a_standby_is_read_through_ddl_and_its_promotion(pair, tmp_path):
    primary, standby = pair
    with Job(tmp_path, {"type": "postgres", "url": standby.url, "publication": "lake"}) as job:
        assert 'CREATE PUBLICATION "lake"' in job.command("validate", "--connect", status=1)
        primary.sql("CREATE PUBLICATION lake FOR TABLE t")
        replay(primary, standby)
        job.start().wait_for(lambda: primary.sql("SELECT pg_log_standby_snapshot()") and job.rows("t"))
        primary.sql("INSERT INTO t VALUES (2, 'b')", "ALTER TABLE t ADD n int DEFAULT 5", "DELETE FROM t WHERE id = 1")
        job.wait_for_rows("t", primary.rows("t"))
        job.stop()
        primary.sql("UPDATE t SET n = 6")
        replay(primary, standby)
        job.once()
        assert job.rows("t") == primary.rows("t")
        standby.sql("SELECT pg_promote()", "INSERT INTO t VALUES (3, 'c')")
        assert "loading" not in job.once() and job.rows("t") == standby.rows("t")
        assert job.log().count("loading") == 1


@needs_newest
def test_a_promoted_standby_goes_on_with_the_slot_that_it_has_synchronized(pair, tmp_path):
    def is_synchronized():
        """The standby keeps its copy once the slot has passed the place at which that was made."""
        primary.sql("UPDATE t SET v = v", "SELECT pg_log_standby_snapshot()")
        job.once()
        return standby.sql("SELECT 1 FROM pg_replication_slots WHERE synced AND NOT temporary")

    primary, standby = pair
    job = Job(tmp_path, {"type": "postgres", "url": primary.url})
    job.once()
    wait_for(is_synchronized)
    primary.sql("INSERT INTO t VALUES (2, 'not read from the primary')")
    replay(primary, standby)
    primary.server.stop(kill=True)
    standby.sql("SELECT pg_promote()", "UPDATE t SET v = 'later' WHERE id = 1")
    job.source["url"] = standby.url
    assert "loading" not in job.once() and job.rows("t") == standby.rows("t")
