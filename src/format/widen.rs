//! The type that a column takes when messages give it two.

use super::types::{Columns, Type};

/// How far a column's type may change.
#[derive(Clone, Copy, PartialEq)]
pub enum Widening {
    /// As far as a table that has rows can evolve. Of two types that it cannot evolve between, the first stays.
    Evolution,
    /// To a type that holds the values of both.
    Exact,
    /// The same for types that values alone may have told, where `1` and `1.5` are both doubles.
    Guess,
}

impl Widening {
    /// Widens `known` to take values of `new` too, as far as this allows.
    pub fn apply(self, known: &mut Type, new: &Type) {
        match (&mut *known, new) {
            (known, new) if known == new => {}
            (Type::Bigint, Type::Int) | (Type::Double, Type::Float) => {}
            (Type::Int, Type::Bigint) | (Type::Float, Type::Double) => *known = new.clone(),
            (Type::Decimal { precision, scale }, Type::Decimal { precision: wider, scale: same }) if scale == same => {
                *precision = *wider.max(precision)
            }
            (Type::Array(known), Type::Array(new)) | (Type::Map(known), Type::Map(new)) => self.apply(known, new),
            (Type::Struct(known), Type::Struct(new)) => self.apply_to_fields(known, new),
            _ if self == Self::Evolution => {}
            (Type::Bigint, Type::Double) | (Type::Double, Type::Bigint) if self == Self::Guess => *known = Type::Double,
            _ => *known = holding_both(known, new),
        }
    }

    fn apply_to_fields(self, known: &mut Columns, new: &Columns) {
        let places: foldhash::HashMap<_, _> =
            known.iter().enumerate().map(|(place, (name, _))| (name.to_ascii_lowercase(), place)).collect();
        for (name, ty) in new {
            match places.get(&name.to_ascii_lowercase()) {
                Some(place) => self.apply(&mut known[*place].1, ty),
                None => known.push((name.clone(), ty.clone())),
            }
        }
    }
}

fn holding_both(one: &Type, other: &Type) -> Type {
    if let Some((one, other)) = digits(one).zip(digits(other)) {
        let (whole, scale) = (one.0.max(other.0), one.1.max(other.1));
        return if whole + scale <= 38 { Type::Decimal { precision: whole + scale, scale } } else { Type::String };
    }
    match (one, other) {
        (Type::Int, Type::Float | Type::Double) | (Type::Float | Type::Double, Type::Int) => Type::Double,
        (Type::Timestamp { digits, zoned }, Type::Timestamp { digits: more, zoned: same }) if zoned == same => {
            Type::Timestamp { digits: *digits.max(more), zoned: *zoned }
        }
        (Type::Date, timestamp @ Type::Timestamp { zoned: false, .. })
        | (timestamp @ Type::Timestamp { zoned: false, .. }, Type::Date) => timestamp.clone(),
        (Type::Binary, _) | (_, Type::Binary) => Type::Binary,
        _ => Type::String,
    }
}

/// How many digits an exact number has before and after its point.
fn digits(ty: &Type) -> Option<(u8, u8)> {
    match ty {
        Type::Int => Some((10, 0)),
        Type::Bigint => Some((19, 0)),
        Type::Decimal { precision, scale } => Some((precision - scale, *scale)),
        _ => None,
    }
}
