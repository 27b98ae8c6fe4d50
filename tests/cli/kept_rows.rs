//! Tables that keep what their source no longer has: `deletes` and `history`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::sandbox::{RUN, Sandbox, TYPES, wait_until};

const CHANGES: &str = "format: debezium-json, schema: {id: int, g: string, v: int, at: timestamp(3), pad: string}";

/// A delete has only `id`, and perhaps `at`. Times are in seconds.
#[derive(Clone, Copy)]
struct Change {
    id: u32,
    is_delete: bool,
    group: char,
    value: u32,
    at: Option<i64>,
    committed: i64,
}

impl Change {
    fn random(random: &mut fastrand::Rng, number: u32) -> Self {
        let (is_delete, committed) = (random.u8(..4) == 0, i64::from(1000 + number / 3));
        let at = (!is_delete || random.bool()).then(|| committed - random.i64(0..40));
        Self { id: random.u32(..80), is_delete, group: random.char('a'..='c'), value: number, at, committed }
    }

    fn message(&self) -> Value {
        let (at, source) = (self.at.map(|at| at * 1000), json!({"ts_ms": self.committed * 1000}));
        if self.is_delete {
            return json!({"op": "d", "before": {"id": self.id, "at": at}, "source": source});
        }
        // So long that a small budget flushes a file group several times in a checkpoint.
        let pad = format!("{:>1500}", self.value);
        let row = json!({"id": self.id, "g": self.group, "v": self.value, "at": at, "pad": pad});
        json!({"op": "u", "after": row, "source": source})
    }
}

/// What the tables must hold.
#[derive(Default)]
struct Model {
    is_ordered: bool,
    ordering: BTreeMap<u32, i64>,
    /// The last row of each key, and the delete that has followed it.
    last: BTreeMap<u32, (Change, Option<Change>)>,
    closed: Vec<String>,
}

impl Model {
    fn start(&self, change: Change) -> i64 {
        change.at.filter(|_| self.is_ordered && !change.is_delete).unwrap_or(change.committed)
    }

    fn version(&self, row: Change, end: &str) -> String {
        format!("{},{},{},{},{end}", row.id, row.group, row.value, self.start(row))
    }

    fn take(&mut self, change: Change) {
        if let Some(at) = change.at.filter(|_| self.is_ordered) {
            if self.ordering.get(&change.id).is_some_and(|known| at < *known) {
                return;
            }
            self.ordering.insert(change.id, at);
        }
        if let Some((row, None)) = self.last.get(&change.id) {
            let end = self.start(change).max(self.start(*row));
            self.closed.push(self.version(*row, &end.to_string()));
        }
        if !change.is_delete {
            self.last.insert(change.id, (change, None));
        } else if let Some((_, delete)) = self.last.get_mut(&change.id) {
            *delete = Some(change);
        }
    }

    fn history(&self) -> Vec<String> {
        let current = self.last.values().filter(|(_, delete)| delete.is_none());
        sorted(current.map(|(row, _)| self.version(*row, "")).chain(self.closed.clone()))
    }

    fn marked(&self, is_blank: bool) -> Vec<String> {
        sorted(self.last.values().map(|(row, delete)| match delete {
            None => format!("{},{},{},{},false", row.id, row.group, row.value, row.committed),
            Some(_) if is_blank => format!("{},{},,,true", row.id, row.group),
            Some(delete) => format!("{},{},{},{},true", row.id, row.group, row.value, delete.committed),
        }))
    }
}

fn sorted(rows: impl Iterator<Item = String>) -> Vec<String> {
    let mut rows: Vec<_> = rows.collect();
    rows.sort();
    rows
}

fn seconds(column: &str) -> String {
    format!("CAST(extract(epoch FROM {column}) AS bigint) AS seconds{column}")
}

#[test]
fn marks_and_versions_equal_a_model_whatever_the_workers_the_checkpoints_and_the_memory() {
    for seed in 0..4 {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let mut model = Model { is_ordered: seed >= 2, ..Model::default() };
        let ordering = if model.is_ordered { "ordering: at," } else { "" };
        let layout = format!("key: [id], partition_by: [g], {ordering} type: {}", TYPES[seed % 2]);
        let sandbox = Sandbox::with(CHANGES, &format!("{layout}, history: true, compaction: {{delta_commits: 4}}"));
        for mode in ["mark", "blank"] {
            let columns = "columns: {changed: _source.time}";
            sandbox.append("p.yaml", format!("  {mode}: {{from: s, {layout}, {columns}, deletes: {mode}}}\n"));
        }
        let sql = |query: String| sandbox.rows(&["sql", &query, "--warehouse=lake"]);
        let mut numbers = 0..;
        for (count, memory, records) in [(1500, "1MiB", 9000), (300, "1GiB", 100), (1500, "1MiB", 9000), (5, "1GiB", 9)]
        {
            let changes: Vec<_> = numbers.by_ref().take(count).map(|n| Change::random(&mut random, n)).collect();
            sandbox.append("in/a", changes.iter().map(|change| format!("{}\n", change.message())).collect::<String>());
            let settings = [
                format!("--workers={}", random.u8(1..4)),
                format!("--set=runtime.memory={memory}"),
                format!("--set=checkpoint={{interval: 1h, max_records: {records}}}"),
            ];
            sandbox.ok(&[RUN, &settings.each_ref().map(String::as_str)].concat());
            for change in changes {
                model.take(change);
            }

            let times = format!("{}, {}", seconds("_valid_from"), seconds("_valid_to"));
            assert_eq!(sql(format!("SELECT id, g, v, {times} FROM t")), model.history(), "seed {seed}");
            for mode in ["mark", "blank"] {
                let rows = sql(format!("SELECT id, g, v, {}, _deleted FROM {mode}", seconds("changed")));
                assert_eq!(rows, model.marked(mode == "blank"), "seed {seed}, {mode}");
            }
        }
    }
}

