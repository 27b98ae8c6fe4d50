//! Where one record of a text file ends and the next begins.

use serde::{Deserialize, Serialize};

use super::csv::CsvDialect;

/// How the records of a text file are told apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Framing {
    /// One JSON object on each line.
    Lines,
    /// The same, but a line may have several, as Amazon Data Firehose writes them.
    Concatenated,
    /// JSON objects in an array, or spread over several lines.
    Objects,
    Csv(CsvDialect),
}

impl Framing {
    /// Tells from the start of a JSON file. `None` if too little of it is there to tell.
    pub fn of_json(head: &[u8]) -> Option<Self> {
        let head = head.trim_ascii_start();
        let (first, rest) = head.split_first()?;
        let blank = &rest[..rest.len() - rest.trim_ascii_start().len()];
        Some(match (first, rest.trim_ascii_start().first()) {
            (b'[' | b'{', None) => return None,
            (b'[', Some(b'{' | b']')) => Self::Objects,
            (b'{', _) if blank.contains(&b'\n') => Self::Objects,
            // Lines that end in a carriage return alone.
            (b'{', _) if !head.contains(&b'\n') && head.windows(2).any(|pair| pair == b"\r{") => Self::Objects,
            (b'{', _) if !head.contains(&b'\n') || has_adjacent_objects(head) => Self::Concatenated,
            _ => Self::Lines,
        })
    }

    /// The length of the first record with its terminator, if all of it is there.
    #[inline]
    pub fn record_end(self, text: &[u8]) -> Option<usize> {
        match self {
            Self::Lines => memchr::memchr(b'\n', text).map(|newline| newline + 1),
            Self::Concatenated => concatenated_end(text),
            Self::Objects => object_end(text),
            Self::Csv(dialect) => dialect.record_end(text),
        }
    }

    /// Where a record's content lies: without its terminator, or what separates it from the one before.
    pub fn content(self, record: &[u8]) -> std::ops::Range<usize> {
        let start = match self {
            Self::Csv(_) => {
                return 0..record.iter().rposition(|byte| !b"\r\n".contains(byte)).map_or(0, |last| last + 1);
            }
            Self::Objects => record.iter().position(|byte| !is_separator(byte)).unwrap_or(record.len()),
            // Files that were joined have a byte-order mark at each seam.
            Self::Lines | Self::Concatenated => {
                record.len() - record.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(record).trim_ascii_start().len()
            }
        };
        start..record.trim_ascii_end().len().max(start)
    }

    /// How many line ends are in whole records.
    pub fn lines(self, text: &[u8]) -> u64 {
        let lone_returns = || memchr::memchr_iter(b'\r', text).filter(|at| text.get(at + 1) != Some(&b'\n')).count();
        let returns = if matches!(self, Self::Lines | Self::Concatenated) { 0 } else { lone_returns() };
        (memchr::memchr_iter(b'\n', text).count() + returns) as u64
    }

    /// Whether the unterminated text at the end of a file is a whole record. Only JSON can show that by
    /// itself; CSV, and text that no JSON record begins with, count as whole when the file is taken to be finished.
    pub fn is_whole(self, tail: &[u8], is_finished: bool) -> bool {
        let content = &tail[self.content(tail)];
        let is_no_json = is_finished && !content.starts_with(b"{") && !b"null".starts_with(content);
        match self {
            Self::Lines | Self::Concatenated => object_end(content).is_some() || content == b"null" || is_no_json,
            Self::Objects => is_no_json,
            Self::Csv(_) => is_finished,
        }
    }
}

fn is_separator(byte: &u8) -> bool {
    byte.is_ascii_whitespace() || b",[]".contains(byte)
}

fn begins_object(text: &[u8]) -> bool {
    text.iter().find(|byte| !b" \t".contains(byte)) == Some(&b'{')
}

/// It may also be true of text within a string, which only makes reading slower.
fn has_adjacent_objects(head: &[u8]) -> bool {
    memchr::memchr_iter(b'}', head).any(|at| begins_object(&head[at + 1..]))
}

/// A record ends with its line, or where the next object of that line begins.
fn concatenated_end(text: &[u8]) -> Option<usize> {
    let mut depth = 0usize;
    let mut in_string = false;
    let mut is_escaped = false;
    for (at, byte) in text.iter().enumerate() {
        match byte {
            b'\n' => return Some(at + 1),
            _ if is_escaped => is_escaped = false,
            b'\\' if in_string => is_escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'{' => depth += 1,
            b'}' if depth == 1 && begins_object(&text[at + 1..]) => return Some(at + 1),
            b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    None
}

/// Anything but an object runs to the end of its line, and fails when it is decoded.
fn object_end(text: &[u8]) -> Option<usize> {
    let mut at = text.iter().position(|byte| !is_separator(byte))?;
    if text[at] != b'{' {
        return memchr::memchr(b'\n', &text[at..]).map(|newline| at + newline + 1);
    }
    let mut depth = 0usize;
    loop {
        at += memchr::memchr3(b'{', b'}', b'"', text.get(at..)?)? + 1;
        match text[at - 1] {
            b'{' => depth += 1,
            b'}' if depth == 1 => return Some(at),
            b'}' => depth -= 1,
            _ => loop {
                at += memchr::memchr2(b'"', b'\\', text.get(at..)?)? + 1;
                if text[at - 1] == b'"' {
                    break;
                }
                at += 1;
            },
        }
    }
}
