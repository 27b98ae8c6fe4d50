//! A run: sorted entries that never change. Its bytes are in memory, in the cache or in the lake, or in several.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::entries::HashRange;
use super::format::{Directory, Output, RunId, RunWriter, SegmentIndex, WrittenRun, checked};
use super::memory::{Holder, Holding};
use super::store::{Content, RunStore};
use crate::base::error::{Error, Result};
use crate::storage::OpenFile;

/// So much of a run is copied at a time.
const COPIED_BYTES: u64 = 4 << 20;

/// What a manifest tells of a run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RunInfo {
    pub id: RunId,
    pub bytes: u64,
    pub entries: u64,
    directory_start: u64,
    /// Those of the worker that wrote it.
    hashes: HashRange,
}

/// A [`RunSlice`], as a manifest names it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RunPart {
    pub run: RunInfo,
    pub(super) hashes: HashRange,
    newest: i64,
}

/// The entries of a run within a range of hashes.
#[derive(Clone)]
pub struct RunSlice {
    pub(super) run: Arc<Run>,
    pub(super) hashes: HashRange,
    /// The greatest [event time](super::StateTable::event_time) that any of them was added at.
    pub(super) newest: i64,
}

impl RunSlice {
    /// About how many bytes of the run are its own.
    pub fn bytes(&self) -> u64 {
        (self.run.info.bytes as f64 * self.hashes.width() / self.run.info.hashes.width()) as u64
    }

    /// How many entries the whole run has.
    pub fn entries(&self) -> u64 {
        self.run.info.entries
    }

    /// Makes the run durable in the lake. From now on, only the [snapshots](super::Snapshots) delete it there.
    pub fn publish(&self) -> Result<RunPart> {
        let run = &self.run;
        let _writing = run.writing.lock();
        if !run.places.read().is_in_lake {
            run.store.write_to_lake(run.info.id, &mut |output| run.copy_to(output))?;
            run.change_places(|places| places.is_in_lake = true);
        }
        run.is_published.store(true, Ordering::Relaxed);
        Ok(RunPart { run: run.info, hashes: self.hashes, newest: self.newest })
    }
}

#[derive(Default)]
struct Places {
    memory: Option<InMemory>,
    cache: Option<OpenFile>,
    is_in_lake: bool,
}

impl Places {
    fn is_in_file(&self) -> bool {
        self.cache.is_some() || self.is_in_lake
    }
}

struct InMemory {
    /// Each segment, and then the directory. They are apart, as a cursor keeps alive what it is in.
    parts: Vec<Bytes>,
    /// Where each of them begins.
    starts: Vec<u64>,
    indexes: Vec<Arc<SegmentIndex>>,
    _holding: Holding,
}

impl InMemory {
    /// These bytes, as far as one part has them.
    fn read(&self, start: u64, end: u64) -> Bytes {
        let number = self.starts.partition_point(|other| *other <= start) - 1;
        let (part, offset) = (&self.parts[number], self.starts[number]);
        part.slice((start - offset) as usize..part.len().min((end - offset) as usize))
    }
}

/// Dropping it deletes the files that no snapshot needs.
pub struct Run {
    pub(super) info: RunInfo,
    pub(super) store: Arc<RunStore>,
    directory: OnceLock<Directory>,
    places: RwLock<Places>,
    in_lake: OnceLock<OpenFile>,
    /// Held while it is written to another place.
    writing: Mutex<()>,
    pub(super) is_published: AtomicBool,
    /// A merge has taken its place.
    pub(super) is_replaced: AtomicBool,
}

/// Pushes the entries of a run. It may be called again, for another place.
pub type Fill<'a> = &'a mut dyn FnMut(&mut RunWriter) -> Result<()>;

impl RunStore {
    /// Makes a run of entries within `hashes`: `in_memory`, or else in a file. `None` if it would be empty.
    pub fn write(self: &Arc<Self>, hashes: HashRange, in_memory: bool, fill: Fill) -> Result<Option<RunSlice>> {
        let (id, mut written) = (uuid::Uuid::new_v4().as_u128(), WrittenRun::default());
        let mut content = |output: Output| {
            let mut writer = RunWriter::new(id, output);
            fill(&mut writer)?;
            written = writer.finish()?;
            Ok(())
        };
        let mut parts = Vec::new();
        let places = if in_memory {
            content(&mut |part| {
                parts.push(Bytes::copy_from_slice(part));
                Ok(())
            })?;
            Places::default()
        } else {
            self.write_file(id, &mut content)?
        };
        let WrittenRun { directory, directory_start, bytes: size, entries } = written;
        let run = Run::new(self, RunInfo { id, bytes: size, entries, directory_start, hashes }, places);
        let directory = run.directory.get_or_init(|| directory);
        if in_memory {
            run.keep_in_memory(parts, directory);
        }
        Ok((entries > 0).then_some(RunSlice { run, hashes, newest: i64::MAX }))
    }

