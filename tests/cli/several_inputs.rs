//! Tables whose `from` is a list or a pattern: unions, and `merge: partial`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::sandbox::{RUN, Sandbox, TYPES, wait_until};

/// With a `files` source for each of `sources`, which reads the folder of its name.
fn with_sources(sources: &[(&str, &str)], tables: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let mut pipeline = "warehouse: lake\ncheckpoint: {interval: 30ms}\nsources:\n".to_owned();
    for (name, keys) in sources {
        sandbox.write(&format!("{name}/log"), "");
        pipeline += &format!("  {name}: {{type: files, path: {name}, check_interval: 10ms, {keys}}}\n");
    }
    sandbox.write("p.yaml", format!("{pipeline}tables:\n  {tables}\n"));
    sandbox
}

fn send(sandbox: &Sandbox, source: &str, record: Value) {
    sandbox.append(&format!("{source}/log"), format!("{record}\n"));
}

fn change(table: &str, op: &str, row: Value) -> Value {
    json!({"op": op, if op == "d" { "before" } else { "after" }: row, "source": {"table": table}})
}

#[test]
fn a_pattern_takes_up_the_tables_that_come_to_match_and_unites_their_columns() {
    let table = "t: {from: s.orders_*, key: [shard, id], columns: {shard: _source.table}}";
    let sandbox = with_sources(&[("s", "format: debezium-json")], table);
    send(&sandbox, "s", change("orders_1", "c", json!({"id": 1, "v": 10})));
    send(&sandbox, "s", change("other", "c", json!({"id": 1})));
    let _job = sandbox.start("job", &["run", "p.yaml"]);
    wait_until(|| sandbox.peek("t") == ["1,10,orders_1,s.orders_1"]);
    send(&sandbox, "s", change("orders_2", "c", json!({"id": 1, "v": "ten", "note": "new"})));
    send(&sandbox, "s", change("orders_1", "c", json!({"id": 2, "v": 20})));
    send(&sandbox, "s", change("orders_1", "d", json!({"id": 1})));
    wait_until(|| sandbox.peek("t") == ["1,ten,orders_2,s.orders_2,new", "2,20,orders_1,s.orders_1,"]);
}

#[test]
fn a_key_from_a_second_input_is_a_bad_record() {
    let keys = "format: debezium-json, schema: {id: int, v: int}";
    let tables = "t: {from: [a, b], key: [id]}\n  n: {sql: 'SELECT sum(v) AS v FROM t'}";
    let sandbox = with_sources(&[("a", keys), ("b", keys)], tables);
    send(&sandbox, "a", change("x", "c", json!({"id": 1, "v": 1})));
    send(&sandbox, "b", change("x", "c", json!({"id": 2, "v": 2})));
    sandbox.ok(RUN);
    send(&sandbox, "b", change("x", "c", json!({"id": 1, "v": 5})));
    send(&sandbox, "b", change("x", "d", json!({"id": 1})));
    sandbox.fails(1, RUN, &["b/log:2", "the key \"1\" from a", "add `_input` to `key`"]);

    let set_aside = [RUN, &["--set=sources.a.on_error=dead_letter", "--set=sources.b.on_error=dead_letter"]].concat();
    sandbox.fails(2, &set_aside[..4], &["the same `on_error`"]);
    sandbox.ok(&set_aside);
    assert_eq!((sandbox.read("t"), sandbox.read("a_rejects").len()), (vec!["1,1,a".into(), "2,2,b".into()], 1));
    // A row may move to another input.
    send(&sandbox, "a", change("x", "d", json!({"id": 1})));
    sandbox.ok(&set_aside);
    send(&sandbox, "b", change("x", "c", json!({"id": 1, "v": 7})));
    sandbox.ok(&set_aside);
    assert_eq!((sandbox.read("t"), sandbox.read("n")), (vec!["1,7,b".into(), "2,2,b".into()], vec!["9".into()]));
}

#[test]
fn an_input_that_is_added_reads_its_source_from_the_start_and_the_others_go_on() {
    let keys = "format: json, schema: {id: int}";
    let sandbox = with_sources(&[("a", keys), ("b", keys)], "t: {from: [a], operation: insert}");
    for source in ["a", "b"] {
        send(&sandbox, source, json!({"id": 1}));
    }
    sandbox.ok(RUN);
    send(&sandbox, "a", json!({"id": 2}));
    sandbox.ok(&[RUN, &["--set=tables.t.from=[a, b]"]].concat());
    assert_eq!(sandbox.read("t"), ["1,a", "1,b", "2,a"]);
    sandbox.fails(2, &[RUN, &["--set=tables.t.from=a"]].concat(), &["`from` is one input"]);
}

#[test]
fn what_cannot_be_merged_is_refused_with_the_way_out() {
    let sources = [("a", "format: json, schema: {id: int, x: int}"), ("b", "format: json, schema: {id: int, x: int}")];
    for (table, saying) in [
        ("from: []", "needs `from`"),
        ("from: [a, c], key: [id]", "there is no source `c`"),
        ("from: [a, a], key: [id]", "takes a twice"),
        ("from: [a.z*], key: [id]", "no table of the source matches `z*`"),
        ("from: [a, {from: b, key: x}], key: [id]", "unknown key `key`"),
        ("from: [a, {from: b, ordering: x}], key: [id]", "only with `merge: partial`"),
        ("from: [a, {from: b, columns: {x: '[x]'}}], key: [id]", "cast it in that input's `columns`"),
        ("from: [a, b], key: [id], index: {buckets: 2}", "leave `index` out"),
        ("from: a, key: [id], merge: partial", "write them as a list"),
        ("from: [a, b], key: [id], merge: partial", "{from: b, columns: {x: null}}"),
        ("from: [a, b], key: [id], merge: partial, deletes: mark", "leave `deletes` out"),
        ("from: [a, b], merge: partial, operation: insert", "leave `operation` out"),
        ("from: [a, b], key: [id], merge: partial, partition_by: [x]", "must be in `key`"),
    ] {
        with_sources(&sources, &format!("t: {{{table}}}")).fails(2, &["validate", "p.yaml"], &["p.yaml:", saying]);
    }
}

