//! `--http` and `--log-format json`.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::sandbox::{RUN, Running, Sandbox, wait_until};

struct Served {
    address: String,
    job: Running,
}

impl Served {
    fn start(sandbox: &Sandbox) -> Self {
        let job = sandbox.start("job", &["run", "p.yaml", "--http", "0"]);
        wait_until(|| sandbox.text("job.err").contains("/\n"));
        let address = sandbox.text("job.err").split('/').nth(2).unwrap().to_owned();
        assert!(address.starts_with("127.0.0.1:"), "{address}");
        Self { address, job }
    }

    fn ask(&self, method: &str, path: &str, host: &str) -> (u16, String) {
        let (mut stream, mut answer) = (TcpStream::connect(&self.address).unwrap(), String::new());
        write!(stream, "{method} {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    fn get(&self, path: &str) -> (u16, String) {
        self.ask("GET", path, &self.address)
    }

    fn metric(&self, series: &str) -> Option<f64> {
        let prefix = format!("lakerace_{series} ");
        self.get("/metrics").1.lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
    }

    fn of_t(&self, name: &str) -> Option<f64> {
        self.metric(&format!("{name}{{table=\"t\"}}"))
    }
}

#[test]
fn metrics_account_for_every_record() {
    let source = "format: json, schema: {id: int, at: int, gone: boolean}, on_error: dead_letter";
    let sandbox = Sandbox::with(source, "key: [id], ordering: at, delete_when: gone");
    sandbox.load("{\"id\": 1, \"at\": 5}\n{\"id\": 2, \"at\": 5}\n{\"id\": 3, \"at\": 5}");
    let served = Served::start(&sandbox);
    wait_until(|| served.get("/ready") == (200, "ok\n".into()));
    assert!(served.of_t("commit_age_seconds").is_some() && served.of_t("commit_duration_seconds").is_none());
    let records = [
        r#"{"id": 1, "at": 6}"#,
        r#"{"id": 2, "at": 4}"#,
        r#"{"id": 2, "at": 3, "gone": true}"#,
        r#"{"id": 3, "at": 6, "gone": true}"#,
        r#"{"id": 4, "at": 1}"#,
        r#"{"id": "x", "at": 1}"#,
        r#"{"id": 5}"#,
    ];
    sandbox.append("in/a", records.join("\n") + "\n");
    wait_until(|| served.of_t("compaction_backlog_slices") > Some(0.0));
    let written = |change| served.metric(&format!("rows_written_total{{table=\"t\",change=\"{change}\"}}"));
    assert_eq!(["insert", "update", "delete"].map(written), [Some(1.0); 3]);
    let counters = ["rows_in_total", "rows_stale_total", "rows_rejected_total", "commits_total", "table_up"];
    assert_eq!(counters.map(|name| served.of_t(name).unwrap()), [7.0, 2.0, 2.0, 1.0, 1.0]);
    let logs = sandbox.json(&["files", "lake/t"]).into_iter().map(|slice| slice["log_bytes"].as_f64().unwrap());
    assert_eq!(served.of_t("compaction_backlog_bytes"), Some(logs.sum()));
    assert!(
        served.of_t("commit_duration_seconds") > Some(0.0)
            && served.of_t("state_memory_bytes") > Some(0.0)
            && served.of_t("state_lookups_total") > Some(0.0)
            && served.metric("memory_bytes{use=\"index\"}") > Some(0.0)
    );
    wait_until(|| served.metric("source_lag_bytes{source=\"s\"}") == Some(0.0));

    sandbox.ok(&["compact", "lake/t"]);
    wait_until(|| served.of_t("compaction_backlog_bytes") == Some(0.0));
    assert_eq!(served.job.stop("TERM"), Some(0));
}

#[test]
fn a_stopped_table_fails_the_health_check_and_falls_behind() {
    let sandbox = Sandbox::with_stages("ratio: {sql: 'SELECT id, 10 / v AS r FROM t'}");
    sandbox.append("in/a", "{\"id\": 1, \"v\": 2}\n");
    let served = Served::start(&sandbox);
    wait_until(|| sandbox.peek("ratio") == ["1,5"]);
    assert_eq!(served.get("/health"), (200, "ok\n".into()));
    sandbox.append("in/a", "{\"id\": 2, \"v\": 0}\n");
    wait_until(|| served.get("/health").0 == 503);
    assert!(served.get("/health").1.starts_with("ratio stopped: "));
    assert_eq!((served.get("/ready").0, served.metric("table_up{table=\"ratio\"}")), (200, Some(0.0)));
    wait_until(|| {
        served.metric("table_lag_seconds{table=\"ratio\"}").unwrap()
            > 2.0 + 2.0 * served.of_t("table_lag_seconds").unwrap()
    });
    assert_eq!(served.job.stop("TERM"), Some(1));
}

#[test]
fn the_server_only_reads_and_says_what_is_wrong_with_its_address() {
    let sandbox = Sandbox::with("format: json, schema: {id: int}", "key: [id]");
    let served = Served::start(&sandbox);
    assert_eq!(served.ask("GET", "/", "localhost:1").0, 200);
    assert_eq!(served.ask("GET", "/dashboard/job", "rebound.example").0, 421);
    assert_eq!(served.ask("POST", "/metrics", "localhost").0, 405);
    assert_eq!([served.get("/dashboard/timeline/..%2Fp.yaml").0, served.get("/p.yaml").0], [404, 404]);
    sandbox.fails(1, &["run", "p.yaml", "--quiet", "--http", &served.address], &["cannot listen at", "choose another"]);
    sandbox.fails(2, &["run", "p.yaml", "--http", "99999"], &["--http takes a port"]);
}

#[test]
fn json_logs_have_one_object_on_each_line() {
    let sandbox = Sandbox::with("format: json, schema: {id: int}", "key: [id]");
    let logged = |status| -> Vec<Value> {
        let (_, log) = sandbox.exits(status, &[RUN, &["--log-format", "json"]].concat());
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    sandbox.append("in/a", "{\"id\": 1}\n{\"id\": 2}\n");
    let lines = logged(0);
    let commit = lines.iter().find(|line| line["event"] == "commit").unwrap();
    let fields = ["level", "table", "inserts", "instant"].map(|key| commit[key].clone());
    assert_eq!(fields, [json!("info"), json!("t"), json!(2), json!(sandbox.timeline("instant")[0])]);
    assert!(lines.iter().all(|line| chrono::DateTime::parse_from_rfc3339(line["time"].as_str().unwrap()).is_ok()));
    assert_eq!((&lines.last().unwrap()["event"], &lines.last().unwrap()["commits"]), (&json!("summary"), &json!(1)));

    sandbox.append("in/a", "{\"id\": \"line\\nbreak\"}\n");
    let stop = logged(1).into_iter().find(|line| line["event"] == "stop").unwrap();
    assert_eq!((&stop["level"], &stop["table"]), (&json!("error"), &json!("t")));
}
