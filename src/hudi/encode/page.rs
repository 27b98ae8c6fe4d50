//! Compresses pages, and puts their headers before them.

use bytes::Bytes;
use parquet::basic::Encoding;
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};

use super::compression::{Effort, PageCompressor};
use crate::base::error::Result;

/// What every page of a file is built in.
pub struct Scratch {
    pub page: Vec<u8>,
    pub numbers: Vec<u32>,
    compressor: PageCompressor,
}

impl Scratch {
    /// With empty buffers.
    pub fn new() -> Result<Self> {
        Ok(Self { page: Vec::new(), numbers: Vec::new(), compressor: PageCompressor::new()? })
    }
}

/// Compressed pages, each after its header, and their size before compression.
#[derive(Default)]
pub struct Pages {
    pub bytes: Vec<u8>,
    pub uncompressed: usize,
    /// Set by the first page that is large enough to tell.
    effort: Option<Effort>,
}

impl Pages {
    /// Takes the page out of `scratch`.
    pub fn add_data(&mut self, rows: usize, encoding: Encoding, scratch: &mut Scratch) -> Result<()> {
        self.add(scratch, |buf| Page::DataPage {
            buf,
            num_values: rows as u32,
            encoding,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        })
    }

    /// Takes a dictionary page with this many values out of `scratch`.
    pub fn add_dictionary(&mut self, values: usize, scratch: &mut Scratch) -> Result<()> {
        let (num_values, encoding) = (values as u32, Encoding::PLAIN);
        self.add(scratch, |buf| Page::DictionaryPage { buf, num_values, encoding, is_sorted: false })
    }

    /// The next pages are of another kind, so their compression is chosen anew.
    pub fn forget_effort(&mut self) {
        self.effort = None;
    }

    fn add(&mut self, scratch: &mut Scratch, page: impl FnOnce(Bytes) -> Page) -> Result<()> {
        if self.effort.is_none() {
            self.effort = scratch.compressor.choose(&scratch.page)?;
        }
        let compressed = scratch.compressor.compress(&scratch.page, self.effort.unwrap_or(Effort::Usual))?;
        let page = CompressedPage::new(page(compressed.into()), scratch.page.len());
        scratch.page.clear();
        let mut sink = TrackedWrite::new(&mut self.bytes);
        self.uncompressed += SerializedPageWriter::new(&mut sink).write_page(page)?.uncompressed_size;
        sink.into_inner()?;
        Ok(())
    }
}
