//! Gives what was fetched as one chunk for each topic, and looks for new partitions now and then.

mod barriers;
mod poll;
mod remote;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::Offset;

use self::barriers::Barrier;
use super::batch::{Fetched, TopicFacts};
use super::client::{KafkaClient, POLL, PerPartition};
use super::compaction::{self, TopicCompaction};
use super::offsets::{KafkaOffsets, OffsetGap, PartitionOffset};
use super::partition::FetchedPartition;
use super::remote::Assignments;
use super::rendezvous::Rendezvous;
use super::{Kafka, KafkaOptions};
use crate::base::error::{Error, Result};
use crate::format::SourceField;
use crate::hudi::position::Position;
use crate::source::messages::Intake;
use crate::source::{Chunk, Demand, Limit, Next, Reader, TableDdl, to_position};
use crate::status::{Backlog, Unit};

/// The least time for which readers keep the same ends.
const MEETING: Duration = Duration::from_millis(100);
/// Messages before a barrier wait to be sorted only while they are smaller than this.
const MAX_SORTED_BYTES: usize = 32 << 20;

/// An assigned topic.
struct Topic {
    partitions: Vec<FetchedPartition>,
    /// The partitions from this one on were empty. A message in one may need barriers.
    first_empty: usize,
    fetched: Fetched,
    must_sort: bool,
    /// Set if the last message that was fetched is DDL, which ends its chunk.
    ddl: Option<TableDdl>,
}

/// Reads all of a source's partitions from one position on, with a client of its own.
pub struct KafkaReader {
    options: Arc<KafkaOptions>,
    intake: Arc<Intake>,
    /// Those that the tables need.
    source_fields: Arc<[SourceField]>,
    client: KafkaClient,
    /// After the chunks that were given out.
    offsets: KafkaOffsets,
    has_moved: bool,
    topics: BTreeMap<String, Topic>,
    /// Where reading stops: for good if `once`, and else until the next checkpoint.
    ends: Option<Arc<PerPartition>>,
    /// Where the partitions ended at the last look.
    highs: PerPartition,
    /// Where they ended when it was opened.
    first_ends: Arc<PerPartition>,
    /// Whether some table keeps one row for each key, so that the order of a key's messages matters.
    is_keyed: bool,
    barriers: VecDeque<Barrier>,
    /// Set if tombstones delete rows.
    compaction: Option<Arc<TopicCompaction>>,
    /// The topics in which `on_gap: skip` has passed over offsets that may have held tombstones.
    skipped: BTreeSet<String>,
    once: bool,
    rendezvous: Arc<Rendezvous>,
    was_cut_at_ends: Cell<bool>,
    /// The partitions that other processes fetch.
    assignments: Assignments,
    /// Some table's changes can be decoded only here.
    stays_with_leader: bool,
    /// Until something arrives for the assigned partitions, the client may still tell the positions of earlier ones.
    is_fetching: bool,
    looked_at: Instant,
    must_settle: bool,
    /// Why the brokers did not answer at the last look.
    outage: Option<String>,
}

impl KafkaReader {
    /// `is_new` if the tables have read nothing yet.
    pub fn open(
        source: &Kafka,
        intake: Arc<Intake>,
        demand: &Demand,
        mut offsets: KafkaOffsets,
        is_new: bool,
        rendezvous: Arc<Rendezvous>,
    ) -> Result<Self> {
        let (options, format) = (&source.options, intake.decoder.reading.format);
        let is_keyed = !demand.identifying.is_empty();
        let applies_tombstones =
            is_keyed && options.applies_tombstones && (format.is_debezium() || !format.has_changes());
        offsets.topics.retain(|topic, _| options.cluster.topics.includes(topic));
        let mut client = KafkaClient::new(&options.cluster.with_topic_log())?;
        let partitions = client.partitions()?;
        let lows = client.offsets(&partitions, Offset::Beginning)?;
        let ends = client.offsets(&partitions, Offset::End)?;
        if is_new {
            offsets.loading_since = applies_tombstones.then(compaction::now);
            offsets.begin_at(&lows);
            offsets
                .reconcile(&lows, &ends)
                .iter()
                .for_each(|gap| log::warn!("{}, so a new table starts later", gap.what));
        }
        rendezvous.join(&offsets);
        let once = demand.once || intake.survey.is_some();
        let first_ends = if demand.once { rendezvous.last_ends(ends) } else { ends.into() };
        client.is_reading = true;
        Ok(Self {
            options: options.clone(),
            source_fields: demand.source_fields.clone().into(),
            client,
            has_moved: is_new,
            topics: BTreeMap::new(),
            highs: PerPartition::new(),
            ends: once.then(|| first_ends.clone()),
            barriers: VecDeque::new(),
            compaction: applies_tombstones.then(|| source.compaction.clone()),
            skipped: BTreeSet::new(),
            first_ends,
            is_keyed,
            was_cut_at_ends: Cell::new(false),
            assignments: Assignments::default(),
            stays_with_leader: false,
            is_fetching: false,
            looked_at: Instant::now(),
            must_settle: true,
            outage: None,
            intake,
            offsets,
            once,
            rendezvous,
        })
    }

