//! Follows a table's shape through ALTER TABLE.
//!
//! Invariant: only a clause whose effect on every stored value is known yields a shape.

use super::definition::{CHARSET, Definition, Placement, known_charset};
use super::shape::{MysqlColumn, MysqlShape, Rule, same_name};
use super::tokens::{MysqlDialect, Tokens};
use crate::base::partition_bound::PartitionBound;
use crate::format::mysql::{Length, MysqlType};

const HARMLESS: &str = "ADD INDEX|ADD KEY|ADD UNIQUE|ADD FULLTEXT|ADD SPATIAL|ADD VECTOR INDEX|ADD FOREIGN|ADD CHECK|\
    ADD CONSTRAINT|DROP FOREIGN|DROP CHECK|ALTER|ALGORITHM|LOCK|FORCE|ENABLE KEYS|DISABLE KEYS|WITH VALIDATION|\
    WITHOUT VALIDATION|ADD PARTITION|PARTITION BY|REMOVE PARTITIONING|COALESCE PARTITION|REBUILD PARTITION|\
    OPTIMIZE PARTITION|ANALYZE PARTITION|CHECK PARTITION";
const OPTIONS: &str = "AUTO_INCREMENT|AVG_ROW_LENGTH|CHECKSUM|COMMENT|COMPRESSION|ENCRYPTED|ENCRYPTION|KEY_BLOCK_SIZE|\
    MAX_ROWS|MIN_ROWS|PACK_KEYS|PAGE_COMPRESSED|ROW_FORMAT|STATS_AUTO_RECALC|STATS_PERSISTENT|STATS_SAMPLE_PAGES|\
    TABLESPACE";

/// Where the rows that were there have a column's values from.
#[derive(Clone, Debug, PartialEq)]
pub enum ColumnOrigin {
    /// The column that had this place.
    Earlier(usize),
    /// It is new, and they have this constant, or else null.
    Added(Option<String>),
}

/// A table after ALTER TABLE.
#[derive(Debug, PartialEq)]
pub struct AlteredShape {
    pub shape: MysqlShape,
    /// One for each column.
    pub origins: Vec<ColumnOrigin>,
    /// The place of the partition column, and the values of the rows that it has lost.
    pub emptied: Option<(usize, Vec<PartitionBound>)>,
}

/// A statement being applied. Its clauses know a column by the name that it had before, but for AFTER.
struct Statement<'a> {
    before: &'a MysqlShape,
    dialect: MysqlDialect,
    after: AlteredShape,
    /// The columns to add or to move once all are renamed, in the order of their clauses.
    placed: Vec<(ColumnOrigin, MysqlColumn, Option<Placement<'a>>)>,
    /// The names that ADD IF NOT EXISTS has found.
    found: Vec<usize>,
}

/// What these clauses make of a table, or `None` if its rows may have changed in any way.
pub fn altered(before: &MysqlShape, clauses: Tokens, dialect: MysqlDialect) -> Option<AlteredShape> {
    if clauses.list().any(|clause| fills_new_column(before, clause)) {
        return None;
    }
    let origins = (0..before.columns.len()).map(ColumnOrigin::Earlier).collect();
    let mut after = AlteredShape { shape: before.clone(), origins, emptied: None };
    let (mut names, are_dropped) = (clauses, clauses.starts_with("DROP"));
    if names.eat("DROP PARTITION IF EXISTS|DROP PARTITION|TRUNCATE PARTITION") {
        let ranges = after.shape.ranges.as_mut()?;
        after.emptied = Some((before.place_of(&ranges.column)?, ranges.empty(names, are_dropped)?));
        return Some(after);
    }
    if let Some(ranges) = after.shape.ranges.as_mut().filter(|_| names.eat("REORGANIZE PARTITION")) {
        ranges.reorganize(names);
        return Some(after);
    }
    if clauses.contains("PARTITION BY|REMOVE PARTITIONING|REORGANIZE PARTITION") {
        after.shape.ranges = None;
    }
    // A new default character set also holds for the columns that come before it in the statement.
    let mut others = Vec::new();
    for clause in clauses.list() {
        match options(clause, &after.shape.charset) {
            Some(charset) => after.shape.charset = charset,
            None => others.push(clause),
        }
    }
    let mut statement = Statement { before, dialect, after, placed: Vec::new(), found: Vec::new() };
    for clause in others {
        statement.apply(clause)?;
    }
    statement.finish()
}

