# Every table of a Postgres schema, kept current. docs/postgres.md prepares the server.
#
#   POSTGRES_URL=postgres://user:password@localhost/shop lakerace run pipelines/postgres.yaml
warehouse: lake

sources:
  db:
    type: postgres
    url: ${POSTGRES_URL}
    tables: [public.*]
    exclude: [public.tmp_*]
    # start: latest       # skip the first load
    # load_rate: 50000    # spare the server: the most rows that loads read in a second

tables:
  ods_{table}:
    from: db
    # schema_evolution: by_id    # a rename or a drop writes no file, and Spark needs a read option
