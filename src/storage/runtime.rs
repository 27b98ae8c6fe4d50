//! The runtime on which requests to stores and catalogs run, while their callers block.

use std::io;
use std::sync::{Arc, LazyLock};

use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

/// How many leases in one store are renewed at once, each on a thread.
pub const RENEWALS: usize = 16;

/// Of its own, so that any thread may wait for a request, another runtime's too.
static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8));
    tokio::runtime::Builder::new_multi_thread().worker_threads(threads).thread_name("storage").enable_all().build()
});

/// Its threads start with the first use.
pub fn runtime() -> io::Result<&'static Runtime> {
    RUNTIME.as_ref().map_err(|error| io::Error::other(error.to_string()))
}

/// Runs a request, and waits for its end. It fails only if there is no runtime, or the request panics.
pub fn block_on<T: Send + 'static>(request: impl Future<Output = T> + Send + 'static) -> io::Result<T> {
    Pending(runtime()?.spawn(async { Ok(request.await) })).wait()
}

/// A request on its way.
pub struct Pending<T>(pub JoinHandle<io::Result<T>>);

impl<T> Pending<T> {
    /// Blocks the thread until the request has ended.
    pub fn wait(self) -> io::Result<T> {
        // Not an executor of `futures`, which refuses to run within another of its kind.
        struct Unpark(std::thread::Thread);
        impl std::task::Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }
        let (waker, mut task) =
            (Arc::new(Unpark(std::thread::current())).into(), std::pin::pin!(tokio::task::unconstrained(self.0)));
        loop {
            match task.as_mut().poll(&mut std::task::Context::from_waker(&waker)) {
                std::task::Poll::Ready(done) => return done?,
                std::task::Poll::Pending => std::thread::park(),
            }
        }
    }
}
