//! Waits for the job that holds a pipeline's tables to end.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::Job;
use super::verify::is_held;
use crate::base::error::{ErrorKind, Result};
use crate::pipeline::Plan;

/// Each look at a table on an object store is a request.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

impl Job {
    /// Returns once no other job holds a table of the plan, or with false if this one is stopped first.
    pub fn stand_by(&self, plan: &Plan) -> Result<bool> {
        let is_standing_by = &self.status.is_standing_by;
        for spec in plan.specs() {
            loop {
                match is_held(&spec.storage) {
                    Ok(false) => break,
                    Ok(true) => {}
                    // A standby must outlast a store that is away.
                    Err(error) if error.kind() == ErrorKind::Storage => log::debug!("{error}"),
                    Err(error) => return Err(error),
                }
                if !is_standing_by.swap(true, Ordering::Relaxed) {
                    log::info!(event = "standby"; "{}: standing by, as another job holds {}", plan.name, spec.name);
                }
                if self.stop.is_raised_within(POLL_INTERVAL) {
                    return Ok(false);
                }
            }
        }
        if is_standing_by.swap(false, Ordering::Relaxed) {
            log::info!(event = "takeover"; "{}: taking over", plan.name);
        }
        Ok(true)
    }
}
