"""A load from Postgres, which its leader reads and every process decodes."""

from clusters import Cluster
from support import ordered
from test_migrations import OnPostgres
from test_resumed_loads import ROWS, TABLES, Application, fill_postgres, loaded_rows

SESSIONS = """SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
              AND application_name = 'lakerace' AND backend_type = 'client backend'"""


def test_a_load_goes_on_through_kills_of_any_process_beside_an_application(db, tmp_path, hudi_rs):
    server = OnPostgres(db)
    with server.connect() as session:
        application = Application(server, session)
        fill_postgres(db)
        for size in (3, 2):
            with Cluster.of(tmp_path, size, server.source, TABLES) as cluster:
                loaded = loaded_rows(cluster.jobs[0], "mirror")
                leader = cluster.start_all("--set=sources.db.load_rate=6000")
                leader.wait_for(lambda leader=leader, loaded=loaded: loaded_rows(leader, "mirror") > loaded)
                application.rng.choice(cluster.jobs).kill()
                for job in cluster.jobs:
                    job.process.wait(60)
            application.change()
        with Cluster.of(tmp_path, 3, server.source, TABLES) as three:
            three.run_once(0)
            assert "going on after" in three.jobs[0].log()
            application.assert_kept_by(three.jobs[0])
            assert hudi_rs.read(tmp_path / "lake/mirror") == three.rows("mirror")


def test_every_process_decodes_and_only_the_leader_judges_and_keeps_connections(db, tmp_path, hudi_rs):
    db.sql("CREATE TABLE first (id int PRIMARY KEY)", "INSERT INTO first VALUES (1)")
    db.sql("CREATE TABLE t (id int PRIMARY KEY, price numeric(8,2), code char(9), at timestamptz, pad text)")
    values = "n, CASE WHEN n = 20000 THEN 'NaN' ELSE n / 100.0 END, n, now(), repeat(E'é\\t', 100)"
    db.sql(f"INSERT INTO t SELECT {values} FROM generate_series(1, {ROWS}) n")
    source = {"type": "postgres", "url": db.url, "on_error": "dead_letter"}
    tables = {"{table}": {"from": "db"}, "ops": {"from": "db.t", "columns": {"op": "_source.op"}}}
    with Cluster.of(tmp_path, 3, source, tables) as three:
        expected = ordered(db.sql("SELECT id, price, code::text, at, pad FROM t WHERE id != 20000"))
        leader = three.start_all()
        leader.wait_for(lambda: len(leader.rows("t") or []) == len(leader.rows("ops") or []) == ROWS - 1)
        leader.wait_for(lambda: db.value(SESSIONS) <= 2)
        three.stop()
        assert three.decoded_by(1) > 0 and three.decoded_by(2) > 0
    assert hudi_rs.read(tmp_path / "lake/t") == expected and three.rows("first") == [{"id": 1}]
    assert {row["op"] for row in three.rows("ops")} == {"load"}
    assert [row["error"].count("NaN") for row in three.rows("db_rejects")] == [1]


def test_a_load_that_is_merged_with_stored_rows_stays_with_the_leader(db, tmp_path):
    db.sql(f"CREATE TABLE t AS SELECT n AS id, repeat('x', 300) AS pad FROM generate_series(1, {ROWS}) n")
    db.sql("ALTER TABLE t ADD PRIMARY KEY (id)")
    with Cluster.of(tmp_path, 2, {"type": "postgres", "url": db.url}, {"t": {"from": "db.t", "history": True}}) as two:
        two.run_once(0)
        assert two.decoded_by(1) > 0
        db.sql("ALTER TABLE t RENAME TO earlier", "CREATE TABLE t (LIKE earlier INCLUDING ALL)")
        db.sql("INSERT INTO t SELECT * FROM earlier WHERE id > 5", "DROP TABLE earlier")
        two.run_once(0)
        assert two.decoded_by(1) == 0
    versions = two.rows("t")
    assert len(versions) == ROWS
    assert sorted(row["id"] for row in versions if row["_valid_to"] is not None) == [1, 2, 3, 4, 5]
