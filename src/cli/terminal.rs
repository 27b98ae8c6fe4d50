//! Messages on stderr, and signals.

use std::io::Write;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::dataflow::Flag;
use crate::error::{Error, Result};
use crate::hudi::base_file::IS_DECODING;

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("lakerace")
    }

    fn log(&self, record: &Record) {
        let prefix = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        if self.enabled(record.metadata()) {
            // A closed stderr is no reason to stop writing a table.
            let _ = std::io::stderr().write_all(format!("{prefix}{}\n", record.args()).as_bytes());
        }
    }

    fn flush(&self) {}
}

pub fn install(quiet: bool) {
    if log::set_logger(&Stderr).is_ok() {
        log::set_max_level(if quiet { LevelFilter::Warn } else { LevelFilter::Info });
    }
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !IS_DECODING.get() {
            report(panic);
        }
    }));
}

/// A flag that SIGINT and SIGTERM raise. A second signal ends the process at once, which loses nothing either.
pub fn stop_flag() -> Result<Flag> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().map_err(Error::internal)?;
    let listen = |kind| runtime.block_on(async { tokio::signal::unix::signal(kind) }).map_err(Error::internal);
    let mut interrupt = listen(tokio::signal::unix::SignalKind::interrupt())?;
    let mut terminate = listen(tokio::signal::unix::SignalKind::terminate())?;
    let flag = Flag::default();
    let stop = flag.clone();
    std::thread::spawn(move || {
        loop {
            runtime.block_on(async {
                tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            });
            if stop.is_raised() {
                std::process::exit(1);
            }
            stop.raise();
        }
    });
    Ok(flag)
}