    fn write_file(&self, id: RunId, content: Content) -> Result<Places> {
        let cache = if self.has_cache() { self.write_to_cache(id, content)? } else { None };
        if cache.is_none() {
            self.write_to_lake(id, content)?;
        }
        Ok(Places { memory: None, is_in_lake: cache.is_none(), cache })
    }

    /// What a snapshot's run has within `hashes`. Nothing is read yet.
    pub(super) fn restore(self: &Arc<Self>, part: &RunPart, hashes: HashRange) -> Option<RunSlice> {
        let hashes = part.hashes.intersect(hashes)?;
        let mut restored = self.restored.lock();
        let run = restored.get(&part.run.id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let run = Run::new(self, part.run, Places { is_in_lake: true, ..Places::default() });
            run.is_published.store(true, Ordering::Relaxed);
            run
        });
        restored.insert(part.run.id, Arc::downgrade(&run));
        Some(RunSlice { run, hashes, newest: part.newest })
    }
}

impl Run {
    fn new(store: &Arc<RunStore>, info: RunInfo, places: Places) -> Arc<Self> {
        let run = Self {
            info,
            store: store.clone(),
            directory: OnceLock::new(),
            places: RwLock::default(),
            in_lake: OnceLock::new(),
            writing: Mutex::default(),
            is_published: AtomicBool::new(false),
            is_replaced: AtomicBool::new(false),
        };
        run.change_places(|own| *own = places);
        Arc::new(run)
    }

    fn change_places(&self, change: impl FnOnce(&mut Places)) {
        let places = &mut *self.places.write();
        let in_files = |places: &Places| if places.is_in_file() { self.info.bytes } else { 0 };
        let before = in_files(places);
        change(places);
        self.store.stats.file_bytes.fetch_add(in_files(places).wrapping_sub(before), Ordering::Relaxed);
    }

    fn keep_in_memory(self: &Arc<Self>, parts: Vec<Bytes>, directory: &Directory) {
        let starts: Vec<_> = std::iter::once(0).chain(directory.indexes.iter().map(|[_, end]| *end)).collect();
        let parse = |(number, [start, _]): (usize, &[u64; 2])| {
            Arc::new(SegmentIndex::parse(&parts[number][(start - starts[number]) as usize..], directory, number))
        };
        let indexes: Vec<_> = directory.indexes.iter().enumerate().map(parse).collect();
        let holding = Holding::new(&self.store, Arc::downgrade(self) as Weak<Self>);
        self.change_places(|places| {
            holding.resize(self.info.bytes as usize + indexes.iter().map(|index| index.bytes()).sum::<usize>());
            places.memory = Some(InMemory { parts, starts, indexes, _holding: holding });
        });
    }

    pub(super) fn is_in_memory(&self) -> bool {
        self.places.read().memory.is_some()
    }

    /// Reads the blocks of one segment between `bounds`, and says whether that took a file.
    pub(super) fn read(&self, bounds: &[u64]) -> Result<(Bytes, bool)> {
        let (start, end) = (bounds[0], bounds[bounds.len() - 1]);
        self.read_where(start, end, |bytes| {
            let block = |pair: &[u64]| &bytes[(pair[0] - start) as usize..(pair[1] - start) as usize];
            bounds.windows(2).all(|pair| checked(block(pair), self.info.id, pair[0]).is_some())
        })
    }

