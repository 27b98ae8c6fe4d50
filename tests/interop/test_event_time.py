"""Windows and joins by time, against DuckDB, under late rows, kills and expiry."""

import datetime
import json
import random
import shutil

import pytest
from live import Job
from stages import assert_equals_query, is_current, judge, standing

ROWS = {"n": "bigint", "g": "string", "v": "int", "ts": "timestamp(3)"}
COLUMNS = {"clicks": ROWS, "views": ROWS, "rates": ROWS}
MINUTES = "INTERVAL '{}' MINUTE".format
BUCKET = "time_bucket(INTERVAL '{} minutes', ts, TIMESTAMP '1970-01-01 00:0{}:00')".format
TIMED = "FROM {} WHERE ts IS NOT NULL".format
SUMS = "SELECT window_start, window_end, g, count(*) AS n, sum(v) AS total FROM {} GROUP BY window_start, window_end, g"
NEAR = f"c.g = w.g AND w.ts BETWEEN c.ts - {MINUTES(3)} AND c.ts + {MINUTES(1)}"
AS_OF = "SELECT c.n, r.v FROM clicks c ASOF {} JOIN {} r ON {} = r.g AND c.ts {} r.ts"
# There, DuckDB finds a partner for a row without a time.
IF_TIMED = "CASE WHEN c.ts IS NOT NULL THEN c.g END"


def window(kind, table, *minutes):
    return f"TABLE({kind}(TABLE {table}, DESCRIPTOR(ts), {', '.join(map(MINUTES, minutes))}))"


def tumbled(table, size, offset=0):
    start = BUCKET(size, offset)
    return f"(SELECT *, {start} AS window_start, window_start + {MINUTES(size)} AS window_end {TIMED(table)})"


HOPPED = f"""(SELECT *, {BUCKET(2, 0)} - to_minutes(2 * i) AS window_start, window_start + {MINUTES(6)} AS window_end
    {TIMED("clicks, range(3) r(i)")})"""
CUMULATED = f"""(SELECT *, {BUCKET(6, 0)} AS window_start, window_start + to_minutes(2 * i) AS window_end
    {TIMED("clicks, range(1, 4) r(i)")} AND window_end > ts)"""
SESSIONS = f"""(SELECT *, min(ts) OVER own AS window_start, max(ts) OVER own + {MINUTES(2)} AS window_end FROM (
    SELECT *, count(*) FILTER (is_first) OVER (PARTITION BY g ORDER BY ts) AS session FROM (
        SELECT *, ts > lag(ts) OVER (PARTITION BY g ORDER BY ts) + {MINUTES(2)} AS is_first {TIMED("clicks")}))
    WINDOW own AS (PARTITION BY g, session))"""
WINDOW_JOIN = "SELECT c.n, w.n AS other, c.window_start FROM {} c LEFT JOIN {} w USING (window_start, window_end, g)"
TOP = """SELECT n, window_start FROM {}
    QUALIFY row_number() OVER (PARTITION BY window_start ORDER BY v DESC NULLS LAST, n) < 3"""

