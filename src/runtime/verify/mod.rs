//! Compares tables with their database, by a hash of each row.
//!
//! The database may be changing, and a job following it. So the lake is read once the job has passed the
//! database's snapshot, and a row counts as different only if a second snapshot shows that it stood still.

pub mod stage;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{AsArray, RecordBatch};
use foldhash::HashMap;

use super::check::StoredTable;
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::hudi::keygen::KeyHash;
use crate::hudi::progress::Position;
use crate::hudi::scan::{Pruning, Snapshot, in_parallel};
use crate::hudi::schema::{RECORD_KEY, conform};
use crate::hudi::table::Table;
use crate::pipeline::{InputPlan, Plan, TablePlan};
use crate::source::Consumer;
use crate::source::database::Replica;
use crate::storage::Storage;
use crate::table::try_lock;
use crate::write::{self, Comparer, KeyedBatch};

/// How long a running job is given to catch up, beside two of its checkpoints.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(100);
/// A scan that gives way to the application is begun again this often, after this pause.
const SCAN_TRIES: u32 = 60;
const SCAN_PAUSE: Duration = Duration::from_secs(2);

/// How a table differs from its database or its query, in rows.
#[derive(Default)]
pub struct Comparison {
    /// Of the database, or the query.
    pub rows: u64,
    pub missing: u64,
    pub extra: u64,
    pub different: u64,
    /// Rows that changed in the database meanwhile, and could not be compared.
    pub changing: u64,
    /// The keys of some rows that differ.
    pub examples: Vec<String>,
    /// Whether the table had every change up to the snapshot.
    pub was_current: bool,
}

impl Comparison {
    /// The most keys that are given as examples.
    pub const EXAMPLES: usize = 5;

    /// Rows that could not be compared do not count.
    pub fn is_equal(&self) -> bool {
        self.missing + self.extra + self.different == 0
    }
}

/// Whether the table exists and a writer has its lock. To find out, it takes a free lock for a moment.
pub fn is_held(table: &Storage) -> Result<bool> {
    Ok(Table::open_if_exists(table)?.is_some() && try_lock(table)?.is_none())
}

/// Whether a job has any table of the plan.
pub fn is_running(plan: &Plan) -> Result<bool> {
    plan.specs().try_fold(false, |is_running, spec| Ok(is_running || is_held(&spec.storage)?))
}

/// Waits for the running job to meet a request about a table, and says whether it did.
pub fn wait_for_job(table: &Storage, stop: &Flag, is_requested: impl Fn() -> Result<bool>) -> Result<bool> {
    let mut last_held = Instant::now();
    while is_requested()? {
        if is_held(table)? {
            last_held = Instant::now();
        } else if last_held.elapsed() > CATCH_UP_TIMEOUT {
            return Ok(false);
        }
        pause(stop, POLL)?;
    }
    Ok(true)
}

/// Waits for `span`. Fails as soon as `stop` is raised.
pub fn pause(stop: &Flag, span: Duration) -> Result<()> {
    if stop.is_raised_within(span) { Err(Error::Refused("the comparison was stopped".into())) } else { Ok(()) }
}

/// For each key, its number of rows and the sum of their hashes. Without a key, a row is its own.
type Digests = HashMap<KeyHash, (u32, u32, u32)>;

/// Compares the rows that a table has of one input with its database.
pub struct Verifier<'a> {
    pub database: &'a dyn Replica,
    pub table: &'a TablePlan,
    pub input: &'a InputPlan,
    pub interval: Duration,
    pub stop: &'a Flag,
}

