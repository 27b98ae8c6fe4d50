//! Databases as sources: a first load of each table, and then the server's log.

pub mod server;
