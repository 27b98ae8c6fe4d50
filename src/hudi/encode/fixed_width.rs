//! Writes a Zstandard frame (RFC 8878) for values of one width that differ only in the same few bytes.
//!
//! Record keys, sequence numbers, ids and hashes are such values. The library would search for each one's match, and then
//! code its lengths. Here every value is the same sequence: its own bytes as literals, and the rest as a match with an
//! earlier value. A block of equal sequences takes no bits for them, and hex or decimal digits take four each.

use std::ops::Range;

use twox_hash::XxHash64;

use crate::base::bytes::copy_in_block;

/// The magic number; that a size of 4 bytes and a checksum follow; and a window of [`MAX_BLOCK_BYTES`].
const FRAME_HEADER: [u8; 6] = [0x28, 0xB5, 0x2F, 0xFD, 0b1000_0100, 7 << 3];
const MAX_BLOCK_BYTES: usize = 128 << 10;
/// Their number then takes two bytes at most.
const MAX_SEQUENCES: usize = 16 << 10;
const MIN_MATCH: usize = 3;
/// So many values have their literals in the same place. Each change of that takes two blocks.
const GROUP_VALUES: usize = 50;
/// How many values back a match is. A decimal counter differs in only one digit from what it was a hundred before.
const DISTANCES: [usize; 2] = [1, 100];
/// So many tell which of those is better.
const SAMPLE_VALUES: usize = 1000;
const MAX_WIDTHS: usize = 8;

/// How many codes stand for one length each, and how many extra bits each of the next has.
type LengthCodes = (usize, &'static [u32]);
const LITERAL_LENGTHS: LengthCodes = (16, &[1, 1, 1, 1, 2, 2, 3, 3, 4, 6]);
const MATCH_LENGTHS: LengthCodes = (32, &[1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7]);
/// Each of the three kinds of codes is the same throughout a block.
const RLE_MODES: u8 = 0b0101_0100;

/// Fewer digits do not pay for their header, and the first for their Huffman table too.
const LEAST_PACKED_DIGITS: usize = 16;
const LEAST_FIRST_DIGITS: usize = 128;
const MAX_SINGLE_STREAM: usize = 1023;
/// Up to so many literals of a value are copied without a call.
const SHORT_LITERALS: usize = 16;

/// Where the values of a plain page begin, and the width of each. `None` for texts, which have their lengths before them.
#[derive(Clone, Copy)]
pub struct PlainValues {
    pub start: usize,
    pub width: Option<usize>,
}

/// So many values in a row, and the bytes in which they differ from earlier ones.
struct Stretch {
    values: usize,
    literals: Range<usize>,
}

/// The page as one frame, and how many values it has. `None` unless those are of that kind.
pub fn compress(page: &[u8], PlainValues { start, width }: PlainValues) -> Option<(Vec<u8>, usize)> {
    let parts = match width {
        Some(width) => vec![(start..page.len(), width)],
        None => texts_of_one_width(page, start)?,
    };
    let (mut frame, mut count) = (Frame::new(page)?, 0);
    for (bytes, width) in parts.into_iter().filter(|(bytes, width)| bytes.len() > 2 * GROUP_VALUES * width) {
        count += bytes.len() / width;
        frame.add_values(bytes, width)?;
    }
    frame.add_raw(page.len(), true).filter(|()| count > 0)?;
    frame.bytes.extend((XxHash64::oneshot(0, page) as u32).to_le_bytes());
    Some((frame.bytes, count))
}

/// Where the texts of each width are, as numbers gain digits. `None` if the width changes often.
fn texts_of_one_width(page: &[u8], mut at: usize) -> Option<Vec<(Range<usize>, usize)>> {
    let mut parts = Vec::new();
    while let Some(length) = page.get(at..)?.first_chunk().filter(|_| parts.len() < MAX_WIDTHS) {
        let width = length.len() + u32::from_le_bytes(*length) as usize;
        let texts = page[at..].chunks_exact(width).take_while(|text| text.first_chunk() == Some(length));
        let end = at + width * texts.count();
        parts.push((std::mem::replace(&mut at, end)..end, width));
    }
    (at == page.len()).then_some(parts)
}

/// How many bytes back the matches of these values had best be.
fn best_offset(values: &[u8], width: usize) -> Option<usize> {
    let sample = &values[..values.len().min(SAMPLE_VALUES * width)];
    let literal_bytes = |offset: usize| {
        let stretches = stretches(sample, width, offset).filter(|stretches| !stretches.is_empty())?;
        let in_sample: usize = stretches.iter().map(|stretch| stretch.values * stretch.literals.len()).sum();
        Some((offset + in_sample * values.len() / (sample.len() - offset), offset))
    };
    DISTANCES.into_iter().filter_map(|back| literal_bytes(back * width)).min().map(|(_, offset)| offset)
}

/// For the values from `offset` on, which are compared with those so many bytes before.
fn stretches(values: &[u8], width: usize, offset: usize) -> Option<Vec<Stretch>> {
    let (mut stretches, mut changed) = (Vec::<Stretch>::new(), Vec::new());
    let group_bytes = GROUP_VALUES * width;
    for (group, earlier) in values.get(offset..)?.chunks(group_bytes).zip(values.chunks(group_bytes)) {
        changed.clear();
        changed.extend(group.iter().zip(earlier).map(|(byte, earlier)| byte ^ earlier));
        // Lays the values over each other, half of them at a time.
        let (count, mut left) = (group.len() / width, group.len() / width);
        while left > 1 {
            let (first, second) = changed[..left * width].split_at_mut(left.div_ceil(2) * width);
            first.iter_mut().zip(second).for_each(|(bits, more)| *bits |= *more);
            left = left.div_ceil(2);
        }
        let is_changed = |bits: &u8| *bits != 0;
        let literals = match changed[..width].iter().position(is_changed) {
            Some(first) => first..changed[..width].iter().rposition(is_changed)? + 1,
            None => stretches.last()?.literals.clone(),
        };
        match stretches.last_mut() {
            _ if width - literals.len() < MIN_MATCH => return None,
            Some(last) if last.literals == literals => last.values += count,
            _ => stretches.push(Stretch { values: count, literals }),
        }
    }
    Some(stretches)
}

/// A frame that has the first `done` bytes of its page.
struct Frame<'a> {
    page: &'a [u8],
    done: usize,
    bytes: Vec<u8>,
    /// The offset of the last match, and whether a block has given the Huffman table. Later blocks repeat both.
    offset: Option<usize>,
    has_table: bool,
    literals: Vec<u8>,
}

