//! The digits that a `numeric` needs as a decimal.

use serde::{Deserialize, Serialize};

/// The precision of the widest decimal.
pub const MAX_DIGITS: u8 = 38;

/// Digits before and after the point, without the zeros that lead or trail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Digits {
    whole: u8,
    pub scale: u8,
}

impl Digits {
    /// Of a number as Postgres writes it. Other text, such as `NaN`, needs none.
    pub fn of(text: &[u8]) -> Self {
        let (whole, fraction) = text.split_at(text.iter().position(|byte| *byte == b'.').unwrap_or(text.len()));
        let is_significant = |byte: &u8| matches!(byte, b'1'..=b'9');
        let whole = whole.iter().position(is_significant).map_or(0, |first| whole.len() - first);
        let scale = fraction.iter().rposition(is_significant).unwrap_or(0);
        Self { whole: whole.try_into().unwrap_or(u8::MAX), scale: scale.try_into().unwrap_or(u8::MAX) }
    }

    /// Whether a decimal with these digits has room for `other`.
    pub fn holds(self, other: Self) -> bool {
        self.whole >= other.whole && self.scale >= other.scale
    }

    /// The digits that hold both, if a decimal can have as many.
    pub fn with(self, other: Self) -> Option<Self> {
        let both = Self { whole: self.whole.max(other.whole), scale: self.scale.max(other.scale) };
        (both.whole.saturating_add(both.scale) <= MAX_DIGITS).then_some(both)
    }
}
