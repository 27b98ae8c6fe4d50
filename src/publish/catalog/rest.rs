//! Keeps views in an Iceberg REST catalog.
//!
//! A view is registered once. Such a catalog then writes metadata files of its own, so each later snapshot is
//! committed to it.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Method};
use serde_json::{Value, json};
use url::form_urlencoded::Serializer;

use super::entry::is_same_location;
use super::http::{self, Reply, items};
use super::metastore::{forked, not_ours};
use crate::base::error::{Error, Result};
use crate::publish::iceberg::{self, INSTANT, Metadata};
use crate::publish::location;
use crate::storage::Storage;

const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
/// Stands between the levels of a namespace in a path.
const LEVEL_SEPARATOR: &str = "\u{1f}";

/// Where a catalog is, and how to log in there.
#[derive(Clone)]
pub struct RestOptions {
    /// Without `/v1`, or a slash at its end.
    pub uri: String,
    /// Which of the server's catalogs it is.
    pub warehouse: Option<String>,
    pub login: Option<RestLogin>,
}

/// How a client proves who it is.
#[derive(Clone)]
pub enum RestLogin {
    Token(String),
    /// OAuth2's client credentials, which `server` exchanges for a token.
    OAuth2 {
        server: String,
        client_id: String,
        client_secret: String,
        scope: String,
    },
}

/// A client of one namespace.
pub struct RestCatalog {
    client: Client,
    options: RestOptions,
    token: Option<String>,
    /// The URL of all namespaces.
    namespaces: String,
    /// With a dot between its levels.
    namespace: String,
}

/// What a catalog has under a view's name.
enum Found {
    Nothing,
    /// The view's entry, whose metadata file is gone.
    Broken,
    Table(Value),
}

/// The item of a list in a table's metadata whose id is the one that `current` names.
fn current<'a>(metadata: &'a Value, list: &str, id: &str, current: &str) -> &'a Value {
    items(&metadata[list]).iter().find(|item| item[id] == metadata[current]).unwrap_or(&Value::Null)
}

fn current_snapshot(metadata: &Value) -> &Value {
    current(metadata, "snapshots", "snapshot-id", "current-snapshot-id")
}

/// What brings the catalog's metadata, `theirs`, to the latest snapshot of `ours`.
fn updates(theirs: &Value, ours: &Value) -> Vec<Value> {
    let (mut snapshot, schema) =
        (current_snapshot(ours).clone(), current(ours, "schemas", "schema-id", "current-schema-id"));
    let mut updates = Vec::new();
    // The catalog numbers schemas by itself.
    let known = items(&theirs["schemas"]).iter().find(|known| known["fields"] == schema["fields"]);
    let next_id =
        items(&theirs["schemas"]).iter().filter_map(|known| known["schema-id"].as_i64()).max().unwrap_or(-1) + 1;
    snapshot["schema-id"] = known.map_or(next_id.into(), |known| known["schema-id"].clone());
    if known.is_none() {
        let schema = json!({"type": "struct", "schema-id": next_id, "fields": schema["fields"]});
        updates.push(json!({"action": "add-schema", "schema": schema, "last-column-id": ours["last-column-id"]}));
        updates.push(json!({"action": "set-current-schema", "schema-id": -1}));
    } else if snapshot["schema-id"] != theirs["current-schema-id"] {
        updates.push(json!({"action": "set-current-schema", "schema-id": snapshot["schema-id"]}));
    }
    updates.push(json!({"action": "set-properties", "updates": ours["properties"]}));
    let id = snapshot["snapshot-id"].clone();
    if id != theirs["current-snapshot-id"] {
        updates.push(json!({"action": "add-snapshot", "snapshot": snapshot}));
        updates.push(json!({"action": "set-snapshot-ref", "ref-name": "main", "type": "branch", "snapshot-id": id}));
    }
    let is_expired = |id: &&Value| items(&ours["snapshots"]).iter().all(|own| own["snapshot-id"] != **id);
    for id in items(&theirs["snapshots"]).iter().map(|snapshot| &snapshot["snapshot-id"]).filter(is_expired) {
        // Older servers take one at a time.
        updates.push(json!({"action": "remove-snapshots", "snapshot-ids": [id]}));
    }
    updates
}

