#!/usr/bin/env python3
"""Measure what it takes to refuse input beyond each limit, and what large input within the limits costs.

    limits.py [refusals] [wide-rows] [bad-lines] [many-files] [many-commits] [--runs 3] [--folder target/bench]

refusals      input far beyond each limit; it fails unless each is refused within 2 s and 200 MiB
wide-rows     `read` and `sql` over 12,000 rows of 200 kB
bad-lines     10 million bad lines with `dead_letter`, under a budget of 256 MiB
many-files    the size of a commit after 20,000 files, and what the job takes when it is idle
many-commits  what `read --since` takes over 200 and 2,000 commits

It needs a release build. Each benchmark prints one JSON line.
"""

import json
import multiprocessing
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import fastavro
from harness import BINARY, Figures, in_turn, lakerace, main, measure, running

MOST_SECONDS, MOST_MIB = 2, 200
NAMES = [f"c{number}" for number in range(100_000)]
JSON = {"format": "json", "schema": {"id": "int", "v": "string"}}


def emptied(home: Path) -> Path:
    shutil.rmtree(home, ignore_errors=True)
    (home / "in").mkdir(parents=True)
    return home


def define(home: Path, source: dict[str, Any], **tables: dict[str, Any]) -> Path:
    """A pipeline in which the folder `in` feeds the table `t`."""
    sources = {"rows": {"type": "files", "path": "in"} | source}
    tables = {"t": {"from": "rows", "key": ["id"]}} | tables
    (home / "p.yaml").write_text(json.dumps({"warehouse": "lake", "sources": sources, "tables": tables}))
    return home / "p.yaml"


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w") as file:
        file.writelines(f"{line}\n" for line in lines)


def avro_block(home: Path) -> None:
    schema = {"type": "record", "name": "Row", "fields": [{"name": "id", "type": "string"}]}
    with (home / "in/a").open("wb") as file:
        fastavro.writer(file, schema, [{"id": "x" * (400 << 20)}], codec="deflate")
    define(home, {"format": "avro"})


def avro_fields(home: Path) -> None:
    schema = {"type": "record", "name": "Row", "fields": [{"name": name, "type": "int"} for name in NAMES]}
    with (home / "in/a").open("wb") as file:
        fastavro.writer(file, schema, [])
    define(home, {"format": "avro"})


def parquet_page(home: Path) -> None:
    import pyarrow.parquet

    rows = pyarrow.table({"id": ["x" * (400 << 20)]})
    pyarrow.parquet.write_table(rows, home / "in/a", compression="zstd", write_statistics=False)
    define(home, {"format": "parquet"})


def long_line(home: Path) -> None:
    write_lines(home / "in/a", [json.dumps({"id": 1, "v": "x" * (400 << 20)})])
    define(home, JSON)


def deep_value(home: Path) -> None:
    write_lines(home / "in/a", ['{"id": 1, "v": ' + "[" * 10**6 + "]" * 10**6 + "}"])
    define(home, JSON)


def csv_fields(home: Path) -> None:
    write_lines(home / "in/a", ["id,v", "1" + ",1" * 5_000_000])
    define(home, JSON | {"format": "csv"})


def csv_columns(home: Path) -> None:
    write_lines(home / "in/a.csv", [",".join(NAMES), ",".join("1" * len(NAMES))])


def message(form: str, table: str, names: list[str], home: Path) -> None:
    row, source = dict.fromkeys(names, 1), {"db": "d", "table": table}
    fields = [{"field": name, "type": "int32"} for name in names]
    messages = {
        "maxwell-json": {"database": "d", "table": table, "type": "insert", "data": row},
        "canal-json": {"table": table, "type": "INSERT", "mysqlType": dict.fromkeys(names, "int"), "data": [row]},
        "debezium-json": {
            "schema": {"type": "struct", "fields": [{"field": "after", "type": "struct", "fields": fields}]},
            "payload": {"op": "c", "after": row, "source": source},
        },
    }
    write_lines(home / "in/a", [json.dumps(messages[form])])
    define(home, {"format": form})


def yaml(text: str, home: Path) -> None:
    (home / "p.yaml").write_text(text)


def stage(sql: str, home: Path) -> None:
    define(home, JSON, q={"sql": sql})


def beyond_the_limits() -> dict[str, tuple[Callable[[Path], None], str]]:
    """For each limit, what writes its input, and what the refusal says."""
    doubling = ", ".join(f"c{n + 1} AS (SELECT id FROM c{n} UNION ALL SELECT id FROM c{n})" for n in range(20))
    return {
        "Avro block": (avro_block, "max_record_size"),
        "Avro fields": (avro_fields, "10000"),
        "Parquet page": (parquet_page, "max_record_size"),
        "JSON line": (long_line, "max_record_size"),
        "JSON depth": (deep_value, "200"),
        "CSV fields": (csv_fields, "fields"),
        "CSV columns": (csv_columns, "10000"),
        "Maxwell fields": (partial(message, "maxwell-json", "t", NAMES), "10000"),
        "Canal fields": (partial(message, "canal-json", "t", NAMES), "10000"),
        "Debezium fields": (partial(message, "debezium-json", "t", NAMES), "10000"),
        "table name": (partial(message, "maxwell-json", "t" * 10**7, ["id"]), "1000 bytes"),
        "YAML size": (partial(yaml, "a: " + "x" * 10**7), "4 MiB"),
        "YAML values": (partial(yaml, "a: [" + "1," * 10**6 + "]"), "200000"),
        "YAML depth": (partial(yaml, "a: " + "[" * 10**5 + "]" * 10**5), "recursion limit"),
        "YAML aliases": (partial(yaml, f"a: &a {'x' * 200_000}\nb: [{'*a,' * 60_000}]"), "16 MiB"),
        "SQL text": (partial(stage, "SELECT id" + " " * 10**6 + "FROM t"), "512 KiB"),
        "SQL terms": (partial(stage, "SELECT id" + "+1" * 250_000 + " FROM t"), "100000 terms"),
        "SQL CTEs": (partial(stage, f"WITH c0 AS (SELECT id FROM t), {doubling} SELECT id FROM c20"), "2000 SELECTs"),
        "SQL unions": (partial(stage, " UNION ".join(["SELECT id FROM t"] * 10_000)), "2000 SELECTs"),
        "SQL operators": (partial(stage, "SELECT id" + "+1" * 40_000 + " FROM t"), "1000 operators"),
        "SQL brackets": (partial(stage, "SELECT " + "(" * 10_000 + "id" + ")" * 10_000 + " FROM t"), "50 deep"),
    }


