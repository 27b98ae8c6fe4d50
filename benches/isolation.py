#!/usr/bin/env python3
"""Measure what one table's trouble costs the others, and what many tables cost a job, on a real Postgres.

    isolation.py [pauses] [footprint] [--folder target/bench]

pauses     300 tables change all the time: the longest pause between two commits of any other table, while one is
           altered, created beside an open transaction, loaded, compacted, purged or read-only, or a stage is added
footprint  the threads, the idle cost and a cluster's connections, with 3 tables, and with 300 and 100 stages

It needs a release build, and root for the read-only folder. Each benchmark prints one JSON line.
"""

import contextlib
import ctypes
import itertools
import json
import os
import signal
import struct
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psycopg
from harness import Figures, Job, free_addresses, lakerace, running
from postgres import COLUMNS, Bench, insert, main
from running_job import idle_percent

TABLES, STAGES, ROWS, LOADED_ROWS = 300, 100, 1000, 3_000_000
# How long the pauses are still watched once a disturbance is over.
AFTERMATH = 4
IN_ACCESS = 1


def create_tables(bench: Bench, count: int) -> list[str]:
    names = [f"t{number}" for number in range(count)]
    bench.sql(*(f"CREATE TABLE {name} {COLUMNS}; {insert(name, ROWS)}" for name in names))
    return names


def edit(bench: Bench, stages: int, **top: object) -> None:
    pipeline: dict[str, Any] = json.loads(bench.file.read_text()) | top
    pipeline["checkpoint"] = {"interval": "1s"}
    pipeline["sources"]["db"]["tables"] = ["public.*"]
    for number in range(stages):
        pipeline["tables"][f"s{number}"] = {"sql": f"SELECT region, sum(amount) AS a FROM t{number} GROUP BY region"}
    bench.file.write_text(json.dumps(pipeline))


@contextlib.contextmanager
def changing(bench: Bench, names: list[str]) -> Iterator[None]:
    """Updates a row of each table about five times a second."""
    updates = "".join(f"UPDATE {name} SET amount = n WHERE id = n % {ROWS} + 1; COMMIT; " for name in names)
    loop = f"DO $$ BEGIN FOR n IN 1..1000000 LOOP {updates} PERFORM pg_sleep(0.2); END LOOP; END $$"
    command = [str(bench.programs / "psql"), "-Xq", f"--command={loop}", bench.url]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as client:
        try:
            yield
        finally:
            client.send_signal(signal.SIGINT)


def wait_for(job: Job, words: str, since: int) -> None:
    """For a line after the first `since`."""
    while not any(words in line for line in job.lines[since:]):
        if job.process.poll() is not None:
            sys.exit("".join(job.lines[-20:]))
        time.sleep(0.2)


def longest_pause(job: Job, names: set[str], start: float, end: float) -> float:
    """Of all that overlap the time from `start` to `end`."""
    commits = defaultdict(list)
    for at, line in zip(job.heard_at, job.lines, strict=False):
        commits[line.partition(": committed")[0]].append(at)
    pairs = (pair for name in names for pair in itertools.pairwise([*commits[name], end]))
    return max(later - earlier for earlier, later in pairs if later > start and earlier < end)


@contextlib.contextmanager
def reads_of(tables: list[Path]) -> Iterator[set[str]]:
    """Gathers the names of the data files and instants that any process reads."""
    libc, names = ctypes.CDLL(None), set[str]()
    with os.fdopen(libc.inotify_init1(os.O_NONBLOCK), "rb") as watcher:
        for folder in (table / part for table in tables for part in ("", ".hoodie", ".hoodie/timeline")):
            if libc.inotify_add_watch(watcher.fileno(), bytes(folder), IN_ACCESS) < 0:
                sys.exit(f"cannot watch {folder}")
        yield names
        events = watcher.read() or b""
    while events:
        _, mask, _, size = struct.unpack_from("iIII", events)
        if mask == IN_ACCESS:
            names.add(events[16 : 16 + size].rstrip(b"\0").decode())
        events = events[16 + size :]


