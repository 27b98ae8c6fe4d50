"""DDL, and the other things that a binary log can hold beside plain rows."""

import pytest
from live import needs_newest
from mysql import on, on_all, on_both

TABLE = "(id int PRIMARY KEY, n smallint, note varchar(5), state enum('a', 'b'))"
# For each table, the DDL that it gets.
IN_PLACE = {
    "added": "ALTER TABLE added ADD extra text CHARSET latin1 AFTER id, ADD (j json, e enum('é'))",
    "widened": "ALTER TABLE widened MODIFY id bigint NOT NULL, MODIFY n int, CHANGE note note varchar(300)",
    "labelled": "ALTER TABLE labelled MODIFY state enum('a', 'b', 'c') DEFAULT 'c'",
    "moved": "ALTER TABLE moved MODIFY n smallint AFTER state",
    "indexed": "CREATE INDEX i ON indexed (n); /* why */ ALTER TABLE indexed DROP INDEX i, COMMENT 'DROP n'",
    "rebuilt": "OPTIMIZE TABLE rebuilt; ALTER TABLE rebuilt PARTITION BY HASH (id) PARTITIONS 2",
    "emptied": "TRUNCATE emptied",
    "defaulted": "ALTER TABLE defaulted ADD extra int DEFAULT 11",
    "dropped": "ALTER TABLE dropped DROP n, ADD n smallint AFTER id",
    "reordered": "ALTER TABLE reordered MODIFY state enum('b', 'a')",
}
RELOADED = {
    "computed": "ALTER TABLE computed ADD extra int DEFAULT (id + 1)",
    "renamed": "ALTER TABLE renamed CHANGE n id int NOT NULL, CHANGE id n int, DROP PRIMARY KEY, ADD PRIMARY KEY (id)",
    "retyped": "ALTER TABLE retyped MODIFY n varchar(10)",
    "narrowed": "SET sql_mode = ''; ALTER TABLE narrowed MODIFY note varchar(2); ALTER TABLE narrowed MODIFY note text",
    "swapped": f"CREATE TABLE _new {TABLE}; RENAME TABLE swapped TO _old, _new TO swapped",
    "recreated": f"DROP TABLE recreated; CREATE TABLE recreated {TABLE}",
    "cut": """ALTER TABLE cut PARTITION BY RANGE (id)
              (PARTITION p VALUES LESS THAN (2), PARTITION q VALUES LESS THAN (9));
              ALTER TABLE cut DROP PARTITION p""",
    "exchanged": f"""CREATE TABLE _parts {TABLE} PARTITION BY HASH (id) PARTITIONS 1;
                     ALTER TABLE _parts EXCHANGE PARTITION p0 WITH TABLE exchanged""",
}  # fmt: skip


def insert(table, key):
    return f"INSERT INTO `{table}` (id, n, note, state) VALUES ({key}, {-key}, 'no{key}', 'b')"


def loaded(said, names):
    return {name for name in names if f".{name} as of" in said}


@on_both
@pytest.mark.parametrize("is_running", [True, False])
def test_each_kind_of_ddl_is_followed_or_reloads_its_table(mysql, is_running):
    changes = IN_PLACE | RELOADED
    for table in changes:
        mysql.run(f"CREATE TABLE {table} {TABLE}", insert(table, 1))
    with mysql.job(exclude=["_*"]) as job:
        job.once()
        if is_running:
            job.start()
        for table, ddl in changes.items():
            mysql.run(insert(table, 2), *ddl.split(";"), insert(table, 3))
        mysql.run(
            "UPDATE added SET extra = 'café', j = '[1]', e = 'é' WHERE id = 2",
            "INSERT INTO widened VALUES (1 << 40, 70000, REPEAT('x', 300), 'a')",
            "INSERT INTO labelled (id) VALUES (4)",
            "CREATE TABLE later AS SELECT * FROM moved",
            insert("later", 4),
        )
        if is_running:
            for table in [*changes, "later"]:
                job.wait_for_rows(table, mysql.rows(table))
            job.stop()
        said = job.log() if is_running else job.once()
    for table in [*changes, "later"]:
        assert job.rows(table) == mysql.rows(table), table
    assert loaded(said, changes) == set(RELOADED), said

    mysql.run(*(insert(table, 5) for table in changes))
    assert "loading" not in job.once()
    for table in changes:
        assert job.rows(table) == mysql.rows(table), table


