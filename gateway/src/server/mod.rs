//! Puts a gateway together, serves it and stops it.

pub mod enquiry;
mod front;
mod gauges;
mod preflight;
mod tls;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::time::timeout;

use self::front::Front;
pub use self::preflight::preflight;
use crate::config::Config;
use crate::egress::{self, Egress};
use crate::jobs::{Jobs, SECOND};
use crate::net::{accept, bind};
use crate::pipeline::{Addresses, Gateway};
use crate::telemetry::Telemetry;
use crate::trust::OwnCertificate;
use crate::{admin, upkeep};

/// How long streams that were cut get to tell their agents why.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Listeners {
    pub gateway: TcpListener,
    pub egress: Option<TcpListener>,
    pub admin: Option<TcpListener>,
}

pub struct Server {
    pub gateway: Arc<Gateway>,
    jobs: Jobs,
    telemetry: Telemetry,
}

impl Listeners {
    pub fn bind(config: &Config) -> anyhow::Result<Self> {
        Ok(Self {
            gateway: bind(config.listen)?,
            egress: config.egress.as_ref().map(|egress| bind(egress.listen)).transpose()?,
            admin: config.admin.as_ref().map(|admin| bind(admin.listen)).transpose()?,
        })
    }
}

impl Server {
    pub async fn start(config: Config, listeners: Listeners) -> anyhow::Result<Self> {
        let telemetry = Telemetry::start(&config).await.context("[telemetry]")?;
        let addresses = Addresses {
            gateway: listeners.gateway.local_addr()?,
            egress: listeners.egress.as_ref().map(TcpListener::local_addr).transpose()?,
        };
        let gateway = Gateway::open(config, addresses).await?;
        let (config, lifecycle) = (&gateway.config, &gateway.lifecycle);
        let mut jobs = upkeep::start(&gateway).await?;
        gauges::observe(&gateway);

        let serving = config
            .tls
            .as_ref()
            .map(|tls| OwnCertificate::open(&gateway.trust, tls.files()))
            .transpose()
            .context("[tls]")?;
        let workload = config
            .sidecar
            .as_ref()
            .map(|sidecar| OwnCertificate::open(&gateway.trust, sidecar.files()))
            .transpose()
            .context("[sidecar]")?;
        for certificate in serving.iter().chain(&workload) {
            jobs.follow_certificate(certificate);
        }
        let acceptor = |asks| serving.clone().map(|own| tls::acceptor(own, asks)).transpose();
        let proxies = Arc::new(config.proxies.clone());
        if let Some(listener) = listeners.admin {
            let api = admin::Service::open(&gateway, &mut jobs).await.context("[admin]")?;
            // A browser that is asked for a certificate shows a dialogue.
            let tls = acceptor(config.admin.as_ref().is_some_and(|admin| admin.client_ca.is_some()))?;
            lifecycle
                .serve_behind(proxies.clone(), listener, tls, move |request, peer| api.clone().handle(request, peer));
        }
        if let Some((listener, settings)) = listeners.egress.zip(config.egress.as_ref()) {
            let egress = Arc::new(Egress::open(&gateway, settings, serving.clone()).await.context("[egress]")?);
            jobs.refresh("an injected secret", SECOND, &egress, |egress| async move { egress.refresh().await });
            // Commands that are being waited for still need their network.
            accept(listener, lifecycle.halt.clone(), move |stream, source| {
                egress::serve(egress.clone(), stream, source)
            });
        }
        let front = Arc::new(Front { gateway: gateway.clone(), workload });
        let probed = front.clone();
        telemetry.serve(config, lifecycle, move |readiness| {
            let front = probed.clone();
            async move { front.probe(readiness).await }
        })?;
        lifecycle.serve_behind(proxies, listeners.gateway, acceptor(true)?, move |request, peer| {
            // Otherwise each layer of the server copies this future, of several KiB.
            Box::pin(front.clone().agents(request, peer))
        });
        Ok(Self { gateway, jobs, telemetry })
    }

    /// Lets calls that are under way finish, for as long as the config allows, and stores their outcomes.
    pub async fn stop(self) {
        let Gateway { config, lifecycle, records, .. } = &*self.gateway;
        lifecycle.drain(&config.shutdown).await;
        drop(self.jobs);
        let _ = timeout(FAREWELL_TIMEOUT, async { tokio::join!(lifecycle.tasks.wait(), self.gateway.finish_calls()) })
            .await;
        let leaving =
            async { tokio::join!(records.registry.save_visits(), self.gateway.policies.leave(&records.store)) };
        let _ = timeout(FAREWELL_TIMEOUT, leaving).await;
        if let Err(error) = records.audit.flush().await {
            tracing::error!(%error, "some outcomes were not stored");
        }
        upkeep::close_log(records).await;
        self.telemetry.stop().await;
    }
}
