//! Dates and times from text and from counts, exactly.

use chrono::{Datelike, NaiveDate, NaiveDateTime, NaiveTime, Offset, TimeZone, Timelike};

use super::number::Reason;
use super::{Conventions, DateOrder};

const NOT_A_DATE: Reason = Reason::Borrowed("is not a date such as 2026-01-31");
const NOT_A_TIME: Reason = Reason::Borrowed("has no time of day such as 23:59:59");
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
/// The years 1 to 9999, in days since 1970.
const DAYS: std::ops::RangeInclusive<i128> = -719_162..=2_932_896;
const DAY_NANOS: i128 = 86_400_000_000_000;

/// Days since 1970 as a table stores them. Refused outside the years 1 to 9999.
pub fn date_from_days(days: i128) -> Result<i32, Reason> {
    if DAYS.contains(&days) {
        Ok(days as i32)
    } else {
        Err("is not within the years 1 to 9999, as days since 1970".into())
    }
}

/// Days since 1970. A time of day other than midnight, or an offset other than zero, is refused.
pub fn date(text: &str, conventions: &Conventions) -> Result<i32, Reason> {
    match date_and_time(text, conventions)? {
        (at, None | Some(0)) if at.time() == NaiveTime::MIN => Ok(at.date().num_days_from_ce() - 719_163),
        _ => Err("has a time of day or an offset, which a date would lose".into()),
    }
}

/// Nanoseconds since midnight.
pub fn time(text: &str) -> Result<i128, Reason> {
    match time_and_offset(text)? {
        (time, None | Some(0)) => {
            Ok(i128::from(time.num_seconds_from_midnight()) * 1_000_000_000 + i128::from(time.nanosecond()))
        }
        _ => Err("has an offset, which a time would lose".into()),
    }
}

/// Nanoseconds since 1970. A timestamp without a zone is not shifted.
pub fn timestamp(text: &str, zoned: bool, conventions: &Conventions) -> Result<i128, Reason> {
    let (local, offset) = date_and_time(text, conventions)?;
    let offset = match (offset, conventions.timezone) {
        (None | Some(0), _) if !zoned => 0,
        (Some(_), _) if !zoned => {
            return Err("has an offset, which a timestamp would lose; declare the column timestamptz".into());
        }
        (Some(offset), _) => offset,
        (None, Some(zone)) => {
            let offset = zone.offset_from_local_datetime(&local).single();
            offset
                .ok_or("is skipped or repeated by a change of clocks in the source's `timezone`")?
                .fix()
                .local_minus_utc()
        }
        (None, None) => {
            return Err("has no offset; set `timezone` in the source, or declare the column timestamp".into());
        }
    };
    Ok(i128::from(local.and_utc().timestamp() - i64::from(offset)) * 1_000_000_000 + i128::from(local.nanosecond()))
}

/// How many nanoseconds a bare integer counts, for this many digits of a second.
pub fn tick_nanos(digits: u8) -> i128 {
    10i128.pow(9 - u32::from(digits.div_ceil(3) * 3))
}

/// Without the fraction of a microsecond if it `cuts`, toward the past.
#[inline]
pub fn cut_nanos(nanos: i128, cuts: bool) -> i128 {
    if cuts { nanos - nanos.rem_euclid(1000) } else { nanos }
}

/// Microseconds since midnight. Refused outside a day, or with a fraction of a microsecond.
pub fn stored_time(nanos: i128) -> Result<i64, Reason> {
    if (0..DAY_NANOS).contains(&nanos) {
        ticks(nanos, 1000)
    } else {
        Err("is not within a day; check the digits in `time(p)`".into())
    }
}

