//! Which file group a new key goes to.
//!
//! Each group has one home worker, whose assigner fills it, so assigners need no agreement. An assigner opens a group
//! only when none of its own in that partition is small. Before that, it gives its first few keys of a new partition to
//! the group that all assigners know to be that partition's first. So a small partition has one group, not one for each worker.

use std::collections::HashSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::WriteContext;
use crate::hudi::bucket::{bucket_of, bucket_of_file, file_id_of};
use crate::hudi::file_name::{first_file_id, new_file_id};
use crate::hudi::keygen::KeyHash;
use crate::hudi::view::{FileSlice, GroupId};
use crate::state::stable_hash;

/// What the meta columns add to a stored row.
const META_BYTES: usize = 16;
/// A merge's work and memory follow its keys, so a group of very narrow rows is full with so many.
const MOST_ROWS: u64 = 6_000_000;
const ROWS_BEFORE_SKEW_CHECK: u64 = 10_000;
/// The other assigners together add no more than one part in so many to the first group of a partition.
const SHARED_PART: u64 = 64;

/// What stands for a group on any worker, and in any later job.
pub type StableId = [u8; 8];

/// Deals each partition's groups out to the workers, smallest first, so that each gets a small one.
pub fn deal(slices: impl Iterator<Item = FileSlice>, workers: usize) -> Vec<(FileSlice, usize)> {
    let mut slices: Vec<_> = slices.collect();
    slices.sort_by_cached_key(|slice| (slice.group.partition.clone(), slice.base_bytes() + slice.log_bytes()));
    let partitions = slices.chunk_by(|a, b| a.group.partition == b.group.partition);
    let homes = |groups: &[FileSlice]| {
        let first = home_of(&groups[0].group.partition, workers);
        (0..groups.len()).map(move |place| (first + place) % workers)
    };
    let homes: Vec<_> = partitions.flat_map(homes).collect();
    slices.into_iter().zip(homes).collect()
}

fn home_of(partition: &str, workers: usize) -> usize {
    KeyHash::of(partition).worker(workers)
}

/// A hash of its partition and its file id.
pub fn stable_id(group: &GroupId) -> StableId {
    stable_hash(format!("{}/{}", group.partition, group.file_id).as_bytes()).to_le_bytes()
}

/// A file group, with the worker that fills and writes it.
pub struct PlacedGroup {
    pub id: Arc<GroupId>,
    pub home: usize,
    pub stable_id: StableId,
    /// As far as this assigner knows.
    rows: u64,
    is_closed: bool,
}

#[derive(Default)]
struct Partition {
    path: Arc<str>,
    /// The groups at home here.
    own: Vec<u32>,
    filling: Option<u32>,
    /// It had groups when the table was opened.
    is_stored: bool,
    /// Unless it is stored, its first group.
    first: Option<u32>,
    buckets: HashMap<u32, u32>,
}

/// The file groups of one table, as one bucket assigner knows them.
pub struct Placement {
    context: Arc<WriteContext>,
    /// Its own, and how many all processes have.
    pub worker: usize,
    pub workers: usize,
    /// Those of [`WriteContext::slices`] first, so that their numbers are the same on every worker.
    pub groups: Vec<PlacedGroup>,
    numbers: HashMap<StableId, u32>,
    partitions: Vec<Partition>,
    partition_numbers: HashMap<Arc<str>, u32>,
    /// Which partition each group is in.
    partition_of: Vec<u32>,
    /// How much it may add to another's group, and to its own.
    most_bytes: [u64; 2],
    bytes_per_row: f64,
    is_measured: bool,
    bucket_rows: HashMap<u32, u64>,
    bucketed_rows: u64,
}