# Each stage's query, DuckDB's if that is another, and whether `event_time` bounds its state.
CASES = {
    "tumbling": (SUMS.format(window("TUMBLE", "clicks", 5)), SUMS.format(tumbled("clicks", 5)), True),
    "with_offset": (SUMS.format(window("TUMBLE", "clicks", 5, 2)), SUMS.format(tumbled("clicks", 5, 2)), True),
    "hopping": (SUMS.format(window("HOP", "clicks", 2, 6)), SUMS.format(HOPPED), True),
    "cumulating": (SUMS.format(window("CUMULATE", "clicks", 2, 6)), SUMS.format(CUMULATED), True),
    "sessions": (SUMS.format(window("SESSION", "clicks PARTITION BY g", 2)), SUMS.format(SESSIONS), False),
    "of_updates": (SUMS.format(window("TUMBLE", "rates", 5)), SUMS.format(tumbled("rates", 5)), False),
    "grouped": (
        f"SELECT TUMBLE_END(ts, {MINUTES(5)}) AS until, median(v) AS m FROM clicks GROUP BY TUMBLE(ts, {MINUTES(5)})",
        f"SELECT window_end AS until, median(v) AS m FROM {tumbled('clicks', 5)} GROUP BY 1",
        True,
    ),
    "by_minute": ("SELECT date_trunc('minute', ts) AS minute, max(v) AS most FROM clicks GROUP BY 1", None, True),
    "window_top": (TOP.format(window("TUMBLE", "clicks", 5)), TOP.format(tumbled("clicks", 5)), True),
    "window_join": (
        WINDOW_JOIN.format(window("TUMBLE", "clicks", 3), window("TUMBLE", "views", 3)),
        WINDOW_JOIN.format(tumbled("clicks", 3), tumbled("views", 3)),
        True,
    ),
    "interval_join": (f"SELECT c.n, c.ts, w.n AS other FROM clicks c JOIN views w ON {NEAR}", None, True),
    "left_interval_join": (f"SELECT c.n, c.ts, w.n AS other FROM clicks c LEFT JOIN views w ON {NEAR}", None, True),
    "unseen": (f"SELECT n, ts FROM clicks c WHERE NOT EXISTS (SELECT 1 FROM views w WHERE {NEAR})", None, True),
    "as_of": (AS_OF.format("", "views", "c.g", ">="), AS_OF.format("", "views", IF_TIMED, ">="), False),
    "as_of_updates": (AS_OF.format("LEFT", "rates", "c.g", "<"), AS_OF.format("LEFT", "rates", IF_TIMED, "<"), False),
    "temporal": (
        "SELECT c.n, r.v FROM clicks c LEFT JOIN views FOR SYSTEM_TIME AS OF c.ts AS r ON c.g = r.g",
        AS_OF.format("LEFT", "views", IF_TIMED, ">="),
        False,
    ),
}


class World:
    """Rows whose times go on with each step, but for some that are late or have none. `rates` is updated."""

    def __init__(self, folder, seed, start):
        self.folder, self.rng, self.judge, self.now = folder, random.Random(seed), judge(), start
        self.start, self.files, self.rows = start, 0, 0
        for table, columns in COLUMNS.items():
            (folder / table).mkdir()
            self.judge.execute(f"CREATE TABLE {table} ({', '.join(map(' '.join, columns.items()))})")

    def time(self, span, share_of_late):
        """No two are the same, since engines break ties in a join as of a time differently."""
        if self.rng.random() < share_of_late / 4:
            return None
        earliest = self.start if self.rng.random() < share_of_late else self.now
        seconds = self.rng.randrange(int((self.now + span - earliest).total_seconds()))
        return str(earliest + datetime.timedelta(seconds=seconds, milliseconds=self.rows % 1000))

    def change(self, span, share_of_late):
        self.files += 1
        for table in COLUMNS:
            records = []
            for _ in range(self.rng.choice([2, 10, 30])):
                self.rows += 1
                key, is_gone = (self.rng.randrange(20), self.rng.random() < 0.2) if table == "rates" else (self.rows, 0)
                row = [key, self.rng.choice("pqr"), self.rng.randrange(9), self.time(span, share_of_late)]
                records.append(dict(zip(ROWS, row, strict=True)) | {"gone": bool(is_gone)})
                self.judge.execute(f"DELETE FROM {table} WHERE n = {key}")
                if not is_gone:
                    self.judge.execute(f"INSERT INTO {table} VALUES (?, ?, ?, ?)", row)
            (self.folder / "next").write_text("".join(json.dumps(record) + "\n" for record in records))
            (self.folder / "next").rename(self.folder / table / f"{self.files:04}")
        self.now += span

    def job(self, stages, **appended):
        appended = {"operation": "insert", "event_time": {"column": "ts", "lateness": "1m"}} | appended
        tables = {name: {"from": name, "columns": {"gone": None}} | appended for name in ("clicks", "views")}
        tables["rates"] = {"from": "rates", "key": ["n"], "delete_when": "gone", "columns": {"gone": None}}
        tables |= {name: {"sql": CASES[name][0]} for name in stages}
        job = Job(self.folder, None, tables, checkpoint={"interval": "50ms"})
        files = {"type": "files", "format": "json", "check_interval": "20ms", "schema": ROWS | {"gone": "boolean"}}
        job.pipeline["sources"] = {name: files | {"path": name} for name in COLUMNS}
        return job

    def has_been_read(self, job):
        files = (standing(job.table(table))[1].get(table, {"files": {}})["files"] for table in COLUMNS)
        return all(read.get(f"{self.files:04}", {}).get("finished") for read in files)

    def check(self, job, reader, name):
        ours, theirs, _ = CASES[name]
        assert_equals_query(reader.read(job.table(name)), self.judge, theirs or ours)


