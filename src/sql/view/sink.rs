//! Turns the rows that come and go in a step into one upsert or delete for each key.
//!
//! What the table holds at the start enters as rows that go. The first step thus gives the difference between
//! the table and its query.

use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray, new_null_array};
use arrow::datatypes::SchemaRef;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use super::context::{Deltas, Items, OperatorContext, SharedTable};
use super::delta::{BATCH_ROWS, Delta, Faults, batch};
use super::row::{Codec, RowBuffer};
use super::stateful::{Router, Stateful};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::Result;
use crate::format::render::describe_row;
use crate::hudi::keygen::DEFAULT_PARTITION;
use crate::state::{Batcher, Entries, Merge, Scan, stable_hash};

/// An entry's key ends with a digest of its row, which tells the versions of one key's row apart.
const DIGEST_BYTES: usize = 8;
/// Its value is a difference of four bytes, and whether the table has the row. A row that comes follows them.
const HEADER_BYTES: usize = 5;

/// The table that a view keeps current.
#[derive(Clone, Serialize, Deserialize)]
pub struct ResultLayout {
    #[serde(with = "crate::base::encoding::schema")]
    pub columns: SchemaRef,
    /// The columns that tell which stored row a change is about.
    pub key: Vec<usize>,
    /// Those of them that are text and only name the row's partition, where null and an empty text are the same.
    pub text_places: Vec<usize>,
}

impl ResultLayout {
    /// The key columns, with one spelling for all values that mean the same stored row.
    fn keys(&self, rows: &RecordBatch) -> Vec<ArrayRef> {
        let column = |at: &usize| -> ArrayRef {
            if !self.text_places.contains(at) {
                return rows.column(*at).clone();
            }
            let texts = rows.column(*at).as_string::<i32>().iter();
            let named = texts.map(|text| text.filter(|text| !["", DEFAULT_PARTITION].contains(text)));
            Arc::new(named.collect::<StringArray>())
        };
        self.key.iter().map(column).collect()
    }

    /// `key` has the values of the key columns. The other columns are null.
    pub fn deletes(&self, key: &[ArrayRef], rows: usize) -> Result<ChangeBatch> {
        let mut columns: Vec<_> =
            self.columns.fields().iter().map(|field| new_null_array(field.data_type(), rows)).collect();
        self.key.iter().zip(key).for_each(|(at, values)| columns[*at] = values.clone());
        Ok(ChangeBatch::uniform(Op::Delete, batch(&self.columns, columns, rows)?))
    }
}

/// How a step changes the table.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Difference {
    /// After the first step, how many it has.
    pub rows: u64,
    pub added: u64,
    pub replaced: u64,
    pub removed: u64,
}

fn header(diff: i64, is_stored: bool) -> [u8; HEADER_BYTES] {
    let [a, b, c, d] = (diff.clamp(-i64::from(i32::MAX), i32::MAX.into()) as i32).to_le_bytes();
    [a, b, c, d, is_stored.into()]
}

fn parse_header(value: &[u8]) -> (i64, bool) {
    (i32::from_le_bytes([value[0], value[1], value[2], value[3]]).into(), value[4] == 1)
}

const ADD_VERSION: Merge = Merge::Add(|older, newer| {
    let ((one, was_stored), (other, is_stored)) = (parse_header(older), parse_header(newer));
    if older.len() < newer.len() {
        newer.clone_into(older);
    }
    older[..HEADER_BYTES].copy_from_slice(&header(one + other, was_stored || is_stored));
    Ok(())
});

/// Takes the place of a hash, so that keys come out in about their own order. Files compress better that way.
fn sort_prefix(key: &[u8]) -> u64 {
    // The first byte only tells whether the first column is null.
    let (mut prefix, rest) = ([0; 8], key.get(1..).unwrap_or_default());
    let length = rest.len().min(prefix.len());
    prefix[..length].copy_from_slice(&rest[..length]);
    u64::from_be_bytes(prefix)
}

struct Codecs {
    shape: ResultLayout,
    key: Codec,
    row: Codec,
}

impl Codecs {
    fn route(&self, delta: &Delta, is_stored: bool, router: &mut Router) -> Result<()> {
        let keys = self.key.encode(&self.shape.keys(&delta.rows))?;
        let rows = self.row.encode(delta.rows.columns())?;
        for (at, diff) in delta.diffs.iter().enumerate() {
            let (key, row) = (keys.row(at), rows.row(at));
            let digest = SipHasher13::new().hash(row).to_le_bytes();
            let value = [&header(*diff, is_stored)[..], if *diff > 0 { row } else { &[] }];
            router.owner(stable_hash(key)).push(sort_prefix(key), &[key, &digest], &value);
        }
        Ok(())
    }
}

/// The end of a view's dataflow on one worker, which gathers the rows of a step.
#[derive(Clone)]
pub struct Sink {
    codecs: Rc<Codecs>,
    versions: Batcher,
    /// The keys that the table has, and how the step changes them.
    present: SharedTable,
    changed: Batcher,
}

/// Its worker goes through the step, at the pace of whoever takes the result.
impl Stateful for Sink {
    type Output = ();
    type Progress = ();

    fn take(&mut self, _: usize, entries: Entries) -> Result<()> {
        self.versions.push(entries)
    }

    fn begin(&mut self, _: bool) -> Result<Option<()>> {
        Ok(None)
    }

