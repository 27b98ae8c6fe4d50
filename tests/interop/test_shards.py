"""Tables with several inputs: shards of one or more servers, and `merge: partial`."""

import itertools
import random
import time
from collections import defaultdict

import pytest
from live import Job
from mysql import on
from support import TYPES, ordered, plain
from test_ddl import CONSTANTS, without_nulls
from test_migrations import SEEDS, OnMysql, OnPostgres

SHARDS = 16
UNION = {"from": "db.items_*", "columns": {"shard": "_source.table"}, "key": ["shard", "id"]}
TABLES = {
    "mirror": UNION | {"partition_by": ["part"]},
    "by_id": {"from": "db.items_*", "type": "copy_on_write"},
    "versions": UNION | {"history": True, "columns": UNION["columns"] | {"position": "_source.position"}},
    "marked": UNION | {"deletes": "mark"},
    "counted": {"sql": "SELECT shard, count(*) AS n FROM mirror GROUP BY shard"},
    "clock": {"from": "db.clock"},
}


class Shards:
    """Changes the rows of all shards at random, alters them one at a time, and notes each version of each row."""

    def __init__(self, server, session, seed):
        self.server, self.session, self.rng = server, session, random.Random(seed)
        self.numbers, self.versions = itertools.count(1), defaultdict(list)
        # Each shard's rows by key, and its columns with their types.
        self.rows, self.columns = {}, {}
        self.run("CREATE TABLE clock (tick int PRIMARY KEY)")
        for _ in range(SHARDS - 2):
            self.create({"old": "bigint", "spare": "date"})

    def run(self, statement):
        return self.server.run(self.session, statement)

    def create(self, columns):
        shard = f"items_{len(self.rows)}"
        listed = "".join(f", {name} {type}" for name, type in columns.items())
        self.run(f"CREATE TABLE {shard} (id int PRIMARY KEY, part int NOT NULL, v int{listed})")
        self.rows[shard], self.columns[shard] = {}, dict(columns)
        self.insert(shard)

    def read(self, shard):
        self.rows[shard] = {row["id"]: plain(row) | {"shard": shard} for row in self.run(f"SELECT * FROM {shard}")}

    def change(self, shard, statement):
        before = self.rows[shard]
        self.run(statement)
        self.read(shard)
        for key, row in self.rows[shard].items():
            if before.get(key) != row:
                self.versions[key].append(dict(row))

    def insert(self, shard):
        row = {"id": str(next(self.numbers)), "part": str(self.rng.randint(1, 2))}
        row |= {name: CONSTANTS[type] for name, type in self.columns[shard].items()}
        self.change(shard, f"INSERT INTO {shard} ({', '.join(row)}) VALUES ({', '.join(row.values())})")

    def update(self, shard):
        self.change(shard, f"UPDATE {shard} SET v = {next(self.numbers)}, part = 3 - part")

    def delete(self, shard):
        self.change(shard, f"DELETE FROM {shard} WHERE id % 2 = {self.rng.randrange(2)}")

    def versions_of(self, shard):
        return [row for row in itertools.chain(*self.versions.values()) if row["shard"] == shard]

    def add(self, shard):
        self.run(f"ALTER TABLE {shard} ADD added smallint DEFAULT -7")
        self.columns[shard]["added"] = "smallint"
        for version in self.versions_of(shard):
            version["added"] = -7

    def rename(self, shard):
        self.run(f"ALTER TABLE {shard} RENAME COLUMN old TO new")
        self.columns[shard]["new"] = self.columns[shard].pop("old")
        for version in self.versions_of(shard):
            version["new"] = version.pop("old")

    def drop(self, shard):
        self.run(f"ALTER TABLE {shard} DROP COLUMN spare")
        del self.columns[shard]["spare"]

    def assert_kept_by(self, job):
        def stored(table, *names):
            return [without_nulls(row, "_input", *names) for row in job.rows(table)]

        present = [without_nulls(row) for rows in self.rows.values() for row in rows.values()]
        assert ordered(stored("mirror")) == ordered(present)
        assert ordered(stored("by_id")) == ordered(without_nulls(row, "shard") for row in present)
        assert job.rows("counted") == ordered({"shard": one, "n": len(rows)} for one, rows in self.rows.items() if rows)
        versions = defaultdict(list)
        for row in sorted(stored("versions", "_valid_from", "_valid_to"), key=lambda row: row["position"]):
            versions[row["id"]].append(without_nulls(row, "position"))
        assert versions == {key: list(map(without_nulls, rows)) for key, rows in self.versions.items()}
        live = {row["id"] for row in present}
        last = [without_nulls(rows[-1]) | {"_deleted": key not in live} for key, rows in self.versions.items()]
        assert ordered(stored("marked")) == ordered(last)


