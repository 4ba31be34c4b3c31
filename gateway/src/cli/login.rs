//! `sandgate login`, `logout` and `contexts`.
//!
//! The terminal makes up a session's secret, and the person confirms its hash in the console. So it works with any way of
//! signing in, and from a machine that has no browser.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use http::Method;
use serde_json::json;

use super::api::Api;
use super::contexts::{Context, Contexts};
use super::{Common, print};
use crate::admin::{Administrator, new_terminal_secret, session_id};

const PATIENCE: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Args {
    /// The admin listener's URL [default: that of the context]
    url: Option<url::Url>,
    /// The CA of the gateway's certificate, if it is a private one
    #[arg(long, env = "SANDGATE_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Read an admin token from standard input, in place of confirming in a browser
    #[arg(long)]
    with_token: bool,
}

#[derive(clap::Args)]
pub struct Choice {
    /// Make this one the current context
    #[arg(long = "use", value_name = "NAME")]
    chosen: Option<String>,
}

pub async fn login(common: &Common, args: Args) -> anyhow::Result<ExitCode> {
    let mut saved = Contexts::load()?;
    let of_url = args.url.as_ref().map(|url| url.authority().to_owned());
    let name = common.context.clone().or(of_url).or(saved.current.clone()).context("give the admin listener's URL")?;
    let mut context = match &args.url {
        Some(url) => Context { url: url.origin().ascii_serialization(), ..Context::default() },
        None => saved.named(&name)?.clone(),
    };
    context.ca_file = args.ca_file.map(std::path::absolute).transpose()?.or(context.ca_file);
    let token = if args.with_token { std::io::read_to_string(std::io::stdin())? } else { new_terminal_secret() };
    context.token = Some(token.trim().to_owned());
    let api = Api::remote(context.clone()).await?;
    let person = match args.with_token {
        true => api.get("/v1/me").await?,
        false => confirmed(&api, &context.url, &session_id(&token)).await?,
    };
    // Another command may have saved something while this one waited.
    saved = Contexts::load()?;
    saved.contexts.insert(name.clone(), context);
    saved.current = Some(name.clone());
    saved.save()?;
    print::line(print::plain(&format!("Signed in as {}. The current context is {name}.", person.name)));
    Ok(ExitCode::SUCCESS)
}

async fn confirmed(api: &Api, url: &str, id: &str) -> anyhow::Result<Administrator> {
    api.get::<serde_json::Value>("/auth/methods").await?;
    eprintln!("Open this link, and confirm that it shows the code {id:.8}:\n\n  {url}/#/terminal?session={id}\n");
    let waiting = async {
        loop {
            if let Some(person) = api.find(Method::GET, "/auth/session", &()).await? {
                return Ok(person);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::time::timeout(PATIENCE, waiting).await.context("nobody confirmed it in ten minutes")?
}

pub async fn logout(common: &Common) -> anyhow::Result<ExitCode> {
    let mut saved = Contexts::load()?;
    let name = common.context.clone().or(saved.current.clone()).context("there is no current context")?;
    let context = saved.named(&name)?.clone();
    saved.contexts.remove(&name);
    saved.current.take_if(|current| *current == name);
    saved.save()?;
    let ended = async { Api::remote(context).await?.stream(Method::DELETE, "/auth/session", &()).await };
    let ended = ended.await.map(drop);
    ended.with_context(|| format!("{name} is forgotten here, but its session lasts until it expires"))?;
    print::line(format_args!("Signed out of {name}."));
    Ok(ExitCode::SUCCESS)
}

pub fn contexts(common: &Common, choice: Choice) -> anyhow::Result<ExitCode> {
    let mut saved = Contexts::load()?;
    ensure!(!saved.contexts.is_empty(), "there is no context yet: run `sandgate login URL`");
    if let Some(name) = choice.chosen {
        saved.named(&name)?;
        saved.current = Some(name);
        saved.save()?;
    }
    let row = |(name, context): (&String, &Context)| json!({"name": name, "url": context.url, "current": saved.current.as_ref() == Some(name)});
    let rows: Vec<_> = saved.contexts.iter().map(row).collect();
    print::list(common.json, &rows, &[("NAME", "/name"), ("URL", "/url"), ("CURRENT", "/current")]);
    Ok(ExitCode::SUCCESS)
}
