#!/usr/bin/env python3
"""Measure replication from a real MySQL beside the server's own tools, and check every result.

    mysql.py [load] [catch-up] [ddl] [--runs 3] [--folder target/bench]

load      the first load of 2M rows, beside mysqldump into a file
catch-up  a backlog of 1,000 transactions of 1,000 updates, beside mysqlbinlog copying it, and decoding it
ddl       DDL on 10M rows that take 1,000 updates a second: the time until the table is current, and the bytes that the
          server has sent in the meantime

It needs a release build. Each benchmark prints one JSON line of medians.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import SERVERS, Figures, in_turn, lakerace, main, measure, running
from postgres import is_current, rated, shapes, with_ratios

SETTINGS = ["innodb-buffer-pool-size=4G", "innodb-redo-log-capacity=4G", "innodb-flush-log-at-trx-commit=0"]
SETTINGS += ["sync-binlog=0", "innodb-doublewrite=OFF"]
ROWS = 2_000_000
COLUMNS = """(id bigint PRIMARY KEY, customer_id int, region varchar(20), status varchar(20), amount decimal(12,2),
              quantity int, is_gift boolean, note varchar(40), created_at datetime, updated_at datetime(3))"""
VALUES = """n, crc32(n) & 1048575, concat('region-', n % 8), elt(1 + n % 3, 'new', 'paid', 'shipped'),
            (crc32(n) & 65535) / 100, n % 9, n % 7 = 0, left(sha2(n, 224), 32),
            '2026-01-01' + INTERVAL n SECOND, '2026-01-01' + INTERVAL n * 1001000 MICROSECOND"""
DDL = [
    "ADD extra int",
    "ADD channel varchar(9) DEFAULT 'web'",
    "RENAME COLUMN note TO remark",
    "DROP quantity",
    "DROP PARTITION p0",
    "TRUNCATE PARTITION p1",
]


class Bench:
    """A new server with the table `orders`, and a pipeline of it with default settings."""

    def __init__(self, server: dict[str, Any], folder: Path) -> None:
        self.client, self.programs = server["client"], Path(server["bin"])
        # The client's options, without its name, its character set and its database.
        self.login = self.client[1:-2]
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self.folder, self.file, self.lake = folder, folder / "pipeline.yaml", folder / "lake"
        source = {"type": "mysql", "url": server["url"], "tables": ["orders"]}
        pipeline = {"warehouse": "lake", "sources": {"db": source}, "tables": {"{table}": {"from": "db"}}}
        self.file.write_text(json.dumps(pipeline))

    def sql(self, *statements: str) -> str:
        done = subprocess.run([*self.client, "-N"], input=";".join(statements), text=True, capture_output=True)
        if done.returncode:
            sys.exit(done.stderr)
        return done.stdout.strip()

    def fill(self, rows: int, partitions: str = "") -> None:
        thousand = "WITH RECURSIVE t(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM t WHERE n < 999) SELECT n FROM t"
        numbers = "SELECT {} + a.n * 1000 + b.n n FROM thousand a, thousand b WHERE a.n < 100 ORDER BY 1"
        inserts = (f"INSERT INTO orders SELECT {VALUES} FROM ({numbers.format(n)}) t" for n in range(0, rows, 100_000))
        tables = [f"CREATE TABLE orders {COLUMNS} {partitions}", f"CREATE TABLE thousand AS {thousand}"]
        self.sql(*tables, "SET sql_log_bin = 0", *inserts, "ANALYZE TABLE orders")

    def run(self) -> Figures:
        return lakerace("run", self.file, "--once")[1]

    def tool(self, name: str, *arguments: str) -> Figures:
        return measure(self.programs / name, *self.login, *arguments)[1]


@contextmanager
def started(folder: Path) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory() as data:
        server = subprocess.check_output([*SERVERS, "start", "mysql", data, *(f"--set={one}" for one in SETTINGS)])
        try:
            bench = Bench(json.loads(server), folder / "mysql")
            yield bench
            lakerace("verify", bench.file)
        finally:
            subprocess.run([*SERVERS, "stop", data, "--kill"], check=True)


def load(folder: Path, runs: int) -> dict[str, object]:
    def ours() -> Figures:
        shutil.rmtree(bench.lake, ignore_errors=True)
        return rated(bench.run(), ROWS)

    def dump() -> Figures:
        options = ["--single-transaction", "--set-gtid-purged=OFF", f"--result-file={bench.folder}/dump.sql"]
        return rated(bench.tool("mysqldump", *options, "test", "orders"), ROWS)

    with started(folder) as bench:
        bench.fill(ROWS)
        return with_ratios(in_turn(runs, {"lakerace": ours, "mysqldump": dump}))


def catch_up(folder: Path, runs: int) -> dict[str, object]:
    def ours() -> Figures:
        shutil.rmtree(bench.lake)
        shutil.copytree(bench.folder / "before", bench.lake)
        return rated(bench.run(), changes)

    def theirs(*options: str) -> Callable[[], Figures]:
        options += ("--read-from-remote-server", f"--result-file={bench.folder}/received")
        return lambda: rated(bench.tool("mysqlbinlog", *options, file), changes)

    keys, changes = 200_000, 1_000_000
    with started(folder) as bench:
        bench.fill(keys)
        file = bench.sql("FLUSH BINARY LOGS", "SHOW BINARY LOG STATUS").split()[0]
        bench.run()
        shutil.copytree(bench.lake, bench.folder / "before")
        firsts = (number * 7919 % (keys - 1000) for number in range(changes // 1000))
        bench.sql(*(f"UPDATE orders SET amount = amount + 1 WHERE id BETWEEN {n} AND {n + 999}" for n in firsts))
        decoding = theirs("--verbose", "--base64-output=decode-rows")
        return with_ratios(in_turn(runs, {"copying": theirs("--raw"), "decoding": decoding, "lakerace": ours}))


def ddl(folder: Path, _runs: int) -> dict[str, object]:
    def bytes_sent() -> int:
        return int(bench.sql("SHOW GLOBAL STATUS LIKE 'Bytes_sent'").split()[1])

    def update() -> None:
        for number in range(10**6):
            keys = ", ".join(str(2 * 10**6 + (number * 100 + key) * 7919 % (8 * 10**6)) for key in range(1000))
            bench.sql(f"UPDATE orders SET amount = amount + 1 WHERE id IN ({keys})")
            if has_ended.wait(1):
                return

    results: dict[str, object] = {}
    with started(folder) as bench:
        partitions = ", ".join(f"PARTITION p{n} VALUES LESS THAN ({(n + 1) * 10**6})" for n in range(10))
        bench.fill(10**7, f"PARTITION BY RANGE (id) ({partitions})")
        before = bytes_sent()
        bench.run()
        results["load_mib_sent"] = (bytes_sent() - before) >> 20
        has_ended, application = threading.Event(), threading.Thread(target=update, daemon=True)
        with running(bench.file, "--set=checkpoint.interval=1s") as job:
            application.start()
            for clause in DDL:
                job.wait_for("orders: committed", job.count("orders: committed") + 3)
                known, emptied = set(shapes(bench.lake)), job.count("have gone")
                before, start = bytes_sent(), time.time()
                bench.sql(f"ALTER TABLE orders {clause}")
                if "PARTITION" in clause:
                    job.wait_for("have gone", emptied + 1)
                    job.wait_for("orders: committed", job.count("orders: committed") + 1)
                while "PARTITION" not in clause and not is_current(bench.lake, known):
                    job.wait_for("orders: committed", job.count("orders: committed") + 1)
                results[clause] = {"seconds": round(time.time() - start, 1), "mib_sent": (bytes_sent() - before) >> 20}
            has_ended.set()
            application.join()
        if job.count("loading"):
            sys.exit("".join(job.lines))
        bench.run()
    return results


if __name__ == "__main__":
    main({"load": load, "catch-up": catch_up, "ddl": ddl}, __doc__)
