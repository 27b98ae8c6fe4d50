//! Files as a source, in name order. A file may grow, and is known by its name.
//!
//! The position has, for each file, how much was read and a checksum of that. A file whose size or time
//! differs from when it was last read to its end is checked against that checksum before reading goes on.

mod avro;
mod checksums;
mod columnar;
mod folders;
mod found_columns;
mod listing;
mod offsets;
mod orc;
mod parquet;
mod range;
mod reader;
mod sample;
mod text;
mod times;
mod unpack;
mod unread;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub use self::checksums::Checksum;
use self::found_columns::FoundColumns;
use self::listing::{Found, Location};
use self::offsets::{FileOffset, Segments};
pub use self::range::FileRange;
use self::range::RangeReader;
use self::reader::FileReader;
pub use self::sample::{all_json_records, sample};
pub use self::unread::UnreadRange;
use super::messages::{Carrier, Intake};
use super::{Demand, Reader, Rewind, Rewound, SourceMetadata, SplitReader, to_position};
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::dataflow::cluster::Cluster;
use crate::format::csv::CsvOptions;
use crate::format::types::Columns;
use crate::format::{ArrowDecoder, DecodeOptions, Format, SourceField};
use crate::hudi::position::Position;
use crate::storage::Stores;

const MAX_WARNINGS: usize = 20;

/// How a `files` source reads its files, and how often it looks for more.
pub struct FileOptions {
    pub csv: CsvOptions,
    /// UTF-8 if not given, unless a byte-order mark says otherwise.
    pub encoding: Option<&'static encoding_rs::Encoding>,
    pub max_record_bytes: usize,
    pub check_interval: Duration,
    /// Whether `check_interval` holds however many files there are.
    pub is_interval_fixed: bool,
}

/// The `files` source.
pub struct FileSource {
    location: Arc<Location>,
    options: Arc<FileOptions>,
    metadata: SourceMetadata,
    segments: Arc<Segments>,
    /// Set for Parquet and ORC without a `schema`.
    found_columns: Option<Arc<FoundColumns>>,
}

impl FileSource {
    /// `path` is a file, a folder or a glob.
    pub fn new(
        stores: &Stores,
        base: &Path,
        path: &str,
        options: FileOptions,
        metadata: &SourceMetadata,
    ) -> Result<Self> {
        Ok(Self {
            location: Arc::new(Location::new(stores, base, path)?),
            options: Arc::new(options),
            metadata: metadata.clone(),
            segments: Arc::new(Segments::new(metadata.clone())),
            found_columns: None,
        })
    }

    /// Takes the table's columns from columnar files, now and as more come. `declared` gives types for some.
    pub fn find_columns(&mut self, format: Format, declared: Columns) -> Result<Columns> {
        let found = FoundColumns::survey(&self.location, format, declared, &self.metadata)?;
        let columns = found.columns();
        self.found_columns = Some(Arc::new(found));
        Ok(columns)
    }

    fn shared(&self, demand: &Demand, intake: Arc<Intake>) -> Shared {
        let columns = intake.decoder.targets.first().map(|target| target.columns.clone()).unwrap_or_default();
        let DecodeOptions { format, conventions, .. } = intake.decoder.reading;
        Shared {
            options: self.options.clone(),
            typed: ArrowDecoder::new(columns.clone(), conventions),
            once: demand.once,
            found_columns: self.found_columns.clone(),
            warned_of: Mutex::default(),
            declined: Flag::default(),
            format,
            columns,
            intake,
        }
    }
}

impl Carrier for FileSource {
    const SOURCE_FIELDS: &[SourceField] = &SourceField::OF_FILES;

    fn check(&self) -> Result<()> {
        if self.location.list()?.is_empty() {
            log::warn!("{} has no files", self.location);
        }
        Ok(())
    }

    fn begin(&self) -> Result<()> {
        self.found_columns.as_ref().map_or(Ok(()), |columns| columns.save())
    }

    fn open(&self, position: Option<&Position>, demand: &Demand, intake: Arc<Intake>) -> Result<Box<dyn Reader>> {
        Ok(Box::new(FileReader::open_at(self, position, self.shared(demand, intake))?))
    }

    fn split_reader(&self, demand: &Demand, intake: Arc<Intake>) -> Box<dyn SplitReader> {
        Box::new(RangeReader::new(self.location.clone(), self.shared(demand, intake)))
    }

    /// Each such file is read from its beginning.
    fn rewind(&self, Rewind { position, places, with_later }: Rewind, _: Format) -> Result<Rewound> {
        let (mut offsets, listed) = (self.segments.offsets(Some(position))?, self.location.list()?);
        let labels: HashSet<_> = places.iter().map(|place| &place.name).collect();
        let wanted: Vec<_> = listed.iter().filter(|found| labels.contains(&found.label)).collect();
        let first = wanted.first().zip(wanted.iter().map(|found| found.stamp.modified_ns).min());
        let mut lost = None;
        for (name, offset) in &mut offsets.files {
            let found = listed.binary_search_by(|found| found.name.cmp(name)).ok().map(|at| &listed[at]);
            let modified = found.map(|found| found.stamp).or(offset.finished).map_or(u64::MAX, |at| at.modified_ns);
            let may_be_later = with_later && first.is_some_and(|(first, time)| *name > first.name || modified > time);
            match found {
                Some(found) if may_be_later || labels.contains(&found.label) => {
                    *offset = FileOffset { generation: offset.generation, ..FileOffset::default() };
                }
                None if may_be_later => lost = Some(name.clone()),
                _ => {}
            }
        }
        let modified = listed.into_iter().map(|found| (found.label, found.stamp.modified_ns)).collect();
        Ok(Rewound { position: to_position(&offsets)?, modified, lost })
    }
}

/// What is the same for every file of a job.
struct Shared {
    options: Arc<FileOptions>,
    format: Format,
    /// Those of the one table that CSV, Parquet and ORC make.
    columns: Columns,
    intake: Arc<Intake>,
    typed: ArrowDecoder,
    /// Files are taken to be finished.
    once: bool,
    found_columns: Option<Arc<FoundColumns>>,
    /// The columns that have had their warning.
    warned_of: Mutex<HashSet<String>>,
    /// Raised once another process has declined an [`UnreadRange`].
    declined: Flag,
}

impl Shared {
    /// Whether other processes can read parts of its files.
    fn deals_ranges(&self) -> bool {
        Cluster::get().is_some() && self.intake.has_fixed_table()
    }

    fn warn_once(&self, column: &str, warning: impl FnOnce() -> String) {
        let mut warned_of = self.warned_of.lock();
        if warned_of.len() < MAX_WARNINGS && warned_of.insert(column.to_owned()) {
            log::warn!("{}", warning());
        }
    }

    fn report_left_out(&self, found: &Found, column: &str) {
        self.warn_once(column, || {
            format!("{}: the column {column:?} is not in the source's `schema`, so it is left out", found.label)
        });
    }
}

fn changed_after_reading(found: &Found) -> Error {
    Error::Input(format!(
        "{} was changed after it was read, and a file may only grow; put its old content back or remove it, \
         and give new content a new file name",
        found.label
    ))
}
