//! Connections from a URL, and what their failures mean.

use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::time::Duration;

use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{
    BinlogStream, BinlogStreamRequest, ClientIdentity, Conn, DriverError, Error as Failure, IoError, OptsBuilder,
    SslOpts,
};
use percent_encoding::percent_decode_str;
use tokio::runtime::Handle;
use url::{Host, Url};

use crate::base::error::{Error, Result};

const EXAMPLE: &str = "a URL such as mysql://user:password@host:3306/database";
/// Whatever the server's defaults are. The timeouts let a job that is busy writing leave a result unread.
const SESSION: &str = "SET NAMES utf8mb4, character_set_results = binary, time_zone = '+00:00', sql_mode = '', \
    autocommit = 1, sql_select_limit = 18446744073709551615, sql_big_selects = 1, lock_wait_timeout = 20, \
    sql_quote_show_create = 1, net_write_timeout = 86400, wait_timeout = 604800 \
    /*!80000 , max_execution_time = 0 */ /*!80003 , information_schema_stats_expiry = 0 */ \
    /*!80030 , show_gipk_in_create_table_and_information_schema = ON */ \
    /*M! , max_statement_time = 0, idle_transaction_timeout = 0, idle_readonly_transaction_timeout = 0 */";
/// How long a connection may take to close in good order.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(200);
/// The error of a statement that has not got its lock in time.
pub const LOCK_TIMEOUT: u16 = 1205;

/// A connection that closes when it is dropped, and so ends its transaction and its locks.
///
/// The client's own would close on the runtime of whichever thread drops it, which nothing may drive, and would first
/// read the rest of its result.
pub struct MysqlConnection {
    /// `None` once it is given up.
    client: Option<Conn>,
    runtime: Handle,
}

impl MysqlConnection {
    /// Turns it into a reader of the log.
    pub async fn into_log(mut self, request: BinlogStreamRequest<'_>) -> Result<BinlogStream, Failure> {
        self.client.take().ok_or(DriverError::ConnectionClosed)?.get_binlog_stream(request).await
    }
}

impl Deref for MysqlConnection {
    type Target = Conn;

    fn deref(&self) -> &Conn {
        self.client.as_ref().expect("only its last use takes the client")
    }
}

impl DerefMut for MysqlConnection {
    fn deref_mut(&mut self) -> &mut Conn {
        self.client.as_mut().expect("only its last use takes the client")
    }
}

impl Drop for MysqlConnection {
    fn drop(&mut self) {
        if let Some(client) = self.client.take() {
            // Giving up drops the socket.
            self.runtime.spawn(async { tokio::time::timeout(CLOSE_TIMEOUT, client.disconnect()).await });
        }
    }
}

/// A server's host, with the login and the TLS settings of its URL.
#[derive(Clone)]
pub struct MysqlAddress {
    options: OptsBuilder,
    /// Whether a server without TLS will do.
    allows_plain: bool,
    /// For messages.
    pub name: String,
}

impl MysqlAddress {
    /// Reads a `mysql://` or `mariadb://` URL. The files that it names are taken from `base`.
    pub fn parse(url: &str, base: &Path) -> Result<Self, String> {
        let url = Url::parse(url).map_err(|why| {
            format!("this is not {EXAMPLE} ({why}); write `/`, `?` and `#` in a password as %2F, %3F and %23")
        })?;
        let host = match url.host().filter(|_| ["mysql", "mariadb"].contains(&url.scheme())) {
            Some(Host::Ipv6(address)) => address.to_string(),
            Some(host) => host.to_string(),
            None => return Err(format!("this is not {EXAMPLE}")),
        };
        let (tls, allows_plain) = tls(&url, base)?;
        let port = url.port().unwrap_or(3306);
        let options = OptsBuilder::default()
            .ip_or_hostname(&host)
            .tcp_port(port)
            .user(Some(decoded(url.username())))
            .pass(url.password().map(decoded))
            .db_name(database(&url))
            .ssl_opts(tls)
            .prefer_socket(false)
            .tcp_keepalive(Some(Duration::from_secs(30)))
            // An event of the log can be larger than the server's own limit.
            .max_allowed_packet(Some(1 << 30))
            .stmt_cache_size(1)
            .init(vec![SESSION]);
        Ok(Self { options, allows_plain, name: format!("the server at {host}:{port}") })
    }

