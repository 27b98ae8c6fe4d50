"""What the benchmarks share: running the binary, measuring it, and checking its tables."""

import argparse
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import fastavro

HERE = Path(__file__).resolve().parent
BINARY = os.environ.get("LAKERACE_BINARY", str(HERE.parent / "target/release/lakerace"))
SERVERS = [sys.executable, str(HERE.parent / "tests/interop/servers.py")]

Figures = dict[str, float]


def measure(*command: str | Path, fails: bool = False) -> tuple[str, Figures]:
    """Runs a command, and returns its output and what it took. Of one that `fails`, the output has the messages."""
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT if fails else None, text=True
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in ((1, 2) if fails else (0,)):
        sys.exit(f"{command} ended with the status {os.waitstatus_to_exitcode(status)}")
    return output, {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mib": usage.ru_maxrss / 1024,
        "written_mib": usage.ru_oublock / 2048,
    }


def lakerace(*arguments: str | Path) -> tuple[str, Figures]:
    return measure(BINARY, "--quiet", *arguments)


def in_turn(runs: int, contenders: dict[str, Callable[[], Figures]]) -> dict[str, Figures]:
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(runs)]
    return {
        name: {figure: round(statistics.median(done[name][figure] for done in rounds), 3) for figure in first}
        for name, first in rounds[0].items()
    }


def warm(path: Path) -> None:
    """Has the disk catch up, and brings a file or a folder's files into the page cache."""
    os.sync()
    subprocess.run(["cat", *filter(Path.is_file, [path, *path.rglob("*")])], stdout=subprocess.DEVNULL, check=True)


def duckdb_rows(query: str) -> list[list[Any]]:
    """In a process of its own, as a child's peak memory starts at its parent's."""
    script = """import duckdb, json, sys
db = duckdb.connect()
db.execute("SET enable_progress_bar = false")
print(json.dumps(db.execute(sys.argv[1]).fetchall()))"""
    return json.loads(measure(sys.executable, "-c", script, query)[0])


def quoted(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"


def check_table(table: Path, expected: Path) -> None:
    actual = expected.with_name("actual.parquet")
    lakerace("read", table, "--output", actual)
    digests = [f"SELECT count(*), sum(hash(t)) FROM read_parquet({quoted(path)}) t" for path in (actual, expected)]
    found, right = duckdb_rows(" UNION ALL ".join(digests))
    actual.unlink()
    if found != right:
        sys.exit(f"{table} differs from {expected}")


class Job:
    """A running job, and what it has said."""

    def __init__(self, pipeline: Path, *flags: str) -> None:
        self.process = subprocess.Popen([BINARY, "run", pipeline, *flags], stderr=subprocess.PIPE, text=True)
        self.lines: list[str] = []
        self.heard_at: list[float] = []
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self) -> None:
        for line in self.process.stderr or []:
            self.heard_at.append(time.time())
            self.lines.append(line)

    def count(self, words: str) -> int:
        return sum(words in line for line in self.lines)

    def wait_for(self, words: str, count: int = 1) -> None:
        while self.count(words) < count:
            if self.process.poll() is not None or self.count("stopped"):
                sys.exit("".join(self.lines))
            time.sleep(0.001)

    def cpu_seconds(self) -> float:
        clock = (~self.process.pid << 3) | 2  # Linux's clock of another process's processor time
        return time.clock_gettime(clock)

    def status(self, field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[0])

    def mib(self, kind: str) -> float:
        return self.status(kind) / 1024


@contextmanager
def running(pipeline: Path, *flags: str) -> Iterator[Job]:
    job = Job(pipeline, *flags)
    try:
        yield job
    finally:
        job.process.terminate()
        job.process.wait()


def commits(table: Path) -> dict[str, dict[str, Any]]:
    """The positions of each write, by its completion time."""
    found = {}
    for path in sorted((table / ".hoodie/timeline").glob("*_*.deltacommit")):
        with path.open("rb") as file:
            commit: Any = next(fastavro.reader(file))
        found[path.stem.split("_")[1]] = json.loads(commit["extraMetadata"]["lakerace.progress"])["positions"]
    return found


def visible_at(table: Path, completed: str) -> float:
    (path,) = (table / ".hoodie/timeline").glob(f"*_{completed}.deltacommit")
    named = datetime.strptime(completed + "000", "%Y%m%d%H%M%S%f").replace(tzinfo=UTC).timestamp()
    return max(named, path.stat().st_ctime)


def pause_until(moment: float) -> None:
    time.sleep(max(0, moment - time.time()))


def main(benchmarks: dict[str, Callable[[Path, int], dict[str, object]]], manual: str, runs: int = 3) -> None:
    parser = argparse.ArgumentParser(description=manual, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="benchmark", default=list(benchmarks))
    parser.add_argument("--runs", type=int, default=runs)
    parser.add_argument("--folder", type=Path, default=HERE.parent / "target/bench")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(benchmarks):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    for name in arguments.names:
        print(
            json.dumps({"benchmark": name} | benchmarks[name](arguments.folder.resolve(), arguments.runs)), flush=True
        )


def free_addresses(count: int) -> list[str]:
    """On loopback, for the processes of a cluster."""
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return ["{}:{}".format(*server.getsockname()) for server in servers]
