# The shards of a table in one table. The second shard is altered before the first.
warehouse: lake

sources:
  shop:
    type: files
    path: data/order-shards.jsonl
    format: maxwell-json

tables:
  all_orders:
    from: shop.orders_*
    columns: {shard: _source.table}
    key: [shard, id]
