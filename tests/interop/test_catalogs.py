"""Tables in the Hive Metastore, Glue and a REST catalog, and the engines that find them there."""

import contextlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, time
from decimal import Decimal
from urllib.parse import parse_qs, unquote

import pytest
from catalogs import Glue, Trino
from live import Job, Server
from relay import Relay, Request
from support import TYPES, Pipeline, Reader, lakerace, ordered, plain, read
from test_large_files import SCHEMA, load_fixed_widths
from test_values import COLUMNS, typed_rows
from views import View

NUMBERS = itertools.count()
ROWS = {"id": "int", "p": "string", "v": "string"}
TYPED = {"id": "int", "o": "string"} | {name: kind for name, (kind, _) in COLUMNS.items()}
# Trino's catalog for each of ours.
ICEBERG = {"hive": "iceberg", "glue": "glue_iceberg", "rest": "rest"}
HUDI = {"hive": "hudi", "glue": "glue_hudi"}
ODD_VALUES = ["a b/c", "ü=%+", "plain"]


@pytest.fixture(scope="module")
def catalogs():
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        starts = {"hive": lambda: Server("metastore"), "glue": Glue, "rest": lambda: Server("rest")}
        starting = {kind: pool.submit(lambda own=own: stack.enter_context(own())) for kind, own in starts.items()}
        yield {kind: server.result() for kind, server in starting.items()}


@pytest.fixture(scope="module")
def trino(catalogs, s3_server):
    with Trino(*catalogs.values(), s3_server) as server:
        yield server


@pytest.fixture(scope="module")
def hive_spark(catalogs):
    with contextlib.closing(Reader("spark", "--metastore", catalogs["hive"].facts["url"])) as reader:
        yield reader


class Lake:
    """Makes the pipelines of one test, which have a database of their own."""

    def __init__(self, folder, catalogs, s3):
        self.folder, self.catalogs, self.s3, self.database = folder, catalogs, s3, f"lake_{next(NUMBERS)}"

    def target(self, table_format, kind, **more):
        own = {"format": table_format, "catalog": kind, "uri": self.catalogs[kind].facts["url"], "interval": "50ms"}
        return own | {"database": self.database} | ({"region": "us-east-1"} if kind == "glue" else {}) | more

    def pipeline(self, targets, schema=ROWS, is_on_s3=False, **table):
        folder = self.folder / str(next(NUMBERS))
        folder.mkdir()
        pipeline = Pipeline(folder, schema, **table)
        pipeline.top |= {"publish": targets, "storage": self.s3.options}
        if is_on_s3:
            pipeline.top["warehouse"] = self.s3.url
        return pipeline


@pytest.fixture
def lake(tmp_path, catalogs, s3):
    return Lake(tmp_path, catalogs, s3)


def validate(pipeline, status=0):
    return lakerace("validate", pipeline.write(), "--connect", status=status).stderr


def trino_literal(value, kind):
    match value:
        case bytes():
            return f"from_hex('{value.hex()}')"
        case time():
            return str(plain(value))
        case datetime():
            return f"TIMESTAMP '{value}'"
        case date() | Decimal():
            return f"{'DATE' if kind == 'date' else 'DECIMAL'} '{value}'"
        case float():
            return f"CAST('{json.dumps(value)}' AS {'real' if kind == 'float' else 'double'})"
        case str():
            return f"'{value}'"
    return json.dumps(value)


