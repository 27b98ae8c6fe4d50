//! Turns a file group's buffered changes into files.
//!
//! | Table | Early flush | At the barrier |
//! |---|---|---|
//! | merge-on-read | a base file for a new group, else logs | the same |
//! | copy-on-write | a spill | one merge of base file, spills and buffer |
//! | bulk insert | a sorted spill | one merge into full-size files |

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};

use super::gaps::{self, Gaps};
use super::messages::Change;
use super::{Operation, Target, bulk};
use crate::error::Result;
use crate::hudi::base_file::BATCH_ROWS;
use crate::hudi::data_writer::{Counts, DataWriter};
use crate::hudi::fold::Fold;
use crate::hudi::log::{Block, Deletes};
use crate::hudi::merge::{SliceReader, in_batches};
use crate::hudi::metadata::WriteStat;
use crate::hudi::ordering::{NULL_INT, OrderingColumn, OwnedOrdering};
use crate::hudi::time::InstantTime;
use crate::hudi::tombstones::{self, Tombstone};
use crate::hudi::view::{DataFile, FileSlice, GroupId};

/// Small batches are joined up to this size.
const JOINED_BYTES: usize = 8 << 20;

/// Changes to one group, in source order for each key.
pub struct Run {
    pub rows: RecordBatch,
    pub changes: Vec<Change>,
    /// With the record index: for each delete, the ordering value of the row it removes.
    pub removed: Vec<OwnedOrdering>,
    pub gaps: Gaps,
}

pub enum Flush {
    Group { files: GroupFiles, runs: Vec<Run>, is_final: bool },
    Tombstones(Vec<Tombstone>),
}

impl Flush {
    pub fn run(self, target: &Target, writer: &DataWriter) -> Result<(Option<GroupFiles>, Vec<WriteStat>)> {
        match self {
            Self::Tombstones(all) => tombstones::write(writer, all).map(|()| (None, Vec::new())),
            Self::Group { mut files, runs, is_final } => {
                let group = files.group.clone();
                let net = |runs| Net::of(target, writer, &group, runs);
                let stats = match (target.spec.is_bulk(), writer.table.config.is_merge_on_read()) {
                    (true, _) => files.load_in_bulk(target, writer, runs, is_final)?,
                    (false, true) => files.append(target, writer, net(runs)?)?,
                    (false, false) => files.rewrite(writer, net(runs)?, is_final)?,
                };
                Ok((Some(files), stats))
            }
        }
    }
}

/// The last change of each key.
pub struct Net {
    /// Each batch with the rows of it that are written. They are picked out only as they are needed.
    pub rows: Vec<(RecordBatch, BooleanArray)>,
    pub deletes: Deletes,
    pub counts: Counts,
}

impl Net {
    fn of(target: &Target, writer: &DataWriter, group: &GroupId, runs: Vec<Run>) -> Result<Self> {
        // With the record index the assigner has already compared ordering values.
        let ordering = if target.spec.has_record_index() { &[] } else { &target.spec.layout.ordering[..] };
        // Whether the key was new to the group when this flush first met it.
        let mut is_new: Vec<Vec<_>> =
            runs.iter().map(|run| run.changes.iter().map(|change| *change == Change::Insert).collect()).collect();
        // As in a load: the record index lets a key be new to a group again only after a delete.
        let are_distinct = target.spec.has_record_index() && is_new.iter().flatten().all(|is_new| *is_new);
        let wins = if are_distinct || target.spec.operation == Operation::Insert {
            is_new.clone()
        } else {
            let mut fold = Fold::with_capacity(is_new.iter().map(Vec::len).sum());
            for run in &runs {
                fold.add(
                    run.rows.column(0).as_string().clone(),
                    OrderingColumn::of(&run.rows, ordering)?,
                    |old, new| {
                        is_new[new.run as usize][new.row as usize] = is_new[old.run as usize][old.row as usize];
                    },
                );
            }
            fold.wins
        };

        let (mut rows, mut deleted, mut removed, mut counts) = (Vec::new(), Vec::new(), Vec::new(), Counts::default());
        for ((run, wins), is_new) in runs.into_iter().zip(wins).zip(is_new) {
            let mask = |wanted: fn(Change, bool) -> bool| -> BooleanArray {
                (0..wins.len()).map(|row| wins[row] && wanted(run.changes[row], is_new[row])).collect::<Vec<_>>().into()
            };
            let (written, gone) = (
                mask(|change, _| change != Change::Delete),
                mask(|change, is_new| change == Change::Delete && !is_new),
            );
            let inserts = mask(|change, is_new| change != Change::Delete && is_new).true_count() as u64;
            counts.add(Counts {
                inserts,
                updates: written.true_count() as u64 - inserts,
                deletes: gone.true_count() as u64,
            });
            if gone.true_count() > 0 {
                deleted.push(filter_record_batch(&run.rows, &gone)?);
                let deletes = (0..wins.len()).filter(|row| run.changes[*row] == Change::Delete);
                removed.extend(deletes.zip(run.removed).filter(|(row, _)| gone.value(*row)).map(|(_, value)| value));
            }
            if written.true_count() > 0 {
                rows.push((run.rows, written, run.gaps));
            }
        }
        let rows = gaps::fill_from_table(target, writer, group, rows)?;
        let deleted = concat_batches(&target.keyed_columns, &deleted)?;
        let ordering = match target.spec.keeps_tombstones() {
            // Each ties with the row it removes. Hudi 1.0 fails on a row that follows a delete without a value.
            true => vec![OrderingColumn::from_values(
                removed.iter().map(|value| Some(value.value()).filter(|value| *value != NULL_INT)),
            )],
            false => OrderingColumn::of(&deleted, ordering)?,
        };
        let deletes = Deletes { keys: deleted.column(0).as_string().clone(), ordering };
        Ok(Self { rows, deletes, counts })
    }
}

