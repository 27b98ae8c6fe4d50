# Release 0.1.0 ran this once, and wrote `lake`.
warehouse: lake
sources:
  shop: {type: datagen, events: 4}
tables:
  orders:
    from: shop.orders
    columns: {price: 6999e-2, gross: amount * 1.5}
  priced:
    sql: SELECT id, id / 3.0 AS third, coalesce(price, 0.0) AS price FROM orders
  dear:
    sql: SELECT id FROM orders WHERE price >= 69.99
