//! A connection to the brokers, and what their refusals mean to the user.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::topic_partition_list::TopicPartitionListElem;
use rdkafka::{Offset, TopicPartitionList};

use super::cluster::{KafkaCluster, Topics};
use super::queues::{Polled, Queues, Silent, Trouble};
use crate::base::error::{Error, Result};

/// How long one question may take. It is also how long a job that was told to stop still waits.
const ATTEMPT: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(12);

/// How long a reader waits for a message before it looks around again.
pub const POLL: Duration = Duration::from_millis(50);

/// A number for each partition of each topic.
pub type PerPartition = BTreeMap<String, Vec<i64>>;

/// A librdkafka consumer, with the settings that it was made from.
pub struct KafkaClient {
    pub consumer: Arc<BaseConsumer<Silent>>,
    queues: Queues,
    /// The last thing that went wrong with a connection, since calls only say that they timed out.
    last_trouble: RefCell<Option<Trouble>>,
    pub cluster: KafkaCluster,
    /// Set once it has partitions: polling for troubles would then lose messages, and waiting is the reader's job.
    pub is_reading: bool,
}

impl KafkaClient {
    /// Fails if the source's `properties` cannot be used. It does not wait for a broker.
    pub fn new(cluster: &KafkaCluster) -> Result<Self> {
        let consumer: BaseConsumer<_> = cluster.config.create_with_context(Silent).map_err(|error| {
            let why = if let KafkaError::ClientCreation(why) = error { why } else { "one of them is bad".into() };
            Error::Usage(format!("its `properties` cannot be used: {why}"))
        })?;
        let consumer = Arc::new(consumer);
        let queues = Queues::of(consumer.clone())
            .ok_or_else(|| Error::Usage("its `properties` cannot be used: `group.id` is empty".into()))?;
        Ok(Self { consumer, queues, last_trouble: RefCell::default(), cluster: cluster.clone(), is_reading: false })
    }

    /// Up to `most` messages, and what else the client has to tell. It waits only for the first.
    pub fn poll(&self, most: usize, wait: Duration) -> Arc<Polled> {
        let polled = self.queues.poll(most, wait);
        if let Some(last) = polled.troubles.iter().rfind(|(code, _)| *code != Code::AllBrokersDown) {
            self.last_trouble.replace(Some(last.clone()));
        }
        polled
    }

