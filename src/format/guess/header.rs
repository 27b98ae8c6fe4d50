//! Tells whether the first line of CSV names its columns. Names may be years or dates too.

use super::csv::CsvFields;

const NULLS: [&str; 7] = ["", "null", "\\n", "na", "n/a", "none", "-"];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Null,
    Text,
    /// Digits in groups, such as 2026-01-31, 2026-01 or 1/31/26.
    Date,
    Year,
    Whole,
    Fraction,
}

impl Kind {
    fn of(field: &str) -> Self {
        let field = field.trim();
        let is_date_part = |c: char| c.is_ascii_digit() || "-/.:+ TZ".contains(c);
        let is_amount_part = |c: char| c.is_ascii_digit() || "-.,".contains(c);
        let starts_with_digit = field.trim_start_matches('-').starts_with(|c: char| c.is_ascii_digit());
        match field.parse::<i64>() {
            Ok(1800..=2200) => Self::Year,
            Ok(_) => Self::Whole,
            _ if NULLS.contains(&&*field.to_lowercase()) => Self::Null,
            _ if field.parse::<f64>().is_ok_and(f64::is_finite) => Self::Fraction,
            _ if starts_with_digit && field.chars().all(is_date_part) => Self::Date,
            _ if starts_with_digit && field.chars().all(is_amount_part) => Self::Fraction,
            _ => Self::Text,
        }
    }

    fn is_value(self) -> bool {
        !matches!(self, Self::Null | Self::Text)
    }
}

/// `None` if it could be either.
pub fn is_header(first: &CsvFields, rows: &[CsvFields]) -> Option<bool> {
    let kinds: Vec<_> = first.iter().map(|field| Kind::of(field)).collect();
    let columns_of = |is_wanted: fn(Kind) -> bool| -> Vec<usize> {
        (0..kinds.len()).filter(|column| is_wanted(kinds[*column])).collect()
    };
    let below = |column: usize| {
        let fields = rows.iter().filter_map(move |fields| fields.get(column));
        fields.map(|field| Kind::of(field)).filter(|kind| *kind != Kind::Null)
    };
    let values = columns_of(Kind::is_value);
    let is_above_values = |column: usize| below(column).next().is_some() && below(column).all(Kind::is_value);
    if values.is_empty() || columns_of(|kind| kind == Kind::Text).into_iter().any(is_above_values) {
        return Some(true);
    }
    let is_period = |column: &usize| {
        matches!(kinds[*column], Kind::Year | Kind::Date) && below(*column).all(|kind| kind != kinds[*column])
    };
    if values.iter().all(is_period) {
        let is_sure = !rows.is_empty() && (values.len() > 1 || below(values[0]).any(|kind| kind == Kind::Fraction));
        return is_sure.then_some(true);
    }
    // As in `town,2023,2024` above values that could be years too, or in `0,1,2`.
    let counts_up = |fields: &CsvFields| {
        let number = |column: &usize| fields.get(*column)?.trim().parse::<i64>().ok();
        let numbers: Option<Vec<_>> = values.iter().map(number).collect();
        numbers.is_some_and(|numbers| numbers.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1])))
    };
    let fewest = if kinds[values[0]] == Kind::Year { 2 } else { 3 };
    let may_be_names = values.len() >= fewest && counts_up(first) && !rows.iter().all(counts_up);
    (!may_be_names).then_some(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_line_is_a_header_a_row_or_in_doubt() {
        for (text, expected) in [
            ("town,2023,2024 Bergen,2.5,2.7", Some(true)),
            ("town,2023 Bergen,2.5", Some(true)),
            ("town,2026-01,2026-02 Bergen,25,27", Some(true)),
            ("id,1,2 7,5,9", Some(true)),
            ("1,a 2,b", Some(false)),
            ("a,2023,2019 b,2001,2007", Some(false)),
            ("a,2026-01-31 b,2026-02-01", Some(false)),
            ("1,NA 2,5", Some(false)),
            ("town,2023,2024 Bergen,2010,1990", None),
            ("2001,a 7,b", None),
            ("0,1,2 5,3,8", None),
        ] {
            let rows: Vec<CsvFields> = text.split(' ').map(|line| line.split(',').map(Into::into).collect()).collect();
            assert_eq!(is_header(&rows[0], &rows[1..]), expected, "{text}");
        }
    }
}
