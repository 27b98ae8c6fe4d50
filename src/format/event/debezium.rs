//! Debezium's change events, bare or wrapped with their schema.

use jiter::{Jiter, Peek};

use super::{Change, ChangeEvent, MessageSchema, RowChange, pick, refuse, shown};
use crate::format::json::{JsonError, members, parser, skip};

/// What stands for a value that the database left out: as text, as base64 and hex, in arrays and in an hstore.
const PLACEHOLDERS: [&[u8]; 9] = [
    br#""__debezium_unavailable_value""#,
    br#""X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==""#,
    br#""5f5f646562657a69756d5f756e617661696c61626c655f76616c7565""#,
    br#""{\"__debezium_unavailable_value\":\"__debezium_unavailable_value\"}""#,
    br#"{"__debezium_unavailable_value":"__debezium_unavailable_value"}"#,
    br#"["__debezium_unavailable_value"]"#,
    br#"["X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ=="]"#,
    br#"["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]"#,
    b"[95,95,100,101,98,101,122,105,117,109,95,117,110,97,118,97,105,108,97,98,108,101,95,118,97,108,117,101]",
];

/// Whether `json` begins with a placeholder.
#[inline(always)]
pub fn is_placeholder(json: &[u8]) -> bool {
    may_be_placeholder(json) && begins_with_placeholder(json)
}

/// False for nearly every string that is none, by its first bytes.
#[inline(always)]
pub fn may_be_placeholder(json: &[u8]) -> bool {
    // Whole words are compared, as a branch for each byte would be mispredicted on random text.
    let may_be = |start: &[u8; 4]| {
        let is = |word: &[u8; 4]| u32::from_le_bytes(*start) == u32::from_le_bytes(*word);
        is(br#""__d"#) | is(br#""X19"#) | is(br#""5f5"#) | is(br#""{\""#) | matches!(start[0], b'[' | b'{')
    };
    json.first_chunk().is_some_and(may_be)
}

#[inline(never)]
fn begins_with_placeholder(json: &[u8]) -> bool {
    PLACEHOLDERS.iter().any(|form| {
        let mut bytes = json.iter().filter(|byte| !byte.is_ascii_whitespace() || json[0] == b'"');
        form.iter().all(|byte| bytes.next() == Some(byte))
    })
}

/// The schema, which is empty if there is none, and the payload. `last_schema` spares reading the same one again.
pub fn unwrap<'a>(text: &'a [u8], last_schema: &'a [u8]) -> Result<(&'a [u8], &'a [u8]), JsonError> {
    let rest = text.strip_prefix(b"{\"schema\":").and_then(|rest| rest.strip_prefix(last_schema));
    if let Some(payload) = rest.and_then(|rest| rest.strip_prefix(b",\"payload\":")?.strip_suffix(b"}"))
        && skip(&mut parser(payload)).is_ok_and(|span| span == (0..payload.len()))
    {
        return Ok((last_schema, payload));
    }
    if text == b"null" || !matches!(parser(text).next_object_bytes()?, Some(b"schema" | b"payload")) {
        return Ok((&[], text));
    }
    let members = members(text)?;
    let member = |name: &[u8]| members.iter().find(|(key, _)| *key == name).map(|(_, value)| *value);
    Ok((member(b"schema").filter(|schema| *schema != b"null").unwrap_or_default(), member(b"payload").unwrap_or(text)))
}

/// What a member of an event is.
#[derive(Clone, Copy, PartialEq)]
pub enum EventMember {
    Before,
    After,
    Op,
    Source,
    /// One of the two that [`unwrap`] looks for.
    Wrapper,
    Other,
}

impl EventMember {
    /// The member with this name. Letter case counts only in `schema` and `payload`.
    #[inline]
    pub fn named(name: &[u8]) -> Self {
        let is = |wanted: &[u8]| name.eq_ignore_ascii_case(wanted);
        match name {
            b"schema" | b"payload" => Self::Wrapper,
            _ if is(b"before") => Self::Before,
            _ if is(b"after") => Self::After,
            _ if is(b"op") => Self::Op,
            _ if is(b"source") => Self::Source,
            _ => Self::Other,
        }
    }
}

