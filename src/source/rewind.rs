//! Going back in a source, so that some of its records are read a second time.

use std::collections::HashMap;
use std::sync::Arc;

use crate::format::{Origin, Origins};
use crate::hudi::position::Position;

/// Where in its source a record is. It is the same on every reading.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    /// Of its file or topic.
    pub name: Arc<str>,
    pub part: u64,
    pub id: u64,
}

impl Place {
    /// That of one of these records.
    pub fn of(origins: &Origins, origin: &Origin) -> Self {
        Self { name: origins.name.clone(), part: origin.part, id: origin.id }
    }
}

/// What is to be read again.
#[derive(Clone, Copy)]
pub struct Rewind<'a> {
    /// All of them lie before this.
    pub position: &'a Position,
    pub places: &'a [Place],
    /// Also every record that may have come after one of them.
    pub with_later: bool,
}

/// Where a reader must start for a [`Rewind`].
pub struct Rewound {
    pub position: Position,
    /// When each file was last written, by the name in a [`Place`].
    pub modified: HashMap<Arc<str>, u64>,
    /// A file that may have come later, and is gone.
    pub lost: Option<String>,
}

impl Rewound {
    /// Whether `record` was read after `other`. Files are read as they appear, and those that appear together by name,
    /// so it is unknown where their names and their times disagree. Partitions of a topic have no order among them.
    pub fn is_later(&self, record: &Place, other: &Place) -> Option<bool> {
        if record.name == other.name {
            return Some(record.part == other.part && record.id > other.id);
        }
        let Some((own, others)) = self.modified.get(&record.name).zip(self.modified.get(&other.name)) else {
            return Some(false);
        };
        let has_later_name = record.name > other.name;
        (own == others || has_later_name == (own > others)).then_some(has_later_name)
    }
}
