//! Spells Flink's queries and expressions so that they mean the same in our dialect.

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use crate::base::error::{Error, Result};
use crate::format::types::Type;
use crate::sql::tokens::{
    Tokens, begin_with, fill, find_outside_brackets, in_brackets, quoted, spell, split_at_commas, tokenize,
};

/// Respelling may name an argument twice, and must not go on doubling.
const MAX_TOKENS: usize = 100_000;
/// What can follow the last item of an `ORDER BY`.
const AFTER_ORDER: [&str; 6] = [")", "ROWS", "RANGE", "LIMIT", "OFFSET", "FETCH"];

/// The same SQL in our dialect.
pub fn respell(written: &[TokenWithSpan]) -> Result<String> {
    let mut tokens = written.to_vec();
    for at in (0..tokens.len()).rev() {
        let rest = &tokens[at..];
        let respelled = if begin_with(rest, &["ORDER", "BY"]) {
            Some(with_nulls_lowest(rest)?)
        } else if begin_with(rest, &["TIMESTAMP_LTZ"]) {
            Some((1, tokenize("timestamptz")?))
        } else {
            rest.get(1..).and_then(in_brackets).map(|arguments| call(rest, arguments)).transpose()?.flatten()
        };
        if let Some((length, other)) = respelled {
            tokens.splice(at..at + length, other);
        }
        if tokens.len() > MAX_TOKENS {
            return Err(Error::Usage(format!("the query has more than {MAX_TOKENS} terms, which is the limit")));
        }
    }
    Ok(spell(&tokens))
}

/// In Flink, these give null if any argument is. Returns how many tokens the call has, and its other spelling.
fn call(rest: &[TokenWithSpan], arguments: &[TokenWithSpan]) -> Result<Option<(usize, Tokens)>> {
    let each = |template: &str, between: &str| {
        let mut all = Tokens::new();
        for argument in split_at_commas(arguments) {
            all.extend(if all.is_empty() { Tokens::new() } else { tokenize(between)? });
            all.extend(fill(template, &[("argument", argument)])?);
        }
        Ok::<_, Error>(all)
    };
    let whole = &rest[..arguments.len() + 3];
    let other = if begin_with(rest, &["CONCAT"]) {
        fill("($all)", &[("all", &each("($argument)", "||")?)])?
    } else if begin_with(rest, &["GREATEST"]) || begin_with(rest, &["LEAST"]) {
        fill(
            "CASE WHEN $known THEN $call END",
            &[("known", &each("($argument) IS NOT NULL", "AND")?), ("call", whole)],
        )?
    } else if begin_with(rest, &["LISTAGG"]) {
        let has_separator = split_at_commas(arguments).len() > 1;
        fill(if has_separator { "string_agg($all)" } else { "string_agg($all, ',')" }, &[("all", arguments)])?
    } else {
        return Ok(None);
    };
    Ok(Some((whole.len(), other)))
}

/// Flink sorts nulls before all values, and we after them.
fn with_nulls_lowest(clause: &[TokenWithSpan]) -> Result<(usize, Tokens)> {
    let end =
        AFTER_ORDER.iter().filter_map(|word| find_outside_brackets(clause, &[word])).min().unwrap_or(clause.len());
    let mut respelled = clause[..2].to_vec();
    for (number, item) in split_at_commas(&clause[2..end]).into_iter().enumerate() {
        let has = |word| find_outside_brackets(item, &[word]).is_some();
        let nulls = if has("NULLS") {
            ""
        } else if has("DESC") {
            "NULLS LAST"
        } else {
            "NULLS FIRST"
        };
        respelled.extend(fill(&format!("{} $item {nulls}", if number > 0 { "," } else { "" }), &[("item", item)])?);
    }
    Ok((end, respelled))
}

/// The name that a token is, if it is one.
pub fn name_of(token: &TokenWithSpan) -> Option<&str> {
    if let Token::Word(word) = &token.token { Some(&word.value) } else { None }
}

/// Whether any token is this name.
pub fn mentions(tokens: &[TokenWithSpan], name: &str) -> bool {
    tokens.iter().any(|token| name_of(token) == Some(name))
}

/// An item of a select list without its alias, and that alias.
pub fn split_alias(item: &[TokenWithSpan]) -> (&[TokenWithSpan], Option<&str>) {
    match item {
        [expression @ .., keyword, alias] if begin_with(std::slice::from_ref(keyword), &["AS"]) => {
            (expression, name_of(alias))
        }
        _ => (item, None),
    }
}

/// The expression as a value of this type. A nested one stays as it is.
pub fn cast(expression: &str, to: &Type) -> String {
    match to {
        Type::Array(_) | Type::Map(_) | Type::Struct(_) => expression.to_owned(),
        Type::Binary => format!("CAST({expression} AS bytea)"),
        Type::Time { .. } => format!("CAST({expression} AS time)"),
        Type::Timestamp { digits, zoned } => {
            format!(
                "CAST({expression} AS timestamp{}({}))",
                if *zoned { "tz" } else { "" },
                if *digits <= 3 { 3 } else { 6 }
            )
        }
        other => format!("CAST({expression} AS {other})"),
    }
}

/// The names in quotes, with commas between them.
pub fn name_list<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    names.into_iter().map(|name| quoted(name)).collect::<Vec<_>>().join(", ")
}
