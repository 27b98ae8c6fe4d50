//! Which columns a table takes with `select`, and what `_source` tells of each change.

use serde_json::json;

use crate::sandbox::{RUN, Sandbox};

const TOLD: &str = "columns: {op: _source.op, time: _source.time, db: _source.database, s: _source.schema, \
                    t: _source.table}, operation: insert, deletes: mark";

#[test]
fn each_change_format_tells_its_operation_time_and_table() {
    let source = json!({"ts_ms": 1500, "ts_us": 1_500_001, "db": "shop", "schema": "sales", "table": "orders"});
    let canal = |kind: &str| json!({"type": kind, "data": [{"id": "1"}], "es": 1500, "ts": 9000, "database": "shop", "table": "orders"});
    let maxwell = |kind: &str| json!({"type": kind, "data": {"id": 1}, "ts": 2, "database": "shop", "table": "orders"});
    for (format, messages, told) in [
        (
            "debezium-json",
            [
                json!({"op": "c", "after": {"id": 1}, "source": source, "ts_ms": 9000}),
                json!({"schema": {}, "payload": {"op": "d", "before": {"id": 1}, "source": source}}),
            ],
            "1970-01-01T00:00:01.500001Z,shop,sales,orders",
        ),
        ("canal-json", [canal("INSERT"), canal("DELETE")], "1970-01-01T00:00:01.500Z,shop,shop,orders"),
        ("maxwell-json", [maxwell("insert"), maxwell("delete")], "1970-01-01T00:00:02Z,shop,shop,orders"),
    ] {
        let sandbox = Sandbox::with(&format!("format: {format}, schema: {{id: int}}"), TOLD);
        sandbox.load(&messages.map(|message| message.to_string()).join("\n"));
        assert_eq!(sandbox.read("t"), [format!("1,delete,{told},true"), format!("1,insert,{told},false")], "{format}");
    }
}

#[test]
fn a_files_records_tell_their_file_and_sort_by_position() {
    let columns = "operation: insert, columns: {file: _source.file, position: _source.position, op: _source.op}";
    let sandbox = Sandbox::with("format: csv, schema: {id: int}", columns);
    sandbox.write("in/a.csv", format!("id\n{}", (0..120).map(|id| format!("{id}\n")).collect::<String>()));
    sandbox.ok(RUN);
    let query = "SELECT count(*) FROM (SELECT *, rank() OVER (ORDER BY position) AS n FROM t) \
                 WHERE n = id + 1 AND file LIKE '%a.csv' AND op = 'insert'";
    assert_eq!(sandbox.rows(&["sql", query, "--warehouse=lake"]), ["120"]);
}

#[test]
fn a_where_on_source_alone_passes_changes_over_and_deletes_nothing() {
    let table = "key: [id], where: _source.op <> 'delete' AND v < 100";
    let sandbox = Sandbox::with("format: debezium-json, schema: {id: int, v: int}", table);
    let row = |op: &str, id: i32, v: i32| json!({"op": op, "after": {"id": id, "v": v}}).to_string();
    let delete = json!({"op": "d", "before": {"id": 1}}).to_string();
    sandbox.load(&[row("c", 1, 10), row("c", 2, 20), delete, row("u", 2, 500)].join("\n"));
    assert_eq!(sandbox.read("t"), ["1,10"]);
}

#[test]
fn a_field_that_the_source_lacks_is_refused_and_its_own_column_comes_first() {
    let plain = "format: json, schema: {id: int}";
    for (column, saying) in [("_source.topic", "it has op, position, file"), ("_source", "name one field of `_source`")]
    {
        let sandbox = Sandbox::with(plain, &format!("key: [id], columns: {{x: {column}}}"));
        sandbox.fails(2, &["validate", "p.yaml"], &["p.yaml", saying]);
    }
    let own = "format: json, schema: {id: int, _source: 'struct<op: string>'}";
    let sandbox = Sandbox::with(own, "key: [id], columns: {x: _source.op, _source: null}");
    sandbox.load(r#"{"id": 1, "_source": {"op": "own"}}"#);
    assert_eq!(sandbox.read("t"), ["1,own"]);
}

const PEOPLE: &str =
    "format: json, on_error: dead_letter, schema: {id: int, addr_city: string, addr_zip: int, card: string}";

#[test]
fn select_keeps_only_its_columns_also_out_of_rejects() {
    let sandbox = Sandbox::with(PEOPLE, "key: [id], select: [id, 'addr_*'], columns: {digits: length(card)}");
    let record = |zip| json!({"id": 1, "addr_city": "Oslo", "addr_zip": zip, "card": "4111-secret"}).to_string();
    sandbox.load(&[record(json!(150)), record(json!("none"))].join("\n"));
    assert_eq!(sandbox.read("t"), ["1,Oslo,150,11"]);
    let rejects = sandbox.read("s_rejects");
    assert!(rejects.len() == 1 && rejects[0].contains("Oslo") && !rejects[0].contains("secret"), "{rejects:?}");
}

#[test]
fn a_stored_column_that_select_comes_to_leave_out_needs_consent() {
    let sandbox = Sandbox::with(PEOPLE, "key: [id]");
    sandbox.load(r#"{"id": 1, "card": "4111"}"#);
    sandbox.define(PEOPLE, "key: [id], select: [id, 'addr_*']");
    sandbox.fails(1, RUN, &["`card`", "keep_unmasked"]);
    sandbox.define(PEOPLE, "key: [id], select: [id, 'addr_*'], keep_unmasked: [card]");
    sandbox.load(r#"{"id": 2, "card": "4222"}"#);
    assert_eq!(sandbox.read("t"), ["1,,,4111", "2,,,"]);
}

#[test]
fn mistakes_in_select_are_named() {
    for (select, saying) in
        [("[id, adr_city]", "no column `adr_city`"), ("[]", "`select` is empty"), ("[card]", "`id`")]
    {
        Sandbox::with(PEOPLE, &format!("key: [id], select: {select}")).fails(2, &["validate", "p.yaml"], &[saying]);
    }
}
