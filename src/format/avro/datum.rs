//! Turns a datum in Avro's binary encoding into JSON.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::Node;
use crate::hudi::avro_binary::{AvroInput, AvroResult};

/// Items of no bytes, such as nulls, could otherwise fill any memory.
const SPARE_JSON_BYTES: usize = 64 << 20;
/// How much larger than its input a datum's JSON may be, beyond those.
const GROWTH: usize = 8;
/// Of all data in one text, whose spans have 32 bits.
const MAX_JSON_BYTES: usize = 1 << 30;

const NOT_UTF8: &str = "a string is not UTF-8";

/// Where the JSON of a datum of at most `input_bytes` must end, if it begins at `start`.
pub fn greatest_end(start: usize, input_bytes: usize) -> usize {
    (start + SPARE_JSON_BYTES + GROWTH * input_bytes).min(MAX_JSON_BYTES)
}

impl<'a> AvroInput<'a> {
    /// Reads which of a union's branches or an enum's symbols follows.
    #[inline(always)]
    pub(in crate::format) fn choose<'b, T>(&mut self, choices: &'b [T]) -> AvroResult<&'b T> {
        usize::try_from(self.long()?)
            .ok()
            .and_then(|index| choices.get(index))
            .ok_or("a union or enum has no such choice")
    }

    fn write_string(&mut self, json: &mut Vec<u8>) -> AvroResult<()> {
        let text = simdutf8::basic::from_utf8(self.bytes()?).or(Err(NOT_UTF8))?;
        serde_json::to_writer(json, text).or(Err("a string cannot be written"))
    }

    /// Passes over one value of the type `node`. It fails on all that [`Self::write_json`] would, but for its size.
    #[inline(always)]
    pub(in crate::format) fn skip(&mut self, mut node: &Node) -> AvroResult<()> {
        while let Node::Union(branches) = node {
            node = self.choose(branches)?;
        }
        match node {
            Node::Null | Node::Union(_) => Ok(()),
            Node::Integer => self.varint().map(drop),
            Node::String => self.text().map(drop),
            Node::Bytes => self.bytes().map(drop),
            Node::Boolean => self.take(1).map(drop),
            Node::Float => self.take(4).map(drop),
            Node::Double => self.take(8).map(drop),
            Node::Fixed(size) => self.take(*size).map(drop),
            Node::Enum(symbols) => self.choose(symbols).map(drop),
            Node::Array(_) | Node::Map(_) | Node::Record(_) => {
                Self(self.0).after_nested(node).map(|rest| self.0 = rest)
            }
        }
    }

    /// The bytes after a nested value. It takes a copy, so that the caller's input can stay in registers.
    #[inline(never)]
    fn after_nested(mut self, node: &Node) -> AvroResult<&'a [u8]> {
        match node {
            Node::Record(fields) => fields.iter().try_for_each(|(_, field)| self.skip(field))?,
            // Items of no bytes can be any number, which only the size of their JSON bounds.
            _ => self.write_json(node, &mut Vec::new(), greatest_end(0, self.0.len()))?,
        }
        Ok(self.0)
    }

    /// Reads a `string`.
    #[inline(always)]
    pub(in crate::format) fn text(&mut self) -> AvroResult<&'a [u8]> {
        let start = self.0;
        let bytes = self.bytes()?;
        // Its length is ASCII too, if it is short.
        if begins_with_ascii(start, start.len() - self.0.len()) || simdutf8::basic::from_utf8(bytes).is_ok() {
            Ok(bytes)
        } else {
            Err(NOT_UTF8)
        }
    }

    /// Takes one value of the type `node`, and appends it as JSON. Fails if a nested value takes `json` beyond `end`.
    pub(in crate::format) fn write_json(&mut self, node: &Node, json: &mut Vec<u8>, end: usize) -> AvroResult<()> {
        match node {
            Node::Null => json.extend_from_slice(b"null"),
            Node::Boolean => json.extend_from_slice(if self.array()? == [0] { b"false" } else { b"true" }),
            Node::Integer => json.extend_from_slice(itoa::Buffer::new().format(self.long()?).as_bytes()),
            Node::Float => write_float(f32::from_le_bytes(self.array()?), json),
            Node::Double => write_float(f64::from_le_bytes(self.array()?), json),
            Node::String => self.write_string(json)?,
            Node::Bytes => write_bytes(self.bytes()?, json),
            Node::Fixed(size) => write_bytes(self.take(*size)?, json),
            Node::Enum(symbols) => json.extend_from_slice(self.choose(symbols)?.as_bytes()),
            Node::Union(branches) => {
                let branch = self.choose(branches)?;
                self.write_json(branch, json, end)?
            }
            Node::Array(item) | Node::Map(item) => {
                let is_map = matches!(node, Node::Map(_));
                json.push(if is_map { b'{' } else { b'[' });
                self.items(|input| {
                    if is_map {
                        input.write_string(json)?;
                        json.push(b':');
                    }
                    input.write_json(item, json, end)?;
                    json.push(b',');
                    check_size(json, end)
                })?;
                close(if is_map { b'}' } else { b']' }, json, end)?;
            }
            Node::Record(fields) => {
                json.push(b'{');
                for (name, field) in fields {
                    json.extend_from_slice(name.as_bytes());
                    json.push(b':');
                    self.write_json(field, json, end)?;
                    json.push(b',');
                }
                close(b'}', json, end)?;
            }
        }
        Ok(())
    }
}

