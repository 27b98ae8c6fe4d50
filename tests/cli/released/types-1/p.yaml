warehouse: lake
sources:
  s:
    type: files
    path: in
    format: csv
    schema: {id: int, day: date, region: string, clock: time, at: timestamp(3), d: double}
tables:
  t: {from: s, key: [id], partition_by: [day, region]}
