//! An OpenID Connect issuer's keys, cached.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use arc_swap::ArcSwap;
use bytes::Bytes;
use http::Method;
use sandgate_adapters::wire::{empty, outbound, secret_header};
use sandgate_identity::{Issuer, Keys};
use serde::Deserialize;

use crate::config::{Config, KeySource, is_secure, read_text};
use crate::upstream::Upstream;

/// How long a key that the issuer has withdrawn can still be trusted.
const KEEP: Duration = Duration::from_secs(600);
/// Anyone can present an unknown key id, so it causes a fetch at most this often.
const PAUSE: Duration = Duration::from_secs(10);

pub struct Oidc {
    pub upstream: Arc<Upstream>,
    issuer: ArcSwap<Issuer>,
    jwks_url: Option<String>,
    token_file: Option<PathBuf>,
    /// Held during a fetch, so that those who want one share it.
    fetches: tokio::sync::Mutex<Fetches>,
}

#[derive(Default)]
struct Fetches {
    /// When the next regular one is due.
    due: Option<Instant>,
    asked_for: Option<Instant>,
}

#[derive(Deserialize)]
pub struct Discovery {
    issuer: String,
    jwks_uri: String,
    pub authorization_endpoint: Option<String>,
    pub token_endpoint: Option<String>,
    pub token_endpoint_auth_methods_supported: Option<Vec<String>>,
    pub userinfo_endpoint: Option<String>,
}

impl Oidc {
    /// Fetches nothing yet: an issuer that is down must not keep the gateway from starting.
    pub async fn open(config: &Config, issuer: &Issuer, source: KeySource<'_>) -> anyhow::Result<Self> {
        Ok(Self {
            upstream: Upstream::open(config, source.ca_file).await?,
            issuer: ArcSwap::from_pointee(issuer.clone()),
            jwks_url: source.jwks_url.map(ToString::to_string),
            token_file: source.token_file.map(|file| config.path(file)),
            fetches: Default::default(),
        })
    }

    pub fn issuer(&self) -> Arc<Issuer> {
        self.issuer.load_full()
    }

    /// Returns whether it fetched.
    pub async fn refresh(&self) -> anyhow::Result<bool> {
        let mut fetches = self.fetches.lock().await;
        if fetches.due.is_some_and(|due| due > Instant::now()) {
            return Ok(false);
        }
        let fetched = self.fetch().await;
        fetches.due = Some(Instant::now() + if fetched.is_ok() { KEEP } else { PAUSE });
        fetched.map(|()| true).with_context(|| self.issuer().url.clone())
    }

    /// Runs `fetched` before anyone who waited goes on.
    pub async fn look_for_new_keys(&self, fetched: impl FnOnce()) {
        let mut fetches = self.fetches.lock().await;
        if fetches.asked_for.is_none_or(|last| last.elapsed() >= PAUSE) {
            fetches.asked_for = Some(Instant::now());
            match self.fetch().await {
                Ok(()) => fetched(),
                Err(error) => tracing::warn!(issuer = self.issuer().url, "cannot fetch an issuer's keys: {error:#}"),
            }
        }
    }

    pub async fn discover(&self) -> anyhow::Result<Discovery> {
        let url = self.issuer().url.clone();
        let found: Discovery = serde_json::from_slice(
            &self.get(&format!("{}/.well-known/openid-configuration", url.trim_end_matches('/'))).await?,
        )?;
        ensure!(found.issuer == url, "its discovery document is for {:.200}", found.issuer);
        Ok(found)
    }

    async fn fetch(&self) -> anyhow::Result<()> {
        let url = match &self.jwks_url {
            Some(url) => url.clone(),
            None => self.discover().await?.jwks_uri,
        };
        let keys = Keys::parse(&self.get(&url).await?)?;
        self.issuer.store(Arc::new(Issuer { keys, ..Arc::unwrap_or_clone(self.issuer()) }));
        Ok(())
    }

    async fn get(&self, url: &str) -> anyhow::Result<Bytes> {
        ensure!(is_secure(&url.parse()?), "{url:.200} is not https");
        let mut request = outbound(Method::GET, "", url, empty())?;
        if let Some(file) = &self.token_file {
            secret_header(request.headers_mut(), "authorization", &format!("Bearer {}", read_text(file)?.trim()))?;
        }
        self.upstream.fetch(request, PAUSE).await
    }
}
