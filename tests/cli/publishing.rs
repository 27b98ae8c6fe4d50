//! The entries of `publish`. Other engines read what is published in tests/interop.

use crate::sandbox::{RUN, Sandbox};

const SOURCE: &str = "format: json, schema: {id: int}";
const STATE: &str = "lake/t/.hoodie/.aux/lakerace/iceberg";
const VIEW: &str = "lake/t/.hoodie/iceberg";

fn publishing(entries: &str) -> Sandbox {
    let sandbox = Sandbox::with(SOURCE, "key: [id]");
    sandbox.append("p.yaml", format!("publish: [{entries}]\n"));
    sandbox
}

#[test]
fn a_mistake_in_an_entry_has_its_line_and_no_secret() {
    let rest = |more: &str| format!("{{format: iceberg, catalog: rest, database: lake, {more}}}");
    let hive = |more: &str| format!("{{format: hudi, catalog: hive, {more}}}");
    let twice = hive("uri: 'thrift://127.0.0.1', database: lake");
    for (entry, saying) in [
        ("{format: icebreg}".into(), "did you mean `iceberg`?"),
        ("{format: hudi}".into(), "needs `catalog: hive` or `catalog: glue`"),
        ("{format: iceberg, database: lake}".into(), "`database` needs a `catalog`"),
        ("{format: iceberg, snapshots: 0}".into(), "nonzero"),
        (hive("uri: 'thrift://127.0.0.1'"), "needs a `database`"),
        (hive("database: lake"), "needs a `uri`"),
        (hive("uri: 'thrift://127.0.0.1', database: My-Lake"), "small letters, digits and `_`"),
        (hive("uri: '127.0.0.1:9083', database: lake"), "like thrift://metastore:9083"),
        (hive("uri: 'thrift://127.0.0.1', database: lake, token: hunter2"), "`token` needs `catalog: rest`"),
        (format!("{twice}, {twice}"), "choose another `database`"),
        (rest("uri: 'http://job:hunter2@127.0.0.1'"), "with no user"),
        (rest("uri: 'http://127.0.0.1', credential: hunter2"), "a colon and its secret"),
        (rest("uri: 'http://127.0.0.1', credential: 'a:hunter2', token: hunter2"), "either `token` or `credential`"),
    ] {
        let (_, said) = publishing(&entry).exits(2, &["validate", "p.yaml"]);
        assert!(said.contains("p.yaml:7:") && said.contains(saying) && !said.contains("hunter2"), "{entry}: {said}");
    }
}

#[test]
fn a_view_whose_state_cannot_be_read_loses_no_row_and_is_made_anew_as_the_message_says() {
    let sandbox = publishing("{format: iceberg}");
    sandbox.load(r#"{"id": 1}"#);
    sandbox.write(&format!("{STATE}/state"), "torn");
    sandbox.append("in/a", "{\"id\": 2}\n");
    let (_, said) = sandbox.exits(1, RUN);
    assert!(said.contains("the Iceberg view is made anew"), "{said}");
    assert_eq!(sandbox.read("t"), ["1", "2"]);

    for folder in [STATE, VIEW] {
        std::fs::remove_dir_all(sandbox.path(folder)).unwrap();
    }
    sandbox.ok(RUN);
    assert!(sandbox.text(&format!("{VIEW}/metadata/v1.metadata.json")).contains(r#""total-records":"2""#));
}
