//! `sandgate doctor`: tries each provider account for real, with one short-lived sandbox.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::ensure;
use sandgate_adapters::{Adapter, Ran, Refusal};
use sandgate_guard_protocol::{Mechanism, Presence};
use serde_json::{Value, json};
use url::Url;

use super::{Common, print};
use crate::config::{Config, GuardMode};
use crate::features::guard::GAP;
use crate::pipeline::{Addresses, Gateway, InternalClient, Mandate, Provider};

/// Names the doctor in the audit log.
const AGENT: &str = "spiffe://sandgate.invalid/doctor";
/// curl's exit codes for a name or a connection that got nowhere, at once or after a firewall's pretended accept.
const BLOCKED: [i32; 6] = [6, 7, 28, 35, 52, 56];

#[derive(clap::Args)]
pub struct Args {
    /// Check only this account, by its name under [providers]
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
    /// The template or image to start, which needs bash and curl [default: the provider's usual one]
    #[arg(long)]
    template: Option<String>,
    /// A URL that is up, and that sandboxes must not reach [default: the account's api_url]
    #[arg(long, value_name = "URL")]
    probe: Option<Url>,
}

/// The checks of one account, in order.
struct Report<'a> {
    account: &'a str,
    checks: Vec<Value>,
}

pub async fn run(common: &Common, args: Args) -> anyhow::Result<ExitCode> {
    let config = Config::find(common.config.as_deref())?;
    let addresses = Addresses { gateway: config.listen, egress: config.egress.as_ref().map(|egress| egress.listen) };
    let gateway = Gateway::open(config, addresses).await?;
    let is_chosen =
        |provider: &&Arc<Provider>| args.provider.as_ref().is_none_or(|name| *name == provider.account.name);
    let chosen: Vec<_> =
        gateway.providers.all().filter(|provider| provider.adapter.can_create()).filter(is_chosen).collect();
    ensure!(
        !chosen.is_empty(),
        "the config has no [providers.{}] that can make a sandbox",
        args.provider.unwrap_or_default()
    );

    let checks =
        futures_util::future::join_all(chosen.iter().map(|provider| examine(&gateway, provider, &args))).await.concat();
    gateway.records.audit.flush().await?;
    let is_well = |check: &Value| check.get("ok") == Some(&Value::Bool(true));
    for check in &checks {
        let text = |name| print::plain(check.get(name).and_then(Value::as_str).unwrap_or_default());
        match common.json {
            true => print::json(check),
            false => {
                let verdict = if is_well(check) { "ok" } else { "FAILED" };
                print::line(format_args!(
                    "{verdict:6}  {:12}  {:11}  {}",
                    text("provider"),
                    text("check"),
                    text("detail")
                ));
            }
        }
    }
    Ok(if checks.iter().all(is_well) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn examine(gateway: &Arc<Gateway>, provider: &Provider, args: &Args) -> Vec<Value> {
    let (adapter, client) = (&*provider.adapter, InternalClient::mandated(gateway, provider, AGENT, Mandate::Doctor));
    let mut report = Report { account: &provider.account.name, checks: Vec::new() };
    let sandbox = match adapter.create(&client, args.template.as_deref(), 300).await {
        Ok(sandbox) => sandbox,
        Err(refusal) => {
            report.add(if is_about_credentials(&refusal) { "credentials" } else { "create" }, Err(refusal));
            return report.checks;
        }
    };
    report.add("credentials", Ok("accepted".into()));
    report.add("create", Ok(sandbox.clone()));
    let inside = Inside { adapter, client: &client, sandbox: &sandbox };
    report.add("exec", inside.echo().await);
    if gateway.config.guard.mode != GuardMode::Off {
        report.add("guard", guard_in(gateway, provider, &sandbox));
    }
    report.add("firewall", inside.is_walled_in(args.probe.as_ref().unwrap_or(&provider.account.api_url)).await);
    if let Some(credentials) = gateway.proxy_credentials.as_ref().filter(|_| provider.uses_egress_proxy) {
        report.add("proxy", inside.reaches(&credentials.address.to_string()).await);
    }
    report.add("delete", adapter.delete(&client, &sandbox).await.map(|()| sandbox.clone()));
    report.checks
}

/// What installing the guard in the sandbox found.
fn guard_in(gateway: &Gateway, provider: &Provider, sandbox: &str) -> Result<String, Refusal> {
    let record = gateway.records.registry.live_sandbox(&provider.account.name, sandbox);
    let why = match record.and_then(|record| record.details.guard.clone()) {
        Some(Presence::Ready(guard)) => {
            let mechanism = if guard.mechanism == Mechanism::Seccomp { "seccomp" } else { "ptrace" };
            let sudo = if guard.keeps_setuid { "works" } else { "gains nothing" };
            return Ok(format!("{mechanism}, at {}; sudo {sudo} under it", guard.path));
        }
        Some(Presence::Missing { why }) => why,
        Some(Presence::Pending) => "the sandbox could not be asked".to_owned(),
        None => "this account cannot have it".to_owned(),
    };
    match provider.account.accept_gaps.contains(GAP) {
        true => Ok(format!("missing, which the account accepts: {why}")),
        false => Err(Refusal::failed(format!("missing: {why}"))),
    }
}

/// HTTP's 401 or gRPC's `UNAUTHENTICATED`, as the adapters word a provider's answer.
fn is_about_credentials(refusal: &Refusal) -> bool {
    ["answered 401", "answered with status 16"].iter().any(|words| refusal.message.contains(words))
}

impl Report<'_> {
    fn add(&mut self, check: &str, outcome: Result<String, Refusal>) {
        let (ok, detail) = (outcome.is_ok(), outcome.unwrap_or_else(|refusal| refusal.message));
        self.checks.push(json!({"provider": self.account, "check": check, "ok": ok, "detail": detail}));
    }
}

struct Inside<'a> {
    adapter: &'a dyn Adapter,
    client: &'a InternalClient,
    sandbox: &'a str,
}

