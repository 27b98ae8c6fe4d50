"""The same pipelines and commands on S3, Azure and HDFS, also while requests go wrong."""

import collections
import gzip
import io
import json
import random
import signal
import threading
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from buckets import Bucket
from live import Job, Server
from relay import Request
from support import ROOT, lakerace, ordered, read

SHOP = ["ods_customers", "ods_orders", "dwd_orders", "dws_sales"]
EVENTS = ["--set=sources.shop.events=9000", "--set=checkpoint.max_records=1000"]
FILES = {
    "type": "files",
    "path": "in",
    "format": "json",
    "schema": {"id": "int", "p": "string"},
    "check_interval": "20ms",
}


def run_shop(folder, settings):
    (folder / "settings.yaml").write_text(json.dumps(settings))
    upkeep = ["--set=tables.ods_orders.compaction.delta_commits=2", "--set=tables.ods_orders.cleaning.retain_commits=2"]
    return lakerace(
        "run", ROOT / "pipelines/shop.yaml", "--once", "--config", folder / "settings.yaml", *EVENTS, *upkeep
    )


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The tables of the three-stage example, from a local folder."""
    folder = tmp_path_factory.mktemp("shop")
    run_shop(folder, {"warehouse": str(folder)})
    return {name: read(folder / name) for name in SHOP}


def spoiler(seed, spoiled):
    """Of every six requests, about one goes wrong."""
    rng = random.Random(seed)

    def handle(request):
        fault = rng.choice(["busy", "reset", "stall", "reply lost", "reply fails", "cut short"] + [None] * 30)
        fault = None if fault == "stall" and spoiled["stall"] >= 4 else fault
        spoiled[fault] += 1
        if fault == "busy":
            return 503, [], b""
        if fault == "reset":
            return None
        # Longer than the client waits, so this lands after its second try.
        time.sleep(3 if fault == "stall" else 0)
        status, headers, body = request.deliver()
        if fault == "reply fails":
            return 500, [], b""
        return (
            None
            if fault == "reply lost"
            else (status, headers, body[: len(body) // 2 if fault == "cut short" else None])
        )

    return handle


@pytest.mark.parametrize("is_spoiled", [False, True])
def test_the_three_stage_example_gives_the_same_tables_on_s3(tmp_path, s3, relay, shop, hudi_rs, is_spoiled):
    spoiled, settings = collections.Counter(), s3.settings(relay)
    if is_spoiled:
        relay.handle, settings["storage"]["timeout"] = spoiler(1, spoiled), "2s"
    run_shop(tmp_path, settings)
    assert not is_spoiled or (len(spoiled) == 7 and min(spoiled.values()) >= 3)
    for name in SHOP:
        s3.assert_holds(name, shop[name], hudi_rs)


def test_the_three_stage_example_gives_the_same_tables_on_azure(tmp_path, shop):
    with Server("azure") as server:
        azure = Bucket(server)
        run_shop(tmp_path, azure.settings())
        azure.command("compact", f"{azure.url}/dwd_orders")
        assert {name: azure.read(name) for name in SHOP} == shop

        # Azure would drop a final dot from the folder's name, though Azurite does not.
        (tmp_path / "in").write_text('{"id": 1, "p": "Acme Inc."}\n{"id": 2, "p": "Acme Inc"}\n')
        Job(tmp_path, FILES, {"t": {"from": "db", "key": ["id"], "partition_by": ["p"]}}, **azure.settings()).once()
        assert {row["partition"] for row in azure.output_of("files", f"{azure.url}/t")} == {
            "p=Acme Inc%2E",
            "p=Acme Inc",
        }
        assert azure.read("t", "--where=p = 'Acme Inc.'") == [{"id": 1, "p": "Acme Inc."}]


def test_hdfs_is_a_warehouse_and_a_source_beside_spark(tmp_path, hdfs, shop, spark):
    run_shop(tmp_path, hdfs.settings() | {"publish": [{"format": "iceberg"}]})
    for name in SHOP:
        assert hdfs.read(name) == spark.read(f"{hdfs.url}/{name}") == shop[name], name

    # Spark's files, one of which is sent and read in several steps.
    rows = "SELECT CAST(id AS int) AS id, concat(sha2(string(id), 512), sha2(string(-id), 512)) AS p FROM range(40000)"
    spark.sql(*(f"INSERT OVERWRITE DIRECTORY '{hdfs.url}/{kind}' USING {kind} {rows}" for kind in ("json", "parquet")))
    tables = {name: {"from": name, "key": ["id"], "path": f"{hdfs.url}/from_{name}"} for name in ("db", "parquet")}
    job = Job(tmp_path, FILES | {"path": f"{hdfs.url}/json"}, tables | {"copy": {"from": "hudi"}}, **hdfs.settings())
    job.pipeline["sources"]["parquet"] = {"type": "files", "path": f"{hdfs.url}/parquet/*.parquet", "format": "parquet"}
    job.pipeline["sources"]["hudi"] = {"type": "hudi", "path": f"{hdfs.url}/dws_sales"}
    job.once()
    assert "committed" not in job.once()
    assert hdfs.read("from_db") == spark.read(f"{hdfs.url}/from_parquet") == spark.rows(sql=rows)
    assert hdfs.read("copy") == shop["dws_sales"]


def test_a_user_who_may_not_write_to_hdfs_is_told_so(tmp_path, hdfs):
    (tmp_path / "in").write_text('{"id": 1}\n')
    job = Job(tmp_path, FILES, {"t": {"from": "db", "key": ["id"]}}, **hdfs.settings())
    job.environment = hdfs.environment | {"HADOOP_USER_NAME": "guest"}
    said = job.once(status=1)
    assert "Permission denied: user=guest" in said and "HADOOP_USER_NAME" in said


def test_a_large_file_goes_in_parts_and_comes_back_by_ranges_while_requests_go_wrong(tmp_path, s3, relay, hudi_rs):
    rng = random.Random(2)
    rows = [{"id": number, "blob": rng.randbytes(4000)} for number in range(5000)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in")
    table = {"from": "db", "key": ["id"], "type": "copy_on_write"}
    job = Job(
        tmp_path, {"type": "files", "path": "in", "format": "parquet"}, {"t": table}, **s3.settings(relay, workers=1)
    )
    job.pipeline["checkpoint"], job.pipeline["runtime"]["memory"] = {"interval": "1h"}, "16MiB"
    spoiled = set()

    def lose_each_first_reply(request):
        reply, step = request.deliver(), (request.method, request.target, request.headers.get("range"))
        is_first = ".parquet" in request.path and step not in spoiled
        spoiled.add(step)
        return None if is_first else reply

    relay.handle = lose_each_first_reply
    job.once()
    assert sum("partNumber=" in target for _, target, _ in spoiled) == 3
    assert not any(".temp/.lakerace" in path for _, path in relay.requests)
    s3.assert_holds("t", ordered(rows), hudi_rs)
    s3.environment["AWS_ENDPOINT"] = relay.endpoint
    assert s3.read("t") == ordered(rows)


def test_every_command_works_with_and_without_a_job(tmp_path, store):
    names = ["a b", "\u00e9?", "50%", "x/", None]
    rows, table = [{"id": at, "p": name} for at, name in enumerate(names)], f"{store.url}/t"
    (tmp_path / "in").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tables = {"t": {"from": "db", "key": ["id"], "partition_by": ["p"]}, "n": {"sql": "SELECT count(*) AS n FROM t"}}
    job = Job(tmp_path, FILES, tables, **store.settings(lease="2s"))
    job.command("validate", "--connect")
    job.once()
    folders = {row["partition"] for row in store.output_of("files", table)}
    assert folders == {"p=a b", "p=\u00e9%3F", "p=50%25", "p=x%2F", "p=__HIVE_DEFAULT_PARTITION__"}
    assert store.read("t") == ordered(rows)
    first = store.timeline("t")[0]["instant"]
    store.command("savepoint", table)
    with job.start():
        job.wait_for(lambda: "n: computed" in job.log())
        assert "another process is writing" in job.once(status=1)
        store.command("delete", table, "--where", "id < 2")
        job.wait_for(lambda: store.read("n") == [{"n": 3}])
        store.command("compact", table)
        assert "held by a job" in store.command("restore", table, "--to", first, status=1).stderr
        store.command("delete", f"{store.url}/n", "--where", "true")
        job.command("verify", status=1)
        job.command("verify", "--repair")
        job.stop()
    assert store.output_of("sql", "SELECT n, count(*) AS m FROM t, n GROUP BY n", "--warehouse", store.url) == [
        {"m": 3, "n": 3}
    ]
    assert [row["_op"] for row in store.read("t", "--since", first)] == ["delete"] * 2
    store.command("clean", table, "--retain-commits=1")
    store.command("restore", table, "--to", first)
    assert store.read("t") == ordered(rows)
    assert "not a Hudi table" in store.command("read", f"{store.url}/none", status=1).stderr


def test_state_is_looked_up_in_the_lake_when_no_folder_can_cache_it(tmp_path, store):
    def write(ids, text):
        with (tmp_path / "in").open("a") as file:
            file.writelines(json.dumps({"id": number, "p": f"{text}{number}"}) + "\n" for number in ids)

    joined = "SELECT a.id, b.p FROM t a JOIN t b ON a.id = b.id + 1"
    tables = {"t": {"from": "db", "key": ["id"]}, "q": {"sql": joined, "key": ["id"]}}
    job, changed = Job(tmp_path, FILES, tables, **store.settings()), range(0, 20_000, 500)
    write(range(20_000), "old")
    job.once("--set=runtime.memory=2MiB")
    write(changed, "new")
    said = job.once("--set=runtime.memory=1MiB", "--set=runtime.state_dir=in/cache", "--workers=3")
    assert "q: computed its query from a snapshot" in said and "no longer fits" not in said
    assert "read from the lake" in said and said.count("0 inserts, 40 updates, 0 deletes in 1 commits") == 2
    expected = [{"id": number + 1, "p": f"{'new' if number in changed else 'old'}{number}"} for number in range(19_999)]
    assert store.read("q") == ordered(expected)


def test_files_are_read_from_s3_once_each(tmp_path, s3):
    parquet = io.BytesIO()
    pq.write_table(pa.table({"id": [7]}), parquet)
    for name, content in {
        "in/a/1.jsonl": b'{"id": 1}\n',
        "in/a/2.jsonl.gz": gzip.compress(b'{"id": 2}\n'),
        "in/a/empty.jsonl": b"",
        "in/a/_SUCCESS": b"no record",
        "in/b.txt": b"no record",
        "one.parquet": parquet.getvalue(),
    }.items():
        s3.put(name, content)
    tables = {"t": {"from": "db", "operation": "insert"}, "one": {"from": "one", "key": ["id"]}}
    job = Job(tmp_path, FILES | {"path": f"{s3.url}/in/*/*.jsonl*"}, tables, storage=s3.options)
    job.pipeline["sources"]["one"] = {"type": "files", "path": f"{s3.url}/one.parquet", "format": "parquet"}
    job.once()
    with job.start():
        s3.put("in/a/1.jsonl", b'{"id": 1}\n{"id": 3}\n')
        s3.put("in/c/3.jsonl", b'{"id": 4}\n')
        job.wait_for_rows("t", [{"id": number, "p": None} for number in range(1, 5)])
        job.stop()
    assert job.rows("one") == [{"id": 7}]
    s3.put("in/c/3.jsonl", b'{"id": 5}\n')
    assert "3.jsonl was changed after it was read" in job.once(status=1)


def test_a_database_keeps_its_record_through_a_kill(db, job, store):
    db.sql("CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    job.pipeline |= store.settings(lease="1s")
    for number in (2, 3):
        job.start()
        db.sql(f"INSERT INTO t VALUES ({number})")
        job.wait_for(lambda: "t: committed" in job.log() and store.read("t") == db.rows("t"))
        job.kill()
    store.command("delete", f"{store.url}/t", "--where", "id = 1")
    job.command("verify", "--repair")
    assert store.read("t") == db.rows("t")


def test_commits_and_an_idle_job_list_nothing(tmp_path, s3, relay):
    (tmp_path / "in").write_text("")
    with Job(tmp_path, FILES, {"t": {"from": "db", "key": ["id"]}}, **s3.settings(relay)).start() as job:
        for number in range(1, 7):
            with (tmp_path / "in").open("a") as file:
                print(json.dumps({"id": 1, "p": str(number)}), file=file)
            job.wait_for(lambda number=number: job.log().count("committed") == number)
            if number == 1:
                relay.requests.clear()
        job.wait_for(lambda: any(path.endswith("requests.waiting") for _, path in relay.requests))
        assert {kind for kind, _ in relay.requests} == {"GET", "PUT"}


@pytest.mark.parametrize("ignored", ["if-none-match", "if-match"])
def test_a_store_without_conditional_puts_is_refused(tmp_path, s3, relay, ignored):
    def pretend(request):
        status, headers, body = request.deliver()
        return (
            (200, [("etag", '"any"')], b"") if status == 412 and ignored in request.headers else (status, headers, body)
        )

    relay.handle = pretend
    (tmp_path / "in").write_text('{"id": 1}\n')
    job = Job(tmp_path, FILES, {"t": {"from": "db", "key": ["id"]}}, **s3.settings(relay))
    assert "lacks conditional puts" in job.once(status=1)
    assert not any(path.endswith("hoodie.properties") and kind == "PUT" for kind, path in relay.requests)


def test_wrong_options_are_named_and_no_secret_is_shown(tmp_path, s3):
    (tmp_path / "in").write_text('{"id": 1}\n')
    for options, status, saying in [
        ({"aws_endpont": "x"}, 2, "did you mean `aws_endpoint`?"),
        ({"aws_secret_access_key": "very-secret"}, 1, "check the credentials"),
        ({"aws_allow_http": "false"}, 2, "aws_allow_http"),
    ]:
        job = Job(tmp_path, FILES, {"t": {"from": "db", "key": ["id"]}}, warehouse=s3.url, storage=s3.options | options)
        said = job.once(status=status)
        assert saying in said and "very-secret" not in said
    assert "no such bucket" in s3.command("read", "s3://none/t", status=1).stderr


def test_a_second_signal_ends_a_job_whose_last_commit_hangs(tmp_path, s3, relay, hudi_rs):
    (tmp_path / "in").write_text('{"id": 1, "p": "a"}\n')
    job = Job(tmp_path, FILES, {"t": {"from": "db", "key": ["id"]}}, **s3.settings(relay, lease="2s"))
    is_held, has_ended = threading.Event(), threading.Event()

    def hold_base_files(request):
        if request.method != "PUT" or not request.path.endswith(".parquet"):
            return request.deliver()
        is_held.set()
        has_ended.wait(120)
        return None

    relay.handle = hold_base_files
    with job.start():
        job.wait_for(is_held.is_set)
        job.process.send_signal(signal.SIGTERM)
        time.sleep(2)
        assert job.process.poll() is None
        job.process.send_signal(signal.SIGTERM)
        assert job.process.wait(10) == 1
    relay.handle = Request.deliver
    has_ended.set()
    job.once()
    s3.assert_holds("t", [{"id": 1, "p": "a"}], hudi_rs)


def test_a_restart_asks_for_no_partition_and_for_no_file_of_a_commit(tmp_path, s3, relay):
    tables = {"t": {"from": "db", "key": ["id"], "partition_by": ["p"]}}
    job = Job(tmp_path, FILES, tables, **s3.settings(relay, workers=2))
    for ids in (range(120), range(0, 120, 10)):
        with (tmp_path / "in").open("a") as file:
            file.writelines(json.dumps({"id": number, "p": f"p{number}"}) + "\n" for number in ids)
        job.once()
    relay.requests.clear()
    job.once()
    assert len(relay.requests) < 50, relay.requests
    # One base file tells how large a row is.
    assert len({target for _, target in relay.requests if "/t/p" in target}) == 1
