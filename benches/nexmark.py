#!/usr/bin/env python3
"""Run each Nexmark query as a Flink script, with lakerace into Hudi and with Flink into Paimon.

    [EVENTS=5000000] [QUERIES=q0,q5] nexmark.py [lakerace] [flink] [--runs 1] [--folder target/bench]

Both read the same JSON files, and checkpoint every 5 s. DuckDB checks lakerace's tables. Flink's time leaves out the
start of the JVM and the planner. It needs a release build, and for Flink Java 17 and Maven.
"""

import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import flink
from harness import HERE, Figures, in_turn, lakerace, main, measure, warm

sys.path.append(str(HERE.parent / "tests/interop"))
import auctions  # noqa: E402

EVENTS = int(os.environ.get("EVENTS", 5_000_000))
QUERIES = os.environ.get("QUERIES", ",".join(auctions.QUERIES)).split(",")
CORES = len(os.sched_getaffinity(0))
# Those of Nexmark's own runs.
FLINK_SETTINGS = flink.STREAMING | {
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "2s",
    "table.exec.mini-batch.size": 50_000,
    "table.optimizer.distinct-agg.split.enabled": "true",
}


def events_in(folder: Path) -> Path:
    home = folder / f"nexmark-{EVENTS}"
    if not home.exists():
        # In a process of its own, as a child's peak memory starts at its parent's.
        measure(sys.executable, auctions.__file__, "generate", home, str(EVENTS), str(CORES))
    warm(home)
    return home


def rates(folder: Path, runs: int, run: Callable[[Path, Path, str], Figures]) -> dict[str, object]:
    events, home = events_in(folder), folder / "nexmark"

    def once(name: str) -> Figures:
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir()
        figures = run(events, home, name)
        print(name, figures, file=sys.stderr)
        return figures | {"events_per_s": round(EVENTS / figures["seconds"])}

    return {**in_turn(runs, {name: partial(once, name) for name in QUERIES})}


def with_lakerace(events: Path, home: Path, name: str) -> Figures:
    script = auctions.sources(events) + auctions.into_hudi(name, home / "lake")
    (home / "job.sql").write_text(f"SET 'execution.checkpointing.interval' = '5s';\n{script}")
    figures = lakerace("run", home / "job.sql", "--once")[1]
    lakerace("read", home / "lake" / name, "--output", home / "result.parquet")
    measure(sys.executable, auctions.__file__, "check", events, name, home / "result.parquet")
    return figures


def with_flink(events: Path, home: Path, name: str) -> Figures:
    query = auctions.QUERIES[name]
    catalog = f"CREATE CATALOG lake WITH ('type' = 'paimon', 'warehouse' = '{home}/lake'); USE CATALOG lake;"
    sink = auctions.sink(name, {"bucket": str(CORES) if query.key else "-1"})
    insert = f"USE CATALOG default_catalog; {auctions.sources(events)} INSERT INTO lake.`default`.{name} {query.sql}"
    return flink.run(catalog + sink + insert, home, home.with_name("flink-jars"), "12g", FLINK_SETTINGS)


if __name__ == "__main__":
    main({"lakerace": partial(rates, run=with_lakerace), "flink": partial(rates, run=with_flink)}, __doc__, runs=1)