impl<'a> Frame<'a> {
    fn new(page: &'a [u8]) -> Option<Self> {
        let mut bytes = Vec::with_capacity(page.len() / 2);
        bytes.extend(FRAME_HEADER);
        bytes.extend(u32::try_from(page.len()).ok()?.to_le_bytes());
        Some(Self { page, done: 0, bytes, offset: None, has_table: false, literals: Vec::new() })
    }

    /// Goes on as far as the literals of the last of these values.
    fn add_values(&mut self, bytes: Range<usize>, width: usize) -> Option<()> {
        let offset = best_offset(&self.page[bytes.clone()], width).filter(|offset| *offset <= MAX_BLOCK_BYTES)?;
        let stretches = stretches(&self.page[bytes.clone()], width, offset)?;
        self.add_raw(bytes.start + offset + stretches.first()?.literals.start, false)?;
        for (place, Stretch { values, literals }) in stretches.iter().enumerate() {
            let match_up_to = |next: &Range<usize>| width - literals.end + next.start;
            self.add_sequences(values - 1, literals.len(), match_up_to(literals), offset)?;
            if let Some(next) = stretches.get(place + 1) {
                self.add_sequences(1, literals.len(), match_up_to(&next.literals), offset)?;
            }
        }
        Some(())
    }

    /// A block that has the bytes up to `end` as they are.
    fn add_raw(&mut self, end: usize, is_last: bool) -> Option<()> {
        let raw = self.page.get(self.done..end).filter(|raw| raw.len() <= MAX_BLOCK_BYTES)?;
        self.bytes.extend(&(raw.len() << 3 | usize::from(is_last)).to_le_bytes()[..3]);
        self.bytes.extend(raw);
        self.done = end;
        Some(())
    }

