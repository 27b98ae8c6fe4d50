#!/usr/bin/env python3
"""Measure loading beside the peers, and check every result.

    run.py [BENCHMARK...] [--runs 5] [--folder target/bench]

orders     the `orders` log: as it is, on one core, as one file, and into copy-on-write; its scan and its size on disk
sustained  40 million such events with 5 s checkpoints, which takes 25 GB of disk
jvm        `orders` with Flink into Paimon and with Spark into Hudi, once each; it needs Java 17 and Maven
wide       100 string columns
uuid       random keys over 1,000 partitions
append     rows that are only inserted
backfill   those rows from Parquet, appended, on two processes, and into a table with a key
kafka      `orders` from a broker as JSON, as Avro and on two processes, beside files and a bare consumer; an idle job
postgres   a first load, beside the server's own COPY
cluster    `orders` on 2, 4 and 8 processes
freshness  how long a change takes to be readable at 100,000 changes/s; what an idle job takes
stages     how long it takes to reach a second stage
standby    how long a standby takes to take over, on a folder and on S3
bootstrap  loading the index of 20 million keys, without its snapshot

Each prints one JSON line of medians. It needs `cargo build --release --bins --examples`, and 45 GB of disk. The peers'
best batch sizes are searched once, and kept in `peers.json` in each workload's folder.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cluster
from harness import BINARY, HERE, Figures, check_table, duckdb_rows, in_turn, lakerace, main, measure, quoted, warm
from running_job import bootstrap, freshness, standby
from shapes import APPEND, ORDERS, SUSTAINED, SUSTAINED_BATCH, UUID, WIDE, Shape
from topic import kafka

PEER_MIB = 1024


def ours(shape: Shape, source: Path, *settings: str, log: str = "changes", prefix: tuple[str, ...] = ()) -> Figures:
    shape.discard(source / "lake")
    warm(source / log)
    flags = (f"--set={setting}" for setting in [f"sources.changes.path={log}", *settings])
    _, figures = measure(*prefix, BINARY, "--quiet", "run", source / "pipeline.yaml", "--once", *flags)
    table = ORDERS.name if shape is SUSTAINED else shape.name
    scan_seconds = lakerace("sql", shape.scan(table), "--warehouse", source / "lake")[1]["seconds"]
    check_table(source / "lake" / table, source / "expected.parquet")
    return figures | {"scan_seconds": scan_seconds, "events_per_s": shape.events / figures["seconds"]}


def peer(name: str, shape: Shape, source: Path, batch: int, *flags: str) -> Figures:
    script = HERE / "batch_peers.py"
    figures = json.loads(measure(sys.executable, script, name, shape.name, source, f"--batch={batch}", *flags)[0])
    return figures | {"events_per_s": shape.events / figures["seconds"], "batch": batch}


def best_batch(name: str, shape: Shape, source: Path) -> Figures:
    """Doubles the batch while that fits and is faster, or else halves it. If none fits, the fastest counts."""

    def rank(figures: Figures) -> tuple[bool, float]:
        return figures["peak_mib"] <= PEER_MIB, figures["events_per_s"]

    tried = [peer(name, shape, source, shape.events // 4)]
    for factor in (2, 0.5) if rank(tried[0])[0] else (0.5,):
        last = tried[0]
        while shape.events // 16 <= (batch := int(last["batch"] * factor)) <= shape.events:
            tried.append(peer(name, shape, source, batch))
            still_shrinks = not rank(tried[-1])[0] and tried[-1]["peak_mib"] < 0.9 * last["peak_mib"]
            if rank(tried[-1]) < rank(last) and not (still_shrinks and not rank(last)[0]):
                break
            last = tried[-1]
        if max(tried, key=rank) is not tried[0]:
            break
    print(f"{shape.name}, {name}: {json.dumps(tried)}", file=sys.stderr)
    return max(tried, key=rank)


def peers(shape: Shape, source: Path) -> dict[str, Figures]:
    if not (kept := source / "peers.json").exists():
        kept.write_text(json.dumps({name: best_batch(name, shape, source) for name in ("delta-rs", "ducklake")}))
    return json.loads(kept.read_text())


def ratio(results: dict[str, Figures], name: str, other: str) -> float:
    return round(results[name]["events_per_s"] / results[other]["events_per_s"], 2)


def beside_fastest_peer(shape: Shape, folder: Path, runs: int) -> dict[str, object]:
    source = shape.made_in(folder)
    tuned = peers(shape, source)
    fastest = max(tuned, key=lambda name: tuned[name]["events_per_s"])
    theirs = partial(peer, fastest, shape, source, int(tuned[fastest]["batch"]))
    results = in_turn(runs, {"lakerace": partial(ours, shape, source), fastest: theirs})
    shutil.rmtree(source / "discarded", ignore_errors=True)
    return {**tuned, **results, "ratio": ratio(results, "lakerace", fastest)}


def size_on_disk(source: Path) -> Figures:
    """After many commits, so that there is something to compact and to clean."""
    table, plain = source / "lake/orders", source / "plain.parquet"
    ours(ORDERS, source, "checkpoint.max_records=500000")
    lakerace("compact", table)
    lakerace("clean", table, "--retain-commits=1")
    duckdb_rows(f"COPY (FROM {quoted(source / 'expected.parquet')}) TO {quoted(plain)} (COMPRESSION zstd)")
    size = sum(path.stat().st_size for path in table.rglob("*") if path.is_file())
    return {"mib": size / 2**20, "plain_mib": plain.stat().st_size / 2**20, "ratio": size / plain.stat().st_size}


def orders(folder: Path, runs: int) -> dict[str, object]:
    source = ORDERS.made_in(folder)
    if not (large := source / "one-file.jsonl").exists():
        # The lanes in turn, so that any key may change anywhere in it.
        with (source / "unfinished").open("w") as out:
            lanes = sorted((source / "changes").iterdir())
            subprocess.run(["paste", "--delimiters=\\n", *lanes], stdout=out, check=True)
        (source / "unfinished").rename(large)
    load, core = partial(ours, ORDERS, source), str(min(os.sched_getaffinity(0)))
    contenders: dict[str, Callable[[], Figures]] = {
        "lakerace": load,
        **{
            name: partial(peer, name, ORDERS, source, int(best["batch"]))
            for name, best in peers(ORDERS, source).items()
        },
        "one file": partial(load, log=large.name),
        "copy-on-write": partial(load, "tables.orders.type=copy_on_write"),
        "one core": partial(load, prefix=("taskset", "--cpu-list", core)),
    }
    results = in_turn(runs, contenders)
    with_scan = {name: figures["seconds"] + figures["scan_seconds"] for name, figures in results.items()}
    fastest = max(("ducklake", "delta-rs"), key=lambda name: results[name]["events_per_s"])
    ratios = {
        "to ducklake": ratio(results, "lakerace", "ducklake"),
        "with a scan": round(with_scan["ducklake"] / with_scan["lakerace"], 2),
        "one file": ratio(results, "one file", fastest),
        "copy-on-write to delta-rs": ratio(results, "copy-on-write", "delta-rs"),
        "to one core": ratio(results, "lakerace", "one core"),
    }
    return {**results, "ratios": ratios, "on disk": size_on_disk(source)}


def sustained(folder: Path, runs: int) -> dict[str, object]:
    """DuckLake has the batch that is best for `orders`, as a search would need the log twice on the disk."""
    source = SUSTAINED.made_in(folder)
    theirs = partial(peer, "ducklake", SUSTAINED, source, SUSTAINED_BATCH)
    results = in_turn(runs, {"lakerace": partial(ours, SUSTAINED, source), "ducklake": theirs})
    return {**results, "ratio": ratio(results, "lakerace", "ducklake")}


def jvm(folder: Path, _runs: int) -> dict[str, object]:
    source = ORDERS.made_in(folder)
    results = {"lakerace": ours(ORDERS, source)}
    for name in ("flink-paimon", "spark-hudi"):
        figures = json.loads(measure(sys.executable, HERE / "jvm_peers.py", name, source)[0].splitlines()[-1])
        results[name] = figures | {"events_per_s": ORDERS.events / figures["seconds"]}
        results[name]["ratio"] = ratio(results, "lakerace", name)
    return {**results}


def backfill(folder: Path, runs: int) -> dict[str, object]:
    source = APPEND.made_in(folder)
    load = partial(ours, APPEND, source, "sources.changes.format=parquet", log="expected.parquet")

    def on_two_processes() -> Figures:
        shutil.rmtree(source / "lake", ignore_errors=True)
        warm(source / "expected.parquet")
        flags = ["--set=sources.changes.format=parquet", "--set=sources.changes.path=expected.parquet"]
        figures = cluster.load(source / "pipeline.yaml", 2, APPEND.events, *flags)
        check_table(source / "lake/append", source / "expected.parquet")
        return figures | {"events_per_s": APPEND.events / figures["seconds"]}

    contenders: dict[str, Callable[[], Figures]] = {
        "lakerace": load,
        "two processes": on_two_processes,
        "with a key": partial(load, "tables.append.operation=upsert", "tables.append.key=click_id"),
        **{name: partial(peer, name, APPEND, source, APPEND.events, "--backfill") for name in ("ducklake", "delta-rs")},
    }
    results = in_turn(runs, contenders)
    return {**results, "ratio": min(ratio(results, "lakerace", name) for name in ("ducklake", "delta-rs"))}


def of_script(script: str, name: str, folder: Path, runs: int) -> dict[str, object]:
    """In a process of its own, as a child's peak memory starts at its parent's."""
    figures = json.loads(measure(sys.executable, HERE / script, name, f"--runs={runs}", f"--folder={folder}")[0])
    return {key: value for key, value in figures.items() if key != "benchmark"}


if __name__ == "__main__":
    benchmarks: dict[str, Callable[[Path, int], dict[str, object]]] = {
        "orders": orders,
        "sustained": sustained,
        "jvm": jvm,
        **{shape.name: partial(beside_fastest_peer, shape) for shape in (WIDE, UUID, APPEND)},
        "backfill": backfill,
        "kafka": kafka,
        "postgres": partial(of_script, "postgres.py", "load"),
        "cluster": cluster.cluster,
        "freshness": freshness,
        "stages": partial(of_script, "stages.py", "freshness"),
        "standby": standby,
        "bootstrap": bootstrap,
    }
    main(benchmarks, __doc__, runs=5)