    /// Where reading a partition stops for now.
    fn end(&self, topic: &str, partition: usize) -> i64 {
        let end_in = |ends: &PerPartition| ends.get(topic).and_then(|ends| ends.get(partition)).copied().unwrap_or(0);
        let barrier = self.barriers.front().map_or(i64::MAX, |barrier| end_in(&barrier.ends));
        self.ends.as_deref().map_or(i64::MAX, end_in).min(barrier)
    }

    fn is_bounded(&self) -> bool {
        self.ends.is_some() || !self.barriers.is_empty()
    }

    fn unfinished(&self) -> impl Iterator<Item = (&String, usize)> {
        let all = self
            .topics
            .iter()
            .flat_map(|(name, topic)| topic.partitions.iter().enumerate().map(move |one| (name, one)));
        all.filter(|(name, (at, partition))| partition.taken < self.end(name, *at)).map(|(name, (at, _))| (name, at))
    }

    fn is_at_ends(&self) -> bool {
        self.ends.is_some() && self.barriers.is_empty() && !self.must_settle && self.unfinished().next().is_none()
    }

    fn are_ends_spent(&self) -> bool {
        self.was_cut_at_ends.get() && self.rendezvous.may_move()
    }

    fn pass(&self, gap: &OffsetGap) -> Result<()> {
        if !self.options.skips_gaps {
            return Err(Error::Refused(format!(
                "{}. Nothing was skipped. Have the producer send its rows again and load new tables, or set \
                 `on_gap: skip` in the source to go on without them",
                gap.what
            )));
        }
        log::warn!("{}; going on, as `on_gap: skip` says", gap.what);
        self.options.tally.count(format!("{}: gaps skipped", gap.topic));
        Ok(())
    }

    /// Compares the position with what the brokers have, and fetches from there. What was not given out is dropped.
    fn settle(&mut self) -> Result<()> {
        self.assignments.revoke();
        let partitions = self.client.partitions()?;
        let lows = self.client.offsets(&partitions, Offset::Beginning)?;
        let ends = self.client.offsets(&partitions, Offset::End)?;
        let mut offsets = self.offsets.clone();
        offsets.reconcile(&lows, &ends).iter().try_for_each(|gap| self.pass(gap))?;
        for topic in self.topics.keys().filter(|topic| !partitions.contains_key(*topic)) {
            log::warn!("the topic {topic} is gone");
        }
        let topic = |name: String| {
            let partitions = offsets.topics[&name].iter().map(|offset| FetchedPartition::at(offset.next)).collect();
            let last_used = ends[&name].iter().rposition(|end| *end > 0).filter(|_| self.is_keyed);
            let first_empty = last_used.map_or(usize::MAX, |last| last + 1);
            let fetched = Fetched::new(self.source_fields.clone());
            (name, Topic { partitions, first_empty, fetched, must_sort: false, ddl: None })
        };
        self.topics = partitions.into_keys().map(topic).collect();
        self.record_ends(&ends)?;
        if !self.compaction.as_ref().is_some_and(|compaction| compaction.has_topics()) {
            offsets.loading_since = None;
        }
        self.has_moved |= offsets != self.offsets;
        (self.offsets, self.highs) = (offsets, ends.clone());
        if !self.once {
            if self.are_ends_spent() && self.ends == self.rendezvous.ends() {
                self.rendezvous.move_to(ends);
            }
            if std::mem::replace(&mut self.ends, self.rendezvous.ends()) != self.ends {
                // The checkpoint that lifts these ends must come even if no message does.
                self.has_moved = true;
                self.was_cut_at_ends.set(false);
            }
        }
        if self.is_keyed {
            self.barriers = self.plan_barriers()?;
        }
        self.assign_wanted()?;
        self.must_settle = false;
        Ok(())
    }

