//! The events of the binary log, as far as they can be read without knowing a table.
//!
//! Invariant: an event is only passed over if its type is known to carry no row, or the server marks it so.

use std::collections::BTreeMap;

use mysql_async::binlog::EventType::*;
use mysql_async::binlog::events::{AnonymousGtidEvent, Event, GtidEvent};

use super::offset::Gtids;
use super::statement::Name;
use crate::format::mysql::{Cursor, RowsEventKind, inflate};

const IGNORABLE: u16 = 0x80;

/// The types of event that the client library has no name for. All but the first are MariaDB's.
const HEARTBEAT_V2: u8 = 41;
const ANNOTATE_ROWS: u8 = 160;
const BINLOG_CHECKPOINT: u8 = 161;
const MARIADB_GTID: u8 = 162;
const GTID_LIST: u8 = 163;
const START_ENCRYPTION: u8 = 164;
const QUERY_COMPRESSED: u8 = 165;
const WRITE_ROWS_COMPRESSED_V1: u8 = 166;
const UPDATE_ROWS_COMPRESSED_V1: u8 = 167;
const DELETE_ROWS_COMPRESSED_V1: u8 = 168;
const WRITE_ROWS_COMPRESSED: u8 = 169;
const UPDATE_ROWS_COMPRESSED: u8 = 170;
const DELETE_ROWS_COMPRESSED: u8 = 171;

/// How an event of rows is laid out.
#[derive(Clone, Copy, PartialEq)]
enum RowsVersion {
    V1,
    /// It has extra data before its columns.
    V2,
}

/// How its rows are written.
#[derive(Clone, Copy)]
enum RowsEncoding {
    Plain,
    Compressed,
    JsonDifferences,
}

/// An event of the binary log, with its end and its size in bytes.
pub struct Logged {
    /// The low 32 bits of its end in its file, or 0 if the server made it up.
    pub end: u32,
    pub size: u32,
    /// In microseconds since 1970. Only MySQL logs fractions of a second, where a transaction starts.
    pub time: i64,
    pub body: EventBody,
}

