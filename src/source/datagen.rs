//! A seeded shop whose customers and orders change. Each event depends only on the seed and its number.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, Decimal128Array, Int64Array, RecordBatch, StringArray, TimestampMillisecondArray};
use serde::{Deserialize, Serialize};

use super::{Approach, Chunk, Demand, Limit, Next, Parts, Reader, Source, SourceTable, parse_position, to_position};
use crate::base::change::{ChangeBatch, Op};
use crate::base::error::{Error, Result};
use crate::format::types::{Columns, Type, arrow_schema};
use crate::format::{Decoded, Origin, Origins};
use crate::hudi::progress::Position;
use crate::status::{Backlog, Unit};

const EVENT_BYTES: usize = 100;
/// 2026-01-01, after which one event happens each second.
const OPENING_MS: i64 = 1_767_225_600_000;
const REGIONS: [&str; 4] = ["amer", "apac", "emea", "latam"];
const SEGMENTS: [&str; 3] = ["consumer", "business", "public"];
const STATUSES: [&str; 4] = ["paid", "packed", "shipped", "delivered"];
/// Only orders this recent still change.
const OPEN_ORDERS: u64 = 5000;

/// The `datagen` source, with the tables `customers` and `orders`.
pub struct Datagen {
    seed: u64,
    /// Events a second.
    rate: Option<f64>,
    events: Option<u64>,
    tables: [SourceTable; 2],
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

impl Datagen {
    /// `rate` is in events a second, and `events` is where it ends. `None` sets no limit.
    pub fn new(seed: u64, rate: Option<f64>, events: Option<u64>) -> Self {
        let table = |name: &str| SourceTable {
            schema: None,
            name: name.into(),
            columns: columns(name == "orders"),
            key: vec!["id".into()],
        };
        Self { seed, rate, events, tables: ["customers", "orders"].map(table) }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Shop {
    seed: u64,
    next_event: u64,
}

impl Source for Datagen {
    fn tables(&self) -> &[SourceTable] {
        &self.tables
    }

    fn check(&self, once: bool) -> Result<()> {
        match once && self.events.is_none() {
            true => Err(Error::Usage("it never ends, so `--once` needs `events` in it".into())),
            false => Ok(()),
        }
    }

    fn open(&self, position: Option<&Position>, _: &Demand) -> Result<Box<dyn Reader>> {
        let shop = parse_position(position, "datagen")?.unwrap_or(Shop { seed: self.seed, next_event: 0 });
        if shop.seed != self.seed {
            return Err(Error::Usage(format!(
                "its tables were made with `seed: {}`; keep that, or write to new tables",
                shop.seed
            )));
        }
        Ok(Box::new(Generator {
            shop,
            end: self.events.unwrap_or(u64::MAX),
            rate: self.rate,
            start: (Instant::now(), shop.next_event),
        }))
    }
}

struct Generator {
    shop: Shop,
    end: u64,
    rate: Option<f64>,
    start: (Instant, u64),
}

impl Generator {
    /// How many events have happened by now.
    fn due(&self) -> u64 {
        let by_rate = |rate| self.start.1.saturating_add((self.start.0.elapsed().as_secs_f64() * rate) as u64);
        self.rate.map_or(u64::MAX, by_rate).min(self.end)
    }

    /// `None` if it is at `end` already.
    fn chunk(&mut self, end: u64, limit: Limit) -> Option<Chunk> {
        let (shop, first) = (self.shop, self.shop.next_event);
        let events = first..end.min(first + limit.records.min(limit.bytes / EVENT_BYTES + 1) as u64);
        let records = events.end.checked_sub(first).filter(|records| *records > 0)? as usize;
        self.shop.next_event = events.end;
        let decode = Box::new(move || {
            let tables = (0..2).map(|table| Ok((table, shop.generate(table == 1, events.clone())?)));
            Ok(Parts { tables: tables.collect::<Result<_>>()?, ..Parts::default() })
        });
        Some(Chunk::new(records, records * EVENT_BYTES, decode))
    }
}

impl Reader for Generator {
    fn next(&mut self, limit: Limit) -> Result<Next> {
        Ok(match self.chunk(self.due(), limit) {
            Some(chunk) => Next::Chunk(chunk),
            None if self.shop.next_event >= self.end => Next::End,
            None => Next::Idle(Duration::from_millis(20)),
        })
    }

    fn position(&self) -> Result<Position> {
        to_position(&self.shop)
    }

    /// A shop without an end or a rate has only what is asked of it.
    fn backlog(&self) -> Option<Backlog> {
        let (done, due) = (self.shop.next_event, self.due());
        Some(Backlog { unit: Unit::Records, done, left: if due == u64::MAX { 0 } else { due.saturating_sub(done) } })
    }

    fn approach(&mut self, goal: &Position, limit: Limit) -> Result<Approach> {
        let end = parse_position::<Shop>(Some(goal), "datagen")?.map_or(0, |goal| goal.next_event);
        let Some(chunk) = self.chunk(end, limit) else { return Ok(Approach::There) };
        self.start = (Instant::now(), self.shop.next_event);
        Ok(Approach::Step(Some(chunk)))
    }
}

impl Shop {
    /// A number below `bound`, by SplitMix64's finalizer.
    fn draw(self, subject: u64, purpose: u64, bound: u64) -> u64 {
        let mix = |x: u64| {
            let x = (x ^ x >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
            let x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
            x ^ x >> 31
        };
        mix(mix(self.seed.wrapping_add(purpose + 1)).wrapping_add(subject)) % bound
    }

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

    fn generate(self, is_order: bool, events: Range<u64>) -> Result<Decoded> {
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
        let numbers = events.iter().map(|event| Origin::numbered(event + 1)).collect();
        let origins = Origins { rows: numbers, ..Origins::numbered("events".into(), 0, 0) };
        let rows = RecordBatch::try_new(arrow_schema(&columns(is_order)), arrays)?;
        Ok(Decoded::new(ChangeBatch { rows, ops }, origins, Vec::new()))
    }
}