    fn resume(&mut self, (): &mut (), _: &mut Vec<()>, _: &mut Faults) -> Result<bool> {
        Ok(false)
    }
}

impl Sink {
    /// Both streams have the table's columns. The stream that is returned only tells of progress.
    pub fn new<'scope>(
        context: &OperatorContext,
        shape: &ResultLayout,
        result: Deltas<'scope>,
        stored: Deltas<'scope>,
    ) -> Result<(Self, Items<'scope, ()>)> {
        let key = Codec::new(shape.columns.project(&shape.key)?.fields())?;
        let codecs = Rc::new(Codecs { key, row: Codec::new(shape.columns.fields())?, shape: shape.clone() });
        let routed = [(result, false), (stored, true)].map(|(deltas, is_stored)| {
            let codecs = codecs.clone();
            context.route(deltas, 0, move |delta, router| codecs.route(&delta, is_stored, router))
        });
        let sink = Self {
            codecs,
            versions: context.unhashed_batcher(ADD_VERSION),
            present: context.table(Merge::LastWins),
            changed: context.batcher(Merge::LastWins),
        };
        Ok((sink.clone(), context.stateful("Sink", routed.into(), sink)))
    }

    /// Once every row of the step has come.
    pub fn finish(&self) -> Result<StepChanges> {
        let mut versions = self.versions.take_scan()?;
        Ok(StepChanges {
            has_version: versions.advance()?,
            present: self.present.borrow_mut().scan(None)?,
            sink: self.clone(),
            difference: Difference::default(),
            duplicate: None,
            versions,
        })
    }
}

/// What a step changes in the table, to be given a batch at a time.
pub struct StepChanges {
    pub difference: Difference,
    /// Names a row whose key another row has, if there is one. The changes end there.
    pub duplicate: Option<String>,
    sink: Sink,
    versions: Scan,
    /// Whether `versions` is at one that has yet to be read.
    has_version: bool,
    present: Scan,
}

/// What a step does to one key.
#[derive(Default)]
struct KeyChange {
    key: Vec<u8>,
    /// The difference in its number of rows.
    total: i64,
    is_stored: bool,
    has_new_row: bool,
    new_row: Vec<u8>,
}

impl StepChanges {
    /// Whether all changes have been given.
    pub fn is_done(&self) -> bool {
        !self.has_version
    }

    fn read_key(&mut self, change: &mut KeyChange) -> Result<()> {
        let key_of = |versions: &Scan| versions.key.len() - DIGEST_BYTES;
        self.versions.key[..key_of(&self.versions)].clone_into(&mut change.key);
        (change.total, change.is_stored, change.has_new_row) = (0, false, false);
        while self.has_version && self.versions.key[..key_of(&self.versions)] == change.key {
            let (diff, is_stored) = parse_header(&self.versions.value);
            change.total += diff;
            change.is_stored |= is_stored;
            if diff > 0 && !std::mem::replace(&mut change.has_new_row, true) {
                self.versions.value[HEADER_BYTES..].clone_into(&mut change.new_row);
            }
            self.has_version = self.versions.advance()?;
        }
        Ok(())
    }

    /// The changes of the next keys, which may be none.
    pub fn next_batches(&mut self) -> Result<Vec<ChangeBatch>> {
        let (mut deletes, mut upserts) = (RowBuffer::default(), RowBuffer::default());
        let (mut change, mut changed) = (KeyChange::default(), Entries::default());
        for _ in 0..BATCH_ROWS {
            if !self.has_version || upserts.is_full() {
                break;
            }
            self.read_key(&mut change)?;
            let KeyChange { key, total, is_stored, has_new_row, new_row } = &change;
            let is_added = *total == 1 && !is_stored && self.present.get(stable_hash(key), key)?.is_empty();
            if *total < 0 && !has_new_row {
                self.difference.removed += 1;
                deletes.push([key, &[]], 1);
                changed.push(stable_hash(key), &[key], &[]);
                continue;
            }
            if *total != 0 && !is_added {
                self.name_duplicate(new_row)?;
                return Ok(Vec::new());
            }
            if *has_new_row {
                *(if is_added { &mut self.difference.added } else { &mut self.difference.replaced }) += 1;
                upserts.push([new_row, &[]], 1);
            }
            if is_added || *is_stored {
                self.difference.rows += 1;
                changed.push(stable_hash(key), &[key], &[&[1]]);
            }
        }
        self.sink.changed.push(changed)?;
        if self.is_done() {
            self.sink.present.borrow_mut().add(self.sink.changed.take_run()?)?;
        }
        let Codecs { shape, key, row } = &*self.sink.codecs;
        let deletes = shape.deletes(&key.decode(deletes.rows().map(|(key, _)| key))?, deletes.rows().count())?;
        let upserts = ChangeBatch::uniform(Op::Upsert, upserts.into_delta(row, &shape.columns)?.rows);
        Ok([deletes, upserts].into_iter().filter(|changes| !changes.ops.is_empty()).collect())
    }

    fn name_duplicate(&mut self, row: &[u8]) -> Result<()> {
        let Codecs { shape, row: codec, .. } = &*self.sink.codecs;
        let row = batch(&shape.columns, codec.decode(std::iter::once(row))?, 1)?;
        let (key, row) = (describe_row(&row.project(&shape.key)?, 0), describe_row(&row, 0));
        self.duplicate = Some(format!("its query gives two rows with the key {key}, one of them {row}"));
        self.has_version = false;
        Ok(())
    }
}
