//! The server's character sets to UTF-8.

use std::borrow::Cow;

use hashbrown::HashMap;

/// How the bytes of a text column stand for characters.
pub enum Charset {
    Utf8,
    Utf16Big,
    Utf16Little,
    Utf32,
    Listed {
        /// Each sequence of one to three bytes, as the server itself converts it.
        characters: HashMap<Vec<u8>, char>,
        extends_ascii: bool,
        /// It also has sequences of four bytes, which are too many to list.
        is_gb18030: bool,
    },
}

impl Charset {
    /// Those that need no list.
    pub fn unicode(name: &str) -> Option<Self> {
        match name {
            "utf8mb4" | "utf8mb3" | "ascii" => Some(Self::Utf8),
            "utf16" | "ucs2" => Some(Self::Utf16Big),
            "utf16le" => Some(Self::Utf16Little),
            "utf32" => Some(Self::Utf32),
            _ => None,
        }
    }

    /// The character set `name`, from the character that the server gives for each sequence of bytes.
    pub fn listed(name: &str, characters: HashMap<Vec<u8>, char>) -> Self {
        let extends_ascii = (0..128).all(|byte| characters.get(&[byte][..]) == Some(&byte.into()));
        Self::Listed { characters, extends_ascii, is_gb18030: name == "gb18030" }
    }

    /// `None` if some bytes are no character of Unicode.
    pub fn decode<'a>(&self, bytes: &'a [u8]) -> Option<Cow<'a, str>> {
        let utf16 = |unit: fn([u8; 2]) -> u16| {
            let (units, []) = bytes.as_chunks() else { return None };
            char::decode_utf16(units.iter().copied().map(unit)).map(Result::ok).collect()
        };
        match self {
            Self::Utf8 => simdutf8::basic::from_utf8(bytes).ok().map(Cow::Borrowed),
            Self::Utf16Big => utf16(u16::from_be_bytes),
            Self::Utf16Little => utf16(u16::from_le_bytes),
            Self::Utf32 => {
                bytes.chunks(4).map(|unit| char::from_u32(u32::from_be_bytes(unit.try_into().ok()?))).collect()
            }
            Self::Listed { extends_ascii: true, .. } if bytes.is_ascii() => Self::Utf8.decode(bytes),
            Self::Listed { characters, is_gb18030, .. } => {
                let (mut text, mut rest) = (String::with_capacity(bytes.len()), bytes);
                while !rest.is_empty() {
                    match (1..=3).find_map(|length| Some((length, characters.get(rest.get(..length)?)?))) {
                        Some((length, character)) => {
                            text.push(*character);
                            rest = &rest[length..];
                        }
                        None if *is_gb18030 => {
                            let four = rest.split_off(..4)?;
                            text += &encoding_rs::GB18030.decode_without_bom_handling_and_without_replacement(four)?;
                        }
                        None => return None,
                    }
                }
                Some(text.into())
            }
        }
    }
}
