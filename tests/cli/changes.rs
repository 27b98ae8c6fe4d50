//! Debezium's, Canal's and Maxwell's messages, and the tables that are found in them.

use serde_json::{Value, json};

use crate::sandbox::{RUN, Sandbox, wait_until};

const LACKING: &str = "__debezium_unavailable_value";

/// Each table of the source goes to its own.
fn fanning_out(source: &str, table: &str) -> Sandbox {
    let sandbox = Sandbox::with(source, table);
    sandbox.write("p.yaml", sandbox.text("p.yaml").replace("  t: {", "  '{table}': {"));
    sandbox
}

fn lines(messages: &[Value]) -> String {
    messages.iter().map(|message| format!("{message}\n")).collect()
}

fn debezium(op: &str, row: Value) -> Value {
    json!({if op == "d" { "before" } else { "after" }: row, "op": op, "source": {"db": "d", "table": "t"}})
}

fn maxwell(table: &str, kind: &str, data: Value) -> Value {
    json!({"database": "d", "table": table, "type": kind, "data": data, "primary_key_columns": ["id"]})
}

fn with(mut message: Value, key: &str, value: Value) -> Value {
    message[key] = value;
    message
}

#[test]
fn values_that_debezium_left_out_are_kept_also_across_a_change_of_key() {
    let schema = "schema: {id: int, n: int, s: string, b: binary, xs: array<int>, ws: array<string>}";
    let lacking = |id: i32| {
        let (bytes, packed) = (LACKING.as_bytes(), "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==");
        json!({"id": id, "n": id + 1, "s": LACKING, "b": packed, "xs": bytes, "ws": [LACKING]})
    };
    for checkpoint in ["--set=checkpoint.max_records=1", "--set=checkpoint.max_records=100"] {
        let sandbox = Sandbox::with(&format!("format: debezium-json, {schema}"), "key: [id]");
        let first = debezium("c", json!({"id": 1, "n": 1, "s": "_x", "b": "AP8=", "xs": [95], "ws": ["w"]}));
        let moved = [debezium("d", json!({"id": 1})), Value::Null, debezium("c", lacking(2))];
        sandbox.write("in/a", lines(&[first, debezium("u", lacking(1))]) + &lines(&moved));
        sandbox.ok(&[RUN, &[checkpoint]].concat());
        let row = json!({"id": 2, "n": 3, "s": "_x", "b": "AP8=", "xs": [95], "ws": ["w"]});
        assert_eq!(sandbox.json(&["read", "lake/t"]), [row]);
    }
}

#[test]
fn a_truncate_empties_the_table_at_its_place_unless_it_is_ignored() {
    let insert = |id: i32| debezium("c", json!({"id": id}));
    let bookkeeping = [json!({"ts_ms": 1}), json!({"status": "BEGIN"}), json!({"source": {}, "ddl": "DROP TABLE x"})];
    for (option, rows) in [("", &["3"][..]), (", on_truncate: ignore", &["1", "2", "3"])] {
        let sandbox = Sandbox::with(&format!("format: debezium-json, schema: {{id: int}}{option}"), "key: [id]");
        sandbox.load(&(lines(&[insert(1)]) + &lines(&bookkeeping)));
        sandbox.append("in/a", lines(&[insert(2), json!({"op": "t"}), insert(3)]));
        assert_eq!(sandbox.exits(0, RUN).1.contains("truncates ignored"), rows.len() == 3);
        assert_eq!(sandbox.read("t"), rows);
    }
}

#[test]
fn bare_decimals_and_sentinels_follow_the_declared_types() {
    let source =
        "format: debezium-json, decimals: base64, schema: {id: int, d: 'decimal(4,4)', v: string, at: timestamp}";
    let row = json!({"id": 1, "d": "BAg=", "v": {"scale": 5, "value": "BMsv"}, "at": 9223372036825200000i64});
    let sandbox = Sandbox::with(source, "key: [id]");
    sandbox.write("in/a", lines(&[debezium("c", row)]));
    sandbox.fails(1, &[RUN, &["--set=sources.s.special_values=reject"]].concat(), &["in/a:1: column `at`"]);
    assert!(sandbox.exits(0, RUN).1.contains("s.at: special values stored as the first or last"));
    assert_eq!(sandbox.read("t"), ["1,0.1032,3.14159,9999-12-31T23:59:59.999999"]);
    sandbox.append("in/a", lines(&[debezium("c", json!({"id": 2, "at": 1709210096789012000i64}))]));
    sandbox.fails(1, RUN, &["in/a:2: column `at`", "timestamp(p)"]);
}