    /// As many blocks as so many equal sequences take.
    fn add_sequences(
        &mut self,
        mut count: usize,
        literal_length: usize,
        match_length: usize,
        offset: usize,
    ) -> Option<()> {
        let literal_code = length_code(literal_length, LITERAL_LENGTHS)?;
        let match_code = length_code(match_length.checked_sub(MIN_MATCH)?, MATCH_LENGTHS)?;
        let step = literal_length + match_length;
        while count > 0 {
            // The value 1 repeats the last offset.
            let (offset_value, most) = match self.offset.replace(offset) == Some(offset) {
                true => (1, MAX_SEQUENCES.min(MAX_BLOCK_BYTES / step)),
                false => (offset + 3, 1),
            };
            let bits = offset_value.ilog2();
            let offset_code = Code { code: bits as u8, extra: offset_value - (1 << bits), bits };
            let (sequences, header) = (count.min(most), self.bytes.len());
            self.bytes.extend([0; 3]);
            self.add_literals(sequences, literal_length, step);
            write_sequences(sequences, [literal_code, offset_code, match_code], &mut self.bytes);
            let size = self.bytes.len() - header - 3;
            self.bytes[header..header + 3].copy_from_slice(&(size << 3 | 0b100).to_le_bytes()[..3]);
            (count, self.done) = (count - sequences, self.done + sequences * step);
        }
        Some(())
    }

    /// A block's literals section: `length` bytes of each of the next `count` steps.
    fn add_literals(&mut self, count: usize, length: usize, step: usize) {
        let Self { page, done, bytes, has_table, literals, .. } = self;
        literals.resize(literals.len().max(count * length + SHORT_LITERALS), 0);
        let (page, literals) = (&page[*done..], &mut literals[..]);
        for sequence in 0..count {
            let start = sequence * step;
            copy_in_block::<SHORT_LITERALS>(page, start..start + length, literals, sequence * length);
        }
        let literals = &literals[..count * length];
        let are_digits = literals.iter().fold(true, |all, byte| all & is_digit(*byte));
        if are_digits && literals.len() >= if *has_table { LEAST_PACKED_DIGITS } else { LEAST_FIRST_DIGITS } {
            return write_digits(literals, std::mem::replace(has_table, true), bytes);
        }
        bytes.extend(&(literals.len() << 4 | 0b1100).to_le_bytes()[..3]);
        bytes.extend(literals);
    }
}

/// A length's or an offset's code, and the extra bits that follow it.
#[derive(Clone, Copy)]
struct Code {
    code: u8,
    extra: usize,
    bits: u32,
}

/// `None` if the length is too large for these codes.
fn length_code(length: usize, (direct, extra_bits): LengthCodes) -> Option<Code> {
    let Some(mut extra) = length.checked_sub(direct) else {
        return Some(Code { code: length as u8, extra: 0, bits: 0 });
    };
    for (code, bits) in (direct as u8..).zip(extra_bits.iter().copied()) {
        match extra.checked_sub(1 << bits) {
            Some(rest) => extra = rest,
            None => return Some(Code { code, extra, bits }),
        }
    }
    None
}

/// A block's sequences section.
fn write_sequences(count: usize, [literals, offset, matched]: [Code; 3], out: &mut Vec<u8>) {
    match count {
        ..128 => out.push(count as u8),
        _ => out.extend((count as u16 | 0x8000).to_be_bytes()),
    }
    out.extend([RLE_MODES, literals.code, offset.code, matched.code]);
    let extra = literals.extra | (matched.extra | offset.extra << matched.bits) << literals.bits;
    let (bits, mut pending, mut used) = (literals.bits + matched.bits + offset.bits, 0, 0);
    for _ in 0..if bits == 0 { 0 } else { count } {
        (pending, used) = (pending | extra << used, used + bits);
        while used >= 8 {
            out.push(pending as u8);
            (pending, used) = (pending >> 8, used - 8);
        }
    }
    // The bits are read backward, from after the last one that is set.
    out.push((pending | 1 << used) as u8);
}

#[inline(always)]
fn is_digit(byte: u8) -> bool {
    (byte.wrapping_sub(b'0') < 10) | (byte.wrapping_sub(b'a') < 6)
}

/// A literals section in the Huffman code that gives each hex digit its own value.
fn write_digits(digits: &[u8], has_table: bool, out: &mut Vec<u8>) {
    let is_single = digits.len() <= MAX_SINGLE_STREAM;
    let (header, header_bytes, size_bits, size_format) = match is_single {
        true => (out.len(), 3, 10, 0b0000),
        false => (out.len(), 5, 18, 0b1100),
    };
    out.resize(header + header_bytes, 0);
    if !has_table {
        // A weight of four bits for every byte before the last digit, whose own follows from those.
        out.push(127 + b'f');
        out.extend((0..b'f').step_by(2).map(|byte| u8::from(is_digit(byte)) << 4 | u8::from(is_digit(byte + 1))));
    }
    let streams = digits.chunks(if is_single { digits.len() } else { digits.len().div_ceil(4) });
    for stream in streams.clone().take(if is_single { 0 } else { 3 }) {
        out.extend((stream.len() as u16 / 2 + 1).to_le_bytes());
    }
    streams.for_each(|stream| write_stream(stream, out));
    let (size, kind) = (out.len() - header - header_bytes, if has_table { 0b11 } else { 0b10 });
    let fields = kind | size_format | (digits.len() | size << size_bits) << 4;
    out[header..header + header_bytes].copy_from_slice(&fields.to_le_bytes()[..header_bytes]);
}

