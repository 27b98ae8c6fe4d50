//! Commands and flags. These comments are the text of `--help`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use super::logging::LogFormat;
use super::output::OutputArguments;
use crate::hudi::follow::StartOffset;
use crate::hudi::time::PointInTime;
use crate::pipeline::{Size, Span};

/// Streams databases, Kafka and files into Apache Hudi tables, exactly once.
#[derive(Parser)]
#[command(version, after_help = "A TIME is an instant (20260131120000000) or an ISO time (2026-01-31T12:00:00Z).")]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print only warnings and errors on stderr
    #[arg(long, short, global = true, display_order = 100)]
    pub quiet: bool,
    /// How messages on stderr are written
    #[arg(long, global = true, display_order = 100, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

fn examples(commands: &[&str]) -> String {
    let lines: String = commands.iter().map(|command| format!("\n  lakerace {command}")).collect();
    format!("{}:{lines}", if commands.len() > 1 { "Examples" } else { "Example" })
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a starter pipeline for a sample of your data, a topic or a database
    #[command(after_help = examples(&["init orders.csv -o orders.yaml", "init kafka://localhost:9092/clicks -o clicks.yaml", r#"init "$DATABASE_URL" -o shop.yaml"#]))]
    Init(InitArguments),
    /// Run a pipeline until SIGINT or SIGTERM, which commit what was read
    #[command(after_help = examples(&["run shop.yaml --once", "run shop.yaml --http 8080 --set checkpoint.interval=1s"]))]
    Run(RunArguments),
    /// Check a pipeline file without writing anything
    #[command(after_help = examples(&["validate shop.yaml --connect"]))]
    Validate {
        #[command(flatten)]
        pipeline: PipelineArguments,
        /// Also check servers, their settings and grants, and that existing tables fit
        #[arg(long)]
        connect: bool,
    },
    /// Print a pipeline's sources, tables and stages as a Mermaid flowchart
    #[command(after_help = examples(&["graph shop.yaml"]))]
    Graph {
        #[command(flatten)]
        pipeline: PipelineArguments,
        /// Ask servers for their tables, in place of showing a pattern such as ods_{table}
        #[arg(long)]
        connect: bool,
    },
    /// Compare tables with their database or their query; exits 1 if any differs
    #[command(after_help = examples(&["verify shop.yaml --table dws_sales"]))]
    Verify {
        #[command(flatten)]
        pipeline: PipelineArguments,
        /// Only this table
        #[arg(long, value_name = "NAME")]
        table: Option<String>,
        /// Repair each table that differs, or whose changes the server no longer has
        #[arg(long)]
        repair: bool,
    },
    /// Build a table anew under the pipeline's key, partitioning, type or index; readers see the old one meanwhile
    #[command(after_help = examples(&["rebuild shop.yaml --table ods_orders"]))]
    Rebuild {
        #[command(flatten)]
        pipeline: PipelineArguments,
        /// A table whose entry has changed; give it once for each
        #[arg(long, value_name = "NAME", required = true)]
        table: Vec<String>,
    },
    /// Try the records of the dead-letter tables again, without undoing a later change
    #[command(after_help = examples(&["replay pipelines/csv-export.yaml"]))]
    Replay {
        #[command(flatten)]
        pipeline: PipelineArguments,
        /// Only the records of this source
        #[arg(long, value_name = "NAME")]
        source: Option<String>,
    },
    /// Remove rows, and all that was made of them, from every file of a pipeline; exits 1 if copies may remain
    #[command(after_help = examples(&[r#"erase shop.yaml --table ods_customers --where "id = 42""#]))]
    Erase {
        #[command(flatten)]
        pipeline: PipelineArguments,
        /// The table that a source feeds with the rows
        #[arg(long, value_name = "NAME")]
        table: String,
        /// A SQL condition
        #[arg(long, value_name = "EXPR")]
        r#where: String,
    },
    /// Print a table's rows, or its changes
    #[command(after_help = examples(&[r#"read lake/ods_orders --where "amount > 400" --limit 10"#, "read lake/ods_orders --since earliest --format jsonl"]))]
    Read(ReadArguments),
    /// Query the tables of a warehouse by name; as_of('orders', 'TIME') is a table in the past
    #[command(after_help = examples(&[r#"sql --warehouse lake "SELECT region, sum(amount) FROM ods_orders GROUP BY region""#]))]
    Sql {
        /// A SELECT, in DataFusion's dialect
        query: String,
        /// The folder or URL that holds the tables
        #[arg(long, value_name = "DIR")]
        warehouse: String,
        /// Query every table as of this time
        #[arg(long, value_name = "TIME")]
        as_of: Option<PointInTime>,
        /// Give tables Hudi's meta columns
        #[arg(long)]
        meta: bool,
        /// Joins, sorts and aggregates spill to temporary files beyond this
        #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = |text: &str| Size::try_from(text.to_owned()))]
        memory: Size,
        #[command(flatten)]
        output: OutputArguments,
    },
    /// List a table's instants
    #[command(after_help = examples(&["timeline lake/ods_orders --archived"]))]
    Timeline {
        /// The table's folder or URL
        table: String,
        /// Include those that are archived
        #[arg(long)]
        archived: bool,
        #[command(flatten)]
        output: OutputArguments,
    },
    /// List a table's latest file slices
    #[command(after_help = examples(&["files lake/ods_orders --format csv"]))]
    Files {
        /// The table's folder or URL
        table: String,
        /// Include the older slices that are not cleaned yet
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        output: OutputArguments,
    },
    /// Merge every log into a new base file
    #[command(after_help = examples(&["compact lake/ods_orders"]))]
    Compact {
        /// The table's folder or URL
        table: String,
        /// Only put the plan on the timeline, for a job or a later `compact` to carry out
        #[arg(long)]
        plan_only: bool,
    },
    /// Sort the new data of each partition into file groups that queries can skip; by default, as the pipeline would
    #[command(after_help = examples(&["cluster lake/ods_orders --sort-by customer_id,amount --layout z_order"]))]
    Cluster(ClusterArguments),
    /// Delete the files that the retained history does not need; by default, as the pipeline would
    #[command(after_help = examples(&["clean lake/ods_orders --retain 6h"]))]
    Clean {
        /// The table's folder or URL
        table: String,
        /// Keep this many commits
        #[arg(long, value_name = "N")]
        retain_commits: Option<NonZeroUsize>,
        /// Keep the commits of this long, such as 6h
        #[arg(long, value_name = "DURATION")]
        retain: Option<Span>,
    },
    /// Keep a commit's files from the cleaner, so that the table can be restored to it
    #[command(after_help = examples(&["savepoint lake/ods_orders"]))]
    Savepoint {
        /// The table's folder or URL
        table: String,
        /// The last commit up to this time, instead of the latest
        #[arg(long, value_name = "TIME")]
        instant: Option<PointInTime>,
        /// Delete the savepoint instead
        #[arg(long, requires = "instant")]
        delete: bool,
    },
    /// Undo every commit after a savepoint
    #[command(after_help = examples(&["restore lake/ods_orders --to 20260131120000000"]))]
    Restore {
        /// The table's folder or URL
        table: String,
        /// The savepoint's time
        #[arg(long, value_name = "TIME")]
        to: PointInTime,
    },
    /// Delete the rows that match a condition, or whole partitions
    #[command(after_help = examples(&[r#"delete lake/ods_customers --where "id = 42" --purge"#, "delete lake/ods_orders --partition region=emea"]))]
    Delete {
        /// The table's folder or URL
        table: String,
        /// A SQL condition
        #[arg(long, value_name = "EXPR", required_unless_present = "partition")]
        r#where: Option<String>,
        /// The path of a partition, or of a folder above some; give it once for each
        #[arg(long, value_name = "PATH", conflicts_with_all = ["where", "soft"])]
        partition: Vec<String>,
        /// Keep the rows, and mark them as the table's `deletes` says
        #[arg(long)]
        soft: bool,
        /// Also delete every older file version, which ends time travel to before now
        #[arg(long)]
        purge: bool,
        /// Purge even if a streaming reader has not caught up
        #[arg(long, requires = "purge")]
        force: bool,
    },
    /// Print the JSON Schema of pipeline files, for an editor to complete and check them
    #[command(after_help = examples(&["schema > pipeline.schema.json"]))]
    Schema,
    /// Print the script that completes commands and flags in a shell
    #[command(after_help = examples(&["completions bash > lakerace.bash"]))]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct ClusterArguments {
    /// The table's folder or URL
    pub table: String,
    /// The columns that queries filter on
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub sort_by: Vec<String>,
    /// linear serves the first column best, and z_order all alike
    #[arg(long, value_name = "LAYOUT", value_parser = ["linear", "z_order"])]
    pub layout: Option<String>,
    /// Of the files that it writes
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| Size::try_from(text.to_owned()))]
    pub file_size: Option<Size>,
}

