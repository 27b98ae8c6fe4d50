//! Storage as another process of a cluster names it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::OnceLock;

use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Storage, Stores, join};
use crate::base::error::{Error, Result};

const PROBES: &str = ".hoodie/.aux/lakerace/probes";

struct Host {
    stores: Stores,
    is_in_touch: fn() -> bool,
    /// By root, so that whatever writes a spill and whatever reads it have one store.
    opened: Mutex<HashMap<String, Storage>>,
}

static HOST: OnceLock<Host> = OnceLock::new();

impl Stores {
    /// Lets this process write to the tables whose locks others hold, for as long as it `is_in_touch` with them.
    pub fn open_for_remote_workers(&self, is_in_touch: fn() -> bool) {
        HOST.get_or_init(|| Host { stores: self.clone(), is_in_touch, opened: Mutex::default() });
    }
}

/// Fails with [`Error::Deposed`] unless this process is in touch with those that hold the tables' locks.
pub(super) fn check_in_touch() -> Result<()> {
    match HOST.get().is_some_and(|host| (host.is_in_touch)()) {
        true => Ok(()),
        false => Err(Error::Deposed("this process was paused, and the one that held the table has ended".into())),
    }
}

impl Serialize for Storage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.root.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Storage {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (root, host) = (
            String::deserialize(deserializer)?,
            HOST.get().ok_or_else(|| serde::de::Error::custom("there is no cluster"))?,
        );
        let opened = &mut *host.opened.lock();
        if let Some(known) = opened.get(&root) {
            return Ok(known.clone());
        }
        let storage = host.stores.at(Path::new(""), &root).map_err(serde::de::Error::custom)?;
        Ok(opened.entry(root).or_insert(Self { is_remote_worker: true, ..storage }).clone())
    }
}

/// An empty file with a random name, which a leader leaves in each table. One path may be another disk, and one URL
/// another store, on each machine: a process that does not find the file must not write to the table.
#[derive(Default, Serialize, Deserialize)]
pub struct StorageProbe {
    path: String,
    tables: Vec<Storage>,
}

impl StorageProbe {
    /// The caller holds the tables' locks.
    pub fn leave(tables: Vec<Storage>) -> Result<Self> {
        let path = join(PROBES, &uuid::Uuid::new_v4().to_string());
        for table in &tables {
            for earlier in table.list(PROBES)? {
                table.delete(&join(PROBES, &earlier.name))?;
            }
            table.touch(&path)?;
        }
        Ok(Self { path, tables })
    }

    /// Fails unless this process sees the storage that the leader sees.
    pub fn find(&self) -> Result<()> {
        for table in &self.tables {
            if table.get_if_exists(&self.path)?.is_none() {
                return Err(Error::Usage(format!(
                    "{} is not the same storage here as in the process that leads it; give all processes one object \
                     store, or one folder that they share",
                    table.root()
                )));
            }
        }
        Ok(())
    }
}