/// It is read backward, from after the last bit that is set. So it is the number `0x1…` of the digits, lowest byte first.
fn write_stream(digits: &[u8], out: &mut Vec<u8>) {
    let packed = |pair: [u8; 2]| {
        let digits = u16::from_le_bytes(pair);
        let values = (digits & 0x0F0F) + 9 * (digits >> 6 & 0x0101);
        (values << 4 | values >> 8) as u8
    };
    let (start, (odd, pairs)) = (out.len(), digits.as_rchunks());
    out.push(odd.first().map_or(1, |digit| packed([b'1', *digit])));
    out.extend(pairs.iter().copied().map(packed));
    out[start..].reverse();
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(value: &[u8]) -> Vec<u8> {
        [&(value.len() as u32).to_le_bytes(), value].concat()
    }

    /// How many bytes a value takes, after checking that the library reads the frame back.
    fn bytes_each(start: usize, width: Option<usize>, values: impl Iterator<Item = Vec<u8>>) -> Option<f64> {
        let values: Vec<_> = values.map(|value| if width.is_some() { value } else { text(&value) }).collect();
        let page = [vec![7; start], values.concat()].concat();
        let (frame, _) = compress(&page, PlainValues { start, width })?;
        assert!(zstd::bulk::decompress(&frame, page.len()).unwrap() == page);
        assert!(zstd::stream::decode_all(&frame[..]).unwrap() == page);
        Some(frame.len() as f64 / values.len() as f64)
    }

    #[test]
    fn counters_ids_and_hashes_take_little_more_than_their_own_digits() {
        let (mut rng, rows) = (fastrand::Rng::with_seed(1), 100_000..116_384);
        let numbered = |row| format!("20260101000000000_0_{row}").into_bytes();
        assert!(bytes_each(8, None, rows.clone().map(numbered)).unwrap() < 0.9);
        assert!(bytes_each(8, None, (0..16_384).map(numbered)).unwrap() < 1.5);
        let hashes = rows.clone().map(|_| format!("{:032x}", rng.u128(..)).into());
        assert!(bytes_each(8, None, hashes).unwrap() < 16.5);
        let ids = rows.clone().map(|_| rng.i64(0..1 << 24).to_le_bytes().into());
        assert!(bytes_each(8, Some(8), ids).unwrap() < 3.01);
        assert_eq!(bytes_each(8, Some(8), rows.map(|_| rng.i64(..).to_le_bytes().into())), None);
    }

    #[test]
    fn the_library_reads_back_whatever_is_written() {
        let mut written = [0; 2];
        for seed in 0..900 {
            let (mut rng, are_texts) = (fastrand::Rng::with_seed(seed), seed % 2 == 0);
            let width = rng.usize(1..[12, 50, 300][seed as usize % 3]);
            let most = [4, 1000, 400_000 / width][rng.usize(..3)];
            let (count, start) = (rng.usize(..most), rng.usize(..3000));
            let alphabet = [&b"0123456789abcdef"[..], b"01", b"09af/:`g\xff"][rng.usize(..3)];
            let (mut value, mut changing) = (vec![b'5'; width], 0..0);
            let values = (0..count).map(|row| {
                if row == 0 || rng.usize(..count) == 0 {
                    let first = rng.usize(..width);
                    changing = first..rng.usize(first..=width);
                    value.resize(width + if are_texts { rng.usize(..2) } else { 0 }, b'5');
                }
                value[changing.clone()].fill_with(|| *rng.choice(alphabet).unwrap());
                value.clone()
            });
            let taken = bytes_each(start, (!are_texts).then_some(width), values);
            written[usize::from(are_texts)] += usize::from(taken.is_some());
        }
        assert!(written.iter().all(|pages| *pages > 100), "only {written:?} pages were written");
    }
}
