//! Makes a snapshot of the last one. Only the file groups that have changed are read, and only their manifests written.

use std::collections::{BTreeMap, HashSet};

use super::Publication;
use super::manifest::{self, ManifestWriter};
use super::slice::{DataEntry, SliceWriter};
use super::state::{self, ManifestList, Shard, ViewState};
use crate::base::error::{Error, Result};
use crate::hudi::keygen::KeyHash;
use crate::hudi::schema::TableSchema;
use crate::hudi::time::InstantTime;
use crate::hudi::view::FileSlice;
use crate::storage::join;

/// A new file group joins the last shard until that has so many. Groups of one age tend to change together.
const GROUPS_IN_SHARD: usize = 128;

/// A shard's entries, by file group.
type Entries = BTreeMap<String, Vec<DataEntry>>;

/// Why no snapshot was made.
pub enum SnapshotError {
    /// A file has several values in a partition column.
    MixedPartition,
    Other(Error),
}

impl From<Error> for SnapshotError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// A snapshot whose files are written, and that is not committed yet.
pub struct WrittenSnapshot {
    pub id: i64,
    pub manifest_list: ManifestList,
    pub shards: Vec<Shard>,
}

/// A snapshot while it is being written.
pub struct Publishing<'a> {
    publication: &'a Publication,
    state: &'a ViewState,
    id: i64,
    slices: SliceWriter<'a>,
    manifests: ManifestWriter<'a>,
    /// By group, each with its checksum.
    latest: BTreeMap<String, (FileSlice, u64)>,
    /// The view's own files that the last snapshot has, and this one does not.
    retired: Vec<String>,
}

fn checksum(slice: &FileSlice, generation: u64) -> u64 {
    let names: String = slice.files().map(|file| format!("{}:{}/", file.name(), file.size)).collect();
    u128::from_le_bytes(KeyHash::of(&format!("{generation}/{names}")).to_bytes()) as u64
}

impl<'a> Publishing<'a> {
    /// `state` has the snapshot's columns and partitions.
    pub fn new(publication: &'a Publication, schema: &'a TableSchema, state: &'a ViewState) -> Result<Self> {
        let id = (uuid::Uuid::new_v4().as_u64_pair().1 >> 1) as i64;
        let described = |slice: FileSlice| {
            let checksum = checksum(&slice, state.generation);
            (join(&slice.group.partition, &slice.group.file_id), (slice, checksum))
        };
        Ok(Self {
            slices: SliceWriter::new(&publication.table, schema, state, id)?,
            manifests: ManifestWriter::new(&publication.table.storage, schema, state, id)?,
            latest: publication.files.latest_slices().map(described).collect(),
            retired: Vec::new(),
            publication,
            state,
            id,
        })
    }

    /// `None` if it would be the same as the last. `instant` is the table's last write.
    pub fn write_snapshot(mut self, instant: InstantTime) -> Result<Option<WrittenSnapshot>, SnapshotError> {
        let (state, storage) = (self.state, &self.publication.table.storage);
        let wanted = self.deal_groups();
        let is_same = |last: &&state::Snapshot| last.instant == instant && last.schema_id == state.schema_id();
        if state.snapshots.last().filter(is_same).is_some()
            && wanted.iter().eq(state.shards.iter().map(|own| &own.slices))
        {
            return Ok(None);
        }
        let mut shards = Vec::new();
        for (place, slices) in wanted.into_iter().enumerate() {
            match state.shards.get(place) {
                Some(earlier) if earlier.slices == slices => shards.push(earlier.clone()),
                earlier => shards.extend(self.write_shard(earlier, slices)?),
            }
        }
        let manifests: Vec<_> = shards.iter().flat_map(|shard| &shard.manifests).collect();
        let manifest_list =
            ManifestList { path: self.manifests.list(&manifests)?, totals: manifest::totals(&manifests) };
        self.retired.extend(state.snapshots.last().map(|last| last.manifest_list.path.clone()));
        super::garbage::retire(storage, state, &self.retired)?;
        Ok(Some(WrittenSnapshot { id: self.id, manifest_list, shards }))
    }

    /// What [`Shard::slices`] must be in each shard.
    fn deal_groups(&self) -> Vec<BTreeMap<String, u64>> {
        let now = |group: &String| Some((group.clone(), self.latest.get(group)?.1));
        let mut shards: Vec<BTreeMap<_, _>> =
            self.state.shards.iter().map(|shard| shard.slices.keys().filter_map(now).collect()).collect();
        let known: HashSet<_> = self.state.shards.iter().flat_map(|shard| shard.slices.keys()).collect();
        for (group, (_, checksum)) in self.latest.iter().filter(|(group, _)| !known.contains(group)) {
            match shards.last_mut().filter(|last| last.len() < GROUPS_IN_SHARD) {
                Some(last) => drop(last.insert(group.clone(), *checksum)),
                None => shards.push([(group.clone(), *checksum)].into()),
            }
        }
        shards
    }

    /// `None` if it has no group left.
    fn write_shard(
        &mut self,
        earlier: Option<&Shard>,
        slices: BTreeMap<String, u64>,
    ) -> Result<Option<Shard>, SnapshotError> {
        let storage = &self.publication.table.storage;
        let before: Entries =
            earlier.map(|own| state::load(storage, &own.entries_path)).transpose()?.unwrap_or_default();
        let mut entries = Entries::new();
        for (group, checksum) in &slices {
            let own = before.get(group).map_or(&[][..], Vec::as_slice);
            let is_unchanged = earlier.is_some_and(|earlier| earlier.slices.get(group) == Some(checksum));
            let now = if is_unchanged { own.to_vec() } else { self.slices.entries(&self.latest[group].0, own)? };
            entries.insert(group.clone(), now);
        }
        let kept: HashSet<_> = entries.values().flatten().flat_map(DataEntry::own_paths).collect();
        let paths = before.values().flatten().flat_map(DataEntry::own_paths);
        self.retired.extend(paths.filter(|path| !kept.contains(path)).cloned());
        self.retired
            .extend(earlier.iter().flat_map(|earlier| &earlier.manifests).map(|manifest| manifest.path.clone()));
        if slices.is_empty() {
            return Ok(None);
        }
        let entries_path = self.state.new_path(state::FOLDER, "");
        state::save(storage, &entries_path, &entries)?;
        let manifests = self.manifests.manifests(&entries.values().flatten().collect::<Vec<_>>())?;
        Ok(Some(Shard { slices, entries_path, manifests }))
    }
}
