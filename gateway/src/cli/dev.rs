//! `sandgate dev`: a gateway, the local provider, a CA and one agent, with nothing to set up.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::ValueEnum;
use sandgate_identity::TokenRequest;
use sandgate_local::{Isolation, Options, Provider};
use sandgate_registry::Profile;
use toml::{Table, Value, toml};

use super::init::PACKS;
use super::serve::{begin_stopping, stop_signal};
use super::{print, write_private};
use crate::config::{Config, GuardMode, read_text};
use crate::egress::{Mint, pem};
use crate::net::bind;
use crate::server::{Listeners, Server};
use crate::state::generate_key_file;
use crate::trust::open_ca;

pub const AGENT: &str = "spiffe://sandgate.dev/agent/demo";
const TRUSTED: &str = "trusted.pem";
/// Each names a file of CA certificates to some SDK, or to this CLI.
const TRUST_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "WEBSOCKET_CLIENT_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "MODAL_EXTRA_CA_CERT_FILE",
    "SANDGATE_CA_FILE",
];
const TOKEN_LIFE: Duration = Duration::from_secs(30 * 86_400);

#[derive(clap::Args)]
pub struct Args {
    /// Where its state lives
    #[arg(long, default_value = ".sandgate")]
    pub dir: PathBuf,
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8700")]
    pub listen: SocketAddr,
    /// [default: DIR/policies, which starts with the default packs]
    #[arg(long, value_name = "DIR")]
    pub policies: Option<PathBuf>,
    /// postgres://… or sqlite:FILE [default: SQLite in DIR]
    #[arg(long, value_name = "URL")]
    pub database: Option<String>,
    /// Run commands directly on this machine, as you, without bubblewrap
    #[arg(long)]
    pub no_isolation: bool,
    /// Whether commands run under the guard, which holds scripts and builds to policy too
    #[arg(long, value_name = "MODE", default_value = "enforce")]
    pub guard: GuardMode,
    /// A refused command makes the SDK raise an error, or is a result: it exits 126 with the reason on stderr
    #[arg(long, value_name = "STYLE", default_value = "error", value_parser = ["error", "result"], ignore_case = true)]
    pub refusals: String,
    /// Serve HTTPS with a certificate from its own CA, as some SDKs demand
    #[arg(long)]
    pub tls: bool,
}

pub struct Dev {
    pub server: Server,
    provider: Provider,
    _lock: std::fs::File,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (stop, env) = (stop_signal()?, args.dir.join("env"));
    let dev = Dev::start(args).await?;
    let config = &dev.server.gateway.config;
    print::line(format_args!("Sandgate is ready at {}, in front of a local provider.\n", dev.server.gateway.site.url));
    print::line(format_args!(
        "  source {}    points the providers' SDKs and this CLI at it",
        shell_word(&env.to_string_lossy())
    ));
    print::line("  sandgate audit query    shows what they did\n");
    if let Some(dir) = &config.policies.dir {
        print::line(format_args!("Policies are in {}.", config.path(dir).display()));
    }
    if let Some(admin) = &config.admin {
        // A browser sends no fragment to a server, so the token stays out of every log.
        let token = read_text(&config.dir.join("admin-token"))?;
        let scheme = if config.tls.is_some() { "https" } else { "http" };
        print::line(format_args!("Sign in to the console: {scheme}://{}/#token={}", admin.listen, token.trim()));
    }
    stop.await;
    dev.stop().await?;
    Ok(ExitCode::SUCCESS)
}

