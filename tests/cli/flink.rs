//! Flink SQL scripts, without a server.

use crate::sandbox::{Sandbox, wait_until};

const H_TABLE: &str = "
CREATE TABLE h_table (uuid VARCHAR(20), name VARCHAR(10), age INT, ts TIMESTAMP(3), `partition` VARCHAR(20))
WITH ('connector' = 'hudi', 'path' = 'lake/h_table', 'table.type' = 'MERGE_ON_READ', 'write.tasks' = '4',
      'write.bucket_assign.tasks' = '4', 'read.streaming.enabled' = 'true', 'read.streaming.check-interval' = '4');
";
const NUMBERS: &str = "
CREATE TABLE numbers (n INT, twice AS n * 2) WITH (
  'connector' = 'datagen', 'fields.n.kind' = 'sequence', 'fields.n.start' = '1', 'fields.n.end' = '4');
CREATE TABLE t (n INT PRIMARY KEY NOT ENFORCED, v BIGINT) WITH ('connector' = 'hudi', 'path' = 'lake/t');
";
const RUN: &[&str] = &["run", "job.sql", "--once"];

#[test]
fn one_table_is_a_sink_and_a_streaming_source() {
    let sandbox = Sandbox::new();
    let insert = |rows: &str| {
        sandbox.write("job.sql", format!("{H_TABLE} INSERT INTO h_table VALUES {rows};"));
        sandbox.exits(0, RUN).1
    };
    let said = insert(
        "('id1', 'a', 23, TIMESTAMP '1970-01-01 00:00:05', 'par1'), ('id2', 'b', 33, TIMESTAMP '1970-01-01 00:00:02', 'par1')",
    );
    assert!(said.contains("have no effect: write.tasks, write.bucket_assign.tasks"), "{said}");
    sandbox.write(
        "reader.sql",
        format!(
            "SET 'execution.checkpointing.interval' = '100 ms'; {H_TABLE}
             CREATE TABLE ages (`partition` STRING PRIMARY KEY NOT ENFORCED, total INT)
             WITH ('connector' = 'hudi', 'path' = 'lake/ages');
             INSERT INTO ages SELECT `partition`, SUM(age) FROM h_table GROUP BY `partition`;"
        ),
    );
    let reader = sandbox.start("reader", &["run", "reader.sql"]);
    wait_until(|| sandbox.peek("ages") == ["par1,56"]);
    // `uuid` is the key, and `ts` the ordering.
    insert(
        "('id1', 'old', 1, TIMESTAMP '1970-01-01 00:00:04', 'par1'), ('id2', 'b', 7, TIMESTAMP '1970-01-01 00:00:03', 'par2')",
    );
    wait_until(|| sandbox.peek("ages") == ["par1,23", "par2,7"]);
    assert_eq!(reader.stop("TERM"), Some(0));
    for (table, kind) in [("h_table", "MERGE_ON_READ"), ("ages", "COPY_ON_WRITE")] {
        assert!(sandbox.text(&format!("lake/{table}/.hoodie/hoodie.properties")).contains(kind));
    }
}

#[test]
fn a_script_and_the_pipeline_that_init_prints_give_the_same_tables() {
    let cases = [
        ("INSERT INTO t SELECT n, twice FROM numbers", &["1,2", "2,4", "3,6", "4,8"][..]),
        ("insert into t (v, n) select x.n, x.twice from numbers as x where n > 3", &["8,4"]),
        (
            "CREATE VIEW large (n) AS SELECT twice FROM numbers WHERE n > 2; -- a comment; with a semicolon
             BEGIN STATEMENT SET;
             INSERT INTO t SELECT n, NULL FROM large;
             INSERT INTO t SELECT 0, COUNT(*) FROM numbers;
             END;",
            &["0,4", "6,", "8,"],
        ),
    ];
    for ((insert, rows), line_end) in cases.into_iter().zip(["\n", "\r\n", "\r"]) {
        let (script, printed) = (Sandbox::new(), Sandbox::new());
        script.write("job.sql", format!("\u{feff}{NUMBERS}{insert}").replace('\n', line_end));
        script.ok(RUN);
        script.ok(RUN);
        assert_eq!(script.read("t"), rows, "{insert}");
        assert!(script.ok(&["graph", "job.sql"]).contains("numbers"));
        printed.write("p.yaml", script.ok(&["init", "job.sql"]));
        printed.ok(crate::sandbox::RUN);
        assert_eq!(printed.read("t"), rows, "{insert}");
    }
}