#[derive(Args)]
pub struct InitArguments {
    /// A file, a folder, a glob or a Hudi table; kafka://BROKERS/TOPIC; a postgres:// or mysql:// URL; or a Flink SQL
    /// script or Flink CDC pipeline file to translate
    #[arg(value_name = "SAMPLE_OR_URL")]
    pub sample: String,
    /// Write to this new file instead of stdout
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// For a topic: a setting of the Kafka client, as in security.protocol=sasl_ssl
    #[arg(long, value_name = "KEY=VALUE")]
    pub property: Vec<String>,
    /// For a topic of Avro
    #[arg(long, value_name = "URL")]
    pub schema_registry: Option<String>,
    /// For CSV: whether its first line names the columns, where a guess would be wrong or unsure
    #[arg(long, value_name = "BOOL")]
    pub header: Option<bool>,
}

#[derive(Args)]
pub struct RunArguments {
    #[command(flatten)]
    pub pipeline: PipelineArguments,
    /// Take what the sources hold now, finish the table services that are due, and exit
    #[arg(long)]
    pub once: bool,
    /// Apply the pipeline file whenever it is edited, as SIGHUP does
    #[arg(long, conflicts_with_all = ["once", "hosts"])]
    pub watch: bool,
    /// Wait while another job holds the tables, and take over when it ends
    #[arg(long, conflicts_with = "hosts")]
    pub standby: bool,
    /// Worker threads, in place of runtime.workers
    #[arg(long, value_name = "N")]
    pub workers: Option<usize>,
    /// Serve the dashboard, /metrics, /health and /ready here; a bare port is on loopback
    #[arg(long, value_name = "[HOST:]PORT")]
    pub http: Option<String>,
    /// Run as one of several processes, which listen at these addresses
    #[arg(long, value_name = "HOST:PORT,…", value_delimiter = ',', requires = "process")]
    pub hosts: Vec<String>,
    /// This process's place in --hosts, from 0
    #[arg(long, value_name = "I", requires = "hosts")]
    pub process: Option<usize>,
}

