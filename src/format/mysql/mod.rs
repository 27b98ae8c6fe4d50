//! MySQL's and MariaDB's rows to changes.
//!
//! Invariant: a value that was selected and the same value in the binary log both become one [`MysqlValue`],
//! and only that is converted for the table.

mod charset;
mod cursor;
mod json;
mod kind;
mod packed;
mod value;

use std::sync::Arc;

use mysql_async::Value as Selected;

pub use self::charset::Charset;
pub use self::cursor::Cursor;
pub use self::kind::{Length, MysqlType};
pub use self::packed::{Packing, inflate};
use self::value::{MysqlValue, Refusal};
use super::special::ColumnSpecials;
use super::{ChangeBuilder, Specials, escaped};
use crate::base::change::Op;

/// A column of the database's table.
pub struct Field {
    /// As in `shop.orders.total`.
    pub full_name: String,
    /// Its place in the changes. `None` if its values are not wanted.
    pub column: Option<usize>,
    pub kind: MysqlType,
    pub charset: Arc<Charset>,
    /// The labels of an enum or set that the catalog may have garbled.
    pub doubtful: Vec<usize>,
    specials: ColumnSpecials,
}

impl Field {
    /// The field for the column at `column` of the changes.
    pub fn new(
        full_name: String,
        column: Option<usize>,
        kind: MysqlType,
        charset: Arc<Charset>,
        specials: &Specials,
        is_key: bool,
    ) -> Self {
        let specials = specials.of_column(full_name.clone(), is_key);
        Self { full_name, column, doubtful: kind.doubtful_labels(), kind, charset, specials }
    }

    #[inline]
    fn push(&self, changes: &mut ChangeBuilder, value: Result<MysqlValue, String>, op: Op) -> Result<(), String> {
        let Some(place) = self.column else { return Ok(()) };
        let column = &mut changes.record.columns[place];
        let outcome = match value.map_err(Refusal::Bad).and_then(|value| value.push(column)) {
            Ok(()) => return Ok(()),
            // An old image is not stored, and must not hold up the change that fixes it.
            Err(_) if op != Op::Upsert => return Ok(()),
            Err(Refusal::Special(special, text)) => self.specials.push(column, special, &text),
            Err(Refusal::Bad(reason)) => Err(reason),
        };
        outcome.map_err(|reason| format!("column `{}`: {reason}", changes.record.names[place]))
    }
}

/// What a rows event of the binary log does to its rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowsEventKind {
    Insert,
    Update,
    Delete,
}

impl RowsEventKind {
    /// What the row images of one record are.
    pub fn images(self) -> &'static [Op] {
        match self {
            Self::Insert => &[Op::Upsert],
            Self::Update => &[Op::Before, Op::Upsert],
            Self::Delete => &[Op::Delete],
        }
    }
}

/// Decodes the rows of one table, from a load or from the binary log.
pub struct MysqlDecoder {
    pub fields: Vec<Field>,
    /// For columns that the rows lack, each with a constant as [`MysqlValue::constant`] reads it.
    pub defaults: Vec<(Field, String)>,
}

impl MysqlDecoder {
    /// Adds a row that has only the defaults. The decoder has no fields.
    pub fn push_defaults(&self, changes: &mut ChangeBuilder) {
        changes.push(|changes| self.push_row(changes, std::iter::empty(), Op::Upsert), String::new);
    }

    /// A row of the binary protocol, with each column selected as [`MysqlType::selection`] says.
    pub fn push_selected(&self, changes: &mut ChangeBuilder, row: &[Selected]) {
        let values = || self.fields.iter().zip(row).map(|(field, value)| MysqlValue::selected(field, value));
        changes.push(|changes| self.push_row(changes, values(), Op::Upsert), || self.render(values()));
    }

    /// The records of a rows event, which [`Packing::count_rows`] has found whole.
    pub fn push_logged(&self, changes: &mut ChangeBuilder, layout: &[Packing], action: RowsEventKind, rows: &[u8]) {
        let (mut rows, ops) = (Cursor(rows), action.images());
        let mut images = [Vec::new(), Vec::new()];
        let images = &mut images[..ops.len()];
        while !rows.0.is_empty() && images.iter_mut().all(|cells| Packing::split(layout, &mut rows, cells).is_some()) {
            let values = |image: usize| {
                let cells = self.fields.iter().zip(layout).zip(&images[image]);
                cells.map(|((field, storage), cell)| {
                    cell.map_or(Ok(MysqlValue::Null), |cell| storage.unpack(field, cell))
                })
            };
            changes.push(
                |changes| (0..ops.len()).try_for_each(|image| self.push_row(changes, values(image), ops[image])),
                || self.render(values(ops.len() - 1)),
            );
        }
    }

    fn push_row<'a>(
        &self,
        changes: &mut ChangeBuilder,
        values: impl Iterator<Item = Result<MysqlValue<'a>, String>>,
        op: Op,
    ) -> Result<(), String> {
        for (field, value) in self.fields.iter().zip(values) {
            field.push(changes, value, op)?;
        }
        for (field, text) in &self.defaults {
            field.push(changes, MysqlValue::constant(&field.kind, text), op)?;
        }
        changes.end_row(op);
        Ok(())
    }

    fn render<'a>(&self, values: impl Iterator<Item = Result<MysqlValue<'a>, String>>) -> String {
        let text = |value: Result<MysqlValue, String>| value.map_or_else(Some, |value| value.text()).into();
        let wanted = self.fields.iter().zip(values).filter(|(field, _)| field.column.is_some());
        let members = wanted.map(|(field, value)| (field.full_name.clone(), text(value)));
        serde_json::Value::Object(members.collect()).to_string()
    }
}

fn unreadable(bytes: &[u8], reason: &str) -> String {
    format!("the value {} {reason}", super::excerpt(&escaped(bytes)))
}
