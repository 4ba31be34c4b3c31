//! Step 2: the caller's limits. They count by the name in its credential, so they hold for a suspended agent and for a
//! call that cannot be read.

use std::sync::Arc;

use sandgate_adapters::{Kind, Refusal};

use super::record::turn_away;
use super::{Gateway, Identity, Origin};
use crate::features::limits::Slot;
use crate::state::Claims;

/// What a caller is charged.
#[derive(Clone, Copy, PartialEq)]
pub enum Charge {
    /// A slot among its calls under way, and one of its calls a minute.
    Call,
    /// Only the slot: a sandbox's connection, or a client whose calls are counted one by one.
    Connection,
}

/// A caller that has a slot.
pub struct WithinLimits(Entered);

pub(super) struct Entered {
    pub gateway: Arc<Gateway>,
    pub identity: Identity,
    pub origin: Origin,
    pub slot: Slot,
}

pub async fn limit(
    gateway: &Arc<Gateway>,
    identity: Identity,
    origin: Origin,
    charge: Charge,
) -> Result<WithinLimits, Refusal> {
    crate::net::welcome();
    let claims = identity.claims();
    let slot = match gateway.limits.take_slot(&claims.agent) {
        Ok(slot) => slot,
        Err(refusal) => return Err(record_some(gateway, claims, &origin, None, refusal).await),
    };
    if charge == Charge::Call {
        count_call(gateway, claims, &origin).await?;
    }
    Ok(WithinLimits(Entered { gateway: gateway.clone(), identity, origin, slot }))
}

pub(super) async fn count_call(gateway: &Gateway, claims: &Claims, origin: &Origin) -> Result<(), Refusal> {
    if !gateway.limits.has_rates() {
        return Ok(());
    }
    let Err(over) = gateway.limits.count_call(&gateway.records.registry.principal(&claims.agent)) else {
        return Ok(());
    };
    let message = format!("refused by {}: {}", over.rule, over.reason);
    let refusal = Refusal { kind: Kind::Limited, message, retry_after: over.retry_after };
    Err(record_some(gateway, claims, origin, Some(over.rule), refusal).await)
}

async fn record_some(
    gateway: &Gateway,
    claims: &Claims,
    origin: &Origin,
    rule: Option<String>,
    refusal: Refusal,
) -> Refusal {
    match gateway.limits.may_record(&claims.agent) {
        true => Box::pin(turn_away(gateway, claims, origin, rule, refusal)).await,
        false => refusal,
    }
}

impl WithinLimits {
    pub(super) fn into_inner(self) -> Entered {
        self.0
    }
}