def assert_has_typed_rows(trino, table, rows):
    """Each filter is a scan of its own, into which Trino pushes it."""
    for name, (kind, _) in COLUMNS.items():
        values = {row["id"]: row[name] for row in rows if row[name] is not None}
        wanted = {f"{name} IS NULL": {row["id"] for row in rows} - set(values)}
        for value in values.values():
            if isinstance(value, list | dict):
                continue
            literal = trino_literal(value, kind)
            if value != value:
                wanted[f"is_nan({name})"] = {key for key, own in values.items() if own != own}
                continue
            wanted[f"{name} = {literal}"] = {key for key, own in values.items() if own == value}
            wanted[f"{name} > {literal}"] = {key for key, own in values.items() if own > value}
        scans = (f"SELECT {at}, id FROM {table} WHERE {condition}" for at, condition in enumerate(wanted))
        found = trino.sql(" UNION ALL ".join(scans))
        assert {own: {key for at, key in found if at == place} for place, own in enumerate(wanted)} == wanted, table
    assert trino.sql(f"SELECT numbers, pairs, point, nested FROM {table} ORDER BY id") == [
        [[], {}, [None, None], []],
        [None, None, None, None],
        [[1, None, 3], {"a": 1, "b": None}, [1.0, "2.0"], [[["a"], {"k": "2026-01-01"}], None]],
    ]


def test_trino_reads_and_filters_every_type_of_a_view_with_logs(lake, trino):
    pipeline = lake.pipeline([lake.target("iceberg", "hive")], TYPED, partition_by=["id"])
    pipeline.run(*typed_rows(0, 0))
    pipeline.run(*typed_rows(0, 1))
    assert_has_typed_rows(trino, f"iceberg.{lake.database}.t", typed_rows(1, 1))


def test_trino_reads_pages_of_values_of_one_width_with_its_own_zstandard(lake, trino):
    pipeline = lake.pipeline([lake.target("iceberg", "hive")], SCHEMA, index={"buckets": 1})
    _, rows = load_fixed_widths(pipeline)
    found = trino.sql(f"SELECT id, digest, late, price FROM iceberg.{lake.database}.t ORDER BY id")
    assert [[*texts, Decimal(price)] for *texts, price in found] == [
        [row[name] for name in ("id", "digest", "late", "price")] for row in rows
    ]


@pytest.mark.parametrize("kind", ICEBERG)
def test_trino_follows_a_view_and_cannot_harm_its_table(lake, trino, kind):
    pipeline = lake.pipeline([lake.target("iceberg", kind, snapshots=3)], partition_by=["p"])
    table, rows = f"{ICEBERG[kind]}.{lake.database}.t", {}

    def change(*records):
        pipeline.run(*records)
        rows.update({record["id"]: record for record in records})
        check()

    def check():
        expected = [[row.get(name) for name in pipeline.schema] for _, row in sorted(rows.items()) if "gone" not in row]
        assert trino.sql(f"SELECT * FROM {table} ORDER BY id") == expected
        assert trino.sql(f"SELECT id FROM {table} WHERE p = 'a b/c'") == [r[:1] for r in expected if r[1] == "a b/c"]

    change(*({"id": key, "p": value, "v": "first"} for key, value in enumerate([*ODD_VALUES, None, None])))
    change({"id": 0, "p": "plain", "v": "moved"}, {"id": 2, "p": "a b/c"}, {"id": 3, "gone": True})
    pipeline.schema = ROWS | {"id": "bigint", "more": "int"}
    change({"id": 4, "v": "wider", "more": 1})
    lakerace("compact", pipeline.table)
    change({"id": 1, "gone": True})
    assert trino.sql(f'SELECT count(*) <= 3 FROM {ICEBERG[kind]}.{lake.database}."t$snapshots"') == [[True]]

    def hudi_files():
        return {path for path in pipeline.table.rglob("*") if ".hoodie/iceberg" not in str(path)}

    files, stored = hudi_files(), read(pipeline.table)
    trino.sql(f"ALTER TABLE {table} EXECUTE remove_orphan_files(retention_threshold => '0s')")
    check()
    trino.sql(f"DROP TABLE {table}")
    assert hudi_files() == files and read(pipeline.table) == stored
    change()
    View(pipeline.table).assert_holds(stored)