    fn record_ends(&self, ends: &PerPartition) -> Result<()> {
        self.compaction.as_ref().map_or(Ok(()), |compaction| compaction.record(ends))
    }

    /// Stops at offsets without a message, if a tombstone may have been among them.
    fn pass_missing(&mut self, topic: &str, partition: usize, missing: Range<i64>) -> Result<()> {
        let Some(compaction) = self.compaction.as_ref().filter(|_| !missing.is_empty()) else { return Ok(()) };
        if !self.skipped.contains(topic)
            && let Some(gap) = compaction.gap(topic, partition, missing, self.offsets.loading_since)
        {
            self.pass(&gap)?;
            self.skipped.insert(gap.topic);
        }
        Ok(())
    }

    /// Fetches the partitions that are not where they stop.
    fn assign_wanted(&mut self) -> Result<()> {
        let all = self.topics.iter().flat_map(|(name, topic)| (0..topic.partitions.len()).map(move |at| (name, at)));
        let wanted: Vec<_> = if self.is_bounded() { self.unfinished().collect() } else { all.collect() };
        let mut wanted: Vec<_> = wanted.into_iter().map(|(name, partition)| (name.clone(), partition)).collect();
        self.deal(&wanted)?;
        wanted.retain(|(name, partition)| !self.assignments.has(name, *partition));
        self.is_fetching = false;
        let start = |topic: &str, partition| self.fetch_offset(topic, partition).start();
        self.client.assign(wanted.iter().map(|(topic, at)| (topic.as_str(), *at, start(topic, *at))))
    }

    /// How far a partition has been fetched.
    fn fetch_offset(&self, topic: &str, partition: usize) -> PartitionOffset {
        let (given, taken) = (self.offsets.topics[topic][partition], self.topics[topic].partitions[partition].taken);
        if taken == given.next { given } else { PartitionOffset::at(taken) }
    }

    /// Sees to new partitions, to offsets that hold no message, and to the other readers.
    fn look_around(&mut self) -> Result<()> {
        let is_due = self.looked_at.elapsed() >= self.options.check_interval;
        let is_stale = self.are_ends_spent() && self.looked_at.elapsed() >= MEETING;
        self.must_settle |= !self.once && (is_stale || self.rendezvous.ends() != self.ends);
        let looked = if self.must_settle && (is_due || self.outage.is_none()) {
            self.settle()
        } else if is_due {
            self.pass_markers();
            self.client.partitions().and_then(|now| {
                let known = self.topics.iter().map(|(name, topic)| (name, topic.partitions.len()));
                self.must_settle = !now.iter().map(|(name, count)| (name, *count)).eq(known);
                self.highs = self.client.offsets(&now, Offset::End).unwrap_or_default();
                self.record_ends(&self.highs)
            })
        } else {
            return Ok(());
        };
        self.looked_at = Instant::now();
        let outage = match looked {
            Ok(()) => None,
            Err(Error::Unavailable(why)) => Some(why),
            Err(error) => return Err(error),
        };
        match (&self.outage, &outage) {
            (None, Some(why)) => log::warn!("{why}. Waiting for it"),
            (Some(_), None) => log::info!("Kafka answers again"),
            _ => {}
        }
        self.outage = outage;
        Ok(())
    }

