//! CSV as spreadsheets and scripts save it.
//!
//! The splitter is our own because the usual crates pass over broken quoting in silence.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::column::{RecordBuilder, Scalar, Values};
use super::framing::Framing;
use super::json::parser;
use super::types::{Columns, Type};
use super::{Conventions, LooseNames, NOT_UTF8, excerpt};

/// The delimiters that are tried when none is given.
pub(super) const DELIMITERS: [u8; 4] = *b",;\t|";
const MAX_LINES_ABOVE_HEADER: usize = 50;
/// Each field takes more memory than its delimiter.
const MAX_FIELDS: usize = 1_000_000;

#[derive(Clone, Debug, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CsvOptions {
    /// Found from the header if not given.
    pub delimiter: Option<Character>,
    pub quote: Character,
    pub header: bool,
    /// The text of a null. An empty field is always null in a column that is not a string.
    pub null: String,
}

impl Default for CsvOptions {
    fn default() -> Self {
        Self { delimiter: None, quote: Character(b'"'), header: true, null: String::new() }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String")]
pub struct Character(u8);

impl TryFrom<String> for Character {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.as_bytes() {
            b"\\t" | b"tab" => Ok(Self(b'\t')),
            [byte] if !b"\r\n".contains(byte) => Ok(Self(*byte)),
            _ => Err(format!("{text:?} is not one ASCII character")),
        }
    }
}

/// The delimiter and the quote of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CsvDialect {
    pub(super) delimiter: u8,
    pub(super) quote: u8,
}

impl CsvDialect {
    fn is_padding(self, byte: &u8) -> bool {
        *byte == b' ' && *byte != self.delimiter
    }

    fn skip_padding(self, text: &[u8]) -> &[u8] {
        &text[text.iter().position(|byte| !self.is_padding(byte)).unwrap_or(text.len())..]
    }

    /// The length of a quoted field, given the text after its opening quote.
    fn quoted_length(self, text: &[u8]) -> Option<usize> {
        let mut at = 0;
        loop {
            at += memchr::memchr(self.quote, &text[at..])?;
            if text.get(at + 1) != Some(&self.quote) {
                return Some(at);
            }
            at += 2;
        }
    }

    /// The length of the first record with its line end. `None` if more text is needed to tell.
    pub(super) fn record_end(self, text: &[u8]) -> Option<usize> {
        let mut at = 0;
        loop {
            at += memchr::memchr3(self.quote, b'\n', b'\r', &text[at..])?;
            match text[at] {
                b'\n' => return Some(at + 1),
                b'\r' => return Some(at + 1 + usize::from(*text.get(at + 1)? == b'\n')),
                _ if text[..at]
                    .iter()
                    .rfind(|byte| !self.is_padding(byte))
                    .is_none_or(|byte| *byte == self.delimiter) =>
                {
                    at += 2 + self.quoted_length(&text[at + 1..])?;
                }
                _ => at += 1,
            }
        }
    }

    /// Fills `fields` with each value of the record, and whether it was quoted. Broken quoting is an error.
    pub(super) fn split<'a>(self, record: &'a str, fields: &mut Vec<(Cow<'a, str>, bool)>) -> Result<(), String> {
        fields.clear();
        let mut rest = record;
        loop {
            let unpadded = &rest[rest.len() - self.skip_padding(rest.as_bytes()).len()..];
            let end = match unpadded.strip_prefix(char::from(self.quote)) {
                Some(quoted) => {
                    let length = self.quoted_length(quoted.as_bytes());
                    let length =
                        length.ok_or_else(|| format!("the quote that opens {} is never closed", excerpt(quoted)))?;
                    let (value, quote) = (&quoted[..length], char::from(self.quote));
                    let unescape = || value.replace(&format!("{quote}{quote}"), &quote.to_string()).into();
                    fields.push((if value.contains(quote) { unescape() } else { value.into() }, true));
                    let after = self.skip_padding(&quoted.as_bytes()[length + 1..]);
                    if after.first().is_some_and(|byte| *byte != self.delimiter) {
                        return Err(format!(
                            "text follows the closing quote of {}; a quote inside quotes is doubled",
                            excerpt(value)
                        ));
                    }
                    rest.len() - after.len()
                }
                None => {
                    let end = memchr::memchr(self.delimiter, rest.as_bytes()).unwrap_or(rest.len());
                    fields.push((rest[..end].into(), false));
                    end
                }
            };
            match rest.get(end + 1..) {
                Some(_) if fields.len() == MAX_FIELDS => {
                    return Err(format!("the record has more than {MAX_FIELDS} fields"));
                }
                Some(more) => rest = more,
                None => return Ok(()),
            }
        }
    }
}