def started(mysql, columns="(id int PRIMARY KEY, doc json)"):
    """A job that has loaded the tables `t` and `other`."""
    mysql.run(
        f"CREATE TABLE t {columns}", "CREATE TABLE other LIKE t", """INSERT INTO t VALUES (1, '{"a": "long text"}')"""
    )
    job = mysql.job()
    job.once()
    return job


def catch_up(job, mysql, reloaded):
    said = job.once()
    assert (job.rows("t"), job.rows("other")) == (mysql.rows("t"), mysql.rows("other"))
    assert loaded(said, ["t", "other"]) == set(reloaded), said
    return said


@on_all
def test_compressed_events_are_read(mysql):
    job = started(mysql)
    setting = "GLOBAL log_bin_compress" if mysql.is_mariadb else "binlog_transaction_compression"
    mysql.run(f"SET {setting} = ON")
    try:
        mysql.fill("other", 2000, "n, JSON_ARRAY(REPEAT('x', 300))")
        mysql.run("BEGIN", "UPDATE other SET id = -id WHERE id < 9", "DELETE FROM other WHERE id > 99", "COMMIT")
        catch_up(job, mysql, [])
        mysql.run(f"ALTER TABLE t ADD n int COMMENT '{'x' * 400}'", "UPDATE t SET n = 1")
    finally:
        mysql.run(f"SET {setting} = OFF")
    catch_up(job, mysql, [])


@on_both
def test_a_log_without_checksums_is_read(mysql):
    job = started(mysql)
    mysql.run("SET GLOBAL binlog_checksum = NONE", "INSERT INTO t VALUES (2, NULL)")
    try:
        catch_up(job, mysql, [])
        mysql.run("INSERT INTO t VALUES (3, NULL)")
        catch_up(job, mysql, [])
        mysql.run("INSERT INTO t VALUES (4, NULL)")
    finally:
        mysql.run("SET GLOBAL binlog_checksum = CRC32", "INSERT INTO t VALUES (5, NULL)")
    catch_up(job, mysql, [])


@needs_newest
def test_tagged_gtids_and_functional_indexes_change_nothing(mysql):
    job = started(mysql)
    mysql.run("CREATE INDEX i ON t ((id + 1))", "SET gtid_next = 'AUTOMATIC:night'")
    for key in (2, 3):
        mysql.run(f"INSERT INTO t VALUES ({key}, NULL)")
        catch_up(job, mysql, [])


def test_a_partial_json_update_reloads_its_table(mysql):
    job = started(mysql)
    mysql.run("SET binlog_row_value_options = PARTIAL_JSON", "UPDATE t SET doc = JSON_SET(doc, '$.a', 'b')")
    assert "binlog_row_value_options" in catch_up(job, mysql, ["t"])


@on_both
def test_what_a_session_logs_in_another_format_reloads_what_it_may_touch(mysql):
    job = started(mysql)
    mysql.run("SET binlog_row_image = MINIMAL", "UPDATE t SET id = 2")
    assert "binlog_row_image" in catch_up(job, mysql, ["t"])
    mysql.run("CREATE VIEW v AS SELECT * FROM t", "SET binlog_format = STATEMENT", "UPDATE v SET id = 3")
    assert "binlog_format" in catch_up(job, mysql, ["t", "other"])


@on_both
def test_ddl_that_is_kept_out_of_the_log_is_noticed(mysql):
    job = started(mysql)
    mysql.run("SET sql_log_bin = 0", "ALTER TABLE t ADD n int DEFAULT 11 FIRST", "SET sql_log_bin = 1")
    mysql.run("INSERT INTO t (id) VALUES (2)")
    catch_up(job, mysql, ["t"])


