//! Compresses pages, and puts their headers before them.

use std::cell::Cell;

use bytes::Bytes;
use parquet::basic::Encoding;
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};

use super::compression::{ColumnCompression, PageCompressor};
use super::fixed_width::PlainValues;
use crate::base::error::Result;

/// No budget counts what a thread keeps.
const MOST_KEPT_BYTES: usize = 4 << 20;

/// What pages are built in.
pub struct Scratch {
    pub page: Vec<u8>,
    pub numbers: Vec<u32>,
    compressor: PageCompressor,
}

impl Scratch {
    /// Lends this thread's, with an empty page. One for each open file would be out of the processor's cache.
    pub fn lend<T>(work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        thread_local!(static KEPT: Cell<Option<Scratch>> = const { Cell::new(None) });
        let mut scratch = match KEPT.take() {
            Some(kept) => kept,
            None => Self { page: Vec::new(), numbers: Vec::new(), compressor: PageCompressor::new()? },
        };
        let outcome = work(&mut scratch)?;
        KEPT.set(Some(scratch).filter(|scratch| scratch.page.capacity() <= MOST_KEPT_BYTES));
        Ok(outcome)
    }
}

/// Compressed pages, each after its header, and their size before compression.
#[derive(Default)]
pub struct Pages {
    pub bytes: Vec<u8>,
    pub uncompressed: usize,
    compression: ColumnCompression,
}

impl Pages {
    /// Takes the page out of `scratch`. Unless it has `plain` values, it has numbers in the dictionary.
    pub fn add_data(&mut self, rows: usize, plain: Option<PlainValues>, scratch: &mut Scratch) -> Result<()> {
        self.add(scratch, plain, |buf| Page::DataPage {
            buf,
            num_values: rows as u32,
            encoding: if plain.is_some() { Encoding::PLAIN } else { Encoding::RLE_DICTIONARY },
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        })
    }

    /// Takes a dictionary page with this many values out of `scratch`.
    pub fn add_dictionary(&mut self, values: usize, scratch: &mut Scratch) -> Result<()> {
        let (num_values, encoding) = (values as u32, Encoding::PLAIN);
        self.add(scratch, None, |buf| Page::DictionaryPage { buf, num_values, encoding, is_sorted: false })
    }

    /// The next pages are of another kind, so their compression is chosen anew.
    pub fn forget_compression(&mut self) {
        self.compression = ColumnCompression::default();
    }

    fn add(
        &mut self,
        scratch: &mut Scratch,
        plain: Option<PlainValues>,
        page: impl FnOnce(Bytes) -> Page,
    ) -> Result<()> {
        let compressed = scratch.compressor.compress(&scratch.page, plain, &mut self.compression)?;
        let page = CompressedPage::new(page(compressed.into()), scratch.page.len());
        scratch.page.clear();
        let mut sink = TrackedWrite::new(&mut self.bytes);
        self.uncompressed += SerializedPageWriter::new(&mut sink).write_page(page)?.uncompressed_size;
        sink.into_inner()?;
        Ok(())
    }
}