/// The name of a column that no header names, by the number of its field.
pub(super) fn unnamed(field: usize) -> String {
    format!("column_{}", field + 1)
}

/// Finds the column that a header's name stands for: an exact match, or else the only loose one.
struct ColumnNames<'a> {
    exact: HashMap<&'a str, usize>,
    loose: LooseNames,
}

impl<'a> ColumnNames<'a> {
    fn new(columns: &'a Columns) -> Self {
        let places = || columns.iter().map(|(name, _)| name.as_str()).zip(0..);
        Self { exact: places().collect(), loose: LooseNames::new(places()) }
    }

    fn find(&self, name: &str) -> Option<usize> {
        self.exact.get(name).copied().or_else(|| self.loose.find(name))
    }

    /// The column of each field of a header.
    fn targets(&self, header: &[(Cow<str>, bool)]) -> Vec<Option<usize>> {
        let mut targets: Vec<_> = header.iter().map(|(name, _)| self.find(name)).collect();
        for field in (0..header.len()).filter(|field| header[*field].0.trim().is_empty()) {
            let column = self.exact.get(&*unnamed(field)).copied();
            if column.is_some() && !targets.contains(&column) {
                targets[field] = column;
            }
        }
        targets
    }
}

/// How one file is laid out.
#[derive(Clone, Debug)]
pub struct CsvLayout {
    pub dialect: CsvDialect,
    /// Where the first record after the header starts.
    pub body_start: usize,
    /// The header's names that are not in the schema.
    pub ignored: Vec<String>,
    /// The column that each field goes to.
    targets: Vec<Option<usize>>,
    /// How many fields a record must have.
    needed: usize,
    /// The columns that a record may have no field for.
    optional: Vec<usize>,
    /// The header has a space after each delimiter, or at its end, so values do too.
    padded: (bool, bool),
    null: String,
}

impl CsvLayout {
    /// The header is the first line that names every column. `None` if it may be yet to come.
    pub fn find(head: &[u8], is_all: bool, options: &CsvOptions, columns: &Columns) -> Result<Option<Self>, String> {
        Self::find_without(head, is_all, options, columns, &vec![false; columns.len()])
    }

    /// The same, but the file need not have the columns that `is_optional` marks. They are null then.
    pub fn find_without(
        head: &[u8],
        is_all: bool,
        options: &CsvOptions,
        columns: &Columns,
        is_optional: &[bool],
    ) -> Result<Option<Self>, String> {
        let required = is_optional.iter().rposition(|is_optional| !is_optional).map_or(0, |last| last + 1);
        let delimiters = options.delimiter.map_or(DELIMITERS.to_vec(), |delimiter| vec![delimiter.0]);
        let layout = |delimiter| Self {
            dialect: CsvDialect { delimiter, quote: options.quote.0 },
            body_start: 0,
            ignored: Vec::new(),
            targets: (0..columns.len()).map(Some).collect(),
            needed: required,
            optional: (required..columns.len()).collect(),
            padded: (false, false),
            null: options.null.clone(),
        };
        if !options.header {
            return Ok(Some(layout(delimiters[0])));
        }
        let known = ColumnNames::new(columns);
        let mut closest: Option<(usize, Vec<&str>)> = None;
        let (mut start, mut lines) = (0, 0);
        while start < head.len() && lines <= MAX_LINES_ABOVE_HEADER {
            let unquoted = CsvDialect { delimiter: b'\n', quote: b'\n' };
            let Some(length) = unquoted.record_end(&head[start..]).or(is_all.then_some(head.len() - start)) else {
                break;
            };
            let line = String::from_utf8_lossy(&head[start..start + length]);
            (start, lines) = (start + length, lines + 1);
            for &delimiter in &delimiters {
                let (mut found, mut names) = (Self { body_start: start, ..layout(delimiter) }, Vec::new());
                if found.dialect.split(line.trim_end_matches(['\r', '\n']), &mut names).is_err() {
                    continue;
                }
                found.targets = known.targets(&names);
                let mut counts = vec![0; columns.len()];
                for column in found.targets.iter().flatten() {
                    counts[*column] += 1;
                }
                let absent: Vec<_> = (0..columns.len()).filter(|column| counts[*column] == 0).collect();
                let missing = absent.iter().filter(|column| !is_optional[**column]);
                let missing: Vec<_> = missing.map(|column| columns[*column].0.as_str()).collect();
                if absent.len() == columns.len() {
                    continue;
                }
                if !missing.is_empty() {
                    if closest.as_ref().is_none_or(|(_, fewest)| missing.len() < fewest.len()) {
                        closest = Some((lines, missing));
                    }
                    continue;
                }
                found.optional = absent;
                found.needed = found.targets.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
                if let Some(twice) = counts.iter().position(|count| *count > 1) {
                    return Err(format!(
                        "{lines}: the header names the column `{}` twice; rename one",
                        columns[twice].0
                    ));
                }
                let unknown = names
                    .iter()
                    .zip(&found.targets)
                    .filter(|((name, _), target)| target.is_none() && !name.trim().is_empty());
                found.ignored = unknown.map(|((name, _), _)| name.trim().to_owned()).collect();
                found.padded = (
                    names.len() > 1 && names[1..].iter().all(|(name, _)| name.starts_with(' ')),
                    line.trim_end_matches(['\r', '\n']).ends_with(' '),
                );
                return Ok(Some(found));
            }
        }
        match closest {
            Some((line, missing)) => {
                Err(format!("{line}: the header lacks `{}`; add it, or take it out of `schema`", missing.join("`, `")))
            }
            None if head.trim_ascii().is_empty() || (!is_all && lines < 5) => Ok(None),
            None if head.contains(&0) => Err(format!("1: {NOT_UTF8}")),
            None => Err(format!(
                "1: no header names the schema's columns in the first {MAX_LINES_ABOVE_HEADER} lines; \
                 set `csv: {{header: false}}` if there is none, or `csv: {{delimiter: …}}` for a rare delimiter"
            )),
        }
    }

