//! The one error type. Its variants say whose move it is.

use std::fmt::Display;
use std::io;
use std::sync::OnceLock;

use arrow::error::ArrowError;
use parquet::errors::ParquetError;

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
    /// Another process has taken a table over, and this one must end.
    #[error("{0}")]
    Deposed(String),
    /// A storage call failed. It may have taken effect all the same.
    #[error("cannot {action} {path}: {source}")]
    Storage { action: &'static str, path: String, source: io::Error },
    /// A file of a table is not what its name promises.
    #[error("{path} is damaged: {reason}; put back a good copy of it")]
    Damaged { path: String, reason: String },
    /// One of the two above, with what it happened to.
    #[error("{0}")]
    Outage(String),
    /// It happened in another process of the cluster, which the text names.
    #[error("{text}")]
    Remote { text: String, is_outage: bool },
    #[error(transparent)]
    Arrow(ArrowError),
    #[error(transparent)]
    Parquet(ParquetError),
    /// A state that the code rules out. Work stops before anything more is committed.
    #[error("internal error, please report it: {0}")]
    Internal(String),
}

/// An encoder wraps the error of the file that it writes to, which is the one to report.
impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        let ParquetError::External(cause) = error else { return Self::Parquet(error) };
        match cause.downcast::<io::Error>() {
            Ok(error) => error.downcast().unwrap_or_else(|error| Self::Parquet(error.into())),
            Err(cause) => Self::Parquet(ParquetError::External(cause)),
        }
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        match error {
            ArrowError::IoError(_, error) => error.downcast().unwrap_or_else(|error| Self::Arrow(error.into())),
            other => Self::Arrow(other),
        }
    }
}

/// What the others call this process, if it is one of a cluster.
static PROCESS: OnceLock<String> = OnceLock::new();

/// From now on, [`Error::with_process`] names this process.
pub fn name_this_process(name: String) {
    PROCESS.get_or_init(|| name);
}

impl serde::Serialize for Error {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.with_process(), self.is_outage()).serialize(serializer)
    }
}

impl<'de> serde::Deserialize<'de> for Error {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (text, is_outage) = serde::Deserialize::deserialize(deserializer)?;
        Ok(Self::Remote { text, is_outage })
    }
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

    /// Whether it passes once somebody frees a disk, grants a right or puts a file back.
    pub fn is_outage(&self) -> bool {
        matches!(
            self,
            Self::Storage { .. } | Self::Damaged { .. } | Self::Outage(_) | Self::Remote { is_outage: true, .. }
        )
    }

    /// The text, which in a cluster begins with the process that it happened in.
    pub fn with_process(&self) -> String {
        match PROCESS.get() {
            Some(process) if !matches!(self, Self::Remote { .. }) => format!("{process}: {self}"),
            _ => self.to_string(),
        }
    }

    /// That of a command which ends with this error: 2 if running it again cannot help, and else 1.
    pub fn exit_status(&self) -> u8 {
        if matches!(self, Self::Usage(_)) { 2 } else { 1 }
    }

    pub fn in_source(self, name: &str) -> Self {
        let text = format!("the source {name}: {self}");
        match self {
            Self::Usage(_) => Self::Usage(text),
            Self::Unavailable(_) => Self::Unavailable(text),
            Self::Changed(_) => Self::Changed(text),
            _ if self.is_outage() => Self::Outage(text),
            _ => Self::Input(text),
        }
    }

    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Storage { source, .. } if source.kind() == io::ErrorKind::NotFound)
    }
}
