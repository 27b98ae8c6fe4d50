//! Reads a file slice of a metadata table. Its base file and each of its log blocks are sorted, and are merged as they
//! stream past.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use bytes::Bytes;

use super::{MetadataPartition, SCHEMA, record};
use crate::base::error::{Error, Result};
use crate::hudi::Stream;
use crate::hudi::hfile::HFile;
use crate::hudi::log::{SortedBlock, sorted_blocks};
use crate::hudi::view::{DataFile, FileSlice};
use crate::storage::{OpenFile, Storage};

/// A file up to this size is fetched whole, in one request.
const WHOLE_FILE_BYTES: u64 = 256 << 10;
/// The same for a file list on a server, which a start reads whole, and a query in several places.
const WHOLE_FILE_LIST_BYTES: u64 = 8 << 20;

/// An open slice.
pub struct MetadataSlice {
    partition: MetadataPartition,
    /// The oldest first.
    blocks: Vec<SortedBlock>,
}

fn open_file(storage: &Storage, partition: &MetadataPartition, file: &DataFile) -> Result<OpenFile> {
    let is_remote_list = storage.is_remote() && *partition == MetadataPartition::Files;
    match file.size <= if is_remote_list { WHOLE_FILE_LIST_BYTES } else { WHOLE_FILE_BYTES } {
        true => Ok(OpenFile::from_bytes(&storage.full_path(&file.path), storage.get(&file.path)?)),
        false => storage.open(&file.path),
    }
}

impl MetadataSlice {
    /// A file that another engine has written counts as damaged.
    pub fn open(storage: &Storage, partition: &MetadataPartition, slice: &FileSlice) -> Result<Self> {
        let mut blocks = Vec::new();
        if let Some(base) = &slice.base {
            let file = open_file(storage, partition, base)?;
            let records = HFile::open(file.clone(), 0..file.size())?;
            if records.info("schema") != Some(SCHEMA.as_bytes()) {
                return Err(Error::damaged(file.path(), "another engine has written it"));
            }
            blocks.push(SortedBlock::Records(records));
        }
        for log in &slice.logs {
            blocks.extend(sorted_blocks(&open_file(storage, partition, log)?, &SCHEMA)?);
        }
        Ok(Self { partition: partition.clone(), blocks })
    }

    /// The keys from `start` on that have a value, in order.
    pub fn records_from(&self, start: &str) -> Result<Stream<(Bytes, Bytes)>> {
        let blocks = self.blocks.iter().map(|block| block.changes_from(start.as_bytes())).collect();
        let mut merge =
            Merge { partition: self.partition.clone(), blocks, heads: BinaryHeap::new(), values: Vec::new() };
        for block in 0..merge.blocks.len() {
            merge.advance(block)?;
        }
        Ok(Box::new(std::iter::from_fn(move || merge.next_record().transpose())))
    }

    /// The value of a key.
    pub fn get(&self, key: &str) -> Result<Option<Bytes>> {
        let first = self.records_from(key)?.next().transpose()?;
        Ok(first.filter(|(found, _)| found == key).map(|(_, value)| value))
    }

    /// The values of sorted keys, by one pass from the first to the last.
    pub fn get_all(&self, keys: &[String]) -> Result<Vec<Option<Bytes>>> {
        let mut values = Vec::with_capacity(keys.len());
        let Some(first) = keys.first() else { return Ok(values) };
        let mut records = self.records_from(first)?;
        let mut next = records.next().transpose()?;
        for key in keys {
            while next.as_ref().is_some_and(|(found, _)| found < key) {
                next = records.next().transpose()?;
            }
            values.push(next.as_ref().filter(|(found, _)| found == key).map(|(_, value)| value.clone()));
        }
        Ok(values)
    }
}

struct Merge {
    partition: MetadataPartition,
    blocks: Vec<Stream<(Bytes, Option<Bytes>)>>,
    /// The next key of each block, with the block's place and the value. A delete has none.
    heads: BinaryHeap<Reverse<(Bytes, usize, Option<Bytes>)>>,
    values: Vec<Bytes>,
}

impl Merge {
    fn advance(&mut self, block: usize) -> Result<()> {
        if let Some((key, value)) = self.blocks[block].next().transpose()? {
            self.heads.push(Reverse((key, block, value)));
        }
        Ok(())
    }

    fn next_record(&mut self) -> Result<Option<(Bytes, Bytes)>> {
        while let Some(Reverse((key, block, value))) = self.heads.pop() {
            match value {
                Some(value) => self.values.push(value),
                None => self.values.clear(),
            }
            self.advance(block)?;
            if self.heads.peek().is_some_and(|Reverse((next, ..))| *next == key) {
                continue;
            }
            let merged = record::merge(&self.partition, &key, &self.values)?;
            self.values.clear();
            if let Some(value) = merged {
                return Ok(Some((key, value)));
            }
        }
        Ok(None)
    }
}
