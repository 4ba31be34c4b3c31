//! Where each signal goes. The exporters' requests travel over the gateway's own client, which knows the corporate proxy and
//! its CA.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use http::HeaderValue;
use http_body_util::BodyExt;
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{Protocol, WithExportConfig, WithHttpConfig};
use sandgate_adapters::wire::{Body, Request, frames, full};
use tokio::runtime::Handle;

use crate::config::{Config, OtlpProtocol};
use crate::upstream::{Answered, Upstream};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Its name in paths and variables, and its gRPC service.
pub type Signal = (&'static str, &'static str);
pub const TRACES: Signal = ("traces", "trace.v1.TraceService");
pub const METRICS: Signal = ("metrics", "metrics.v1.MetricsService");
pub const LOGS: Signal = ("logs", "logs.v1.LogsService");

#[derive(Clone)]
pub struct Collector {
    url: String,
    is_grpc: bool,
    headers: http::HeaderMap,
    upstream: Arc<Upstream>,
    runtime: Handle,
    down: Arc<AtomicBool>,
}

impl Collector {
    /// `None` if the signal is turned off, or has nowhere to go. The config comes before the standard variables.
    pub async fn open(config: &Config, (signal, service): Signal) -> anyhow::Result<Option<Self>> {
        let (settings, upper) = (&config.telemetry, signal.to_uppercase());
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let is = |value: Option<String>, word: &str| value.is_some_and(|value| value.eq_ignore_ascii_case(word));
        let (own, general) = (
            |name: &str| variable(&format!("OTEL_EXPORTER_OTLP_{upper}_{name}")),
            |name: &str| variable(&format!("OTEL_EXPORTER_OTLP_{name}")),
        );
        let option = |name| own(name).or_else(|| general(name));
        let exporters = variable(&format!("OTEL_{upper}_EXPORTER")).unwrap_or_else(|| "otlp".into()).to_lowercase();
        if is(variable("OTEL_SDK_DISABLED"), "true") || !exporters.contains("otlp") {
            return Ok(None);
        }
        let (endpoint, is_whole) = match (&settings.otlp_url, own("ENDPOINT"), general("ENDPOINT")) {
            (Some(url), ..) => (url.to_string(), false),
            (_, Some(url), _) => (url, true),
            (.., Some(url)) => (url, false),
            _ => return Ok(None),
        };
        let is_grpc = settings.otlp_protocol.map_or(is(option("PROTOCOL"), "grpc"), |it| it == OtlpProtocol::Grpc);
        let base = endpoint.trim_end_matches('/');
        let scheme = if is(option("INSECURE"), "true") { "http://" } else { "https://" };
        let url = match (is_grpc, base.contains("://")) {
            (true, true) => format!("{base}/opentelemetry.proto.collector.{service}/Export"),
            (true, false) => format!("{scheme}{base}/opentelemetry.proto.collector.{service}/Export"),
            (false, true) if is_whole => endpoint,
            (false, true) => format!("{base}/v1/{signal}"),
            (false, false) => bail!("the OTLP endpoint for {signal} must start with http:// or https://"),
        };
        ensure!(url.parse::<http::Uri>().is_ok(), "the OTLP endpoint for {signal} is not a URL");
        let mut headers = http::HeaderMap::new();
        for (name, value) in &settings.otlp_headers {
            let mut value: HeaderValue = value.read(&config.dir).await?.parse().with_context(|| name.clone())?;
            value.set_sensitive(true);
            headers.insert(http::HeaderName::try_from(name)?, value);
        }
        let ca_file = option("CERTIFICATE").map(PathBuf::from).map(std::path::absolute).transpose()?;
        let upstream = Upstream::open(config, ca_file.as_deref()).await?;
        Ok(Some(Self { url, is_grpc, headers, upstream, runtime: Handle::current(), down: Arc::default() }))
    }

    pub fn aim<B: WithExportConfig + WithHttpConfig>(self, builder: B) -> B {
        builder.with_protocol(Protocol::HttpBinary).with_endpoint(&self.url).with_http_client(self)
    }
}

#[async_trait]
impl HttpClient for Collector {
    async fn send_bytes(&self, mut request: http::Request<Bytes>) -> Result<http::Response<Bytes>, HttpError> {
        request.headers_mut().extend(self.headers.clone());
        let upstream = self.upstream.clone();
        let sending = match self.is_grpc {
            true => self.runtime.spawn(async move { call(&upstream, as_grpc(request)).await }),
            false => self.runtime.spawn(async move { upstream.fetch(request.map(full), TIMEOUT).await }),
        };
        let sent = sending.await?;
        // Only once, since the warning is itself something to export.
        if let (false, Err(error)) = (self.down.swap(sent.is_err(), Relaxed), &sent) {
            tracing::warn!("cannot reach the telemetry collector: {error:#}");
        }
        Ok(http::Response::new(sent?))
    }
}

/// OTLP's two transports carry the same message.
fn as_grpc(mut request: http::Request<Bytes>) -> Request {
    *request.version_mut() = http::Version::HTTP_2;
    let headers = request.headers_mut();
    headers.insert("content-type", HeaderValue::from_static("application/grpc"));
    headers.insert("te", HeaderValue::from_static("trailers"));
    let encoding = headers.remove("content-encoding");
    let is_compressed = encoding.map(|encoding| headers.insert("grpc-encoding", encoding)).is_some();
    request.map(|message| full(frames::Frame::new(is_compressed.into(), &message).into_bytes()))
}

async fn call(upstream: &Arc<Upstream>, request: Request) -> anyhow::Result<Bytes> {
    let calling = async {
        let (head, body) = upstream.open_stream(request).await?.into_parts();
        let body = limited(body).collect().await.map_err(anyhow::Error::from_boxed)?;
        let end = body.trailers().unwrap_or(&head.headers);
        let text = |name| end.get(name).and_then(|value| value.to_str().ok()).unwrap_or("none");
        let said = || format!("gRPC status {}: {}", text("grpc-status"), text("grpc-message"));
        ensure!(text("grpc-status") == "0", Answered::saying(head.status, said()));
        Ok(Bytes::new())
    };
    tokio::time::timeout(TIMEOUT, calling).await.context("it did not answer in time")?
}

fn limited(body: Body) -> Body {
    Body::new(http_body_util::Limited::new(body, 1 << 20))
}

impl std::fmt::Debug for Collector {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("Collector")
    }
}
