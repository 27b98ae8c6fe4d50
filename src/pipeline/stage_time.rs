//! What a stage is told of its inputs' time, by their `event_time` and `expire`.

use super::StageInput;
use super::file::{self, Expire, ExpiredInStages};
use super::planner::{Planner, is_pattern, matches};
use crate::base::error::Result;
use crate::sql::InputTime;

impl Planner {
    /// The entry that makes this input, with its key under `tables`, if a source feeds it.
    pub fn entry_of(&self, input: &StageInput) -> Option<&(String, file::Table)> {
        let StageInput::Fed { table: name, .. } = input else { return None };
        let exact = self.entries.iter().find(|(entry, _)| entry == name);
        exact.or_else(|| self.entries.iter().find(|(entry, _)| is_pattern(entry) && matches(entry, name)))
    }

    /// An input that expires must say what that does to the stage `reader`.
    pub fn check_expiry_of(&self, input: &StageInput, reader: &str) -> Result<()> {
        let Some((entry, file::Table { expire: Some(Expire { stages: None, .. }), .. })) = self.entry_of(input) else {
            return Ok(());
        };
        Err(self.root.at(&["tables", entry, "expire"]).mistake(format!(
            "{reader} reads {}; add `stages: keep` if it should keep what it has made of expired rows, or else \
             `stages: delete`",
            input.name()
        )))
    }

    /// `stored` is what the table itself has recorded of an expiry, which holds even if `expire` has been taken out.
    pub fn time_of(&self, input: &StageInput, stored: Option<InputTime>) -> Option<InputTime> {
        let Some((_, table)) = self.entry_of(input) else { return stored };
        let kept = match &table.expire {
            Some(Expire { column, stages: Some(ExpiredInStages::Keep), .. }) => {
                Some(InputTime::of_expiry(column.clone(), table.time_behind(column)))
            }
            Some(_) => None,
            None => stored,
        };
        let Some(event_time) = &table.event_time else { return kept };
        let (column, lateness) = (event_time.column.clone(), Some(event_time.lateness.0));
        Some(match kept {
            Some(kept) if kept.column == column => InputTime { lateness, ..kept },
            Some(kept) if kept.day.as_ref() == Some(&column) => {
                InputTime { column, day: None, lateness, is_kept: true }
            }
            Some(kept) => kept,
            None => {
                let mut days = table.columns.0.iter().map(|(name, _)| name);
                let day = days.find(|day| table.time_behind(day).as_ref() == Some(&column)).cloned();
                InputTime { column, day, lateness, is_kept: false }
            }
        })
    }
}