impl Dev {
    pub async fn start(args: Args) -> anyhow::Result<Self> {
        let dir = std::path::absolute(&args.dir)?;
        let lock = claim(&dir)?;
        let (gateway, egress) = (bind(args.listen)?, bind((Ipv4Addr::LOCALHOST, 0).into())?);
        generate_key_file(&dir.join("sandgate.keys"))?;
        generate_key_file(&dir.join("provider.key"))?;
        generate_key_file(&dir.join("admin-token"))?;
        let admin = bind((Ipv4Addr::LOCALHOST, 0).into())?;
        Mint::open(&dir.join("egress-ca"), &Config::default())?;
        let provider = Provider::start(Options {
            dir: dir.join("provider"),
            api_key: read_text(&dir.join("provider.key"))?.trim().to_owned(),
            isolation: if args.no_isolation { Isolation::None } else { Isolation::Bubblewrap },
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            journal: None,
            create_delay: std::time::Duration::ZERO,
            egress_proxy: Some(egress.local_addr()?),
            ca_bundle: Some(dir.join("egress-ca/sandbox-ca.pem")),
        })
        .await?;
        let started = async {
            let settings =
                settings(&args, &dir, [gateway.local_addr()?, egress.local_addr()?, admin.local_addr()?], &provider)?;
            write_private(
                &dir.join("sandgate.toml"),
                &format!("# `sandgate dev` writes this file each time it starts.\n{settings}"),
            )?;
            let config = Config::load(&dir.join("sandgate.toml"))?;
            if args.tls {
                certify(&config, gateway.local_addr()?)?;
            }
            let server = Server::start(config, Listeners { gateway, egress: Some(egress), admin: Some(admin) }).await?;
            enrol(&server, &dir).await.map(|()| server)
        };
        match started.await {
            Ok(server) => Ok(Self { server, provider, _lock: lock }),
            Err(error) => {
                provider.shutdown().await;
                Err(error)
            }
        }
    }

    pub async fn stop(self) -> anyhow::Result<()> {
        begin_stopping(&self.server.gateway.lifecycle)?;
        self.server.stop().await;
        self.provider.shutdown().await;
        Ok(())
    }
}

fn claim(dir: &Path) -> anyhow::Result<std::fs::File> {
    if !dir.exists() {
        std::fs::create_dir_all(dir).with_context(|| format!("cannot make {}", dir.display()))?;
        std::fs::write(dir.join(".gitignore"), "*\n")?;
    }
    let lock =
        std::fs::File::create(dir.join("dev.lock")).with_context(|| format!("cannot write in {}", dir.display()))?;
    lock.try_lock().ok().with_context(|| format!("another `sandgate dev` is using {}", dir.display()))?;
    // Its presence is the sign of being ready.
    let _ = std::fs::remove_file(dir.join("env"));
    Ok(lock)
}