/// The written rows, stamped, in batches large enough to encode well and small enough to end a file near its limit.
fn stamped(writer: &DataWriter, rows: Vec<(RecordBatch, BooleanArray)>) -> impl Iterator<Item = Result<RecordBatch>> {
    let mut rows = rows.into_iter().flat_map(|(batch, written)| {
        let masks = (0..written.len()).step_by(BATCH_ROWS);
        in_batches(batch).zip(masks).map(move |(part, start)| (written.slice(start, part.num_rows()), part))
    });
    let mut next = move || -> Result<Option<RecordBatch>> {
        let (mut batches, mut count, mut bytes) = (Vec::new(), 0, 0);
        while count < BATCH_ROWS / 8
            && (batches.is_empty() || bytes < JOINED_BYTES)
            && let Some((written, batch)) = rows.next()
        {
            batches.extend(Some(filter_record_batch(&batch, &written)?).filter(|kept| kept.num_rows() > 0));
            count += written.true_count();
            bytes += batch.get_array_memory_size();
        }
        batches.first().map(|first| writer.stamp(&concat_batches(first.schema_ref(), &batches)?)).transpose()
    };
    std::iter::from_fn(move || next().transpose())
}

/// What an instant has written for one group so far.
pub struct GroupFiles {
    group: GroupId,
    has_base: bool,
    logs: u32,
    spills: Vec<DataFile>,
    spilled_counts: Counts,
}

impl GroupFiles {
    pub fn new(group: GroupId) -> Self {
        Self { group, has_base: false, logs: 0, spills: Vec::new(), spilled_counts: Counts::default() }
    }

    pub fn group(&self) -> &GroupId {
        &self.group
    }

    pub fn has_spills(&self) -> bool {
        !self.spills.is_empty()
    }

    fn append(&mut self, target: &Target, writer: &DataWriter, net: Net) -> Result<Vec<WriteStat>> {
        if !self.has_base && writer.view.group(&self.group).is_none() {
            return self.begin_group(writer, net);
        }
        let mut stats = writer.write_logs(
            &self.group,
            self.logs + 1,
            stamped(writer, net.rows),
            &net.deletes,
            target.spec.file_size.max,
        )?;
        self.logs += stats.len() as u32;
        stats.last_mut().into_iter().for_each(|last| net.counts.record_in(last));
        Ok(stats)
    }

    /// A group begins with a base file, so that read-optimized queries see it. It has nothing to delete yet.
    fn begin_group(&mut self, writer: &DataWriter, net: Net) -> Result<Vec<WriteStat>> {
        if net.rows.is_empty() {
            return Ok(Vec::new());
        }
        let mut stat =
            writer.write_base(&FileSlice::empty(self.group.clone()), &mut stamped(writer, net.rows), u64::MAX)?;
        Counts { inserts: net.counts.inserts + net.counts.updates, ..Counts::default() }.record_in(&mut stat);
        self.has_base = true;
        Ok(vec![stat])
    }

    fn rewrite(&mut self, writer: &DataWriter, net: Net, is_final: bool) -> Result<Vec<WriteStat>> {
        self.spilled_counts.add(net.counts);
        if !is_final {
            self.spills.extend(writer.spill(&self.group, stamped(writer, net.rows), &net.deletes)?);
            return Ok(Vec::new());
        }
        let previous = match writer.view.slice(&self.group, InstantTime::MAX) {
            None if self.spills.is_empty() => return self.begin_group(writer, net),
            _ if self.spills.is_empty() && net.rows.is_empty() && net.deletes.keys.is_empty() => return Ok(Vec::new()),
            slice => slice.unwrap_or_else(|| FileSlice::empty(self.group.clone())),
        };
        let reader = SliceReader::new(writer.table.clone(), &writer.schema, writer.carried_columns()?)?;
        let mut blocks = reader.blocks(&self.spills)?;
        self.delete_spills(writer)?;
        for rows in stamped(writer, net.rows) {
            blocks.push(Block::Rows(rows?));
        }
        blocks.push(Block::Deletes(net.deletes));
        let mut stat = writer.write_base(&previous, &mut reader.merge(previous.base.as_ref(), blocks)?, u64::MAX)?;
        self.spilled_counts.record_in(&mut stat);
        Ok(vec![stat])
    }

    fn load_in_bulk(
        &mut self,
        target: &Target,
        writer: &DataWriter,
        runs: Vec<Run>,
        is_final: bool,
    ) -> Result<Vec<WriteStat>> {
        let sorted = bulk::sort(target, runs.into_iter().map(|run| run.rows).collect())?;
        if !is_final {
            self.spills.push(bulk::spill(target, writer, sorted)?);
            return Ok(Vec::new());
        }
        let stats = bulk::write_files(target, writer, &self.group.partition, &self.spills, sorted)?;
        self.delete_spills(writer)?;
        Ok(stats)
    }

    fn delete_spills(&mut self, writer: &DataWriter) -> Result<()> {
        self.spills.drain(..).try_for_each(|spill| writer.table.storage.delete(&spill.path))
    }
}