/// What an event means to a reader of the log.
pub enum EventBody {
    Rotate {
        file: String,
        position: u64,
    },
    Format {
        begun: u32,
    },
    /// A transaction starts. One that is not `enclosed` ends with its first statement, unless that is BEGIN.
    Start {
        gtid: Option<Gtids>,
        enclosed: bool,
        is_xa: bool,
    },
    /// The rest of the transaction was compressed into this event, and follows it.
    Packed,
    Query(QueryEvent),
    Map(TableMap),
    Rows(RowsEvent),
    Commit,
    /// Ends the first phase of an XA transaction, or its only one.
    Prepare {
        commits: bool,
    },
    /// Any table may have changed, for this reason.
    Opaque(&'static str),
    Nothing,
    Unreadable(u8),
}

/// A statement in the log, with the default database and the settings of its session.
pub struct QueryEvent {
    pub schema: String,
    pub text: Vec<u8>,
    pub sql_mode: u64,
    /// That of the client, whose character set the text is in.
    pub collation: u64,
}

/// A table map event, which gives a table the id that the row events after it use.
pub struct TableMap {
    pub id: u64,
    pub table: Name,
    /// The columns' types and metadata.
    pub columns: Vec<u8>,
}

/// The rows that an event writes, updates or deletes. `map` is the id of their [`TableMap`].
pub struct RowsEvent {
    pub map: u64,
    pub action: RowsEventKind,
    /// The images, or why they are not whole rows.
    pub rows: Result<Vec<u8>, &'static str>,
}

impl Logged {
    /// It never fails: an event that cannot be read becomes [`EventBody::Unreadable`].
    pub fn parse(event: &Event) -> Self {
        let header = event.header();
        let body = body(event).unwrap_or(EventBody::Unreadable(header.event_type_raw()));
        Self { end: header.log_pos(), size: header.event_size(), time: time(event), body }
    }
}

fn time(event: &Event) -> i64 {
    let header = event.header();
    let gtid: Option<GtidEvent> = match header.event_type() {
        Ok(GTID_EVENT | GTID_TAGGED_LOG_EVENT) => event.read_event().ok(),
        Ok(ANONYMOUS_GTID_EVENT) => event.read_event().ok().map(|AnonymousGtidEvent(gtid)| gtid),
        _ => None,
    };
    let committed = gtid.map(|gtid| gtid.original_commit_timestamp()).filter(|micros| *micros > 0);
    committed.unwrap_or(u64::from(header.timestamp()) * 1_000_000) as i64
}

fn body(event: &Event) -> Option<EventBody> {
    let (header, mut data) = (event.header(), Cursor(event.data()));
    let Ok(kind) = header.event_type() else { return unnamed_body(event) };
    let plain = |data, action, version| rows(data, action, version, RowsEncoding::Plain);
    Some(match kind {
        ROTATE_EVENT => {
            let (position, mut name) = (data.little(8)?, data.0);
            // The first comes before the description that tells the client of checksums.
            if event.checksum().is_none() && has_checksum(event) {
                name = name.get(..name.len().checked_sub(4)?)?;
            }
            EventBody::Rotate { file: text(name), position }
        }
        FORMAT_DESCRIPTION_EVENT => EventBody::Format { begun: header.timestamp() },
        ANONYMOUS_GTID_EVENT => EventBody::Start { gtid: None, enclosed: false, is_xa: false },
        GTID_EVENT | GTID_TAGGED_LOG_EVENT => {
            let gtid: GtidEvent = event.read_event().ok()?;
            let uuid = uuid::Uuid::from_bytes(gtid.sid());
            let source = gtid.tag().map_or_else(|| uuid.to_string(), |tag| format!("{uuid}:{tag}"));
            let gtid = Gtids::Mysql(BTreeMap::from([(source, vec![(gtid.gno(), gtid.gno())])]));
            EventBody::Start { gtid: Some(gtid), enclosed: false, is_xa: false }
        }
        TRANSACTION_PAYLOAD_EVENT => EventBody::Packed,
        QUERY_EVENT => EventBody::Query(query(data, false)?),
        TABLE_MAP_EVENT => {
            let (id, _flags) = (data.little(6)?, data.take(2)?);
            let mut name = || Some((text(data.prefixed(1)?), data.byte()?).0);
            EventBody::Map(TableMap { id, table: (name()?, name()?), columns: data.0.to_vec() })
        }
        WRITE_ROWS_EVENT_V1 => plain(data, RowsEventKind::Insert, RowsVersion::V1)?,
        UPDATE_ROWS_EVENT_V1 => plain(data, RowsEventKind::Update, RowsVersion::V1)?,
        DELETE_ROWS_EVENT_V1 => plain(data, RowsEventKind::Delete, RowsVersion::V1)?,
        WRITE_ROWS_EVENT => plain(data, RowsEventKind::Insert, RowsVersion::V2)?,
        UPDATE_ROWS_EVENT => plain(data, RowsEventKind::Update, RowsVersion::V2)?,
        DELETE_ROWS_EVENT => plain(data, RowsEventKind::Delete, RowsVersion::V2)?,
        PARTIAL_UPDATE_ROWS_EVENT => rows(data, RowsEventKind::Update, RowsVersion::V2, RowsEncoding::JsonDifferences)?,
        XID_EVENT => EventBody::Commit,
        XA_PREPARE_LOG_EVENT => EventBody::Prepare { commits: data.byte()? != 0 },
        EXECUTE_LOAD_QUERY_EVENT => {
            EventBody::Opaque("LOAD DATA was logged as a statement; set binlog_format to ROW in every session")
        }
        INCIDENT_EVENT => EventBody::Opaque("the server has logged an incident: it could not log some changes"),
        // What only accompanies a statement.
        INTVAR_EVENT | RAND_EVENT | USER_VAR_EVENT | ROWS_QUERY_EVENT => EventBody::Nothing,
        BEGIN_LOAD_QUERY_EVENT | APPEND_BLOCK_EVENT | DELETE_FILE_EVENT => EventBody::Nothing,
        STOP_EVENT | HEARTBEAT_EVENT | IGNORABLE_EVENT | PREVIOUS_GTIDS_EVENT => EventBody::Nothing,
        TRANSACTION_CONTEXT_EVENT | VIEW_CHANGE_EVENT => EventBody::Nothing,
        _ => unnamed_body(event)?,
    })
}

fn unnamed_body(event: &Event) -> Option<EventBody> {
    let (header, mut data) = (event.header(), Cursor(event.data()));
    let compressed = |data, action, version| rows(data, action, version, RowsEncoding::Compressed);
    Some(match header.event_type_raw() {
        MARIADB_GTID => {
            let (number, domain, flags) = (data.little(8)?, data.little(4)? as u32, data.byte()?);
            let gtid = Gtids::Mariadb(vec![(domain, header.server_id(), number)]);
            EventBody::Start { gtid: Some(gtid), enclosed: flags & 1 == 0, is_xa: flags & 64 != 0 }
        }
        QUERY_COMPRESSED => EventBody::Query(query(data, true)?),
        WRITE_ROWS_COMPRESSED_V1 => compressed(data, RowsEventKind::Insert, RowsVersion::V1)?,
        UPDATE_ROWS_COMPRESSED_V1 => compressed(data, RowsEventKind::Update, RowsVersion::V1)?,
        DELETE_ROWS_COMPRESSED_V1 => compressed(data, RowsEventKind::Delete, RowsVersion::V1)?,
        WRITE_ROWS_COMPRESSED => compressed(data, RowsEventKind::Insert, RowsVersion::V2)?,
        UPDATE_ROWS_COMPRESSED => compressed(data, RowsEventKind::Update, RowsVersion::V2)?,
        DELETE_ROWS_COMPRESSED => compressed(data, RowsEventKind::Delete, RowsVersion::V2)?,
        HEARTBEAT_V2 | ANNOTATE_ROWS | BINLOG_CHECKPOINT | GTID_LIST | START_ENCRYPTION => EventBody::Nothing,
        _ => (header.flags_raw() & IGNORABLE != 0).then_some(EventBody::Nothing)?,
    })
}

fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}