    /// The runtime that awaits this also closes the connection.
    pub async fn connect(&self) -> Result<MysqlConnection, Failure> {
        let client = match Conn::new(self.options.clone()).await {
            Err(Failure::Driver(DriverError::NoClientSslFlagFromServer)) if self.allows_plain => {
                Conn::new(self.options.clone().ssl_opts(None)).await?
            }
            connected => connected?,
        };
        Ok(MysqlConnection { client: Some(client), runtime: Handle::current() })
    }

    /// A failure as the user's error: `Unavailable` if trying again may help, and else `Refused`.
    pub fn explain(&self, failure: Failure) -> Error {
        let name = &self.name;
        match failure {
            Failure::Server(error) => match error.code {
                // Too many connections, a shutdown, a lock that was not granted, a broken link, a kill.
                1040 | 1053 | 1152..=1161 | 1203 | 1205 | 1213 | 1226 | 1317 | 1927 | 3032 | 3169 | 4031 => {
                    Error::Unavailable(format!("{name}: {}", error.message))
                }
                _ => Error::Refused(format!("{name} refuses: {}", error.message)),
            },
            Failure::Driver(DriverError::NoClientSslFlagFromServer) => {
                Error::Refused(format!("{name} offers no TLS, which the URL asks for"))
            }
            Failure::Io(IoError::Io(error)) if !error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()) => {
                Error::Unavailable(format!("{name} cannot be reached: {error}"))
            }
            Failure::Io(error) => Error::Refused(format!(
                "TLS with {name} failed: {}; check `ssl-mode` and `ssl-ca` in the URL",
                error.to_string().trim_start_matches("Input/output error: ")
            )),
            Failure::Driver(DriverError::ConnectionClosed | DriverError::PacketOutOfOrder) => {
                Error::Unavailable(format!("{name} closed the connection"))
            }
            other => Error::Refused(format!("{name}: {other}")),
        }
    }
}

/// The database that the URL's path names, if it names one.
pub fn database(url: &Url) -> Option<String> {
    Some(decoded(url.path().trim_start_matches('/'))).filter(|name| !name.is_empty())
}

fn decoded(part: &str) -> String {
    percent_decode_str(part).decode_utf8_lossy().into_owned()
}

