"""Nexmark: a seeded stream of people, auctions and bids, and its queries as Flink and DuckDB spell them.

The queries are those of https://github.com/nexmark/nexmark that Flink runs without a function of its own or processing
time. Of 50 events, 1 is a person, 3 are auctions and 46 are bids. An event comes every millisecond.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import duckdb

TABLES = {
    "person": "id BIGINT, name STRING, emailAddress STRING, creditCard STRING, city STRING, state STRING",
    "auction": "id BIGINT, itemName STRING, description STRING, initialBid BIGINT, reserve BIGINT, "
    "expires TIMESTAMP(3), seller BIGINT, category BIGINT",
    "bid": "auction BIGINT, bidder BIGINT, price BIGINT, channel STRING, url STRING",
}
# No two bids of an auction have one price, so each query has one right result.
VALUES = {
    "person": """people AS id, 'name ' || pick(n, 1, 100) AS name, text(n, 7) || '@example.com' AS emailAddress,
        text(n, 16) AS creditCard, 'city ' || pick(n, 2, 10) AS city,
        ['AZ', 'CA', 'ID', 'OR', 'WA', 'WY'][1 + pick(n, 3, 6)] AS state, ts AS dateTime, text(n, 130) AS extra
        FROM events WHERE n % 50 = 0""",
    "auction": """n // 50 * 3 + n % 50 - 1 AS id, text(n, 20) AS itemName, text(n, 100) AS description,
        pick(n, 1, 10000) AS initialBid, 10000 + pick(n, 2, 10000) AS reserve,
        ts + to_milliseconds(1 + pick(n, 3, 3400)) AS expires, recent(n, 4, people, 1000, 4) AS seller,
        10 + pick(n, 5, 5) AS category, ts AS dateTime, text(n, 330) AS extra
        FROM events WHERE n % 50 BETWEEN 1 AND 3""",
    "bid": """recent(n, 1, people * 3 + 2, 100, 2) AS auction, recent(n, 2, people, 1000, 4) AS bidder,
        (floor(10 ** (pick(n, 3, 4500) / 1000))::BIGINT - 1) * 4096 + n % 4096 AS price,
        if(pick(n, 4, 2) = 0, ['Google', 'Facebook', 'Baidu', 'Apple'][1 + pick(n, 5, 4)],
            'channel-' || pick(n, 5, 10000)) AS channel,
        'https://example.com/' || text(n, 5) || '/a/b/item.htm?query=1'
            || if(n % 9 = 0, '', '&channel_id=' || n % 997) AS url,
        ts AS dateTime, text(n, 70) AS extra FROM events WHERE n % 50 > 3""",
}
GENERATOR = """
CREATE TEMP MACRO pick(n, purpose, count) AS (hash(n * 8 + purpose) % count)::BIGINT;
CREATE TEMP MACRO text(n, length) AS
    left(concat_ws('', md5(n || 'a'), md5(n || 'b'), repeat(md5(n || 'c'), length // 32)), length);
CREATE TEMP MACRO recent(n, purpose, last, count, odds) AS
    if(pick(n, purpose + 8, odds) > 0, last // 100 * 100, greatest(0, last - pick(n, purpose, count)));
"""
SPELLINGS = """
CREATE TEMP MACRO date_format(t, pattern) AS strftime(t, if(pattern = 'HH:mm', '%H:%M', '%Y-%m-%d'));
CREATE TEMP MACRO split_index(text, delimiter, place) AS string_split(text, delimiter)[place + 1];
CREATE TEMP MACRO mod(a, b) AS a % b;
CREATE TEMP MACRO bucket(t, seconds) AS time_bucket(to_seconds(seconds), t);
"""


@dataclass
class Query:
    columns: str
    sql: str
    # Of a result whose rows change.
    key: str = ""
    duckdb: str = ""


BID = "auction BIGINT, bidder BIGINT, price BIGINT"
WHOLE_BID = f"{BID}, channel STRING, url STRING, dateTime TIMESTAMP(3), extra STRING"
WITH_AUCTION = """itemName STRING, description STRING, initialBid BIGINT, reserve BIGINT, began TIMESTAMP(3),
    expires TIMESTAMP(3), seller BIGINT, category BIGINT, auction_extra STRING"""
OF_AUCTION = "A.itemName, A.description, A.initialBid, A.reserve, A.dateTime AS began, A.expires, A.seller, A.category"
OF_BID = "auction, bidder, price, channel, url, dateTime, extra"
IN_TIME = "FROM auction A, bid B WHERE A.id = B.auction AND B.dateTime BETWEEN A.dateTime AND A.expires"
DAY = "DATE_FORMAT(dateTime, 'yyyy-MM-dd')"
RANKS = ["", "price < 10000", "price >= 10000 AND price < 1000000", "price >= 1000000"]


def tumble(table: str) -> str:
    return f"TABLE(TUMBLE(TABLE {table}, DESCRIPTOR(dateTime), INTERVAL '10' SECOND))"


def tumbled(table: str) -> str:
    bounds = "bucket(dateTime, 10) AS window_start, window_start + INTERVAL 10 SECOND AS window_end"
    return f"(SELECT *, {bounds} FROM {table})"


def counts(*counted: str) -> tuple[str, str]:
    """The columns and the values of each count, in all and for each rank of prices."""
    values = [f"count({what})" + (rank and f" FILTER (WHERE {rank})") for what in counted for rank in RANKS]
    return ", ".join(f"n{number} BIGINT" for number in range(len(values))), ", ".join(values)


HOT_ITEMS = """SELECT bids.auction, bids.num FROM (
    SELECT auction, count(*) AS num, window_start, window_end FROM {0} GROUP BY auction, window_start, window_end
) AS bids JOIN (
    SELECT max(num) AS most, window_start, window_end FROM (
        SELECT count(*) AS num, window_start, window_end FROM {0} GROUP BY auction, window_start, window_end
    ) AS counted GROUP BY window_start, window_end
) AS top ON bids.window_start = top.window_start AND bids.window_end = top.window_end AND bids.num >= top.most"""
HIGHEST_BID = """SELECT B.auction, B.bidder, B.price, B.dateTime, B.extra FROM bid B JOIN (
    SELECT max(price) AS most, window_end AS ended FROM {} GROUP BY window_start, window_end
) AS W ON B.price = W.most WHERE B.dateTime BETWEEN W.ended - INTERVAL '10' SECOND AND W.ended"""
NEW_USERS = """SELECT P.id, P.name, P.window_start FROM (
    SELECT id, name, window_start, window_end FROM {} GROUP BY id, name, window_start, window_end
) AS P JOIN (
    SELECT seller, window_start, window_end FROM {} GROUP BY seller, window_start, window_end
) AS A ON P.id = A.seller AND P.window_start = A.window_start AND P.window_end = A.window_end"""
SESSION = "(dateTime, INTERVAL '10' SECOND)"
CHANNEL_ID = """SELECT auction, bidder, price, channel, CASE lower(channel) WHEN 'apple' THEN '0' WHEN 'google' THEN '1'
    WHEN 'facebook' THEN '2' WHEN 'baidu' THEN '3' ELSE {0} END
FROM bid WHERE {0} IS NOT NULL OR lower(channel) IN ('apple', 'google', 'facebook', 'baidu')"""
IN_URL = "REGEXP_EXTRACT(url, '(&|^)channel_id=([^&]*)', 2)"
DISTINCT_COLUMNS, DISTINCT_VALUES = counts("*", "DISTINCT bidder", "DISTINCT auction")
RANK_COLUMNS, RANK_VALUES = counts("*")

QUERIES = {
    "q0": Query(
        f"{BID}, dateTime TIMESTAMP(3), extra STRING", "SELECT auction, bidder, price, dateTime, extra FROM bid"
    ),
    "q1": Query(
        "auction BIGINT, bidder BIGINT, euros DECIMAL(23, 3), dateTime TIMESTAMP(3), extra STRING",
        "SELECT auction, bidder, 0.908 * price, dateTime, extra FROM bid",
    ),
    "q2": Query("auction BIGINT, price BIGINT", "SELECT auction, price FROM bid WHERE MOD(auction, 123) = 0"),
    "q3": Query(
        "name STRING, city STRING, state STRING, id BIGINT",
        """SELECT P.name, P.city, P.state, A.id FROM auction AS A JOIN person AS P ON A.seller = P.id
        WHERE A.category = 10 AND (P.state = 'OR' OR P.state = 'ID' OR P.state = 'CA')""",
    ),
    "q4": Query(
        "category BIGINT, price BIGINT",
        f"""SELECT category, sum(most) / count(*) FROM (
            SELECT max(B.price) AS most, A.category {IN_TIME} GROUP BY A.id, A.category) AS Q GROUP BY category""",
        key="category",
        duckdb=f"""SELECT category, sum(most) // count(*) FROM (
            SELECT max(B.price) AS most, A.category {IN_TIME} GROUP BY A.id, A.category) GROUP BY category""",
    ),
    "q5": Query(
        "auction BIGINT, num BIGINT",
        HOT_ITEMS.format("TABLE(HOP(TABLE bid, DESCRIPTOR(dateTime), INTERVAL '2' SECOND, INTERVAL '10' SECOND))"),
        duckdb=HOT_ITEMS.format("""(SELECT *, bucket(dateTime, 2) - to_seconds(2 * i) AS window_start,
            window_start + INTERVAL 10 SECOND AS window_end FROM bid, range(5) r(i))"""),
    ),
    "q7": Query(
        f"{BID}, dateTime TIMESTAMP(3), extra STRING",
        HIGHEST_BID.format(tumble("bid")),
        duckdb=HIGHEST_BID.format(tumbled("bid")),
    ),
    "q8": Query(
        "id BIGINT, name STRING, since TIMESTAMP(3)",
        NEW_USERS.format(tumble("person"), tumble("auction")),
        duckdb=NEW_USERS.format(tumbled("person"), tumbled("auction")),
    ),
    "q9": Query(
        f"{WITH_AUCTION}, {BID}, dateTime TIMESTAMP(3), extra STRING",
        f"""SELECT itemName, description, initialBid, reserve, began, expires, seller, category, auction_extra,
            auction, bidder, price, dateTime, extra FROM (
            SELECT {OF_AUCTION}, A.extra AS auction_extra, A.id AS auction, B.bidder, B.price, B.dateTime, B.extra,
                ROW_NUMBER() OVER (PARTITION BY A.id ORDER BY B.price DESC, B.dateTime ASC) AS place {IN_TIME}
        ) AS ranked WHERE place <= 1""",
        key="auction",
    ),
    "q10": Query(
        f"{BID}, dateTime TIMESTAMP(3), extra STRING, dt STRING, hm STRING",
        f"SELECT auction, bidder, price, dateTime, extra, {DAY}, DATE_FORMAT(dateTime, 'HH:mm') FROM bid",
    ),
    "q11": Query(
        "bidder BIGINT, bids BIGINT, since TIMESTAMP(3), ended TIMESTAMP(3)",
        f"""SELECT bidder, count(*), SESSION_START{SESSION}, SESSION_END{SESSION}
        FROM bid GROUP BY bidder, SESSION{SESSION}""",
        duckdb="""SELECT bidder, count(*), min(dateTime), max(dateTime) + INTERVAL 10 SECOND FROM (
            SELECT *, count(*) FILTER (gap > INTERVAL 10 SECOND) OVER (PARTITION BY bidder ORDER BY dateTime) AS session
            FROM (SELECT *, dateTime - lag(dateTime) OVER (PARTITION BY bidder ORDER BY dateTime) AS gap FROM bid)
        ) GROUP BY bidder, session""",
    ),
    "q15": Query(f"dt STRING, {DISTINCT_COLUMNS}", f"SELECT {DAY}, {DISTINCT_VALUES} FROM bid GROUP BY {DAY}", "dt"),
    "q16": Query(
        f"channel STRING, dt STRING, hm STRING, {DISTINCT_COLUMNS}",
        f"""SELECT channel, {DAY}, max(DATE_FORMAT(dateTime, 'HH:mm')), {DISTINCT_VALUES}
        FROM bid GROUP BY channel, {DAY}""",
        key="channel, dt",
    ),
    "q17": Query(
        f"auction BIGINT, dt STRING, {RANK_COLUMNS}, lowest BIGINT, highest BIGINT, total BIGINT",
        f"SELECT auction, {DAY}, {RANK_VALUES}, min(price), max(price), sum(price) FROM bid GROUP BY auction, {DAY}",
        key="auction, dt",
    ),
    "q18": Query(
        WHOLE_BID,
        f"""SELECT {OF_BID} FROM (
            SELECT *, ROW_NUMBER() OVER (PARTITION BY bidder, auction ORDER BY dateTime DESC) AS place FROM bid
        ) AS ranked WHERE place <= 1""",
        key="auction, bidder",
    ),
    "q19": Query(
        f"{WHOLE_BID}, place BIGINT",
        f"""SELECT {OF_BID}, place FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY auction ORDER BY price DESC) AS place
        FROM bid) AS ranked WHERE place <= 10""",
        key="auction, place",
    ),
    "q20": Query(
        f"{WHOLE_BID}, {WITH_AUCTION}",
        f"""SELECT auction, bidder, price, channel, url, B.dateTime, B.extra, {OF_AUCTION}, A.extra AS auction_extra
        FROM bid AS B JOIN auction AS A ON B.auction = A.id WHERE A.category = 10""",
    ),
    "q21": Query(
        f"{BID}, channel STRING, channel_id STRING",
        CHANNEL_ID.format(IN_URL),
        duckdb=CHANNEL_ID.format(f"nullif({IN_URL}, '')"),
    ),
    "q22": Query(
        f"{BID}, channel STRING, dir1 STRING, dir2 STRING, dir3 STRING",
        """SELECT auction, bidder, price, channel,
        SPLIT_INDEX(url, '/', 3), SPLIT_INDEX(url, '/', 4), SPLIT_INDEX(url, '/', 5) FROM bid""",
    ),
}


def connect(folder: Path) -> duckdb.DuckDBPyConnection:
    """With the rows that `generate` has written there."""
    db = duckdb.connect(folder / "events.duckdb")
    db.execute(SPELLINGS + "SET enable_progress_bar = false")
    return db


def generate(folder: Path, events: int, files: int) -> None:
    """Writes each table as JSON. Its files take turns, as the partitions of a topic do."""
    folder.mkdir(parents=True, exist_ok=True)
    db = connect(folder)
    db.execute(GENERATOR)
    for table, values in VALUES.items():
        (folder / table).mkdir()
        db.execute(f"CREATE TABLE {table} ({TABLES[table]}, dateTime TIMESTAMP, extra STRING)")
        for file in range(files):
            db.execute(f"""CREATE OR REPLACE TEMP VIEW events AS SELECT range AS n, n // 50 AS people,
                TIMESTAMP '2026-01-01 23:59:50' + to_milliseconds(n) AS ts
                FROM range({events}) WHERE people % {files} = {file}""")
            db.execute(f"COPY (SELECT {values}) TO ? (FORMAT json)", [f"{folder}/{table}/{file}.json"])
            db.execute(f"INSERT INTO {table} SELECT {values}")
    db.close()


def sources(folder: Path) -> str:
    """The statements that declare the tables."""
    return "".join(
        f"""CREATE TEMPORARY TABLE {table} ({columns}, dateTime TIMESTAMP(3), extra STRING,
            WATERMARK FOR dateTime AS dateTime - INTERVAL '4' SECOND
        ) WITH ('connector' = 'filesystem', 'path' = '{folder}/{table}', 'format' = 'json');\n"""
        for table, columns in TABLES.items()
    )


def sink(name: str, options: dict[str, str]) -> str:
    """The statement that declares a query's table."""
    query, listed = QUERIES[name], ", ".join(f"'{key}' = '{value}'" for key, value in options.items())
    key = query.key and f", PRIMARY KEY ({query.key}) NOT ENFORCED"
    return (
        f"CREATE TABLE {name} ({query.columns}{key}) {'PARTITIONED BY (dt, hm)' * (name == 'q10')} WITH ({listed});\n"
    )


def into_hudi(name: str, lake: Path) -> str:
    """The statements that keep a query's result in a Hudi table."""
    operation = "upsert" if QUERIES[name].key else "insert"
    options = {
        "connector": "hudi",
        "path": f"{lake}/{name}",
        "table.type": "MERGE_ON_READ",
        "write.operation": operation,
    }
    return sink(name, options) + f"INSERT INTO {name} {QUERIES[name].sql};\n"


def wrong_rows(db: duckdb.DuckDBPyConnection, name: str, parquet: Path) -> int:
    """How many rows only the file or only the query's right result has. That is never empty."""
    query = QUERIES[name]
    db.execute(
        f"CREATE OR REPLACE TEMP TABLE expected ({query.columns}); INSERT INTO expected {query.duckdb or query.sql}"
    )
    expected = db.table("expected")
    db.execute("CREATE OR REPLACE TEMP TABLE actual AS SELECT * FROM read_parquet(?)", [str(parquet)])
    actual = db.table("actual").select(*expected.columns)
    assert len(expected) > 0, name
    return len(actual.except_(expected)) + len(expected.except_(actual))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["generate", folder, events, files]:
            generate(Path(folder), int(events), int(files))
        case ["check", folder, name, parquet]:
            if wrong := wrong_rows(connect(Path(folder)), name, Path(parquet)):
                sys.exit(f"{name} has {wrong} wrong rows")