fn has_checksum(event: &Event) -> bool {
    let mut bytes = Vec::new();
    let written = event.write(mysql_async::binlog::BinlogVersion::Version4, &mut bytes);
    written.is_ok() && bytes.split_last_chunk().is_some_and(|(rest, sum)| crc32fast::hash(rest).to_le_bytes() == *sum)
}

fn query(mut data: Cursor, is_compressed: bool) -> Option<QueryEvent> {
    let (_thread_and_time, schema_length, _error) = (data.take(8)?, data.byte()?, data.take(2)?);
    let mut status = Cursor(data.prefixed(2)?);
    let (schema, _end) = (text(data.take(schema_length.into())?), data.byte()?);
    let text = if is_compressed { inflate(data.0)?.into_owned() } else { data.0.to_vec() };
    let mut query = QueryEvent { schema, text, sql_mode: 0, collation: 0 };
    // The session's settings have no lengths, but these come first.
    loop {
        match status.byte() {
            Some(0 | 3) => drop(status.take(4)?),
            Some(6) => drop(status.prefixed(1)?),
            Some(1) => query.sql_mode = status.little(8)?,
            Some(4) => return Some(QueryEvent { collation: status.little(2)?, ..query }),
            _ => return Some(query),
        }
    }
}

fn rows(mut data: Cursor, action: RowsEventKind, version: RowsVersion, encoding: RowsEncoding) -> Option<EventBody> {
    let (map, _flags) = (data.little(6)?, data.take(2)?);
    if version == RowsVersion::V2 {
        let extra = data.little(2)?.checked_sub(2)?;
        data.take(extra as usize)?;
    }
    let (columns, mut is_whole) = (data.count()?, true);
    for _ in action.images() {
        let present = data.take(columns.div_ceil(8))?;
        is_whole &= (0..columns).all(|column| present[column / 8] & 1 << (column % 8) != 0);
    }
    let rows = match encoding {
        _ if !is_whole => Err("a change was logged without all its columns; set binlog_row_image to FULL everywhere"),
        RowsEncoding::JsonDifferences => {
            Err("a JSON value was logged as a difference; leave binlog_row_value_options empty everywhere")
        }
        RowsEncoding::Compressed => Ok(inflate(data.0)?.into_owned()),
        RowsEncoding::Plain => Ok(data.0.to_vec()),
    };
    Some(EventBody::Rows(RowsEvent { map, action, rows }))
}
