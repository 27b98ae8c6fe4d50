"""A writer on HDFS is stopped at each step of a commit and a compaction, and another takes over."""

import json
import re
import signal
import threading
from urllib.parse import urlsplit

import pytest
from cable import Cable
from live import Job
from support import ordered
from test_fencing import SOURCE, TABLE

# Each step of a commit and a compaction renames a file into the table.
STEPS = {
    "request": rb"\d\.deltacommit\.requested",
    "log": rb"\.log\.1",
    "deletes": rb"/deletes/",
    "commit": rb"_\d{17}\.deltacommit",
    "plan": rb"\d\.compaction\.requested",
    "base": rb"_\d{17}\.parquet",
    "compacted": rb"_\d{17}\.commit",
}


class RenameGate(Cable):
    """Stands before the name node. It stops the job at one rename, which is held until `may_land` is set."""

    def __init__(self, hdfs):
        self.job, self.step = None, None
        self.is_holding, self.may_land = threading.Event(), threading.Event()
        name_node = urlsplit(hdfs.url).netloc
        super().__init__(name_node)
        self.url = hdfs.url.replace(name_node, self.address)

    def admit_request(self, data):
        if self.step and not self.is_holding.is_set() and b"rename2" in data and re.search(self.step, data):
            self.job.process.send_signal(signal.SIGSTOP)
            self.is_holding.set()
            self.may_land.wait(120)


@pytest.mark.parametrize("fate", ["woken", "killed"])
@pytest.mark.parametrize("step", STEPS)
def test_a_writer_that_is_taken_over_harms_nothing(tmp_path, hdfs, step, fate):
    gate, rows = RenameGate(hdfs), {}

    def job(name, url):
        (tmp_path / name).mkdir()
        return Job(tmp_path / name, SOURCE, {"t": TABLE}, warehouse=url, runtime={"lease": "1s", "workers": 1})

    def write(*records):
        with (tmp_path / "in").open("a") as file:
            file.write("".join(json.dumps(record) + "\n" for record in records))
        rows.update({record["id"]: None if record.get("gone") else record for record in records})

    first, second = job("first", gate.url), job("second", hdfs.url)
    write({"id": 1, "v": 0}, {"id": 2, "v": 0}, {"id": 3, "v": 0})
    with first.start():
        first.wait_for(lambda: "committed" in first.log())
        gate.job, gate.step = first, STEPS[step]
        write({"id": 1, "v": 1}, {"id": 2, "v": 1, "gone": True}, {"id": 4, "v": 1})
        assert gate.is_holding.wait(60), first.log()
        if fate == "killed":
            gate.may_land.set()
            first.kill()
        # These undo what the stopped writer has written, so that any of it would show.
        write({"id": 4, "v": 2, "gone": True}, {"id": 2, "v": 2})
        second.once()
        instants = hdfs.timeline("t")
        if fate == "woken":
            gate.may_land.set()
            first.process.send_signal(signal.SIGCONT)
            assert first.process.wait(60) == 1 and "another process has taken over" in first.log()
    assert hdfs.timeline("t") == instants and all(instant["state"] == "completed" for instant in instants)
    assert hdfs.read("t") == ordered(filter(None, rows.values()))
