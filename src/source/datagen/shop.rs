//! A shop whose customers and orders change.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, Int64Array, RecordBatch, StringArray, TimestampMillisecondArray};

use super::{Offset, decoded};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::Result;
use crate::format::Decoded;
use crate::format::types::{Columns, Type, arrow_schema};
use crate::source::SourceTable;

/// 2026-01-01, after which one event happens each second.
const OPENING_MS: i64 = 1_767_225_600_000;
const REGIONS: [&str; 4] = ["amer", "apac", "emea", "latam"];
const SEGMENTS: [&str; 3] = ["consumer", "business", "public"];
const STATUSES: [&str; 4] = ["paid", "packed", "shipped", "delivered"];
/// Only orders this recent still change.
const OPEN_ORDERS: u64 = 5000;

/// `customers` and `orders`.
pub fn tables() -> Vec<SourceTable> {
    let table = |name: &str| SourceTable {
        schema: None,
        name: name.into(),
        columns: columns(name == "orders"),
        key: vec!["id".into()],
    };
    ["customers", "orders"].map(table).into()
}

fn columns(is_order: bool) -> Columns {
    let amount = Type::Decimal { precision: 12, scale: 2 };
    let own = match is_order {
        true => {
            vec![("customer_id", Type::Bigint), ("region", Type::String), ("status", Type::String), ("amount", amount)]
        }
        false => vec![("name", Type::String), ("segment", Type::String)],
    };
    let all = [("id", Type::Bigint)]
        .into_iter()
        .chain(own)
        .chain([("updated_at", Type::Timestamp { digits: 3, zoned: false })]);
    all.map(|(name, ty)| (name.to_owned(), ty)).collect()
}

impl Offset {
    /// Every tenth event concerns a customer. Of each kind, about half make a new row and the rest change one.
    fn subject(self, event: u64) -> (u64, Op) {
        match event % 20 {
            0 => (event / 20 + 1, Op::Upsert),
            10 => (1 + self.draw(event, 0, event / 20 + 1), Op::Upsert),
            _ if event % 2 == 1 => (event / 2 + 1, Op::Upsert),
            _ => (
                event / 2 - self.draw(event, 0, OPEN_ORDERS.min(event / 2)),
                if self.draw(event, 1, 12) == 0 { Op::Delete } else { Op::Upsert },
            ),
        }
    }

    /// The changes that these events make to the orders, or else to the customers.
    pub(super) fn shop_changes(self, is_order: bool, events: Range<u64>) -> Result<Decoded> {
        let events: Vec<_> = events.filter(|event| (event % 10 != 0) == is_order).collect();
        let (ids, ops): (Vec<_>, Vec<_>) = events.iter().map(|event| self.subject(*event)).unzip();
        let rows = || events.iter().copied().zip(ids.iter().copied());
        let pick =
            |names: &[&'static str], subject, purpose| names[self.draw(subject, purpose, names.len() as u64) as usize];
        let mut arrays: Vec<ArrayRef> = vec![Arc::new(Int64Array::from_iter_values(rows().map(|(_, id)| id as i64)))];
        if is_order {
            let customer = |id: u64| 1 + self.draw(id, 2, (2 * id - 1) / 20 + 1) as i64;
            // One order in fifty is sent to another region when it changes.
            let region = |event, id| pick(&REGIONS, if id % 50 == 0 { event } else { id }, 3);
            let status = |event| if event % 2 == 1 { "created" } else { pick(&STATUSES, event, 4) };
            let cents = rows().map(|(_, id)| i128::from(100 + self.draw(id, 5, 50_000)));
            arrays.push(Arc::new(Int64Array::from_iter_values(rows().map(|(_, id)| customer(id)))));
            arrays.push(Arc::new(StringArray::from_iter_values(rows().map(|(event, id)| region(event, id)))));
            arrays.push(Arc::new(StringArray::from_iter_values(rows().map(|(event, _)| status(event)))));
            arrays.push(Arc::new(Decimal128Array::from_iter_values(cents).with_precision_and_scale(12, 2)?));
        } else {
            arrays.push(Arc::new(StringArray::from_iter_values(rows().map(|(_, id)| format!("customer-{id}")))));
            arrays.push(Arc::new(StringArray::from_iter_values(rows().map(|(event, _)| pick(&SEGMENTS, event, 6)))));
        }
        arrays.push(Arc::new(TimestampMillisecondArray::from_iter_values(
            rows().map(|(event, _)| OPENING_MS + event as i64 * 1000),
        )));
        let rows = RecordBatch::try_new(arrow_schema(&columns(is_order)), arrays)?;
        Ok(decoded(ChangeBatch { rows, ops }, events))
    }
}