    /// Whether every record has a field for this column.
    pub fn has_column(&self, column: usize) -> bool {
        !self.optional.contains(&column)
    }

    /// How the file's records are told apart.
    pub fn framing(&self) -> Framing {
        Framing::Csv(self.dialect)
    }

    /// Semicolons are the delimiter where the comma is the decimal mark.
    pub(super) fn point_may_group(&self) -> bool {
        self.dialect.delimiter == b';'
    }

    /// Says whether the record held a row. `fields` is only a buffer.
    pub(super) fn push<'a>(
        &self,
        text: &'a [u8],
        fields: &mut Vec<(Cow<'a, str>, bool)>,
        record: &mut RecordBuilder,
        conventions: &Conventions,
    ) -> Result<bool, String> {
        self.dialect.split(simdutf8::basic::from_utf8(text).or(Err(NOT_UTF8))?, fields)?;
        let Some(last_filled) = fields.iter().rposition(|(value, _)| !value.trim().is_empty()) else {
            return Ok(false);
        };
        if last_filled >= self.targets.len() || fields.len() < self.needed {
            return Err(format!(
                "the record {} has {} fields where {} are expected; a value that holds the delimiter needs quotes",
                excerpt(&String::from_utf8_lossy(text)),
                fields.len(),
                self.targets.len()
            ));
        }
        for (index, ((value, quoted), target)) in fields.iter().zip(&self.targets).enumerate() {
            let Some(target) = *target else { continue };
            let column = &mut record.columns[target];
            let mut value = &**value;
            if !quoted {
                value = value.strip_prefix(' ').filter(|_| self.padded.0 && index > 0).unwrap_or(value);
                value = if self.padded.1 && index + 1 == fields.len() { value.trim_end_matches(' ') } else { value };
            }
            let pushed = if value == self.null || (column.ty != Type::String && value.trim().is_empty()) {
                column.push_null();
                Ok(())
            } else if matches!(column.values, Values::List(..) | Values::Map(..) | Values::Struct(_)) {
                let mut jiter = parser(value.as_bytes());
                let pushed =
                    jiter.peek().map_err(Into::into).and_then(|peek| column.push_json(&mut jiter, peek, conventions));
                pushed.and_then(|()| Ok(jiter.finish()?)).map_err(|error| error.describe(value.as_bytes()))
            } else {
                column.push(Scalar::Text(value), conventions)
            };
            pushed.map_err(|reason| {
                let means_null =
                    ["null", "\\n", "na", "n/a", "none", "-"].contains(&value.trim().to_lowercase().as_str());
                let hint = if means_null {
                    format!("; if it means null, set `csv: {{null: '{value}'}}`")
                } else {
                    String::new()
                };
                format!("column `{}`: {reason}{hint}", record.names[target])
            })?;
        }
        for column in &self.optional {
            let has_field = self.targets.iter().take(fields.len()).any(|target| *target == Some(*column));
            if !has_field {
                record.columns[*column].push_null();
            }
        }
        Ok(true)
    }
}
