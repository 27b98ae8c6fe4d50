# Debezium's topics, each table into its own, and a topic of plain JSON. docs/kafka.md tells how to prepare a broker.
#   BROKERS=localhost:9092 lakerace run pipelines/kafka.yaml
warehouse: lake

sources:
  shop:
    type: kafka
    brokers: ${BROKERS:-localhost:9092}
    topic: shop.*
    format: debezium-json
  clicks:
    type: kafka
    brokers: ${BROKERS:-localhost:9092}
    topic: clicks
    format: json
    schema: {click_id: string, order_id: bigint, at: timestamp(3)}
    metadata: {kafka_offset: offset}
    on_error: dead_letter

tables:
  ods_{table}:
    from: shop
  ods_clicks:
    from: clicks
    operation: insert
    key: [click_id]
    drop_duplicates: true
    columns: {day: CAST(at AS date)}
    partition_by: [day]
