//! DDL in the messages of Canal, Maxwell and Debezium.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::sandbox::{RUN, Sandbox, wait_until};

const FORMATS: [&str; 3] = ["canal-json", "maxwell-json", "debezium-json"];

/// Writes the change log of MySQL's tables to `in/log`.
struct Producer {
    sandbox: Sandbox,
    format: &'static str,
    table: &'static str,
}

impl Producer {
    fn new(format: &'static str, entry: &str) -> Self {
        let sandbox = Sandbox::with(&format!("format: {format}"), &format!("key: [id], {entry}"));
        Self { sandbox, format, table: "orders" }
    }

    fn send(&self, message: Value) {
        self.sandbox.append("in/log", format!("{message}\n"));
    }

    fn insert(&self, row: Value) {
        let (table, values) = (self.table, row.as_object().unwrap());
        self.send(match self.format {
            "canal-json" => {
                let each = |of: fn(&Value) -> Value| -> Map<_, _> {
                    values.iter().map(|(name, value)| (name.clone(), of(value))).collect()
                };
                let types = each(|value| json!(if value.is_string() { "varchar(20)" } else { "bigint" }));
                let texts = each(|value| if value.is_number() { value.to_string().into() } else { value.clone() });
                json!({"type": "INSERT", "isDdl": false, "database": "shop", "table": table, "es": 1,
                       "data": [texts], "mysqlType": types})
            }
            "maxwell-json" => json!({"type": "insert", "database": "shop", "table": table, "ts": 1, "data": row}),
            _ => json!({"op": "c", "after": row, "source": {"connector": "mysql", "db": "shop", "table": table}}),
        });
    }

    fn alter(&self, clauses: &str) {
        let (table, sql) = (self.table, format!("ALTER TABLE `{}` {clauses}", self.table));
        self.send(match self.format {
            "canal-json" => json!({"type": "ALTER", "isDdl": true, "database": "shop", "table": table, "sql": sql}),
            "maxwell-json" => json!({"type": "table-alter", "database": "shop", "table": table, "sql": sql}),
            _ => json!({"source": {"connector": "mysql"}, "databaseName": "shop", "ddl": sql, "tableChanges": []}),
        });
    }

    /// The rows of `t`, after a run, in the order of their ids.
    #[track_caller]
    fn loaded(&self) -> Value {
        self.sandbox.ok(RUN);
        self.rows()
    }

    fn rows(&self) -> Value {
        let mut rows = self.sandbox.json(&["read", "lake/t"]);
        rows.sort_by_key(|row| row["id"].as_i64());
        rows.into()
    }
}

#[test]
fn stored_rows_follow_renames_drops_and_defaults() {
    for (format, entry) in FORMATS.into_iter().zip(["", "type: copy_on_write", "schema_evolution: by_id"]) {
        let log = Producer::new(format, entry);
        log.insert(json!({"id": 1, "note": "a", "old": 7}));
        log.sandbox.ok(RUN);
        log.alter("RENAME COLUMN note TO remark, DROP old");
        assert_eq!(log.loaded(), json!([{"id": 1, "remark": "a"}]), "{format}");
        log.alter("ADD state varchar(9) NOT NULL DEFAULT 'new', ADD old bigint NOT NULL");
        log.insert(json!({"id": 2, "remark": "b", "state": "paid", "old": null}));
        let expected = json!([{"id": 1, "remark": "a", "state": "new", "old": 0}, {"id": 2, "remark": "b", "state": "paid", "old": null}]);
        assert_eq!(log.loaded(), expected, "{format}");

        // A new table reads the same log from its start.
        std::fs::remove_dir_all(log.sandbox.path("lake/t")).unwrap();
        assert_eq!(log.loaded(), expected, "{format}");
    }
}