impl Placement {
    /// Begins with the groups that the table was opened with. `workers` are those of all processes.
    pub fn new(context: Arc<WriteContext>, worker: usize, workers: usize) -> Self {
        let max = context.spec.file_size.max;
        let mut placement = Self {
            most_bytes: [max / SHARED_PART / (workers as u64 - 1).max(1), max],
            context: context.clone(),
            worker,
            workers,
            groups: Vec::new(),
            numbers: HashMap::default(),
            partitions: Vec::new(),
            partition_numbers: HashMap::default(),
            partition_of: Vec::new(),
            bytes_per_row: 1.0,
            is_measured: false,
            bucket_rows: HashMap::default(),
            bucketed_rows: 0,
        };
        for (slice, home) in &context.slices {
            let partition = placement.partition(&slice.group.partition);
            // Full until the index bootstrap has counted its rows.
            let group = PlacedGroup {
                id: slice.group.clone().into(),
                home: *home,
                stable_id: stable_id(&slice.group),
                rows: u64::MAX / 2,
                is_closed: context.is_closed(slice, context.opened_at),
            };
            let number = placement.add(partition, group);
            placement.partitions[partition as usize].is_stored = true;
            if let Some(bucket) = context.spec.layout.buckets.and(bucket_of_file(&slice.group.file_id)) {
                placement.partitions[partition as usize].buckets.insert(bucket, number);
            }
        }
        placement
    }

    fn add(&mut self, partition: u32, group: PlacedGroup) -> u32 {
        let number = self.groups.len() as u32;
        if group.home == self.worker {
            self.partitions[partition as usize].own.push(number);
        }
        self.numbers.insert(group.stable_id, number);
        self.groups.push(group);
        self.partition_of.push(partition);
        number
    }

    fn open(&mut self, partition: u32, file_id: &str, home: usize) -> u32 {
        let id = GroupId { partition: self.partitions[partition as usize].path.clone(), file_id: file_id.into() };
        self.add(partition, PlacedGroup { stable_id: stable_id(&id), id: id.into(), home, rows: 0, is_closed: false })
    }

    /// The number that stands for a partition path.
    pub fn partition(&mut self, path: &Arc<str>) -> u32 {
        if let Some(number) = self.partition_numbers.get(path) {
            return *number;
        }
        let number = self.partitions.len() as u32;
        self.partitions.push(Partition { path: path.clone(), ..Partition::default() });
        self.partition_numbers.insert(path.clone(), number);
        number
    }

    /// That of the group with this number.
    #[inline]
    pub fn stable_id(&self, group: u32) -> StableId {
        self.groups[group as usize].stable_id
    }

    /// The number of the group with this [stable id](Self::stable_id).
    pub fn number_of(&self, stable_id: StableId) -> Option<u32> {
        self.numbers.get(&stable_id).copied()
    }

    /// The number of the partition that a group is in.
    pub fn partition_of(&self, group: u32) -> u32 {
        self.partition_of[group as usize]
    }

    /// Takes note of the rows that the index bootstrap has counted in a group.
    pub fn set_rows(&mut self, group: u32, rows: u64) {
        self.groups[group as usize].rows = rows;
    }

    /// Rows are taken to be as large on disk as in memory until a file shows their size.
    pub fn estimate(&mut self, bytes_in_memory: usize) {
        if !self.is_measured {
            self.bytes_per_row = (bytes_in_memory + META_BYTES) as f64;
        }
    }

    /// Takes the size of a row on disk from a base file, in place of the estimate.
    pub fn measure(&mut self, bytes_per_row: f64) {
        (self.bytes_per_row, self.is_measured) = (bytes_per_row, true);
    }

    /// After a truncate: every group has no rows, and may be filled again.
    pub fn empty(&mut self) {
        self.groups.iter_mut().for_each(|group| (group.rows, group.is_closed) = (0, false));
    }

    /// These groups get no new keys from now on, and all others may.
    pub fn close(&mut self, closed: &HashSet<GroupId>) {
        self.groups.iter_mut().for_each(|group| group.is_closed = closed.contains(&*group.id));
    }