@pytest.mark.parametrize("kind", ICEBERG)
def test_a_snapshot_that_trino_has_added_is_noticed_and_kept(lake, trino, kind):
    pipeline, table = lake.pipeline([lake.target("iceberg", kind)]), f"{ICEBERG[kind]}.{lake.database}.t"
    pipeline.run({"id": 1})
    trino.sql(f"INSERT INTO {table} VALUES (9, 'a', 'foreign')")
    assert f"another engine has written to {lake.database}.t" in pipeline.run({"id": 2}, status=1).stderr
    assert trino.sql(f"SELECT id FROM {table} ORDER BY id") == [[1], [9]] and len(read(pipeline.table)) == 2
    trino.sql(f"DROP TABLE {table}")
    pipeline.run()
    assert trino.sql(f"SELECT id FROM {table} ORDER BY id") == [[1], [2]]


@pytest.mark.parametrize("kind", HUDI)
def test_trino_reads_a_hudi_table_through_new_columns_and_null_partitions(lake, trino, kind):
    schema = {"id": "int", "at": "timestamp(6)", "day": "date", "p": "string"}
    layout = {"type": "copy_on_write", "partition_by": ["day", "p"]}
    pipeline = lake.pipeline([lake.target("hudi", kind)], schema, is_on_s3=True, **layout)
    table = f"{HUDI[kind]}.{lake.database}.t"
    rows = [[key, "2026-01-02 03:04:05.000006000", "2026-01-02", value] for key, value in enumerate(ODD_VALUES)]
    for more in [rows[:1], rows[1:]]:
        pipeline.run(*(dict(zip(schema, row, strict=True)) for row in more))
    assert trino.sql(f"SELECT id, at, day, p FROM {table} ORDER BY id") == rows
    assert trino.sql(f"SELECT id FROM {table} WHERE p = 'a b/c' AND day = DATE '2026-01-02'") == [[0]]

    pipeline.schema = schema | {"id": "bigint", "more": "string"}
    pipeline.run({"id": 2**40, "day": "2026-01-02", "p": "plain", "more": "new"})
    assert trino.sql(f"SELECT id, more FROM {table} ORDER BY id") == [[0, None], [1, None], [2, None], [2**40, "new"]]

    pipeline.run({"id": 4})
    assert trino.sql(f"SELECT id, day, p FROM {table} WHERE id < 9 ORDER BY id") == [
        *([key, day, value] for key, _, day, value in rows),
        [4, None, None],
    ]
    assert trino.sql(f"SELECT id FROM {table} WHERE day IS NULL AND p IS NULL") == [[4]]


def leaves(value, place=""):
    if isinstance(value, str) and value.startswith('{"'):
        value = json.loads(value)
    if not isinstance(value, dict | list):
        return {place: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, part in parts for at, leaf in leaves(part, f"{place}/{key}").items()}


def entry_of(spark, folder, database, name):
    """A table and its partitions, without what the metastore itself fills in."""
    spark.ask(entry=[database, name], output=str(folder / "entry.json"))
    table, *partitions = json.loads((folder / "entry.json").read_text())
    entry = leaves({"table": table, "partitions": sorted(partitions, key=lambda partition: partition["values"])})
    filled_in = ("/dbName", "/createTime", "/owner", "/transient_lastDdlTime", "/numFiles", "/totalSize")
    return {place: value for place, value in entry.items() if not place.endswith(filled_in)}


