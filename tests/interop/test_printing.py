"""What commands print is safe for a terminal, a spreadsheet and a log."""

import csv
import datetime
import json
import os
import subprocess

import pytest
from loads import Load
from support import BINARY, lakerace, output_of

ESCAPES = "\x1b]0;title\x07\x9b2J\r\u202e"
URL = "postgres://app:hunter2@localhost/shop"


def sql(folder, query, *flags):
    return lakerace("sql", "--warehouse", folder, query, *flags)


def has_no_escapes(text):
    return not set(text) & set("\x1b\x07\x9b\u202e")


def test_a_password_on_the_command_line_is_not_printed():
    for arguments in [
        ["validate", URL],
        ["run", "postgres://app:a/b c@hunter2@localhost/shop"],
        ["validate", "p.yaml", URL],
        [URL],
        ["init", "app:hunter2@localhost/shop"],
        ["init", "host=localhost password=hunter2"],
        ["read", "t", f"--as-of={URL}"],
        ["graph", URL, "--log-format=json"],
    ]:
        done = lakerace(*arguments, status=None)
        assert done.returncode and "***" in done.stderr and "hunter2" not in done.stderr, done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "DB_PASSWORD=hunter2",
        f"sources: {{db: '{URL}'}}",
        f"sources: {{db: {{type: '{URL}'}}}}",
        f"sources:\n  {URL}: {{type: postgres}}",
        "sources: {db: {type: postgres, url: x, password:hunter2}}",
        "sources: {db: {type: postgres, url: x, on_error: hunter2}}",
        "sources: {k: {type: kafka, brokers: b, topic: t, format: canal-json, properties: hunter2}}",
        "sources: {f: {type: files, format: parquet, path: 'app:hunter2@localhost/shop'}}",
        "sources: {s: {type: datagen}}\nruntime: {workers: hunter2}",
        f"sources: {{s: {{type: datagen}}}}\nruntime: {{memory: '{URL}'}}",
        "sources: {s: {type: datagen}}\nstorage: aws_secret_access_key=hunter2",
    ],
)
def test_a_password_in_the_wrong_place_is_not_printed(tmp_path, text):
    rest = "\nwarehouse: lake\ntables: {t: {from: db}}" if text.startswith("sources") else ""
    (tmp_path / "p.yaml").write_text(text + rest)
    said = lakerace("validate", tmp_path / "p.yaml", status=2).stderr
    assert "p.yaml:" in said and "hunter2" not in said, said


def test_aliases_and_variables_cannot_multiply_a_long_text(tmp_path):
    (tmp_path / "long").write_text("x" * 200_000)
    for first in ["x" * 200_000, "'${file:long}'"]:
        (tmp_path / "p.yaml").write_text(f"a: &a {first}\nb: [{'*a,' * 60_000}]")
        assert "more than 16 MiB of text" in lakerace("validate", tmp_path / "p.yaml", status=2).stderr


def test_terminal_escapes_in_rows_and_names_are_spelled_out(tmp_path):
    load = Load(tmp_path, format="json", schema={"v": "string"})
    load.put("a", json.dumps({"v": ESCAPES}) + "\n")
    load.run()
    load.put(f"b{ESCAPES}", "bad\n")
    for said in [load.run(status=1), load.run("--log-format=json", status=1)]:
        assert has_no_escapes(said) and "0;title" in said

    table = sql(tmp_path / "lake", f'SELECT v AS "{ESCAPES}" FROM t').stdout
    assert has_no_escapes(table) and table.count(r"\u{1b}]0;title") == 2
    lines = lakerace("read", load.table, "--format=jsonl").stdout
    assert has_no_escapes(lines) and json.loads(lines) == {"v": ESCAPES}

    command = [BINARY, "read", load.table, "--format=csv"]
    assert ESCAPES.encode() in subprocess.check_output(command)
    screen, terminal = os.openpty()
    subprocess.run(command, stdout=terminal, check=True)
    os.close(terminal)
    shown = os.read(screen, 1000).decode()
    os.close(screen)
    assert has_no_escapes(shown) and "0;title" in shown


def test_csv_holds_no_formula_unless_it_is_to_be_exact(tmp_path):
    formulas, others = ["=SUM(A1)", "+a", "-2+3", "@x", " \t=1"], ["-5", "+1.5", "-", "a=b"]
    values = ", ".join(f"('{text}')" for text in formulas + others)
    query = f'SELECT CAST(column1 AS varchar) AS "=v", -1 AS n FROM (VALUES {values})'

    def printed(*flags):
        done = sql(tmp_path, query, "--format=csv", *flags)
        header, *rows = csv.reader(done.stdout.splitlines())
        assert {number for _, number in rows} == {"-1"}
        return [header[0], *(text for text, _ in rows)], done.stderr

    texts, said = printed()
    assert texts == ["'" + text for text in ["=v", *formulas]] + others
    assert "no spreadsheet runs them: 6; --exact" in said
    assert printed("--exact") == (["=v", *formulas, *others], "")


def test_a_table_cuts_long_values_and_says_so(tmp_path):
    query = "SELECT repeat('é', 200000) AS v, concat('a', chr(10), 'bc') AS w"
    done = sql(tmp_path, query)
    rule = f"+{'-' * 1003}+----+"
    rows = [f"| {'v':1001} | w  |", rule, f"| {'é' * 1000}… | a  |", f"| {'':1001} | bc |"]
    assert done.stdout.splitlines() == [rule, *rows, rule]
    assert "long values that were cut: 1" in done.stderr
    assert "é" * 200_000 in sql(tmp_path, query, "--exact").stdout


def test_times_in_seconds_stay_times_in_parquet(tmp_path):
    rows = output_of("sql", "--warehouse", tmp_path, "SELECT CAST('9999-12-31 23:59:59' AS timestamp(0)) AS at")
    assert rows == [{"at": datetime.datetime(9999, 12, 31, 23, 59, 59)}]
