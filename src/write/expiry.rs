//! `expire`: a table drops the partitions whose day has long passed, and takes no rows for them.

use std::time::Duration;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::kernels::cast_utils::Parser;
use arrow::datatypes::Date32Type;
use serde::{Deserialize, Serialize};

use crate::base::error::Result;
use crate::hudi::progress::Expired;
use crate::hudi::time::InstantTime;
use crate::service::drop_partitions_noting;
use crate::table::TableWriter;

const DAY_MILLIS: i128 = 86_400_000;

/// A partition expires once the end of its day is this long ago. One without a day never does.
#[derive(Clone, Serialize, Deserialize)]
pub struct Expiry {
    /// A partition column of dates.
    pub column: String,
    pub after: Duration,
    /// Stages keep what they have made of expired rows.
    pub is_kept_by_stages: bool,
    /// The column of times that `column` is the date of, if any.
    pub time: Option<String>,
}

impl Expiry {
    /// `day` counts from 1970.
    fn has_passed(&self, day: i32, now: InstantTime) -> bool {
        i128::from(day) <= self.last_expired_day(now)
    }

    /// The last day that has passed. No partition expires until that is another.
    pub fn last_expired_day(&self, now: InstantTime) -> i128 {
        (i128::from(now.as_millis()) - self.after.as_millis() as i128).div_euclid(DAY_MILLIS) - 1
    }

    /// For each row, whether its partition has expired.
    pub fn expired_rows(&self, rows: &RecordBatch, now: InstantTime) -> Vec<bool> {
        let days = rows[self.column.as_str()].as_primitive::<Date32Type>();
        days.iter().map(|day| day.is_some_and(|day| self.has_passed(day, now))).collect()
    }

    /// Drops the partitions that have expired by now. No write may be open.
    pub fn drop_expired(&self, writer: &mut TableWriter) -> Result<()> {
        let (generator, now) = (writer.table().config.key_generator(), writer.now());
        let day_of = |path: &str| {
            let value = generator.partition_values(path).into_iter().find(|(name, _)| *name == self.column);
            value.and_then(|(_, text)| Date32Type::parse(&text))
        };
        let has_expired = |path: &str| day_of(path).is_some_and(|day| self.has_passed(day, now));
        let partitions = drop_partitions_noting(writer, has_expired, |progress, instant, dropped| {
            let ends = dropped.iter().filter_map(|path| Some(day_of(path)? + 1));
            let before = ends.chain(progress.expired.as_ref().map(|earlier| earlier.before)).max();
            let expired = |before| Expired { day: self.column.clone(), time: self.time.clone(), before, instant };
            progress.expired = before.filter(|_| self.is_kept_by_stages).map(expired);
        })?;
        if partitions > 0 {
            let table = &*writer.table().config.name;
            log::info!(event = "expiry", table, partitions; "{table}: dropped {partitions} expired partitions");
        }
        Ok(())
    }
}
