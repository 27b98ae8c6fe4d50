//! Turns the rows that come and go in a step into one upsert or delete for each key.
//!
//! What the table holds at the start enters as rows that go. The first step thus gives the difference between
//! the table and its query.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray, new_null_array};
use arrow::datatypes::SchemaRef;
use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::{Concat, Operator};

use super::context::{Deltas, Items, OperatorContext};
use super::delta::{BATCH_ROWS, Delta, batch};
use super::row::{Codec, PackedRow};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::Result;
use crate::format::render::describe_row;
use crate::hudi::keygen::DEFAULT_PARTITION;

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
    /// How many it has afterwards.
    pub rows: u64,
    pub added: u64,
    pub replaced: u64,
    pub removed: u64,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    key: (u64, u64),
    /// Tells the versions of a key's row apart.
    digest: u64,
    diff: i32,
    is_stored: bool,
    /// The row if it comes, and its key if it goes.
    bytes: PackedRow,
}

struct Codecs {
    shape: ResultLayout,
    key: Codec,
    row: Codec,
}

impl Codecs {
    fn rows(&self, entries: &[Entry], places: &[usize]) -> Result<RecordBatch> {
        let columns = self.row.decode(places.iter().map(|at| &*entries[*at].bytes))?;
        batch(&self.shape.columns, columns, places.len())
    }

    fn entries(&self, delta: &Delta, is_stored: bool) -> Result<Vec<Entry>> {
        let keys = self.key.encode(&self.shape.keys(&delta.rows))?;
        let rows = self.row.encode(delta.rows.columns())?;
        let entry = |(row, diff): (usize, &i64)| Entry {
            key: siphasher::sip128::SipHasher13::new().hash(keys.row(row)).as_u64(),
            digest: SipHasher13::new().hash(rows.row(row)),
            diff: (*diff).clamp(-i64::from(i32::MAX), i32::MAX.into()) as i32,
            bytes: PackedRow::new(if *diff > 0 { rows.row(row) } else { keys.row(row) }),
            is_stored,
        };
        Ok(delta.diffs.iter().enumerate().map(entry).collect())
    }
}

#[derive(Default)]
struct State {
    /// The keys that the table has.
    present: HashSet<(u64, u64)>,
    entries: Vec<Entry>,
    heap_bytes: usize,
}

/// The end of a view's dataflow on one worker, which gathers the rows of a step.
pub struct Sink {
    codecs: Rc<Codecs>,
    state: Rc<RefCell<State>>,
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
        let [result, stored] = [(result, false), (stored, true)].map(|(deltas, is_stored)| {
            let codecs = codecs.clone();
            context.map(deltas, "Digest", move |_, delta, _| codecs.entries(&delta, is_stored))
        });
        let state = Rc::new(RefCell::new(State::default()));
        let (filled, measured) = (state.clone(), state.clone());
        context.gauge(move || {
            let State { present, entries, heap_bytes } = &*measured.borrow();
            present.capacity() * 8 / 7 * 17 + size_of_val(&entries[..]) + heap_bytes
        });
        let progress = result.concat(stored).unary(Exchange::new(|entry: &Entry| entry.key.0), "Sink", move |_, _| {
            move |input,
                  _: &mut timely::dataflow::operators::generic::OutputBuilderSession<
                '_,
                _,
                timely::container::CapacityContainerBuilder<Vec<()>>,
            >| {
                let state = &mut *filled.borrow_mut();
                input.for_each(|_, entries| {
                    state.present.extend(entries.iter().filter(|entry| entry.is_stored).map(|entry| entry.key));
                    state.heap_bytes += entries.iter().map(|entry| entry.bytes.heap_bytes()).sum::<usize>();
                    state.entries.append(entries);
                });
            }
        });
        Ok((Self { codecs, state }, progress))
    }

    /// Once every row of the step has come.
    pub fn finish(&self) -> Result<StepChanges> {
        let state = &mut *self.state.borrow_mut();
        let (entries, mut difference) = (std::mem::take(&mut state.entries), Difference::default());
        state.heap_bytes = 0;
        let mut order: Vec<_> = entries.iter().enumerate().map(|(at, entry)| (entry.key, entry.digest, at)).collect();
        order.sort_unstable();
        let sum = |some: &[(_, _, usize)]| some.iter().map(|(.., at)| i64::from(entries[*at].diff)).sum::<i64>();
        let find =
            |some: &[(_, _, usize)], comes| some.iter().map(|(.., at)| *at).find(|at| (entries[*at].diff > 0) == comes);
        let mut duplicate = None;
        let (mut upserts, mut deletes) = (Vec::new(), Vec::new());
        for of_key in order.chunk_by(|one, other| one.0 == other.0) {
            let (key, total) = (of_key[0].0, sum(of_key));
            let new = of_key
                .chunk_by(|one, other| one.1 == other.1)
                .find(|version| sum(version) > 0)
                .and_then(|version| find(version, true));
            match new {
                None if total < 0 => {
                    state.present.remove(&key);
                    deletes.extend(find(of_key, false));
                }
                None => {}
                Some(at) if total == 0 || (total == 1 && state.present.insert(key)) => {
                    *(if total == 0 { &mut difference.replaced } else { &mut difference.added }) += 1;
                    upserts.push(at);
                }
                Some(at) => {
                    let row = self.codecs.rows(&entries, &[at])?;
                    let (key, row) = (describe_row(&row.project(&self.codecs.shape.key)?, 0), describe_row(&row, 0));
                    duplicate = Some(format!("its query gives two rows with the key {key}, one of them {row}"));
                    (upserts, deletes) = (Vec::new(), Vec::new());
                    break;
                }
            }
        }
        // In the order in which they were computed, which files compress better than that of the hashes.
        upserts.sort_unstable();
        Ok(StepChanges {
            difference: Difference { rows: state.present.len() as u64, removed: deletes.len() as u64, ..difference },
            duplicate,
            codecs: self.codecs.clone(),
            entries,
            deletes: deletes.into_iter(),
            upserts: upserts.into_iter(),
        })
    }
}

/// What a step changes in the table, to be given a batch at a time.
pub struct StepChanges {
    pub difference: Difference,
    /// Names a row whose key another row has, if there is one. There are no changes then.
    pub duplicate: Option<String>,
    codecs: Rc<Codecs>,
    entries: Vec<Entry>,
    /// Places among the entries.
    deletes: std::vec::IntoIter<usize>,
    upserts: std::vec::IntoIter<usize>,
}

impl StepChanges {
    /// The next changes, with all deletes before any upsert. `None` once all have been given.
    pub fn next_batch(&mut self) -> Result<Option<ChangeBatch>> {
        let deletes: Vec<_> = self.deletes.by_ref().take(BATCH_ROWS).collect();
        if !deletes.is_empty() {
            let keys = self.codecs.key.decode(deletes.iter().map(|at| &*self.entries[*at].bytes))?;
            return self.codecs.shape.deletes(&keys, deletes.len()).map(Some);
        }
        let upserts: Vec<_> = self.upserts.by_ref().take(BATCH_ROWS).collect();
        if upserts.is_empty() {
            return Ok(None);
        }
        Ok(Some(ChangeBatch::uniform(Op::Upsert, self.codecs.rows(&self.entries, &upserts)?)))
    }
}
