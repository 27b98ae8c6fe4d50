//! Whether the server's log still goes on from an offset, and how far.

use mysql_async::{Conn, Error as Failure, Row};

use super::connection::{literal, query};
use super::dump::{self, CANNOT_SEND};
use super::offset::{BinlogOffset, Gtids, file_number};
use super::server::{Facts, MysqlServer};
use crate::base::error::{Error, Result};
use crate::source::database::server::Offset;

const RESET: &str = "the log was reset or cut short, or this is another server";

/// With their sizes, oldest first.
async fn log_files(connection: &mut Conn) -> Result<Vec<(String, u64)>, Failure> {
    let rows: Vec<Row> = query(connection, "SHOW BINARY LOGS").await?;
    Ok(rows.iter().filter_map(|row| Some((row.get_opt(0)?.ok()?, row.get_opt(1)?.ok()?))).collect())
}

/// Asks the server how many bytes of its log follow an offset.
pub fn bytes_after(server: &MysqlServer, offset: &BinlogOffset) -> Result<u64> {
    let files = server.ask(log_files)?.into_iter().filter(|(file, _)| file_number(file) >= file_number(&offset.file));
    Ok(files.map(|(_, size)| size).sum::<u64>().saturating_sub(offset.position))
}

/// Fails if the server cannot send every change after an offset, as when its log was purged or reset.
pub fn check(server: &MysqlServer, offset: &BinlogOffset) -> Result<()> {
    let gap = server.ask(async |connection| {
        let facts = Facts::read(connection).await?;
        let gtids = offset.gtids.as_ref().filter(|_| facts.has_gtids());
        let files = log_files(connection).await?;
        let oldest = files.first().map_or("", |(file, _)| file);
        let purged = format!("the log was purged, and now begins with {oldest}");

        let is_other = offset.server != facts.identity();
        if is_other {
            if gtids.is_none_or(Gtids::is_empty) {
                return Ok(Some(format!("this is another server than {}, and no GTID leads there", offset.server)));
            }
        } else if let Some((file, size)) = files.iter().find(|(file, _)| *file == offset.file) {
            if *size < offset.position || ![0, dump::begun(&server.address, file).await?].contains(&offset.begun) {
                return Ok(Some(RESET.to_owned()));
            }
        } else if file_number(&offset.file) >= file_number(oldest) {
            return Ok(Some(RESET.to_owned()));
        } else if gtids.is_none() {
            return Ok(Some(purged));
        }

        match gtids {
            None => Ok(None),
            Some(gtids @ Gtids::Mysql(_)) => {
                let ours = literal("ascii", gtids.to_string().as_bytes());
                let sql = format!(
                    "SELECT GTID_SUBTRACT({ours}, @@global.gtid_executed), GTID_SUBTRACT(@@global.gtid_purged, {ours})"
                );
                let (unknown, missing): (String, String) = query(connection, &sql).await?.pop().unwrap_or_default();
                Ok(match (unknown.replace('\n', ""), missing.replace('\n', "")) {
                    (unknown, _) if !unknown.is_empty() => Some(format!("{RESET}: it has not run {unknown}")),
                    (_, missing) if !missing.is_empty() => Some(format!("{purged}, without {missing}")),
                    _ => None,
                })
            }
            // MariaDB would pass over a domain that it has never seen.
            Some(gtids) if is_other && !facts.head(connection).await?.includes(offset) => {
                Ok(Some(format!("this is another server, which has not come as far as {gtids}")))
            }
            Some(gtids) => match dump::probe(&server.address, dump::DumpStart::After(gtids)).await {
                Err(Failure::Server(error)) if error.code == CANNOT_SEND => {
                    Ok(Some(if is_other { error.message } else { purged }))
                }
                other => other.map(|_| None),
            },
        }
    })?;
    gap.map_or(Ok(()), |reason| Err(gap_after(server, offset, &reason)))
}

/// The error for a log that does not go on from an offset, with the command that repairs the tables.
pub fn gap_after(server: &MysqlServer, offset: &BinlogOffset, reason: &str) -> Error {
    Error::Refused(format!(
        "{} cannot send the changes after {offset}: {reason}; \
         `lakerace verify PIPELINE --repair` loads the tables again",
        server.address.name
    ))
}
