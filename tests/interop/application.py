"""A generated application: random changes to the rows and the schema of a database, all of which are valid.

It knows the schema, and nothing of the rows. Each method that is named in a class's `CHANGES` yields statements.
"""

import itertools
from dataclasses import dataclass, field

# The types that a column can be added with, and those that it can be changed to from each.
NEW_TYPES = ["int", "varchar(20)", "decimal(8,2)", "date", "text", "enum"]
LATER_TYPES = {
    "int": ["bigint", "varchar(20)", "decimal(14,2)"],
    "bigint": ["varchar(40)", "decimal(24,4)"],
    "varchar(20)": ["varchar(40)", "text"],
    "decimal(8,2)": ["decimal(14,2)", "decimal(24,4)", "decimal(9,0)"],
    "date": ["timestamp", "varchar(40)"],
}


@dataclass
class Column:
    name: str
    type: str
    labels: list = field(default_factory=list)
    enum: str = ""


@dataclass
class Table:
    """Its `role` is plain, keyless, partitioned, parent or child. `columns` are those that migrations may touch."""

    name: str
    role: str
    columns: list = field(default_factory=list)
    partitions: list = field(default_factory=list)
    indexes: list = field(default_factory=list)
    key_name: str = ""
    has_wide_key: bool = False


class Application:
    ROW_CHANGES = ["insert", "insert", "update", "update", "delete", "move"]
    CHANGES = [
        *["add_column", "add_column", "drop_column", "rename_column", "retype", "retype", "set_default", "relabel"],
        *["add_index", "drop_index", "truncate", "rekey", "rename_table", "replace_table", "create", "drop", "rewrite"],
        *["add_partition", "drop_partition", "truncate_partition", "swap_partition"],
    ]

    def __init__(self, rng):
        self.rng, self.numbers, self.ids = rng, itertools.count(1), itertools.count(1)
        self.tables = []
        # The names whose table has got another key, which the lake cannot follow.

    def name(self, prefix):
        return f"{prefix}{next(self.numbers)}"

    def schema(self):
        for role in ("plain", "plain", "keyless", "partitioned", "parent", "child"):
            yield from self.create_table(role)

    def create_table(self, role):
        table = Table(self.name(role), role, partitions=[1, 2] if role == "partitioned" else [])
        table.key_name = self.name("key")
        columns = ["id int NOT NULL", "part int NOT NULL"]
        for _ in range(3):
            column = self.new_column()
            yield from self.create_type(column)
            table.columns.append(column)
            columns.append(f"{column.name} {self.type_of(column)}")
        if role != "keyless":
            columns.append(f"CONSTRAINT {table.key_name} PRIMARY KEY ({'id, part' if table.partitions else 'id'})")
        if role == "child":
            rule = f"ON DELETE {self.rng.choice(['CASCADE', 'SET NULL'])} ON UPDATE CASCADE"
            columns += ["parent int", f"FOREIGN KEY (parent) REFERENCES {self.tables[-1].name} (id) {rule}"]
        self.tables.append(table)
        yield from self.create_as(table, ", ".join(columns))
        yield from self.insert(table, 12)

    def new_column(self):
        type = self.rng.choice(NEW_TYPES)
        return Column(self.name("c"), type, ["low", "high"] if type == "enum" else [], self.name("enum"))

    def value(self, column, may_be_null=True):
        rng = self.rng
        if may_be_null and rng.random() < 0.15:
            return "NULL"
        match column.type.partition("(")[0]:
            case "int" | "bigint":
                return str(rng.randint(-999, 999))
            case "decimal":
                return f"{rng.randint(-99999, 99999) / 100}"
            case "date" | "timestamp":
                return f"'{rng.randint(1971, 2037)}-0{rng.randint(1, 9)}-{rng.randint(10, 28)}'"
            case "enum":
                return f"'{rng.choice(column.labels)}'"
            case "text" if may_be_null and rng.random() < 0.3:
                # Too large, and too random, to be stored in its row.
                return f"'{rng.randbytes(3000).hex()}'"
        return f"'{rng.choice(['', 'é', 'a b', '007'])}{rng.randint(0, 99)}'"

    def some_rows(self):
        return f"id % 5 = {self.rng.randrange(5)}"

    def some_column(self, table, types=None):
        fitting = [column for column in table.columns if types is None or column.type in types]
        return self.rng.choice(fitting) if fitting else None

    def related(self, table):
        """The tables that a statement on this one may lock."""
        pair = ("parent", "child")
        return [other for other in self.tables if other is table or (other.role in pair and table.role in pair)]

    def statements(self, kinds, table):
        """Those of one random change that applies to the table."""
        while not (statements := list(getattr(self, self.rng.choice(kinds))(table))):
            pass
        return statements

    def insert(self, table, count=3):
        names = ["id", "part", *(column.name for column in table.columns)]
        rows = []
        for _ in range(count):
            row = [next(self.ids), self.rng.choice(table.partitions or [1]), *map(self.value, table.columns)]
            if table.role == "child":
                row.append(f"(SELECT max(id) FROM {self.related(table)[0].name} WHERE {self.some_rows()})")
            rows.append(f"({', '.join(map(str, row))})")
        names += ["parent"] * (table.role == "child")
        yield f"INSERT INTO {table.name} ({', '.join(names)}) VALUES {', '.join(rows)}"

    def update(self, table):
        column = self.some_column(table)
        yield f"UPDATE {table.name} SET {column.name} = {self.value(column)} WHERE {self.some_rows()}"

    def delete(self, table):
        yield f"DELETE FROM {table.name} WHERE {self.some_rows()}"

    def move(self, table):
        change = f"part = {self.rng.choice(table.partitions)}" if table.partitions else "id = -id"
        yield f"UPDATE {table.name} SET {change} WHERE {self.some_rows()}"

    def add_column(self, table):
        column = self.new_column()
        yield from self.create_type(column)
        has_default = column.type != "text" and self.rng.random() < 0.5
        default = f"DEFAULT {self.value(column, may_be_null=False)}" if has_default else ""
        yield f"ALTER TABLE {table.name} ADD {column.name} {self.type_of(column)} {default}{self.place()}"
        table.columns.append(column)

    def drop_column(self, table):
        if len(table.columns) > 1:
            column = self.some_column(table)
            table.columns.remove(column)
            yield f"ALTER TABLE {table.name} DROP COLUMN {column.name}"
            if self.rng.random() < 0.3:
                yield f"ALTER TABLE {table.name} ADD {column.name} {self.type_of(column)}"
                table.columns.append(column)

    def rename_column(self, table):
        column = self.some_column(table)
        old, column.name = column.name, self.name("c")
        yield f"ALTER TABLE {table.name} RENAME COLUMN {old} TO {column.name}"

    def retype(self, table):
        if column := self.some_column(table, LATER_TYPES):
            old, column.type = column.type, self.rng.choice(LATER_TYPES[column.type])
            yield self.retyping(table, column, old)

    def set_default(self, table):
        if column := self.some_column(table, LATER_TYPES):
            change = self.rng.choice([f"SET DEFAULT {self.value(column, may_be_null=False)}", "SET DEFAULT NULL"])
            yield f"ALTER TABLE {table.name} ALTER COLUMN {column.name} {change}"

    def add_index(self, table):
        table.indexes.append(self.name("index"))
        unique = "UNIQUE" if table.role != "keyless" and self.rng.random() < 0.5 else ""
        yield f"CREATE {unique} INDEX {self.concurrently(table)} {table.indexes[-1]} ON {table.name} (part, id)"

    def truncate(self, table):
        if table.role != "parent":
            yield f"TRUNCATE {table.name}"
            yield from self.insert(table)

    def rekey(self, table):
        if table.role == "plain" and self.rng.random() < 0.5:
            table.has_wide_key = not table.has_wide_key
            key = f"CONSTRAINT {table.key_name} PRIMARY KEY ({'id, part' if table.has_wide_key else 'id'})"
            yield f"ALTER TABLE {table.name} DROP {self.key_of(table)}, ADD {key}"

    def rename_table(self, table):
        if table.role == "plain":
            old, table.name = table.name, self.name("renamed")
            yield f"ALTER TABLE {old} RENAME TO {table.name}"

    def create(self, _):
        if len(self.tables) < 8:
            yield from self.create_table(self.rng.choice(["plain", "keyless"]))

    def drop(self, table):
        if table.role in ("plain", "keyless") and len(self.tables) > 5:
            self.tables.remove(table)
            yield f"DROP TABLE {table.name}"

    def add_partition(self, table):
        if table.partitions:
            table.partitions.append(next(self.numbers))
            yield self.new_partition(table, table.partitions[-1])
            yield from self.insert(table, 6)


