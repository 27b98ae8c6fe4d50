warehouse: lake
runtime: {workers: 1}
sources:
  s: {type: files, path: in, format: json, schema: {id: int, g: string, gone: boolean}}
tables:
  t: {from: s, key: [id], partition_by: [g], index: {buckets: 1}, delete_when: gone, columns: {gone: null}}
  placed: {sql: "SELECT id, g FROM t", key: [id], partition_by: [g], index: {buckets: 1}}
  later: {sql: "SELECT id, g FROM placed", key: [id]}
