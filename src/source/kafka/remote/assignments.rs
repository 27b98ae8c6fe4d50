//! Deals a reader's partitions out to the other processes, and takes their reports in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Order, PartitionSplit, Progress, Report};
use crate::base::error::{Error, Result};
use crate::dataflow::cluster::{Channel, Cluster};
use crate::dataflow::wire;
use crate::source::Limit;
use crate::source::kafka::batch::MessageBatch;
use crate::source::kafka::client::POLL;

/// How many batches a process may fetch before the first of them is given out.
const BATCHES_AHEAD: usize = 3;
/// If so many batches in a row come here to be decoded, they are better fetched here too.
const MAX_SENT_BATCHES: usize = 8;
/// A process that has given its partitions back gets none for so long, and for twice as long if it soon does again.
const LEAST_REST: Duration = Duration::from_secs(10);
const MOST_REST: Duration = Duration::from_secs(600);
/// After a report, others are expected for so long.
const BUSY_PERIOD: Duration = Duration::from_millis(200);

/// What an assignment's batches share. The other process keeps them as long as this lives.
struct Link {
    /// The other process, counted from this one.
    rank: usize,
    orders: Sender<Order>,
    messages: Mutex<Receiver<Option<MessageBatch>>>,
    sent_in_a_row: AtomicUsize,
}

/// A batch that another process keeps until this is dropped.
pub struct RemoteBatch {
    link: Arc<Link>,
    number: u64,
    was_sent: bool,
}

impl RemoteBatch {
    /// That process, counted from this one.
    pub fn rank(&self) -> usize {
        self.link.rank
    }

    /// Has its messages sent here, which blocks for one round trip.
    pub fn messages(mut self) -> Result<MessageBatch> {
        self.was_sent = true;
        let answers = self.link.messages.lock();
        _ = self.link.orders.send(Order::Send(self.number));
        answers.recv().ok().flatten().ok_or_else(|| Error::Unavailable("another process has lost its messages".into()))
    }
}

impl Drop for RemoteBatch {
    fn drop(&mut self) {
        match self.was_sent {
            true => drop(self.link.sent_in_a_row.fetch_add(1, Ordering::Relaxed)),
            false => self.link.sent_in_a_row.store(0, Ordering::Relaxed),
        }
        _ = self.link.orders.send(Order::Release(self.number));
    }
}

/// A report in the order of its process. A batch in it is released even if nobody looks at it.
enum Heard {
    Progress(Progress, Option<RemoteBatch>),
    Ended(Result<(), String>),
}

/// The partitions that one other process fetches.
struct RemoteFetcher {
    link: Arc<Link>,
    reports: Receiver<Heard>,
    /// By their topics.
    partitions: BTreeMap<String, BTreeSet<usize>>,
    /// The reports that it may still send, or has sent and that are not taken.
    allowed: usize,
}

impl RemoteFetcher {
    fn start(rank: usize, mut stream: Channel, splits: &[PartitionSplit]) -> Result<Self> {
        wire::send(&mut stream, &splits).map_err(|error| Error::Unavailable(error.to_string()))?;
        let ((heard, reports), (answers, messages)) = (channel(), channel());
        let orders = wire::sender(stream.clone());
        let link = Arc::new(Link { rank, orders, messages: Mutex::new(messages), sent_in_a_row: AtomicUsize::new(0) });
        // The channel ends only after the other process has stopped fetching, so that every batch is released.
        let mut while_fetching = Some(link.clone());
        std::thread::spawn(move || {
            for report in wire::messages(stream) {
                match report {
                    Report::Progress(progress) => {
                        let held = while_fetching.clone().zip(progress.batch.as_ref());
                        let batch =
                            held.map(|(link, batch)| RemoteBatch { link, number: batch.number, was_sent: false });
                        _ = heard.send(Heard::Progress(progress, batch));
                    }
                    Report::Messages(batch) => _ = answers.send(batch),
                    Report::Ended(outcome) => {
                        while_fetching = None;
                        _ = heard.send(Heard::Ended(outcome));
                    }
                }
            }
        });
        let mut partitions = BTreeMap::<_, BTreeSet<_>>::new();
        for split in splits {
            partitions.entry(split.topic.clone()).or_default().insert(split.partition);
        }
        Ok(Self { link, reports, partitions, allowed: 0 })
    }

    /// Never waits.
    fn hear(&mut self, limit: Limit) -> Option<Heard> {
        if self.link.sent_in_a_row.load(Ordering::Relaxed) >= MAX_SENT_BATCHES {
            return Some(Heard::Ended(Err("their messages must be decoded here".into())));
        }
        let heard = match self.reports.try_recv() {
            Ok(heard) => Some(heard),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => Some(Heard::Ended(Err("it does not have the source".into()))),
        };
        self.allowed = self.allowed.saturating_sub(usize::from(heard.is_some()));
        while self.allowed < BATCHES_AHEAD {
            _ = self.link.orders.send(Order::Fetch(limit));
            self.allowed += 1;
        }
        heard
    }
}