fn change(op: &str, id: i32, value: i32, second: i64) -> String {
    let (image, row) = if op == "d" { ("before", json!({"id": id})) } else { ("after", json!({"id": id, "v": value})) };
    json!({"op": op, image: row, "source": {"ts_ms": second * 1000}}).to_string()
}

const SMALL: &str = "format: debezium-json, schema: {id: int, v: int}";

#[test]
fn stages_and_readers_of_changes_see_a_mark_as_an_update_and_every_version() {
    let sandbox = Sandbox::with(SMALL, "key: [id], deletes: mark");
    sandbox.append(
        "p.yaml",
        "  h: {from: s, key: [id], history: true}
  sums: {sql: 'SELECT _deleted AS gone, sum(v) AS total FROM t GROUP BY _deleted'}
  counts: {sql: 'SELECT id, count(*) AS versions, count(_valid_to) AS closed FROM h GROUP BY id'}\n",
    );
    sandbox.load(&[change("c", 1, 10, 1), change("c", 2, 20, 1)].join("\n"));
    let first = sandbox.timeline("completed").pop().unwrap();
    sandbox
        .load(&[change("d", 1, 0, 2), change("u", 2, 21, 2), change("u", 2, 22, 2), change("d", 3, 0, 2)].join("\n"));
    assert_eq!(sandbox.read("sums"), ["false,22", "true,10"]);
    assert_eq!(sandbox.read("counts"), ["1,1,1", "2,3,2"]);
    let changes = sandbox.json(&["read", "lake/t", "--since", &first]);
    let marked = changes.iter().find(|change| change["id"] == 1).unwrap();
    assert_eq!((&marked["_op"], &marked["v"], &marked["_deleted"]), (&json!("upsert"), &json!(10), &json!(true)));

    sandbox.load(&change("c", 1, 11, 3));
    assert_eq!(sandbox.read("sums"), ["false,33"]);
    assert_eq!(sandbox.read("counts"), ["1,2,1", "2,3,2"]);
}

#[test]
fn a_change_of_deletes_holds_for_stored_rows_and_for_the_command_and_cannot_go_back() {
    for table_type in TYPES {
        let table = format!("key: [id], type: {table_type}");
        let sandbox = Sandbox::with(SMALL, &table);
        sandbox.load(&[change("c", 1, 10, 1), change("c", 2, 20, 1), change("c", 3, 30, 1)].join("\n"));
        sandbox.load(&change("d", 3, 0, 2));
        let soft = ["delete", "lake/t", "--where=id = 2", "--soft"];
        sandbox.fails(1, &soft, &["--soft", "`deletes: mark`"]);

        sandbox.define(SMALL, &format!("{table}, deletes: mark"));
        sandbox.load(&change("d", 1, 0, 3));
        assert_eq!(sandbox.read("t"), ["1,10,true", "2,20,false"]);
        assert!(sandbox.exits(0, &soft).1.contains("marked 1 rows"));
        assert_eq!(sandbox.read("t"), ["1,10,true", "2,20,true"]);

        sandbox.define(SMALL, &format!("{table}, deletes: blank"));
        sandbox.load(&[change("u", 2, 21, 4), change("c", 4, 40, 4)].join("\n"));
        sandbox.ok(&soft);
        assert_eq!(sandbox.read("t"), ["1,,true", "2,,true", "4,40,false"]);

        sandbox.define(SMALL, &format!("{table}, deletes: mark"));
        sandbox.ok(RUN);
        sandbox.ok(&["delete", "lake/t", "--where=true", "--soft"]);
        assert_eq!(sandbox.read("t"), ["1,,true", "2,,true", "4,40,true"]);

        sandbox.define(SMALL, &table);
        sandbox.fails(2, RUN, &["`deletes` is remove, but the table keeps its deleted rows"]);
    }
}

