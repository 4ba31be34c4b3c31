//! `sandgate run`: starts an agent with every SDK's variables set and its identity kept fresh.
//!
//! A running program's variables cannot be changed. So it gets a random key that means nothing elsewhere, and its calls
//! go through a relay on loopback, which swaps that key for the current token.

use std::net::Ipv4Addr;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use arc_swap::ArcSwap;
use http::Method;
use rustix::process::{Pid, Signal, kill_process};
use sandgate_adapters::wire::{empty, outbound, secret_header};
use serde::Deserialize;
use tokio::signal::unix::{SignalKind, signal};

use super::api::Api;
use super::{Common, agents};
use crate::admin::TokenRequest;
use crate::config::{Config, is_secure, read_text};
use crate::net::{Lifecycle, bind};
use crate::sidecar::Relay;
use crate::upstream::Upstream;

const GITHUB_BEARER: &str = "ACTIONS_ID_TOKEN_REQUEST_TOKEN";

#[derive(clap::Args)]
pub struct Args {
    /// The gateway's URL [default: from the config]
    #[arg(long, env = "SANDGATE_URL", value_name = "URL")]
    gateway: Option<String>,
    /// Get this agent's tokens from the built-in CA
    #[arg(long, value_name = "SPIFFE_ID")]
    agent: Option<String>,
    /// The person that the agent acts for
    #[arg(long, requires = "agent")]
    person: Option<String>,
    /// How long each of its tokens lasts
    #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
    ttl: Duration,
    /// Or follow a file that something else keeps fresh, such as a projected service account token
    #[arg(long, conflicts_with = "agent", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Or get JWT-SVIDs from the SPIFFE Workload API
    #[arg(long, env = "SPIFFE_ENDPOINT_SOCKET", value_name = "SOCKET")]
    workload_api: Option<String>,
    /// Or get this job's OIDC tokens from GitHub Actions. It needs the permission `id-token: write`
    #[arg(long, conflicts_with_all = ["agent", "token_file"])]
    github_actions: bool,
    /// The audience to ask the Workload API or GitHub Actions for
    #[arg(long, default_value = "sandgate")]
    audience: String,
    /// The CA of the gateway's certificate, if it is a private one
    #[arg(long, env = "SANDGATE_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

enum Source {
    Ca(Box<Api>, String, TokenRequest),
    File(PathBuf),
    WorkloadApi(String, String),
    GitHubActions { url: url::Url, bearer: String, upstream: Arc<Upstream> },
}

pub async fn run(common: &Common, args: Args) -> anyhow::Result<ExitCode> {
    let gateway = match args.gateway {
        Some(url) => url,
        None => Config::find(common.config.as_deref())
            .map(|config| config.site(config.listen).url)
            .context("give --gateway")?,
    };
    ensure!(
        gateway.parse().is_ok_and(|url| is_secure(&url)),
        "the gateway's URL must be https://, or http:// on loopback"
    );
    let source = match (args.agent, args.token_file, args.workload_api) {
        _ if args.github_actions => Source::github_actions(&args.audience).await?,
        (Some(id), ..) => {
            let request =
                TokenRequest { ttl_seconds: args.ttl.as_secs(), person: args.person, certificate_thumbprint: None };
            Source::Ca(Box::new(Api::open(common).await?), id, request)
        }
        (_, Some(file), _) => Source::File(file),
        (.., Some(socket)) => Source::WorkloadApi(socket, args.audience),
        _ => bail!("say who the agent is, with --agent, --token-file, --workload-api or --github-actions"),
    };
    let (token, key) =
        (Arc::new(ArcSwap::from_pointee(source.token().await?)), format!("sandgate{}", uuid::Uuid::new_v4().simple()));
    let (listener, lifecycle) = (bind((Ipv4Addr::LOCALHOST, 0).into())?, Lifecycle::default());
    let upstream = Arc::new(ArcSwap::new(Upstream::open(&Config::default(), args.ca_file.as_deref()).await?));
    let relay = Arc::new(Relay::new(
        &gateway,
        listener.local_addr()?,
        upstream,
        lifecycle.halt.clone(),
        Some((key.clone(), token.clone())),
    ));
    let variables: Vec<_> =
        sandgate_adapters::built_in().iter().flat_map(|adapter| adapter.sdk_env(&relay.site, &key)).collect();
    lifecycle.serve(listener, None, move |request, _| relay.clone().handle(request));
    let prepare = |agent: &mut tokio::process::Command| {
        agent.envs(variables);
        // With it the agent could get the job's identity for any audience, such as a cloud account's.
        if args.github_actions {
            agent.env_remove(GITHUB_BEARER);
        }
    };
    tokio::select! {
        never = source.keep_fresh(&token) => match never {},
        code = supervise(&args.command, prepare) => code.map(ExitCode::from),
    }
}

/// Runs a command without the administrator's credentials, and gives its exit code as a shell would.
pub async fn supervise(command: &[String], prepare: impl FnOnce(&mut tokio::process::Command)) -> anyhow::Result<u8> {
    let (program, arguments) = command.split_first().context("there is no command")?;
    // A terminal interrupts the agent by itself, and the relay has to outlive it.
    let (mut terminate, _interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut agent = tokio::process::Command::new(program);
    for own in
        ["SANDGATE_ADMIN_TOKEN", "SANDGATE_ADMIN_CERT", "SANDGATE_ADMIN_KEY", "SANDGATE_CONFIG", "SANDGATE_CONTEXT"]
    {
        agent.env_remove(own);
    }
    prepare(&mut agent);
    let mut agent = agent.args(arguments).spawn().with_context(|| format!("cannot run {program}"))?;
    loop {
        tokio::select! {
            status = agent.wait() => {
                let status = status?;
                return Ok(status.code().or(status.signal().map(|number| 128 + number)).unwrap_or(1) as u8);
            }
            _ = terminate.recv() => {
                if let Some(pid) = agent.id().and_then(|id| Pid::from_raw(id as i32)) {
                    kill_process(pid, Signal::TERM)?;
                }
            }
        }
    }
}

impl Source {
    async fn github_actions(audience: &str) -> anyhow::Result<Self> {
        let variable = |name| {
            std::env::var(name).ok().with_context(|| format!("{name} is not set: give the job `id-token: write`"))
        };
        let url = variable("ACTIONS_ID_TOKEN_REQUEST_URL")?.parse().ok().filter(is_secure);
        let mut url = url.context("ACTIONS_ID_TOKEN_REQUEST_URL is not an https:// URL")?;
        url.query_pairs_mut().append_pair("audience", audience);
        let upstream = Upstream::open(&Config::default(), None).await?;
        Ok(Self::GitHubActions { url, bearer: format!("Bearer {}", variable(GITHUB_BEARER)?), upstream })
    }

    async fn token(&self) -> anyhow::Result<String> {
        #[derive(Deserialize)]
        struct Issued {
            #[serde(alias = "value")]
            token: String,
        }
        Ok(match self {
            Self::Ca(api, id, request) => {
                api.send::<Issued>(Method::POST, &agents::path(id, "/tokens"), request).await?.token
            }
            Self::GitHubActions { url, bearer, upstream } => {
                let mut request = outbound(Method::GET, "", url.as_str(), empty())?;
                secret_header(request.headers_mut(), "authorization", bearer)?;
                let body = upstream.fetch(request, Duration::from_secs(30)).await.context("GitHub Actions")?;
                serde_json::from_slice::<Issued>(&body).ok().context("GitHub Actions gave no token")?.token
            }
            Self::File(file) => read_text(file)?.trim().to_owned(),
            Self::WorkloadApi(socket, audience) => {
                spiffe::WorkloadApiClient::connect_to(socket).await?.fetch_jwt_token([audience], None).await?
            }
        })
    }

    /// Renews when half of the token's remaining lifecycle is gone, and again if that fails.
    async fn keep_fresh(&self, token: &ArcSwap<String>) -> std::convert::Infallible {
        #[derive(Deserialize)]
        struct Expiry {
            exp: f64,
        }
        loop {
            let expires = jsonwebtoken::dangerous::insecure_decode_claims::<Expiry>(token.load().as_bytes())
                .map_or(0.0, |claims| claims.exp);
            let left = expires - chrono::Utc::now().timestamp_millis() as f64 / 1000.0;
            let longest = if matches!(self, Self::File(_)) { 5.0 } else { 1800.0 };
            tokio::time::sleep(Duration::from_secs_f64((left / 2.0).clamp(0.5, longest))).await;
            match self.token().await {
                Ok(fresh) => token.store(Arc::new(fresh)),
                Err(error) => tracing::error!("cannot renew the agent's token: {error:#}"),
            }
        }
    }
}
