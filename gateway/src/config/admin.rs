//! `[admin]`: the admin API's listener, and how people sign in to it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use sandgate_identity::Issuer;
use serde::Deserialize;
use url::Url;

use super::identity::check_issuer;
use super::{Identity, Source, web_url};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Admin {
    pub listen: SocketAddr,
    /// Where browsers reach it.
    #[serde(default, deserialize_with = "web_url")]
    pub public_url: Option<Url>,
    /// Cedar policies, in place of the built-in roles.
    pub roles: Option<PathBuf>,
    /// By the name of whoever holds it.
    #[serde(default)]
    pub tokens: BTreeMap<String, Token>,
    pub client_ca: Option<PathBuf>,
    pub oidc: Option<SignIn>,
    /// How long a browser stays signed in.
    #[serde(default, with = "humantime_serde")]
    pub session: Option<Duration>,
    /// Of the tokens and certificates that the built-in CA issues to agents.
    #[serde(default, with = "humantime_serde")]
    pub longest_token: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    pub longest_certificate: Option<Duration>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Token {
    pub value: Source,
    pub groups: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignIn {
    issuer: String,
    pub client_id: String,
    pub client_secret: Option<Source>,
    name: Option<String>,
    pub groups_claim: Option<String>,
    /// The issuer's groups, each with the groups here that it stands for. If there is one, no others count.
    #[serde(default)]
    groups: BTreeMap<String, Vec<String>>,
    /// More groups for people, by name.
    #[serde(default)]
    people: BTreeMap<String, Vec<String>>,
    /// Whether the secret goes in a header. By default it does only if the issuer takes it in no other way.
    pub basic_auth: Option<bool>,
    pub scopes: Option<String>,
    #[serde(default)]
    require: BTreeMap<String, String>,
    pub ca_file: Option<PathBuf>,
}

impl Admin {
    pub(super) fn check(&self, agents: &Identity) -> anyhow::Result<()> {
        ensure!(
            !self.tokens.is_empty() || self.client_ca.is_some() || self.oidc.is_some(),
            "nobody can sign in: add tokens, client_ca or oidc"
        );
        let lives = Duration::from_secs(1)..=Duration::from_secs(30 * 86_400);
        ensure!(self.session.is_none_or(|life| lives.contains(&life)), "session must be from 1s to 30d");
        if let Some(people) = &self.oidc {
            check_issuer(&people.issuer)?;
            let mut issuers = agents.oidc.iter().map(|settings| settings.issuer(&agents.audience));
            let shared =
                issuers.any(|workloads| workloads.url == people.issuer && workloads.audience == people.client_id);
            ensure!(!shared, "oidc has the same issuer and audience as agents' tokens, which would let agents in");
        }
        Ok(())
    }
}

impl SignIn {
    pub fn issuer(&self) -> Issuer {
        Issuer {
            url: self.issuer.clone(),
            audience: self.client_id.clone(),
            name: self.name.clone().unwrap_or_default(),
            require: self.require.clone().into_iter().collect(),
            ..Issuer::default()
        }
    }

    /// The groups here of a person who has these at the issuer.
    pub fn groups_of(&self, name: &str, theirs: &[String]) -> Vec<String> {
        let mapped = theirs.iter().filter_map(|group| self.groups.get(group)).flatten();
        let as_they_are = theirs.iter().filter(|_| self.groups.is_empty());
        let own = self.people.iter().filter(|(person, _)| person.eq_ignore_ascii_case(name)).flat_map(|(_, own)| own);
        BTreeSet::from_iter(mapped.chain(as_they_are).chain(own).cloned()).into_iter().collect()
    }
}
