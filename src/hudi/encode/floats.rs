//! Bounds of float columns that Spark can use.
//!
//! The `parquet` crate orders floats by `IEEE_754_TOTAL_ORDER`, and has no setting for it. Java's reader drops the
//! bounds of an order that it does not know, and Hudi's column statistics then rule the whole file out. So the footer
//! is made to say `TYPE_ORDER`, under which the same bounds hold for any chunk without a NaN.

use std::io::{self, Write};

use parquet::column::writer::ColumnCloseResult;
use parquet::file::statistics::{Statistics, ValueStatistics};

use crate::base::error::{Error, Result};

/// Each order as Thrift's compact protocol spells it: an empty struct in one field of a union.
const TYPE_ORDER: [u8; 3] = [0x1C, 0, 0];
const TOTAL_ORDER: [u8; 3] = [0x2C, 0, 0];
/// The orders are the footer's last field. Its end, its length and the magic number follow.
const BYTES_AFTER_ORDERS: usize = 1 + 4 + 4;

/// Bounds leave NaN out, which SQL takes for the greatest value. So a chunk that may have one gets none.
pub fn drop_bounds_if_nan(chunk: &mut ColumnCloseResult) -> Result<()> {
    fn unbounded<T>(statistics: &ValueStatistics<T>) -> ValueStatistics<T> {
        let counts = ValueStatistics::new(None, None, None, statistics.null_count_opt(), false);
        counts.with_nan_count(statistics.nan_count_opt())
    }
    let statistics = match chunk.metadata.statistics() {
        Some(any) if any.nan_count_opt() == Some(0) => return Ok(()),
        Some(Statistics::Float(floats)) => Statistics::Float(unbounded(floats)),
        Some(Statistics::Double(doubles)) => Statistics::Double(unbounded(doubles)),
        _ => return Ok(()),
    };
    chunk.metadata = chunk.metadata.clone().into_builder().set_statistics(statistics).build()?;
    Ok(())
}

/// Passes a Parquet file on, with `TYPE_ORDER` for every column in its footer.
pub struct TypeOrderSink<W> {
    sink: W,
    footer: Option<Vec<u8>>,
}

impl<W: Write> TypeOrderSink<W> {
    /// Passes bytes straight on to `sink` until [`Self::begin_footer`].
    pub fn new(sink: W) -> Self {
        Self { sink, footer: None }
    }

    /// All that is written from now on is held back until [`Self::finish`].
    pub fn begin_footer(&mut self) {
        self.footer = Some(Vec::new());
    }

    /// Writes the footer of a file with this many leaf columns.
    pub fn finish(mut self, columns: usize) -> Result<W> {
        let mut footer = self.footer.unwrap_or_default();
        let end = footer.len().saturating_sub(BYTES_AFTER_ORDERS);
        for order in footer[..end].rchunks_mut(TYPE_ORDER.len()).take(columns) {
            if *order != TYPE_ORDER && *order != TOTAL_ORDER {
                return Err(Error::internal("a Parquet footer does not end with its column orders"));
            }
            order.copy_from_slice(&TYPE_ORDER);
        }
        self.sink.write_all(&footer).map_err(parquet::errors::ParquetError::from)?;
        Ok(self.sink)
    }
}

impl<W: Write> Write for TypeOrderSink<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.footer {
            Some(footer) => footer.write(bytes),
            None => self.sink.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}
