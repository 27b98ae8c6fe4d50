//! Backpressure between processes.
//!
//! Rows that are sent to another process go on counting against the sender's budget until they have reached a
//! stream writer there, and that process has room for more.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Cluster;
use crate::dataflow::{MemoryUse, Reservation};

/// The reservations of rows that were sent to other processes, by number, until they are repaid.
#[derive(Default)]
pub struct Credits {
    count: u64,
    open: HashMap<u64, Arc<Reservation>>,
}

impl Credits {
    /// Lets go of the reservation that another process has repaid.
    pub(super) fn close(&mut self, number: u64) {
        self.open.remove(&number);
    }
}

/// Repaid when it is dropped.
#[derive(Serialize, Deserialize)]
pub struct Credit {
    lender: usize,
    number: u64,
}

impl Drop for Credit {
    fn drop(&mut self) {
        if let Some(cluster) = Cluster::get() {
            _ = cluster.repayments.send((self.lender, self.number));
        }
    }
}

/// Keeps `held` until the receiver repays it, and writes a [`Credit`] in its place.
pub fn serialize<S: Serializer>(held: &Arc<Reservation>, serializer: S) -> Result<S::Ok, S::Error> {
    let cluster = Cluster::get().ok_or_else(|| serde::ser::Error::custom("there is no cluster"))?;
    let credits = &mut *cluster.credits.lock();
    credits.count += 1;
    credits.open.insert(credits.count, held.clone());
    (cluster.process(), credits.count).serialize(serializer)
}

/// Reads a [`Credit`] into an empty reservation, which repays it when it is dropped.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<Reservation>, D::Error> {
    let cluster = Cluster::get().ok_or_else(|| serde::de::Error::custom("there is no cluster"))?;
    Ok(Arc::new(cluster.budget.reserve(MemoryUse::InFlight, 0).owing(Credit::deserialize(deserializer)?)))
}
