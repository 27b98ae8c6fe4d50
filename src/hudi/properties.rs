//! Files in the syntax of `java.util.Properties`.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The keys and values of a properties file. Clones share them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Properties(Arc<BTreeMap<String, String>>);

impl Properties {
    /// Never fails. Of two lines with one key, the later counts.
    pub fn parse(latin1: &[u8]) -> Self {
        let text: String = latin1.iter().map(|&byte| char::from(byte)).collect();
        let mut lines = text.lines().map(str::trim_start);
        let mut properties = Self::default();
        while let Some(line) = lines.next() {
            if line.is_empty() || line.starts_with(['#', '!']) {
                continue;
            }
            let mut line = line.to_owned();
            while (line.len() - line.trim_end_matches('\\').len()) % 2 == 1 {
                line.pop();
                line.push_str(lines.next().unwrap_or_default());
            }
            let mut escaped = false;
            let key_end = line.find(|c| {
                let ends = !escaped && matches!(c, '=' | ':' | ' ' | '\t');
                escaped = !escaped && c == '\\';
                ends
            });
            let (key, rest) = line.split_at(key_end.unwrap_or(line.len()));
            let rest = rest.trim_start();
            properties.set(&unescape(key), unescape(rest.strip_prefix(['=', ':']).unwrap_or(rest).trim_start()));
        }
        properties
    }

    /// An empty value counts as none.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Whether the value is `true`, in any case of letters.
    pub fn is_true(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    /// The trimmed items of a comma-separated value. Empty if there is no value.
    pub fn list(&self, key: &str) -> Vec<String> {
        self.get(key).map(|value| value.split(',').map(|item| item.trim().to_owned()).collect()).unwrap_or_default()
    }

    /// Replaces any earlier value of the key.
    pub fn set(&mut self, key: &str, value: impl ToString) {
        Arc::make_mut(&mut self.0).insert(key.to_owned(), value.to_string());
    }

    /// A missing key is no error.
    pub fn remove(&mut self, key: &str) {
        Arc::make_mut(&mut self.0).remove(key);
    }

    /// The file's content: ASCII, with one line for each key, in key order.
    pub fn to_bytes(&self) -> Vec<u8> {
        let line = |(key, value): (&String, &String)| format!("{}={}\n", escape(key), escape(value));
        self.0.iter().map(line).collect::<String>().into_bytes()
    }
}

fn escape(text: &str) -> String {
    let mut out = String::new();
    for unit in text.encode_utf16() {
        match u8::try_from(unit).map(char::from) {
            Ok(c @ ('\\' | ':' | '=' | '#' | '!' | ' ')) => out.extend(['\\', c]),
            Ok(c) if c.is_ascii_graphic() => out.push(c),
            _ => drop(write!(out, "\\u{unit:04X}")),
        }
    }
    out
}

fn unescape(text: &str) -> String {
    let mut units = Vec::new();
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        units.push(match c {
            '\\' => match chars.next() {
                Some('u') => u16::from_str_radix(&chars.by_ref().take(4).collect::<String>(), 16).unwrap_or(0xFFFD),
                Some('t') => 9,
                Some('n') => 10,
                Some('f') => 12,
                Some('r') => 13,
                Some(other) => other as u16,
                None => break,
            },
            _ => c as u16,
        });
    }
    String::from_utf16_lossy(&units)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn awkward_text_survives_a_round_trip() {
        let mut properties = Properties::default();
        properties.set("a key=", " é😀 \\ {\"x\":1}\n#");
        assert_eq!(Properties::parse(&properties.to_bytes()), properties);
    }

    #[test]
    fn comments_continuations_and_other_separators_are_read() {
        let properties = Properties::parse(b"#no\r\n a : b\\\n  c\r\nd e\\:\\u00e9\n");
        assert_eq!((properties.get("a"), properties.get("d")), (Some("bc"), Some("e:é")));
    }
}