class PostgresApplication(Application):
    CHANGES = [*Application.CHANGES, "unlog", "set_identity", "reindex"]
    # These also run inside a transaction, between changes of rows.
    TRANSACTIONAL = ["add_column", "drop_column", "rename_column", "retype", "set_default", "truncate", "add_partition"]

    def type_of(self, column):
        return column.enum if column.type == "enum" else column.type

    def key_of(self, table):
        return f"CONSTRAINT {table.key_name}"

    def place(self):
        return ""

    def concurrently(self, table):
        """Such a statement also waits for the snapshots of sessions that never touch its table."""
        return "" if table.partitions else self.rng.choice(["", "CONCURRENTLY"])

    def create_type(self, column):
        if column.type == "enum":
            yield f"CREATE TYPE {column.enum} AS ENUM ('low', 'high')"

    def create_as(self, table, columns):
        yield f"CREATE TABLE {table.name} ({columns}) {'PARTITION BY LIST (part)' if table.partitions else ''}"
        for part in table.partitions:
            yield self.new_partition(table, part)

    def lock(self, table):
        return ["BEGIN", f"LOCK TABLE {table.name}"], ["COMMIT"]

    def retyping(self, table, column, old):
        factor = self.rng.choice(["", " * 2"]) if old == "int" else ""
        change = f"TYPE {column.type} USING ({column.name}{factor})::{column.type}"
        return f"ALTER TABLE {table.name} ALTER {column.name} DROP DEFAULT, ALTER {column.name} {change}"

    def relabel(self, table):
        if column := self.some_column(table, ["enum"]):
            label = self.name("label")
            if self.rng.random() < 0.5:
                yield f"ALTER TYPE {column.enum} ADD VALUE '{label}'"
            else:
                yield f"ALTER TYPE {column.enum} RENAME VALUE '{column.labels.pop()}' TO '{label}'"
            column.labels.append(label)

    def drop_index(self, table):
        if table.indexes:
            yield f"DROP INDEX {table.indexes.pop()}"

    def reindex(self, table):
        if table.role == "plain":
            yield f"REINDEX TABLE {self.concurrently(table)} {table.name}"

    def rewrite(self, table):
        yield f"VACUUM {self.rng.choice(['FULL', 'ANALYZE'])} {table.name}"

    def unlog(self, table):
        if table.role == "partitioned":
            partition = f"{table.name}_{self.rng.choice(table.partitions)}"
            yield f"ALTER TABLE {partition} SET UNLOGGED"
            yield from self.insert(table, 6)
            yield f"ALTER TABLE {partition} SET LOGGED"

    def set_identity(self, table):
        if table.role != "partitioned":
            yield f"ALTER TABLE {table.name} REPLICA IDENTITY FULL"

    def replace_table(self, table):
        if table.role == "plain" and not table.has_wide_key:
            copy, table.key_name, table.indexes = self.name("shadow"), self.name("key"), []
            yield "BEGIN"
            yield f"CREATE TABLE {copy} (LIKE {table.name}, CONSTRAINT {table.key_name} PRIMARY KEY (id))"
            yield f"INSERT INTO {copy} SELECT * FROM {table.name} WHERE NOT {self.some_rows()}"
            yield f"DROP TABLE {table.name}"
            yield f"ALTER TABLE {copy} RENAME TO {table.name}"
            yield "COMMIT"

    def new_partition(self, table, part):
        return f"CREATE TABLE {table.name}_{part} PARTITION OF {table.name} FOR VALUES IN ({part})"

    def drop_partition(self, table):
        if len(table.partitions) > 1:
            yield f"DROP TABLE {table.name}_{table.partitions.pop(self.rng.randrange(len(table.partitions)))}"

    def truncate_partition(self, table):
        if table.partitions:
            yield f"TRUNCATE {table.name}_{self.rng.choice(table.partitions)}"

    def swap_partition(self, table):
        if table.partitions:
            part = self.rng.choice(table.partitions)
            partition = Table(f"{table.name}_{part}", "plain", table.columns)
            yield f"ALTER TABLE {table.name} DETACH PARTITION {partition.name} {self.concurrently(partition)}"
            yield from self.update(partition)
            yield f"ALTER TABLE {table.name} ATTACH PARTITION {partition.name} FOR VALUES IN ({part})"


