#!/usr/bin/env python3
"""Kill a job again and again with every table service on, and compare its tables with an undisturbed run's.

    soak.py [--kills 1000] [--seed 1] [--spill] [--folder target/bench]

Each start has another number of workers. A quarter of the kills come at a random moment of the start-up and its
recovery, and the rest soon after a commit. It needs a release build, and prints one JSON line.

With --spill the budget is 1 MiB and the tables begin with far more state than that. Before a third of the starts, and
before a third of the kills, a file of state in the lake or in `state_dir` is deleted, cut short or corrupted.
"""

import argparse
import contextlib
import json
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from harness import BINARY, HERE, lakerace

UPKEEP: dict[str, object] = {"cleaning": {"retain_commits": 2}}
LOGS = UPKEEP | {"compaction": {"delta_commits": 2}}
ORDERS = {"from": "shop.orders", "ordering": "updated_at", "partition_by": ["region"]}
INDEXES = {"column_stats": ["amount"], "record_index": True, "secondary_indexes": ["customer_id"]}
# The shop's clock goes a second for each event from 2026 on. So many of them make a day here, from 1970 on.
EVENTS_A_DAY = 200
DAY = f"CAST(to_timestamp((to_unixtime(updated_at) - 1767225600) / {EVENTS_A_DAY} * 86400) AS date)"
BY_DAY = {"from": "shop.orders", "columns": {"day": DAY}, "partition_by": ["day"], "metadata": {"record_index": True}}
TABLES: dict[str, dict[str, object]] = {
    "recent": BY_DAY | LOGS,
    "orders": ORDERS | LOGS | {"metadata": INDEXES, "clustering": {"sort_by": ["customer_id"], "interval": "2s"}},
    "customers": {"from": "shop.customers", "type": "copy_on_write", "metadata": {"record_index": True}} | UPKEEP,
    # Under no key of its own, so a repeated row would show.
    "history": {"from": "shop.customers", "operation": "insert"} | LOGS,
    "joined": {"sql": "SELECT o.id, amount, segment FROM orders o JOIN customers c ON customer_id = c.id"} | LOGS,
    "sums": {"sql": "SELECT segment, sum(amount) AS total, count(*) AS n FROM joined GROUP BY ALL"} | LOGS,
}
COUNTED = ["committed", "compacted", "clustered", "expired partitions", "rolled back"]
COUNTED += ["from a snapshot", "no longer fits", "cannot be used"]
# Low, so that starting does not take ever longer.
RATE = 200
# What the tables have before the first kill, with --spill.
EARLIER_EVENTS = 100_000


def expiry(events: int) -> str:
    """The flag by which `recent` lets go of the days before so many events."""
    days = int(time.time() // 86400) - events // EVENTS_A_DAY
    return f"--set=tables.recent.expire={{column: day, after: {days}d}}"


def damage_state(home: Path, rng: random.Random) -> None:
    files = sorted([*home.glob("cache/*/*"), *home.glob("lake/*/.hoodie/.aux/lakerace/state/*")])
    if not files or rng.random() > 1 / 3:
        return
    path = rng.choice(files)
    # The job may delete it first.
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        file.seek(rng.randrange(max(1, path.stat().st_size)))
        match rng.randrange(3):
            case 0:
                path.unlink()
            case 1:
                file.truncate()
            case _:
                file.write(rng.randbytes(8))


def check_indexes(orders: Path, rng: random.Random) -> None:
    def rows(*flags: str) -> list[dict[str, object]]:
        lines = sorted(lakerace("read", orders, "--format=jsonl", *flags)[0].splitlines())
        return [json.loads(line) for line in lines]

    everything = rows()
    for sample in rng.choices(everything, k=100):
        for column in ("id", "customer_id", "amount"):
            if rows(f"--where={column} = {sample[column]}") != [r for r in everything if r[column] == sample[column]]:
                sys.exit(f"{orders} gives other rows for {column} = {sample[column]} than it has")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--spill", action="store_true")
    parser.add_argument("--folder", type=Path, default=HERE.parent / "target/bench")
    arguments = parser.parse_args()
    home, rng, began = arguments.folder.resolve() / "soak", random.Random(arguments.seed), time.time()
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    file, log = home / "pipeline.yaml", home / "log"
    source = {"type": "datagen", "rate": RATE}
    top = {"warehouse": "lake", "checkpoint": {"interval": "10ms"}}
    file.write_text(json.dumps(top | {"sources": {"shop": source}, "tables": TABLES}))
    finish: list[str | Path] = ["run", file, "--once", "--set=sources.shop.rate=1e9", "--set=checkpoint.interval=1h"]
    flags = ["--set=runtime.memory=1MiB", "--set=runtime.state_dir=cache"] if arguments.spill else []
    earlier = EARLIER_EVENTS if arguments.spill else 0
    if earlier:
        lakerace(*finish, *flags, expiry(earlier - 10 * EVENTS_A_DAY), f"--set=sources.shop.events={earlier}")

    said: Counter[str] = Counter()
    for kill in range(arguments.kills):
        expired = expiry(max(0, earlier - 10 * EVENTS_A_DAY) + kill * 10)
        damage_state(home, rng)
        with log.open("w") as stderr:
            workers = f"--workers={rng.randint(1, 4)}"
            job = subprocess.Popen([BINARY, "run", file, workers, expired, *flags], stderr=stderr)
        awaited = rng.choice(["", "orders: committed", "orders: compacted", "sums: committed"])
        while awaited not in log.read_text() and job.poll() is None:
            time.sleep(0.002)
        damage_state(home, rng)
        time.sleep(rng.random() * 0.06)
        has_ended = job.poll() is not None
        job.kill()
        job.wait()
        text = log.read_text()
        if has_ended or "error:" in text or "panicked" in text:
            sys.exit(f"the job did not wait to be killed:\n{text}")
        said.update({words: text.count(words) for words in COUNTED})

    # No start can have come further.
    finish.append(f"--set=sources.shop.events={earlier + round(time.time() - began + arguments.kills) * RATE}")
    finish.append(expiry(earlier + arguments.kills * 10))
    lakerace(*finish, *flags)
    lakerace(*finish, "--set=warehouse=undisturbed")
    rows = {}
    for name in TABLES:
        found, right = (
            sorted(lakerace("read", home / lake / name, "--format=csv")[0].splitlines())
            for lake in ("lake", "undisturbed")
        )
        if found != right:
            sys.exit(f"{home}/lake/{name} differs from the undisturbed table")
        rows[name] = len(found) - 1
    check_indexes(home / "lake/orders", rng)
    timeline = lakerace("timeline", home / "lake/orders", "--archived", "--format=jsonl")[0].splitlines()
    actions = Counter(json.loads(line)["action"] for line in timeline)
    figures = {"kills": arguments.kills, "seconds": round(time.time() - began), **said}
    print(json.dumps(figures | {"instants of orders": actions, "rows": rows}))


if __name__ == "__main__":
    main()
