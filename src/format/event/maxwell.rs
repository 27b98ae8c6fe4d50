//! Maxwell's messages. Each has one row, and no types.

use super::{Change, ChangeEvent, RowChange, pick, refuse, shown};
use crate::format::json::JsonError;

const WITHOUT_ROWS: [&[u8]; 4] = [b"\"table-", b"\"database-", b"\"bootstrap-start\"", b"\"bootstrap-complete\""];

/// Opens the envelope of one Maxwell message. Its row stays JSON.
pub fn parse(text: &[u8]) -> Result<ChangeEvent<'_>, JsonError> {
    let [kind, data, old, database, table, key] =
        pick(text, ["type", "data", "old", "database", "table", "primary_key_columns"])?;
    let change = match (kind, data) {
        (Some(b"\"insert\"" | b"\"bootstrap-insert\""), Some(row)) => Change::Row(RowChange::Insert(row)),
        (Some(b"\"update\""), Some(row)) => Change::Row(RowChange::patch(old, row)),
        (Some(b"\"delete\""), Some(row)) => Change::Row(RowChange::Delete(row)),
        (Some(kind), _) if WITHOUT_ROWS.iter().any(|start| kind.starts_with(start)) => Change::Nothing,
        (Some(kind), Some(_)) => return refuse(format!("`type` is {}, not insert, update or delete", shown(kind))),
        _ => return refuse("the record lacks `type` or `data`, so it is no Maxwell message; check `format`"),
    };
    let [schema, table, key] = [database, table, key].map(Option::unwrap_or_default);
    Ok(ChangeEvent { schema, table, key, change, ..ChangeEvent::default() })
}