    fn ask<T>(&self, question: impl Fn(Duration) -> KafkaResult<T>) -> Result<T> {
        let (began, brokers) = (Instant::now(), self.cluster.get("bootstrap.servers"));
        loop {
            let error = match question(ATTEMPT) {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            if !self.is_reading {
                self.poll(1, Duration::from_millis(100));
            }
            let (code, why) = self.last_trouble.take().unwrap_or((Code::Unknown, error.to_string()));
            let advice = match code {
                Code::Authentication if !self.is_reading => {
                    let user = self.cluster.get("sasl.username");
                    return Err(Error::Refused(format!(
                        "{brokers} refused the login: {why}; check `sasl.mechanism`, `sasl.username` and \
                         `sasl.password` in `properties`. For SCRAM, `kafka-configs.sh --bootstrap-server {brokers} \
                         --alter --entity-type users --entity-name {user} --add-config 'SCRAM-SHA-256=[password=…]'` \
                         sets the password"
                    )));
                }
                Code::SSL => "`ssl.ca.location` in `properties` names the certificate that signed the brokers'",
                _ if self.is_reading || began.elapsed() >= REQUEST_TIMEOUT || self.cluster.stop.is_raised() => {
                    "check `brokers`, and `security.protocol` in `properties`"
                }
                _ => continue,
            };
            return Err(Error::Unavailable(format!("Kafka at {brokers} does not answer: {why}; {advice}")));
        }
    }

    /// How many partitions each of the source's topics has, of those that exist.
    pub fn partitions(&self) -> Result<BTreeMap<String, usize>> {
        let Topics { names, patterns } = &self.cluster.topics;
        let mut found = BTreeMap::new();
        // A list of all topics leaves out those that may not be read, so named ones are asked for by name.
        for name in patterns.first().map(|_| None).into_iter().chain(names.iter().map(|name| Some(name.as_str()))) {
            let metadata = self.ask(|timeout| self.consumer.fetch_metadata(name, timeout))?;
            for topic in metadata.topics().iter().filter(|topic| self.cluster.topics.includes(topic.name())) {
                match topic.error().map(Code::from) {
                    None if self.is_reading && topic.partitions().iter().any(|one| one.leader() < 0) => {
                        return Err(Error::Unavailable(format!("a partition of {} has no leader", topic.name())));
                    }
                    None => drop(found.insert(topic.name().to_owned(), topic.partitions().len())),
                    Some(Code::TopicAuthorizationFailed) => return Err(self.denied(topic.name())),
                    Some(Code::UnknownTopicOrPartition | Code::UnknownTopic) => {}
                    Some(code) => {
                        return Err(Error::Unavailable(format!("the topic {} is not ready: {code}", topic.name())));
                    }
                }
            }
        }
        Ok(found)
    }

    /// The error for a topic that may not be read, with the command that allows it.
    pub fn denied(&self, topic: &str) -> Error {
        let advice = self.cluster.acl_advice(&format!("--topic {topic}"));
        Error::Refused(format!("the topic {topic} may not be read; {advice}"))
    }

    /// `which` is the beginning, the end, or a time. The end is that of what has been committed, and an offset is
    /// negative if nothing is as late as the time.
    pub fn offsets(&self, partitions: &BTreeMap<String, usize>, which: Offset) -> Result<PerPartition> {
        let mut offsets: PerPartition =
            partitions.iter().map(|(topic, count)| (topic.clone(), vec![-1; *count])).collect();
        if partitions.values().all(|count| *count == 0) {
            return Ok(offsets);
        }
        let answer = self.ask(|timeout| {
            let mut wanted = TopicPartitionList::new();
            for (topic, count) in partitions {
                (0..*count as i32).try_for_each(|partition| wanted.add_partition_offset(topic, partition, which))?;
            }
            let answer = self.consumer.offsets_for_times(wanted, timeout)?;
            answer.elements().iter().try_for_each(|element| element.error())?;
            Ok(answer)
        })?;
        for element in answer.elements() {
            let place = offsets.get_mut(element.topic()).and_then(|all| all.get_mut(element.partition() as usize));
            if let (Some(place), Offset::Offset(offset)) = (place, element.offset()) {
                *place = offset;
            }
        }
        Ok(offsets)
    }

    /// Fetches these partitions from these offsets, in place of all that were assigned before.
    pub fn assign<'a>(&self, starts: impl Iterator<Item = (&'a str, usize, Offset)>) -> Result<()> {
        let mut list = TopicPartitionList::new();
        for (topic, partition, offset) in starts {
            list.add_partition_offset(topic, partition as i32, offset).map_err(Error::internal)?;
        }
        self.consumer
            .assign(&list)
            .map_err(|error| Error::Unavailable(format!("partitions cannot be assigned: {error}")))
    }

    /// Each assigned partition that has been fetched from, with the offset after the last that the client has passed.
    pub fn positions(&self) -> Vec<(String, usize, i64)> {
        let position = |element: TopicPartitionListElem| match element.offset() {
            Offset::Offset(next) => Some((element.topic().to_owned(), element.partition() as usize, next)),
            _ => None,
        };
        self.consumer.position().iter().flat_map(|all| all.elements()).filter_map(position).collect()
    }

    /// Fetches no more of this partition.
    pub fn pause(&self, topic: &str, partition: usize) -> Result<()> {
        let mut list = TopicPartitionList::new();
        list.add_partition(topic, partition as i32);
        self.consumer.pause(&list).map_err(|error| Error::Unavailable(format!("a partition cannot be paused: {error}")))
    }

    /// The topic that the last refusal of a fetch was about.
    pub fn denied_fetch<'a>(&self, topics: impl Iterator<Item = &'a String>) -> Result<Error> {
        for topic in topics {
            self.assign([(topic.as_str(), 0, Offset::End)].into_iter())?;
            if self.is_fetch_denied(1) {
                return Ok(self.denied(topic));
            }
        }
        Ok(Error::Unavailable("a topic could not be read for a moment".into()))
    }

    /// Only a fetch shows whether a topic may be read, and not just described.
    fn is_fetch_denied(&self, mut assigned: usize) -> bool {
        let deadline = Instant::now() + ATTEMPT;
        while assigned > 0 && Instant::now() < deadline {
            let polled = self.poll(1, Duration::from_millis(20));
            if polled.troubles.iter().any(|(code, _)| *code == Code::TopicAuthorizationFailed) {
                return true;
            }
            assigned = assigned.saturating_sub(polled.ends.len());
        }
        false
    }

    /// Fails if a named topic is missing, or a topic may not be read.
    pub fn check(cluster: &KafkaCluster) -> Result<()> {
        let client = Self::new(&cluster.without_fetch_wait())?;
        let (found, brokers) = (client.partitions()?, cluster.get("bootstrap.servers"));
        let missing = cluster.topics.names.iter().filter(|name| !found.contains_key(*name)).map(|name| {
            format!(
                "there is no topic {name}; check `topic`, or create it with \
                 `kafka-topics.sh --bootstrap-server {brokers} --create --topic {name}`"
            )
        });
        match missing.collect::<Vec<_>>().join("\n") {
            missing if !missing.is_empty() => return Err(Error::Refused(missing)),
            _ if found.is_empty() => log::warn!("no topic that may be read matches `topic` yet"),
            _ => client.assign(found.keys().map(|topic| (topic.as_str(), 0, Offset::End)))?,
        }
        if client.is_fetch_denied(found.len()) { Err(client.denied_fetch(found.keys())?) } else { Ok(()) }
    }
}
