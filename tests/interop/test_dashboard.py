"""The dashboard in Chromium."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from live import Job
from mysql import on
from playwright.sync_api import expect, sync_playwright
from support import lakerace
from test_cluster import small_cluster
from topics import Broker

MARKUP = "<img src=x onerror=alert(1)>"
# Set it to a folder to keep pictures of the dashboard.
PICTURES = os.environ.get("LAKERACE_PICTURES")
IDS = {"type": "files", "path": "in", "format": "json", "schema": {"id": "int"}}
KEYED = {"t": {"from": "db", "key": ["id"]}}
# The points of the graph's lines that lie within a box.
HIDDEN_POINTS = """() => {
  const along = (edge) => [...Array(100).keys()].map((at) => edge.getPointAtLength((edge.getTotalLength() * at) / 100));
  const isWithin = (at, start, length) => at > start + 1 && at < start + length - 1;
  const isHidden = ({ x, y }) => [...document.querySelectorAll('.node')].some((box) =>
    isWithin(x, box.offsetLeft, box.offsetWidth) && isWithin(y, box.offsetTop, box.offsetHeight));
  return [...document.querySelectorAll('.edge')].flatMap(along).filter(isHidden).length;
}"""
ROWS_IN_ARE_THE_SOURCES = """() =>
  document.querySelector('.node').innerText.includes(document.querySelectorAll('#totals dd')[1].innerText)"""


@pytest.fixture(scope="module")
def browser():
    assert shutil.which("chromium"), "chromium is not on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextlib.contextmanager
def dashboard(browser, job, picture=None, width=1400):
    page, faults = browser.new_page(viewport={"width": width, "height": 900}), []
    expect.set_options(timeout=60_000)
    page.on("request", lambda request: request.url.startswith(job.url) or faults.append(request.url))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error.message))
    page.goto(job.url)
    try:
        yield page
    finally:
        if PICTURES and picture:
            page.screenshot(path=Path(PICTURES) / f"{picture}.png", full_page=True)
        page.close()
        assert not faults


def fact(page, name):
    return page.locator(".facts div", has=page.get_by_text(name, exact=True)).locator("dd")


def append(file, *lines):
    with file.open("a") as out:
        out.writelines(f"{line}\n" for line in lines)


def event(table, value):
    return json.dumps({"op": "c", "after": {"id": value}, "source": {"db": "d", "table": table}})


def change_log_job(folder, names, stages=None, **top):
    append(folder / "in", *(event(name, 1) for name in names))
    source = IDS | {"format": "debezium-json", "tables": ["*"]}
    return Job(folder, source, {"{table}": {"from": "db", "key": ["id"]}} | (stages or {}), **top)


def test_it_follows_three_tables(browser, tmp_path):
    tables = {
        "{table}": {"from": "db"},
        "sales": {"sql": "SELECT region, sum(amount) AS a FROM orders GROUP BY region"},
    }
    tables["sales"] |= {"cleaning": {"retain_commits": 2}, "compaction": {"delta_commits": 3}}
    with Job(tmp_path, {"type": "datagen", "rate": 500}, tables) as job, dashboard(browser, job.serve(), "3") as page:
        expect(page.locator(".node b")).to_have_text(["db", "customers", "orders", "sales"])
        expect(page.locator(".edge[marker-end]")).to_have_count(3)
        expect(page.locator(".node").first).to_contain_text(re.compile(r"[1-9]\d+(\.\d)?/s.*backpressure \d+%"))
        page.locator(".node", has_text="sales").click()
        expect(page.locator("#detail-name")).to_have_text("sales")
        expect(page.locator("#chain")).to_contain_text("BucketAssigner")
        expect(page.locator("#sizes")).to_contain_text(re.compile(r"[1-9]≤ \d+ KiB"))
        instants = page.locator("#timeline tbody tr", has_text="deltacommit").locator("td:first-child")
        seen = instants.last.inner_text()
        job.wait_for(lambda: seen not in lakerace("timeline", job.table("sales")).stdout)
        assert seen in lakerace("timeline", job.table("sales"), "--archived").stdout
        expect(instants.last).to_have_text(seen)
        for name in ("Last compaction", "Last clean"):
            expect(fact(page, name)).to_contain_text("ago")
        assert page.evaluate(ROWS_IN_ARE_THE_SOURCES)

        page.hover("#timeline-view")
        expect(page.locator("#paused")).to_contain_text("paused")
        newest, commits = instants.first.inner_text(), fact(page, "Commits").inner_text()
        expect(fact(page, "Commits")).not_to_have_text(commits)
        assert instants.first.inner_text() == newest
        assert page.evaluate(
            "() => (({ scrollWidth, clientWidth }) => scrollWidth <= clientWidth)(timeline.parentElement)"
        )
        page.hover("h1")
        expect(instants.first).not_to_have_text(newest)
        expect(page.locator("#verdict")).to_have_text("running")


def test_the_figures_of_a_job_that_has_gone_are_not_live(browser, tmp_path):
    append(tmp_path / "in", *(json.dumps({"id": number}) for number in range(5000)))
    with Job(tmp_path, IDS, KEYED) as job:
        # Its rows came before the window of its rates, and nothing has asked for them yet.
        job.serve().wait_for(lambda: "committed" in job.log())
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.process.wait(9)
        assert json.loads(job.get("dashboard/job")[1])["job"]["dataflows"][0]["tables"][0]["rows_in"]["rate"] == 0
        with dashboard(browser, job, "gone") as page:
            expect(page).to_have_title("pipeline · lakerace")
            with job.paused():
                expect(page).to_have_title("the job does not answer · pipeline · lakerace")
                expect(page.locator("#age")).to_have_text(re.compile(r"The figures are [\d.]+ s old."))
                expect(fact(page, "Rows in")).to_have_text("–")
                expect(page.locator(".running")).to_have_count(0)
                expect(fact(page, "Was up for")).to_be_visible()
                page.locator("#journal").scroll_into_view_if_needed()
                expect(page.locator("#verdict")).to_be_in_viewport()
            expect(page.locator("#verdict")).to_have_text("running")
            job.stop()
            expect(page.locator("#verdict")).to_have_text("the job has ended")


def test_it_gets_the_reason_when_the_last_table_stops(browser, tmp_path):
    append(tmp_path / "in", '{"id": 1}')
    with Job(tmp_path, IDS, KEYED) as job, dashboard(browser, job.serve()) as page:
        expect(page.locator("#verdict")).to_have_text("running")
        append(tmp_path / "in", '{"id": "two"}')
        expect(page.locator("#verdict")).to_have_text(re.compile("the job has failed|1 stopped"))
        expect(page.locator("#problems")).to_contain_text("in:2: column `id`")
        expect(page.locator("#detail-state")).to_have_text("stopped")
        expect(page.locator("#detail-error")).to_contain_text("in:2: column `id`")


def test_a_chosen_table_of_sixty_is_shown_with_its_lineage(browser, tmp_path):
    stages = {f"s{number:02}": {"sql": f"SELECT id FROM t{number:02}"} for number in range(28)}
    stages["both"] = {"sql": "SELECT a.id FROM s27 a JOIN t28 b ON a.id = b.id"}
    stages["top"] = {"sql": "SELECT a.id FROM both a JOIN t27 b ON a.id = b.id"}
    with change_log_job(tmp_path, [f"t{number:02}" for number in range(30)], stages) as job:
        with dashboard(browser, job.serve(), "60") as page:
            row = page.locator("#tables tbody").get_by_role("button", name="both")
            row.focus()
            page.keyboard.press("Enter")
            shown = ["db", "t27", "t28", "28 other tables", "s27", "both", "top", "27 other stages"]
            expect(page.locator(".node b")).to_have_text(shown)
            expect(page.locator("#lineage dd")).to_have_text(["s27t28", "top"])
            assert page.evaluate(HIDDEN_POINTS) == 0
            page.locator("th button").first.dispatch_event("click")
            expect(page.locator("#tables tbody tr").first).to_contain_text("both")
            expect(row).to_be_focused()
            assert page.url.endswith("#table=both")
            page.set_viewport_size({"width": 600, "height": 900})
            page.reload()
            expect(page.locator(".node.selected")).to_contain_text("both")
            expect(page.locator(".node.selected")).to_be_in_viewport(ratio=1)


def test_a_phone_shows_names_lags_and_rejected_records(browser, tmp_path):
    append(tmp_path / "in", '{"id": 1}', "broken")
    tables = {"a_table_with_a_name_that_is_far_too_long_for_a_phone": KEYED["t"]}
    with (
        Job(tmp_path, IDS | {"on_error": "dead_letter"}, tables) as job,
        dashboard(browser, job.serve(), "390", 390) as page,
    ):
        expect(page.locator("#problems")).to_contain_text("1 rejected since the job started")
        warning = page.locator("#journal span", has_text="new rejected records")
        assert warning.bounding_box()["width"] > 300
        for cell in (page.locator("#tables tbody td").nth(at).bounding_box() for at in range(3)):
            assert 0 <= cell["x"] and cell["x"] + cell["width"] <= 390
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_of_200_tables_it_shows_markup_as_text(browser, tmp_path):
    top = {"name": f'{MARKUP}"\\\n', "warehouse": MARKUP}
    names = [*(f"t{number:03}" for number in range(199)), MARKUP]
    with change_log_job(tmp_path, names, **top) as job, dashboard(browser, job.serve(), "200") as page:
        rows = page.locator("#tables tbody tr")
        expect(rows).to_have_count(200)
        expect(page.locator(".node b").last).to_have_text("199 other tables")
        job.wait_for(lambda: job.log().count("committed") == 200)
        append(tmp_path / "in", event(MARKUP, MARKUP))
        expect(rows.first).to_contain_text("_img_src_x_onerror_alert_1__stopped")
        page.fill("#filter", "T19")
        expect(rows).to_have_count(9)
        page.fill("#filter", "")
        rows.first.click()
        for part in ("#name", "#problems", "#journal", "#location", "#detail-error"):
            expect(page.locator(part)).to_contain_text(MARKUP)
        expect(page.locator("img")).to_have_count(0)
        assert job.metric("info", pipeline=top["name"]) == 1


def follow_an_outage(browser, job, server, state):
    """The page tells of the server's absence and of its return."""
    with dashboard(browser, job.serve()) as page:
        expect(page.locator("#verdict")).to_have_text("running")
        server.stop(kill=True)
        try:
            expect(page.locator("#verdict")).to_have_text(re.compile(rf"^(\d ({state}))+$"))
            expect(page.locator("#detail-error")).not_to_be_empty()
        finally:
            server.start()
        expect(page.locator("#verdict")).to_have_text("running")
        expect(page.locator("#problems")).to_be_hidden()


