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

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::storage::runtime::runtime;

    #[test]
    fn requests_overlap_and_near_ranges_share_one() {
        let file = Bytes::from_iter((0..100 << 16).map(|at: u32| (at % 251) as u8));
        let pair = |number: u64| [number << 16..(number << 16) + 5, (number << 16) + 900..(number << 16) + 999];
        let ranges: Vec<_> = (0..100).flat_map(pair).collect();
        let (requests, mut read) = (Cell::new(0), Vec::new());
        let start = |range: Range<u64>| {
            requests.set(requests.get() + 1);
            let bytes = file.slice(range.start as usize..range.end as usize);
            Ok(Pending(runtime()?.spawn(async { Ok(bytes) })))
        };
        read_scattered(&ranges, start, &mut |at, bytes| {
            assert_eq!(requests.get(), 100.min(at / 2 + REQUESTS_AT_ONCE));
            assert_eq!(bytes, file[ranges[at].start as usize..ranges[at].end as usize]);
            read.push(at);
        })
        .unwrap();
        assert!(read.into_iter().eq(0..ranges.len()));
    }
}