@pytest.mark.parametrize("workers", [1, 3])
def test_each_query_by_time_is_exact_after_late_rows_and_kills(tmp_path, workers, hudi_rs):
    world, flags = World(tmp_path, workers, datetime.datetime(1969, 12, 31, 23)), ["--workers", str(workers)]
    job = world.job(CASES)
    said = job.command("validate")
    bounded = {name for name in CASES if f" {name}: its state is bounded" in f" {said}".replace("\n", " ")}
    assert bounded == {name for name, (*_, is_bounded) in CASES.items() if is_bounded}

    with job.start(*flags):
        for step in range(10):
            commits_before = job.log().count("committed")
            world.change(datetime.timedelta(minutes=15), share_of_late=0.3 * (step % 4 > 1))
            if step % 3 == 0:
                enough = commits_before + world.rng.randrange(1, 8)
                job.wait_for(lambda enough=enough: job.log().count("committed") >= enough)
                job.kill()
                job.start(*flags)
            job.wait_for(lambda: world.has_been_read(job))
            for name in CASES:
                job.wait_for(lambda name=name: "stopped" in job.log() or is_current(job.table(name)))
                assert "stopped" not in job.log(), job.log()
                world.check(job, hudi_rs, name)
        job.stop()
    job.command("verify")


@pytest.mark.parametrize("has_event_time", [False, True])
def test_stages_keep_what_they_have_made_of_expired_rows(tmp_path, has_event_time, hudi_rs):
    today = datetime.datetime.now(datetime.UTC).replace(hour=0, minute=0, second=0, microsecond=0, tzinfo=None)
    # The rows lie around a midnight, so that windows and partners are on both sides of what expires.
    world = World(tmp_path, 7, today - datetime.timedelta(days=20, minutes=11))
    stages = ["with_offset", "hopping", "by_minute", "left_interval_join", "unseen"]
    expire = {"column": "day", "after": "100d", "stages": "keep"}
    columns = {"gone": None, "day": "CAST(ts AS date)"}
    job = world.job(stages, columns=columns, partition_by=["day"], expire=expire)
    for table in ("clicks", "views") * (not has_event_time):
        del job.tables[table]["event_time"]

    def run_and_check(*flags):
        job.once(*flags)
        job.command("verify")
        for name in stages:
            world.check(job, hudi_rs, name)

    for _ in range(3):
        world.change(datetime.timedelta(minutes=8), share_of_late=0.1)
    run_and_check()
    expire["after"] = f"{20 * 86400}s"
    world.start = world.now
    world.change(datetime.timedelta(minutes=8), share_of_late=0)
    run_and_check()
    kept = {row["day"] for row in hudi_rs.read(job.table("clicks"))}
    assert kept - {None} == {world.now.date()}
    # Without snapshots, each stage computes its query anew.
    for name in stages:
        shutil.rmtree(job.table(name) / ".hoodie/.aux/lakerace/state", ignore_errors=True)
    world.change(datetime.timedelta(minutes=8), share_of_late=0.3)
    run_and_check("--workers=3")

    job.tables["hopping"]["type"] = "copy_on_write"
    assert "keeps rows whose input has expired" in job.command("rebuild", "--table=hopping", status=1)
    del job.tables["hopping"]["type"]
    job.tables["total"] = {"sql": "SELECT g, count(*) AS n FROM clicks GROUP BY g"}
    assert "total could not keep what has expired" in job.command("validate", status=2)
