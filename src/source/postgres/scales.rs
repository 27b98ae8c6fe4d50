//! Looks at the values of `numeric` columns without a precision before they are decoded, so that their scale can grow.

use std::sync::Arc;

use super::choices::Choices;
use super::shape::PostgresColumn;
use crate::base::error::Result;
use crate::format::postgres::{Digits, PostgresType};

/// The columns of one table's rows whose scale comes from their values.
pub struct Scales {
    choices: Arc<Choices>,
    table: String,
    fields: Vec<Field>,
}

struct Field {
    /// Among a row's values.
    at: usize,
    name: String,
    scale: u8,
    /// A value within these needs no further look.
    known: Digits,
}

impl Scales {
    /// `None` if rows in these columns have no such value. A column that the table no longer has is `None`.
    pub fn new<'a>(
        choices: &Arc<Choices>,
        table: String,
        columns: impl Iterator<Item = Option<&'a PostgresColumn>>,
    ) -> Option<Self> {
        let mut fields = Vec::new();
        for (at, column) in columns.enumerate() {
            if let Some(column) = column
                && let PostgresType::Numeric(scale) = column.kind
            {
                fields.push(Field { at, name: column.name.clone(), scale, known: Digits::default() });
            }
        }
        (!fields.is_empty()).then(|| Self { choices: choices.clone(), table, fields })
    }

    /// Fails with [`Error::Changed`](crate::base::error::Error::Changed) if the row needs a greater scale. A null is
    /// any text without digits.
    pub fn check<'a>(&mut self, values: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        let mut values = values.enumerate();
        for field in &mut self.fields {
            let Some((_, text)) = values.find(|(at, _)| *at == field.at) else { break };
            let needed = Digits::of(text);
            if !field.known.holds(needed) {
                // That may write to storage.
                let widen = || self.choices.widen(&self.table, &field.name, field.scale, needed);
                field.known = tokio::task::block_in_place(widen)?;
            }
        }
        Ok(())
    }
}
