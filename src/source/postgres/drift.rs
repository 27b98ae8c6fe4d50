//! Tells from two shapes of a table whether its rows have changed without being logged. Where in doubt, they have.

use super::catalog::{Column, Shape};
use crate::format::postgres::Kind;

/// `smallint`, `integer` and `bigint`.
const INTEGERS: [u32; 3] = [21, 23, 20];

/// `varchar` to `varchar` or `text`, and `numeric` to `numeric`.
const LENGTHENED: [(u32, u32); 3] = [(1043, 1043), (1043, 25), (1700, 1700)];

/// Why the table must be loaded again, apart from partitions that it has gained.
pub fn unlogged_change(known: &Shape, now: &Shape) -> Option<String> {
    let is_rewritten = known.files.iter().any(|(leaf, file)| now.files.get(leaf) != Some(file));
    let of_table = [
        (known.oid != now.oid, "it is another table of the same name"),
        (known.membership != now.membership, "it was taken out of its publication"),
        (known.alterations.is_some() != now.alterations.is_some(), "it has gained or lost its replica identity"),
        (
            known.alterations != now.alterations,
            "it has had updates or deletes, which Postgres does not log without a replica identity; give it a primary key",
        ),
        (now.is_partitioned && is_rewritten, "one of its partitions was detached, dropped, truncated or rewritten"),
    ];
    if let Some((_, why)) = of_table.into_iter().find(|(holds, _)| *holds) {
        return Some(why.into());
    }
    let later = |old: &Column| now.columns.iter().find(|new| new.number == old.number);
    let is_widened = known.columns.iter().any(|old| later(old).is_some_and(|new| widens_integer(old, new)));
    let of_old = known.columns.iter().find_map(|old| {
        let what = match later(old) {
            None => "was dropped",
            Some(new) if new.name != old.name => "was renamed",
            Some(new) if old.parts.iter().any(|part| !new.parts.contains(part)) => "has a type that was altered",
            Some(new) if widens_integer(old, new) || (is_widened && lengthens(old, new)) => return None,
            Some(new) if !keeps_text(&old.kind, &new.kind) => "has a new type",
            Some(new) if is_rewritten && new.version != old.version => "was altered, and the table rewritten",
            Some(_) => return None,
        };
        Some((old, what))
    });
    // A default that is volatile leaves no trace but the rewrite, once it is dropped.
    let mut added = now.columns.iter().filter(|new| known.columns.iter().all(|old| old.number != new.number));
    let filled =
        || added.find(|new| new.is_filled || (is_rewritten && !is_widened)).map(|new| (new, "was added with values"));
    of_old.or_else(filled).map(|(column, what)| format!("its column `{}` {what}", column.name))
}

/// Whether a value that was logged in the type `oid` can be read into the column.
pub fn reads(column: &Column, oid: u32) -> bool {
    oid == column.type_oid || column.kind == Kind::Text || is_narrower(oid, column.type_oid)
}

fn is_narrower(one: u32, other: u32) -> bool {
    let width = |oid| INTEGERS.iter().position(|known| *known == oid);
    width(one).is_some() && width(one) < width(other)
}

fn widens_integer(old: &Column, new: &Column) -> bool {
    is_narrower(old.type_oid, new.type_oid)
}

/// Such a change rewrites nothing by itself.
fn lengthens(old: &Column, new: &Column) -> bool {
    // No limit is -1, which is the greatest without a sign.
    let is_longer = old.modifier != new.modifier && old.modifier as u32 <= new.modifier as u32;
    LENGTHENED.contains(&(old.type_oid, new.type_oid)) && is_longer && keeps_text(&old.kind, &new.kind)
}

fn keeps_text(old: &Kind, new: &Kind) -> bool {
    match (old, new) {
        (Kind::Decimal(precision, scale), Kind::Decimal(wider, same)) => precision <= wider && scale == same,
        _ => old == new,
    }
}
