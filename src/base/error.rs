//! The one error type. Its kind decides what a job does about it, and survives context and the wire.

use std::fmt::Display;
use std::io;
use std::sync::OnceLock;

use arrow::error::ArrowError;
use parquet::errors::ParquetError;

/// The result of whatever can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What must happen before the work can succeed. [`super::retry`] maps it to what a job does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum ErrorKind {
    /// The pipeline or the command line must be fixed.
    Config,
    /// A record, a table or a server's settings must be fixed.
    Data,
    /// A server must answer again.
    Transient,
    /// Somebody must free a disk, grant a right or put a file back.
    Storage,
    /// The table must be planned again.
    Changed,
    /// The table must be loaded again.
    Stale,
    /// Nothing: another process has taken this one's place.
    Fenced,
    /// lakerace must be fixed.
    Internal,
}

/// Its text says where, what, and what to do.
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
    /// A source's table is no longer the one that was planned. A running job plans it again.
    #[error("{0}")]
    Changed(String),
    /// A table lacks a row that a change needs. It gives its position up, and its database loads it again.
    #[error("{0}")]
    Stale(String),
    /// Another process has taken a table or a place at a server over, and this one must end.
    #[error("{0}")]
    Deposed(String),
    /// A storage call failed. It may have taken effect all the same.
    #[error("cannot {action} {path}: {source}")]
    Storage { action: &'static str, path: String, source: io::Error },
    /// A file of a table is not what its name promises.
    #[error("{path} is damaged: {reason}; put back a good copy of it")]
    Damaged { path: String, reason: String },
    /// Any of these, with what it happened to.
    #[error("{text}")]
    Explained { kind: ErrorKind, text: String },
    /// It happened in another process of the cluster, which the text names.
    #[error("{text}")]
    Remote { kind: ErrorKind, text: String },
    #[error(transparent)]
    Arrow(ArrowError),
    #[error(transparent)]
    Parquet(ParquetError),
    /// A state that the code rules out. Work stops before anything more is committed.
    #[error("internal error, please report it: {0}")]
    Internal(String),
}

/// A copy has the kind and the text, for each of several tables that one error stops.
impl Clone for Error {
    fn clone(&self) -> Self {
        let (kind, text) = (self.kind(), self.to_string());
        match self {
            Self::Remote { .. } => Self::Remote { kind, text },
            _ => Self::Explained { kind, text },
        }
    }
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
        (self.kind(), self.with_process()).serialize(serializer)
    }
}

impl<'de> serde::Deserialize<'de> for Error {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (kind, text) = serde::Deserialize::deserialize(deserializer)?;
        Ok(Self::Remote { kind, text })
    }
}

impl Error {
    /// Ends a wait, because the job is told to stop.
    pub fn stopped() -> Self {
        Self::Unavailable("the job was stopped".into())
    }

    /// A failed storage call. `action` is the verb in "cannot read".
    pub fn storage(action: &'static str, path: impl Display, source: io::Error) -> Self {
        Self::Storage { action, path: path.to_string(), source }
    }

    /// A file that is not what its name promises.
    pub fn damaged(path: impl Display, reason: impl Display) -> Self {
        Self::Damaged { path: path.to_string(), reason: reason.to_string() }
    }

    /// A state that the code rules out.
    pub fn internal(reason: impl Display) -> Self {
        Self::Internal(reason.to_string())
    }

    /// What must happen before the work can succeed.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Usage(_) => ErrorKind::Config,
            Self::Input(_) | Self::Refused(_) | Self::Arrow(_) | Self::Parquet(_) => ErrorKind::Data,
            Self::Unavailable(_) => ErrorKind::Transient,
            Self::Changed(_) => ErrorKind::Changed,
            Self::Stale(_) => ErrorKind::Stale,
            Self::Deposed(_) => ErrorKind::Fenced,
            Self::Storage { .. } | Self::Damaged { .. } => ErrorKind::Storage,
            Self::Internal(_) => ErrorKind::Internal,
            Self::Explained { kind, .. } | Self::Remote { kind, .. } => *kind,
        }
    }

    /// Whether it passes without anybody's help.
    pub fn is_interruption(&self) -> bool {
        matches!(self.kind(), ErrorKind::Transient | ErrorKind::Changed | ErrorKind::Stale)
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
        if self.kind() == ErrorKind::Config { 2 } else { 1 }
    }

    /// Puts `context` before its text.
    pub fn within(self, context: impl Display) -> Self {
        Self::Explained { kind: self.kind(), text: format!("{context}: {self}") }
    }

    /// Puts the source's name before its text.
    pub fn in_source(self, name: &str) -> Self {
        self.within(format_args!("the source {name}"))
    }

    /// Whether a storage call found no such file. An error that was cloned or given context no longer tells.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Storage { source, .. } if source.kind() == io::ErrorKind::NotFound)
    }
}
