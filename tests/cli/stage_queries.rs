//! What a stage's query may be, and what happens when it fails.

use crate::sandbox::{RUN, Sandbox, wait_until};

const VALIDATE: &[&str] = &["validate", "p.yaml"];

fn stage(sql: &str) -> String {
    format!("q: {{sql: {sql:?}}}")
}

#[test]
fn what_cannot_be_kept_current_is_refused_by_name() {
    let sandbox = Sandbox::with_stages("");
    for (sql, saying) in [
        ("SELECT DISTINCT ON (g) g, v FROM t ORDER BY g, v LIMIT 3", "LIMIT beside DISTINCT ON"),
        ("SELECT id, random() AS r FROM t", "random()"),
        ("SELECT id FROM t WHERE id IN (SELECT id FROM t WHERE now() > '2020-01-01')", "now()"),
        ("WITH RECURSIVE r AS (SELECT id FROM t UNION ALL SELECT id + 1 FROM r) SELECT id FROM r", "WITH RECURSIVE"),
        ("SELECT id FROM t LEFT JOIN UNNEST(make_array(v, v)) AS u(w) ON w > 1", "LEFT JOIN with ON true"),
        ("SELECT id FROM t, range(3)", "table function range()"),
        ("DELETE FROM t", "must be a SELECT"),
        ("SELECT id FROM t; SELECT 1", "single SQL statement"),
        ("SELECT 1 AS one", "reads no table"),
        ("SELEC id FROM t", "SELEC"),
        ("SELECT idd FROM t", "idd"),
        ("SELECT id, yaer(v) AS y FROM t", "there is no function yaer(); did you mean year()?"),
        ("SELECT id, bear_in(v) AS y FROM t", "there is no function bear_in(); `SELECT * FROM functions()`"),
        ("SELECT sum(g) AS s FROM t", "in `sum(g)`: sum() does not take (Utf8); cast the arguments\n"),
        ("SELECT id, g * 2 AS twice FROM t", "in `g * 2`: * does not take Utf8 and Int64; cast one of them\n"),
        ("SELECT id FROM t WHERE v > 0 AND g LIKE id", "in `t.v > 0 AND t.g LIKE t.id`: "),
        ("SELECT id FROM tt", "no table or source `tt`; did you mean `t`?"),
        ("SELECT id FROM s", "t leaves out or masks some"),
        ("SELECT a.id FROM t a JOIN t FOR SYSTEM_TIME AS OF a.v AS b ON a.id = b.id", "t has no versions"),
        ("SELECT id FROM TABLE(HOP(TABLE t, DESCRIPTOR(v)))", "write a window as TABLE(HOP("),
        ("SELECT id FROM lake.t", "lake.t"),
        ("SELECT id FROM q", "cycle: q reads q"),
        ("SELECT g, count(*) FROM t GROUP BY g", "`count(*)` needs a name"),
        ("SELECT id, INTERVAL '1 day' AS span FROM t", "cannot hold"),
        ("SELECT a.id, b.id FROM t a JOIN t b ON a.v = b.id", "two columns are named `id`"),
    ] {
        sandbox.define_stages(&stage(sql));
        sandbox.fails(2, VALIDATE, &["p.yaml:7:", saying]);
    }
    for (tables, saying) in [
        ("x: {sql: SELECT * FROM y}\ny: {sql: SELECT * FROM z}\nz: {sql: SELECT * FROM y}", "y reads z, which reads y"),
        ("x: {sql: SELECT * FROM t, ordering: v}", "name the `key` too"),
        ("x: {sql: SELECT * FROM t, from: s}", "`from` does not go with `sql`"),
        ("x: {sql: SELECT * FROM t, key: [w]}", "no column `w`"),
        ("x: {sql: SELECT * FROM t, path: lake/t}", "need a folder each"),
        ("x: {from: t}", "read a table with `sql`"),
    ] {
        sandbox.define_stages(tables);
        sandbox.fails(2, VALIDATE, &[saying]);
    }
    assert!(!sandbox.path("lake").exists());
}

