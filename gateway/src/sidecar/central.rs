//! A sidecar's mutual TLS with the central gateway.

use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwap;
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use crate::config::Config;
use crate::trust::{BySpiffeId, OwnCertificate, Trust};
use crate::upstream::{Upstream, client_tls};

pub struct Central {
    pub upstream: Arc<ArcSwap<Upstream>>,
    config: Arc<Config>,
    trust: Arc<Trust>,
    own: Arc<OwnCertificate>,
    shown: ArcSwap<CertifiedKey>,
}

impl Central {
    pub async fn open(config: Arc<Config>, trust: Arc<Trust>, own: Arc<OwnCertificate>) -> anyhow::Result<Self> {
        let shown = own.current().context("there is no SVID")?;
        let upstream = Arc::new(ArcSwap::new(connect(&config, &trust, shown.clone()).await?));
        Ok(Self { upstream, config, trust, own, shown: ArcSwap::new(shown) })
    }

    /// A connection is only as good as the SVID that opened it, so a new SVID gets new ones. Old ones finish their streams.
    pub async fn follow_certificate(&self) -> anyhow::Result<()> {
        if let Some(next) = self.own.current().filter(|next| next.cert != self.shown.load().cert) {
            self.upstream.store(connect(&self.config, &self.trust, next.clone()).await?);
            self.shown.store(next);
        }
        Ok(())
    }
}

async fn connect(config: &Config, trust: &Arc<Trust>, shown: Arc<CertifiedKey>) -> anyhow::Result<Arc<Upstream>> {
    let mut tls = client_tls(config, None)?;
    tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(shown));
    if let Some(id) = config.sidecar.as_ref().and_then(|sidecar| sidecar.central_id.as_ref()) {
        tls.dangerous().set_certificate_verifier(BySpiffeId::new(id, trust));
    }
    Upstream::with_tls(config, tls).await
}
