# A generated shop whose orders are placed, updated, moved between regions and cancelled.
name: shop
warehouse: lake
checkpoint: {interval: 1s, max_records: 10000}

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
