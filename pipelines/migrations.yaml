# Canal's log of a table in which a column is renamed, one is dropped, and one is added with a default.
# Both tables follow that without a load. They differ in what is written, and in what their readers need.
warehouse: lake

sources:
  crm:
    type: files
    path: data/customers.jsonl
    format: canal-json

tables:
  customers:
    from: crm
    key: [id]
  customers_by_id:
    from: crm
    key: [id]
    schema_evolution: by_id
