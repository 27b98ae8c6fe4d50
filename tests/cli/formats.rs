//! Files as people really save them, and records that cannot be stored.

use crate::files::gzip;
use crate::sandbox::{RUN, Sandbox};

const SCHEMA: &str = "schema: {order_id: int, name: string, amount: decimal(8,2), day: date}";
const CSV: &str = "order_id,name,amount,day\n1,Zoë,1234.5,2026-01-31\n2,\"a, \"\"b\"\"\",-0.25,\n";
const JSON: &str = "{\"order_id\":1,\"name\":\"Zoë\",\"amount\":1234.5,\"day\":\"2026-01-31\"}\n\
                    {\"order_id\":2,\"name\":\"a, \\\"b\\\"\",\"amount\":-0.25}\n";
const ROWS: [&str; 2] = ["1,Zoë,1234.50,2026-01-31", "2,\"a, \"\"b\"\"\",-0.25,"];

fn sandbox(options: &str, content: impl AsRef<[u8]>) -> Sandbox {
    let sandbox = Sandbox::with(&format!("{options}, {SCHEMA}"), "key: [order_id]");
    sandbox.write("in/a", content);
    sandbox
}

#[track_caller]
fn check(options: &str, content: impl AsRef<[u8]>) {
    let sandbox = sandbox(options, &content);
    sandbox.ok(RUN);
    assert_eq!(sandbox.read("t"), ROWS, "{}", String::from_utf8_lossy(content.as_ref()));
}

fn latin1(text: &str) -> Vec<u8> {
    text.chars().map(|c| c as u8).collect()
}

#[test]
fn encodings_line_ends_and_compression_change_nothing() {
    for (options, clean) in [("format: csv", CSV), ("format: json", JSON)] {
        let utf16: Vec<_> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for content in [gzip(clean.as_bytes()), zstd::encode_all(clean.as_bytes(), 1).unwrap(), gzip(&utf16), utf16] {
            check(options, content);
        }
        for content in [
            format!("\u{feff}{clean}"),
            clean.replace('\n', "\r\n"),
            clean.replace('\n', "\r"),
            format!("\n{}", clean.replace('\n', "\n  \n\n")),
            clean.trim().into(),
        ] {
            check(options, content);
        }
        check(&format!("{options}, encoding: windows-1252"), latin1(clean));
        sandbox(options, latin1(clean)).fails(1, RUN, &["not UTF-8", "encoding: windows-1252"]);
    }
}

#[test]
fn csv_from_spreadsheets_gives_the_clean_result() {
    for content in [
        "Orders, January\n\nsep=;\nOrder ID;NAME;Amount;Day;\n1;Zoë;1.234,50;31.01.2026;\n;;;;\n2;\"a, \"\"b\"\"\";-0,25;;\n",
        "day\tnote\tamount\tname\torder_id\n31 Jan 2026\tx\t1,234.50\tZoë\t1\n\ty\t-.25\ta, \"b\"\t2.0\n",
        "order_id, name, amount, day\r1, Zoë, 1234.5, 1/31/2026\r2, \"a, \"\"b\"\"\", -0.25, \r",
        "\"order_id\"|\"name\"|\"amount\"|\"day\"\n\"1\"|\"Zoë\"|\"1.2345e3\"|\"20260131\"\n\"2\"|\"a, \"\"b\"\"\"|\"-0.250\"|\"\"\n",
    ] {
        check("format: csv", content);
    }
    check(
        "format: csv, csv: {header: false, delimiter: ':', quote: \"'\", null: NA}",
        "1:'Zoë':1234.5:2026-01-31\n2:a, \"b\":-0.25:NA\n",
    );
}

#[test]
fn json_in_an_array_or_with_other_names_gives_the_clean_result() {
    check("format: json", format!("[\n{}\n]\n", JSON.trim().replace('\n', ",\n").replace(",\"", ",\n  \"")));
    check("format: json", JSON.replace("order_id", "orderId").replace("name", "NAME").replace("1234.5", "\"1234.50\""));
}

