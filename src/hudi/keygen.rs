//! Record keys and partition paths, spelled as Hudi's key generators spell them.
//!
//! Invariant: two rows get the same record key only if their key columns are equal. A value that
//! would break this is refused.

use std::fmt::Write;
use std::hash::Hash;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, RecordBatch, StringArray, StringBuilder};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Date32Type, Decimal128Type, Int64Type, Schema, TimeUnit};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use siphasher::sip128::SipHasher13;
use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::schema::conform_array;
use crate::base::error::{Error, Result};

const NULL: &str = "__null__";
const EMPTY: &str = "__empty__";
/// Stands for a null or empty value in a partition path.
pub const DEFAULT_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";
const MAX_FOLDER_NAME: usize = 255;
/// What Hive encodes in a folder's name, beside control characters.
const ENCODED: &str = "\"#%'*/:=?\\{[]^";

/// The choices in which Hudi's writers differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spelling {
    /// A key of one field is `id:42`, not `42`.
    pub prefix_single_field: bool,
    /// Dates in keys are day numbers, and timestamps are milliseconds.
    pub flink_times: bool,
    /// A key may be null throughout, as a group's may.
    pub null_keys: bool,
    pub hive_style: bool,
    pub url_encode: bool,
    /// No folder's name ends in a dot, which Azure would drop.
    pub no_final_dots: bool,
}

/// Stands for a record key in indexes and tombstone files, which thus hold no key's text.
///
/// The function is part of the stored format. Finding two keys with one hash takes some 2^64 tries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, FromBytes, Immutable, IntoBytes)]
#[repr(transparent)]
pub struct KeyHash(pub [u32; 4]);

impl KeyHash {
    /// The 128-bit SipHash-1-3 of a record key, with a hash key of zero.
    pub fn of(key: &str) -> Self {
        let (low, high) = SipHasher13::new().hash(key.as_bytes()).as_u64();
        Self([low as u32, (low >> 32) as u32, high as u32, (high >> 32) as u32])
    }

    /// The hash of each record key, in order.
    pub fn of_all(keys: &StringArray) -> Vec<Self> {
        (0..keys.len()).map(|row| Self::of(keys.value(row))).collect()
    }

    /// The inverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(std::array::from_fn(|word| u32::from_le_bytes(bytes.as_chunks().0[word])))
    }

    /// The form that is stored: each word in little-endian order.
    pub fn to_bytes(self) -> [u8; 16] {
        std::array::from_fn(|byte| self.0[byte / 4].to_le_bytes()[byte % 4])
    }

    /// The worker that owns the key.
    pub fn worker(self, workers: usize) -> usize {
        ((u64::from(self.0[3]) * workers as u64) >> 32) as usize
    }
}

/// A row that cannot be stored, by its index, with the reason.
pub type BadRow = (usize, String);

/// Makes the record keys and partition paths of rows from their columns.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyGenerator {
    key: Vec<String>,
    partition_by: Vec<String>,
    spelling: Spelling,
}

/// The distinct partition paths of a batch, and which of them each row has.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Partitions {
    pub paths: Vec<Arc<str>>,
    #[serde(with = "crate::base::encoding::packed")]
    pub of_row: Vec<u32>,
}

impl KeyGenerator {
    /// `key` and `partition_by` name columns, in the order that they are spelled.
    pub fn new(key: &[String], partition_by: &[String], spelling: Spelling) -> Self {
        Self { key: key.to_vec(), partition_by: partition_by.to_vec(), spelling }
    }

    /// Whether a key column of this type is spelled as other engines spell it.
    pub fn can_be_key(data_type: &DataType) -> bool {
        Self::can_partition(data_type)
            || matches!(data_type, DataType::Decimal128(..) | DataType::Timestamp(..) | DataType::Time64(_))
    }

    /// Binary keys are spelled in hex and floats by their shortest digits, which other engines do not do.
    pub fn can_be_own_key(data_type: &DataType) -> bool {
        !data_type.is_nested()
    }