#[test]
fn a_row_that_the_command_has_removed_is_neither_marked_nor_closed() {
    for keeps in ["deletes: mark", "history: true"] {
        let sandbox = Sandbox::with(SMALL, &format!("key: [id], {keeps}"));
        sandbox.write("in/a", format!("{}\n{}\n", change("c", 1, 10, 1), change("c", 2, 20, 1)));
        let values = || sandbox.rows(&["sql", "SELECT id, v FROM t", "--warehouse=lake"]);
        let job = sandbox.start("job", &["run", "p.yaml"]);
        wait_until(|| sandbox.peek("t").len() == 2);
        sandbox.ok(&["delete", "lake/t", "--where=true"]);
        sandbox.append("in/a", format!("{}\n{}\n", change("d", 1, 0, 2), change("u", 2, 21, 2)));
        wait_until(|| !sandbox.peek("t").is_empty());
        assert_eq!(job.stop("TERM"), Some(0));
        assert_eq!(values(), ["2,21"], "{keeps}");
    }
}

#[test]
fn a_row_that_where_no_longer_matches_is_removed_or_closed_and_not_marked() {
    let sandbox = Sandbox::with(SMALL, "key: [id], deletes: mark, where: v < 100");
    sandbox.append("p.yaml", "  h: {from: s, key: [id], history: true, where: v < 100}\n");
    sandbox.load(&[change("c", 1, 10, 1), change("c", 2, 20, 1)].join("\n"));
    sandbox.load(&[change("u", 1, 500, 2), change("d", 2, 0, 2)].join("\n"));
    assert_eq!(sandbox.read("t"), ["2,20,true"]);
    assert_eq!(
        sandbox.rows(&["sql", "SELECT v, _valid_to IS NULL FROM h", "--warehouse=lake"]),
        ["10,false", "20,false"]
    );
}

#[test]
fn insert_with_marks_appends_every_change() {
    let sandbox = Sandbox::with(SMALL, "operation: insert, deletes: mark, columns: {op: _source.op}");
    sandbox.load(&[change("r", 1, 10, 1), change("u", 1, 11, 2), change("d", 1, 0, 3)].join("\n"));
    assert_eq!(sandbox.read("t"), ["1,,delete,true", "1,10,load,false", "1,11,update,false"]);
}

#[test]
fn a_truncate_in_a_change_log_takes_no_kept_row() {
    for keeps in ["deletes: mark", "history: true"] {
        let table = format!("key: [id], {keeps}");
        let sandbox = Sandbox::with(SMALL, &table);
        sandbox.load(&change("c", 1, 10, 1));
        sandbox.append("in/a", format!("{}\n{}\n", json!({"op": "t"}), change("c", 2, 20, 2)));
        sandbox.fails(1, RUN, &["truncates it", "`on_truncate: ignore`"]);
        assert_eq!(sandbox.read("t").len(), 1);
        sandbox.define(&format!("{SMALL}, on_truncate: ignore"), &table);
        sandbox.ok(RUN);
        assert_eq!(sandbox.read("t").len(), 2);
    }
}

#[test]
fn a_version_without_a_time_is_a_bad_record() {
    let sandbox = Sandbox::with(SMALL, "key: [id], history: true");
    sandbox.write("in/a", "{\"op\": \"c\", \"after\": {\"id\": 1}}\n");
    sandbox.fails(1, RUN, &["in/a:1", "does not tell when it was changed"]);
}

#[test]
fn what_cannot_keep_rows_is_refused_with_the_way_out() {
    let plain = "format: json, schema: {id: int, v: int, _deleted: boolean}";
    for (source, table, saying) in [
        (SMALL, "history: true", "name its columns in `key`"),
        (SMALL, "deletes: blank", "name its columns in `key`"),
        (plain, "key: [id], history: true", "name a timestamp or a date in `ordering`"),
        (plain, "key: [id], history: true, ordering: v", "name a timestamp or a date in `ordering`"),
        (plain, "key: [id], deletes: mark", "give it another name in `columns`"),
        (SMALL, "key: [id], history: true, deletes: mark", "leave `deletes` out"),
        (SMALL, "key: [id], history: true, operation: insert", "`operation: insert` and `deletes: mark`"),
        (SMALL, "key: [id], deletes: blank, operation: insert", "`operation: insert` and `deletes: mark`"),
        (SMALL, "key: [id], deletes: mark, operation: insert, drop_duplicates: true", "leave one of them out"),
        (SMALL, "key: [id], deletes: mark, index: {buckets: 2}", "leave `index` out"),
    ] {
        Sandbox::with(source, table).fails(2, &["validate", "p.yaml"], &["p.yaml", saying]);
    }
    let sandbox = Sandbox::with(SMALL, "key: [id]");
    sandbox.load(&change("c", 1, 10, 1));
    sandbox.define(SMALL, "key: [id], history: true");
    sandbox.fails(2, RUN, &["`history`"]);
}
