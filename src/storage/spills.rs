//! The spills of a table on a server, which stay on this machine.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use parking_lot::Mutex;

use super::local::LocalFile;
use super::{Object, Upload};

/// By their paths in the table. Each is a file without a name, which goes with the process.
#[derive(Clone, Default)]
pub struct Spills(Arc<Mutex<HashMap<String, Arc<dyn Object>>>>);

impl Spills {
    /// It can be opened once it is finished.
    pub fn create(&self, path: &str) -> io::Result<Box<dyn Upload>> {
        Ok(Box::new(Spill { file: BufWriter::new(tempfile::tempfile()?), path: path.to_owned(), spills: self.clone() }))
    }

    /// `None` if no spill has this path.
    pub fn open(&self, path: &str) -> Option<Arc<dyn Object>> {
        self.0.lock().get(path).cloned()
    }

    /// Says whether the path was a spill's.
    pub fn delete(&self, path: &str) -> bool {
        self.0.lock().remove(path).is_some()
    }
}

struct Spill {
    file: BufWriter<File>,
    path: String,
    spills: Spills,
}

impl Write for Spill {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Upload for Spill {
    fn finish(self: Box<Self>) -> io::Result<()> {
        self.spills.0.lock().insert(self.path, LocalFile::of(self.file.into_inner()?)?);
        Ok(())
    }
}
