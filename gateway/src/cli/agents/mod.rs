//! `sandgate agents`.

pub mod apply;
mod card;
mod status;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use chrono::{DateTime, Utc};
use http::Method;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use sandgate_adapters::wire::encode;
use sandgate_registry::{Profile, Status};
use serde_json::{Value, json};

use super::api::Api;
use super::{Common, print, time, write_private};
use crate::admin::{CertificateRequest, StatusChange, TokenRequest};
use crate::config::read_text;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add an agent, or change the given parts of its profile. An id that ends in /* enrols a fleet
    Register {
        id: String,
        #[command(flatten)]
        profile: ProfileFlags,
    },
    /// Make the registry say what a YAML file says
    Apply {
        #[arg(short, long)]
        file: PathBuf,
        /// Only show what would change
        #[arg(long)]
        dry_run: bool,
        /// Suspend active agents that the file leaves out
        #[arg(long)]
        prune: bool,
    },
    /// List agents
    List {
        #[arg(long, value_parser = ["pending", "active", "suspended", "retired"])]
        status: Option<String>,
        #[arg(long)]
        group: Option<String>,
    },
    /// Show an agent and its live sandboxes
    Show { id: String },
    /// Refuse an agent's calls and cut its open streams, on every replica
    Suspend {
        #[arg(required_unless_present = "group")]
        id: Option<String>,
        /// Every agent and fleet in this group, in place of one
        #[arg(long, conflicts_with = "id")]
        group: Option<String>,
        /// Quarantine its sandboxes too
        #[arg(long, conflicts_with = "kill_sandboxes")]
        quarantine: bool,
        /// End its sandboxes too
        #[arg(long)]
        kill_sandboxes: bool,
        /// For the audit log
        #[arg(long)]
        reason: Option<String>,
    },
    /// Lift a suspension
    Resume { id: String },
    /// Refuse an agent for good, and end its sandboxes
    Retire { id: String },
    /// Print a JWT-SVID from the built-in CA, for an SDK's API key
    Token {
        id: String,
        #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
        ttl: Duration,
        /// The person that the agent acts for
        #[arg(long)]
        person: Option<String>,
        /// Make the token work only with this client certificate
        #[arg(long, value_name = "PEM_FILE")]
        bind_cert: Option<PathBuf>,
    },
    /// Issue an X.509-SVID from the built-in CA
    Cert {
        id: String,
        #[arg(long, default_value = "24h", value_parser = humantime::parse_duration)]
        ttl: Duration,
        /// Sign this request instead of making a key
        #[arg(long, value_name = "PEM_FILE")]
        csr: Option<PathBuf>,
        /// A name or address that it may also serve TLS under
        #[arg(long = "host", value_name = "HOST")]
        hosts: Vec<String>,
        /// Write svid.pem, svid.key and bundle.pem here, instead of printing the certificate and key
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
pub struct ProfileFlags {
    /// The person or team that answers for it
    #[arg(long)]
    owner: Option<String>,
    /// What it is for
    #[arg(long)]
    purpose: Option<String>,
    #[arg(long, value_name = "VERSION")]
    agent_version: Option<String>,
    #[arg(long = "group", value_name = "GROUP", value_delimiter = ',')]
    groups: Option<Vec<String>>,
    #[arg(long, value_parser = ["low", "medium", "high"], ignore_case = true)]
    risk: Option<String>,
    #[arg(long = "tag", value_name = "KEY=VALUE")]
    tags: Option<Vec<String>>,
    /// When it stops being admitted: 90d, 2027-01-31, or an RFC 3339 time
    #[arg(long, value_parser = time::future)]
    expires: Option<DateTime<Utc>>,
    /// A template or image that it may start from; with none, policy alone decides
    #[arg(long = "template", value_name = "TEMPLATE")]
    templates: Option<Vec<String>>,
    /// A tool that it declares
    #[arg(long = "tool", value_name = "TOOL")]
    tools: Option<Vec<String>>,
    /// An MCP server that it declares
    #[arg(long = "mcp-server", value_name = "NAME=URL")]
    mcp_servers: Option<Vec<String>>,
    /// How it is told of a refused command [default: as the config says]
    #[arg(long, value_name = "STYLE", value_parser = ["error", "result"], ignore_case = true)]
    refusals: Option<String>,
    /// Take its purpose, version and tools from an A2A agent card
    #[arg(long, value_name = "JSON_FILE")]
    card: Option<PathBuf>,
}

pub async fn run(common: &Common, command: Command) -> anyhow::Result<ExitCode> {
    let (api, json) = (Api::open(common).await?, common.json);
    match command {
        Command::Register { id, profile } => print::object(json, &register(&api, &id, profile).await?),
        Command::Apply { file, dry_run, prune } => apply::apply(&api, json, &file, dry_run, prune).await?,
        Command::List { status, group } => {
            let columns = [
                ("ID", "/id"),
                ("STATUS", "/status"),
                ("OWNER", "/owner"),
                ("GROUPS", "/groups"),
                ("RISK", "/risk"),
                ("LAST SEEN", "/last_seen"),
                ("SUSPENDED WITH", "/suspended_with"),
                ("EXPIRED", "/expired"),
            ];
            print::list(
                json,
                &api.list("/v1/agents", &[("status", status), ("group", group)], usize::MAX).await?,
                &columns,
            );
        }
        Command::Show { id } => show(&api, json, &id).await?,
        Command::Suspend { id, group, quarantine, kill_sandboxes, reason } => {
            let ids = match group {
                Some(group) => status::members(&api, group).await?,
                None => Vec::from_iter(id),
            };
            status::set(&api, json, &ids, Status::Suspended, &StatusChange { kill_sandboxes, quarantine, reason })
                .await?
        }
        Command::Resume { id } => status::set(&api, json, &[id], Status::Active, &StatusChange::default()).await?,
        Command::Retire { id } => status::set(&api, json, &[id], Status::Retired, &StatusChange::default()).await?,
        Command::Token { id, ttl, person, bind_cert } => {
            let certificate_thumbprint = bind_cert.map(thumbprint).transpose()?;
            let request = TokenRequest { ttl_seconds: ttl.as_secs(), person, certificate_thumbprint };
            let issued: Value = api.send(Method::POST, &path(&id, "/tokens"), &request).await?;
            if json { print::json(&issued) } else { print::line(text(&issued, "token")) }
        }
        Command::Cert { id, ttl, csr, hosts, out } => {
            let request = CertificateRequest {
                ttl_seconds: ttl.as_secs(),
                csr: csr.as_deref().map(read_text).transpose()?,
                hosts,
            };
            deliver(&api.send(Method::POST, &path(&id, "/certificates"), &request).await?, json, out)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub fn path(id: &str, rest: &str) -> String {
    format!("/v1/agents/{}{rest}", encode(id))
}

fn verb(status: Status) -> &'static str {
    match status {
        Status::Active | Status::Pending => "/resume",
        Status::Suspended => "/suspend",
        Status::Retired => "/retire",
    }
}

async fn register(api: &Api, id: &str, flags: ProfileFlags) -> anyhow::Result<Value> {
    let mut known: Profile = api.find(Method::GET, &path(id, ""), &()).await?.unwrap_or_default();
    let ProfileFlags {
        owner,
        purpose,
        agent_version,
        groups,
        risk,
        tags,
        expires,
        templates,
        tools,
        mcp_servers,
        refusals,
        card,
    } = flags;
    if let Some(file) = &card {
        card::read_into(file, &mut known)?;
    }
    let pair = |tag: &String| {
        tag.split_once('=')
            .map(|(key, value)| (key.to_owned(), json!(value)))
            .with_context(|| format!("{tag:?} has no ="))
    };
    let tags = tags.map(|tags| tags.iter().map(pair).collect::<Result<serde_json::Map<_, _>, _>>()).transpose()?;
    let server = |text| pair(text).map(|(name, url)| json!({"name": name, "url": url}));
    let mcp_servers =
        mcp_servers.as_ref().map(|servers| servers.iter().map(server).collect::<Result<Vec<_>, _>>()).transpose()?;
    let given = json!({
        "owner": owner, "purpose": purpose, "version": agent_version, "groups": groups, "risk": risk, "tags": tags,
        "expires": expires, "templates": templates, "tools": tools, "mcp_servers": mcp_servers, "refusals": refusals,
    });
    let mut profile: serde_json::Map<String, Value> = serde_json::from_value(json!(known))?;
    profile.extend(given.as_object().cloned().into_iter().flatten().filter(|(_, value)| !value.is_null()));
    api.send(Method::PUT, &path(id, ""), &profile).await.inspect(print::warnings)
}

async fn sandboxes(api: &Api, id: &str) -> anyhow::Result<Vec<Value>> {
    api.list("/v1/sandboxes", &[("agent", Some(id.to_owned()))], usize::MAX).await
}

async fn show(api: &Api, json: bool, id: &str) -> anyhow::Result<()> {
    let (mut agent, sandboxes): (serde_json::Map<String, Value>, _) =
        (api.get(&path(id, "")).await?, sandboxes(api, id).await?);
    agent.extend(json.then(|| ("sandboxes".into(), json!(sandboxes))));
    print::object(json, &agent.into());
    if !json && !sandboxes.is_empty() {
        print::line("");
        let columns = [
            ("SANDBOX", "/id"),
            ("PROVIDER", "/provider"),
            ("TEMPLATE", "/template"),
            ("CREATED", "/created"),
            ("NETWORK WIDER THAN POLICY", "/too_wide"),
        ];
        print::list(false, &sandboxes, &columns);
    }
    Ok(())
}

fn deliver(issued: &Value, json: bool, out: Option<PathBuf>) -> anyhow::Result<()> {
    let Some(dir) = out else {
        if json {
            print::json(issued)
        } else {
            print::line([text(issued, "certificate"), text(issued, "key")].concat().trim_end())
        }
        return Ok(());
    };
    std::fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
    for (file, field) in [("svid.key", "key"), ("svid.pem", "certificate"), ("bundle.pem", "bundle")] {
        if !text(issued, field).is_empty() {
            write_private(&dir.join(file), text(issued, field))?;
        }
    }
    Ok(())
}

fn thumbprint(file: PathBuf) -> anyhow::Result<String> {
    let leaf = CertificateDer::from_pem_slice(read_text(&file)?.as_bytes());
    Ok(sandgate_identity::thumbprint(
        &leaf.ok().with_context(|| format!("{} holds no PEM certificate", file.display()))?,
    ))
}

fn text<'a>(object: &'a Value, field: &str) -> &'a str {
    object.get(field).and_then(Value::as_str).unwrap_or_default()
}
