//! A YAML document as a tree that knows where each value was written.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use granit_parser::{Event, Parser, ScalarStyle};

use super::secrets::{value_without_password, without_passwords};
use crate::base::error::{Error, Result};

const MAX_BYTES: u64 = 4 << 20;
const MAX_DEPTH: usize = 32;
/// Aliases of aliases could otherwise fill memory from a small file.
const MAX_NODES: usize = 200_000;
/// The same for a long text that aliases or variables repeat.
const MAX_TEXT_BYTES: usize = 16 << 20;

/// A value of a YAML document, with where it was written.
#[derive(Clone, Debug)]
pub struct YamlNode {
    pub value: YamlValue,
    /// `file:line:column`, or the flag that gave it.
    place: Arc<str>,
    /// The text as written, if variables were replaced in it. Messages show this, as they may hold secrets.
    template: Option<Arc<str>>,
}

/// What a node holds. Numbers and booleans are text too.
#[derive(Clone, Debug)]
pub enum YamlValue {
    Null,
    Text(String),
    List(Vec<YamlNode>),
    /// Keys are [`YamlValue::Text`].
    Map(Vec<(YamlNode, YamlNode)>),
}

impl YamlNode {
    /// Parses a YAML file, which must be UTF-8. Its variables are not replaced yet.
    pub fn read(path: &Path) -> Result<Self> {
        Self::from_yaml(&Self::read_text(path)?, &|line, column| format!("{}:{line}:{column}", path.display()))
    }

    /// The text of a pipeline file in any language.
    pub fn read_text(path: &Path) -> Result<String> {
        let bytes = read_file(path).map_err(|why| {
            let name = path.to_string_lossy();
            let hint =
                if name.contains("://") { "; name a pipeline file, which `lakerace init` can write" } else { "" };
            Error::Usage(format!(
                "cannot read {}: {why}{hint}",
                value_without_password(&name).as_deref().unwrap_or(&name)
            ))
        })?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed {
            let line = text.split('\u{FFFD}').next().unwrap_or_default().matches('\n').count() + 1;
            return Err(Error::Usage(format!(
                "{}:{line}: the text is not UTF-8; save the file as UTF-8",
                path.display()
            )));
        }
        Ok(text.into_owned())
    }

    /// A null, for which messages give this place.
    pub fn at_place(place: String) -> Self {
        Self { value: YamlValue::Null, place: place.into(), template: None }
    }

    /// Parses YAML text. `place` words a line and a column, both counted from 1, for messages.
    pub fn from_yaml(text: &str, place: &dyn Fn(usize, usize) -> String) -> Result<Self> {
        let mut builder = Builder::default();
        for event in Parser::new_from_str(text) {
            let (event, span) = event.map_err(|error| {
                let hint = match text.lines().nth(error.marker().line().saturating_sub(1)) {
                    Some(line) if line.starts_with('\t') => "; indent with spaces, not tabs",
                    _ if text.contains(":\u{a0}") => {
                        "; the file has a no-break space after a colon, which YAML takes for text"
                    }
                    _ => "",
                };
                Error::Usage(format!(
                    "{}: this is not valid YAML: {}{hint}",
                    place(error.marker().line(), error.marker().col() + 1),
                    error.info()
                ))
            })?;
            let node = Self {
                value: YamlValue::Null,
                place: place(span.start.line(), span.start.col() + 1).into(),
                template: None,
            };
            builder.take(event, node)?;
        }
        Ok(builder.root.unwrap_or(Self { value: YamlValue::Null, place: place(1, 1).into(), template: None }))
    }

    /// An error with this node's place, and without a secret that it holds.
    pub fn mistake(&self, what: impl Display) -> Error {
        Error::Usage(format!("{}: {}", self.place, without_passwords(&self.redact(what.to_string()))))
    }

    fn redact(&self, message: String) -> String {
        match (&self.value, &self.template) {
            (YamlValue::Text(text), Some(template)) if !text.is_empty() => message.replace(text, template),
            (YamlValue::List(items), _) => items.iter().fold(message, |message, item| item.redact(message)),
            _ => self.hide_passwords(message),
        }
    }

