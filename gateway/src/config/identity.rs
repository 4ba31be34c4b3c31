//! `[identity]`: whom the gateway trusts to name agents.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, bail, ensure};
use sandgate_identity::{Issuer, Keys, parse_id, parse_trust_domain};
use serde::Deserialize;
use url::Url;

use super::{is_secure, web_url};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Identity {
    pub audience: String,
    pub ca: Option<BuiltInCa>,
    /// By trust domain.
    pub bundles: BTreeMap<String, PathBuf>,
    pub bundle_endpoints: BTreeMap<String, BundleEndpoint>,
    pub workload_api: Option<String>,
    pub oidc: Vec<WorkloadIssuer>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BuiltInCa {
    pub trust_domain: String,
    pub dir: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WorkloadIssuer {
    issuer: String,
    audience: Option<String>,
    spiffe_id: Option<String>,
    /// In place of `spiffe_id`, for an issuer whose subjects are SPIFFE IDs.
    trust_domain: Option<String>,
    person: Option<String>,
    #[serde(default)]
    require: BTreeMap<String, String>,
    #[serde(default, deserialize_with = "web_url")]
    jwks_url: Option<Url>,
    ca_file: Option<PathBuf>,
    token_file: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BundleEndpoint {
    pub url: String,
    pub ca_file: Option<PathBuf>,
    /// The server's, to know it by that in place of its host name.
    pub spiffe_id: Option<String>,
}

/// How an issuer's keys are fetched.
#[derive(Default)]
pub struct KeySource<'a> {
    pub jwks_url: Option<&'a Url>,
    pub ca_file: Option<&'a Path>,
    pub token_file: Option<&'a Path>,
}

impl Default for Identity {
    fn default() -> Self {
        Self {
            audience: "sandgate".into(),
            ca: None,
            bundles: BTreeMap::new(),
            bundle_endpoints: BTreeMap::new(),
            workload_api: None,
            oidc: Vec::new(),
        }
    }
}

impl Identity {
    pub(super) fn check(&mut self) -> anyhow::Result<()> {
        ensure!(!self.audience.is_empty(), "audience is empty");
        if let Some(ca) = &mut self.ca {
            ca.trust_domain = parse_trust_domain(&ca.trust_domain).map_err(Error::msg)?;
        }
        self.workload_api
            .iter()
            .try_for_each(|socket| spiffe::transport::Endpoint::parse(socket).map(drop).context("workload_api"))?;
        self.oidc.iter_mut().try_for_each(WorkloadIssuer::check)?;
        let mut listed = BTreeSet::new();
        for WorkloadIssuer { issuer, audience, require, jwks_url, .. } in &self.oidc {
            ensure!(
                listed.insert((issuer, audience, require, jwks_url)),
                "the issuer {issuer} is listed twice, with the same audience, require and jwks_url"
            );
        }
        for (domain, endpoint) in std::mem::take(&mut self.bundle_endpoints) {
            ensure!(endpoint.url.parse().is_ok_and(|url| is_secure(&url)), "a bundle endpoint's url must be https://");
            endpoint.spiffe_id.as_deref().map(parse_id).transpose().context("a bundle endpoint's spiffe_id")?;
            self.bundle_endpoints.insert(parse_trust_domain(&domain).map_err(Error::msg)?, endpoint);
        }
        self.bundles.keys().try_for_each(|domain| parse_trust_domain(domain).map(drop).map_err(Error::msg))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ca.is_none()
            && self.bundles.is_empty()
            && self.bundle_endpoints.is_empty()
            && self.workload_api.is_none()
            && self.oidc.is_empty()
    }
}

impl WorkloadIssuer {
    fn check(&mut self) -> anyhow::Result<()> {
        check_issuer(&self.issuer)?;
        match (&self.spiffe_id, &mut self.trust_domain) {
            (Some(spiffe_id), None) => {
                // A claim may fill in the path, and never the trust domain.
                let fixed = spiffe_id.split('{').next().unwrap_or_default();
                let sound = fixed.matches('/').count() >= 3 && parse_id(&format!("{fixed}x")).is_ok();
                ensure!(
                    sound,
                    "spiffe_id must start with spiffe://, a trust domain and a /. If the subject is a SPIFFE ID, give \
                     trust_domain instead"
                );
            }
            (None, Some(domain)) => *domain = parse_trust_domain(domain).map_err(Error::msg)?,
            _ => bail!("the issuer {} needs either spiffe_id or trust_domain", self.issuer),
        }
        Ok(())
    }

    pub fn issuer(&self, usual_audience: &str) -> Issuer {
        Issuer {
            url: self.issuer.clone(),
            audience: self.audience.clone().unwrap_or_else(|| usual_audience.to_owned()),
            name: self.spiffe_id.clone().unwrap_or_else(|| "{sub}".into()),
            trust_domain: self.trust_domain.clone(),
            person: self.person.clone(),
            require: self.require.clone().into_iter().collect(),
            keys: Keys::default(),
        }
    }

    pub fn key_source(&self) -> KeySource<'_> {
        KeySource {
            jwks_url: self.jwks_url.as_ref(),
            ca_file: self.ca_file.as_deref(),
            token_file: self.token_file.as_deref(),
        }
    }
}

pub(super) fn check_issuer(issuer: &str) -> anyhow::Result<()> {
    ensure!(issuer.parse().is_ok_and(|url| is_secure(&url)), "an issuer must be an https:// URL");
    Ok(())
}
