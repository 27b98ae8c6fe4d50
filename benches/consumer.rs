//! A bare Kafka consumer, for `run.py`: `consumer BROKERS TOPIC COUNT` takes so many messages and drops them.

use std::error::Error;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [brokers, topic, count] = &arguments[..] else { return Err("give the brokers, a topic and a count".into()) };
    let consumer: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("group.id", "bare")
        .set("enable.auto.commit", "false")
        .set("enable.auto.offset.store", "false")
        // By default it pauses for a second whenever its queue is full.
        .set("fetch.queue.backoff.ms", "10")
        .create()?;
    let mut partitions = TopicPartitionList::new();
    for partition in consumer.fetch_metadata(Some(topic), PATIENCE)?.topics().iter().flat_map(|one| one.partitions()) {
        partitions.add_partition_offset(topic, partition.id(), Offset::Beginning)?;
    }
    consumer.assign(&partitions)?;
    for _ in 0..count.parse::<u64>()? {
        consumer.poll(PATIENCE).ok_or("the topic has too few messages")??;
    }
    Ok(())
}