    fn hide_passwords(&self, message: String) -> String {
        match &self.value {
            YamlValue::Null => message,
            YamlValue::Text(text) => match value_without_password(text) {
                Some(hidden) => message.replace(text, &hidden),
                None => message,
            },
            YamlValue::List(items) => items.iter().fold(message, |message, item| item.hide_passwords(message)),
            YamlValue::Map(entries) => {
                entries.iter().fold(message, |message, (key, value)| value.hide_passwords(key.hide_passwords(message)))
            }
        }
    }

    /// The text as it was written, if that has variables.
    pub fn template(&self) -> Option<&str> {
        self.template.as_deref()
    }

    /// Its values, without where and how they were written.
    pub fn content(&self) -> String {
        match &self.value {
            YamlValue::Null => "null".into(),
            YamlValue::Text(text) => format!("{text:?}"),
            YamlValue::List(items) => format!("[{}]", items.iter().map(Self::content).collect::<String>()),
            YamlValue::Map(entries) => format!(
                "{{{}}}",
                entries.iter().map(|(key, value)| key.content() + &value.content()).collect::<String>()
            ),
        }
    }

    /// Empty unless it is a scalar.
    pub fn text(&self) -> &str {
        if let YamlValue::Text(text) = &self.value { text } else { "" }
    }

    /// A scalar with this text, for which messages give this node's place.
    pub fn with_text(&self, text: &str) -> Self {
        Self { value: YamlValue::Text(text.to_owned()), place: self.place.clone(), template: self.template.clone() }
    }

    /// A scalar that the file does not have, for which messages give this node's place.
    pub fn scalar(&self, text: &str) -> Self {
        Self { template: None, ..self.with_text(text) }
    }

