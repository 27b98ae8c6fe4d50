"""Tables that Spark wrote, in versions 6, 8 and 9, read as Hudi reads them.

LAKERACE_REFERENCE names a folder whose `hudi-tables` has the zipped tables of apache/hudi-rs (crates/test/data).
"""

import os
import zipfile
from pathlib import Path

import pytest
from support import ordered, read, timeline

FOLDER = os.environ.get("LAKERACE_REFERENCE")
ARCHIVES = sorted(Path(FOLDER, "hudi-tables").glob("*.zip")) if FOLDER else []
pytestmark = pytest.mark.skipif(not FOLDER, reason="LAKERACE_REFERENCE is not set")


def test_all_tables_are_there():
    assert len(ARCHIVES) == 41


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.stem)
def table(request, tmp_path):
    zipfile.ZipFile(request.param).extractall(tmp_path)
    [properties] = tmp_path.glob("*/.hoodie/hoodie.properties")
    return properties.parents[1]


def test_snapshot_and_base_files(table, spark, hudi_rs):
    assert read(table) == hudi_rs.read(table)
    assert read(table) == spark.read(table)
    assert read(table, "--read-optimized") == hudi_rs.read(table, mode="read-optimized")


def test_each_past_snapshot_and_the_changes_between(table, spark):
    has_meta_columns = "populate.meta.fields=false" not in (table / ".hoodie/hoodie.properties").read_text()
    replica, since = [], "00000000000000000"
    for commit in [i for i in timeline(table) if i["action"].endswith("commit") and i["completed"]]:
        then = read(table, "--as-of", commit["instant"])
        assert then == spark.read(table, mode="time-travel", as_of=commit["instant"])
        if has_meta_columns:
            changes = read(table, "--meta", "--since", since, "--until", commit["completed"])
            # Spark's `insert` stores a key again, where other operations replace its row.
            if commit["operation"] != "insert" or commit["updates"]:
                replica = [row for row in replica if identity(row) not in map(identity, changes)]
            replica += [change for change in changes if change["_op"] == "upsert"]
            assert ordered({name: row[name] for name in row if not name.startswith("_")} for row in replica) == then
            since = commit["completed"]


def identity(row):
    return row["_hoodie_partition_path"], row["_hoodie_record_key"]
