//! A stage's `refresh`, `on_error` and `ordering`, and the sources that a query names.

use crate::sandbox::{RUN, Sandbox, wait_until};

const VALIDATE: &[&str] = &["validate", "p.yaml"];

fn row(id: i32, g: &str, v: i32) -> String {
    format!("{{\"id\": {id}, \"g\": \"{g}\", \"v\": {v}}}\n")
}

#[test]
fn refresh_computes_any_query_and_writes_only_what_differs() {
    let sandbox = Sandbox::with_stages(
        "q: {refresh: 1s, key: [id], sql: 'WITH RECURSIVE r AS (SELECT id, v FROM t WHERE current_date > DATE ''2020-01-01'' UNION ALL SELECT id + 10, v - 1 FROM r WHERE v > 0) SELECT * FROM r'}
         child: {sql: 'SELECT count(*) AS n FROM q'}",
    );
    sandbox.load(&[row(1, "a", 1), row(2, "a", 0)].concat());
    assert_eq!(sandbox.read("q"), ["1,1", "11,0", "2,0"]);
    sandbox.ok(RUN);
    assert_eq!(sandbox.writes("q").len(), 1);

    let job = sandbox.start("job", &["run", "p.yaml"]);
    sandbox.append("in/a", row(1, "a", 0));
    wait_until(|| sandbox.peek("child") == ["2"]);
    assert_eq!(job.stop("TERM"), Some(0));
    let first = sandbox.writes("q")[0]["completed"].as_str().unwrap().to_owned();
    assert_eq!(sandbox.read("q"), ["1,0", "2,0"]);
    assert_eq!(sandbox.rows(&["read", "lake/q", "--since", &first]).len(), 2);
    sandbox.ok(&["verify", "p.yaml"]);
}

#[test]
fn a_row_that_fails_goes_to_the_stages_rejects_once() {
    let sandbox = Sandbox::with_stages(
        "q: {on_error: dead_letter, sql: 'SELECT id, 10 / v AS r FROM t'}
         sums: {on_error: dead_letter, sql: 'SELECT g, sum(10 / v) AS r FROM t GROUP BY g'}",
    );
    sandbox.load(&[row(1, "a", 5), row(2, "a", 1)].concat());
    sandbox.load(&row(2, "a", 0));
    sandbox.ok(RUN);
    assert_eq!((sandbox.read("q"), sandbox.read("sums")), (vec!["1,2".to_owned()], vec!["a,2".to_owned()]));
    sandbox.ok(&["verify", "p.yaml"]);
    sandbox.load(&row(2, "a", 2));
    assert_eq!((sandbox.read("q").len(), sandbox.read("sums")), (2, vec!["a,7".to_owned()]));
    for table in ["q_rejects", "sums_rejects"] {
        let rejects = sandbox.read(table);
        assert!(
            matches!(&rejects[..], [only] if only.contains("Divide by zero") && only.contains("v = 0")),
            "{rejects:?}"
        );
    }
}

#[test]
fn ordering_picks_one_row_of_each_key() {
    let sandbox = Sandbox::with_stages("q: {sql: 'SELECT g, v, id FROM t', key: [g], ordering: v}");
    sandbox.load(&[row(1, "a", 5), row(2, "a", 9), row(3, "b", 1)].concat());
    assert_eq!(sandbox.read("q"), ["a,9,2", "b,1,3"]);
    sandbox.load("{\"id\": 2, \"gone\": true}");
    assert_eq!(sandbox.read("q"), ["a,5,1", "b,1,3"]);
}

#[test]
fn a_column_that_the_query_loses_leaves_the_table_and_may_come_back() {
    let sandbox = Sandbox::with_stages("");
    for (columns, expected) in [("id, g, v", "1,a,5"), ("id, v", "1,5"), ("id, v, v > 0 AS g", "1,5,true")] {
        sandbox.define_stages(&format!("q: {{sql: 'SELECT {columns} FROM t'}}\nchild: {{sql: 'SELECT * FROM q'}}"));
        sandbox.load(&row(1, "a", 5));
        assert_eq!([sandbox.read("q"), sandbox.read("child")], [[expected], [expected]]);
    }
}

#[test]
fn a_query_names_a_source_or_one_of_its_tables() {
    let sandbox = Sandbox::new();
    let pipeline = |tables: &str| {
        let numbers = "{type: datagen, fields: {n: {type: int, start: 1, end: 100}, r: {type: int, min: 3, max: 4}}}";
        let sources = format!("{{shop: {{type: datagen, events: 500}}, numbers: {numbers}}}");
        sandbox.write("p.yaml", format!("warehouse: lake\nsources: {sources}\ntables: {{{tables}}}"));
    };
    let orders = "q: {sql: 'SELECT count(orders.id) AS n FROM shop.orders'}";
    pipeline(&format!("{orders}, r: {{sql: 'SELECT sum(n) AS total, min(r) AS least, max(r) AS most FROM numbers'}}"));
    sandbox.ok(RUN);
    sandbox.ok(RUN);
    assert_eq!(sandbox.read("r"), ["5050,3,4"]);
    assert_eq!(sandbox.read("q"), [sandbox.read("shop_orders").len().to_string()]);

    pipeline(&format!("{orders}, masked: {{from: shop.orders, columns: {{amount: null}}}}"));
    sandbox.fails(2, VALIDATE, &["masked leaves out or masks some"]);
}

#[test]
fn validate_refuses_a_function_without_asking_the_database() {
    let sandbox = Sandbox::new();
    for (sql, saying) in
        [("SELECT id FROM db.orders WHERE made > now()", "now()"), ("SELECT yeer(made) AS y FROM db.orders", "yeer")]
    {
        let source = "{db: {type: postgres, url: 'postgres://user@127.0.0.1:1/shop'}}";
        sandbox.write("p.yaml", format!("warehouse: lake\nsources: {source}\ntables: {{q: {{sql: {sql:?}}}}}"));
        sandbox.fails(2, VALIDATE, &[saying]);
    }
}
