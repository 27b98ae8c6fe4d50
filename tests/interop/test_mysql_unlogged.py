"""Changes that the binary log does not show: cascades, DDL that alters values, and what settings keep out of it."""

import re

import pytest
from live import Server
from mysql import Database, on, on_all, on_both
from support import wait_for

READER = "SELECT, LOCK TABLES, REPLICATION SLAVE, REPLICATION CLIENT"


def catch_up(job, mysql, tables):
    """Returns the tables that were loaded."""
    said = job.once()
    for table in tables:
        assert job.rows(table) == mysql.rows(table), table
    return {table for table in tables if f".{table} as of" in said}


def child(name, parent, rules):
    return f"CREATE TABLE {name} (id int PRIMARY KEY, up int, FOREIGN KEY (up) REFERENCES {parent} {rules})"


@on_all
def test_children_follow_cascades_and_are_loaded_only_for_those(mysql):
    children = ["orders", "items", "notes", "codes", "tree", "plain"]
    mysql.run(
        """CREATE TABLE _users (name char(99), at datetime(3), price decimal(9,2), mood enum('a'), flags bit(9),
           doc json, born date, ratio float, id int PRIMARY KEY)""",
        child("orders", "_users (id)", "ON DELETE CASCADE ON UPDATE CASCADE"),
        "ALTER TABLE orders ADD UNIQUE (up)",
        child("items", "orders (id)", "ON DELETE CASCADE"),
        child("notes", "items (id)", "ON DELETE SET NULL"),
        child("codes", "orders (up)", "ON UPDATE CASCADE"),
        child("tree", "tree (id)", "ON DELETE CASCADE"),
        child("plain", "_users (id)", ""),
    )
    mysql.fill("_users", 5, "'a', NOW(), 1, 'a', 3, '[]', '2000-01-01', 0.5, n")
    mysql.run(
        *(f"INSERT INTO {table} VALUES (1, 1), (2, 2), (3, 3)" for table in ("orders", "items", "notes")),
        "INSERT INTO codes VALUES (1, 3)",
        "INSERT INTO tree VALUES (1, NULL), (2, 1), (3, 2), (4, NULL)",
    )
    job = mysql.job(url=mysql.user(READER), exclude=["_*"])
    job.once()
    is_logged = mysql.run("SHOW VARIABLES WHERE variable_name = 'innodb_native_foreign_keys' AND value = 'OFF'")
    for statements, loaded in [
        (["UPDATE _users SET name = 'other'", "INSERT INTO _users (id) VALUES (9)", "UPDATE tree SET up = up"], []),
        (["DELETE FROM _users WHERE id = 1", "DELETE FROM tree WHERE id = 1"], ["orders", "items", "notes", "tree"]),
        (["UPDATE _users SET id = 7 WHERE id = 3"], ["orders", "codes"]),
    ]:
        mysql.run(*statements)
        assert catch_up(job, mysql, children) == set([] if is_logged else loaded), statements


@on("mysql-files", "mariadb")
def test_a_cascade_is_followed_though_the_catalog_never_shows_it(mysql):
    mysql.run("CREATE TABLE _up (id int PRIMARY KEY, n int)", "CREATE TABLE t (id int PRIMARY KEY, up int)")
    mysql.run("INSERT INTO _up VALUES (1, 0), (2, 0)", "INSERT INTO t VALUES (1, 1), (2, 2)")
    job = mysql.job(exclude=["_*"])
    job.once()
    add = "ALTER TABLE t ADD CONSTRAINT f FOREIGN KEY (up) REFERENCES _up (id) ON DELETE CASCADE ON UPDATE CASCADE"
    mysql.run(add, "DELETE FROM _up WHERE id = 1", "ALTER TABLE t DROP FOREIGN KEY f")
    catch_up(job, mysql, ["t"])
    mysql.run(add)
    job.once()
    mysql.run("ALTER TABLE _up ADD first int FIRST", "UPDATE _up SET id = 3", "ALTER TABLE _up DROP first")
    catch_up(job, mysql, ["t"])
    with job.start():
        mysql.run("DELETE FROM _up")
        job.wait_for_rows("t", [])


