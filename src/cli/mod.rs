//! The command line. Data goes to stdout and all else to stderr.

mod arguments;
mod cluster;
mod erase;
mod graph;
mod init;
mod inspect;
mod logging;
mod output;
mod progress;
mod read;
mod rebuild;
mod replay;
mod run;
mod signals;
mod table;
mod verify;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use self::arguments::{Arguments, Command};
use self::logging::LogFormat;
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::format::render::printable;
use crate::hudi::progress::Retention;
use crate::hudi::table::Table;
use crate::hudi::time::{InstantTime, PointInTime};
use crate::pipeline::{self, Environment};
use crate::runtime::upkeep::{self, UpkeepRequest};
use crate::sql::Warehouse;
use crate::storage::Stores;

/// Runs the command that the process's arguments name, and returns its exit status: 0 for done, 1 for
/// failed, and 2 for bad usage or a bad pipeline file.
pub fn main() -> ExitCode {
    let Arguments { command, quiet, log_format } = Arguments::try_parse().unwrap_or_else(|error| exit_with(&error));
    logging::install(log_format, quiet);
    // Each run of state is an open file, and the usual soft limit is 1,024.
    _ = rlimit::increase_nofile_limit(u64::MAX);
    match execute(command, !quiet && log_format == LogFormat::Text && progress::is_possible()) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read our output has all they wanted, as `head` does.
        Err(Error::Storage { source, .. }) if source.kind() == std::io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            log::error!("{error}");
            ExitCode::from(error.exit_status())
        }
    }
}

/// Clap repeats the argument that it refuses.
fn exit_with(error: &clap::Error) -> ! {
    let text = error.to_string();
    let safe = printable(&logging::without_secrets(&text)).into_owned();
    if !error.use_stderr() || safe == text {
        error.exit();
    }
    _ = std::io::stderr().write_all(safe.as_bytes());
    std::process::exit(error.exit_code())
}

fn execute(command: Command, shows_progress: bool) -> Result<()> {
    let instant = |table: &Table, time: Option<PointInTime>| {
        time.map_or(InstantTime::MAX, |time| time.in_zone(table.config.zone))
    };
    let ask = |table: &str, request: &dyn Fn(&Table) -> UpkeepRequest| {
        let table = open_table(table)?;
        upkeep::request(&table, request(&table), &Clock::system()).map(|done| log::info!("{done}"))
    };
    match command {
        Command::Init(arguments) => init::init(arguments),
        Command::Run(arguments) => run::run(arguments, shows_progress),
        Command::Graph { pipeline, connect } => {
            let plan = run::load(&pipeline, None, &Environment { connects: connect, ..Environment::default() })?;
            print(graph::mermaid(&plan).as_bytes())
        }
        Command::Schema => print(format!("{:#}\n", pipeline::json_schema()).as_bytes()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "lakerace", &mut script);
            print(&script)
        }
        Command::Validate { pipeline, connect } => run::validate(&pipeline, connect),
        Command::Rebuild { pipeline, table } => rebuild::rebuild(&pipeline, &table),
        Command::Verify { pipeline, table, repair } => verify::verify(&pipeline, table.as_deref(), repair),
        Command::Replay { pipeline, source } => replay::replay(&pipeline, source.as_deref()),
        Command::Erase { pipeline, table, r#where } => erase::erase(&pipeline, &table, &r#where),
        Command::Read(arguments) => read::read(arguments),
        Command::Sql { query, warehouse, as_of, meta, memory, output } => {
            let warehouse = Warehouse::open(Stores::for_command(&warehouse)?, as_of, meta)?;
            let (schema, rows) = warehouse.query(&query, memory.0.try_into().unwrap_or(usize::MAX))?;
            output.print(&schema, rows)
        }
        Command::Timeline { table, archived, output } => {
            output.print_all(inspect::timeline(&open_table(&table)?, archived)?)
        }
        Command::Files { table, all, output } => output.print_all(inspect::files(open_table(&table)?, all)?),
        Command::Compact { table, plan_only } => ask(&table, &|_| UpkeepRequest::Compact { plan_only }),
        Command::Cluster(arguments) => cluster::cluster(arguments),
        Command::Clean { table, retain_commits, retain } => ask(&table, &|_| UpkeepRequest::Clean {
            retention: Retention::of(retain_commits.map(usize::from), retain.map(|span| span.0)),
        }),
        Command::Savepoint { table, instant: at, delete: false } => {
            ask(&table, &|table| UpkeepRequest::Savepoint { at: instant(table, at) })
        }
        Command::Savepoint { table, instant: at, delete: true } => {
            ask(&table, &|table| UpkeepRequest::DeleteSavepoint { at: instant(table, at) })
        }
        Command::Delete { table, r#where, partition, soft, purge, force } => ask(&table, &|_| match r#where.clone() {
            Some(condition) => UpkeepRequest::Delete { condition, purge, force, soft },
            None => UpkeepRequest::DeletePartitions { paths: partition.clone(), purge, force },
        }),
        Command::Restore { table, to } => {
            let table = open_table(&table)?;
            upkeep::restore(&table, instant(&table, Some(to)), &Clock::system()).map(|done| log::info!("{done}"))
        }
    }
}

/// For what is not rows. Control characters are spelled out.
fn print(text: &[u8]) -> Result<()> {
    let text = String::from_utf8_lossy(text);
    std::io::stdout().write_all(printable(&text).as_bytes()).map_err(|error| Error::storage("write", "stdout", error))
}

fn open_table(location: &str) -> Result<Table> {
    Table::open(&Stores::for_command(location)?)
}
