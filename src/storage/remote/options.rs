//! A store's options, and the secrets among them, which no message may show.

use std::sync::Arc;

use percent_encoding::percent_decode_str;

/// An option whose name has one of these words holds a secret.
const SECRET_WORDS: [&str; 5] = ["secret", "token", "password", "sas", "key"];
/// A shorter text would be found in ordinary words.
const SHORTEST_SECRET: usize = 4;

/// The options that `is_known` accepts: those of the environment, and then the given ones, which replace them.
pub fn with_environment(given: &[(String, String)], is_known: fn(&str) -> bool) -> Vec<(String, String)> {
    let mut options = Vec::new();
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy().to_lowercase();
        if ["aws_", "google_", "azure_"].iter().any(|prefix| name.starts_with(prefix)) && is_known(&name) {
            options.push((name, value.to_string_lossy().into_owned()));
        }
    }
    options.extend_from_slice(given);
    options
}

/// The user and password of a URL, up to its last `@`, as a password may hold any character.
fn credentials_in(url: &str) -> Option<&str> {
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    rest.rsplit_once('@').map(|(credentials, _)| credentials)
}

/// An endpoint without its user and password. No store takes them from there, and errors quote the endpoint.
pub fn without_credentials(endpoint: &str) -> String {
    match credentials_in(endpoint) {
        Some(credentials) => endpoint.replacen(&format!("{credentials}@"), "", 1),
        None => endpoint.to_owned(),
    }
}

/// What must be kept out of the errors of one client. Servers quote requests, and parsers their input.
#[derive(Clone)]
pub struct Secrets(Arc<[String]>);

impl Secrets {
    /// Finds the secrets in these options, both as they are written and percent-decoded.
    pub fn of(options: &[(String, String)]) -> Self {
        let mut secrets: Vec<&str> = Vec::new();
        for (name, value) in options {
            // A service account's key may have been given in place of its file.
            if SECRET_WORDS.iter().any(|word| name.contains(word)) || value.trim_start().starts_with('{') {
                secrets.push(value);
            }
            if let Some(credentials) = credentials_in(value) {
                secrets.push(credentials.split_once(':').map_or(credentials, |(_, password)| password));
            }
            let query = value.split_once('?').map(|(_, query)| query);
            secrets.extend(query);
            secrets.extend(query.unwrap_or(value).split('&').filter_map(|pair| pair.strip_prefix("sig=")));
        }
        let decoded = secrets.iter().map(|secret| percent_decode_str(secret).decode_utf8_lossy().into_owned());
        let mut spellings: Vec<_> = decoded.chain(secrets.iter().map(|secret| secret.to_string())).collect();
        spellings.retain(|secret| secret.len() >= SHORTEST_SECRET);
        // One secret may be a part of another.
        spellings.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self(spellings.into())
    }

    /// The text, with `***` for each secret.
    pub fn hide(&self, text: impl ToString) -> String {
        self.0.iter().fold(text.to_string(), |text, secret| text.replace(secret, "***"))
    }
}
