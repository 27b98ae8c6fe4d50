"""Several processes of one pipeline, on loopback."""

import contextlib
import re
import time

from cable import address, listener
from live import Job

SECRET = "a secret of the tests"


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        return [address(stack.enter_context(listener())) for _ in range(count)]


class Cluster(contextlib.ExitStack):
    """`make_job` gives the job of each process, from its folder and the pipeline's top keys."""

    def __init__(self, folder, size, make_job, **top):
        super().__init__()
        self.hosts, settings = free_addresses(size), top | {"runtime": {"lease": "2s", "workers": 2, "secret": SECRET}}
        self.jobs = []
        for at in range(size):
            (own := folder / f"{size}-{at}").mkdir(exist_ok=True)
            (own / "log").unlink(missing_ok=True)
            self.jobs.append(self.enter_context(make_job(own, **settings)))

    @classmethod
    def of(cls, folder, size, source, tables, **top):
        """With one source, and its tables in `lake` within the folder."""
        top["warehouse"] = str(folder / "lake")
        return cls(folder, size, lambda own, **settings: Job(own, source, tables, **settings), **top)

    def start(self, at, *flags, hosts=None):
        return self.jobs[at].start(f"--hosts={','.join(hosts or self.hosts)}", f"--process={at}", *flags)

    def start_all(self, *flags):
        """Returns the first process."""
        for at in range(len(self.jobs)):
            self.start(at, *flags)
        return self.jobs[0]

    def run_once(self, status):
        self.start_all("--once")
        self.assert_all_end(status)

    def stop(self, status=0):
        self.jobs[0].process.terminate()
        self.assert_all_end(status)

    def rows(self, name):
        return self.jobs[0].rows(name)

    def logs(self):
        return "\n".join(job.log()[-1500:] for job in self.jobs)

    def assert_all_end(self, status, within=120):
        deadline = time.monotonic() + within
        for job in self.jobs:
            assert job.process.wait(deadline - time.monotonic()) == status, self.logs()
            assert "panicked" not in job.log(), job.log()

    def decoded_by(self, at):
        """How many records that process has decoded for the others in its last run."""
        return int(re.findall(r"it has decoded (\d+) records", self.jobs[at].log())[-1])
