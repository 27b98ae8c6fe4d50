//! Numbers from text, exactly.

use std::borrow::Cow;

use super::{Conventions, DecimalMark};

/// Why a value was refused, as words that follow it.
pub type Reason = Cow<'static, str>;

const NOT_A_NUMBER: Reason = Cow::Borrowed("is not a number");
const AMBIGUOUS: &str =
    "could have a decimal mark or a thousands separator; set `decimal_mark` in the source to \".\" or \",\"";

/// Rewrites a number as people write it (`1.234,5`, `1 234`, `−7`) in the form that programs do.
pub fn plain<'a>(text: &'a str, conventions: &Conventions, is_whole: bool) -> Result<Cow<'a, str>, Reason> {
    let is_foreign = |byte: &u8| matches!(byte, b',' | b' ' | b'\'' | 0x80..);
    let doubts_point = match conventions.decimal_mark {
        Some(mark) => mark == DecimalMark::Comma,
        None => conventions.point_may_group || is_whole,
    };
    if !text.as_bytes().iter().any(|byte| is_foreign(byte) || (doubts_point && *byte == b'.')) {
        return Ok(text.into());
    }
    let (sign, unsigned) = text.strip_prefix(['-', '−']).map_or(("", text.trim_start_matches('+')), |rest| ("-", rest));
    let (digits, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let mark = match (conventions.decimal_mark, digits.rfind(['.', ','])) {
        (Some(DecimalMark::Point), _) | (None, None) => '.',
        (Some(DecimalMark::Comma), _) => ',',
        (None, Some(last)) => {
            let (before, mark, after) = (&digits[..last], char::from(digits.as_bytes()[last]), &digits[last + 1..]);
            let could_group =
                after.len() == 3 && (1..=3).contains(&before.len()) && !before.starts_with('0') && exponent.is_empty();
            match (before.contains(mark), mark) {
                (true, '.') => ',',
                (true, _) => '.',
                _ if could_group && (mark == ',' || doubts_point) => return Err(AMBIGUOUS.into()),
                _ => mark,
            }
        }
    };
    let (whole, fraction) = digits.split_once(mark).unwrap_or((digits, ""));
    let groups: Vec<_> = whole.split(['.', ',', ' ', '\'', '’', '\u{a0}', '\u{202f}']).collect();
    if groups.len() > 1 && (!(1..=3).contains(&groups[0].len()) || groups[1..].iter().any(|group| group.len() != 3)) {
        return Err(NOT_A_NUMBER);
    }
    Ok(format!("{sign}{}.{fraction}{exponent}", groups.concat()).into())
}

/// Each that a decimal can hold.
pub const POWERS_OF_TEN: [i128; 39] = {
    let (mut powers, mut at) = ([1; 39], 1);
    while at < powers.len() {
        powers[at] = powers[at - 1] * 10;
        at += 1;
    }
    powers
};

/// The number times 10^`scale`.
pub fn scaled(text: &str, scale: u8) -> Result<i128, Reason> {
    short_scaled(text.as_bytes(), scale).map_or_else(|| any_scaled(text, scale), Ok)
}

/// As [`scaled`], for the usual number: a short one without an exponent. `None` says nothing of any other text.
#[inline]
pub fn short_scaled(text: &[u8], scale: u8) -> Option<i128> {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    if unsigned.len() > 18 || !unsigned.first()?.is_ascii_digit() {
        return None;
    }
    let (mut digits, mut places) = (0, None);
    for (at, byte) in unsigned.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = digits * 10 + i64::from(byte - b'0'),
            b'.' if places.is_none() => places = Some(unsigned.len() - at - 1),
            _ => return None,
        }
    }
    let shift = usize::from(scale).checked_sub(places.unwrap_or(0))?;
    let value = times_ten(digits.into(), shift as u32)?;
    Some(if unsigned.len() < text.len() { -value } else { value })
}

fn any_scaled(text: &str, scale: u8) -> Result<i128, Reason> {
    const TOO_LARGE: Reason = Cow::Borrowed("is too large");
    let (negative, bytes) = match text.as_bytes() {
        [b'-', rest @ ..] => (true, rest),
        [b'+', rest @ ..] | rest => (false, rest),
    };
    // The value is `digits` × 10^`shift`. Zeros wait in `zeros`, so that trailing ones never overflow.
    let (mut digits, mut zeros, mut shift) = (0i128, 0u32, i64::from(scale));
    let (mut has_digit, mut in_fraction) = (false, false);
    for (index, &byte) in bytes.iter().enumerate() {
        match byte {
            b'0' => zeros += u32::from(digits != 0),
            b'1'..=b'9' => {
                digits = times_ten(digits, zeros + 1)
                    .and_then(|d| d.checked_add((byte - b'0').into()))
                    .ok_or("has too many digits")?;
                zeros = 0;
            }
            b'.' if !in_fraction => {
                in_fraction = true;
                continue;
            }
            b'e' | b'E' => {
                shift += i64::from(text[text.len() - bytes.len() + index + 1..].parse::<i32>().or(Err(NOT_A_NUMBER))?);
                break;
            }
            _ => return Err(NOT_A_NUMBER),
        }
        has_digit = true;
        shift -= i64::from(in_fraction);
    }
    let value = match shift + i64::from(zeros) {
        _ if !has_digit => return Err(NOT_A_NUMBER),
        _ if digits == 0 => 0,
        ..0 if scale == 0 => return Err("is not a whole number".into()),
        ..0 => return Err(format!("has more than {scale} digits after the decimal mark").into()),
        shift => times_ten(digits, shift.try_into().or(Err(TOO_LARGE))?).ok_or(TOO_LARGE)?,
    };
    Ok(if negative { -value } else { value })
}