/// Whether the first `length` bytes are ASCII. Up to 32 are looked at in two words, if so many are there.
#[inline(always)]
fn begins_with_ascii(bytes: &[u8], length: usize) -> bool {
    let before_other = |block: &[u8; 16]| {
        (u128::from_le_bytes(*block) & u128::from_le_bytes([0x80; 16])).trailing_zeros() as usize / 8
    };
    match bytes.as_chunks().0 {
        [first, ..] if length <= 16 => before_other(first) >= length,
        [first, second, ..] if length <= 32 => before_other(first) == 16 && before_other(second) >= length - 16,
        _ => bytes[..length].is_ascii(),
    }
}

fn close(bracket: u8, json: &mut Vec<u8>, end: usize) -> AvroResult<()> {
    json.pop_if(|last| *last == b',');
    json.push(bracket);
    check_size(json, end)
}

fn check_size(json: &[u8], end: usize) -> AvroResult<()> {
    if json.len() > end { Err("it is too large") } else { Ok(()) }
}

fn write_bytes(bytes: &[u8], json: &mut Vec<u8>) {
    write!(json, "\"{}\"", BASE64.encode(bytes)).unwrap_or_default();
}

fn write_float(value: impl std::fmt::Debug + Into<f64> + Copy, json: &mut Vec<u8>) {
    match value.into() {
        f64::INFINITY => json.extend_from_slice(b"\"Infinity\""),
        f64::NEG_INFINITY => json.extend_from_slice(b"\"-Infinity\""),
        wide if wide.is_nan() => json.extend_from_slice(b"\"NaN\""),
        _ => write!(json, "{value:?}").unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hudi::avro_binary::put_bytes;

    #[test]
    fn a_string_is_refused_for_any_bad_byte_of_its_own_and_for_none_after_it() {
        for (length, spare) in (0..70).flat_map(|length| [0, 5, 40].map(|spare| (length, spare))) {
            for bad in 0..=length {
                let (text, mut datum) =
                    (Vec::from_iter((0..length).map(|at| if at == bad { 0xFF } else { b'a' })), Vec::new());
                put_bytes(&mut datum, &text);
                datum.resize(datum.len() + spare, 0xFF);
                assert_eq!(AvroInput(&datum).text(), if bad < length { Err(NOT_UTF8) } else { Ok(&text[..]) });
            }
        }
    }
}
