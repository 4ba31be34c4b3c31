//! The egress port's credentials: one for each exec, one for each exec's guard, and one for a sandbox as a whole, which its
//! provider presents.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use sandgate_adapters::{Kind, Proxy, Refusal};
use sandgate_policies::Agent;
use sandgate_registry::Registry;
use uuid::Uuid;

use super::running_execs::RunningExecs;
use crate::config::{self, GuardMode};
use crate::state::{Claims, ExecClaim, Keys, Records, store_failed};

const EXEC_USER: &str = "exec";
const PURPOSE: &str = "egress";
const ENFORCING_GUARD: &str = "guard";
const OBSERVING_GUARD: &str = "observer";
/// A guard lives as long as any process of its exec. Its token is good only while its sandbox lives, too.
const GUARD_TOKEN_LIFE: Duration = Duration::from_secs(365 * 86_400);
/// A line with so many programs that its credential is longer gets none, and so no network.
const LONGEST: usize = 8 << 10;
const CA_VARIABLES: [&str; 6] =
    ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS"];

pub const GIT_SSH: &str = "GIT_SSH_COMMAND";
const SSH_OPTION: &str = r#"-o 'ProxyCommand=bash -c "$SANDGATE_SSH_PROXY" ssh-proxy %h %p'"#;
static SSH_PROXY: LazyLock<String> = LazyLock::new(|| {
    let lines = include_str!("ssh_proxy.sh").lines().filter(|line| !line.starts_with('#'));
    lines.map(str::trim_start).collect::<Vec<_>>().join("\n")
});

/// What a connection to the egress port presents.
#[derive(Clone)]
pub enum Presented {
    Password { username: String, password: String },
    GuardToken(String),
}

pub struct ProxyCredentials {
    /// Where sandboxes reach the proxy.
    pub address: SocketAddr,
    pub execs: RunningExecs,
    settings: config::Egress,
    keys: Arc<Keys>,
    registry: Arc<Registry>,
}

impl ProxyCredentials {
    pub fn new(settings: &config::Egress, bound: SocketAddr, keys: &Arc<Keys>, records: &Records) -> Self {
        Self {
            address: settings.address.unwrap_or(bound),
            execs: RunningExecs::new(records.store.clone(), settings.credential_life),
            settings: settings.clone(),
            keys: keys.clone(),
            registry: records.registry.clone(),
        }
    }

    /// A sandbox that is yet to be made gets a name that is tied to its id afterwards.
    pub fn for_sandbox(&self, account: &str, sandbox: Option<&str>) -> Proxy {
        let username = match sandbox {
            Some(id) => format!("{account}.id.{id}"),
            None => format!("{account}.new.{}", Uuid::new_v4().simple()),
        };
        let password = self.keys.tag(&username);
        let ips = [&[self.address.ip()][..], &self.settings.more_addresses].concat();
        Proxy { address: self.address.to_string(), ips, username, password }
    }

    pub fn more_addresses(&self) -> Vec<SocketAddr> {
        self.settings.more_addresses.iter().map(|ip| SocketAddr::new(*ip, self.address.port())).collect()
    }

    pub fn is_own(&self, host: &str, port: u16) -> bool {
        let is_own_ip = |ip| ip == self.address.ip() || self.settings.more_addresses.contains(&ip);
        port == self.address.port()
            && (host.parse().is_ok_and(is_own_ip) || self.settings.tls_name.as_deref() == Some(host))
    }

