//! Which files a path, a folder or a glob stands for.

use std::fmt;
use std::fs::{self, Metadata};
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};
use crate::storage::{OpenFile, Storage, Stores, is_url, join, modified_ns};

/// Deeper folders can only come from links that form a loop.
const MAX_DEPTH: usize = 32;
const UNFINISHED_ENDINGS: [&str; 5] = [".tmp", ".part", ".crdownload", ".inprogress", "~"];

/// A file's size and time of modification, by which a change to it is noticed.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub modified_ns: u64,
}

/// A file as a listing has shown it.
pub struct Found {
    /// Within the source's folder. The position knows a file by this.
    pub name: String,
    /// As the pipeline file would spell it.
    pub label: Arc<str>,
    place: Place,
    pub stamp: Stamp,
}

#[derive(Clone)]
enum Place {
    Local(PathBuf),
    /// A bucket, and a key in it.
    Remote(Storage, String),
}

impl Found {
    /// Opens the file as it is now, which may differ from its stamp.
    pub fn open(&self) -> Result<OpenFile> {
        match &self.place {
            Place::Local(path) => OpenFile::local(path),
            Place::Remote(bucket, key) => bucket.open(key),
        }
    }

    /// Whether it is on a file system, and not in an object store.
    pub fn is_local(&self) -> bool {
        matches!(self.place, Place::Local(_))
    }

    /// A local file may have grown since it was listed.
    pub fn size_now(&self) -> u64 {
        let grown = if let Place::Local(path) = &self.place { fs::metadata(path).ok() } else { None };
        grown.map_or(self.stamp.size, |metadata| metadata.len())
    }

    /// That of a local file goes on as the file grows.
    pub fn stream_from(&self, offset: u64) -> Result<Box<dyn Read + Send>> {
        let Place::Local(path) = &self.place else { return Ok(Box::new(self.open()?.reader_at(offset))) };
        let open = || fs::File::open(path).and_then(|mut file| file.seek(SeekFrom::Start(offset)).map(|_| file));
        Ok(Box::new(open().map_err(|error| Error::storage("read", path.display(), error))?))
    }
}

/// A folder such as `_day=1` or `host=a.tmp` holds a column's value, whatever it begins or ends with.
fn is_passed_over(name: &str, is_folder: impl FnOnce() -> bool) -> bool {
    let is_marked = name.starts_with('_') || UNFINISHED_ENDINGS.iter().any(|ending| name.ends_with(ending));
    name.starts_with('.') || (is_marked && !(name.contains('=') && is_folder()))
}

/// A source's `path`: a file, a folder or a glob, on a file system or in an object store.
pub struct Location {
    /// As written.
    written: String,
    /// What comes before the first part with a wildcard, as written and as a path.
    prefix: String,
    root: Place,
    glob: Option<GlobMatcher>,
    depth: usize,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}

impl Location {
    /// A relative path is taken from `base`. One that exists as it is written is no glob.
    pub fn new(stores: &Stores, base: &Path, written: &str) -> Result<Self> {
        let wildcard = written.find(['*', '?', '[', '{']).filter(|_| !base.join(written).exists());
        let (prefix, pattern) = wildcard
            .map_or((written, ""), |at| written.split_at(written[..at].rfind('/').map_or(0, |slash| slash + 1)));
        let compile =
            || GlobBuilder::new(pattern).literal_separator(true).build().map_err(|e| Error::Usage(e.to_string()));
        let glob = wildcard.map(|_| compile()).transpose()?.map(|glob| glob.compile_matcher());
        let depth = if glob.is_some() && !pattern.contains("**") { pattern.matches('/').count() } else { MAX_DEPTH };
        let root = match is_url(written) {
            true => {
                let (bucket, key) =
                    prefix.split_at(prefix.match_indices('/').nth(2).map_or(prefix.len(), |(at, _)| at));
                Place::Remote(stores.at(base, bucket)?, key.trim_matches('/').into())
            }
            false => Place::Local(base.join(".").join(prefix)),
        };
        Ok(Self { written: written.into(), prefix: prefix.trim_end_matches('/').into(), root, glob, depth })
    }

