"""Text and Avro files as other tools write them, what `init` makes of them, and folders of very many."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import os
import tarfile
import zlib

import fastavro
import pyarrow as pa
import pytest
from loads import Load
from support import lakerace

IDS = {"format": "json", "schema": {"id": "int"}}


def snappy_framed(text):
    """One chunk that is stored as it is, with its masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in text:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    return b"\xff\6\0\0sNaPpY\1" + (len(text) + 4).to_bytes(3, "little") + masked.to_bytes(4, "little") + text


def with_arrow(codec):
    return lambda text: pa.compress(text, codec, asbytes=True)


def avro(fields, rows, **options):
    schema = {"type": "record", "name": "r", "fields": [{"name": name, "type": kind} for name, kind in fields.items()]}
    fastavro.writer(file := io.BytesIO(), schema, rows, **options)
    return file.getvalue()


def test_compressed_text_is_read_to_its_last_stream(tmp_path):
    load = Load(tmp_path, format="json", schema={"id": "int", "by": "int"})
    codecs = [gzip.compress, bz2.compress, lzma.compress, with_arrow("zstd"), with_arrow("lz4"), snappy_framed]
    for by, compress in enumerate(codecs):
        load.put(str(by), b"".join(compress(b'{"id": %d, "by": %d}\n' % (id, by)) for id in (1, 2)))
    load.put("a.deflate", zlib.compress(b'{"id": 1, "by": 6}\n{"id": 2, "by": 6}\n'))
    load.put("a.lzma", lzma.compress(b'{"id": 1, "by": 7}\n{"id": 2, "by": 7}\n', lzma.FORMAT_ALONE))
    load.run()
    assert load.rows("by", "id") == [(by, id) for by in range(8) for id in (1, 2)]


def test_what_cannot_be_unpacked_is_named(tmp_path):
    text = b"".join(b'{"id": %d}\n' % id for id in range(100))
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("a.json"))
    raw = with_arrow("snappy")(text)
    cases = [
        ("a.br", with_arrow("brotli")(text), "Brotli"),
        ("a.snappy", len(text).to_bytes(4) + len(raw).to_bytes(4) + raw, "as Hadoop writes it"),
        ("a.tgz", archive.getvalue(), "packed with tar"),
        ("a.xz", lzma.compress(text)[:-30], "cannot be read to its end"),
        ("a", b"\x03\x8f\x01 no line end", "in/a:1"),
    ]
    for name, content, saying in cases:
        load = Load(tmp_path / name, **IDS)
        load.put(name, content)
        assert saying in load.run(status=1)


def test_json_objects_need_no_line_end(tmp_path):
    load = Load(tmp_path, format="json", schema={"id": "int", "v": "string"}, on_error="dead_letter")
    text = '{"id":1,"v":"}{\\""}{"id":2} {"id":3,"v":{}}\n{"id":{\n{"id":4}{"id'
    load.put("a", text)
    load.run()
    load.put("a", text + '":5}{"id":6}')
    load.run()
    assert load.rows("id", "v") == [(1, '}{"'), (2, None), (3, "{}"), (4, None), (5, None), (6, None)]
    rejects = lakerace("read", tmp_path / "lake/src_rejects", "--columns=position", "--format=csv").stdout
    assert rejects.split() == ["position", "in/a:2"]


@pytest.mark.parametrize(
    "content",
    ["id,v\n1,a\n", '{"id": 1, "v": "a"}\n', avro({"id": "int", "v": "string"}, [{"id": 1, "v": "a"}])],
    ids=["csv", "json", "avro"],
)
def test_folders_give_columns_in_every_format(tmp_path, content):
    load = Load(tmp_path)
    load.put("city=S%C3%A3o%20Paulo/v=other/a", content)
    load.init()
    load.run()
    assert load.rows("id", "v", "city") == [(1, "a", "São Paulo")]


