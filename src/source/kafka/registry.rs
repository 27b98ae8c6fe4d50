//! Avro schemas from a registry with Confluent's API.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::{Certificate, Client};
use serde::Deserialize;
use url::Url;

use crate::base::error::{Error, Result};
use crate::format::avro::{Lookup, Schema};
use crate::source::Network;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REFERENCES: usize = 1000;
const MAX_REFERENCE_DEPTH: usize = 32;
/// The registry's codes for a subject, a version and a schema that it lacks.
const NOT_FOUND: [&str; 3] = ["40401", "40402", "40403"];
/// How long a schema is waited for, as one node of a registry may lag behind the one that took it.
const MISSING_WAIT: Duration = Duration::from_secs(5);
const MISSING_PAUSE: Duration = Duration::from_millis(250);
const MAX_MISSING_IDS: usize = 100_000;
/// No registry gives out others.
const IDS: std::ops::RangeInclusive<u32> = 1..=i32::MAX as u32;

/// A client that remembers the schemas that it has fetched.
pub struct Registry {
    /// Without a user or a password, so that messages can show it.
    url: String,
    /// The user and the password.
    login: Option<(String, String)>,
    client: Client,
    network: Network,
    known: Mutex<HashMap<u32, Lookup>>,
    missing: Mutex<Missing>,
}

/// The ids that the registry lacked for as long as they were waited for.
#[derive(Default)]
struct Missing {
    ids: BTreeSet<u32>,
    /// Some were of keys. Those are other bytes that begin with a zero, so no further key is waited for.
    has_binary_keys: bool,
}

#[derive(Deserialize)]
struct Registered {
    schema: String,
    #[serde(rename = "schemaType")]
    kind: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
struct Reference {
    subject: String,
    version: i64,
}

fn certificates(file: &Path) -> Result<Vec<Certificate>, String> {
    let pem = std::fs::read(file).map_err(|error| format!("cannot read {}: {error}", file.display()))?;
    let found = Certificate::from_pem_bundle(&pem).ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| format!("{} holds no certificate in PEM form", file.display()))
}

/// The innermost one, as the others say only that a request has failed.
fn cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}

