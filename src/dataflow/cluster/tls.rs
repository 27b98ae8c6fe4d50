//! TLS 1.3 on the connection between two processes, with nothing to set up.
//!
//! The listening side has a key that lasts as long as its process, which the dialling side takes on trust. Both then
//! prove that they know the secret, by signing a value that only the two ends of this one session have. So whoever
//! stands between them has two sessions, and can prove nothing in either.

use std::io::{self, BufRead, IoSlice, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use aws_lc_rs::signature::Ed25519KeyPair;
use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, ServerConfig, ServerConnection, SignatureScheme,
};
use socket2::SockRef;

/// How much is taken from the socket at once.
const READ_BYTES: usize = 256 << 10;
const BINDING_LABEL: &[u8] = b"EXPORTER-Channel-Binding";

/// What begins sessions, on either side.
pub struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Tls {
    /// With a new key.
    pub fn new() -> Result<Self, Box<dyn std::error::Error>> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let key = PrivatePkcs8KeyDer::from(Ed25519KeyPair::generate()?.to_pkcs8v1()?.as_ref().to_vec());
        let key = provider.key_provider.load_private_key(key.into())?;
        let public = key.public_key().ok_or("a key has no public part")?.to_vec();
        let keys = AlwaysResolvesServerRawPublicKeys::new(Arc::new(CertifiedKey::new(vec![public.into()], key)));
        let server = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[&TLS13])?;
        let client = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[&TLS13])?;
        let mut client =
            client.dangerous().with_custom_certificate_verifier(Arc::new(AnyKey(provider))).with_no_client_auth();
        client.resumption = rustls::client::Resumption::disabled();
        Ok(Self {
            client: client.into(),
            server: server.with_no_client_auth().with_cert_resolver(Arc::new(keys)).into(),
        })
    }

    /// Does the handshake, which blocks.
    pub fn begin(&self, mut socket: TcpStream, is_dialling: bool) -> io::Result<TlsStream> {
        let session = match is_dialling {
            true => ClientConnection::new(self.client.clone(), socket.peer_addr()?.ip().into()).map(Connection::from),
            false => ServerConnection::new(self.server.clone()).map(Connection::from),
        };
        let mut session = session.map_err(io::Error::other)?;
        session.set_buffer_limit(None);
        while session.is_handshaking() {
            session.complete_io(&mut socket)?;
        }
        let binding = session.export_keying_material([0; 32], BINDING_LABEL, None).map_err(io::Error::other)?;
        let session = Arc::new(Mutex::new(session));
        let reader = TlsReader {
            socket: socket.try_clone()?,
            session: session.clone(),
            records: vec![0; READ_BYTES],
            length: 0,
            taken: 0,
        };
        Ok(TlsStream { reader, writer: TlsWriter { socket, session, records: Vec::new() }, binding })
    }
}

/// A session whose two directions can be used by two threads.
pub struct TlsStream {
    pub reader: TlsReader,
    pub writer: TlsWriter,
    /// The same at both ends of this session, and in no other.
    pub binding: [u8; 32],
}

/// The receiving direction. It never holds the session while it waits for the socket.
pub struct TlsReader {
    pub socket: TcpStream,
    session: Arc<Mutex<Connection>>,
    /// What has come from the socket, its length, and how much of that the session has.
    records: Vec<u8>,
    length: usize,
    taken: usize,
}

impl Read for TlsReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_with(|mut plain| plain.read(buffer))
    }
}