/// What one input has said of a key.
#[derive(Clone, Default)]
struct Side {
    /// `None` after a delete.
    values: Option<[Option<i64>; 2]>,
    order: i64,
}

/// `a` is a change log ordered by a number, `b` has plain records ordered by text, and `c` is in source order.
const WIDE: &str = "t: {merge: partial, key: [id], compaction: {delta_commits: 3}, from: [{from: a, ordering: an}, \
                    {from: b, ordering: bn, delete_when: gone, columns: {gone: null, id: ref, ref: null}}, c]}";

fn wide_rows(model: &BTreeMap<i64, [Side; 3]>) -> Vec<String> {
    let text = |value: Option<i64>| value.map_or(String::new(), |value| value.to_string());
    let row = |(id, sides): (&i64, &[Side; 3])| {
        let values = sides.iter().flat_map(|side| side.values.unwrap_or_default()).map(text);
        let inputs = ["a", "b", "c"].into_iter().zip(sides).filter(|(_, side)| side.values.is_some());
        let inputs: String = inputs.map(|(name, _)| name).collect();
        (!inputs.is_empty()).then(|| format!("{id},{},{inputs}", values.collect::<Vec<_>>().join(",")))
    };
    let mut rows: Vec<_> = model.iter().filter_map(row).collect();
    rows.sort();
    rows
}

fn send_at_random(sandbox: &Sandbox, model: &mut BTreeMap<i64, [Side; 3]>, random: &mut fastrand::Rng, step: i64) {
    let (id, input, is_delete) = (random.i64(0..6), random.usize(0..3), random.u8(0..4) == 0);
    let values = [(); 2].map(|()| Some(random.i64(0..100)).filter(|value| *value > 30));
    let order = if input == 2 { step } else { step + random.i64(-40..40) + 100 };
    let ([x, y], op) = (values, if is_delete { "d" } else { "u" });
    match input {
        0 => send(sandbox, "a", change("a", op, json!({"id": id, "a1": x, "a2": y, "an": order}))),
        1 => send(sandbox, "b", json!({"ref": id, "b1": x, "b2": y, "bn": format!("{order:05}"), "gone": is_delete})),
        _ => send(sandbox, "c", change("c", op, json!({"id": id, "c1": x, "c2": y}))),
    }
    let side = &mut model.entry(id).or_default()[input];
    if order >= side.order {
        let kept = side.values.filter(|_| input == 1).unwrap_or_default();
        *side = Side { values: (!is_delete).then_some([x.or(kept[0]), y.or(kept[1])]), order };
    }
}

#[test]
fn partial_rows_follow_each_inputs_own_order_through_kills() {
    let sources = [
        ("a", "format: debezium-json, schema: {id: int, a1: int, a2: int, an: bigint}"),
        ("b", "format: json, schema: {ref: int, b1: int, b2: int, bn: string, gone: boolean}"),
        ("c", "format: debezium-json, schema: {id: bigint, c1: int, c2: int}"),
    ];
    let query = "SELECT id, a1, a2, b1, b2, c1, c2, replace(_input, ',', '') FROM t";
    for (seed, table_type) in TYPES.into_iter().enumerate() {
        let (sandbox, mut model) = (with_sources(&sources, WIDE), BTreeMap::new());
        let mut random = fastrand::Rng::with_seed(seed as u64);
        for round in 0..5 {
            let (workers, table_type) =
                (format!("--workers={}", round % 3 + 1), format!("--set=tables.t.type={table_type}"));
            let job = sandbox.start("job", &["run", "p.yaml", &workers, &table_type]);
            for step in round * 80..(round + 1) * 80 {
                send_at_random(&sandbox, &mut model, &mut random, step);
                std::thread::sleep(std::time::Duration::from_millis(random.u64(0..12)));
            }
            drop(job);
            sandbox.ok(&[RUN, &[&table_type]].concat());
            assert_eq!(sandbox.rows(&["sql", query, "--warehouse=lake"]), wide_rows(&model), "seed {seed}");
        }
    }
}

#[test]
fn a_partial_tables_ordering_is_stored_for_each_input() {
    let sources = [
        ("a", "format: json, schema: {id: int, x: int, ts: int}"),
        ("b", "format: json, schema: {id: int, y: int, ts: int}"),
    ];
    let sandbox = with_sources(&sources, "t: {from: [a, b], merge: partial, key: [id], ordering: ts}");
    send(&sandbox, "a", json!({"id": 1, "x": 1, "ts": 9}));
    send(&sandbox, "a", json!({"id": 1, "x": 2, "ts": 8}));
    send(&sandbox, "b", json!({"id": 1, "y": 3, "ts": 1}));
    sandbox.ok(RUN);
    let row = json!({"id": 1, "x": 1, "ts_a": 9, "y": 3, "ts_b": 1, "_input": "a,b"});
    assert_eq!(sandbox.json(&["read", "lake/t"]), [row]);
}
