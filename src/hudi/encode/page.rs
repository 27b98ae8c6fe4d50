//! Compresses pages, and puts their headers before them.

use bytes::Bytes;
use parquet::basic::Encoding;
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use zstd::bulk::Compressor;
use zstd::zstd_safe::CParameter;

use crate::base::error::{Error, Result};

/// What every page of a file is built in.
pub struct Scratch {
    pub page: Vec<u8>,
    pub numbers: Vec<u32>,
    compressor: Compressor<'static>,
}

impl Scratch {
    /// Empty buffers, and a Zstandard compressor at level 1 that writes checksums.
    pub fn new() -> Result<Self> {
        let mut compressor = Compressor::new(1).map_err(Error::internal)?;
        // A page that is carried over is not decoded, so this is what shows damage to it.
        compressor.set_parameter(CParameter::ChecksumFlag(true)).map_err(Error::internal)?;
        Ok(Self { page: Vec::new(), numbers: Vec::new(), compressor })
    }
}

/// Compressed pages, each after its header, and their size before compression.
#[derive(Default)]
pub struct Pages {
    pub bytes: Vec<u8>,
    pub uncompressed: usize,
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

    fn add(&mut self, scratch: &mut Scratch, page: impl FnOnce(Bytes) -> Page) -> Result<()> {
        let compressed = scratch.compressor.compress(&scratch.page).map_err(Error::internal)?;
        let page = CompressedPage::new(page(compressed.into()), scratch.page.len());
        scratch.page.clear();
        let mut sink = TrackedWrite::new(&mut self.bytes);
        self.uncompressed += SerializedPageWriter::new(&mut sink).write_page(page)?.uncompressed_size;
        sink.into_inner()?;
        Ok(())
    }
}
