//! Splits a run of whole text records into messages.

use super::csv::CsvLayout;
use super::framing::Framing;
use super::{Message, Origin};

/// How the records of one file are written.
pub enum Syntax {
    Json(Framing),
    Csv(CsvLayout),
}

impl Syntax {
    /// How the file's records are told apart.
    pub fn framing(&self) -> Framing {
        match self {
            Self::Json(framing) => *framing,
            Self::Csv(layout) => layout.framing(),
        }
    }

    /// The file's layout, or `None` for JSON.
    pub fn csv(&self) -> Option<&CsvLayout> {
        if let Self::Csv(layout) = self { Some(layout) } else { None }
    }

    /// `text` starts after `lines_before` lines and `offset` bytes of its file.
    pub fn split<'a>(&self, text: &'a [u8], lines_before: u64, offset: u64) -> impl Iterator<Item = Message<'a>> {
        let (framing, mut start, mut line) = (self.framing(), 0, lines_before + 1);
        let records = std::iter::from_fn(move || {
            let rest = text.get(start..).filter(|rest| !rest.is_empty())?;
            let whole = &rest[..framing.record_end(rest).unwrap_or(rest.len())];
            let span = framing.content(whole);
            let origin = Origin {
                part: 0,
                number: line + if span.start > 0 { framing.lines(&whole[..span.start]) } else { 0 },
                id: offset + (start + span.start) as u64,
                span: (start + span.start) as u32..(start + span.end) as u32,
            };
            line += if framing == Framing::Lines { 1 } else { framing.lines(whole) };
            start += whole.len();
            Some(Message::new(origin, None))
        });
        records.filter(|message| !message.origin.span.is_empty())
    }
}
