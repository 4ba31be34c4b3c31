//! Pooled connections to a provider, and the watch kept on them.

mod answered;
mod dial;
mod watch;
mod webhook;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use http::{Method, Uri, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;
use rustls::ClientConfig;
use sandgate_adapters::Refusal;
use sandgate_adapters::wire::{Body, Request, Response, empty, outbound, read_reply};

pub use self::answered::Answered;
use self::answered::Sent;
pub use self::dial::{Dialer, Io, client_tls};
pub use self::watch::{ByteCounts, Interrupts};
use self::watch::{Watch, Watched};
pub use self::webhook::Webhook;
use crate::config::{Config, Provider};
use crate::net::STREAM_WINDOW;

/// An HTTP/2 server caps a connection's streams, often at 100, and an exec holds one for as long as it runs.
const STREAMS_PER_CLIENT: usize = 64;

type Client = legacy::Client<HttpsConnector<Dialer>, Body>;

/// What carries calls to a provider. Tests put their own in its place.
#[async_trait]
pub trait Transport: Send + Sync {
    /// Sends a call. Both of its bodies are counted, and end in an error if it is interrupted or the host dies.
    async fn exchange(
        self: Arc<Self>,
        request: Request,
        interrupts: Interrupts,
        moved: Arc<ByteCounts>,
    ) -> Result<Response, Refusal>;
}

pub struct Upstream {
    dialer: Dialer,
    tls: Arc<ClientConfig>,
    silence: Duration,
    clients: Mutex<HashMap<Protocol, Vec<Arc<Client>>>>,
    /// By host.
    probes: Mutex<HashMap<String, Arc<Probe>>>,
}

/// When a host was last probed, and whether it answered.
type Probe = tokio::sync::Mutex<Option<(Instant, bool)>>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Protocol {
    Either,
    /// For upgrades.
    Http1,
    /// For gRPC, with or without TLS.
    Http2,
}

/// A place on one client's connections, held until the reply has ended.
struct Lease {
    upstream: Arc<Upstream>,
    client: Arc<Client>,
    url: Uri,
}

impl Upstream {
    pub async fn open(config: &Config, ca_file: Option<&Path>) -> anyhow::Result<Arc<Self>> {
        Self::with_tls(config, client_tls(config, ca_file)?).await
    }

    pub async fn with_tls(config: &Config, tls: ClientConfig) -> anyhow::Result<Arc<Self>> {
        Ok(Self::new(config, Dialer::open(config).await?, tls))
    }

    pub async fn for_account(config: &Config, account: &Provider) -> anyhow::Result<Arc<Self>> {
        let (mut dialer, mut tls) = (Dialer::open(config).await?, client_tls(config, account.ca_file.as_deref())?);
        dialer.socket = account.socket();
        if let Some(source) = &account.client_certificate {
            let pem = source.read(&config.dir).await;
            pem.and_then(|pem| dial::present(&mut tls, &pem)).context("client_certificate")?;
        }
        Ok(Self::new(config, dialer, tls))
    }

    fn new(config: &Config, dialer: Dialer, tls: ClientConfig) -> Arc<Self> {
        let silence = config.upstream.silence;
        Arc::new(Self { dialer, tls: Arc::new(tls), silence, clients: Mutex::default(), probes: Mutex::default() })
    }

    /// For the gateway's own business, whose errors are for an operator: the body of a successful answer.
    pub async fn fetch(self: &Arc<Self>, request: Request, timeout: Duration) -> anyhow::Result<Bytes> {
        let fetching = async {
            let (sent, reply) = (Sent::of(&request), self.open_stream(request).await?);
            ensure!(reply.status().is_success(), Answered::read(reply, sent).await);
            Ok(read_reply(reply.into_body()).await?)
        };
        tokio::time::timeout(timeout, fetching).await.context("it did not answer in time")?
    }

    pub async fn open_stream(self: &Arc<Self>, request: Request) -> anyhow::Result<Response> {
        let lease = self.lease(&request);
        Ok(lease.client.request(request).await?.map(|body| body.map_err(Into::into).boxed_unsync()))
    }