def test_a_broker_that_is_away(browser, tmp_path):
    with Broker() as broker:
        source = broker.source(broker.create(), format="json", schema=IDS["schema"])
        with Job(tmp_path, source, KEYED) as job:
            follow_an_outage(browser, job, broker, "retrying|waiting")


@on("mariadb")
def test_a_database_that_is_away(browser, mysql):
    mysql.run("CREATE TABLE t (id int PRIMARY KEY)")
    with mysql.job() as job:
        follow_an_outage(browser, job, mysql.server, "retrying|waiting")


def test_a_store_that_is_away(browser, tmp_path, s3, s3_server):
    with Job(tmp_path, {"type": "datagen", "rate": 50}, {"t": {"from": "db.orders"}}, **s3.settings()) as job:
        follow_an_outage(browser, job, s3_server, "waiting")


def test_a_hudi_source_that_has_lost_commits(browser, tmp_path):
    append(tmp_path / "in", '{"id": 1}')
    writer = Job(tmp_path, IDS, KEYED)
    writer.once()
    (tmp_path / "reader").mkdir()
    with Job(tmp_path / "reader", {"type": "hudi", "path": "../lake/t"}, {"copy": {"from": "db"}}) as job:
        job.pipeline["sources"]["other"], job.tables["other"] = IDS | {"path": "../in"}, KEYED["t"] | {"from": "other"}
        with dashboard(browser, job.serve()) as page:
            expect(page.locator(".node").first).to_contain_text("dbhudi")
            job.wait_for_rows("copy", [{"id": 1}])
            expect(page.locator("#verdict")).to_have_text("running")
            writer.table("t").rename(tmp_path / "away")
            expect(page.locator("#verdict")).to_have_text(re.compile("stopped|retrying"))
            expect(page.locator("#problems")).to_contain_text("lake/t")


def test_each_process_of_a_cluster_tells_of_the_others(browser, tmp_path):
    with small_cluster(tmp_path, 2) as two:
        for at, job in enumerate(two.jobs):
            job.pipeline["tables"]["q"] = {"sql": "SELECT id, 1 / (id - 200) AS x FROM t"}
            job.serve(f"--hosts={','.join(two.hosts)}", f"--process={at}")
        with dashboard(browser, two.jobs[1]) as page:
            expect(page.locator("#verdict")).to_have_text("running")
            append(tmp_path / "in", '{"id": 200}')
            expect(page.locator("#verdict")).to_have_text("1 in other processes")
            expect(page.locator("#problems")).to_contain_text("id = 200")
