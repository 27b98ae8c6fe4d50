//! One column of integers, decimals, strings or bytes in one row group.

use std::hash::BuildHasher;
use std::ops::Range;

use arrow::array::{Array, ArrayData, ArrayRef};
use arrow::datatypes::{ArrowNativeType, DataType};
use bytes::Bytes;
use hashbrown::HashTable;
use parquet::basic::{Compression, Encoding, PageType, ZstdLevel};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::{ColumnChunkMetaData, PageEncodingStats};
use parquet::schema::types::ColumnDescPtr;

use super::bounds::Bounds;
use super::fixed_width::PlainValues;
use super::hybrid;
use super::page::{Pages, Scratch};
use crate::base::bytes::{BLOCK, copy_text, is_same_text};
use crate::base::error::{Error, Result};
use crate::hudi::base_file::EncodedChunk;

/// The pages after a dictionary has grown to this are plain.
const MAX_DICTIONARY_BYTES: usize = 256 << 10;

#[derive(Default)]
struct Dictionary {
    /// Its page.
    values: Vec<u8>,
    /// Where each value starts and ends, and its number.
    entries: HashTable<(u32, u32, u32)>,
    hasher: foldhash::fast::RandomState,
}

impl Dictionary {
    /// `add` writes a value that is new, and ends with its bytes.
    #[inline(always)]
    fn number(&mut self, value: &[u8], add: impl FnOnce(&mut Vec<u8>)) -> u32 {
        let Self { values, entries, hasher } = self;
        let hash = hasher.hash_one(value);
        if let Some(entry) =
            entries.find(hash, |entry| is_same_text(&values[entry.0 as usize..entry.1 as usize], value))
        {
            return entry.2;
        }
        add(values);
        let entry = ((values.len() - value.len()) as u32, values.len() as u32, entries.len() as u32);
        entries.insert_unique(hash, entry, |entry| hasher.hash_one(&values[entry.0 as usize..entry.1 as usize]));
        entry.2
    }
}

/// A column chunk that is being encoded, a page at a time.
pub struct ColumnChunk {
    column: ColumnDescPtr,
    dictionary: Option<Dictionary>,
    bounds: Option<Bounds>,
    pages: Pages,
    /// Those that use the dictionary come first, and then the plain ones.
    page_counts: [i32; 2],
    rows: usize,
    nulls: usize,
    text_bytes: Option<i64>,
}

impl ColumnChunk {
    /// Whether this encoder can write a column of this type.
    pub fn takes(data_type: &DataType) -> bool {
        use DataType::*;
        matches!(
            data_type,
            Int32 | Int64 | Date32 | Time32(_) | Time64(_) | Timestamp(..) | Decimal128(..) | Utf8 | Binary
        )
    }

    /// An empty chunk. Without `has_bounds` it gets no statistics.
    pub fn new(column: ColumnDescPtr, has_dictionary: bool, has_bounds: bool) -> Self {
        Self {
            column,
            dictionary: has_dictionary.then(Dictionary::default),
            bounds: has_bounds.then(Bounds::default),
            pages: Pages::default(),
            page_counts: [0; 2],
            rows: 0,
            nulls: 0,
            text_bytes: None,
        }
    }

    /// A whole chunk whose rows all have the same text.
    pub fn constant(column: ColumnDescPtr, value: &str, rows: usize) -> Result<EncodedChunk> {
        let mut dictionary = Dictionary::default();
        dictionary.number(value.as_bytes(), |page| write_text(value.as_bytes(), page));
        let (dictionary, text_bytes) = (Some(dictionary), Some((value.len() * rows) as i64));
        let mut chunk = Self { dictionary, page_counts: [1, 0], rows, text_bytes, ..Self::new(column, false, true) };
        if let Some(bounds) = &mut chunk.bounds {
            bounds.add_text(value.as_bytes());
        }
        Scratch::lend(|scratch| {
            hybrid::write_constant(rows, &mut scratch.page);
            chunk.pages.add_data(rows, None, scratch)
        })?;
        chunk.finish()
    }

    /// About what it takes in the file.
    pub fn bytes(&self) -> usize {
        self.pages.bytes.len() + self.dictionary.as_ref().map_or(0, |dictionary| dictionary.values.len())
    }

    /// Encodes the arrays as one data page. It fails if one is not of `data_type`.
    pub fn add_page(&mut self, data_type: &DataType, arrays: &[&ArrayRef]) -> Result<()> {
        Scratch::lend(|scratch| self.add_page_in(scratch, data_type, arrays))
    }