    /// The same for a map.
    pub fn map_of<'a>(&self, entries: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        let entries = entries.into_iter().map(|(key, value)| (value.scalar(key), value)).collect();
        Self { value: YamlValue::Map(entries), place: self.place.clone(), template: None }
    }

    /// The same for a list of scalars.
    pub fn list_of(&self, items: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let items = items.into_iter().map(|item| self.scalar(item.as_ref())).collect();
        Self { value: YamlValue::List(items), place: self.place.clone(), template: None }
    }

    /// Lays a value over what is at the end of these keys.
    pub fn put(&mut self, keys: &[&str], value: Self) {
        self.merge(keys.iter().rfold(value, |inner, key| inner.clone().map_of([(*key, inner)])));
    }

    /// A map's keys and values, in the order written. Any other node has none.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &YamlNode)> {
        let entries = if let YamlValue::Map(entries) = &self.value { &entries[..] } else { &[] };
        entries.iter().map(|(key, value)| (key.text(), value))
    }

    /// Empty unless it is a list.
    pub fn items(&self) -> &[Self] {
        if let YamlValue::List(items) = &self.value { items } else { &[] }
    }

    /// The value of a key. `None` if this is no map, or lacks the key.
    pub fn get(&self, key: &str) -> Option<&Self> {
        self.entries().find(|(name, _)| *name == key).map(|(_, node)| node)
    }

    /// The node at the end of `keys`, or the last one on the way that exists.
    pub fn at(&self, keys: &[&str]) -> &Self {
        keys.split_first().and_then(|(key, rest)| Some(self.get(key)?.at(rest))).unwrap_or(self)
    }

    /// Lays `other` over this node, map by map.
    pub fn merge(&mut self, other: Self) {
        match (&mut self.value, other.value) {
            (YamlValue::Map(entries), YamlValue::Map(more)) => {
                for (key, value) in more {
                    match entries.iter_mut().find(|(known, _)| known.text() == key.text()) {
                        Some((_, known)) => known.merge(value),
                        None => entries.push((key, value)),
                    }
                }
            }
            (YamlValue::Map(_), YamlValue::Null) => {}
            (_, value) => *self = Self { value, ..other },
        }
    }

    /// Applies `a.b=value`. The value takes the place of what was there.
    pub fn set(&mut self, setting: &str) -> Result<()> {
        let (path, text) = setting
            .split_once('=')
            .ok_or_else(|| Error::Usage("--set takes KEY=VALUE, as in --set checkpoint.interval=1s".into()))?;
        let place: Arc<str> = format!("--set {path}").into();
        let new = |value| Self { value, place: place.clone(), template: None };
        let is_yaml = text.starts_with(['[', '{', '"']) || text == "null";
        let value = if is_yaml {
            Self::from_yaml(text, &|_, _| place.to_string())?
        } else {
            new(YamlValue::Text(text.to_owned()))
        };
        let mut node = self;
        for key in path.split('.').take(MAX_DEPTH) {
            if !matches!(node.value, YamlValue::Map(_)) {
                node.value = YamlValue::Map(Vec::new());
            }
            let YamlValue::Map(entries) = &mut node.value else { return Err(Error::internal("a map is no map")) };
            let index = entries.iter().position(|(known, _)| known.text() == key).unwrap_or(entries.len());
            entries
                .extend((index == entries.len()).then(|| (new(YamlValue::Text(key.to_owned())), new(YamlValue::Null))));
            node = &mut entries[index].1;
        }
        *node = value;
        Ok(())
    }

    /// Replaces `${X}`, `${X:-default}` and `${file:PATH}` in values. `$${` stands for `${`.
    pub fn substitute(&mut self, base: &Path) -> Result<()> {
        let mut room = MAX_TEXT_BYTES;
        self.substitute_within(base, &mut room)
    }

    /// `room` is how many bytes variables may still give.
    fn substitute_within(&mut self, base: &Path, room: &mut usize) -> Result<()> {
        match &mut self.value {
            YamlValue::List(items) => items.iter_mut().try_for_each(|item| item.substitute_within(base, room)),
            YamlValue::Map(entries) => {
                entries.iter_mut().try_for_each(|(_, value)| value.substitute_within(base, room))
            }
            YamlValue::Text(text) if text.contains("${") && self.template.is_none() => {
                let template: Arc<str> = text.as_str().into();
                self.value = YamlValue::Text(expand(&template, base, room).map_err(|why| self.mistake(why))?);
                self.template = Some(template);
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

fn read_file(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(std::io::Error::other(format!("it may have at most {} MiB", MAX_BYTES >> 20)));
    }
    Ok(bytes)
}

fn expand(template: &str, base: &Path, room: &mut usize) -> Result<String, String> {
    let (mut text, mut rest) = (String::new(), template);
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            text.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (name, after) =
            after.split_once('}').ok_or("a `${` has no `}`; write `$${` for the characters themselves")?;
        let value = match (name.strip_prefix("file:"), name.split_once(":-")) {
            (Some(path), _) => {
                let bytes = read_file(&base.join(path)).map_err(|e| format!("cannot read {path}: {e}"))?;
                let content = String::from_utf8(bytes).map_err(|_| format!("cannot read {path}: it is not UTF-8"))?;
                content.trim_end_matches(['\r', '\n']).to_owned()
            }
            (None, Some((name, default))) => {
                std::env::var(name).ok().filter(|value| !value.is_empty()).unwrap_or_else(|| default.to_owned())
            }
            (None, None) => std::env::var(name)
                .or(Err(format!("the variable {name} is not set; set it, or write ${{{name}:-default}}")))?,
        };
        let too_much = || format!("variables give more than {} MiB of text", MAX_TEXT_BYTES >> 20);
        *room = room.checked_sub(value.len()).ok_or_else(too_much)?;
        text.extend([before, &value]);
        rest = after;
    }
    Ok(text + rest)
}

/// How much a value holds, counting what its aliases stand for.
#[derive(Clone, Copy, Default)]
struct Size {
    nodes: usize,
    bytes: usize,
}

#[derive(Default)]
struct Builder {
    /// The lists and maps that are open: each with its anchor, its items, and the size of all before it.
    open: Vec<(YamlNode, usize, Vec<YamlNode>, Size)>,
    anchors: HashMap<usize, (YamlNode, Size)>,
    size: Size,
    /// Of the copies in `anchors`.
    anchored: Size,
    root: Option<YamlNode>,
}

impl Size {
    fn grow(&mut self, more: Self, at: &YamlNode) -> Result<()> {
        self.nodes += more.nodes;
        self.bytes += more.bytes;
        if self.nodes > MAX_NODES {
            return Err(at.mistake(format!("the file has more than {MAX_NODES} values, counting those of aliases")));
        }
        if self.bytes > MAX_TEXT_BYTES {
            let most = MAX_TEXT_BYTES >> 20;
            return Err(at.mistake(format!("the file has more than {most} MiB of text, counting that of aliases")));
        }
        Ok(())
    }
}

impl Builder {
    fn take(&mut self, event: Event, mut node: YamlNode) -> Result<()> {
        let (node, anchor, size) = match event {
            Event::Scalar { value, style, anchor_id, .. } => {
                let size = Size { nodes: 1, bytes: value.len() };
                self.size.grow(size, &node)?;
                if !matches!(style, ScalarStyle::Plain { .. }) || !["", "~", "null", "Null", "NULL"].contains(&&*value)
                {
                    node.value = YamlValue::Text(value.into_owned());
                }
                (node, anchor_id, size)
            }
            Event::Alias { anchor_id, .. } => {
                let (target, size) =
                    self.anchors.get(&anchor_id).ok_or_else(|| node.mistake("an alias refers to itself"))?;
                self.size.grow(*size, &node)?;
                (target.clone(), 0, *size)
            }
            Event::SequenceStart { .. } | Event::MappingStart { .. } if self.open.len() == MAX_DEPTH => {
                return Err(node.mistake(format!("values nest more than {MAX_DEPTH} deep")));
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                let before = self.size;
                self.size.grow(Size { nodes: 1, bytes: 0 }, &node)?;
                self.open.push((node, anchor_id, Vec::new(), before));
                return Ok(());
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. }
                if let Some((mut whole, anchor, items, before)) = self.open.pop() =>
            {
                whole.value = if matches!(event, Event::MappingEnd { .. }) {
                    YamlValue::Map(pairs(items)?)
                } else {
                    YamlValue::List(items)
                };
                (whole, anchor, Size { nodes: self.size.nodes - before.nodes, bytes: self.size.bytes - before.bytes })
            }
            _ => return Ok(()),
        };
        if anchor > 0 {
            self.anchored.grow(size, &node)?;
            self.anchors.insert(anchor, (node.clone(), size));
        }
        match (self.open.last_mut(), &self.root, &node.value) {
            (Some((_, _, items, _)), ..) => items.push(node),
            (None, _, YamlValue::Null) => {}
            (None, Some(_), _) => return Err(node.mistake("a second document begins here; a file holds one pipeline")),
            (None, None, _) => self.root = Some(node),
        }
        Ok(())
    }
}

/// A map's entries, with those that `<<` brings in.
fn pairs(items: Vec<YamlNode>) -> Result<Vec<(YamlNode, YamlNode)>> {
    let (mut entries, mut inherited) = (Vec::<(YamlNode, YamlNode)>::new(), Vec::new());
    let mut names = std::collections::HashSet::new();
    let mut items = items.into_iter();
    while let (Some(key), Some(value)) = (items.next(), items.next()) {
        let key = match key.value {
            YamlValue::Text(_) => key,
            // As in `csv: {null: NA}`.
            YamlValue::Null => key.with_text("null"),
            _ => return Err(key.mistake("a key must be a name; put quotes around a value that begins with `{`")),
        };
        match (key.text(), value.value) {
            ("<<", YamlValue::Map(more)) => inherited.extend(more),
            (name, _) if !names.insert(name.to_owned()) => return Err(key.mistake(format!("`{name}` is given twice"))),
            // A block's place is that of its key, where a reader looks for it.
            (_, own @ (YamlValue::Map(_) | YamlValue::Null)) => {
                entries.push((key.clone(), YamlNode { value: own, ..key }))
            }
            (_, own) => entries.push((key, YamlNode { value: own, ..value })),
        }
    }
    entries.extend(inherited.into_iter().filter(|(key, _)| !names.contains(key.text())));
    Ok(entries)
}
