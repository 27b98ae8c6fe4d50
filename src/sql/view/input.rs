//! Turns an input's upserts and deletes into rows that come and go, by remembering each key's row.

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::SchemaRef;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::delta::{Delta, batch};
use super::row::{Codec, PackedRow};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::{Error, Result};
use crate::hudi::keygen::KeyHash;
use crate::hudi::schema::{PARTITION_PATH, RECORD_KEY, conform};

/// Changes of one input, which every worker sees.
#[derive(Serialize, Deserialize)]
pub struct Arrival {
    /// Only the columns that the query uses.
    #[serde(with = "crate::base::encoding::batch")]
    rows: RecordBatch,
    ops: Vec<Op>,
    keys: Vec<KeyHash>,
    /// For naming a key.
    #[serde(with = "crate::base::encoding::array")]
    record_keys: StringArray,
}

impl Arrival {
    /// `changes` have their record key, and their partition path if a key is unique only there.
    pub fn new(changes: ChangeBatch, columns: &SchemaRef) -> Result<Self> {
        let ChangeBatch { rows, ops } = changes;
        let record_keys = rows[RECORD_KEY].as_string::<i32>().clone();
        let keys = match rows.column_by_name(PARTITION_PATH).map(AsArray::as_string::<i32>) {
            Some(paths) => (0..ops.len())
                .map(|row| KeyHash::of(&format!("{}\0{}", paths.value(row), record_keys.value(row))))
                .collect(),
            None => KeyHash::of_all(&record_keys),
        };
        Ok(Self { rows: conform(&rows, columns)?, ops, keys, record_keys })
    }

    fn rows_of(&self, (worker, workers): (usize, usize)) -> UInt32Array {
        UInt32Array::from_iter_values(
            (0..self.keys.len() as u32).filter(|row| self.keys[*row as usize].worker(workers) == worker),
        )
    }

    fn columns(&self, rows: &UInt32Array) -> Result<Vec<ArrayRef>> {
        Ok(self.rows.columns().iter().map(|column| take(column, rows, None)).collect::<Result<_, _>>()?)
    }

    /// The changes whose keys this one of so many workers owns.
    pub fn share(&self, place: (usize, usize)) -> Result<Self> {
        let own = self.rows_of(place);
        let (ops, keys) = own.values().iter().map(|row| (self.ops[*row as usize], self.keys[*row as usize])).unzip();
        let record_keys = take(&self.record_keys, &own, None)?.as_string().clone();
        Ok(Self { rows: batch(self.rows.schema_ref(), self.columns(&own)?, own.len())?, ops, keys, record_keys })
    }
}

/// One input's rows whose keys one worker owns.
pub struct Remembered {
    schema: SchemaRef,
    codec: Codec,
    rows: HashMap<KeyHash, PackedRow>,
    heap_bytes: usize,
}

impl Remembered {
    /// Starts without rows. `schema` has the columns that the query uses.
    pub fn new(schema: &SchemaRef) -> Result<Self> {
        Ok(Self {
            schema: schema.clone(),
            codec: Codec::new(schema.fields())?,
            rows: HashMap::default(),
            heap_bytes: 0,
        })
    }

    /// About how much memory the rows and their hash table take.
    pub fn bytes(&self) -> usize {
        self.rows.capacity() * 8 / 7 * (size_of::<(KeyHash, PackedRow)>() + 1) + self.heap_bytes
    }

    /// A change to columns that the query does not use comes to nothing.
    pub fn apply(&mut self, arrival: &Arrival, place: (usize, usize), is_snapshot: bool) -> Result<Vec<Delta>> {
        let own = arrival.rows_of(place);
        let columns = arrival.columns(&own)?;
        let (encoded, mut is_new, mut gone) = (self.codec.encode(&columns)?, Vec::with_capacity(own.len()), Vec::new());
        for (at, row) in own.values().iter().map(|row| *row as usize).enumerate() {
            let (key, new) = (arrival.keys[row], (arrival.ops[row] == Op::Upsert).then(|| encoded.row(at)));
            let old = match new.map(PackedRow::new) {
                Some(new) => {
                    self.heap_bytes += new.heap_bytes();
                    self.rows.insert(key, new)
                }
                None => self.rows.remove(&key),
            };
            if is_snapshot && old.is_some() {
                return Err(Error::Refused(format!(
                    "an input has two rows with the record key {:?}",
                    arrival.record_keys.value(row)
                )));
            }
            self.heap_bytes -= old.as_ref().map_or(0, PackedRow::heap_bytes);
            let has_changed = old.as_deref() != new;
            is_new.push(has_changed && new.is_some());
            gone.extend(old.filter(|_| has_changed));
        }
        let added = Delta::new(&self.schema, columns, vec![1; own.len()])?.keep(&is_new.into())?;
        let removed =
            Delta::new(&self.schema, self.codec.decode(gone.iter().map(|row| &**row))?, vec![-1; gone.len()])?;
        Ok([removed, added].into_iter().filter(|delta| !delta.diffs.is_empty()).collect())
    }
}