@on("mariadb")
def test_a_child_that_keeps_versions_misses_none_after_a_cascade(mysql):
    mysql.run("CREATE TABLE up (id int PRIMARY KEY)", child("t", "up (id)", "ON DELETE SET NULL"))
    mysql.run("INSERT INTO up VALUES (1), (2), (3)", "INSERT INTO t VALUES (1, 1), (2, 1)")
    job = mysql.job({"t": {"from": "db.t", "operation": "insert"}})
    job.once()
    mysql.run("DELETE FROM up WHERE id = 1", "UPDATE t SET up = 2 WHERE id = 2", "UPDATE t SET up = 3 WHERE id = 2")
    job.once()
    assert {(row["id"], row["up"]) for row in job.rows("t")} == {(1, 1), (1, None), (2, 1), (2, 2), (2, 3)}


@on("mysql-files", "mariadb")
def test_validate_names_the_grant_on_a_parent_that_the_user_cannot_see(mysql):
    mysql.run("CREATE TABLE up (id int PRIMARY KEY)", child("t", "up (id)", "ON DELETE CASCADE"))
    mysql.run("INSERT INTO up VALUES (1)", "INSERT INTO t VALUES (1, 1)")
    job = mysql.job(url=mysql.user(READER.removeprefix("SELECT, ")), tables=["t"])
    mysql.run(f"GRANT SELECT ON t TO {mysql.name}@'%'")
    mysql.run(*re.findall(r"; (GRANT [^;]*);", job.command("validate", "--connect", status=1)))
    job.once()
    mysql.run("DELETE FROM up")
    catch_up(job, mysql, ["t"])


@on_both
def test_ddl_that_changes_values_is_not_taken_for_harmless(mysql):
    changes = {
        "unsigned_decimal": ("v decimal(5,0)", "-3", "MODIFY v decimal(5,0) UNSIGNED"),
        "unsigned_double": ("v double", "-3", "MODIFY v double ZEROFILL"),
        "generated": ("v time, g varchar(20) AS (CONCAT(v)) STORED", "'01:02:03'", "MODIFY v time(3)"),
        "collated": (
            "v varchar(5) COLLATE utf8mb4_bin, g int AS (v = 'A') STORED",
            "'a'",
            "MODIFY v varchar(5) COLLATE utf8mb4_general_ci",
        ),
        "defaulted": (
            "v int",
            "1",
            "ADD c int, ALTER c SET DEFAULT 5" if mysql.is_mariadb else "ADD c int DEFAULT (5)",
        ),
        "padded": ("v char(3)", "'a'", "MODIFY v varchar(5)"),
    }
    for table, (columns, value, _) in changes.items():
        mysql.run(f"CREATE TABLE `{table}` (id int PRIMARY KEY, {columns})")
        mysql.run(f"INSERT INTO `{table}` (id, v) VALUES (1, {value})")
    job = mysql.job()
    job.once()
    for table, (*_, clauses) in changes.items():
        mode = "PAD_CHAR_TO_FULL_LENGTH" if table == "padded" else ""
        mysql.run(f"SET sql_mode = '{mode}'", f"ALTER TABLE `{table}` {clauses}", "SET sql_mode = ''")
    said = job.once()
    assert [table for table in changes if f".{table} as of" not in said] == []
    job.command("verify")
    assert job.rows("unsigned_decimal") == mysql.rows("unsigned_decimal") and job.rows("defaulted")[0]["c"] == 5


