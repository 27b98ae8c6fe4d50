//! Tables and positions that a released version stored. The files under `released/` never change.

use std::path::Path;
use std::process::Command;

use crate::sandbox::{RUN, Sandbox};

fn copy_of(released: &str) -> Sandbox {
    let (sandbox, stored) =
        (Sandbox::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/released").join(released));
    assert!(Command::new("cp").arg("-R").arg(stored.join(".")).arg(sandbox.path("")).status().unwrap().success());
    sandbox
}

#[test]
fn format_1_opens_with_its_rows_positions_and_remembered_deletes() {
    let sandbox = copy_of("format-1");
    assert_eq!(sandbox.read("t"), ["1,b,2"]);

    sandbox.append("in/a.csv", "2,a,4,\n3,a,1,\n");
    assert!(sandbox.exits(0, RUN).1.contains("t: 1 inserts, 0 updates, 0 deletes in 1 commits"));
    assert_eq!(sandbox.read("t"), ["1,b,2", "3,a,1"]);
}

#[test]
fn stages_open_with_their_positions_and_their_null_and_absent_keys() {
    let sandbox = copy_of("stages-1");
    assert_eq!(sandbox.ok(&["verify", "p.yaml"]).matches("equal").count(), 3);
    sandbox.append("in/a.csv", "2,a\n3,a\n");
    sandbox.ok(RUN);
    assert_eq!(["rows", "groups", "total"].map(|table| sandbox.read(table).join(" ")), ["1,a 2,a 3,a", "a,3", "3"]);
}

#[test]
fn rows_with_an_empty_partition_value_stay_and_can_be_fixed_but_no_more_are_taken() {
    let sandbox = copy_of("empty-partitions-1");
    let texts = |table: &str| sandbox.rows(&["read", &format!("lake/{table}"), "--where=g IS NOT NULL"]).len();
    sandbox.append("in/a.json", "{\"id\": 1, \"g\": \"\", \"gone\": true}\n");
    sandbox.ok(RUN);
    assert_eq!(["t", "placed", "later"].map(texts), [3; 3]);

    sandbox.append("in/a.json", "{\"id\": 6, \"g\": \"\"}\n");
    assert!(sandbox.exits(1, RUN).1.contains("NULLIF(g, '')"));
    let null = "nullif(nullif(g, ''), '__HIVE_DEFAULT_PARTITION__')";
    let fixed = sandbox.text("p.yaml").replace("gone: null", &format!("gone: null, g: \"{null}\""));
    sandbox.write("p.yaml", fixed.replace("g FROM t", &format!("{null} AS g FROM t")));
    sandbox.ok(&[RUN, &["--workers=3", "--set=tables.t.keep_unmasked=[g]"]].concat());
    assert_eq!(["t", "placed", "later"].map(texts), [3, 0, 0]);
    assert_eq!(sandbox.ok(&["verify", "p.yaml"]), "placed: equal, 6 rows\nlater: equal, 6 rows\n");
}
