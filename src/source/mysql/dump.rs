//! Asks the server for its log as a replica does, and reads a bounded stretch ahead.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use mysql_async::prelude::Queryable;
use mysql_async::{BinlogStream, BinlogStreamRequest, DriverError, Error as Failure, Sid};
use tokio::runtime::Handle;
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinHandle;

use super::connection::MysqlAddress;
use super::event::{EventBody, Logged};
use super::offset::Gtids;

/// The error of a server that lacks the log that is asked for, or cannot read it.
pub const CANNOT_SEND: u16 = 1236;
/// The server sends a heartbeat after one second without an event.
const SILENCE: Duration = Duration::from_secs(30);
const BYTES_AHEAD: u32 = 8 << 20;
/// Where a file's first event is.
const FIRST: u64 = 4;

/// Where the server starts to send its log: at a file and a position, or after a set of GTIDs.
pub enum DumpStart<'a> {
    At(&'a str, u64),
    After(&'a Gtids),
}

/// The server ends a replica's stream when another comes with its id, so the default is drawn anew each time.
pub async fn request(
    address: &MysqlAddress,
    start: DumpStart<'_>,
    server_id: Option<u32>,
) -> Result<BinlogStream, Failure> {
    let mut connection = address.connect().await?;
    let mut session = "SET @master_heartbeat_period = 1000000000, @source_heartbeat_period = 1000000000, \
                       @mariadb_slave_capability = 4"
        .to_owned();
    let request = BinlogStreamRequest::new(server_id.unwrap_or(uuid::Uuid::new_v4().as_fields().0 | 1 << 31));
    let request = match start {
        // The protocol cannot name a place past 4 GiB. What comes before it is skipped as already read.
        DumpStart::At(file, position) => {
            request.with_filename(file.as_bytes()).with_pos(if position > u32::MAX.into() { FIRST } else { position })
        }
        DumpStart::After(gtids @ Gtids::Mysql(_)) => {
            let sources: Result<Vec<Sid>, _> = gtids.to_string().split_terminator(',').map(str::parse).collect();
            request.with_gtid().with_gtid_set(sources.map_err(|why| Failure::Other(why.into()))?)
        }
        DumpStart::After(gtids) => {
            session += &format!(", @slave_connect_state = '{gtids}'");
            request
        }
    };
    connection.query_drop(session).await?;
    connection.into_log(request).await
}

/// When the file was begun. An empty name means the oldest.
pub async fn begun(address: &MysqlAddress, file: &str) -> Result<u32, Failure> {
    probe(address, DumpStart::At(file, FIRST)).await
}

/// Reads up to the description of the first file, and gives its time.
pub async fn probe(address: &MysqlAddress, start: DumpStart<'_>) -> Result<u32, Failure> {
    let mut stream = request(address, start, None).await?;
    loop {
        if let EventBody::Format { begun } = read(&mut stream).await?.body {
            return Ok(begun);
        }
    }
}

/// The GTIDs of the transactions between two positions of a file, which lie below 4 GiB.
pub async fn gtids_between(address: &MysqlAddress, file: &str, start: u64, end: u64) -> Result<Vec<Gtids>, Failure> {
    let mut gtids = Vec::new();
    if start < end {
        let mut stream = request(address, DumpStart::At(file, start), None).await?;
        loop {
            let event = read(&mut stream).await?;
            if let EventBody::Start { gtid, .. } = event.body {
                gtids.extend(gtid);
            }
            if u64::from(event.end) >= end {
                break;
            }
        }
    }
    Ok(gtids)
}

async fn read(stream: &mut BinlogStream) -> Result<Logged, Failure> {
    let silent = |_| std::io::Error::other(format!("it has sent no heartbeat for {} s", SILENCE.as_secs()));
    let event = tokio::time::timeout(SILENCE, stream.next()).await.map_err(silent)?;
    Ok(Logged::parse(&event.ok_or(DriverError::ConnectionClosed)??))
}

/// The events that the server sends, which a task reads ahead.
pub struct BinlogDump {
    events: mpsc::UnboundedReceiver<(Result<Logged, Failure>, OwnedSemaphorePermit)>,
    reader: JoinHandle<()>,
}

impl BinlogDump {
    /// Starts the task that reads `stream`. It ends with the first failure.
    pub fn new(mut stream: BinlogStream, runtime: &Handle) -> Self {
        let ((sender, events), room) = (mpsc::unbounded_channel(), Arc::new(Semaphore::new(BYTES_AHEAD as usize)));
        let reader = runtime.spawn(async move {
            loop {
                let event = read(&mut stream).await;
                let (size, has_failed) = (event.as_ref().map_or(0, |event| event.size), event.is_err());
                let Ok(permit) = room.clone().acquire_many_owned(size.clamp(128, BYTES_AHEAD)).await else { break };
                if sender.send((event, permit)).is_err() || has_failed {
                    break;
                }
            }
        });
        Self { events, reader }
    }

    /// Does not wait.
    pub fn next(&mut self) -> Result<Option<Logged>, Failure> {
        match self.events.try_recv() {
            Ok((event, _)) => event.map(Some),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(DriverError::ConnectionClosed.into()),
        }
    }
}

impl Drop for BinlogDump {
    fn drop(&mut self) {
        self.reader.abort();
    }
}
