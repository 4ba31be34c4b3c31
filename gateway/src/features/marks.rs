//! Marks: labels that rules leave on a sandbox, and that pass on to its forks, its snapshots and whatever is made of those.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use sandgate_adapters::Refusal;
use sandgate_registry::{NameClaim, Registry, SandboxRecord};

use crate::state::{OpenSandbox, Vaults, store_failed};

/// The marks that one call has come across for whatever it makes: its own, and those of the snapshots that it names.
#[derive(Clone, Default)]
pub struct Inherited(Arc<Mutex<BTreeSet<String>>>);

pub async fn add(vaults: &Vaults, sandbox: &mut OpenSandbox, marks: &BTreeSet<String>) -> Result<(), Refusal> {
    if !marks.is_subset(&sandbox.facts().marks) {
        let add = |record: &mut SandboxRecord| {
            Arc::make_mut(&mut record.details.sandbox).marks.extend(marks.iter().cloned());
            Ok::<_, sandgate_registry::Error>(())
        };
        *sandbox = vaults.open(vaults.registry.edit_sandbox(&sandbox.record, add).await.map_err(store_failed)?)?;
    }
    vaults.registry.spread_marks(&sandbox.record).await;
    Ok(())
}

/// Another replica may have marked the sandbox a moment ago.
pub async fn refresh(vaults: &Vaults, sandbox: &mut OpenSandbox) -> Result<(), Refusal> {
    match vaults.registry.with_current_marks(&sandbox.record.provider, sandbox.id()).await {
        Some(known) if known.details.sandbox.marks.is_subset(&sandbox.facts().marks) => {}
        _ => *sandbox = vaults.refresh(sandbox).await?,
    }
    Ok(())
}

impl Inherited {
    pub fn add(&self, marks: impl IntoIterator<Item = String>) {
        self.0.lock().extend(marks);
    }

    /// These, and those that `parent` has by now.
    pub async fn with_those_of(
        &self,
        vaults: &Vaults,
        parent: Option<&OpenSandbox>,
    ) -> Result<BTreeSet<String>, Refusal> {
        let mut marks = self.0.lock().clone();
        if let Some(parent) = parent {
            marks.extend(vaults.refresh(parent).await?.facts().marks.iter().cloned());
        }
        Ok(marks)
    }

    /// Takes in the marks that are stored beside a name.
    pub async fn load(&self, registry: &Registry, account: &str, name: &str) -> Result<(), Refusal> {
        if let Some(stored) = registry.lookup_name(account, &beside(name)).await.map_err(store_failed)? {
            self.add(serde_json::from_str::<Vec<String>>(&stored.value).map_err(Refusal::failed)?);
        }
        Ok(())
    }

    /// Stores marks beside the name that an adapter claims for a snapshot, so that no adapter has to know of them.
    pub async fn store(
        &self,
        vaults: &Vaults,
        parent: Option<&OpenSandbox>,
        account: &str,
        name: &str,
    ) -> Result<(), Refusal> {
        self.load(&vaults.registry, account, name).await?;
        let marks = self.with_those_of(vaults, parent).await?;
        if !marks.is_empty() {
            let claim = NameClaim { owner: String::new(), value: serde_json::json!(marks).to_string() };
            vaults.registry.claim_name(account, &beside(name), &claim).await.map_err(store_failed)?;
        }
        Ok(())
    }
}

fn beside(name: &str) -> String {
    format!("marks {name}")
}
