//! Has the disk begin on a large file while that is written, so that its sync has little left to wait for.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;

const STEP_BYTES: u64 = 2 << 20;

/// A new file that is written from its start on.
pub struct WrittenBack {
    pub file: File,
    pub length: u64,
}

impl WrittenBack {
    /// `file` must be empty.
    pub fn new(file: File) -> Self {
        Self { file, length: 0 }
    }
}

impl Write for WrittenBack {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (before, written) = (self.length, self.file.write(bytes)?);
        self.length += written as u64;
        let [start, end] = [before, self.length].map(|length| length - length % STEP_BYTES);
        if start < end {
            start_writeback(&self.file, start..end);
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// It does not wait for the disk, and leaves any error for the sync to report.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn start_writeback(file: &File, range: Range<u64>) {
    use std::os::fd::AsRawFd;

    let (start, length) = (range.start as _, (range.end - range.start) as _);
    // SAFETY: the file is open, and the call touches no memory of this process.
    unsafe { libc::sync_file_range(file.as_raw_fd(), start, length, libc::SYNC_FILE_RANGE_WRITE) };
}

#[cfg(not(target_os = "linux"))]
fn start_writeback(_: &File, _: Range<u64>) {}