#[test]
fn csv_goes_to_buckets_by_its_ordering_and_through_flinks_functions() {
    let sandbox = Sandbox::new();
    sandbox.write("in.csv", "1,a/b,2026-01-01 05:06:07\n1,old,2026-01-01 00:00:00\n");
    sandbox.write(
        "job.sql",
        "CREATE TABLE lines (id INT, path STRING, ts TIMESTAMP(3))
         WITH ('connector' = 'filesystem', 'path' = 'in.csv', 'format' = 'csv');
         CREATE TABLE t (uuid INT, ts TIMESTAMP(3), h TIMESTAMP(3), a STRING, b STRING, c STRING, z TIMESTAMP_LTZ(3))
         WITH ('connector' = 'hudi', 'path' = 'lake/t', 'index.type' = 'BUCKET');
         INSERT INTO t SELECT id, ts, FLOOR(ts TO HOUR), SPLIT_INDEX(path, '/', 1), SPLIT_INDEX(path, '/', -2),
           CONCAT(path, SPLIT_INDEX(path, '/', 2)), TO_TIMESTAMP_LTZ(1000 * id, 3) FROM lines",
    );
    sandbox.ok(RUN);
    assert_eq!(
        sandbox.rows(&["read", "lake/t", "--columns=uuid,ts,h,a,b,c,z"]),
        ["1,2026-01-01T05:06:07,2026-01-01T05:00:00,b,,,1970-01-01T00:00:01Z"]
    );
}

#[test]
fn a_query_removes_no_row_that_another_script_has_inserted() {
    let count = "INSERT INTO t SELECT 0, COUNT(*) FROM numbers";
    for (file, first, row) in [("job.sql", "INSERT INTO t VALUES (7, 7)", "7,7"), ("other.sql", count, "0,4")] {
        let sandbox = Sandbox::new();
        sandbox.write(file, format!("{NUMBERS}{first}"));
        sandbox.ok(&["run", file, "--once"]);
        sandbox.write("job.sql", format!("{NUMBERS}INSERT INTO t SELECT 1, SUM(n) FROM numbers"));
        sandbox.fails(1, RUN, &["it has rows of another job or script"]);
        assert_eq!(sandbox.read("t"), [row]);
    }
}

#[test]
fn what_would_change_the_result_is_refused_by_name_at_its_place() {
    let sandbox = Sandbox::new();
    let sink = |options: &str| {
        format!("CREATE TABLE u (n INT) WITH ('path' = 'u', {options}); INSERT INTO u SELECT n FROM numbers")
    };
    for (statements, saying) in [
        (sink("'connector' = 'print'"), "only Hudi tables"),
        (sink("'connector' = 'hudi'"), "no column `uuid`"),
        (sink("'connector' = 'hudi', 'write.operation' = 'insert', 'payload.class' = 'x'"), "'payload.class'"),
        (sink("'connector' = 'hudi', 'write.operation' = 'insert', 'changelog.enabled' = 'true'"), "changelog.enabled"),
        ("SET 'table.local-time-zone' = 'Asia/Tokyo'; INSERT INTO t VALUES (1, 2)".into(), "table.local-time-zone"),
        ("INSERT INTO t SELECT n FROM numbers".into(), "gives 1 columns, and t takes 2"),
        ("INSERT INTO t SELECT a.n, a.n FROM nowhere a, numbers".into(), "no table or view nowhere"),
        ("INSERT INTO t SELECT n, n FROM numbers /*+ OPTIONS('a' = 'b') */".into(), "the hint OPTIONS"),
        ("CREATE FUNCTION f AS 'F'".into(), "CREATE FUNCTION"),
        ("CREATE TABLE u (n INTEGRAL)".into(), "the column `n`"),
        ("CREATE TABLE u (n INT".into(), "a list in brackets"),
        ("SELECT * FROM t".into(), "`lakerace sql`"),
        (
            "CREATE TABLE p (n INT, seen AS PROCTIME()) WITH ('connector' = 'datagen'); INSERT INTO t SELECT n, HOUR(seen) FROM p".into(),
            "processing time",
        ),
    ] {
        sandbox.write("job.sql", format!("{NUMBERS}{statements}"));
        sandbox.fails(2, &["validate", "job.sql"], &["job.sql:5", saying]);
    }
}

#[test]
fn init_prints_no_password() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "job.sql",
        format!(
            "{NUMBERS} CREATE TABLE orders (n INT, v BIGINT) WITH ('connector' = 'mysql-cdc', 'hostname' = '127.0.0.1',
               'username' = 'u', 'password' = 'hunter2', 'database-name' = 'shop', 'table-name' = 'orders_(a|b)');
             INSERT INTO t SELECT * FROM orders"
        ),
    );
    let (printed, said) = sandbox.exits(0, &["init", "job.sql"]);
    assert!(printed.contains("${ORDERS_URL}") && printed.contains("shop.orders_b"), "{printed}");
    assert!(![printed, said, sandbox.exits(0, &["validate", "job.sql"]).1].concat().contains("hunter2"));
}