    /// Whether a partition column can have this type.
    pub fn can_partition(data_type: &DataType) -> bool {
        matches!(data_type, DataType::Utf8 | DataType::Int32 | DataType::Int64 | DataType::Boolean | DataType::Date32)
    }

    fn is_bare(&self) -> bool {
        self.key.len() == 1 && !self.spelling.prefix_single_field
    }

    /// The key of a bad row means nothing.
    pub fn keys(&self, rows: &RecordBatch, bad: &mut Vec<BadRow>) -> Result<StringArray> {
        let columns = texts(rows, &self.key, self.spelling.flink_times)?;
        if self.is_bare() && self.spelling.null_keys {
            return Ok(self.nullable_keys(&columns[0], bad));
        }
        if self.is_bare() {
            return Ok(self.bare_keys(&columns[0], bad));
        }
        let separators: Vec<_> = self.key.iter().map(|name| format!(",{name}:")).collect();
        let mut keys = StringBuilder::with_capacity(rows.num_rows(), rows.num_rows() * 24);
        let mut key = String::new();
        for row in 0..rows.num_rows() {
            key.clear();
            let mut spell = || {
                let mut has_value = self.spelling.null_keys;
                for (field, (name, column)) in self.key.iter().zip(&columns).enumerate() {
                    let value = column.is_valid(row).then(|| column.value(row));
                    let mimics = |text: &str| {
                        text == NULL
                            || text == EMPTY
                            || separators.get(field + 1).is_some_and(|next| text.contains(next))
                    };
                    if let Some(text) = value.filter(|text| mimics(text)) {
                        return Err(format!(
                            "the key column `{name}` is {text:?}, \
                             which Hudi's `field:value` keys cannot tell from another key"
                        ));
                    }
                    has_value |= value.is_some();
                    key.push_str(&separators[field][usize::from(field == 0)..]);
                    key.push_str(spelled(value));
                }
                if has_value {
                    Ok(())
                } else {
                    Err(format!("the key ({}) is null throughout; every row needs a key", self.key.join(", ")))
                }
            };
            if let Err(reason) = spell() {
                bad.push((row, reason));
                key.clear();
            }
            keys.append_value(&key);
        }
        Ok(keys.finish())
    }

    /// Hudi's writers cannot store an empty record key, so the empty text has the word that it has in longer keys.
    fn bare_keys(&self, values: &StringArray, bad: &mut Vec<BadRow>) -> StringArray {
        let (name, mut has_empty) = (&self.key[0], false);
        for (row, value) in values.iter().enumerate() {
            match value {
                None => bad.push((row, format!("the key column `{name}` is null; every row needs a key"))),
                Some(EMPTY) => {
                    bad.push((row, format!("the key column `{name}` is {EMPTY:?}, which stands for an empty key")))
                }
                Some(text) => has_empty |= text.is_empty(),
            }
        }
        if has_empty { values.iter().map(|value| value.map(|_| spelled(value))).collect() } else { values.clone() }
    }

    fn nullable_keys(&self, values: &StringArray, bad: &mut Vec<BadRow>) -> StringArray {
        let mimics = values
            .iter()
            .enumerate()
            .filter_map(|(row, value)| Some((row, value.filter(|text| [NULL, EMPTY].contains(text))?)));
        bad.extend(mimics.map(|(row, text)| {
            (row, format!("the key column `{}` is {text:?}, which stands for a null or empty key", self.key[0]))
        }));
        StringArray::from_iter_values(values.iter().map(spelled))
    }