#[test]
fn maxwell_fans_out_passes_over_ddl_and_moves_keys() {
    let sandbox = fanning_out("format: maxwell-json, exclude: [d.tmp*], schemas: {a: {day: date}}", "");
    sandbox.write(
        "in/a",
        lines(&[
            maxwell("a", "bootstrap-start", json!({})),
            maxwell("a", "bootstrap-insert", json!({"id": 1, "unit price": 1.5, "day": "0000-00-00", "late": null})),
            maxwell("a", "bootstrap-complete", json!({})),
            json!({"type": "table-alter", "database": "d", "table": "a", "old": {}, "def": {}, "sql": "ALTER TABLE a"}),
            maxwell("tmp", "insert", json!({"id": 1})),
            with(
                maxwell("a", "update", json!({"id": 2, "unit price": 1.5, "day": "2026-01-31"})),
                "old",
                json!({"id": 1}),
            ),
        ]),
    );
    sandbox.ok(&["validate", "p.yaml", "--connect"]);
    assert!(!sandbox.path("lake").exists());
    let job = sandbox.start("job", &["run", "p.yaml"]);
    wait_until(|| sandbox.peek("a") == ["2,1.5,2026-01-31"]);
    sandbox.append(
        "in/a",
        lines(&[maxwell("b", "insert", json!({"id": 7})), maxwell("a", "insert", json!({"id": 3, "late": true}))]),
    );
    wait_until(|| sandbox.peek("b") == ["7"] && sandbox.peek("a").len() == 2);
    assert_eq!(job.stop("TERM"), Some(0));
    sandbox.load(&lines(&[maxwell("a", "delete", json!({"id": 2})), maxwell("c", "insert", json!({"id": "x"}))]));
    assert_eq!(sandbox.json(&["read", "lake/a"]), [json!({"id": 3, "unit_price": null, "day": null, "late": true})]);
    assert!(sandbox.read("c") == ["x"] && !sandbox.path("lake/tmp").exists());
    sandbox.ok(&[RUN, &["--set=sources.s.exclude=none"]].concat());
    assert_eq!(sandbox.read("tmp"), ["1"]);
    sandbox.append(
        "in/a",
        lines(&[maxwell("a", "insert", json!({"id": 4, "unit price": 7}))]).replace('7', "1234567890123456.78"),
    );
    sandbox.fails(1, RUN, &["column `unit price`", "`schemas`"]);
}

#[test]
fn canal_gives_mysqls_types_and_each_row_of_a_message() {
    let types = json!({"id": "bigint(20) unsigned", "d": "decimal(6,2)", "b": "blob", "bits": "bit(4)", "t": "time(3)",
        "at": "datetime", "z": "timestamp"});
    let message = |kind: &str, data: Value, old: Value| json!({"database": "d", "table": "t", "type": kind, "data": data, "old": old, "pkNames": ["id"], "mysqlType": types});
    let row = |id: &str| {
        json!({"id": id, "d": "1.5", "b": "\u{0}ÿ", "bits": "5", "t": "-01:02:03.500", "at": "0000-00-00 00:00:00",
            "z": "2026-01-31 08:00:00"})
    };
    let sandbox = fanning_out("format: canal-json, timezone: '+08:00'", "");
    sandbox.append("p.yaml", "  log: {from: s.t, operation: insert, columns: {b: null}}\n");
    sandbox.load(&lines(&[
        message("INSERT", json!([row("9")]), Value::Null),
        json!({"database": "d", "table": "t", "type": "TRUNCATE", "isDdl": true}),
        json!({"database": "d", "table": "t", "type": "ALTER", "isDdl": true, "data": null}),
        message("INSERT", json!([row("1"), row("2")]), Value::Null),
        message("UPDATE", json!([row("1"), row("18446744073709551615")]), json!([{"d": "0"}, {"id": "2"}])),
    ]));
    // In CSV, text that a spreadsheet would run as a formula begins with an apostrophe.
    let rest = "1.50,AP8=,0101,'-01:02:03.5,,2026-01-31T00:00:00Z";
    assert_eq!(sandbox.read("t"), [format!("1,{rest}"), format!("18446744073709551615,{rest}")]);
    assert_eq!(sandbox.read("log").len(), 4);
}

