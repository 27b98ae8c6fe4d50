//! Runs the asynchronous clients of servers for sources, which block.

use std::pin::pin;
use std::sync::OnceLock;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};

use crate::base::error::{Error, Result};
use crate::base::signal::Flag;

/// How long a job that was told to stop still waits for a server.
const GRACE: Duration = Duration::from_secs(2);
/// How long a server may take over a question that needs no lock and no scan.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

const NAP: Duration = Duration::from_millis(1);

type Lazy = OnceLock<std::io::Result<Runtime>>;

fn started(runtime: &'static Lazy, configure: fn(&mut Builder) -> &mut Builder) -> Result<&'static Handle> {
    let runtime = runtime.get_or_init(|| {
        // The dependencies bring two providers, and rustls will not choose between them.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        configure(&mut Builder::new_multi_thread()).enable_all().build()
    });
    runtime.as_ref().map(Runtime::handle).map_err(Error::internal)
}

/// A source's handle on the runtime of the asynchronous clients.
#[derive(Clone)]
pub struct Network {
    stop: Flag,
}

impl Network {
    /// Its waits end when `stop` is raised.
    pub fn new(stop: Flag) -> Self {
        Self { stop }
    }

    /// For tasks that run beside the caller. Its threads start with the first use.
    pub fn runtime(&self) -> Result<&'static Handle> {
        static RUNTIME: Lazy = OnceLock::new();
        started(&RUNTIME, |builder| builder.worker_threads(2).thread_name("network"))
    }

    /// For connections that bring a log. A server sends each change by itself, and waking for each costs both
    /// sides more than the change does. So this runtime naps when it has read everything, and then reads many.
    pub fn log_runtime(&self) -> Result<&'static Handle> {
        static RUNTIME: Lazy = OnceLock::new();
        started(&RUNTIME, |builder| {
            builder.worker_threads(1).thread_name("log").on_thread_park(|| std::thread::sleep(NAP))
        })
    }

    /// Waits as long as it takes, unless the job is told to stop.
    pub fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.runtime()?.block_on(async {
            let mut work = pin!(work);
            loop {
                match tokio::time::timeout(GRACE, &mut work).await {
                    Ok(result) => return result,
                    Err(_) if self.stop.is_raised() => return Err(Error::stopped()),
                    Err(_) => {}
                }
            }
        })
    }

    /// Sleeps, unless the job is told to stop.
    pub fn pause(&self, time: Duration) -> Result<()> {
        if self.stop.is_raised() {
            return Err(Error::stopped());
        }
        std::thread::sleep(time);
        Ok(())
    }

    /// Waits for an answer that should come soon.
    pub fn ask<T>(&self, server: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let silent = |_| Error::Unavailable(format!("{server} has not answered in {} s", REQUEST_TIMEOUT.as_secs()));
        self.wait(async { tokio::time::timeout(REQUEST_TIMEOUT, work).await.map_err(silent)? })
    }
}
