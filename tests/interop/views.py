"""A table's Iceberg view, as DuckDB, pyiceberg and polars read it without a catalog."""

import functools
import json
import os
import tempfile

import duckdb
import polars as pl
import pyarrow.parquet as pq
from duckdb_extensions import import_extension
from pyiceberg.table import StaticTable
from support import lakerace, ordered

os.environ["POLARS_ICEBERG_PLANNER"] = "pyiceberg"
PUBLISH = [{"format": "iceberg", "interval": "50ms"}]


@functools.cache
def database():
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in ("avro", "iceberg"):
        import_extension(name, con=connection)
        connection.load_extension(name)
    connection.execute("SET TimeZone = 'UTC'")
    return connection


def rows_of(table):
    return ordered(table.to_pylist())


class View:
    def __init__(self, table):
        self.table, self.folder = table, table / ".hoodie/iceberg"

    def metadata_file(self):
        return self.folder / f"metadata/v{(self.folder / 'metadata/version-hint.text').read_text()}.metadata.json"

    def snapshots(self):
        """Oldest first. There are none before the first publication."""
        try:
            return json.loads(self.metadata_file().read_text())["snapshots"]
        except FileNotFoundError:
            return []

    def files(self):
        return [path for path in self.folder.rglob("*") if path.is_file()]

    def duckdb(self, snapshot=None, where="true"):
        options = f", snapshot_from_id = {snapshot['snapshot-id']}" if snapshot else ""
        query = f"SELECT * FROM iceberg_scan(?{options}) WHERE {where}"
        return rows_of(database().execute(query, [str(self.folder)]).to_arrow_table())

    def scan(self, snapshot=None, **options):
        table = StaticTable.from_metadata(str(self.metadata_file()))
        return table.scan(snapshot_id=snapshot and snapshot["snapshot-id"], **options)

    def pyiceberg(self, snapshot=None, **options):
        return rows_of(self.scan(snapshot, **options).to_arrow())

    def polars(self, where=True):
        return rows_of(pl.scan_iceberg(str(self.metadata_file())).filter(where).collect().to_arrow())

    def hudi(self, snapshot):
        """Hudi shows the past in today's columns, and Iceberg in those of that time."""
        with tempfile.TemporaryDirectory() as folder:
            lakerace("read", self.table, "--as-of", snapshot["summary"]["hudi.instant"], f"--output={folder}/t.parquet")
            rows = pq.read_table(f"{folder}/t.parquet")
        columns = self.scan(snapshot).projection().as_arrow()
        assert all(added.null_count == len(rows) for added in rows.drop_columns(columns.names).columns)
        return rows_of(rows.select(columns.names).cast(columns))

    def assert_equals_hudi(self, snapshot):
        expected = self.hudi(snapshot)
        assert self.duckdb(snapshot) == expected, f"DuckDB: {self.table.name}: {snapshot}"
        assert self.pyiceberg(snapshot) == expected, f"pyiceberg: {self.table.name}: {snapshot}"

    def assert_holds(self, expected):
        assert self.duckdb() == expected, "DuckDB"
        assert self.pyiceberg() == expected, "pyiceberg"
        assert self.polars() == expected, "polars"