/// Milliseconds since 1970 for up to 3 `digits`, else microseconds. Refused unless exact, in the years 1 to 9999.
pub fn stored_timestamp(nanos: i128, digits: u8) -> Result<i64, Reason> {
    match (DAYS.start() * DAY_NANOS..(DAYS.end() + 1) * DAY_NANOS).contains(&nanos) {
        true => ticks(nanos, if digits <= 3 { 1_000_000 } else { 1000 }),
        false => {
            Err("is not within the years 1 to 9999; a number counts the unit that `p` gives in `timestamp(p)`".into())
        }
    }
}

fn ticks(nanos: i128, tick: i128) -> Result<i64, Reason> {
    match (nanos % tick, tick) {
        (0, _) => Ok((nanos / tick) as i64),
        (_, 1000) => Err(
            "has a fraction of a microsecond, which a table cannot hold; to cut it off in Parquet, Avro or a change \
             log, declare the column with 6 digits, as in timestamp(6), in `schemas`"
                .into(),
        ),
        _ => Err("has a fraction of a millisecond; declare 6 digits".into()),
    }
}

/// With the offset in seconds, if one is given.
fn date_and_time(text: &str, conventions: &Conventions) -> Result<(NaiveDateTime, Option<i32>), Reason> {
    let Some(colon) = text.find(':') else {
        return Ok((calendar_date(text, conventions)?.into(), None));
    };
    let date = text[..colon].trim_end_matches(|c: char| c.is_ascii_digit());
    let (time, offset) = time_and_offset(&text[date.len()..])?;
    Ok((calendar_date(date.trim_end_matches(['T', 't', ' ', ',']), conventions)?.and_time(time), offset))
}

fn calendar_date(text: &str, conventions: &Conventions) -> Result<NaiveDate, Reason> {
    let mut words = text.split(['-', '/', '.', ' ', ',']).filter(|word| !word.is_empty());
    let named = |word: &str| MONTHS.iter().position(|name| word.len() >= 3 && name.starts_with(&word.to_lowercase()));
    let number = |word: &str| word.parse::<u32>().ok().filter(|_| word.len() <= 4 && !word.starts_with('+'));
    let (year, month, day) = match std::array::from_fn::<_, 4, _>(|_| words.next()) {
        _ if text.starts_with('-') => return Err(NOT_A_DATE),
        [Some(all), None, ..] if all.len() == 8 && all.is_ascii() => (&all[..4], &all[4..6], &all[6..]),
        [Some(year), Some(month), Some(day), None] if year.len() == 4 && number(year).is_some() => (year, month, day),
        [Some(first), Some(second), Some(year), None] if year.len() == 4 => {
            let day_first = match (number(first), number(second), conventions.date_order) {
                (None, ..) => false,
                (_, None, _) => true,
                (.., Some(order)) => order == DateOrder::Dmy,
                (Some(a), Some(b), None) if a == b || a > 12 || b > 12 => b <= 12,
                _ if text.contains('.') => true,
                _ => {
                    return Err(
                        "could have the day or the month first; set `date_order` in the source to dmy or mdy".into()
                    );
                }
            };
            if day_first { (year, second, first) } else { (year, first, second) }
        }
        [Some(_), Some(_), Some(_), None] => return Err("is not a date with a four-digit year".into()),
        _ => return Err(NOT_A_DATE),
    };
    let month = number(month).or_else(|| named(month).map(|index| index as u32 + 1));
    let date = || NaiveDate::from_ymd_opt(number(year).filter(|year| *year > 0)? as i32, month?, number(day)?);
    date().ok_or(NOT_A_DATE)
}

