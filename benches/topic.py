"""The benchmark of run.py that reads `orders` from Kafka. The broker and the schema registry share the machine."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import urllib.request
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import cluster
from avro_log import SCHEMA
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from harness import BINARY, HERE, SERVERS, Figures, check_table, in_turn, lakerace, measure, running, warm
from running_job import idle_percent
from shapes import LANES, ORDERS


def json_messages(lane: Path) -> Iterator[bytes]:
    with lane.open("rb") as lines:
        yield from (line[:-1] for line in lines)


def avro_messages(lane: Path) -> Iterator[bytes]:
    with lane.open("rb") as file:
        while length := file.read(4):
            yield file.read(int.from_bytes(length))


def fill(brokers: str, topic: str, lanes: Iterable[Iterable[bytes]]) -> None:
    """Each lane is a partition."""
    admin = AdminClient({"bootstrap.servers": brokers})
    admin.create_topics([NewTopic(topic, LANES)])[topic].result()
    settings = {"enable.idempotence": True, "linger.ms": 20, "queue.buffering.max.kbytes": 32768}
    producer = Producer({"bootstrap.servers": brokers, **settings})
    for partition, lane in enumerate(lanes):
        for number, message in enumerate(lane):
            producer.produce(topic, message, partition=partition)
            if number % 20_000 == 0:
                producer.flush()
    producer.flush()
    os.sync()


def register(registry: str) -> None:
    body, kind = json.dumps({"schema": json.dumps(SCHEMA)}), {"Content-Type": "application/vnd.schemaregistry.v1+json"}
    urllib.request.urlopen(urllib.request.Request(f"{registry}/subjects/avro-value/versions", body.encode(), kind))


@contextlib.contextmanager
def server(name: str, folder: Path) -> Iterator[dict[str, str]]:
    measure(*SERVERS, "install", name)
    facts = json.loads(measure(*SERVERS, "start", name, folder)[0])
    try:
        yield facts
    finally:
        measure(*SERVERS, "stop", folder)


def rated(figures: Figures) -> Figures:
    return figures | {"events_per_s": ORDERS.events / figures["seconds"]}


def load(pipeline: Path, logs: Iterable[Path], expected: Path, processes: int = 1) -> Figures:
    shutil.rmtree(pipeline.with_name("lake"), ignore_errors=True)
    for log in logs:
        warm(log)
    figures = (
        cluster.load(pipeline, processes, ORDERS.events) if processes > 1 else lakerace("run", pipeline, "--once")[1]
    )
    check_table(pipeline.with_name("lake") / "orders", expected)
    return rated(figures)


def kafka(folder: Path, runs: int) -> dict[str, object]:
    source = ORDERS.made_in(folder)
    if not (source / "avro").exists():
        measure(sys.executable, HERE / "avro_log.py", source)
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        brokers = stack.enter_context(server("kafka", home / "broker"))["brokers"]
        registry = stack.enter_context(server("registry", home / "registry"))["url"]
        register(registry)
        fill(brokers, "json", map(json_messages, sorted((source / "changes").iterdir())))
        fill(brokers, "avro", map(avro_messages, sorted((source / "avro").iterdir())))
        table = {"from": "changes", "key": ["order_id"], "ordering": "updated_at", "partition_by": ["region"]}
        for topic, more in {"json": {}, "avro": {"schema_registry": registry}}.items():
            changes = {"type": "kafka", "brokers": brokers, "topic": topic, "format": f"debezium-{topic}", **more}
            sources = {"changes": changes | {"schema": ORDERS.columns}}
            pipeline = {"name": topic, "warehouse": "lake", "sources": sources, "tables": {"orders": table}}
            (home / f"{topic}.yaml").write_text(json.dumps(pipeline))

        def bare() -> Figures:
            warm(home / "broker")
            return rated(measure(Path(BINARY).parent / "examples/consumer", brokers, "json", str(ORDERS.events))[1])

        checked = partial(load, expected=source / "expected.parquet")
        results = in_turn(
            runs,
            {
                "consumer": bare,
                "files": partial(checked, source / "pipeline.yaml", [source / "changes"]),
                "avro": partial(checked, home / "avro.yaml", [home / "broker"]),
                "json": partial(checked, home / "json.yaml", [home / "broker"]),
                "json, two processes": partial(checked, home / "json.yaml", [home / "broker"], processes=2),
            },
        )
        with running(home / "json.yaml") as job:
            idle = idle_percent(job)
    limit = min(results[name]["events_per_s"] for name in ("consumer", "files"))
    ratios = {name: round(results[name]["events_per_s"] / limit, 2) for name in ("json", "avro")}
    return {**results, "ratios": ratios, "idle_percent": round(idle, 2)}
