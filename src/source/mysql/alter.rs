//! Follows a table's shape through ALTER TABLE.
//!
//! Invariant: only a clause that is known to leave every stored value as it is yields a shape.

use super::shape::{MysqlColumn, MysqlShape, Rule, charset_of, parse_kind, same_name};
use super::tokens::{MysqlDialect, Tokens};
use crate::format::mysql::{Length, MysqlType};

const HARMLESS: &str = "ADD INDEX|ADD KEY|ADD UNIQUE|ADD FULLTEXT|ADD SPATIAL|ADD VECTOR INDEX|ADD FOREIGN|ADD CHECK|\
    ADD CONSTRAINT|DROP FOREIGN|DROP CHECK|ALTER|ALGORITHM|LOCK|FORCE|ENABLE KEYS|DISABLE KEYS|WITH VALIDATION|\
    WITHOUT VALIDATION|ADD PARTITION|PARTITION BY|REMOVE PARTITIONING|COALESCE PARTITION|REBUILD PARTITION|\
    OPTIMIZE PARTITION|ANALYZE PARTITION|CHECK PARTITION";
const OPTIONS: &str = "AUTO_INCREMENT|AVG_ROW_LENGTH|CHECKSUM|COMMENT|COMPRESSION|ENCRYPTED|ENCRYPTION|KEY_BLOCK_SIZE|\
    MAX_ROWS|MIN_ROWS|PACK_KEYS|PAGE_COMPRESSED|ROW_FORMAT|STATS_AUTO_RECALC|STATS_PERSISTENT|STATS_SAMPLE_PAGES|\
    TABLESPACE";
const CHARSET: &str = "CHARACTER SET|CHARSET|COLLATE";

/// The shape after these clauses, or `None` if rows may have changed.
pub fn altered(shape: &MysqlShape, clauses: Tokens, dialect: MysqlDialect) -> Option<MysqlShape> {
    if clauses.list().any(|clause| fills_new_column(shape, clause)) {
        return None;
    }
    let mut shape = shape.clone();
    // A new default character set also holds for the columns that come before it in the statement.
    let mut others = Vec::new();
    for clause in clauses.list() {
        match options(clause, &shape.charset) {
            Some(charset) => shape.charset = charset,
            None => others.push(clause),
        }
    }
    others.into_iter().try_for_each(|clause| apply(&mut shape, clause, dialect))?;
    Some(shape)
}

/// Whether a clause defines a column again that its own statement adds, so that the old rows may get another default.
fn fills_new_column(before: &MysqlShape, mut clause: Tokens) -> bool {
    if clause.starts_with("ALTER INDEX|ALTER KEY|ALTER CHECK|ALTER CONSTRAINT")
        || !clause.eat("ALTER COLUMN|ALTER|MODIFY COLUMN|MODIFY|CHANGE COLUMN|CHANGE")
    {
        return false;
    }
    clause.eat("IF EXISTS");
    clause.name().is_none_or(|name| before.place_of(name).is_none())
}

/// The default character set after a clause, if that is only harmless options.
fn options(mut clause: Tokens, charset: &str) -> Option<String> {
    let mut charset = charset.to_owned();
    while !clause.0.is_empty() {
        clause.eat("DEFAULT");
        let (is_charset, is_engine) = (clause.eat(CHARSET), clause.eat("ENGINE"));
        (is_charset || is_engine || clause.eat(OPTIONS)).then(|| clause.eat("="))?;
        match clause.name()? {
            name if is_charset => charset = known_charset(name, &charset)?,
            name if is_engine && !same_name(name, "InnoDB") => return None,
            _ => {}
        }
    }
    Some(charset)
}

/// MariaDB has collations that belong to no one character set.
fn known_charset(name: &str, otherwise: &str) -> Option<String> {
    match charset_of(name) {
        charset if charset == "default" => None,
        charset if charset == "uca1400" => Some(otherwise.to_owned()),
        charset => Some(charset),
    }
}

fn apply(shape: &mut MysqlShape, mut clause: Tokens, dialect: MysqlDialect) -> Option<()> {
    let is_key = |shape: &MysqlShape, name: &str| shape.index.as_ref().is_some_and(|index| same_name(index, name));
    if clause.starts_with("ADD") && clause.contains("PRIMARY KEY") {
        None
    } else if clause.eat(HARMLESS) {
        Some(())
    } else if clause.eat("REORGANIZE PARTITION") {
        // The rows of values that a new list leaves out are dropped.
        (!clause.contains("VALUES IN")).then_some(())
    } else if clause.eat("DROP INDEX|DROP KEY|DROP CONSTRAINT") {
        clause.eat("IF EXISTS");
        (!is_key(shape, clause.name()?)).then_some(())
    } else if clause.eat("RENAME INDEX|RENAME KEY") {
        if is_key(shape, clause.name()?) && clause.eat("TO") {
            shape.index = Some(clause.name()?.to_owned());
        }
        Some(())
    } else if clause.eat("ADD COLUMN|ADD") {
        let may_exist = clause.eat("IF NOT EXISTS");
        let mut definitions = clause.brackets().unwrap_or(clause).list();
        definitions.try_for_each(|definition| add(shape, definition, may_exist, dialect))
    } else if clause.eat("MODIFY COLUMN|MODIFY") {
        clause.eat("IF EXISTS");
        modify(shape, clause.clone().name()?, clause, dialect)
    } else if clause.eat("CHANGE COLUMN|CHANGE") {
        clause.eat("IF EXISTS");
        modify(shape, clause.name()?, clause, dialect)
    } else {
        None
    }
}

