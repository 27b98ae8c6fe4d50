//! Tables and positions that a released version stored. The files under `released/` never change.

use std::path::Path;
use std::process::Command;

use crate::sandbox::{RUN, Sandbox};

#[test]
fn format_1_opens_with_its_rows_positions_and_remembered_deletes() {
    let (sandbox, stored) =
        (Sandbox::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/released/format-1/."));
    assert!(Command::new("cp").arg("-R").arg(stored).arg(sandbox.path("")).status().unwrap().success());
    assert_eq!(sandbox.read("t"), ["1,b,2"]);

    sandbox.append("in/a.csv", "2,a,4,\n3,a,1,\n");
    assert!(sandbox.exits(0, RUN).1.contains("t: 1 inserts, 0 updates, 0 deletes in 1 commits"));
    assert_eq!(sandbox.read("t"), ["1,b,2", "3,a,1"]);
}