#[test]
fn what_could_be_read_two_ways_names_the_option_that_settles_it() {
    for (record, option, setting, row) in [
        ("1,a,1,01/02/2026", "date_order", "dmy", "1,a,1.00,2026-02-01"),
        ("1,a,\"1,230\",", "decimal_mark", ".", "1,a,1230.00,"),
        ("1,a,NULL,", "csv", "{null: 'NULL'}", "1,a,,"),
    ] {
        let sandbox = sandbox("format: csv", format!("order_id,name,amount,day\n{record}\n"));
        sandbox.fails(1, RUN, &["in/a:2: column", &format!("`{option}")]);
        sandbox.ok(&[RUN, &[&format!("--set=sources.s.{option}={setting}")]].concat());
        assert_eq!(sandbox.read("t"), [row]);
    }
}

#[test]
fn a_bad_record_names_its_file_line_column_and_value() {
    for (format, record, saying) in [
        ("csv", "3,x,1.005,", &["in/a:4: column `amount`", "\"1.005\"", "decimal(8,2)"][..]),
        ("csv", "3,\"two\nlines\",1,\n4,x,1,2026-02-30", &["in/a:6: column `day`", "\"2026-02-30\""]),
        ("csv", "3,x,1,2,3", &["in/a:4", "5 fields where 4"]),
        ("csv", "3,\"x\"y,1,", &["in/a:4", "closing quote"]),
        ("csv", "3,\"x,1,", &["in/a:4", "never closed"]),
        ("json", "{\"order_id\": 3000000000}", &["in/a:3: column `order_id`", "\"3000000000\"", "too large"]),
        ("json", "{\"order_id\": 3, \"day\": [1]}", &["in/a:3: column `day`", "\"[1]\""]),
        ("json", "{\"order_id\": 3, \"ORDER_ID\": 4}", &["in/a:3", "twice"]),
        ("json", "{\"order_id\": 3,, }", &["in/a:3", "at character 16"]),
        ("json", "{\"name\": \"x\"}", &["in/a:3", "the key column `order_id` is null"]),
        ("json", "{\"op\": \"c\", \"after\": {}}", &["in/a:3", "none of the columns"]),
    ] {
        let sandbox = sandbox(&format!("format: {format}"), if format == "csv" { CSV } else { JSON });
        sandbox.ok(RUN);
        sandbox.append("in/a", format!("{record}\n"));
        sandbox.fails(1, RUN, saying);
        assert_eq!(sandbox.read("t"), ROWS);
    }
    sandbox("format: csv", "Title\norder_id,name,amount\n").fails(1, RUN, &["in/a:2: the header lacks `day`"]);
}

#[test]
fn records_and_nesting_past_their_limits_are_refused() {
    let deep = format!("{{\"order_id\": 1, \"name\": {}}}\n", "[".repeat(100_000));
    sandbox("format: json", deep).fails(1, RUN, &["in/a:1", "nests more than 200 deep"]);
    sandbox("format: json", gzip(&vec![b'x'; 17 << 20])).fails(1, RUN, &["in/a:1", "max_record_size"]);
    let sandbox = sandbox("format: csv, max_record_size: 1KiB", format!("{CSV}3,\"{}", "x\n".repeat(600)));
    sandbox.fails(1, RUN, &["in/a:4", "max_record_size", "unclosed quote"]);
    assert_eq!(sandbox.read("t"), ROWS);
}

#[test]
fn dead_letters_go_to_the_rejects_table_exactly_once() {
    let sandbox = Sandbox::with("format: json, on_error: dead_letter, schema: {id: int, xs: array<int>}", "key: [id]");
    sandbox.append("p.yaml", "  twin: {from: s, key: [id]}\n");
    sandbox.load("{\"id\": 1, \"xs\": [1, \"x\"]}\n{\"id\": 2, \"xs\": [2]}\n{\"xs\": []}");
    sandbox.load("{\"id\": 3}");
    sandbox.load("oops");
    assert_eq!([sandbox.read("t"), sandbox.read("twin")], [["2,[2]", "3,"]; 2]);
    assert_eq!(sandbox.rows(&["read", "lake/s_rejects", "--columns=position"]), ["in/a:1", "in/a:3", "in/a:5"]);
    let [keyless] = &sandbox.json(&["read", "lake/s_rejects", "--where", "position = 'in/a:3'"])[..] else { panic!() };
    assert_eq!(keyless["raw"], "{\"xs\": []}");
    assert!(keyless["error"].as_str().unwrap().starts_with("table t: the key column `id` is null"));
}

