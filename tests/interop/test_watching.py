"""What people see of a job: progress in a terminal, and a database's metrics."""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios

import pyte
from cable import Gate
from mysql import on_both
from support import BINARY, ENVIRONMENT, ROOT, load_starter, read, wait_for


class Terminal:
    """A job on a screen of 100 columns."""

    def __init__(self, *arguments):
        self.screen, (self.own, other) = pyte.Screen(100, 24), pty.openpty()
        self.stream = pyte.ByteStream(self.screen)
        fcntl.ioctl(other, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
        self.process = subprocess.Popen([BINARY, *arguments], stderr=other, env=ENVIRONMENT | {"TERM": "xterm"})
        os.close(other)

    def text(self):
        with contextlib.suppress(OSError):
            while select.select([self.own], [], [], 0.02)[0]:
                self.stream.feed(os.read(self.own, 1 << 16))
        return "\n".join(line.rstrip() for line in self.screen.display).strip()


def test_a_terminal_shows_a_bar_and_then_only_the_summary(tmp_path):
    settings = [f"--set=warehouse={tmp_path}", "--set=sources.shop.events=100000000"]
    terminal = Terminal("run", ROOT / "pipelines/shop.yaml", *settings)
    try:
        row = r"ods_orders +[\d.]+k? +[1-9][\d.]*k +\d+s +\d+s ago  [█░]{12} +\d+% \d+[smhd] left"
        wait_for(lambda: re.search(row, terminal.text()))
        assert terminal.text().count("last commit") == 1 and "committed" not in terminal.text()
        terminal.process.send_signal(signal.SIGINT)
        wait_for(lambda: terminal.text() and terminal.process.poll() is not None)
    finally:
        terminal.process.kill()
    assert terminal.process.returncode == 0 and "last commit" not in terminal.text()
    assert re.search(r"shop: ended after .*\n  ods_\w+: \d+ inserts", terminal.text())


def load_of(job, table):
    tables = [one for flow in json.loads(job.get("dashboard/job")[1])["job"]["dataflows"] for one in flow["tables"]]
    return next((one["load"] for one in tables if one["name"] == table), None) or {}


def test_postgres_tells_how_far_a_load_is(db, job):
    db.sql(
        "CREATE TABLE big AS SELECT id, 'x' AS v FROM generate_series(1, 200000) id",
        "ALTER TABLE big ADD PRIMARY KEY (id)",
    )
    db.sql("CREATE TABLE small (id int PRIMARY KEY)", "ANALYZE big")
    # The rows take 2.9 MB.
    with Gate(job, 2_000_000) as gate:
        job.serve("--set=runtime.memory=32MiB").wait_for(gate.is_holding.is_set)
        job.wait_for(lambda: 0 < load_of(job, "big").get("fraction", 0) < 1)
        gate.is_open.set()
        job.wait_for(lambda: job.metric("source_lag_bytes") == 0 and not load_of(job, "big"))
        job.wait_for(lambda: job.metric("table_lag_seconds", table="big") < job.metric("uptime_seconds") / 2)


def test_postgres_tells_its_retained_log_and_its_absence(db, job):
    db.sql("CREATE TABLE small (id int PRIMARY KEY)")
    job.serve().wait_for(lambda: job.metric("source_lag_bytes") == 0)
    with db.connect() as holder:
        holder.execute("INSERT INTO small VALUES (1)")
        db.sql("SELECT pg_logical_emit_message(true, 'other', repeat('x', 5000000))")
        job.wait_for(lambda: job.metric("source_retained_wal_bytes") > 5_000_000)
        assert job.metric("source_retained_wal_bytes") <= db.slot("pg_current_wal_lsn() - restart_lsn")
    assert job.get("ready") == (200, "ok\n")
    db.server.stop(kill=True)
    try:
        job.wait_for(lambda: job.get("ready")[1].startswith("db is retrying: "))
        assert (job.metric("source_up"), job.get("health")[0]) == (0, 200)
    finally:
        db.server.start()
    job.wait_for(lambda: job.get("ready")[0] == 200)


def test_init_from_postgres_tells_schemas_apart_and_keeps_the_password_out(db, tmp_path):
    db.sql("CREATE SCHEMA old", "CREATE TABLE a AS SELECT 1 AS v", "CREATE TABLE old.a AS SELECT 2 AS v")
    text = load_starter(tmp_path, db.url, DATABASE_URL=db.url)
    assert "url: ${DATABASE_URL}" in text and "@" not in text
    assert [read(tmp_path / "lake" / name) for name in ("public_a", "old_a")] == [[{"v": 1}], [{"v": 2}]]


@on_both
def test_mysql_from_init_to_its_lag(mysql):
    mysql.run("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (-1)")
    load_starter(mysql.folder, mysql.url, DATABASE_URL=mysql.url)
    assert read(mysql.folder / "lake/t") == [{"id": -1}]
    with mysql.job({"again": {"from": "db.t"}}) as job:
        job.once()
        mysql.run(*(f"INSERT INTO t VALUES ({number})" for number in range(500)), "FLUSH BINARY LOGS")
        job.serve("--set=checkpoint.max_records=1").wait_for(lambda: (job.metric("source_lag_bytes") or 0) > 1000)
        job.stop()
        job.serve().wait_for(lambda: job.metric("source_lag_bytes") == 0)
        job.wait_for_rows("again", mysql.rows("t"))
