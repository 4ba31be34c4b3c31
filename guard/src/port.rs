//! The way to the gateway's egress port, which may lead over the internet.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::net::sockopt;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, Error, SignatureScheme};
use sandgate_guard_protocol::{Launch, PortKey};

use crate::gateway::lock;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A gateway that acknowledges nothing for this long is lost. One that only thinks, or waits for an approval, is not.
pub const SILENCE: Duration = Duration::from_secs(20);
const CHUNK: usize = 16 << 10;

#[derive(Clone)]
pub struct Port {
    addresses: Vec<SocketAddr>,
    key: Option<PortKey>,
}

/// Accepts a handshake that this key signed, whatever the certificate says.
#[derive(Debug)]
struct Pinned(Vec<u8>);

impl Port {
    pub fn of(launch: &Launch) -> Self {
        Self { addresses: [&[launch.gateway][..], &launch.more_addresses].concat(), key: launch.port_key.clone() }
    }

    /// A socket that carries plain text. Two threads stand between it and TLS, so that it can be read and written at once.
    /// It ends once what it has sent goes unacknowledged for `patience`.
    pub fn connect(&self, patience: Option<Duration>) -> io::Result<UnixStream> {
        let mut tried = self.addresses.iter().map(|address| TcpStream::connect_timeout(address, CONNECT_TIMEOUT));
        let first = tried.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
        let mut far = first.or_else(|error| tried.flatten().next().ok_or(error))?;
        far.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&far, true)?;
        sockopt::set_tcp_keepidle(&far, SILENCE / 2)?;
        sockopt::set_tcp_keepintvl(&far, SILENCE / 4)?;
        sockopt::set_tcp_user_timeout(&far, patience.unwrap_or_default().as_millis() as u32)?;
        let Some(key) = &self.key else { return Ok(OwnedFd::from(far).into()) };

        let mut tls = client(key).map_err(io::Error::other)?;
        far.set_read_timeout(Some(CONNECT_TIMEOUT))?;
        while tls.is_handshaking() {
            tls.complete_io(&mut far)?;
        }
        far.set_read_timeout(None)?;
        let (near, theirs) = UnixStream::pair()?;
        let outward = Arc::new((Mutex::new(tls), near, far));
        let inward = outward.clone();
        std::thread::Builder::new().spawn(move || {
            let (tls, near, far) = &*outward;
            if encrypt(tls, near, far).is_err() {
                let _ = (near.shutdown(Shutdown::Both), far.shutdown(Shutdown::Both));
            }
        })?;
        std::thread::Builder::new().spawn(move || {
            let (tls, near, far) = &*inward;
            near.shutdown(if decrypt(tls, near, far).is_ok() { Shutdown::Write } else { Shutdown::Both })
        })?;
        Ok(theirs)
    }
}

#[expect(deprecated, reason = "rustls's other provider would make the guard several times as large")]
fn crypto() -> CryptoProvider {
    ring::default_provider()
}

fn client(key: &PortKey) -> Result<ClientConnection, Box<dyn std::error::Error + Send + Sync>> {
    let config = ClientConfig::builder_with_provider(crypto().into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Pinned(BASE64_STANDARD.decode(&key.public)?)))
        .with_no_client_auth();
    Ok(ClientConnection::new(config.into(), key.name.clone().try_into()?)?)
}

fn encrypt(tls: &Mutex<ClientConnection>, mut near: &UnixStream, mut far: &TcpStream) -> io::Result<()> {
    let (mut plain, mut sealed) = (vec![0; CHUNK], Vec::new());
    loop {
        let length = near.read(&mut plain)?;
        let mut tls = lock(tls);
        match plain.get(..length).unwrap_or_default() {
            [] => tls.send_close_notify(),
            text => tls.writer().write_all(text)?,
        }
        while tls.wants_write() {
            tls.write_tls(&mut sealed)?;
        }
        drop(tls);
        far.write_all(&sealed)?;
        sealed.clear();
        if length == 0 {
            return far.shutdown(Shutdown::Write);
        }
    }
}

fn decrypt(tls: &Mutex<ClientConnection>, mut near: &UnixStream, mut far: &TcpStream) -> io::Result<()> {
    let (mut sealed, mut plain) = (vec![0; CHUNK], Vec::new());
    loop {
        let length = far.read(&mut sealed)?;
        let (mut unread, mut tls) = (sealed.get(..length).unwrap_or_default(), lock(tls));
        let ended = loop {
            tls.read_tls(&mut unread)?;
            tls.process_new_packets().map_err(io::Error::other)?;
            match tls.reader().read_to_end(&mut plain) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => break Some(Err(error)),
                Err(_) if unread.is_empty() => break None,
                Err(_) => {}
                Ok(_) => break Some(Ok(())),
            }
        };
        drop(tls);
        near.write_all(&plain)?;
        plain.clear();
        if let Some(ended) = ended {
            return ended;
        }
    }
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(Error::General("the egress port speaks TLS 1.3".into()))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        _: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = crypto().signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &self.0.as_slice().into(), signature, &algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }
}
