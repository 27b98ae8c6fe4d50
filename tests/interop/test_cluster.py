"""One pipeline on three processes, with its tables on S3."""

import contextlib
import json
import random
import resource
import signal
import socket
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cable import Cable, connect
from clusters import SECRET, Cluster
from live import Job, Server
from support import ordered, read

SHOP = {"type": "datagen", "events": 30000}
TABLES = {
    "{table}": {"from": "db"},
    "orders": {"from": "db.orders", "ordering": "updated_at", "partition_by": ["region"]},
    "joined": {"sql": "SELECT o.id, amount, region, segment FROM orders o LEFT JOIN customers c ON customer_id = c.id"},
    "sums": {"sql": "SELECT region, segment, sum(amount) AS total, max(id) AS last FROM joined GROUP BY ALL"},
    "copied": {"from": "other.orders", "type": "copy_on_write", "index": {"buckets": 4}},
    "log": {"from": "other.customers", "operation": "insert"},
    "versions": {"from": "other.orders", "history": True, "ordering": "updated_at"},
    "marked": {"from": "other.orders", "deletes": "mark"},
}
TABLES["orders"] |= {"compaction": {"delta_commits": 3}, "cleaning": {"retain_commits": 2}}
NAMES = ["customers", "orders", "joined", "sums", "copied", "log", "versions", "marked"]


def pipeline(folder, **top):
    job = Job(folder, SHOP, TABLES, **top)
    job.pipeline["sources"]["other"] = SHOP | {"seed": 1}
    return job


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    job = pipeline(tmp_path_factory.mktemp("alone"))
    job.once()
    return {name: read(job.table(name)) for name in NAMES}


def shop_cluster(folder, size, **top):
    return Cluster(folder, size, pipeline, **top)


PACED = ["--set=sources.db.rate=1500", "--set=sources.other.rate=1500"]


@pytest.mark.parametrize("fault", ["killed", "frozen", "cut off"])
def test_a_lost_process_ends_all_and_two_then_finish_the_tables(tmp_path, s3, expected, hudi_rs, fault):
    with shop_cluster(tmp_path, 3, **s3.settings()) as three:
        cables = [Cable(host) for host in three.hosts[:2]]
        first, second = three.start(0, *PACED), three.start(1, *PACED)
        third = three.start(2, *PACED, hosts=[cable.address for cable in cables] + three.hosts[2:])
        first.wait_for(lambda: "sums: committed" in first.log() and "orders: compacted" in first.log())
        second.wait_for(lambda: "copied: committed" in second.log())
        if fault == "cut off":
            for cable in cables:
                cable.is_cut = True
        else:
            lost = first if fault == "killed" else third
            lost.process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            three.jobs.remove(lost)
        three.assert_all_end(1, within=20)
        assert ("has ended" if fault == "killed" else "has been silent for 10 s") in three.logs()

        with shop_cluster(tmp_path, 2, **s3.settings()) as two:
            two.run_once(0)
        if fault == "frozen":
            third.process.send_signal(signal.SIGCONT)
            assert third.process.wait(20) == 1
    for name in NAMES:
        s3.assert_holds(name, expected[name], hudi_rs)


def test_strangers_and_misfits_are_turned_away_and_a_signal_to_one_stops_all(tmp_path, s3, expected, hudi_rs):
    def pester():
        rng = random.Random(3)
        for data in [
            b"GET / HTTP/1.1\r\nHost: x\r\n\r\n",
            rng.randbytes(9999),
            b"lakerace link 2\n" + rng.randbytes(99),
        ]:
            with connect(three.hosts[0]) as stranger, contextlib.suppress(ConnectionError):
                stranger.sendall(data)
                assert len(stranger.makefile("rb").read()) <= 80
        return connect(three.hosts[0])

    with shop_cluster(tmp_path, 3, **s3.settings()) as three:
        first = three.start(0, *PACED)
        first.wait_for(lambda: "waiting for the others" in first.log())
        with pester():
            for flags, saying in [
                ([*PACED, "--set=runtime.secret=another secret, as long"], "has another `runtime.secret`"),
                ([], "runs another pipeline: they differ in `sources.db`"),
            ]:
                misfit = three.start(1, *flags)
                assert misfit.process.wait(60) == 1 and saying in misfit.log()
                first.wait_for(lambda saying=saying: f"was turned away, as it {saying}" in first.log())
            three.start(1, *PACED)
            three.start(2, *PACED)
            first.wait_for(lambda: "sums: committed" in first.log())
        with pester():
            commits = first.log().count("sums: committed")
            first.wait_for(lambda: first.log().count("sums: committed") > commits)
        three.jobs[2].process.terminate()
        # A supervisor signals each, and the first signal that a process gets is not its second.
        time.sleep(0.3)
        three.jobs[1].process.terminate()
        three.assert_all_end(0)
        assert SECRET not in three.logs()
        for at in range(3):
            three.start(at, "--once", "--set=runtime.memory=64MiB")
        three.assert_all_end(0)
    for name in NAMES:
        s3.assert_holds(name, expected[name], hudi_rs)