    /// The key columns, with the types they have in `schema`, that these record keys were made from.
    pub fn key_columns(&self, keys: &StringArray, schema: &Schema) -> Result<Vec<(String, ArrayRef)>> {
        let mut rests: Vec<&str> = keys.iter().map(Option::unwrap_or_default).collect();
        let mut columns = Vec::new();
        for (field, name) in self.key.iter().enumerate() {
            let (prefix, next) = (format!("{name}:"), self.key.get(field + 1).map(|next| format!(",{next}:")));
            let values = rests.iter_mut().map(|rest| {
                if self.is_bare() {
                    // Where no key is null, that word is an ordinary text.
                    return unspelled(rest).or((!self.spelling.null_keys).then_some(*rest));
                }
                let text = rest.strip_prefix(&prefix).unwrap_or(rest);
                let end = next.as_ref().and_then(|next| text.find(next)).unwrap_or(text.len());
                *rest = text.get(end + 1..).unwrap_or_default();
                unspelled(&text[..end])
            });
            let text: ArrayRef = Arc::new(values.collect::<StringArray>());
            let data_type = schema.field_with_name(name)?.data_type();
            let number = match data_type {
                DataType::Date32 if self.spelling.flink_times => conform_array(&text, &DataType::Int32)?,
                DataType::Timestamp(_, zone) if self.spelling.flink_times => cast(
                    &conform_array(&text, &DataType::Int64)?,
                    &DataType::Timestamp(TimeUnit::Millisecond, zone.clone()),
                )?,
                DataType::Timestamp(..) | DataType::Time64(_) => conform_array(&text, &DataType::Int64)?,
                DataType::Binary => Arc::new(
                    text.as_string::<i32>().iter().map(|digits| hex::decode(digits?).ok()).collect::<BinaryArray>(),
                ),
                _ => text,
            };
            columns.push((name.clone(), conform_array(&number, data_type)?));
        }
        Ok(columns)
    }

    /// The partition path of each row. A row that can have none is added to `bad`, and its entry means nothing.
    pub fn partitions(&self, rows: &RecordBatch, bad: &mut Vec<BadRow>) -> Result<Partitions> {
        let columns = texts(rows, &self.partition_by, false)?;
        let all = 0..rows.num_rows();
        let values = |row| columns.iter().map(|column| text_or_empty(column, row)).collect::<SmallVec<[_; 3]>>();
        let path = |row| self.path(&values(row));
        Ok(match &columns[..] {
            [] if !all.is_empty() => Partitions { paths: vec!["".into()], of_row: vec![0; all.len()] },
            [only] => number_rows(all.map(|row| text_or_empty(only, row)), path, bad),
            _ => number_rows(all.map(values), path, bad),
        })
    }

    /// The rows with a text that would share the default partition with null.
    pub fn look_alikes_of_null(&self, rows: &RecordBatch) -> Vec<BadRow> {
        let mut bad = Vec::new();
        for name in &self.partition_by {
            let Some(texts) = rows[name.as_str()].as_string_opt::<i32>() else { continue };
            for (row, value) in texts.iter().enumerate() {
                if let Some(text @ ("" | DEFAULT_PARTITION)) = value {
                    let reason = format!(
                        "the partition column `{name}` is {text:?}, which Spark and Trino would read as null; \
                         give such rows another value, or null with NULLIF({name}, '{text}'), in `columns` or the query"
                    );
                    bad.push((row, reason));
                }
            }
        }
        bad
    }

    fn path(&self, values: &[&str]) -> Result<String, String> {
        let mut path = String::with_capacity(64);
        for (place, (name, value)) in self.partition_by.iter().zip(values).enumerate() {
            if place > 0 {
                path.push('/');
            }
            let start = path.len();
            self.append_segment(name, value, &mut path);
            if let Some(problem) = self.problem_of(&path[start..]) {
                let value: String = value.chars().take(80).collect();
                return Err(format!("the partition column `{name}` is {value:?}, which is {problem}"));
            }
        }
        Ok(path)
    }

    fn append_segment(&self, name: &str, value: &str, path: &mut String) {
        if self.spelling.hive_style {
            path.extend([name, "="]);
        }
        let is_encoded = |c: char| !c.is_ascii_alphanumeric() && (c.is_ascii_control() || ENCODED.contains(c));
        for c in if value.is_empty() { DEFAULT_PARTITION } else { value }.chars() {
            match self.spelling.url_encode && is_encoded(c) {
                true => drop(write!(path, "%{:02X}", c as u32)),
                false => path.push(c),
            }
        }
        if self.spelling.no_final_dots && self.spelling.url_encode && path.ends_with('.') {
            path.replace_range(path.len() - 1.., "%2E");
        }
    }

