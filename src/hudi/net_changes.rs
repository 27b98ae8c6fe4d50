//! Reduces the deletes and upserts of consecutive commits to the last change of each key.

use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use super::changes::CommitChanges;
use super::keygen::KeyHash;
use super::scan::in_parallel;
use super::schema::{PARTITION_PATH, RECORD_KEY};
use super::{Batches, Stream, lazily};
use crate::base::change::Op;
use crate::base::error::Result;

/// So many deletes of one commit wait in memory while its upserts pass.
const HELD_DELETES: usize = if cfg!(test) { 2 } else { 200_000 };

/// Remembers the number that each key first came with.
pub trait SeenKeys: Send + 'static {
    /// Those of these keys. A key that has none yet gets `number` from now on, if that is given.
    fn first_numbers(&mut self, keys: &[KeyHash], number: Option<u32>) -> Result<Vec<Option<u32>>>;
}

/// [`SeenKeys`] that never spill.
#[derive(Default)]
pub struct KeysInMemory(HashMap<KeyHash, u32>);

impl SeenKeys for KeysInMemory {
    fn first_numbers(&mut self, keys: &[KeyHash], number: Option<u32>) -> Result<Vec<Option<u32>>> {
        let known = keys.iter().map(|key| self.0.get(key).copied()).collect();
        if let Some(number) = number {
            for key in keys {
                self.0.entry(*key).or_insert(number);
            }
        }
        Ok(known)
    }
}

/// Some changes of one commit.
struct Changes {
    op: Op,
    rows: RecordBatch,
    /// The commit's deletes still include the keys that it has written elsewhere.
    has_moves: bool,
}

/// `commits` are given oldest first. With `by_partition`, a key is unique only in its partition.
pub(super) fn net_changes(
    commits: Vec<CommitChanges>,
    by_partition: bool,
    mut seen: impl SeenKeys,
) -> impl Iterator<Item = Result<(Op, RecordBatch)>> + Send {
    let oldest = commits.len().saturating_sub(1);
    let newest_first = commits.into_iter().rev().enumerate();
    let of_commit = move |commit| if by_partition { deletes_first(commit) } else { lazily(|| upserts_first(commit)) };
    let all = newest_first.flat_map(move |(age, commit)| of_commit(commit).map(move |changes| (age, changes)));
    // Changes share a number if all of them count, as do a delete and an upsert of one commit in one partition.
    let (mut number, mut last_age) = (0, 0);
    all.map(move |(age, changes)| {
        let Changes { op, rows, has_moves } = changes?;
        number += u32::from(age != last_age || (op == Op::Delete && !by_partition));
        last_age = age;
        if oldest == 0 && !has_moves {
            return Ok((op, rows));
        }
        let remembered = (age < oldest || has_moves).then_some(number);
        let firsts = seen.first_numbers(&hashes(&rows, by_partition), remembered)?;
        Ok((op, keep_rows(&rows, |_, row| firsts[row].is_none_or(|first| first == number))?))
    })
}

fn hashes(rows: &RecordBatch, by_partition: bool) -> Vec<KeyHash> {
    let (keys, partitions) = (rows[RECORD_KEY].as_string::<i32>(), rows[PARTITION_PATH].as_string::<i32>());
    let in_partition = |row| KeyHash::of(&format!("{}\0{}", partitions.value(row), keys.value(row)));
    if by_partition { (0..keys.len()).map(in_partition).collect() } else { KeyHash::of_all(keys) }
}

fn tagged(op: Op, has_moves: bool, rows: Batches) -> impl Iterator<Item = Result<Changes>> + Send {
    rows.map(move |rows| Ok(Changes { op, rows: rows?, has_moves }))
}

fn deletes_first(CommitChanges { deletes, upserts, .. }: CommitChanges) -> Stream<Changes> {
    let [deletes, upserts] = [deletes, upserts].map(|streams| lazily(|| Ok(in_parallel(streams))));
    Box::new(tagged(Op::Delete, false, deletes).chain(tagged(Op::Upsert, false, upserts)))
}

