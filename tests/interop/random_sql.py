"""Seeded rows of every type, with its edge values, and seeded queries over them, as lakerace and DuckDB spell them.

No query overflows or divides by zero, as engines differ in which rows they compute a value for.
"""

import datetime
import decimal
import random
import re
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

NAN, INFINITY = float("nan"), float("inf")
MOMENTS = [
    "0001-01-01 00:00:00",
    "1582-10-10 12:00:00",
    "1677-09-21 00:12:43",
    "1969-12-31 23:59:59.999",
    "1970-01-01 00:00:00",
    "2000-02-29 13:05:09.120",
    "2024-12-30 00:30:00",
    "2026-01-31 23:59:59",
    "2262-04-12 00:00:00",
    "9999-12-31 00:00:00",
    "9999-12-31 23:59:59.999",
]
TIMESTAMPS = [datetime.datetime.fromisoformat(text) for text in MOMENTS]
FINER = [datetime.datetime.max, datetime.datetime(1969, 12, 31, 23, 59, 59, 999999)]
TEXTS = ["", " ", "a", "A", "ab", "a%", "a_b", "it's", " pad ", "10", "9", "\u00e9t\u00e9", "\U0001f600", "x" * 40]
WIDE = ["0", "1", "0.1", "-1.5", "69.99", "0.0000000001", "9" * 24 + ".9999999999", "-" + "9" * 24]
POINT = pa.struct([("x", pa.int32()), ("name", pa.string())])

COLUMNS: dict[str, tuple[pa.DataType, list[Any]]] = {
    "k": (pa.int32(), [0, 1, 2, 3, 4, 5]),
    "i": (pa.int32(), [0, 1, -1, 2, 7, -7, 100, 2**31 - 1, -(2**31)]),
    "big": (pa.int64(), [0, 1, -1, 7, 2**31, 2**53, 2**53 + 1, 2**63 - 1, -(2**63)]),
    "r": (pa.float32(), [0.0, -0.0, 0.1, 1.5, -7.0, 69.99, 3e38, NAN, INFINITY, -INFINITY]),
    "f": (pa.float64(), [0.0, -0.0, 0.1, 1.5, -7.0, 69.99, 1e-18, 2e15, 1e300, 5e-324, NAN, INFINITY, -INFINITY]),
    "quarters": (pa.float64(), [0.0, 0.25, -0.75, 1.5, 1e9]),
    "d": (pa.decimal128(9, 2), list(map(decimal.Decimal, ["0", "0.1", "1", "1.5", "-2.5", "69.99", "9999999.99"]))),
    "wide": (pa.decimal128(38, 10), list(map(decimal.Decimal, WIDE))),
    "s": (pa.string(), TEXTS),
    "bytes": (pa.binary(), [b"", b"\x00", b"a", b"ab", b"\xff\xfe"]),
    "flag": (pa.bool_(), [True, False]),
    "day": (pa.date32(), [moment.date() for moment in TIMESTAMPS]),
    "clock": (pa.time64("us"), [datetime.time.min, datetime.time(12, 30), datetime.time.max]),
    "ts": (pa.timestamp("us"), TIMESTAMPS + FINER),
    "ms": (pa.timestamp("ms"), TIMESTAMPS),
    "tz": (pa.timestamp("us", "UTC"), TIMESTAMPS + FINER),
    "list": (pa.list_(pa.int32()), [[], [1], [7, None, 2], [2**31 - 1, 0]]),
    "point": (POINT, [{"x": 1, "name": "a"}, {"x": None, "name": ""}, {"x": -7, "name": None}]),
    "tags": (pa.map_(pa.string(), pa.int32()), [[], [("a", 1)], [("b", None), ("a", 7)]]),
}
SCHEMA = pa.schema([("id", pa.int64()), *((name, kind) for name, (kind, _) in COLUMNS.items())])


def random_row(rng: random.Random, key: int) -> dict[str, Any]:
    values = {name: None if rng.random() < 0.15 else rng.choice(edges) for name, (_, edges) in COLUMNS.items()}
    return {"id": key} | values


def quoted(texts: list[str], prefix: str = "") -> list[str]:
    return [prefix + "'" + text.replace("'", "''") + "'" for text in texts]


def each(template: str, *words: str) -> list[str]:
    return [template.replace("$", word) for word in words]


