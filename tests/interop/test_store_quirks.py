"""Where object stores differ, and what their errors must not show."""

import itertools
import json
import random
import re
import time
from urllib.parse import parse_qs, urlsplit
from xml.sax.saxutils import escape

import pytest
from live import Job
from relay import Relay
from support import ENVIRONMENT, lakerace

SOURCE = {"type": "files", "path": "in", "format": "json", "schema": {"id": "int", "p": "string"}}
TABLE = {"from": "db", "key": ["id"]}
SECRET = "hunter2-sesame"


def write(folder, *rows):
    (folder / "in").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_a_partition_named_like_an_error_of_s3_is_cleaned(tmp_path, s3):
    write(tmp_path, *[{"id": 1, "p": "InternalError"}, {"id": 2, "p": "SlowDown"}] * 4)
    table = TABLE | {"type": "copy_on_write", "partition_by": ["p"]}
    Job(tmp_path, SOURCE, {"t": table}, **s3.settings()).once("--set=checkpoint.max_records=2")
    assert "deleted 4 files" in s3.command("clean", f"{s3.url}/t", "--retain-commits=1").stderr


@pytest.mark.parametrize(
    "changed",
    [
        {"aws_endpoint": f"http://me:{SECRET}@{{host}}"},
        {"aws_endpoint": f"http://me:{SECRET}/@#@{{host}}"},
        {"aws_endpoint": f"http://{{host}}/?token={SECRET}"},
        {"aws_session_token": SECRET},
        {"aws_proxy_url": f"http://me:{SECRET}@[{{host}}"},
        {"warehouse": f"s3://me:{SECRET}@bucket/lake"},
        {"warehouse": f"s3://{SECRET}@bucket/lake"},
        {"warehouse": f"s3://bucket/lake?sv=1&sig={SECRET}"},
        {"warehouse": "gs://bucket/lake", "google_service_account": json.dumps({"private_key": SECRET})},
    ],
    ids=range(9),
)
def test_no_error_shows_a_secret_of_a_url_or_an_option(tmp_path, changed):
    write(tmp_path, {"id": 1})
    with Relay("http://127.0.0.1:1") as relay:
        # As S3 does, it quotes the request that it refuses.
        relay.handle = lambda request: (403, [], repr(request.headers).encode())
        options = {"aws_endpoint": relay.endpoint, "aws_allow_http": "true", "aws_region": "us-east-1"}
        options |= {"aws_access_key_id": "someone", "aws_secret_access_key": "something"}
        options |= {name: value.replace("{host}", urlsplit(relay.endpoint).netloc) for name, value in changed.items()}
        warehouse = options.pop("warehouse", "s3://bucket/lake")
        job = Job(tmp_path, SOURCE, {"t": TABLE}, warehouse=warehouse, storage=options)
        environment = ENVIRONMENT | {name.upper(): value for name, value in options.items()}
        by_command = lakerace("read", f"{warehouse}/t", status=None, environment=environment).stderr
        for said in (job.once(status=None), by_command):
            assert "error" in said and SECRET not in said and "panicked" not in said


class CloudStorage:
    """As much of Google's XML API as a job uses. It takes one write a second to an object."""

    def __init__(self):
        self.objects, self.written, self.uploads = {}, {}, {}
        self.generations, self.throttled = itertools.count(1), 0

    def handle(self, request):
        query = {name: values[0] for name, values in parse_qs(urlsplit(request.target).query, True).items()}
        key = request.path.removeprefix("/bucket").removeprefix("/")
        if "list-type" in query:
            return self.listing(query.get("prefix", ""), query.get("delimiter"))
        if "uploads" in query or "uploadId" in query:
            return self.multipart(request, key, query)
        if request.method == "PUT":
            return self.put(key, request.body, request.headers.get("x-goog-if-generation-match"))
        if key not in self.objects:
            return 404, [], b""
        content, generation = self.objects.pop(key) if request.method == "DELETE" else self.objects[key]
        headers = [*self.version(generation), ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")]
        if request.method != "GET":
            return 200, [*headers, ("content-length", str(len(content) * (request.method == "HEAD")))], b""
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", "")):
            headers.append(("content-range", f"bytes {wanted[1]}-{wanted[2]}/{len(content)}"))
            return 206, headers, content[int(wanted[1]) : int(wanted[2]) + 1]
        return 200, headers, content

    def version(self, generation):
        return [("etag", f'"{generation}"'), ("x-goog-generation", str(generation))]

    def put(self, key, content, expected=None):
        if expected not in (None, str(self.objects.get(key, (b"", 0))[1])):
            return 412, [], b""
        if key.endswith("/lock") and time.monotonic() < self.written.get(key, 0) + 1:
            self.throttled += 1
            return 429, [], b""
        self.objects[key], self.written[key] = (content, next(self.generations)), time.monotonic()
        return 200, self.version(self.objects[key][1]), b""

    def multipart(self, request, key, query):
        if "uploads" in query:
            self.uploads[key] = {}
            return 200, [], b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
        if key not in self.uploads:
            return 404, [], b""
        if request.method == "PUT":
            self.uploads[key][int(query["partNumber"])] = request.body
            return 200, self.version(0), b""
        self.put(key, b"".join(part for _, part in sorted(self.uploads.pop(key).items())))
        # The reply is lost.
        return None

    def listing(self, prefix, delimiter):
        items = {}
        for key, (content, _) in sorted(self.objects.copy().items()):
            if not key.startswith(prefix):
                continue
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if delimiter and slash:
                items[name] = f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
            else:
                about = f"<Size>{len(content)}</Size><LastModified>2026-01-01T00:00:00Z</LastModified>"
                items[key] = f"<Contents><Key>{escape(key)}</Key>{about}</Contents>"
        return 200, [], f"<ListBucketResult>{''.join(sorted(items.values()))}</ListBucketResult>".encode()


def test_a_job_bears_the_folder_objects_lost_replies_and_write_limit_of_google_cloud_storage(tmp_path):
    store, rng = CloudStorage(), random.Random(1)
    with Relay("http://127.0.0.1:1") as relay:
        relay.handle = store.handle
        account = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
        options = {"google_service_account_key": json.dumps(account | {"gcs_base_url": relay.endpoint})}
        options["google_allow_http"] = "true"
        table = TABLE | {"adopt": True}
        job = Job(tmp_path, SOURCE, {"t": table}, warehouse="gs://bucket", storage=options, runtime={"workers": 1})
        write(tmp_path)
        job.once()
        # As Spark would leave it.
        properties, _ = store.objects["t/.hoodie/hoodie.properties"]
        store.put("t/.hoodie/hoodie.properties", properties + b"hoodie.table.metadata.partitions=files\n")
        for key in ("t/.hoodie/metadata/", "t/.hoodie/metadata/files/", "t/.hoodie/metadata/files/log"):
            store.put(key, b"")
        store.written.clear()

        write(tmp_path, *({"id": key, "p": rng.randbytes(1 << 20).hex()} for key in range(9)))
        assert "t: 9 inserts" in job.once("--set=checkpoint.interval=1h")
    assert "t/.hoodie/metadata/files/log" not in store.objects
    assert any(len(content) > 8 << 20 for content, _ in store.objects.values())
    assert store.throttled == 0
