//! Places in the binary log: a file and a position, and the transactions before it where they have GTIDs.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::source::database::server::Offset;

/// A place in the binary log. It is stored in positions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BinlogOffset {
    /// MySQL's `server_uuid`, or MariaDB's `server_id`. Files and positions mean nothing on another.
    pub server: String,
    pub file: String,
    /// When the file was begun, in seconds since 1970, which tells it from a later one of its name. 0 is unknown.
    pub begun: u32,
    pub position: u64,
    pub gtids: Option<Gtids>,
}

/// A set of transactions, by the global transaction ids of MySQL or of MariaDB.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gtids {
    /// For each `uuid` or `uuid:tag`, the first and last numbers of ranges that are in order and do not touch.
    Mysql(BTreeMap<String, Vec<(u64, u64)>>),
    /// The domain, server and sequence number of each domain's last transaction, in order.
    Mariadb(Vec<(u32, u32, u64)>),
}

/// Names grow longer after `binlog.999999`.
pub fn file_number(file: &str) -> Option<u64> {
    file.rsplit_once('.')?.1.parse().ok()
}

impl BinlogOffset {
    /// The file's number and the position, which order the offsets of one server.
    pub fn coordinates(&self) -> (Option<u64>, u64) {
        (file_number(&self.file), self.position)
    }
}

impl Offset for BinlogOffset {
    fn includes(&self, other: &Self) -> bool {
        let by_file = (self.server == other.server).then(|| self.coordinates() >= other.coordinates());
        match (&self.gtids, &other.gtids) {
            (Some(ours @ Gtids::Mysql(_)), Some(theirs)) => ours.includes(theirs),
            // MariaDB's numbers only ascend under `gtid_strict_mode`.
            (Some(ours), Some(theirs)) => by_file.unwrap_or_else(|| ours.includes(theirs)),
            _ => by_file == Some(true),
        }
    }

    fn bytes(&self) -> u64 {
        self.position
    }

    fn mark(&self) -> u64 {
        super::log::mark_at(&self.file, self.position)
    }
}

impl fmt::Display for BinlogOffset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(gtids) = self.gtids.as_ref().filter(|_| self.file.is_empty()) {
            return write!(f, "GTID {gtids}");
        }
        write!(f, "{}:{}", self.file, self.position)?;
        self.gtids.iter().filter(|gtids| !gtids.is_empty()).try_for_each(|gtids| write!(f, " (GTID {gtids})"))
    }
}

impl Gtids {
    /// As in `uuid:1-5:7:tag:1,uuid:3`.
    pub fn mysql(text: &str) -> Option<Self> {
        let mut sources = BTreeMap::new();
        for set in text.split(',').map(str::trim).filter(|set| !set.is_empty()) {
            let (uuid, parts) = set.split_once(':')?;
            let mut source = uuid.to_owned();
            for part in parts.split(':') {
                if part.starts_with(|c: char| c.is_ascii_digit()) {
                    let (first, last) = part.split_once('-').unwrap_or((part, part));
                    insert(sources.entry(source.clone()).or_default(), (first.parse().ok()?, last.parse().ok()?));
                } else {
                    source = format!("{uuid}:{part}");
                }
            }
        }
        Some(Self::Mysql(sources))
    }

    /// As in `0-1-100,1-2-7`.
    pub fn mariadb(text: &str) -> Option<Self> {
        let parse = |gtid: &str| {
            let mut parts = gtid.trim().split('-');
            Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
        };
        let mut domains: Vec<_> = text.split_terminator(',').map(parse).collect::<Option<_>>()?;
        domains.sort_unstable();
        Some(Self::Mariadb(domains))
    }

    /// Whether it has no transaction.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Mysql(sources) => sources.is_empty(),
            Self::Mariadb(domains) => domains.is_empty(),
        }
    }

    /// Adds later transactions. Those of the other kind of server are ignored.
    pub fn add(&mut self, later: &Self) {
        match (self, later) {
            (Self::Mysql(sources), Self::Mysql(later)) => {
                for (source, ranges) in later {
                    let known = sources.entry(source.clone()).or_default();
                    ranges.iter().for_each(|range| insert(known, *range));
                }
            }
            (Self::Mariadb(domains), Self::Mariadb(later)) => {
                domains.retain(|known| later.iter().all(|gtid| gtid.0 != known.0));
                domains.extend(later);
                domains.sort_unstable();
            }
            _ => {}
        }
    }

    /// Whether it has every transaction of `other`. False if that is of the other kind of server.
    pub fn includes(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Mysql(ours), Self::Mysql(theirs)) => theirs.iter().all(|(source, ranges)| {
                let known = ours.get(source).map_or(&[][..], Vec::as_slice);
                ranges.iter().all(|range| known.iter().any(|known| known.0 <= range.0 && range.1 <= known.1))
            }),
            (Self::Mariadb(ours), Self::Mariadb(theirs)) => {
                theirs.iter().all(|gtid| ours.iter().any(|known| known.0 == gtid.0 && known.2 >= gtid.2))
            }
            _ => false,
        }
    }
}

fn insert(ranges: &mut Vec<(u64, u64)>, range: (u64, u64)) {
    ranges.insert(ranges.partition_point(|known| *known < range), range);
    ranges.dedup_by(|next, kept| {
        let touches = next.0 <= kept.1.saturating_add(1);
        if touches {
            kept.1 = kept.1.max(next.1);
        }
        touches
    });
}

impl fmt::Display for Gtids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let range = |(first, last): &(u64, u64)| format!(":{first}-{last}");
        let parts: Vec<String> = match self {
            Self::Mysql(sources) => sources
                .iter()
                .map(|(source, all)| source.clone() + &all.iter().map(range).collect::<String>())
                .collect(),
            Self::Mariadb(domains) => {
                domains.iter().map(|(domain, id, last)| format!("{domain}-{id}-{last}")).collect()
            }
        };
        f.write_str(&parts.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(server: &str, file: &str, position: u64, gtids: Option<Gtids>) -> BinlogOffset {
        BinlogOffset { server: server.into(), file: file.into(), begun: 0, position, gtids }
    }

    #[test]
    fn sets_merge_and_keep_their_gaps() {
        let mut set = Gtids::mysql("a:1-5:8:night:1,\nb:3").unwrap();
        set.add(&Gtids::mysql("a:7,b:1-2").unwrap());
        assert_eq!(set.to_string(), "a:1-5:7-8,a:night:1-1,b:1-3");
        for (other, is_included) in [("", true), ("a:2-4:8", true), ("a:5-7", false), ("a:day:1", false)] {
            assert_eq!(set.includes(&Gtids::mysql(other).unwrap()), is_included, "{other}");
        }
    }

    #[test]
    fn files_compare_by_number_and_only_on_one_server() {
        let (early, late) = (place("a", "binlog.999999", 900, None), place("a", "binlog.1000000", 4, None));
        assert!(late.includes(&early) && !early.includes(&late));
        assert!(!place("b", "binlog.1000001", 4, None).includes(&early));
    }

    #[test]
    fn mariadb_s_numbers_count_only_across_servers() {
        let first = place("1", "binlog.000001", 100, Gtids::mariadb("0-1-9"));
        assert!(!first.includes(&place("1", "binlog.000001", 200, Gtids::mariadb("0-2-5"))));
        assert!(place("2", "other.000001", 4, Gtids::mariadb("1-2-1,0-2-10")).includes(&first));
    }
}