def disturbances(bench: Bench, job: Job) -> dict[str, Callable[[int], object]]:
    """Each is given the number of lines that the job has said before it. They concern `t0` or a new table."""
    table = bench.lake / "t0"

    def alter(since: int) -> None:
        bench.sql("ALTER TABLE t0 ADD extra int")
        wait_for(job, "opened again", since)
        wait_for(job, "t0: committed", len(job.lines))

    def create(since: int) -> None:
        with psycopg.connect(bench.url) as session:
            session.execute("SELECT pg_current_xact_id()")
            bench.sql(f"CREATE TABLE created {COLUMNS}; {insert('created', ROWS)}")
            wait_for(job, "the table created waits", since)
        wait_for(job, "created: committed", since)

    def load(since: int) -> None:
        bench.sql("ALTER TABLE apart.large SET SCHEMA public")
        wait_for(job, "large: committed", since)

    def read_only(since: int) -> None:
        subprocess.run(["mount", "--bind", "-o", "ro", table, table], check=True)
        try:
            wait_for(job, "t0 has stopped", since)
            time.sleep(5)
        finally:
            subprocess.run(["umount", "--lazy", table], check=True)
        wait_for(job, "t0: committed", len(job.lines))

    def add_stage(since: int) -> None:
        edit(bench, stages=1)
        job.process.send_signal(signal.SIGHUP)
        wait_for(job, "s0: committed", since)

    def compact(_since: int) -> None:
        bench.sql("UPDATE large SET amount = 0 WHERE id % 1000 = 0")
        wait_for(job, "large: committed", len(job.lines))
        lakerace("compact", bench.lake / "large")

    return {
        "nothing": lambda _: time.sleep(6),
        "alter": alter,
        "create_beside_a_transaction": create,
        "load": load,
        "compact": compact,
        "purge": lambda _: lakerace("delete", bench.lake / "large", "--where=id < 1000", "--purge"),
        "read_only_folder": read_only,
        "added_stage": add_stage,
    }


def pauses(bench: Bench, _runs: int) -> dict[str, object]:
    names = create_tables(bench, TABLES)
    bench.sql("CREATE SCHEMA apart", f"CREATE TABLE apart.large {COLUMNS}", insert("apart.large", LOADED_ROWS))
    bench.sql("VACUUM FREEZE", "CHECKPOINT")
    edit(bench, stages=0)
    bench.run()
    os.sync()
    results: dict[str, object] = {}
    with running(bench.file) as job:
        bench.sql("UPDATE t0 SET amount = 0")
        job.wait_for("t0: committed")
        time.sleep(AFTERMATH)
        with reads_of([bench.lake / name for name in names[1:]]) as files:
            bench.sql("ALTER TABLE t0 ADD first_extra int", "UPDATE t0 SET first_extra = 1")
            job.wait_for("t0: committed", 2)
            time.sleep(AFTERMATH)
        results["files_of_others_read_for_an_alter"] = len(files)
        with changing(bench, names):
            time.sleep(AFTERMATH)
            for name, disturb in disturbances(bench, job).items():
                start = time.time()
                disturb(len(job.lines))
                took = time.time() - start
                time.sleep(AFTERMATH)
                pause = longest_pause(job, set(names[1:]), start, time.time())
                results[name] = {"seconds": round(took, 1), "longest_pause": round(pause, 2)}
    bench.sql("DELETE FROM large WHERE id < 1000")
    bench.run()
    bench.verify()
    return results


def most_threads(job: Job, is_over: Callable[[], bool]) -> int:
    most = 0
    while not is_over():
        most = max(most, job.status("Threads"))
        time.sleep(0.02)
    return most


def alone(bench: Bench, names: list[str], stages: int) -> Figures:
    with running(bench.file) as job:
        starting = most_threads(job, lambda: job.count(": committed") >= len(names) + stages)
        with changing(bench, names):
            end = time.time() + 10
            busy = most_threads(job, lambda: time.time() > end)
        time.sleep(15)
        figures = {"idle_percent": round(idle_percent(job), 2), "idle_mib": round(job.mib("VmRSS"))}
        return figures | {"most_threads": max(starting, busy), "idle_threads": job.status("Threads")}


def cluster_connections(bench: Bench, names: list[str], stages: int) -> int:
    """Between two processes."""
    hosts = free_addresses(2)
    ports = [int(host.split(":")[1]) for host in hosts]
    flags = [f"--hosts={','.join(hosts)}", "--set=runtime.secret=of this benchmark"]
    with running(bench.file, *flags, "--process=0") as first, running(bench.file, *flags, "--process=1"):
        bench.sql(*(f"UPDATE {name} SET amount = -1 WHERE id = 1" for name in names))
        first.wait_for(": committed", len(names) + stages)
        sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return sum(state == "01" and int(local[-4:], 16) in ports for _, local, _, state, *_ in sockets)


def footprint(bench: Bench, _runs: int) -> dict[str, object]:
    results: dict[str, object] = {}
    for tables, stages in ((3, 1), (TABLES, STAGES)):
        bench = bench.again()
        names = create_tables(bench, tables)
        edit(bench, stages)
        figures = alone(bench, names, stages) | {"cluster_connections": cluster_connections(bench, names, stages)}
        bench.verify()
        results[f"{tables} tables and {stages} stages"] = figures
    return results


if __name__ == "__main__":
    main({"pauses": pauses, "footprint": footprint}, __doc__)
