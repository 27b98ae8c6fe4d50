"""The benchmark of run.py that loads `orders` with several processes. They share the machine, and talk on loopback."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import BINARY, Figures, check_table, free_addresses, in_turn, lakerace, warm
from shapes import ORDERS

CORES = sorted(os.sched_getaffinity(0))


def load(pipeline: Path, size: int, events: int, *flags: str) -> Figures:
    """Each process has one worker and one core. They share cores if there are too few."""
    hosts, secret = ",".join(free_addresses(size)), "--set=runtime.secret=a secret of the benchmark"
    command = [BINARY, "run", str(pipeline), "--once", "--log-format=json", secret, f"--hosts={hosts}", *flags]

    def start(at: int) -> subprocess.Popen[str]:
        pinned = ["taskset", "--cpu-list", str(CORES[at % len(CORES)]), *command, f"--process={at}"]
        with pipeline.with_name(f"log-{at}").open("w") as log:
            return subprocess.Popen(pinned, stderr=log, text=True)

    began, processes = time.perf_counter(), [start(at) for at in range(size)]
    ends = [os.wait4(process.pid, 0) for process in processes]
    seconds = time.perf_counter() - began
    logs = [pipeline.with_name(f"log-{at}").read_text() for at in range(size)]
    if any(status for _, status, _ in ends):
        sys.exit("\n".join(logs))
    told = [json.loads(line) for log in logs for line in log.splitlines() if '"event":"cluster"' in line]
    cpu = [usage.ru_utime + usage.ru_stime for _, _, usage in ends]
    return {
        "seconds": seconds,
        "cpu_seconds": sum(cpu),
        "leader_cpu_seconds": cpu[0],
        "other_cpu_seconds": statistics.mean(cpu[1:]),
        "decoded_by_leader": 1 - sum(one["records"] for one in told) / events,
        "network_bytes_an_event": sum(one["bytes"] for one in told) / events,
    }


def cluster(folder: Path, runs: int) -> dict[str, object]:
    source = ORDERS.made_in(folder)

    def checked(run: Callable[[], Figures]) -> Figures:
        shutil.rmtree(source / "lake", ignore_errors=True)
        warm(source / "changes")
        figures = run()
        check_table(source / "lake/orders", source / "expected.parquet")
        return figures | {"events_per_s": ORDERS.events / figures["seconds"]}

    contenders: dict[str, Callable[[], Figures]] = {"1": lambda: lakerace("run", source / "pipeline.yaml", "--once")[1]}
    contenders |= {str(size): partial(load, source / "pipeline.yaml", size, ORDERS.events) for size in (2, 4, 8)}
    results = in_turn(runs, {name: partial(checked, run) for name, run in contenders.items()})
    return {**results, "ratio": round(results["2"]["events_per_s"] / results["1"]["events_per_s"], 2)}
