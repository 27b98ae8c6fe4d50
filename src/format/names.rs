//! Finds a column by a name that people have spelled otherwise.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

/// A name without what people vary: letter case, and the spaces, hyphens or underscores between words.
pub fn normal_name(name: &str) -> String {
    name.chars().filter(|c| !c.is_whitespace() && !"_-\u{feff}".contains(*c)).flat_map(char::to_lowercase).collect()
}

/// The places of names, by their [`normal_name`]. A place is `None` where several names are alike.
#[derive(Default)]
pub struct LooseNames(HashMap<String, Option<usize>>);

impl LooseNames {
    /// Of names with their places.
    pub fn new<'a>(names: impl IntoIterator<Item = (&'a str, usize)>) -> Self {
        let mut places = HashMap::default();
        for (name, place) in names {
            match places.entry(normal_name(name)) {
                Entry::Vacant(new) => _ = new.insert(Some(place)),
                Entry::Occupied(mut shared) => _ = shared.insert(None),
            }
        }
        Self(places)
    }

    /// The place of the only name that is like `name`.
    pub fn find(&self, name: &str) -> Option<usize> {
        *self.0.get(&normal_name(name))?
    }

    /// As [`Self::find`], but it gives each place only once.
    pub fn take(&mut self, name: &str) -> Option<usize> {
        self.0.remove(&normal_name(name))?
    }
}

/// The place of `name` among `known`: an exact match, or else the only loose one.
pub fn find_name<'a>(known: impl Iterator<Item = &'a str> + Clone, name: &str) -> Option<usize> {
    let exact = known.clone().position(|candidate| candidate == name);
    exact.or_else(|| LooseNames::new(known.zip(0..)).find(name))
}
