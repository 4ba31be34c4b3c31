//! Work that repeats for as long as its owner lives.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use crate::telemetry::METRICS;
use crate::trust::{OwnCertificate, Trust};

pub const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Jobs(JoinSet<()>);

impl Jobs {
    pub fn run(&mut self, job: impl Future<Output = ()> + Send + 'static) {
        self.0.spawn(job);
    }

    /// Keeps `what` fresh. A failure leaves it as it was, and is logged once.
    pub fn refresh<T: Send + Sync + 'static, F>(
        &mut self,
        what: &'static str,
        period: Duration,
        on: &Arc<T>,
        job: fn(Arc<T>) -> F,
    ) where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let on = on.clone();
        self.run(async move {
            let mut last = None;
            loop {
                let failure = job(on.clone()).await.err().map(|error| format!("{error:#}"));
                METRICS.refreshed(what, failure.is_none());
                if let Some(cause) = failure.as_ref().filter(|_| failure != last) {
                    tracing::error!("cannot refresh {what}; the last good state stays: {cause}");
                }
                last = failure;
                tokio::time::sleep(period).await;
            }
        });
    }

    pub fn follow_certificate(&mut self, own: &Arc<OwnCertificate>) {
        self.refresh("the certificate", SECOND, own, |own| async move { own.refresh() });
    }

    pub fn follow_trust(&mut self, trust: &Arc<Trust>) {
        self.refresh("the trust bundles", SECOND, trust, |trust| async move { trust.refresh_files() });
        self.refresh("an issuer's keys", 10 * SECOND, trust, |trust| async move { trust.refresh_issuers().await });
    }
}