def refusals(folder: Path, runs: int) -> dict[str, object]:
    home = folder / "limits"

    def refuse(saying: str) -> Figures:
        command = ["run", home / "p.yaml", "--once"] if (home / "p.yaml").exists() else ["init", home / "in"]
        said, figures = measure(BINARY, *map(str, command), fails=True)
        if saying not in said:
            sys.exit(f"the refusal does not say {saying!r}: {said[:2000]}")
        shutil.rmtree(home / "lake", ignore_errors=True)
        return {name: figures[name] for name in ("seconds", "peak_mib")}

    results: dict[str, Figures] = {}
    for name, (write, saying) in beyond_the_limits().items():
        # In a process of its own: a child's peak memory starts at its parent's.
        writer = multiprocessing.Process(target=write, args=[emptied(home)])
        writer.start()
        writer.join()
        results |= in_turn(runs, {name: partial(refuse, saying)})
    if any(figures["seconds"] > MOST_SECONDS or figures["peak_mib"] > MOST_MIB for figures in results.values()):
        sys.exit(f"a refusal took over {MOST_SECONDS} s or {MOST_MIB} MiB: {json.dumps(results)}")
    return {**results}


def count(home: Path, query: str) -> int:
    return int(lakerace("sql", query, "--warehouse", home / "lake", "--format=csv")[0].split()[1])


def wide_rows(folder: Path, runs: int) -> dict[str, object]:
    home = emptied(folder / "limits")
    write_lines(home / "in/a", (json.dumps({"id": key, "v": f"{key:08}" * 25_000}) for key in range(12_000)))
    load = lakerace("run", define(home, JSON), "--once")[1]
    assert count(home, "SELECT sum(length(v)) FROM t") == 12_000 * 200_000

    def printing(*arguments: str | Path) -> Callable[[], Figures]:
        return lambda: lakerace(*arguments, "--output", home / "printed")[1]

    sql = ["sql", "--warehouse", str(home / "lake")]
    commands = {
        "read as a table": printing("read", home / "lake/t", "--format=table"),
        "sql, every row": printing(*sql, "SELECT * FROM t", "--format=csv"),
        "sql, half of them": printing(*sql, "SELECT * FROM t WHERE id % 2 = 0", "--format=csv"),
        "sql, one sum": printing(*sql, "SELECT sum(length(v)) FROM t", "--format=csv"),
    }
    return {"load": load, **in_turn(runs, commands)}


def bad_lines(folder: Path, _: int) -> dict[str, object]:
    home, lines = emptied(folder / "limits"), 10_000_000
    write_lines(home / "in/a", ('{"id": 1}' if line == lines else "oops" for line in range(lines + 1)))
    pipeline = define(home, JSON | {"on_error": "dead_letter"})
    figures = lakerace("run", pipeline, "--once", "--set=runtime.memory=256MiB")[1]
    assert [count(home, f"SELECT count(*) FROM {table}") for table in ("t", "rows_rejects")] == [1, lines]
    return {**figures}


def many_files(folder: Path, _: int) -> dict[str, object]:
    home, idle_seconds = emptied(folder / "limits"), 30
    for key in range(20_000):
        write_lines(home / f"in/{key:05}", [json.dumps({"id": key})])
    pipeline = define(home, JSON)
    lakerace("run", pipeline, "--once")
    write_lines(home / "in/last", ['{"id": -1}'])
    with running(pipeline) as job:
        job.wait_for("committed")
        before = job.cpu_seconds()
        time.sleep(idle_seconds)
        idle_share = (job.cpu_seconds() - before) / idle_seconds
    assert count(home, "SELECT count(*) FROM t") == 20_001
    commit = max((home / "lake/t/.hoodie/timeline").glob("*_*.deltacommit"))
    return {"commit_kib": round(commit.stat().st_size / 1024, 1), "idle_percent_of_a_core": round(100 * idle_share, 2)}


def many_commits(folder: Path, runs: int) -> dict[str, object]:
    def reader(commits: int) -> Callable[[], Figures]:
        home = emptied(folder / f"limits-{commits}")
        write_lines(home / "in/a", (json.dumps({"id": key}) for key in range(commits)))
        lakerace("run", define(home, JSON), "--once", "--set=checkpoint.max_records=1")

        def read() -> Figures:
            output, figures = lakerace("read", home / "lake/t", "--since=2000-01-01", "--format=jsonl")
            assert output.count("\n") == commits
            return figures

        return read

    return {**in_turn(runs, {str(commits): reader(commits) for commits in (200, 2000)})}


if __name__ == "__main__":
    benchmarks = [refusals, wide_rows, bad_lines, many_files, many_commits]
    main({benchmark.__name__.replace("_", "-"): benchmark for benchmark in benchmarks}, __doc__)
