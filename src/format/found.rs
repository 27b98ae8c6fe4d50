//! A table as messages have shown it so far. It only ever grows, so reading old messages again changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::renames::Renames;
use super::types::{Columns, MAX_COLUMNS, Type, too_many_columns};
use super::widen::Widening;

/// What is known of a table that messages name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FoundTable {
    /// Set where a database has schemas, as Postgres does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub database: Option<String>,
    /// Whether its full name begins with the database, as another database had a table of this name first.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_qualified: bool,
    pub schema: Option<String>,
    pub name: String,
    /// Under the names that messages use, like `key`.
    #[serde(serialize_with = "spell", deserialize_with = "parse")]
    pub columns: Columns,
    pub key: Vec<String>,
    /// Later spellings of columns' names, each with the first.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub aliases: BTreeMap<String, String>,
    /// The defaults of Avro fields, as JSON, by paths such as `home.zip`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub defaults: BTreeMap<String, String>,
    /// The columns that Canal has given a type of TEXT or BLOB, which MySQL may leave out of an update.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub blobs: BTreeSet<String>,
    /// The columns that have had numbers which only a string can hold.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub numeric_texts: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Renames::is_empty")]
    pub renames: Renames,
    /// The columns that DDL has made text, as which the lake's tables then store their earlier values too.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub converted: BTreeSet<String>,
    /// The topics that have had changes of it. A tombstone names no table, and DDL has no order with another topic.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub topics: BTreeSet<String>,
}

impl FoundTable {
    /// The schema as a pipeline names it.
    pub fn qualified_schema(&self) -> Option<String> {
        match (&self.database, &self.schema) {
            (Some(database), Some(schema)) if self.is_qualified => Some(format!("{database}.{schema}")),
            _ => self.schema.clone(),
        }
    }

    /// Its name, after its [qualified schema](Self::qualified_schema) and a dot if it has one.
    pub fn full_name(&self) -> String {
        self.qualified_schema().map_or_else(|| self.name.clone(), |schema| format!("{schema}.{}", self.name))
    }

    /// `database.schema.table`, if it has all three.
    pub fn name_with_database(&self) -> Option<String> {
        Some(format!("{}.{}.{}", self.database.as_ref()?, self.schema.as_ref()?, self.name))
    }

    /// Whether `name` is its own, alone or with its schema, or with its database too.
    pub fn is_named(&self, name: &str) -> bool {
        name == self.name
            || self.schema.as_ref().is_some_and(|schema| name == format!("{schema}.{}", self.name))
            || self.name_with_database().is_some_and(|own| name == own)
    }

    /// Whether both have one name in one schema, in whichever database.
    pub fn is_namesake(&self, other: &Self) -> bool {
        self.name == other.name && self.schema == other.schema
    }

    /// A database that is not known may be any.
    pub fn is_same_table(&self, other: &Self) -> bool {
        let is_in_another = self.database.is_some() && other.database.is_some() && self.database != other.database;
        self.is_namesake(other) && !is_in_another
    }

    /// Whether a plan for `other` decodes this one's messages.
    pub fn has_plan_of(&self, other: &Self) -> bool {
        self.is_namesake(other)
            && self.is_qualified == other.is_qualified
            && self.columns == other.columns
            && self.key == other.key
            && self.aliases == other.aliases
            && self.defaults == other.defaults
            && self.blobs == other.blobs
            && self.numeric_texts == other.numeric_texts
    }

    /// The name under which `columns` has the column that a message calls `name`.
    pub fn first_spelling<'a>(&'a self, name: &'a str) -> &'a str {
        self.aliases.get(name).map_or(name, String::as_str)
    }

    /// The place of the column that MySQL, to which letter case is nothing, calls `name`.
    pub fn place_of(&self, name: &str) -> Option<usize> {
        let is_meant = |known: &str| known.to_lowercase() == name.to_lowercase();
        let name = self.aliases.iter().find(|(alias, _)| is_meant(alias)).map_or(name, |(_, first)| first);
        self.columns.iter().position(|(known, _)| known == name || is_meant(known))
    }

