//! Keeps each key's messages in order when a topic has gained partitions.
//!
//! Keys then move, to the new partitions and among the old ones, so all that was sent before must be read first.
//! Kafka does not tell when that was, but it was shortly before a new partition's first message. So each partition that
//! is still unread gives a barrier at that time, and the last messages before it are put in the order of their times.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use rdkafka::Offset;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::KafkaReader;
use super::poll::is_unreadable;
use crate::base::error::{Error, Result};
use crate::format::Format;
use crate::source::kafka::client::{KafkaClient, PerPartition};

/// How many messages of each partition before a barrier may have been sent after the topic grew.
const SORTED_MESSAGES: i64 = 100;
const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(12);

/// Offsets that all partitions must reach before any goes on. A topic that it lacks waits.
pub struct Barrier {
    pub ends: PerPartition,
    /// Whether the messages since the last barrier are given together, in the order of their times.
    pub sorts: bool,
}

/// A barrier within one topic.
struct Step {
    ends: Vec<i64>,
    sorts: bool,
}

impl KafkaReader {
    /// The barriers between the position and the ends of the partitions.
    pub(super) fn plan_barriers(&self) -> Result<VecDeque<Barrier>> {
        let mut barriers = VecDeque::new();
        for (name, topic) in &self.topics {
            let taken: Vec<_> = topic.partitions.iter().map(|partition| partition.taken).collect();
            for step in self.steps(name, &taken, &self.highs[name])? {
                barriers.push_back(Barrier { ends: [(name.clone(), step.ends)].into(), sorts: step.sorts });
            }
        }
        Ok(barriers)
    }

    fn steps(&self, topic: &str, next: &[i64], highs: &[i64]) -> Result<Vec<Step>> {
        let behind: Vec<_> = (0..next.len()).filter(|partition| next[*partition] < highs[*partition]).collect();
        let unread: Vec<_> = behind.iter().copied().filter(|partition| next[*partition] == 0).collect();
        if behind.len() < 2 || unread.is_empty() {
            return Ok(Vec::new());
        }
        let firsts = self.first_times(topic, &unread)?;
        // For each of those times, the offsets of the first messages that are no earlier.
        let mut bounds = BTreeMap::<i64, Vec<i64>>::new();
        for time in firsts.values() {
            if !bounds.contains_key(time) {
                let found = self.client.offsets(&[(topic.to_owned(), next.len())].into(), Offset::Offset(*time))?;
                let bound = |(offset, high): (&i64, &i64)| if *offset < 0 { *high } else { *offset.min(high) };
                bounds.insert(*time, found[topic].iter().zip(highs).map(bound).collect());
            }
        }

        // Producers may set any times. So a partition beyond those that were read also waits for their whole backlog,
        // unless its time shows that the topic may have grown again later.
        let older = next.iter().rposition(|next| *next > 0).map_or(0, |last| last + 1);
        let mut last_ends = highs.to_vec();
        for (partition, time) in firsts.range(older..).filter(|_| older > 0) {
            let is_before_backlog = (0..older).all(|old| bounds[time][old] <= next[old]);
            if is_before_backlog || bounds.keys().next_back() == Some(time) {
                last_ends[*partition] = 0;
            }
        }

        let (mut steps, mut reached) = (Vec::new(), next.to_vec());
        for bound in bounds.values() {
            for (back, sorts) in [(SORTED_MESSAGES, false), (0, true)] {
                let end = |at: usize| (bound[at] - back).min(last_ends[at]).max(reached[at]);
                let ends: Vec<_> = (0..next.len()).map(end).collect();
                if ends != reached {
                    reached.clone_from(&ends);
                    steps.pop_if(|last: &mut Step| last.sorts && sorts);
                    steps.push(Step { ends, sorts });
                }
            }
        }
        if last_ends != highs {
            steps.push(Step { ends: last_ends, sorts: false });
        }
        Ok(steps)
    }

    /// The time of the first message in each of these partitions, where a key may have chosen the partition.
    fn first_times(&self, topic: &str, partitions: &[usize]) -> Result<BTreeMap<usize, i64>> {
        // Canal goes by the row's key, and sends none.
        let hides_keys = self.intake.decoder.reading.format == Format::CanalJson;
        let client = KafkaClient::new(&self.options.cluster.with_small_fetches())?;
        // A client that does not know the leaders yet would ask for the offsets only half a second later.
        client.partitions()?;
        client.assign(partitions.iter().map(|partition| (topic, *partition, Offset::Beginning)))?;
        let (mut waiting, mut times, mut since) = (partitions.to_vec(), BTreeMap::new(), Instant::now());
        while !waiting.is_empty() {
            if since.elapsed() > FIRST_MESSAGE_TIMEOUT || self.options.cluster.stop.is_raised() {
                return Err(Error::Unavailable(format!("partition {} of {topic} sends nothing", waiting[0])));
            }
            let polled = client.poll(1, super::POLL);
            // The reader meets it too, and knows what it means.
            if polled.troubles.iter().any(|(code, _)| is_unreadable(*code) || *code == Code::TopicAuthorizationFailed) {
                return Ok(BTreeMap::new());
            }
            let (partition, time) = match (polled.messages().next(), polled.ends.first()) {
                (Some(message), _) => {
                    (message.partition, message.time().filter(|_| hides_keys || message.key.is_some()))
                }
                (None, Some(end)) => (end.partition, None),
                (None, None) => continue,
            };
            let Some(place) = waiting.iter().position(|other| *other == partition) else { continue };
            waiting.swap_remove(place);
            times.extend(time.map(|time| (partition, time.max(0))));
            client.pause(topic, partition)?;
            since = Instant::now();
        }
        Ok(times)
    }

    /// Goes on beyond the barriers that every partition has reached.
    pub(super) fn pass_barriers(&mut self) -> Result<()> {
        let before = self.barriers.len();
        while !self.barriers.is_empty() && self.unfinished().next().is_none() {
            self.barriers.pop_front();
        }
        if self.barriers.len() < before { self.assign_wanted() } else { Ok(()) }
    }
}