class MysqlApplication(Application):
    TRANSACTIONAL = []

    def type_of(self, column):
        labels = ", ".join(f"'{label}'" for label in column.labels)
        return {"enum": f"enum({labels})", "timestamp": "datetime"}.get(column.type, column.type)

    def key_of(self, _):
        return "PRIMARY KEY"

    def place(self):
        return self.rng.choice(["", "", " FIRST", " AFTER id"])

    def concurrently(self, _):
        return ""

    def create_type(self, _):
        return []

    def create_as(self, table, columns):
        parts = ", ".join(f"PARTITION p{part} VALUES IN ({part})" for part in table.partitions)
        yield f"CREATE TABLE {table.name} ({columns}) {f'PARTITION BY LIST (part) ({parts})' if parts else ''}"

    def lock(self, table):
        return [f"LOCK TABLES {table.name} WRITE"], ["UNLOCK TABLES"]

    def retyping(self, table, column, _=None):
        return f"ALTER TABLE {table.name} MODIFY {column.name} {self.type_of(column)}{self.place()}"

    def relabel(self, table):
        if column := self.some_column(table, ["enum"]):
            column.labels.insert(self.rng.choice([0, len(column.labels)]), self.name("label"))
            yield self.retyping(table, column)

    def drop_index(self, table):
        if table.indexes:
            yield f"DROP INDEX {table.indexes.pop()} ON {table.name}"

    def rewrite(self, table):
        yield self.rng.choice([f"OPTIMIZE TABLE {table.name}", f"ALTER TABLE {table.name} ENGINE = InnoDB"])

    def replace_table(self, table):
        if table.role == "plain":
            copy, old = self.name("shadow"), self.name("shadow")
            yield f"CREATE TABLE {copy} LIKE {table.name}"
            yield f"INSERT INTO {copy} SELECT * FROM {table.name} WHERE NOT {self.some_rows()}"
            yield f"RENAME TABLE {table.name} TO {old}, {copy} TO {table.name}"
            yield f"DROP TABLE {old}"

    def new_partition(self, table, part):
        return f"ALTER TABLE {table.name} ADD PARTITION (PARTITION p{part} VALUES IN ({part}))"

    def drop_partition(self, table):
        if len(table.partitions) > 1:
            part = table.partitions.pop(self.rng.randrange(len(table.partitions)))
            yield f"ALTER TABLE {table.name} DROP PARTITION p{part}"

    def truncate_partition(self, table):
        if table.partitions:
            yield f"ALTER TABLE {table.name} TRUNCATE PARTITION p{self.rng.choice(table.partitions)}"

    def swap_partition(self, table):
        if table.partitions:
            other = self.name("shadow")
            # Rows that were changed instantly have another format than those of a new table.
            yield f"ALTER TABLE {table.name} FORCE"
            yield f"CREATE TABLE {other} LIKE {table.name}"
            yield f"ALTER TABLE {other} REMOVE PARTITIONING"
            yield f"ALTER TABLE {table.name} EXCHANGE PARTITION p{self.rng.choice(table.partitions)} WITH TABLE {other}"
            yield f"DROP TABLE {other}"
