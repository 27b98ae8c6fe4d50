//! What every other folder may use. It imports none of them.

pub mod bytes;
pub mod change;
pub mod clock;
pub mod encoding;
pub mod entry_numbers;
pub mod error;
pub mod partition_bound;
pub mod retry;
pub mod signal;
