"""Tables that are built anew beside the old one: from a database, and on an object store."""

import json

from live import Job
from mysql import on_both
from pyarrow.fs import FileSelector
from support import lakerace, writes
from test_migrations import OnMysql, OnPostgres
from test_object_stores import FILES


def change_the_key(server, folder, drop):
    tables = {"t": {"from": "db.t"}, "counted": {"sql": "SELECT count(*) AS n FROM t"}}
    with server.connect() as session, Job(folder, server.source, tables) as job:
        server.run(session, "CREATE TABLE t (id int, part int NOT NULL, CONSTRAINT t_key PRIMARY KEY (id))")
        server.run(session, "INSERT INTO t VALUES (1, 1), (2, 1)")
        job.start().wait_for_rows("counted", [{"n": 2}])
        server.run(session, f"ALTER TABLE t DROP {drop}, ADD PRIMARY KEY (id, part)")
        server.run(session, "INSERT INTO t VALUES (1, 2)")
        job.wait_for_rows("counted", [{"n": 3}])
        server.run(session, "DELETE FROM t WHERE id = 1 AND part = 1")
        job.wait_for_rows("t", server.run(session, "SELECT * FROM t"))
        job.stop()
        assert "built anew" in job.log() and "loading" not in job.once() and job.rows("counted") == [{"n": 2}]
    return job


def test_a_new_key_in_postgres_builds_the_table_anew(db, tmp_path, all_read):
    all_read(change_the_key(OnPostgres(db), tmp_path, "CONSTRAINT t_key").table("t"), db.rows("t"))


@on_both
def test_a_new_key_in_mysql_builds_the_table_anew(mysql, tmp_path):
    change_the_key(OnMysql(mysql), tmp_path, "PRIMARY KEY")


def test_a_new_layout_does_not_read_the_database_and_keeps_versions(db, job):
    db.sql("CREATE TABLE t (id int PRIMARY KEY, part int); INSERT INTO t VALUES (1, 1), (2, 2)")
    job.tables["{table}"]["history"] = True
    job.once()
    db.sql("UPDATE t SET part = 3 WHERE id = 1")
    job.once()
    versions = job.rows("t")
    job.tables["{table}"] |= {"partition_by": ["part"], "type": "copy_on_write"}
    assert "loading" not in job.command("rebuild", "--table=t") and job.rows("t") == versions
    db.sql("DELETE FROM t WHERE id = 1")
    assert "loading" not in job.once() and [row["id"] for row in job.rows("t") if not row["_valid_to"]] == [2]
    job.command("verify")


def test_a_table_takes_more_inputs_and_its_readers_are_told(db, job):
    db.sql(*(f"CREATE TABLE t_{id} (id int PRIMARY KEY); INSERT INTO t_{id} VALUES ({id})" for id in (1, 2)))
    job.tables.clear()
    job.tables["t"] = {"from": "db.t_1"}
    job.once()
    before = writes(job.table("t"))[-1]["instant"]
    job.tables["t"]["from"] = "db.t_*"
    job.command("rebuild", "--table=t")
    assert job.rows("t") == [{"id": id, "_input": f"db.public.t_{id}"} for id in (1, 2)]
    assert "was built anew" in lakerace("read", job.table("t"), "--since", before, status=1).stderr


def test_a_table_on_s3_is_built_anew(tmp_path, s3, hudi_rs):
    rows = [{"id": 1, "p": "a"}, {"id": 2, "p": "b"}]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/rows.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = Job(tmp_path, FILES, {"t": {"from": "db", "key": ["id"]}}, **s3.settings())
    job.once()
    job.tables["t"]["partition_by"] = ["p"]
    job.command("rebuild", "--table=t")
    s3.assert_holds("t", rows, hudi_rs)
    files = s3.files().get_file_info(FileSelector(s3.url.removeprefix("s3://"), recursive=True))
    assert sorted(file.path.split("/")[-2] for file in files if file.extension == "parquet") == ["p=a", "p=b"]
