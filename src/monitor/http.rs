//! The server behind `--http`. Every route only reads, and only from memory.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;

use super::{Monitor, journal, metrics};
use crate::base::error::{Error, Result};
use crate::status::SIZE_BOUNDS;

const PAGES: [(&str, &str, &str); 5] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("dashboard/style.css")),
    ("/page.js", SCRIPT, include_str!("dashboard/page.js")),
    ("/graph.js", SCRIPT, include_str!("dashboard/graph.js")),
    ("/text.js", SCRIPT, include_str!("dashboard/text.js")),
];
const SCRIPT: &str = "text/javascript; charset=utf-8";
const HEADERS: [(header::HeaderName, &str); 3] = [
    (header::CONTENT_SECURITY_POLICY, "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

/// Serves until the process ends, and returns where. `address` is `host:port`, or a port on loopback.
pub fn serve(address: &str, monitor: Arc<Monitor>) -> Result<SocketAddr> {
    let bound = match address.trim_start_matches(':').parse::<u16>() {
        Ok(port) => TcpListener::bind((Ipv4Addr::LOCALHOST, port)),
        Err(_) => TcpListener::bind(address),
    };
    let listener = bound.map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidInput => {
            Error::Usage(format!("--http takes a port, or an address such as 0.0.0.0:8080, not {address:?}"))
        }
        _ => Error::Refused(format!("--http: cannot listen at {address}: {error}; choose another address or port")),
    })?;
    let start = || -> std::io::Result<_> {
        let (at, runtime) =
            (listener.local_addr()?, tokio::runtime::Builder::new_current_thread().enable_all().build()?);
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        let serving = axum::serve(listener, routes(monitor, at.ip().is_loopback()));
        std::thread::Builder::new().name("http".into()).spawn(move || runtime.block_on(serving.into_future()))?;
        Ok(at)
    };
    start().map_err(Error::internal)
}

fn routes(monitor: Arc<Monitor>, is_private: bool) -> Router {
    let page = |router: Router<_>, (path, kind, text): (&str, &'static str, &'static str)| {
        router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)))
    };
    (PAGES.into_iter().fold(Router::new(), page))
        .route("/health", get(async |State(monitor): State<Arc<Monitor>>| verdict(monitor.ailments())))
        .route("/ready", get(async |State(monitor): State<Arc<Monitor>>| verdict(monitor.hindrances())))
        .route("/metrics", get(scrape))
        .route("/dashboard/job", get(job))
        .route("/dashboard/timeline/{table}", get(timeline))
        .layer(from_fn_with_state(is_private, guard))
        .with_state(monitor)
}

/// A web page can make its own host name stand for loopback, and would then read what errors quote of rows.
async fn guard(State(is_private): State<bool>, request: Request, next: Next) -> Response {
    let host = request.headers().get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_local = |host: &str| host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if is_private && !host.is_none_or(|host| is_local(host.host())) {
        let advice = "on loopback, this server answers only to `localhost` and to IP addresses\n";
        return (StatusCode::MISDIRECTED_REQUEST, advice).into_response();
    }
    (HEADERS, next.run(request).await).into_response()
}

fn verdict(objections: Vec<String>) -> (StatusCode, String) {
    match objections.is_empty() {
        true => (StatusCode::OK, "ok\n".into()),
        false => (StatusCode::SERVICE_UNAVAILABLE, objections.join("\n") + "\n"),
    }
}

async fn scrape(State(monitor): State<Arc<Monitor>>) -> Response {
    match metrics::encode(&monitor.report()) {
        Ok(text) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn job(State(monitor): State<Arc<Monitor>>) -> Response {
    Json(json!({"job": monitor.report(), "journal": journal::entries(), "size_bounds": SIZE_BOUNDS})).into_response()
}

async fn timeline(State(monitor): State<Arc<Monitor>>, Path(table): Path<String>) -> Response {
    monitor.timeline(&table).map(Json).ok_or((StatusCode::NOT_FOUND, "the job has no such table\n")).into_response()
}