    /// The group for a new row.
    #[inline(always)]
    pub fn place(&mut self, partition: u32, record_key: &str) -> u32 {
        match self.partitions[partition as usize].filling.filter(|group| self.has_room(*group)) {
            Some(group) => {
                self.groups[group as usize].rows += 1;
                group
            }
            None => self.place_anew(partition, record_key),
        }
    }

    /// A partition with buckets has no group that is being filled.
    fn place_anew(&mut self, partition: u32, record_key: &str) -> u32 {
        let spec = &self.context.spec;
        if let Some(buckets) = spec.layout.buckets {
            return self.bucket(partition, bucket_of(record_key, &spec.layout.key, buckets), buckets);
        }
        let state = &self.partitions[partition as usize];
        let group = match state.filling {
            Some(group) if spec.is_bulk() => group,
            // One writer sorts the whole partition, and cuts it into files itself.
            None if spec.is_bulk() => self.open(partition, "", home_of(&state.path, self.workers)),
            _ => self.next_group(partition),
        };
        self.partitions[partition as usize].filling = Some(group);
        self.groups[group as usize].rows += 1;
        group
    }

    #[inline]
    fn is_under(&self, group: u32, bytes: u64) -> bool {
        let group = &self.groups[group as usize];
        !group.is_closed && group.rows < MOST_ROWS && (group.rows as f64 * self.bytes_per_row) < bytes as f64
    }

    /// Whether this assigner may add a row to the group that it is filling.
    #[inline]
    fn has_room(&self, group: u32) -> bool {
        let is_own = self.groups[group as usize].home == self.worker;
        self.is_under(group, self.most_bytes[usize::from(is_own)])
    }

    /// The group to fill when the last has no room, or there is none.
    fn next_group(&mut self, partition: u32) -> u32 {
        let state = &self.partitions[partition as usize];
        if !state.is_stored && state.first.is_none() {
            let file_id = first_file_id(self.context.opening_id, &state.path);
            let first = self.open(partition, &file_id, home_of(&state.path, self.workers));
            return *self.partitions[partition as usize].first.insert(first);
        }
        let small = state.own.iter().copied().find(|group| self.is_under(*group, self.context.spec.file_size.small));
        small.unwrap_or_else(|| self.open(partition, &new_file_id(), self.worker))
    }

    /// Takes note that a row has left the group, which makes room in it.
    pub fn remove_row(&mut self, group: u32) {
        let rows = &mut self.groups[group as usize].rows;
        *rows = rows.saturating_sub(1);
    }

    fn bucket(&mut self, partition: u32, bucket: u32, buckets: u32) -> u32 {
        self.watch_skew(bucket, buckets);
        let state = &self.partitions[partition as usize];
        if let Some(group) = state.buckets.get(&bucket) {
            return *group;
        }
        let group = self.open(
            partition,
            &file_id_of(bucket, &self.context.table.timeline),
            (home_of(&state.path, self.workers) + bucket as usize) % self.workers,
        );
        self.partitions[partition as usize].buckets.insert(bucket, group);
        group
    }

    fn watch_skew(&mut self, bucket: u32, buckets: u32) {
        if self.worker != 0 || self.bucketed_rows >= ROWS_BEFORE_SKEW_CHECK {
            return;
        }
        *self.bucket_rows.entry(bucket).or_default() += 1;
        self.bucketed_rows += 1;
        let fullest =
            || self.bucket_rows.values().max().map_or(0.0, |rows| *rows as f64 / ROWS_BEFORE_SKEW_CHECK as f64);
        if self.bucketed_rows == ROWS_BEFORE_SKEW_CHECK
            && buckets > 1
            && fullest() > (4.0 / f64::from(buckets)).clamp(0.01, 0.9)
        {
            log::warn!(
                "{}: {:.0}% of the first changes go to one of {buckets} buckets. Hudi hashes only parts of a key \
                 that holds both `:` and `,`; `index: record` has no such skew",
                self.context.spec.name,
                fullest() * 100.0
            );
        }
    }
}
