//! TLS on the egress port: with a derived key for the guard, and with the gateway's own certificate for anyone else.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use crate::net::crypto;
use crate::state::Keys;
use crate::trust::OwnCertificate;

/// The first byte of a handshake.
pub const HANDSHAKE: u8 = 0x16;

struct Certificates(Arc<Keys>, Option<Arc<OwnCertificate>>);

pub fn acceptor(keys: Arc<Keys>, own: Option<Arc<OwnCertificate>>) -> anyhow::Result<TlsAcceptor> {
    let builder = ServerConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_cert_resolver(Arc::new(Certificates(keys, own)));
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        hello.server_name().and_then(|name| self.0.port_certificate(name)).or_else(|| self.1.as_ref()?.current())
    }
}

impl std::fmt::Debug for Certificates {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Certificates")
    }
}
