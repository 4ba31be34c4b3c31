//! The provider's part of an incident: containing a quarantined sandbox, and an administrator's orders.

use std::sync::Arc;
use std::time::Duration;

use sandgate_adapters::Refusal;
use sandgate_registry::{Order, OrderedTask, Quarantine, SandboxRecord, Step, StepState};

use crate::pipeline::{Gateway, InternalClient, Mandate, Provider};

/// The admin API has stopped waiting for an older order to be taken.
const ORDER_LIFE: Duration = Duration::from_secs(10);

/// Does the parts of the quarantine that are still owed, and notes how each went. An error means that one is to be tried
/// again.
pub async fn contain(gateway: &Arc<Gateway>, provider: &Provider, sandbox: &SandboxRecord) -> Result<(), Refusal> {
    let Some(mut state) = sandbox.details.quarantine.clone() else { return Ok(()) };
    let (adapter, facts) = (&provider.adapter, &sandbox.details.sandbox);
    let client = InternalClient::mandated(gateway, provider, &facts.owner, Mandate::Quarantine);
    // Before the processes, since a provider may not change the rules of a sandbox that has stopped.
    if state.network.is_owed() {
        state.network = match provider.account.accept_gaps.contains("network") {
            true => Step { state: StepState::Unsupported, detail: Some(NO_FIREWALL.into()) },
            false => step(adapter.restate_network(&client, &facts.id).await.map(|()| None)),
        };
    }
    if state.processes.is_owed() {
        state.processes = step(adapter.freeze(&client, &facts.id).await.map(|()| None));
    }
    if state.processes.state == StepState::Done {
        state.files = step(Ok(None));
    } else if state.files.is_owed() {
        let taken = snapshot(gateway, provider, sandbox, Mandate::Quarantine).await;
        state.files =
            step(taken.map(|id| Some(format!("in the snapshot {id}; the provider can still end the sandbox"))));
    }
    let is_same = |known: &&mut Quarantine| known.time == state.time;
    let note = |record: &mut SandboxRecord| {
        if let Some(known) = record.details.quarantine.as_mut().filter(is_same) {
            known.clone_from(&state);
        }
        Ok::<_, sandgate_registry::Error>(())
    };
    gateway.records.registry.edit_sandbox(sandbox, note).await.map_err(Refusal::unavailable)?;
    match [state.network, state.processes, state.files].into_iter().find(Step::is_owed) {
        Some(failed) => Err(Refusal::failed(failed.detail.unwrap_or_default())),
        None => Ok(()),
    }
}

const NO_FIREWALL: &str = "the account accepts the gap `network`, so only the egress proxy is closed";

fn step(result: Result<Option<String>, Refusal>) -> Step {
    match result {
        Ok(detail) => Step { state: StepState::Done, detail },
        Err(refusal) => {
            let state = if refusal.is_unsupported() { StepState::Unsupported } else { StepState::Failed };
            Step { state, detail: Some(refusal.message) }
        }
    }
}

/// Each order runs beside the others, and to its end even if the gateway is stopping.
pub async fn take_orders(gateway: Arc<Gateway>) -> anyhow::Result<()> {
    for (id, order) in gateway.records.registry.take_orders(ORDER_LIFE).await? {
        let gateway = gateway.clone();
        gateway.lifecycle.tasks.clone().spawn(async move {
            let result = carry_out(&gateway, &order).await.map_err(|refusal| refusal.message);
            if let Err(error) = gateway.records.registry.finish_order(&id, &result).await {
                tracing::warn!(%error, sandbox = order.sandbox, "cannot store how an order went");
            }
        });
    }
    Ok(())
}

async fn carry_out(gateway: &Arc<Gateway>, order: &Order) -> Result<String, Refusal> {
    let registry = &gateway.records.registry;
    let provider =
        gateway.providers.named(&order.provider).ok_or_else(|| Refusal::failed("its account is not in the config"))?;
    let sandbox = registry.fetch_sandbox(&order.provider, &order.sandbox).await.map_err(Refusal::unavailable)?;
    let sandbox = sandbox.ok_or_else(|| Refusal::failed("the sandbox is no longer known"))?;
    let client = InternalClient::mandated(gateway, provider, &sandbox.details.sandbox.owner, Mandate::Administrator);
    match &order.task {
        OrderedTask::Snapshot => snapshot(gateway, provider, &sandbox, Mandate::Administrator).await,
        OrderedTask::Restore { snapshot, ttl_seconds } => {
            provider.adapter.restore(&client, &order.sandbox, snapshot, *ttl_seconds).await
        }
        OrderedTask::Release => {
            let lift = |record: &mut SandboxRecord| {
                record.details.quarantine = None;
                Ok::<_, sandgate_registry::Error>(())
            };
            registry.edit_sandbox(&sandbox, lift).await.map_err(Refusal::unavailable)?;
            let Some(Quarantine { network, processes, .. }) = &sandbox.details.quarantine else {
                return Ok(String::new());
            };
            let stuck = |cause: Refusal| Refusal::failed(format!("the quarantine is lifted, but {cause}"));
            if processes.state == StepState::Done {
                provider.adapter.thaw(&client, &order.sandbox).await.map_err(stuck)?;
            }
            if network.state == StepState::Done {
                provider.adapter.restate_network(&client, &order.sandbox).await.map_err(stuck)?;
            }
            Ok(String::new())
        }
    }
}

async fn snapshot(
    gateway: &Arc<Gateway>,
    provider: &Provider,
    sandbox: &SandboxRecord,
    mandate: Mandate,
) -> Result<String, Refusal> {
    let facts = &sandbox.details.sandbox;
    let id = provider
        .adapter
        .snapshot(&InternalClient::mandated(gateway, provider, &facts.owner, mandate), &facts.id)
        .await?;
    gateway.records.registry.note_snapshot(sandbox, &id, mandate.rule()).await.map_err(Refusal::unavailable)?;
    Ok(id)
}
