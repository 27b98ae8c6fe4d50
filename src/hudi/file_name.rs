//! The names of base files and log files.

use serde::{Deserialize, Serialize};

use super::keygen::KeyHash;
use super::time::InstantTime;

const BASE_EXTENSIONS: [&str; 3] = ["parquet", "orc", "hfile"];

/// The parts of the name of a base file or a log file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileName<'a> {
    pub file_id: &'a str,
    /// The writing instant; in a version 6 log, the base instant of its slice.
    pub instant: InstantTime,
    pub write_token: &'a str,
    /// Set for log files.
    pub log_version: Option<u32>,
}

/// What tells apart the files that one instant writes for a group. One attempt writes each, and a retry replaces it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriteToken {
    /// Counts the checkpoints of a write that is precommitted in parts.
    pub part: u32,
    /// How often the checkpoint had truncated the table by then.
    pub generation: u32,
}

impl std::fmt::Display for WriteToken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "0-{}-{}", self.part, self.generation)
    }
}

impl<'a> FileName<'a> {
    /// The name of the base file that `instant` writes for a file group.
    pub fn base(file_id: &'a str, instant: InstantTime, token: WriteToken, extension: &str) -> String {
        format!("{file_id}_{token}_{instant}.{extension}")
    }

    /// The name of a log file that `instant` writes for a file group.
    pub fn log(file_id: &'a str, instant: InstantTime, version: u32, token: WriteToken) -> String {
        format!(".{file_id}_{instant}.log.{version}_{token}")
    }

    /// As [`WriteToken::part`], if lakerace has written the file.
    pub fn part(&self) -> u32 {
        self.write_token.split('-').nth(1).and_then(|part| part.parse().ok()).unwrap_or(0)
    }

    /// `None` for anything but a data file: checksums and change-data logs, for example.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (file_id, instant, write_token, log_version) = match name.strip_prefix('.') {
            Some(log) => {
                let (group, rest) = log.split_once(".log.")?;
                let (file_id, instant) = group.rsplit_once('_')?;
                let (version, token) = rest.split_once('_').unwrap_or((rest, ""));
                (file_id, instant, token, Some(version.parse().ok()?))
            }
            None => {
                let (stem, _) = name.rsplit_once('.').filter(|(_, extension)| BASE_EXTENSIONS.contains(extension))?;
                let (rest, instant) = stem.rsplit_once('_')?;
                let (file_id, token) = rest.rsplit_once('_')?;
                (file_id, instant, token, None)
            }
        };
        let instant = InstantTime::parse(instant)?;
        let is_token = write_token.bytes().all(|b| b.is_ascii_digit() || b == b'-');
        is_token.then_some(Self { file_id, instant, write_token, log_version })
    }
}

/// A random id for a new file group, in Hudi's form.
pub fn new_file_id() -> String {
    format!("{}-0", uuid::Uuid::new_v4())
}

/// An id like any other, which is the same for all who know `seed` and the partition.
pub fn first_file_id(seed: u128, partition: &str) -> String {
    let hash = KeyHash::of(&format!("{seed}/{partition}"));
    format!("{}-0", uuid::Builder::from_random_bytes(hash.to_bytes()).into_uuid())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_data_files_are_recognised() {
        let instant = InstantTime::parse("20260101000000000").unwrap();
        let token = WriteToken::default();
        let (base, log) = (FileName::base("a-0", instant, token, "parquet"), FileName::log("a-0", instant, 12, token));
        let expected = FileName { file_id: "a-0", instant, write_token: "0-0-0", log_version: None };
        assert_eq!(FileName::parse(&base), Some(expected.clone()));
        assert_eq!(FileName::parse(&log), Some(FileName { log_version: Some(12), ..expected }));
        for other in [format!(".{base}.crc"), format!(".{log}.crc"), format!("{log}.cdc")] {
            assert_eq!(FileName::parse(&other), None);
        }
    }
}
