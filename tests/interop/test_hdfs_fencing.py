"""A writer on HDFS is stopped at each step of a commit and a compaction, and another takes over."""

import itertools
import json
import signal
import threading
from urllib.parse import urlsplit

import pytest
from cable import Cable
from live import Job
from support import ordered
from test_fencing import SOURCE, TABLE

# A commit and a compaction rename this many files into the table, or out of it.
STEPS = 9


class RenameGate(Cable):
    """Stands before the name node. It stops the job at one rename, which is held until `may_land` is set."""

    def __init__(self, hdfs):
        self.job, self.step, self.steps = None, None, itertools.count()
        self.is_holding, self.may_land = threading.Event(), threading.Event()
        name_node = urlsplit(hdfs.url).netloc
        super().__init__(name_node)
        self.url = hdfs.url.replace(name_node, self.address)

    def admit_request(self, data):
        if self.step is not None and b"rename2" in data and next(self.steps) == self.step:
            self.job.process.send_signal(signal.SIGSTOP)
            self.request = data
            self.is_holding.set()
            self.may_land.wait(120)


def take_over(folder, hdfs, step, fate):
    """Returns the request that was held."""
    gate, rows = RenameGate(hdfs), {}

    def job(name, url):
        (folder / name).mkdir(parents=True)
        return Job(folder / name, SOURCE, {"t": TABLE}, warehouse=url, runtime={"lease": "1s", "workers": 1})

    def write(*records):
        with (folder / "in").open("a") as file:
            file.write("".join(json.dumps(record) + "\n" for record in records))
        rows.update({record["id"]: None if record.get("gone") else record for record in records})

    first, second = job("first", gate.url), job("second", hdfs.url)
    write({"id": 1, "v": 0}, {"id": 2, "v": 0}, {"id": 3, "v": 0})
    with first.start():
        first.wait_for(lambda: "committed" in first.log())
        gate.job, gate.step = first, step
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
    return gate.request


@pytest.mark.parametrize("fate", ["woken", "killed"])
def test_a_writer_that_is_taken_over_harms_nothing(tmp_path, hdfs, fate):
    url, requests = hdfs.url, b""
    for step in range(STEPS):
        hdfs.url = f"{url}/{step}"
        requests += take_over(tmp_path / str(step), hdfs, step, fate)
    kinds = [b".deltacommit.requested", b".log.1", b"/deletes/", b".compaction.requested", b".parquet", b".commit"]
    assert [kind for kind in kinds if kind not in requests] == []
