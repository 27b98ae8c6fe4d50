//! Shows a job's status: as a report with rates, which the terminal, the dashboard and the metrics all draw on.

mod http;
pub mod journal;
mod metrics;
mod rates;
pub mod report;
mod timelines;

pub use self::http::Server;
pub use self::report::Monitor;
