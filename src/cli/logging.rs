//! Messages on stderr, as text or as JSON, above the progress panel if there is one.

use std::io::Write;
use std::sync::LazyLock;

use clap::ValueEnum;
use log::kv::{self, Key, VisitSource};
use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;
use serde_json::{Map, Value};

use crate::dataflow::cluster::{Cluster, break_up};
use crate::format::render::{printable, printable_json};
use crate::hudi::base_file::IS_DECODING;
use crate::monitor::journal::JournalEntry;
use crate::pipeline::secrets::{value_without_password, without_passwords};

/// The lines that stand below the messages.
static PANEL: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Each argument of this process that holds a password, and how to show it.
static SECRET_ARGUMENTS: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
    let mut secrets = Vec::new();
    for argument in std::env::args_os() {
        let argument = argument.to_string_lossy();
        let flag_and_value = argument.split_once('=').filter(|_| argument.starts_with("--"));
        let value = flag_and_value.map_or(&*argument, |(_, value)| value);
        secrets.extend(value_without_password(value).map(|hidden| (value.to_owned(), hidden)));
    }
    secrets
});

/// The message without the passwords of URLs, and without those on the command line.
pub fn without_secrets(message: &str) -> String {
    let mut message = message.to_owned();
    for (argument, hidden) in &*SECRET_ARGUMENTS {
        message = message.replace(argument, hidden);
    }
    without_passwords(&message).into_owned()
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

impl Log for LogFormat {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("lakerace")
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let (level, is_trouble) = match record.level() {
            Level::Error => ("error", true),
            Level::Warn => ("warning", true),
            _ => ("info", false),
        };
        let entry = JournalEntry::now(level, without_secrets(&record.args().to_string()));
        let line = match self {
            Self::Json => printable_json(&json_line(&entry, record)).into_owned(),
            Self::Text if is_trouble => format!("{level}: {}", printable(&entry.message)),
            Self::Text => printable(&entry.message).into_owned(),
        };
        if is_trouble {
            entry.keep();
        }
        let panel = PANEL.lock();
        // The panel tells of commits and compactions.
        if is_trouble || panel.is_empty() || record.key_values().get("event".into()).is_none() {
            redraw(panel.len(), [line].iter().chain(&*panel));
        }
    }

    fn flush(&self) {}
}

fn json_line(entry: &JournalEntry, record: &Record) -> String {
    struct Fields(Map<String, Value>);

    impl<'a> VisitSource<'a> for Fields {
        fn visit_pair(&mut self, key: Key<'a>, value: kv::Value<'a>) -> Result<(), kv::Error> {
            let number = value.to_u64().map(Value::from).or_else(|| value.to_f64().map(Value::from));
            self.0.insert(key.to_string(), number.unwrap_or_else(|| without_secrets(&value.to_string()).into()));
            Ok(())
        }
    }
    let own = [("time", &*entry.time), ("level", entry.level), ("message", &entry.message)];
    let mut fields = Fields(own.into_iter().map(|(key, text)| (key.to_owned(), text.into())).collect());
    _ = record.key_values().visit(&mut fields);
    Value::Object(fields.0).to_string()
}

/// Writes `lines` in place of the last `old` ones, in one piece so that nothing flickers.
fn redraw<'a>(old: usize, lines: impl Iterator<Item = &'a String>) {
    let mut text = if old > 0 { format!("\r\x1b[{old}A\x1b[J") } else { String::new() };
    text.extend(lines.flat_map(|line| [line, "\n"]));
    // A closed stderr is no reason to stop writing a table.
    _ = std::io::stderr().write_all(text.as_bytes());
}

/// Each line must fit the terminal's width.
pub fn show_panel(lines: Vec<String>) {
    let panel = &mut *PANEL.lock();
    if *panel != lines {
        redraw(std::mem::replace(panel, lines).len(), panel.iter());
    }
}

/// Sets the process's logger, and a panic hook that ends a job of several processes when a thread panics.
pub fn install(format: LogFormat, quiet: bool) {
    if log::set_logger(Box::leak(Box::new(format))).is_ok() {
        log::set_max_level(if quiet { LevelFilter::Warn } else { LevelFilter::Info });
    }
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        // This is how timely tells of a broken connection. The cluster usually knows more, and says so first.
        if std::thread::current()
            .name()
            .is_some_and(|name| name.starts_with("timely:send") || name.starts_with("timely:recv"))
        {
            std::thread::sleep(std::time::Duration::from_secs(1));
            break_up("a connection to another process has broken");
        }
        if !IS_DECODING.get() {
            report(panic);
            // The other processes would wait for ever.
            if Cluster::get().is_some() {
                break_up("a thread has panicked");
            }
        }
    }));
}