#[test]
fn a_renamed_key_keeps_its_name_and_a_number_becomes_text() {
    let log = Producer::new("canal-json", "partition_by: [region]");
    log.insert(json!({"id": 1, "region": "north", "zip": 42}));
    log.sandbox.ok(RUN);
    log.alter("CHANGE id order_id bigint NOT NULL, RENAME COLUMN region TO area, MODIFY zip varchar(8)");
    log.insert(json!({"order_id": 2, "area": "south", "zip": "0042"}));
    let expected = json!([{"id": 1, "region": "north", "zip": "42"}, {"id": 2, "region": "south", "zip": "0042"}]);
    assert_eq!(log.loaded(), expected);
}

#[test]
fn a_table_that_keeps_earlier_rows_keeps_a_dropped_column() {
    let log = Producer::new("maxwell-json", "deletes: mark");
    log.insert(json!({"id": 1, "a": 1, "b": 2}));
    log.alter("DROP a, CHANGE b c bigint");
    log.alter("ADD a bigint DEFAULT 9");
    assert_eq!(log.loaded(), json!([{"id": 1, "a": 1, "c": 2, "_deleted": false}]));
}

#[test]
fn shards_are_altered_one_at_a_time() {
    let mut log = Producer::new("canal-json", "");
    log.sandbox.write("p.yaml", log.sandbox.text("p.yaml").replace("from: s,", "from: s.orders_*,"));
    for (id, table) in [(1, "orders_1"), (2, "orders_2")] {
        log.table = table;
        log.insert(json!({"id": id, "a": id}));
    }
    log.alter("RENAME COLUMN a TO b");
    log.sandbox.ok(RUN);
    assert_eq!(log.sandbox.rows(&["sql", "--warehouse=lake", "SELECT id, a, b FROM t"]), ["1,1,", "2,,2"]);
    log.table = "orders_1";
    log.alter("RENAME COLUMN a TO b");
    let row = |id: i64| json!({"id": id, "b": id, "_input": format!("s.shop.orders_{id}")});
    assert_eq!(log.loaded(), json!([row(1), row(2)]));
}

#[test]
fn no_value_is_lost_or_read_as_null_without_a_word() {
    let log = Producer::new("maxwell-json", "where: a > 0");
    log.insert(json!({"id": 1, "a": 1, "b": 2}));
    log.alter("RENAME COLUMN a TO c");
    log.insert(json!({"id": 2, "c": 3, "b": 4}));
    log.sandbox.fails(1, RUN, &["needs the column `a`", "ALTER TABLE shop.orders RENAME COLUMN a TO c"]);
    log.sandbox.define("format: maxwell-json", "key: [id], where: c > 0");
    assert_eq!(log.loaded(), json!([{"id": 1, "c": 1, "b": 2}, {"id": 2, "c": 3, "b": 4}]));

    log.alter("DROP b");
    log.insert(json!({"id": 3, "c": 5, "b": 6}));
    log.sandbox.fails(1, RUN, &["log:5", "a value in `b`", "DROP COLUMN b", "`b: b`"]);
    log.sandbox.define("format: maxwell-json", "key: [id], columns: {b: b}");
    assert_eq!(log.loaded()[2], json!({"id": 3, "c": 5, "b": 6}));

    log.insert(json!({"id": 4, "d": 7}));
    log.alter("RENAME COLUMN c TO d");
    log.sandbox.fails(1, RUN, &["has values in `d` already", "`c: c`"]);
    log.sandbox.define("format: maxwell-json", "key: [id], columns: {b: b, c: c}");
    assert_eq!(log.loaded()[0], json!({"id": 1, "c": 1, "b": null, "d": null}));
}

#[test]
fn a_masked_column_does_not_come_out_under_a_name_that_was_free() {
    let log = Producer::new("canal-json", "columns: {card: null}");
    log.insert(json!({"id": 1, "card": "4111", "note": "a"}));
    log.sandbox.ok(RUN);
    log.alter("DROP note, RENAME COLUMN card TO note");
    log.insert(json!({"id": 2, "note": "4222"}));
    log.sandbox.fails(1, RUN, &["`note`", "may be `card`"]);
    assert_eq!(log.rows().as_array().unwrap().len(), 1);
}

