//! `sandgate.toml`. `docs/configuration.md` describes every key.

mod admin;
mod approvals;
mod audit;
mod check;
mod egress;
mod guard;
mod identity;
mod incidents;
mod limits;
mod pool;
mod prices;
mod provider;
mod proxies;
mod source;
mod store;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use sandgate_adapters::Site;
use sandgate_registry::RefusalStyle;
use serde::Deserialize;
use url::Url;

pub use self::admin::{Admin, SignIn};
pub use self::approvals::Approvals;
pub use self::audit::{Audit, ForwardFormat, Webhook};
pub use self::egress::{Egress, InjectedSecret};
pub use self::guard::{Guard, GuardMode};
pub use self::identity::{BundleEndpoint, Identity, KeySource};
pub use self::incidents::{Alerts, Screening};
pub use self::limits::{AutoSuspend, Judge, Limits, Quota};
pub use self::pool::Pool;
pub use self::prices::Prices;
pub use self::provider::{Provider, load_adapter};
pub use self::proxies::Proxies;
pub use self::source::{Source, Text, read_text};
pub use self::store::StoreSettings;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where the file is, which is where its relative paths start.
    #[serde(skip)]
    pub dir: PathBuf,
    pub listen: SocketAddr,
    #[serde(deserialize_with = "web_url")]
    pub public_url: Option<Url>,
    pub sandbox_domain: Option<String>,
    pub allow_plaintext: bool,
    pub database: Text,
    pub store: StoreSettings,
    pub keys: Option<Source>,
    pub tls: Option<Tls>,
    pub identity: Identity,
    pub proxies: Proxies,
    pub policies: Policies,
    pub refusals: RefusalStyle,
    pub providers: BTreeMap<String, Provider>,
    pub limits: Limits,
    pub judge: Option<Judge>,
    pub quotas: BTreeMap<String, Quota>,
    pub auto_suspend: Option<AutoSuspend>,
    pub pools: BTreeMap<String, Pool>,
    pub upstream: Upstream,
    pub egress: Option<Egress>,
    pub guard: Guard,
    pub admin: Option<Admin>,
    pub sidecar: Option<Sidecar>,
    pub telemetry: Telemetry,
    pub audit: Audit,
    pub approvals: Approvals,
    pub screening: Screening,
    pub alerts: Alerts,
    /// By provider account.
    pub prices: BTreeMap<String, Prices>,
    pub shutdown: Shutdown,
    /// How often the provider is asked whether each live sandbox still exists.
    #[serde(with = "humantime_serde")]
    pub reconcile_every: Duration,
}

/// With no files, the certificate is the Workload API's.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    #[serde(default)]
    pub require_client_certificate: bool,
}

