//! Keys that Debezium may have made up.
//!
//! Postgres logs only the replica identity of a row that goes away. In the before-image, Debezium fills each other
//! column that is NOT NULL with its default, or else with zero. A delete by such a value would hit another row.

use super::Decoded;
use super::event::debezium::{is_placeholder, unwrap};
use super::event::{key_names, pick};
use super::json::{members, unescaped};
use super::message::Format;
use super::shape::{FieldSchemas, ValueSchema};

/// A before-image that has zeros, and does not show that it is the whole row.
pub struct PartialImage {
    pub(super) row: usize,
    /// The columns outside the message's key that hold zero or their default, and all that hold something else.
    zeros: Vec<String>,
    values: Vec<String>,
    has_message_key: bool,
}

/// Whether `json` is what Debezium fills in for a value of some type.
#[inline]
pub fn is_zero(json: &[u8]) -> bool {
    let text = json.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(json);
    let time = text.strip_prefix(b"1970-01-01").unwrap_or(text);
    let is_zero_time = time.len() < text.len() || time.starts_with(b"00:");
    match text {
        b"" | b"0" | b"false" | b"AA==" | b"[]" | b"{}" | br#"{"scale":0,"value":"AA=="}"# => true,
        [b'0', b'.', fraction @ ..] => fraction.iter().all(|digit| *digit == b'0'),
        _ => is_zero_time && time.iter().all(|byte| b"0:.TZ+".contains(byte)),
    }
}

impl PartialImage {
    /// Looks at the before-image of `event`, whose rows have `fields`. `lake_name` gives a column's name in the table.
    #[cold]
    pub(super) fn of(
        row: usize,
        event: &[u8],
        message_key: &[u8],
        fields: &FieldSchemas,
        lake_name: impl Fn(String) -> String,
    ) -> Option<Self> {
        let [before, source] = pick(unwrap(event, &[]).ok()?.1, ["before", "source"]).ok()?;
        if !matches!(pick(source?, ["connector"]).ok()?, [Some(b"\"postgresql\"")]) {
            return None;
        }
        let key = key_names(&[], message_key, Format::DebeziumJson);
        let mut image = Self { row, zeros: Vec::new(), values: Vec::new(), has_message_key: !key.is_empty() };
        for (written, value) in members(before?).ok()? {
            if value == b"null" || is_placeholder(value) {
                continue;
            }
            let (name, is_in_key) = (unescaped(written), key.contains(&written));
            let shape = fields.iter().find(|(field, _)| *field == name).map(|(_, shape)| shape);
            if let Some(shape) = shape.filter(|shape| !is_default(shape, value)) {
                let is_outside_identity = image.has_message_key && !is_in_key;
                if shape.is_nullable || (is_outside_identity && !is_zero(value)) {
                    return None;
                }
            }
            let is_filler = is_zero(value) || shape.is_some_and(|shape| is_default(shape, value));
            match (is_filler, is_in_key) {
                (true, true) => {}
                (true, false) => image.zeros.push(lake_name(name)),
                (false, _) => image.values.push(lake_name(name)),
            }
        }
        Some(image)
    }
}

/// Whether `json` is the default of a field.
pub fn is_default(shape: &ValueSchema, json: &[u8]) -> bool {
    shape.default.is_some() && serde_json::from_slice(json).ok() == shape.default
}

impl Decoded {
    /// The rows that would delete by a made-up value, in a table whose rows these columns identify, with the reason.
    pub fn made_up_keys(&self, identifying: &[String]) -> Vec<(usize, String)> {
        let mut bad = Vec::new();
        for image in &self.partial_images {
            let Some(column) = image.zeros.iter().find(|name| identifying.contains(name)) else { continue };
            // Without the message's key, only a value in another column shows that the identity lies elsewhere.
            if image.has_message_key || image.values.iter().any(|name| !identifying.contains(name)) {
                let reason = format!(
                    "column `{column}`: the old row has zero or the default there, which Debezium makes up outside \
                     the replica identity, so it is unknown which row goes away; use the database's key as `key`, or \
                     set the table's REPLICA IDENTITY to FULL and then `row_image: full` in the source"
                );
                bad.push((image.row, reason));
            }
        }
        bad
    }
}