    fn add_page_in(&mut self, scratch: &mut Scratch, data_type: &DataType, arrays: &[&ArrayRef]) -> Result<()> {
        let rows = arrays.iter().map(|array| array.len()).sum();
        hybrid::write_levels(arrays, rows, &mut scratch.page);
        let is_decimal = matches!(data_type, DataType::Decimal128(..));
        let width = if is_decimal { Some(self.column.type_length() as usize) } else { data_type.primitive_width() };
        let plain = PlainValues { start: scratch.page.len(), width };
        scratch.numbers.clear();
        let dictionary = self.dictionary.as_mut().filter(|dictionary| dictionary.values.len() < MAX_DICTIONARY_BYTES);
        let mut values = Values { dictionary, bounds: self.bounds.as_mut(), scratch };
        for array in arrays {
            let data = array.to_data();
            match (data_type, data_type.primitive_width()) {
                _ if data.data_type() != data_type => {
                    return Err(Error::internal(format!("a column of {data_type} came as {}", data.data_type())));
                }
                (DataType::Decimal128(..), _) => {
                    let unused = 16 - self.column.type_length() as usize;
                    values.add_numbers(&data, i128::to_be_bytes, unused)
                }
                (_, Some(4)) => values.add_numbers(&data, i32::to_le_bytes, 0),
                (_, Some(_)) => values.add_numbers(&data, i64::to_le_bytes, 0),
                (_, None) => *self.text_bytes.get_or_insert(0) += values.add_texts(&data) as i64,
            }
        }
        let Values { dictionary, scratch, .. } = values;
        if let Some(dictionary) = &dictionary {
            hybrid::write_numbers(&scratch.numbers, dictionary.entries.len(), &mut scratch.page);
        }
        if dictionary.is_none() && self.page_counts[1] == 0 {
            self.pages.forget_compression();
        }
        self.rows += rows;
        self.nulls += arrays.iter().map(|array| array.null_count()).sum::<usize>();
        self.page_counts[usize::from(dictionary.is_none())] += 1;
        self.pages.add_data(rows, dictionary.is_none().then_some(plain), scratch)
    }

    /// Puts the dictionary page before the data pages, and describes the chunk for the footer.
    pub fn finish(self) -> Result<EncodedChunk> {
        let (mut head, has_dictionary) = (Pages::default(), self.dictionary.is_some());
        if let Some(dictionary) = self.dictionary {
            Scratch::lend(|scratch| {
                scratch.page.extend(dictionary.values);
                head.add_dictionary(dictionary.entries.len(), scratch)
            })?;
        }
        let counts = [
            (PageType::DICTIONARY_PAGE, Encoding::PLAIN, has_dictionary.into()),
            (PageType::DATA_PAGE, Encoding::RLE_DICTIONARY, self.page_counts[0]),
            (PageType::DATA_PAGE, Encoding::PLAIN, self.page_counts[1]),
        ];
        let counts = counts.map(|(page_type, encoding, count)| PageEncodingStats { page_type, encoding, count });
        let counts: Vec<_> = counts.into_iter().filter(|pages| pages.count > 0).collect();
        let mut metadata = ColumnChunkMetaData::builder(self.column.clone())
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_encodings(counts.iter().map(|pages| pages.encoding).chain([Encoding::RLE]).collect())
            .set_page_encoding_stats(counts)
            .set_num_values(self.rows as i64)
            .set_total_compressed_size((head.bytes.len() + self.pages.bytes.len()) as i64)
            .set_total_uncompressed_size((head.uncompressed + self.pages.uncompressed) as i64)
            .set_dictionary_page_offset(has_dictionary.then_some(0))
            .set_data_page_offset(head.bytes.len() as i64)
            .set_unencoded_byte_array_data_bytes(self.text_bytes);
        if let Some(bounds) = self.bounds {
            metadata = metadata.set_statistics(bounds.statistics(&self.column, self.nulls));
        }
        let bytes =
            Bytes::from(if has_dictionary { [head.bytes, self.pages.bytes].concat() } else { self.pages.bytes });
        let chunk = ColumnCloseResult {
            bytes_written: bytes.len() as u64,
            rows_written: self.rows as u64,
            metadata: metadata.build()?,
            bloom_filter: None,
            column_index: None,
            offset_index: None,
        };
        Ok((bytes, chunk))
    }
}

/// Takes the values of one page: into the page itself, or else as numbers in the dictionary.
struct Values<'a> {
    dictionary: Option<&'a mut Dictionary>,
    bounds: Option<&'a mut Bounds>,
    scratch: &'a mut Scratch,
}

