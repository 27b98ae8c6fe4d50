//! The scanner against the full parser, on good messages and on damaged ones.

use super::*;
use crate::format::event::{Change, debezium};
use crate::format::{DecimalMark, Format, FoundTable, Routing};

const LONG_NAME: &str = "a_name_that_is_longer_than_one_block_of_bytes";
const COLUMNS: [(&str, &str, &[&str]); 8] = [
    ("id", "bigint", &["0", "7", "-7", "1234567890123456", "-12345678901234567", "1.0", "1e2", "\"5\""]),
    ("n", "int", &["1", "-0", "2147483647", "-2147483648", "2147483648", "123456789", "null"]),
    ("cents", "decimal(6,2)", &["1.5", "\"12.34\"", "\"-0.05\"", "9999.99", "10000", "\"7\"", "1.230", "\"1.5e1\""]),
    ("wide", "decimal(38,20)", &["1234567890123456.1234567890123456", "\"0.00000000000000000001\"", "\"NaN\"", "3"]),
    (
        "text",
        "string",
        &[
            r#""""#,
            r#""exactly thirty-two bytes of text""#,
            r#""and this one takes up two whole blocks of bytes and some more, too""#,
            r#""é\n\"\u00e9""#,
            r#"{"a":[1]}"#,
            "12.50",
            r#""__debezium_unavailable_value""#,
        ],
    ),
    ("at", "timestamp(3)", &["1760000000000", "\"2026-01-02T03:04:05\"", "null"]),
    (LONG_NAME, "array<double>", &["[]", "[1.5, null]", "null", "[NaN]"]),
    ("unknown", "", &["true", "\"x\"", "{\"y\":{}}", "-1.5E3"]),
];

fn object(members: Vec<(&str, String)>, space: &str, rng: &mut fastrand::Rng) -> String {
    let mut members: Vec<_> = members.iter().map(|(name, value)| format!("\"{name}\":{space}{value}")).collect();
    let some = rng.usize(..members.len());
    match rng.u8(..40) {
        0 => rng.shuffle(&mut members),
        1 => drop(members.remove(some)),
        2 => members.push(members[some].clone()),
        _ => {}
    }
    format!("{{{}}}", members.join(&format!(",{space}")))
}

fn message(space: &str, rng: &mut fastrand::Rng) -> Vec<u8> {
    let mut image = || {
        let values = COLUMNS.map(|(name, _, values)| (name, values[rng.usize(..values.len()) * rng.usize(..2)].into()));
        if rng.u8(..5) == 0 { "null".into() } else { object(values.into(), space, rng) }
    };
    let (before, after) = (image(), image());
    let source = object(
        vec![("db", "\"d\"".into()), ("pos", rng.u32(95..400).to_string()), ("gtid", "null".into())],
        space,
        rng,
    );
    let op = format!("\"{}\"", ["c", "u", "u", "u", "d", "r"][rng.usize(..6)]);
    let members = vec![("before", before), ("after", after), ("source", source), ("op", op), ("ts_ms", "1".into())];
    let mut text = object(members, space, rng).into_bytes();
    let (at, byte) = (rng.usize(..text.len()), *rng.choice(b"\"\\{}[],: \t\x0c\x00\x1f\xc3009.-+en").unwrap());
    match rng.u8(..8) {
        0 => text[at] = byte,
        1 => text.insert(at, byte),
        2 => drop(text.remove(at)),
        3 if rng.u8(..8) == 0 => text.truncate(at),
        _ => {}
    }
    text
}

fn parsed<'a>(rows: &mut RowsBuilder<'a>, text: &'a [u8]) -> Option<Change<'a>> {
    Some(debezium::parse(&[], text, Some(|jiter: &mut Jiter| rows.read_image(jiter, text))).ok()?.change)
}

#[test]
fn what_the_scanner_takes_the_parser_reads_alike() {
    let typed = COLUMNS.iter().filter(|(_, ty, _)| !ty.is_empty());
    let columns: Vec<_> = typed.map(|(name, ty, _)| (name.to_string(), ty.parse().unwrap())).collect();
    let key = ["id".to_owned()];
    let target = PlannedTable::new(FoundTable::default(), &columns, false).needing(&key, &key);
    for seed in 0..12 {
        let (mut rng, space) = (fastrand::Rng::with_seed(seed), if seed % 2 == 0 { "" } else { " " });
        let reading = DecodeOptions {
            format: Format::DebeziumJson,
            conventions: Conventions { decimal_mark: (seed == 3).then_some(DecimalMark::Comma), ..Default::default() },
            specials: Default::default(),
            applies_truncates: None,
            has_packed_decimals: false,
            has_full_images: false,
            routing: Routing::Fixed(String::new()),
            finds_columns: false,
        };
        // Nothing stands between them, as in a batch from Kafka.
        let messages: Vec<_> = (0..2000).map(|_| message(space, &mut rng)).collect();
        // The scanner takes only what is in its builder's own batch.
        let [batch, empty] =
            [messages.concat(), Vec::new()].map(|text| Batch::of_file("test".into(), Origins::LINE, text.into(), 0));
        let [mut scanning, mut parsing] = [&batch, &empty].map(|batch| RowsBuilder::new(&target, &reading, batch, 0));
        let (mut rest, mut scanned) = (&batch.text[..], 0);
        for (number, length) in messages.iter().map(Vec::len).enumerate() {
            let text = rest.split_off(..length).unwrap();
            let change = match scanning.scan_debezium(text) {
                Some(ScannedEvent::Upsert) => Change::Row(RowChange::Insert(text)),
                Some(ScannedEvent::Other(row)) => Change::Row(row),
                None => continue,
            };
            let expected = parsed(&mut parsing, text).unwrap_or_else(|| panic!("{} is bad", text.escape_ascii()));
            for (rows, change) in [(&mut scanning, change), (&mut parsing, expected)] {
                match change.rows().iter().try_for_each(|row| rows.apply(*row, true, false)) {
                    Ok(()) => rows.keep(&Origin::numbered(number as u64), false),
                    Err(_) => rows.give_up(),
                }
            }
            assert_eq!(scanning.ops, parsing.ops, "{}", text.escape_ascii());
            scanned += 1;
        }
        assert!(scanned > if seed == 3 { 200 } else { 500 }, "it took only {scanned} with the seed {seed}");
        let [scanned, parsed] = [scanning, parsing].map(|rows| rows.finish(&batch).unwrap());
        assert_eq!((scanned.changes.rows, scanned.unchanged), (parsed.changes.rows, parsed.unchanged));
    }
}