#[test]
fn a_table_that_is_added_later_has_its_dead_letters_kept_too() {
    let sandbox = Sandbox::with("format: json, on_error: dead_letter, schema: {id: int, v: int}", "key: [id]");
    sandbox.load("{\"id\": 1}\noops");
    sandbox.append("p.yaml", "  later: {from: s, key: [v]}\n");
    sandbox.ok(RUN);
    assert_eq!(sandbox.rows(&["read", "lake/s_rejects", "--columns=position"]), ["in/a:1", "in/a:2"]);
}

#[test]
fn debezium_units_and_scales_come_from_the_schema_never_from_the_size() {
    let sandbox = Sandbox::with(
        "format: debezium-json, schema: {id: int, d: 'decimal(4,4)', at: timestamp(3), day: date}",
        "key: [id]",
    );
    let fields = r#"[{"field": "d", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "4"}},
        {"field": "at", "name": "io.debezium.time.MicroTimestamp"}]"#;
    let payload = r#"{"op": "c", "after": {"id": 1, "d": "BAg=", "at": 63072000000000}}"#;
    sandbox.append(
        "in/a",
        format!(r#"{{"schema": {{"fields": [{{"field": "after", "fields": {fields}}}]}}, "payload": {payload}}}"#)
            .replace('\n', "")
            + "\n",
    );
    sandbox.load("{\"op\": \"r\", \"after\": {\"id\": 2, \"at\": 63072000000, \"day\": 730}}\nnull");
    assert_eq!(sandbox.read("t"), ["1,0.1032,1972-01-01T00:00:00,", "2,,1972-01-01T00:00:00,1972-01-01"]);
}

#[test]
fn debezium_events_that_cannot_be_applied_are_never_skipped() {
    for (event, saying) in [
        (r#"{"op": "x"}"#, "`op` is \"x\""),
        (r#"{"op": "d", "before": null}"#, "no `before`"),
        (r#"{"order_id": 1}"#, "no Debezium event"),
        (r#"{"op": "c", "after": {"order_id": 1, "amount": "BAg="}}"#, "`decimals: base64`"),
        (r#"{"op": "c", "after": {"order_id": 1, "name": "__debezium_unavailable_value"}}"#, "REPLICA IDENTITY"),
    ] {
        sandbox("format: debezium-json", format!("{event}\n")).fails(1, RUN, &["in/a:1", saying]);
    }
}

#[test]
fn what_read_prints_loads_back_as_the_same_rows() {
    let schema = "schema: {id: int, f: double, b: binary, d: 'decimal(38,2)', t: time, z: timestamptz(6), m: 'map<string,array<float>>'}";
    let record = r#"{"id":1,"f":"NaN","b":"AP8=","d":123456789012345678901234567890123456.78,"t":"23:59:59.000001","z":"2026-01-31T12:00:00Z","m":{"k":[0.1,null]}}"#;
    let sandbox = Sandbox::with(&format!("format: json, {schema}"), "key: [id]");
    sandbox.load(record);
    for (printed, format) in [("jsonl", "json"), ("csv", "csv"), ("parquet", "parquet")] {
        let copy = Sandbox::with(&format!("format: {format}, {schema}"), "key: [id]");
        sandbox.ok(&["read", "lake/t", "--format", printed, "--output", copy.path("in/a").to_str().unwrap()]);
        copy.ok(RUN);
        assert_eq!(copy.ok(&["read", "lake/t", "--format=jsonl"]).trim(), record, "{printed}");
    }
}
