//! What the gateway keeps of a sandbox that must not be readable in the database.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use sandgate_adapters::Refusal;
use sandgate_audit::Guarded;
use sandgate_policies::{Sandbox, Terminal};
use sandgate_registry::{Registry, SandboxRecord};
use serde::{Deserialize, Serialize};

use super::{Keys, store_failed};

const MOST_BYTES: usize = 4 << 20;
/// The most processes of one sandbox that are remembered as taking input.
const MOST_PROCESSES: usize = 256;
/// So many vaults of up to this size stay decrypted until the next sweep.
const MOST_OPEN: usize = 2_048;
const LARGEST_OPEN: usize = 64 << 10;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Vault {
    /// The adapter's: the provider's tokens, above all.
    pub secrets: BTreeMap<String, String>,
    /// What every exec in it inherits.
    pub env: BTreeMap<String, String>,
    /// Those that take input, oldest first.
    processes: Vec<(String, Process)>,
    /// Since when each process has been [`Process::Busy`].
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    busy_since: BTreeMap<String, DateTime<Utc>>,
    /// How each process that is under the guard was started.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    guarded: BTreeMap<String, Guarded>,
    /// By the shell that ran the command.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub prompts: BTreeMap<String, Prompt>,
    /// The paths and texts of the latest uploads that are a command's input.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub staged: Vec<(String, String)>,
}

/// What a shell's last command may still ask for.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Prompt {
    pub answers_left: u8,
    /// It is known to ask for a secret, which may be several words.
    pub is_for_secret: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Process {
    /// Its input is only data.
    Plain,
    Shell(Box<Terminal>),
    /// A shell with an input on its way.
    Busy,
}

/// A sandbox's record with its vault decrypted.
#[derive(Clone)]
pub struct OpenSandbox {
    pub record: Arc<SandboxRecord>,
    pub vault: Arc<Vault>,
}

/// Reads and changes sandboxes' records together with their vaults.
#[derive(Clone)]
pub struct Vaults {
    pub registry: Arc<Registry>,
    keys: Arc<Keys>,
    /// By row.
    open: Arc<Mutex<HashMap<String, OpenSandbox>>>,
}

enum Failure {
    Store(sandgate_registry::Error),
    Refused(Refusal),
}

impl From<sandgate_registry::Error> for Failure {
    fn from(error: sandgate_registry::Error) -> Self {
        Self::Store(error)
    }
}

impl Vaults {
    pub fn new(registry: Arc<Registry>, keys: Arc<Keys>) -> Self {
        Self { registry, keys, open: Arc::default() }
    }

    pub fn open(&self, record: Arc<SandboxRecord>) -> Result<OpenSandbox, Refusal> {
        let row = row_name(&record.provider, &record.details.sandbox.id);
        let known = self.open.lock().get(&row).cloned();
        if let Some(OpenSandbox { vault, .. }) = known.filter(|known| known.record.sealed == record.sealed) {
            return Ok(OpenSandbox { record, vault });
        }
        let opened = OpenSandbox { vault: Arc::new(self.unseal(&record)?), record };
        let mut open = self.open.lock();
        if opened.record.sealed.len() <= LARGEST_OPEN && open.len() < MOST_OPEN {
            open.insert(row, opened.clone());
        }
        Ok(opened)
    }

    pub fn sweep(&self) {
        self.open.lock().clear();
    }

    /// Reads it from the store, where another replica may just have changed it.
    pub async fn refresh(&self, known: &OpenSandbox) -> Result<OpenSandbox, Refusal> {
        match self.registry.fetch_sandbox(&known.record.provider, known.id()).await.map_err(store_failed)? {
            Some(record) => self.open(record),
            None => Ok(known.clone()),
        }
    }

