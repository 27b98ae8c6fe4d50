"""The `kafka` source on a real broker."""

import datetime
import json
import os
import threading
import time
from pathlib import Path

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AclBinding, AclOperation, AclPermissionType, ResourcePatternType, ResourceType
from live import Job
from support import ENVIRONMENT, ROOT, lakerace, load_starter, ordered, read, wait_for
from topics import Broker

IDS = {"format": "json", "schema": {"id": "int"}}
APPEND = {"t": {"from": "db", "operation": "insert"}}


@pytest.fixture(scope="module")
def broker():
    with Broker() as server:
        yield server


def ids(*numbers):
    return [{"id": number} for number in numbers]


def change(table, op, row):
    fields = [{"field": name, "type": "int32" if name == "id" else "string"} for name in row]
    schema = {"type": "struct", "fields": [{"field": "after", "type": "struct", "fields": fields}]}
    source = {"connector": "postgresql", "db": "shop", "schema": "public", "table": table}
    return {"schema": schema, "payload": {"before" if op == "d" else "after": row, "source": source, "op": op}}


def test_partitions_and_topics_that_appear_are_read_from_their_start(broker, tmp_path):
    topic = broker.create()
    broker.send(topic, *ids(1))
    with Job(tmp_path, broker.source(f"{topic}*", start="latest", **IDS), APPEND, checkpoint={"interval": "1h"}) as job:
        job.start().wait_for((tmp_path / "lake/.lakerace/pipeline/db/start.json").exists)
        job.kill()
        broker.send(topic, *ids(2))
        job.start("--set=checkpoint.interval=200ms").wait_for_rows("t", ids(2))
        broker.grow(topic, 2)
        broker.send(topic, *ids(3, 4), partition=1)
        broker.send(broker.create(f"{topic}-more"), *ids(5))
        job.wait_for_rows("t", ids(2, 3, 4, 5))
        job.wait_for(lambda: broker.reported("lakerace.pipeline.db", topic) == {0: 2, 1: 2})
        job.stop()


def test_a_time_to_start_at_and_columns_about_the_message(broker, tmp_path):
    topic, now = broker.create(partitions=2), int(time.time())
    broker.send(topic, "1;early", timestamp=(now - 20) * 1000)
    broker.send(topic, "0;early", partition=1, timestamp=(now - 20) * 1000)
    broker.send(topic, '2;"a;b"\r\n', key=b"k\xff", timestamp=now * 1000)
    start = datetime.datetime.fromtimestamp(now - 10, datetime.UTC)
    metadata = {name: name for name in ("key", "key_bytes", "topic", "partition", "offset", "time")}
    source = broker.source([topic], format="csv", csv={"delimiter": ";"}, schema={"id": "int", "name": "string"})
    job = Job(tmp_path, source | {"start": start.isoformat(), "metadata": metadata}, APPEND)
    job.once()
    about = {"key": "k\\xff", "key_bytes": b"k\xff", "topic": topic, "partition": 0, "offset": 1}
    assert job.rows("t") == ordered([{"id": 2, "name": "a;b", "time": start + datetime.timedelta(seconds=10)} | about])
    assert broker.reported("lakerace.pipeline.db", topic) == {0: 2, 1: 1}


def test_source_tells_of_each_message_and_gives_versions_their_times(broker, tmp_path):
    topic, now = broker.create(partitions=2), int(time.time())
    broker.send(topic, {"id": 1}, key="k", partition=1, timestamp=now * 1000, headers=[("by", b"web"), ("no", None)])
    broker.send(topic, {"id": 1}, key="k", partition=1, timestamp=(now + 5) * 1000)
    columns = {name: f"_source.{name}" for name in ("topic", "partition", "offset", "key")}
    table = {"from": "db", "key": ["id"], "history": True, "columns": columns | {"by": "_source.headers['by']"}}
    job = Job(tmp_path, broker.source(topic, **IDS), {"t": table})
    job.once()
    first, second = (datetime.datetime.fromtimestamp(at, datetime.UTC) for at in (now, now + 5))
    row = {"id": 1, "topic": topic, "partition": 1, "key": "k"}
    closed = row | {"offset": 0, "by": "web", "_valid_from": first, "_valid_to": second}
    assert job.rows("t") == ordered([closed, row | {"offset": 1, "by": None, "_valid_from": second, "_valid_to": None}])


