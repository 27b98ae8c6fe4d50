//! Requests to one bucket, which block and are tried again.

use std::error::Error as _;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::client::HttpError;
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{BackoffConfig, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion};

use super::options::{Secrets, with_environment, without_credentials};
use crate::base::error::{Error, Result};
use crate::storage::runtime::{Pending, RENEWALS, runtime};

/// How long a request is tried for.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LAST_PAUSE: Duration = Duration::from_secs(5);

/// An object store that also takes uploads in parts.
pub trait Bucket: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Bucket for T {}

/// The client of one bucket or container, which all tables in it share.
pub struct BucketClient {
    bucket: Arc<dyn Bucket>,
    pub url: String,
    pub lease: Duration,
    pub lost: Arc<OnceLock<String>>,
    pub renewals: tokio::sync::Semaphore,
    has_conditions: AtomicBool,
    secrets: Secrets,
}

fn causes(error: &object_store::Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(error.source(), |cause| (*cause).source())
}

fn is_of_connection(error: &object_store::Error) -> bool {
    // A request that cannot be built, as for `http://` without `allow_http`, has no kind of its own.
    causes(error).any(|cause| {
        cause.downcast_ref::<HttpError>().is_some_and(|error| !error.to_string().contains("builder error"))
    })
}

/// Why a client cannot be built. The HTTP client keeps its reason in the last cause.
fn refusal(url: &str, error: &object_store::Error, secrets: &Secrets) -> Error {
    let reason = causes(error).last().map_or_else(|| error.to_string(), ToString::to_string);
    Error::Usage(match reason.contains("CA certificates") {
        true => format!("{url} needs root certificates, and none are installed; install `ca-certificates`"),
        false if error.to_string().contains(&reason) => {
            format!("the options for {url} do not fit: {}", secrets.hide(error))
        }
        false => format!("the options for {url} do not fit: {}: {}", secrets.hide(error), secrets.hide(reason)),
    })
}

fn to_io(error: object_store::Error, secrets: &Secrets) -> io::Error {
    use object_store::Error::*;
    match error {
        NotFound { source, .. } if source.to_string().contains("NoSuchBucket") => {
            io::Error::other("there is no such bucket")
        }
        NotFound { .. } => io::Error::new(ErrorKind::NotFound, "there is no such object"),
        AlreadyExists { .. } | Precondition { .. } => {
            io::Error::new(ErrorKind::AlreadyExists, "it was changed meanwhile")
        }
        NotImplemented { .. } | NotSupported { .. } => io::Error::new(ErrorKind::Unsupported, secrets.hide(error)),
        PermissionDenied { .. } | Unauthenticated { .. } => {
            let text = format!("{}; check the credentials and what they may do", secrets.hide(error));
            io::Error::new(ErrorKind::PermissionDenied, text)
        }
        other => io::Error::other(secrets.hide(other)),
    }
}

fn is_plain_url(text: &str) -> bool {
    url::Url::parse(text).is_ok_and(|url| url.has_host()) && !text.contains(['?', '#', ' '])
}

macro_rules! build {
    ($builder:expr, $url:expr, $options:expr) => {{
        let backoff = BackoffConfig { init_backoff: FIRST_PAUSE, max_backoff: LAST_PAUSE, base: 3.0 };
        let retry = RetryConfig { backoff, max_retries: 30, retry_timeout: RETRY_TIMEOUT };
        // An option that this store does not know is another store's.
        let known = $options.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value)));
        let builder = known.fold($builder, |builder, (key, value)| builder.with_config(key, value));
        builder.with_url($url).with_retry(retry).build().map(|bucket| Arc::new(bucket) as Arc<dyn Bucket>)
    }};
}

impl BucketClient {
    /// Connects to nothing yet. `lease` is how long a lease lasts, and `lost` is set once one is taken over.
    pub fn new(url: &str, options: &[(String, String)], lease: Duration, lost: Arc<OnceLock<String>>) -> Result<Self> {
        // The dependencies bring two providers, and rustls will not choose between them.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let mut options = with_environment(options, Self::knows_option);
        let secrets = Secrets::of(&options);
        for (name, value) in options.iter_mut().filter(|(name, _)| name.contains("endpoint")) {
            *value = without_credentials(value);
            // The client would panic, and quote it.
            if !value.is_empty() && !is_plain_url(value) {
                return Err(Error::Usage(format!(
                    "{name} must be a URL such as https://host:port, with no `?` or `#`"
                )));
            }
        }
        let is_set = |part: &str, check: fn(&str) -> bool| {
            options.iter().any(|(name, value)| name.contains(part) && check(value))
        };
        let is_true = |value: &str| ["1", "true", "on", "yes", "y"].contains(&value.to_lowercase().as_str());
        // The client would say no more than "builder error".
        if is_set("endpoint", |value| value.starts_with("http://")) && !is_set("allow_http", is_true) {
            return Err(Error::Usage(format!(
                "the endpoint of {url} has no TLS; to allow that, set aws_allow_http or azure_allow_http to true"
            )));
        }
        let bucket = match url.split_once("://").unwrap_or_default().0 {
            // A bulk delete's reply names the objects, and the client retries any reply with `SlowDown` in it.
            "s3" | "s3a" => build!(AmazonS3Builder::from_env().with_disable_bulk_delete(true), url, options),
            "gs" => build!(GoogleCloudStorageBuilder::from_env(), url, options),
            "az" | "abfs" | "abfss" => build!(MicrosoftAzureBuilder::from_env(), url, options),
            other => {
                return Err(Error::Usage(format!("{other}:// is none of s3://, gs://, az://, hdfs:// and file://")));
            }
        };
        let bucket = bucket.map_err(|error| refusal(url, &error, &secrets))?;
        Ok(Self {
            bucket,
            url: url.to_owned(),
            lease,
            lost,
            renewals: tokio::sync::Semaphore::new(RENEWALS),
            has_conditions: false.into(),
            secrets,
        })
    }

