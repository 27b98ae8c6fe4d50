//! The one error type. Its variants say whose move it is.

use std::fmt::Display;
use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The command line or the pipeline file is wrong, and nothing was written.
    #[error("{0}")]
    Usage(String),
    /// A record or a source file cannot be taken as it is.
    #[error("{0}")]
    Input(String),
    /// The request cannot be met in the table's present state.
    #[error("{0}")]
    Refused(String),
    /// A server cannot be reached for now. A running job tries again, from what it has committed.
    #[error("{0}")]
    Unavailable(String),
    /// A source's tables are no longer those that were planned. A running job plans them again.
    #[error("{0}")]
    Changed(String),
    /// A storage call failed. It may have taken effect all the same.
    #[error("cannot {action} {path}: {source}")]
    Storage { action: &'static str, path: String, source: io::Error },
    /// A file of a table is not what its name promises.
    #[error("{path} is damaged: {reason}; put back a good copy of it")]
    Damaged { path: String, reason: String },
    #[error(transparent)]
    Arrow(#[from] arrow::error::ArrowError),
    #[error(transparent)]
    Parquet(#[from] parquet::errors::ParquetError),
    /// A state that the code rules out. Work stops before anything more is committed.
    #[error("internal error, please report it: {0}")]
    Internal(String),
}

impl Error {
    pub fn storage(action: &'static str, path: impl Display, source: io::Error) -> Self {
        Self::Storage { action, path: path.to_string(), source }
    }

    pub fn damaged(path: impl Display, reason: impl Display) -> Self {
        Self::Damaged { path: path.to_string(), reason: reason.to_string() }
    }

    pub fn internal(reason: impl Display) -> Self {
        Self::Internal(reason.to_string())
    }

    /// Whether it ends a round of a source, rather than its tables.
    pub fn is_interruption(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::Changed(_))
    }

    pub fn in_source(self, name: &str) -> Self {
        let text = format!("the source {name}: {self}");
        match self {
            Self::Usage(_) => Self::Usage(text),
            Self::Unavailable(_) => Self::Unavailable(text),
            Self::Changed(_) => Self::Changed(text),
            _ => Self::Input(text),
        }
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Storage { source, .. } if source.kind() == io::ErrorKind::NotFound)
    }
}