impl Inside<'_> {
    async fn echo(&self) -> Result<String, Refusal> {
        match self.run("echo $((6 * 7))").await? {
            ran if ran.exit_code == 0 && ran.stdout.trim() == "42" => {
                Ok("a command ran and its output came back".into())
            }
            ran => Err(unexpected("the command", &ran)),
        }
    }

    /// Goes straight to `url`, as a program that ignores the proxy variables would.
    async fn is_walled_in(&self, url: &Url) -> Result<String, Refusal> {
        match self
            .run(&format!("curl -sSk -m 8 -o /dev/null --noproxy '*' '{}'", url.as_str().replace('\'', "%27")))
            .await?
        {
            ran if BLOCKED.contains(&ran.exit_code) => Ok(format!("{url} cannot be reached")),
            ran if ran.exit_code == 0 => Err(Refusal::failed(format!(
                "the sandbox reached {url}. Unless policy grants that to every agent, the provider does not enforce the rules"
            ))),
            ran => Err(unexpected("curl", &ran)),
        }
    }

    /// With no credential the proxy answers 407, and goes nowhere.
    async fn reaches(&self, proxy: &str) -> Result<String, Refusal> {
        let line = format!(
            "curl -sS -m 8 -o /dev/null -w '%{{http_code}}' --noproxy '' -x http://{proxy} http://doctor.invalid/"
        );
        match self.run(&line).await? {
            ran if ran.stdout.starts_with("407") => Ok(format!("the egress proxy answers at {proxy}")),
            ran => Err(unexpected(
                &format!("the egress proxy does not answer at {proxy} (is the gateway running?): curl"),
                &ran,
            )),
        }
    }

    async fn run(&self, line: &str) -> Result<Ran, Refusal> {
        self.adapter.exec(self.client, self.sandbox, line).await
    }
}

fn unexpected(what: &str, ran: &Ran) -> Refusal {
    Refusal::failed(format!(
        "{what} ended with {}: {:.300}",
        ran.exit_code,
        format!("{}{}", ran.stderr, ran.stdout).trim()
    ))
}