#[test]
fn the_key_follows_from_the_query() {
    let sandbox = Sandbox::with_stages("");
    for (sql, key) in [
        ("SELECT v, id AS number FROM t WHERE v > 0", "[number]"),
        ("SELECT count(*) AS n, v, g FROM t GROUP BY g, v", "[g, v]"),
        ("SELECT DISTINCT g FROM t", "[g]"),
        ("SELECT sum(v) AS total FROM t", "[]"),
        ("SELECT a.id, b.g FROM t a LEFT JOIN t b ON a.v = b.id", "[id]"),
        ("SELECT a.id AS a, b.id AS b FROM t a JOIN t b ON a.g = b.g", "[a, b]"),
        ("SELECT id, g FROM t QUALIFY row_number() OVER (PARTITION BY g ORDER BY v) = 1", "[g]"),
        ("SELECT id, g FROM t QUALIFY row_number() OVER (PARTITION BY g ORDER BY v) <= 2", "[id]"),
        ("SELECT id, rank() OVER (PARTITION BY g ORDER BY v) AS r FROM t", "[id]"),
        ("SELECT DISTINCT ON (g) g, v FROM t ORDER BY g, v", "[g]"),
        ("SELECT g FROM t UNION ALL SELECT g FROM t", "[_row_id]"),
    ] {
        sandbox.define_stages(&stage(sql));
        let said = sandbox.exits(0, VALIDATE).1;
        assert!(said.contains(&format!("key {key})")), "{sql}: {said}");
    }
}

#[test]
fn names_in_any_case_and_nested_values_pass_through() {
    let sandbox = Sandbox::with(
        "format: json, schema: {orderId: int, tags: array<string>, at: 'struct<x int>', m: 'map<string,int>'}",
        "key: [orderId]",
    );
    sandbox.append(
        "p.yaml",
        "  Pairs: {sql: 'SELECT a.*, cardinality(b.tags) AS n FROM T a JOIN t b ON a.orderId = b.orderId'}\n",
    );
    sandbox.append("p.yaml", "  last: {sql: 'SELECT orderId, at[''x''] AS x, n FROM Pairs'}\n");
    sandbox.load(r#"{"orderId": 1, "tags": ["a", null], "at": {"x": 4}, "m": {"k": 1}}"#);
    sandbox.load(r#"{"orderId": 2}"#);
    assert_eq!(sandbox.rows(&["sql", "SELECT * EXCEPT (n) FROM \"Pairs\"", "--warehouse=lake"]), sandbox.read("t"));
    assert_eq!(sandbox.read("last"), ["1,4,2", "2,,"]);
    sandbox.ok(RUN);
    assert_eq!(sandbox.writes("Pairs").len(), 2);
}

#[test]
fn a_failing_stage_names_the_row_and_holds_up_only_its_descendants() {
    for (sql, saying) in [
        ("SELECT id, 10 / v AS r FROM t", "`r` fails with \"Divide by zero error\" for the row (id = 2, v = 0)"),
        ("SELECT g AS id, sum(10 / v) AS r FROM t GROUP BY g", "for the row (g = \"a\", v = 0)"),
        ("SELECT id, 9223372036854775807 + (5 - v) AS r FROM t", "verflow"),
        (
            "SELECT g AS id, sum(9223372036854775807 - v) AS r FROM t GROUP BY g",
            "too large for its type in the group (g = \"a\")",
        ),
        ("SELECT id, sum(10 / v) OVER (ORDER BY id) AS r FROM t", "for the row (id = 2, v = 0)"),
        ("SELECT id, (SELECT v FROM t WHERE g = 'a') AS r FROM t", "a scalar subquery gives more than one row"),
        ("SELECT g AS id, v AS r FROM t", "two rows with the key (id = \"a\")"),
        ("SELECT CASE v WHEN 0 THEN '__null__' ELSE g END AS id FROM t", "stands for a null or empty key"),
    ] {
        let sandbox = Sandbox::with_stages(&format!(
            "q: {{sql: {sql:?}, key: [id]}}
             child: {{sql: 'SELECT count(*) AS n FROM q'}}
             grandchild: {{sql: 'SELECT n, id FROM child, t', key: [id]}}
             sibling: {{sql: 'SELECT count(*) AS n FROM t'}}"
        ));
        let job = sandbox.start("job", &["run", "p.yaml"]);
        sandbox.append("in/a", "{\"id\": 1, \"g\": \"a\", \"v\": 5}\n");
        wait_until(|| sandbox.peek("grandchild") == ["1,1"]);
        let before = sandbox.read("q");
        sandbox.append("in/a", "{\"id\": 2, \"g\": \"a\", \"v\": 0}\n");
        wait_until(|| sandbox.text("job.err").contains("grandchild waits: its input child has stopped or waits"));
        sandbox.append("in/a", "{\"id\": 3, \"g\": \"b\", \"v\": 6}\n");
        wait_until(|| sandbox.peek("sibling") == ["3"]);
        assert_eq!(job.stop("TERM"), Some(1));
        assert!(sandbox.text("job.err").contains(saying), "{}", sandbox.text("job.err"));
        assert_eq!((sandbox.read("q"), sandbox.read("grandchild")), (before, vec!["1,1".to_owned()]));
        sandbox.fails(1, RUN, &[saying]);
        sandbox.load("{\"id\": 2, \"gone\": true}");
        assert_eq!(sandbox.read("grandchild"), ["2,1", "2,3"]);
    }
}
