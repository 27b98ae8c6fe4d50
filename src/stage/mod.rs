//! Stages: tables that a query defines.
//!
//! A stage is a source of one table. It is opened with a snapshot of its state if one fits. Otherwise it computes the query and
//! writes how that differs from the table. This one routine serves after an edit of the query, a restored input, a request
//! for repair and the loss of its state.

mod correction;
mod epoch_tracker;
mod feed;
mod horizon;
mod inputs;
mod pass;
mod publisher;
mod refresh;
mod registrations;
pub mod repair;
mod snapshots;
mod start;

use std::sync::Arc;
use std::time::Duration;

pub use self::epoch_tracker::{Epoch, EpochTracker, TableSnapshot, Turn};
pub use self::feed::StageFeed;
pub use self::horizon::Horizon;
pub use self::inputs::{InputReader, POSITION, StagePosition};
pub use self::pass::{Engine, Pass, shape};
pub use self::publisher::{Alignment, EpochPublisher};
pub use self::refresh::RefreshFeed;
pub use self::registrations::ReaderRegistrations;
pub use self::start::{OpenQuery, QueryFeed};
use crate::base::error::{Error, Result};
use crate::hudi::table::Table;
use crate::pipeline::FollowedSource;

/// The longest that a pass waits for its view before it lets other stages have its thread.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The error of a stage whose input has failed for good.
pub fn orphaned(input: &str) -> Error {
    Error::Refused(format!("its input {input} has stopped"))
}

/// The table of a `hudi` source as it is now.
pub fn foreign_snapshot(followed: &FollowedSource) -> Result<TableSnapshot> {
    let table = Table::open(&followed.storage)?;
    Ok(TableSnapshot { is_append_only: table.config.keeps_every_row(), table: Arc::new(table) })
}