def small_cluster(folder, size, **top):
    """Its processes read one file into one folder, unless `top` or the test says otherwise."""
    (folder / "in").write_text("".join(json.dumps({"id": number}) + "\n" for number in range(200)))
    cluster = shop_cluster(folder, size, **{"warehouse": str(folder / "lake")} | top)
    for job in cluster.jobs:
        job.pipeline["sources"] = {"db": {"type": "files", "path": "../in", "format": "json", "schema": {"id": "int"}}}
        job.pipeline["tables"] = {"t": {"from": "db", "key": ["id"]}}
    return cluster


class Tap(Cable):
    """Keeps what passes to the server."""

    def __init__(self, to):
        self.seen = bytearray()
        super().__init__(to)

    def admit_request(self, data):
        self.seen += data


@pytest.mark.parametrize("lacks_files", [False, True])
def test_both_processes_decode_files_and_the_link_shows_no_row(tmp_path, hudi_rs, lacks_files):
    rng, lines, last = random.Random(5), [], {}
    for number in range(120_000):
        row = {"id": rng.randrange(5000), "v": f"plain text {number}"}
        is_bad = number % 40_000 == 39_000
        lines.append(json.dumps(row | {"id": "bad"} if is_bad else row))
        last |= {} if is_bad else {row["id"]: row}
    with small_cluster(tmp_path, 2) as two:
        tap = Tap(two.hosts[0])
        for at, job in enumerate(two.jobs):
            (job.folder / "rows").write_text("" if at and lacks_files else "\n".join(lines) + "\n")
            job.pipeline["sources"]["db"] |= {"path": "rows", "on_error": "dead_letter"}
            job.pipeline["sources"]["db"]["schema"]["v"] = "string"
            job.pipeline["tables"]["log"] = {"from": "db", "operation": "insert"}
            job.pipeline["runtime"]["memory"] = "32MiB"
            two.start(at, "--once", hosts=[tap.address, two.hosts[1]] if at else None)
        two.assert_all_end(0)
        decoded = two.decoded_by(1)
    assert (decoded == 0) == lacks_files
    assert tap.seen and b"plain text" not in tap.seen
    assert hudi_rs.read(tmp_path / "lake/t") == ordered(last.values())
    assert len({row["v"] for row in hudi_rs.read(tmp_path / "lake/log")}) == len(read(tmp_path / "lake/log")) == 119_997
    assert [row["position"] for row in read(tmp_path / "lake/db_rejects")] == [
        "rows:119001",
        "rows:39001",
        "rows:79001",
    ]


@pytest.mark.parametrize("layout", ["row groups", "offset index", "one large row group", "another file"])
def test_both_processes_read_ranges_of_parquet_files(tmp_path, hudi_rs, layout):
    rng, count, bad = random.Random(7), 150_000, 149_000
    rows = [
        {"id": None if number == bad else rng.randrange(5000), "v": f"text {number}", "tags": [number] * (number % 3)}
        for number in range(count)
    ]
    options = {"row_group_size": 4000 if layout == "row groups" else count, "data_page_size": 30_000}
    options["write_page_index"] = layout in ("offset index", "another file")
    tables = {"t": {"from": "db", "key": ["id"]}, "log": {"from": "db", "operation": "insert"}}
    tables["log"]["columns"] = {"row": "CAST(right(_source.position, 9) AS int)"}
    source = {"type": "files", "path": "rows", "format": "parquet", "on_error": "dead_letter"}
    with Cluster.of(tmp_path, 2, source, tables) as two:
        for at, job in enumerate(two.jobs):
            own = rows[::-1] if at and layout == "another file" else rows
            pq.write_table(pa.Table.from_pylist(own), job.folder / "rows", **options)
        two.start_all("--once", "--set=runtime.memory=16MiB")
        two.assert_all_end(0)
        assert (two.decoded_by(1) > 0) == (layout in ("row groups", "offset index"))
    last = {row["id"]: row for row in rows if row["id"] is not None}
    assert hudi_rs.read(tmp_path / "lake/t") == ordered(last.values())
    assert read(tmp_path / "lake/log") == ordered(row | {"row": at + 1} for at, row in enumerate(rows))
    assert [row["position"] for row in read(tmp_path / "lake/db_rejects")] == [f"rows, row {bad + 1}"]


