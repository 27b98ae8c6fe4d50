//! The names of base files and log files.

use super::time::InstantTime;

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

/// One attempt writes each file, and a retry replaces it, so the write token holds only the `generation`: how
/// often the instant had truncated the table by then.
impl<'a> FileName<'a> {
    /// The name of the base file that `instant` writes for a file group.
    pub fn base(file_id: &'a str, instant: InstantTime, generation: u32) -> String {
        format!("{file_id}_0-0-{generation}_{instant}.parquet")
    }

    /// The name of a log file that `instant` writes for a file group.
    pub fn log(file_id: &'a str, instant: InstantTime, version: u32, generation: u32) -> String {
        format!(".{file_id}_{instant}.log.{version}_0-0-{generation}")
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
                let (rest, instant) = name.strip_suffix(".parquet")?.rsplit_once('_')?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_data_files_are_recognised() {
        let instant = InstantTime::parse("20260101000000000").unwrap();
        let (base, log) = (FileName::base("a-0", instant, 0), FileName::log("a-0", instant, 12, 0));
        let expected = FileName { file_id: "a-0", instant, write_token: "0-0-0", log_version: None };
        assert_eq!(FileName::parse(&base), Some(expected.clone()));
        assert_eq!(FileName::parse(&log), Some(FileName { log_version: Some(12), ..expected }));
        for other in [format!(".{base}.crc"), format!(".{log}.crc"), format!("{log}.cdc")] {
            assert_eq!(FileName::parse(&other), None);
        }
    }
}
