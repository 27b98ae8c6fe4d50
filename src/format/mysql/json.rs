//! MySQL's binary JSON, as the text that the server makes of it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::{Cursor, packed};

/// The server's own limit is 100.
const MAX_DEPTH: usize = 200;

/// `None` if the bytes are no document.
pub fn text(document: &[u8]) -> Option<String> {
    let Some((code, value)) = document.split_first() else { return Some("null".into()) };
    let mut text = String::with_capacity(document.len() * 2);
    write(&mut text, *code, Cursor(value), 0)?;
    Some(text)
}

fn write(text: &mut String, code: u8, mut value: Cursor, depth: usize) -> Option<()> {
    match code {
        0..=3 if depth < MAX_DEPTH => container(text, code < 2, if code & 1 == 0 { 2 } else { 4 }, value.0, depth)?,
        4 => *text += ["null", "true", "false"].get(usize::from(value.byte()?))?,
        5 | 7 | 9 => *text += itoa::Buffer::new().format(value.signed(1 << ((code - 3) / 2))?),
        6 | 8 | 10 => *text += itoa::Buffer::new().format(value.little(1 << ((code - 4) / 2))?),
        11 => *text += &double(f64::from_bits(value.little(8)?))?,
        12 => quote(text, sized(value)?)?,
        15 => *text += &opaque(value.byte()?, sized(value)?)?,
        _ => return None,
    }
    Some(())
}

/// An object or array: two counts, an entry for each key, and one for each value. `width` is that of an offset.
fn container(text: &mut String, is_object: bool, width: usize, bytes: &[u8], depth: usize) -> Option<()> {
    let at = |offset: u64| bytes.get(offset as usize..).map(Cursor);
    let mut entries = Cursor(bytes);
    let (count, _size) = (entries.little(width)? as usize, entries.take(width)?);
    let mut keys = Cursor(entries.take(if is_object { count * (width + 2) } else { 0 })?);
    text.push(if is_object { '{' } else { '[' });
    for place in 0..count {
        *text += if place > 0 { ", " } else { "" };
        if is_object {
            quote(text, at(keys.little(width)?)?.take(keys.little(2)? as usize)?)?;
            *text += ": ";
        }
        let (code, mut entry) = (entries.byte()?, Cursor(entries.take(width)?));
        let is_inline = matches!((code, width), (4..=6, _) | (7..=8, 4));
        write(text, code, if is_inline { entry } else { at(entry.little(width)?)? }, depth + 1)?;
    }
    text.push(if is_object { '}' } else { ']' });
    Some(())
}

/// Bytes that follow their number, which has seven bits in each byte.
fn sized(mut bytes: Cursor<'_>) -> Option<&[u8]> {
    let mut length = 0;
    for shift in [0, 7, 14, 21, 28] {
        let byte = bytes.byte()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return bytes.take(length);
        }
    }
    None
}

fn quote(text: &mut String, string: &[u8]) -> Option<()> {
    *text += &serde_json::to_string(str::from_utf8(string).ok()?).ok()?;
    Some(())
}

/// A value of an SQL type that JSON lacks.
fn opaque(column_type: u8, bytes: &[u8]) -> Option<String> {
    let time = Cursor(bytes).signed(8);
    Some(match (column_type, bytes) {
        (246, [precision, scale, digits @ ..]) => packed::decimal(*precision, *scale, digits)?,
        (10, _) => format!("\"{}\"", packed::moment(time?.unsigned_abs()).date()),
        (7 | 12, _) => format!("\"{}\"", packed::moment(time?.unsigned_abs())),
        (11, _) => format!("\"{}\"", packed::clock(time?.unsigned_abs(), time? < 0)),
        _ => {
            let lines: Vec<_> = bytes.chunks(57).map(|line| BASE64.encode(line)).collect();
            format!("\"base64:type{column_type}:{}\"", lines.join("\\n"))
        }
    })
}

/// The fewest digits that tell the number apart, with an exponent only if it is far from 1.
fn double(number: f64) -> Option<String> {
    let shortest = format!("{:e}", number.abs());
    // Of two candidates that are equally near, the server takes the even one, as only rounding does here.
    let rounded = format!("{:.*e}", shortest.find('e')?.saturating_sub(2), number.abs());
    let scientific = if rounded.parse() == Ok(number.abs()) { rounded } else { shortest };
    let (digits, exponent) = scientific.split_once('e')?;
    let (digits, point) = (digits.replace('.', ""), exponent.parse::<isize>().ok()? + 1);
    let size = match point.unsigned_abs() {
        zeros if (-14..=0).contains(&point) => format!("0.{}{digits}", "0".repeat(zeros)),
        whole if point > 0 && whole < digits.len() => format!("{}.{}", &digits[..whole], &digits[whole..]),
        whole if (1..=15).contains(&point) => format!("{digits:0<whole$}.0"),
        _ => scientific,
    };
    Some(if number.is_sign_negative() { format!("-{size}") } else { size })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_document_is_refused() {
        let array = [2, 2, 0, 12, 0, 5, 0xff, 0xff, 12, 10, 0, 1, b'a'];
        assert_eq!(text(&array).as_deref(), Some(r#"[-1, "a"]"#));
        assert!((1..array.len()).all(|length| text(&array[..length]).is_none()));
        let holds_itself = [2, 1, 0, 7, 0, 2, 0, 0];
        assert_eq!(text(&holds_itself), None);
    }
}
