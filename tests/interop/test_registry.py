"""Avro messages on a real broker, with their schemas in a real registry."""

import base64
import datetime
import decimal
import http.server
import io
import json
import random
import ssl
import threading
import urllib.request

import fastavro
import pytest
from clusters import Cluster
from live import Job, Server
from support import lakerace, load_starter, ordered, read
from topics import Broker

APPEND = {"t": {"from": "db", "operation": "insert"}}


@pytest.fixture(scope="module")
def broker():
    with Broker() as server:
        yield server


class Registry(Server):
    def register(self, subject, schema, references=()):
        body = json.dumps({"schema": json.dumps(schema), "references": references}).encode()
        kind = {"Content-Type": "application/vnd.schemaregistry.v1+json"}
        request = urllib.request.Request(f"{self.facts['url']}/subjects/{subject}/versions", body, kind)
        return json.load(urllib.request.urlopen(request))["id"]

    def writer(self, subject, schema):
        return framer(self.register(subject, schema), schema)


def framer(number, schema):
    def write(datum):
        out = io.BytesIO()
        fastavro.schemaless_writer(out, schema, datum)
        return b"\0" + number.to_bytes(4) + out.getvalue()

    return write


def record(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in fields.items()]}


@pytest.fixture(scope="module")
def registry():
    with Registry("registry") as server:
        yield server


def test_avro_whose_schema_evolves(broker, registry, tmp_path):
    topic, price = broker.create(), {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2}
    key = registry.writer(f"{topic}-key", record("K", id="int"))
    first = registry.writer(f"{topic}-value", record("V", id="int", price=price))
    second = registry.writer(f"{topic}-value", record("V", id="long", price=price, note=["null", "string"]))
    source = broker.source(topic, format="avro", schema_registry=registry.facts["url"], on_error="dead_letter")
    job, cost = Job(tmp_path, source, {"t": {"from": "db"}}), decimal.Decimal("-12.34")
    for number in (1, 2):
        broker.send(topic, first({"id": number, "price": cost}), key=key({"id": number}))
    job.once()
    big = {"id": 2**40, "price": cost, "note": "é"}
    broker.send(topic, None, second(big), b"{}", b"\0\0\0\x7f\x7f", second(big)[:-1], key=key({"id": 2}))
    job.once()
    assert job.rows("t") == ordered([{"id": 1, "price": cost, "note": None}, big])
    errors = " ".join(row["error"] for row in job.rows("db_rejects"))
    assert all(words in errors for words in ("zero byte", "has no schema 32639", "ends too early"))


def test_another_process_decodes_avro_and_the_leader_what_is_bad(broker, registry, tmp_path):
    topic = broker.create(partitions=2)
    value = registry.writer(f"{topic}-value", record("V", id="int"))
    source = broker.source(topic, format="avro", schema_registry=registry.facts["url"], schema={"id": "int"})
    with Cluster.of(tmp_path, 2, source | {"on_error": "dead_letter"}, APPEND) as two:
        for number in (0, 1):
            broker.send(topic, value({"id": number}), partition=number)
        two.run_once(0)
        assert two.decoded_by(1) == 1
        broker.send(topic, value({"id": 2}), partition=0)
        broker.send(topic, value({"id": 3}), b"{}", partition=1)
        two.run_once(0)
    assert read(tmp_path / "lake/t") == [{"id": number} for number in range(4)]
    assert [row["position"] for row in read(tmp_path / "lake/db_rejects")] == [f"{topic}, partition 1, offset 2"]


def test_init_tells_debezium_from_plain_avro(broker, registry, tmp_path):
    topic, row = broker.create(), record("Value", id="int", v="string")
    source = record("Source", db="string", table="string")
    envelope = record("Envelope", before=["null", row], after=["null", "Value"], source=source, op="string")
    event = {"before": None, "after": {"id": 1, "v": "a"}, "source": {"db": "d", "table": "t"}, "op": "c"}
    broker.send(topic, registry.writer(f"{topic}-value", envelope)(event))
    url = f"kafka://{broker.facts['brokers']}/{topic}"
    assert "--schema-registry" in lakerace("init", url, status=2).stderr
    assert "format: debezium-avro" in load_starter(tmp_path, url, "--schema-registry", registry.facts["url"])
    assert read(tmp_path / "lake/t") == [event["after"]]


