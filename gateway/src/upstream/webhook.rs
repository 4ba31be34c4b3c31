//! Posts to an address from the config, signed as the Standard Webhooks specification says.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use sandgate_adapters::wire::{Request, full};

use super::Upstream;
use crate::config::{self, Config, Text, is_secure};

pub struct Webhook {
    settings: config::Webhook,
    dir: PathBuf,
    upstream: Arc<Upstream>,
}

impl Webhook {
    pub const TIMEOUT: Duration = Duration::from_secs(10);

    pub async fn open(config: &Config, settings: Option<config::Webhook>) -> anyhow::Result<Option<Self>> {
        let Some(settings) = settings else { return Ok(None) };
        let upstream = Upstream::open(config, settings.ca_file.as_deref()).await?;
        let webhook = Self { settings, dir: config.dir.clone(), upstream };
        webhook.request("", "text/plain", Vec::new()).await?;
        Ok(Some(webhook))
    }

    /// As much of what `open` checks as takes no secret.
    pub fn check(settings: &config::Webhook) -> anyhow::Result<()> {
        if let Text::Literal(url) = &settings.url {
            check_url(url.trim(), settings)?;
        }
        settings
            .headers
            .keys()
            .try_for_each(|name| HeaderName::try_from(name).map(drop).context(format!("headers.{name}")))
    }

    /// `id` is the same each time that one message is sent. No error shows the URL, which may be a secret.
    pub async fn post(&self, id: &str, content_type: &'static str, body: Vec<u8>) -> anyhow::Result<()> {
        self.exchange(id, content_type, body).await.map(drop)
    }

    /// The same, with the answer's body.
    pub async fn exchange(&self, id: &str, content_type: &'static str, body: Vec<u8>) -> anyhow::Result<Bytes> {
        self.upstream.fetch(self.request(id, content_type, body).await?, Self::TIMEOUT).await
    }

    /// Secrets are read each time, so they can be rotated.
    async fn request(&self, id: &str, content_type: &'static str, body: Vec<u8>) -> anyhow::Result<Request> {
        let url = self.settings.url.read(&self.dir).await.context("url")?;
        check_url(&url, &self.settings)?;
        let mut request = http::Request::post(url);
        if !self.settings.headers.keys().any(|name| name.eq_ignore_ascii_case("content-type")) {
            request = request.header("content-type", content_type);
        }
        for (name, value) in &self.settings.headers {
            let header = async {
                let mut value = HeaderValue::try_from(value.read(&self.dir).await?)?;
                value.set_sensitive(true);
                anyhow::Ok((HeaderName::try_from(name)?, value))
            };
            let (name, value) = header.await.with_context(|| format!("headers.{name}"))?;
            request = request.header(name, value);
        }
        if let Some(secret) = &self.settings.secret {
            let secret = secret.read(&self.dir).await.context("secret")?;
            let key = match secret.strip_prefix("whsec_") {
                Some(encoded) => {
                    BASE64_STANDARD.decode(encoded).ok().context("secret starts with whsec_ but is not base64")?
                }
                None => secret.into_bytes(),
            };
            let now = chrono::Utc::now().timestamp();
            let signature = hmac::sign(
                &hmac::Key::new(hmac::HMAC_SHA256, &key),
                &[format!("{id}.{now}.").as_bytes(), &body].concat(),
            );
            request = request
                .header("webhook-id", id)
                .header("webhook-timestamp", now)
                .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)));
        }
        Ok(request.body(full(body))?)
    }
}

fn check_url(url: &str, settings: &config::Webhook) -> anyhow::Result<()> {
    let is_safe = |url: &url::Url| is_secure(url) || (settings.allow_plaintext && url.scheme() == "http");
    ensure!(
        url.parse().is_ok_and(|url| is_safe(&url) && url.username().is_empty() && url.password().is_none()),
        "url must be https://, with no user or password. For http:// beyond loopback, set allow_plaintext = true beside it"
    );
    Ok(())
}