    /// For lookups: gives `each` the place and the bytes of these sorted blocks or indexes, in any order.
    pub(super) fn read_scattered(&self, parts: &[Range<u64>], mut each: impl FnMut(usize, Bytes)) -> Result<()> {
        let mut is_read = vec![false; parts.len()];
        if !parts.is_empty() && !self.is_in_memory() {
            self.store.stats.misses.fetch_add(parts.len() as u64, Ordering::Relaxed);
            let cache = self.places.read().cache.clone();
            let take = |at: usize, bytes: Bytes| {
                if checked(&bytes, self.info.id, parts[at].start).is_some() {
                    is_read[at] = true;
                    each(at, bytes);
                }
            };
            // What fails here is read again below, which knows what to make of the error.
            if let Ok(file) = cache.as_ref().map_or_else(|| self.open_in_lake(), Ok) {
                _ = file.read_scattered(parts, take);
            }
        }
        for (at, part) in parts.iter().enumerate().filter(|(at, _)| !is_read[*at]) {
            each(at, self.read(&[part.start, part.end])?.0);
        }
        Ok(())
    }

    /// A cached file that fails is given up for the one in the lake.
    fn read_where(&self, start: u64, end: u64, is_sound: impl Fn(&[u8]) -> bool) -> Result<(Bytes, bool)> {
        let (cache, is_in_lake) = match &*self.places.read() {
            Places { memory: Some(memory), .. } => return Ok((memory.read(start, end), false)),
            places => (places.cache.clone(), places.is_in_lake),
        };
        let read = |file: &OpenFile| match file.read_uncached(start..end)? {
            bytes if is_sound(&bytes) => Ok((bytes, true)),
            _ => Err(Error::damaged(file.path(), "a checksum is wrong")),
        };
        match cache.as_ref().map(read) {
            Some(Ok(read)) => return Ok(read),
            Some(Err(error)) if !is_in_lake => return Err(self.lost(error)),
            Some(Err(_)) => self.leave_cache(),
            None => {}
        }
        self.open_in_lake().and_then(read).map_err(|error| {
            let is_cut =
                matches!(&error, Error::Storage { source, .. } if source.kind() == std::io::ErrorKind::UnexpectedEof);
            if is_cut || error.is_not_found() || matches!(error, Error::Damaged { .. }) {
                self.lost(error)
            } else {
                error
            }
        })
    }

    fn lost(&self, error: Error) -> Error {
        match error {
            // A later snapshot may have let it go.
            _ if self.is_replaced.load(Ordering::Relaxed) => {
                Error::Changed(format!("its state has lost a run: {error}"))
            }
            Error::Damaged { path, reason } => self.store.lost(format_args!("{path} is damaged: {reason}")),
            other => self.store.lost(other),
        }
    }

    fn open_in_lake(&self) -> Result<&OpenFile> {
        if let Some(file) = self.in_lake.get() {
            return Ok(file);
        }
        let table = self.store.table.as_ref().ok_or_else(|| Error::internal("a run is nowhere"))?;
        let file = table.open_sized(&self.store.path_of(self.info.id), self.info.bytes)?;
        Ok(self.in_lake.get_or_init(|| file))
    }

    fn leave_cache(&self) {
        self.change_places(|places| places.cache = None);
        if let Some(path) = self.store.cached_path(self.info.id) {
            _ = std::fs::remove_file(path);
        }
    }

    /// Takes the file that an earlier job has left in the cache.
    fn find_in_cache(&self) {
        if let Some(Ok(file)) = self.store.cached_path(self.info.id).map(|path| OpenFile::local(&path))
            && file.size() == self.info.bytes
        {
            self.change_places(|places| places.cache = Some(file));
        }
    }

    #[inline]
    pub(super) fn directory(&self) -> Result<&Directory> {
        if let Some(directory) = self.directory.get() {
            return Ok(directory);
        }
        self.find_in_cache();
        let (bytes, _) = self.read(&[self.info.directory_start, self.info.bytes])?;
        Ok(self.directory.get_or_init(|| Directory::parse(&bytes)))
    }

    /// The index of a segment, if that takes no file.
    fn index_in_memory(&self, number: usize) -> Option<Arc<SegmentIndex>> {
        match &self.places.read().memory {
            Some(memory) => Some(memory.indexes[number].clone()),
            None => self.store.memory.indexes.get(&(self.info.id, number)),
        }
    }

    /// The index of a segment, for a scan that passes through it.
    pub(super) fn index(&self, number: usize) -> Result<Arc<SegmentIndex>> {
        if let Some(index) = self.index_in_memory(number) {
            return Ok(index);
        }
        let directory = self.directory()?;
        Ok(Arc::new(SegmentIndex::parse(&self.read(&directory.indexes[number])?.0, directory, number)))
    }

