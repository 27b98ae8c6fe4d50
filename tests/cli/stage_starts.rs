//! A stage starts by writing how its table differs from its query.

use crate::sandbox::{RUN, Sandbox, wait_until};

const VERIFY: &[&str] = &["verify", "p.yaml"];
/// One with state, and one without.
const STAGES: &str = "sums: {sql: 'SELECT g, sum(v) AS total, avg(v / 3.0e0) AS mean FROM t GROUP BY g'}
                      rows: {sql: 'SELECT id, v FROM t WHERE v < 100'}";

/// Ten rows in five groups.
fn loaded(tables: &str) -> Sandbox {
    let sandbox = Sandbox::with_stages(tables);
    sandbox.load(
        &(0..10).map(|id| format!("{{\"id\": {id}, \"g\": \"g{}\", \"v\": {id}}}\n", id % 5)).collect::<String>(),
    );
    sandbox
}

/// The inserts, updates and deletes of a table's last write.
fn last_write(sandbox: &Sandbox, table: &str) -> [u64; 3] {
    let last = sandbox.writes(table).pop().unwrap();
    ["inserts", "updates", "deletes"].map(|count| last[count].as_u64().unwrap())
}

#[test]
fn a_restart_with_nothing_new_writes_nothing() {
    let sandbox = loaded(STAGES);
    sandbox.load("{\"id\": 3, \"g\": \"g4\", \"v\": 1000}");
    let files = || ["sums", "rows"].map(|table| sandbox.files_under(&format!("lake/{table}")));
    let before = files();
    let said = sandbox.exits(0, &[RUN, &["--workers=3"]].concat()).1;
    assert_eq!(files(), before);
    assert!(said.contains("sums: computed its query") && !said.contains("rows: computed"), "{said}");
}

#[test]
fn an_edit_rewrites_only_the_rows_that_differ() {
    let sandbox = loaded(STAGES);
    sandbox.define_stages(
        &STAGES
            .replace("sum(v)", "sum(least(v, 8))")
            .replace("GROUP BY g", "GROUP BY g HAVING min(v) > 0")
            .replace("id, v FROM t WHERE v < 100", "id, greatest(v, 3) AS v FROM t WHERE v < 8"),
    );
    sandbox.ok(RUN);
    assert_eq!((last_write(&sandbox, "sums"), last_write(&sandbox, "rows")), ([0, 1, 1], [0, 3, 2]));
    assert_eq!(sandbox.ok(VERIFY), "sums: equal, 4 rows\nrows: equal, 8 rows\n");
}

#[test]
fn an_edit_may_add_drop_and_retype_columns_and_later_stages_follow() {
    let with = |columns: &str| {
        format!("q: {{sql: 'SELECT {columns} FROM t WHERE id < 2'}}\nlater: {{sql: 'SELECT * FROM q'}}")
    };
    let sandbox = loaded(&with("id, v"));
    for (columns, rows) in [
        ("id, v, nullif(g, ''g0'') AS g", ["0,0,", "1,1,g1"]),
        ("id, g", ["0,g0", "1,g1"]),
        ("id, g AS v, v AS g", ["0,0,g0", "1,1,g1"]),
    ] {
        sandbox.define_stages(&with(columns));
        sandbox.ok(RUN);
        assert_eq!([sandbox.read("q"), sandbox.read("later")], [rows, rows]);
    }
    sandbox.define_stages("q: {sql: 'SELECT g FROM t GROUP BY g'}");
    sandbox.fails(2, RUN, &["`key` is [g], but the table has [id]"]);
}

#[test]
fn a_stage_added_later_has_the_whole_table() {
    let sandbox = loaded("");
    sandbox.load("{\"id\": 0, \"gone\": true}");
    sandbox.define_stages(STAGES);
    sandbox.ok(RUN);
    assert_eq!((last_write(&sandbox, "sums"), last_write(&sandbox, "rows")), ([5, 0, 0], [9, 0, 0]));
}

#[test]
fn a_restored_or_replaced_input_takes_its_stages_back() {
    let sandbox = loaded(STAGES);
    let (first, saved) = (sandbox.text("in/a"), [sandbox.read("sums"), sandbox.read("rows")]);
    sandbox.ok(&["savepoint", "lake/t"]);
    for is_restored in [true, false] {
        sandbox.load("{\"id\": 11, \"g\": \"new\", \"v\": 1}\n{\"id\": 1, \"gone\": true}");
        sandbox.write("in/a", &first);
        match is_restored {
            true => drop(sandbox.ok(&["restore", "lake/t", "--to", &sandbox.timeline("instant")[0]])),
            false => std::fs::remove_dir_all(sandbox.path("lake/t")).unwrap(),
        }
        sandbox.ok(RUN);
        assert_eq!([sandbox.read("sums"), sandbox.read("rows")], saved);
        assert_eq!((last_write(&sandbox, "sums"), last_write(&sandbox, "rows")), ([0, 1, 1], [1, 0, 1]));
    }
}

#[test]
fn a_stage_that_is_too_late_for_its_input_computes_its_query_anew() {
    let sandbox = loaded(STAGES);
    sandbox.define_stages("");
    std::fs::remove_dir_all(sandbox.path("lake/t/.hoodie/.aux/lakerace/readers")).unwrap();
    for id in 0..3 {
        sandbox.load(&format!("{{\"id\": {id}, \"gone\": true}}"));
        sandbox.ok(&["compact", "lake/t"]);
    }
    sandbox.ok(&["clean", "lake/t", "--retain-commits=1"]);
    sandbox.define_stages(STAGES);
    assert!(sandbox.exits(0, RUN).1.contains("rows: computed its query"));
    assert_eq!(last_write(&sandbox, "rows"), [0, 0, 3]);
}

#[test]
fn verify_finds_a_difference_and_repair_fixes_it_with_or_without_a_job() {
    let sandbox = loaded(STAGES);
    let right = [sandbox.read("sums"), sandbox.read("rows")];
    for is_running in [false, true] {
        let job = is_running.then(|| sandbox.start("job", &["run", "p.yaml"]));
        wait_until(|| !is_running || sandbox.text("job.err").contains("sums: computed"));
        sandbox.ok(&["delete", "lake/sums", "--where", "g = 'g1'"]);
        sandbox.ok(&["delete", "lake/rows", "--where", "id < 2"]);
        let found = sandbox.exits(1, VERIFY).0;
        assert!(found.contains("sums: differs: of 5 rows, 1 are missing") && found.contains("[\"g1\"]"), "{found}");
        assert!(found.contains("rows: differs: of 10 rows, 2 are missing"), "{found}");
        sandbox.ok(&[VERIFY, &["--repair"]].concat());
        assert_eq!([sandbox.read("sums"), sandbox.read("rows")], right);
        assert_eq!(sandbox.ok(&[VERIFY, &["--table=rows"]].concat()), "rows: equal, 10 rows\n");
        assert_eq!(job.map(|job| job.stop("TERM")), is_running.then_some(Some(0)));
    }
}
