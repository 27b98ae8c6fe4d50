//! Requests to a catalog that speaks JSON over HTTP.

use std::time::Duration;

use reqwest::{Client, RequestBuilder};
use serde_json::Value;

use crate::base::error::{Error, Result};
use crate::storage::block_on;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// What a server has answered.
pub struct Reply {
    pub status: u16,
    /// Null unless it is JSON.
    pub body: Value,
}

impl Reply {
    /// Whether the request was carried out.
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }
}

/// Those of a list in an answer. Empty if it is missing.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The innermost one, as the others say only that a request has failed.
fn cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}

/// A client for these URLs, which follows no redirect. It needs the system's root certificates only for `https`.
pub fn client<'a>(mut urls: impl Iterator<Item = &'a String>) -> Result<Client> {
    // The dependencies bring two providers, and rustls will not choose between them.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let builder = Client::builder().timeout(REQUEST_TIMEOUT).connect_timeout(CONNECT_TIMEOUT);
    let builder = if urls.any(|url| url.starts_with("https:")) { builder } else { builder.tls_certs_only([]) };
    let no_roots = |error| Error::Usage(format!("{}; install `ca-certificates`", cause(&error)));
    builder.redirect(reqwest::redirect::Policy::none()).build().map_err(no_roots)
}

/// Fails only if there is no answer. `server` is what the error calls it.
pub fn send(server: &str, request: RequestBuilder) -> Result<Reply> {
    let exchange = async move {
        let reply = request.send().await?;
        let status = reply.status().as_u16();
        Ok(Reply { status, body: serde_json::from_slice(&reply.bytes().await?).unwrap_or_default() })
    };
    let reply = block_on(exchange).map_err(Error::internal)?;
    reply.map_err(|error: reqwest::Error| Error::Unavailable(format!("{server} does not answer: {}", cause(&error))))
}