    /// The index of a segment, for lookups.
    pub(super) fn kept_index(&self, number: usize) -> Result<Arc<SegmentIndex>> {
        self.index_in_memory(number).map_or_else(|| Ok(self.indexes(&[number])?.remove(0)), Ok)
    }

    /// The indexes of these sorted segments, for lookups. Those that it has to read stay in memory.
    pub(super) fn indexes(&self, numbers: &[usize]) -> Result<Vec<Arc<SegmentIndex>>> {
        let (directory, memory) = (self.directory()?, &self.store.memory);
        let mut indexes: Vec<_> = numbers.iter().map(|number| self.index_in_memory(*number)).collect();
        let missing: Vec<_> = (0..numbers.len()).filter(|at| indexes[*at].is_none()).collect();
        let bounds = missing.iter().map(|at| directory.indexes[numbers[*at]]);
        self.read_scattered(&bounds.map(|[start, end]| start..end).collect::<Vec<_>>(), |at, bytes| {
            let number = numbers[missing[at]];
            let index = indexes[missing[at]].insert(Arc::new(SegmentIndex::parse(&bytes, directory, number)));
            memory.indexes.insert((self.info.id, number), index.clone());
        })?;
        if !missing.is_empty() {
            memory.weigh_indexes();
        }
        Ok(indexes.into_iter().flatten().collect())
    }

    /// Its checksums go with it, so what is damaged is found in the copy too.
    fn copy_to(&self, output: Output) -> Result<()> {
        let mut start = 0;
        while start < self.info.bytes {
            self.store.check()?;
            let (bytes, _) = self.read_where(start, self.info.bytes.min(start + COPIED_BYTES), |_| true)?;
            output(&bytes)?;
            start += bytes.len() as u64;
        }
        Ok(())
    }

    /// Brings a restored run into the cache, and into memory if there is room.
    pub(super) fn warm_up(self: &Arc<Self>) -> Result<()> {
        self.store.check()?;
        let Some(_writing) = self.writing.try_lock() else { return Ok(()) };
        if self.directory.get().is_none() {
            self.find_in_cache();
        }
        if self.store.has_cache() && self.places.read().cache.is_none() {
            let cache = self.store.write_to_cache(self.info.id, &mut |output| self.copy_to(output))?;
            self.change_places(|places| places.cache = cache);
        }
        let directory = self.directory()?;
        if self.is_in_memory() || !self.store.memory.has_room_for(2 * self.info.bytes) {
            return Ok(());
        }
        let mut parts = Vec::new();
        for (number, [_, end]) in directory.indexes.iter().enumerate() {
            self.store.check()?;
            let index = self.index(number)?;
            let bounds: Vec<_> = index.bounds(0, index.last_hashes.len()).chain([*end]).collect();
            parts.push(self.read(&bounds)?.0);
        }
        parts.push(self.read(&[self.info.directory_start, self.info.bytes])?.0);
        self.keep_in_memory(parts, directory);
        Ok(())
    }
}

impl Holder for Run {
    fn spill(&self) -> bool {
        // One that has a file does not wait for its copy to the lake.
        let has_file = self.places.read().is_in_file();
        let _writing = (!has_file).then(|| self.writing.lock());
        if self.places.read().is_in_file() {
            self.change_places(|places| places.memory = None);
            return true;
        }
        let written = self.store.write_file(self.info.id, &mut |output| self.copy_to(output));
        let moved = written.map(|written| self.change_places(|places| *places = written));
        moved.map_err(|error| self.store.fail(error)).is_ok()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let mut places = Places::default();
        self.change_places(|own| places = std::mem::take(own));
        if !places.is_in_file() {
            return;
        }
        let (id, store) = (self.info.id, self.store.clone());
        for number in 0..self.directory.get().map_or(0, |directory| directory.indexes.len()) {
            store.memory.indexes.remove(&(id, number));
        }
        store.memory.weigh_indexes();
        let is_published = *self.is_published.get_mut();
        let cached = store.cached_path(id).filter(|_| !is_published || *self.is_replaced.get_mut());
        let table = store.table.clone().filter(|_| places.is_in_lake && !is_published);
        // Closing a large file that is deleted takes time too. What stays goes when the table is next opened.
        let files = (places.cache, self.in_lake.take());
        self.store.memory.spawn(move || {
            _ = cached.map(std::fs::remove_file);
            _ = table.map(|table| table.take_back(&store.path_of(id)));
            drop(files);
        });
    }
}
