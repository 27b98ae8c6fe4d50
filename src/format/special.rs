//! Values that a database has and a table's type has not: a decimal's NaN, an infinite or zero date.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;

use super::excerpt;

/// A source's `special_values`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SpecialValues {
    #[default]
    SetNull,
    /// The record is a bad one.
    Reject,
}

/// Counts what a job did other than copy exactly, for its closing summary.
#[derive(Clone, Default)]
pub struct Tally(Arc<Mutex<BTreeMap<String, u64>>>);

impl Tally {
    /// Whether this is the first of its kind.
    pub fn count(&self, what: String) -> bool {
        let mut counts = self.0.lock();
        let count = counts.entry(what).or_default();
        *count += 1;
        *count == 1
    }

    pub fn counts(&self) -> BTreeMap<String, u64> {
        self.0.lock().clone()
    }
}

#[derive(Clone, Default)]
pub struct Specials {
    pub policy: SpecialValues,
    pub tally: Tally,
}

impl Specials {
    /// `Ok` if the value is to be stored as null. `column` is named in full, as in `public.orders.total`.
    pub fn allow_null(&self, column: &str, value: &str) -> Result<(), String> {
        let value = excerpt(value);
        if self.policy == SpecialValues::Reject {
            return Err(format!("the value {value} has no form in a table; `special_values: set_null` stores null"));
        }
        if self.tally.count(format!("{column}: special values stored as null")) {
            log::warn!(
                "{column}: the value {value} has no form in a table, so it and its like are stored as null and \
                 counted; `special_values: reject` makes them bad records"
            );
        }
        Ok(())
    }
}
