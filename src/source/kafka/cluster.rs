//! Which brokers and topics a source reads, and the client's settings.

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;
use regex::Regex;

use crate::base::signal::Flag;

/// Without these, offsets could move or topics appear behind the job's back.
const FIXED: [(&str, &str); 5] = [
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("auto.offset.reset", "error"),
    ("enable.partition.eof", "true"),
    ("allow.auto.create.topics", "false"),
];
const PARTITION_FETCH_BYTES: &str = "max.partition.fetch.bytes";
const USUAL: [(&str, &str); 8] = [
    ("client.id", "lakerace"),
    ("isolation.level", "read_committed"),
    ("check.crcs", "true"),
    ("queued.max.messages.kbytes", "16384"),
    // Several chunks, so that few of them span two fetches.
    (PARTITION_FETCH_BYTES, "4194304"),
    ("fetch.queue.backoff.ms", "10"),
    ("fetch.wait.max.ms", "100"),
    ("reconnect.backoff.max.ms", "2000"),
];

/// A source's `topic`: names, and regular expressions.
#[derive(Clone)]
pub struct Topics {
    pub(super) names: Vec<String>,
    pub(super) patterns: Vec<Regex>,
}

impl Topics {
    /// Each is a name, a pattern with `*` and `?`, or a regular expression that begins with `^`.
    pub fn new(written: &[String]) -> Result<Self, String> {
        let (mut names, mut patterns) = (Vec::new(), Vec::new());
        let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-*?".contains(c);
        for one in written {
            let expression = match one.strip_prefix('^') {
                Some(expression) => expression.to_owned(),
                None if one.is_empty() || !one.chars().all(is_legal) => {
                    return Err(format!("{one:?} is no topic, nor a pattern such as `shop.*` or `^shop\\.(a|b)`"));
                }
                None if one.contains(['*', '?']) => regex::escape(one).replace(r"\*", ".*").replace(r"\?", "."),
                None => {
                    names.push(one.clone());
                    continue;
                }
            };
            patterns.push(Regex::new(&format!("^(?:{expression})$")).map_err(|error| error.to_string())?);
        }
        if written.is_empty() { Err("`topic` names no topic".into()) } else { Ok(Self { names, patterns }) }
    }

    /// Whether the source reads a topic. No pattern matches an internal one, whose name begins with `__`.
    pub fn includes(&self, topic: &str) -> bool {
        self.names.iter().any(|name| name == topic)
            || (!topic.starts_with("__") && self.patterns.iter().any(|pattern| pattern.is_match(topic)))
    }
}

/// What a client is made from: its settings, the topics, and the flag that stops its waiting.
#[derive(Clone)]
pub struct KafkaCluster {
    pub(super) config: ClientConfig,
    pub topics: Topics,
    pub stop: Flag,
}

impl KafkaCluster {
    /// With the fixed and the default settings. `brokers` has commas between its addresses.
    pub fn new(brokers: &str, group: &str, topics: Topics, stop: Flag) -> Self {
        let mut config = ClientConfig::new();
        for (key, value) in FIXED.into_iter().chain(USUAL).chain([("bootstrap.servers", brokers), ("group.id", group)])
        {
            config.set(key, value);
        }
        Self { config, topics, stop }
    }

    /// Sets one of the source's `properties`. Fails if lakerace reserves it, or librdkafka refuses it.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        if FIXED.iter().any(|(fixed, _)| *fixed == key) || ["bootstrap.servers", "metadata.broker.list"].contains(&key)
        {
            return Err(format!("lakerace sets `{key}` itself; see `brokers`, `start` and `on_gap`"));
        }
        if key == "debug" {
            return Err("the client's debug log is not shown".into());
        }
        // The error as a whole would repeat the value, which may be a secret.
        if let Err(error) = ClientConfig::new().set(key, value).create_native_config() {
            return Err(if let KafkaError::ClientConfig(_, why, ..) = error { why } else { format!("`{key}` is bad") });
        }
        // The client has two names for this, and would take either value.
        self.config.set(if key == "fetch.message.max.bytes" { PARTITION_FETCH_BYTES } else { key }, value);
        Ok(())
    }

    /// The client goes on at its old offsets in a topic that was created again, and tells only its debug log.
    pub(super) fn with_topic_log(&self) -> Self {
        let mut cluster = self.clone();
        cluster.config.set("debug", "topic").set_log_level(RDKafkaLogLevel::Debug);
        cluster
    }

    /// For a client that expects no message, and whose fetches the brokers should answer at once.
    pub(super) fn without_fetch_wait(&self) -> Self {
        let mut cluster = self.clone();
        cluster.config.set("fetch.wait.max.ms", "1");
        cluster
    }

    /// For a client that wants only the first message of each partition.
    pub(super) fn with_small_fetches(&self) -> Self {
        let mut cluster = self.clone();
        cluster.config.set(PARTITION_FETCH_BYTES, "65536");
        cluster
    }

    /// A setting's value, which is empty if it is not set.
    pub fn get(&self, key: &str) -> &str {
        self.config.get(key).unwrap_or_default()
    }

    /// Advice with the `kafka-acls.sh` command that lets the user read `resource`, such as `--topic orders`.
    pub fn acl_advice(&self, resource: &str) -> String {
        format!(
            "allow it with `kafka-acls.sh --bootstrap-server {} --add --allow-principal User:{} --operation Read {resource}`",
            self.get("bootstrap.servers"),
            self.config.get("sasl.username").unwrap_or("NAME")
        )
    }
}
