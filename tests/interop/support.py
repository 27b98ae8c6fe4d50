"""Runs lakerace and the independent readers, and brings their rows to one form."""

import datetime
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("LAKERACE_BINARY", str(ROOT / "target/debug/lakerace"))
# Spark runs in UTC, and a table that it creates names its instants in local time.
ENVIRONMENT = os.environ | {"TZ": "UTC"}
TYPES = ["merge_on_read", "copy_on_write"]


def plain(value):
    """A value without the differences that do not change its meaning."""
    if isinstance(value, datetime.datetime):
        return value.replace(tzinfo=None)
    if isinstance(value, datetime.time):
        return ((value.hour * 60 + value.minute) * 60 + value.second) * 10**6 + value.microsecond
    if isinstance(value, float):
        return repr(value)
    if isinstance(value, dict):
        return {name: plain(inner) for name, inner in sorted(value.items())}
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return sorted((key, plain(inner)) for key, inner in value)
    return [plain(inner) for inner in value] if isinstance(value, list) else value


def ordered(rows):
    return sorted(map(plain, rows), key=repr)


def rows_in(path):
    return ordered(pq.read_table(path).to_pylist())


def lakerace(*arguments, status=0, environment=ENVIRONMENT):
    done = subprocess.run([BINARY, *map(str, arguments)], capture_output=True, text=True, env=environment, timeout=300)
    assert status in (None, done.returncode), done.stderr
    return done


def load_starter(folder, *arguments, **variables):
    """Runs the pipeline that `init` writes, and returns its text."""
    lakerace("init", *arguments, "-o", folder / "starter.yaml")
    lakerace("run", folder / "starter.yaml", "--once", environment=ENVIRONMENT | variables)
    return (folder / "starter.yaml").read_text()


def output_of(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        lakerace(*arguments, "--output", f"{folder}/rows.parquet")
        return rows_in(f"{folder}/rows.parquet")


def read(table, *flags):
    return output_of("read", table, *flags)


def timeline(table, *flags):
    return [json.loads(line) for line in lakerace("timeline", table, "--format", "jsonl", *flags).stdout.splitlines()]


def writes(table):
    return [i for i in timeline(table) if i["action"] in ("commit", "deltacommit") and i["completed"]]


def wait_for(condition):
    """Rests as long as each look took, so that looking leaves the processor to what is waited for."""
    deadline = time.monotonic() + 120
    while (began := time.monotonic()) and not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(min(max(time.monotonic() - began, 0.05), 0.5))


class Pipeline:
    """One table `t`, fed by JSON files. A record with `gone: true` is a delete."""

    def __init__(self, folder, schema, **table):
        self.folder, self.schema, self.files, self.top = folder, schema, 0, {"warehouse": "lake"}
        self.settings = {"from": "rows", "key": ["id"], "delete_when": "gone", "columns": {"gone": None}} | table
        self.table = Path(table.get("path", folder / "lake/t"))
        (folder / "rows").mkdir()

    def run(self, *records, status=0, **more):
        self.files += 1
        (self.folder / f"rows/{self.files:04}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
        return lakerace("run", self.write(**more), "--once", status=status)

    def write(self, **more):
        """Returns the pipeline's file, in which the table has `more` settings."""
        source = {"type": "files", "path": "rows", "format": "json", "schema": self.schema | {"gone": "boolean"}}
        table = {key: value for key, value in (self.settings | more).items() if value is not None}
        file = self.folder / "pipeline.yaml"
        file.write_text(json.dumps(self.top | {"sources": {"rows": source}, "tables": {"t": table}}))
        return file


class Reader:
    """One process of readers.py."""

    def __init__(self, *arguments):
        self.name = " ".join(arguments)
        command = [sys.executable, str(Path(__file__).with_name("readers.py")), *arguments]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], 300)[0], f"{self.name} does not answer"
        reply = json.loads(self.process.stdout.readline())
        assert "error" not in reply, f"{self.name}: {reply['error']}"

    def rows(self, **request):
        with tempfile.TemporaryDirectory() as folder:
            self.ask(output=f"{folder}/rows.parquet", **request)
            return rows_in(f"{folder}/rows.parquet")

    def read(self, table, **request):
        return self.rows(table=str(table), **request)

    def sql(self, *statements):
        for statement in statements:
            self.ask(sql=statement)

    def close(self):
        self.process.communicate(timeout=60)
