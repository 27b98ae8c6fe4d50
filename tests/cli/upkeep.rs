//! `compact`, `clean`, `savepoint`, `restore` and `delete`, by themselves and through a job.

use std::path::Path;

use crate::sandbox::{RUN, Sandbox, TYPES, wait_until};

const CSV: &str = "format: csv, csv: {header: false}, schema: {id: string, ts: int, v: string}";

/// Looks at the file's bytes, and inside each of its zstd frames.
fn holds(path: &Path, value: &str) -> bool {
    let bytes = std::fs::read(path).unwrap();
    let frames = memchr::memmem::find_iter(&bytes, b"\x28\xB5\x2F\xFD").filter_map(|start| {
        let length = zstd::zstd_safe::find_frame_compressed_size(&bytes[start..]).ok()?;
        zstd::decode_all(&bytes[start..start + length]).ok()
    });
    frames.chain([bytes.clone()]).any(|content| memchr::memmem::find(&content, value.as_bytes()).is_some())
}

fn files_holding(sandbox: &Sandbox, value: &str) -> usize {
    sandbox.files_under("lake/t").iter().filter(|path| holds(path, value)).count()
}

#[test]
fn after_a_restore_the_job_resumes_from_the_savepoints_position() {
    for table_type in TYPES {
        let sandbox =
            Sandbox::with(CSV, &format!("operation: insert, type: {table_type}, cleaning: {{retain_commits: 1}}"));
        sandbox.load("a,1,x");
        sandbox.ok(&["savepoint", "lake/t"]);
        let saved = sandbox.timeline("instant").remove(0);
        ["b,1,x", "c,1,x"].into_iter().for_each(|record| sandbox.load(record));
        sandbox.ok(&["compact", "lake/t"]);
        sandbox.ok(&["clean", "lake/t"]);
        assert_eq!(sandbox.rows(&["read", "lake/t", "--as-of", &saved]), ["a,1,x"]);

        sandbox.fails(1, &["restore", "lake/t", "--to=2999-01-01"], &["no savepoint at that time", &saved]);
        sandbox.ok(&["restore", "lake/t", "--to", &saved]);
        assert_eq!(sandbox.read("t"), ["a,1,x"]);
        sandbox.ok(RUN);
        assert_eq!(sandbox.read("t"), ["a,1,x", "b,1,x", "c,1,x"]);
        sandbox.ok(&["savepoint", "lake/t", "--delete", "--instant", &saved]);
        assert!(!sandbox.timeline("action").contains(&"savepoint".to_owned()));
    }
}

#[test]
fn a_restore_forgets_the_deletes_that_it_undoes() {
    let sandbox = Sandbox::with(CSV, "key: [id], ordering: ts");
    sandbox.load("a,1,x");
    sandbox.ok(&["savepoint", "lake/t"]);
    sandbox.load("b,5,x");
    sandbox.ok(&["delete", "lake/t", "--where=id = 'b'"]);
    sandbox.ok(&["restore", "lake/t", "--to", &sandbox.timeline("instant")[0]]);
    sandbox.write("in/a", "a,1,x\nb,1,older\n");
    sandbox.ok(RUN);
    assert_eq!(sandbox.read("t"), ["a,1,x", "b,1,older"]);
}

#[test]
fn after_a_purge_the_value_is_in_no_file_of_the_table() {
    for table_type in TYPES {
        let sandbox = Sandbox::with(CSV, &format!("key: [id], ordering: ts, partition_by: [ts], type: {table_type}"));
        ["secret-key,1,secret-old\nkept,1,x", "secret-key,1,secret-mid", "secret-key,2,secret-new"]
            .into_iter()
            .for_each(|records| sandbox.load(records));
        sandbox.ok(&["delete", "lake/t", "--where=v = 'secret-new'"]);
        assert!(sandbox.read("t") == ["kept,1,x"] && files_holding(&sandbox, "secret") >= 3);

        sandbox.ok(&["delete", "lake/t", "--where=id = 'secret-key'", "--purge"]);
        assert_eq!(files_holding(&sandbox, "secret"), 0);
        assert_eq!(files_holding(&sandbox, "kept"), 1);
        sandbox.fails(1, &["read", "lake/t", "--as-of", &sandbox.timeline("instant")[0]], &["cleaned"]);
        sandbox.load("secret-key,1,late");
        assert_eq!(sandbox.read("t"), ["kept,1,x"]);
    }
}