@on_both
def test_a_column_keeps_its_name_in_the_lake(mysql):
    mysql.run("CREATE TABLE t (id int PRIMARY KEY, net_price int, Note text)", "INSERT INTO t VALUES (1, 100, 'a')")
    job = mysql.job()
    job.once()
    mysql.run("ALTER TABLE t ADD `net-price` int AFTER id", "INSERT INTO t VALUES (2, 7, 200, 'b')")
    job.once()
    first = {"id": 1, "net_price": 100, "net_price_": None, "Note": "a"}
    second = {"id": 2, "net_price": 200, "net_price_": 7, "Note": "b"}
    assert job.rows("t") == [first, second]
    mysql.run("ALTER TABLE t DROP net_price, CHANGE Note note text", "DELETE FROM t WHERE id = 1")
    job.once()
    assert job.rows("t") == [{"id": 2, "net_price_": 7, "Note": "b"}]
    job.command("verify")


@on("mysql")
def test_a_table_that_is_given_another_source_table_is_loaded_again(mysql):
    mysql.run("CREATE TABLE a (id int PRIMARY KEY)", "CREATE TABLE b LIKE a")
    mysql.run("INSERT INTO a VALUES (1)", "INSERT INTO b VALUES (2)")
    job = mysql.job({"t": {"from": "db.a"}})
    job.once()
    mysql.run("INSERT INTO b VALUES (3)")
    job.tables["t"]["from"] = "db.b"
    job.once()
    assert job.rows("t") == mysql.rows("b")


@on_both
def test_a_table_whose_rows_are_those_of_others_is_refused(mysql):
    mysql.run("CREATE TABLE part (id int PRIMARY KEY) ENGINE = MyISAM")
    mysql.run("CREATE TABLE whole (id int PRIMARY KEY) ENGINE = MERGE UNION = (part)")
    assert "whole: the log does not tell" in mysql.job().once(status=1)


@pytest.fixture(scope="module")
def filtered():
    """A MariaDB that logs only the database `shop`, and nothing that it applies as a replica."""
    with Server("mariadb", "--set", "server-id=2", "--set", "binlog-do-db=shop") as server:
        yield server


def test_ddl_that_a_filter_keeps_out_of_the_log_is_noticed(filtered, mysql_servers, tmp_path):
    mysql = Database(filtered, tmp_path, "shop")
    tables = ["emptied", "defaulted", "a-b"]
    for table in tables:
        mysql.run(f"CREATE TABLE `{table}` (id int PRIMARY KEY)", f"INSERT INTO `{table}` VALUES (1)")
    job = mysql.job(url=mysql.user(READER))
    mysql.run(*re.findall(r"; (GRANT PROCESS [^;]*);", job.command("validate", "--connect", status=1)))
    job.once()
    with mysql.connect("test") as elsewhere:
        mysql.run("TRUNCATE shop.emptied", "ALTER TABLE shop.defaulted ADD n int DEFAULT 5", session=elsewhere)
    mysql.run("INSERT INTO `a-b` VALUES (2)")
    assert catch_up(job, mysql, tables) == {"emptied", "defaulted"}
    mysql.run("DROP DATABASE shop", "DROP USER shop@'%'")


def test_a_replica_that_does_not_log_is_refused_or_loaded_again(filtered, mysql_servers, tmp_path):
    source, replica = Database(mysql_servers("mariadb"), tmp_path, "shop"), Database(filtered, tmp_path, "shop")
    for each in (source, replica):
        each.run("CREATE TABLE t (id int PRIMARY KEY)")
    job, at = replica.job(url=replica.user(f"{READER}, PROCESS")), source.address
    job.once()
    end = source.run("SHOW MASTER STATUS")[0]
    replica.run(
        f"""CHANGE MASTER TO MASTER_HOST='{at.hostname}', MASTER_PORT={at.port}, MASTER_USER='{at.username}',
            MASTER_PASSWORD='{at.password}', MASTER_LOG_FILE='{end["File"]}', MASTER_LOG_POS={end["Position"]}""",
        "START SLAVE",
    )
    source.run("INSERT INTO t VALUES (1)")
    wait_for(lambda: replica.rows("t"))
    assert "log_slave_updates" in job.once(status=1)
    replica.run("STOP SLAVE", "RESET SLAVE ALL")
    assert catch_up(job, replica, ["t"]) == {"t"}
    replica.run("DROP DATABASE shop", "DROP USER shop@'%'")
