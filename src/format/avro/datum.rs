//! Reads Avro's binary encoding.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::Node;

const CUT_SHORT: &str = "it ends too early";
/// Items of no bytes, such as nulls, could otherwise fill any memory.
const MAX_JSON_BYTES: usize = 1 << 30;
const MAX_EMPTY_ITEMS: u64 = 1 << 16;

type Result<T> = std::result::Result<T, &'static str>;

/// The bytes that are left.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn long(&mut self) -> Result<i64> {
        let last = self.0.iter().take(10).position(|byte| *byte < 0x80);
        let bytes = self.take(last.ok_or(if self.0.len() < 10 { CUT_SHORT } else { "a number is too long" })? + 1)?;
        let zigzag = bytes.iter().rev().fold(0u64, |number, byte| number << 7 | u64::from(byte & 0x7F));
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or(CUT_SHORT)
    }

    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = usize::try_from(self.long()?).or(Err("a length is negative"))?;
        self.take(length)
    }

    /// Calls `each` at every item of an array or a map.
    pub fn items(&mut self, mut each: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        let mut allowed = self.0.len() as u64 + MAX_EMPTY_ITEMS;
        loop {
            let count = self.long()?;
            match count {
                0 => return Ok(()),
                ..0 => drop(self.long()?),
                _ => {}
            }
            allowed = allowed.checked_sub(count.unsigned_abs()).ok_or(CUT_SHORT)?;
            (0..count.unsigned_abs()).try_for_each(|_| each(self))?;
        }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N)?.try_into().or(Err(CUT_SHORT))
    }

    fn choose<'b, T>(&mut self, choices: &'b [T]) -> Result<&'b T> {
        usize::try_from(self.long()?)
            .ok()
            .and_then(|index| choices.get(index))
            .ok_or("a union or enum has no such choice")
    }

    fn write_string(&mut self, json: &mut Vec<u8>) -> Result<()> {
        let text = simdutf8::basic::from_utf8(self.bytes()?).or(Err("a string is not UTF-8"))?;
        serde_json::to_writer(json, text).or(Err(CUT_SHORT))
    }

    pub(super) fn write_json(&mut self, node: &Node, json: &mut Vec<u8>) -> Result<()> {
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
                self.write_json(branch, json)?
            }
            Node::Array(item) | Node::Map(item) => {
                let is_map = matches!(node, Node::Map(_));
                json.push(if is_map { b'{' } else { b'[' });
                self.items(|input| {
                    if is_map {
                        input.write_string(json)?;
                        json.push(b':');
                    }
                    input.write_json(item, json)?;
                    json.push(b',');
                    Ok(())
                })?;
                close(if is_map { b'}' } else { b']' }, json)?;
            }
            Node::Record(fields) => {
                json.push(b'{');
                for (name, field) in fields {
                    json.extend_from_slice(name.as_bytes());
                    json.push(b':');
                    self.write_json(field, json)?;
                    json.push(b',');
                }
                close(b'}', json)?;
            }
        }
        Ok(())
    }
}

fn close(bracket: u8, json: &mut Vec<u8>) -> Result<()> {
    json.pop_if(|last| *last == b',');
    json.push(bracket);
    if json.len() > MAX_JSON_BYTES { Err("it is too large") } else { Ok(()) }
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