#[test]
fn a_purge_spares_savepoints_and_waits_for_readers_and_says_so() {
    let sandbox = Sandbox::with(CSV, "key: [id]");
    sandbox.load("a,1,secret\nb,1,x");
    sandbox
        .write("down.yaml", "warehouse: lake\nsources: {up: {type: hudi, path: lake/t}}\ntables: {down: {from: up}}\n");
    sandbox.ok(&["run", "down.yaml", "--once"]);
    sandbox.ok(&["savepoint", "lake/t"]);
    let purge = ["delete", "lake/t", "--where=id = 'a'", "--purge"];
    sandbox.fails(1, &purge, &["is not purged", "lake/down", "--force"]);
    sandbox.ok(&["run", "down.yaml", "--once"]);
    assert_eq!(sandbox.read("down"), ["b,1,x"]);
    assert!(sandbox.exits(0, &purge).1.contains("NOT those of the savepoints"));
    assert_eq!(files_holding(&sandbox, "secret"), 1);
}

#[test]
fn a_running_job_carries_requests_out_and_refuses_a_restore() {
    let sandbox = Sandbox::with(CSV, "key: [id], ordering: ts");
    sandbox.load("a,2,secret\nb,2,x");
    let job = sandbox.start("job", &["run", "p.yaml"]);
    sandbox.append("in/a", "b,3,y\n");
    wait_until(|| sandbox.read("t") == ["a,2,secret", "b,3,y"]);

    sandbox.ok(&["compact", "lake/t"]);
    sandbox.ok(&["clean", "lake/t", "--retain-commits=1"]);
    assert_eq!(sandbox.timeline("action")[2..], ["compaction", "clean"]);
    sandbox.fails(2, &["delete", "lake/t", "--where=nope = 1"], &["nope"]);
    sandbox.ok(&["delete", "lake/t", "--where=id = 'a'", "--purge"]);
    assert_eq!(files_holding(&sandbox, "secret"), 0);
    sandbox.ok(&["savepoint", "lake/t"]);
    sandbox.fails(1, &["restore", "lake/t", "--to=2999-01-01"], &["stop the job first"]);

    sandbox.append("in/a", "a,1,late\nc,1,z\n");
    wait_until(|| sandbox.read("t") == ["b,3,y", "c,1,z"]);
    sandbox.append("in/a", "a,4,back\n");
    wait_until(|| sandbox.read("t").len() == 3);
    assert_eq!(job.stop("TERM"), Some(0));
    assert!(sandbox.text("job.err").contains("compacted 1 file slices"));
}

#[test]
fn a_table_that_has_stopped_is_let_go_while_its_job_runs_on() {
    let sandbox = Sandbox::with(CSV, "key: [id], ordering: ts");
    sandbox.append("p.yaml", "  other: {from: s, key: [id]}\n");
    sandbox.load("a,1,x");
    sandbox.append("in/a", "b,,x\n");
    let job = sandbox.start("job", &["run", "p.yaml"]);
    wait_until(|| sandbox.read("other").len() == 2);
    sandbox.ok(&["delete", "lake/t", "--where=ts = 1"]);
    assert_eq!((sandbox.read("t").len(), job.stop("TERM")), (0, Some(1)));
}

#[test]
fn clean_keeps_what_the_pipeline_would() {
    let sandbox = Sandbox::with(CSV, "key: [id], type: copy_on_write, cleaning: {retain_commits: 2}");
    (0..6).for_each(|ts| sandbox.load(&format!("a,{ts},x")));
    sandbox.ok(&["clean", "lake/t"]);
    assert_eq!((sandbox.json(&["files", "lake/t", "--all"]).len(), sandbox.json(&["files", "lake/t"]).len()), (3, 1));
}
