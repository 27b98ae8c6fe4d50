//! Compares tables with their database, by a hash of each row.
//!
//! The database may be changing, and a job following it. So the lake is read once the job has passed the
//! database's snapshot, and a row counts as different only if a second snapshot shows that it stood still.

mod digests;
pub mod stage;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{AsArray, RecordBatch};
use foldhash::HashMap;

use self::digests::{Digest, DigestWriter, Reading, for_each_key};
use super::check::StoredTable;
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;
use crate::dataflow::Budget;
use crate::hudi::keygen::KeyHash;
use crate::hudi::position::Position;
use crate::hudi::scan::{Pruning, Snapshot, in_parallel};
use crate::hudi::schema::{RECORD_KEY, conform};
use crate::hudi::table::Table;
use crate::pipeline::{InputPlan, Plan, TablePlan};
use crate::source::Consumer;
use crate::source::database::Replica;
use crate::state::RunStore;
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
    if stop.is_raised_within(span) { Err(Error::Refused("the command was stopped".into())) } else { Ok(()) }
}

/// Compares the rows that a table has of one input with its database.
pub struct Verifier<'a> {
    pub database: &'a dyn Replica,
    pub table: &'a TablePlan,
    pub input: &'a InputPlan,
    pub interval: Duration,
    pub stop: &'a Flag,
    pub budget: Arc<Budget>,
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
        let store = RunStore::temporary(&self.budget.state);
        let (first, offset) = self.retry(|| {
            let mut digests = DigestWriter::new(&store, Reading::Database);
            let offset = self.read_database(&comparer, |key, hash, _| digests.add(key, hash))?;
            Ok((digests.finish()?, offset))
        })?;
        let mut comparison = Comparison { was_current: self.wait_for(&offset)?, ..Comparison::default() };
        let mut lake = DigestWriter::new(&store, Reading::Lake);
        self.read_lake(&comparer, |key, hash, _| lake.add(key, hash))?;
        let mut readings = vec![first, lake.finish()?];
        // Some of the keys that differ, to take examples from. Each has its text once that is known.
        let (mut samples, mut has_extra) = (HashMap::<KeyHash, Option<String>>::default(), false);
        for_each_key(&readings, |key, [wanted, found, _]| {
            comparison.rows += wanted.rows;
            if self.differs(wanted, found) && samples.len() < 100 * Comparison::EXAMPLES {
                samples.insert(key, None);
                has_extra |= wanted.rows == 0;
            }
        })?;
        if samples.is_empty() {
            return Ok(Some(comparison));
        }

        let mut named = Vec::new();
        let mut name = |key: KeyHash, text: &str| {
            if let Some(slot @ None) = samples.get_mut(&key) {
                *slot = Some(text.to_owned());
                named.push(key);
            }
        };
        readings.push(self.retry(|| {
            let mut digests = DigestWriter::new(&store, Reading::DatabaseAgain);
            self.read_database(&comparer, |key, hash, text| {
                name(key, text);
                digests.add(key, hash)
            })?;
            digests.finish()
        })?);
        if has_extra {
            self.read_lake(&comparer, |key, _, text| {
                name(key, text);
                Ok(())
            })?;
        }
        for_each_key(&readings, |key, [wanted, found, again]| match wanted == again {
            _ if !self.differs(wanted, found) => {}
            false => {
                comparison.changing += 1;
                samples.remove(&key);
            }
            true if wanted.rows == found.rows => comparison.different += 1,
            true if wanted.rows > found.rows => comparison.missing += wanted.rows - found.rows,
            true => comparison.extra += found.rows - wanted.rows,
        })?;
        let steady = named.iter().filter_map(|key| samples.remove(key)?).filter(|_| !self.input.is_keyless);
        comparison.examples = steady.take(Comparison::EXAMPLES).collect();
        Ok(Some(comparison))
    }

    /// Whether the lake has other rows of a key than the database.
    fn differs(&self, wanted: Digest, found: Digest) -> bool {
        // Rows that the database no longer has are what such a table is for.
        let keeps_more = self.table.spec.keeps_history && !self.input.follows_deletes;
        let has_more = wanted.rows == 0 || (self.input.is_keyless && found.rows > wanted.rows);
        wanted != found && !(keeps_more && has_more)
    }

    fn retry<T>(&self, mut scan: impl FnMut() -> Result<T>) -> Result<T> {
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
    fn read_database(
        &self,
        comparer: &Comparer,
        mut each: impl FnMut(KeyHash, u64, &str) -> Result<()>,
    ) -> Result<Position> {
        self.database.read(self.input.source_table, &mut |decoded| {
            let unkeyed = self.input.transform.apply(&decoded, &[], &[])?;
            self.digest(comparer, &KeyedBatch::new(&comparer.context, unkeyed, |_, _| {})?.0.upserts()?, &mut each)
        })
    }

    fn read_lake(&self, comparer: &Comparer, mut each: impl FnMut(KeyHash, u64, &str) -> Result<()>) -> Result<()> {
        let (storage, columns) = (&comparer.context.spec.storage, comparer.columns()?);
        let snapshot = Snapshot::new(Arc::new(Table::open(storage)?), None)?;
        for rows in in_parallel(snapshot.scan(columns.clone(), &Pruning::default())?) {
            self.digest(comparer, &comparer.present_rows(conform(&rows?, &columns)?)?, &mut each)?;
        }
        Ok(())
    }

    /// `rows` begin with their record key.
    fn digest(
        &self,
        comparer: &Comparer,
        rows: &RecordBatch,
        each: &mut impl FnMut(KeyHash, u64, &str) -> Result<()>,
    ) -> Result<()> {
        pause(self.stop, Duration::ZERO)?;
        let keys = rows[RECORD_KEY].as_string::<i32>();
        for (row, hash) in comparer.hashes(rows)?.into_iter().enumerate() {
            let key = if self.input.is_keyless {
                KeyHash::from_bytes(hash.to_le_bytes())
            } else {
                KeyHash::of(keys.value(row))
            };
            each(key, hash as u64, keys.value(row))?;
        }
        Ok(())
    }
}
