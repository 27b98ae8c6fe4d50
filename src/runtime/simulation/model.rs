//! The rules of a table, one event at a time, and random events to try them on.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// A row of the simulated table, without its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelRow {
    pub p: String,
    pub ts: i64,
    pub v: String,
}

/// The rows of a table, by key.
pub type ModelRows = BTreeMap<i64, ModelRow>;

/// One change in a simulated source.
#[derive(Clone, Debug)]
pub enum ModelEvent {
    Write(i64, ModelRow),
    /// With `None` or 0 it has no ordering value. It never names the partition.
    Delete(i64, Option<i64>),
    /// The old key with its ordering value, and the new row.
    ChangeKey((i64, i64), i64, ModelRow),
    /// Changes the row of the first key into one of the second, and leaves `v` out as unchanged.
    Patch(i64, i64, ModelRow),
    Truncate,
}

/// An upsert of the key `id` in the partition `p`, with the ordering value `ts`.
pub fn write(id: i64, p: &str, ts: i64) -> ModelEvent {
    ModelEvent::Write(id, ModelRow { p: p.into(), ts, v: format!("at {ts}") })
}

impl ModelEvent {
    /// The event as a message of the source.
    pub fn to_json(&self) -> Value {
        let image = |id, row: &ModelRow| json!({"id": id, "p": row.p, "ts": row.ts, "v": row.v});
        match self {
            Self::Write(id, row) => json!({"before": null, "after": image(id, row), "op": "u"}),
            Self::Delete(id, ts) => json!({"before": {"id": id, "p": null, "ts": ts}, "after": null, "op": "d"}),
            Self::ChangeKey((old, ts), id, row) => {
                json!({"before": {"id": old, "ts": ts}, "after": image(id, row), "op": "u"})
            }
            Self::Patch(old, id, row) => {
                let row = ModelRow { v: "__debezium_unavailable_value".into(), ..row.clone() };
                json!({"before": {"id": old}, "after": image(id, &row), "op": "u"})
            }
            Self::Truncate => json!({"op": "t"}),
        }
    }
}

/// Late events, ties, moves, changes of key and every kind of delete, over `keys` keys.
pub fn random_events(seed: u64, count: usize, keys: i64) -> Vec<ModelEvent> {
    let mut random = fastrand::Rng::with_seed(seed);
    let event = |number: usize| {
        let (id, ts) = (random.i64(0..keys), (number as i64 / 8 - random.i64(0..6)).max(1));
        let p = ["a", "b", "c/?"][if random.u8(0..5) == 0 { random.usize(0..3) } else { id as usize % 3 }].to_owned();
        // A few rows are larger than a whole buffer under the smallest budget.
        let row = ModelRow {
            p,
            ts,
            v: format!("{number:width$}", width = if random.u8(0..100) == 0 { 20_000 } else { random.usize(0..40) }),
        };
        match random.u8(0..20) {
            0..3 => ModelEvent::Delete(id, Some(ts)),
            3 => ModelEvent::Delete(id, random.bool().then_some(0)),
            4 => ModelEvent::ChangeKey((random.i64(0..keys), ts), id, row),
            _ => ModelEvent::Write(id, row),
        }
    };
    (0..count).map(event).collect()
}

/// Also truncates, and for a table without an ordering column updates that leave a value out.
pub fn database_events(seed: u64, count: usize, keys: i64, is_ordered: bool) -> Vec<ModelEvent> {
    let (mut random, mut events) = (fastrand::Rng::with_seed(seed), Vec::new());
    for event in random_events(seed, count, keys) {
        let stored = if is_ordered { None } else { random.choice(Model::after(&events, false).into_keys()) };
        events.push(match (event, stored, random.u8(0..100)) {
            (_, _, 0) => ModelEvent::Truncate,
            (ModelEvent::Write(id, row), Some(old), chance @ 1..60) => {
                ModelEvent::Patch(old, if chance < 15 { id } else { old }, row)
            }
            (event, ..) => event,
        });
    }
    events
}

/// What a table must hold after a sequence of events.
pub struct Model {
    /// Each key's ordering value, and its row unless it is deleted.
    keys: BTreeMap<i64, (i64, Option<ModelRow>)>,
    is_ordered: bool,
}

impl Model {
    /// The rows that `events` leave in an empty table. If it `is_ordered`, stale changes are dropped.
    pub fn after(events: &[ModelEvent], is_ordered: bool) -> ModelRows {
        let mut model = Self { keys: BTreeMap::new(), is_ordered };
        for event in events.iter().cloned() {
            match event {
                ModelEvent::Write(id, row) => model.put(id, row.ts, Some(row)),
                ModelEvent::Delete(id, None | Some(0)) => {
                    if let Some((_, row)) = model.keys.get_mut(&id) {
                        *row = None;
                    }
                }
                ModelEvent::Delete(id, Some(ts)) => model.put(id, ts, None),
                ModelEvent::ChangeKey((old, ts), id, row) => {
                    if old != id {
                        model.put(old, ts, None);
                    }
                    model.put(id, row.ts, Some(row));
                }
                ModelEvent::Patch(old, id, row) => {
                    let v = model.keys.remove(&old).unwrap().1.unwrap().v;
                    model.put(id, row.ts, Some(ModelRow { v, ..row }));
                }
                ModelEvent::Truncate => model.keys.clear(),
            }
        }
        model.keys.into_iter().filter_map(|(id, (_, row))| Some((id, row?))).collect()
    }

    fn put(&mut self, id: i64, ts: i64, row: Option<ModelRow>) {
        if !self.is_ordered || self.keys.get(&id).is_none_or(|(known, _)| ts >= *known) {
            self.keys.insert(id, (ts, row));
        }
    }
}
