//! SIGINT, SIGTERM and SIGHUP.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::base::error::{Error, Result};
use crate::base::signal::Flag;

/// Signals this close together are one request: `timeout`, for one, signals the process and then its whole group.
const ECHO: Duration = Duration::from_millis(500);

/// A flag that SIGINT and SIGTERM raise. A second signal ends the process at once, which loses nothing either.
pub fn stop_flag() -> Result<Flag> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().map_err(Error::internal)?;
    let listen = |kind| runtime.block_on(async { tokio::signal::unix::signal(kind) }).map_err(Error::internal);
    let mut interrupt = listen(tokio::signal::unix::SignalKind::interrupt())?;
    let mut terminate = listen(tokio::signal::unix::SignalKind::terminate())?;
    let flag = Flag::default();
    let stop = flag.clone();
    std::thread::spawn(move || {
        let mut wait = || {
            runtime.block_on(async {
                tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            })
        };
        // Signals are counted, as another process of a cluster may have raised the flag already.
        wait();
        stop.raise();
        let first = Instant::now();
        wait();
        while first.elapsed() < ECHO {
            wait();
        }
        std::process::exit(1);
    });
    Ok(flag)
}

/// Set at each SIGHUP.
pub fn hangups() -> Result<Arc<AtomicBool>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().map_err(Error::internal)?;
    let listening = runtime.block_on(async { tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup()) });
    let mut hangup = listening.map_err(Error::internal)?;
    let is_requested = Arc::new(AtomicBool::new(false));
    let request = is_requested.clone();
    std::thread::spawn(move || {
        while runtime.block_on(hangup.recv()).is_some() {
            request.store(true, Ordering::Release);
        }
    });
    Ok(is_requested)
}