/// With whether it is only preferred.
fn tls(url: &Url, base: &Path) -> Result<(Option<SslOpts>, bool), String> {
    let (mut mode, mut authority, mut certificate, mut key) = (None, None, None, None);
    for (name, value) in url.query_pairs() {
        let file = || match std::fs::File::open(base.join(&*value)) {
            Ok(_) => Ok(Some(base.join(&*value))),
            Err(why) => Err(format!("cannot read the `{name}` file {value}: {why}")),
        };
        match &*name.replace('_', "-") {
            "ssl-mode" => mode = Some(value.to_uppercase().replace('-', "_")),
            "ssl-ca" => authority = file()?,
            "ssl-cert" => certificate = file()?,
            "ssl-key" => key = file()?,
            _ => return Err("the URL has a parameter other than ssl-mode, ssl-ca, ssl-cert and ssl-key".into()),
        }
    }
    let identity = match (certificate, key) {
        (Some(certificate), Some(key)) => Some(ClientIdentity::new(certificate.into(), key.into())),
        (None, None) => None,
        _ => return Err("the URL needs both `ssl-cert` and `ssl-key`, or neither".into()),
    };
    let options = SslOpts::default().with_client_identity(identity).with_disable_built_in_roots(authority.is_some());
    let options = options.with_root_certs(authority.iter().map(|file| file.clone().into()).collect());
    match (mode.as_deref(), authority) {
        (Some("VERIFY_IDENTITY"), _) => Ok((Some(options), false)),
        (None | Some("VERIFY_CA"), Some(_)) => Ok((Some(options.with_danger_skip_domain_validation(true)), false)),
        (Some("VERIFY_CA"), None) => Err("`ssl-mode=VERIFY_CA` needs `ssl-ca` in the URL".into()),
        (Some("DISABLED" | "PREFERRED" | "REQUIRED"), Some(_)) => {
            Err("`ssl-ca` is only used with an `ssl-mode` of VERIFY_CA or VERIFY_IDENTITY".into())
        }
        (Some("DISABLED"), _) => Ok((None, true)),
        (Some("REQUIRED"), _) => Ok((Some(options.with_danger_accept_invalid_certs(true)), false)),
        (None | Some("PREFERRED"), _) => Ok((Some(options.with_danger_accept_invalid_certs(true)), true)),
        _ => Err("`ssl-mode` is one of DISABLED, PREFERRED, REQUIRED, VERIFY_CA and VERIFY_IDENTITY".into()),
    }
}

/// Unlike the client's own, this does not panic on a row of another form.
pub async fn query<T: FromRow + Send + 'static>(connection: &mut Conn, sql: &str) -> Result<Vec<T>, Failure> {
    let rows: Vec<mysql_async::Row> = connection.query(sql).await?;
    let convert = |row| T::from_row_opt(row).map_err(|_| Failure::Other(format!("unexpected reply to {sql}").into()));
    rows.into_iter().map(convert).collect()
}

/// Whether the server refused for want of a grant.
pub fn is_denied(failure: &Failure) -> bool {
    matches!(failure, Failure::Server(error) if [1044, 1045, 1142, 1143, 1227].contains(&error.code))
}

/// `None` for want of a grant.
pub fn allowed<T>(outcome: Result<T, Failure>) -> Result<Option<T>, Failure> {
    outcome.map(Some).or_else(|failure| if is_denied(&failure) { Ok(None) } else { Err(failure) })
}

/// Whether the database or the table is not there.
pub fn is_missing(failure: &Failure) -> bool {
    matches!(failure, Failure::Server(error) if [1049, 1146].contains(&error.code))
}

/// Whether the statement ran out of time while it waited for a lock, or gave way in a deadlock.
pub fn is_lock_timeout(failure: &Failure) -> bool {
    matches!(failure, Failure::Server(error) if [LOCK_TIMEOUT, 1213, 3024].contains(&error.code))
}

/// An identifier in backticks.
pub fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// A table's name after that of its database, each in backticks.
pub fn quoted_table(schema: &str, table: &str) -> String {
    format!("{}.{}", quoted(schema), quoted(table))
}

/// A string that takes the collation of what it is compared with.
pub fn literal(charset: &str, bytes: &[u8]) -> String {
    format!("_{charset} x'{}'", hex::encode(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_url_is_explained_without_its_password() {
        for (url, reason) in [
            ("postgres://u:secret@h/d", "mysql://"),
            ("mysql://u:secret/x@h/d", "%2F"),
            ("mysql://u:1?secret@h/d", "ssl-mode, ssl-ca"),
            ("mysql://u:secret@h/d?ssl-mode=yes", "VERIFY_IDENTITY"),
            ("mysql://u:secret@h/d?ssl-mode=verify_ca", "needs `ssl-ca`"),
            ("mysql://u:secret@h/d?ssl-ca=/no/such.pem", "/no/such.pem"),
        ] {
            let message = MysqlAddress::parse(url, Path::new(".")).err().unwrap();
            assert!(message.contains(reason) && !message.contains("secret"), "{message}");
        }
    }
}
