# Follows a table of shop.yaml, which must have run first, and keeps its large orders.
name: downstream
warehouse: lake

sources:
  orders:
    type: hudi
    path: lake/ods_orders

tables:
  large_orders:
    from: orders
    where: amount >= 400
    columns: {status: upper(status)}
