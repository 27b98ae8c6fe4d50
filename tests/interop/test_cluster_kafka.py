"""A topic whose partitions several processes fetch. Of two partitions, the second is another process's."""

import json
import random
import shutil

import pytest
from clusters import Cluster
from confluent_kafka import Producer
from support import ordered, wait_for
from topics import Broker

VERSIONS = {"format": "json", "schema": {"id": "int", "v": "int"}}
KEYED = {"t": {"from": "db", "key": ["id"]}}
GIVES_BACK = "gives its partitions back"


@pytest.fixture(scope="module")
def broker():
    with Broker() as server:
        yield server


def rows(*numbers):
    return [{"id": number, "v": 0} for number in numbers]


def send(broker, topic, partition, *numbers):
    for row in rows(*numbers):
        broker.send(topic, row, key={"id": row["id"]}, partition=partition)


class Application:
    """Sends random transactions of rows, tombstones and bad records, and knows what must come of them."""

    def __init__(self, broker, topic, seed):
        self.broker, self.topic, self.rng = broker, topic, random.Random(seed)
        self.producer = Producer(broker.config | {"transactional.id": topic})
        self.producer.init_transactions()
        self.latest, self.versions, self.bad, self.sent = {}, [], 0, 0

    def transact(self, partitions, bad_share=0.0002):
        self.producer.begin_transaction()
        changes = []
        for _ in range(self.rng.randrange(1, 1500)):
            number, chance, self.sent = self.rng.randrange(3000), self.rng.random(), self.sent + 1
            row = None if chance < 0.1 else {"id": number, "v": "bad" if chance >= 1 - bad_share else self.sent}
            self.producer.produce(self.topic, row and json.dumps(row), json.dumps({"id": number}), number % partitions)
            changes.append((number, row))
        assert self.producer.flush(60) == 0
        if self.rng.random() < 0.2:
            return self.producer.abort_transaction()
        self.producer.commit_transaction()
        for number, row in changes:
            if row and row["v"] == "bad":
                self.bad += 1
            else:
                self.latest[number] = row
                self.versions += [row["v"]] if row else []

    def rows(self):
        return ordered(row for row in self.latest.values() if row)


@pytest.mark.parametrize("seed", range(1, 10))
def test_every_message_counts_once_and_in_order_through_kills_and_other_sizes(broker, tmp_path, hudi_rs, seed):
    topic, partitions = broker.create(partitions=5), 5
    application = Application(broker, topic, seed)
    source = broker.source(topic, on_error="dead_letter", **VERSIONS)
    tables = KEYED | {"log": {"from": "db", "operation": "insert", "key": ["id"], "deletes": "mark"}}
    for size in application.rng.sample([2, 3, 4], 3):
        application.transact(partitions)
        with Cluster.of(tmp_path, size, source, tables) as cluster:
            leader = cluster.start_all()
            leader.wait_for(lambda leader=leader: leader.rows("t") == application.rows())
            for _ in range(12):
                application.transact(partitions)
            application.rng.choice(cluster.jobs).kill()
            for job in cluster.jobs:
                job.process.wait(60)
            assert "panicked" not in cluster.logs()
    with Cluster.of(tmp_path, 3, source, tables) as three:
        leader = three.start_all()
        leader.wait_for(lambda: leader.rows("t") == application.rows())
        broker.grow(topic, partitions := 7)
        application.producer.list_topics(topic, timeout=30)
        for _ in range(6):
            application.transact(partitions)
        leader.wait_for(lambda: leader.rows("t") == application.rows())
        three.stop()
        for _ in range(12):
            application.transact(partitions, bad_share=0)
        three.run_once(0)
        assert three.decoded_by(1) > 0 and three.decoded_by(2) > 0
    assert hudi_rs.read(tmp_path / "lake/t") == application.rows()
    logged = [row["v"] for row in hudi_rs.read(tmp_path / "lake/log") if row["v"] is not None]
    assert sorted(logged) == application.versions
    assert len(three.rows("db_rejects")) == application.bad > 0


