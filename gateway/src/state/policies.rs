//! The policy set in force, from a directory or a signed bundle.

use std::sync::Arc;

use anyhow::{Context, ensure};
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use sandgate_audit::{highest_serial, save_policy_version};
use sandgate_policies::{Bundle, PolicySet, Sources};
use sandgate_store::Store;

use crate::config::Config;

/// Policy text, and the serial of the bundle that it came in.
type Found = (Sources, Option<i64>);

pub struct Policies {
    set: ArcSwap<PolicySet>,
    watch: Mutex<Watch>,
}

struct Watch {
    loaded: Found,
    /// What the last look found, if it was something else.
    changed: Option<Found>,
    /// Why `changed` cannot be loaded.
    broken: Option<String>,
}

impl Policies {
    pub async fn open(config: &Config, store: &Store) -> anyhow::Result<Self> {
        let found = read(config)?;
        let set = PolicySet::from_sources(found.0.clone())?;
        register(&set, found.1, store).await?;
        Ok(Self {
            set: ArcSwap::from_pointee(set),
            watch: Mutex::new(Watch { loaded: found, changed: None, broken: None }),
        })
    }

    /// Compiles what the config names, with no store.
    pub fn check(config: &Config) -> anyhow::Result<PolicySet> {
        Ok(PolicySet::from_sources(read(config)?.0)?)
    }

    pub fn current(&self) -> Arc<PolicySet> {
        self.set.load_full()
    }

    /// Loads a change once two looks agree on it: half of a `git pull` may lack a forbid. An error leaves the last good set.
    pub async fn refresh(&self, config: &Arc<Config>, store: &Store) -> anyhow::Result<()> {
        let config = config.clone();
        let found = tokio::task::spawn_blocking(move || read(&config)).await??;
        {
            let mut watch = self.watch.lock();
            if watch.loaded == found || watch.changed.as_ref() != Some(&found) {
                watch.changed = (watch.loaded != found).then_some(found);
                watch.broken = None;
                return Ok(());
            }
            if let Some(cause) = &watch.broken {
                anyhow::bail!("{cause}");
            }
        }
        let sources = found.0.clone();
        let set = tokio::task::spawn_blocking(move || PolicySet::from_sources(sources)).await?;
        let set = set.inspect_err(|error| self.watch.lock().broken = Some(error.to_string()))?;
        register(&set, found.1, store).await?;
        self.watch.lock().loaded = found;
        let set = Arc::new(set);
        self.set.store(set.clone());
        tracing::info!(version = set.version(), "loaded new policies");
        Ok(())
    }
}

fn read(config: &Config) -> anyhow::Result<Found> {
    if let Some(bundle) = &config.policies.bundle {
        let path = config.path(bundle);
        let bytes = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let (serial, sources) =
            Bundle::open(&bytes, &config.policies.bundle_keys).with_context(|| path.display().to_string())?;
        return Ok((sources, Some(serial.try_into().context("the bundle's serial is too large")?)));
    }
    let sources = config.policies.dir.as_ref().map(|dir| Sources::read(&config.path(dir))).transpose()?;
    Ok((sources.unwrap_or_else(Sources::default_packs), None))
}

/// Stores the text before any record names its version.
async fn register(set: &PolicySet, serial: Option<i64>, store: &Store) -> anyhow::Result<()> {
    if let Some((serial, highest)) = serial.zip(highest_serial(store).await?) {
        ensure!(
            serial >= highest,
            "the bundle's serial, {serial}, is older than {highest}, which has been loaded before"
        );
    }
    Ok(save_policy_version(store, set.version(), set.sources(), serial).await?)
}