#[test]
fn a_declared_schema_makes_one_table_whose_key_the_messages_give() {
    let sandbox = Sandbox::with("format: maxwell-json, schema: {id: int}", "");
    sandbox.load(&lines(&["a", "b"].map(|table| maxwell(table, "insert", json!({"id": table.as_bytes()[0] % 2})))));
    sandbox.load(&lines(&[maxwell("c", "insert", json!({"id": 1}))]));
    assert_eq!(sandbox.read("t"), ["0", "1"]);
}

#[test]
fn a_message_of_no_known_table_is_never_passed_over() {
    let sandbox = fanning_out("format: maxwell-json", "");
    sandbox.write("in/a", lines(&[debezium("c", json!({"id": 1}))]));
    sandbox.fails(1, RUN, &["in/a:1", "no Maxwell message"]);
    let unknown = maxwell("a", "upsert", json!({"id": 1}));
    sandbox.append(
        "in/a",
        lines(&[maxwell("a", "insert", json!({"id": 1})), maxwell("b", "insert", json!({"id": 1})), unknown]),
    );
    sandbox.ok(&[RUN, &["--set=sources.s.on_error=dead_letter"]].concat());
    assert_eq!(sandbox.rows(&["read", "lake/s_rejects", "--columns=position"]), ["in/a:1", "in/a:4"]);
}

#[test]
fn debeziums_events_in_avro_files_of_each_codec() {
    let record = |name: &str, fields: Value| json!({"type": "record", "name": name, "fields": fields});
    let row = record("Row", json!([{"name": "id", "type": "long"}]));
    let source = record("Source", json!([{"name": "db", "type": "string"}, {"name": "table", "type": "string"}]));
    let fields = json!([{"name": "before", "type": ["null", row]}, {"name": "after", "type": ["null", "Row"]},
        {"name": "source", "type": source}, {"name": "op", "type": "string"}]);
    let schema = apache_avro::Schema::parse_str(&record("Envelope", fields).to_string()).unwrap();
    let mut files = Vec::new();
    for (id, codec) in [(1, "snappy"), (2, "zstandard"), (3, "deflate")] {
        let mut writer = apache_avro::Writer::with_codec(&schema, Vec::new(), codec.parse().unwrap()).unwrap();
        for (op, id, absent) in [("c", id, "before"), ("c", 9, "before"), ("d", 9, "after")] {
            let event = with(debezium(op, json!({"id": id})), absent, Value::Null);
            writer.append_value(apache_avro::types::Value::try_from(event).unwrap().resolve(&schema).unwrap()).unwrap();
        }
        files.push((format!("in/{codec}"), writer.into_inner().unwrap()));
    }
    for source in ["format: debezium-avro", "format: debezium-avro, schema: {id: int}"] {
        let sandbox = Sandbox::with(source, "key: [id]");
        files.iter().for_each(|(name, content)| sandbox.write(name, content));
        sandbox.ok(RUN);
        assert_eq!(sandbox.read("t"), ["1", "2", "3"]);
    }
}

#[test]
fn an_update_that_lacks_a_value_and_an_earlier_version_is_set_aside() {
    let source = "format: debezium-json, schema: {id: int, n: int, v: string}, on_error: dead_letter";
    let sandbox = Sandbox::with(source, "key: [id]");
    let row = |op, id: i32, n: i32, v: &str| debezium(op, json!({"id": id, "n": n, "v": v}));
    let moved = |from: i32, to| with(row("u", to, 9, LACKING), "before", json!({"id": from}));
    sandbox.load(&lines(&[row("c", 1, 0, "a"), row("c", 2, 0, "b"), row("c", 3, 0, "c")]));
    let good = [row("u", 1, 1, LACKING), moved(2, 20), row("d", 3, 0, "")];
    let bad = [row("u", 3, 1, LACKING), row("u", 4, 1, LACKING), moved(2, 5)];
    sandbox.load(&lines(&[&good[..], &bad, &[row("c", 4, 2, "d"), row("u", 4, 3, LACKING)]].concat()));
    assert_eq!(sandbox.read("t"), ["1,1,a", "20,9,b", "4,3,d"]);
    let rejects =
        sandbox.json(&["sql", "SELECT raw FROM s_rejects ORDER BY length(position), position", "--warehouse=lake"]);
    assert_eq!(rejects, bad.map(|record| json!({"raw": record.to_string()})));
}