impl AlteredShape {
    /// Whether the lake's rows are right as they are: columns were only moved, widened, or added as null.
    pub fn leaves_rows_alone(&self, before: &MysqlShape) -> bool {
        let is_unchanged = |(place, old): (usize, &MysqlColumn)| {
            let new = self.place_of(place).map(|place| &self.shape.columns[place]);
            new.is_some_and(|new| new.0 == old.0 && old.1.widens_to(&new.1))
        };
        self.emptied.is_none()
            && before.columns.iter().enumerate().all(is_unchanged)
            && !self.origins.iter().any(|origin| matches!(origin, ColumnOrigin::Added(Some(_))))
    }

    /// The place of the column that had this one.
    fn place_of(&self, earlier: usize) -> Option<usize> {
        self.origins.iter().position(|origin| *origin == ColumnOrigin::Earlier(earlier))
    }

    fn remove(&mut self, place: usize) {
        self.origins.remove(place);
        self.shape.columns.remove(place);
    }
}

/// The old and the new name of each column that these clauses rename, whatever else they do.
pub fn renames(clauses: Tokens) -> Vec<(String, String)> {
    let rename = |mut clause: Tokens| {
        let is_rename = clause.eat("RENAME COLUMN");
        (is_rename || clause.eat("CHANGE COLUMN|CHANGE")).then(|| clause.eat("IF EXISTS"))?;
        let old = clause.name()?.to_owned();
        (!is_rename || clause.eat("TO")).then_some((old, clause.name()?.to_owned()))
    };
    clauses.list().filter_map(rename).collect()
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

impl<'a> Statement<'a> {
    fn apply(&mut self, mut clause: Tokens<'a>) -> Option<()> {
        let index = &mut self.after.shape.index;
        let is_key = |index: &Option<String>, name: &str| index.as_ref().is_some_and(|index| same_name(index, name));
        if clause.starts_with("ADD") && clause.contains("PRIMARY KEY") {
            None
        } else if clause.eat(HARMLESS) {
            Some(())
        } else if clause.eat("REORGANIZE PARTITION") {
            // The rows of values that a new list leaves out are dropped.
            (!clause.contains("VALUES IN")).then_some(())
        } else if clause.eat("DROP INDEX|DROP KEY|DROP CONSTRAINT") {
            clause.eat("IF EXISTS");
            (!is_key(index, clause.name()?)).then_some(())
        } else if clause.eat("RENAME INDEX|RENAME KEY") {
            if is_key(index, clause.name()?) && clause.eat("TO") {
                *index = Some(clause.name()?.to_owned());
            }
            Some(())
        } else if clause.eat("ADD COLUMN|ADD") {
            let may_exist = clause.eat("IF NOT EXISTS");
            let mut definitions = clause.brackets().unwrap_or(clause).list();
            definitions.try_for_each(|definition| self.add(definition, may_exist))
        } else if clause.eat("MODIFY COLUMN|MODIFY") {
            clause.eat("IF EXISTS");
            self.modify(clause.clone().name()?, clause)
        } else if clause.eat("CHANGE COLUMN|CHANGE") {
            clause.eat("IF EXISTS");
            self.modify(clause.name()?, clause)
        } else if clause.eat("RENAME COLUMN") {
            clause.eat("IF EXISTS");
            let place = self.untouched(clause.name()?)?;
            self.after.shape.columns[place].0 = clause.eat("TO").then(|| clause.name())??.to_owned();
            Some(())
        } else if clause.eat("DROP COLUMN|DROP") {
            let may_be_absent = clause.eat("IF EXISTS");
            let name = clause.name().filter(|_| clause.0.is_empty())?;
            if !may_be_absent || self.before.place_of(name).is_some() {
                self.after.remove(self.untouched(name)?);
            }
            Some(())
        } else {
            None
        }
    }

    /// The place of the column that had this name, unless another clause has changed it.
    fn untouched(&self, name: &str) -> Option<usize> {
        let earlier = self.before.place_of(name)?;
        self.after.place_of(earlier).filter(|place| self.after.shape.columns[*place] == self.before.columns[earlier])
    }

    fn add(&mut self, definition: Tokens<'a>, may_exist: bool) -> Option<()> {
        if let Some(earlier) = self.before.place_of(definition.clone().name()?).filter(|_| may_exist) {
            self.found.push(earlier);
            return Some(());
        }
        let new = Definition::parse(definition, &self.after.shape.charset, self.dialect)?;
        self.placed.push((ColumnOrigin::Added(new.value_of_old_rows(self.dialect)?), new.column, new.placement));
        Some(())
    }

    fn modify(&mut self, name: &str, definition: Tokens<'a>) -> Option<()> {
        let (before, dialect) = (self.before, self.dialect);
        // A generated column is computed again, and its value may depend on any trait of its inputs, even the collation.
        if before.columns.iter().any(|column| column.2 == Rule::Generated) {
            return None;
        }
        let place = self.untouched(name)?;
        let old = &self.after.shape.columns[place];
        let mut new = Definition::parse(definition, &self.after.shape.charset, dialect)?;
        if new.column.2 == Rule::Null && before.key.contains(&old.0) {
            // A primary key stays NOT NULL unasked, but a unique index stops being a key.
            new.column.2 = (before.index.as_deref() == Some("PRIMARY")).then_some(Rule::NotNull)?;
        }
        let fills_nothing = match (old.2, new.column.2) {
            (Rule::AutoIncrement, _) | (_, Rule::Null) => true,
            (old, new) => old == Rule::NotNull && new == Rule::NotNull,
        };
        let pads =
            dialect.has(MysqlDialect::PAD_CHAR_TO_FULL_LENGTH) && matches!(old.1, MysqlType::Text(Length::Fixed(_), _));
        if !fills_nothing || new.rounds || pads || !old.1.converts_to(&new.column.1) {
            return None;
        }
        if new.placement.is_some() {
            self.placed.push((self.after.origins[place].clone(), new.column.clone(), new.placement));
        }
        self.after.shape.columns[place] = new.column;
        Some(())
    }

    fn finish(self) -> Option<AlteredShape> {
        let Self { before, mut after, placed, found, .. } = self;
        for (origin, column, placement) in placed {
            if let ColumnOrigin::Earlier(earlier) = origin {
                after.remove(after.place_of(earlier)?);
            }
            let place = match placement {
                Some(Placement::First) => 0,
                Some(Placement::After(name)) => after.shape.place_of(name)? + 1,
                None => after.origins.len(),
            };
            after.shape.place_of(&column.0).is_none().then_some(())?;
            after.shape.columns.insert(place, column);
            after.origins.insert(place, origin);
        }
        let new_name = |earlier: usize| Some(after.shape.columns[after.place_of(earlier)?].0.clone());
        let are_still_there =
            found.iter().all(|earlier| new_name(*earlier).as_ref() == Some(&before.columns[*earlier].0));
        let is_renamed = |name: &String| before.place_of(name).and_then(new_name).as_ref() != Some(name);
        let ranges = after.shape.ranges.clone().filter(|ranges| !is_renamed(&ranges.column));
        after.shape.key = before.key.iter().map(|name| new_name(before.place_of(name)?)).collect::<Option<_>>()?;
        after.shape.ranges = ranges;
        are_still_there.then_some(after)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tokens::tokenize;
    use super::*;

    fn alter(shape: &MysqlShape, clauses: &str) -> Option<MysqlShape> {
        follow(shape, clauses).map(|after| after.shape)
    }

    fn follow(shape: &MysqlShape, clauses: &str) -> Option<AlteredShape> {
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
        assert_eq!(orders().places_in(&shape, MysqlType::widens_to), Some(vec![4, 1, 2, 3, 5]));
    }

    #[test]
    fn each_column_says_where_the_old_rows_have_its_values_from() {
        for (clauses, expected) in [
            ("DROP note, DROP COLUMN IF EXISTS absent", "id:0 state:2 total:3 ratio:4"),
            ("ADD note int FIRST, DROP note", "note=null id:0 state:2 total:3 ratio:4"),
            ("RENAME COLUMN note TO state, RENAME COLUMN state TO note", "id:0 state:1 note:2 total:3 ratio:4"),
            ("ADD n int NOT NULL AFTER memo, CHANGE note memo text", "id:0 memo:1 n=0 state:2 total:3 ratio:4"),
            ("ADD n decimal(4,2) DEFAULT -1.5, DROP ratio", "id:0 note:1 state:2 total:3 n=-1.5"),
            ("ADD (a char(3) DEFAULT 'it', b bool DEFAULT TRUE), DROP ratio", "id:0 note:1 state:2 total:3 a=it b=1"),
            ("MODIFY total decimal(9,3), MODIFY state enum('b,', 'a')", "id:0 note:1 state:2 total:3 ratio:4"),
        ] {
            let after = follow(&orders(), clauses).expect(clauses);
            let spelled = after.shape.columns.iter().zip(&after.origins).map(|(column, origin)| match origin {
                ColumnOrigin::Earlier(place) => format!("{}:{place}", column.0),
                ColumnOrigin::Added(value) => format!("{}={}", column.0, value.as_deref().unwrap_or("null")),
            });
            assert_eq!(spelled.collect::<Vec<_>>().join(" "), expected);
            assert!(!after.leaves_rows_alone(&orders()), "{clauses}");
        }
        assert_eq!(alter(&orders(), "RENAME COLUMN ID TO number").unwrap().key, ["number"]);
    }

    #[test]
    fn whatever_may_change_a_row_gives_no_shape() {
        for clauses in [
            "ADD n int DEFAULT 1.5",
            "ADD n int DEFAULT (id + 1)",
            "ADD n decimal(4,1) DEFAULT 1.25",
            "ADD n datetime DEFAULT CURRENT_TIMESTAMP",
            "ADD n timestamp NULL DEFAULT '2024-01-01 00:00:00'",
            "ADD n text DEFAULT 'ignored'",
            "ADD n enum('a', 'b') DEFAULT 'B'",
            "ADD n int, ALTER n SET DEFAULT 5",
            "ADD n int, MODIFY n int DEFAULT 5",
            "MODIFY total decimal(8,2) UNSIGNED",
            "MODIFY ratio double ZEROFILL",
            "ADD n date NOT NULL",
            "ADD n int AS (id + 1)",
            "ADD n timestamp",
            "ADD n serial",
            "ADD CONSTRAINT p PRIMARY KEY (note)",
            "DROP id",
            "DROP INDEX BY_ID",
            "DROP note, ADD IF NOT EXISTS note int",
            "MODIFY note varchar(9)",
            "MODIFY note char(10)",
            "MODIFY note varchar(10) NOT NULL",
            "MODIFY note varchar(10) COLLATE ascii_bin",
            "MODIFY id int unsigned NOT NULL",
            "MODIFY id int NOT NULL AUTO_INCREMENT",
            "MODIFY id int",
            "MODIFY state enum('b,', 'c')",
            "MODIFY total decimal(8,3)",
            "MODIFY id decimal(9,0) NOT NULL",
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