/// With no files, the workload's SVID is the Workload API's.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sidecar {
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    /// The gateway to forward to. With none, this one decides.
    #[serde(default, deserialize_with = "web_url")]
    pub central: Option<Url>,
    pub central_id: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Telemetry {
    pub listen: Option<SocketAddr>,
    #[serde(deserialize_with = "web_url")]
    pub otlp_url: Option<Url>,
    pub otlp_protocol: Option<OtlpProtocol>,
    pub otlp_headers: BTreeMap<String, Text>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum OtlpProtocol {
    #[serde(rename = "http/protobuf")]
    Http,
    #[serde(rename = "grpc")]
    Grpc,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policies {
    pub dir: Option<PathBuf>,
    pub bundle: Option<PathBuf>,
    pub bundle_keys: Vec<String>,
    /// Bundles that these keys signed can be pushed through the store, and then take the place of `dir` or `bundle`.
    pub push_keys: Vec<String>,
    pub shadow: bool,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Upstream {
    pub proxy: Option<Text>,
    pub no_proxy: Vec<sandgate_policies::HostPattern>,
    pub proxy_resolves: bool,
    pub ca_file: Option<PathBuf>,
    #[serde(with = "humantime_serde")]
    pub silence: Duration,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shutdown {
    #[serde(with = "humantime_serde")]
    pub notice: Duration,
    #[serde(with = "humantime_serde")]
    pub grace: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            dir: PathBuf::new(),
            listen: ([127, 0, 0, 1], 8700).into(),
            public_url: None,
            sandbox_domain: None,
            allow_plaintext: false,
            database: Text::Literal("sqlite:sandgate.db".into()),
            store: StoreSettings::default(),
            keys: None,
            tls: None,
            identity: Identity::default(),
            proxies: Proxies::default(),
            policies: Policies::default(),
            refusals: RefusalStyle::default(),
            providers: BTreeMap::new(),
            limits: Limits::default(),
            judge: None,
            quotas: BTreeMap::new(),
            auto_suspend: None,
            pools: BTreeMap::new(),
            upstream: Upstream::default(),
            egress: None,
            guard: Guard::default(),
            admin: None,
            sidecar: None,
            telemetry: Telemetry::default(),
            audit: Audit::default(),
            approvals: Approvals::default(),
            screening: Screening::default(),
            alerts: Alerts::default(),
            prices: BTreeMap::new(),
            shutdown: Shutdown::default(),
            reconcile_every: Duration::from_secs(3600),
        }
    }
}

impl Default for Upstream {
    fn default() -> Self {
        Self {
            proxy: None,
            no_proxy: Vec::new(),
            proxy_resolves: false,
            ca_file: None,
            silence: Duration::from_secs(30),
        }
    }
}

impl Default for Shutdown {
    fn default() -> Self {
        Self { notice: Duration::ZERO, grace: Duration::from_secs(30) }
    }
}

impl Tls {
    pub fn files(&self) -> Option<(&PathBuf, &PathBuf)> {
        self.certificate.as_ref().zip(self.key.as_ref())
    }
}

impl Sidecar {
    pub fn files(&self) -> Option<(&PathBuf, &PathBuf)> {
        self.certificate.as_ref().zip(self.key.as_ref())
    }
}

impl Config {
    /// The given file, or else the first of the usual two that exists.
    pub fn find(given: Option<&Path>) -> anyhow::Result<Self> {
        let file = given.or(Self::usual_file());
        Self::load(file.context("no sandgate.toml here: pass --config FILE, or start with `sandgate dev`")?)
    }

    pub fn usual_file() -> Option<&'static Path> {
        ["sandgate.toml", ".sandgate/sandgate.toml"].map(Path::new).into_iter().find(|path| path.exists())
    }

    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let mut config: Self = parse_toml(path)?;
        config.dir = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
        config.check().with_context(|| path.display().to_string())?;
        Ok(config)
    }

    pub fn path(&self, relative: &Path) -> PathBuf {
        self.dir.join(relative)
    }

    /// Where agents reach a gateway that listens at this address.
    pub fn site(&self, listen: SocketAddr) -> Site {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let url = match &self.public_url {
            Some(url) => url.as_str().trim_end_matches('/').to_owned(),
            None => format!("{scheme}://{listen}"),
        };
        // Every name under localhost is loopback, so ports can be reached by host with no DNS.
        let domain = match self.public_url.as_ref().filter(|url| url.domain().is_some()) {
            Some(url) => url.authority().to_owned(),
            None => format!("localhost:{}", listen.port()),
        };
        Site { url, sandbox_domain: self.sandbox_domain.clone().unwrap_or(domain) }
    }

    /// A sidecar that only forwards to a central gateway.
    pub fn is_relay(&self) -> bool {
        self.sidecar.as_ref().is_some_and(|sidecar| sidecar.central.is_some())
    }
}

/// Names the file and line of an error, and quotes neither the line nor a value, since either may be a secret.
pub fn parse_toml<T: serde::de::DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let text = read_text(path)?.replace("\r\n", "\n").replace('\r', "\n");
    toml::from_str(&text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let message = match error.message().split_once(": string \"").zip(error.message().rsplit_once('"')) {
            Some(((start, _), (_, end))) => format!("{start}: string{end}"),
            None => error.message().to_owned(),
        };
        error_at(path, &text, before.matches('\n').count() + 1, message)
    })
}

/// A parser's words make no sense when the cause is a character that cannot be seen.
pub fn error_at(path: &Path, text: &str, line: usize, message: impl std::fmt::Display) -> anyhow::Error {
    let is_unseen = |letter: &char| !letter.is_ascii() && (letter.is_whitespace() || *letter == '\u{200b}');
    let unseen = text.lines().nth(line.saturating_sub(1)).and_then(|text| text.chars().find(is_unseen));
    let hint = unseen.map(|letter| format!(" (the line has an unusual space, U+{:04X}: retype it)", letter as u32));
    anyhow!("{}:{line}: {message}{}", path.display(), hint.unwrap_or_default())
}

fn web_url<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Url>, D::Error> {
    let url = web_url_with_query(deserializer)?.filter(|url| url.query().is_none());
    url.map(Some).ok_or_else(|| serde::de::Error::custom("expected a URL with no query"))
}

fn web_url_with_query<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Url>, D::Error> {
    let usable = |url: &Url| {
        let bare = url.username().is_empty() && url.password().is_none() && url.fragment().is_none();
        bare && matches!(url.scheme(), "http" | "https")
    };
    let url = String::deserialize(deserializer)?.parse().ok().filter(usable);
    url.map(Some)
        .ok_or_else(|| serde::de::Error::custom("expected an http:// or https:// URL with no user or password"))
}

/// Whether a credential can be sent there.
pub fn is_secure(url: &Url) -> bool {
    url.scheme() == "https" || (url.scheme() == "http" && is_loopback(url))
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(url::Host::Domain("localhost")),
    }
}
