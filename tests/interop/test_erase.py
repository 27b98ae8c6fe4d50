"""`erase`, judged by every byte that a pipeline keeps."""

import contextlib
import io
import json
import re

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from live import Job
from support import lakerace, timeline

PERSON = "erased-7f3a9c"
# The frames of zstd and LZ4, and a member of gzip.
CODECS = {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4", b"\x1f\x8b\x08": "gzip"}


def unpacked(content):
    """The bytes as they are, and all that can be decompressed or decoded from anywhere within them."""
    yield content
    for magic, codec in CODECS.items():
        for found in re.finditer(re.escape(magic), content):
            stream, text = pa.CompressedInputStream(pa.BufferReader(content[found.start() :]), codec), b""
            with contextlib.suppress(OSError):
                while more := stream.read(64):
                    text += more
            yield text
    marks = [found.start() for found in re.finditer(b"PAR1", content)]
    for start, end in zip(marks, marks[1:], strict=False):
        with contextlib.suppress(OSError, pa.ArrowException):
            yield repr(pq.read_table(pa.BufferReader(content[start : end + 4])).to_pydict()).encode()
    if content.startswith(b"Obj\x01"):
        yield repr(list(fastavro.reader(io.BytesIO(content)))).encode()


def traces(job):
    """The first folder below `lake` or `state` of each file that has the person in its name or its content."""
    found = set()
    for path in (path for root in ("lake", "state") for path in (job.folder / root).rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            contents = unpacked(path.read_bytes()) if path.is_file() else []
            if PERSON in str(path) or any(PERSON.encode() in content for content in contents):
                found.add(path.relative_to(job.folder).parts[1])
    return found


@pytest.mark.parametrize("is_running", [False, True])
def test_no_byte_is_left_of_a_person_whom_the_database_has_deleted(db, job, is_running):
    db.sql(
        "CREATE TABLE people (id int PRIMARY KEY, email text, score numeric(4, 1))",
        "CREATE TABLE orders (id int PRIMARY KEY, person int, price numeric(4, 1))",
        "INSERT INTO people SELECT n, md5(n::text), 1 FROM generate_series(1, 30000) n",
        "INSERT INTO orders SELECT n, n % 50, 1 FROM generate_series(1, 100) n",
        f"UPDATE people SET email = '{PERSON}', score = 0 WHERE id = 42",
        "UPDATE people SET score = 0 WHERE id = 99",
    )
    job.source |= {"on_error": "dead_letter", "special_values": "reject"}
    job.pipeline |= {"runtime": {"state_dir": "state"}, "publish": [{"format": "iceberg"}]}
    indexes = {"column_stats": ["email"], "record_index": True, "secondary_indexes": ["email"]}
    job.tables |= {
        "people": {"from": "db.people", "metadata": indexes},
        "versions": {"from": "db.people", "history": True},
        "joined": {"sql": "SELECT o.id, email FROM orders o JOIN people p ON person = p.id"},
        "counts": {"sql": "SELECT email, count(*) AS n FROM joined GROUP BY email", "type": "copy_on_write"},
        "ratios": {"sql": "SELECT id, email, 1 / CAST(score AS INT) AS r FROM people", "on_error": "dead_letter"},
    }
    job.once()
    db.sql("UPDATE people SET score = 'NaN' WHERE id IN (42, 43)", "UPDATE orders SET price = 'NaN' WHERE id = 42")
    job.once()
    db.sql("UPDATE people SET score = 1 WHERE id IN (42, 43)", "UPDATE orders SET price = 1 WHERE id = 42")
    job.once()
    assert traces(job) >= {"people", "versions", "joined", "counts", "db_rejects", "ratios_rejects"}
    if is_running:
        job.start().wait_for(lambda: "starting" in job.log())
        db.sql("INSERT INTO people VALUES (-1, 'new', 1)")
        job.wait_for(lambda: "ratios: committed" in job.log())

    def erase(table, status):
        return job.command("erase", f"--table={table}", "--where=id = 42", status=status)

    assert "the source db has 1 rows of public.people that the lake now lacks" in erase("people", 1)
    db.sql("DELETE FROM people WHERE id = 42")
    assert "versions is fed from the same table" in erase("people", 0)
    assert traces(job) == {"versions"}
    erase("versions", 0)
    assert traces(job) == set()
    job.command("verify")
    assert len(job.rows("db_rejects")) == 2 and len(job.rows("joined")) == 96
    assert [row["raw"][:8] for row in job.rows("ratios_rejects")] == ["(id = 99"]
    assert job.rows("people") == db.rows("people")


def test_what_is_beyond_its_reach_is_named(tmp_path):
    (tmp_path / "in").mkdir()
    lines = ["id,email,score", f"42,{PERSON},1", "7,other,2", f"42,{PERSON},x", "8,other,42x", "other,42"]
    (tmp_path / "in/a.csv").write_text("\n".join(lines) + "\n")
    schema = {"id": "int", "email": "string", "score": "int"}
    source = {"type": "files", "path": "in", "format": "csv", "schema": schema, "on_error": "dead_letter"}
    by_id = {"sql": "SELECT id, count(*) AS n FROM t GROUP BY id", "partition_by": ["id"]}
    job = Job(tmp_path, source, {"t": {"from": "db", "key": ["id"]}, "by_id": by_id})
    job.once()
    lakerace("savepoint", job.table("t"))
    said = job.command("erase", "--table=t", "--where=id = 42", status=1)
    saved = next(one["instant"] for one in timeline(job.table("t")) if one["action"] == "savepoint")
    for words in (
        "such a record at in/a.csv:2",
        f"savepoint {saved}",
        "by_id is partitioned by `id`",
        "of in/a.csv:6,",
    ):
        assert words in said
    assert traces(job) == {"t"} and [row["raw"] for row in job.rows("db_rejects")] == ["8,other,42x", "other,42"]

    lakerace("savepoint", job.table("t"), "--delete", "--instant", saved)
    (tmp_path / "in/a.csv").unlink()
    assert job.command("erase", "--table=t", f"--where=email = '{PERSON}'", status=1).count("\n  - ") == 1
    assert traces(job) == set() and [row["id"] for row in job.rows("t")] == [7]
    assert "is computed by a query" in job.command("erase", "--table=by_id", "--where=id = 1", status=2)
    assert "--where" in job.command("erase", "--table=t", "--where=di = 1", status=2)


def test_a_broken_message_is_known_by_what_is_left_of_it(tmp_path):
    def event(table, row):
        return json.dumps({"op": "c", "source": {"db": "d", "table": table}, "after": row})

    person = {"id": 42, "email": PERSON}
    others = [event("orders", {"id": 42, "email": "kept"})[:-3], event("people", {"id": 142, "email": "kept"})[:-3]]
    lines = [event("people", person), event("orders", {"id": 1}), event("people", person)[:-3], *others]
    (tmp_path / "log").write_text("\n".join(lines) + "\n")
    source = {"type": "files", "path": "log", "format": "debezium-json", "tables": ["*"], "on_error": "dead_letter"}
    job = Job(tmp_path, source | {"schema": {"id": "int", "email": "string"}}, {"{table}": {"from": "db", "key": "id"}})
    job.once()
    job.command("erase", "--table=people", "--where=id = 42", status=1)
    assert traces(job) == set() and sorted(row["raw"] for row in job.rows("db_rejects")) == sorted(others)
