//! Checks a `files` source.

use std::sync::Arc;

use super::decode::Ordered;
use super::document::Node;
use super::file::source;
use super::local_path;
use super::sources::{Site, check_interval};
use super::units::{Size, Span};
use crate::error::Result;
use crate::format::csv::CsvOptions;
use crate::format::types::Columns;
use crate::format::{Conventions, DateOrder, DecimalMark};
use crate::source::Source;
use crate::source::files::{FileFormat, FileOptions, Files};

const MAX_RECORD_BYTES: u64 = 16 << 20;
/// Arrow counts the bytes of a column in 31 bits.
const LARGEST_RECORD_LIMIT: u64 = 256 << 20;

source!(FilesSource {
    pub path: String,
    pub format: FileFormat,
    pub schema: Option<Ordered<Option<String>>>,
    pub csv: Option<CsvOptions>,
    pub encoding: Option<String>,
    pub decimal_mark: Option<DecimalMark>,
    pub date_order: Option<DateOrder>,
    pub timezone: Option<String>,
    pub max_record_size: Option<Size>,
    pub check_interval: Option<Span>,
});

pub fn plan(&Site { name, node, base, .. }: &Site) -> Result<Arc<dyn Source>> {
    let files: FilesSource = node.parse()?;
    let check_interval = check_interval(files.check_interval, 250);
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
    let files = Files::new(name, base, path, options, columns);
    Ok(Arc::new(files.map_err(|error| node.mistake(format!("the source {name}: {error}")))?))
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