    /// Adds what other messages have shown of the same table.
    pub fn absorb(&mut self, other: &Self, widening: Widening) {
        let fields: Vec<_> = other.columns.iter().map(|(name, ty)| (name.clone(), Some(ty.clone()))).collect();
        // Columns beyond the limit stay unknown, and so their messages are refused when they are read again.
        self.learn(&fields, widening).unwrap_or_default();
        for (alias, name) in &other.aliases {
            let name = self.first_spelling(name).to_owned();
            if self.columns.iter().all(|(known, _)| known != alias) {
                self.aliases.entry(alias.clone()).or_insert(name);
            }
        }
        for (path, default) in &other.defaults {
            self.defaults.entry(path.clone()).or_insert_with(|| default.clone());
        }
        for name in &other.blobs {
            self.blobs.insert(self.first_spelling(name).to_owned());
        }
        for name in &other.numeric_texts {
            self.numeric_texts.insert(self.first_spelling(name).to_owned());
        }
        self.renames.absorb(&other.renames);
        if self.key.is_empty() {
            self.key = other.key.iter().map(|name| self.first_spelling(name).to_owned()).collect();
        }
        if self.database.is_none() {
            self.database.clone_from(&other.database);
        }
        self.topics.extend(other.topics.iter().cloned());
    }

    /// A quick way to tell that [`Self::learn`] would change nothing: the fields are its columns, in their order.
    pub(super) fn knows(&self, fields: &[(String, Option<Type>)]) -> bool {
        let is_known = |((name, ty), (known, own)): (&(String, Option<Type>), &(String, Type))| {
            name == known && ty.as_ref().is_none_or(|ty| ty == own)
        };
        fields.len() <= self.columns.len() && fields.iter().zip(&self.columns).all(is_known)
    }

    /// Adds or widens the columns of a message. `fields` has all their names, and the types that it tells.
    ///
    /// A new name that differs only in letter case from one that the message lacks is that column's.
    pub(super) fn learn(&mut self, fields: &[(String, Option<Type>)], widening: Widening) -> Result<(), String> {
        let present: HashSet<&str> = fields.iter().map(|(name, _)| self.first_spelling(name)).collect();
        let (mut places, mut absent) = (HashMap::default(), HashMap::default());
        for (place, (name, _)) in self.columns.iter().enumerate() {
            places.insert(name.clone(), place);
            if !present.contains(name.as_str()) {
                absent.insert(name.to_lowercase(), place);
            }
        }
        let mut learned = self.clone();
        for (name, ty) in fields {
            let mut place = places.get(learned.first_spelling(name)).copied();
            if place.is_none()
                && let Some(respelled) = absent.remove(&name.to_lowercase())
            {
                learned.aliases.insert(name.clone(), learned.columns[respelled].0.clone());
                place = Some(respelled);
            }
            match (place, ty) {
                (_, None) => {}
                (Some(place), Some(ty)) => widening.apply(&mut learned.columns[place].1, ty),
                (None, Some(ty)) => {
                    places.insert(name.clone(), learned.columns.len());
                    learned.columns.push((name.clone(), ty.clone()));
                }
            }
        }
        let count = learned.columns.iter().map(|(_, ty)| ty.column_count()).sum();
        if count > MAX_COLUMNS && learned.columns != self.columns {
            return Err(too_many_columns(count));
        }
        learned.note_renames(self.columns.len(), fields, widening);
        *self = learned;
        Ok(())
    }

    /// The message with these `fields` has brought the columns from `first_new` on.
    fn note_renames(&mut self, first_new: usize, fields: &[(String, Option<Type>)], widening: Widening) {
        let (earlier, new) = self.columns.split_at(first_new);
        if new.is_empty() {
            return;
        }
        let mut lacked: BTreeSet<_> = earlier.iter().map(|(name, _)| name.clone()).collect();
        for (name, _) in fields {
            let name = self.first_spelling(name);
            lacked.remove(name);
            // Without a schema, a message may lack a column that is only null.
            for gone in self.renames.gone_before(name).filter(|_| widening != Widening::Guess) {
                lacked.remove(gone);
            }
        }
        for (name, _) in new {
            self.renames.note(name, &lacked);
        }
    }
}

fn spell<S: Serializer>(columns: &Columns, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(columns.iter().map(|(name, ty)| (name, ty.to_string())))
}

fn parse<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Columns, D::Error> {
    let column = |(name, ty): (String, String)| Ok((name, ty.parse().map_err(serde::de::Error::custom)?));
    Vec::deserialize(deserializer)?.into_iter().map(column).collect()
}
