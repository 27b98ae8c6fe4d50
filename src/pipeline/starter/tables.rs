//! The `tables` of a starter pipeline.

use super::yaml::{self, Lines};
use crate::format::guess::{Guess, table_names};
use crate::pipeline::planner::fill;
use crate::source::SourceTable;

/// `guess` is `None` for a database or a Hudi table, which know their keys. `keys` has each table's guessed column.
pub fn add(lines: &mut Lines, source: &str, found: &[SourceTable], keys: &[Option<usize>], guess: Option<&Guess>) {
    lines.add(0, "\ntables:");
    let is_alone = |table: &&SourceTable| table.schema.is_none() && (guess.is_none() || table.name == source);
    if let Some(table) = found.first().filter(is_alone) {
        return entry(lines, source, source, table, keys[0], guess);
    }
    let is_twice = |table: &SourceTable| found.iter().filter(|other| other.name == table.name).count() > 1;
    let pattern = if found.iter().any(is_twice) { "{schema}_{table}" } else { "{table}" };
    lines.add(1, "# One for each table of the source, also for those to come.");
    lines.add(1, format!("{}:", yaml::key(pattern)));
    lines.entry(2, "from", source, None);
    for (table, key) in found.iter().zip(keys).filter(|(table, _)| table.key.is_empty() && guess.is_some()) {
        entry(lines, &fill(pattern, table), &format!("{source}.{}", table.full_name()), table, *key, guess);
    }
}

fn entry(lines: &mut Lines, name: &str, from: &str, table: &SourceTable, key: Option<usize>, guess: Option<&Guess>) {
    lines.add(1, format!("{}:", yaml::key(name)));
    lines.entry(2, "from", from, None);
    let own: Vec<_> = table.columns.iter().map(|(name, _)| name.as_str()).collect();
    let names: Vec<_> = table_names(&own).into_iter().map(|(name, _)| name).collect();
    if own != names {
        lines.add(2, "columns: # Hudi cannot have these names.");
        for (old, new) in own.iter().zip(&names).filter(|(old, new)| old != new) {
            lines.entry(3, new, &format!("\"{}\"", old.replace('"', "\"\"")), None);
            lines.add(3, format!("{}: null", yaml::key(old)));
        }
    }
    if !table.key.is_empty() {
        return;
    }
    let has_changes = guess.is_some_and(|guess| guess.format.has_changes());
    let Some(key) = key.map(|column| &names[column]) else {
        if has_changes {
            log::warn!("{name}: its changes do not tell their key, so give it one; until then it keeps every version");
        }
        let advice = "To keep the last of each key, put `key: [...]` here instead.";
        return lines.add(2, format!("operation: insert # Keeps every row. {advice}"));
    };
    if has_changes {
        log::warn!("{name}: its changes do not tell their key, so check that `key: [{key}]` is right");
    }
    lines.add(2, format!("key: [{}] # A guess. A row replaces the earlier one with its key.", yaml::key(key)));
}
