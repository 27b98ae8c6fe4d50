//! Values that a database has and a table's type has not: a decimal's NaN, an infinite or zero date.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde::Deserialize;

use super::column::{ColumnBuilder, Values};
use super::excerpt;
use super::types::Type;

/// 0001-01-01 and 9999-12-31, in days since 1970.
const FIRST_DAY: i32 = -719_162;
const LAST_DAY: i32 = 2_932_896;
const MILLIS_OF_DAY: i64 = 86_400_000;

/// A source's `special_values`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SpecialValues {
    /// An infinite date or timestamp becomes the first or last of the years 1 to 9999, and a zero date null.
    /// Any other, and any in a key, makes a bad record.
    #[default]
    Nearest,
    /// Each is stored as null.
    SetNull,
    /// The record is a bad one.
    Reject,
}

/// Which kind of value does not fit its column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Special {
    /// Only that of a date or a timestamp has a nearest value.
    Infinity,
    NegativeInfinity,
    /// What MySQL has for no value in a column that is never null, such as `0000-00-00`.
    Zero,
    /// Such as NaN, `24:00:00`, February 30, the year 10000, or an array of several dimensions.
    Other,
}

/// Counts what a job did other than copy exactly, for its closing summary.
#[derive(Clone, Default)]
pub struct Tally(Arc<Mutex<BTreeMap<String, Arc<AtomicU64>>>>);

impl Tally {
    /// For what happens too often to be named each time.
    pub fn counter(&self, what: String) -> Arc<AtomicU64> {
        self.0.lock().entry(what).or_default().clone()
    }

    /// Whether this is the first of its kind.
    pub fn count(&self, what: String) -> bool {
        self.counter(what).fetch_add(1, Ordering::Relaxed) == 0
    }

    /// The count of each kind that has happened at least once.
    pub fn counts(&self) -> BTreeMap<String, u64> {
        let counters = self.0.lock();
        let counts = counters.iter().map(|(what, count)| (what.clone(), count.load(Ordering::Relaxed)));
        counts.filter(|(_, count)| *count > 0).collect()
    }
}

/// What a source does with special values.
#[derive(Clone, Default)]
pub struct Specials {
    pub policy: SpecialValues,
    pub tally: Tally,
}

impl Specials {
    /// `full_name` is as in `public.orders.total`.
    pub fn of_column(&self, full_name: String, is_key: bool) -> ColumnSpecials {
        ColumnSpecials { specials: self.clone(), full_name, is_key }
    }
}

/// What a source does with the special values of one column, and of the values nested in it.
#[derive(Clone)]
pub struct ColumnSpecials {
    specials: Specials,
    full_name: String,
    is_key: bool,
}

/// What is stored in place of a special value.
#[derive(Clone, Copy)]
enum Substitute {
    Null,
    First,
    Last,
}

impl ColumnSpecials {
    /// Pushes and counts what stands for the value `text` in a new row, or says why its record is a bad one.
    #[cold]
    pub fn push(&self, column: &mut ColumnBuilder, special: Special, text: &str) -> Result<(), String> {
        let value = excerpt(text);
        let Some(substitute) = self.substitute(&column.ty, special) else {
            return Err(match self.is_key {
                true => format!(
                    "the value {value} does not fit its column, and nothing can stand for it in a key; \
                     change it in the database, or choose another `key`"
                ),
                false => format!("the value {value} does not fit its column; `special_values: set_null` stores null"),
            });
        };
        let stored = match substitute {
            Substitute::Null => "null",
            Substitute::First | Substitute::Last => "the first or last of the years 1 to 9999",
        };
        let name = &self.full_name;
        if self.specials.tally.count(format!("{name}: special values stored as {stored}")) {
            log::warn!(
                "{name}: the value {value} does not fit its column, so it and its like are stored as {stored} and \
                 counted; `special_values: reject` makes them bad records"
            );
        }
        substitute.push(column);
        Ok(())
    }

    /// The same for the old image of an update or a delete. That is not stored, so it is not counted, and it must not
    /// hold up the change that fixes it: what would make a bad record is null.
    #[cold]
    pub fn push_old(&self, column: &mut ColumnBuilder, special: Special) {
        self.substitute(&column.ty, special).unwrap_or(Substitute::Null).push(column);
    }

    /// `None` for a bad record.
    fn substitute(&self, ty: &Type, special: Special) -> Option<Substitute> {
        let is_dated = matches!(ty, Type::Date | Type::Timestamp { .. });
        match (self.specials.policy, special) {
            (SpecialValues::SetNull, _) => Some(Substitute::Null),
            (SpecialValues::Reject, _) => None,
            // Two keys would become one.
            (SpecialValues::Nearest, _) if self.is_key => None,
            (SpecialValues::Nearest, Special::Zero) => Some(Substitute::Null),
            (SpecialValues::Nearest, Special::Infinity) if is_dated => Some(Substitute::Last),
            (SpecialValues::Nearest, Special::NegativeInfinity) if is_dated => Some(Substitute::First),
            (SpecialValues::Nearest, _) => None,
        }
    }
}

impl Substitute {
    fn push(self, column: &mut ColumnBuilder) {
        let ticks_of_day = match column.ty {
            Type::Timestamp { digits: ..=3, .. } => MILLIS_OF_DAY,
            _ => MILLIS_OF_DAY * 1000,
        };
        match (self, &mut column.values) {
            (Self::First, Values::Int(days)) => days.push(FIRST_DAY),
            (Self::Last, Values::Int(days)) => days.push(LAST_DAY),
            (Self::First, Values::Long(ticks)) => ticks.push(i64::from(FIRST_DAY) * ticks_of_day),
            (Self::Last, Values::Long(ticks)) => ticks.push(i64::from(LAST_DAY + 1) * ticks_of_day - 1),
            _ => return column.push_null(),
        }
        column.end_value(true);
    }
}