def test_each_process_decodes_its_partitions_with_their_metadata(broker, tmp_path):
    topics = [broker.create(partitions=2), broker.create(partitions=2)]
    expected = []
    for topic in topics:
        for partition in (0, 1):
            broker.send(topic, *rows(*range(500)), partition=partition, headers=[("by", b"web")])
            about = {"topic": topic, "partition": partition, "by": "web"}
            expected += [row | about | {"offset": row["id"]} for row in rows(*range(500))]
    source = broker.source(topics, metadata={name: name for name in ("topic", "partition", "offset")}, **VERSIONS)
    tables = {"t": {"from": "db", "operation": "insert", "columns": {"by": "_source.headers['by']"}}}
    with Cluster.of(tmp_path, 2, source, tables) as two:
        two.run_once(0)
        assert two.decoded_by(1) == 1000 and GIVES_BACK not in two.logs()
    assert two.rows("t") == ordered(expected)
    assert broker.reported("lakerace.pipeline.db", topics[1]) == {0: 500, 1: 500}


def test_a_bad_record_of_another_process_is_named_and_loses_nothing(broker, tmp_path):
    topic = broker.create(partitions=2)
    broker.send(topic, *rows(0), partition=0)
    broker.send(topic, *rows(1), "{", *rows(2), partition=1)
    with Cluster.of(tmp_path, 2, broker.source(topic, **VERSIONS), KEYED) as two:
        two.run_once(1)
        assert f"{topic}, partition 1, offset 1" in two.logs()
        two.start_all("--once", "--set=sources.db.on_error=dead_letter")
        two.assert_all_end(0)
    assert two.rows("t") == rows(0, 1, 2)


def test_partitions_whose_messages_the_leader_must_decode_come_back_to_it(broker, tmp_path):
    topic = broker.create(partitions=2)
    broker.send(topic, *rows(0), partition=0)
    broker.send(topic, *[value for row in rows(*range(1, 301)) for value in (row, "{")], partition=1)
    source = broker.source(topic, on_error="dead_letter", **VERSIONS)
    with Cluster.of(tmp_path, 2, source, KEYED, checkpoint={"max_records": 20}) as two:
        two.run_once(0)
        assert "their messages must be decoded here" in two.jobs[0].log()
    assert two.rows("t") == ordered(rows(*range(301)))
    assert len(two.rows("db_rejects")) == 300


def test_a_topic_that_was_created_again_shows_in_a_partition_of_another_process(broker, tmp_path):
    topic = broker.create(partitions=2)
    broker.send(topic, *rows(0, 1), partition=1)
    with Cluster.of(tmp_path, 2, broker.source(topic, **VERSIONS), KEYED) as two:
        two.start_all().wait_for(lambda: two.rows("t") == rows(0, 1))
        two.stop()
        assert two.decoded_by(1) == 2
        broker.recreate(topic, 2)
        broker.send(topic, *rows(7, 8, 9), partition=1)
        two.start_all().wait_for(lambda: f"the topic {topic} was created again" in two.jobs[0].log())
        two.stop(1)
        assert GIVES_BACK in two.jobs[0].log()
    assert two.rows("t") == rows(0, 1)


def test_a_tombstone_that_expired_in_a_partition_of_another_process_is_a_gap(broker, tmp_path):
    settings = {"cleanup_policy": "compact", "segment_ms": "100", "min_cleanable_dirty_ratio": "0"}
    topic = broker.create(partitions=2, delete_retention_ms="1", **settings)
    send(broker, topic, 0, 0)
    send(broker, topic, 1, 1, 2)
    with Cluster.of(tmp_path, 2, broker.source(topic, **VERSIONS), KEYED) as two:
        two.run_once(0)
        broker.send(topic, None, key={"id": 1}, partition=1)
        wait_for(lambda: send(broker, topic, 1, 2) or 2 not in broker.offsets_in(topic, 1))
        send(broker, topic, 0, 0)
        two.run_once(1)
        assert "offsets 2 to" in two.logs() and "partition 1, hold no message" in two.logs()
        assert GIVES_BACK not in two.logs()