@pytest.mark.parametrize("table_type", TYPES)
def test_entries_equal_those_of_hudi_s_own_tool_and_spark_finds_them(lake, hive_spark, tmp_path, table_type):
    schema = TYPED | {"MixedCase": "string", "n": "int"}
    pipeline = lake.pipeline([lake.target("hudi", "hive")], schema, type=table_type, partition_by=["MixedCase", "n"])
    for shift in (0, 1):
        pipeline.run(*(row | {"MixedCase": ODD_VALUES[row["id"]], "n": 7} for row in typed_rows(0, shift)))
    tool = {"--sync-mode": "hms", "--metastore-uris": lake.catalogs["hive"].facts["url"], "--table": "t"}
    tool |= {"--database": f"{lake.database}_tool", "--base-path": f"file://{pipeline.table}"}
    flags = ["--auto-create-database", "--spark-datasource", "--support-timestamp"]
    hive_spark.ask(hive_sync=[*itertools.chain(*tool.items()), "--partitioned-by", "MixedCase,n", *flags])
    for name in ["t", "t_rt", "t_ro"] if table_type == "merge_on_read" else ["t"]:
        ours, theirs = (entry_of(hive_spark, tmp_path, f"{lake.database}{end}", name) for end in ("", "_tool"))
        del theirs["/table/parameters/hudi_writer_version"]
        theirs |= {place: unquote(value) for place, value in theirs.items() if "/values/" in place}
        assert ours == theirs and ours["/partitions/2/values/0"] == "ü=%+"

        mode = ["--read-optimized"] if name == "t_ro" else []
        rows = hive_spark.rows(sql=f"SELECT {', '.join(schema)} FROM {lake.database}.{name}")
        assert rows == read(pipeline.table, *mode)
    pipeline.run({"id": 9})
    hive_spark.sql(f"REFRESH TABLE {lake.database}.t")
    found = hive_spark.rows(sql=f"SELECT id, n FROM {lake.database}.t WHERE n IS NULL OR id = 0")
    assert found == ordered([{"id": 0, "n": 7}, {"id": 9, "n": None}])


@pytest.mark.parametrize(("table_format", "kind"), [*(("iceberg", kind) for kind in ICEBERG), ("hudi", "hive")])
def test_the_entry_of_another_table_is_left_alone(lake, table_format, kind):
    ours, other = (lake.pipeline([lake.target(table_format, kind)]) for _ in range(2))
    assert "has no" in validate(other)
    other.run({"id": 1})
    validate(other)
    refusal = f"{lake.database}.t is the entry of another table, at file:"
    assert refusal in validate(ours, status=1)
    said = ours.run({"id": 2}, status=1).stderr
    assert refusal in said and str(other.table) in said and len(read(ours.table)) == 1
    other.run({"id": 3})


def test_requests_to_glue_keep_to_its_reference_and_follow_its_pages(lake):
    glue, actions, faults = lake.catalogs["glue"], [], []

    def handle(request):
        actions.append(action := request.headers["x-amz-target"].removeprefix("AWSGlue."))
        faults.extend(glue.faults_of(action, json.loads(request.body)))
        return request.deliver()

    def partitions():
        """They fill two pages."""
        first = glue.call("GetPartitions", DatabaseName=lake.database, TableName="t")
        second = glue.call("GetPartitions", DatabaseName=lake.database, TableName="t", NextToken=first["NextToken"])
        found = first["Partitions"] + second["Partitions"]
        return {own["Values"][0]: len(own["StorageDescriptor"]["Columns"]) for own in found}

    with Relay(glue.facts["url"]) as relay:
        relay.handle = handle
        own = {"uri": relay.endpoint, "catalog_id": "123456789012"}
        targets = [lake.target("hudi", "glue", **own), lake.target("iceberg", "glue", **own)]
        targets[1]["database"] += "_views"
        pipeline = lake.pipeline(targets, type="copy_on_write", partition_by=["p"])
        pipeline.run(*({"id": key, "p": str(key)} for key in range(130)))
        pipeline.schema = ROWS | {"more": "int"}
        pipeline.run({"id": 130, "p": "130"})
        assert partitions() == {str(key): 8 for key in range(131)}
        assert actions.count("BatchCreatePartition") == 3
        pipeline.run({"id": 131})
        assert len(partitions()) == 132
        validate(pipeline)
    assert faults == []
    assert {"BatchUpdatePartition", "BatchDeletePartition", "UpdateTable", "DeleteTable"} <= set(actions)


def test_a_missing_grant_in_glue_is_named(lake):
    def handle(request):
        denial = {"__type": "AccessDeniedException", "Message": "not authorized"}
        is_denied = request.headers["x-amz-target"].endswith("UpdateTable")
        return (400, [], json.dumps(denial).encode()) if is_denied else request.deliver()

    glue = lake.catalogs["glue"]
    glue.call("CreateDatabase", DatabaseInput={"Name": lake.database})
    with Relay(glue.facts["url"]) as relay:
        relay.handle = handle
        said = validate(lake.pipeline([lake.target("hudi", "glue", uri=relay.endpoint)]), status=1)
    assert "grant glue:UpdateTable" in said
    assert glue.call("GetTables", DatabaseName=lake.database)["TableList"] == []