    /// What keeps one column's part of a path from being folders.
    fn problem_of(&self, segment: &str) -> Option<String> {
        let folders = || segment.as_bytes().split(|byte| *byte == b'/');
        let is_folder =
            |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.starts_with(b".hoodie") && !name.contains(&0);
        if segment.len() > MAX_FOLDER_NAME && folders().any(|folder| folder.len() > MAX_FOLDER_NAME) {
            Some(format!("too long for a folder name ({MAX_FOLDER_NAME} bytes)"))
        } else if !folders().all(is_folder) {
            Some("no possible folder name".to_owned())
        } else if self.spelling.no_final_dots && folders().any(|folder| folder.ends_with(b".")) {
            Some("no possible folder name on Azure, as it ends in a dot".to_owned())
        } else {
            None
        }
    }

    /// The values that a partition path, or its first folders, stand for. The default partition tells nothing.
    pub fn partition_values(&self, path: &str) -> Vec<(&str, String)> {
        if !self.spelling.url_encode && path.split('/').count() != self.partition_by.len() {
            return Vec::new();
        }
        let value = |name: &String, folder: &str| {
            let text = if self.spelling.hive_style { folder.strip_prefix(name)?.strip_prefix('=')? } else { folder };
            let text = if self.spelling.url_encode { url_decode(text)? } else { text.to_owned() };
            (text != DEFAULT_PARTITION && text != "default").then_some(text)
        };
        let folders = self.partition_by.iter().zip(path.split('/'));
        folders.filter_map(|(name, folder)| Some((name.as_str(), value(name, folder)?))).collect()
    }

    /// What each folder of a partition's path says, decoded. There is a text for each partition column.
    pub fn folder_values(&self, path: &str) -> Vec<String> {
        let mut folders = path.splitn(self.partition_by.len(), '/');
        let value = |name: &String| {
            let folder = folders.next().unwrap_or(DEFAULT_PARTITION);
            let text = folder.strip_prefix(&format!("{name}=")).filter(|_| self.spelling.hive_style).unwrap_or(folder);
            url_decode(text).filter(|_| self.spelling.url_encode).unwrap_or_else(|| text.to_owned())
        };
        self.partition_by.iter().map(value).collect()
    }

    /// Whether a `/` in a value is kept out of the path, so that each folder is one whole value.
    pub fn encodes_paths(&self) -> bool {
        self.spelling.url_encode
    }
}

/// The name and value of each column that the folders of this file give. Of two with one name, the inner counts.
pub fn folder_columns(file_name: &str) -> Vec<(String, Option<String>)> {
    let decoded = |text: &str| percent_decode_str(text).decode_utf8().map_or_else(|_| text.to_owned(), String::from);
    let folders = file_name.rsplit_once('/').map_or("", |(folders, _)| folders);
    let mut columns: Vec<(String, Option<String>)> = Vec::new();
    for folder in folders.split('/') {
        let Some((name, value)) = folder.split_once('=').filter(|(name, _)| !name.is_empty()) else { continue };
        let name = decoded(name);
        columns.retain(|(outer, _)| *outer != name);
        columns.push((name, (value != DEFAULT_PARTITION).then(|| decoded(value))));
    }
    columns
}

#[inline]
fn text_or_empty(column: &StringArray, row: usize) -> &str {
    if column.is_valid(row) { column.value(row) } else { "" }
}

/// Gives rows with equal values one partition, whose path is made once, from the first of them.
fn number_rows<V: Hash + Eq>(
    rows: impl ExactSizeIterator<Item = V>,
    path_of: impl Fn(usize) -> Result<String, String>,
    bad: &mut Vec<BadRow>,
) -> Partitions {
    let mut partitions = Partitions { paths: Vec::new(), of_row: Vec::with_capacity(rows.len()) };
    let mut numbers = foldhash::HashMap::with_capacity_and_hasher(rows.len().min(1024), Default::default());
    for (row, values) in rows.enumerate() {
        if let Some(known) = numbers.get(&values) {
            partitions.of_row.push(*known);
            continue;
        }
        match path_of(row) {
            Ok(path) => {
                numbers.insert(values, partitions.paths.len() as u32);
                partitions.of_row.push(partitions.paths.len() as u32);
                partitions.paths.push(path.into());
            }
            Err(reason) => {
                bad.push((row, reason));
                partitions.of_row.push(0);
            }
        }
    }
    partitions
}

