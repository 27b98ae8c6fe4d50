# A spreadsheet's export. The repeated payment is dropped, and the bad one goes to export_rejects.
name: csv-export
warehouse: lake

sources:
  export:
    type: files
    path: data/payments.csv
    format: csv
    decimal_mark: ","
    schema: {payment_id: string, paid_at: timestamp(3), amount: "decimal(10,2)"}
    on_error: dead_letter

tables:
  payments:
    from: export
    type: copy_on_write
    operation: insert
    key: [payment_id]
    drop_duplicates: true
    columns: {day: CAST(paid_at AS date)}
    partition_by: [day]
