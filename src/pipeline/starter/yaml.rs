//! Writes a pipeline file so that any name or path is read back as the text that it is.

use crate::pipeline::document::{YamlNode, YamlValue};

/// As a key, in which variables are not replaced.
pub fn key(text: &str) -> String {
    let is_safe = |c: char| c.is_ascii_alphanumeric() || "_-./".contains(c);
    let is_word = ["null", "true", "false", "yes", "no", "on", "off", "y", "n"].contains(&&*text.to_lowercase());
    match text.starts_with(|c: char| c.is_ascii_alphabetic() || "_/".contains(c))
        && text.chars().all(is_safe)
        && !is_word
    {
        true => text.to_owned(),
        false => {
            let escape = |c: char| match c {
                '"' | '\\' => format!("\\{c}"),
                _ if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}') => {
                    format!("\\u{:04x}", u32::from(c))
                }
                _ => c.to_string(),
            };
            format!("\"{}\"", text.chars().map(escape).collect::<String>())
        }
    }
}

/// As a value, with `${` escaped so that it is not taken for a variable.
pub fn value(text: &str) -> String {
    key(&text.replace("${", "$${"))
}

/// Lines of YAML, in two forms: to be shown, and with secrets in place of their variables.
#[derive(Clone, Default)]
pub struct Lines {
    pub shown: String,
    pub whole: String,
    pub variables: Vec<String>,
}

impl Lines {
    /// Adds a line to both forms, indented by two spaces for each level of `depth`.
    pub fn add(&mut self, depth: usize, line: impl std::fmt::Display) {
        for form in [&mut self.shown, &mut self.whole] {
            *form += format!("{}{line}", "  ".repeat(depth)).trim_end();
            form.push('\n');
        }
    }

    /// With a `variable`, the value is a secret.
    pub fn entry(&mut self, depth: usize, name: &str, text: &str, variable: Option<&str>) {
        let line = |value: String| format!("{}{}: {value}\n", "  ".repeat(depth), key(name));
        self.shown += &line(variable.map_or_else(|| value(text), |variable| format!("${{{variable}}}")));
        self.whole += &line(value(text));
        self.variables.extend(variable.map(str::to_owned));
    }
}

/// A whole document, whose values may have variables.
pub fn document(root: &YamlNode) -> String {
    let mut text = String::new();
    for (name, node) in root.entries() {
        text += &format!("{}:{}", key(name), block(node, 1));
    }
    text
}

/// What follows a key whose own keys would be at this depth, up to the end of its last line.
fn block(node: &YamlNode, depth: usize) -> String {
    let indent = "  ".repeat(depth);
    let is_literal = |text: &str| !text.starts_with(' ') && key(&text.replace('\n', "")).matches("\\u").count() == 0;
    match &node.value {
        YamlValue::Map(entries) if !entries.is_empty() => {
            let line = |(name, own): (&str, &YamlNode)| format!("{indent}{}:{}", key(name), block(own, depth + 1));
            format!("\n{}", node.entries().map(line).collect::<String>())
        }
        YamlValue::Text(text) if text.contains('\n') && is_literal(text) && !text.ends_with('\n') => {
            format!(" |-\n{}", text.lines().map(|line| format!("{indent}{line}\n")).collect::<String>())
        }
        _ => format!(" {}\n", inline(node)),
    }
}

fn inline(node: &YamlNode) -> String {
    match &node.value {
        YamlValue::Null => "null".to_owned(),
        YamlValue::Text(text) if ["true", "false"].contains(&&**text) || text.parse::<u64>().is_ok() => text.clone(),
        YamlValue::Text(text) => key(text),
        YamlValue::List(items) => format!("[{}]", items.iter().map(inline).collect::<Vec<_>>().join(", ")),
        YamlValue::Map(_) => {
            let entries: Vec<_> = node.entries().map(|(name, own)| format!("{}: {}", key(name), inline(own))).collect();
            format!("{{{}}}", entries.join(", "))
        }
    }
}
