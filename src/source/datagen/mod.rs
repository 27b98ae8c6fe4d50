//! Generated events: those of a shop, or rows of given fields. Each depends only on the seed and its number.

mod fields;
mod shop;

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub use self::fields::{GeneratedField, Values};
use super::{Approach, Chunk, Demand, Limit, Next, Parts, Reader, Source, SourceTable, parse_position, to_position};
use crate::base::change::ChangeBatch;
use crate::base::error::{Error, Result};
use crate::format::{Decoded, Origin, Origins};
use crate::hudi::position::Position;
use crate::status::{Backlog, Unit};

const EVENT_BYTES: usize = 100;
/// The `datagen` source.
pub struct Datagen {
    seed: u64,
    /// Events a second.
    rate: Option<f64>,
    events: Option<u64>,
    tables: Vec<SourceTable>,
    /// Those of its one table, unless it is the shop.
    fields: Option<Arc<[GeneratedField]>>,
}

impl Datagen {
    /// `rate` is in events a second, and `events` is where it ends. `None` sets no limit.
    pub fn new(seed: u64, rate: Option<f64>, events: Option<u64>) -> Self {
        Self { seed, rate, events, tables: shop::tables(), fields: None }
    }

    /// With one table of this name in the place of the shop. It ends with the first sequence that does.
    pub fn with_fields(self, name: &str, fields: Vec<GeneratedField>) -> Self {
        let columns = fields.iter().map(|field| (field.name.clone(), field.r#type.clone())).collect();
        Self {
            events: fields.iter().filter_map(GeneratedField::count).chain(self.events).min(),
            tables: vec![SourceTable { schema: None, name: name.into(), columns, key: Vec::new() }],
            fields: Some(fields.into()),
            ..self
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Offset {
    seed: u64,
    next_event: u64,
    /// With fields, the time of the first event, in microseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    began_at: Option<i64>,
}

impl Source for Datagen {
    fn tables(&self) -> &[SourceTable] {
        &self.tables
    }

    fn has_plain_records(&self) -> bool {
        self.fields.is_some()
    }

    fn check(&self, once: bool) -> Result<()> {
        match once && self.events.is_none() {
            true => Err(Error::Usage("it never ends, so `--once` needs `events` in it".into())),
            false => Ok(()),
        }
    }

    fn open(&self, position: Option<&Position>, _: &Demand) -> Result<Box<dyn Reader>> {
        let began_at = self.fields.as_ref().map(|_| chrono::Utc::now().timestamp_micros());
        let offset =
            parse_position(position, "datagen")?.unwrap_or(Offset { seed: self.seed, next_event: 0, began_at });
        if offset.seed != self.seed {
            return Err(Error::Usage(format!(
                "its tables were made with `seed: {}`; keep that, or write to new tables",
                offset.seed
            )));
        }
        Ok(Box::new(Generator {
            offset,
            end: self.events.unwrap_or(u64::MAX),
            rate: self.rate,
            fields: self.fields.clone(),
            start: (Instant::now(), offset.next_event),
        }))
    }
}

struct Generator {
    offset: Offset,
    end: u64,
    rate: Option<f64>,
    fields: Option<Arc<[GeneratedField]>>,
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
        let (offset, first) = (self.offset, self.offset.next_event);
        let events = first..end.min(first + limit.records.min(limit.bytes / EVENT_BYTES + 1) as u64);
        let records = events.end.checked_sub(first).filter(|records| *records > 0)? as usize;
        self.offset.next_event = events.end;
        let (fields, rate) = (self.fields.clone(), self.rate);
        let decode = Box::new(move || {
            if let Some(fields) = fields {
                return Ok(Parts::of(0, offset.rows_of(&fields, events, rate)?));
            }
            let tables = (0..2).map(|table| Ok((table, offset.shop_changes(table == 1, events.clone())?)));
            Ok(Parts { tables: tables.collect::<Result<_>>()?, ..Parts::default() })
        });
        Some(Chunk::new(records, records * EVENT_BYTES, decode))
    }
}

impl Reader for Generator {
    fn next(&mut self, limit: Limit) -> Result<Next> {
        Ok(match self.chunk(self.due(), limit) {
            Some(chunk) => Next::Chunk(chunk),
            None if self.offset.next_event >= self.end => Next::End,
            None => Next::Idle(Duration::from_millis(20)),
        })
    }

    fn position(&self) -> Result<Position> {
        to_position(&self.offset)
    }

    /// A source without an end or a rate has only what is asked of it.
    fn backlog(&self) -> Option<Backlog> {
        let (done, due) = (self.offset.next_event, self.due());
        Some(Backlog { unit: Unit::Records, done, left: if due == u64::MAX { 0 } else { due.saturating_sub(done) } })
    }

    fn approach(&mut self, goal: &Position, limit: Limit) -> Result<Approach> {
        let end = parse_position::<Offset>(Some(goal), "datagen")?.map_or(0, |goal| goal.next_event);
        let Some(chunk) = self.chunk(end, limit) else { return Ok(Approach::There) };
        self.start = (Instant::now(), self.offset.next_event);
        Ok(Approach::Step(Some(chunk)))
    }
}

impl Offset {
    /// A number below `bound`, by SplitMix64's finalizer.
    fn draw(self, subject: u64, purpose: u64, bound: u64) -> u64 {
        let mix = |x: u64| {
            let x = (x ^ x >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
            let x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
            x ^ x >> 31
        };
        mix(mix(self.seed.wrapping_add(purpose + 1)).wrapping_add(subject)) % bound
    }
}

/// `events` has the number of each change's event.
fn decoded(changes: ChangeBatch, events: impl IntoIterator<Item = u64>) -> Decoded {
    let numbers = events.into_iter().map(|event| Origin::numbered(event + 1)).collect();
    Decoded::new(changes, Origins { rows: numbers, ..Origins::numbered("events".into(), 0, 0) }, Vec::new())
}
