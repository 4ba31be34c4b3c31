//! Step 3: a valid identity still has to be active in the registry.

use std::sync::Arc;

use chrono::Utc;
use sandgate_adapters::{Kind, Refusal};
use sandgate_policies::Auth;
use sandgate_registry::{Admitted, NotAdmitted};

use super::limit::Entered;
use super::record::turn_away;
use super::{CallContext, Gateway, Origin, WithinLimits};
use crate::config::GuardMode;
use crate::features::proxy_credentials::guard_mode;
use crate::features::{decoys, quarantine};
use crate::state::Claims;

/// The agent that owns `doctor`'s sandboxes. It needs no entry in the registry, and no workload can be it.
pub const DOCTOR: &str = "spiffe://sandgate.invalid/doctor";

/// Whose call it is.
#[derive(Clone)]
pub(super) struct Principal {
    admitted: Admitted,
    auth: Auth,
    claims: Arc<Claims>,
    mandate: Option<Mandate>,
}

/// Why the gateway acts on its own authority. Policy is not asked, and the record names this in place of a rule.
#[derive(Clone, Copy)]
pub enum Mandate {
    KillSwitch,
    OverQuota,
    Orphaned,
    Expired,
    PolicyNarrowed,
    Reconcile,
    SnapshotFirst,
    Quarantine,
    /// A snapshot, a restore or a release that a person asked for.
    Administrator,
    Decoy,
    Doctor,
    /// It was decided as a part of its parent.
    PartOfCall,
}

pub async fn admit(caller: WithinLimits) -> Result<CallContext, Refusal> {
    let Entered { gateway, identity, origin, slot } = caller.into_inner();
    // Only `doctor` can have had the gateway sign such a credential, which opens no more than its sandbox's own rules.
    let mandate = (identity.claims().agent == DOCTOR && identity.is_proxy_user()).then_some(Mandate::Doctor);
    let admitted = match mandate {
        Some(_) => gateway.records.registry.impersonate(DOCTOR),
        None => look_up(&gateway, identity.claims(), &origin).await?,
    };
    if let Some((exec, credentials)) = identity.claims().exec.as_ref().zip(gateway.proxy_credentials.as_ref())
        && guard_mode(identity.claims()) == GuardMode::Off
        && !credentials.execs.is_running(exec, gateway.config.guard.mode != GuardMode::Off).await?
    {
        let advice = "the command that this proxy credential was for has ended. Keep a command that needs the network \
                      running, for instance with the SDK's background option";
        return Err(Refusal::new(Kind::Unauthenticated, advice));
    }
    let principal = Principal { admitted, auth: identity.auth(), claims: identity.claims().clone(), mandate };
    Ok(CallContext::new(gateway, principal, origin, Some(slot)))
}

async fn look_up(gateway: &Gateway, claims: &Claims, origin: &Origin) -> Result<Admitted, Refusal> {
    if claims.agent == DOCTOR {
        return Err(Refusal::forbidden(format!("the id {DOCTOR} is the gateway's own")));
    }
    match gateway.records.registry.admit(&claims.agent, Utc::now()) {
        Ok(admitted) => Ok(admitted),
        Err(cause) if gateway.limits.may_record(&claims.agent) => {
            Box::pin(look_again(gateway, claims, origin, cause)).await
        }
        Err(cause) => Err(not_admitted(claims, cause)),
    }
}

/// The agent may have been registered or resumed a moment ago, through another process.
async fn look_again(
    gateway: &Gateway,
    claims: &Claims,
    origin: &Origin,
    mut cause: NotAdmitted,
) -> Result<Admitted, Refusal> {
    let registry = &gateway.records.registry;
    if registry.catch_up().await.is_ok() {
        match registry.admit(&claims.agent, Utc::now()) {
            Ok(admitted) => return Ok(admitted),
            Err(current) => cause = current,
        }
    }
    if cause == NotAdmitted::Unregistered {
        let _ = registry.note_pending(&claims.agent).await;
    }
    Err(turn_away(gateway, claims, origin, None, not_admitted(claims, cause)).await)
}

fn not_admitted(claims: &Claims, cause: NotAdmitted) -> Refusal {
    Refusal::forbidden(format!("the agent {} {cause}", claims.agent))
}

impl Principal {
    /// Stands for an agent whatever its status. With no mandate, policy decides its calls.
    pub fn system(gateway: &Gateway, claims: Claims, mandate: Option<Mandate>) -> Self {
        let admitted = gateway.records.registry.impersonate(&claims.agent);
        Self { admitted, auth: Auth::StandIn, claims: Arc::new(claims), mandate }
    }

    /// As the registry has it now. A stream or a wait can outlast a change to the agent's groups or status.
    pub async fn renewed(&self, gateway: &Gateway, origin: &Origin) -> Result<Self, Refusal> {
        if self.mandate.is_some() {
            return Ok(self.clone());
        }
        Ok(Self { admitted: look_up(gateway, &self.claims, origin).await?, ..self.clone() })
    }

    pub fn under(self, mandate: Mandate) -> Self {
        Self { mandate: Some(mandate), ..self }
    }

    pub fn proved_by(self, auth: Auth) -> Self {
        Self { auth, ..self }
    }

    pub fn admitted(&self) -> &Admitted {
        &self.admitted
    }

    pub fn auth(&self) -> Auth {
        self.auth
    }

    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    pub fn mandate(&self) -> Option<Mandate> {
        self.mandate
    }
}

impl Mandate {
    pub fn rule(self) -> &'static str {
        match self {
            Self::KillSwitch => "sandgate.kill-switch",
            Self::OverQuota => "sandgate.over-quota",
            Self::Orphaned => "sandgate.orphaned",
            Self::Expired => "sandgate.expired",
            Self::PolicyNarrowed => "sandgate.policy-narrowed",
            Self::Reconcile => "sandgate.reconcile",
            Self::Quarantine => quarantine::RULE,
            Self::Administrator => "sandgate.administrator",
            Self::Decoy => decoys::RULE,
            Self::SnapshotFirst => "sandgate.snapshot-first",
            Self::Doctor => "sandgate.doctor",
            Self::PartOfCall => "sandgate.decided-with-parent",
        }
    }
}
