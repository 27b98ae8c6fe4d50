//! `rebuild`, of tables from their own rows and of stages from their queries.

use std::fs;

use crate::sandbox::{RUN, Sandbox, wait_until};

const SOURCE: &str = "format: json, schema: {id: int, g: string, v: int, gone: boolean}";
const DELETES: &str = "delete_when: gone, columns: {gone: null}";
const REBUILD: &[&str] = &["rebuild", "p.yaml", "--table", "t"];
const FOLDER: &str = "lake/t/.hoodie/.aux/lakerace/rebuild";
const ROWS: &str = r#"{"id": 1, "g": "a", "v": 1}
{"id": 2, "g": "b", "v": 2}
{"id": 3, "g": "b", "v": 3}"#;

fn loaded(layout: &str) -> Sandbox {
    let sandbox = Sandbox::with(SOURCE, &format!("{layout}, {DELETES}"));
    sandbox.load(ROWS);
    sandbox
}

#[test]
fn a_table_takes_each_layout_in_turn_and_goes_on_from_its_position() {
    let sandbox = loaded("key: [id]");
    // Its source would bring this row back.
    sandbox.ok(&["delete", "lake/t", "--where", "id = 3"]);
    for (v, layout) in [
        "key: [id], partition_by: [g]",
        "key: [id], partition_by: [g], type: copy_on_write",
        "key: [g, id], index: {buckets: 2}",
        "key: [id], ordering: v",
    ]
    .into_iter()
    .enumerate()
    {
        sandbox.define(SOURCE, &format!("{layout}, {DELETES}"));
        sandbox.fails(2, RUN, &["lakerace rebuild"]);
        sandbox.ok(REBUILD);
        sandbox.load(&format!(r#"{{"id": 2, "g": "b", "v": {}}}"#, v + 10));
        assert_eq!(sandbox.read("t"), ["1,a,1".to_owned(), format!("2,b,{}", v + 10)], "{layout}");
        assert_eq!(sandbox.path("lake/t/g=a").exists(), layout.contains("partition_by"));
        assert!(sandbox.files_under(FOLDER).iter().all(|file| !file.is_file()));
    }
    assert!(sandbox.exits(0, REBUILD).1.contains("nothing to do"));
}

#[test]
fn deletes_are_remembered_and_marks_are_kept() {
    for (deletes, expected) in [("remove", "3,b,3"), ("mark", "3,b,3,false")] {
        let layout = format!("key: [id], ordering: v, deletes: {deletes}");
        let sandbox = loaded(&layout);
        sandbox.load(r#"{"id": 1, "g": "a", "v": 5, "gone": true}"#);
        let rows = sandbox.read("t");
        sandbox.define(SOURCE, &format!("{layout}, partition_by: [g], {DELETES}"));
        sandbox.ok(REBUILD);
        sandbox.load(r#"{"id": 1, "g": "a", "v": 4}"#);
        assert!(sandbox.read("t") == rows && rows.contains(&expected.into()), "{rows:?}");
    }
}

#[test]
fn what_would_lose_rows_or_a_savepoint_leaves_the_table_as_it_is() {
    let sandbox = loaded("key: [id]");
    let rows = sandbox.read("t");
    sandbox.define(SOURCE, &format!("key: [g], {DELETES}"));
    sandbox.fails(1, REBUILD, &["its 3 rows have only 2 different values"]);
    sandbox.define(SOURCE, &format!("key: [g], ordering: v, {DELETES}"));
    sandbox.ok(&["savepoint", "lake/t"]);
    sandbox.fails(1, REBUILD, &["while it has the savepoint"]);
    assert_eq!(sandbox.read("t"), rows);
    let instant = sandbox.writes("t").pop().unwrap()["instant"].as_str().unwrap().to_owned();
    sandbox.ok(&["savepoint", "lake/t", "--instant", &instant, "--delete"]);
    sandbox.ok(REBUILD);
    assert_eq!(sandbox.read("t"), ["1,a,1", "3,b,3"]);
}

#[test]
fn a_running_job_builds_a_table_and_a_stage_anew_and_their_readers_follow() {
    let stages = |layout: &str| {
        format!(
            "sums: {{sql: 'SELECT g, sum(v) AS v FROM t GROUP BY g'{layout}}}\ntotal: {{sql: 'SELECT sum(v) AS v FROM sums'}}"
        )
    };
    let sandbox = Sandbox::with_stages(&stages(""));
    sandbox.load(ROWS);
    let job = sandbox.start("job", &["run", "p.yaml", "--watch"]);
    sandbox.append("in/a", "{\"id\": 4, \"g\": \"c\", \"v\": 4}\n");
    wait_until(|| sandbox.read("total") == ["10"]);

    sandbox.define_stages(&stages(", partition_by: [g]"));
    sandbox.write("p.yaml", sandbox.text("p.yaml").replace("key: [id]", "key: [id], type: copy_on_write"));
    wait_until(|| sandbox.text("job.err").contains("the edited pipeline is not applied"));
    sandbox.append("in/a", "{\"id\": 1, \"gone\": true}\n");
    sandbox.fails(2, REBUILD, &["--table sums"]);
    sandbox.ok(&[REBUILD, &["--table", "sums"]].concat());
    sandbox.append("in/a", "{\"id\": 2, \"g\": \"c\", \"v\": 20}\n");
    wait_until(|| sandbox.read("total") == ["27"]);
    assert_eq!((sandbox.read("sums"), job.stop("TERM")), (vec!["b,3".into(), "c,24".into()], Some(0)));
    assert!(
        sandbox.path("lake/sums/g=c").exists() && sandbox.writes("t").iter().all(|write| write["action"] == "commit")
    );
}

#[test]
fn a_swap_that_was_cut_short_is_finished_by_the_next_run() {
    let sandbox = loaded("key: [id]");
    let rows = sandbox.read("t");
    sandbox.define(SOURCE, &format!("key: [id], partition_by: [g], {DELETES}"));
    // The swap cannot make this partition's folder.
    sandbox.write("lake/t/g=b", "");
    sandbox.exits(1, REBUILD);
    assert!(sandbox.path(&format!("{FOLDER}/swap")).exists() && sandbox.read("t") == rows);
    fs::remove_file(sandbox.path("lake/t/g=b")).unwrap();
    // As a kill in the middle of the swap leaves it.
    fs::remove_file(sandbox.path("lake/t/.hoodie/hoodie.properties")).unwrap();
    sandbox.ok(RUN);
    assert!(sandbox.read("t") == rows && sandbox.path("lake/t/g=b").is_dir());
}
