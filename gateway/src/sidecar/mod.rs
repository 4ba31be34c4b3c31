//! A loopback listener that holds an agent's identity for it, and hands its calls to a central gateway.

mod central;
mod relay;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Context;
use http::{HeaderMap, Method, StatusCode};
use sandgate_adapters::Site;
use sandgate_adapters::wire::{Request, Response, empty, outbound};

pub use self::relay::Relay;
use crate::config::Config;
use crate::jobs::{Jobs, SECOND};
use crate::net::{Lifecycle, bind, text};
use crate::telemetry::Telemetry;
use crate::trust::{OwnCertificate, Trust};

/// Names the loopback address that an agent reaches the gateway through, for the URLs in replies to lead back to.
const SITE: &str = "x-sandgate-site";

/// Forwards over mTLS. It has no store, no policies and no provider's key.
pub struct Sidecar {
    pub url: String,
    pub lifecycle: Lifecycle,
    config: Arc<Config>,
    telemetry: Telemetry,
    _jobs: Jobs,
}

impl Sidecar {
    pub async fn start(config: Config) -> anyhow::Result<Self> {
        let (config, lifecycle, mut jobs) = (Arc::new(config), Lifecycle::default(), Jobs::default());
        let settings = config.sidecar.as_ref().context("the config has no [sidecar]")?;
        let central = settings.central.as_ref().context("[sidecar] has no central")?;
        let (listener, telemetry, trust) =
            (bind(config.listen)?, Telemetry::start(&config).await?, Trust::open(&config).await?);
        let own = OwnCertificate::open(&trust, settings.files()).context("[sidecar]")?;
        jobs.follow_trust(&trust);
        jobs.follow_certificate(&own);
        let link = Arc::new(central::Central::open(config.clone(), trust, own).await?);
        let relay = Arc::new(Relay::new(
            central.as_str(),
            listener.local_addr()?,
            link.upstream.clone(),
            lifecycle.halt.clone(),
            None,
        ));
        jobs.refresh("the connections to the central gateway", SECOND / 4, &link, |link| async move {
            link.follow_certificate().await
        });

        let (probed, leaving) = (relay.clone(), lifecycle.leaving.clone());
        telemetry.serve(&config, &lifecycle, move |readiness| {
            let (relay, leaving) = (probed.clone(), leaving.is_cancelled());
            async move {
                // The central gateway's store is its own business: an outage there must not unready agents' pods.
                match outbound(Method::GET, "", "/healthz", empty()) {
                    Ok(request) if readiness && !leaving => relay.handle(request).await,
                    _ if readiness => text(StatusCode::SERVICE_UNAVAILABLE, "shutting down"),
                    _ => text(StatusCode::OK, "ok"),
                }
            }
        })?;
        let url = relay.site.url.clone();
        lifecycle.serve(listener, None, move |request, _| relay.clone().handle(request));
        Ok(Self { url, lifecycle, config, telemetry, _jobs: jobs })
    }

    pub async fn stop(self) {
        self.lifecycle.drain(&self.config.shutdown).await;
        self.telemetry.stop().await;
    }
}

/// Any web page can make a browser on this machine call a loopback port, and here no credential is asked for.
pub fn refuse_web_page(request: &Request) -> Option<Response> {
    let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    let is_local = |url: &str| url.parse::<http::Uri>().is_ok_and(|url| url.host().is_some_and(is_loopback));
    let local = header("host")
        .into_iter()
        .chain(header("origin"))
        .chain(request.uri().authority().map(|host| host.as_str()))
        .all(is_local);
    (!local || header("sec-fetch-site") == Some("cross-site"))
        .then(|| text(StatusCode::FORBIDDEN, "Sandgate: this port is for programs on this machine"))
}

/// The site that a relay in front of this request asks for. It can only be the caller's own loopback.
pub fn site_asked(headers: &HeaderMap) -> Option<Site> {
    let address: std::net::SocketAddr = headers.get(SITE)?.to_str().ok()?.parse().ok()?;
    address.ip().is_loopback().then(|| loopback_site(address))
}

fn loopback_site(address: std::net::SocketAddr) -> Site {
    Site { url: format!("http://{address}"), sandbox_domain: format!("localhost:{}", address.port()) }
}

fn is_loopback(host: &str) -> bool {
    host.rsplit('.').next() == Some("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
