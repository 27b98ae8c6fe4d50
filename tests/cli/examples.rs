//! The shipped pipelines and settings.

use std::path::{Path, PathBuf};

use crate::sandbox::Sandbox;

fn shipped(folder: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap();
    entries
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|ending| ending == "yaml"))
        .collect()
}

#[test]
fn every_example_runs_and_every_config_is_valid() {
    let sandbox = Sandbox::new();
    let warehouse = format!("--set=warehouse={}", sandbox.path("lake").display());
    let upstream = format!("--set=sources.orders.path={}", sandbox.path("lake/ods_orders").display());
    // Those that need a server are run beside one, in tests/interop.
    let servers = ["postgres", "mysql", "kafka"];
    let (served, mut examples): (Vec<_>, Vec<_>) = shipped("pipelines")
        .into_iter()
        .partition(|path| servers.iter().any(|name| path.ends_with(format!("{name}.yaml"))));
    for example in served {
        let urls = ["postgres", "mysql"]
            .map(|kind| (format!("{}_URL", kind.to_uppercase()), format!("{kind}://user@localhost/shop")));
        assert!(sandbox.command(&["validate", example.to_str().unwrap()]).envs(urls).status().unwrap().success());
    }
    // The one that follows another's table runs last.
    examples.sort_by_key(|path| path.ends_with("downstream.yaml"));
    for example in &examples {
        let more = if example.ends_with("downstream.yaml") { &[upstream.as_str()][..] } else { &[] };
        sandbox.ok(&[&["run", example.to_str().unwrap(), "--once", &warehouse], more].concat());
    }
    let sql = |query| sandbox.rows(&["sql", query, "--warehouse=lake"]);
    assert_eq!(
        sandbox.read("products"),
        ["1,Kettle,kitchen,27.50,2026-01-05T09:00:00", "2,Desk lamp,lighting,18.00,2026-01-06T10:30:00"]
    );
    assert_eq!((sandbox.read("payments").len(), sandbox.read("export_rejects").len()), (3, 1));
    assert_eq!(
        sql("SELECT id, tier, CAST(_valid_from AS date), CAST(_valid_to AS date) FROM account_versions"),
        ["1,free,2026-01-02,2026-01-10", "1,plus,2026-01-10,", "2,free,2026-01-03,2026-01-20"]
    );
    assert_eq!(
        sandbox.read("accounts"),
        ["1,plus,emea,2026-01-10T09:00:00Z,false", "2,free,apac,2026-01-20T09:00:00Z,true"]
    );
    assert_eq!(sql("SELECT op FROM account_changes"), ["delete", "insert", "insert", "update"]);
    assert_eq!(
        sql("SELECT shard, id, status, channel FROM all_orders"),
        ["orders_1,1,paid,", "orders_2,1,new,", "orders_2,2,new,web"]
    );
    assert_eq!(sql("SELECT id, tier, score FROM account_profiles"), ["1,plus,80", "2,,40"]);
    for table in ["customers", "customers_by_id"] {
        assert_eq!(sandbox.read(table), ["1,Lyon,free", "2,Graz,free", "3,Porto,plus"]);
    }
    assert!(sandbox.path("lake/dws_sales/.hoodie/iceberg/metadata/version-hint.text").exists());
    assert_eq!(sql("SELECT count(*) FROM ods_customers"), ["2500"]);
    assert_eq!(sql("SELECT id FROM large_orders"), sql("SELECT id FROM ods_orders WHERE amount >= 400"));
    let sales = "SELECT region, segment, sum(amount), count(*) FROM ods_orders o LEFT JOIN ods_customers c ON customer_id = c.id GROUP BY ALL";
    assert_eq!((sandbox.read("dws_sales").len(), sandbox.read("dws_sales")), (12, sql(sales)));
    for config in shipped("configs") {
        // Nothing connects.
        let variables = [
            ("LAKERACE_WAREHOUSE", "s3://lake/shop"),
            ("LAKERACE_SECRET", "of sixteen characters"),
            ("AWS_ENDPOINT", "https://127.0.0.1:1"),
            ("AWS_ACCESS_KEY_ID", "key"),
            ("AWS_SECRET_ACCESS_KEY", "secret"),
        ];
        let mut validate =
            sandbox.command(&["validate", examples[0].to_str().unwrap(), "--config", config.to_str().unwrap()]);
        assert!(validate.envs(variables).status().unwrap().success());
    }
}
