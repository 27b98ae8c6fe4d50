//! State that is larger than memory, its snapshots, and its cache.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use crate::sandbox::{RUN, Sandbox, wait_until};

const SMALL: &str = "--set=runtime.memory=1MiB";
const STAGES: &str = "q: {sql: 'SELECT a.id, a.g, a.v + b.v AS v FROM t a JOIN t b ON a.id = b.id + 1', key: [id]}
    r: {sql: 'SELECT v % 3 AS m, count(*) AS n, max(g) AS g FROM q GROUP BY ALL'}";
const RESTORED: &str = "computed its query from a snapshot";

fn rows(ids: Range<u32>, v: u32) -> String {
    ids.map(|id| format!("{{\"id\": {id}, \"g\": \"n{id:05}\", \"v\": {}}}\n", v + id % 7)).collect()
}

/// Returns its log.
fn run(sandbox: &Sandbox, more: &[&str]) -> String {
    sandbox.exits(0, &[RUN, &[SMALL], more].concat()).1
}

fn loaded(more: &[&str]) -> Sandbox {
    let sandbox = Sandbox::with_stages(STAGES);
    sandbox.write("in/a", rows(0..6000, 0));
    assert!(!run(&sandbox, more).contains(RESTORED));
    sandbox
}

fn state_files(sandbox: &Sandbox) -> Vec<PathBuf> {
    let is_state = |path: &PathBuf| path.extension().is_some_and(|ending| ending == "run");
    sandbox.files_under("").into_iter().filter(is_state).collect()
}

fn state_has(sandbox: &Sandbox, text: &str) -> bool {
    let has = |bytes: Vec<u8>| bytes.windows(text.len()).any(|window| window == text.as_bytes());
    state_files(sandbox).iter().any(|path| fs::read(path).is_ok_and(has))
}

#[track_caller]
fn assert_right(sandbox: &Sandbox) {
    sandbox.ok(&["verify", "p.yaml", SMALL]);
    let counted = "SELECT (a.v + b.v) % 3, count(*), max(a.g) FROM t a JOIN t b ON a.id = b.id + 1 GROUP BY 1";
    assert_eq!(sandbox.read("r"), sandbox.rows(&["sql", "--warehouse", "lake", counted]));
}

#[test]
fn a_step_far_larger_than_memory_is_computed() {
    let sandbox = Sandbox::with_stages("q: {sql: 'SELECT a.id AS a, b.id AS b FROM t a, t b'}");
    sandbox.write("in/a", rows(0..300, 0));
    run(&sandbox, &[]);
    let sums = sandbox.rows(&["sql", "--warehouse", "lake", "SELECT count(DISTINCT a * 300 + b), count(*) FROM q"]);
    assert_eq!(sums, ["90000,90000"]);
}

#[test]
fn a_stage_goes_on_from_its_snapshot_with_any_number_of_workers() {
    let sandbox = loaded(&["--workers=2"]);
    for (round, workers) in [(1, "--workers=3"), (2, "--workers=1"), (3, "--workers=2")] {
        sandbox.append("in/a", rows(round * 10..round * 10 + 20, round) + "{\"id\": 5999, \"gone\": true}\n");
        assert_eq!(run(&sandbox, &[workers]).matches(RESTORED).count(), 2);
        assert_right(&sandbox);
    }
}

#[test]
fn a_stage_that_is_stopped_leaves_nothing_to_replay_and_one_that_is_killed_replays() {
    let sandbox = loaded(&[]);
    let manifest = || fs::read(sandbox.path("lake/r/.hoodie/.aux/lakerace/state/query.manifest")).unwrap();
    for (round, signal) in [(1, "KILL"), (2, "KILL"), (3, "TERM")] {
        let (before, job) = (manifest(), sandbox.start("job", &["run", "p.yaml", SMALL]));
        sandbox.append("in/a", rows(10..12, round));
        wait_until(|| sandbox.text("job.err").contains("r: committed"));
        job.stop(signal);
        assert_eq!(sandbox.text("job.err").matches(RESTORED).count(), 2);
        assert_eq!(manifest() == before, signal == "KILL");
        assert_right(&sandbox);
    }
}

