//! Reads a source of records outside any job.

use std::ops::ControlFlow;
use std::time::Duration;

use super::verify::pause;
use crate::base::error::Result;
use crate::base::signal::Flag;
use crate::hudi::position::Position;
use crate::source::{Demand, Limit, Next, Parts, Source};

const STEP: Limit = Limit { bytes: 1 << 20, records: 1 << 16 };

/// Visits each chunk from `position` to the source's present end. `visit` is also told whether the chunk ends with DDL.
pub fn scan_source(
    source: &dyn Source,
    position: Option<&Position>,
    demand: &Demand,
    stop: &Flag,
    mut visit: impl FnMut(Parts, bool) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let mut reader = source.open(position, demand)?;
    loop {
        pause(stop, Duration::ZERO)?;
        match reader.next(STEP)? {
            Next::Chunk(chunk) => {
                if visit((chunk.decode)()?, chunk.ddl.is_some())?.is_break() {
                    return Ok(());
                }
            }
            Next::Moved => {}
            Next::Idle(span) => pause(stop, span)?,
            Next::End => return Ok(()),
        }
    }
}