    /// How long the store wants between two writes of one object.
    pub fn write_interval(&self) -> Duration {
        if self.url.starts_with("gs:") { Duration::from_secs(1) } else { Duration::ZERO }
    }

    /// Whether the URL has one of Azure's schemes.
    pub fn is_azure(&self) -> bool {
        self.url.starts_with("az:") || self.url.starts_with("abfs")
    }

    /// Whether `object_store` has an option of this name for S3, Google Cloud Storage or Azure.
    pub fn knows_option(name: &str) -> bool {
        name.parse::<AmazonS3ConfigKey>().is_ok()
            || name.parse::<GoogleConfigKey>().is_ok()
            || name.parse::<AzureConfigKey>().is_ok()
    }

    /// `request` must be safe to repeat. `object_store` itself gives up on some whose reply was lost.
    pub fn start<T: Send + 'static, F: Future<Output = object_store::Result<T>> + Send>(
        &self,
        key: &str,
        request: impl Fn(Arc<dyn Bucket>, Path) -> F + Send + 'static,
    ) -> io::Result<Pending<T>> {
        // `Path::from` would encode a partition's name a second time.
        let (bucket, path) = (self.bucket.clone(), Path::parse(key).map_err(io::Error::other)?);
        let runtime = runtime()?;
        let secrets = self.secrets.clone();
        Ok(Pending(runtime.spawn(async move {
            let (began, mut pause) = (Instant::now(), FIRST_PAUSE);
            loop {
                match request(bucket.clone(), path.clone()).await {
                    Err(error) if began.elapsed() < RETRY_TIMEOUT && is_of_connection(&error) => {}
                    done => return done.map_err(|error| to_io(error, &secrets)),
                }
                tokio::time::sleep(pause).await;
                pause = LAST_PAUSE.min(pause * 3);
            }
        })))
    }

    /// Reads a whole object, with the version that [`Self::swap`] can expect.
    pub fn get(&self, key: &str) -> io::Result<(Bytes, UpdateVersion)> {
        let get = |bucket: Arc<dyn Bucket>, path| async move {
            let found = bucket.get(&path).await?;
            let version = UpdateVersion { e_tag: found.meta.e_tag.clone(), version: found.meta.version.clone() };
            Ok((found.bytes().await?, version))
        };
        self.start(key, get)?.wait()
    }

    /// Writes a whole object in one request, and gives its new version.
    pub fn put(&self, key: &str, content: Bytes, mode: PutMode) -> io::Result<UpdateVersion> {
        let put = move |bucket: Arc<dyn Bucket>, path| {
            let (content, mode) = (content.clone(), mode.clone());
            async move { bucket.put_opts(&path, content.into(), mode.into()).await }
        };
        self.start(key, put)?.wait().map(UpdateVersion::from)
    }

    /// Writes only over the version `expected`, or where there is none. Otherwise gives what is there instead.
    pub fn swap(&self, key: &str, content: Bytes, expected: Option<UpdateVersion>) -> io::Result<Swap> {
        match self.put(key, content.clone(), expected.map_or(PutMode::Create, PutMode::Update)) {
            Ok(version) => Ok(Swap::Done(version)),
            Err(error) if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) => match self.get(key)
            {
                // An earlier try took effect, and its reply was lost.
                Ok((found, version)) if found == content => Ok(Swap::Done(version)),
                Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
                found => Ok(Swap::Refused(found.ok())),
            },
            Err(error) => Err(error),
        }
    }

    /// A missing object is no error.
    pub fn delete(&self, key: &str) -> io::Result<()> {
        match self.start(key, |bucket, path| async move { bucket.delete(&path).await })?.wait() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            done => done,
        }
    }

    /// Some stores accept a condition and write all the same. It is tried once, on an object named `key`.
    pub fn check_conditions(&self, key: &str) -> io::Result<()> {
        if self.has_conditions.load(Ordering::Acquire) {
            return Ok(());
        }
        let swap = |content: &'static str, expected| self.swap(key, content.into(), expected);
        let is_refused = |mode| match self.put(key, "refused".into(), mode) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(true),
            outcome => outcome.map(|_| false),
        };
        let try_them = || {
            let Swap::Done(first) = swap("first", None)? else { return Ok(false) };
            let Swap::Done(_) = swap("second", Some(first.clone()))? else { return Ok(false) };
            Ok(is_refused(PutMode::Create)? && is_refused(PutMode::Update(first))?)
        };
        let are_kept = try_them().or_else(|error: io::Error| {
            if error.kind() == ErrorKind::Unsupported || error.to_string().contains("501 Not Implemented") {
                Ok(false)
            } else {
                Err(error)
            }
        })?;
        self.delete(key)?;
        self.has_conditions.store(are_kept, Ordering::Release);
        let why =
            "the store lacks conditional puts (If-None-Match and If-Match), which keep a table from having two writers";
        if are_kept { Ok(()) } else { Err(io::Error::new(ErrorKind::Unsupported, why)) }
    }
}

/// How a conditional put ended: with the new version, or refused, with what is there if anything is.
pub enum Swap {
    Done(UpdateVersion),
    Refused(Option<(Bytes, UpdateVersion)>),
}
