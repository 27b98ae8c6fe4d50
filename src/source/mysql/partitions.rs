//! A table's range partitions, which tell the rows that `DROP PARTITION` and `TRUNCATE PARTITION` take without logging.

use chrono::{DateTime, NaiveDate};
use serde::{Deserialize, Serialize};

use super::shape::{MysqlShape, same_name};
use super::tokens::{MysqlDialect, Tokens, tokenize};
use crate::base::partition_bound::PartitionBound;
use crate::format::mysql::MysqlType;

/// `TO_DAYS('0001-01-01')`, less one.
const DAYS_BEFORE_YEAR_1: i32 = 365;

/// The partitions of a table by `RANGE` or `RANGE COLUMNS`, as far as they are known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RangePartitions {
    pub column: String,
    /// The lowest first. Others may follow the last.
    pub partitions: Vec<RangePartition>,
}

/// One of them, or several that were reorganized.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RangePartition {
    pub name: Option<String>,
    /// As a value of the column. `None` for `MAXVALUE`.
    pub less_than: Option<String>,
}

/// From `information_schema.partitions`: the name, the expression and the description.
pub type DescribedPartition = (String, String, String);

/// The least value of a column for which `function` gives `description`.
fn least_value(function: &str, kind: &MysqlType, description: &str) -> Option<String> {
    let is_date = matches!(kind, MysqlType::Date | MysqlType::Datetime(_));
    let number = description.parse::<i32>().ok();
    Some(match (function, kind) {
        ("", MysqlType::Signed(_) | MysqlType::Unsigned(_)) => description.parse::<i128>().ok()?.to_string(),
        ("", _) if is_date => {
            let text = description.trim_matches('\'');
            NaiveDate::parse_from_str(text.get(..10)?, "%F").ok().map(|_| text.to_owned())?
        }
        ("year", _) if is_date => NaiveDate::from_yo_opt(number.filter(|year| *year > 0)?, 1)?.to_string(),
        ("to_days", _) if is_date => {
            NaiveDate::from_num_days_from_ce_opt(number?.saturating_sub(DAYS_BEFORE_YEAR_1).max(1))?.to_string()
        }
        ("unix_timestamp", MysqlType::Timestamp(_)) => {
            DateTime::from_timestamp(number.filter(|seconds| *seconds > 0)?.into(), 0)?.to_rfc3339()
        }
        _ => return None,
    })
}

impl RangePartitions {
    /// `None` unless the ranges are those of an integer or a time.
    pub fn new(shape: &MysqlShape, described: &[DescribedPartition]) -> Option<Self> {
        let expression = tokenize(&described.first()?.1, MysqlDialect::default());
        let mut tokens = Tokens(&expression);
        let first = tokens.name()?;
        let (function, column) = match tokens.brackets() {
            Some(mut argument) => (first.to_lowercase(), argument.name().filter(|_| argument.0.is_empty())?),
            None => (String::new(), first),
        };
        let column = &shape.columns[shape.place_of(column).filter(|_| tokens.0.is_empty())?];
        let partition = |(name, _, description): &DescribedPartition| {
            let less_than = match &**description {
                "MAXVALUE" => None,
                _ => Some(least_value(&function, &column.1, description)?),
            };
            Some(RangePartition { name: Some(name.clone()), less_than })
        };
        Some(Self { column: column.0.clone(), partitions: described.iter().map(partition).collect::<Option<_>>()? })
    }

    fn place_of(&self, name: &str) -> Option<usize> {
        self.partitions.iter().position(|own| own.name.as_ref().is_some_and(|own| same_name(own, name)))
    }

    /// The rows of the partitions that `names` lists, which it loses if `are_dropped`. `None` if one is not known.
    pub fn empty(&mut self, names: Tokens, are_dropped: bool) -> Option<Vec<PartitionBound>> {
        let mut bounds = Vec::new();
        for mut name in names.list() {
            let place = self.place_of(name.name().filter(|_| name.0.is_empty())?)?;
            let from = place.checked_sub(1).and_then(|lower| self.partitions[lower].less_than.clone());
            // The lowest also has the nulls, and the zero dates that the lake has as null.
            bounds.extend((place == 0).then_some(PartitionBound::Null));
            bounds.push(PartitionBound::Range { from, to: self.partitions[place].less_than.clone() });
            if are_dropped {
                self.partitions.remove(place);
            }
        }
        Some(bounds)
    }

    /// Forgets the names of the partitions that these clauses reorganize.
    pub fn reorganize(&mut self, clauses: Tokens) {
        for mut clause in clauses.list() {
            if let Some(place) = clause.name().and_then(|name| self.place_of(name)) {
                self.partitions[place].name = None;
            }
        }
    }

    /// Whether the catalog's partitions can be these. It may have none that it understands.
    pub fn agree_with(&self, now: Option<&Self>) -> bool {
        let mut named = self.partitions.iter().filter(|partition| partition.name.is_some());
        now.is_none_or(|now| named.all(|partition| now.partitions.contains(partition)))
    }
}
