//! Calls to one HDFS cluster, which block.

use std::io::{self, ErrorKind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hdfs_native::client::FileStatus;
use hdfs_native::file::FileWriter;
use hdfs_native::{Client, ClientBuilder, HdfsError, WriteOptions};

use crate::base::error::{Error, Result};
use crate::storage::runtime::{Pending, RENEWALS, runtime};

const CALL_TIMEOUT: Duration = Duration::from_secs(120);
/// The client takes its umask from this.
const FOLDER_MODE: u32 = 0o777;
/// What the names of Hadoop's settings begin with.
const SETTINGS: [&str; 4] = ["dfs.", "fs.", "hadoop.", "ipc."];

/// The client of one name service, which all tables in it share. Paths are absolute.
pub struct HdfsClient {
    client: Client,
    pub url: String,
    pub lease: Duration,
    pub lost: Arc<OnceLock<String>>,
    pub renewals: tokio::sync::Semaphore,
}

fn to_io(error: HdfsError) -> io::Error {
    // A Java exception comes with its stack.
    let text = error.to_string().lines().next().unwrap_or_default().to_owned();
    match error {
        HdfsError::FileNotFound(_) => io::Error::new(ErrorKind::NotFound, "there is no such file"),
        HdfsError::AlreadyExists(_) => io::Error::new(ErrorKind::AlreadyExists, text),
        HdfsError::PermissionDenied(_) => {
            io::Error::new(ErrorKind::PermissionDenied, format!("{text}; HADOOP_USER_NAME or Kerberos names the user"))
        }
        HdfsError::RPCError(class, _) if class.contains("QuotaExceeded") => {
            io::Error::new(ErrorKind::QuotaExceeded, text)
        }
        _ => io::Error::other(text),
    }
}

/// Begins a call to a name node or a data node.
pub fn start<T: Send + 'static>(
    call: impl Future<Output = hdfs_native::Result<T>> + Send + 'static,
) -> io::Result<Pending<T>> {
    let silent = |_| io::Error::new(ErrorKind::TimedOut, "HDFS does not answer");
    let timed = async move { tokio::time::timeout(CALL_TIMEOUT, call).await.map_err(silent)?.map_err(to_io) };
    Ok(Pending(runtime()?.spawn(timed)))
}

/// Makes such a call, and waits for its end.
pub fn wait<T: Send + 'static>(call: impl Future<Output = hdfs_native::Result<T>> + Send + 'static) -> io::Result<T> {
    start(call)?.wait()
}

/// The folder that a path is in.
pub fn parent(path: &str) -> &str {
    &path[..path.rfind('/').unwrap_or(0).max(1)]
}

impl HdfsClient {
    /// Connects to nothing yet. Hadoop's settings among the `options` come on top of those in `HADOOP_CONF_DIR`.
    pub fn new(url: &str, options: &[(String, String)], lease: Duration, lost: Arc<OnceLock<String>>) -> Result<Self> {
        let runtime = runtime().map_err(Error::internal)?.handle().clone();
        let settings = options.iter().filter(|(name, _)| Self::knows_option(name)).cloned();
        let client = ClientBuilder::new().with_url(url).with_config(settings).with_io_runtime(runtime).build();
        let client = client.map_err(|error| {
            Error::Usage(format!("{url} needs a port, or else a name service in HADOOP_CONF_DIR or `storage`: {error}"))
        })?;
        Ok(Self { client, url: url.to_owned(), lease, lost, renewals: tokio::sync::Semaphore::new(RENEWALS) })
    }

    /// Whether it may be one of Hadoop's settings.
    pub fn knows_option(name: &str) -> bool {
        SETTINGS.iter().any(|start| name.starts_with(start))
    }

    /// Makes one call about a path.
    pub fn call<T: Send + 'static, F: Future<Output = hdfs_native::Result<T>> + Send + 'static>(
        &self,
        path: &str,
        call: impl FnOnce(Client, String) -> F,
    ) -> io::Result<T> {
        wait(call(self.client.clone(), path.to_owned()))
    }

    /// A missing folder is empty.
    pub fn list(&self, folder: &str) -> io::Result<Vec<FileStatus>> {
        match self.call(folder, |client, path| async move { client.list_status(&path, false).await }) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            // A file lists as itself.
            listed => Ok(listed?.into_iter().filter(|entry| entry.path != folder).collect()),
        }
    }

    /// Fails if its folder is missing, unless it `makes_folders`.
    pub fn create(&self, path: &str, makes_folders: bool) -> io::Result<FileWriter> {
        let options = WriteOptions::default().overwrite(true).create_parent(makes_folders);
        self.call(path, |client, path| async move { client.create(&path, options).await })
    }

    /// Creates an empty file, and its folder.
    pub fn touch(&self, path: &str) -> io::Result<()> {
        let mut file = self.create(path, true)?;
        wait(async move { file.close().await })
    }

    /// Fails if the folder above is missing, unless it `makes_folders`.
    pub fn create_folder(&self, folder: &str, makes_folders: bool) -> io::Result<()> {
        self.call(folder, |client, path| async move { client.mkdirs(&path, FOLDER_MODE, makes_folders).await })
    }

    /// In one step. It replaces a file or an empty folder.
    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let to = to.to_owned();
        self.call(from, |client, from| async move { client.rename(&from, &to, true).await })
    }

    /// With all that it holds. A missing path is no error.
    pub fn delete(&self, path: &str) -> io::Result<()> {
        self.call(path, |client, path| async move { client.delete(&path, true).await }).map(drop)
    }
}