fn spelled(value: Option<&str>) -> &str {
    value.map_or(NULL, |text| if text.is_empty() { EMPTY } else { text })
}

fn unspelled(text: &str) -> Option<&str> {
    (text != NULL).then_some(if text == EMPTY { "" } else { text })
}

fn url_decode(text: &str) -> Option<String> {
    let mut parts = text.split('%');
    let mut decoded = parts.next()?.to_owned();
    for part in parts {
        decoded.push(u8::from_str_radix(part.get(..2)?, 16).ok()?.into());
        decoded.push_str(&part[2..]);
    }
    Some(decoded)
}

fn texts(rows: &RecordBatch, names: &[String], flink_times: bool) -> Result<Vec<StringArray>> {
    names.iter().map(|name| text(name, rows.column(rows.schema_ref().index_of(name)?), flink_times)).collect()
}

fn text(name: &str, column: &ArrayRef, flink_times: bool) -> Result<StringArray> {
    let plain = match column.data_type() {
        DataType::Decimal128(_, scale) => {
            return Ok(column
                .as_primitive::<Decimal128Type>()
                .iter()
                .map(|v| v.map(|v| java_decimal(v, *scale)))
                .collect());
        }
        DataType::Date32 if !flink_times => {
            let day = |days| Date32Type::to_naive_date_opt(days).map(|date| date.to_string());
            return Ok(column.as_primitive::<Date32Type>().iter().map(|days| days.and_then(day)).collect());
        }
        DataType::Timestamp(TimeUnit::Microsecond, _) if flink_times => {
            let micros = cast(column, &DataType::Int64)?;
            let millis = |micros: i64| match micros % 1000 {
                0 => Ok(micros / 1000),
                _ => Err(Error::Input(format!(
                    "the key column `{name}` has a fraction of a millisecond, which Flink's keys drop"
                ))),
            };
            Arc::new(micros.as_primitive::<Int64Type>().try_unary::<_, Int64Type, _>(millis)?)
        }
        DataType::Binary => {
            return Ok(column.as_binary::<i32>().iter().map(|bytes| bytes.map(hex::encode)).collect());
        }
        other if other.is_temporal() || *other == DataType::Int32 => cast(column, &DataType::Int64)?,
        _ => column.clone(),
    };
    if let Some(numbers) = plain.as_primitive_opt::<Int64Type>() {
        let (mut text, mut digits) =
            (StringBuilder::with_capacity(numbers.len(), numbers.len() * 8), itoa::Buffer::new());
        numbers.iter().for_each(|number| text.append_option(number.map(|number| digits.format(number))));
        return Ok(text.finish());
    }
    Ok(cast(&plain, &DataType::Utf8)?.as_string().clone())
}