fn time_and_offset(text: &str) -> Result<(NaiveTime, Option<i32>), Reason> {
    let parse = || {
        let (clock, rest) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit() && !":.,".contains(c)).unwrap_or(text.len()));
        let (whole, fraction) = clock.split_once(['.', ',']).unwrap_or((clock, ""));
        let mut parts = whole.split(':').map(|part| part.parse::<u32>().ok().filter(|_| part.len() <= 2));
        let (mut hour, minute) = (parts.next()??, parts.next()??);
        let second = parts.next().unwrap_or(fraction.is_empty().then_some(0))?;
        let fraction = fraction.trim_end_matches('0');
        let nanos = if fraction.is_empty() {
            0
        } else {
            fraction.parse::<u32>().ok()? * 10u32.pow(9u32.checked_sub(fraction.len() as u32)?)
        };

        let mut rest = rest.trim_start();
        if let Some(half) =
            rest.get(..2).and_then(|word| ["am", "pm"].iter().position(|half| word.eq_ignore_ascii_case(half)))
        {
            hour = Some(hour).filter(|hour| (1..=12).contains(hour))? % 12 + 12 * half as u32;
            rest = rest[2..].trim_start();
        }
        let offset = match rest {
            "" => None,
            "Z" | "z" | "UTC" | "GMT" => Some(0),
            _ => Some(offset_seconds(rest)?),
        };
        parts.next().is_none().then_some((NaiveTime::from_hms_nano_opt(hour, minute, second, nanos)?, offset))
    };
    parse().ok_or(NOT_A_TIME)
}

/// `+02`, `+0230` or `+02:30`.
fn offset_seconds(text: &str) -> Option<i32> {
    let (sign, digits) =
        text.strip_prefix('+').map(|rest| (1, rest)).or(text.strip_prefix('-').map(|rest| (-1, rest)))?;
    let (hours, minutes) = digits.split_once(':').or(digits.split_at_checked(2))?;
    let (hours, minutes): (u8, u8) = (hours.parse().ok()?, if minutes.is_empty() { 0 } else { minutes.parse().ok()? });
    (hours <= 18 && minutes < 60).then(|| sign * (i32::from(hours) * 3600 + i32::from(minutes) * 60))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_date_agree() {
        let spellings = [
            "2024-01-31",
            "2024/1/31",
            "20240131",
            "31.01.2024",
            "31/01/2024",
            "1/31/2024",
            "31-Jan-2024",
            "January 31, 2024",
        ];
        for text in spellings.into_iter().chain(["2024-01-31 00:00:00"]) {
            assert_eq!(date(text, &Conventions::default()), Ok(19_753), "{text}");
        }
        for text in ["2024-02-30", "0000-00-00", "31/01/24", "45322", "2024-01-31 12:00", "-2024-01-31", "éééé"] {
            assert!(date(text, &Conventions::default()).is_err(), "{text}");
        }
    }

    #[test]
    fn day_and_month_are_never_guessed() {
        let ordered = |order| Conventions { date_order: Some(order), ..Conventions::default() };
        assert!(date("01/02/1970", &Conventions::default()).unwrap_err().contains("date_order"));
        assert_eq!(date("01/02/1970", &ordered(DateOrder::Dmy)), Ok(31));
        assert_eq!(date("01/02/1970", &ordered(DateOrder::Mdy)), Ok(1));
    }

    #[test]
    fn offsets_shift_only_what_has_a_zone() {
        let (none, hour) = (Conventions::default(), 3_600_000_000_000);
        for text in
            ["1970-01-01T13:00:00Z", "1970-01-01 15:30+02:30", "1970-01-01 12:00:00.000 -0100", "1/1/1970 1:00 PM UTC"]
        {
            assert_eq!(timestamp(text, true, &none), Ok(13 * hour), "{text}");
        }
        assert_eq!(timestamp("1969-12-31 23:00:00.5", false, &none), Ok(500_000_000 - hour));
        assert!(
            timestamp("1970-01-01 13:00+02", false, &none).is_err()
                && timestamp("1970-01-01 13:00", true, &none).is_err()
        );

        let berlin = Conventions { timezone: "Europe/Berlin".parse().ok(), ..none };
        assert_eq!(timestamp("1970-01-01 14:00", true, &berlin), Ok(13 * hour));
        assert!(timestamp("2024-10-27 02:30", true, &berlin).is_err());
    }
}
