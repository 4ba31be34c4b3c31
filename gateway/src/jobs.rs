//! Work that repeats for as long as its owner lives.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::telemetry::METRICS;
use crate::trust::{OwnCertificate, Trust};

pub const SECOND: Duration = Duration::from_secs(1);
/// For one run of a job, or its period if that is longer.
const DEADLINE: Duration = Duration::from_secs(60);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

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
            let (mut last, deadline) = (None, period.max(DEADLINE));
            METRICS.job_due(what, Duration::ZERO);
            loop {
                let done = timeout(deadline, job(on.clone())).await;
                let done = done.unwrap_or_else(|_| Err(anyhow!("it took more than {deadline:?}")));
                let failure = done.err().map(|error| format!("{error:#}"));
                METRICS.refreshed(what, failure.is_none());
                let pause = if failure.is_none() { period } else { period.min(LONGEST_RETRY) };
                if failure.is_none() {
                    METRICS.job_due(what, period);
                }
                if let Some(cause) = failure.as_ref().filter(|_| failure != last) {
                    tracing::error!("cannot refresh {what}; the last good state stays: {cause}");
                }
                last = failure;
                tokio::time::sleep(pause).await;
            }
        });
    }

    pub fn follow_certificate(&mut self, own: &Arc<OwnCertificate>) {
        self.refresh("the certificate", SECOND, own, |own| async move { own.refresh() });
    }

    pub fn follow_trust(&mut self, trust: &Arc<Trust>) {
        self.refresh("the trust bundles", SECOND, trust, |trust| async move { trust.refresh_files() });
        self.refresh("a bundle endpoint's keys", 5 * SECOND, trust, |it| async move { it.refresh_endpoints().await });
        self.refresh("an issuer's keys", 10 * SECOND, trust, |trust| async move { trust.refresh_issuers().await });
    }
}
