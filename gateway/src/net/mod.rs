//! Sockets and HTTP connections, for every port that the process listens on.

mod connection;
mod drain;
mod listener;
mod prefixed;
mod proxied;
mod socket;
mod strangers;

use std::net::IpAddr;
use std::sync::Arc;

use http::StatusCode;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::CertificateDer;
use sandgate_adapters::wire::{Response, full};

pub use self::connection::serve_http;
pub use self::listener::{Lifecycle, accept, bind};
pub use self::prefixed::Prefixed;
pub use self::proxied::MeshIdentity;
pub use self::socket::tuned;
pub use self::strangers::welcome;

/// How much of one HTTP/2 stream may be in flight.
pub const STREAM_WINDOW: u32 = 512 << 10;

/// The other end of a connection, or whoever is behind the proxy there.
pub struct Peer {
    pub ip: IpAddr,
    /// Leaf first. The handshake has proved only that the peer holds the leaf's key.
    pub certificates: Vec<CertificateDer<'static>>,
    pub mesh: Option<MeshIdentity>,
}

impl Peer {
    /// One that has shown nothing.
    pub fn at(ip: IpAddr) -> Self {
        Self { ip, certificates: Vec::new(), mesh: None }
    }
}

pub fn text(status: StatusCode, line: &str) -> Response {
    let mut response = Response::new(full(format!("{line}\n")));
    *response.status_mut() = status;
    response
}

pub fn crypto() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}
