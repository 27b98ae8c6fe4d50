//! A folder that is often looked into, and nearly always empty.
//!
//! A listing costs an object store over ten times what a read does. So there, a file beside the folder says when
//! it is worth listing.

use super::Storage;
use crate::base::error::Result;

/// A folder in which any process can leave files for another to take.
pub struct Inbox<'a> {
    pub storage: &'a Storage,
    pub folder: String,
    /// That of the files which count.
    pub ending: &'static str,
}

impl Inbox<'_> {
    /// The path of the file with this name, relative to the storage.
    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}{}", self.folder, self.ending)
    }

    fn flag(&self) -> Option<String> {
        self.storage.is_remote().then(|| format!("{}.waiting", self.folder))
    }

    /// Leaves a file, in the place of any of the same name. It needs no lock.
    pub fn put(&self, name: &str, content: &[u8]) -> Result<()> {
        self.storage.put_unlocked(&self.path(name), content)?;
        self.flag().map_or(Ok(()), |flag| self.storage.put_unlocked(&flag, &[]))
    }

    fn list(&self) -> Result<Vec<String>> {
        let entries = self.storage.list(&self.folder)?;
        Ok(entries.iter().filter_map(|entry| entry.name.strip_suffix(self.ending)).map(str::to_owned).collect())
    }

    /// The names of the files that wait, without their ending.
    pub fn names(&self) -> Result<Vec<String>> {
        match self.flag() {
            Some(flag) if self.storage.get_if_exists(&flag)?.is_none() => Ok(Vec::new()),
            _ => self.list(),
        }
    }

    /// Deletes a file that has been dealt with. A missing one is no error.
    pub fn remove(&self, name: &str) -> Result<()> {
        self.storage.delete(&self.path(name))?;
        let Some(flag) = self.flag() else { return Ok(()) };
        // In this order, so that a file which comes meanwhile keeps its flag.
        self.storage.delete(&flag)?;
        if self.list()?.is_empty() { Ok(()) } else { self.storage.put_unlocked(&flag, &[]) }
    }
}