@on_both
def test_xa_transactions_count_when_they_commit(mysql):
    job, second = started(mysql), mysql.connect()

    def prepare(name, key, session=None):
        steps = [f"XA START '{name}'", f"INSERT INTO t VALUES ({key}, NULL)", f"XA END '{name}'"]
        mysql.run(*steps, f"XA PREPARE '{name}'", session=session)

    prepare("kept", 2, second)
    prepare("undone", 3)
    mysql.run("XA ROLLBACK 'undone'", "XA START 'one'", "DELETE FROM t WHERE id = 1", "XA END 'one'")
    mysql.run("XA COMMIT 'one' ONE PHASE")
    mysql.run("XA COMMIT 'kept'", session=second)
    catch_up(job, mysql, [])

    prepare("late", 4, second)
    catch_up(job, mysql, [])
    mysql.run("XA COMMIT 'late'", session=second)
    catch_up(job, mysql, ["t", "other"])


@on("mysql-files", "mariadb")
def test_rows_that_a_savepoint_took_back_do_not_stay(mysql):
    mysql.run("CREATE TABLE test.lasting (n int) ENGINE = MyISAM")
    job = started(mysql)
    steps = ["BEGIN", "UPDATE t SET id = id + 1", "SAVEPOINT s", "INSERT INTO t VALUES (9, NULL)"]
    mysql.run(*steps, "ROLLBACK TO s", "COMMIT")
    catch_up(job, mysql, [])
    # MariaDB logs such rows if something else in the transaction cannot be taken back.
    mysql.run(*steps, "INSERT INTO test.lasting VALUES (1)", "ROLLBACK TO s", "COMMIT")
    catch_up(job, mysql, ["t"] if mysql.is_mariadb else [])


@on_both
def test_odd_names_are_quoted_and_read_in_the_client_s_character_set(mysql):
    mysql.run("CREATE TABLE `é'``x` (`a``b` int PRIMARY KEY)", "INSERT INTO `é'``x` VALUES (1)")
    job = mysql.job({"t": {"from": "db.é'`x"}})
    job.once()
    statements = ["SET sql_mode = 'ANSI_QUOTES'", """TRUNCATE "é'`x" """, """ALTER TABLE "é'`x" ADD "ü" int"""]
    mysql.run(*statements, "INSERT INTO `é'``x` VALUES (2, 3)", session=mysql.connect(charset="latin1"))
    assert "loading" not in job.once()
    assert job.rows("t") == [{"a_b": 2, "u00fc": 3}]


@on("mariadb")
def test_ddl_finds_its_table_in_any_case_where_the_server_does(mysql):
    job = started(mysql)
    mysql.run(f"TRUNCATE {mysql.name.upper()}.T", "INSERT INTO OTHER VALUES (2, NULL)")
    catch_up(job, mysql, [])


def test_a_second_table_of_one_source_table_misses_nothing_while_the_first_is_stale(mysql):
    mysql.run(f"CREATE TABLE t {TABLE}", insert("t", 1))
    job = mysql.job({"early": {"from": "db.t"}})
    job.once()
    mysql.run("ALTER TABLE t DROP n, ADD n smallint DEFAULT (id + 1) AFTER id")
    job.tables["late"] = {"from": "db.t"}
    with job.start():
        for key in (2, 3):
            mysql.run(insert("t", key))
            job.wait_for(lambda: job.rows("early") == job.rows("late") == mysql.rows("t"))


def test_a_float_that_becomes_a_double_shows_all_its_bits(mysql):
    mysql.run("CREATE TABLE t (id int PRIMARY KEY, f float)", "INSERT INTO t VALUES (1, 0.1)")
    job = mysql.job()
    job.once()
    mysql.run("ALTER TABLE t MODIFY f double")
    job.once()
    assert job.rows("t") == mysql.rows("t") == [{"id": 1, "f": "0.10000000149011612"}]
