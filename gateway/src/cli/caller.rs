//! The way to the gateway for the commands that act as an agent.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::{Method, StatusCode};
use sandgate_adapters::wire::{full, json, outbound, read_reply, secret_header};

use crate::config::{Config, is_secure, read_text};
use crate::upstream::Upstream;

pub const TOKEN: &str = "SANDGATE_TOKEN";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The gateway's URL
    #[arg(long, env = "SANDGATE_URL", value_name = "URL")]
    gateway: String,
    /// A file with the agent's token, read for each call [default: the variable SANDGATE_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The CA of the gateway's certificate, if it is a private one
    #[arg(long, env = "SANDGATE_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

pub struct Caller {
    args: Args,
    upstream: Arc<Upstream>,
}

impl Caller {
    pub async fn open(args: Args) -> anyhow::Result<Self> {
        let is_safe = args.gateway.parse().is_ok_and(|url| is_secure(&url));
        ensure!(is_safe, "the gateway's URL must be https://, or http:// on loopback");
        Ok(Self { upstream: Upstream::open(&Config::default(), args.ca_file.as_deref()).await?, args })
    }

    pub async fn post(&self, path: &str, body: impl Into<Bytes>) -> anyhow::Result<(StatusCode, Bytes)> {
        self.send(Method::POST, path, &[], body).await
    }

    pub async fn send(
        &self,
        method: Method,
        path: &str,
        headers: &[(&'static str, &str)],
        body: impl Into<Bytes>,
    ) -> anyhow::Result<(StatusCode, Bytes)> {
        let mut request = outbound(method, &self.args.gateway, path, full(body))?;
        request.headers_mut().insert("content-type", json::CONTENT_TYPE);
        for (name, value) in headers {
            request.headers_mut().insert(*name, value.parse().with_context(|| format!("{name} cannot be sent"))?);
        }
        let token = self.args.token_file.as_deref().map(read_text).transpose()?.or_else(|| std::env::var(TOKEN).ok());
        // A sidecar needs none.
        if let Some(token) = token {
            secret_header(request.headers_mut(), "authorization", &format!("Bearer {}", token.trim()))?;
        }
        let reply = self.upstream.open_stream(request).await;
        let reply = reply.with_context(|| format!("cannot reach {}", self.args.gateway))?;
        Ok((reply.status(), read_reply(reply.into_body()).await?))
    }
}
