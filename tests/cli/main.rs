//! The `lakerace` binary, used as people use it. One test binary, because each costs a link.

mod changes;
mod crashes;
mod examples;
mod files;
mod formats;
mod kafka;
mod kept_rows;
mod layers;
mod library;
mod message_ddl;
mod monitoring;
mod pipelines;
mod publishing;
mod reading;
mod rebuild;
mod released;
mod sandbox;
mod several_inputs;
mod source_columns;
mod stage_chains;
mod stage_queries;
mod stage_starts;
mod starting;
mod state;
mod upkeep;
mod writing;