    /// In name order.
    pub fn list(&self) -> Result<Vec<Found>> {
        let mut found = Vec::new();
        let alone = |name: &str, stamp| Found {
            name: name.to_owned(),
            label: self.written.as_str().into(),
            place: self.root.clone(),
            stamp,
        };
        match &self.root {
            Place::Local(path) => {
                let root = fs::metadata(path).map_err(|e| {
                    Error::Input(format!("cannot read {}: {e}; check the source's `path`", path.display()))
                })?;
                match root.is_dir() {
                    true => self.walk(path, "", 0, &mut found)?,
                    false => found.push(alone(&path.file_name().unwrap_or_default().to_string_lossy(), stamp(&root))),
                }
            }
            Place::Remote(bucket, key) => {
                self.walk_bucket(bucket, key, "", 0, &mut found)?;
                if found.is_empty() && self.glob.is_none() && !self.written.ends_with('/') {
                    let (folder, name) = key.rsplit_once('/').unwrap_or(("", key));
                    let file = bucket.list(folder)?.into_iter().find(|entry| entry.name == name && !entry.is_folder);
                    found.extend(
                        file.map(|entry| alone(name, Stamp { size: entry.size, modified_ns: entry.modified_ns })),
                    );
                }
            }
        }
        found.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(found)
    }

    /// The file that a listing has shown under this name. Its stamp is not known.
    pub fn find(&self, name: &str) -> Found {
        let is_alone = match &self.root {
            Place::Local(path) => !path.is_dir(),
            Place::Remote(_, key) => self.glob.is_none() && key.rsplit('/').next() == Some(name),
        };
        let (label, place) = match &self.root {
            _ if is_alone => (self.written.clone(), self.root.clone()),
            Place::Local(folder) => (join(&self.prefix, name), Place::Local(folder.join(name))),
            Place::Remote(bucket, key) => (join(&self.prefix, name), Place::Remote(bucket.clone(), join(key, name))),
        };
        Found { name: name.to_owned(), label: label.into(), place, stamp: Stamp { size: 0, modified_ns: 0 } }
    }

    fn wants(&self, name: &str) -> bool {
        self.glob.as_ref().is_none_or(|glob| glob.is_match(name))
    }

    fn walk_bucket(
        &self,
        bucket: &Storage,
        root: &str,
        within: &str,
        depth: usize,
        found: &mut Vec<Found>,
    ) -> Result<()> {
        let entries = bucket.list(&join(root, within))?;
        if depth > 0 && entries.iter().any(|entry| entry.name == ".hoodie") {
            return Ok(());
        }
        for entry in entries.into_iter().filter(|entry| !is_passed_over(&entry.name, || entry.is_folder)) {
            let (name, stamp) = (join(within, &entry.name), Stamp { size: entry.size, modified_ns: entry.modified_ns });
            if entry.is_folder && depth < self.depth {
                self.walk_bucket(bucket, root, &name, depth + 1, found)?;
            } else if !entry.is_folder && self.wants(&name) {
                let place = Place::Remote(bucket.clone(), join(root, &name));
                found.push(Found { label: join(&self.prefix, &name).into(), name, place, stamp });
            }
        }
        Ok(())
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
            if is_passed_over(&own_name, || path.is_dir()) {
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
                Ok(metadata) if metadata.is_file() && self.wants(&name) => {
                    found.push(Found {
                        label: join(&self.prefix, &name).into(),
                        name,
                        stamp: stamp(&metadata),
                        place: Place::Local(path),
                    });
                }
                Ok(_) => {}
            }
        }
        Ok(())
    }
}

fn stamp(metadata: &Metadata) -> Stamp {
    Stamp { size: metadata.len(), modified_ns: modified_ns(metadata) }
}
