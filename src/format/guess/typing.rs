//! Gives each column of a sample the narrowest type that a job's own conversions take all its values for.

use std::collections::HashSet;

use super::{Sample, Value};
use crate::format::column::{ColumnBuilder, Scalar};
use crate::format::types::Type;
use crate::format::{Conventions, DateOrder, DecimalMark, number};

/// The columns of a sample, and how their values are written.
pub struct Guessed {
    pub columns: Vec<GuessedColumn>,
    /// Those that some value needs and shows.
    pub conventions: Conventions,
}

/// A column of a sample, with the narrowest type for its values.
pub struct GuessedColumn {
    pub name: String,
    pub ty: Type,
    /// Every row of the sample has a value, and no two have the same.
    pub is_unique: bool,
    /// It stays a string until the source's key of this name says how to read it.
    pub waits_for: Option<&'static str>,
}

type Choice = fn(Conventions) -> Conventions;

/// Each key of a source that settles a doubt, with its two values.
const CHOICES: [(&str, [Choice; 2]); 2] = [
    (
        "date_order",
        [
            |usual| Conventions { date_order: Some(DateOrder::Dmy), ..usual },
            |usual| Conventions { date_order: Some(DateOrder::Mdy), ..usual },
        ],
    ),
    (
        "decimal_mark",
        [
            |usual| Conventions { decimal_mark: Some(DecimalMark::Point), ..usual },
            |usual| Conventions { decimal_mark: Some(DecimalMark::Comma), ..usual },
        ],
    ),
];

impl Value<'_> {
    fn text(&self) -> &str {
        match self {
            Self::Field(text) | Self::Text(text) => text.trim(),
            Self::Number(text) => text,
            Self::Boolean => "true",
        }
    }

    /// A code such as 007 or +49 would lose its sign or its zeros, and a string of JSON is meant as one.
    fn may_be_number(&self) -> bool {
        let digits = self.text().trim_start_matches('-').as_bytes();
        let is_code = matches!(digits, [b'0', b'0'..=b'9', ..] | [b'+', ..]);
        matches!(self, Self::Number(_)) || (matches!(self, Self::Field(_)) && !is_code)
    }

    /// A bare number does not tell its unit.
    fn may_be_time(&self) -> bool {
        matches!(self, Self::Field(_) | Self::Text(_))
            && self.text().trim_start_matches('-').contains(['-', '/', '.', ':', ' '])
    }

    fn is_boolean(&self) -> bool {
        matches!(self, Self::Boolean)
            || (matches!(self, Self::Field(_)) && ["true", "false"].contains(&&*self.text().to_lowercase()))
    }
}

impl Sample<'_> {
    /// Types the columns, with a decimal mark or a date order only where one choice types more of them.
    pub(super) fn typed(self, point_may_group: bool) -> Guessed {
        let mut conventions = Conventions { point_may_group, ..Conventions::default() };
        let typed = |conventions: Conventions| -> Vec<_> {
            self.columns.iter().map(|(_, values)| narrowest(values, &conventions)).collect()
        };
        let count = |conventions| typed(conventions).into_iter().flatten().count();
        for (_, choices) in CHOICES {
            let [one, other] = choices.map(|choose| (count(choose(conventions)), choose(conventions)));
            let (best, worst) = if one.0 > other.0 { (one, other) } else { (other, one) };
            if best.0 > worst.0.max(count(conventions)) {
                conventions = best.1;
            }
        }
        Guessed { columns: self.columns_under(conventions), conventions }
    }

    /// Types the columns by these conventions. One that no other type fits is a string.
    pub(super) fn columns_under(&self, conventions: Conventions) -> Vec<GuessedColumn> {
        let column = |(name, values): &(String, Vec<Value>)| {
            let ty = narrowest(values, &conventions);
            let settles = |(_, choices): &(_, [Choice; 2])| {
                ty.is_none() && choices.iter().all(|choose| narrowest(values, &choose(conventions)).is_some())
            };
            GuessedColumn {
                name: name.clone(),
                is_unique: values.iter().map(Value::text).collect::<HashSet<_>>().len() == self.rows,
                waits_for: CHOICES.into_iter().find(settles).map(|(key, _)| key),
                ty: ty.unwrap_or(Type::String),
            }
        };
        self.columns.iter().map(column).collect()
    }
}

