//! From a file's bytes to UTF-8 text.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::listing::Found;
use crate::base::error::{Error, Result};

/// Twice what `xz -9` needs.
const XZ_MEMORY: u64 = 130 << 20;
/// Enough to tell any compression that has a mark.
const MARK_BYTES: usize = 10;

/// A way to compress a stream that lakerace reads.
#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Zlib,
    /// Without the header of gzip or zlib.
    Deflate,
    Zstd,
    Bzip2,
    Xz,
    Lz4,
    /// In its framing format.
    Snappy,
}

impl Compression {
    /// Tells it by the first bytes.
    pub fn of(head: &[u8]) -> Option<Self> {
        Some(match head {
            [0x1F] | [0x1F, 0x8B, ..] => Self::Gzip,
            [0x78, 0x01 | 0x9C, ..] => Self::Zlib,
            // These two can also begin a text.
            [0x78, 0x5E | 0xDA, ..] if is_binary(head) && head.iter().any(|byte| *byte < b'\t') => Self::Zlib,
            [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => Self::Zstd,
            [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] | [b'B', b'Z', b'h', _, 0x17, ..] => Self::Bzip2,
            [0xFD, b'7', b'z', b'X', b'Z', ..] | [0x5D, 0, 0, ..] => Self::Xz,
            [0x04, 0x22, 0x4D, 0x18, ..] | [0x02, 0x21, 0x4C, 0x18, ..] => Self::Lz4,
            [0xFF, 0x06, 0, 0, b's', ..] => Self::Snappy,
            _ => return None,
        })
    }

    /// Reads every stream of `packed`, as there are several where files were joined.
    pub fn unpack(self, packed: impl Read + Send + 'static) -> io::Result<Box<dyn Read + Send>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::read::MultiGzDecoder::new(packed)),
            Self::Zlib => Box::new(ZlibStreams(flate2::bufread::ZlibDecoder::new(BufReader::new(packed)))),
            Self::Deflate => Box::new(flate2::read::DeflateDecoder::new(packed)),
            Self::Zstd => Box::new(zstd::Decoder::new(packed)?),
            Self::Bzip2 => Box::new(bzip2::read::MultiBzDecoder::new(packed)),
            Self::Xz => {
                let stream = liblzma::stream::Stream::new_auto_decoder(XZ_MEMORY, liblzma::stream::CONCATENATED)?;
                Box::new(liblzma::read::XzDecoder::new_stream(packed, stream))
            }
            Self::Lz4 => Box::new(Lz4Frames(lz4_flex::frame::FrameDecoder::new(BufReader::new(packed)))),
            Self::Snappy => Box::new(snap::read::FrameDecoder::new(packed)),
        })
    }
}

/// The decoder alone ends with the first frame.
struct Lz4Frames<R: BufRead>(lz4_flex::frame::FrameDecoder<R>);

impl<R: BufRead> Read for Lz4Frames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.0.read(buffer)?;
            if read > 0 || buffer.is_empty() || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(read);
            }
        }
    }
}

/// The decoder alone passes over what follows the first stream.
struct ZlibStreams<R>(flate2::bufread::ZlibDecoder<R>);

impl<R: BufRead> Read for ZlibStreams<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        if read == 0 && !buffer.is_empty() && !self.0.get_mut().fill_buf()?.is_empty() {
            return Err(io::Error::other("more follows its zlib stream; give each stream a file of its own"));
        }
        Ok(read)
    }
}

fn is_binary(head: &[u8]) -> bool {
    head.contains(&0) || str::from_utf8(head).is_err_and(|error| error.error_len().is_some())
}

/// The name of a compression or an archive that lakerace does not read.
fn unread_packing(name: &str, head: &[u8]) -> Option<&'static str> {
    let ending = name.rsplit_once('.').map_or("", |(_, ending)| ending);
    Some(match head {
        [0x1F, 0x9D, ..] => "compress (.Z)",
        [0x89, b'L', b'Z', b'O', ..] => "LZO",
        [b'L', b'Z', b'I', b'P', 0 | 1, ..] => "lzip",
        [b'7', b'z', 0xBC, 0xAF, ..] => "7-Zip",
        [b'R', b'a', b'r', b'!', 0x1A, ..] => "RAR",
        _ if head.get(257..262) == Some(b"ustar") && head[..257].contains(&0) => "tar",
        // The rest have no mark.
        _ if head.len() < MARK_BYTES || !is_binary(head) => return None,
        _ => match ending {
            "br" => "Brotli",
            "snappy" => "Snappy without its framing format, as Hadoop writes it",
            "lz4" => "LZ4 without its frame format, as Hadoop writes it",
            "lzo_deflate" => "LZO",
            _ => return None,
        },
    })
}

/// Refuses the start of a text that is still packed.
pub fn check_unpacked(found: &Found, head: &[u8]) -> Result<()> {
    match unread_packing(&found.name, head) {
        None => Ok(()),
        Some(packing) => Err(Error::Input(format!(
            "{}: it is packed with {packing}; unpack it, or compress it with gzip, zstd, bzip2 or xz",
            found.label
        ))),
    }
}

/// Why a file that should be Parquet or Avro has another start.
pub fn other_format(head: &[u8], expected: &str) -> String {
    match Compression::of(head) {
        Some(_) => format!("it is compressed as a whole, but {expected} is read in parts; unpack it"),
        None => format!("it is not {expected}; check `format`, or narrow `path` with a glob"),
    }
}

struct Counted<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.0.read(buffer)?;
        self.1.fetch_add(bytes as u64, Ordering::Relaxed);
        Ok(bytes)
    }
}

/// The file's text, and whether that is just the file's bytes. If not, `unpacked` counts those of them that are used
/// up. Compression is told by content, not by name.
pub fn decoded(
    found: &Found,
    encoding: Option<&'static encoding_rs::Encoding>,
    unpacked: Arc<AtomicU64>,
) -> Result<(Box<dyn Read + Send>, bool)> {
    let failed = |error| Error::storage("read", &found.label, error);
    let mut file = BufReader::new(found.stream_from(0)?);
    let head = file.fill_buf().map_err(failed)?;
    let has_byte_order_mark = matches!(head, [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..]);
    let compression = Compression::of(head);
    if compression.is_none() && !has_byte_order_mark {
        check_unpacked(found, head)?;
    }
    let stream: Box<dyn Read + Send> = match compression {
        Some(compression) => compression.unpack(Counted(file, unpacked)).map_err(failed)?,
        None if has_byte_order_mark || encoding.is_some() => Box::new(Counted(file, unpacked)),
        None => return Ok((Box::new(file), true)),
    };
    let mut builder = DecodeReaderBytesBuilder::new();
    Ok((Box::new(builder.encoding(encoding).bom_override(true).utf8_passthru(true).build(stream)), false))
}