/// Drops the deletes of keys that were written elsewhere, unless the deletes are too many to hold.
fn upserts_first(CommitChanges { deletes, upserts, .. }: CommitChanges) -> Result<Stream<Changes>> {
    let (mut unread, mut held, mut count) = (in_parallel(deletes), Vec::new(), 0);
    while let Some(rows) = unread.next().transpose()? {
        count += rows.num_rows();
        held.push(rows);
        if count > HELD_DELETES {
            let deletes = Box::new(held.into_iter().map(Ok).chain(unread));
            return Ok(Box::new(tagged(Op::Upsert, true, in_parallel(upserts)).chain(tagged(
                Op::Delete,
                true,
                deletes,
            ))));
        }
    }
    let gone = Arc::new(Mutex::new(key_set(held.iter().cloned().map(Ok))?));
    let still_gone = gone.clone();
    let upserts = in_parallel(upserts).inspect(move |rows| {
        let mut gone = gone.lock();
        if let (Ok(rows), false) = (rows, gone.is_empty()) {
            KeyHash::of_all(rows[RECORD_KEY].as_string()).iter().for_each(|key| _ = gone.remove(key));
        }
    });
    let deletes = held.into_iter().map(move |rows| {
        let mut gone = still_gone.lock();
        keep_rows(&rows, |key, _| gone.remove(&KeyHash::of(key)))
    });
    Ok(Box::new(tagged(Op::Upsert, false, Box::new(upserts)).chain(tagged(Op::Delete, false, Box::new(deletes)))))
}

/// The hashes of these rows' record keys.
pub(super) fn key_set(batches: impl Iterator<Item = Result<RecordBatch>>) -> Result<HashSet<KeyHash>> {
    let mut keys = HashSet::default();
    for batch in batches {
        keys.extend(KeyHash::of_all(batch?[RECORD_KEY].as_string()));
    }
    Ok(keys)
}

/// `keep` gets each row's record key and index.
pub(super) fn keep_rows(rows: &RecordBatch, mut keep: impl FnMut(&str, usize) -> bool) -> Result<RecordBatch> {
    let keys = rows[RECORD_KEY].as_string::<i32>();
    let mask: Vec<_> = (0..keys.len()).map(|row| keep(keys.value(row), row)).collect();
    Ok(filter_record_batch(rows, &BooleanArray::from(mask))?)
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, StringArray};

    use super::*;

    /// Each text has the keys of one file group, a letter for each.
    fn commit(deletes: &[&str], upserts: &[&str]) -> CommitChanges {
        let group = |keys: &&str| -> Batches {
            let partitions: ArrayRef = Arc::new(StringArray::new_repeated("p", keys.len()));
            let keys: ArrayRef = Arc::new(StringArray::from_iter_values(keys.chars().map(String::from)));
            let rows = RecordBatch::try_from_iter([(RECORD_KEY, keys), (PARTITION_PATH, partitions)]);
            Box::new(std::iter::once(Ok(rows.unwrap())))
        };
        let [deletes, upserts] = [deletes, upserts].map(|groups| groups.iter().map(group).collect());
        CommitChanges { deletes, upserts, groups: Vec::new() }
    }

    fn net(commits: Vec<CommitChanges>, by_partition: bool) -> Vec<String> {
        let mut all = Vec::new();
        for (op, rows) in net_changes(commits, by_partition, KeysInMemory::default()).map(Result::unwrap) {
            let sign = if op == Op::Upsert { '+' } else { '-' };
            all.extend(rows[RECORD_KEY].as_string::<i32>().iter().flatten().map(|key| format!("{key}{sign}")));
        }
        all.sort_by_key(|change| change.chars().next());
        all
    }

    #[test]
    fn a_row_that_moves_within_its_partition_is_written_after_it_is_deleted() {
        let commits = vec![commit(&[], &["ac"]), commit(&["ab"], &["a"]), commit(&[], &["d"])];
        assert_eq!(net(commits, true), ["a-", "a+", "b-", "c+", "d+"]);
    }

    #[test]
    fn a_key_has_one_change_however_many_deletes_its_commit_has() {
        assert_eq!(net(vec![commit(&["ab"], &["a"])], false), ["a+", "b-"]);
        let many = || commit(&["abc", "cd"], &["ae"]);
        assert_eq!(net(vec![many()], false), ["a+", "b-", "c-", "d-", "e+"]);
        let commits = vec![commit(&[], &["bf"]), many(), commit(&["e"], &["d"])];
        assert_eq!(net(commits, false), ["a+", "b-", "c-", "d+", "e-", "f+"]);
    }
}
