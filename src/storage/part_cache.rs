//! Parts of files that are used one after the other, and that would not fit in memory together.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::{Object, OpenFile, Storage};

/// The path of a file, and the bytes of it that a part has.
type Place = (Arc<str>, Range<u64>);

/// Holds the part that was used last. Any other is read again, whole.
#[derive(Clone, Default)]
pub struct PartCache(Arc<Mutex<Option<(Place, Bytes)>>>);

struct Part {
    storage: Storage,
    place: Place,
    cache: PartCache,
}

impl PartCache {
    /// These bytes of a file, as a file of their own. It holds nothing open.
    pub fn part(&self, storage: &Storage, path: &Arc<str>, range: Range<u64>) -> OpenFile {
        let part = Part { storage: storage.clone(), place: (path.clone(), range), cache: self.clone() };
        OpenFile { object: Arc::new(part), path: storage.full_path(path).into() }
    }
}

impl Object for Part {
    fn size(&self) -> u64 {
        self.place.1.end - self.place.1.start
    }

    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        let cached = &mut *self.cache.0.lock();
        if let Some((_, bytes)) = cached.as_ref().filter(|(place, _)| *place == self.place) {
            return bytes.read(range);
        }
        *cached = None;
        let ((path, whole), mut bytes) = (&self.place, Bytes::new());
        self.storage.store.open(path)?.read_scattered(std::slice::from_ref(whole), &mut |_, read| bytes = read)?;
        cached.insert((self.place.clone(), bytes)).1.read(range)
    }
}
