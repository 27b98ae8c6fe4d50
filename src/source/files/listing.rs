//! Which files a path, a folder or a glob stands for.

use std::fmt;
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::storage::join;

/// Deeper folders can only come from links that form a loop.
const MAX_DEPTH: usize = 32;
const UNFINISHED_ENDINGS: [&str; 5] = [".tmp", ".part", ".crdownload", ".inprogress", "~"];

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    modified_ns: u64,
}

pub struct Found {
    /// Within the source's folder. The position knows a file by this.
    pub name: String,
    /// As the pipeline file would spell it.
    pub label: Arc<str>,
    pub path: PathBuf,
    pub stamp: Stamp,
}

pub struct Location {
    /// As written.
    written: String,
    /// What comes before the first part with a wildcard, as written and as a path.
    prefix: String,
    root: PathBuf,
    glob: Option<GlobMatcher>,
    depth: usize,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

impl Location {
    pub fn new(base: &Path, written: &str) -> Result<Self> {
        let wildcard = written.find(['*', '?', '[', '{']).filter(|_| !base.join(written).exists());
        let (prefix, pattern) = wildcard
            .map_or((written, ""), |at| written.split_at(written[..at].rfind('/').map_or(0, |slash| slash + 1)));
        let compile =
            || GlobBuilder::new(pattern).literal_separator(true).build().map_err(|e| Error::Usage(e.to_string()));
        let glob = wildcard.map(|_| compile()).transpose()?.map(|glob| glob.compile_matcher());
        let depth = if glob.is_some() && !pattern.contains("**") { pattern.matches('/').count() } else { MAX_DEPTH };
        Ok(Self {
            written: written.into(),
            prefix: prefix.trim_end_matches('/').into(),
            root: base.join(".").join(prefix),
            glob,
            depth,
        })
    }

    /// In name order.
    pub fn list(&self) -> Result<Vec<Found>> {
        let root = fs::metadata(&self.root).map_err(|e| {
            Error::Input(format!("cannot read {}: {e}; check the source's `path`", self.root.display()))
        })?;
        let mut found = Vec::new();
        if root.is_dir() {
            self.walk(&self.root, "", 0, &mut found)?;
        } else {
            let name = self.root.file_name().unwrap_or_default().to_string_lossy().into_owned();
            found.push(Found {
                name,
                label: self.written.as_str().into(),
                path: self.root.clone(),
                stamp: stamp(&root),
            });
        }
        found.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(found)
    }

    fn walk(&self, folder: &Path, within: &str, depth: usize, found: &mut Vec<Found>) -> Result<()> {
        let failed = |error| Error::storage("list", folder.display(), error);
        let entries = match fs::read_dir(folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            entries => entries.map_err(failed)?,
        };
        for entry in entries {
            let path = entry.map_err(failed)?.path();
            let own_name = path.file_name().unwrap_or_default().to_string_lossy();
            if own_name.starts_with(['.', '_']) || UNFINISHED_ENDINGS.iter().any(|ending| own_name.ends_with(ending)) {
                continue;
            }
            let name = join(within, &own_name);
            match fs::metadata(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(Error::storage("read", path.display(), error)),
                // A table's files are not records to load.
                Ok(metadata) if metadata.is_dir() && depth < self.depth && !path.join(".hoodie").exists() => {
                    self.walk(&path, &name, depth + 1, found)?
                }
                Ok(metadata) if metadata.is_file() && self.glob.as_ref().is_none_or(|glob| glob.is_match(&name)) => {
                    found.push(Found { label: join(&self.prefix, &name).into(), name, stamp: stamp(&metadata), path });
                }
                Ok(_) => {}
            }
        }
        Ok(())
    }
}

fn stamp(metadata: &Metadata) -> Stamp {
    let modified = metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Stamp { size: metadata.len(), modified_ns: modified.unwrap_or_default().as_nanos() as u64 }
}
