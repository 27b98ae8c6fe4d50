warehouse: lake
runtime: {workers: 1}
checkpoint: {max_records: 2}
sources:
  s: {type: files, path: in, format: csv, schema: {id: int, p: string, ts: bigint, gone: boolean}}
tables:
  t:
    from: s
    key: [id]
    ordering: ts
    partition_by: [p]
    delete_when: gone
    columns: {gone: null}
    delete_retention: 36500d
