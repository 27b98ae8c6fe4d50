//! Streams databases, Kafka and files into Apache Hudi tables, exactly once.
//!
//! Most people use the `lakerace` command. A program can run a [`Pipeline`] itself, and [`read_table`] as Arrow:
//!
//! ```
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let lake = folder.path().to_str().unwrap();
//! let tables = lakerace::Pipeline::new("pipelines/change-log.yaml").set("warehouse", lake).run_once()?;
//!
//! let mut rows = 0;
//! for batch in lakerace::read_table(&tables[0].location)? {
//!     rows += batch?.num_rows();
//! }
//! assert_eq!(rows, 2);
//! # Ok(())
//! # }
//! ```
//!
//! `docs/architecture.md` maps the private modules.

#![deny(unsafe_code)]
#![warn(missing_docs)]

mod api;
mod base;
mod cli;
mod dataflow;
mod format;
mod hudi;
mod monitor;
mod pipeline;
mod publish;
mod runtime;
mod service;
mod source;
mod sql;
mod stage;
mod state;
mod status;
mod storage;
mod table;
mod write;

pub use api::{Error, Pipeline, Rows, Stop, TableSummary, read_table};
/// The version of Arrow that [`Rows`] are in.
pub use arrow;
pub use cli::main;
#[doc(hidden)]
pub use state::when_state_spills;