    pub fn seal(&self, vault: &Vault, account: &str, sandbox: &str) -> Result<Vec<u8>, Refusal> {
        let plain = serde_json::to_vec(vault).ok().filter(|plain| plain.len() <= MOST_BYTES);
        plain.and_then(|plain| self.keys.seal(&row_name(account, sandbox), plain)).ok_or_else(|| {
            Refusal::failed(format!("the gateway keeps at most {} MiB for one sandbox", MOST_BYTES >> 20))
        })
    }

    pub async fn edit(
        &self,
        known: &SandboxRecord,
        mut edit: impl FnMut(&mut SandboxRecord, &mut Vault) + Send,
    ) -> Result<Arc<SandboxRecord>, Refusal> {
        let edited = self.registry.edit_sandbox(known, |record| {
            let mut vault = self.unseal(record).map_err(Failure::Refused)?;
            edit(record, &mut vault);
            record.sealed =
                self.seal(&vault, &record.provider, &record.details.sandbox.id).map_err(Failure::Refused)?;
            Ok(())
        });
        edited.await.map_err(|failure| match failure {
            Failure::Store(error) => store_failed(error),
            Failure::Refused(refusal) => refusal,
        })
    }

    pub fn has_old_key(&self, record: &SandboxRecord) -> bool {
        let unsealed = || self.keys.unseal(&row_name(&record.provider, &record.details.sandbox.id), &record.sealed);
        self.keys.are_rotating() && unsealed().is_some_and(|(_, is_current)| !is_current)
    }

    fn unseal(&self, record: &SandboxRecord) -> Result<Vault, Refusal> {
        if record.sealed.is_empty() {
            return Ok(Vault::default());
        }
        let plain = self.keys.unseal(&row_name(&record.provider, &record.details.sandbox.id), &record.sealed);
        plain.and_then(|(plain, _)| serde_json::from_slice(&plain).ok()).ok_or_else(|| {
            Refusal::failed("this sandbox's tokens were encrypted with a key that the gateway no longer has")
        })
    }
}

impl OpenSandbox {
    pub fn id(&self) -> &str {
        &self.facts().id
    }

    /// The sandbox as policy sees it.
    pub fn facts(&self) -> &Arc<Sandbox> {
        &self.record.details.sandbox
    }
}

impl Vault {
    pub fn new(secrets: BTreeMap<String, String>, env: BTreeMap<String, String>) -> Self {
        Self { secrets, env, ..Self::default() }
    }

    pub fn process(&self, name: &str) -> Option<&Process> {
        self.processes.iter().find_map(|(known, process)| (known == name).then_some(process))
    }

    pub fn busy_since(&self, name: &str) -> Option<DateTime<Utc>> {
        self.busy_since.get(name).copied()
    }

    pub fn guard_of(&self, process: &str) -> Option<Guarded> {
        self.guarded.get(process).copied()
    }

    /// For a process that has just started, perhaps under the name of an earlier one.
    pub fn add_process(&mut self, name: &str, process: Process, guarded: Option<Guarded>) {
        self.set_process(name, Some(process));
        match guarded.filter(|guarded| *guarded != Guarded::Unguarded) {
            Some(guarded) => self.guarded.insert(name.to_owned(), guarded),
            None => self.guarded.remove(name),
        };
    }

    pub fn set_process(&mut self, name: &str, process: Option<Process>) {
        self.processes.retain(|(known, _)| known != name);
        match process {
            Some(Process::Busy) => self.busy_since.insert(name.to_owned(), Utc::now()),
            _ => self.busy_since.remove(name),
        };
        let ended = process.is_none().then(|| name.to_owned());
        self.processes.extend(process.map(|process| (name.to_owned(), process)));
        let oldest = self.processes.drain(..self.processes.len().saturating_sub(MOST_PROCESSES));
        for name in oldest.map(|(name, _)| name).chain(ended) {
            self.busy_since.remove(&name);
            self.prompts.remove(&name);
            self.guarded.remove(&name);
        }
    }
}

pub(super) fn row_name(account: &str, sandbox: &str) -> String {
    format!("{account}/{sandbox}")
}
