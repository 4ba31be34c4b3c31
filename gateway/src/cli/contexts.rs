//! The gateways that `sandgate login` has saved, each with its session.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Context as _;
use serde::{Deserialize, Serialize};

use super::{Common, write_private};
use crate::config::{Config, parse_toml};

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Contexts {
    pub current: Option<String>,
    pub contexts: BTreeMap<String, Context>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Context {
    pub url: String,
    pub token: Option<String>,
    pub ca_file: Option<PathBuf>,
}

impl Contexts {
    pub fn load() -> anyhow::Result<Self> {
        file().filter(|file| file.exists()).map_or_else(|| Ok(Self::default()), |file| parse_toml(&file))
    }

    pub fn save(&self) -> anyhow::Result<()> {
        let file = file().context("neither XDG_CONFIG_HOME nor HOME is set")?;
        let made = file.parent().map(std::fs::create_dir_all).transpose();
        made.with_context(|| format!("cannot write {}", file.display()))?;
        write_private(&file, &toml::to_string(self)?)
    }

    pub fn named(&self, name: &str) -> anyhow::Result<&Context> {
        self.contexts.get(name).with_context(|| format!("there is no context {name}: see `sandgate contexts`"))
    }
}

impl Context {
    /// The running gateway that a command is for, if any. A config, given or found here, comes before the current context.
    pub fn chosen(common: &Common) -> anyhow::Result<Option<Self>> {
        if let Some(name) = &common.context {
            return Ok(Some(Contexts::load()?.named(name)?.clone()));
        }
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        if let Some(url) = common.admin_url.clone() {
            let (token, ca_file) = (variable("SANDGATE_ADMIN_TOKEN"), variable("SANDGATE_CA_FILE").map(Into::into));
            return Ok(Some(Self { url, token, ca_file }));
        }
        if common.config.is_some() || Config::usual_file().is_some() {
            return Ok(None);
        }
        let saved = Contexts::load()?;
        saved.current.as_ref().map(|name| saved.named(name).cloned()).transpose()
    }
}

fn file() -> Option<PathBuf> {
    let given = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(given.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("sandgate/contexts.toml"))
}
