//! Gives out what other processes have fetched, and moves the position with it.

use super::KafkaReader;
use crate::base::error::Result;
use crate::source::kafka::partition::FetchedPartition;
use crate::source::kafka::remote::{HeldBatch, PartitionSplit, Progress, RemoteBatch};
use crate::source::{Chunk, Limit, Split};

impl KafkaReader {
    /// Leaves some of these partitions to other processes, unless it must see to their order among each other.
    pub(super) fn deal(&mut self, wanted: &[(String, usize)]) -> Result<()> {
        let is_undisturbed = self.barriers.is_empty() && (self.once || self.ends.is_none());
        if !is_undisturbed || self.stays_with_leader || !self.intake.has_fixed_table() || self.intake.survey.is_some() {
            return Ok(());
        }
        let mut splits = Vec::new();
        for (name, partition) in wanted.iter().map(|(name, partition)| (name, *partition)) {
            let topic = &self.topics[name];
            // The chunks of a topic with one partition keep a changed key's two messages together.
            if topic.partitions.len() > 1 && partition < topic.first_empty {
                let (offset, end) = (self.fetch_offset(name, partition), self.end(name, partition));
                let fetched = topic.partitions[partition];
                splits.push(PartitionSplit { topic: name.clone(), partition, offset, fetched, end });
            }
        }
        self.assignments.deal(&self.options.source_name, &splits)
    }

    /// The next batch of another process. `None` once each has had its turn.
    pub(super) fn give_remote(&mut self, limit: Limit) -> Result<Option<Chunk>> {
        while let Some((progress, batch)) = self.assignments.next(&self.options.source_name, limit) {
            // After an error, what follows in those partitions must not be given either.
            let chunk = self.follow(progress, batch).inspect_err(|_| self.must_settle = true)?;
            if chunk.is_some() {
                return Ok(chunk);
            }
        }
        Ok(None)
    }

    fn follow(&mut self, progress: Progress, batch: Option<RemoteBatch>) -> Result<Option<Chunk>> {
        let Progress { topic, partitions, batch: summary } = progress;
        for moved in &partitions {
            self.pass_missing(&topic, moved.partition, moved.missing.clone().unwrap_or_default())?;
        }
        let registry = self.options.registry.as_ref().zip(summary.as_ref());
        let schemas = registry.map(|(registry, summary)| summary.schema_ids.look_up(registry)).transpose()?;
        for moved in partitions {
            self.offsets.advance(&topic, moved.partition, moved.offset);
            if let Some(own) = self.topics.get_mut(&topic) {
                own.partitions[moved.partition] = FetchedPartition::at(moved.offset.next);
            }
        }
        let Some((summary, batch)) = summary.zip(batch) else {
            self.has_moved = true;
            return Ok(None);
        };
        let (options, intake, facts) = (self.options.clone(), self.intake.clone(), self.facts_of(&topic));
        let held = HeldBatch { rank: batch.rank(), number: summary.number, topic, generation: facts.generation };
        let decode = Box::new(move || batch.messages()?.decode(&options, &intake, facts, schemas));
        Ok(Some(Chunk { split: Some(Split::Kafka(held)), ..Chunk::new(summary.records, summary.bytes, decode) }))
    }
}
