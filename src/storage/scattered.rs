//! Reads many ranges of a file on a server at once.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;

use bytes::Bytes;

use super::runtime::Pending;

const REQUESTS_AT_ONCE: usize = 32;
/// Ranges that are no further apart share a request.
const GAP_BYTES: u64 = 16 << 10;

/// Does [`Object::read_scattered`](super::Object::read_scattered) with the requests that `start` sends.
pub fn read_scattered(
    ranges: &[Range<u64>],
    start: impl Fn(Range<u64>) -> io::Result<Pending<Bytes>>,
    each: &mut dyn FnMut(usize, Bytes),
) -> io::Result<()> {
    let span = |near: &[Range<u64>]| near[0].start..near[near.len() - 1].end;
    let mut unsent = ranges.chunk_by(|one, next| (one.end..=one.end + GAP_BYTES).contains(&next.start));
    let (mut sent, mut at) = (VecDeque::new(), 0);
    loop {
        for near in unsent.by_ref().take(REQUESTS_AT_ONCE - sent.len()) {
            sent.push_back((near, start(span(near))?));
        }
        let Some((near, request)) = sent.pop_front() else { return Ok(()) };
        let (whole, bytes) = (span(near), request.wait()?);
        if bytes.len() as u64 != whole.end - whole.start {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        for range in near {
            each(at, bytes.slice((range.start - whole.start) as usize..(range.end - whole.start) as usize));
            at += 1;
        }
    }
}
