//! The policy set in force. Each version that this replica loads or refuses goes on record.

mod source;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use sandgate_audit::{DecisionRecord, Replica, save_policy_version};
use sandgate_policies::{PolicySet, Verdict};
use sandgate_store::Store;
use uuid::Uuid;

pub use self::source::open_pushed;
use self::source::{Compiled, Found, look};
use super::{ADMINISTRATION, Records};
use crate::config::Config;

/// How long files must stay as they are before a change that drops a forbid is loaded. A file that is caught while it is
/// saved looks just like such a change.
pub const SETTLING: Duration = Duration::from_secs(5);
const ANNOUNCE_EVERY: Duration = Duration::from_secs(5);
const MOST_WARNINGS_LOGGED: usize = 20;

pub struct Policies {
    set: ArcSwap<PolicySet>,
    watch: tokio::sync::Mutex<Watch>,
    status: Mutex<Replica>,
    /// What the store was last told, and when.
    announced: Mutex<Option<(Replica, Instant)>>,
}

struct Watch {
    loaded: Found,
    /// What the last look found, if it was something else.
    change: Option<Change>,
}

struct Change {
    found: Found,
    since: Instant,
    compiled: Option<Compiled>,
    is_refusal_recorded: bool,
}

impl Policies {
    /// `port` tells this replica from others on its host.
    pub async fn open(config: &Arc<Config>, records: &Records, port: u16) -> anyhow::Result<Self> {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_else(|_| "localhost".into());
        let (id, name) = (Uuid::now_v7().to_string(), format!("{}:{port}", host.trim()));
        let found = look(config, &records.store).await?;
        let set = match found.compile(config, &records.store).await? {
            Ok(set) => set,
            Err(cause) => {
                record_refusal(records, &name, &found, &cause).await;
                bail!(cause);
            }
        };
        register(records, &name, &found, &set, &[]).await?;
        let status =
            Replica { id, name, version: set.version().into(), release: found.release(), ..Replica::default() };
        Ok(Self {
            set: ArcSwap::new(set),
            watch: Watch { loaded: found, change: None }.into(),
            status: status.into(),
            announced: Mutex::default(),
        })
    }

    /// Compiles the files that the config names, with no store.
    pub fn check(config: &Config) -> anyhow::Result<PolicySet> {
        match source::in_files(config) {
            Found::Directory(sources) | Found::Bundle { sources, .. } => Ok(PolicySet::from_sources(sources)?),
            Found::Unreadable(cause) => bail!(cause),
            pushed @ Found::Pushed { .. } => bail!("{pushed} is in the store"),
        }
    }

    /// What a gateway with this config would load.
    pub async fn in_force(config: &Arc<Config>, store: &Store) -> anyhow::Result<Arc<PolicySet>> {
        look(config, store).await?.compile(config, store).await?.map_err(|cause| anyhow!(cause))
    }

    pub fn current(&self) -> Arc<PolicySet> {
        self.set.load_full()
    }

    /// Loads a push at once, and changed files once two looks agree on them. An error leaves the last good set.
    pub async fn refresh(&self, config: &Arc<Config>, records: &Records) -> anyhow::Result<()> {
        let (mut watch, found) = (self.watch.lock().await, look(config, &records.store).await?);
        if found == watch.loaded {
            watch.change = None;
            self.status.lock().problem = None;
            return Ok(());
        }
        let is_new = watch.change.take_if(|change| change.found != found).is_some() || watch.change.is_none();
        let change = watch.change.get_or_insert_with(|| Change::new(found.clone()));
        if is_new && found.release().is_none() {
            return Ok(());
        }
        let compiled = match change.compiled.clone() {
            Some(compiled) => compiled,
            None => change.compiled.insert(found.compile(config, &records.store).await?).clone(),
        };
        let (old, name) = (self.current(), self.status.lock().name.clone());
        let set = match compiled {
            Ok(set) => set,
            Err(mut cause) => {
                records.audit.redact(&mut cause);
                self.status.lock().problem = Some(cause.clone());
                change.is_refusal_recorded =
                    change.is_refusal_recorded || record_refusal(records, &name, &found, &cause).await;
                bail!(cause);
            }
        };
        let lost = old.lost_in(&set);
        if matches!(found, Found::Directory(_)) && !lost.is_empty() && change.since.elapsed() < SETTLING {
            return Ok(());
        }
        register(records, &name, &found, &set, &lost).await?;
        self.set.store(set.clone());
        {
            let mut status = self.status.lock();
            (status.version, status.release, status.problem) = (set.version().into(), found.release(), None);
        }
        *watch = Watch { loaded: found, change: None };
        tracing::info!(version = set.version(), "loaded new policies");
        Ok(())
    }

    /// Tells the store what this replica has, if that is news or has not been said for a while.
    pub async fn announce(&self, store: &Store) -> anyhow::Result<()> {
        let (status, last) = (self.status.lock().clone(), self.announced.lock().clone());
        if last.as_ref().is_some_and(|(said, at)| *said == status && at.elapsed() < ANNOUNCE_EVERY) {
            return Ok(());
        }
        if last.is_none() {
            // Clears away those that have crashed.
            status.leave(store).await?;
        }
        status.save(store).await?;
        *self.announced.lock() = Some((status, Instant::now()));
        Ok(())
    }

    pub async fn leave(&self, store: &Store) -> anyhow::Result<()> {
        let status = self.status.lock().clone();
        Ok(status.leave(store).await?)
    }
}

impl Change {
    fn new(found: Found) -> Self {
        Self { found, since: Instant::now(), compiled: None, is_refusal_recorded: false }
    }
}

/// Stores the text before any record names its version, and records the load before anything is decided by it.
async fn register(
    records: &Records,
    replica: &str,
    found: &Found,
    set: &PolicySet,
    lost: &[&str],
) -> anyhow::Result<()> {
    save_policy_version(&records.store, set.version(), set.sources(), found.serial()).await?;
    let without = if lost.is_empty() { String::new() } else { format!(", without {:.1000}", lost.join(", ")) };
    let record = DecisionRecord {
        decision: Verdict::Allow,
        policy_version: set.version().into(),
        ..DecisionRecord::new("", ADMINISTRATION, "loadPolicies", format!("{replica} loads {found}{without}"))
    };
    records.note(record)?.committed().await?;
    if !lost.is_empty() {
        tracing::warn!("the new policies are{}", without.trim_start_matches(','));
    }
    let agents = records.registry.principals();
    let slips = if agents.is_empty() { Vec::new() } else { set.check_agents("the registry", &agents) };
    for warning in set.warnings().iter().chain(&slips).take(MOST_WARNINGS_LOGGED) {
        tracing::warn!("{warning}");
    }
    Ok(())
}

/// Says whether it is on record.
async fn record_refusal(records: &Records, replica: &str, found: &Found, cause: &str) -> bool {
    let blank = DecisionRecord::new("", ADMINISTRATION, "loadPolicies", format!("{replica} refuses {found}"));
    async { records.note(DecisionRecord { reason: Some(cause.into()), ..blank })?.committed().await }.await.is_ok()
}
