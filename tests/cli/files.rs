//! The `files` source: growing, changing and arriving files, and its position.

use std::io::Write;

use crate::sandbox::{RUN, Sandbox, wait_until};

const JSON: &str = "format: json, schema: {id: int}";
const APPEND: &str = "operation: insert";

pub fn gzip(text: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_watched_folder_gives_each_record_once_and_waits_for_half_written_ones() {
    let sandbox = Sandbox::with(JSON, APPEND);
    let packed = gzip(b"{\"id\": 4}\n");
    sandbox.write("in/b.jsonl", "{\"id\": 1}\n{\"id\": 2");
    sandbox.write("in/c.gz", &packed[..12]);
    sandbox.write("in/d.tmp", "not yet");
    let job = sandbox.start("job", &["run", "p.yaml"]);
    wait_until(|| sandbox.peek("t") == ["1"]);
    sandbox.append("in/b.jsonl", "0}\n");
    sandbox.append("in/c.gz", &packed[12..]);
    sandbox.write("in/a/late.jsonl", "{\"id\": 3}");
    wait_until(|| sandbox.read("t").len() == 4);
    assert_eq!(job.stop("TERM"), Some(0));
    sandbox.append("in/a/late.jsonl", "\n{\"id\": 5}\n{\"id\"");
    assert!(sandbox.exits(0, RUN).1.contains("in/a/late.jsonl:3: the last record is unfinished"));
    assert_eq!(sandbox.read("t"), ["1", "20", "3", "4", "5"]);
}

#[test]
fn a_csv_line_without_its_end_waits_unless_the_run_is_once() {
    let sandbox = Sandbox::with("format: csv, schema: {id: int}", APPEND);
    sandbox.write("in/a.csv", "id\n1\n2");
    let job = sandbox.start("job", &["run", "p.yaml"]);
    wait_until(|| sandbox.peek("t") == ["1"]);
    assert_eq!(job.stop("TERM"), Some(0));
    sandbox.ok(RUN);
    sandbox.append("in/a.csv", "\n3");
    sandbox.ok(RUN);
    assert_eq!(sandbox.read("t"), ["1", "2", "3"]);
    sandbox.append("in/a.csv", "0\n");
    sandbox.fails(1, RUN, &["in/a.csv was changed after it was read"]);
}

#[test]
fn a_file_that_was_changed_is_reported_and_one_that_was_touched_or_removed_is_not() {
    let (sandbox, original) = (Sandbox::with(JSON, APPEND), "{\"id\": 1}\n{\"id\": 2}\n");
    sandbox.write("in/a", original);
    sandbox.ok(RUN);
    for changed in ["{\"id\": 7}\n{\"id\": 2}\n", "{\"id\": 1}\n", "{\"id\": 1}\n{\"id\": 8}\n{\"id\": 3}\n", ""] {
        sandbox.write("in/a", changed);
        sandbox.fails(1, RUN, &["in/a was changed after it was read"]);
    }
    std::fs::remove_file(sandbox.path("in/a")).unwrap();
    sandbox.ok(RUN);
    sandbox.write("in/a", original);
    sandbox.ok(RUN);
    assert_eq!((sandbox.read("t").len(), sandbox.timeline("action").len()), (2, 1));
}

#[test]
fn a_large_file_that_grows_is_read_on_from_where_it_was() {
    let sandbox = Sandbox::with(JSON, APPEND);
    sandbox.write("in/a", format!("{}{{\"id\": 1}}\n", format!("{}\n", " ".repeat(1 << 20)).repeat(17)));
    let job = sandbox.start("job", &["run", "p.yaml"]);
    for id in 2..4 {
        wait_until(|| sandbox.peek("t").len() == id - 1);
        sandbox.append("in/a", format!("{{\"id\": {id}}}\n"));
    }
    wait_until(|| sandbox.read("t").len() == 3);
    drop(job);
    sandbox.ok(RUN);
    assert_eq!(sandbox.read("t"), ["1", "2", "3"]);
}

#[test]
fn files_apply_in_name_order_and_a_glob_picks_them() {
    let sandbox = Sandbox::with("format: json, schema: {id: int, v: string}", "key: [id]");
    for name in ["2.json", "1.json", "3.txt", "x/4.json"] {
        sandbox.write(&format!("in/{name}"), format!("{{\"id\": 1, \"v\": \"{name}\"}}\n"));
    }
    sandbox.ok(&[RUN, &["--set=sources.s.path=in/*.json"]].concat());
    assert_eq!(sandbox.read("t"), ["1,2.json"]);
    sandbox.ok(&[RUN, &["--set=sources.s.path=in/**/*.json"]].concat());
    assert_eq!(sandbox.read("t"), ["1,x/4.json"]);
    sandbox.fails(1, &[RUN, &["--set=sources.s.path=nowhere"]].concat(), &["nowhere", "`path`"]);
}

#[test]
fn a_table_added_later_catches_up_while_the_first_repeats_nothing() {
    let sandbox = Sandbox::with(JSON, APPEND);
    sandbox.load("{\"id\": 1}");
    sandbox.append("p.yaml", "  later: {from: s, operation: insert}\n");
    for id in [2, 3] {
        sandbox.load(&format!("{{\"id\": {id}}}"));
    }
    assert_eq!([sandbox.read("t"), sandbox.read("later")], [["1", "2", "3"]; 2]);
}

#[test]
fn a_source_error_just_as_a_table_catches_up_stops_both_tables_with_its_cause() {
    let sandbox = Sandbox::with(&format!("{JSON}, max_record_size: 1KiB"), APPEND);
    sandbox.write("in/a", format!("{{\"id\": 1}}\n{}\n", "x".repeat(2000)));
    sandbox.fails(1, RUN, &["t stopped: in/a:2"]);
    sandbox.write(
        "p.yaml",
        sandbox.text("p.yaml").replace("tables:\n", "tables:\n  later: {from: s, operation: insert}\n"),
    );
    sandbox.fails(1, RUN, &["t stopped: in/a:2", "later stopped: in/a:2"]);
    assert_eq!([sandbox.read("t"), sandbox.read("later")], [["1"]; 2]);
}

#[test]
fn parquet_brings_its_own_schema_or_is_converted_exactly() {
    let sandbox = Sandbox::with("format: parquet", "key: [id]");
    let query = "SELECT CAST(column1 AS smallint) AS id, column2 AS x, make_array(column1) AS xs, \
                 CAST('2026-01-31 12:00:00.5' AS timestamp) AS at FROM (VALUES (1, 1.25), (2, 2.125), (3, 3.0))";
    sandbox.ok(&["sql", query, "--warehouse", ".", "--output", "in/a.parquet"]);
    sandbox.ok(&[RUN, &["--set=checkpoint.max_records=2"]].concat());
    assert_eq!(
        (sandbox.read("t")[1].as_str(), sandbox.timeline("action").len()),
        ("2,2.125,[2],2026-01-31T12:00:00.500", 2)
    );

    sandbox
        .define("format: parquet, schema: {ID: string, x: 'decimal(5,2)', xs: array<int>}", "key: [ID], path: other");
    sandbox.fails(1, RUN, &["in/a.parquet, row 2: column `x`", "\"2.125\"", "more than 2 digits"]);
    sandbox.ok(&[RUN, &["--set=sources.s.on_error=dead_letter"]].concat());
    assert_eq!(sandbox.rows(&["read", "other"]), ["1,1.25,[1]", "3,3.00,[3]"]);
}