impl RestCatalog {
    /// Logs in, and reads the server's settings.
    pub fn connect(options: &RestOptions, namespace: &str) -> Result<Self> {
        let token_server =
            if let Some(RestLogin::OAuth2 { server, .. }) = &options.login { Some(server) } else { None };
        let mut catalog = Self {
            client: http::client(std::iter::once(&options.uri).chain(token_server))?,
            options: options.clone(),
            token: None,
            namespaces: String::new(),
            namespace: namespace.to_owned(),
        };
        catalog.log_in()?;
        let query = Serializer::new(String::new())
            .extend_pairs(options.warehouse.iter().map(|own| ("warehouse", own)))
            .finish();
        let url = format!("{}/v1/config?{query}", options.uri);
        let config = catalog.call(Method::GET, url.trim_end_matches('?'), None, "give its settings")?;
        let prefix = config["overrides"]["prefix"].as_str().or(config["defaults"]["prefix"].as_str());
        catalog.namespaces =
            format!("{}/v1/{}namespaces", options.uri, prefix.map_or(String::new(), |own| format!("{own}/")));
        Ok(catalog)
    }

    fn log_in(&mut self) -> Result<()> {
        let (server, form) = match &self.options.login {
            None => return Ok(()),
            Some(RestLogin::Token(token)) => {
                self.token = Some(token.clone());
                return Ok(());
            }
            Some(RestLogin::OAuth2 { server, client_id, client_secret, scope }) => {
                let mut form = Serializer::new(String::new());
                form.append_pair("grant_type", "client_credentials").append_pair("scope", scope);
                (server, form.append_pair("client_id", client_id).append_pair("client_secret", client_secret).finish())
            }
        };
        let request = self.client.post(server).header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form);
        let reply = http::send(&format!("the token server at {server}"), request)?;
        self.token = reply.body["access_token"].as_str().map(str::to_owned);
        // Its message may quote the secret.
        let refusal = format!("the token server at {server} gives no token (HTTP {})", reply.status);
        match (&self.token, reply.status) {
            (Some(_), _) => Ok(()),
            (None, 408 | 429 | 500..) => Err(Error::Unavailable(refusal)),
            (None, _) => Err(Error::Refused(format!("{refusal}; check `credential` and `scope`"))),
        }
    }

    /// A token that has expired is renewed.
    fn send(&mut self, method: Method, url: &str, body: Option<&Value>) -> Result<Reply> {
        let server = format!("the catalog at {}", self.options.uri);
        let request = |catalog: &Self| {
            let mut request = catalog.client.request(method.clone(), url);
            if let Some(token) = &catalog.token {
                request = request.bearer_auth(token);
            }
            if let Some(body) = body {
                request = request.header(CONTENT_TYPE, "application/json").body(body.to_string());
            }
            request
        };
        let reply = http::send(&server, request(self))?;
        if !matches!((reply.status, &self.options.login), (401 | 419, Some(RestLogin::OAuth2 { .. }))) {
            return Ok(reply);
        }
        self.log_in()?;
        http::send(&server, request(self))
    }

    /// `what` is what the catalog was to do.
    fn failure(&self, reply: &Reply, what: &str) -> Error {
        let text = format!("the catalog at {} does not {what} (HTTP {})", self.options.uri, reply.status);
        let mut message = reply.body["error"]["message"].as_str().unwrap_or("check `uri`").to_owned();
        if let Some(token) = &self.token {
            message = message.replace(token, "***");
        }
        match reply.status {
            401 | 419 => Error::Refused(format!("{text}; check `token` or `credential`")),
            403 => Error::Refused(format!("{text}: {message}; grant that to this user")),
            408 | 409 | 429 | 500.. => Error::Unavailable(format!("{text}: {message}")),
            _ => Error::Refused(format!("{text}: {message}")),
        }
    }

    /// An answer with the status `expected` is no failure.
    fn call_unless(
        &mut self,
        method: Method,
        url: &str,
        body: Option<&Value>,
        what: &str,
        expected: u16,
    ) -> Result<Reply> {
        let reply = self.send(method, url, body)?;
        if reply.is_success() || reply.status == expected { Ok(reply) } else { Err(self.failure(&reply, what)) }
    }

    fn call(&mut self, method: Method, url: &str, body: Option<&Value>, what: &str) -> Result<Value> {
        Ok(self.call_unless(method, url, body, what, 200)?.body)
    }

    fn namespace_url(&self) -> String {
        format!("{}/{}", self.namespaces, utf8_percent_encode(&self.namespace.replace('.', LEVEL_SEPARATOR), IN_PATH))
    }

    fn table_url(&self, name: &str) -> String {
        format!("{}/tables/{}", self.namespace_url(), utf8_percent_encode(name, IN_PATH))
    }

    fn has_namespace(&mut self) -> Result<bool> {
        Ok(self.call_unless(Method::GET, &self.namespace_url(), None, "show the namespace", 404)?.is_success())
    }

    /// Fails if the name is another table's, or if an engine has committed to the view at `location`.
    fn find(&mut self, name: &str, location: &str) -> Result<Found> {
        let mut reply = self.send(Method::GET, &self.table_url(name), None)?;
        if !reply.is_success() {
            let folder = format!("{}/metadata/", location.split_once("://").unwrap_or_default().1);
            let error = &reply.body["error"];
            let is_missing =
                reply.status == 404 || error["type"].as_str().is_some_and(|kind| kind.contains("NotFound"));
            return match error["message"].as_str().is_some_and(|message| message.contains(&folder)) {
                true if is_missing => Ok(Found::Broken),
                false if reply.status == 404 => Ok(Found::Nothing),
                _ => Err(self.failure(&reply, "show the table")),
            };
        }
        let metadata = reply.body["metadata"].take();
        let found = metadata["location"].as_str().unwrap_or_default();
        if !is_same_location(found, location) {
            return Err(not_ours(&self.namespace, name, found));
        }
        if items(&metadata["snapshots"]).iter().any(|snapshot| snapshot["summary"].get(INSTANT).is_none()) {
            return Err(forked(&self.namespace, name));
        }
        Ok(Found::Table(metadata))
    }

    /// Registers the view, or commits its latest snapshot.
    pub fn sync(&mut self, name: &str, view: &Metadata) -> Result<()> {
        let (ours, url) = (&view.content, self.table_url(name));
        match self.find(name, view.table_location())? {
            Found::Table(theirs) if theirs["table-uuid"] == ours["table-uuid"] => {
                let requirements = json!([
                    {"type": "assert-table-uuid", "uuid": ours["table-uuid"]},
                    {"type": "assert-ref-snapshot-id", "ref": "main", "snapshot-id": current_snapshot(&theirs)["snapshot-id"]},
                ]);
                let commit = json!({"requirements": requirements, "updates": updates(&theirs, ours)});
                return self.call(Method::POST, &url, Some(&commit), "take the snapshot").map(drop);
            }
            Found::Table(_) | Found::Broken => {
                self.call_unless(Method::DELETE, &format!("{url}?purgeRequested=false"), None, "drop the entry", 404)?;
            }
            Found::Nothing if self.has_namespace()? => {}
            Found::Nothing => {
                let namespace = json!({"namespace": self.namespace.split('.').collect::<Vec<_>>()});
                self.call_unless(
                    Method::POST,
                    &self.namespaces.clone(),
                    Some(&namespace),
                    "create the namespace",
                    409,
                )?;
            }
        }
        let table = json!({"name": name, "metadata-location": view.location});
        self.call(Method::POST, &format!("{}/register", self.namespace_url()), Some(&table), "register the table")
            .map(drop)
    }

    /// As [`super::Catalog::check_name`].
    pub fn check_name(&mut self, name: &str, table: &Storage) -> Result<()> {
        self.find(name, &format!("{}/{}", location(table), iceberg::FOLDER)).map(drop)
    }

    /// A table that is only staged is never created.
    pub fn check_grants(&mut self, probe: &str) -> Result<()> {
        if !self.has_namespace()? {
            log::warn!("the catalog has no namespace {}, so a job must have the right to create it", self.namespace);
            return Ok(());
        }
        let schema =
            json!({"type": "struct", "fields": [{"id": 1, "name": "probe", "required": false, "type": "int"}]});
        let table = json!({"name": probe, "schema": schema, "stage-create": true});
        self.call(Method::POST, &format!("{}/tables", self.namespace_url()), Some(&table), "create a table").map(drop)
    }
}
