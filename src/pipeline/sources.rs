//! Checks the entries under `sources`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::document::Node;
use super::file::{self, AnySource, OnError, SourceType};
use super::{TablePlan, local_path};
use crate::error::Result;
use crate::format::Conventions;
use crate::format::types::Columns;
use crate::source::{Datagen, FileFormat, FileOptions, Files, HudiSource, Source};
use crate::storage::Storage;

const MAX_RECORD_BYTES: u64 = 16 << 20;
/// Arrow counts the bytes of a column in 31 bits.
const LARGEST_RECORD_LIMIT: u64 = 256 << 20;
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(10);

pub struct PlannedSource {
    pub name: String,
    pub source: Arc<dyn Source>,
    pub on_error: OnError,
    /// Set if the source is a Hudi table.
    pub upstream: Option<Upstream>,
    pub tables: Vec<TablePlan>,
}

pub struct Upstream {
    pub path: PathBuf,
    pub has_buckets: bool,
}

pub fn plan(name: &str, node: &Node, base: &Path) -> Result<PlannedSource> {
    super::tables::check_name(name, "source").map_err(|why| node.mistake(why))?;
    if let kind @ ("kafka" | "postgres" | "mysql") = node.at(&["type"]).text() {
        return Err(node
            .at(&["type"])
            .mistake(format!("this version has no {kind} source; it has files, hudi and datagen")));
    }
    let AnySource { r#type, on_error } = node.parse()?;
    let check_interval = |given: Option<super::Span>, usual| {
        given.map_or(Duration::from_millis(usual), |span| span.0.max(MIN_CHECK_INTERVAL))
    };
    let mut upstream = None;
    let source: Arc<dyn Source> = match r#type {
        SourceType::Files => {
            let files: file::FilesSource = node.parse()?;
            let interval = check_interval(files.check_interval, 250);
            Arc::new(plan_files(name, node, base, files, interval)?)
        }
        SourceType::Hudi => {
            let (hudi, at): (file::HudiSource, _) = (node.parse()?, node.at(&["path"]));
            let path = local_path(base, &hudi.path).map_err(|why| at.mistake(why))?;
            let source =
                HudiSource::new(&Storage::local(&path)?, hudi.start, check_interval(hudi.check_interval, 1000))
                    .map_err(|error| at.blame(error))?;
            upstream = Some(Upstream { path, has_buckets: source.has_buckets() });
            Arc::new(source)
        }
        SourceType::Datagen => {
            let datagen: file::DatagenSource = node.parse()?;
            if datagen.rate.is_some_and(|rate| !rate.is_normal() || rate < 0.0) {
                return Err(node.at(&["rate"]).mistake("`rate` is the events in a second, and must be above 0"));
            }
            Arc::new(Datagen::new(datagen.seed, datagen.rate, datagen.events))
        }
    };
    Ok(PlannedSource { name: name.to_owned(), source, on_error, upstream, tables: Vec::new() })
}

fn plan_files(
    name: &str,
    node: &Node,
    base: &Path,
    files: file::FilesSource,
    check_interval: Duration,
) -> Result<Files> {
    let mistake = |key: &str, what: &str| node.at(&[key]).mistake(what);
    local_path(base, &files.path).map_err(|why| mistake("path", &why))?;
    if files.csv.is_some() && files.format != FileFormat::Csv {
        return Err(mistake("csv", "`csv` needs `format: csv`"));
    }
    if let Some(key) = ["encoding", "max_record_size"]
        .into_iter()
        .find(|key| files.format == FileFormat::Parquet && node.get(key).is_some())
    {
        return Err(mistake(key, &format!("`{key}` is for text formats, not Parquet")));
    }
    let encoding = files.encoding.map(|label| {
        encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
            mistake("encoding", "this is no encoding such as utf-16le, windows-1252, latin1 or shift_jis")
        })
    });
    let timezone = files.timezone.map(|zone| {
        zone.parse().map_err(|_| mistake("timezone", "this is no zone such as UTC, +02:00 or Europe/Berlin"))
    });
    let max_record_bytes = files.max_record_size.map_or(MAX_RECORD_BYTES, |size| size.0);
    if max_record_bytes > LARGEST_RECORD_LIMIT {
        return Err(mistake("max_record_size", "`max_record_size` is at most 256MiB"));
    }
    let options = FileOptions {
        format: files.format,
        csv: files.csv.unwrap_or_default(),
        conventions: Conventions {
            decimal_mark: files.decimal_mark,
            point_may_group: false,
            date_order: files.date_order,
            timezone: timezone.transpose()?,
        },
        encoding: encoding.transpose()?.filter(|encoding| *encoding != encoding_rs::UTF_8),
        max_record_bytes: max_record_bytes as usize,
        check_interval,
    };
    let columns = files.schema.map(|schema| columns(node.at(&["schema"]), schema.0)).transpose()?;
    let path = files.path.strip_prefix("file://").unwrap_or(&files.path);
    Files::new(name, base, path, options, columns).map_err(|error| node.mistake(format!("the source {name}: {error}")))
}

fn columns(node: &Node, entries: Vec<(String, Option<String>)>) -> Result<Columns> {
    // In `{amount: decimal(12,2)}` YAML ends the value at the comma, and takes the rest for a key.
    let mut written: Vec<(String, String)> = Vec::new();
    for (name, ty) in entries {
        let is_open = |text: &str| text.matches(['(', '<']).count() > text.matches([')', '>']).count();
        match (written.last_mut().filter(|(_, earlier)| is_open(earlier)), ty) {
            (Some((_, earlier)), None) => *earlier = format!("{earlier},{name}"),
            (_, Some(ty)) => written.push((name, ty)),
            (None, None) => return Err(node.at(&[&name]).mistake(format!("the column `{name}` has no type"))),
        }
    }
    if written.is_empty() {
        return Err(node.mistake("`schema` has no columns"));
    }
    let parse = |(name, text): (String, String)| {
        Ok((name.clone(), text.parse().map_err(|why| node.at(&[&name]).mistake(format!("column `{name}`: {why}")))?))
    };
    written.into_iter().map(parse).collect()
}