# In a rule, `<kind>` is any expression of that kind, `<kind!>` is a column or a literal, and `@` is a table.
# A rule that DuckDB spells otherwise is `ours ~~~ theirs`, with the same operands.
OTHERWISE = " ~~~ "
LEAVES = {
    "int": ["@k", "@i", "@point['x']", "@list[1]", "@tags['a']"],
    "bigint": ["@big"],
    "float": ["@r"],
    "double": ["@f", "@quarters"],
    "decimal": ["@d"],
    "wide": ["@wide"],
    "text": ["@s", "@s", "@point['name']"],
    "binary": ["@bytes"],
    "boolean": ["@flag"],
    "date": ["@day"],
    "time": ["@clock"],
    "timestamp": ["@ts", "@ms"],
    "zoned": ["@tz"],
}
LITERALS = {
    "int": ["0", "1", "2", "7", "(-1)", "(-7)", "100"],
    "bigint": ["2147483648", "9007199254740993", "9223372036854775807", "(-9223372036854775807)"],
    "float": ["CAST(1.5 AS float)", "CAST('NaN' AS float)"],
    "double": ["1e-18", "2e15", "1e300", "6999e-2", "0e0", "CAST('NaN' AS double)", "CAST('-Infinity' AS double)"],
    "decimal": ["0.0", "0.1", "1.5", "69.99", "(-2.5)", "1.005", "7.0"],
    "wide": ["0.0000000001", "999999999999999999999999.9999999999"],
    "text": quoted(TEXTS),
    "binary": [f"X'{digits}'{OTHERWISE}unhex('{digits}')" for digits in ("00", "61", "fffe")],
    "boolean": ["true", "false"],
    "date": quoted([moment[:10] for moment in MOMENTS], "DATE "),
    "time": quoted(["00:00:00", "12:30:00", "23:59:59.999999"], "TIME "),
    "timestamp": quoted(MOMENTS, "TIMESTAMP "),
    "zoned": quoted([moment + "+00:00" for moment in MOMENTS] + ["2000-02-29 15:05:09.120+02:00"], "TIMESTAMPTZ "),
    "moment": quoted(MOMENTS),
}
# The kinds that are compared with each kind, or chosen among with it.
PARTNERS = {kind: [kind] for kind in LEAVES} | {
    "bigint": ["bigint", "int"],
    "float": ["float", "decimal"],
    "double": ["double", "decimal", "int"],
    "decimal": ["decimal", "int"],
    "wide": ["wide", "decimal", "bigint"],
    "timestamp": ["timestamp", "date"],
}
UNITS = ["year", "quarter", "month", "week", "day", "hour", "minute", "second", "millisecond"]
COMPARISONS = ["=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM", "IS NOT DISTINCT FROM"]
RULES = {
    "int": [
        *each("(CAST(<int> AS bigint) $ <int>)", "+", "-"),
        "(CAST(<int!> AS bigint) * (<int> % 100))",
        "(<int> / 3)",
        "(<bigint> % 1000)",
        "(CAST(<int> AS bigint) / nullif(<int>, 0))",
        "(-CAST(<int> AS bigint))",
        "abs(CAST(<int> AS bigint))",
        "length(<text>)",
        "strpos(<text>, <text>)",
        "(<date> - <date>)",
        "CAST(<boolean> AS int)",
        "CAST(<decimal!> AS bigint) ~~~ CAST(trunc(<decimal!>) AS bigint)",
        "CAST(array_length(@list) AS int)",
        *each("CAST(date_part('$', <timestamp>) AS int)", "year", "quarter", "month", "week", "day", "dow", "hour"),
        *each("CAST(EXTRACT($ FROM <date>) AS int)", "year", "month", "doy"),
    ],
    "bigint": ["(<bigint> / 2)", "(<bigint> / 2 + <int!>)", "TRY_CAST(CAST(<bigint> AS text) AS bigint)"],
    "float": ["(-<float>)", "abs(<float>)", "(<float!> + 1.5)"],
    "double": [
        *each("(<double> $ <double>)", "+", "-", "*"),
        *each("(<double> $ <decimal!>)", "+", "*"),
        "(<double> / 4)",
        "(<int> / 8.0)",
        "(100.0 * <int!> / 7) ~~~ (CAST(100 AS double) * <int!> / 7)",
        *each("$(<double>)", "-", "abs", "floor", "ceil"),
        *each("CAST(<$> AS double)", "int", "bigint", "float", "decimal!"),
        "sqrt(abs(<double>))",
        "power(<decimal!>, 1)",
        "to_unixtime(date_trunc('second', <timestamp>)) * 1e0 ~~~ epoch(date_trunc('second', <timestamp>))",
    ],
    "decimal": [
        *each("(<decimal> $ <decimal>)", "+", "-"),
        "(<decimal> + <int!>)",
        "(<decimal!> * 1.5)",
        "(<decimal!> % 2)",
        *each("$(<decimal>)", "-", "abs", "floor", "ceil"),
        "round(<decimal>, 1)",
        "CAST(<decimal!> AS decimal(12,1))",
        "CAST(<int!> AS decimal(12,2))",
    ],
    "wide": ["(-<wide>)", "(<wide> + <decimal!>)", "abs(<wide>)", "CAST(<bigint> AS decimal(38,10))"],
    "text": [
        "(<text> || <text>)",
        "concat(<text>, <text>)",
        *each("$(<text>)", "upper", "lower", "trim", "ltrim", "reverse", "md5"),
        "substr(<text>, 2, 3)",
        *each("$(<text>, 2)", "left", "right", "repeat"),
        "replace(<text>, 'a', <text>)",
        "split_part(<text>, '_', 1)",
        *each("CAST(<$> AS text)", "int", "bigint", "date", "boolean"),
        "to_char(<timestamp>, 'YYYY-MM-DD HH24:MI:SS.US') ~~~ strftime(<timestamp>, '%Y-%m-%d %H:%M:%S.%f')",
        "to_char(<date>, 'FMMonth DDD, Dy') ~~~ strftime(<date>, '%B %j, %a')",
        "to_char(<zoned>, 'YYYY-MM') ~~~ strftime(<zoned>, '%Y-%m')",
        "date_format(<timestamp>, 'yyyyMMdd hh:mm a') ~~~ strftime(<timestamp>, '%Y%m%d %I:%M %p')",
        "to_char(<timestamp>, '%Y/%m/%d') ~~~ strftime(<timestamp>, '%Y/%m/%d')",
    ],
    "binary": ["(<binary> || <binary>)"],
    "boolean": [
        *each("(<boolean> $ <boolean>)", "AND", "OR", "AND", "OR"),
        "(NOT <boolean>)",
        *each("(<boolean> IS $)", "TRUE", "NOT TRUE", "FALSE", "NOT FALSE"),
        *each("(<text> $)", "LIKE 'a%'", "NOT LIKE '_'", "ILIKE '%A%'", "LIKE '%'"),
        "starts_with(<text>, <text>)",
        *each("(<timestamp> $ <moment!>)", "=", "<", ">="),
        "(<zoned> > <moment!>)",
        *each("(<timestamp> - <timestamp> > INTERVAL '$')", "30 days", "36 hours"),
    ],
    "date": [
        "CAST(<timestamp> AS date)",
        "CAST(<zoned> AS date)",
        "CAST(CAST(<date> AS text) AS date)",
        "(least(<date>, DATE '8000-01-01') + 400000)",
        "(greatest(<date>, DATE '0002-01-01') - 31)",
    ],
    "time": ["CAST(<timestamp> AS time)"],
    "timestamp": [
        *each("date_trunc('$', <timestamp>)", *UNITS),
        "date_trunc('month', <date>) ~~~ CAST(date_trunc('month', <date>) AS timestamp)",
        *each("CAST(<$> AS timestamp)", "date", "zoned", "moment!"),
        "CAST(CAST(<timestamp> AS text) AS timestamp)",
        "to_timestamp(CAST(<timestamp> AS text)) ~~~ CAST(<timestamp> AS timestamp)",
        *each("(least(<timestamp>, TIMESTAMP '9000-01-31 00:00:00') + INTERVAL '$')", "1 month", "25 hours"),
        "(least(<date>, DATE '9000-01-01') + INTERVAL '36 hours')",
        "(<date> + <time>)",
        *each(
            "date_bin(INTERVAL '$', <timestamp>, TIMESTAMP '0001-01-01 00:00:00')"
            " ~~~ time_bucket(INTERVAL '$', <timestamp>, TIMESTAMP '0001-01-01 00:00:00')",
            "15 minutes",
            "7 days",
            "3 months",
        ),
        "(<zoned> AT TIME ZONE 'UTC')",
    ],
    "zoned": [*each("date_trunc('$', <zoned>)", "month", "day", "hour"), "CAST(<timestamp> AS timestamptz)"],
}
for kind, partners in PARTNERS.items():
    for partner in partners:
        one, other = f"<{kind}>", f"<{partner}>"
        RULES[kind] += [
            f"CASE WHEN <boolean> THEN {other} ELSE {one} END",
            f"coalesce({one}, {other})",
        ]
        RULES["boolean"] += [
            *each(f"({one} $ {other})", *COMPARISONS),
            *each(f"({one} $ {other} AND {other})", "BETWEEN", "NOT BETWEEN"),
            f"({one} IN ({other}, <{partner}!>))",
            f"({one} NOT IN (<{partner}!>, <{partner}!>, <{partner}!>, <{partner}!>))",
            f"(CASE {one} WHEN {other} THEN true ELSE false END)",
        ]
    RULES[kind] += [f"CASE WHEN <boolean> THEN {one} END", *each(f"$({one}, {one})", "nullif", "greatest", "least")]
    RULES["boolean"] += each(f"({one} IS $)", "NULL", "NOT NULL")