fn add(shape: &mut MysqlShape, definition: Tokens, may_exist: bool, dialect: MysqlDialect) -> Option<()> {
    if shape.place_of(definition.clone().name()?).is_some() {
        return may_exist.then_some(());
    }
    let new = Definition::parse(definition, shape, dialect)?;
    let place = new.place.unwrap_or(shape.columns.len());
    (new.column.2 == Rule::Null && !new.has_default).then(|| shape.columns.insert(place, new.column))
}

fn modify(shape: &mut MysqlShape, name: &str, definition: Tokens, dialect: MysqlDialect) -> Option<()> {
    // A generated column is computed again, and its value may depend on any trait of its inputs, even the collation.
    if shape.columns.iter().any(|column| column.2 == Rule::Generated) {
        return None;
    }
    let place = shape.place_of(name)?;
    let old = shape.columns.remove(place);
    let mut new = Definition::parse(definition, shape, dialect)?;
    if new.column.2 == Rule::Null && shape.key.contains(&old.0) {
        // A primary key stays NOT NULL unasked, but a unique index stops being a key.
        new.column.2 = (shape.index.as_deref() == Some("PRIMARY")).then_some(Rule::NotNull)?;
    }
    let fills_nothing = match (old.2, new.column.2) {
        (Rule::AutoIncrement, _) | (_, Rule::Null) => true,
        (old, new) => old == Rule::NotNull && new == Rule::NotNull,
    };
    let pads =
        dialect.has(MysqlDialect::PAD_CHAR_TO_FULL_LENGTH) && matches!(old.1, MysqlType::Text(Length::Fixed(_), _));
    let keeps_values = fills_nothing && !new.rounds && !pads && old.0 == new.column.0 && old.1.widens_to(&new.column.1);
    keeps_values.then(|| shape.columns.insert(new.place.unwrap_or(place), new.column))
}

struct Definition {
    column: MysqlColumn,
    /// Other than null.
    has_default: bool,
    /// As `float(7,2)` does, and as an unsigned decimal or float does with a negative value.
    rounds: bool,
    /// From FIRST or AFTER.
    place: Option<usize>,
}

impl Definition {
    fn parse(mut tokens: Tokens, shape: &MysqlShape, dialect: MysqlDialect) -> Option<Self> {
        let name = tokens.name().filter(|_| !dialect.has(MysqlDialect::FOREIGN))?.to_owned();
        let (mut rest, mut charset) = (tokens, shape.charset.clone());
        while rest.seek(CHARSET) {
            charset = known_charset(rest.name()?, &charset)?;
        }
        let has_arguments = Tokens(tokens.0.get(1..)?).starts_with("(|PRECISION (");
        let is_unsigned = tokens.contains("UNSIGNED|ZEROFILL");
        let kind = parse_kind(&mut tokens, &charset, dialect)?;
        let rounds = match kind {
            MysqlType::Float | MysqlType::Double => has_arguments || is_unsigned,
            MysqlType::Decimal(..) => is_unsigned,
            _ => false,
        };
        let (mut rule, mut counts, mut has_default, mut place) = (None, false, false, None);
        while !tokens.0.is_empty() {
            if tokens.eat("NULL") {
                rule = Some(Rule::Null);
            } else if tokens.eat("NOT NULL") {
                rule = Some(Rule::NotNull);
            } else if tokens.eat("AUTO_INCREMENT") {
                counts = true;
            } else if tokens.eat("FIRST") {
                place = Some(0);
            } else if tokens.eat("AFTER") {
                place = Some(shape.place_of(tokens.name()?)? + 1);
            } else if tokens.eat("DEFAULT NULL|VISIBLE|INVISIBLE|UNIQUE KEY|UNIQUE|BINARY|COMPRESSED") {
            } else if tokens.eat("DEFAULT") {
                has_default = true;
                skip_value(&mut tokens)?;
            } else {
                (tokens.eat(CHARSET) || tokens.eat("COMMENT|ON UPDATE|SRID|CHECK")).then_some(())?;
                skip_value(&mut tokens)?;
            }
        }
        let rule = match rule {
            _ if counts => Rule::AutoIncrement,
            // That depends on `explicit_defaults_for_timestamp`.
            None if matches!(kind, MysqlType::Timestamp(_)) => return None,
            rule => rule.unwrap_or(Rule::Null),
        };
        Some(Self { column: MysqlColumn(name, kind, rule), has_default, rounds, place })
    }
}

