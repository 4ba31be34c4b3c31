//! `sandgate doctor`: does at each provider account what an agent would, and reports what is enforced there.

mod advice;
mod examination;
mod network;
mod report;
mod tap;
mod work;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::ensure;
use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;
use url::Url;

use self::examination::Examination;
use super::Common;
use super::serve::stop_signal;
use crate::config::Config;
use crate::pipeline::{Addresses, Gateway, Provider};
use crate::upkeep::close_log;

#[derive(clap::Args)]
pub struct Args {
    /// Check only this account, by its name under [providers]
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
    /// Check only this API of a provider that has several: v0 or v2 at Daytona, v1 or v2 at Modal
    #[arg(long, value_name = "NAME")]
    api: Option<String>,
    /// The template or image to start, which needs bash and curl [default: the provider's usual one]
    #[arg(long)]
    template: Option<String>,
    /// A URL that is up, which sandboxes try to reach with and without a grant [default: the account's api_url]
    #[arg(long, value_name = "URL", value_parser = web_url)]
    probe: Option<Url>,
}

pub async fn run(common: &Common, args: Args) -> anyhow::Result<ExitCode> {
    let config = Config::find(common.config.as_deref())?;
    let addresses = Addresses { gateway: config.listen, egress: config.egress.as_ref().map(|egress| egress.listen) };
    let gateway = Gateway::open(config, addresses).await?;
    let outcome = examine(&gateway, &args, common.json).await;
    // Opening the gateway is on record, so there is a chain to sign even if nothing was examined.
    gateway.records.audit.flush().await?;
    close_log(&gateway.records).await;
    outcome
}

async fn examine(gateway: &Arc<Gateway>, args: &Args, json: bool) -> anyhow::Result<ExitCode> {
    let chosen = choose(gateway, args)?;

    // A signal ends the checks, and what they made is still deleted.
    let (interrupted, signal) = (CancellationToken::new(), stop_signal()?);
    let interrupt = interrupted.clone().drop_guard();
    tokio::spawn(async move {
        signal.await;
        drop(interrupt);
    });
    let each =
        chosen.into_iter().map(|(provider, api)| Examination::new(gateway, provider, api, args).run(&interrupted));
    let reports = join_all(each).await;
    reports.iter().for_each(|report| report.print(json));
    let is_well = reports.iter().all(|report| !report.has_failed()) && !interrupted.is_cancelled();
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Each account that is to be tried, once for each of its APIs.
fn choose<'a>(gateway: &'a Gateway, args: &Args) -> anyhow::Result<Vec<(&'a Provider, &'static str)>> {
    let is = |flag: &Option<String>, name: &str| flag.as_ref().is_none_or(|chosen| chosen.trim() == name);
    let accounts = gateway.providers.all().map(Arc::as_ref);
    let accounts: Vec<_> =
        accounts.filter(|it| it.adapter.is_proxied() && is(&args.provider, &it.account.name)).collect();
    let name = args.provider.as_deref().unwrap_or("NAME");
    ensure!(!accounts.is_empty(), "the config has no [providers.{name}] that can make a sandbox");
    let apis = accounts.into_iter().flat_map(|it| it.adapter.apis().iter().map(move |api| (it, *api)));
    let chosen: Vec<_> = apis.filter(|(_, api)| is(&args.api, api)).collect();
    ensure!(!chosen.is_empty(), "no chosen account has an API named {:?}", args.api.as_deref().unwrap_or_default());
    Ok(chosen)
}

fn web_url(text: &str) -> Result<Url, &'static str> {
    let url = text.parse().ok().filter(|url: &Url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("expected a URL that starts with http:// or https://")
}
