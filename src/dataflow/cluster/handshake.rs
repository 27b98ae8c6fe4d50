//! How the connection between two processes begins: both prove that they know the secret, and say who they are.
//!
//! Until the other side has proved it, only fields of a fixed size are read from it. Nothing is encrypted.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};

use super::Membership;
use crate::dataflow::wire;

const MAGIC: &[u8; 16] = b"lakerace link 1\n";
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);

/// What the processes of one job have in common.
pub struct Credentials {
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
    pub fn new(membership: &Membership) -> Self {
        let Membership { hosts, process, secret, once, pipeline } = membership;
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
        // Messages have no format of their own, so two builds of one version must be told apart too.
        let size = std::env::current_exe().and_then(std::fs::metadata).map_or(0, |file| file.len());
        let build = format!("{} ({}, {size} bytes)", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
        let signed = |content: &str| hmac::sign(&key, format!("pipeline {content}").as_bytes()).as_ref().to_vec();
        let pipeline = pipeline.iter().map(|(part, content)| (part.clone(), signed(content))).collect();
        Self { key, process: *process, build, common: Common { processes: hosts.len(), once: *once, pipeline } }
    }

    /// Returns which process the other side is.
    pub fn greet(&self, mut stream: &TcpStream, is_dialling: bool) -> Result<usize, Failure> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(GREETING_TIMEOUT))?;
        let (mut challenge, mut theirs) = ([0; 32], [0; 32]);
        aws_lc_rs::rand::fill(&mut challenge).map_err(|_| io::Error::other("there are no random numbers"))?;
        stream.write_all(&[&MAGIC[..], &challenge].concat())?;
        stream.read_exact(&mut theirs[..MAGIC.len()])?;
        if !theirs.starts_with(MAGIC) {
            return Err(Failure::Refused("is no lakerace process".into()));
        }
        stream.read_exact(&mut theirs)?;
        // The role keeps a proof from being sent back as the other's.
        let proven =
            |is_dialling: bool, first: &[u8], second: &[u8]| [&[u8::from(is_dialling)], first, second].concat();
        stream.write_all(hmac::sign(&self.key, &proven(is_dialling, &theirs, &challenge)).as_ref())?;
        let mut proof = [0; 32];
        stream.read_exact(&mut proof)?;
        hmac::verify(&self.key, &proven(!is_dialling, &challenge, &theirs), &proof)
            .map_err(|_| Failure::Refused("has another `runtime.secret`".into()))?;

        // Another build may greet in another form, and is understood as far as this.
        wire::send(&mut stream, &self.build)?;
        let build: String = wire::receive(&mut stream)?;
        if build != self.build {
            return Err(Failure::Refused(format!("runs lakerace {build}, and this is {}", self.build)));
        }
        wire::send(&mut stream, &(&self.common, self.process))?;
        let (common, process): (Common, usize) = wire::receive(&mut stream)?;
        stream.set_read_timeout(None)?;
        self.common.difference(&common).map_or(Ok(process), |why| Err(Failure::Refused(why)))
    }
}
