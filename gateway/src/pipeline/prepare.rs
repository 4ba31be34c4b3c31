//! What has to be in place before an allowed call is recorded: its part of the quotas, a snapshot, and its marks. Each
//! can still refuse it.

use sandgate_adapters::Refusal;
use sandgate_audit::{Filter, query};
use sandgate_policies::Operation;

use super::decide::Ruling;
use super::{Allowed, Denied, InternalClient, Mandate};
use crate::features::marks;
use crate::features::quotas::{NotReserved, Reservation};
use crate::state::store_failed;

/// An allowed call that only its record is missing for.
pub(super) struct Prepared {
    ruling: Ruling,
    reservation: Option<Reservation>,
}

pub(super) async fn prepare(allowed: Allowed) -> Result<Prepared, Denied> {
    let mut ruling = allowed.into_ruling();
    let reservation = match reserve_quota(&ruling).await {
        Ok(reservation) => reservation,
        Err(NotReserved::Failed(refusal)) => return Err(Denied::undecided(ruling.context, refusal)),
        Err(NotReserved::Over(over)) => {
            ruling.findings.retry_after = over.retry_after;
            return Err(Denied::overruled(ruling, &over.rule, over.reason));
        }
    };
    match snapshot_first(&ruling).await {
        Ok(snapshot) => ruling.findings.snapshot = snapshot,
        Err(cause) => {
            let reason = format!("this call needs a snapshot first, and that failed: {cause}");
            return Err(Denied::overruled(ruling, Mandate::SnapshotFirst.rule(), reason));
        }
    }
    match leave_marks(&mut ruling).await {
        Ok(()) => Ok(Prepared { ruling, reservation }),
        Err(refusal) => Err(Denied::undecided(ruling.context, refusal)),
    }
}

async fn reserve_quota(Ruling { context, question, .. }: &Ruling) -> Result<Option<Reservation>, NotReserved> {
    if context.principal.mandate().is_some() || context.gateway.config.quotas.is_empty() {
        return Ok(None);
    }
    Box::pin(context.gateway.quotas.reserve(&question.agent, &question.account, &question.operations)).await
}

async fn snapshot_first(Ruling { context, question, decision, .. }: &Ruling) -> Result<Option<String>, Refusal> {
    let Some(sandbox) = context.sandbox.as_ref().filter(|_| decision.snapshot_first) else { return Ok(None) };
    // A line that names the program has had its snapshot, and the guard now asks about that same program.
    if let ([Operation::Runtime(_), ..], Some(exec)) = (question.operations.as_slice(), context.parent) {
        let of_line = Filter { id: Some(exec), ..Filter::default() };
        let calls = Box::pin(query(&context.gateway.records.store, &of_line, 1)).await.map_err(store_failed)?;
        if let Some(snapshot) = calls.into_iter().find_map(|call| call.record.snapshot) {
            return Ok(Some(snapshot));
        }
    }
    let provider = context.provider()?;
    let client = InternalClient::mandated(&context.gateway, provider, &sandbox.facts().owner, Mandate::SnapshotFirst);
    let snapshot = provider.adapter.snapshot(&client, sandbox.id()).await?;
    let noted =
        context.gateway.records.registry.note_snapshot(&sandbox.record, &snapshot, Mandate::SnapshotFirst.rule());
    Box::pin(noted).await.map_err(store_failed)?;
    Ok(Some(snapshot))
}

/// Stores marks on the call's sandbox. A call that has none yet leaves them to the one that it makes.
pub(super) async fn leave_marks(Ruling { context, decision, .. }: &mut Ruling) -> Result<(), Refusal> {
    if decision.marks.is_empty() {
        return Ok(());
    }
    match &mut context.sandbox {
        Some(sandbox) => Box::pin(marks::add(&context.gateway.vaults, sandbox, &decision.marks)).await?,
        None => context.inherited.add(decision.marks.iter().cloned()),
    }
    Ok(())
}

impl Prepared {
    pub fn into_parts(self) -> (Ruling, Option<Reservation>) {
        (self.ruling, self.reservation)
    }
}
