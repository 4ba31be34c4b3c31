//! Where the policies come from: a directory, a signed bundle in a file, or the latest bundle that was pushed.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, ensure};
use sandgate_audit::{Release, highest_serial};
use sandgate_policies::{Bundle, PolicySet, Sources};
use sandgate_store::Store;

use crate::config::Config;

/// What one look finds. Two looks are equal if nothing has changed between them.
#[derive(Clone, PartialEq)]
pub enum Found {
    Directory(Sources),
    Bundle { sources: Sources, serial: i64 },
    Pushed { release: i64 },
    Unreadable(String),
}

/// The policies, or why they are refused.
pub type Compiled = Result<Arc<PolicySet>, String>;

/// An `Err` is a failure of the store, and says nothing of the policies.
pub async fn look(config: &Arc<Config>, store: &Store) -> anyhow::Result<Found> {
    if !config.policies.push_keys.is_empty()
        && let Some(release) = Release::latest(store).await?
    {
        return Ok(Found::Pushed { release: release.number });
    }
    let config = config.clone();
    Ok(tokio::task::spawn_blocking(move || in_files(&config)).await?)
}

pub fn in_files(config: &Config) -> Found {
    read(config).unwrap_or_else(|error| Found::Unreadable(format!("{error:#}")))
}

fn read(config: &Config) -> anyhow::Result<Found> {
    let settings = &config.policies;
    for (key, number) in settings.push_keys.iter().zip(1..) {
        ensure!(
            Bundle::is_public_key(key),
            "key {number} of policies.push_keys is not a public key from `sandgate policy keygen`"
        );
    }
    if let Some(bundle) = &settings.bundle {
        let path = config.path(bundle);
        let bytes = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let (serial, sources) = open(&bytes, &settings.bundle_keys).with_context(|| path.display().to_string())?;
        return Ok(Found::Bundle { sources, serial });
    }
    Ok(Found::Directory(match &settings.dir {
        Some(dir) => Sources::read(&config.path(dir))?,
        None if settings.push_keys.is_empty() => Sources::default_packs(),
        // Nothing is permitted until the first push.
        None => Sources::from_files::<String, String>([])?,
    }))
}

fn open(bytes: &[u8], keys: &[String]) -> anyhow::Result<(i64, Sources)> {
    let (serial, sources) = Bundle::open(bytes, keys)?;
    Ok((serial.try_into().context("the bundle's serial is too large")?, sources))
}

/// The serial and policies of a bundle that one of the `push_keys` signed.
pub async fn open_pushed(config: &Config, bundle: String) -> anyhow::Result<(i64, Arc<PolicySet>)> {
    let keys = config.policies.push_keys.clone();
    let compile = move || {
        let (serial, sources) = open(bundle.as_bytes(), &keys)?;
        Ok((serial, Arc::new(PolicySet::from_sources(sources)?)))
    };
    tokio::task::spawn_blocking(compile).await?
}

impl Found {
    /// An `Err` is a failure of the store.
    pub async fn compile(&self, config: &Config, store: &Store) -> anyhow::Result<Compiled> {
        let set = match self {
            Self::Pushed { release } => {
                let opened = open_pushed(config, Release::bundle(store, *release).await?).await;
                return Ok(opened.map(|(_, set)| set).map_err(|error| format!("{self}: {error:#}")));
            }
            Self::Unreadable(cause) => return Ok(Err(cause.clone())),
            Self::Directory(sources) | Self::Bundle { sources, .. } => sources.clone(),
        };
        if let Some(serial) = self.serial()
            && let Some(highest) = highest_serial(store).await?.filter(|highest| serial < *highest)
        {
            return Ok(Err(format!(
                "the bundle's serial, {serial}, is older than {highest}, which has been loaded before"
            )));
        }
        let set = tokio::task::spawn_blocking(move || PolicySet::from_sources(set)).await?;
        Ok(set.map(Arc::new).map_err(|error| error.to_string()))
    }

    /// Of a bundle in a file. That of a pushed one is stored when it is pushed.
    pub fn serial(&self) -> Option<i64> {
        if let Self::Bundle { serial, .. } = self { Some(*serial) } else { None }
    }

    pub fn release(&self) -> Option<i64> {
        if let Self::Pushed { release } = self { Some(*release) } else { None }
    }
}

impl fmt::Display for Found {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(_) | Self::Unreadable(_) => write!(f, "the policy files"),
            Self::Bundle { serial, .. } => write!(f, "the bundle with serial {serial}"),
            Self::Pushed { release } => write!(f, "release {release}"),
        }
    }
}
