//! Zstandard with the settings that pay for a column. Readers need not know which were used.

use zstd::bulk::Compressor;
use zstd::zstd_safe::CParameter;

use crate::base::error::{Error, Result};

/// So much of a column's first page is compressed in every way. A smaller page is not worth the trial.
const SAMPLE_BYTES: usize = 24 << 10;
const LEAST_TRIED_BYTES: usize = 2 * SAMPLE_BYTES;
/// A faster way is taken unless a slower one saves more than one part in so many.
const SAVING_THAT_PAYS: usize = 8;

/// How hard Zstandard looks for repeats. The fastest comes first.
#[derive(Clone, Copy)]
pub enum Effort {
    /// It passes over most bytes, and stores what does not repeat as it is.
    Skimming,
    /// It finds only what repeats the last few values.
    Nearby,
    Usual,
}

/// Compresses the pages of one file.
pub struct PageCompressor(Compressor<'static>);

impl PageCompressor {
    /// Its frames have checksums. A page that is carried over is not decoded, so those show damage to it.
    pub fn new() -> Result<Self> {
        let mut compressor = Compressor::default();
        compressor.set_parameter(CParameter::ChecksumFlag(true)).map_err(Error::internal)?;
        Ok(Self(compressor))
    }

    /// The page as one frame.
    pub fn compress(&mut self, page: &[u8], effort: Effort) -> Result<Vec<u8>> {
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

    /// The least effort that does nearly as well on the end of this page as any. `None` if the page is too small to tell.
    pub fn choose(&mut self, page: &[u8]) -> Result<Option<Effort>> {
        if page.len() < LEAST_TRIED_BYTES {
            return Ok(None);
        }
        let sample = &page[page.len() - SAMPLE_BYTES..];
        let usual = self.compress(sample, Effort::Usual)?.len();
        for effort in [Effort::Skimming, Effort::Nearby] {
            if self.compress(sample, effort)?.len() <= usual + usual / SAVING_THAT_PAYS {
                return Ok(Some(effort));
            }
        }
        Ok(Some(Effort::Usual))
    }
}