@pytest.mark.parametrize("form", ["json", "csv"])
def test_the_records_before_one_that_is_too_long_are_committed_and_none_is_passed_over(tmp_path, form):
    long = 23_456
    rows = [{"id": at, "v": "x" * 3000 if at == long else f"one line\nand another, {at}"} for at in range(90_000)]
    lines = map(json.dumps, rows) if form == "json" else ["id,v", *(f'{row["id"]},"{row["v"]}"' for row in rows)]
    (tmp_path / "rows").write_text("\n".join(lines) + "\n")
    source = {"type": "files", "path": "../rows", "format": form, "schema": {"id": "int", "v": "string"}}
    for most, status, expected in [("2KiB", 1, rows[:long]), ("4KiB", 0, rows)]:
        tables = {"log": {"from": "db", "operation": "insert"}}
        with Cluster.of(tmp_path, 2, source | {"max_record_size": most}, tables) as two:
            two.start_all("--once", "--set=runtime.memory=128MiB")
            two.assert_all_end(status)
            assert ("is longer than `max_record_size`" in two.logs()) == bool(status)
        assert read(tmp_path / "lake/log") == ordered(expected)


def test_a_page_that_is_too_large_is_refused_when_an_offset_index_leads_to_it(tmp_path):
    pq.write_table(pa.table({"v": ["x" * 100_000]}), tmp_path / "rows", write_page_index=True, use_dictionary=False)
    source = {"type": "files", "path": "../rows", "format": "parquet", "max_record_size": "1KiB"}
    with Cluster.of(tmp_path, 2, source, {"t": {"from": "db", "operation": "insert"}}) as two:
        two.run_once(1)
        assert "a page unpacks to" in two.logs()


def test_the_health_of_each_process_tells_of_the_whole_job(tmp_path):
    with small_cluster(tmp_path, 2) as two:
        for at, job in enumerate(two.jobs):
            job.pipeline["sources"]["db"]["schema"]["v"] = "int"
            job.pipeline["tables"]["q"] = {"sql": "SELECT id, 1 / v AS x FROM t"}
            job.serve(f"--hosts={','.join(two.hosts)}", f"--process={at}")
        for line, status in [('{"id": 200, "v": 0}', 503), ('{"id": 200, "v": 1}', 200)]:
            with (tmp_path / "in").open("a") as file:
                file.write(line + "\n")
            for job in two.jobs:
                job.wait_for(lambda job=job, status=status: job.get("health")[0] == status)
                assert ("id = 200" in job.get("health")[1]) == (status == 503)


def test_a_failure_in_another_process_stops_its_table_and_fails_all(tmp_path, s3):
    with small_cluster(tmp_path, 2, **s3.settings()) as two:
        for job in two.jobs:
            job.pipeline["tables"]["q"] = {"sql": "SELECT id, 1 / (max(id) - 77) AS x FROM t GROUP BY id"}
        two.run_once(1)
        assert "for the row (id = 77" in two.jobs[0].log() and "process 0 at" in two.jobs[1].log()
    assert len(s3.read("t")) == 200


def test_a_process_whose_warehouse_is_another_store_writes_nothing(tmp_path, s3):
    with Server("s3") as other, small_cluster(tmp_path, 3, **s3.settings()) as three:
        three.jobs[2].pipeline["storage"] = other.facts["storage"]
        three.run_once(2)
        for job in three.jobs:
            assert f"process 2 at {three.hosts[2]} reports: {s3.url}/t is not the same storage" in job.log()
    assert s3.read("t") == []


