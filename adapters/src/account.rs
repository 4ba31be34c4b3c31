//! The settings that an adapter works with.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use http::{HeaderMap, Uri};
use url::Url;

use crate::Refusal;

/// One account at a provider: a `[providers.NAME]` table of the config, without its credential.
#[derive(Clone, Debug)]
pub struct Account {
    pub name: String,
    pub api_url: Url,
    /// Where sandboxes are reached, if not where the provider's replies say.
    pub sandbox_url: Option<Url>,
    pub accept_gaps: BTreeSet<String>,
    pub accept_fields: BTreeSet<String>,
    pub options: BTreeMap<String, String>,
    /// How long a stream may be quiet before the gateway checks that the provider lives.
    pub silence: Duration,
}

#[derive(Clone)]
pub struct ApiKey {
    /// For providers whose credential has two parts.
    pub id: Option<String>,
    pub secret: String,
}

/// Where agents reach the gateway.
#[derive(Clone, Debug)]
pub struct Site {
    /// With no trailing slash.
    pub url: String,
    /// Its subdomains lead to the gateway too, and name a sandbox's port.
    pub sandbox_domain: String,
}

impl Site {
    /// Whether a request is for a sandbox's own program, which may serve any path. Its host is like `<port>-<id>.<domain>`,
    /// or it has E2B's routing header.
    pub fn names_a_port(&self, uri: &Uri, headers: &HeaderMap) -> bool {
        headers.contains_key("e2b-sandbox-id") || self.port_in_host(uri, headers).is_some()
    }

    /// The port and the sandbox that a request's host names.
    pub(crate) fn port_in_host<'a>(&self, uri: &'a Uri, headers: &'a HeaderMap) -> Option<(u16, &'a str)> {
        let host = headers.get("host").and_then(|host| host.to_str().ok()).or(uri.host())?;
        let (port, sandbox) = self.sandbox_label(host)?.split_once('-')?;
        Some((port.parse().ok()?, sandbox))
    }

    /// The label of a host that is one level under the sandbox domain.
    pub fn sandbox_label<'a>(&self, host: &'a str) -> Option<&'a str> {
        let (label, domain) = host.split(':').next()?.split_once('.')?;
        self.sandbox_domain.split(':').next()?.eq_ignore_ascii_case(domain).then_some(label)
    }
}

impl Account {
    /// An option that the adapter cannot work without.
    pub(crate) fn option(&self, name: &str) -> Result<&str, Refusal> {
        let missing =
            || Refusal::forbidden(format!("an operator has to set options.{name} under [providers.{}]", self.name));
        self.options.get(name).map(|value| value.trim()).ok_or_else(missing)
    }

    /// An option that is one of a few words.
    pub(crate) fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>, Refusal> {
        let Some(given) = self.options.get(name) else { return Ok(None) };
        let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(given.trim()));
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        let unknown = || Refusal::invalid(format!("options.{name} is {given:?}, and must be one of {words:?}"));
        found.map(|(_, value)| Some(*value)).ok_or_else(unknown)
    }

    /// Passes if the operator has accepted that the provider cannot enforce this part of a network rule.
    pub fn gap(&self, name: &str, limit: &str) -> Result<(), Refusal> {
        self.accepts(name, &format!("this agent's network rules cannot be enforced: {limit}"))
    }

    /// Passes if the operator has accepted the gap, and otherwise says what is at stake.
    pub(crate) fn accepts(&self, gap: &str, risk: &str) -> Result<(), Refusal> {
        if self.accept_gaps.contains(gap) {
            return Ok(());
        }
        Err(Refusal::forbidden(format!(
            "{risk}. An operator can accept that with accept_gaps = [\"{gap}\"] under [providers.{}]",
            self.name
        )))
    }

    /// Passes if the operator has accepted a field that the adapter does not know, and that could widen access.
    pub fn unknown_field(&self, name: &str) -> Result<(), Refusal> {
        if self.accept_fields.contains(name) {
            return Ok(());
        }
        let name: String = name.chars().take(100).collect();
        Err(Refusal::forbidden(format!(
            "the field {name:?} is unknown to this gateway. Leave it out, or an operator can accept it with \
             accept_fields = [{name:?}] under [providers.{}]",
            self.name
        )))
    }
}