impl Registry {
    /// `login` takes the place of one in the URL. `ca` is a PEM file that takes the place of the system's roots.
    pub fn new(
        url: &str,
        login: Option<(String, String)>,
        ca: Option<&Path>,
        network: Network,
    ) -> Result<Self, String> {
        let parsed = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()) && url.has_host());
        let url = parsed.ok_or("the registry's URL is not like https://registry.example.com:8081")?;
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let in_url = (decoded(url.username()), decoded(url.password().unwrap_or_default()));
        let login = login.or(Some(in_url).filter(|(user, _)| !user.is_empty()));
        let builder = Client::builder().timeout(REQUEST_TIMEOUT);
        let builder = match ca {
            Some(ca) => builder.tls_certs_only(certificates(ca)?),
            None if url.scheme() == "http" => builder.tls_certs_only([]),
            None => builder,
        };
        let no_roots = |error| format!("{}; install `ca-certificates`, or set `ca`", cause(&error));
        Ok(Self {
            url: format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/')),
            login,
            client: builder.build().map_err(no_roots)?,
            network,
            known: Mutex::default(),
            missing: Mutex::default(),
        })
    }

    /// `None` if the registry says that it has no such schema.
    fn get(&self, path: &str) -> Result<Option<String>> {
        let url = &self.url;
        let mut request = self.client.get(format!("{url}/{path}"));
        if let Some((user, password)) = &self.login {
            request = request.basic_auth(user, Some(password));
        }
        let exchange = async {
            let reply = request.send().await?;
            Ok::<_, reqwest::Error>((reply.status().as_u16(), reply.text().await?))
        };
        let reply = self.network.wait(async { Ok(exchange.await) })?;
        match reply {
            Ok((200, body)) => Ok(Some(body)),
            Ok((404, body)) if NOT_FOUND.iter().any(|code| body.contains(code)) => Ok(None),
            Ok((status @ (401 | 403), _)) => Err(Error::Refused(format!(
                "the schema registry at {url} refused the login (HTTP {status}); check `user` and `password` in \
                 `schema_registry`, and that this user may read schemas"
            ))),
            Ok((status @ (408 | 429 | 500..), _)) => {
                Err(Error::Unavailable(format!("the schema registry at {url} answers with HTTP {status}")))
            }
            Ok((status, _)) => Err(self.is_none(&format!("HTTP {status} for /{path}"))),
            Err(error) => {
                let error = cause(&error);
                let advice = if error.contains("certificate") {
                    "; `ca` in `schema_registry` names the certificate that signed its own"
                } else {
                    ""
                };
                Err(Error::Unavailable(format!("the schema registry at {url} does not answer: {error}{advice}")))
            }
        }
    }

    fn is_none(&self, sign: &str) -> Error {
        Error::Refused(format!(
            "{} does not answer as a schema registry does ({sign}); check `schema_registry`",
            self.url
        ))
    }

    /// Fails unless the registry answers as one, and accepts the login.
    pub fn check(&self) -> Result<()> {
        self.get("schemas/types").map(drop)
    }

    fn registered(&self, path: &str) -> Result<Option<Registered>> {
        let parse =
            |body: String| serde_json::from_str(&body).map_err(|_| self.is_none(&format!("no schema at /{path}")));
        self.get(path)?.map(parse).transpose()
    }

    /// Adds the schemas that `user` refers to, each after those that it refers to itself. Says whether all are there.
    fn gather(
        &self,
        user: &Registered,
        depth: usize,
        paths: &mut Vec<String>,
        texts: &mut Vec<String>,
    ) -> Result<bool> {
        for Reference { subject, version } in user.references.iter().flatten() {
            let path = format!("subjects/{}/versions/{version}", utf8_percent_encode(subject, NON_ALPHANUMERIC));
            if paths.contains(&path) || paths.len() >= MAX_REFERENCES || depth >= MAX_REFERENCE_DEPTH {
                continue;
            }
            let used = match self.registered(&path)? {
                // A subject that was deleted softly still has its schemas.
                None => self.registered(&format!("{path}?deleted=true"))?,
                used => used,
            };
            let Some(used) = used else { return Ok(false) };
            paths.push(path);
            if !self.gather(&used, depth + 1, paths, texts)? {
                return Ok(false);
            }
            texts.push(used.schema);
        }
        Ok(true)
    }

    /// `None` while the registry lacks the schema, or one that it refers to.
    fn schema(&self, id: u32) -> Result<Option<Lookup>> {
        if let Some(known) = self.known.lock().get(&id) {
            return Ok(Some(known.clone()));
        }
        let lookup = Arc::new(match self.registered(&format!("schemas/ids/{id}"))? {
            None => return Ok(None),
            Some(Registered { kind: Some(kind), .. }) if kind != "AVRO" => {
                Err(format!("schema {id} is {kind}, not Avro"))
            }
            Some(registered) => {
                let mut references = Vec::new();
                if !self.gather(&registered, 0, &mut Vec::new(), &mut references)? {
                    return Ok(None);
                }
                Schema::parse(&registered.schema, &references)
                    .map_err(|why| format!("schema {id} cannot be used: {why}"))
            }
        });
        self.known.lock().insert(id, lookup.clone());
        Ok(Some(lookup))
    }

    /// Looks up the ids that values and keys begin with. One that is missing is waited for once, and a value's is asked
    /// for again each time.
    pub fn schemas(&self, of_values: &BTreeSet<u32>, of_keys: &BTreeSet<u32>) -> Result<HashMap<u32, Lookup>> {
        let (mut schemas, deadline) = (HashMap::new(), Instant::now() + MISSING_WAIT);
        let mut missing = self.missing.lock();
        for &id in of_values.union(of_keys) {
            let (is_of_value, was_missing) = (of_values.contains(&id), missing.ids.contains(&id));
            let is_asked_for = IDS.contains(&id) && (is_of_value || !was_missing);
            let is_waited_for = is_asked_for && !was_missing && (is_of_value || !missing.has_binary_keys);
            let mut found = if is_asked_for { self.schema(id)? } else { None };
            while found.is_none() && is_waited_for && Instant::now() < deadline {
                std::thread::sleep(MISSING_PAUSE);
                found = self.schema(id)?;
            }
            if found.is_some() {
                missing.ids.remove(&id);
            } else {
                missing.has_binary_keys |= !is_of_value;
                if missing.ids.len() < MAX_MISSING_IDS {
                    missing.ids.insert(id);
                }
            }
            let lacking =
                || format!("the schema registry at {} has no schema {id}, or not all that it refers to", self.url);
            schemas.insert(id, found.unwrap_or_else(|| Arc::new(Err(lacking()))));
        }
        Ok(schemas)
    }
}
