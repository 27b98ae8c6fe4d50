//! A column's definition in ALTER TABLE, and what it gives the rows that are there.

use super::shape::{MysqlColumn, Rule, charset_of, parse_kind};
use super::tokens::{MysqlDialect, Token, Tokens};
use crate::format::mysql::{Length, MysqlType};

/// The phrases before the name of a character set or a collation.
pub const CHARSET: &str = "CHARACTER SET|CHARSET|COLLATE";

/// From FIRST or AFTER.
#[derive(Clone, Copy)]
pub enum Placement<'a> {
    First,
    After(&'a str),
}

/// A column as ADD, MODIFY or CHANGE defines it.
pub struct Definition<'a> {
    pub column: MysqlColumn,
    /// Unless it is null.
    default: Option<&'a [Token]>,
    /// As `float(7,2)` does, and as an unsigned decimal or float does with a negative value.
    pub rounds: bool,
    pub placement: Option<Placement<'a>>,
}

/// MariaDB has collations that belong to no one character set.
pub fn known_charset(name: &str, otherwise: &str) -> Option<String> {
    match charset_of(name) {
        charset if charset == "default" => None,
        charset if charset == "uca1400" => Some(otherwise.to_owned()),
        charset => Some(charset),
    }
}

impl<'a> Definition<'a> {
    /// `charset` is the table's. `None` if it has anything that is not known to be harmless.
    pub fn parse(mut tokens: Tokens<'a>, charset: &str, dialect: MysqlDialect) -> Option<Self> {
        let name = tokens.name().filter(|_| !dialect.has(MysqlDialect::FOREIGN))?.to_owned();
        let (mut rest, mut charset) = (tokens, charset.to_owned());
        while rest.seek(CHARSET) {
            charset = known_charset(rest.name()?, &charset)?;
        }
        let has_arguments = Tokens(tokens.0.get(1..)?).starts_with("(|PRECISION (");
        let is_unsigned = tokens.contains("UNSIGNED|ZEROFILL");
        let kind = parse_kind(&mut tokens, &charset, dialect)?;
        let rounds = match kind {
            MysqlType::Float | MysqlType::Double => has_arguments || is_unsigned,
            MysqlType::Decimal(..) => is_unsigned,
            _ => false,
        };
        let (mut rule, mut counts, mut default, mut placement) = (None, false, None, None);
        while !tokens.0.is_empty() {
            if tokens.eat("NULL") {
                rule = Some(Rule::Null);
            } else if tokens.eat("NOT NULL") {
                rule = Some(Rule::NotNull);
            } else if tokens.eat("AUTO_INCREMENT") {
                counts = true;
            } else if tokens.eat("FIRST") {
                placement = Some(Placement::First);
            } else if tokens.eat("AFTER") {
                placement = Some(Placement::After(tokens.name()?));
            } else if tokens.eat("DEFAULT NULL|VISIBLE|INVISIBLE|UNIQUE KEY|UNIQUE|BINARY|COMPRESSED") {
            } else if tokens.eat("DEFAULT") {
                default = Some(take_value(&mut tokens)?);
            } else {
                (tokens.eat(CHARSET) || tokens.eat("COMMENT|ON UPDATE|SRID|CHECK")).then_some(())?;
                take_value(&mut tokens)?;
            }
        }
        let rule = match rule {
            _ if counts => Rule::AutoIncrement,
            // That depends on `explicit_defaults_for_timestamp`.
            None if matches!(kind, MysqlType::Timestamp(_)) => return None,
            rule => rule.unwrap_or(Rule::Null),
        };
        Some(Self { column: MysqlColumn(name, kind, rule), default, rounds, placement })
    }

    /// What the rows that are there get if the column is added: null, or a constant. `None` if that is not certain.
    pub fn value_of_old_rows(&self, dialect: MysqlDialect) -> Option<Option<String>> {
        let MysqlColumn(_, kind, rule) = &self.column;
        let written = match (self.default, rule, kind) {
            (_, Rule::AutoIncrement | Rule::Generated, _) => return None,
            (None, Rule::Null, _) => return Some(None),
            (None, _, MysqlType::Text(..)) => return Some(Some(String::new())),
            (None, _, MysqlType::Enum(labels)) => labels.first()?.clone(),
            (None, ..) => "0".to_owned(),
            (Some([Token::Text(text)]), ..) if !text.is_empty() || !dialect.is_empty_string_null() => text.clone(),
            (Some(_), _, MysqlType::Text(..) | MysqlType::Enum(_)) => return None,
            (Some(tokens), ..) => number(Tokens(tokens))?,
        };
        self.as_stored(written, dialect).map(Some)
    }

    /// `None` unless the server is sure to store the constant as it is written.
    fn as_stored(&self, text: String, dialect: MysqlDialect) -> Option<String> {
        let (whole, fraction) =
            text.strip_prefix('-').unwrap_or(&text).split_once('.').unwrap_or((text.trim_start_matches('-'), ""));
        let is_number = !whole.is_empty() && whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
        let is_like = |pattern: &str| text.replace(|c: char| c.is_ascii_digit(), "0") == pattern;
        let is_exact = match &self.column.1 {
            MysqlType::Signed(_) | MysqlType::Unsigned(_) => text.parse::<i128>().is_ok(),
            MysqlType::Bit(1) => {
                matches!(self.default, None | Some([Token::Word(_), ..])) && ["0", "1"].contains(&&*text)
            }
            MysqlType::Decimal(..=38, scale) => is_number && fraction.len() <= (*scale).into(),
            MysqlType::Float | MysqlType::Double => is_number && !self.rounds && !text.starts_with("-0"),
            MysqlType::Text(Length::Long(_), _) => text.is_ascii() && dialect.is_mariadb,
            MysqlType::Text(..) => text.is_ascii() && !text.ends_with(' '),
            MysqlType::Enum(labels) => text.is_ascii() && !text.contains('?') && labels.contains(&text),
            MysqlType::Date => is_like("0000-00-00"),
            MysqlType::Datetime(_) => is_like("0000-00-00") || is_like("0000-00-00 00:00:00"),
            _ => false,
        };
        is_exact.then_some(text)
    }
}

/// A number, a truth value or one bit, as text.
fn number(mut tokens: Tokens) -> Option<String> {
    let sign = if tokens.eat("-") { "-" } else { "" };
    let digits = match tokens.0 {
        _ if tokens.starts_with("TRUE") => "1".to_owned(),
        _ if tokens.starts_with("FALSE") => "0".to_owned(),
        [_, Token::Text(bit)] if tokens.starts_with("b") && ["0", "1"].contains(&&**bit) => bit.clone(),
        [Token::Word(whole)] => whole.clone(),
        [Token::Word(whole), Token::Mark('.'), Token::Word(fraction)] => format!("{whole}.{fraction}"),
        _ => return None,
    };
    Some(format!("{sign}{digits}"))
}

/// A literal, a call or an expression in brackets.
fn take_value<'a>(tokens: &mut Tokens<'a>) -> Option<&'a [Token]> {
    let all = tokens.0;
    if tokens.brackets().is_none() {
        tokens.eat("-|+|b|x|_utf8mb4");
        tokens.name()?;
        if tokens.eat(".") {
            tokens.name()?;
        }
        tokens.brackets();
    }
    Some(&all[..all.len() - tokens.0.len()])
}
