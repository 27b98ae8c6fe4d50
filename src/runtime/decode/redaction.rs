//! Takes the values that the pipeline leaves out or masks out of bad records, and out of the reasons for them.
//!
//! A message whose table is unknown may be of any, so what one table of a source withholds is taken out of all.

use std::collections::HashSet;
use std::sync::LazyLock;

use jiter::{Jiter, JiterError, Peek};
use regex::Regex;
use serde_json::Value;

use crate::format::OtherFields;
use crate::format::types::{Type, lake_names};
use crate::pipeline::SourcePlan;
use crate::write::unfillable;

/// The members of a change message that hold rows, or say where they are from.
const ENVELOPES: [&str; 6] = ["payload", "before", "after", "data", "old", "source"];
/// Those of them that hold rows.
pub const IMAGES: [&str; 4] = ["before", "after", "data", "old"];
/// Those that say what happened, and to which table.
const LABELS: [&str; 8] = ["op", "type", "table", "schema", "db", "database", "ts", "tsms"];
/// Those that may hold the statement, with its values.
const STATEMENTS: [&str; 2] = ["sql", "query"];
/// The end of a reason that says what to do, and has no value in it.
const SPECIAL_ADVICE: &str = "; `special_values: set_null` stores null";
/// A member's name in JSON that does not parse.
static MEMBER_NAME: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#""([^"]*)"\s*:"#).expect("it is a valid pattern"));

/// A column's or a member's name, so that all spellings of it are equal.
fn folded(name: &str) -> String {
    let letters = lake_names([name]).concat().to_ascii_lowercase();
    letters.replace('_', "")
}

/// Whether `ty` has each field within `value`.
fn has_only_fields_of(ty: &Type, value: &Value) -> bool {
    match (ty, value) {
        (Type::Struct(fields), Value::Object(members)) => members.iter().all(|(name, value)| {
            let name = folded(name);
            fields.iter().any(|(field, ty)| folded(field) == name && has_only_fields_of(ty, value))
        }),
        (Type::Map(item), Value::Object(members)) => members.values().all(|value| has_only_fields_of(item, value)),
        (Type::Array(item), Value::Array(items)) => items.iter().all(|value| has_only_fields_of(item, value)),
        (Type::Struct(_) | Type::Map(_) | Type::Array(_), Value::Object(_) | Value::Array(_)) => false,
        _ => true,
    }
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
    /// The columns that have fields within them, with their types.
    nested: Vec<(String, Type)>,
    /// Whether some table could not be planned, so that it is unknown what that withholds.
    has_unplanned_table: bool,
}

impl Redaction {
    /// Gathers what any table of the plan leaves out or masks.
    pub fn new(plan: &SourcePlan) -> Self {
        let mut redaction = Self { has_unplanned_table: !plan.misfits.is_empty(), ..Self::default() };
        for input in plan.tables.iter().flat_map(|table| &table.inputs) {
            let columns = &input.table.columns;
            let nested = columns.iter().filter(|(_, ty)| matches!(ty, Type::Array(_) | Type::Map(_) | Type::Struct(_)));
            redaction.nested.extend(nested.map(|(name, ty)| (folded(name), ty.clone())));
            redaction.known.extend(columns.iter().map(|(name, _)| folded(name)));
            redaction.withheld.extend(input.withheld.iter().map(|name| folded(name)));
            redaction.derived.extend(input.lineage.masks.keys().map(|name| folded(name)));
            if input.withheld.iter().any(|name| input.transform.computes_from(name)) {
                redaction.derived.extend(["where", "delete_when"].map(folded));
            }
        }
        redaction
    }

    /// Whether a record can have no value that is withheld, nor one of a field that the source's `schema` lacks.
    pub fn may_show_whole(&self, raw: &str, other_fields: OtherFields) -> bool {
        if !self.withheld.is_empty() || self.has_unplanned_table || other_fields == OtherFields::InEveryLine {
            return false;
        }
        if other_fields == OtherFields::Nowhere {
            return true;
        }
        match serde_json::from_str(raw) {
            Ok(message) if other_fields == OtherFields::InImages => self.has_only_columns_in_images(&message),
            Ok(row) => self.has_only_columns(&row),
            Err(_) => MEMBER_NAME.captures_iter(raw).map(|found| folded(&found[1])).all(|name| {
                let is_of_envelope = ENVELOPES.contains(&&*name) || LABELS.contains(&&*name);
                self.known.contains(&name) || (is_of_envelope && other_fields == OtherFields::InImages)
            }),
        }
    }

    fn has_only_columns(&self, rows: &Value) -> bool {
        match rows {
            Value::Object(row) => row.iter().all(|(name, value)| {
                let name = folded(name);
                self.known.contains(&name) && self.has_only_known_fields(&name, value)
            }),
            Value::Array(rows) => rows.iter().all(|row| self.has_only_columns(row)),
            _ => true,
        }
    }

    fn has_only_known_fields(&self, column: &str, value: &Value) -> bool {
        self.nested.iter().all(|(name, ty)| name != column || has_only_fields_of(ty, value))
    }

    fn has_only_columns_in_images(&self, message: &Value) -> bool {
        let Value::Object(members) = message else { return self.has_only_columns(message) };
        members.iter().all(|(name, value)| match &*folded(name) {
            "payload" => self.has_only_columns_in_images(value),
            name => !IMAGES.contains(&name) || self.has_only_columns(value),
        })
    }

    /// The record with only the columns that are stored. `None` if it is no JSON object, so that its values cannot be
    /// told apart.
    pub fn record(&self, raw: &str) -> Option<String> {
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
                let has_known_fields = |parsed: Value| self.has_only_known_fields(&name, &parsed);
                if !(is_envelope && is_nested) || holds_rows || serde_json::from_str(&value).is_ok_and(has_known_fields)
                {
                    members.push(format!("{}:{value}", Value::from(written)));
                }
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
