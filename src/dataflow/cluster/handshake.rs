//! How the connection between two processes begins: both prove that they know the secret, and say who they are.
//!
//! Until the other side has proved it, only the TLS handshake and fields of a fixed size are read from it.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use aws_lc_rs::hmac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Membership;
use super::tls::{Tls, TlsStream};
use crate::base::error::{self, Error};
use crate::dataflow::wire;

const MAGIC: &[u8; 16] = b"lakerace link 2\n";
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

/// What the processes of one job have in common.
pub struct Credentials {
    tls: Tls,
    key: hmac::Key,
    process: usize,
    build: String,
    common: Common,
}

#[derive(Serialize, Deserialize)]
struct Common {
    processes: usize,
    once: bool,
    /// Each part is signed, as a pipeline may hold passwords.
    pipeline: BTreeMap<String, Vec<u8>>,
}

impl Common {
    /// Completes a sentence about the process that sent `theirs`.
    fn difference(&self, theirs: &Self) -> Option<String> {
        if self.processes != theirs.processes {
            return Some(format!("has {} `--hosts`, and this has {}", theirs.processes, self.processes));
        }
        if self.once != theirs.once {
            let (they, we) = if theirs.once { ("with", "without") } else { ("without", "with") };
            return Some(format!("was started {they} `--once`, and this {we} it; give it to all or to none"));
        }
        let mut parts = self.pipeline.keys().chain(theirs.pipeline.keys());
        let part = parts.find(|part| self.pipeline.get(*part) != theirs.pipeline.get(*part))?;
        Some(format!("runs another pipeline: they differ in `{part}`"))
    }
}

/// Why a greeting has failed.
pub enum Failure {
    /// Worth another try.
    Broken(io::Error),
    /// Completes a sentence about the other side.
    Refused(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

impl Credentials {
    /// Takes the secret as its key, and signs each part of the pipeline with it.
    pub fn new(membership: &Membership) -> error::Result<Self> {
        let Membership { hosts, process, secret, once, pipeline } = membership;
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
        // Messages have no format of their own, so two builds of one version must be told apart too.
        let size = std::env::current_exe().and_then(std::fs::metadata).map_or(0, |file| file.len());
        let build = format!("{} ({}, {size} bytes)", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
        let signed = |content: &str| hmac::sign(&key, format!("pipeline {content}").as_bytes()).as_ref().to_vec();
        let pipeline = pipeline.iter().map(|(part, content)| (part.clone(), signed(content))).collect();
        let common = Common { processes: hosts.len(), once: *once, pipeline };
        Ok(Self { tls: Tls::new().map_err(Error::internal)?, key, process: *process, build, common })
    }

    /// Returns which process the other side is, and the encrypted connection to it.
    pub fn greet(&self, mut socket: TcpStream, is_dialling: bool) -> Result<(usize, TlsStream), Failure> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(GREETING_TIMEOUT))?;
        let mut theirs = [0; MAGIC.len()];
        socket.write_all(MAGIC)?;
        socket.read_exact(&mut theirs)?;
        if theirs != *MAGIC {
            let why = if theirs.starts_with(b"lakerace") { "runs another version" } else { "is no lakerace process" };
            return Err(Failure::Refused(why.into()));
        }
        let mut stream = self.tls.begin(socket, is_dialling)?;

        // The role keeps a proof from being sent back as the other's.
        let proven = |is_dialling: bool| [&[u8::from(is_dialling)][..], &stream.binding].concat();
        let (own, other) = (proven(is_dialling), proven(!is_dialling));
        stream.writer.write_all(hmac::sign(&self.key, &own).as_ref())?;
        stream.writer.flush()?;
        let mut proof = [0; 32];
        stream.reader.read_exact(&mut proof)?;
        hmac::verify(&self.key, &other, &proof).map_err(|_| Failure::Refused("has another `runtime.secret`".into()))?;

        // Another build may greet in another form, and is understood as far as this.
        let build: String = exchange(&mut stream, &self.build)?;
        if build != self.build {
            return Err(Failure::Refused(format!("runs lakerace {build}, and this is {}", self.build)));
        }
        let (common, process): (Common, usize) = exchange(&mut stream, &(&self.common, self.process))?;
        stream.reader.socket.set_read_timeout(None)?;
        self.common.difference(&common).map_or(Ok((process, stream)), |why| Err(Failure::Refused(why)))
    }
}

/// Sends `own`, and receives what the other side sends in its place.
fn exchange<T: DeserializeOwned>(stream: &mut TlsStream, own: &impl Serialize) -> io::Result<T> {
    wire::send(&mut stream.writer, own)?;
    stream.writer.flush()?;
    wire::receive(&mut stream.reader)
}
