//! Commits that empty a table first.
//!
//! A truncate may come in the middle of a checkpoint, when files are already written, so each one begins a new
//! generation of the checkpoint's files. The commit has the last generation, and an empty base file for every
//! other file group. A replacecommit will not do: an instant's action is fixed before its first file.

use std::collections::{BTreeMap, HashSet};

use crate::base::error::Result;
use crate::hudi::data_writer::DataWriter;
use crate::hudi::metadata::WriteStat;
use crate::hudi::tombstones;
use crate::hudi::view::GroupId;
use crate::storage::join;

/// The files of a checkpoint, by generation.
#[derive(Default)]
pub struct Written(BTreeMap<u32, Vec<WriteStat>>);

impl Written {
    /// Adds files to a generation, which counts as begun even if there are none.
    pub fn add(&mut self, generation: u32, stats: Vec<WriteStat>) {
        self.0.entry(generation).or_default().extend(stats);
    }

    /// Whether the checkpoint has truncated the table.
    pub fn truncates(&self) -> bool {
        self.0.keys().any(|generation| *generation > 0)
    }

    /// The files to commit. No others of the instant are left.
    pub fn into_files(mut self, writer: &DataWriter) -> Result<Vec<WriteStat>> {
        let (generation, mut stats) = self.0.pop_last().unwrap_or_default();
        if generation == 0 {
            return Ok(stats);
        }
        let last = writer.in_generation(generation);
        for earlier in self.0.values().flatten() {
            writer.table.storage.delete(&join(earlier.partition(), earlier.file_name()))?;
        }
        tombstones::delete_earlier_generations(&last)?;
        let begun: HashSet<_> = stats.iter().map(GroupId::of).collect();
        for slice in writer.view.latest_slices().filter(|slice| !begun.contains(&slice.group)) {
            stats.push(last.write_base(&slice, &mut std::iter::empty(), u64::MAX)?);
        }
        Ok(stats)
    }
}
