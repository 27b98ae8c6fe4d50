//! Takes messages from librdkafka in batches, which the `rdkafka` crate cannot do.
//!
//! Its `poll` reads the clock four times for each message.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::bindings::{self as sys, rd_kafka_message_t, rd_kafka_queue_t};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

/// A client's context that keeps librdkafka's own lines out of the job's log.
pub struct Silent;

impl ClientContext for Silent {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, _: KafkaError, _: &str) {}
}

impl ConsumerContext for Silent {}

/// An error that the client has reported, with its reason.
pub type Trouble = (Code, String);

/// The client has fetched all of a partition before this offset, and there is no more yet.
pub struct PartitionEnd {
    pub topic: String,
    pub partition: usize,
    pub offset: i64,
}

/// The two queues of a consumer: its main one has logs and errors of connections, and the other has messages.
pub struct Queues {
    main: *mut rd_kafka_queue_t,
    messages: *mut rd_kafka_queue_t,
    /// Outlives the two.
    consumer: Arc<BaseConsumer<Silent>>,
}

// SAFETY: librdkafka locks a queue whenever it uses one.
unsafe impl Send for Queues {}

/// What one poll has given. The client's positions are beyond all its messages.
pub struct Polled {
    /// Each is owned, and is no error.
    messages: Vec<*mut rd_kafka_message_t>,
    /// Of their keys and values.
    pub bytes: usize,
    pub ends: Vec<PartitionEnd>,
    pub troubles: Vec<Trouble>,
    /// A topic may have been created again, and the messages may be of the new one.
    pub has_new_topic_id: bool,
    /// Outlives the messages.
    _consumer: Arc<BaseConsumer<Silent>>,
}

// SAFETY: any thread may destroy a message. Only the one that has polled looks at them: others just keep them alive.
unsafe impl Send for Polled {}
// SAFETY: likewise.
unsafe impl Sync for Polled {}

/// A message that lies in the client's memory.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    polled: &'a Arc<Polled>,
    native: *mut rd_kafka_message_t,
    pub topic: &'a str,
    pub partition: usize,
    pub offset: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
}

impl Queues {
    /// The consumer must have a `group.id`, and no partitions yet.
    pub fn of(consumer: Arc<BaseConsumer<Silent>>) -> Option<Self> {
        let client = consumer.client().native_ptr();
        // SAFETY: the client lives as long as `consumer`, and each handle is ours to destroy.
        let queues = unsafe {
            let messages = ptr::NonNull::new(sys::rd_kafka_queue_get_consumer(client))?.as_ptr();
            let main = sys::rd_kafka_queue_get_main(client);
            // The batch call would print the logs, and keep the errors to itself.
            sys::rd_kafka_queue_forward(main, ptr::null_mut());
            Self { main, messages, consumer }
        };
        // Those that were forwarded until now. An error of a connection recurs.
        queues.nothing().add_events(queues.messages);
        Some(queues)
    }

    fn nothing(&self) -> Polled {
        let (messages, ends, troubles) = Default::default();
        Polled { messages, bytes: 0, ends, troubles, has_new_topic_id: false, _consumer: self.consumer.clone() }
    }

    /// Up to `most` messages. It waits only for the first.
    pub fn poll(&self, most: usize, wait: Duration) -> Arc<Polled> {
        let mut polled = self.nothing();
        let first = if wait.is_zero() { 0 } else { polled.add_messages(self.messages, 1, wait) };
        if most > first {
            polled.add_messages(self.messages, most - first, Duration::ZERO);
        }
        // After the messages, since a new id is logged before anything is fetched under it.
        polled.add_events(self.main);
        polled.into()
    }
}

/// Closes the consumer, whose own way to do that would sleep for a tenth of a second.
impl Drop for Queues {
    fn drop(&mut self) {
        // SAFETY: the handles are ours, and their client still lives.
        unsafe {
            // A client that ends drops its unread messages by way of its main queue, and waits until they are gone.
            sys::rd_kafka_queue_forward(self.main, self.messages);
            sys::rd_kafka_queue_destroy(self.main);
            sys::rd_kafka_queue_destroy(self.messages);
        }
        if self.consumer.close_queue().is_ok() {
            while !self.consumer.closed() {
                self.consumer.poll(Duration::from_millis(1));
            }
        }
    }
}

impl Polled {
    /// Waits until it has `count` messages or errors, or the time is over. Returns how many it has got.
    fn add_messages(&mut self, queue: *mut rd_kafka_queue_t, count: usize, wait: Duration) -> usize {
        let (mut taken, milliseconds) = (vec![ptr::null_mut(); count], wait.as_millis().try_into().unwrap_or(i32::MAX));
        // SAFETY: there is room for `count` pointers.
        let count = unsafe { sys::rd_kafka_consume_batch_queue(queue, milliseconds, taken.as_mut_ptr(), count) };
        taken.truncate(count.try_into().unwrap_or(0));
        self.messages.reserve(taken.len());
        for &native in &taken {
            // SAFETY: each is a message that is ours. It is destroyed once: here, or when `self` is dropped.
            unsafe {
                let rd_kafka_message_t { err, rkt, partition, offset, key_len, len, .. } = *native;
                match Code::from(err) {
                    Code::NoError => {
                        self.messages.push(native);
                        self.bytes += key_len + len;
                        continue;
                    }
                    Code::PartitionEOF if !rkt.is_null() => {
                        let topic = text(sys::rd_kafka_topic_name(rkt));
                        self.ends.push(PartitionEnd { topic, partition: partition as usize, offset });
                    }
                    code => self.troubles.push((code, text(sys::rd_kafka_message_errstr(native)))),
                }
                sys::rd_kafka_message_destroy(native);
            }
        }
        taken.len()
    }