def test_avro_codecs_and_the_years_1_to_9999(tmp_path):
    load = Load(tmp_path, format="avro")
    times = [datetime.datetime(1, 1, 1), datetime.datetime(9999, 12, 31, 23, 59, 59, 999999)]
    fields = {"day": {"type": "int", "logicalType": "date"}}
    fields["at"] = {"type": "long", "logicalType": "local-timestamp-micros"}
    micros = [(at - datetime.datetime(1970, 1, 1)) // datetime.timedelta(microseconds=1) for at in times]
    rows = [{"day": at.date(), "at": count} for at, count in zip(times, micros, strict=True)]
    for codec in ["null", "deflate", "bzip2", "xz"]:
        load.put(codec, avro(fields, rows, codec=codec))
    load.run()
    assert load.rows("day", "at") == sorted([(at.date().isoformat(), at.isoformat()) for at in times] * 4)


def test_an_avro_block_that_unpacks_to_too_much_is_refused(tmp_path):
    load = Load(tmp_path, format="avro")
    load.put("a", avro({"v": "string"}, [{"v": "x" * (17 << 20)}], codec="deflate"))
    assert "in/a: the block after row 0 unpacks to more than `max_record_size`" in load.run(status=1)
    load.put("a", avro({"v" * 10_000: "boolean"}, [{"v" * 10_000: True}] * 15_000, codec="deflate"))
    assert "unpacks to more than `max_record_size`" in load.run(status=1)


def test_init_tells_a_header_of_years_from_a_row_or_asks(tmp_path):
    load = Load(tmp_path)
    load.put("a.csv", "town,2023,2024\nBergen,2010,1990\n")
    assert "--header true" in lakerace("init", load.input, status=1).stderr
    assert "header: false" in load.init("--header=false")
    assert "_2023: bigint" in load.init("--header=true")
    load.put("a.csv", ",2023,2024\nBergen,2.5,2.7\nCusco,0.7,0.6\n")
    load.init()
    load.run()
    assert load.rows("column_1", "_2023", "_2024") == [("Bergen", 2.5, 2.7), ("Cusco", 0.7, 0.6)]


def test_init_guesses_a_key_only_if_it_is_unique_in_all_that_is_there(tmp_path):
    load = Load(tmp_path)
    beyond_the_sample = "id,v\n" + "".join(f"{id},{'x' * 1000}\n" for id in range(1100))
    load.put("a.csv", f"{beyond_the_sample}7,again\n")
    assert "operation: insert" in load.init()
    load.put("a.csv", "id,v\n7,first\n")
    load.put("b.csv", "id,v\n8,second\n")
    assert "key: [id]" in load.init()
    for other in ["7,again", "7.0,the same number", ",none", "seven,no number"]:
        load.put("b.csv", f"id,v\n{other}\n")
        assert "operation: insert" in load.init(), other
    assert not (tmp_path / "lake").exists()


def test_init_guesses_the_key_of_changes_only_if_no_insert_repeats_it(tmp_path):
    def change(op, table, **row):
        return json.dumps({"op": op, "before" if op == "d" else "after": row, "source": {"db": "d", "table": table}})

    load = Load(tmp_path)
    changes = [change(op, "plain", id=1) for op in "cudc"] + [change("c", "nameless", v=1)]
    load.put("a", "\n".join([*changes, change("c", "shared", tenant=1, id=1)]))
    load.put("b", change("c", "shared", tenant=2, id=1))
    text = load.init()
    assert text.count("key: [id]") == 1 and "from: in.d.plain\n    key: [id]" in text
    assert text.count("operation: insert") == 2


def test_init_refuses_too_many_columns(tmp_path):
    names = [f"c{number}" for number in range(100_000)]
    for content in [",".join(names) + "\n" + "1," * 99_999 + "1\n", json.dumps(dict.fromkeys(names[:20_000], 1))]:
        (tmp_path / "a").write_text(content)
        assert "more than 10000 columns" in lakerace("init", tmp_path / "a", status=1).stderr


def test_the_position_of_many_files_stays_small_and_exact(tmp_path):
    load = Load(tmp_path, **IDS)
    for id in range(1500):
        load.put(f"{id:04}", f'{{"id": {id}}}\n')
    load.run()
    load.put("0000", '{"id": 0}\n{"id": 1500}\n')
    load.put("0000-late", '{"id": 1501}\n')
    load.run()
    commits = list((load.table / ".hoodie/timeline").glob("*_*commit"))
    assert len(commits) == 2 and all(commit.stat().st_size < 80_000 for commit in commits)

    # Files that are gone for a while are not read again.
    load.input.rename(tmp_path / "away")
    load.input.mkdir()
    load.run()
    (tmp_path / "away").rename(load.input)
    load.run()
    assert sorted(load.rows("id")) == [(id,) for id in range(1502)]
    load.put("0001", '{"id": 9}\n')
    assert "in/0001 was changed after it was read" in load.run(status=1)

    (tmp_path / "lake/.lakerace/p").rename(tmp_path / "notes")
    assert "tells which files have been read" in load.run(status=1)


def test_a_removed_file_leaves_the_position_after_a_week(tmp_path):
    load = Load(tmp_path, **IDS)
    load.put("a", '{"id": 1}\n')
    load.run()
    load.path("a").unlink()
    load.run()
    file = load.table / ".hoodie/.aux/lakerace/progress.json"
    progress = json.loads(file.read_text())
    progress["progress"]["positions"]["src"]["files"]["a"]["missing_since"] -= 8
    file.write_text(json.dumps(progress))
    load.run()
    assert json.loads(file.read_text())["progress"]["positions"]["src"] == {"files": {}, "generation": 1}
    load.put("a", '{"id": 2}\n')
    load.run()
    assert load.rows("id") == [(1,), (2,)]


def test_a_renamed_file_is_not_read_again(tmp_path):
    load = Load(tmp_path, **IDS)
    load.put("a", '{"id": 1}\n')
    load.run()
    load.path("a").rename(load.path("done/a"))
    load.put("b", '{"id": 2}\n')
    os.utime(load.path("b"), ns=(0, load.path("done/a").stat().st_mtime_ns))
    load.run()
    load.put("done/a", '{"id": 1}\n{"id": 3}\n')
    load.run()
    assert load.rows("id") == [(1,), (2,), (3,)]


def test_init_finds_the_fields_of_later_json_files(tmp_path):
    load = Load(tmp_path)
    load.put("a", '{"v": 1}\n')
    load.put("b", '{"v": 2, "day": "2026-01-31"}\n')
    assert "day: date" in load.init()
