//! Checks a `datagen` source.

use serde::Deserialize;

use super::decode::Ordered;
use super::document::YamlNode;
use super::file::source;
use super::units::Span;
use crate::base::error::Result;
use crate::format::types::Type;
use crate::source::{Datagen, GeneratedField, Values};

const USUAL_LENGTH: usize = 100;
const MAX_LENGTH: usize = 1000;
/// A number without bounds is below this, or below what its decimal type holds.
const USUAL_FRACTION_BOUND: f64 = 1e9;
const MAX_PAST_MICROS: u128 = 1 << 55;

source!(DatagenSource {
    #[serde(default)]
    pub seed: u64,
    /// Events in a second.
    pub rate: Option<f64>,
    /// Where it ends. --once needs this, or a sequence.
    pub events: Option<u64>,
    /// In place of the shop: the columns of one table of plain rows.
    pub fields: Option<Ordered<DatagenField>>,
});

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DatagenField {
    /// Such as bigint, decimal(12,2) or timestamp(3).
    r#type: String,
    /// The first and the last number of a sequence.
    start: Option<i64>,
    end: Option<i64>,
    /// The bounds of a random number.
    min: Option<f64>,
    max: Option<f64>,
    /// Of a random string. 100 by default.
    length: Option<usize>,
    /// How far a timestamp may be behind its event.
    max_past: Option<Span>,
    /// The share of nulls, from 0 to 1.
    #[serde(default)]
    null_rate: f64,
}

/// Checks the entry `node` of the source of this name.
pub fn plan(name: &str, node: &YamlNode) -> Result<Datagen> {
    let DatagenSource { seed, rate, events, fields, .. } = node.parse()?;
    if rate.is_some_and(|rate| !rate.is_normal() || rate < 0.0) {
        return Err(node.at(&["rate"]).mistake("`rate` is the events in a second, and must be above 0"));
    }
    let shop = Datagen::new(seed, rate, events);
    let Some(Ordered(fields)) = fields else { return Ok(shop) };
    if fields.is_empty() {
        return Err(node.at(&["fields"]).mistake("`fields` is empty; leave it out for the shop"));
    }
    let check = |(name, field): (String, DatagenField)| {
        let at = node.at(&["fields", &name]);
        field.check(name.clone()).map_err(|why| at.mistake(format!("the field `{name}`: {why}")))
    };
    Ok(shop.with_fields(name, fields.into_iter().map(check).collect::<Result<_>>()?))
}

impl DatagenField {
    fn check(self, name: String) -> Result<GeneratedField, String> {
        let Self { start, end, min, max, length, max_past, null_rate, .. } = self;
        let r#type: Type = self.r#type.parse()?;
        let integers = |least: i64, greatest: i64| {
            let bound = |given: Option<f64>, usual| given.map_or(usual, |given| (given as i64).clamp(least, greatest));
            Values::Integers(bound(min, least), bound(max, greatest))
        };
        let fractions = |greatest: f64| Values::Fractions(min.unwrap_or(0.0), max.unwrap_or(greatest));
        let values = match (start, end, &r#type) {
            (Some(first), Some(last), _) if first <= last => Values::Sequence(first, last),
            (Some(_), ..) | (_, Some(_), _) => {
                return Err("a sequence needs `start` and an `end` that is no less".into());
            }
            (.., Type::Int) => integers(i32::MIN.into(), i32::MAX.into()),
            (.., Type::Bigint) => integers(i64::MIN, i64::MAX),
            (.., Type::Float | Type::Double) => fractions(USUAL_FRACTION_BOUND),
            (.., Type::Decimal { precision, scale }) => {
                let whole_digits = i32::from(*precision) - i32::from(*scale);
                fractions(USUAL_FRACTION_BOUND.min(10f64.powi(whole_digits) - 10f64.powi(-i32::from(*scale))))
            }
            (.., Type::Boolean) => Values::Booleans,
            (.., Type::String | Type::Binary) => Values::Texts(length.unwrap_or(USUAL_LENGTH)),
            (.., Type::Date | Type::Timestamp { .. }) => {
                Values::Times(max_past.map_or(0, |span| span.0.as_micros().min(MAX_PAST_MICROS) as u64))
            }
            (.., other) => return Err(format!("no values are made of the type {other}")),
        };
        let is_number = matches!(values, Values::Integers(..) | Values::Fractions(..));
        let checks = [
            ((min.is_some() || max.is_some()) && !is_number, "`min` and `max` are for random numbers".to_owned()),
            (matches!(values, Values::Integers(least, greatest) if least > greatest), "`min` is above `max`".into()),
            (matches!(values, Values::Fractions(least, greatest) if least > greatest), "`min` is above `max`".into()),
            (
                length.is_some() && !matches!(values, Values::Texts(..=MAX_LENGTH)),
                format!("`length` is for strings, and at most {MAX_LENGTH}"),
            ),
            (max_past.is_some() && !matches!(values, Values::Times(_)), "`max_past` is for timestamps".into()),
            (!(0.0..=1.0).contains(&null_rate), "`null_rate` must be from 0 to 1".into()),
        ];
        match checks.into_iter().find(|(is_wrong, _)| *is_wrong) {
            Some((_, why)) => Err(why),
            None => Ok(GeneratedField { name, r#type, values, null_rate }),
        }
    }
}
