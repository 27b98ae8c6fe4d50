//! Splits the server's SQL into words, names and strings.

/// A word, a quoted name, a string, or any other character of a statement.
#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// A keyword, a number, or a name without quotes.
    Word(String),
    Name(String),
    Text(String),
    Mark(char),
}

/// What the meaning of a statement's text depends on.
#[derive(Clone, Copy, Default)]
pub struct MysqlDialect {
    pub is_mariadb: bool,
    /// The bits of `sql_mode`.
    pub mode: u64,
}

impl MysqlDialect {
    /// REAL means FLOAT, and not DOUBLE.
    pub const REAL_AS_FLOAT: u64 = 1;
    /// Double quotes enclose a name, and not a string.
    pub const ANSI_QUOTES: u64 = 1 << 2;
    /// ORACLE and MAXDB, which give the names of types other meanings.
    pub const FOREIGN: u64 = 1 << 9 | 1 << 12;
    /// A backslash in a string is an ordinary character.
    pub const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;
    /// CHAR values are read with their trailing spaces.
    pub const PAD_CHAR_TO_FULL_LENGTH: u64 = 1 << 31;

    /// Whether MariaDB's EMPTY_STRING_IS_NULL is set. MySQL gives its bit another meaning.
    pub fn is_empty_string_null(self) -> bool {
        self.is_mariadb && self.has(1 << 32)
    }

    /// Whether `sql_mode` has any of these bits.
    pub fn has(self, mode: u64) -> bool {
        self.mode & mode != 0
    }
}

/// Drops white space, semicolons and comments, but keeps the code in comments that the server ran.
pub fn tokenize(sql: &str, dialect: MysqlDialect) -> Vec<Token> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || "_$".contains(c) || !c.is_ascii();
    let (mut tokens, mut rest) = (Vec::new(), sql);
    let mut is_in_code_comment = false;
    while let Some(first) = rest.chars().next() {
        let after = |end: &str| rest.split_once(end).map_or("", |(_, after)| after);
        let is_dashes =
            rest.strip_prefix("--").is_some_and(|after| after.bytes().next().is_none_or(|next| next <= b' '));
        rest = match first {
            _ if first.is_ascii_whitespace() || first == ';' => &rest[1..],
            _ if first == '#' || is_dashes => after("\n"),
            // The log keeps the `!` only of the comments that the server ran.
            '/' if rest.starts_with("/*!") || (dialect.is_mariadb && rest.starts_with("/*M!")) => {
                is_in_code_comment = true;
                after("!").trim_start_matches(|c: char| c.is_ascii_digit())
            }
            '/' if rest.starts_with("/*") => rest[2..].split_once("*/").map_or("", |(_, after)| after),
            '*' if is_in_code_comment && rest.starts_with("*/") => {
                is_in_code_comment = false;
                &rest[2..]
            }
            '`' | '"' | '\'' => {
                let is_name = first == '`' || (first == '"' && dialect.has(MysqlDialect::ANSI_QUOTES));
                let (text, after) =
                    unquote(&rest[1..], first, !is_name && !dialect.has(MysqlDialect::NO_BACKSLASH_ESCAPES));
                tokens.push(if is_name { Token::Name(text) } else { Token::Text(text) });
                after
            }
            _ if is_word(first) => {
                let (word, after) = rest.split_at(rest.find(|c| !is_word(c)).unwrap_or(rest.len()));
                tokens.push(Token::Word(word.to_owned()));
                after
            }
            _ => {
                tokens.push(Token::Mark(first));
                &rest[1..]
            }
        };
    }
    tokens
}

/// With what follows the closing quote.
fn unquote(quoted: &str, quote: char, has_escapes: bool) -> (String, &str) {
    let (mut text, mut rest) = (String::new(), quoted.chars());
    while let Some(next) = rest.next() {
        match next {
            '\\' if has_escapes => match rest.next() {
                Some(wild @ ('%' | '_')) => text.extend(['\\', wild]),
                Some(c) => text.push("0bnrtZ".find(c).map_or(c, |place| b"\0\x08\n\r\t\x1a"[place].into())),
                None => {}
            },
            _ if next != quote => text.push(next),
            _ if rest.as_str().starts_with(quote) => text.extend(rest.next()),
            _ => break,
        }
    }
    (text, rest.as_str())
}

impl Token {
    /// Whether it is this keyword or mark.
    fn is(&self, expected: &str) -> bool {
        match self {
            Self::Word(word) => word.eq_ignore_ascii_case(expected),
            Self::Mark(mark) => expected.chars().eq([*mark]),
            _ => false,
        }
    }
}

/// The tokens that are left to read. A phrase is keywords and marks with spaces between them.
#[derive(Clone, Copy)]
pub struct Tokens<'a>(pub &'a [Token]);

impl<'a> Tokens<'a> {
    /// Takes the first that comes next of some phrases with `|` between them.
    pub fn eat(&mut self, phrases: &str) -> bool {
        let after = |phrase: &str| {
            let mut rest = self.0;
            phrase.split(' ').all(|word| rest.split_off_first().is_some_and(|token| token.is(word))).then_some(rest)
        };
        phrases.split('|').find_map(after).map(|rest| self.0 = rest).is_some()
    }

    /// Whether one of the phrases, with `|` between them, comes next. It takes nothing.
    pub fn starts_with(mut self, phrases: &str) -> bool {
        self.eat(phrases)
    }

    /// Takes everything up to and with one of the phrases, or else everything.
    pub fn seek(&mut self, phrases: &str) -> bool {
        while !self.eat(phrases) {
            if self.next().is_none() {
                return false;
            }
        }
        true
    }

    /// Whether one of the phrases, with `|` between them, comes anywhere. It takes nothing.
    pub fn contains(mut self, phrases: &str) -> bool {
        self.seek(phrases)
    }

    /// Takes one token. `None` at the end.
    pub fn next(&mut self) -> Option<&'a Token> {
        self.0.split_off_first()
    }

    /// Takes one token as a name, quoted or not. `None` for a mark, which is taken too, and at the end.
    pub fn name(&mut self) -> Option<&'a str> {
        match self.next()? {
            Token::Word(name) | Token::Name(name) | Token::Text(name) => Some(name),
            Token::Mark(_) => None,
        }
    }

    /// Takes a list in brackets if one comes next, and gives what is in them.
    pub fn brackets(&mut self) -> Option<Self> {
        let end = self.starts_with("(").then(|| self.depths().position(|depth| depth == 0))??;
        self.0.split_off(..=end).map(|all| Self(&all[1..end]))
    }

    /// The parts between the commas that are in no brackets.
    pub fn list(self) -> impl Iterator<Item = Self> {
        let mut depths = self.depths();
        self.0.split(move |token| depths.next() == Some(0) && token.is(",")).map(Self)
    }

    /// How many brackets are open after each token.
    fn depths(self) -> impl Iterator<Item = isize> {
        self.0.iter().scan(0, |depth, token| {
            *depth += isize::from(token.is("(")) - isize::from(token.is(")"));
            Some(*depth)
        })
    }
}
