"""Catalogs and Trino, as tests use them."""

import gzip
import json
import urllib.request
from pathlib import Path

import engines
from live import Server

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Trino(Server):
    def __init__(self, *others):
        catalogs = ("iceberg", "glue_iceberg", "rest")
        settings = (f"--set={catalog}.iceberg.remove-orphan-files.min-retention=0s" for catalog in catalogs)
        super().__init__("trino", *(f"--with={other.folder}" for other in others), *settings)

    def sql(self, statement):
        try:
            return list(engines.sql(Path(self.folder), statement))
        except SystemExit as failure:
            raise AssertionError(f"{statement}: {failure}") from None


class Glue(Server):
    def __init__(self):
        super().__init__("glue")
        # AWS's own description of the API, which the mock does not hold requests to.
        [model] = engines.install("glue").glob("lib/*/site-packages/botocore/data/glue/*/service-2.json.gz")
        self.model = json.loads(gzip.decompress(model.read_bytes()))

    def call(self, action, **body):
        headers = {
            "X-Amz-Target": f"AWSGlue.{action}",
            "Content-Type": "application/x-amz-json-1.1",
            "Authorization": "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/glue/aws4_request, Signature=0",
        }
        with DIRECT.open(urllib.request.Request(self.facts["url"], json.dumps(body).encode(), headers)) as reply:
            return json.loads(reply.read() or "{}")

    def faults_of(self, action, body):
        """Where a request goes against the reference: its fields, their types, and their limits."""
        return list(self.faults_in(self.model["operations"][action]["input"]["shape"], body, action))

    def faults_in(self, name, value, place):
        shape = self.model["shapes"][name]
        kinds = {"structure": dict, "map": dict, "list": list, "string": str, "boolean": bool, "integer": int}
        if not isinstance(value, kinds[shape["type"]]):
            yield f"{place} is no {shape['type']}"
            return
        size = value if isinstance(value, int) else len(value)
        if not shape.get("min", size) <= size <= shape.get("max", size):
            yield f"{place} has the size {size}"
        match shape["type"]:
            case "structure":
                yield from (f"{place}.{key} is missing" for key in shape.get("required", []) if key not in value)
                yield from (f"{place}.{key} is unknown" for key in value if key not in shape["members"])
                parts = [(shape["members"][key], value[key], key) for key in value if key in shape["members"]]
            case "map":
                parts = [(shape["key"], key, key) for key in value] + [(shape["value"], value[k], k) for k in value]
            case "list":
                parts = [(shape["member"], item, at) for at, item in enumerate(value)]
            case _:
                parts = []
        for member, part, key in parts:
            yield from self.faults_in(member["shape"], part, f"{place}.{key}")