def test_a_tombstone_alone_deletes_in_a_partition_of_another_process(broker, tmp_path):
    topic = broker.create(partitions=2)
    source = broker.source(topic, **VERSIONS | {"format": "debezium-json"})
    with Cluster.of(tmp_path, 2, source, KEYED) as two:
        for number in range(6):
            broker.send(topic, {"op": "c", "after": rows(number)[0]}, key={"id": number}, partition=number % 2)
        two.run_once(0)
        for number in (0, 1):
            broker.send(topic, None, key={"id": number}, partition=number)
        two.run_once(0)
        assert two.decoded_by(1) == 1
    assert two.rows("t") == rows(2, 3, 4, 5)


def test_a_process_that_cannot_reach_the_brokers_gets_its_partitions_once_it_can(broker, tmp_path):
    topic, facts = broker.create(partitions=2), broker.facts
    properties = {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-256", "ssl.ca.location": "ca.pem"}
    properties |= {"sasl.username": facts["user"], "sasl.password": facts["password"]}
    source = broker.source(topic, brokers=facts["tls_brokers"], properties=properties, **VERSIONS)
    for partition in (0, 1):
        send(broker, topic, partition, partition)
    with Cluster.of(tmp_path, 2, source, KEYED) as two:
        shutil.copy(facts["ca"], two.jobs[0].folder / "ca.pem")
        leader = two.start_all()
        leader.wait_for(lambda: leader.rows("t") == rows(0, 1))
        assert GIVES_BACK in leader.log()
        shutil.copy(facts["ca"], two.jobs[1].folder / "ca.pem")
        leader.wait_for(lambda: "process 1 fetches" in leader.log().rpartition(GIVES_BACK)[2])
        send(broker, topic, 1, 2)
        leader.wait_for(lambda: leader.rows("t") == rows(0, 1, 2))
        two.stop()
        assert two.decoded_by(1) == 1 and facts["password"] not in two.logs()


def test_a_table_that_is_behind_catches_up_and_then_the_partitions_are_dealt_again(broker, tmp_path):
    topic, tables = broker.create(partitions=2), dict(KEYED)
    with Cluster.of(tmp_path, 2, broker.source(topic, **VERSIONS), tables) as two:
        send(broker, topic, 0, 0)
        send(broker, topic, 1, 1)
        two.run_once(0)
        tables["later"] = {"from": "db", "operation": "insert"}
        send(broker, topic, 1, 2)
        leader = two.start_all()
        leader.wait_for(lambda: leader.rows("t") == leader.rows("later") == rows(0, 1, 2))
        send(broker, topic, 1, 3)
        leader.wait_for(lambda: leader.rows("t") == leader.rows("later") == rows(0, 1, 2, 3))
        two.stop()
        assert two.decoded_by(1) > 0


def test_a_lost_broker_is_waited_for(broker, tmp_path):
    topic = broker.create(partitions=2)
    send(broker, topic, 0, 0)
    send(broker, topic, 1, 1)
    with Cluster.of(tmp_path, 2, broker.source(topic, **VERSIONS), {"t": {"from": "db", "operation": "insert"}}) as two:
        leader = two.start_all()
        leader.wait_for(lambda: leader.rows("t") == rows(0, 1))
        broker.stop(kill=True)
        try:
            leader.wait_for(lambda: "Waiting for it" in leader.log() and GIVES_BACK in leader.log())
        finally:
            broker.start()
        send(broker, topic, 1, 2)
        leader.wait_for(lambda: leader.rows("t") == rows(0, 1, 2))
        two.stop()


def test_a_table_that_fills_unchanged_values_keeps_its_partitions_with_the_leader(broker, tmp_path):
    topic = broker.create(partitions=2)
    source = broker.source(topic, format="debezium-json", schema={"id": "int", "v": "int", "story": "string"})

    def change(op, version, story):
        broker.send(topic, {"op": op, "after": {"id": 1, "v": version, "story": story}}, key={"id": 1}, partition=1)
        leader.wait_for(lambda: leader.rows("t") == [{"id": 1, "v": version, "story": "long"}])

    with Cluster.of(tmp_path, 2, source, KEYED) as two:
        leader = two.start_all()
        change("c", 0, "long")
        for version in range(1, 12):
            change("u", version, "__debezium_unavailable_value")
        two.stop()
    assert two.decoded_by(1) == 1 and GIVES_BACK not in leader.log()