def test_a_process_whose_warehouse_is_another_disk_writes_nothing(tmp_path):
    with small_cluster(tmp_path, 2, warehouse="/proc/self/cwd/lake") as two:
        for at, job in enumerate(two.jobs):
            with contextlib.chdir(job.folder):
                two.start(at, "--once")
        two.assert_all_end(2)
        assert "is not the same storage" in two.jobs[0].log()
        assert not (two.jobs[1].folder / "lake/t").exists() and read(two.jobs[0].folder / "lake/t") == []


def test_once_is_for_all_processes_or_none(tmp_path):
    with small_cluster(tmp_path, 2) as two:
        first, second = two.start(0), two.start(1, "--once")
        assert second.process.wait(60) == 1
        assert "was started without `--once`, and this with it" in second.log()
        first.wait_for(lambda: "was started with `--once`, and this without it" in first.log())


def test_a_wrong_key_is_reported_as_that_of_its_process(tmp_path, s3):
    with small_cluster(tmp_path, 2, **s3.settings()) as two:
        two.jobs[1].pipeline["storage"] = s3.options | {"aws_secret_access_key": "not the key"}
        two.run_once(1)
        for job in two.jobs:
            assert f"process 1 at {two.hosts[1]} reports: cannot read {s3.url}/t/" in job.log()


def test_state_that_spills_in_a_cluster_is_restored_by_one_process(tmp_path):
    tables = {
        "t": {"from": "db", "key": ["id"]},
        "q": {"sql": "SELECT a.id FROM t a JOIN t b ON a.id = b.id + 1", "key": ["id"]},
    }
    with small_cluster(tmp_path, 2) as two:
        (tmp_path / "in").write_text("".join(json.dumps({"id": number}) + "\n" for number in range(80_000)))
        for at, job in enumerate(two.jobs):
            job.pipeline["tables"] = tables
            two.start(at, "--once", "--set=runtime.memory=1MiB")
        two.assert_all_end(0)
        with (tmp_path / "in").open("a") as file:
            file.writelines(json.dumps({"id": number}) + "\n" for number in range(79_000, 81_000))
        alone = two.jobs[0].start("--once")
        assert alone.process.wait(120) == 0, alone.log()
        assert "q: computed its query from a snapshot" in alone.log() and "no longer fits" not in alone.log()
        assert [len(read(tmp_path / "lake" / name)) for name in tables] == [81_000, 80_999]


def test_a_pipeline_that_contradicts_a_table_ends_all_with_status_2(tmp_path):
    with small_cluster(tmp_path, 3) as three:
        three.run_once(0)
        for job in three.jobs:
            job.pipeline["tables"]["t"]["type"] = "copy_on_write"
        three.run_once(2)
        assert "process 0 at" in three.jobs[2].log() and "copy_on_write" in three.jobs[2].log()


def test_thirty_stages_on_three_processes_of_eight_workers_need_under_1024_files(tmp_path):
    stages = {f"q{number}": {"sql": f"SELECT count(*) + {number} AS n FROM t"} for number in range(30)}
    with small_cluster(tmp_path, 3) as three:
        for at, job in enumerate(three.jobs):
            job.pipeline["tables"] |= stages
            three.start(at, "--once", "--workers=8")
            resource.prlimit(job.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
        three.assert_all_end(0)
    assert [read(tmp_path / "lake" / name) for name in stages] == [[{"n": 200 + number}] for number in range(30)]


def test_two_processes_have_one_connection_whatever_the_pipeline_and_its_end_ends_both(tmp_path):
    stages = {f"q{number}": {"sql": f"SELECT count(*) + {number} AS n FROM t"} for number in range(10)}
    with small_cluster(tmp_path, 2) as two:
        for job in two.jobs:
            job.pipeline["tables"] |= stages
        cable = Cable(two.hosts[0])
        first = two.start(0)
        first.wait_for(lambda: "waiting for the others" in first.log())
        two.start(1, hosts=[cable.address, two.hosts[1]])
        first.wait_for(lambda: all(f"{name}: committed" in first.log() for name in stages))
        assert read(tmp_path / "lake/q9") == [{"n": 209}]
        assert len(cable.ends) == 2
        for end in cable.ends:
            end.shutdown(socket.SHUT_RDWR)
        two.assert_all_end(1)
        assert "has ended, or cannot be reached" in first.log()