def test_only_committed_transactions_are_read_and_once_ends(broker, tmp_path):
    topics = [broker.create(), broker.create()]
    producer = Producer(broker.config | {"transactional.id": topics[0]})
    job = Job(tmp_path, broker.source(topics, **IDS), APPEND)
    producer.init_transactions()

    def begin(number):
        producer.begin_transaction()
        for topic in topics:
            producer.produce(topic, json.dumps({"id": number}))
        producer.flush()

    for number, end in enumerate([producer.commit_transaction, producer.abort_transaction, lambda: None]):
        begin(number)
        end()
    job.once()
    assert job.rows("t") == ids(0, 0)
    # Retention that removes only markers and aborted messages leaves no gap.
    broker.remove_before(topics[0], 4)
    producer.commit_transaction()
    wait_for(lambda: job.once() and job.rows("t") == ids(0, 0, 2, 2))


def test_a_retention_gap_stops_until_skipping_is_chosen(broker, tmp_path):
    topic = broker.create()
    job = Job(tmp_path, broker.source(topic, **IDS), dict(APPEND))
    broker.send(topic, *ids(0, 1))
    job.once()
    broker.send(topic, *ids(2, 3, 4))
    broker.remove_before(topic, 4)
    said = job.once(status=1)
    assert f"offsets 2 to 3 of {topic}, partition 0" in said and "on_gap: skip" in said
    assert job.rows("t") == ids(0, 1)
    assert "offsets 2 to 3" in job.once("--set=sources.db.on_gap=skip")
    job.tables["later"] = job.tables["t"]
    job.once()
    assert (job.rows("t"), job.rows("later")) == (ids(0, 1, 4), ids(4))


@pytest.mark.parametrize("again", [ids(7), ids(7, 8, 9)], ids=["shorter", "longer"])
def test_a_topic_that_was_created_again_stops(broker, tmp_path, again):
    topic = broker.create()
    job = Job(tmp_path, broker.source(topic, **IDS), APPEND)
    broker.send(topic, *ids(0, 1))
    job.once()
    broker.recreate(topic)
    broker.send(topic, *again)
    assert f"the topic {topic} was created again" in job.once(status=1)
    assert job.rows("t") == ids(0, 1)
    job.once("--set=sources.db.on_gap=skip")
    assert job.rows("t") == ids(0, 1) + again


def test_a_topic_that_is_created_again_between_two_looks_stops_a_running_job(broker, tmp_path):
    topic = broker.create()
    broker.send(topic, *ids(0, 1))
    with Job(tmp_path, broker.source(topic, check_interval="1h", **IDS), APPEND) as job:
        job.start().wait_for_rows("t", ids(0, 1))
        broker.recreate(topic)
        broker.send(topic, *ids(7, 8, 9))
        job.wait_for(lambda: "was created again" in job.log())
        job.stop(status=1)
    assert job.rows("t") == ids(0, 1)


def test_tombstones_delete_by_the_key_of_the_message(broker, tmp_path):
    topic = broker.create()
    for number in (1, 2, 3):
        broker.send(topic, {"id": number}, key={"id": number})
    broker.send(topic, None, key={"id": 1})
    broker.send(topic, None, key="2")
    broker.send(topic, None, "{", key=None)
    job = Job(tmp_path, broker.source(topic, on_error="dead_letter", **IDS), {"t": {"from": "db"}})
    job.once()
    assert job.rows("t") == ids(3)
    assert [row["position"] for row in job.rows("db_rejects")] == [f"{topic}, partition 0, offset {n}" for n in (5, 6)]
    job.pipeline["tables"] = {"kept": {"from": "db"}}
    job.once("--set=sources.db.tombstones=ignore")
    assert job.rows("kept") == ids(1, 2, 3)