    fn give(&mut self, limit: Limit) -> Result<Option<Chunk>> {
        let is_over = self.is_at_ends();
        let sorts = self.barriers.front().is_some_and(|barrier| barrier.sorts);
        let is_ready = |Topic { fetched, must_sort, ddl, .. }: &Topic| {
            let awaits_barrier = *must_sort && sorts && ddl.is_none() && fetched.size() < MAX_SORTED_BYTES;
            !fetched.entries.is_empty() && !awaits_barrier && (is_over || !fetched.awaits_insert)
        };
        let Some((name, topic)) = self.topics.iter_mut().find(|(_, topic)| is_ready(topic)) else { return Ok(None) };
        let registry = self.options.registry.as_ref();
        let schemas = registry.map(|registry| topic.fetched.schema_ids().look_up(registry)).transpose()?;
        if std::mem::take(&mut topic.must_sort) {
            topic.fetched.sort_by_time();
        }
        let (batch, ddl, name) = (topic.fetched.take(limit), topic.ddl.take(), name.clone());
        for (partition, last) in batch.last_messages() {
            self.offsets.advance(&name, partition, PartitionOffset { next: last.0 + 1, last: Some(last) });
        }
        let (options, intake, facts) = (self.options.clone(), self.intake.clone(), self.facts_of(&name));
        let (records, bytes) = (batch.records(), batch.size());
        let decode = Box::new(move || batch.decode(&options, &intake, facts, schemas));
        Ok(Some(Chunk { ddl, ..Chunk::new(records, bytes, decode) }))
    }

    fn facts_of(&self, topic: &str) -> TopicFacts {
        TopicFacts {
            name: topic.into(),
            generation: self.offsets.generations.get(topic).copied().unwrap_or(0),
            is_partitioned: self.topics[topic].partitions.len() > 1,
        }
    }

    /// Moves the position over offsets that held no message.
    fn catch_up(&mut self) {
        for (name, topic) in self.topics.iter().filter(|(_, topic)| topic.fetched.entries.is_empty()) {
            for (progress, FetchedPartition { taken, .. }) in
                self.offsets.topics.get_mut(name).into_iter().flatten().zip(&topic.partitions)
            {
                self.has_moved |= std::mem::replace(&mut progress.next, *taken) != *taken;
            }
        }
        if self.offsets.loading_since.is_some() && self.offsets.has_reached(&self.first_ends) {
            self.offsets.loading_since = None;
            self.has_moved = true;
        }
    }
}

impl Reader for KafkaReader {
    fn next(&mut self, limit: Limit) -> Result<Next> {
        if self.intake.survey.is_some() && self.options.cluster.stop.is_raised() {
            return Err(Error::stopped());
        }
        if !self.must_settle
            && let Some(chunk) = self.give(limit)?
        {
            return Ok(Next::Chunk(chunk));
        }
        self.look_around()?;
        if !self.must_settle
            && let Some(chunk) = self.give_remote(limit)?
        {
            return Ok(Next::Chunk(chunk));
        }
        self.must_settle |= self.assignments.should_deal();
        if !self.must_settle && !self.is_at_ends() {
            self.poll(limit)?;
        }
        if !self.must_settle {
            self.pass_barriers()?;
            if let Some(chunk) = self.give(limit)? {
                return Ok(Next::Chunk(chunk));
            }
            if self.is_bounded() {
                self.pass_markers();
            }
            self.catch_up();
        }
        let is_over = self.is_at_ends() && self.topics.values().all(|topic| topic.fetched.entries.is_empty());
        Ok(match std::mem::take(&mut self.has_moved) {
            true => Next::Moved,
            false if is_over && self.once => Next::End,
            false if is_over || self.must_settle => Next::Idle(POLL),
            false => Next::Idle(self.assignments.patience().min(Duration::from_millis(1))),
        })
    }

    fn backlog(&self) -> Option<Backlog> {
        let mut backlog = Backlog { unit: Unit::Records, done: 0, left: 0 };
        for (name, topic) in &self.topics {
            for (FetchedPartition { taken, .. }, high) in topic.partitions.iter().zip(self.highs.get(name)?) {
                backlog.done += *taken.max(&0) as u64;
                backlog.left += (high - taken).max(0) as u64;
            }
        }
        (self.outage.is_none() && !self.must_settle).then_some(backlog)
    }

    fn outage(&self) -> Option<String> {
        self.outage.clone()
    }

    fn stay_with_leader(&mut self) {
        self.stays_with_leader = true;
        self.must_settle |= self.assignments.has_any();
    }

    fn position(&self) -> Result<Position> {
        self.was_cut_at_ends.set(self.is_at_ends());
        to_position(&self.offsets)
    }
}
