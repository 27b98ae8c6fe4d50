//! A server's address, and the two kinds of connection to it: for queries, and for replication.

use std::ops::Deref;
use std::path::Path;

use percent_encoding::percent_decode_str;
use pgwire_replication::tls::rustls::maybe_upgrade_to_tls;
use pgwire_replication::{PgWireError, ReplicationConfig, SslMode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::AbortHandle;
use tokio_postgres::{Client, NoTls};

use crate::error::{Error, Result};

/// Fixes how values are written and how names resolve, and lifts the limits that a long load would meet.
const SESSION: [&str; 12] = [
    "DateStyle=ISO",
    "TimeZone=UTC",
    "IntervalStyle=iso_8601",
    "extra_float_digits=3",
    "bytea_output=hex",
    "lc_monetary=C",
    "search_path=pg_catalog",
    "row_security=off",
    "jit=off",
    "statement_timeout=0",
    "lock_timeout=0",
    "idle_in_transaction_session_timeout=0",
];
/// Limits that not every supported version has.
const LATER_LIMITS: &str = "SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN ('transaction_timeout', 'idle_session_timeout')";
const PARAMETERS: &str =
    "sslmode, sslrootcert, sslcert, sslkey, host, port, user, password, dbname and application_name";
/// The classes and codes of SQLSTATE that trying again may mend: connections, resources, shutdowns and locks.
const PASSING: [&str; 6] = ["08", "40", "53", "57", "55006", "55P03"];

#[derive(Clone)]
pub struct Address(pub ReplicationConfig);

impl Address {
    /// No message repeats the URL, which may hold a password.
    pub fn parse(text: &str, base: &Path) -> Result<Self, String> {
        let url = url::Url::parse(text).ok().filter(|url| matches!(url.scheme(), "postgres" | "postgresql")).ok_or(
            "this is no URL such as postgres://user:password@host:5432/database; percent-encode any of `@/:#?%` in \
             the password",
        )?;
        let decoded = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let host = decoded(url.host_str().unwrap_or("localhost").trim_matches(['[', ']']));
        let (user, password) = (decoded(url.username()), decoded(url.password().unwrap_or_default()));
        let mut config =
            ReplicationConfig::new(host, user, password, decoded(url.path().trim_start_matches('/')), "", "")
                .with_port(url.port().unwrap_or(5432))
                .with_application_name("lakerace")
                .with_options(SESSION.map(|setting| format!("-c {setting}")).join(" "));
        config.tls.mode = SslMode::Prefer;
        for pair in url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) =
                pair.split_once('=').map_or((pair, String::new()), |(name, value)| (name, decoded(value)));
            match name {
                "sslmode" => config.tls.mode = ssl_mode(&value)?,
                "sslrootcert" => config.tls.ca_pem_path = (value != "system").then(|| base.join(value)),
                "sslcert" => config.tls.client_cert_pem_path = Some(base.join(value)),
                "sslkey" => config.tls.client_key_pem_path = Some(base.join(value)),
                "host" => config.host = value,
                "port" => config.port = value.parse().or(Err("the URL's port is no number"))?,
                "user" => config.user = value,
                "password" => config.password = value,
                "dbname" => config.database = value,
                "application_name" => config.application_name = Some(value),
                _ => return Err(format!("the URL has a parameter other than {PARAMETERS}")),
            }
        }
        // Otherwise a certificate is not checked against an IP address.
        config.tls.sni_hostname = Some(config.host.clone());
        // As libpq does.
        if config.tls.mode == SslMode::Require && config.tls.ca_pem_path.is_some() {
            config.tls.mode = SslMode::VerifyCa;
        }
        if config.is_unix_socket() {
            config.tls.mode = SslMode::Disable;
        }
        if config.user.is_empty() {
            return Err("the URL names no user, as postgres://user:password@host/database does".into());
        }
        if config.database.is_empty() {
            config.database = config.user.clone();
        }
        Ok(Self(config))
    }

    pub fn name(&self) -> String {
        format!("Postgres at {}:{}", self.0.host, self.0.port)
    }

    pub async fn connect(&self) -> Result<Session> {
        let unreachable = |error: std::io::Error| self.wire_error(error.into());
        if self.0.is_unix_socket() {
            return self.log_in(UnixStream::connect(self.0.unix_socket_path()).await.map_err(unreachable)?).await;
        }
        let socket = TcpStream::connect((&*self.0.host, self.0.port)).await.map_err(unreachable)?;
        socket.set_nodelay(true).map_err(unreachable)?;
        let socket =
            maybe_upgrade_to_tls(socket, &self.0.tls, &self.0.host).await.map_err(|error| self.wire_error(error))?;
        self.log_in(socket).await
    }

    async fn log_in(&self, socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<Session> {
        let (own, mut config) = (&self.0, tokio_postgres::Config::new());
        config.user(&own.user).password(&own.password).dbname(&own.database);
        config.options(own.options.clone().unwrap_or_default());
        config.application_name(own.application_name.clone().unwrap_or_default());
        let (client, connection) = config.connect_raw(socket, NoTls).await.map_err(|error| self.error(error))?;
        let session = Session { client, task: tokio::spawn(connection).abort_handle() };
        session.batch_execute(LATER_LIMITS).await.map_err(|error| self.error(error))?;
        Ok(session)
    }

    pub fn error(&self, error: tokio_postgres::Error) -> Error {
        match (error.as_db_error(), std::error::Error::source(&error)) {
            (Some(said), _) => self.refusal(said.code().code(), said.message()),
            (None, Some(cause)) if !cause.is::<std::io::Error>() => self.refusal("", &format!("{error}: {cause}")),
            (None, cause) => self.refusal("08", &cause.map_or_else(|| error.to_string(), ToString::to_string)),
        }
    }

    pub fn wire_error(&self, error: PgWireError) -> Error {
        match error {
            PgWireError::Server(said) => {
                self.refusal(said.rsplit_once("SQLSTATE ").map_or("", |(_, code)| code), &said)
            }
            // A handshake also fails when the server is going down.
            PgWireError::Tls(why) => {
                self.refusal("08", &format!("{why}; check `sslmode` and `sslrootcert` in the URL"))
            }
            PgWireError::Auth(_) | PgWireError::MessageTooLarge { .. } => self.refusal("", &error.to_string()),
            PgWireError::Io(cause) => self.refusal("08", &cause.to_string()),
            _ => self.refusal("08", &error.to_string()),
        }
    }

    fn refusal(&self, code: &str, what: &str) -> Error {
        let text = format!("{}: {what}", self.name());
        match code {
            _ if PASSING.iter().any(|passing| code.starts_with(passing)) => Error::Unavailable(text),
            // A table or a column has gone since the catalog was read.
            "42P01" | "42703" => Error::Changed(text),
            _ => Error::Refused(text),
        }
    }
}

fn ssl_mode(name: &str) -> Result<SslMode, &'static str> {
    Ok(match name {
        "disable" => SslMode::Disable,
        "prefer" => SslMode::Prefer,
        "require" => SslMode::Require,
        "verify-ca" => SslMode::VerifyCa,
        "verify-full" => SslMode::VerifyFull,
        _ => return Err("the URL's sslmode is none of disable, prefer, require, verify-ca and verify-full"),
    })
}

/// A connection for queries. Dropping it ends whatever it is doing.
pub struct Session {
    client: Client,
    task: AbortHandle,
}

impl Deref for Session {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// A name as SQL must spell it.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
