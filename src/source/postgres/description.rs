//! A table as the log describes it, and which of its columns those are.
//!
//! A description has names and types, but not the numbers that columns keep when they are renamed.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};

use super::drift::reads;
use super::shape::PostgresColumn;

/// A relation message.
#[derive(Clone)]
pub struct Description {
    pub oid: u32,
    pub columns: Vec<LoggedColumn>,
}

/// One column of a [`Description`].
#[derive(Clone)]
pub struct LoggedColumn {
    pub name: String,
    type_oid: u32,
    modifier: i32,
    pub is_identity: bool,
}

impl Description {
    /// From after the message's tag. `None` if it is cut short.
    pub fn parse(mut message: Bytes) -> Option<Self> {
        let oid = message.try_get_u32().ok()?;
        let _schema = text(&mut message)?;
        let _name = text(&mut message)?;
        let _identity = message.try_get_u8().ok()?;
        let mut columns = Vec::new();
        for _ in 0..message.try_get_u16().ok()? {
            let is_identity = message.try_get_u8().ok()? & 1 != 0;
            let name = text(&mut message)?;
            let type_oid = message.try_get_u32().ok()?;
            let modifier = message.try_get_i32().ok()?;
            columns.push(LoggedColumn { name, type_oid, modifier, is_identity });
        }
        Some(Self { oid, columns })
    }
}

fn text(message: &mut Bytes) -> Option<String> {
    let with_end = message.split_to(memchr::memchr(0, message)? + 1);
    Some(String::from_utf8_lossy(&with_end[..with_end.len() - 1]).into_owned())
}

impl LoggedColumn {
    /// As the log would describe a column.
    pub fn of(column: &PostgresColumn) -> Self {
        Self { name: column.name.clone(), type_oid: column.type_oid, modifier: column.modifier, is_identity: false }
    }

    /// Whether it has the column's name and its very type.
    pub fn describes(&self, column: &PostgresColumn) -> bool {
        self.name == column.name && self.type_oid == column.type_oid && self.modifier == column.modifier
    }
}

/// A column that a table had at some time between two shapes.
struct Candidate<'a> {
    /// Oldest first.
    versions: Vec<&'a PostgresColumn>,
    was_added: bool,
    was_dropped: bool,
    /// Otherwise it may have had any name in between.
    has_one_name: bool,
}

impl Candidate<'_> {
    fn may_be(&self, logged: &LoggedColumn) -> bool {
        (!self.has_one_name || self.versions[0].name == logged.name)
            && self.versions.iter().any(|version| reads(version, logged.type_oid, logged.modifier))
    }
}

/// The candidates so far that the logged columns so far are. `None` if that could be more than one list.
type Reading = Option<Vec<Option<i16>>>;

/// The number of each logged column that `is_wanted`, in a description from between the first of `shapes` and the
/// last. `None` unless exactly one answer is possible. With only one shape, it must have that shape's first columns.
pub fn identify(
    logged: &[LoggedColumn],
    shapes: &[&[PostgresColumn]],
    is_wanted: impl Fn(i16) -> bool,
) -> Option<Vec<Option<i16>>> {
    // By how many logged columns are explained, and whether the columns that follow are yet to be added.
    let mut readings: BTreeMap<(usize, bool), Reading> = [((0, false), Some(Vec::new()))].into();
    for (number, candidate) in candidates(shapes) {
        let mut longer = BTreeMap::new();
        for ((count, has_ended), reading) in readings {
            if candidate.was_added || candidate.was_dropped {
                add_reading(&mut longer, (count, has_ended || !candidate.was_dropped), reading.clone());
            }
            if !has_ended && logged.get(count).is_some_and(|logged| candidate.may_be(logged)) {
                let own = is_wanted(number).then_some(number);
                add_reading(&mut longer, (count + 1, false), reading.map(|numbers| [numbers, vec![own]].concat()));
            }
        }
        readings = longer;
    }
    let mut whole = readings.into_iter().filter(|((count, _), _)| *count == logged.len()).map(|(_, reading)| reading);
    let first = whole.next()?;
    whole.all(|other| other == first).then_some(first)?
}