fn settings(
    args: &Args,
    dir: &Path,
    [listen, egress, admin]: [SocketAddr; 3],
    provider: &Provider,
) -> anyhow::Result<Table> {
    let policies = match &args.policies {
        Some(given) => std::path::absolute(given)?.to_string_lossy().into_owned(),
        None if dir.join("policies").exists() => "policies".into(),
        None => {
            std::fs::create_dir(dir.join("policies"))
                .and_then(|()| std::fs::write(dir.join("policies/packs.toml"), PACKS))?;
            "policies".into()
        }
    };
    let database = match args.database.as_deref().map(|url| (url, url.strip_prefix("sqlite:"))) {
        Some((_, Some(file))) => {
            format!("sqlite:{}", std::path::absolute(file.strip_prefix("//").unwrap_or(file))?.display())
        }
        Some((url, None)) => url.to_owned(),
        None => "sqlite:sandgate.db".into(),
    };
    let reached = if listen.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, listen.port()).into() } else { listen };
    let mut providers = toml! { external = {} };
    for kind in Provider::KINDS
        .iter()
        .filter(|kind| sandgate_adapters::built_in().iter().any(|adapter| adapter.describe().kind == **kind))
    {
        let mut account = toml! { api_url = (provider.url(kind)) api_key = { file = "provider.key" } };
        match *kind {
            "e2b" => account.extend(toml! { sandbox_url = (provider.url(kind)) accept_gaps = ["token"] }),
            // Local sandboxes have no name server.
            "daytona" => account.extend(toml! { accept_gaps = ["dns", "wildcards"] options = { v0_plan = "tier-3" } }),
            "modal" => account.extend(toml! { api_key_id = "local" accept_gaps = ["builds"] }),
            _ => {}
        }
        providers.insert((*kind).to_owned(), account.into());
    }
    let ca_file = if args.no_isolation {
        dir.join("egress-ca/sandbox-ca.pem").to_string_lossy().into_owned()
    } else {
        "/etc/sandgate/ca.pem".into()
    };
    let guard = args.guard.to_possible_value().context("the guard's mode has no name")?;
    let mut settings = toml! {
        listen = (listen.to_string())
        public_url = (format!("{}://{reached}", if args.tls { "https" } else { "http" }))
        allow_plaintext = true
        database = database
        refusals = (args.refusals.to_lowercase())
        keys = { file = "sandgate.keys" }
        identity = { ca = { trust_domain = "sandgate.dev", dir = "ca" } }
        policies = { dir = policies }
        providers = (Value::from(providers))
        egress = { listen = (egress.to_string()), ca_dir = "egress-ca", sandbox_ca_file = ca_file }
        guard = { mode = (guard.get_name()) }
        admin = { listen = (admin.to_string()), tokens = { dev = { value = { file = "admin-token" }, groups = ["admin"] } } }
        shutdown = { grace = "2s" }
    };
    if args.tls {
        settings.extend(toml! { tls = { certificate = "tls.pem", key = "tls.key" } });
    }
    Ok(settings)
}

/// Writes the gateway's certificate, and a bundle that trusts it beside all that this machine trusts.
fn certify(config: &Config, listen: SocketAddr) -> anyhow::Result<()> {
    let (ca, hosts) = (open_ca(config)?, ["localhost".into(), "127.0.0.1".into(), listen.ip().to_string()]);
    let issued = ca.certificate("spiffe://sandgate.dev/gateway", &hosts, TOKEN_LIFE)?;
    write_private(&config.dir.join("tls.pem"), &issued.certificate)?;
    write_private(&config.dir.join("tls.key"), &issued.key)?;
    // The variables that name a bundle replace the system's, which the agent needs to reach its model.
    let usual: String = rustls_native_certs::load_native_certs().certs.iter().map(|root| pem(root)).collect();
    write_private(&config.dir.join(TRUSTED), &(ca.bundle_pem(chrono::Utc::now()) + &usual))
}

/// Registers the demo agent, and writes the variables that make an SDK that agent.
async fn enrol(server: &Server, dir: &Path) -> anyhow::Result<()> {
    let gateway = &server.gateway;
    if gateway.records.registry.agent(AGENT).is_none() {
        let profile = Profile { owner: "you".into(), purpose: "Trying Sandgate out".into(), ..Profile::default() };
        gateway.records.registry.save_agent(AGENT, &profile, None).await?;
    }
    let request = TokenRequest {
        id: AGENT,
        audience: &gateway.config.identity.audience,
        ttl: TOKEN_LIFE,
        person: None,
        bound_to: None,
    };
    let token = open_ca(&gateway.config)?.token(&request)?;
    let sdks = gateway.providers.all().flat_map(|provider| provider.adapter.sdk_env(&gateway.site, &token));
    let trust = TRUST_VARIABLES.into_iter().filter(|_| gateway.config.tls.is_some()).map(|name| (name, TRUSTED));
    let files = [("SANDGATE_CONFIG", "sandgate.toml")].into_iter().chain(trust);
    let files = files.map(|(name, file)| (name.to_owned(), dir.join(file).to_string_lossy().into_owned()));
    let lines: String =
        files.chain(sdks).map(|(name, value)| format!("export {name}={}\n", shell_word(&value))).collect();
    write_private(&dir.join("env"), &lines)
}

fn shell_word(text: &str) -> String {
    match text.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-./:=,".contains(letter)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