/// A literal, a call or an expression in brackets.
fn skip_value(tokens: &mut Tokens) -> Option<()> {
    if tokens.brackets().is_none() {
        tokens.eat("-|+|b|x|_utf8mb4");
        tokens.name()?;
        if tokens.eat(".") {
            tokens.name()?;
        }
        tokens.brackets();
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::super::tokens::tokenize;
    use super::*;

    fn alter(shape: &MysqlShape, clauses: &str) -> Option<MysqlShape> {
        altered(shape, Tokens(&tokenize(clauses, MysqlDialect::default())), MysqlDialect::default())
    }

    fn orders() -> MysqlShape {
        let key = MysqlShape {
            columns: vec![MysqlColumn("id".into(), MysqlType::Signed(4), Rule::NotNull)],
            charset: "latin1".into(),
            index: Some("by_id".into()),
            key: vec!["id".into()],
            ..MysqlShape::default()
        };
        alter(&key, "ADD (note varchar(10), state enum('a', 'b,'), total decimal(8,2), ratio double)").unwrap()
    }

    #[test]
    fn clauses_that_leave_rows_alone_leave_the_shape_alone() {
        for clauses in [
            "ADD INDEX (note, id), ADD CONSTRAINT c CHECK (id > 0), ALGORITHM = INPLACE, LOCK = NONE",
            "DROP INDEX other, ALTER note SET DEFAULT 'x, DROP id' -- , DROP note",
            "ENGINE = InnoDB COMMENT 'it''s' AUTO_INCREMENT = 7 /* , DROP note */",
            "MODIFY total NUMERIC(8, 2) DEFAULT -1.5 COMMENT 'NOT NULL'",
            "ADD COLUMN IF NOT EXISTS NOTE int",
            "REORGANIZE PARTITION p INTO (PARTITION a VALUES LESS THAN (5), PARTITION b VALUES LESS THAN MAXVALUE)",
        ] {
            assert_eq!(alter(&orders(), clauses), Some(orders()), "{clauses}");
        }
    }

    #[test]
    fn added_and_widened_columns_take_their_places() {
        let clauses = "ADD `a``b` text FIRST, CHANGE id id bigint NOT NULL AFTER total, \
                       MODIFY state enum('a', 'b,', 'c  '), /*!50100 DEFAULT CHARSET utf8 */";
        let shape = alter(&orders(), clauses).unwrap();
        let names: Vec<_> = shape.columns.iter().map(|column| column.0.as_str()).collect();
        assert_eq!(names, ["a`b", "note", "state", "total", "id", "ratio"]);
        assert!(matches!(&shape.columns[0].1, MysqlType::Text(_, charset) if charset == "utf8mb3"));
        assert_eq!(shape.columns[2].1, MysqlType::Enum(vec!["a".into(), "b,".into(), "c".into()]));
        assert_eq!(orders().places_in(&shape), Ok(vec![4, 1, 2, 3, 5]));
    }

    #[test]
    fn whatever_may_change_a_row_gives_no_shape() {
        for clauses in [
            "ADD n int DEFAULT 11",
            "ADD n int, ALTER n SET DEFAULT 5",
            "ADD n int, MODIFY n int DEFAULT 5",
            "MODIFY total decimal(8,2) UNSIGNED",
            "MODIFY ratio double ZEROFILL",
            "ADD n int NOT NULL",
            "ADD n int AS (id + 1)",
            "ADD n timestamp",
            "ADD n serial",
            "ADD CONSTRAINT p PRIMARY KEY (note)",
            "DROP note",
            "DROP INDEX BY_ID",
            "CHANGE note memo varchar(10)",
            "MODIFY note varchar(9)",
            "MODIFY note char(10)",
            "MODIFY note varchar(10) NOT NULL",
            "MODIFY note varchar(10) COLLATE ascii_bin",
            "MODIFY id int unsigned NOT NULL",
            "MODIFY id int NOT NULL AUTO_INCREMENT",
            "MODIFY id int",
            "MODIFY state enum('b,', 'a')",
            "MODIFY total decimal(9,3)",
            "MODIFY ratio double(5,1)",
            "CONVERT TO CHARACTER SET ascii",
            "ENGINE = BLACKHOLE",
            "DROP PARTITION p",
            "TRUNCATE PARTITION p",
            "IMPORT TABLESPACE",
            "ADD (",
        ] {
            assert_eq!(alter(&orders(), clauses), None, "{clauses}");
        }
    }
}