impl Values<'_> {
    /// The first `unused` bytes of each are left out.
    #[inline(always)]
    fn add_numbers<T, const N: usize>(&mut self, data: &ArrayData, bytes: impl Fn(T) -> [u8; N], unused: usize)
    where
        T: ArrowNativeType + Ord + Into<i128>,
    {
        let all = &data.buffer::<T>(0)[..data.len()];
        let valid = data.nulls().map(|nulls| nulls.valid_indices().map(|row| all[row]).collect::<Vec<_>>());
        let numbers = valid.as_deref().unwrap_or(all);
        if let (Some(bounds), Some(first)) = (&mut self.bounds, numbers.first()) {
            let widen = |(least, greatest): (T, T), number: &T| (least.min(*number), greatest.max(*number));
            let (least, greatest) = numbers.iter().fold((*first, *first), widen);
            bounds.add_number(least.into());
            bounds.add_number(greatest.into());
        }
        let Scratch { page, numbers: in_dictionary, .. } = self.scratch;
        match &mut self.dictionary {
            Some(dictionary) => in_dictionary.extend(numbers.iter().map(|number| {
                let value = &bytes(*number)[unused..];
                dictionary.number(value, |page| page.extend_from_slice(value))
            })),
            None if unused == 0 => page.extend(numbers.iter().flat_map(|number| bytes(*number))),
            None => numbers.iter().for_each(|number| page.extend_from_slice(&bytes(*number)[unused..])),
        }
    }

    /// Gives their length in all.
    fn add_texts(&mut self, data: &ArrayData) -> usize {
        let (offsets, bytes) = (&data.buffer::<i32>(0)[..=data.len()], data.buffers()[1].as_slice());
        let range = |row: usize| offsets[row] as usize..offsets[row + 1] as usize;
        let length = (offsets[data.len()] - offsets[0]) as usize;
        match (data.nulls(), self.dictionary.is_some()) {
            (None, true) if is_constant(offsets, bytes) => {
                self.add_numbered(bytes, std::iter::once(range(0)));
                let numbers = &mut self.scratch.numbers;
                numbers.resize(numbers.len() + data.len() - 1, numbers[numbers.len() - 1]);
            }
            (None, true) => self.add_numbered(bytes, (0..data.len()).map(range)),
            (Some(nulls), true) => self.add_numbered(bytes, nulls.valid_indices().map(range)),
            (None, false) => self.add_plain(bytes, (0..data.len()).map(range), length + 4 * data.len()),
            (Some(nulls), false) => {
                let valid: Vec<_> = nulls.valid_indices().collect();
                self.add_plain(bytes, valid.iter().copied().map(range), length + 4 * data.len())
            }
        }
        length
    }

    #[inline(always)]
    fn add_numbered(&mut self, bytes: &[u8], ranges: impl Iterator<Item = Range<usize>>) {
        let Some(dictionary) = &mut self.dictionary else { return };
        for text in ranges.map(|range| &bytes[range]) {
            let add = |page: &mut Vec<u8>| {
                if let Some(bounds) = &mut self.bounds {
                    bounds.add_text(text);
                }
                write_text(text, page);
            };
            self.scratch.numbers.push(dictionary.number(text, add));
        }
    }

    /// They take no more than `room` with their lengths.
    #[inline(always)]
    fn add_plain(&mut self, bytes: &[u8], ranges: impl Iterator<Item = Range<usize>> + Clone, room: usize) {
        let page = &mut self.scratch.page;
        let mut end = page.len();
        page.resize(end + room + BLOCK, 0);
        let room = &mut page[..];
        for range in ranges.clone() {
            room[end..end + 4].copy_from_slice(&(range.len() as u32).to_le_bytes());
            copy_text(bytes, range.clone(), room, end + 4);
            end += 4 + range.len();
        }
        page.truncate(end);
        if let Some(bounds) = &mut self.bounds {
            bounds.add_texts(bytes, ranges);
        }
    }
}

/// Whether there are texts, and all are the same.
fn is_constant(offsets: &[i32], bytes: &[u8]) -> bool {
    let [first, second, ..] = *offsets else { return false };
    let (all, width) = (&bytes[first as usize..offsets[offsets.len() - 1] as usize], (second - first) as usize);
    all[width..] == all[..all.len() - width] && offsets.windows(2).all(|ends| ends[1] - ends[0] == second - first)
}

#[inline(always)]
fn write_text(text: &[u8], page: &mut Vec<u8>) {
    page.extend_from_slice(&(text.len() as u32).to_le_bytes());
    page.extend_from_slice(text);
}
