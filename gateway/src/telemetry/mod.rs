//! Traces, metrics and logs: over OTLP, and metrics for Prometheus too. Exporters work from bounded queues on threads
//! of their own, so a dead collector costs a call nothing.

mod export;
mod metrics;
mod trace;

use std::io::IsTerminal;
use std::sync::OnceLock;
use std::time::Duration;

use http::StatusCode;
use opentelemetry::{KeyValue, global};
use opentelemetry_appender_tracing::layer::OpenTelemetryTracingBridge;
use opentelemetry_otlp::{LogExporter, MetricExporter, SpanExporter};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::{SdkLogger, SdkLoggerProvider};
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use sandgate_adapters::wire::Response;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, Registry, fmt, reload};

use self::export::Collector;
pub use self::metrics::METRICS;
pub use self::trace::Trace;
use crate::config::Config;
use crate::net::{Lifecycle, accept, bind, serve_http, text};

type Bridge = Option<OpenTelemetryTracingBridge<SdkLoggerProvider, SdkLogger>>;
/// Logging starts before the config says where else logs go.
static BRIDGE: OnceLock<reload::Handle<Bridge, Registry>> = OnceLock::new();

pub struct Telemetry {
    scraped: prometheus::Registry,
    meters: SdkMeterProvider,
    tracers: Option<SdkTracerProvider>,
    loggers: Option<SdkLoggerProvider>,
}

/// To standard error, at `level` unless `SANDGATE_LOG` says otherwise.
pub fn start_logging(level: &str) {
    let (bridge, handle) = reload::Layer::new(None);
    let filter = EnvFilter::try_from_env("SANDGATE_LOG").unwrap_or_else(|_| level.into());
    let terminal = fmt::layer().with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal());
    tracing_subscriber::registry().with(bridge).with(filter).with(terminal).init();
    let _ = BRIDGE.set(handle);
}

impl Telemetry {
    pub async fn start(config: &Config) -> anyhow::Result<Self> {
        let given = Resource::builder().build().get(&"service.name".into()).map(|name| name.to_string());
        let name = given.filter(|name| !name.starts_with("unknown_service")).unwrap_or_else(|| "sandgate".into());
        let about = [
            KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
            KeyValue::new("service.instance.id", uuid::Uuid::new_v4().to_string()),
        ];
        let (resource, scraped) =
            (Resource::builder().with_service_name(name).with_attributes(about).build(), prometheus::Registry::new());
        let mut meters = SdkMeterProvider::builder().with_resource(resource.clone());
        if config.telemetry.listen.is_some() {
            meters = meters.with_reader(
                opentelemetry_prometheus::exporter()
                    .with_registry(scraped.clone())
                    .scope_info_enabled(false)
                    .build()?,
            );
        }
        if let Some(collector) = Collector::open(config, export::METRICS).await? {
            meters = meters.with_periodic_exporter(collector.aim(MetricExporter::builder().with_http()).build()?);
        }
        let (mut tracers, mut loggers) = (None, None);
        if let Some(collector) = Collector::open(config, export::TRACES).await? {
            let spans = collector.aim(SpanExporter::builder().with_http()).build()?;
            let provider = SdkTracerProvider::builder().with_resource(resource.clone()).with_batch_exporter(spans);
            global::set_tracer_provider(tracers.insert(provider.build()).clone());
        }
        if let Some(collector) = Collector::open(config, export::LOGS).await? {
            let logs = collector.aim(LogExporter::builder().with_http()).build()?;
            let provider = SdkLoggerProvider::builder().with_resource(resource).with_batch_exporter(logs);
            let bridge = OpenTelemetryTracingBridge::new(loggers.insert(provider.build()));
            BRIDGE.get().map(|handle| handle.reload(Some(bridge))).transpose()?;
        }
        let meters = meters.build();
        global::set_meter_provider(meters.clone());
        Ok(Self { scraped, meters, tracers, loggers })
    }

    /// Serves `/metrics` and the probes, with no TLS and until the very end. `probe` is told whether it is for readiness.
    pub fn serve<F>(
        &self,
        config: &Config,
        lifecycle: &Lifecycle,
        probe: impl Fn(bool) -> F + Clone + Send + Sync + 'static,
    ) -> anyhow::Result<()>
    where
        F: Future<Output = Response> + Send + 'static,
    {
        let Some(address) = config.telemetry.listen else { return Ok(()) };
        let (scraped, halt) = (self.scraped.clone(), lifecycle.halt.clone());
        let handle = move |request: sandgate_adapters::wire::Request| {
            let (path, scraped, probe) = (request.uri().path().to_owned(), scraped.clone(), probe.clone());
            async move {
                match path.as_str() {
                    "/metrics" => scrape(&scraped),
                    "/healthz" | "/readyz" => probe(path == "/readyz").await,
                    _ => text(StatusCode::NOT_FOUND, "there are /metrics, /healthz and /readyz"),
                }
            }
        };
        accept(bind(address)?, lifecycle.halt.clone(), move |stream, _| {
            serve_http(stream, halt.clone(), handle.clone())
        });
        Ok(())
    }

    /// Sends what is left, unless the collector is slow to take it.
    pub async fn stop(self) {
        let (sent, done) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || {
            let _ = (self.tracers.map(|it| it.shutdown()), self.loggers.map(|it| it.shutdown()));
            let _ = (self.meters.shutdown(), sent.send(()));
        });
        let _ = tokio::time::timeout(Duration::from_secs(3), done).await;
    }
}

fn scrape(registry: &prometheus::Registry) -> Response {
    let mut response = text(
        StatusCode::OK,
        prometheus::TextEncoder::new().encode_to_string(&registry.gather()).unwrap_or_default().trim_end(),
    );
    response.headers_mut().insert("content-type", http::HeaderValue::from_static(prometheus::TEXT_FORMAT));
    response
}
