//! The keys and values of a chunk's messages, in one piece.

use bytes::Bytes;

use super::fetch_buffer::{BufferSlice, Spans};
use super::queues::Message;

/// Fewer bytes are copied, so that they do not keep a large buffer alive.
const LEAST_BORROWED_BYTES: usize = 64 << 10;

/// They are copied only if they are few, or are not all in one of the client's buffers.
#[derive(Default)]
pub struct MessageText {
    borrowed: Option<BufferSlice>,
    /// Empty while they are borrowed.
    copied: Vec<u8>,
    /// A copy starts with room for so many.
    expected_bytes: usize,
}

impl MessageText {
    /// All that has been pushed, with whatever lies between.
    pub fn bytes(&self) -> &[u8] {
        self.borrowed.as_ref().map_or(&self.copied, AsRef::as_ref)
    }

    /// Adds a message at the end.
    #[inline]
    pub fn push(&mut self, message: &Message) -> Spans {
        if self.bytes().is_empty() {
            self.borrowed = BufferSlice::before(message);
        }
        self.borrowed.as_mut().and_then(|slice| slice.extend_over(message)).unwrap_or_else(|| self.copy(message))
    }

    fn copy(&mut self, message: &Message) -> Spans {
        if let Some(borrowed) = self.borrowed.take() {
            self.copied.reserve_exact(self.expected_bytes);
            self.copied.extend_from_slice(borrowed.as_ref());
        }
        let mut add = |part: &[u8]| {
            let start = self.copied.len() as u32;
            self.copied.extend_from_slice(part);
            start..self.copied.len() as u32
        };
        [message.key.map(&mut add), message.value.map(&mut add)]
    }

    /// Leaves it empty. The next text is expected to be as long, but not much over `usual_bytes`.
    pub fn take(&mut self, usual_bytes: usize) -> Bytes {
        self.expected_bytes = self.bytes().len().min(usual_bytes) * 9 / 8;
        match self.borrowed.take() {
            Some(slice) if slice.as_ref().len() >= LEAST_BORROWED_BYTES => Bytes::from_owner(slice),
            Some(slice) => Bytes::copy_from_slice(slice.as_ref()),
            None => std::mem::take(&mut self.copied).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use rdkafka::consumer::{BaseConsumer, Consumer};
    use rdkafka::mocking::MockCluster;
    use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
    use rdkafka::{ClientConfig, Offset, TopicPartitionList};

    use super::*;
    use crate::source::kafka::queues::{Queues, Silent};

    const PATIENCE: Duration = Duration::from_secs(60);

    type KeyAndValue = [Option<Vec<u8>>; 2];

    /// Has librdkafka's own broker take each list as one batch, and gives `read` a consumer that fetches one at a time.
    fn with_batches<T>(codec: &str, batches: &[Vec<KeyAndValue>], read: impl FnOnce(&Queues) -> T) -> T {
        let broker = MockCluster::new(1).unwrap();
        broker.create_topic("t", 1, 1).unwrap();
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", broker.bootstrap_servers());
        for batch in batches {
            let mut config = config.clone();
            config.set("compression.type", codec).set("linger.ms", "50000");
            let producer: BaseProducer = config.set("batch.num.messages", batch.len().to_string()).create().unwrap();
            for [key, payload] in batch {
                let record = BaseRecord::to("t").partition(0);
                producer.send(BaseRecord { key: key.as_ref(), payload: payload.as_ref(), ..record }).unwrap();
            }
            producer.flush(PATIENCE).unwrap();
        }
        config.set("group.id", "g").set("max.partition.fetch.bytes", "1");
        let consumer: Arc<BaseConsumer<_>> = Arc::new(config.create_with_context(Silent).unwrap());
        let queues = Queues::of(consumer.clone()).unwrap();
        let mut partitions = TopicPartitionList::new();
        partitions.add_partition_offset("t", 0, Offset::Offset(0)).unwrap();
        consumer.assign(&partitions).unwrap();
        read(&queues)
    }

    /// The text of the next `count` messages, where each lies in it, and whether it is in the client's memory.
    fn chunk(queues: &Queues, text: &mut MessageText, count: usize) -> (Bytes, Vec<Spans>, bool) {
        let (mut spans, mut last_value) = (Vec::new(), None);
        while spans.len() < count {
            let polled = queues.poll((count - spans.len()).min(7), PATIENCE);
            assert!(polled.count() > 0, "{:?}", polled.troubles);
            for message in polled.messages() {
                spans.push(text.push(&message));
                last_value = message.value.map(<[u8]>::as_ptr);
            }
        }
        let bytes = text.take(1 << 20);
        let is_borrowed = last_value.is_some_and(|start| bytes.as_ptr_range().contains(&start));
        (bytes, spans, is_borrowed)
    }

    #[test]
    fn only_many_bytes_of_one_buffer_stay_there() {
        let batch = vec![[Some(b"key".to_vec()), Some(vec![b'v'; 1000])]; 300];
        for codec in ["none", "zstd"] {
            let are_borrowed = with_batches(codec, &[batch.clone(), batch.clone()], |queues| {
                let mut text = MessageText::default();
                [100, 10, 290, 200].map(|count| chunk(queues, &mut text, count).2)
            });
            assert_eq!(are_borrowed, [true, false, false, true], "{codec}");
        }
    }

    #[test]
    fn chunks_have_their_keys_and_values_after_their_client_is_closed() {
        for (seed, codec) in (1..).zip(["none", "none", "lz4", "zstd"]) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut part = |longest: usize| match rng.u8(..8) {
                0 => None,
                1 => Some(Vec::new()),
                _ => Some(vec![rng.u8(..); rng.usize(..longest)]),
            };
            let batches = [1, 200, 3, 1, 300, 40].map(|count| (0..count).map(|_| [20, 4000].map(&mut part)).collect());
            let sent: Vec<KeyAndValue> = batches.concat();
            let chunks = with_batches(codec, &batches, |queues| {
                let (mut text, mut left, mut chunks) = (MessageText::default(), sent.len(), Vec::new());
                while left > 0 {
                    let count = rng.usize(1..=left.min(120));
                    chunks.push(chunk(queues, &mut text, count));
                    left -= count;
                }
                chunks
            });
            let received = chunks.iter().flat_map(|(bytes, spans, _)| {
                let part = |span: std::ops::Range<u32>| bytes[span.start as usize..span.end as usize].to_vec();
                spans.iter().map(move |spans| spans.clone().map(|span| span.map(part)))
            });
            assert!(received.eq(sent), "seed {seed}");
        }
    }
}