fn add_reading(readings: &mut BTreeMap<(usize, bool), Reading>, place: (usize, bool), reading: Reading) {
    let known = readings.entry(place).or_insert_with(|| reading.clone());
    if *known != reading {
        *known = None;
    }
}

fn candidates<'a>(shapes: &[&'a [PostgresColumn]]) -> BTreeMap<i16, Candidate<'a>> {
    let mut candidates = BTreeMap::new();
    for (step, columns) in shapes.iter().enumerate() {
        for column in *columns {
            let was_added = step > 0 || shapes.len() == 1;
            let new = || Candidate { versions: Vec::new(), was_added, was_dropped: true, has_one_name: false };
            let candidate = candidates.entry(column.number).or_insert_with(new);
            candidate.versions.push(column);
            if step + 1 == shapes.len() {
                candidate.was_dropped = false;
                candidate.has_one_name = candidate.versions.len() == shapes.len()
                    && candidate.versions.iter().all(|earlier| earlier.version == column.version);
            }
        }
    }
    candidates
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::postgres::PostgresType;

    /// Each column is its number, its name, its version, and `t` if it is text.
    fn shape(columns: &str) -> Vec<PostgresColumn> {
        let column = |written: &str| {
            let type_oid = if written.len() > 3 { 25 } else { 23 };
            PostgresColumn {
                number: written[..1].parse().unwrap(),
                name: written[1..2].into(),
                version: written[2..3].parse().unwrap(),
                type_oid,
                modifier: -1,
                kind: PostgresType::of(type_oid, -1),
                is_filled: false,
                parts: Vec::new(),
                type_version: None,
            }
        };
        columns.split(' ').map(column).collect()
    }

    #[test]
    fn a_description_is_read_only_if_it_can_mean_one_thing() {
        for (shapes, logged, expected) in [
            ("1i0 2a0 3b0", "1i0 2a0", Some("1 2")),
            ("1i0 2a0 3b0", "1i0 3b0", None),
            ("1i0 2a0 3b0|1i0 2b1 3a1", "1i0 2x0 3a0", Some("1 2 3")),
            ("1i0 2a0 3b0|1i0 2a0 3c1", "1i0 2x0 3b0", None),
            ("1i0 2a0 3b0|1i0 3b0 4a1", "1i0 2a0 3b0", Some("1 - 3")),
            ("1i0 2a0 3b0|1i0 3b0 4a1", "1i0 3b0 4a0", Some("1 3 4")),
            ("1i0 2a0|1i0 3a1", "1i0 2a0", None),
            ("1i0 2a0|1i0 3a1t", "1i0 2a0", Some("1 -")),
            ("1i0 2a0 3b0|1i0", "1i0 3b0", Some("1 -")),
            ("1i0|1i0 2a1 3b1", "1i0 2a0", Some("1 2")),
            ("1i0|1i0 2a1t|1i0 3b1", "1i0 2a0t 3b0", Some("1 - 3")),
        ] {
            let all: Vec<_> = shapes.split('|').map(shape).collect();
            let columns: Vec<_> = shape(logged).iter().map(LoggedColumn::of).collect();
            let is_wanted = |number| all[all.len() - 1].iter().any(|column| column.number == number);
            let found = identify(&columns, &all.iter().map(Vec::as_slice).collect::<Vec<_>>(), is_wanted);
            let spelled = |number: Option<i16>| number.map_or("-".to_owned(), |number| number.to_string());
            let found = found.map(|numbers| numbers.into_iter().map(spelled).collect::<Vec<_>>().join(" "));
            assert_eq!(found.as_deref(), expected, "{logged} in {shapes}");
        }
    }
}