#[derive(Args, Clone)]
pub struct PipelineArguments {
    /// The pipeline's YAML file
    #[arg(value_name = "PIPELINE")]
    pub file: PathBuf,
    /// Override a value of the file, as in checkpoint.interval=1s
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Deployment settings (warehouse, storage, checkpoint, runtime) that override the file's
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Args)]
pub struct ReadArguments {
    /// The table's folder or URL
    pub table: String,
    /// Read base files only, without the logs that are not compacted yet
    #[arg(long, conflicts_with_all = ["since", "follow"])]
    pub read_optimized: bool,
    /// Read the table as it was at this time
    #[arg(long, value_name = "TIME", conflicts_with_all = ["since", "follow"])]
    pub as_of: Option<PointInTime>,
    /// Print each key's last change after this time, with an _op column; `earliest` starts with the snapshot
    #[arg(long, value_name = "TIME")]
    pub since: Option<StartOffset>,
    /// End the changes with this time
    #[arg(long, value_name = "TIME", requires = "since", conflicts_with = "follow")]
    pub until: Option<PointInTime>,
    /// Keep printing each commit's changes, from --since or else from now
    #[arg(long)]
    pub follow: bool,
    /// Only the rows that match this SQL condition
    #[arg(long, value_name = "EXPR")]
    pub r#where: Option<String>,
    /// Only these columns
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub columns: Vec<String>,
    /// Stop after this many rows
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// Include Hudi's meta columns
    #[arg(long)]
    pub meta: bool,
    #[command(flatten)]
    pub output: OutputArguments,
}
