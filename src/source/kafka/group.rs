//! Reports durable offsets to the consumer group, for lag tools. They are never read back.

use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};

use super::client::KafkaClient;
use super::cluster::KafkaCluster;
use super::offsets::KafkaOffsets;

/// How long the end of a job waits for the last report.
const LAST_WAIT: Duration = Duration::from_secs(5);
/// Tables confirm one after another, so a report waits for the rest.
const GATHERING: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);

type Confirmation = (String, Option<KafkaOffsets>);

/// A thread does the talking, so that no commit waits for a broker.
pub struct ConsumerGroup {
    cluster: KafkaCluster,
    /// The receiver is closed when the thread ends.
    thread: Mutex<Option<(Sender<Confirmation>, Receiver<()>)>>,
}

impl ConsumerGroup {
    /// Its thread and its client start with the first confirmation.
    pub fn new(cluster: KafkaCluster) -> Self {
        Self { cluster, thread: Mutex::default() }
    }

    /// Notes a table's durable offsets without waiting. The group is told the least of all tables.
    pub fn confirm(&self, table: &str, offsets: Option<KafkaOffsets>) {
        let mut thread = self.thread.lock();
        let (confirmations, _) = thread.get_or_insert_with(|| {
            let ((sender, confirmations), (running, ended)) = (mpsc::channel(), mpsc::channel());
            let cluster = self.cluster.clone();
            std::thread::spawn(move || {
                if let Ok(client) = KafkaClient::new(&cluster) {
                    report(&client, &confirmations);
                }
                drop(running);
            });
            (sender, ended)
        });
        confirmations.send((table.to_owned(), offsets)).unwrap_or_default();
    }
}

impl Drop for ConsumerGroup {
    fn drop(&mut self) {
        if let Some((confirmations, ended)) = self.thread.get_mut().take() {
            drop(confirmations);
            ended.recv_timeout(LAST_WAIT).unwrap_or_default();
        }
    }
}

fn report(client: &KafkaClient, confirmations: &Receiver<Confirmation>) {
    let (mut tables, mut reported, mut has_warned) = (HashMap::new(), BTreeMap::new(), false);
    let (mut wait, mut is_open) = (RETRY, true);
    while is_open {
        match confirmations.recv_timeout(wait) {
            Ok((table, offsets)) => {
                tables.insert(table, offsets);
                wait = GATHERING;
                continue;
            }
            Err(error) => (wait, is_open) = (RETRY, error == mpsc::RecvTimeoutError::Timeout),
        }
        // What the client has logged would pile up.
        client.poll(1, Duration::ZERO);
        let least = least(&tables);
        if least.is_empty() || least == reported {
            continue;
        }
        match commit(client, &least) {
            Ok(()) => (reported, has_warned) = (least, false),
            Err(_) if has_warned => {}
            Err(error) => {
                let group = client.cluster.get("group.id");
                let advice = match error.rdkafka_error_code() {
                    Some(Code::GroupAuthorizationFailed) => client.cluster.acl_advice(&format!("--group {group}")),
                    _ => "only lag tools need them".into(),
                };
                log::warn!("the consumer group {group} did not take the offsets: {error}; {advice}");
                has_warned = true;
            }
        }
    }
}

/// Of the partitions that every table has a position in.
fn least(tables: &HashMap<String, Option<KafkaOffsets>>) -> BTreeMap<(String, usize), i64> {
    let least_in = |topic: &String, partition: usize| {
        let nexts = tables.values().map(|offsets| Some(offsets.as_ref()?.topics.get(topic)?.get(partition)?.next));
        Some(((topic.clone(), partition), nexts.min()??))
    };
    let any = tables.values().flatten().take(1).flat_map(|offsets| &offsets.topics);
    any.flat_map(|(topic, all)| (0..all.len()).filter_map(|partition| least_in(topic, partition))).collect()
}

fn commit(client: &KafkaClient, offsets: &BTreeMap<(String, usize), i64>) -> KafkaResult<()> {
    let mut list = TopicPartitionList::new();
    for ((topic, partition), next) in offsets {
        list.add_partition_offset(topic, *partition as i32, Offset::Offset(*next))?;
    }
    client.consumer.commit(&list, CommitMode::Sync)
}
