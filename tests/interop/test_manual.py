"""Every example of the manual, the help and `pipelines/`: checked, and run unless it needs a server or a build."""

import contextlib
import hashlib
import json
import re
import shutil
import subprocess

import pytest
import yaml
from jsonschema import Draft7Validator
from support import BINARY, ENVIRONMENT, ROOT, lakerace, read, timeline
from topics import Broker
from views import database

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "".join(page.read_text() for page in PAGES)
# No example connects with these.
VARIABLES = {name: "postgres://user@localhost/shop" for name in ("SHOP_URL", "POSTGRES_URL", "DATABASE_URL")}
VARIABLES |= {"MYSQL_URL": "mysql://user@localhost/shop", "PASSWORD": "p", "KAFKA_PASSWORD": "p"}
VARIABLES |= {"AWS_ENDPOINT": "https://127.0.0.1:1", "AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
NEEDS_MORE = re.compile(r"cargo |docker |kafka-acls|kafka://|DATABASE_URL|--hosts")
# A job without --once gets a few seconds on a free port. With CHECK_ONLY, flags are parsed and nothing is done.
SHELL = r"""set -e
lakerace() {
  if [ -n "$CHECK_ONLY" ]; then "$BINARY" "$@" --help
  elif [[ $1 = run && $* != *--once* ]]; then timeout --preserve-status 4 "$BINARY" "${@/#8080/0}"
  else "$BINARY" "$@"; fi
}
"""
BLOCK = r"^```(\w*)\n(.*?)^```"
PRINTED = {
    "quick-start.md": ["21.00", "7.50"],
    "defining.md": ["pending"],
    "stages.md": ["equal"],
    "history.md": ["free"],
    "time.md": ["window_start"],
    "flink.md": ["sql: |", "odd"],
    "inputs.md": ["orders_2", "accounts,scores"],
}
SOURCE = {"type": "kafka", "brokers": "localhost", "topic": "t", "format": "json"}
SOURCE["schema"] = {"id": "int", "paid_at": "timestamp", "card_number": "string", "amount": "int"}


@pytest.fixture(scope="module")
def schema():
    Draft7Validator.check_schema(schema := json.loads(lakerace("schema").stdout))
    return Draft7Validator(schema)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    shutil.copytree(ROOT / "pipelines", folder / "pipelines", ignore=shutil.ignore_patterns("lake"))
    shutil.copy(folder / "pipelines/shop.yaml", folder)
    lakerace("run", folder / "shop.yaml", "--once")
    return folder


@pytest.fixture
def folder(shop, tmp_path):
    return shutil.copytree(shop, tmp_path / "shop")


def run(script, folder, servers=None):
    check_only = not servers and bool(NEEDS_MORE.search(script))
    if check_only:
        subprocess.run(["bash", "-n", "-c", script], check=True)
        ours = re.findall(r"(?:^|\s)lakerace ((?:run|init) .*)|cargo run .*?-- (.*?)(?: &&)?$", script, re.M)
        script = "\n".join(f"lakerace {''.join(command).split('#')[0]}" for command in ours)
    environment = ENVIRONMENT | VARIABLES | (servers or {}) | {"BINARY": BINARY, "CHECK_ONLY": "1" * check_only}
    done = subprocess.run(["bash", "-c", SHELL + script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stderr}"
    return done.stdout


def pipeline(top=None, source=None, table=None):
    tables = {"t": {"from": "s", "key": ["id"]} | (table or {})}
    return {"warehouse": "lake", "sources": {"s": SOURCE | (source or {})}, "tables": tables} | (top or {})


def whole(text):
    """A fragment is put where its keys belong."""
    keys = yaml.safe_load(text)
    if "tables" in keys:
        return text
    if "warehouse" in keys:
        return json.dumps(keys | {"sources": {"s": {"type": "datagen"}}, "tables": {"{table}": {"from": "s"}}})
    return json.dumps(pipeline(source=keys) if "properties" in keys else pipeline(table=keys))


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "recipes.md"], ids=lambda page: page.name)
def test_the_examples_of_a_page(page, schema, folder):
    if page.name == "quick-start.md":
        shutil.rmtree(folder / "lake")
    printed = ""
    for language, text in re.findall(BLOCK, page.read_text(), re.M | re.S):
        if language == "yaml":
            file = folder / (re.findall(r"^# (\w+\.yaml)", text) or ["example.yaml"])[0]
            file.write_text(whole(text))
            schema.validate(yaml.safe_load(file.read_text()))
            lakerace("validate", file, environment=ENVIRONMENT | VARIABLES)
        elif language == "sh":
            printed += run(text, folder)
        elif script := re.match(r"-- (\w+\.sql)", text):
            (folder / script[1]).write_text(text)
        else:
            assert language in ("", "sql")
    assert [words for words in PRINTED.get(page.name, []) if words not in printed] == []


