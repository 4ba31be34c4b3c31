//! Other trust domains' bundles, from their SPIFFE bundle endpoints.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use http::Method;
use sandgate_adapters::wire::{empty, outbound};
use sandgate_identity::Bundle;
use serde::Deserialize;

use super::{BySpiffeId, Trust};
use crate::config::BundleEndpoint;
use crate::upstream::{Upstream, client_tls};

const TIMEOUT: Duration = Duration::from_secs(10);
/// In seconds. An endpoint's own hint is followed, up to the second.
const USUAL_REFRESH: u64 = 300;
const LONGEST_REFRESH: u64 = 3600;

#[derive(Deserialize)]
struct Hint {
    spiffe_refresh_hint: Option<u64>,
}

impl Trust {
    /// Fetches those that are due. An endpoint that fails leaves its last bundle in use.
    pub async fn refresh_endpoints(self: &Arc<Self>) -> anyhow::Result<()> {
        let refresh = async |(domain, endpoint): (&String, &BundleEndpoint)| {
            if self.sources.lock().fetched.get(domain).is_some_and(|(_, due)| *due > Instant::now()) {
                return Ok(());
            }
            let fetched = self.fetch(endpoint).await.with_context(|| format!("{domain}'s bundle endpoint"))?;
            self.change(|sources| drop(sources.fetched.insert(domain.clone(), fetched)));
            Ok(())
        };
        let mut refreshes = Vec::new();
        for endpoint in &self.config.identity.bundle_endpoints {
            refreshes.push(refresh(endpoint));
        }
        futures_util::future::join_all(refreshes).await.into_iter().collect()
    }

    async fn fetch(self: &Arc<Self>, endpoint: &BundleEndpoint) -> anyhow::Result<(Bundle, Instant)> {
        let mut tls = client_tls(&self.config, endpoint.ca_file.as_deref())?;
        if let Some(id) = &endpoint.spiffe_id {
            tls.dangerous().set_certificate_verifier(BySpiffeId::new(id, self));
        }
        let request = outbound(Method::GET, "", &endpoint.url, empty())?;
        let body = Upstream::with_tls(&self.config, tls).await?.fetch(request, TIMEOUT).await?;
        let hint = serde_json::from_slice::<Hint>(&body);
        ensure!(hint.is_ok(), "it did not answer with a SPIFFE bundle's JSON");
        let seconds = hint?.spiffe_refresh_hint.unwrap_or(USUAL_REFRESH).min(LONGEST_REFRESH);
        Ok((Bundle::parse(&body)?, Instant::now() + Duration::from_secs(seconds)))
    }
}