def test_a_delete_that_compaction_left_only_the_tombstone_of(broker, tmp_path):
    name = f"{broker.create()}.public.a"
    topic = broker.create(name, cleanup_policy="compact", segment_ms="100", min_cleanable_dirty_ratio="0")
    job = Job(tmp_path, broker.source(topic, format="debezium-json"))
    for number in (1, 2, 3):
        broker.send(topic, change("a", "c", {"id": number}), key={"id": number})
    broker.send(topic, change("a", "d", {"id": 1}), None, key={"id": 1})
    job.once()
    assert job.rows("a") == ids(2, 3)
    broker.send(topic, change("a", "d", {"id": 2}), None, key={"id": 2})

    def is_compacted():
        time.sleep(0.3)
        broker.send(topic, change("a", "u", {"id": 3}), key={"id": 3})
        return 5 not in broker.offsets_in(topic)

    wait_for(is_compacted)
    job.once()
    assert job.rows("a") == ids(3)


COMPACTED = {"cleanup_policy": "compact", "segment_ms": "100", "min_cleanable_dirty_ratio": "0"}


def compact_away(broker, topic, offset, value, key):
    """Sends a message again and again, which closes segments, until compaction has removed the offset."""

    def is_gone():
        broker.send(topic, value, key=key)
        return offset not in broker.offsets_in(topic)

    wait_for(is_gone)


def test_a_tombstone_that_is_alone_in_a_routed_topic(broker, tmp_path):
    topic = broker.create()
    job = Job(tmp_path, broker.source(topic, format="debezium-json"))

    def key(table, number):
        return {"id": number, "__dbz__physicalTableIdentifier": f"shop.public.{table}"}

    for number in (1, 2, 3):
        broker.send(topic, change("a", "c", {"id": number}), key={"id": number})
    job.once()
    broker.send(topic, None, key={"id": 1})
    job.once()
    assert job.rows("a") == ids(2, 3)
    broker.send(topic, change("b", "c", {"id": 2}), key=key("b", 2))
    broker.send(topic, None, key=key("a", 2))
    broker.send(topic, None, key=key("unknown", 3))
    job.once()
    assert (job.rows("a"), job.rows("b")) == (ids(3), ids(2))
    broker.send(topic, None, key={"id": 2})
    assert "public.a or public.b" in job.once(status=1)


def test_a_tombstone_that_expired_before_it_was_read_is_a_gap(broker, tmp_path):
    topic = broker.create(delete_retention_ms="1", **COMPACTED)
    job = Job(tmp_path, broker.source(topic, **IDS), {"t": {"from": "db"}})
    for number in (1, 2):
        broker.send(topic, {"id": number}, key={"id": number})
    job.once()
    broker.send(topic, None, key={"id": 1})
    compact_away(broker, topic, 2, {"id": 2}, {"id": 2})
    said = job.once(status=1)
    assert "offsets 2 to" in said and "delete.retention.ms" in said and "on_gap: skip" in said
    assert "gaps skipped" in job.once("--set=sources.db.on_gap=skip")
    # A new table has no row that the tombstone was for.
    job.tables["new"] = job.tables["t"]
    job.once()
    assert (job.rows("t"), job.rows("new")) == (ids(1, 2), ids(2))


def test_a_new_topic_that_has_lost_its_first_offsets_is_a_gap(broker, tmp_path):
    topic = broker.create()
    job = Job(tmp_path, broker.source(f"{topic}*", **IDS), APPEND)
    broker.send(topic, *ids(0))
    job.once()
    new = broker.create(f"{topic}-new")
    broker.send(new, *ids(1, 2, 3))
    broker.remove_before(new, 2)
    assert f"offsets 0 to 1 of {new}" in job.once(status=1)
    job.once("--set=sources.db.on_gap=skip")
    assert job.rows("t") == ids(0, 3)


VERSIONS = {"format": "json", "schema": {"id": "int", "v": "int"}}


def send_version(broker, topic, version, partitions, **more):
    """Sends each of 600 keys to the partition that a hash gives it among so many."""
    for number in range(600):
        value, key = json.dumps({"id": number, "v": version}), json.dumps({"id": number})
        broker.producer.produce(topic, value, key, number % partitions, **more)
    assert broker.producer.flush(60) == 0


