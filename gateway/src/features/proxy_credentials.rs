//! The egress proxy's two credentials: one for each exec, and one for a sandbox as a whole, which its provider presents.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use sandgate_adapters::{Kind, Proxy, Refusal};
use sandgate_policies::Agent;
use sandgate_registry::Registry;
use uuid::Uuid;

use super::running_execs::RunningExecs;
use crate::config;
use crate::state::{Claims, ExecClaim, Keys, Records, store_failed};

const EXEC_USER: &str = "exec";
const PURPOSE: &str = "egress";
/// A line with so many programs that its credential is longer gets none, and so no network.
const LONGEST: usize = 8 << 10;
const CA_VARIABLES: [&str; 6] =
    ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS"];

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
        Proxy { address: self.address.to_string(), ips: vec![self.address.ip()], username, password }
    }

    /// The variables that lead an exec's programs to the proxy. From now on it counts as running.
    pub fn for_exec(
        &self,
        claims: Claims,
        agent: &Agent,
        record: Uuid,
        programs: &BTreeSet<String>,
    ) -> BTreeMap<String, String> {
        let exec = Some(ExecClaim { record, replica: self.execs.replica, programs: programs.clone() });
        let claims = Claims { purpose: PURPOSE.into(), exec, bound_to: None, ..claims };
        let token = self.keys.sign(claims, self.settings.credential_life);
        let Some(token) = token.ok().filter(|token| token.len() <= LONGEST) else { return BTreeMap::new() };
        self.execs.begin(record);

        let mut env = BTreeMap::from([("NODE_USE_ENV_PROXY".to_owned(), "1".to_owned())]);
        let mut set = |names: &[&str], value: &str| env.extend(names.iter().map(|&name| (name.into(), value.into())));
        let url = format!("http://{EXEC_USER}:{token}@{}", self.address);
        set(&["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], &url);
        set(&["no_proxy", "NO_PROXY"], "localhost,127.0.0.1,::1");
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

    pub async fn verify(&self, username: &str, password: &str) -> Result<Claims, Refusal> {
        let invalid = || Refusal::new(Kind::Unauthenticated, "the proxy credential is not valid, or has expired");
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
