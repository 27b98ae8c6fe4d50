# Debezium events, with an update, a move to another partition, a delete and one that comes late.
name: change-log
warehouse: lake

sources:
  changes:
    type: files
    path: data/products-*.jsonl
    format: debezium-json
    schema:
      id: bigint
      name: string
      category: string
      price: decimal(8,2)
      updated_at: timestamp(3)

tables:
  products:
    from: changes
    key: [id]
    ordering: updated_at
    partition_by: [category]
