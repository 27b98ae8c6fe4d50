//! The pipeline file: its mistakes, its overrides, and its fit with existing tables.

use crate::sandbox::{RUN, Sandbox};

const SOURCE: &str = "format: json, schema: {id: int, p: string, ts: bigint, x: double}";
const VALIDATE: &[&str] = &["validate", "p.yaml"];

#[test]
fn a_database_pipeline_is_checked_without_its_server_and_keeps_its_password() {
    let url = "url: 'postgres://user:hunter2@localhost/shop'";
    for (source, table, saying) in [
        (url, "'t_{table}': {from: db, where: a >}", "Expected: an expression"),
        (url, "'a {table}': {from: db}", "\"a {table}\" may hold only"),
        (&format!("{url}, slot: A-b"), "t: {from: db.t}", "lower-case letters"),
        (&format!("{url}, tabels: [t]"), "t: {from: db.t}", "did you mean `tables`?"),
        ("url: 'postgres://user:hunter2/@localhost/shop'", "t: {from: db.t}", "percent-encode"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write(
            "p.yaml",
            format!("warehouse: lake\nsources:\n  db: {{type: postgres, {source}}}\ntables:\n  {table}"),
        );
        let (_, said) = sandbox.exits(2, VALIDATE);
        assert!(said.contains("p.yaml:") && said.contains(saying) && !said.contains("hunter2"), "{said}");
    }
}

#[test]
fn a_mistake_in_a_table_has_its_line_and_what_to_do() {
    for (table, saying) in [
        ("key: [id], partiton_by: [p]", "unknown key `partiton_by`; did you mean `partition_by`?"),
        ("key: [id], partition_ttl: 3d", "unknown key `partition_ttl`; did you mean `expire`?"),
        ("key: [id], type: merge-on-read", "did you mean `merge_on_read`?"),
        ("key: [Id]", "did you mean `id`?"),
        ("key: [x]", "cannot use `x`, which is double"),
        ("partition_by: [p]", "needs a `key`"),
        ("key: [id], file_size: {max: 12}", "not a size such as"),
        ("key: [id], index: {buckets: 0}", "nonzero"),
        ("key: [id], drop_duplicates: true", "needs `operation: insert`"),
        ("key: [id], adopt: yes", "expected true or false"),
        ("key: [id], where: nope > 1", "nope"),
        ("key: [id], where: id + 1", "not true or false"),
        ("key: [id], columns: {at: now()}", "now() gives another value"),
        ("key: [id], columns: {'a b': id}", "cannot have a column named \"a b\""),
        ("key: [id], key: [p]", "given twice"),
        ("key: [id], path: 'ftp://bucket/t'", "none of s3://"),
    ] {
        let sandbox = Sandbox::with(SOURCE, table);
        sandbox.fails(2, RUN, &["p.yaml:6:", saying]);
        assert!(!sandbox.path("lake").exists());
    }
}

#[test]
fn broken_and_hostile_yaml_is_refused_with_its_place() {
    let laughs: String = (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
    for (yaml, saying) in [
        ("sources:\n\ts: {}\n".into(), "p.yaml:2:"),
        (String::new(), "`sources` is missing"),
        (format!("a: {}", "[".repeat(100_000)), "p.yaml:1:"),
        (format!("a0: &a0 x\n{laughs}"), "more than 200000 values"),
        (
            "warehouse: w\nsources: {s: {type: datagen}}\ntables: {../t: {from: s.orders}}".into(),
            "may hold only letters",
        ),
        ("warehouse: w\nsources: {s: {type: datagen}}\ntables: {t: {from: s}}".into(), "from: s.customers"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("p.yaml", yaml);
        sandbox.fails(2, VALIDATE, &[saying]);
    }
}

#[test]
fn variables_config_and_set_apply_in_that_order_and_paths_start_at_the_file() {
    let sandbox = Sandbox::new();
    sandbox.write("sub/count", "20\n");
    sandbox.write("c.yaml", "warehouse: from_config\n");
    let tables = "tables:\n  ods_{table}: {from: s}\n  ods_orders: {from: s.orders, columns: {amount: null}}\n";
    sandbox.write(
        "sub/p.yaml",
        format!(
            "warehouse: ${{LAKE:-usual}}\nsources:\n  s:\n    type: datagen\n    events: ${{file:count}}\n{tables}"
        ),
    );
    let run = ["run", "sub/p.yaml", "--once"];
    sandbox.ok(&run);
    assert!(sandbox.command(&run).env("LAKE", "a: b").output().unwrap().status.success());
    sandbox.ok(&[&run[..], &["--config=c.yaml"]].concat());
    sandbox.ok(&[&run[..], &["--config=c.yaml", "--set=warehouse=from_set"]].concat());
    for warehouse in ["usual", "a: b", "from_config", "from_set"] {
        assert_eq!(sandbox.rows(&["read", &format!("sub/{warehouse}/ods_customers"), "--columns=id"]), ["1"]);
    }
    assert!(sandbox.json(&["read", "sub/usual/ods_orders"])[0].get("amount").is_none());
    sandbox.write("c.yaml", "tables: {}\n");
    sandbox.fails(2, &[&run[..], &["--config=c.yaml"]].concat(), &["c.yaml:1:1: unknown key `tables`"]);
}

#[test]
fn the_value_of_a_variable_stays_out_of_messages() {
    let sandbox = Sandbox::with(SOURCE, "key: [id], type: '${SECRET}'");
    sandbox.fails(2, VALIDATE, &["the variable SECRET is not set"]);
    let stderr =
        String::from_utf8(sandbox.command(VALIDATE).env("SECRET", "Hunter2").output().unwrap().stderr).unwrap();
    assert!(stderr.contains("${SECRET}") && !stderr.to_lowercase().contains("hunter2"), "{stderr}");
}

#[test]
fn a_pipeline_that_contradicts_its_table_writes_nothing_to_it_and_starts_the_others() {
    let sandbox = Sandbox::with(SOURCE, "key: [id], ordering: ts, partition_by: [p]");
    sandbox.ok(&["validate", "p.yaml", "--connect"]);
    assert!(!sandbox.path("lake").exists());
    sandbox.load(r#"{"id": 1, "ts": 1}"#);
    let files = sandbox.files_under("lake");
    for (setting, saying) in [
        ("tables.t.key=id,p", "`key` is [id, p], but the table has [id]"),
        ("tables.t.type=copy_on_write", "`type` is copy_on_write"),
        ("tables.t.partition_by=[]", "`partition_by` is none"),
        ("tables.t.ordering=x", "`ordering` is [x]"),
        ("tables.t.index={buckets: 2}", "`index` is {buckets: 2}"),
        ("sources.s.schema.x=string", "`x` is double in the table and cannot become string"),
        ("tables.t.path=in", "is no Hudi table"),
    ] {
        sandbox.fails(2, &[RUN, &["--set", setting]].concat(), &[saying]);
        sandbox.fails(2, &["validate", "p.yaml", "--connect", "--set", setting], &[saying]);
        assert_eq!(sandbox.files_under("lake"), files);
    }

    let files = sandbox.files_under("lake/t");
    sandbox.append("p.yaml", "  other: {from: s, key: [id]}\n");
    sandbox.fails(1, &[RUN, &["--set=tables.t.key=id,p"]].concat(), &["t stopped", "but the table has [id]"]);
    assert_eq!((sandbox.files_under("lake/t"), sandbox.read("other").len()), (files, 1));
}

#[test]
fn a_cluster_needs_sound_addresses_and_a_secret() {
    let sandbox = Sandbox::with("format: json, schema: {id: int}", "key: [id]");
    let secret = "--set=runtime.secret=of sixteen characters";
    for (flags, saying) in [
        (["--hosts=127.0.0.1:1,127.0.0.1:2", "--process=0", "--set=runtime.secret=short"], "needs `runtime.secret`"),
        (["--hosts=127.0.0.1:1,127.0.0.1", "--process=0", secret], "host:port"),
        (["--hosts=127.0.0.1:1,127.0.0.1:1", "--process=0", secret], "one address twice"),
        (["--hosts=127.0.0.1:1,127.0.0.1:2", "--process=2", secret], "below 2"),
        (["--hosts=127.0.0.1:1,127.0.0.1:2", "--once", secret], "--process"),
    ] {
        sandbox.fails(2, &[&["run", "p.yaml"][..], &flags].concat(), &[saying]);
    }
    assert!(!sandbox.path("lake").exists());
}