    /// Empties a queue that has no messages.
    fn add_events(&mut self, queue: *mut rd_kafka_queue_t) {
        // SAFETY: each event is ours, and its texts are copied before it is destroyed.
        unsafe {
            while let Some(event) = ptr::NonNull::new(sys::rd_kafka_queue_poll(queue, 0)).map(ptr::NonNull::as_ptr) {
                let (mut facility, mut line, mut level) = (ptr::null(), ptr::null(), 0);
                if sys::rd_kafka_event_type(event) == sys::RD_KAFKA_EVENT_ERROR {
                    let reason = text(sys::rd_kafka_event_error_string(event));
                    self.troubles.push((sys::rd_kafka_event_error(event).into(), reason));
                } else if sys::rd_kafka_event_log(event, &mut facility, &mut line, &mut level) == 0 {
                    self.has_new_topic_id |= tells_of_new_topic_id(&text(line));
                }
                sys::rd_kafka_event_destroy(event);
            }
        }
    }

    /// How many messages it has.
    pub fn count(&self) -> usize {
        self.messages.len()
    }

    /// In the order in which they were fetched.
    pub fn messages(self: &Arc<Self>) -> impl Iterator<Item = Message<'_>> {
        let mut last_topic = (ptr::null_mut(), "");
        self.messages.iter().map(move |&native| {
            // SAFETY: a message that is no error has a topic, and keeps that, its key and its value until it is destroyed.
            unsafe {
                let rd_kafka_message_t { rkt, partition, offset, key, key_len, payload, len, .. } = *native;
                if rkt != last_topic.0 {
                    last_topic = (rkt, CStr::from_ptr(sys::rd_kafka_topic_name(rkt)).to_str().unwrap_or_default());
                }
                let (topic, key, value) = (last_topic.1, bytes(key, key_len), bytes(payload, len));
                Message { polled: self, native, topic, partition: partition as usize, offset, key, value }
            }
        })
    }
}

impl Drop for Polled {
    fn drop(&mut self) {
        for &native in &self.messages {
            // SAFETY: it is ours, no `Message` is left of it, and its client still lives.
            unsafe { sys::rd_kafka_message_destroy(native) }
        }
    }
}

impl<'a> Message<'a> {
    /// What owns it.
    pub fn polled(&self) -> &'a Arc<Polled> {
        self.polled
    }

    /// librdkafka's own form of it.
    pub fn native(&self) -> *const rd_kafka_message_t {
        self.native
    }

    /// Whether `next` has the next offset of the same partition.
    pub fn is_just_before(&self, next: &Self) -> bool {
        next.offset == self.offset + 1 && next.partition == self.partition && ptr::eq(next.topic, self.topic)
    }

    /// Milliseconds since 1970.
    pub fn time(&self) -> Option<i64> {
        // SAFETY: the message lives, and the kind of its time need not be asked for.
        Some(unsafe { sys::rd_kafka_message_timestamp(self.native, ptr::null_mut()) }).filter(|time| *time != -1)
    }

    /// The names and values of its headers, without those whose names are not UTF-8.
    pub fn headers(&self) -> Vec<(&'a str, Option<&'a [u8]>)> {
        let (mut all, mut headers) = (ptr::null_mut(), Vec::new());
        // SAFETY: the headers belong to the message, and are not changed once they have been parsed.
        unsafe {
            if Code::from(sys::rd_kafka_message_headers(self.native, &mut all)) != Code::NoError {
                return headers;
            }
            let (mut name, mut value, mut length) = (ptr::null(), ptr::null(), 0);
            for at in 0..sys::rd_kafka_header_cnt(all) {
                if Code::from(sys::rd_kafka_header_get_all(all, at, &mut name, &mut value, &mut length))
                    == Code::NoError
                {
                    headers.extend(CStr::from_ptr(name).to_str().map(|name| (name, bytes(value, length))));
                }
            }
        }
        headers
    }
}

/// A topic's first id replaces one of zeros.
fn tells_of_new_topic_id(line: &str) -> bool {
    line.contains(" changed id from ") && !line.contains(" from AAAAAAAAAAAAAAAAAAAAAA")
}

/// # Safety
/// `start` is null, or is that of a C string.
unsafe fn text(start: *const c_char) -> String {
    // SAFETY: as the caller has promised.
    if start.is_null() { String::new() } else { unsafe { CStr::from_ptr(start) }.to_string_lossy().trim().to_owned() }
}

/// # Safety
/// `start` is null, or is that of `length` bytes which stay as they are for `'a`.
unsafe fn bytes<'a>(start: *const c_void, length: usize) -> Option<&'a [u8]> {
    // SAFETY: as the caller has promised.
    (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start.cast(), length) })
}