impl TlsReader {
    /// Appends exactly so many bytes. Unlike `read_exact`, this needs no buffer of zeros.
    pub fn append_to(&mut self, bytes: &mut Vec<u8>, count: usize) -> io::Result<()> {
        let length = bytes.len() + count;
        while bytes.len() < length {
            let appended = self.read_with(|mut plain| {
                let ready = plain.fill_buf()?;
                let count = ready.len().min(length - bytes.len());
                bytes.extend_from_slice(&ready[..count]);
                plain.consume(count);
                Ok(count)
            });
            match appended {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Gives `read` what has been decrypted, and waits for more until that has taken some. 0 at the socket's end.
    fn read_with(&mut self, mut read: impl FnMut(rustls::Reader) -> io::Result<usize>) -> io::Result<usize> {
        loop {
            let mut session = self.session.lock();
            match read(session.reader()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read,
            }
            if self.taken < self.length {
                self.taken += session.read_tls(&mut &self.records[self.taken..self.length])?;
                session.process_new_packets().map_err(io::Error::other)?;
                continue;
            }
            drop(session);
            (self.taken, self.length) = (0, self.socket.read(&mut self.records)?);
            if self.length == 0 {
                return Ok(0);
            }
        }
    }
}

/// The sending direction, which does not either.
pub struct TlsWriter {
    socket: TcpStream,
    session: Arc<Mutex<Connection>>,
    records: Vec<u8>,
}

/// What is written is encrypted at once, and sent by `flush`.
impl Write for TlsWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.session.lock().writer().write(bytes)
    }

    /// Fills its records across the pieces.
    fn write_vectored(&mut self, pieces: &[IoSlice]) -> io::Result<usize> {
        self.session.lock().writer().write_vectored(pieces)
    }

    /// Only what the socket does not take at once is copied, to be sent without the session.
    fn flush(&mut self) -> io::Result<()> {
        self.records.clear();
        let mut session = self.session.lock();
        while session.wants_write() {
            // An error other than a full buffer comes again from the write that waits.
            if matches!(session.write_tls(&mut WithoutWaiting(&self.socket)), Ok(0) | Err(_)) {
                break;
            }
        }
        while session.wants_write() {
            session.write_tls(&mut self.records)?;
        }
        drop(session);
        self.socket.write_all(&self.records)
    }
}

/// Writes only what the socket has room for. Its other direction goes on blocking.
struct WithoutWaiting<'a>(&'a TcpStream);

impl Write for WithoutWaiting<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, pieces: &[IoSlice]) -> io::Result<usize> {
        SockRef::from(self.0).send_vectored_with_flags(pieces, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Checks that the other side has the key that it shows, and not whose that is.
#[derive(Debug)]
struct AnyKey(Arc<CryptoProvider>);

impl ServerCertVerifier for AnyKey {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        key: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature_with_raw_key(
            message,
            &key.as_ref().into(),
            signature,
            &self.0.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

#[cfg(test)]
pub mod tests {
    use std::net::TcpListener;

    use super::*;

    /// The two ends of a session on loopback.
    pub fn connected() -> [TlsStream; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let dialled = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let dialling = std::thread::spawn(|| Tls::new().unwrap().begin(dialled, true).unwrap());
        let answered = Tls::new().unwrap().begin(listener.accept().unwrap().0, false).unwrap();
        [dialling.join().unwrap(), answered]
    }

    #[test]
    fn a_full_socket_loses_nothing_and_does_not_hold_up_the_other_direction() {
        let [mut near, mut far] = connected();
        SockRef::from(&near.writer.socket).set_send_buffer_size(64 << 10).unwrap();
        SockRef::from(&far.reader.socket).set_recv_buffer_size(256 << 10).unwrap();
        let sent: Vec<u8> = (0..4 << 20).map(|at| (at % 251) as u8).collect();
        near.writer.write_all(&sent).unwrap();
        let flushing = std::thread::spawn(move || near.writer.flush().unwrap());
        // The flush has begun, and cannot end before the rest is read.
        let (mut received, mut answer) = (Vec::new(), Vec::new());
        far.reader.append_to(&mut received, 1).unwrap();

        far.writer.write_all(b"passes").and_then(|()| far.writer.flush()).unwrap();
        near.reader.append_to(&mut answer, 6).unwrap();
        assert_eq!(answer, b"passes");
        assert!(!flushing.is_finished());

        far.reader.append_to(&mut received, sent.len() - 1).unwrap();
        assert!(received == sent);
        flushing.join().unwrap();
    }
}
