//! Outgoing connections, direct or through a corporate proxy, and the authorities that TLS trusts on them.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::task::{Context as Task, Poll};
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::BoxFuture;
use http::{HeaderValue, Uri};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use sandgate_adapters::wire::BoxError;
use sandgate_identity::Bundle;
use sandgate_policies::{Host, HostPattern};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tower::{Service, ServiceExt};

use crate::config::{Config, read_text};
use crate::net::{crypto, tuned};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Dialer {
    direct: HttpConnector,
    proxy: Option<Tunnel<HttpConnector>>,
    no_proxy: Arc<[HostPattern]>,
    /// A Unix socket that every URL leads to.
    pub(super) socket: Option<PathBuf>,
}

/// A connection, whatever carries it or it has been unwrapped from.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

impl Connection for Box<dyn Io> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Dialer {
    pub async fn open(config: &Config) -> anyhow::Result<Self> {
        let mut direct = HttpConnector::new();
        direct.enforce_http(false);
        // Finds a connection that a router has dropped while the provider itself lives.
        direct.set_keepalive(Some(config.upstream.silence));
        direct.set_keepalive_interval(Some(Duration::from_secs(5)));
        direct.set_keepalive_retries(Some(4));
        let proxy = match &config.upstream.proxy {
            Some(url) => Some(tunnel(&url.read(&config.dir).await?, direct.clone()).context("upstream.proxy")?),
            None => None,
        };
        Ok(Self { direct, proxy, no_proxy: config.upstream.no_proxy.as_slice().into(), socket: None })
    }

    pub fn is_proxied(&self, host: &Host, port: u16) -> bool {
        self.proxy.is_some() && !self.no_proxy.iter().any(|pattern| pattern.matches(host, port))
    }

    /// `target` has a port.
    pub async fn connect(&self, target: Uri, proxied: bool) -> Result<TcpStream, BoxError> {
        let connecting = async {
            Ok(tuned(match self.proxy.clone().filter(|_| proxied) {
                Some(proxy) => proxy.oneshot(target).await?.into_inner(),
                None => self.direct.clone().oneshot(target).await?.into_inner(),
            }))
        };
        tokio::time::timeout(CONNECT_TIMEOUT, connecting).await?
    }
}

impl Service<Uri> for Dialer {
    type Response = TokioIo<Box<dyn Io>>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Task) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        let dialer = self.clone();
        Box::pin(async move {
            if let Some(socket) = &dialer.socket {
                return Ok(TokioIo::new(Box::new(UnixStream::connect(socket).await?) as Box<dyn Io>));
            }
            let (host, port) =
                (url.host().unwrap_or_default(), if url.scheme_str() == Some("http") { 80 } else { 443 });
            let port = url.port_u16().unwrap_or(port);
            let proxied = dialer.is_proxied(&Host::parse(host)?, port);
            let stream = dialer.connect(format!("http://{host}:{port}").parse()?, proxied).await?;
            Ok(TokioIo::new(Box::new(stream) as Box<dyn Io>))
        })
    }
}

fn tunnel(url: &str, direct: HttpConnector) -> anyhow::Result<Tunnel<HttpConnector>> {
    let url: url::Url = url.parse()?;
    ensure!(url.scheme() == "http", "it must start with http://");
    let address = format!("http://{}:{}", url.host_str().unwrap_or_default(), url.port().unwrap_or(80));
    let tunnel = Tunnel::new(address.parse()?, direct);
    if url.username().is_empty() {
        return Ok(tunnel);
    }
    let pair: Vec<u8> =
        percent_decode_str(&format!("{}:{}", url.username(), url.password().unwrap_or_default())).collect();
    Ok(tunnel.with_auth(HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(pair)))?))
}

/// The system's authorities, those in `upstream.ca_file`, and those in `also`.
pub fn trusted_roots(config: &Config, also: Option<&Path>) -> anyhow::Result<RootCertStore> {
    static SYSTEM: LazyLock<RootCertStore> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots
    });
    let mut roots = SYSTEM.clone();
    for file in config.upstream.ca_file.as_deref().into_iter().chain(also) {
        let bundle =
            Bundle::parse(read_text(&config.path(file))?.as_bytes()).with_context(|| file.display().to_string())?;
        roots.add_parsable_certificates(bundle.roots().iter().cloned());
    }
    Ok(roots)
}

pub fn client_tls(config: &Config, also: Option<&Path>) -> anyhow::Result<ClientConfig> {
    Ok(ClientConfig::builder_with_provider(crypto())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(trusted_roots(config, also)?)
        .with_no_client_auth())
}

/// Makes `tls` present the chain and key in `pem`.
pub fn present(tls: &mut ClientConfig, pem: &str) -> anyhow::Result<()> {
    let chain = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    let chain = chain.filter(|chain| !chain.is_empty()).context("it holds no PEM certificate")?;
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).ok().context("it holds no unencrypted PEM key")?;
    let certified = rustls::sign::CertifiedKey::from_der(chain, key, &crypto())?;
    tls.client_auth_cert_resolver = Arc::new(rustls::sign::SingleCertAndKey::from(certified));
    Ok(())
}
