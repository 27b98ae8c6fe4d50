//! What an edit of the pipeline file has changed.

use super::document::YamlNode;
use super::from::sources_of;
use crate::base::error::{Error, Result};

/// What a job keeps for as long as it runs.
const FIXED: [&str; 5] = ["name", "warehouse", "storage", "runtime", "publish"];

/// A pipeline's values, with its overrides and variables filled in.
#[derive(Clone)]
pub struct PipelineText(pub(super) YamlNode);

impl PipelineText {
    fn differs(&self, other: &Self, keys: &[&str]) -> bool {
        let content = |text: &Self| keys.iter().try_fold(&text.0, |node, key| node.get(key)).map(YamlNode::content);
        content(self) != content(other)
    }

    /// Fails unless a job that runs the `earlier` pipeline can go on with this one.
    pub fn check_follows(&self, earlier: &Self) -> Result<()> {
        match FIXED.into_iter().find(|key| self.differs(earlier, &[key])) {
            Some(key) => {
                Err(Error::Usage(format!("`{key}` cannot change while the job runs; stop it and start it again")))
            }
            None => Ok(()),
        }
    }

    /// Whether the entry `name` under `sources` differs from the earlier one.
    pub fn has_other_source(&self, earlier: &Self, name: &str) -> bool {
        self.differs(earlier, &["sources", name])
    }

    /// `entry` is a key under `tables`.
    pub fn has_other_table(&self, earlier: &Self, entry: &str) -> bool {
        self.differs(earlier, &["tables", entry])
    }

    /// Whether that entry tells stages something else of its rows' time.
    pub fn has_other_time(&self, earlier: &Self, entry: &str) -> bool {
        self.differs(earlier, &["tables", entry, "event_time"]) || self.differs(earlier, &["tables", entry, "expire"])
    }

    /// Whether the entries that read a source differ, or any whose name may take the place of one of its tables.
    pub fn has_other_readers(&self, earlier: &Self, source: &str) -> bool {
        let readers = |text: &Self| -> Vec<(String, Option<String>)> {
            let reads = |node: &YamlNode| sources_of(node).any(|name| name == source);
            let entries = text.0.get("tables").into_iter().flat_map(YamlNode::entries);
            let has_patterns = text.0.at(&["tables"]).entries().any(|(name, node)| name.contains('{') && reads(node));
            let entries = entries.filter(|(_, node)| has_patterns || reads(node));
            entries.map(|(name, node)| (name.to_owned(), reads(node).then(|| node.content()))).collect()
        };
        readers(self) != readers(earlier)
    }
}