@pytest.mark.parametrize("was_read", [True, False], ids=["later", "first"])
def test_a_backlog_stays_in_order_when_its_topic_gains_partitions(broker, tmp_path, was_read):
    topic = broker.create(partitions=2)
    job = Job(tmp_path, broker.source(topic, **VERSIONS), {"t": {"from": "db"}})
    send_version(broker, topic, 0, 2)
    if was_read:
        job.once()
    for version in (1, 2, 3):
        send_version(broker, topic, version, 2)
    for partitions in (3, 5):
        broker.grow(topic, partitions)
        send_version(broker, topic, partitions + 1, partitions)
    job.once()
    assert job.rows("t") == ordered({"id": number, "v": 6} for number in range(600))


def test_a_new_partition_waits_for_the_backlog_whatever_its_times(broker, tmp_path):
    topic, now = broker.create(), int(time.time() * 1000)
    job = Job(tmp_path, broker.source(topic, **VERSIONS), {"t": {"from": "db"}})
    send_version(broker, topic, 0, 1)
    job.once()
    for version in range(1, 30):
        send_version(broker, topic, version, 1)
    broker.grow(topic, 2)
    send_version(broker, topic, 30, 2, timestamp=now - 60_000)
    with job.start():
        job.wait_for_rows("t", [{"id": number, "v": 30} for number in range(600)])
        broker.grow(topic, 3)
        send_version(broker, topic, 31, 3)
        job.wait_for_rows("t", [{"id": number, "v": 31} for number in range(600)])


def test_tables_and_columns_that_appear_miss_nothing_and_see_no_false_gap(broker, tmp_path):
    topic = broker.create()
    broker.send(topic, change("old", "c", {"id": 0}), key={"id": 0})
    with Job(tmp_path, broker.source(topic, format="debezium-json", start="latest", exclude=["tmp_*"])) as job:
        job.start().wait_for(lambda: "no table yet" in job.log())
        broker.send(topic, change("a", "c", {"id": 1}), change("tmp_a", "c", {"id": 1}), key={"id": 1})
        job.wait_for_rows("a", ids(1))
        broker.remove_before(topic, 3)
        broker.send(topic, change("b", "c", {"id": 2}), change("a", "c", {"id": 2, "v": "x"}), key={"id": 2})
        job.wait_for_rows("a", [{"id": 1, "v": None}, {"id": 2, "v": "x"}])
        job.wait_for_rows("b", ids(2))
        job.stop()
        assert "were removed" not in job.log()
    broker.send(topic, change("c", "c", {"id": 3}), key={"id": 3})
    job.once()
    assert job.rows("c") == ids(3) and not job.table("old").exists() and not job.table("tmp_a").exists()
    broker.send(topic, change("a", "c", {"id": 1, "v": "y"}), key={"id": 1, "v": "y"})
    assert "its key is [id, v] where it was [id]" in job.once(status=1)


def test_a_truncate_among_partitions_needs_a_choice(broker, tmp_path):
    topic = broker.create(partitions=2)
    job = Job(tmp_path, broker.source(topic, format="debezium-json"))
    broker.send(topic, change("a", "c", {"id": 1}), key={"id": 1}, partition=1)
    job.once()
    broker.send(topic, change("a", "t", {}))
    assert "several partitions" in job.once(status=1)
    job.once("--set=sources.db.on_truncate=apply")
    assert job.rows("a") == []


def test_a_table_added_under_load_catches_up_and_shares_the_reader(broker, tmp_path):
    topic, sent, done = broker.create(partitions=3), [], threading.Event()

    def load():
        while not done.is_set():
            broker.send(topic, {"id": len(sent)}, partition=len(sent) % 3)
            sent.append(len(sent))
            time.sleep(0.005)

    def consumers(job):
        tasks = Path(f"/proc/{job.process.pid}/task").glob("*/comm")
        return sum(task.read_text() == "rdk:main\n" for task in tasks if task.exists())

    job = Job(tmp_path, broker.source(topic, **IDS), dict(APPEND))
    loader = threading.Thread(target=load)
    loader.start()
    try:
        wait_for(lambda: job.once() and job.rows("t"))
        job.tables["later"] = job.tables["t"]
        with job.start():
            # One reads, and one reports to the group.
            job.wait_for(lambda: job.rows("later") and consumers(job) == 2)
            job.stop()
    finally:
        done.set()
        loader.join()
    job.once()
    assert job.rows("t") == job.rows("later") == ordered(ids(*sent))


