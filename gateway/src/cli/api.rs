//! The command line's way to the admin API.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use axum::Router;
use axum::body::Body;
use http::{Method, StatusCode};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use sandgate_adapters::wire::{Query, full, outbound, secret_header};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tower::ServiceExt;

use super::{Common, contexts};
use crate::admin::{self, Administrator, Page};
use crate::config::{Config, is_secure, read_text};
use crate::net::crypto;
use crate::state::Records;
use crate::trust::key_pair;
use crate::upstream::{Upstream, client_tls};

pub enum Api {
    /// Served inside this process. Whoever can read the config can open the database anyway.
    Local {
        router: Router,
        records: Arc<Records>,
    },
    Remote {
        url: String,
        token: Option<String>,
        upstream: Arc<Upstream>,
    },
}

/// An answer that was not a success.
#[derive(Debug, thiserror::Error)]
#[error("{detail}")]
struct Failure {
    status: StatusCode,
    detail: String,
}

/// Who runs this command, for its record.
pub fn local_person() -> String {
    format!("local:{}", std::env::var("USER").unwrap_or_else(|_| rustix::process::getuid().as_raw().to_string()))
}

impl Api {
    pub async fn open(common: &Common) -> anyhow::Result<Self> {
        if let Some(context) = contexts::Context::chosen(common)? {
            return Self::remote(context).await;
        }
        let config = Arc::new(Config::find(common.config.as_deref())?);
        Ok(Self::over(config.clone(), Records::open(&config).await?))
    }

    pub async fn remote(contexts::Context { url, token, ca_file }: contexts::Context) -> anyhow::Result<Self> {
        ensure!(url.parse().is_ok_and(|url| is_secure(&url)), "the admin URL must be https://, or http:// on loopback");
        let (config, variable) = (Config::default(), |name| std::env::var(name).ok().filter(|value| !value.is_empty()));
        let mut tls = client_tls(&config, ca_file.as_deref())?;
        if let Some(certificate) = variable("SANDGATE_ADMIN_CERT") {
            let key = variable("SANDGATE_ADMIN_KEY").unwrap_or_else(|| certificate.clone());
            let (chain, key) = key_pair(&read_text(certificate.as_ref())?, &read_text(key.as_ref())?)?;
            tls.client_auth_cert_resolver =
                Arc::new(SingleCertAndKey::from(CertifiedKey::from_der(chain, key, &crypto())?));
        }
        Ok(Self::Remote { url, token, upstream: Upstream::with_tls(&config, tls).await? })
    }

    pub fn over(config: Arc<Config>, records: Arc<Records>) -> Self {
        Self::Local { router: admin::in_process(config, records.clone()), records }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.send(Method::GET, path, &()).await
    }

    /// `None` if there is no such thing.
    pub async fn find<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl serde::Serialize,
    ) -> anyhow::Result<Option<T>> {
        match self.send(method, path, body).await {
            Err(error) if error.downcast_ref().is_some_and(|it: &Failure| it.status == StatusCode::NOT_FOUND) => {
                Ok(None)
            }
            found => found.map(Some),
        }
    }

    /// Up to `limit` items of a list, however many pages that takes.
    pub async fn list(
        &self,
        path: &str,
        filter: &[(&str, Option<String>)],
        limit: usize,
    ) -> anyhow::Result<Vec<Value>> {
        let mut query =
            Query(filter.iter().filter_map(|(name, value)| Some(((*name).to_owned(), value.clone()?))).collect());
        let mut items = Vec::new();
        while items.len() < limit {
            query.0.insert("limit".into(), (limit - items.len()).min(1_000).to_string());
            let page: Page<Value> = self.get(&format!("{path}{query}")).await?;
            items.extend(page.items);
            let Some(next) = page.next else { break };
            query.0.insert("after".into(), next);
        }
        Ok(items)
    }

    pub async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl serde::Serialize,
    ) -> anyhow::Result<T> {
        let body = axum::body::to_bytes(self.stream(method, path, body).await?, usize::MAX).await?;
        super::progress::received(body.len());
        serde_json::from_slice(&body).context("the admin API's answer cannot be read")
    }

    /// A successful answer's body, as it comes.
    pub async fn stream(&self, method: Method, path: &str, body: &impl serde::Serialize) -> anyhow::Result<Body> {
        let body = full(if method == Method::GET { Vec::new() } else { serde_json::to_vec(body)? });
        let mut request = outbound(method, if let Self::Remote { url, .. } = self { url } else { "" }, path, body)?;
        request.headers_mut().insert("content-type", sandgate_adapters::wire::json::CONTENT_TYPE);
        let (head, body) = match self {
            Self::Local { router, records } => {
                request.extensions_mut().insert(Administrator { name: local_person(), groups: Vec::new() });
                let answer = router.clone().oneshot(request.map(Body::new)).await?;
                records.audit.flush().await?;
                if let Err(error) = records.checkpoint().await {
                    eprintln!("warning: the change is on record, but its checkpoint was not delivered: {error:#}");
                }
                answer.into_parts()
            }
            Self::Remote { url, token, upstream } => {
                if let Some(token) = token {
                    secret_header(request.headers_mut(), "authorization", &format!("Bearer {}", token.trim()))?;
                }
                upstream
                    .open_stream(request)
                    .await
                    .with_context(|| format!("cannot reach {url}"))?
                    .map(Body::new)
                    .into_parts()
            }
        };
        if !head.status.is_success() {
            let problem: Value =
                serde_json::from_slice(&axum::body::to_bytes(body, 1 << 20).await?).unwrap_or_default();
            let detail = problem
                .get("detail")
                .and_then(Value::as_str)
                .map_or_else(|| head.status.to_string(), super::print::plain);
            bail!(Failure { status: head.status, detail });
        }
        Ok(body)
    }
}
