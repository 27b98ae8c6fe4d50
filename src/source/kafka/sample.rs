//! Guesses what topics hold, from their oldest messages. It joins no group and commits no offset.

use std::time::{Duration, Instant};

use rdkafka::Offset;

use super::KafkaCluster;
use super::client::{KafkaClient, POLL};
use crate::base::error::{Error, Result};
use crate::format::guess::Guess;

const MESSAGES: usize = 1000;
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Guesses the format from the topics' oldest messages. Fails if they cannot be read, or give no sample.
pub fn sample(cluster: &KafkaCluster) -> Result<Guess> {
    KafkaClient::check(cluster)?;
    let client = KafkaClient::new(cluster)?;
    let partitions = client.partitions()?;
    let starts =
        partitions.iter().flat_map(|(topic, count)| (0..*count).map(|at| (topic.as_str(), at, Offset::Beginning)));
    client.assign(starts)?;
    let (mut unfinished, mut values, began) = (partitions.values().sum::<usize>(), Vec::new(), Instant::now());
    while unfinished > 0 && values.len() < MESSAGES && began.elapsed() < SAMPLE_TIMEOUT {
        let polled = client.poll(MESSAGES - values.len(), POLL);
        values.extend(polled.messages().filter_map(|message| message.value).map(<[u8]>::to_vec));
        unfinished = unfinished.saturating_sub(polled.ends.len());
    }
    Guess::of_messages(&values).map_err(|why| Error::Input(format!("the topic gives no sample: {why}")))
}
