"""Flink SQL scripts and Flink CDC's pipeline files, over real servers and with Hudi's own readers."""

import datetime
import urllib.parse

import auctions
from mysql import on
from support import lakerace, ordered, read
from topics import Broker


def run(file, text):
    file.write_text(text)
    return lakerace("run", file, "--once").stderr


def account(url):
    """As the options of a connector."""
    parts = urllib.parse.urlsplit(url)
    return {
        "hostname": parts.hostname,
        "port": parts.port,
        "username": parts.username,
        "password": parts.password or "",
    }


def options(**values):
    return ", ".join(f"'{key.replace('__', '.').replace('_', '-')}' = '{value}'" for key, value in values.items())


def test_nexmark_gives_what_duckdb_gives(tmp_path):
    auctions.generate(tmp_path, events=30_000, files=2)
    inserts = "".join(auctions.into_hudi(name, tmp_path / "lake") for name in auctions.QUERIES)
    later = {file: file.rename(tmp_path / file.parent.with_suffix(".json").name) for file in tmp_path.glob("*/1.json")}
    run(tmp_path / "nexmark.sql", auctions.sources(tmp_path) + inserts)
    # Half of the events come after all the others, and so are late.
    for file, aside in later.items():
        aside.rename(file)
    lakerace("run", tmp_path / "nexmark.sql", "--once")
    db, wrong = auctions.connect(tmp_path), {}
    for name in auctions.QUERIES:
        lakerace("read", tmp_path / "lake" / name, "--output", tmp_path / f"{name}.parquet")
        wrong[name] = auctions.wrong_rows(db, name, tmp_path / f"{name}.parquet")
    assert wrong == dict.fromkeys(auctions.QUERIES, 0)


def test_a_topic_is_joined_with_the_versions_of_an_upsert_topic(tmp_path, hudi_rs):
    with Broker() as broker:
        orders, rates = broker.create(), broker.create()
        kafka = {"properties__bootstrap__servers": broker.source(orders)["brokers"]}
        formats = {"key__format": "json", "value__format": "json"}
        at = "2026-01-01 00:{:02}:00".format
        for minute, rate in [(0, 2), (10, 3)]:
            broker.send(rates, {"currency": "EUR", "rate": rate, "since": at(minute)}, key={"currency": "EUR"})
        broker.send(orders, *({"id": n, "currency": "EUR", "amount": 10, "made": at(n)} for n in (5, 15)))
        said = run(
            tmp_path / "job.sql",
            f"""CREATE TABLE orders (
                id INT, currency STRING, amount INT, made TIMESTAMP(3), place BIGINT METADATA FROM 'offset' VIRTUAL,
                cents AS amount * 100, WATERMARK FOR made AS made - INTERVAL '5' SECOND
            ) WITH ({options(connector="kafka", topic=orders, format="json", properties__group__id="g", **kafka)});
            CREATE TABLE rates (
                currency STRING PRIMARY KEY NOT ENFORCED, rate INT, since TIMESTAMP(3), WATERMARK FOR since AS since
            ) WITH ({options(connector="upsert-kafka", topic=rates, **formats, **kafka)});
            CREATE TABLE priced (id INT PRIMARY KEY NOT ENFORCED, place BIGINT, price INT)
            WITH ('connector' = 'hudi', 'path' = 'lake/priced');
            INSERT INTO priced SELECT o.id, o.place, o.cents * r.rate
            FROM orders o JOIN rates FOR SYSTEM_TIME AS OF o.made AS r ON o.currency = r.currency""",
        )
    assert "have no effect" in said and "properties.group.id" in said
    expected = [{"id": 5, "place": 0, "price": 2000}, {"id": 15, "place": 1, "price": 3000}]
    assert hudi_rs.read(tmp_path / "lake/priced") == ordered(expected)


def test_postgres_cdc_feeds_a_table_and_a_sum(db, tmp_path, hudi_rs):
    db.sql("CREATE TABLE orders (id int PRIMARY KEY, region text, amount int, card text, made timestamp(3))")
    db.sql("INSERT INTO orders SELECT n, 'r' || n % 2, n, 'secret', '2026-01-01' FROM generate_series(1, 4) n")
    names = {"database_name": db.value("SELECT current_database()"), "schema_name": "public", "table_name": "orders"}
    script = f"""CREATE TABLE orders (id INT, region STRING, amount INT, made TIMESTAMP(3),
            PRIMARY KEY (id) NOT ENFORCED)
        WITH ({options(connector="postgres-cdc", slot__name="flink_job", **account(db.url), **names)});
        CREATE TABLE ods WITH ('connector' = 'hudi', 'path' = 'lake/ods') LIKE orders (EXCLUDING OPTIONS);
        CREATE TABLE sums (region STRING PRIMARY KEY NOT ENFORCED, total BIGINT)
        WITH ('connector' = 'hudi', 'path' = 'lake/sums');
        EXECUTE STATEMENT SET BEGIN
            INSERT INTO ods SELECT * FROM orders;
            INSERT INTO sums SELECT region, SUM(amount) FROM orders GROUP BY region;
        END;"""
    run(tmp_path / "job.sql", script)
    db.sql("DELETE FROM orders WHERE id = 1", "UPDATE orders SET region = 'r1' WHERE id = 2")
    run(tmp_path / "job.sql", script)
    assert hudi_rs.read(tmp_path / "lake/ods") == db.rows("orders", "id, region, amount, made")
    assert read(tmp_path / "lake/sums") == ordered([{"region": "r0", "total": 4}, {"region": "r1", "total": 5}])
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "lake").rglob("*") if file.is_file())


@on("mysql")
def test_a_pipeline_of_flink_cdc_routes_and_transforms(mysql, tmp_path):
    for table, key in [("orders_1", 1), ("orders_2", 2), ("people", 3), ("plain", 4), ("hidden", 5)]:
        mysql.run(f"CREATE TABLE {table} (id int PRIMARY KEY, name varchar(9), born date)")
        mysql.run(f"INSERT INTO {table} VALUES ({key}, 'a', '2000-01-02'), ({key + 10}, 'b', '2000-01-02')")
    database, server = mysql.name, "".join(f"\n  {key}: '{value}'" for key, value in account(mysql.url).items())
    pipeline = rf"""
source:
  type: mysql{server}
  tables: {database}.\.*
  tables.exclude: {database}.hidden
  server-id: 5400-5404
sink: {{type: hudi, path: lake}}
route:
  - {{source-table: {database}.orders_\.*, sink-table: ods.orders}}
transform:
  - source-table: {database}.people
    projection: id, UPPER(name) AS shouted, __table_name__ AS origin
    filter: id < 10
pipeline: {{name: Everything, parallelism: 4}}
"""
    assert "server-id" in run(tmp_path / "cdc.yaml", pipeline)
    mysql.run("DELETE FROM orders_1 WHERE id = 11", "UPDATE people SET name = 'c'")
    run(tmp_path / "cdc.yaml", pipeline)
    born = datetime.date(2000, 1, 2)
    orders = [{"id": key, "name": name, "born": born} for key, name in [(1, "a"), (2, "a"), (12, "b")]]
    assert read(tmp_path / "lake/ods/orders", "--columns=id,name,born") == ordered(orders)
    assert read(tmp_path / "lake" / database / "people") == [{"id": 3, "origin": "people", "shouted": "C"}]
    assert read(tmp_path / "lake" / database / "plain") == mysql.rows("plain")
    assert sorted(table.name for table in (tmp_path / "lake" / database).iterdir()) == ["people", "plain"]
