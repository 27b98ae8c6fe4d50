//! Which records a rejects table has, so that one which is read again is not stored again.
//!
//! Their keys are places in the source, which lie close together. So a record takes a few bytes here, where a key
//! index would take 40.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::AsArray;
use foldhash::HashMap;

use crate::base::error::Result;
use crate::dataflow::{Budget, MemoryUse, Reservation};
use crate::hudi::merge::SliceReader;
use crate::hudi::schema::RECORD_KEY;
use crate::write::WriteContext;

/// What a file's name or a block takes beside its content.
const ENTRY_BYTES: usize = 80;
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// By a record's part and the high bits of its id, the low bits of the ids in order.
type Blocks = HashMap<(u64, u64), Vec<u16>>;

/// The keys of a rejects table.
pub struct Rejected {
    /// By what comes before the numbers in a key.
    names: HashMap<String, Blocks>,
    bytes: usize,
    held: Reservation,
    warned_at: Option<Instant>,
}

/// The name, part and id in a record key of the form `name#id` or `name#part.id`.
pub fn parse_key(key: &str) -> Option<(&str, u64, u64)> {
    let (name, numbers) = key.rsplit_once('#')?;
    let (part, id) = numbers.split_once('.').unwrap_or(("0", numbers));
    Some((name, part.parse().ok()?, id.parse().ok()?))
}

impl Rejected {
    /// Before the table attaches, when its services could take the files away.
    pub fn load(context: &WriteContext, budget: &Arc<Budget>) -> Result<Self> {
        let mut rejected =
            Self { names: HashMap::default(), bytes: 0, held: budget.reserve(MemoryUse::Merge, 0), warned_at: None };
        let reader = SliceReader::new(context.table.clone(), &context.schema, context.schema.select([RECORD_KEY])?)?;
        for rows in context.slices.iter().flat_map(|(slice, _)| reader.read(slice.clone())) {
            for (name, part, id) in rows?[RECORD_KEY].as_string::<i32>().iter().flatten().filter_map(parse_key) {
                rejected.block(name, part, id).push(id as u16);
                rejected.bytes += size_of::<u16>();
            }
        }
        for block in rejected.names.values_mut().flat_map(Blocks::values_mut) {
            block.sort_unstable();
            block.shrink_to_fit();
        }
        rejected.account();
        Ok(rejected)
    }

    /// Says whether the key is new.
    pub fn insert(&mut self, key: &str) -> bool {
        let Some((name, part, id)) = parse_key(key) else { return true };
        let block = self.block(name, part, id);
        let Err(place) = block.binary_search(&(id as u16)) else { return false };
        let capacity = block.capacity();
        block.insert(place, id as u16);
        self.bytes += (block.capacity() - capacity) * size_of::<u16>();
        true
    }

    /// Whether it is time for a warning of new records, which then counts as given.
    pub fn take_warning(&mut self) -> bool {
        let is_due = self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL);
        if is_due {
            self.warned_at = Some(Instant::now());
        }
        is_due
    }

    /// Tells the budget what it holds.
    pub fn account(&mut self) {
        self.held.resize(self.bytes);
    }

    fn block(&mut self, name: &str, part: u64, id: u64) -> &mut Vec<u16> {
        let blocks = self.names.entry(name.to_owned()).or_insert_with(|| {
            self.bytes += ENTRY_BYTES + name.len();
            Blocks::default()
        });
        blocks.entry((part, id >> u16::BITS)).or_insert_with(|| {
            self.bytes += ENTRY_BYTES;
            Vec::new()
        })
    }
}