def test_debezium_avro(broker, registry, tmp_path):
    def named(kind, name, **more):
        return ["null", {"type": kind, "connect.name": name} | more]

    free = record("Free", scale="int", value="bytes") | {"connect.name": "io.debezium.data.VariableScaleDecimal"}
    cents = {"connect.parameters": {"scale": "2", "connect.decimal.precision": "6"}}
    row = record(
        "Value",
        id="int",
        at=named("long", "io.debezium.time.MicroTimestamp"),
        clock=named("long", "io.debezium.time.MicroTime"),
        price=named("bytes", "org.apache.kafka.connect.data.Decimal", **cents),
        free=["null", free],
        body=["null", "bytes"],
    )
    origin = record("Source", db="string", table="string") | {"namespace": "io.debezium.connector.mysql"}
    envelope = record("Envelope", before=["null", row], after=["null", "Value"], source=origin, op="string")
    topic = broker.create()
    key, value = registry.writer(f"{topic}-key", record("Key", id="int")), registry.writer(f"{topic}-value", envelope)
    full = {"at": 63072000000000, "clock": -500000, "price": b"\x07\xcf", "free": {"scale": 5, "value": b"\x04\xcb/"}}
    for op, number, body in [("c", 1, b"x"), ("c", 2, b"y"), ("u", 1, b"__debezium_unavailable_value"), ("d", 2, None)]:
        image = {"before" if op == "d" else "after": full | {"id": number, "body": body}}
        event = value(image | {"source": {"db": "shop", "table": "a"}, "op": op})
        broker.send(topic, event, *[None] * (op == "d"), key=key({"id": number}))
    job = Job(tmp_path, broker.source(topic, format="debezium-avro", schema_registry=registry.facts["url"]))
    job.once()
    values = {"at": datetime.datetime(1972, 1, 1), "clock": "-00:00:00.5", "price": decimal.Decimal("19.99")}
    assert job.rows("a") == ordered([values | {"id": 1, "free": "3.14159", "body": b"x"}])