/// `BigDecimal.toString`, which turns to an exponent below 10^-6.
fn java_decimal(unscaled: i128, scale: i8) -> String {
    let (sign, digits) = (if unscaled < 0 { "-" } else { "" }, unscaled.unsigned_abs().to_string());
    let exponent = digits.len() as i32 - 1 - i32::from(scale);
    let (digits, fraction_digits, suffix) = match exponent < -6 {
        true => (digits.clone(), digits.len() - 1, format!("E{exponent}")),
        false => (format!("{digits:0>width$}", width = scale as usize + 1), scale as usize, String::new()),
    };
    let (whole, fraction) = digits.split_at(digits.len() - fraction_digits);
    format!("{sign}{whole}{}{fraction}{suffix}", if fraction.is_empty() { "" } else { "." })
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: Spelling = Spelling {
        prefix_single_field: false,
        flink_times: false,
        null_keys: false,
        hive_style: true,
        url_encode: true,
        no_final_dots: false,
    };

    fn rows(a: Vec<Option<&str>>, b: Vec<Option<&str>>) -> RecordBatch {
        let column = |values| Arc::new(StringArray::from(values)) as ArrayRef;
        RecordBatch::try_from_iter([("a", column(a)), ("b", column(b))]).unwrap()
    }

    #[test]
    fn composite_keys_never_merge_and_read_back() {
        let generator = KeyGenerator::new(&["a".into(), "b".into()], &[], OURS);
        let good = rows(vec![Some("1,x:2"), None, Some("")], vec![Some("y,b:"), Some("v"), Some("v")]);
        let mut bad = Vec::new();
        let keys = generator.keys(&good, &mut bad).unwrap();
        assert_eq!(keys, StringArray::from(vec!["a:1,x:2,b:y,b:", "a:__null__,b:v", "a:__empty__,b:v"]));
        assert!(bad.is_empty());
        let columns = generator.key_columns(&keys, &good.schema()).unwrap();
        assert_eq!(RecordBatch::try_from_iter(columns).unwrap(), good);

        let refused = rows(vec![Some("__null__"), Some("1,b:2"), None], vec![Some("v"), Some("v"), None]);
        generator.keys(&refused, &mut bad).unwrap();
        assert_eq!(bad.iter().map(|(row, _)| *row).collect::<Vec<_>>(), [0, 1, 2]);
    }

    #[test]
    fn partition_values_are_encoded_once() {
        let generator = KeyGenerator::new(&[], &["a".into(), "b".into()], OURS);
        let path = generator.path(&["é? 50%/", ""]).unwrap();
        assert_eq!(path, "a=é%3F 50%25%2F/b=__HIVE_DEFAULT_PARTITION__");
        assert_eq!(generator.partition_values(&path), [("a", "é? 50%/".to_owned())]);

        let raw = KeyGenerator::new(&[], &["a".into()], Spelling { hive_style: false, url_encode: false, ..OURS });
        assert!(["../x", "/x", ".hoodie", "x/"].iter().all(|value| raw.path(&[value]).is_err()));
    }

    #[test]
    fn each_row_has_the_partition_of_its_own_value_whether_that_is_short_or_long() {
        let (generator, mut rng) = (KeyGenerator::new(&[], &["a".into()], OURS), fastrand::Rng::with_seed(1));
        for longest in [3, 16, 40] {
            let mut text = || "x".repeat(rng.usize(..longest)) + ["", "x", "y", "\0"][rng.usize(..4)];
            let texts: Vec<_> = (0..400).map(|row| (row % 9 > 0).then(&mut text)).collect();
            let values: Vec<_> = texts.iter().map(Option::as_deref).collect();
            let found = generator.partitions(&rows(values.clone(), values.clone()).slice(5, 395), &mut Vec::new());
            let Partitions { paths, of_row } = found.unwrap();
            let expected: Vec<_> =
                values[5..].iter().map(|text| generator.path(&[text.unwrap_or("")]).unwrap()).collect();
            assert_eq!(of_row.iter().map(|at| &*paths[*at as usize]).collect::<Vec<_>>(), expected);
            assert_eq!(paths.len(), std::collections::HashSet::<String>::from_iter(expected).len());
        }
    }

    #[test]
    fn the_stored_hash_never_changes() {
        assert_eq!(u128::from_le_bytes(KeyHash::of("id:42").to_bytes()), 276115653975681770442001781792508080769);
    }

    #[test]
    fn decimals_are_spelled_as_java_does() {
        let cases =
            [(1230, 2, "12.30"), (-5, 3, "-0.005"), (7, 0, "7"), (1, 8, "1E-8"), (12, 8, "1.2E-7"), (0, 8, "0E-8")];
        for (unscaled, scale, text) in cases {
            assert_eq!(java_decimal(unscaled, scale), text);
        }
    }
}