/// `read_after` passes over the after-image, and may decode it on the way. It is given only where the table and
/// its types are known beforehand, so `source` is not read then.
#[inline]
pub fn parse<'a>(
    schema: &'a [u8],
    text: &'a [u8],
    mut read_after: Option<impl FnMut(&mut Jiter) -> Result<(), JsonError>>,
) -> Result<ChangeEvent<'a>, JsonError> {
    let mut event = ChangeEvent::default();
    if text == b"null" {
        return Ok(event);
    }
    let (mut before, mut after, mut op, mut source) = (None, None, None, None);
    let mut jiter = parser(text);
    let mut key = jiter.next_object_bytes()?;
    while let Some(name) = key {
        match (EventMember::named(name), jiter.peek()?) {
            (_, Peek::Null) => jiter.known_null()?,
            (EventMember::Before, _) => before = Some(&text[skip(&mut jiter)?]),
            (EventMember::After, _) => {
                let start = jiter.current_index();
                match &mut read_after {
                    Some(read) => read(&mut jiter)?,
                    None => jiter.next_skip()?,
                }
                after = Some(&text[start..jiter.current_index()]);
            }
            (EventMember::Op, _) => op = Some(&text[skip(&mut jiter)?]),
            (EventMember::Source, Peek::Object) => source = Some(&text[skip(&mut jiter)?]),
            _ => jiter.next_skip()?,
        }
        key = jiter.next_key_bytes()?;
    }
    jiter.finish()?;

    if read_after.is_none() {
        let [connector, db, within, table] = pick(source.unwrap_or(b"{}"), ["connector", "db", "schema", "table"])?;
        event.database = within.and(db).unwrap_or_default();
        event.schema = within.or(db).unwrap_or_default();
        event.table = table.unwrap_or_default();
        let is_mysql = is_mysql(connector);
        event.is_mysql = is_mysql;
        event.types =
            if schema.is_empty() { MessageSchema::Unknown } else { MessageSchema::Connect { schema, is_mysql } };
    }
    event.change = change(op, before, after, text)?;
    Ok(event)
}

/// Whether an event's `source.connector` is that of MySQL or MariaDB.
pub fn is_mysql(connector: Option<&[u8]>) -> bool {
    matches!(connector, Some(b"\"mysql\"" | b"\"mariadb\""))
}

/// Whether an event with this `op` is a create, a snapshot's read or an update.
#[inline(always)]
pub fn writes_row(op: Option<&[u8]>) -> bool {
    matches!(op, Some([b'"', letter, b'"']) if (*letter == b'c') | (*letter == b'r') | (*letter == b'u'))
}

/// What the event `text` does, by these of its members.
#[inline]
pub fn change<'a>(
    op: Option<&[u8]>,
    before: Option<&'a [u8]>,
    after: Option<&'a [u8]>,
    text: &[u8],
) -> Result<Change<'a>, JsonError> {
    Ok(match (op, before, after) {
        (Some(b"\"c\"" | b"\"r\""), None, Some(after)) => Change::Row(RowChange::Insert(after)),
        (_, before, Some(after)) if writes_row(op) => Change::Row(RowChange::Update { before, after }),
        (Some(b"\"d\""), Some(before), _) => Change::Row(RowChange::Delete(before)),
        (Some(b"\"t\""), ..) => Change::Truncate,
        // A logical message carries no row.
        (Some(b"\"m\""), None, None) => Change::Nothing,
        _ if writes_row(op) => return refuse("the event writes a row, but its `after` is null"),
        (Some(b"\"d\""), ..) => {
            return refuse("the delete has no `before`, so its key is unknown; give the table a replica identity");
        }
        (Some(op), ..) => return refuse(format!("`op` is {}, not c, r, u, d or t", shown(op))),
        (None, None, None) if is_bookkeeping(text)? => Change::Nothing,
        (None, ..) => {
            return refuse("the record has no `op`, so it is no Debezium event; plain records need `format: json`");
        }
    })
}

/// A schema change, the bound of a transaction, or a heartbeat.
fn is_bookkeeping(text: &[u8]) -> Result<bool, JsonError> {
    let [source, ddl, changes, status] = pick(text, ["source", "ddl", "tableChanges", "status"])?;
    Ok((source.is_some() && ddl.or(changes).is_some())
        || matches!(status, Some(b"\"BEGIN\"" | b"\"END\""))
        || matches!(members(text)?[..], [(b"ts_ms", _)]))
}

/// Whether the second event may finish a change of key that the first began, and needs that row's values.
/// Without a second, whether any could.
pub fn continues_key_change(first: &[u8], second: Option<&[u8]>) -> bool {
    let change = |text| {
        let (_, payload) = unwrap(text, &[]).ok()?;
        Some(parse(&[], payload, Some(|jiter: &mut Jiter| Ok(jiter.next_skip()?))).ok()?.change)
    };
    let lacks_values = |row| members(row).is_ok_and(|all| all.iter().any(|(_, value)| is_placeholder(value)));
    matches!(change(first), Some(Change::Row(RowChange::Delete(_))))
        && second.is_none_or(
            |second| matches!(change(second), Some(Change::Row(RowChange::Insert(after))) if lacks_values(after)),
        )
}