def follow_shards(server, folder, seed):
    with server.connect() as session, Job(folder, server.source, TABLES, checkpoint={"interval": "500ms"}) as job:
        shards = Shards(server, session, seed)
        rng = shards.rng
        job.once()
        for period, ddl in enumerate([shards.add, shards.rename, shards.drop]):
            is_running, said = rng.random() < 0.7, ""
            if is_running:
                job.start(f"--workers={rng.randint(1, 2)}")
            known = list(shards.rows)
            for altered in rng.sample(known, len(known) if ddl != shards.drop else 5):
                for _ in range(3):
                    rng.choice([shards.insert, shards.update] * 2 + [shards.delete])(rng.choice(known))
                ddl(altered)
                shards.read(altered)
                time.sleep(rng.choice([0, 0, 0.3]) * is_running)
                if is_running and rng.random() < 0.1:
                    job.kill()
                    job.start()
            if period < 2:
                shards.create(shards.columns["items_0"])
            shards.run(f"INSERT INTO clock VALUES ({period})")
            if is_running:
                job.wait_for(lambda period=period: {"tick": period} in job.rows("clock"))
                job.kill()
                said = job.log()
                (folder / "log").unlink()
            said += job.once()
            assert not [shard for shard in known if f".{shard} as of" in said], said
            shards.assert_kept_by(job)
        assert "old" not in job.rows("mirror")[0] and "old" not in job.rows("versions")[0]
        job.command("verify", "--table=versions")


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_postgres_shards_are_altered_one_at_a_time(db, tmp_path, seed):
    follow_shards(OnPostgres(db), tmp_path, seed)


@on("mysql")
@pytest.mark.parametrize("seed", SEEDS[1::2])
def test_mysql_shards_are_altered_one_at_a_time(mysql, tmp_path, seed):
    follow_shards(OnMysql(mysql), tmp_path, seed)


def test_a_truncate_or_a_load_touches_only_its_own_shard_on_whichever_server(db, mysql, tmp_path):
    for run, shard in [(db.sql, "t_1"), (db.sql, "t_2"), (mysql.run, "t_3")]:
        run(f"CREATE TABLE {shard} (id int PRIMARY KEY, v text)", f"INSERT INTO {shard} VALUES (1, 'a'), (2, 'b')")
    tables = {"t": {"from": ["db.t_*", "other.t_*"], "key": ["_input", "id"]}}
    with Job(tmp_path, OnPostgres(db).source, tables) as job:
        job.pipeline["sources"]["other"] = OnMysql(mysql).source

        def rows():
            return sorted((row["_input"][-1], row["id"], row["v"]) for row in job.rows("t") or [])

        job.start().wait_for(lambda: len(rows()) == 6)
        db.sql("TRUNCATE t_1; INSERT INTO t_1 VALUES (2, 'again')")
        mysql.run("TRUNCATE t_3", "INSERT INTO t_3 VALUES (5, 'new')")
        expected = [("1", 2, "again"), ("2", 1, "a"), ("2", 2, "b"), ("3", 5, "new")]
        job.wait_for(lambda: rows() == expected)
        job.stop()
        assert job.log().count("loading public.t_2") == 1
        job.command("verify")
        db.sql("DROP TABLE t_2")
        job.once()
        assert rows() == expected


@pytest.mark.parametrize("table_type", TYPES)
def test_other_engines_read_partial_rows(db, job, spark, hudi_rs, table_type):
    db.sql("CREATE TABLE users (id int PRIMARY KEY, name text, story text)")
    db.sql("ALTER TABLE users ALTER story SET STORAGE EXTERNAL", "CREATE TABLE scores (id int PRIMARY KEY, score int)")
    db.sql("INSERT INTO users SELECT n, 'u' || n, repeat(n::text, 9000) FROM generate_series(1, 4) n")
    db.sql("INSERT INTO scores SELECT n, n FROM generate_series(3, 6) n")
    job.tables.clear()
    job.tables["wide"] = {"from": ["db.users", "db.scores"], "merge": "partial", "type": table_type}
    for statements in [
        "SELECT 1",
        "UPDATE users SET name = NULL WHERE id = 3; UPDATE scores SET score = 0; DELETE FROM users WHERE id IN (1, 4)",
        "ALTER TABLE scores ADD level int DEFAULT 1; UPDATE users SET id = 5 WHERE id = 2",
        "TRUNCATE scores; INSERT INTO scores VALUES (3, 30, 3), (9, 90, 9)",
    ]:
        db.sql(statements)
        job.once()
        expected = ordered(db.rows("users FULL JOIN scores USING (id)"))
        for rows in [job.rows("wide"), hudi_rs.read(job.table("wide")), spark.read(job.table("wide"))]:
            assert ordered({name: row[name] for name in expected[0]} for row in rows) == expected
    job.command("verify")
