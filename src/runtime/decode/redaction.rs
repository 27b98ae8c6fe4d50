//! Takes the values that the pipeline leaves out or masks out of bad records, and out of the reasons for them.
//!
//! A message whose table is unknown may be of any, so what one table of a source withholds is taken out of all.

use std::collections::HashSet;

use jiter::{Jiter, JiterError, Peek};

use crate::format::types::lake_names;
use crate::pipeline::TablePlan;
use crate::source::SourceTable;
use crate::write::unfillable;

/// The members of a change message that hold rows, or say where they are from.
const ENVELOPES: [&str; 6] = ["payload", "before", "after", "data", "old", "source"];
/// Those that say what happened, and to which table.
const LABELS: [&str; 8] = ["op", "type", "table", "schema", "db", "database", "ts", "tsms"];
/// Those that may hold the statement, with its values.
const STATEMENTS: [&str; 2] = ["sql", "query"];
/// The end of a reason that says what to do, and has no value in it.
const SPECIAL_ADVICE: &str = "; `special_values: set_null` stores null";

/// A column's or a member's name, so that all spellings of it are equal.
fn folded(name: &str) -> String {
    let letters = lake_names([name]).concat().to_ascii_lowercase();
    letters.replace('_', "")
}

/// What may be shown of one source's records. All names are [`folded`].
#[derive(Default)]
pub struct Redaction {
    /// The columns whose values some table does not hold.
    withheld: HashSet<String>,
    /// All columns of the source.
    known: HashSet<String>,
    /// The columns and conditions that are computed from withheld values.
    derived: HashSet<String>,
}

impl Redaction {
    pub fn new(tables: &[TablePlan], source_tables: &[SourceTable]) -> Self {
        let mut redaction = Self::default();
        for table in tables {
            let columns = &source_tables[table.source_table].columns;
            redaction.known.extend(columns.iter().map(|(name, _)| folded(name)));
            redaction.withheld.extend(table.withheld.iter().map(|name| folded(name)));
            redaction.derived.extend(table.lineage.masks.keys().map(|name| folded(name)));
            if table.withheld.iter().any(|name| table.transform.computes_from(name)) {
                redaction.derived.extend(["where", "delete_when"].map(folded));
            }
        }
        redaction
    }

    /// Whether everything may be shown.
    pub fn is_empty(&self) -> bool {
        self.withheld.is_empty()
    }

    /// The record without what is withheld. `None` if it is no JSON object, so that its values cannot be told apart.
    pub fn record(&self, raw: String) -> Option<String> {
        if self.is_empty() {
            return Some(raw);
        }
        // This also bounds the depth.
        let mut whole = Jiter::new(raw.as_bytes()).with_allow_inf_nan();
        whole.next_skip().and_then(|()| whole.finish()).ok()?;
        let mut jiter = Jiter::new(raw.as_bytes()).with_allow_inf_nan();
        if jiter.peek().ok()? != Peek::Object {
            return None;
        }
        self.object(&mut jiter, true).ok()
    }

    /// An envelope keeps only the members that are known to be harmless, and a column's value all but the withheld.
    fn object(&self, jiter: &mut Jiter, is_envelope: bool) -> Result<String, JiterError> {
        let mut members = Vec::new();
        let mut key = jiter.known_object()?.map(str::to_owned);
        while let Some(written) = key {
            let name = folded(&written);
            let peek = jiter.peek()?;
            let is_nested = matches!(peek, Peek::Object | Peek::Array);
            let holds_rows = is_envelope && is_nested && ENVELOPES.contains(&&*name);
            let is_label = !is_nested && LABELS.contains(&&*name);
            let is_column = self.known.contains(&name) && !STATEMENTS.contains(&&*name);
            if !self.withheld.contains(&name) && (!is_envelope || holds_rows || is_label || is_column) {
                let value = self.value(jiter, peek, holds_rows)?;
                members.push(format!("{}:{value}", serde_json::Value::from(written)));
            } else {
                jiter.known_skip(peek)?;
            }
            key = jiter.next_key()?.map(str::to_owned);
        }
        Ok(format!("{{{}}}", members.join(",")))
    }

    fn value(&self, jiter: &mut Jiter, peek: Peek, is_envelope: bool) -> Result<String, JiterError> {
        match peek {
            Peek::Object => self.object(jiter, is_envelope),
            Peek::Array => {
                let mut items = Vec::new();
                let mut next = jiter.known_array()?;
                while let Some(peek) = next {
                    items.push(self.value(jiter, peek, is_envelope)?);
                    next = jiter.array_step()?;
                }
                Ok(format!("[{}]", items.join(",")))
            }
            _ => {
                let start = jiter.current_index();
                jiter.known_skip(peek)?;
                let written = String::from_utf8_lossy(jiter.slice_to_current(start));
                Ok(if is_envelope { "null".to_owned() } else { written.into_owned() })
            }
        }
    }

    /// The reason without what is withheld. Unless the record `has_names`, a value may be in another's place.
    pub fn reason(&self, reason: String, has_names: bool) -> String {
        if self.is_empty() {
            return reason;
        }
        let named = reason.strip_prefix("column ").unwrap_or(&reason).strip_prefix('`');
        if let Some((subject, _)) = named.and_then(|named| named.split_once('`')) {
            let is_secret = |name: &str| self.withheld.contains(&folded(name)) || self.derived.contains(&folded(name));
            let is_secret = is_secret(subject) || subject.split(['.', '[']).any(is_secret);
            if is_secret && reason != unfillable(subject) {
                let advice = if reason.ends_with(SPECIAL_ADVICE) { SPECIAL_ADVICE } else { "" };
                return format!(
                    "`{subject}` fails for a value that is not shown, because `columns` masks or drops it{advice}"
                );
            }
            if has_names {
                return reason;
            }
        }
        match reason.find('"').zip(reason.rfind('"')) {
            Some((first, last)) if first < last => format!("{}…{}", &reason[..=first], &reason[last..]),
            Some((first, _)) => format!("{}…", &reason[..=first]),
            None => reason,
        }
    }
}
