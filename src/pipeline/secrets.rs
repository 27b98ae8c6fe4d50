//! Keeps passwords out of messages, wherever a user has put them.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

const HIDDEN: &str = "***";

/// Each has the password as its first group. In a message, a password ends at a space at the latest.
static IN_MESSAGE: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    [
        pattern(r"://[^\s:/]*:(\S+)@"),
        pattern(r#"(?i)(?:password|passwd|pwd|secret|token|secret_access_key|accountkey|\bsig)=([^\s&;`"]+)"#),
    ]
});

/// The same for a value that is known to be one whole address or setting.
static IN_VALUE: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    [
        pattern(r"^(?:\S*?://|[a-z]+:/)?[^\s:/]*:([^/].*)@"),
        pattern(r#"(?i)(?:password|passwd|pwd)\s*=\s*('[^']+'|"[^"]+")"#),
    ]
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// The message without the password of any URL or connection string in it.
pub fn without_passwords(message: &str) -> Cow<'_, str> {
    let mut message = Cow::Borrowed(message);
    if !message.contains(['@', '=']) {
        return message;
    }
    for pattern in &*IN_MESSAGE {
        if pattern.is_match(&message) {
            message = hide(pattern, &message).into();
        }
    }
    message
}

/// The value without its password, if it has one. Unlike one in a message, that may hold spaces or lack a scheme.
pub fn value_without_password(value: &str) -> Option<String> {
    if !value.contains(['@', '=']) {
        return None;
    }
    let mut hidden = value.to_owned();
    for pattern in &*IN_VALUE {
        hidden = hide(pattern, &hidden);
    }
    let hidden = without_passwords(&hidden).into_owned();
    (hidden != value).then_some(hidden)
}

fn hide(pattern: &Regex, text: &str) -> String {
    let mut hidden = String::new();
    let mut copied = 0;
    for password in pattern.captures_iter(text).filter_map(|found| found.get(1)) {
        // The name of a variable is no secret.
        if !password.as_str().starts_with("${") {
            hidden.extend([&text[copied..password.start()], HIDDEN]);
            copied = password.end();
        }
    }
    hidden + &text[copied..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_passwords_are_hidden() {
        for (value, expected) in [
            ("postgres://u:a b/@c@h/db", Some("postgres://u:***@h/db")),
            ("u:pw@tcp(h:3306)/db", Some("u:***@tcp(h:3306)/db")),
            ("jdbc:mysql://h/db?password=pw&ssl=true", Some("jdbc:mysql://h/db?password=***&ssl=true")),
            ("abfss://container@account/folder", None),
            ("postgres://u@h:5432/db", None),
            ("postgres://u:${PASSWORD}@h/db", None),
        ] {
            assert_eq!(value_without_password(value).as_deref(), expected, "{value}");
        }
    }
}
