#!/usr/bin/env python3
"""Write the `orders` log as Debezium's Avro, with the framing of a schema registry.

    avro_log.py WORKLOAD

Each lane gives a file in WORKLOAD/avro, in which every message follows its length in four bytes.
"""

import decimal
import io
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import fastavro
from shapes import ORDERS

TYPES: dict[str, object] = {"bigint": "long", "int": "int", "string": "string"}
TYPES["decimal(12,2)"] = {"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 2}
SOURCE = dict.fromkeys(["version", "connector", "name"], "string") | {"ts_ms": "long"}
SOURCE |= dict.fromkeys(["snapshot", "db", "table"], "string") | {"server_id": "long"}
SOURCE |= {"gtid": "string", "file": "string", "pos": "long", "row": "int"}


def record(name: str, types: dict[str, object]) -> dict[str, object]:
    fields = [{"name": field, "type": ["null", kind]} for field, kind in types.items()]
    return {"type": "record", "name": name, "fields": fields}


ROW = record("Value", {name: TYPES[kind] for name, kind in ORDERS.columns.items()})
EVENT = {"before": ROW, "after": "Value", "source": record("Source", {**SOURCE}), "op": "string", "ts_ms": "long"}
SCHEMA = record("Envelope", {**EVENT})
# That of the first schema in a new registry.
HEADER = b"\0" + (1).to_bytes(4)


def convert(lane: Path, target: Path) -> None:
    schema = fastavro.parse_schema(SCHEMA)
    with lane.open("rb") as lines, target.open("wb") as out:
        for event in map(json.loads, lines):
            for row in filter(None, (event["before"], event["after"])):
                row["amount"] = decimal.Decimal(str(row["amount"]))
            datum = io.BytesIO()
            fastavro.schemaless_writer(datum, schema, event)
            out.write((len(HEADER) + datum.tell()).to_bytes(4) + HEADER + datum.getvalue())


if __name__ == "__main__":
    workload = Path(sys.argv[1])
    (unfinished := workload / "avro-unfinished").mkdir(exist_ok=True)
    lanes = sorted((workload / "changes").iterdir())
    with ProcessPoolExecutor() as pool:
        list(pool.map(convert, lanes, [unfinished / lane.stem for lane in lanes]))
    unfinished.rename(workload / "avro")