/// What MySQL has: each row's columns beside `id`.
struct Model {
    columns: Vec<&'static str>,
    rows: BTreeMap<i64, BTreeMap<&'static str, Option<i64>>>,
}

impl Model {
    fn row(&self, id: i64) -> Value {
        let values = self.rows[&id].iter().map(|(name, value)| (name.to_string(), json!(value)));
        Value::Object(values.chain([("id".to_owned(), json!(id))]).collect())
    }

    /// Changes the model, and gives the clauses that say so. Names are used again, and may be swapped.
    fn alter(&mut self, random: &mut fastrand::Rng) -> String {
        let free: Vec<_> = ["a", "b", "c", "d"].into_iter().filter(|name| !self.columns.contains(name)).collect();
        random.shuffle(&mut self.columns);
        let (first, default) = (self.columns[0], random.bool().then(|| random.i64(0..9)));
        let add = |name| format!("ADD {name} bigint{}", default.map_or(String::new(), |own| format!(" DEFAULT {own}")));
        let (clauses, moves) = match (random.u8(0..4), random.choice(free), self.columns.get(1).copied()) {
            (0, Some(new), _) => (add(new), vec![(None, Some(new))]),
            (1, Some(new), _) => (format!("CHANGE {first} {new} bigint"), vec![(Some(first), Some(new))]),
            (2, _, Some(_)) => (format!("DROP {first}"), vec![(Some(first), None)]),
            (3, _, Some(other)) => (
                format!("RENAME COLUMN {first} TO {other}, RENAME COLUMN {other} TO {first}"),
                vec![(Some(first), Some(other)), (Some(other), Some(first))],
            ),
            _ => (format!("DROP {first}, {}", add(first)), vec![(Some(first), None), (None, Some(first))]),
        };
        self.columns.retain(|name| moves.iter().all(|(old, _)| *old != Some(name)));
        self.columns.extend(moves.iter().filter_map(|(_, new)| *new));
        for row in self.rows.values_mut() {
            let values: Vec<_> =
                moves.iter().map(|(old, _)| old.map_or(default, |old| row.remove(old).unwrap())).collect();
            row.extend(moves.iter().zip(values).filter_map(|((_, new), value)| Some(((*new)?, value))));
        }
        clauses
    }
}

#[test]
fn generated_ddl_between_rows_leaves_the_table_as_the_database_has_it_despite_kills() {
    for seed in 0..std::env::var("SEEDS").map_or(3, |seeds| seeds.parse().unwrap()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let log = Producer::new(FORMATS[seed as usize % 3], ["", "schema_evolution: by_id"][seed as usize % 2]);
        let mut model = Model { columns: vec!["a", "b"], rows: BTreeMap::new() };
        let mut job = log.sandbox.start("job", &["run", "p.yaml"]);
        for step in 0..40 {
            let id = random.i64(0..8);
            model.rows.insert(id, model.columns.iter().map(|name| (*name, Some(random.i64(10..99)))).collect());
            log.insert(model.row(id));
            if step < 39 && random.u8(0..3) == 0 {
                log.alter(&model.alter(&mut random));
            }
            std::thread::sleep(std::time::Duration::from_millis(random.u64(0..60)));
            if random.u8(0..8) == 0 {
                drop(job);
                job = log.sandbox.start("job", &["run", "p.yaml"]);
            }
        }
        let expected: Value = model.rows.keys().map(|id| model.row(*id)).collect();
        wait_until(|| job.has_ended() || (!log.sandbox.peek("t").is_empty() && log.rows() == expected));
        assert_eq!(log.rows(), expected, "seed {seed}: {}", log.sandbox.text("job.err"));
    }
}