def login(broker):
    facts = broker.facts
    properties = {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-256", "ssl.ca.location": facts["ca"]}
    return properties | {"sasl.username": facts["user"], "sasl.password": facts["password"]}


def may_only_describe(broker, topic, principal):
    rule = (principal, "*", AclOperation.DESCRIBE, AclPermissionType.ALLOW)
    binding = AclBinding(ResourceType.TOPIC, topic, ResourcePatternType.LITERAL, *rule)
    broker.admin.create_acls([binding])[binding].result()


def test_tls_with_sasl_and_what_validate_says(broker, tmp_path):
    topic, facts, properties = broker.create(), broker.facts, login(broker)
    broker.send(topic, *ids(1))
    job = Job(tmp_path, broker.source(topic, brokers=facts["tls_brokers"], properties=properties, **IDS), APPEND)
    job.command("validate", "--connect")
    assert not (tmp_path / "lake").exists()
    job.once()
    assert job.rows("t") == ids(1)

    def refusal(**changed):
        job.pipeline["sources"]["db"] = job.source | changed
        said = job.command("validate", "--connect", status=1)
        assert facts["password"] not in said
        return said

    assert "--create --topic absent" in refusal(topic="absent")
    assert "refused the login" in refusal(properties=properties | {"sasl.password": facts["password"] + "!"})
    assert "ssl.ca.location" in refusal(properties={k: v for k, v in properties.items() if k != "ssl.ca.location"})
    for principal in ("User:other", f"User:{facts['user']}"):
        may_only_describe(broker, topic, principal)
        assert f"--allow-principal User:{facts['user']} --operation Read --topic {topic}" in refusal()


def test_a_running_job_that_may_no_longer_read_its_topic_says_so(broker, tmp_path):
    topic, facts = broker.create(), broker.facts
    broker.send(topic, *ids(1))
    source = broker.source(topic, brokers=facts["tls_brokers"], properties=login(broker), **IDS)
    with Job(tmp_path, source, APPEND).start() as job:
        job.wait_for(lambda: job.rows("t") == ids(1))
        may_only_describe(broker, topic, f"User:{facts['user']}")
        job.wait_for(lambda: f"--operation Read --topic {topic}" in job.log())


def test_a_batch_that_is_damaged_on_the_broker_is_not_passed(broker, tmp_path):
    topic = broker.create()
    for numbers in (range(1000), [123_456_789], range(1000, 2000)):
        broker.send(topic, *ids(*numbers))
    (segment,) = Path(broker.folder).glob(f"data/{topic}-0/*.log")
    place = segment.read_bytes().index(b"123456789")

    def overwrite(digit):
        with segment.open("r+b") as file:
            os.pwrite(file.fileno(), digit, place)

    job = Job(tmp_path, broker.source(topic, **IDS), APPEND)
    overwrite(b"9")
    assert "cannot be read" in job.once(status=1)
    overwrite(b"1")
    job.once()
    assert job.rows("t") == ordered(ids(*range(2000), 123_456_789))


def test_a_job_ends_although_its_client_has_unread_messages(broker, tmp_path):
    topic = broker.create(partitions=4)
    for partition in range(4):
        broker.send(topic, "no JSON", *ids(*range(20_000)), partition=partition)
    job = Job(tmp_path, broker.source(topic, **IDS), APPEND, runtime={"memory": "64MiB"})
    for _ in range(3):
        assert "offset 0" in job.once(status=1)


def test_init_through_tls_with_sasl_keeps_the_password_out(broker, tmp_path):
    topic, facts = broker.create(), broker.facts
    properties = {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-256", "ssl.ca.location": facts["ca"]}
    properties |= {"sasl.username": facts["user"], "sasl.password": facts["password"]}
    arguments = [f"kafka://{facts['tls_brokers']}/{topic}", *(f"--property={k}={v}" for k, v in properties.items())]
    assert "no message yet" in lakerace("init", *arguments, status=1).stderr
    broker.send(topic, {"user": 1, "day": "2026-01-30"}, {"user": 1, "day": "2026-01-31"}, key={"user": 1})
    text = load_starter(tmp_path, *arguments, KAFKA_SASL_PASSWORD=facts["password"])
    assert "sasl.password: ${KAFKA_SASL_PASSWORD}\n" in text
    assert read(tmp_path / "lake" / topic) == [{"day": datetime.date(2026, 1, 31), "user": 1}]


def test_lag_is_the_offsets_that_are_unread(broker, tmp_path):
    topic = broker.create()
    broker.send(topic, *ids(*range(2000)))
    with Job(tmp_path, broker.source(topic, **IDS), APPEND, checkpoint={"max_records": 1}) as job:
        job.serve().wait_for(lambda: 0 < (job.metric("source_lag_records") or 0) < 2000)
        job.wait_for(lambda: job.metric("backpressure_seconds_total") > 1)
        assert job.metric("table_lag_seconds") > 1
        job.stop()
        job.serve("--set=checkpoint={interval: 200ms}").wait_for(lambda: job.metric("source_lag_records") == 0)
        job.wait_for(lambda: job.metric("table_lag_seconds") < job.metric("uptime_seconds") / 2)
        assert len(job.rows("t")) == 2000


def test_the_example_runs(broker, tmp_path):
    click = {"click_id": "a", "order_id": 1, "at": "2026-01-31 12:00:00"}
    broker.send(broker.create("clicks"), click, click)
    broker.send(broker.create("shop.public.orders"), change("orders", "c", {"id": 1}), key={"id": 1})
    environment = ENVIRONMENT | {"BROKERS": broker.facts["brokers"]}
    lakerace("run", ROOT / "pipelines/kafka.yaml", "--once", f"--set=warehouse={tmp_path}", environment=environment)
    assert read(tmp_path / "ods_orders") == ids(1)
    assert [(row["click_id"], row["kafka_offset"]) for row in read(tmp_path / "ods_clicks")] == [("a", 0)]


def test_a_lost_broker_is_waited_for_and_the_job_still_stops(broker, tmp_path):
    topic = broker.create()
    broker.send(topic, *ids(1))
    (tmp_path / "other").mkdir()
    with (
        Job(tmp_path, broker.source(topic, **IDS), APPEND) as job,
        Job(tmp_path / "other", job.source, APPEND) as other,
    ):
        for one in (job.start(), other.start()):
            one.wait_for_rows("t", ids(1))
        broker.stop(kill=True)
        try:
            for one in (job, other):
                one.wait_for(lambda one=one: "Waiting for it" in one.log())
            began = time.monotonic()
            other.stop()
            assert time.monotonic() - began < 20
        finally:
            broker.start()
        broker.send(topic, *ids(2))
        job.wait_for_rows("t", ids(1, 2))
        job.stop()


@pytest.mark.parametrize("partitions", [1, 2])
def test_ddl_is_followed_only_where_its_order_among_the_rows_is_known(broker, tmp_path, partitions):
    topic, about = broker.create(partitions=partitions), {"database": "shop", "table": "orders", "ts": 1}
    source = broker.source(topic, format="maxwell-json")
    broker.send(topic, about | {"type": "insert", "data": {"id": 1, "note": "a"}})
    with Job(tmp_path, source, {"t": {"from": "db", "key": ["id"]}}).start() as job:
        job.wait_for_rows("t", [{"id": 1, "note": "a"}])
        broker.send(topic, about | {"type": "table-alter", "sql": "ALTER TABLE orders RENAME COLUMN note TO remark"})
        broker.send(topic, about | {"type": "insert", "data": {"id": 2, "remark": "b"}})
        renamed = [{"id": 1, "remark": "a"}, {"id": 2, "remark": "b"}]
        added = [{"id": 1, "note": "a", "remark": None}, {"id": 2, "note": None, "remark": "b"}]
        job.wait_for_rows("t", renamed if partitions == 1 else added)
        job.stop()
        assert ("is passed over" in job.log()) == (partitions == 2)
    job.once()
    assert job.rows("t") == ordered(renamed if partitions == 1 else added)
