//! The `kafka` source, without a server or on librdkafka's mock of one. `tests/interop` has the real broker.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::sandbox::{RUN, Sandbox};

fn sandbox(source: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let tables = "tables: {'{table}': {from: s}}";
    sandbox.write("p.yaml", format!("warehouse: lake\nsources:\n  s: {{type: kafka, {source}}}\n{tables}\n"));
    sandbox
}

#[test]
fn each_topic_becomes_a_table_with_the_key_of_its_messages() {
    let cluster = MockCluster::new(1).unwrap();
    let brokers = cluster.bootstrap_servers();
    let producer: BaseProducer = ClientConfig::new().set("bootstrap.servers", &brokers).create().unwrap();
    let send = |topic: &str, id: i32, value: &str| {
        let (key, value) = (format!(r#"{{"id": {id}}}"#), format!(r#"{{"id": {id}, "v": "{value}"}}"#));
        producer.send(BaseRecord::to(topic).partition(id % 2).key(&key).payload(&value)).unwrap();
        producer.flush(Duration::from_secs(30)).unwrap();
    };
    ["app.a", "app.b", "other"].iter().for_each(|topic| cluster.create_topic(topic, 2, 1).unwrap());
    let source = "topic: '^app\\..{1,2}', tables: ['*'], format: json, schema: {id: int, v: string}";
    let sandbox = sandbox(&format!("brokers: '{brokers}', {source}"));
    [("app.a", 1), ("app.a", 2), ("other", 3)].iter().for_each(|(topic, id)| send(topic, *id, "old"));
    sandbox.ok(RUN);
    [("app.a", 1), ("app.b", 4)].iter().for_each(|(topic, id)| send(topic, *id, "new"));
    sandbox.ok(RUN);
    assert_eq!([sandbox.read("app_a"), sandbox.read("app_b")].concat(), ["1,new", "2,old", "4,new"]);
    assert!(!sandbox.path("lake/other").exists());
}

#[test]
fn mistakes_are_found_without_a_broker() {
    let validate = |keys: &str| sandbox(&format!("brokers: '127.0.0.1:1', {keys}"));
    validate("topic: a, format: debezium-json").ok(&["validate", "p.yaml"]);
    for (keys, saying) in [
        ("topic: a b, format: canal-json", "is no topic"),
        ("topic: a, format: json", "needs a `schema`"),
        ("topic: a, format: avro", "`schema_registry`"),
        ("topic: a, format: avro, schema_registry: 'ftp://a'", "URL"),
        ("topic: a, format: canal-json, start: soon", "`earliest`"),
        ("topic: a, format: canal-json, decimals: base64", "debezium-json"),
        ("topic: a, format: canal-json, properties: {auto.offset.reset: latest}", "on_gap"),
        ("topic: a, format: canal-json, properties: {sasl.pasword: x}", "sasl.pasword"),
        ("topic: a, format: json, schema: {at: int}, metadata: {at: time}", "`at` too"),
    ] {
        validate(keys).fails(2, &["validate", "p.yaml"], &["p.yaml:3", saying]);
    }
}
