# A generated shop whose orders are placed, updated, moved between regions and cancelled, kept as it is (the
# operational data store, ODS), joined (the warehouse's detail, DWD) and summed up (its summary, DWS).
name: shop
warehouse: lake
checkpoint: {interval: 1s, max_records: 10000}
# Lets DuckDB and other engines read a table: SELECT * FROM iceberg_scan('lake/dws_sales/.hoodie/iceberg')
publish: [{format: iceberg}]

sources:
  shop:
    type: datagen
    events: 50000

tables:
  ods_{table}:
    from: shop
  ods_orders:
    from: shop.orders
    ordering: updated_at
    partition_by: [region]

  dwd_orders:
    sql: |
      SELECT o.id, o.region, o.status, o.amount, c.segment
      FROM ods_orders o LEFT JOIN ods_customers c ON o.customer_id = c.id

  dws_sales:
    sql: SELECT region, segment, sum(amount) AS revenue, count(*) AS orders FROM dwd_orders GROUP BY ALL
    type: copy_on_write
