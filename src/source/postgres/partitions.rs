//! Partitions that were dropped, detached or truncated, none of which Postgres logs.
//!
//! Their bounds tell which rows they had. That the table has no such row now proves that all of those have gone.

use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::time::Duration;

use regex::Regex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio_postgres::types::Type;

use super::catalog::sql_name;
use super::connection::{Session, quoted};
use super::ranges::literal;
use super::shape::PostgresShape;
use crate::base::error::Result;
use crate::base::partition_bound::PartitionBound;
use crate::source::database::server::Captured;

const WRITERS: &str = "
    SELECT virtualtransaction AS transaction FROM pg_locks
    WHERE relation = ANY($1) AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'ShareUpdateExclusiveLock')
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
/// How often it looks whether the writers have ended, and how long it waits in between.
const LOOKS: usize = 40;
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The partitions of a shape that have lost their rows since.
pub struct LostPartitions {
    /// The shape without their files, and without those that it no longer has.
    pub rest: PostgresShape,
    /// The number of the partition column.
    pub column: i16,
    pub bounds: Vec<PartitionBound>,
}

/// `None` for the default partition, and for a text whose spelling depends on a setting.
fn parse(written: &str) -> Option<Vec<PartitionBound>> {
    static WORD: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"'(?:[^']|'')*'|[^\s,()']+").ok());
    let words: Vec<_> = WORD.as_ref()?.find_iter(written).map(|word| word.as_str()).collect();
    let value = |word: &str| {
        let quoted = word.strip_prefix('\'').and_then(|text| text.strip_suffix('\''));
        quoted.map_or_else(|| word.to_owned(), |text| text.replace("''", "'"))
    };
    let end = |word: &str, open: &str| (word != open).then(|| value(word));
    let listed = |word: &&str| if *word == "NULL" { PartitionBound::Null } else { PartitionBound::Value(value(word)) };
    match &words[..] {
        _ if written.contains(['\\', char::REPLACEMENT_CHARACTER]) => None,
        ["FROM", from, "TO", to] => {
            Some(vec![PartitionBound::Range { from: end(from, "MINVALUE"), to: end(to, "MAXVALUE") }])
        }
        ["IN", values @ ..] => Some(values.iter().map(listed).collect()),
        _ => None,
    }
}

fn condition(bound: &PartitionBound, column: &str) -> String {
    let compared = |operator: &str, value: &String| format!("{column} {operator} {}", literal(value));
    match bound {
        PartitionBound::Null => format!("{column} IS NULL"),
        PartitionBound::Value(value) => compared("=", value),
        PartitionBound::Range { from, to } => {
            let mut parts = vec![format!("{column} IS NOT NULL")];
            parts.extend(from.iter().map(|from| compared(">=", from)));
            parts.extend(to.iter().map(|to| compared("<", to)));
            parts.join(" AND ")
        }
    }
}

impl LostPartitions {
    /// `None` if there are none, or if the bounds of one are not known.
    pub fn between(known: &PostgresShape, now: &PostgresShape) -> Option<Self> {
        let (known_bounds, mut rest) = (known.bounds.as_ref()?, known.clone());
        let mut bounds = Vec::new();
        for (leaf, _) in known.files.iter().filter(|(leaf, file)| now.files.get(leaf) != Some(file)) {
            bounds.extend(parse(known_bounds.leaves.get(leaf)?)?);
            rest.files.remove(leaf);
        }
        let left = now.partitions.as_ref()?;
        rest.partitions.as_mut()?.retain(|partition, _| left.contains_key(partition));
        (!bounds.is_empty()).then_some(Self { rest, column: known_bounds.column, bounds })
    }

    /// Whether the table has no row within the bounds, not even of a transaction that is logged and does not show yet.
    pub async fn are_empty(&self, session: &Session, now: &Captured<PostgresShape>) -> Result<bool> {
        let Some(column) = now.shape.column(self.column) else { return Ok(false) };
        let has_other_bounds = |leaf: &&u32| {
            let written = self.rest.bounds.as_ref().and_then(|bounds| bounds.leaves.get(leaf));
            self.rest.files.contains_key(leaf) && written.is_some_and(|written| parse(written).is_some())
        };
        let leaves: Vec<_> = now.shape.files.keys().filter(|leaf| !has_other_bounds(leaf)).copied().collect();
        if !writers_have_ended(session, &leaves).await? {
            return Ok(false);
        }
        let conditions: Vec<_> = self.bounds.iter().map(|bound| condition(bound, &quoted(&column.name))).collect();
        let query =
            format!("SELECT 1 AS found FROM {} WHERE {} LIMIT 1", sql_name(&now.table), conditions.join(" OR "));
        Ok(session.rows::<IgnoredAny>(&query, &[]).await?.is_empty())
    }
}

/// Waits a while for the transactions that are writing to these leaves now.
async fn writers_have_ended(session: &Session, leaves: &[u32]) -> Result<bool> {
    #[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
    struct Writer {
        transaction: String,
    }
    let parameters = [(&leaves as _, Type::OID_ARRAY)];
    let mut writers: BTreeSet<Writer> = session.rows(WRITERS, &parameters).await?.into_iter().collect();
    for _ in 0..LOOKS {
        if writers.is_empty() {
            break;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        let open: Vec<Writer> = session.rows(WRITERS, &parameters).await?;
        writers.retain(|writer| open.contains(writer));
    }
    Ok(writers.is_empty())
}