/// `None` if only a string will do.
fn narrowest(values: &[Value], conventions: &Conventions) -> Option<Type> {
    let all = |holds: fn(&Value) -> bool| !values.is_empty() && values.iter().all(holds);
    let mut candidates = Vec::new();
    candidates.extend(all(|value| value.is_boolean()).then_some(Type::Boolean));
    candidates.extend(all(|value| value.may_be_number()).then(|| numeric(values, conventions)).into_iter().flatten());
    if all(|value| value.may_be_time()) {
        let has_clock = values.iter().any(|value| value.text().contains(':'));
        candidates.extend((!has_clock).then_some(Type::Date));
        candidates
            .extend([true, false].map(|zoned| Type::Timestamp { digits: 6, zoned }).into_iter().filter(|_| has_clock));
        candidates.extend(has_clock.then_some(Type::Time { digits: 6 }));
    }
    candidates.into_iter().find(|ty| {
        let mut column = ColumnBuilder::new(ty, values.len());
        values.iter().all(|value| {
            let scalar =
                if let Value::Number(text) = value { Scalar::Number(text) } else { Scalar::Text(value.text()) };
            column.push(scalar, conventions).is_ok()
        })
    })
}

/// Amounts stay exact, and so do whole numbers of any size. What varies in its decimals is taken for a measurement.
fn numeric(values: &[Value], conventions: &Conventions) -> Vec<Type> {
    let decimals = |value: &Value| {
        let text = value.text();
        let plain =
            if let Value::Number(_) = value { text.into() } else { number::plain(text, conventions, false).ok()? };
        let fraction = plain.split_once('.').map_or("", |(_, fraction)| fraction);
        Some(if plain.contains(char::is_alphabetic) { usize::MAX } else { fraction.len() })
    };
    let Some(scales) = values.iter().map(decimals).collect::<Option<HashSet<_>>>() else { return Vec::new() };
    let decimal = |scale| [18, 38].map(|precision| Type::Decimal { precision, scale }).to_vec();
    match scales.iter().max() {
        Some(0) => vec![Type::Bigint, Type::Decimal { precision: 38, scale: 0 }],
        Some(1 | 2) => decimal(2),
        Some(scale @ 3..=9) if scales.len() == 1 && values.len() > 1 => decimal(*scale as u8),
        // Codes such as 12e4 are no numbers.
        _ if values.iter().all(|value| matches!(value, Value::Field(text) if !text.contains(['.', ',', '-']))) => {
            Vec::new()
        }
        _ => vec![Type::Double],
    }
}

#[cfg(test)]
mod tests {
    use crate::format::guess::Guess;

    fn types(text: &str) -> String {
        let columns = Guess::of_file(text.as_bytes(), true, None).unwrap().schema.unwrap().columns;
        let shown = columns
            .iter()
            .map(|column| column.waits_for.map_or_else(|| column.ty.to_string(), |key| format!("{key}?")));
        shown.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_type_is_guessed_only_where_no_value_would_change() {
        for (text, expected) in [
            ("a,b,c,d\n1,007,+49,12e4\n-2,10,+1,3e1", "bigint string string string"),
            ("a,b,c\n99999999999999999999,1.5,0.125\n1,19.99,0.5", "decimal(38,0) decimal(18,2) double"),
            ("a,b,c\nTRUE,yes,\nfalse,no,", "boolean string string"),
            ("a,b\n01/02/2026,\"1,234\"\n03/04/2026,\"5,678\"", "date_order? decimal_mark?"),
            ("a,b\n01/02/2026,31/01/2026", "date date"),
            ("a;b\n1,234;19,99\n5,678;7,5", "decimal(18,3) decimal(18,2)"),
            ("a,b,c\n2026-01-31 00:00,2026-01-31T12:00:00Z,12:30", "timestamp(6) timestamptz(6) time"),
            (
                r#"{"a": "1", "b": 1767225600, "c": {"d": 1}, "e": null, "f": 1e3}"#,
                "string bigint string string double",
            ),
            ("{\"a\": 1, \"b\": true}\n{\"a\": \"x\", \"c\": \"2026-01-31\"}", "string boolean date"),
        ] {
            assert_eq!(types(text), expected, "{text}");
        }
    }
}
