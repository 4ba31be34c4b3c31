//! `sandgate init` writes a starting config, and `sandgate config check` checks one.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Error, ensure};
use serde_json::json;

use super::{Common, print};
use crate::admin::Roles;
use crate::config::Config;
use crate::state::{Policies, generate_key_file};

pub const PACKS: &str = include_str!("packs.toml");
const FILES: [(&str, &str); 6] = [
    ("sandgate.toml", include_str!("sandgate.toml")),
    ("agents.yaml", include_str!("agents.yaml")),
    ("policies/packs.toml", PACKS),
    ("policies/own.cedar", include_str!("own.cedar")),
    ("policies/sandgate.cedarschema", sandgate_policies::SCHEMA),
    ("secrets/.gitignore", "*\n"),
];

#[derive(clap::Args)]
pub struct Args {
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// What agents' SPIFFE IDs start with: usually your DNS domain
    #[arg(long, default_value = "example.org")]
    trust_domain: String,
    /// Start from TLS, Postgres, quotas and a signing key of the log's own, and not from one machine's loopback
    #[arg(long)]
    production: bool,
}

#[derive(clap::Subcommand)]
pub enum ConfigCommand {
    /// Check the config, its policies and its roles, without opening the database or reading any secret
    Check,
}

pub fn init(Args { dir, trust_domain, production }: Args) -> anyhow::Result<ExitCode> {
    let trust_domain = sandgate_identity::parse_trust_domain(&trust_domain).map_err(Error::msg)?;
    for (name, _) in FILES {
        ensure!(!dir.join(name).exists(), "{} already exists, so nothing was written", dir.join(name).display());
    }
    for (name, text) in FILES {
        let text = if production && name == "sandgate.toml" { include_str!("production.toml") } else { text };
        let path = dir.join(name);
        let written = std::fs::create_dir_all(path.parent().unwrap_or(&dir))
            .and_then(|()| std::fs::write(&path, text.replace("TRUST_DOMAIN", &trust_domain)));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    ["secrets/keys", "secrets/admin-token"].iter().try_for_each(|name| generate_key_file(&dir.join(name)))?;
    if production {
        generate_key_file(&dir.join("secrets/signing-keys"))?;
        print::line(format_args!(
            "Wrote sandgate.toml, agents.yaml, policies/ and secrets/ in {}.\nPut your own names and addresses in sandgate.toml, \
             add a certificate, and run `sandgate config check`.",
            dir.display()
        ));
        return Ok(ExitCode::SUCCESS);
    }
    print::line(format_args!(
        "Wrote sandgate.toml, agents.yaml, policies/ and secrets/ in {}.\nIn sandgate.toml, give [egress] an address that \
         your sandboxes can reach. Then, from there:\n\n  sandgate agents apply -f agents.yaml\n  \
         E2B_API_KEY=… sandgate serve\n  sandgate run --agent spiffe://{trust_domain}/agent/first -- python agent.py",
        dir.display()
    ));
    Ok(ExitCode::SUCCESS)
}

pub async fn check(common: &Common) -> anyhow::Result<ExitCode> {
    let config = Config::find(common.config.as_deref())?;
    config.check_complete()?;
    Roles::open(&config)?;
    for warning in crate::server::preflight(&config).await? {
        eprintln!("warning: {warning}");
    }
    let policies = (!config.is_relay()).then(|| Policies::check(&config)).transpose()?;
    let unjudged = config.judge.is_none() && policies.iter().any(|set| !set.semantic_rules().is_empty());
    ensure!(!unjudged, "the policies have semantic rules, and the config has no [judge]");
    for warning in policies.iter().flat_map(|set| [set.warnings(), &config.rule_warnings(set)].concat()) {
        eprintln!("warning: {}", print::plain(&warning.to_string()));
    }
    for warning in policies.iter().flat_map(|set| config.account_warnings(set)).chain(config.guard_warning()) {
        eprintln!("warning: {warning}");
    }
    match common.json {
        true => print::json(
            &json!({"providers": config.providers.keys().collect::<Vec<_>>(), "policy_version": policies.as_ref().map(|set| set.version())}),
        ),
        false => print::line("The config is valid."),
    }
    Ok(ExitCode::SUCCESS)
}
