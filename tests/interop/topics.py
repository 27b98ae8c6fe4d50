"""A broker as tests use it."""

import json
import uuid

from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic
from live import Server
from support import wait_for

SETTINGS = [
    "auto.create.topics.enable=false",
    "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "allow.everyone.if.no.acl.found=true",
    "super.users=User:ANONYMOUS",
    "log.cleaner.backoff.ms=200",
]


def encoded(value):
    if value is None or isinstance(value, bytes):
        return value
    return (value if isinstance(value, str) else json.dumps(value)).encode()


class Broker(Server):
    def __init__(self, *settings):
        super().__init__("kafka", "--tls", *(f"--set={setting}" for setting in [*SETTINGS, *settings]))
        self.config = {"bootstrap.servers": self.facts["brokers"], "log_level": 0, "reconnect.backoff.max.ms": 500}
        self.admin, self.producer = AdminClient(self.config), self.new_producer()

    def new_producer(self):
        """Idempotent, so that a retry does not reorder messages."""
        return Producer(self.config | {"enable.idempotence": True})

    def partitions(self, topic):
        found = self.admin.list_topics(timeout=30).topics.get(topic)
        return len(found.partitions) if found else 0

    def create(self, name=None, partitions=1, **config):
        name = name or f"t{uuid.uuid4().hex[:8]}"
        config = {key.replace("_", "."): value for key, value in config.items()}
        self.admin.create_topics([NewTopic(name, partitions, config=config)])[name].result()
        wait_for(lambda: self.partitions(name) == partitions)
        return name

    def recreate(self, topic, partitions=1):
        self.admin.delete_topics([topic])[topic].result()
        wait_for(lambda: not self.partitions(topic))
        self.create(topic, partitions)
        self.producer = self.new_producer()

    def grow(self, topic, partitions):
        self.admin.create_partitions([NewPartitions(topic, partitions)])[topic].result()
        wait_for(lambda: len(self.producer.list_topics(topic, timeout=30).topics[topic].partitions) == partitions)

    def send(self, topic, *values, key=None, partition=0, **more):
        failures = []
        for value in values:
            self.producer.produce(
                topic, encoded(value), encoded(key), partition, on_delivery=lambda why, _: failures.append(why), **more
            )
        assert self.producer.flush(60) == 0 and not any(failures), failures

    def remove_before(self, topic, offset):
        for done in self.admin.delete_records([TopicPartition(topic, 0, offset)]).values():
            done.result()

    def offsets_in(self, topic, partition=0):
        consumer = Consumer(self.config | {"group.id": "test", "enable.partition.eof": True, "fetch.wait.max.ms": 10})
        consumer.assign([TopicPartition(topic, partition, 0)])
        offsets = []
        while not (message := consumer.poll(30)).error():
            offsets.append(message.offset())
        consumer.close()
        return offsets

    def reported(self, group, topic):
        answer = self.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])[group].result()
        return {one.partition: one.offset for one in answer.topic_partitions if one.topic == topic}

    def source(self, topic, **more):
        source = {"type": "kafka", "brokers": self.facts["brokers"], "topic": topic, "check_interval": "200ms"}
        return source | more
