"""Real servers on loopback, and jobs that run beside a test."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import engines
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import BINARY, ENVIRONMENT, lakerace, ordered, read, wait_for, writes

ARE_OLDEST = bool(os.environ.get("LAKERACE_OLDEST_SERVERS"))
needs_newest = pytest.mark.skipif(ARE_OLDEST, reason="it uses what the oldest servers do not have")


class Server:
    """One server of servers.py or engines.py, with what that prints as `facts`. Tests fail if it cannot start."""

    def __init__(self, name, *flags):
        self.name, self.folder = name, tempfile.mkdtemp(prefix=f"lakerace-{name}-")
        self.start(*flags)

    @property
    def script(self):
        name = "engines.py" if self.name in engines.SERVERS else "servers.py"
        return [sys.executable, str(Path(__file__).with_name(name))]

    def start(self, *flags):
        done = subprocess.run([*self.script, "start", self.name, self.folder, *flags], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        self.facts = json.loads(done.stdout)

    def stop(self, kill=False):
        subprocess.run([*self.script, "stop", self.folder, *["--kill"] * kill], check=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(kill=True)
        shutil.rmtree(self.folder)


class Job:
    """A pipeline of one source, named `db`. Leaving a `with` block kills it."""

    def __init__(self, folder, source, tables=None, **top):
        self.folder, self.file, self.process = folder, folder / "pipeline.yaml", None
        self.environment = ENVIRONMENT
        self.pipeline = {"warehouse": "lake", "checkpoint": {"interval": "200ms"}} | top
        self.pipeline |= {"sources": {"db": source}, "tables": tables or {"{table}": {"from": "db"}}}
        self.source, self.tables = source, self.pipeline["tables"]

    def command(self, name, *flags, status=0):
        """Runs a command on the pipeline as `source` and `tables` now have it, and returns what it said."""
        self.file.write_text(json.dumps(self.pipeline))
        return lakerace(name, self.file, *flags, status=status, environment=self.environment).stderr

    def once(self, *flags, status=0):
        return self.command("run", "--once", *flags, status=status)

    def start(self, *flags):
        self.file.write_text(json.dumps(self.pipeline))
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen([BINARY, "run", self.file, *flags], stderr=log, env=self.environment)
        return self

    def serve(self, *flags):
        """Starts it with `--http`, at `url`."""
        (self.folder / "log").unlink(missing_ok=True)
        self.start("--http=0", *flags).wait_for(lambda: re.search(r"http://\S+\n", self.log()))
        self.url = re.search(r"http://\S+", self.log())[0]
        return self

    def get(self, path):
        try:
            answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + path, timeout=60)
        except urllib.error.HTTPError as refusal:
            answer = refusal
        with answer:
            return answer.status, answer.read().decode()

    def metrics(self):
        """As Prometheus's own parser reads them."""
        return [
            sample for family in text_string_to_metric_families(self.get("metrics")[1]) for sample in family.samples
        ]

    def metric(self, name, **labels):
        found = (
            one for one in self.metrics() if one.name == f"lakerace_{name}" and labels.items() <= one.labels.items()
        )
        return next((one.value for one in found), None)

    def log(self):
        return (self.folder / "log").read_text()

    def stop(self, status=0):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(timeout=120) == status, self.log()

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def paused(self):
        """Its tables stay as they are meanwhile."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def table(self, name):
        return self.folder / self.pipeline["warehouse"] / name

    def rows(self, name):
        return read(self.table(name)) if (self.table(name) / ".hoodie/hoodie.properties").exists() else None

    def wait_for(self, condition):
        """Fails at once if the running job ends."""

        def holds():
            assert self.process.poll() is None, self.log()
            return condition()

        try:
            wait_for(holds)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log()[-4000:]}") from None

    def wait_for_commits(self, name, count):
        """Those after the last that is there now. Their number in all tells nothing, as the archiver takes some."""
        last = max((write["completed"] for write in writes(self.table(name))), default="")
        self.wait_for(lambda: sum(write["completed"] > last for write in writes(self.table(name))) >= count)

    def wait_for_rows(self, name, expected):
        self.wait_for(lambda: self.rows(name) == ordered(expected))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.kill()