    /// The variables that lead an exec's programs to the proxy. `ssh` is its own [`GIT_SSH`]. From now on it counts
    /// as running.
    pub fn for_exec(
        &self,
        claims: Claims,
        agent: &Agent,
        record: Uuid,
        programs: &BTreeSet<String>,
        ssh: Option<&str>,
    ) -> BTreeMap<String, String> {
        let exec = Some(ExecClaim { record, replica: self.execs.replica, programs: programs.clone() });
        let claims = Claims { purpose: PURPOSE.into(), exec, bound_to: None, ..claims };
        let token = self.keys.sign(claims, self.settings.credential_life);
        let Some(token) = token.ok().filter(|token| token.len() <= LONGEST) else { return BTreeMap::new() };
        self.execs.begin(record);

        let mut env = BTreeMap::from([("NODE_USE_ENV_PROXY".to_owned(), "1".to_owned())]);
        let mut set = |names: &[&str], value: &str| env.extend(names.iter().map(|&name| (name.into(), value.into())));
        let url = match &self.settings.tls_name {
            Some(name) => format!("https://{EXEC_USER}:{token}@{name}:{}", self.address.port()),
            None => format!("http://{EXEC_USER}:{token}@{}", self.address),
        };
        set(&["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], &url);
        set(&["no_proxy", "NO_PROXY"], Proxy::BYPASS);
        set(&["SANDGATE_SSH_PROXY"], &SSH_PROXY);
        set(&[GIT_SSH], &format!("{} {SSH_OPTION}", ssh.unwrap_or("ssh")));
        if let Some(file) = &self.settings.sandbox_ca_file {
            set(&CA_VARIABLES, file);
        }
        for (name, secret) in &self.settings.secrets {
            if !secret.groups.is_disjoint(&agent.groups) {
                set(&[name], &placeholder(name));
            }
        }
        env
    }

    /// It lets an exec's guard ask and report, and opens no connection.
    pub fn guard_token(&self, claims: Claims, record: Uuid, enforces: bool) -> Result<String, Refusal> {
        let exec = Some(ExecClaim { record, replica: self.execs.replica, programs: BTreeSet::new() });
        let purpose = if enforces { ENFORCING_GUARD } else { OBSERVING_GUARD }.into();
        self.keys.sign(Claims { purpose, exec, bound_to: None, ..claims }, GUARD_TOKEN_LIFE)
    }

    pub async fn verify(&self, presented: &Presented) -> Result<Claims, Refusal> {
        let invalid = || Refusal::new(Kind::Unauthenticated, "the proxy credential is not valid, or has expired");
        let (username, password) = match presented {
            Presented::Password { username, password } => (username.as_str(), password.as_str()),
            Presented::GuardToken(token) => {
                let mut purposes = [ENFORCING_GUARD, OBSERVING_GUARD].into_iter();
                return purposes.find_map(|purpose| self.keys.verify(token, purpose)).ok_or_else(invalid);
            }
        };
        if username == EXEC_USER {
            return self.keys.verify(password, PURPOSE).filter(|claims| claims.exec.is_some()).ok_or_else(invalid);
        }
        let (account, name) =
            username.split_once('.').filter(|_| self.keys.is_tag(username, password)).ok_or_else(invalid)?;
        let id = match name.strip_prefix("id.") {
            Some(id) => id.to_owned(),
            None => {
                self.registry.lookup_name(account, username).await.map_err(store_failed)?.ok_or_else(invalid)?.value
            }
        };
        let sandbox = match self.registry.live_sandbox(account, &id) {
            Some(live) => live,
            None => self.registry.fetch_sandbox(account, &id).await.map_err(store_failed)?.ok_or_else(invalid)?,
        };
        let agent = sandbox.details.sandbox.owner.clone();
        Ok(Claims { agent, account: account.to_owned(), sandbox: Some(id), ..Claims::default() })
    }
}

/// What a sandbox holds in place of an injected secret.
pub fn placeholder(name: &str) -> String {
    format!("sandgate-placeholder-{name}-0")
}

/// The mode of the guard that holds these claims, or `Off` for anyone else's.
pub fn guard_mode(claims: &Claims) -> GuardMode {
    match claims.purpose.as_str() {
        ENFORCING_GUARD => GuardMode::Enforce,
        OBSERVING_GUARD => GuardMode::Observe,
        _ => GuardMode::Off,
    }
}
