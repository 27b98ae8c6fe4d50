#!/usr/bin/env python3
"""Write a workload of one shape, laid out as workload.py lays out `orders`.

    shapes.py {orders,sustained,wide,uuid,append} OUT [--scale 1]

orders     workload.py's log
sustained  ten times that, in files of a million events
wide       Debezium events of 100 string columns, with five changes to each key, in no partitions
uuid       Debezium events with random UUID keys over 1,000 partitions, with updates and deletes
append     plain JSON rows that are only inserted, in 8 partitions
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

LANES = 4
SUSTAINED_BATCH = 1_000_000


@dataclass(frozen=True)
class Shape:
    name: str
    events: int
    keys: int
    columns: dict[str, str]
    # The rows are only appended if it has none.
    key: str | None
    partition: str | None
    # The columns of version `v` of the key `id`, written at `at_ms`.
    row: str = ""
    is_delete: str = "false"
    # Which key the event `seq` changes.
    id_of: str = "draw(seq, 0, 'key') % $keys"

    def made_in(self, folder: Path) -> Path:
        if not (folder / self.name / "pipeline.yaml").exists():
            shutil.rmtree(folder / self.name, ignore_errors=True)
            # In a process of its own: a child's peak memory starts at its parent's.
            subprocess.run([sys.executable, __file__, self.name, folder / self.name], check=True)
        return folder / self.name

    def discard(self, output: Path) -> None:
        """Removes what a contender has written. Thousands of files are only moved to `discarded` beside it.

        Ext4 without a journal searches past each inode freed in the last minute, which would slow the next run.
        """
        if self is UUID and output.exists():
            output.with_name("discarded").mkdir(exist_ok=True)
            output.rename(tempfile.mkdtemp(dir=output.with_name("discarded")))
        shutil.rmtree(output, ignore_errors=True)

    def pipeline(self) -> dict[str, object]:
        source = {"type": "files", "path": "changes", "format": "debezium-json" if self.key else "json"}
        table = {"key": [self.key]} if self.key else {"operation": "insert"}
        partitions = {"partition_by": [self.partition]} if self.partition else {}
        return {
            "warehouse": "lake",
            "sources": {"changes": source | {"schema": self.columns}},
            "tables": {self.name: {"from": "changes", **table, **partitions}},
        }

    def scan(self, table: str) -> str:
        """A query that must decode every value."""
        small = {"string": "length({})", "bigint": "{} % 1000"}
        values = [small.get(kind, "{}").format(name) for name, kind in self.columns.items()]
        return "SELECT " + ", ".join(f"sum({value})" for value in values) + f" FROM {table}"


def wide_value(column: int) -> str:
    """A fifth of the columns change with each version."""
    drawn = f"draw(id, (v + {column % 5}) // 5, {column})"
    return [
        f"['red', 'green', 'blue', 'amber', 'violet', 'none'][1 + ({drawn} % 6)::INT]",
        f"'category ' || {drawn} % 1000",
        f"md5({drawn}::VARCHAR)[:12]",
        f"CASE WHEN {drawn} % 5 > 0 THEN 'item ' || {drawn} % 1000003 || ' in stock' END",
    ][column % 4]


ORDERS = Shape(
    "orders",
    events=4_000_000,
    keys=1_500_000,
    columns={"order_id": "bigint", "customer_id": "bigint", "product_id": "int", "quantity": "int"}
    | {"amount": "decimal(12,2)", "status": "string", "tracking": "string", "note": "string"}
    | {"updated_at": "bigint", "region": "string"},
    key="order_id",
    partition="region",
)
SUSTAINED = replace(ORDERS, name="sustained", events=40_000_000, keys=15_000_000)
WIDE = Shape(
    "wide",
    events=400_000,
    keys=80_000,
    columns={"id": "bigint"} | {f"text_{column:02}": "string" for column in range(100)},
    key="id",
    partition=None,
    row="id := id::BIGINT, " + ", ".join(f"text_{column:02} := {wide_value(column)}" for column in range(100)),
    id_of="row_number() OVER (ORDER BY draw(seq, 0, 'key'), seq) % $keys",
)
UUID = Shape(
    "uuid",
    events=2_000_000,
    keys=1_200_000,
    columns={"id": "string", "tenant": "int", "balance": "decimal(12,2)", "plan": "string", "updated_at": "bigint"},
    key="id",
    partition="tenant",
    row="""id := md5(id::VARCHAR)::UUID::VARCHAR, tenant := (draw(id, 0, 'tenant') % 1000)::INT,
        balance := ((draw(id, v, 'balance') % 500000)::DECIMAL(12,0) * 0.01)::DECIMAL(12,2),
        plan := ['free', 'team', 'business'][1 + (draw(id, v, 'plan') % 3)::INT], updated_at := at_ms""",
    is_delete="v % 2 = 0 AND draw(id, v, 'delete') % 10 = 0",
)
APPEND = Shape(
    "append",
    events=4_000_000,
    keys=4_000_000,
    columns={"click_id": "bigint", "user_id": "bigint", "session": "string", "url": "string", "device": "string"}
    | {"duration_ms": "int", "clicked_at": "bigint", "site": "string"},
    key=None,
    partition="site",
    row="""click_id := id::BIGINT, user_id := (draw(id, 0, 'user') % 200000)::BIGINT, session := md5(id::VARCHAR)[:16],
        url := '/products/' || draw(id, 0, 'product') % 50000 || '?from=search',
        device := ['phone', 'tablet', 'desktop'][1 + (draw(id, 0, 'device') % 3)::INT],
        duration_ms := (draw(id, 0, 'duration') % 60000)::INT, clicked_at := at_ms,
        site := 'site' || draw(id, 0, 'site') % 8""",
    id_of="seq",
)
SHAPES = {shape.name: shape for shape in (ORDERS, SUSTAINED, WIDE, UUID, APPEND)}

EVENTS = """
CREATE TABLE events AS
SELECT *, row_number() OVER by_key AS v, lag(at_ms) OVER by_key AS previous_ms
FROM (SELECT seq, 1760000000000 + seq AS at_ms, {id_of} AS id FROM range($events) AS t(seq))
WINDOW by_key AS (PARTITION BY id ORDER BY seq)
ORDER BY seq
"""


def write(shape: Shape, out: Path, scale: float) -> None:
    # Only here, so that the process that measures others stays small.
    import duckdb
    import workload

    events, keys = int(shape.events * scale), int(shape.keys * scale)
    if shape in (ORDERS, SUSTAINED):
        return workload.write(out, events, keys, LANES, seed=1, batch=SUSTAINED_BATCH * (shape is SUSTAINED))
    (out / "changes").mkdir(parents=True)
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    db.execute(f"SET enable_progress_bar = false; SET VARIABLE seed = 1; {workload.MACROS}")
    db.execute(f"CREATE OR REPLACE MACRO is_delete(id, v) AS v > 0 AND {shape.is_delete}")
    db.execute(f"CREATE OR REPLACE MACRO row_of(id, v, at_ms) AS struct_pack({shape.row})")
    db.execute(EVENTS.format(id_of=shape.id_of).replace("$keys", str(keys)), {"events": events})
    rows = "SELECT unnest(row_of(id, v, at_ms)) FROM events WHERE id % $lanes = $lane"
    for lane in range(LANES):
        values = {"lanes": LANES, "lane": lane, "target": str(out / f"changes/lane-{lane}.jsonl")}
        values |= {"first": 0, "last": events} if shape.key else {}
        db.execute(f"COPY ({workload.LANE if shape.key else rows}) TO $target (FORMAT json)", values)
    last = "SELECT id, max(v) AS v, max(at_ms) AS at_ms FROM events GROUP BY id"
    expected = db.sql(f"SELECT unnest(row_of(id, v, at_ms)) FROM ({last}) WHERE NOT is_delete(id, v)")
    expected.write_parquet(str(out / "expected.parquet"))
    (out / "pipeline.yaml").write_text(json.dumps(shape.pipeline()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scale", type=float, default=1)
    arguments = parser.parse_args()
    write(SHAPES[arguments.shape], arguments.out, arguments.scale)
