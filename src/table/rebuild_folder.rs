//! The folder within a table in which that is built anew, and the swap by which the new table takes its place.
//!
//! Invariant: once a swap is recorded, each opening repeats it until it is done. No reader finds a mix of both tables:
//! between the old one and the new one there is a moment without `hoodie.properties`.

use crate::base::error::Result;
use crate::hudi::AUX;
use crate::hudi::config::{self, Layout};
use crate::hudi::file_name::FileName;
use crate::hudi::progress::{read_json, to_json};
use crate::hudi::table::Table;
use crate::hudi::time::InstantTime;
use crate::hudi::view::PARTITION_METADATA;
use crate::storage::{SCRATCH, Storage, WRITER_LOCK, join};

const REQUEST: &str = "request.json";
const SWAP: &str = "swap";
const TABLE: &str = "table";
const HOODIE: &str = ".hoodie";
/// What stays of the old table's own folder, beside this one: what concerns its readers and its writer.
const STAYING: [&str; 6] = ["iceberg", "lock", "lock.d", "readers", "requests", "requests.waiting"];

fn path(name: &str) -> String {
    format!("{AUX}/rebuild/{name}")
}

/// As one listing has found it.
pub struct RebuildFolder {
    table: Storage,
    is_requested: bool,
    /// It has a new table, whole or not.
    pub has_table: bool,
    /// That is taking the old one's place.
    pub is_swapping: bool,
}

/// The paths of all files under `folder`, from there, without those in the folders named `skipped`.
fn files_under(storage: &Storage, folder: &str, skipped: &str) -> Result<Vec<String>> {
    let (mut files, mut folders) = (Vec::new(), vec![String::new()]);
    while let Some(inner) = folders.pop() {
        for entry in storage.list(&join(folder, &inner))? {
            match entry.is_folder {
                true if entry.name == skipped => {}
                true => folders.push(join(&inner, &entry.name)),
                false => files.push(join(&inner, &entry.name)),
            }
        }
    }
    Ok(files)
}

fn name_of(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

impl RebuildFolder {
    /// That of the table in this storage.
    pub fn of(table: &Storage) -> Result<Self> {
        let entries = table.list(&format!("{AUX}/rebuild"))?;
        let has = |name: &str| entries.iter().any(|entry| entry.name == name);
        Ok(Self { table: table.clone(), is_requested: has(REQUEST), has_table: has(TABLE), is_swapping: has(SWAP) })
    }

    /// Where the new table is.
    pub fn new_table(&self) -> Storage {
        self.table.within(&path(TABLE))
    }

    /// The layout that a user has asked for.
    pub fn request(&self) -> Result<Option<Layout>> {
        if self.is_requested { read_json(&self.table, &path(REQUEST)) } else { Ok(None) }
    }

    /// Lets a job build the table anew in this layout. It takes no lock.
    pub fn ask_for(&self, layout: &Layout) -> Result<()> {
        self.table.put_unlocked(&path(REQUEST), &to_json(layout)?)
    }

    /// Removes the request.
    pub fn withdraw(&self) -> Result<()> {
        self.table.delete(&path(REQUEST))
    }

    /// Deletes the new table. The old one's lock is held.
    pub fn discard(&mut self) -> Result<()> {
        if std::mem::take(&mut self.has_table) {
            self.table.delete(&join(&path(TABLE), config::PATH))?;
            self.table.delete_folder(&path(TABLE))?;
        }
        Ok(())
    }

    /// Lets the new table, which is closed and whole, take the place of the old one, whose lock is held.
    pub fn swap(&mut self) -> Result<()> {
        let config = Table::open(&self.new_table())?.config;
        self.is_swapping = true;
        let (table, new) = (&self.table, path(TABLE));
        table.put(&path(SWAP), &[])?;
        let files = files_under(table, &new, HOODIE)?;
        let (markers, data): (Vec<_>, Vec<_>) = files.iter().partition(|file| name_of(file) == PARTITION_METADATA);
        // The old timeline lacks their instants, so they do not count yet.
        data.iter().try_for_each(|file| table.copy(&join(&new, file), file))?;

        table.delete(config::PATH)?;
        self.delete_old_table(config.rebuilt_after().unwrap_or(InstantTime::MIN), &files)?;
        markers.iter().try_for_each(|file| table.copy(&join(&new, file), file))?;
        let own = files_under(table, &join(&new, HOODIE), ".temp")?.into_iter().map(|file| join(HOODIE, &file));
        for file in own.filter(|file| file != config::PATH && !file.starts_with(WRITER_LOCK)) {
            table.copy(&join(&new, &file), &file)?;
        }
        super::writer::create_folders(table, &config)?;
        table.publish(config::PATH, &table.get(&join(&new, config::PATH))?)?;

        self.withdraw()?;
        table.delete(&path(SWAP))?;
        self.is_swapping = false;
        self.discard()
    }

    /// Its data files are those up to the time `last`. `new_files` are in place, or will be.
    fn delete_old_table(&self, last: InstantTime, new_files: &[String]) -> Result<()> {
        let table = &self.table;
        for entry in table.list("")?.into_iter().filter(|entry| entry.is_folder && entry.name != HOODIE) {
            if !new_files.iter().any(|file| file.split('/').next() == Some(&entry.name)) {
                table.delete_folder(&entry.name)?;
            }
        }
        for file in files_under(table, "", HOODIE)? {
            if FileName::parse(name_of(&file)).is_none_or(|name| name.instant <= last) {
                table.delete(&file)?;
            }
        }
        let is_staying = |path: &str| {
            AUX.starts_with(path)
                || SCRATCH.starts_with(path)
                || path
                    .strip_prefix(&format!("{AUX}/"))
                    .is_some_and(|name| name == "rebuild" || STAYING.contains(&name))
        };
        for folder in [HOODIE, AUX] {
            for entry in table.list(folder)? {
                match join(folder, &entry.name) {
                    path if is_staying(&path) => {}
                    path if entry.is_folder => table.delete_folder(&path)?,
                    path => table.delete(&path)?,
                }
            }
        }
        Ok(())
    }

    /// Gives the new table the deletes that the old one remembers.
    pub fn copy_tombstones(&self) -> Result<()> {
        let folder = format!("{AUX}/deletes");
        let files = files_under(&self.table, &folder, "")?.into_iter().map(|name| join(&folder, &name));
        files.into_iter().try_for_each(|file| self.table.copy(&file, &join(&path(TABLE), &file)))
    }
}