    fn lease(self: &Arc<Self>, request: &Request) -> Lease {
        let protocol = match request.version() {
            Version::HTTP_2 => Protocol::Http2,
            _ if request.headers().contains_key("upgrade") => Protocol::Http1,
            _ => Protocol::Either,
        };
        let mut clients = self.clients.lock();
        let clients = clients.entry(protocol).or_default();
        let free = clients.iter().find(|client| Arc::strong_count(client) <= STREAMS_PER_CLIENT).cloned();
        let client = free.unwrap_or_else(|| {
            let client = Arc::new(self.client(protocol));
            clients.push(client.clone());
            client
        });
        Lease { upstream: self.clone(), client, url: request.uri().clone() }
    }

    fn client(&self, protocol: Protocol) -> Client {
        let connector = HttpsConnectorBuilder::new().with_tls_config(ClientConfig::clone(&self.tls)).https_or_http();
        let connector = match protocol {
            Protocol::Either => connector.enable_all_versions().wrap_connector(self.dialer.clone()),
            Protocol::Http1 => connector.enable_http1().wrap_connector(self.dialer.clone()),
            Protocol::Http2 => connector.enable_http2().wrap_connector(self.dialer.clone()),
        };
        legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(Duration::from_secs(50))
            .http2_only(protocol == Protocol::Http2)
            .http2_keep_alive_interval(self.silence)
            .http2_keep_alive_timeout(self.silence)
            // Room for every stream's window, so that one slow reader holds up no other.
            .http2_initial_stream_window_size(STREAM_WINDOW)
            .http2_initial_connection_window_size(STREAM_WINDOW * STREAMS_PER_CLIENT as u32)
            .build(connector)
    }
}

#[async_trait]
impl Transport for Upstream {
    async fn exchange(
        self: Arc<Self>,
        request: Request,
        interrupts: Interrupts,
        moved: Arc<ByteCounts>,
    ) -> Result<Response, Refusal> {
        let watch = Arc::new(Watch {
            lease: self.lease(&request),
            heartbeat: request.extensions().get().copied(),
            interrupts,
            moved,
        });
        let request = request.map(|body| Body::new(Watched::new(body, watch.clone(), |moved| &moved.sent)));
        let reply = tokio::select! {
            biased;
            refusal = watch.trouble() => return Err(refusal),
            reply = watch.lease.send(request) => reply?,
        };
        Ok(reply.map(|body| Body::new(Watched::new(body, watch, |moved| &moved.received))))
    }
}

impl Lease {
    /// The client repeats a request only if none of it was written, so an exec is never sent twice.
    async fn send(&self, request: Request) -> Result<http::Response<Incoming>, Refusal> {
        self.client.request(request).await.map_err(|error| {
            let unsent = error.is_connect();
            let cause = format!("{:#}", anyhow::Error::from(error));
            tracing::warn!(host = self.url.host(), cause, "a call to the provider failed");
            match unsent {
                true => Refusal::unavailable("the provider cannot be reached"),
                false => Refusal::broken("the provider's connection broke before it answered"),
            }
        })
    }

    /// Whether the host answers anything at all. Streams that fall quiet together share one probe.
    async fn host_lives(&self) -> bool {
        let Upstream { silence, probes, .. } = &*self.upstream;
        let host = format!(
            "{}://{}",
            self.url.scheme_str().unwrap_or("https"),
            self.url.authority().map_or("", |host| host.as_str())
        );
        let probe = {
            let mut probes = probes.lock();
            probes.retain(|_, probe| {
                probe.try_lock().ok().and_then(|last| *last).is_none_or(|(time, _)| time.elapsed() < *silence)
            });
            probes.entry(host.clone()).or_default().clone()
        };
        let mut last = probe.lock().await;
        if last.is_none_or(|(time, _)| time.elapsed() >= *silence) {
            let Ok(request) = outbound(Method::HEAD, host, "/", empty()) else { return true };
            // Only silence counts. A server that is draining refuses new connections and still serves its old ones.
            let answered = tokio::time::timeout(*silence, self.client.request(request)).await.is_ok();
            *last = Some((Instant::now(), answered));
        }
        last.is_some_and(|(_, answered)| answered)
    }
}
