//! The column in which a table with several inputs says which of them have each row.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// The name of the row's input. With `merge: partial`, those of all its inputs, in order and joined by commas.
pub const INPUT: &str = "_input";

const SEPARATOR: &str = ",";
/// An input's name is also part of a file's.
const ESCAPED: &AsciiSet = &CONTROLS.add(b',').add(b'/').add(b'\\').add(b'%');

/// An input's name as the column has it.
pub fn input_name(name: &str) -> String {
    utf8_percent_encode(name, ESCAPED).to_string()
}

/// The names in one value.
pub fn inputs_in(value: &str) -> impl Iterator<Item = &str> {
    value.split(SEPARATOR).filter(|name| !name.is_empty())
}

/// A value with this input added, or else taken out.
pub fn with_input(value: &str, input: &str, is_present: bool) -> String {
    let mut names: Vec<_> = inputs_in(value).filter(|name| *name != input).collect();
    if is_present {
        names.push(input);
        names.sort_unstable();
    }
    names.join(SEPARATOR)
}

/// The column for rows that one input gives.
pub fn of_one_input(input: &str, rows: usize) -> ArrayRef {
    Arc::new(StringArray::new_repeated(input, rows))
}

/// Which rows this input has. They have the column [`INPUT`].
pub fn has_input(rows: &RecordBatch, input: &str) -> BooleanArray {
    let has_it = |value: Option<&str>| Some(inputs_in(value.unwrap_or_default()).any(|name| name == input));
    rows[INPUT].as_string::<i32>().iter().map(has_it).collect()
}
