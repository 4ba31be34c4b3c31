//! `[providers.NAME]`: one account at one provider.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use sandgate_adapters::{Account, Adapter, Declared};
use serde::Deserialize;
use url::Url;

use super::{Source, Text, parse_toml, web_url};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    /// The table's name, if absent.
    pub kind: Option<String>,
    /// An adapter file, in place of a kind.
    #[serde(rename = "adapter")]
    file: Option<PathBuf>,
    #[serde(skip)]
    pub declared: Option<Declared>,
    pub api_key: Option<Source>,
    pub api_key_id: Option<Text>,
    #[serde(default, deserialize_with = "web_or_socket_url")]
    pub api_url: Option<Url>,
    #[serde(default, deserialize_with = "web_url")]
    pub sandbox_url: Option<Url>,
    pub ca_file: Option<PathBuf>,
    /// PEM: a chain and its key, for a provider that asks for one.
    pub client_certificate: Option<Source>,
    #[serde(default)]
    pub groups: BTreeSet<String>,
    pub egress_proxy: Option<bool>,
    #[serde(default)]
    pub accept_gaps: BTreeSet<String>,
    #[serde(default)]
    pub accept_fields: BTreeSet<String>,
    #[serde(default)]
    pub options: BTreeMap<String, String>,
}

impl Provider {
    pub fn adapter(&self, name: &str) -> anyhow::Result<Arc<dyn Adapter>> {
        if let Some(declared) = &self.declared {
            return Ok(Arc::new(declared.clone()));
        }
        let (kind, all) = (self.kind.as_deref().unwrap_or(name), sandgate_adapters::built_in());
        let found = all.iter().find(|adapter| adapter.describe().kind.eq_ignore_ascii_case(kind.trim())).cloned();
        let kinds = || all.iter().map(|adapter| adapter.describe().kind).collect::<Vec<_>>().join(", ");
        found.with_context(|| format!("the kind {kind:?} is not one of {}", kinds()))
    }

    /// The Unix socket that `api_url` names.
    pub fn socket(&self) -> Option<PathBuf> {
        self.api_url.as_ref().filter(|url| url.scheme() == "unix")?.to_file_path().ok()
    }

    pub(super) fn check(&mut self, name: &str, dir: &Path) -> anyhow::Result<()> {
        ensure!(self.kind.is_none() || self.file.is_none(), "give kind or adapter, not both");
        self.declared = self.file.as_ref().map(|file| load_adapter(&dir.join(file))).transpose()?;
        let plain =
            name.len() <= 64 && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter));
        ensure!(plain && !name.is_empty(), "a name is up to 64 letters, digits, - and _");
        let adapter = self.adapter(name)?;
        let known = adapter.describe();
        ensure!(self.api_url.is_some() || !known.default_api_url.is_empty(), "api_url is missing");
        ensure!(self.api_key.is_some() || !adapter.needs_key(), "api_key is missing");
        ensure!(self.api_key.is_none() || adapter.is_proxied(), "{} takes no api_key", known.kind);
        for gap in &self.accept_gaps {
            ensure!(
                gap == "guard" || known.gaps.contains(&gap.as_str()),
                "{} has no gap named {gap:?}; it has {:?}",
                known.kind,
                known.gaps
            );
        }
        for option in self.options.keys() {
            ensure!(
                known.options.contains(&option.as_str()),
                "{} has no option {option:?}; it has {:?}",
                known.kind,
                known.options
            );
        }
        Ok(adapter.check_options(&self.account(name, &*adapter, Duration::ZERO)?)?)
    }

    /// What its adapter works with.
    pub fn account(&self, name: &str, adapter: &dyn Adapter, silence: Duration) -> anyhow::Result<Account> {
        let api_url = match (&self.api_url, adapter.describe().default_api_url) {
            (Some(_), _) if self.socket().is_some() => "http://localhost".parse()?,
            (Some(url), _) => url.clone(),
            (None, usual) => usual.parse().context("api_url")?,
        };
        Ok(Account {
            name: name.to_owned(),
            api_url,
            sandbox_url: self.sandbox_url.clone(),
            accept_gaps: self.accept_gaps.clone(),
            accept_fields: self.accept_fields.clone(),
            options: self.options.clone(),
            silence,
        })
    }
}

fn web_or_socket_url<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Url>, D::Error> {
    let text = String::deserialize(deserializer)?;
    match text.parse::<Url>().ok().filter(|url| url.scheme() == "unix") {
        Some(url) if url.host().is_none() && url.path().starts_with('/') && url.query().is_none() => Ok(Some(url)),
        Some(_) => Err(serde::de::Error::custom("expected a socket's absolute path, as in unix:///run/name.sock")),
        None => web_url(serde::de::value::StringDeserializer::new(text)),
    }
}

pub fn load_adapter(file: &Path) -> anyhow::Result<Declared> {
    Declared::new(parse_toml(file)?).with_context(|| file.display().to_string())
}

/// A kind has one adapter, which reads the calls for all of its accounts.
pub(super) fn check_kinds(providers: &BTreeMap<String, Provider>) -> anyhow::Result<()> {
    let built_in = sandgate_adapters::built_in();
    let mut files: BTreeMap<_, _> = built_in.iter().map(|adapter| (adapter.describe().kind, None)).collect();
    for (name, provider) in providers {
        if let Some(kind) = provider.declared.as_ref().map(|adapter| adapter.describe().kind) {
            let file = provider.file.as_ref();
            ensure!(
                *files.entry(kind).or_insert(file) == file,
                "[providers.{name}]: another adapter has the kind {kind}"
            );
        }
    }
    Ok(())
}
