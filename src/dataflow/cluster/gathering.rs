//! How the processes find each other at the start: each dials those before it, and takes the calls of the rest.

use std::collections::HashMap;
use std::io;
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Membership;
use super::handshake::{Credentials, Failure};
use super::tls::TlsStream;
use crate::base::error::{Error, Result};
use crate::base::signal::Flag;

/// How long the processes wait for each other.
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(120);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Between two tries it waits for a tenth of the time so far, within these bounds.
const LEAST_PAUSE: Duration = Duration::from_millis(2);
const MOST_PAUSE: Duration = Duration::from_millis(100);
/// How many callers may be proving themselves at once. The rest are hung up on, and a peer calls again.
const MOST_CALLERS: usize = 256;

/// The calls that have been answered, by the caller's process.
type Calls = Arc<Mutex<HashMap<usize, TlsStream>>>;

/// A socket for each process but this one. `None` if `stop` is raised first.
pub fn gather(membership: &Membership, stop: &Flag) -> Result<Option<Vec<Option<TlsStream>>>> {
    let credentials = Arc::new(Credentials::new(membership)?);
    let calls = listen(&membership.hosts[membership.process], credentials.clone())?;
    log::info!("process {} of {}: waiting for the others", membership.process, membership.hosts.len());
    let began = Instant::now();
    let mut sockets = Vec::new();
    while let Some(host) = membership.hosts.get(sockets.len()) {
        let other = sockets.len();
        let attempt = match other.cmp(&membership.process) {
            std::cmp::Ordering::Equal => Ok(None),
            std::cmp::Ordering::Less => dial(host, other, &credentials).map(Some),
            std::cmp::Ordering::Greater => match calls.lock().remove(&other) {
                Some(socket) => Ok(Some(socket)),
                None => Err(io::Error::other("it has not called").into()),
            },
        };
        let (name, pause) = (membership.name(other), (began.elapsed() / 10).clamp(LEAST_PAUSE, MOST_PAUSE));
        match attempt {
            Ok(socket) => sockets.push(socket),
            Err(Failure::Refused(why)) => return Err(Error::Refused(format!("{name} {why}"))),
            Err(Failure::Broken(problem)) if began.elapsed() >= JOIN_TIMEOUT => {
                let seconds = JOIN_TIMEOUT.as_secs();
                return Err(Error::Refused(format!("{name} has not joined within {seconds} s: {problem}")));
            }
            Err(Failure::Broken(_)) if stop.is_raised_within(pause) => return Ok(None),
            Err(Failure::Broken(_)) => {}
        }
    }
    Ok(Some(sockets))
}

/// Answers for as long as the process runs, so that its port stays its own.
fn listen(host: &str, credentials: Arc<Credentials>) -> Result<Calls> {
    let listener = TcpListener::bind(host).map_err(|error| {
        Error::Refused(format!("cannot listen on {host}, this process's entry in --hosts: {error}"))
    })?;
    let calls = Calls::default();
    let answered = calls.clone();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            // Each caller's thread holds the credentials.
            if Arc::strong_count(&credentials) <= MOST_CALLERS {
                let (credentials, calls) = (credentials.clone(), answered.clone());
                std::thread::spawn(move || answer(socket, &credentials, &calls));
            }
        }
    });
    Ok(calls)
}

fn answer(socket: TcpStream, credentials: &Credentials, calls: &Calls) {
    let address = socket.peer_addr().map_or("a caller".into(), |address| address.to_string());
    match credentials.greet(socket, false) {
        Ok((process, stream)) => drop(calls.lock().insert(process, stream)),
        Err(Failure::Refused(why)) => log::warn!("{address} was turned away, as it {why}"),
        // A port scan, or a check of whether the port is open.
        Err(Failure::Broken(_)) => {}
    }
}

fn dial(host: &str, process: usize, credentials: &Credentials) -> Result<TlsStream, Failure> {
    let mut connected = Err(io::Error::other("its name has no address"));
    for address in host.to_socket_addrs()? {
        connected = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT);
        if connected.is_ok() {
            break;
        }
    }
    match credentials.greet(connected?, true)? {
        (answered, stream) if answered == process => Ok(stream),
        (answered, _) => Err(Failure::Refused(format!("was started with --process {answered}"))),
    }
}