/// The digits of a number from its first to its last that is not zero.
pub fn significant_digits(text: &str) -> String {
    let digits: String = text.chars().take_while(|c| !"eE".contains(*c)).filter(char::is_ascii_digit).collect();
    digits.trim_matches('0').to_owned()
}

#[inline]
fn times_ten(value: i128, times: u32) -> Option<i128> {
    match (value, times) {
        (..1_000_000_000_000_000_000, 0..=18) => Some(value * POWERS_OF_TEN[times as usize]),
        _ => value.checked_mul(10i128.checked_pow(times)?),
    }
}

/// A whole number, which may be written as `1.0` or `1e3`. One with a fraction, or too large for `T`, is refused.
pub fn integer<T: TryFrom<i128> + std::str::FromStr>(text: &str) -> Result<T, Reason> {
    text.parse().or_else(|_| T::try_from(scaled(text, 0)?).or(Err("is too large".into())))
}

/// Rounds to the nearest value, as every reader of floats does, but not to zero or infinity.
pub fn float<T: std::str::FromStr + Into<f64> + Copy>(text: &str) -> Result<T, Reason> {
    let value: T = text.parse().or(Err(NOT_A_NUMBER))?;
    let has_size = || text.split(['e', 'E']).next().is_some_and(|digits| digits.contains(|c| ('1'..='9').contains(&c)));
    match value.into() {
        wide if (wide.is_infinite() || wide == 0.0) && has_size() => Err("is out of range".into()),
        _ => Ok(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cents(text: &str, conventions: Conventions) -> Result<i128, Reason> {
        scaled(&plain(text, &conventions, false)?, 2)
    }

    #[test]
    fn spellings_of_one_amount_agree() {
        for text in
            ["1234.5", "1234,50", "1,234.50", "1.234,5", "1 234,5", "1'234.500", "+1.2345e3", "123450E-2", "01234.5"]
        {
            assert_eq!(cents(text, Conventions::default()), Ok(123_450), "{text}");
        }
        assert_eq!(cents("−1.234.567", Conventions::default()), Ok(-123_456_700));
        assert_eq!(cents(&format!("0.1{}", "0".repeat(60)), Conventions::default()), Ok(10));
    }

    #[test]
    fn a_short_number_is_read_as_any_other_is() {
        let (mut rng, mut taken) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let text: String =
                (0..rng.usize(..21)).filter_map(|_| rng.choice(*b"00123456789999.-e")).map(char::from).collect();
            let scale = rng.u8(..=38);
            if let Some(value) = short_scaled(text.as_bytes(), scale) {
                assert_eq!(any_scaled(&text, scale), Ok(value), "{text} at {scale}");
                taken += 1;
            }
        }
        assert!(taken > 2000, "{taken}");
    }

    #[test]
    fn what_could_be_read_two_ways_needs_the_mark() {
        let marked = |mark| Conventions { decimal_mark: Some(mark), ..Conventions::default() };
        assert_eq!(cents("1,230", Conventions::default()), Err(AMBIGUOUS.into()));
        assert_eq!(
            cents("1.230", Conventions { point_may_group: true, ..Conventions::default() }),
            Err(AMBIGUOUS.into())
        );
        assert_eq!(cents("1,230", marked(DecimalMark::Point)), Ok(123_000));
        assert_eq!(cents("1,230", marked(DecimalMark::Comma)), Ok(123));
        assert_eq!(cents("1.5", marked(DecimalMark::Comma)), Err(NOT_A_NUMBER));
    }

    #[test]
    fn nothing_is_rounded_or_wrapped() {
        for text in ["1.005", "1e40", "", ".", "-", "1..2", "1e", "12 34", "1e99999999999", "é"] {
            assert!(cents(text, Conventions::default()).is_err(), "{text}");
        }
        assert!(
            integer::<i32>("2147483648").is_err() && float::<f32>("1e39").is_err() && float::<f64>("1e-999").is_err()
        );
        assert_eq!(integer::<i64>("-9223372036854775808.0"), Ok(i64::MIN));
    }
}
