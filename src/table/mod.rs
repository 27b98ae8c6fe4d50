//! Changing a table: the one holder of its lock, and the transactions through which every instant completes.

mod rollback;
mod savepoint;
mod spark;
mod sweep;
mod writer;

pub use self::rollback::check_recoverable;
pub use self::writer::{Changes, TableWriter, Transaction, create_table, try_lock};
