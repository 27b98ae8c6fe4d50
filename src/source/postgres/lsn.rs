//! Places in the write-ahead log, and the timelines that they are on.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::connection::PostgresAddress;
use crate::base::error::{Error, Result};
use crate::source::database::server::Offset;

/// A place in the write-ahead log of one cluster.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Lsn {
    pub(super) system: String,
    pub(super) lsn: u64,
    /// The server's when it sent this place. The first release stored none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) timeline: Option<WalTimeline>,
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        pgwire_replication::Lsn::from_u64(self.lsn).fmt(f)
    }
}

impl Offset for Lsn {
    fn includes(&self, other: &Self) -> bool {
        self.system == other.system && self.lsn >= other.lsn
    }

    fn bytes(&self) -> u64 {
        self.lsn
    }
}

/// A branch of the log, which each promotion or restore begins.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct WalTimeline {
    id: u32,
    /// Two restores of one backup may give their timelines the same number.
    began: u64,
}

/// The timelines that a server's log is made of.
pub struct TimelineHistory {
    /// Each with the place where the next branched off.
    earlier: Vec<(WalTimeline, u64)>,
    pub current: WalTimeline,
}

impl TimelineHistory {
    /// Asks the server, on a replication connection.
    pub async fn read(address: &PostgresAddress) -> Result<Self> {
        let failed = |error| address.wire_error(error);
        let mut client = address.replicate().await.map_err(failed)?;
        let id = client.identify_system().await.map_err(failed)?.timeline;
        let file = match id {
            1 => bytes::Bytes::new(),
            _ => client.timeline_history(id).await.map_err(failed)?.content,
        };
        Self::parse(id, &String::from_utf8_lossy(&file))
            .ok_or_else(|| Error::Refused(format!("{}: the history file of timeline {id} is damaged", address.name())))
    }

    /// Each line of the file has a timeline's number, and where it ended.
    fn parse(current: u32, file: &str) -> Option<Self> {
        let mut earlier = Vec::new();
        let mut began = 0;
        for line in file.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let mut words = line.split_whitespace();
            let id = words.next()?.parse().ok()?;
            let ended = pgwire_replication::Lsn::parse(words.next()?).ok()?.as_u64();
            earlier.push((WalTimeline { id, began }, ended));
            began = ended;
        }
        Some(Self { earlier, current: WalTimeline { id: current, began } })
    }

    /// Whether the server's log is, up to `offset`, the one that was read.
    pub fn contains(&self, offset: &Lsn) -> bool {
        let Some(timeline) = offset.timeline else { return true };
        timeline == self.current || self.earlier.iter().any(|(own, ended)| *own == timeline && offset.lsn <= *ended)
    }
}
