"""A folder of input files, and the pipeline that loads it."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
from support import lakerace


class Load:
    """The source `src` reads the folder `in`, and feeds the table `t`, which keeps every row."""

    def __init__(self, folder, **source):
        self.folder, self.file, self.table = folder, folder / "p.yaml", folder / "lake/t"
        self.input = folder / "in"
        self.input.mkdir(parents=True)
        self.define(**source)

    def define(self, **source):
        sources = {"src": {"type": "files", "path": "in"} | source}
        tables = {"t": {"from": "src", "operation": "insert"}}
        pipeline = {"warehouse": "lake", "runtime": {"workers": 1}, "sources": sources, "tables": tables}
        self.file.write_text(json.dumps(pipeline))

    def path(self, name):
        (self.input / name).parent.mkdir(parents=True, exist_ok=True)
        return self.input / name

    def put(self, name, content):
        self.path(name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def put_parquet(self, name, columns, metadata=None, **options):
        pq.write_table(pa.table(columns, metadata=metadata), self.path(name), **options)

    def run(self, *flags, status=0):
        return lakerace("run", self.file, "--once", *flags, status=status).stderr

    def init(self, *flags):
        """Replaces the pipeline by that of `init`, and returns its text."""
        self.file.unlink()
        lakerace("init", self.input, "-o", self.file, *flags)
        self.table = self.folder / "lake/in"
        return self.file.read_text()

    def rows(self, *columns):
        """As JSON has them, sorted."""
        lines = lakerace("read", self.table, "--format=jsonl").stdout.splitlines()
        return sorted((tuple(json.loads(line)[name] for name in columns) for line in lines), key=repr)
