"""A folder of its own for each test, on a real object store or HDFS. Every client is given an endpoint and keys."""

import itertools
import json
import tempfile

import pyarrow.fs
import pytest
from live import Server
from relay import Relay
from support import ENVIRONMENT, lakerace, rows_in

NUMBERS = itertools.count()


class Bucket:
    def __init__(self, server):
        self.options, self.url = server.facts.get("storage", {}), f"{server.facts['url']}/test-{next(NUMBERS)}"
        self.environment = ENVIRONMENT | {name.upper(): value for name, value in self.options.items()}

    def settings(self, relay=None, **runtime):
        """The top of a pipeline whose warehouse is here."""
        options = self.options | ({"aws_endpoint": relay.endpoint} if relay else {})
        return {"warehouse": self.url, "storage": options, "runtime": runtime}

    def command(self, *arguments, status=0):
        return lakerace(*arguments, status=status, environment=self.environment)

    def output_of(self, *arguments):
        with tempfile.TemporaryDirectory() as folder:
            self.command(*arguments, "--output", f"{folder}/rows.parquet")
            return rows_in(f"{folder}/rows.parquet")

    def read(self, table, *flags):
        return self.output_of("read", f"{self.url}/{table}", *flags)

    def timeline(self, table, *flags):
        lines = self.command("timeline", f"{self.url}/{table}", "--format=jsonl", *flags).stdout.splitlines()
        return [json.loads(line) for line in lines]

    def assert_holds(self, table, expected, hudi_rs):
        assert self.read(table) == expected, f"lakerace: {table}"
        assert hudi_rs.read(f"{self.url}/{table}", options=self.options) == expected, f"hudi-rs: {table}"

    def files(self):
        names = {"endpoint_override": "endpoint", "access_key": "access_key_id", "secret_key": "secret_access_key"}
        return pyarrow.fs.S3FileSystem(
            region="us-east-1", **{to: self.options[f"aws_{of}"] for to, of in names.items()}
        )

    def put(self, name, content):
        with self.files().open_output_stream(f"{self.url.removeprefix('s3://')}/{name}", compression=None) as file:
            file.write(content)


@pytest.fixture(scope="module")
def s3_server():
    with Server("s3") as server:
        yield server


@pytest.fixture
def s3(s3_server):
    return Bucket(s3_server)


@pytest.fixture
def relay(s3):
    with Relay(s3.options["aws_endpoint"]) as relay:
        yield relay


@pytest.fixture(scope="module")
def hdfs_server():
    with Server("hdfs", "--set=dfs.namenode.file.close.num-committed-allowed=1") as server:
        yield server


@pytest.fixture
def hdfs(hdfs_server):
    return Bucket(hdfs_server)


@pytest.fixture(params=["s3", "hdfs"])
def store(request, s3_server, hdfs_server):
    return Bucket(s3_server if request.param == "s3" else hdfs_server)