#[test]
fn a_snapshot_gives_way_to_an_edit_a_command_and_a_repair() {
    let sandbox = loaded(&[]);
    let is_restored = || run(&sandbox, &[]).contains(&format!("q: {RESTORED}"));
    sandbox.ok(&["delete", "lake/q", "--where", "id = 5"]);
    assert!(!is_restored());
    assert_right(&sandbox);
    assert!(is_restored());
    sandbox.write("lake/q/.hoodie/.aux/lakerace/repair", "");
    assert!(!is_restored());
    sandbox.define_stages(&STAGES.replace("a.v + b.v", "a.v + b.v + 3"));
    assert!(!is_restored());
    assert_right(&sandbox);
}

#[test]
fn a_purge_reaches_the_state_of_a_running_stage_and_its_cache() {
    let cache = "--set=runtime.state_dir=cache";
    let sandbox = loaded(&[cache]);
    assert!(state_has(&sandbox, "n00777") && !sandbox.files_under("cache").is_empty());
    let _job = sandbox.start("job", &["run", "p.yaml", SMALL, cache]);
    wait_until(|| sandbox.text("job.err").matches(RESTORED).count() == 2);
    sandbox.ok(&["delete", "lake/t", "--where", "id = 777", "--purge"]);
    wait_until(|| sandbox.peek("q").len() == 5997);
    sandbox.ok(&["delete", "lake/q", "--where", "false", "--purge"]);
    wait_until(|| !state_has(&sandbox, "n00777"));
    sandbox.append("in/a", rows(777..779, 1));
    wait_until(|| sandbox.peek("q").len() == 5999);
}

#[test]
fn a_state_dir_that_is_missing_or_cannot_be_written_loses_nothing() {
    let cache = "--set=runtime.state_dir=not/there/yet";
    let sandbox = loaded(&[cache]);
    fs::remove_dir_all(sandbox.path("not")).unwrap();
    sandbox.write("not", "a file");
    sandbox.append("in/a", rows(0..6000, 1));
    let log = run(&sandbox, &[cache]);
    assert!(log.contains(RESTORED) && log.contains("give `runtime.state_dir` another folder"), "{log}");
    assert_right(&sandbox);
    sandbox.fails(1, &["verify", "p.yaml", SMALL, cache], &["cannot write state to", "runtime.state_dir"]);
    sandbox.fails(2, &[RUN, &["--set=runtime.state_dir=s3://bucket"]].concat(), &["a folder on this machine"]);
}

#[test]
fn state_of_another_version_is_built_anew() {
    let sandbox = loaded(&[]);
    let path = sandbox.path("lake/q/.hoodie/.aux/lakerace/state/query.manifest");
    let stored = fs::read(&path).unwrap();
    let later = String::from_utf8_lossy(&stored[..stored.len() - 4]).replacen("\"version\":1", "\"version\":2", 1);
    fs::write(path, [later.as_bytes(), &crc32fast::hash(later.as_bytes()).to_le_bytes()].concat()).unwrap();
    sandbox.append("in/a", rows(0..5, 1));
    assert!(run(&sandbox, &[]).contains("the snapshot of its query no longer fits"));
    assert_right(&sandbox);
}

#[test]
fn the_joins_and_sorts_of_a_query_spill() {
    let sandbox = Sandbox::new();
    let numbers = "(SELECT value AS n, repeat('x', 100) || value AS s FROM range(1000000))";
    let query = format!("SELECT a.n FROM {numbers} a JOIN {numbers} b ON a.s = b.s ORDER BY a.s DESC OFFSET 999998");
    assert_eq!(sandbox.rows(&["sql", "--warehouse", ".", "--memory=128MiB", &query]), ["0", "1"]);
    sandbox.fails(1, &["sql", "--warehouse", ".", "--memory=1MiB", &query], &["raise `--memory`"]);
}