KINDS = list(LEAVES)
OPERAND = re.compile(r"<(\w+)(!?)>")


@dataclass
class Sql:
    ours: str
    theirs: str


@dataclass
class Query:
    sql: Sql
    key: list[str]
    # The condition and the columns, if it only filters and maps the table `a`.
    condition: str | None = None
    columns: dict[str, str] | None = None


class Generator:
    """Queries over the tables `a` and `b`, which both have SCHEMA."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng

    def expression(self, kind: str, tables: list[str], depth: int) -> Sql:
        if depth > 0 and self.rng.random() < 0.8:
            return self.expand(self.rng.choice(RULES[kind]), tables, depth - 1)
        is_column = kind in LEAVES and self.rng.random() < 0.65
        return self.expand(self.rng.choice((LEAVES if is_column else LITERALS)[kind]), tables, 0)

    def expand(self, rule: str, tables: list[str], depth: int) -> Sql:
        """`tables` are the qualifiers that its columns may have."""
        ours, _, theirs = rule.replace("@", self.rng.choice(tables)).partition(OTHERWISE)
        operands = [self.expression(kind, tables, 0 if leaf else depth) for kind, leaf in OPERAND.findall(ours)]
        our_operands, their_operands = iter(operands), iter(operands)
        return Sql(
            OPERAND.sub(lambda _: next(our_operands).ours, ours),
            OPERAND.sub(lambda _: next(their_operands).theirs, theirs or ours),
        )

    def fill(self, template: str, **parts: Sql) -> Sql:
        return Sql(
            template.format(**{name: part.ours for name, part in parts.items()}),
            template.format(**{name: part.theirs for name, part in parts.items()}),
        )

    def values(self, tables: list[str]) -> dict[str, Sql]:
        return {name: self.expression(self.rng.choice(KINDS), tables, 2) for name in ("x", "y")}

    def condition(self, *tables: str) -> Sql:
        return self.expand(self.rng.choice(RULES["boolean"]), list(tables), self.rng.choice([0, 1, 1, 2]))

    def comparable(self, kinds: list[str], left: str, right: str) -> dict[str, Sql]:
        """An expression over each of two tables, which names a column of it."""
        kind = self.rng.choice(kinds)
        sides = [kind, self.rng.choice(PARTNERS[kind])]
        self.rng.shuffle(sides)
        return {"left": self.of_column(sides[0], left), "right": self.of_column(sides[1], right)}

    def of_column(self, kind: str, table: str) -> Sql:
        while True:
            expression = self.expression(kind, [table], self.rng.choice([0, 0, 1]))
            if table in expression.ours:
                return expression

    def query(self) -> Query:
        shapes = [self.mapping, self.mapping, self.grouping, self.join, self.using, self.subquery, self.sets, self.top]
        return self.rng.choice(shapes)()

    def mapping(self) -> Query:
        values, condition = self.values([""]), self.condition("")
        sql = self.fill("SELECT id, {x} AS x, {y} AS y FROM a WHERE {condition}", condition=condition, **values)
        return Query(sql, ["id"], condition.ours, {name: value.ours for name, value in values.items()})

    def aggregate(self) -> Sql:
        kind = self.rng.choice(KINDS)
        calls = [
            *each(f"$(<{kind}>)", "min", "max"),
            *each(f"count($ {self.rng.choice(LEAVES[kind])})", "", "DISTINCT"),
            *each("sum($)", "<int>", "DISTINCT <int>", "<decimal>", "<wide!>", "@quarters"),
            *each("avg($)", "<int!>", "@quarters"),
            "count(*) FILTER (WHERE <boolean>)",
            "sum(<decimal>) FILTER (WHERE <boolean>)",
        ]
        return self.expand(self.rng.choice(calls), ["a."], 1)

    def grouping(self) -> Query:
        parts = {"x": self.aggregate(), "y": self.aggregate(), "condition": self.condition("a.")}
        if self.rng.random() < 0.2:
            return Query(self.fill("SELECT 1 AS id, {x} AS x, {y} AS y FROM a WHERE {condition}", **parts), ["id"])
        template = "SELECT min(a.id) AS id, {group} AS g, {x} AS x, {y} AS y FROM a "
        template += self.rng.choice(["GROUP BY 2", "WHERE {condition} GROUP BY 2", "GROUP BY 2 HAVING count(*) > 1"])
        return Query(self.fill(template, group=self.of_column(self.rng.choice(KINDS), "a."), **parts), ["id"])

    def join(self) -> Query:
        template = "SELECT a.id, b.id AS other, {x} AS x, {y} AS y FROM a "
        template += self.rng.choice(["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"])
        template += self.rng.choice([" b ON {left} = {right}", " b ON {left} IS NOT DISTINCT FROM {right}"])
        template += self.rng.choice(["", " AND {condition}", " WHERE {condition}"])
        parts = self.comparable(KINDS, "a.", "b.") | self.values(["a.", "b."])
        return Query(self.fill(template, condition=self.condition("a.", "b."), **parts), ["id", "other"])

    def using(self) -> Query:
        kind = self.rng.choice(KINDS)
        parts = {"left": self.of_column(kind, "a."), "right": self.of_column(kind, "b.")}
        joins = self.rng.choices(["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"], k=2)
        template = "WITH z AS (SELECT a.id, {left} AS v FROM a), y AS (SELECT {right} AS v, b.id AS other FROM b), "
        template += "x AS (SELECT DISTINCT {left} AS v FROM a WHERE a.id < 6) SELECT "
        template += self.rng.choice(["*", "id, other, v", "id, other, v, z.v AS x, y.v AS y"]) + " FROM z "
        template += self.rng.choice([f"{joins[0]} y USING (v)", f"NATURAL {joins[0]} y"])
        template += self.rng.choice(["", " WHERE v IS NOT NULL", f" {joins[1]} x USING (v) WHERE id < 9 OR other < 9"])
        return Query(self.fill(template, **parts), ["id", "other"])

    def subquery(self) -> Query:
        test = self.rng.choice(
            [
                *each("{left} $ (SELECT {right} FROM b WHERE {condition})", "IN", "NOT IN"),
                *each("$ (SELECT 1 FROM b WHERE {left} = {right} AND {condition})", "EXISTS", "NOT EXISTS"),
                *each("{left} $ (SELECT {right} FROM b WHERE {condition})", "> ANY", "<= ALL"),
                "{left} >= (SELECT min({right}) FROM b WHERE {condition})",
                "{left} < (SELECT max({right}) FROM b WHERE b.k = a.k)",
            ]
        )
        parts = self.comparable(KINDS, "a.", "b.")
        return Query(self.fill(f"SELECT a.id FROM a WHERE {test}", condition=self.condition("b."), **parts), ["id"])

    def sets(self) -> Query:
        operator = self.rng.choice(["UNION", "EXCEPT", "INTERSECT"])
        kind = self.rng.choice(KINDS)
        parts = {"left": self.of_column(kind, "a."), "right": self.of_column(self.rng.choice(PARTNERS[kind]), "b.")}
        template = f"SELECT {{left}} AS x FROM a {operator} SELECT {{right}} FROM b WHERE {{condition}}"
        return Query(self.fill(template, condition=self.condition("b."), **parts), ["x"])

    def top(self) -> Query:
        order = self.rng.choice(["NULLS FIRST", "NULLS LAST", "DESC NULLS FIRST", "DESC NULLS LAST"])
        window = f"row_number() OVER (PARTITION BY {{group}} ORDER BY {{x}} {order}, a.id)"
        template = f"SELECT id, place FROM (SELECT a.id, {window} AS place FROM a) t WHERE place <= 2"
        parts = {name: self.of_column(self.rng.choice(KINDS), "a.") for name in ("group", "x")}
        return Query(self.fill(template, **parts), ["id"])