def test_a_rest_catalog_takes_a_token_or_oauth2_and_no_secret_is_shown(lake):
    uses = {"fixed-secret": 99}

    def handle(request):
        """A token that it gives out expires after three requests."""
        if request.path == "/v1/oauth/tokens":
            form = {key: value for key, [value] in parse_qs(request.body.decode()).items()}
            client = {"client_id": "job", "client_secret": "a&secret", "scope": "PRINCIPAL_ROLE:ALL"}
            if form != client | {"grant_type": "client_credentials"}:
                return 401, [], json.dumps({"error": f"invalid_client {form}"}).encode()
            uses[token := f"secret-{len(uses)}"] = 3
            return 200, [], json.dumps({"access_token": token, "token_type": "bearer"}).encode()
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        uses[token] = uses.get(token, 0) - 1
        return request.deliver() if uses[token] >= 0 else (401, [], b"{}")

    oauth2 = {"credential": "job:a&secret", "scope": "PRINCIPAL_ROLE:ALL"}
    with Relay(lake.catalogs["rest"].facts["url"]) as relay:
        relay.handle = handle
        pipeline = lake.pipeline([])
        for login, status in [({}, 1), ({"token": "no-secret"}, 1), (oauth2 | {"credential": "job:no-secret"}, 1)]:
            pipeline.top["publish"] = [lake.target("iceberg", "rest", uri=relay.endpoint, **login)]
            said = validate(pipeline, status)
            assert "`credential`" in said and "secret" not in said
        for key, login in enumerate([oauth2, {"token": "fixed-secret"}]):
            pipeline.top["publish"] = [lake.target("iceberg", "rest", uri=relay.endpoint, **login)]
            assert "secret" not in pipeline.run({"id": key}).stderr + validate(pipeline)
    assert uses["fixed-secret"] < 99 and sum(token.startswith("secret-") for token in uses) >= 2


def test_a_catalog_that_hangs_or_fails_delays_only_publishing(lake, tmp_path, trino):
    source = {"type": "files", "path": "in", "format": "json", "schema": ROWS, "check_interval": "20ms"}
    may_answer, labels = threading.Event(), {"table": "t", "target": f"iceberg:rest:{lake.database}"}

    def add_row(key):
        with (tmp_path / "in").open("a") as file:
            print(json.dumps({"id": key}), file=file)
        job.wait_for(lambda: view.snapshots() and len(view.duckdb()) == key)

    def hang_and_fail(_):
        may_answer.wait(120)
        return 503, [], b""

    (tmp_path / "in").touch()
    with Relay(lake.catalogs["rest"].facts["url"]) as relay:
        targets = [lake.target("iceberg", "rest", uri=relay.endpoint)]
        job = Job(tmp_path, source, {"t": {"from": "db", "key": ["id"]}}, publish=targets)
        view = View(job.table("t"))
        with job.serve():
            add_row(1)
            job.wait_for(lambda: job.metric("publish_lag_seconds", **labels) == 0)
            relay.handle = hang_and_fail
            add_row(2)
            add_row(3)
            assert job.metric("publish_lag_seconds", **labels) > 0
            may_answer.set()
            job.wait_for(lambda: job.metric("publish_up", **labels) == 0)
            assert job.get("health")[0] == 200 and "t: it is not published to iceberg:rest" in job.log()
            relay.handle = Request.deliver
            job.wait_for(lambda: job.metric("publish_lag_seconds", **labels) == 0)
            assert job.metric("publish_up", **labels) == 1
    assert trino.sql(f"SELECT id FROM rest.{lake.database}.t ORDER BY id") == [[1], [2], [3]]