def test_a_registry_behind_tls_and_a_login_with_references(broker, tmp_path):
    inner = record("Inner", n="int")
    references = [{"name": "Inner", "subject": "a/b", "version": 1}]
    answers = {
        "/schemas/types": ["AVRO"],
        "/schemas/ids/7": {"schema": json.dumps(record("V", id="int", inner="Inner")), "references": references},
        "/subjects/a%2Fb/versions/1": {"schema": json.dumps(inner)},
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_known = self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:s3cr@t').decode()}"
            body = json.dumps(answers[self.path]).encode()
            self.send_response(200 if is_known else 401)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{broker.folder}/both.pem")
    topic = broker.create()
    broker.send(topic, framer(7, record("V", id="int", inner=inner))({"id": 1, "inner": {"n": 2}}))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address, ca = f"127.0.0.1:{server.server_port}", broker.facts["ca"]
        job = Job(tmp_path, broker.source(topic, format="avro"), APPEND)
        for setting, status, words in [
            ({"url": f"https://me:s3cr%40t@{address}"}, 1, "`ca` in `schema_registry`"),
            ({"url": f"https://me:s3cr@{address}", "ca": ca}, 1, "refused the login"),
            ({"url": f"https://me:s3cr%40t@{address}", "ca": ca}, 0, ""),
            ({"url": f"https://{address}", "user": "me", "password": "s3cr@t", "ca": ca}, 0, ""),
        ]:
            job.source["schema_registry"] = setting
            said = job.once(status=status)
            assert words in said and "s3cr" not in said
        server.shutdown()
    assert job.rows("t") == [{"id": 1, "inner": {"n": 2}}]


def test_a_reference_to_a_subject_that_was_deleted_and_a_schema_that_comes_late(broker, tmp_path):
    inner, asked = record("Inner", n="int"), []
    references = [{"name": "Inner", "subject": "inner", "version": 1}]
    answers = {
        "/schemas/types": ["AVRO"],
        "/schemas/ids/7": {"schema": json.dumps(record("V", id="int", inner="Inner")), "references": references},
        "/subjects/inner/versions/1?deleted=true": {"schema": json.dumps(inner)},
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            is_there = self.path in answers and (self.path != "/schemas/ids/7" or asked.count(self.path) > 2)
            missing = {"error_code": 40403 if "ids" in self.path else 40401}
            body = json.dumps(answers[self.path] if is_there else missing).encode()
            self.send_response(200 if is_there else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    topic = broker.create()
    broker.send(topic, framer(7, record("V", id="int", inner=inner))({"id": 1, "inner": {"n": 2}}))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        job = Job(
            tmp_path, broker.source(topic, format="avro", schema_registry=url, schema={"inner": "string"}), APPEND
        )
        job.once()
        server.shutdown()
    assert job.rows("t") == [{"inner": '{"n":2}'}]


def test_binary_keys_that_begin_with_a_zero(broker, registry, tmp_path):
    topic = broker.create()
    value = registry.writer(f"{topic}-value", record("V", id="int"))
    keys = [(5).to_bytes(8), b"\0\xff\xff\xff\xff\1", b"\0\0\1\x92\0\1\2\3"]
    for number, key in enumerate(keys):
        broker.send(topic, value({"id": number}), key=key)
    source = broker.source(topic, format="avro", schema_registry=registry.facts["url"], metadata={"k": "key_bytes"})
    job = Job(tmp_path, source, APPEND)
    job.once()
    assert job.rows("t") == [{"id": number, "k": key} for number, key in enumerate(keys)]


def test_a_long_run_of_debezium_s_avro_gives_a_models_rows(broker, registry, tmp_path, hudi_rs):
    """Most of such a run goes straight into columns, and the unusual messages between them by way of JSON."""
    price = {"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 2}
    day = {"type": "int", "logicalType": "date"}
    values = {
        "n": ("long", [0, -1, 2**63 - 1, -(2**63)]),
        "x": ("double", [0.5, -1e300, 5e-324]),
        "ok": ("boolean", [True, False]),
        "note": ("string", ["", 'é"\\\n', "__deb", "x" * 200]),
        "raw": ("bytes", [b"", b"\0\xff"]),
        "price": (price, [decimal.Decimal(text) for text in ("0.00", "-1.28", "9999999999.99")]),
        "day": (day, [datetime.date(1, 1, 1), datetime.date(2026, 2, 28)]),
    }
    row = record("Row", id="int", **{name: ["null", kind] for name, (kind, _) in values.items()})
    source = record("Source", connector="string", db="string", table="string")
    event = record("Event", before=["null", row], after=["null", "Row"], source=source, op="string")
    topic, rng, model, messages = broker.create(), random.Random(1), {"a": {}, "b": {}}, []
    write = registry.writer(f"{topic}-value", event)
    for _ in range(4000):
        table, key = rng.choices("ab", [30, 1])[0], rng.randrange(300)
        before = model[table].pop(key, None)
        after = {name: rng.choice([None, *choices]) for name, (_, choices) in values.items()}
        after["id"] = key + 1000 if rng.random() < 0.05 else key
        op = rng.choices("ud", [9, 1])[0] if before else "c"
        model[table] |= {} if op == "d" else {after["id"]: after}
        origin = {"connector": "mysql", "db": "shop", "table": table}
        messages.append(write({"before": before, "after": None if op == "d" else after, "source": origin, "op": op}))
    broker.send(topic, *messages)
    source = broker.source(topic, format="debezium-avro", schema_registry=registry.facts["url"], tables=["*"])
    job = Job(tmp_path, source, {"{table}": {"from": "db", "key": ["id"]}})
    job.once()
    for table, rows in model.items():
        assert job.rows(table) == hudi_rs.read(job.table(table)) == ordered(rows.values())