impl Drop for RemoteFetcher {
    fn drop(&mut self) {
        _ = self.link.orders.send(Order::StopFetching);
    }
}

/// A time in which a process gets no partitions.
struct Rest {
    since: Instant,
    length: Duration,
}

/// Which partitions of one reader other processes fetch. Outside a cluster, none.
#[derive(Default)]
pub struct Assignments {
    fetchers: Vec<RemoteFetcher>,
    /// The place of the next among those. After the last, it is the reader's own turn.
    turn: usize,
    /// The last of each process, by its rank.
    rests: BTreeMap<usize, Rest>,
    /// When the partitions are to be dealt anew.
    deal_at: Option<Instant>,
    heard_at: Option<Instant>,
    /// How many rounds in a row have brought no report.
    idle_rounds: usize,
}

impl Assignments {
    /// Takes all partitions back. What was fetched of them and not given out is dropped.
    pub fn revoke(&mut self) {
        (self.fetchers, self.deal_at) = (Vec::new(), None);
    }

    /// Deals the partitions out in turn, beginning with this process.
    pub fn deal(&mut self, source_name: &str, partitions: &[PartitionSplit]) -> Result<()> {
        self.revoke();
        let Some(cluster) = Cluster::get().filter(|_| partitions.len() > 1) else { return Ok(()) };
        let now = Instant::now();
        let end_of_rest =
            |rank: &usize| self.rests.get(rank).map(|rest| rest.since + rest.length).filter(|end| *end > now);
        self.deal_at = self.rests.keys().filter_map(end_of_rest).min();
        let ranks: Vec<_> = (0..cluster.processes()).filter(|rank| end_of_rest(rank).is_none()).collect();
        for (turn, rank) in ranks.iter().enumerate().take(partitions.len()).skip(1) {
            let splits: Vec<_> = partitions.iter().skip(turn).step_by(ranks.len()).cloned().collect();
            self.fetchers.push(RemoteFetcher::start(*rank, cluster.ask_to_fetch(*rank, source_name)?, &splits)?);
            log::info!(
                "{source_name}: process {} fetches {} of its partitions",
                cluster.process_at(*rank),
                splits.len()
            );
        }
        Ok(())
    }

    /// Whether another process fetches this partition.
    pub fn has(&self, topic: &str, partition: usize) -> bool {
        self.fetchers.iter().any(|fetcher| fetcher.partitions.get(topic).is_some_and(|own| own.contains(&partition)))
    }

    /// Whether any does.
    pub fn has_any(&self) -> bool {
        !self.fetchers.is_empty()
    }

    /// Whether a process has given its partitions back, or may get some again.
    pub fn should_deal(&self) -> bool {
        self.deal_at.is_some_and(|at| at <= Instant::now())
    }

    /// How long the reader may wait for its own partitions, without holding up the others.
    pub fn patience(&self) -> Duration {
        match self.heard_at.filter(|_| !self.fetchers.is_empty()) {
            Some(_) if self.idle_rounds == 0 => Duration::ZERO,
            Some(at) if at.elapsed() < BUSY_PERIOD => Duration::from_millis(1),
            _ => POLL,
        }
    }

    /// The next report of this round, with its batch. `None` ends the round. It never waits.
    pub fn next(&mut self, source_name: &str, limit: Limit) -> Option<(Progress, Option<RemoteBatch>)> {
        if self.turn == 0 {
            self.idle_rounds += 1;
        }
        while let Some(fetcher) = self.fetchers.get_mut(self.turn) {
            match fetcher.hear(limit) {
                None => self.turn += 1,
                Some(Heard::Progress(progress, batch)) => {
                    (self.turn, self.heard_at, self.idle_rounds) = (self.turn + 1, Some(Instant::now()), 0);
                    return Some((progress, batch));
                }
                Some(Heard::Ended(outcome)) => {
                    let rank = self.fetchers.remove(self.turn).link.rank;
                    if let Err(why) = outcome {
                        self.rest(source_name, rank, &why);
                    }
                }
            }
        }
        self.turn = 0;
        None
    }

    fn rest(&mut self, source_name: &str, rank: usize, why: &str) {
        let recent = self.rests.get(&rank).filter(|last| last.since.elapsed() < last.length + MOST_REST);
        let length = recent.map_or(LEAST_REST, |last| (last.length * 2).min(MOST_REST));
        self.rests.insert(rank, Rest { since: Instant::now(), length });
        self.deal_at = Some(Instant::now());
        let process = Cluster::get().map_or(rank, |cluster| cluster.process_at(rank));
        log::info!("{source_name}: process {process} gives its partitions back for {} s: {why}", length.as_secs());
    }
}
