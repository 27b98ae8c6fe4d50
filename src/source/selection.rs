//! A source's `tables` and `exclude`: patterns such as `public.*`, in which `*` and `?` are wild.

use regex::Regex;

/// Which of a source's tables are taken.
#[derive(Clone, Debug)]
pub struct Selection {
    tables: Vec<Pattern>,
    exclude: Vec<Pattern>,
}

#[derive(Clone, Debug)]
struct Pattern {
    written: String,
    schema: Regex,
    table: Regex,
}

/// The regular expression for a pattern in which `*` and `?` are wild.
pub fn wildcard_regex(pattern: &str) -> String {
    let wild = regex::escape(pattern).replace(r"\*", ".*").replace(r"\?", ".");
    format!("(?s)^{wild}$")
}

fn wildcards(pattern: &str) -> Option<Regex> {
    Regex::new(&wildcard_regex(pattern)).ok()
}

/// Whether it has `*` or `?`.
pub fn is_wild(pattern: &str) -> bool {
    pattern.contains(['*', '?'])
}

/// Whether `pattern` names a table. Only one with a dot can name it with its schema.
pub fn matches_table(pattern: &str, name: &str, full_name: &str) -> bool {
    matches_name(pattern, name) || (pattern.contains('.') && matches_name(pattern, full_name))
}

/// Whether a name is `pattern`, in which `*` and `?` are wild.
pub fn matches_name(pattern: &str, name: &str) -> bool {
    match is_wild(pattern) {
        true => wildcards(pattern).is_some_and(|regex| regex.is_match(name)),
        false => pattern == name,
    }
}

impl Pattern {
    fn new(written: &str, usual_schema: &str) -> Result<Self, String> {
        let (schema, table) = written.split_once('.').unwrap_or((usual_schema, written));
        let compile = |part: &str| {
            let compiled = wildcards(part).filter(|_| !part.is_empty());
            compiled.ok_or_else(|| format!("{written:?} is no pattern such as `orders` or `sales.*`"))
        };
        Ok(Self { written: written.to_owned(), schema: compile(schema)?, table: compile(table)? })
    }

    fn matches(&self, schema: &str, table: &str) -> bool {
        self.schema.is_match(schema) && self.table.is_match(table)
    }
}

impl Selection {
    /// A pattern without a dot names tables in `usual_schema`, which may be a pattern too.
    pub fn new(tables: &[String], exclude: &[String], usual_schema: &str) -> Result<Self, String> {
        let compile = |all: &[String]| all.iter().map(|one| Pattern::new(one, usual_schema)).collect::<Result<_, _>>();
        Ok(Self { tables: compile(tables)?, exclude: compile(exclude)? })
    }

    /// Whether a pattern of `tables` matches the table, and none of `exclude` does.
    pub fn includes(&self, schema: &str, table: &str) -> bool {
        let any = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(schema, table));
        any(&self.tables) && !any(&self.exclude)
    }

    /// Whether `tables` has the table's name, and not only a pattern for it.
    pub fn names(&self, schema: &str, table: &str) -> bool {
        self.tables.iter().any(|pattern| pattern.written.ends_with(table) && pattern.matches(schema, table))
    }

    /// The names and patterns of `tables` that match none of these.
    pub fn missing<'a>(&self, found: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> Vec<&str> {
        let is_missing = |pattern: &&Pattern| !found.clone().any(|(schema, table)| pattern.matches(schema, table));
        self.tables.iter().filter(is_missing).map(|pattern| pattern.written.as_str()).collect()
    }
}
