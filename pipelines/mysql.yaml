# Keeps every table of a MySQL or MariaDB database current in the lake. docs/mysql.md says how to prepare the server.
#
#   MYSQL_URL=mysql://lakerace:password@localhost:3306/shop lakerace run pipelines/mysql.yaml
name: mysql
warehouse: lake

sources:
  db:
    type: mysql
    url: ${MYSQL_URL}
    exclude: [tmp_*]

tables:
  ods_{table}:
    from: db