impl Verifier<'_> {
    fn consumer(&self) -> Result<Consumer> {
        Ok(StoredTable::consumer(StoredTable::open(&self.table.spec.storage)?.as_ref(), self.table, self.input))
    }

    /// Fails if the table cannot go on from where it is.
    pub fn check_retained(&self) -> Result<()> {
        let consumer = self.consumer()?;
        if self.table.spec.keeps_history {
            self.database.check_gap(&consumer)?;
        }
        self.database.check_retained(&consumer)
    }

    /// `None` if the table is not there, or its columns have other types.
    pub fn compare(&self) -> Result<Option<Comparison>> {
        let Some(context) = write::preview(&self.table.spec)?.filter(|context| !context.is_retyped) else {
            return Ok(None);
        };
        let input = context.spec.place_of_input(&self.input.name);
        let comparer = Comparer { context: Arc::new(context), input };
        let (mut first, offset) = self.retry(|| {
            let mut digests = Digests::default();
            let offset = self.read_database(&comparer, |key, hash, _| add(&mut digests, key, hash))?;
            Ok((digests, offset))
        })?;
        let was_current = self.wait_for(&offset)?;
        let mut lake = Digests::default();
        self.read_lake(&comparer, |key, hash, _| add(&mut lake, key, hash))?;
        if self.table.spec.keeps_history && !self.input.follows_deletes {
            self.leave_out_history(&mut lake, &first);
        }
        let rows = first.values().map(|digest| u64::from(digest.0)).sum();
        let mut comparison = Comparison { rows, was_current, ..Comparison::default() };
        first.retain(|key, digest| lake.get(key) != Some(digest) || lake.remove(key).is_none());
        if first.is_empty() && lake.is_empty() {
            return Ok(Some(comparison));
        }

        let (second, mut names) = self.retry(|| {
            let (mut digests, mut names) = (Digests::default(), Vec::new());
            self.read_database(&comparer, |key, hash, text| {
                if first.contains_key(&key) || lake.contains_key(&key) {
                    add(&mut digests, key, hash);
                    add_name(&mut names, key, text);
                }
            })?;
            Ok((digests, names))
        })?;
        let is_extra = |key: &KeyHash| lake.contains_key(key) && !first.contains_key(key);
        if lake.keys().any(is_extra) {
            self.read_lake(&comparer, |key, _, text| {
                if is_extra(&key) {
                    add_name(&mut names, key, text);
                }
            })?;
        }
        for key in first.keys().chain(lake.keys().filter(|key| is_extra(key))) {
            let [wanted, found] =
                [&first, &lake].map(|digests| digests.get(key).map_or(0, |digest| u64::from(digest.0)));
            match first.get(key) == second.get(key) {
                false => comparison.changing += 1,
                true if wanted == found => comparison.different += 1,
                true if wanted > found => comparison.missing += wanted - found,
                true => comparison.extra += found - wanted,
            }
        }
        let steady = names.into_iter().filter(|(key, _)| first.get(key) == second.get(key) && !self.input.is_keyless);
        comparison.examples = steady.map(|(_, text)| text).take(Comparison::EXAMPLES).collect();
        Ok(Some(comparison))
    }

    /// Rows that the database no longer has are what such a table is for.
    fn leave_out_history(&self, lake: &mut Digests, database: &Digests) {
        lake.retain(|key, _| database.contains_key(key));
        for (key, digest) in lake.iter_mut().filter(|_| self.input.is_keyless) {
            if digest.0 > database[key].0 {
                *digest = database[key];
            }
        }
    }

    fn retry<T>(&self, scan: impl Fn() -> Result<T>) -> Result<T> {
        for _ in 1..SCAN_TRIES {
            match scan() {
                Err(Error::Unavailable(why)) if !self.stop.is_raised() => {
                    log::warn!("{}: its scan was interrupted: {why}; trying again", self.table.spec.name);
                    pause(self.stop, SCAN_PAUSE)?;
                }
                outcome => return outcome,
            }
        }
        scan()
    }

    fn wait_for(&self, offset: &Position) -> Result<bool> {
        let began = Instant::now();
        loop {
            let has_reached = self.database.has_reached(&self.consumer()?, offset)?;
            if has_reached
                || began.elapsed() > CATCH_UP_TIMEOUT + 2 * self.interval
                || !is_held(&self.table.spec.storage)?
            {
                return Ok(has_reached);
            }
            pause(self.stop, POLL)?;
        }
    }

    /// The rows that a load would write. Bad records are left out, as it would leave them.
    fn read_database(&self, comparer: &Comparer, mut each: impl FnMut(KeyHash, u64, &str)) -> Result<Position> {
        self.database.read(self.input.source_table, &mut |decoded| {
            let unkeyed = self.input.transform.apply(&decoded, &[], &[])?;
            self.digest(comparer, &KeyedBatch::new(&comparer.context, unkeyed, |_, _| {})?.0.upserts()?, &mut each)
        })
    }

    fn read_lake(&self, comparer: &Comparer, mut each: impl FnMut(KeyHash, u64, &str)) -> Result<()> {
        let (storage, columns) = (&comparer.context.spec.storage, comparer.columns()?);
        let snapshot = Snapshot::new(Arc::new(Table::open(storage)?), None)?;
        for rows in in_parallel(snapshot.scan(columns.clone(), &Pruning::default())?) {
            self.digest(comparer, &comparer.present_rows(conform(&rows?, &columns)?)?, &mut each)?;
        }
        Ok(())
    }

    /// `rows` begin with their record key.
    fn digest(&self, comparer: &Comparer, rows: &RecordBatch, each: &mut impl FnMut(KeyHash, u64, &str)) -> Result<()> {
        pause(self.stop, Duration::ZERO)?;
        let keys = rows[RECORD_KEY].as_string::<i32>();
        for (row, hash) in comparer.hashes(rows)?.into_iter().enumerate() {
            let key = if self.input.is_keyless {
                KeyHash::from_bytes(hash.to_le_bytes())
            } else {
                KeyHash::of(keys.value(row))
            };
            each(key, hash as u64, keys.value(row));
        }
        Ok(())
    }
}

/// Keeps some keys, to take examples from.
fn add_name(names: &mut Vec<(KeyHash, String)>, key: KeyHash, text: &str) {
    if names.len() < 100 * Comparison::EXAMPLES {
        names.push((key, text.to_owned()));
    }
}

fn add(digests: &mut Digests, key: KeyHash, hash: u64) {
    let (rows, high, low) = digests.entry(key).or_default();
    (*rows, *high, *low) =
        (rows.saturating_add(1), high.wrapping_add((hash >> 32) as u32), low.wrapping_add(hash as u32));
}
