//! Zstandard with the settings that pay for a column. Readers need not know which were used.

use zstd::bulk::Compressor;
use zstd::zstd_safe::CParameter;

use super::fixed_width::{self, PlainValues};
use crate::base::error::{Error, Result};

/// So much of a column's first page is compressed in every way. A smaller page is not worth the trial.
const SAMPLE_BYTES: usize = 24 << 10;
const LEAST_TRIED_BYTES: usize = 2 * SAMPLE_BYTES;
/// A faster way is taken unless a slower one saves more than one part in so many.
const SAVING_THAT_PAYS: usize = 8;
/// The fastest of all may also take one more byte for so many values, which counts where they take next to nothing.
const VALUES_A_SPARED_BYTE: usize = 4;
/// It is then tried no more. One page says little, as a counter's first has numbers of every width.
const MOST_TOO_LARGE_PAGES: usize = 2;

/// How hard Zstandard looks for repeats. The fastest comes first.
#[derive(Clone, Copy)]
enum Effort {
    /// It passes over most bytes, and stores what does not repeat as it is.
    Skimming,
    /// It finds only what repeats the last few values.
    Nearby,
    Usual,
}

/// What the pages of a column chunk have shown so far.
#[derive(Default)]
pub struct ColumnCompression {
    /// What the usual effort made of the sample.
    sample_bytes: Option<usize>,
    /// How many of its pages [`fixed_width`] has made too large.
    too_large_pages: usize,
    effort: Option<Effort>,
}

/// Compresses one page at a time.
pub struct PageCompressor(Compressor<'static>);

impl PageCompressor {
    /// Its frames have checksums. A page that is carried over is not decoded, so those show damage to it.
    pub fn new() -> Result<Self> {
        let mut compressor = Compressor::default();
        compressor.set_parameter(CParameter::ChecksumFlag(true)).map_err(Error::internal)?;
        Ok(Self(compressor))
    }

    /// The page as one frame, in the fastest way that does nearly as well as any. `values` are set if it is plain.
    pub fn compress(
        &mut self,
        page: &[u8],
        values: Option<PlainValues>,
        column: &mut ColumnCompression,
    ) -> Result<Vec<u8>> {
        if page.len() < LEAST_TRIED_BYTES {
            return self.with_effort(page, column.effort.unwrap_or(Effort::Usual));
        }
        let sample = &page[page.len() - SAMPLE_BYTES..];
        let usual = match column.sample_bytes {
            Some(bytes) => bytes,
            None => *column.sample_bytes.insert(self.with_effort(sample, Effort::Usual)?.len()),
        };
        let most = usual + usual / SAVING_THAT_PAYS;
        let values = values.filter(|_| column.too_large_pages < MOST_TOO_LARGE_PAGES);
        if let Some((frame, count)) = values.and_then(|values| fixed_width::compress(page, values)) {
            if frame.len() <= most * page.len() / SAMPLE_BYTES + count / VALUES_A_SPARED_BYTE {
                return Ok(frame);
            }
            column.too_large_pages += 1;
        }
        let effort = match column.effort {
            Some(effort) => effort,
            None => *column.effort.insert(self.least_effort(sample, most)?),
        };
        self.with_effort(page, effort)
    }

    fn with_effort(&mut self, page: &[u8], effort: Effort) -> Result<Vec<u8>> {
        // A hash table of the size 0 is that of the level.
        let (level, hash_bits) = match effort {
            Effort::Skimming => (-3, 0),
            Effort::Nearby => (1, 6),
            Effort::Usual => (1, 0),
        };
        self.0.set_parameter(CParameter::CompressionLevel(level)).map_err(Error::internal)?;
        self.0.set_parameter(CParameter::HashLog(hash_bits)).map_err(Error::internal)?;
        self.0.compress(page).map_err(Error::internal)
    }

    /// The least with which the sample takes no more than `most` bytes.
    fn least_effort(&mut self, sample: &[u8], most: usize) -> Result<Effort> {
        for effort in [Effort::Skimming, Effort::Nearby] {
            if self.with_effort(sample, effort)?.len() <= most {
                return Ok(effort);
            }
        }
        Ok(Effort::Usual)
    }
}
