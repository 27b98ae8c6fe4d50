//! The server behind `--http`. Every route only reads, and only from memory.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::Serialize;
use serde_json::json;
use tokio::sync::watch;

use super::{Monitor, journal, metrics};
use crate::base::error::{Error, Result};
use crate::status::SIZE_BOUNDS;

const PAGES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("dashboard/style.css")),
    ("/page.js", SCRIPT, include_str!("dashboard/page.js")),
    ("/detail.js", SCRIPT, include_str!("dashboard/detail.js")),
    ("/elements.js", SCRIPT, include_str!("dashboard/elements.js")),
    ("/graph.js", SCRIPT, include_str!("dashboard/graph.js")),
    ("/header.js", SCRIPT, include_str!("dashboard/header.js")),
    ("/lineage.js", SCRIPT, include_str!("dashboard/lineage.js")),
    ("/states.js", SCRIPT, include_str!("dashboard/states.js")),
    ("/text.js", SCRIPT, include_str!("dashboard/text.js")),
];
const SCRIPT: &str = "text/javascript; charset=utf-8";
const HEADERS: [(header::HeaderName, &str); 3] = [
    (header::CONTENT_SECURITY_POLICY, "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

/// How often the page gets a report.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
/// The page asks again within this time of an answer.
const NEXT_REQUEST: Duration = Duration::from_millis(200);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// How the job has ended.
#[derive(Clone, Serialize)]
struct End {
    error: Option<String>,
}

/// What the routes share.
struct Served {
    monitor: Arc<Monitor>,
    end: watch::Sender<Option<End>>,
    has_had_page: AtomicBool,
}

/// The server, on a thread of its own.
pub struct Server {
    pub address: SocketAddr,
    served: Arc<Served>,
    /// Its sender is dropped when the last answer has left.
    closed: mpsc::Receiver<()>,
}

impl Server {
    /// `address` is `host:port`, or a port on loopback.
    pub fn start(address: &str, monitor: Arc<Monitor>) -> Result<Self> {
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
        Self::spawn(listener, monitor).map_err(Error::internal)
    }

    fn spawn(listener: TcpListener, monitor: Arc<Monitor>) -> std::io::Result<Self> {
        let address = listener.local_addr()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
        let served = Arc::new(Served { monitor, end: watch::Sender::new(None), has_had_page: false.into() });
        let serving = axum::serve(listener, routes(served.clone(), address.ip().is_loopback()));
        let serving = serving.with_graceful_shutdown(sample_until_end(served.clone()));
        let (open, closed) = mpsc::channel();
        std::thread::Builder::new().name("http".into()).spawn(move || {
            _ = runtime.block_on(serving.into_future());
            drop(open);
        })?;
        Ok(Self { address, served, closed })
    }

    /// Tells the pages that are open how the job has ended.
    pub fn close(self, error: Option<String>) {
        self.served.end.send_replace(Some(End { error }));
        if self.served.has_had_page.load(Ordering::Relaxed) {
            _ = self.closed.recv_timeout(CLOSE_TIMEOUT);
        }
    }
}

impl Served {
    async fn ends_within(&self, span: Duration) -> bool {
        tokio::time::timeout(span, self.end.subscribe().wait_for(Option::is_some)).await.is_ok()
    }
}

async fn sample_until_end(served: Arc<Served>) {
    while !served.ends_within(SAMPLE_INTERVAL).await {
        served.monitor.sample();
    }
    tokio::time::sleep(NEXT_REQUEST).await;
}

fn routes(served: Arc<Served>, is_private: bool) -> Router {
    let page = |router: Router<_>, (path, kind, text): (&str, &'static str, &'static str)| {
        router.route(path, get(async move || ([(header::CONTENT_TYPE, kind)], text)))
    };
    (PAGES.into_iter().fold(Router::new(), page))
        .route("/health", get(async |State(served): State<Arc<Served>>| verdict(served.monitor.ailments())))
        .route("/ready", get(async |State(served): State<Arc<Served>>| verdict(served.monitor.hindrances())))
        .route("/metrics", get(scrape))
        .route("/dashboard/job", get(job))
        .route("/dashboard/next", get(next_report))
        .route("/dashboard/timeline/{table}", get(timeline))
        .layer(from_fn_with_state(is_private, guard))
        .with_state(served)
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

async fn scrape(State(served): State<Arc<Served>>) -> Response {
    match metrics::encode(&served.monitor.report()) {
        Ok(text) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

async fn job(State(served): State<Arc<Served>>) -> Response {
    let answer = json!({
        "job": served.monitor.report(),
        "end": *served.end.borrow(),
        "has_begun": served.monitor.has_begun(),
        "is_standing_by": served.monitor.is_standing_by(),
        "elsewhere": Monitor::ailments_elsewhere(),
        "journal": journal::entries(),
        "size_bounds": SIZE_BOUNDS,
    });
    Json(answer).into_response()
}

/// A page always has such a request under way, so it learns how the job has ended.
async fn next_report(served: State<Arc<Served>>) -> Response {
    served.has_had_page.store(true, Ordering::Relaxed);
    served.ends_within(REPORT_INTERVAL).await;
    job(served).await
}

async fn timeline(State(served): State<Arc<Served>>, Path(table): Path<String>) -> Response {
    let unknown = (StatusCode::NOT_FOUND, "the job has no such table\n");
    served.monitor.timeline(&table).map(Json).ok_or(unknown).into_response()
}
