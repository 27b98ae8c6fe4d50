//! Translates a Flink SQL script, or a pipeline file of Flink CDC, into a pipeline of ours.
//!
//! Invariant: every option is translated, listed as having no effect, or refused by its name.

mod cdc;
mod cdc_rules;
mod databases;
mod ddl;
mod hudi;
mod insert;
mod options;
mod query;
mod script;
mod sources;

use std::path::Path;

use super::document::YamlNode;
use super::starter::yaml;
use crate::base::error::Result;

/// A file that `run` is given.
pub(super) enum Document {
    Ours(YamlNode),
    Flinks(Translation),
}

/// A pipeline that is being made of one of Flink's. Its nodes have the places in that.
pub struct Translation {
    root: YamlNode,
    /// Where relative paths start.
    base: std::path::PathBuf,
    /// The options that only tune Flink, by what they are options of.
    without_effect: Vec<(String, Vec<String>)>,
    /// The keys that lead to each secret, and the variable that stands for it when the pipeline is printed.
    secrets: Vec<(Vec<String>, String)>,
}

pub(super) fn read(path: &Path) -> Result<Document> {
    let translation = |root: &YamlNode| Translation {
        root: root.map_of([]),
        base: path.parent().unwrap_or(Path::new("")).to_owned(),
        without_effect: Vec::new(),
        secrets: Vec::new(),
    };
    if has_extension(path, &["sql"]) {
        let start = YamlNode::at_place(format!("{}:1:1", path.display()));
        return script::translate(path, translation(&start)).map(Document::Flinks);
    }
    let root = YamlNode::read(path)?;
    match is_cdc_pipeline(&root) {
        true => cdc::translate(&root, translation(&root)).map(Document::Flinks),
        false => Ok(Document::Ours(root)),
    }
}

fn has_extension(path: &Path, wanted: &[&str]) -> bool {
    path.extension().is_some_and(|extension| wanted.iter().any(|one| extension.eq_ignore_ascii_case(one)))
}

fn is_cdc_pipeline(root: &YamlNode) -> bool {
    root.get("source").is_some() && root.get("sink").is_some() && root.get("tables").is_none()
}

impl Translation {
    /// `None` unless the file is a Flink SQL script or a pipeline file of Flink CDC.
    pub fn of_file(path: &Path) -> Result<Option<Self>> {
        let document = has_extension(path, &["sql", "yaml", "yml"]).then(|| read(path)).transpose()?;
        Ok(if let Some(Document::Flinks(translation)) = document { Some(translation) } else { None })
    }

    /// The pipeline. It logs the options that have no effect.
    pub(super) fn into_root(self) -> YamlNode {
        for (owner, options) in &self.without_effect {
            log::info!("{owner}: these only tune Flink, and have no effect: {}", options.join(", "));
        }
        self.root
    }

    /// The pipeline of this name as YAML, and the variables that stand for its secrets there.
    pub fn into_text(self, name: &str) -> (String, Vec<String>) {
        let mut root = self.root.map_of([("name", self.root.scalar(name))]);
        root.merge(self.root);
        for (keys, variable) in &self.secrets {
            let keys: Vec<_> = keys.iter().map(String::as_str).collect();
            root.put(&keys, root.scalar(&format!("${{{variable}}}")));
        }
        let mut text = String::new();
        for (owner, options) in &self.without_effect {
            let comment = format!("# These options of {owner} only tune Flink: {}", options.join(", "));
            text += &(comment.replace(char::is_control, " ") + "\n");
        }
        (text + &yaml::document(&root), self.secrets.into_iter().map(|(_, variable)| variable).collect())
    }

    /// Puts a value of a source that is not to be printed.
    fn put_secret(&mut self, source: &str, keys: &[&str], value: YamlNode) {
        let all = [&["sources", source], keys].concat();
        if !(value.text().starts_with("${") && value.text().ends_with('}')) {
            let variable = format!("{source}_{}", keys[keys.len() - 1]).to_uppercase();
            let variable = variable.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            self.secrets.push((all.iter().map(|key| key.to_string()).collect(), variable));
        }
        self.root.put(&all, value);
    }
}
