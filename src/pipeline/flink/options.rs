//! The options of a table, a job or a connector, each of which must be accounted for.

use super::Translation;
use crate::base::error::Result;
use crate::pipeline::document::YamlNode;
use crate::source::matches_name;

/// Those that have yet to be taken.
#[derive(Clone)]
pub struct Options {
    /// What they are options of, as messages name it.
    pub owner: String,
    /// Where that is written.
    pub at: YamlNode,
    entries: Vec<(String, YamlNode)>,
}

impl Options {
    /// None yet.
    pub fn new(owner: impl Into<String>, at: &YamlNode) -> Self {
        Self { owner: owner.into(), at: at.clone(), entries: Vec::new() }
    }

    /// Those of a map in a YAML file.
    pub fn of_map(owner: &str, map: &YamlNode) -> Self {
        let entries = map.entries().map(|(key, value)| (key.to_owned(), value.clone())).collect();
        Self { entries, ..Self::new(owner, map) }
    }

    /// A later value takes the place of an earlier one.
    pub fn set(&mut self, key: String, value: YamlNode) {
        self.take(&key);
        self.entries.push((key, value));
    }

    /// The value of an option that has not been taken.
    pub fn peek(&self, key: &str) -> Option<&str> {
        self.entries.iter().find(|(own, _)| own == key).map(|(_, value)| value.text())
    }

    /// Takes an option, if it is given.
    pub fn take(&mut self, key: &str) -> Option<YamlNode> {
        self.entries.extract_if(.., |(own, _)| own == key).last().map(|(_, value)| value)
    }

    /// Takes all spellings of an option, and gives the first that is given.
    pub fn take_any(&mut self, keys: &[&str]) -> Option<YamlNode> {
        keys.iter().map(|key| self.take(key)).fold(None, Option::or)
    }

    /// Takes an option that must be given.
    pub fn need(&mut self, key: &str) -> Result<YamlNode> {
        self.take(key).ok_or_else(|| self.at.mistake(format!("{} needs the option '{key}'", self.owner)))
    }

    /// Takes those that begin so, each without that beginning.
    pub fn take_prefixed(&mut self, prefix: &str) -> Vec<(String, YamlNode)> {
        let taken = self.entries.extract_if(.., |(key, _)| key.starts_with(prefix));
        taken.map(|(key, value)| (key[prefix.len()..].to_owned(), value)).collect()
    }

    /// Takes an option whose value is one of Flink's `choices`, in any case, and gives what that is paired with.
    pub fn choose<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(value) = self.take(key) else { return Ok(None) };
        let chosen = choices.iter().find(|(choice, _)| choice.eq_ignore_ascii_case(value.text()));
        let known = || choices.iter().map(|(choice, _)| format!("'{choice}'")).collect::<Vec<_>>().join(", ");
        let refusal = || value.mistake(format!("lakerace lacks '{key}' = '{}'; it takes {}", value.text(), known()));
        chosen.map(|(_, own)| Some(*own)).ok_or_else(refusal)
    }

    /// Takes an option that is true or false.
    pub fn flag(&mut self, key: &str) -> Result<Option<bool>> {
        self.choose(key, &[("true", true), ("false", false)])
    }

    /// Takes options that would change the result with any other value.
    pub fn only(&mut self, usual: &[(&str, &str)]) -> Result<()> {
        usual.iter().try_for_each(|(key, value)| self.choose(key, &[(value, ())]).map(drop))
    }

    /// Takes one of Flink's durations, in which a bare number counts this unit, and spells it as ours.
    pub fn duration(&mut self, key: &str, unit: &str) -> Result<Option<YamlNode>> {
        let Some(value) = self.take(key) else { return Ok(None) };
        let (number, written) = value.text().split_at(value.text().bytes().take_while(u8::is_ascii_digit).count());
        let unit = match &*written.trim().to_lowercase() {
            "" => unit,
            "ms" | "milli" | "millis" | "millisecond" | "milliseconds" => "ms",
            "s" | "sec" | "secs" | "second" | "seconds" => "s",
            "m" | "min" | "minute" | "minutes" => "m",
            "h" | "hour" | "hours" => "h",
            "d" | "day" | "days" => "d",
            _ => return Err(value.mistake(format!("'{key}' must be a duration, such as '10 s'"))),
        };
        Ok(Some(value.scalar(&format!("{number}{unit}"))))
    }

    /// Lists what is left as having no effect, if it fits one of these patterns, and refuses anything else.
    pub fn finish(self, tuning: &[&str], translation: &mut Translation) -> Result<()> {
        let is_tuning = |key: &str| tuning.iter().any(|pattern| matches_name(pattern, key));
        if let Some((key, value)) = self.entries.iter().find(|(key, _)| !is_tuning(key)) {
            let why = format!("lakerace lacks the option '{key}' of {}, which could change the result", self.owner);
            return Err(value.mistake(format!("{why}; take it out if that does not matter")));
        }
        let keys: Vec<_> = self.entries.into_iter().map(|(key, _)| key).collect();
        let listed = (self.owner, keys);
        if !listed.1.is_empty() && !translation.without_effect.contains(&listed) {
            translation.without_effect.push(listed);
        }
        Ok(())
    }
}

/// The items of a value that commas divide.
pub fn names_in(value: &YamlNode) -> Vec<String> {
    value.text().split(',').map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect()
}
