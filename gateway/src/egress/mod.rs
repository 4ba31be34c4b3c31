//! The proxy that sandboxes reach the network through: HTTP, CONNECT and SOCKS5 on one port, with or without TLS, and one decision.

mod addresses;
mod gate;
mod guard;
mod http;
mod inject;
mod mint;
mod screen;
mod scrub;
mod session;
mod socks;
mod tls;
mod tunnel;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use sandgate_policies::{Host, HostPattern};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub use self::mint::Mint;
#[cfg(feature = "local")]
pub use self::mint::pem;
use crate::config::{self};
use crate::pipeline::Gateway;
use crate::trust::OwnCertificate;
use crate::upstream::{Dialer, Io, client_tls};

/// For each step of a connection's opening.
const OPENING_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Egress {
    gateway: Arc<Gateway>,
    names: BTreeMap<String, IpAddr>,
    dialer: Dialer,
    tls: TlsConnector,
    acceptor: TlsAcceptor,
    secrets: Vec<Arc<inject::Secret>>,
    inspected: Vec<HostPattern>,
    mint: Option<Mint>,
}

impl Egress {
    pub async fn open(
        gateway: &Arc<Gateway>,
        settings: &config::Egress,
        own: Option<Arc<OwnCertificate>>,
    ) -> anyhow::Result<Self> {
        let config = &gateway.config;
        let mut secrets = Vec::new();
        for (name, secret) in &settings.secrets {
            secrets.push(Arc::new(
                inject::Secret::open(name, secret, &config.dir).await.with_context(|| format!("secrets.{name}"))?,
            ));
        }
        let names = settings.hosts.iter().map(|(name, address)| Ok((Host::parse(name)?.to_string(), *address)));
        Ok(Self {
            gateway: gateway.clone(),
            names: names.collect::<anyhow::Result<_>>().context("hosts")?,
            dialer: Dialer::open(config).await?,
            tls: Arc::new(client_tls(config, None)?).into(),
            acceptor: tls::acceptor(gateway.keys.clone(), own)?,
            secrets,
            inspected: settings.inspect.clone(),
            mint: settings.ca_dir.as_ref().map(|dir| Mint::open(&config.path(dir), config)).transpose()?,
        })
    }

    pub async fn refresh(&self) -> anyhow::Result<()> {
        futures_util::future::join_all(self.secrets.iter().map(|secret| secret.refresh())).await.into_iter().collect()
    }
}

pub async fn serve(egress: Arc<Egress>, mut stream: TcpStream, socket: SocketAddr) {
    let Some(source) = egress.gateway.config.proxies.source_of(&mut stream, socket).await else { return };
    let mut stream: Box<dyn Io> = Box::new(stream);
    // At most TLS, inside a provider's SOCKS5, around a tool's own SOCKS5.
    for _ in 0..4 {
        let mut buffered = BufReader::with_capacity(1, stream);
        let Ok(Ok(&[first])) = timeout(OPENING_TIMEOUT, buffered.fill_buf()).await else { return };
        let inner = match first {
            tls::HANDSHAKE => match timeout(OPENING_TIMEOUT, egress.acceptor.accept(buffered)).await {
                Ok(Ok(secure)) => Some(Box::new(secure) as Box<dyn Io>),
                _ => None,
            },
            socks::VERSION => socks::serve(egress.clone(), Box::new(buffered), source).await,
            _ => return http::serve(egress, Box::new(buffered), source).await,
        };
        let Some(inner) = inner else { return };
        stream = inner;
    }
}