def test_the_recipes_from_top_to_bottom(db, schema, tmp_path):
    said = []
    with Broker() as broker, contextlib.chdir(tmp_path):
        changes = [{"id": 1, "plan": "outdated", "version": 4}, {"id": 2, "plan": "business", "version": 6}]
        broker.send(broker.create("accounts"), *changes)
        variables = {"DATABASE_URL": db.url, "KAFKA_BROKERS": broker.facts["brokers"]}
        for language, text in re.findall(BLOCK, (ROOT / "docs/recipes.md").read_text(), re.M | re.S):
            if language == "yaml":
                file = tmp_path / re.match(r"# ([\w.]+)", text)[1]
                file.write_text(file.read_text() + text if "at its end" in text else text)
                schema.validate(yaml.safe_load(file.read_text()))
            elif language == "sh":
                said.append(run(text, tmp_path, variables))
            elif text.startswith("-- in Postgres"):
                db.sql(text)
            else:
                said.append(str(sorted(database().execute(text.replace("INSTALL iceberg;", "")).fetchall())))
    printed = re.sub(r" +", " ", "".join(said))
    expected = ["customers: equal, 2 rows", "[(1, 'gold'), (2, 'free')]", "| gold | 19.99 |", "db.public.events_2"]
    expected += [
        hashlib.md5(b"one@example.com").hexdigest(),
        "| 1 | team | 5 |",
        "| 2 | business | 6 |",
        "| b | 250c | 250 |",
    ]
    assert [words for words in expected if words not in printed] == []
    assert [row["id"] for row in read(tmp_path / "lake/customer_history")] == [1, 1]


def test_the_examples_of_each_command(folder):
    (folder / "orders.csv").write_text("id\n1\n")
    commands = re.findall(r"^  (\w+)  ", lakerace("--help").stdout, re.M)
    assert len(commands) > 15
    for command in commands[:-1]:
        text = lakerace(command, "--help").stdout
        assert [flag for flag in re.findall(r"--[a-z-]+", text) if flag not in MANUAL] == [] and f"`{command}" in MANUAL
        examples = re.findall(rf"^  (lakerace {command}\b.*)", text, re.M)
        assert examples, command
        for example in examples:
            saved = [one["instant"] for one in timeline(folder / "lake/ods_orders") if one["action"] == "savepoint"]
            run(re.sub(r"\d{17}", "".join(saved), example), folder)


def test_the_schema_takes_the_shipped_pipelines_and_what_variables_stand_for(schema):
    for file in (ROOT / "pipelines").glob("*.yaml"):
        schema.validate(yaml.safe_load(file.read_text()))
    table = {"key": "id", "type": "${TYPE}", "index": {"buckets": 4}, "drop_duplicates": {"within": "3d"}}
    source = {"schema_registry": {"url": "u"}, "properties": {"a": 1}, "special_values": "reject"}
    schema.validate(pipeline({"runtime": {"workers": "${N}", "memory": "1.5 GiB"}}, source, table))


@pytest.mark.parametrize(
    "mistake",
    [
        pipeline(top={"warehous": "lake"}),
        pipeline(top={"checkpoint": {"interval": 5}}),
        pipeline(top={"runtime": {"workers": "many"}}),
        pipeline(source={"type": "kafak"}),
        pipeline(source={"slot": "of_postgres"}),
        pipeline(source={"format": "xml"}),
        pipeline(top={"sources": {"s": {"type": "postgres"}}}),
        pipeline(table={"index": "bloom"}),
        pipeline(table={"compaction": {"commits": 5}}),
    ],
)
def test_the_schema_refuses_what_validate_refuses(mistake, schema, tmp_path):
    (tmp_path / "p.yaml").write_text(json.dumps(mistake))
    lakerace("validate", tmp_path / "p.yaml", status=2)
    assert not schema.is_valid(mistake)


def test_the_manual_names_every_key_and_every_metric(schema):
    def keys(part):
        inner = part.values() if isinstance(part, dict) else part if isinstance(part, list) else []
        own = part.get("properties", {}) if isinstance(part, dict) and "additionalProperties" in part else {}
        return {*own, *(key for one in inner for key in keys(one))}

    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", MANUAL))))
    assert len(keys(schema.schema)) > 70 and keys(schema.schema) - quoted == set()
    metrics = set(re.findall(r'\(\s*"(\w+)",\s+(?:"[A-Z0]|help)', (ROOT / "src/monitor/metrics.rs").read_text()))
    tables = (ROOT / "docs/operations.md").read_text().split("## Metrics")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", tables, re.M)
    assert metrics == set(re.findall(r"\w+", " ".join(cells)))


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], page.name
