//! SQL as tokens, for the syntax that DataFusion's parser lacks and that is spelled in another way before it parses.

use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use crate::base::error::{Error, Result};

/// Without spaces and comments.
pub type Tokens = Vec<TokenWithSpan>;

/// Splits SQL into its tokens.
pub fn tokenize(sql: &str) -> Result<Tokens> {
    let tokens = Tokenizer::new(&GenericDialect, sql).tokenize_with_location();
    let mut tokens = tokens.map_err(|error| Error::Usage(ParserError::from(error).to_string()))?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    Ok(tokens)
}

/// Whether the tokens begin with these words and signs, in any case and without quotes.
pub fn begin_with(tokens: &[TokenWithSpan], words: &[&str]) -> bool {
    let is = |(token, word): (&TokenWithSpan, &&str)| match &token.token {
        Token::Word(own) => own.quote_style.is_none() && own.value.eq_ignore_ascii_case(word),
        Token::LParen => *word == "(",
        Token::RParen => *word == ")",
        Token::Comma => *word == ",",
        Token::RArrow => *word == "=>",
        Token::Eq => *word == "=",
        Token::Mul => *word == "*",
        Token::Period => *word == ".",
        _ => false,
    };
    tokens.len() >= words.len() && tokens.iter().zip(words).all(is)
}

/// The first place outside brackets at which these words begin. The search ends where an enclosing bracket does.
pub fn find_outside_brackets(tokens: &[TokenWithSpan], words: &[&str]) -> Option<usize> {
    let mut depth = 0usize;
    for (at, token) in tokens.iter().enumerate() {
        if depth == 0 && begin_with(&tokens[at..], words) {
            return Some(at);
        }
        match token.token {
            Token::LParen | Token::LBracket => depth += 1,
            Token::RParen | Token::RBracket => depth = depth.checked_sub(1)?,
            _ => {}
        }
    }
    None
}

/// What the bracket that the tokens begin with holds. `None` if they begin with none, or it is not closed.
pub fn in_brackets(tokens: &[TokenWithSpan]) -> Option<&[TokenWithSpan]> {
    let inner = tokens.get(1..).filter(|_| begin_with(tokens, &["("]))?;
    Some(&inner[..find_outside_brackets(inner, &[")"])?])
}

/// The parts between the commas that are outside brackets.
pub fn split_at_commas(mut tokens: &[TokenWithSpan]) -> Vec<&[TokenWithSpan]> {
    let mut parts = Vec::new();
    while let Some(comma) = find_outside_brackets(tokens, &[","]) {
        parts.push(&tokens[..comma]);
        tokens = &tokens[comma + 1..];
    }
    parts.push(tokens);
    parts
}

/// The tokens of `template`, with those of each value in the place of its `$name`.
pub fn fill(template: &str, values: &[(&str, &[TokenWithSpan])]) -> Result<Tokens> {
    let mut filled = Tokens::new();
    for token in tokenize(template)? {
        let is_named = |(name, _): &&(&str, _)| matches!(&token.token, Token::Placeholder(own) if own[1..] == **name);
        match values.iter().find(is_named) {
            Some((_, value)) => filled.extend_from_slice(value),
            None => filled.push(TokenWithSpan::wrap(token.token)),
        }
    }
    Ok(filled)
}

/// A name as SQL takes it in any case and whatever it holds.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// The tokens as text. Those that were on one line stay so, and those that had no space between them get none.
pub fn spell(tokens: &[TokenWithSpan]) -> String {
    let mut text = String::new();
    for (at, TokenWithSpan { token, span }) in tokens.iter().enumerate() {
        if let Some(before) = at.checked_sub(1).map(|before| &tokens[before]) {
            let are_written = before.span.end.line > 0 && span.start.line > 0;
            let is_tight = matches!(token, Token::Comma | Token::RParen | Token::Period)
                || matches!(before.token, Token::LParen | Token::Period);
            if are_written && span.start.line > before.span.end.line {
                text += &format!("\n{:1$}", "", (span.start.column as usize - 1).min(40));
            } else if if are_written { span.start != before.span.end } else { !is_tight } {
                text.push(' ');
            }
        }
        match token {
            Token::SingleQuotedString(string) => text += &format!("'{}'", string.replace('\'', "''")),
            Token::Word(word) if word.quote_style.is_some() => text += &quoted(&word.value),
            other => text += &other.to_string(),
        }
    }
    text
}
