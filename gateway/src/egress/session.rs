//! Whose connection it is. A sandbox's connections take the steps of any call, with the proxy credential as identity.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use sandgate_adapters::{Caller, Kind, Refusal};

use super::Egress;
use crate::pipeline::{CallContext, Charge, Origin, Presented, admit, authenticate_proxy_user, limit};

const LOOK_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Login {
    pub egress: Arc<Egress>,
    pub source: IpAddr,
    pub presented: Presented,
}

pub struct Session {
    pub egress: Arc<Egress>,
    pub context: CallContext,
}

impl Login {
    /// Asked for every connection and request, since a credential lapses while its connection is still open.
    pub async fn session(&self) -> Result<Session, Refusal> {
        let gateway = &self.egress.gateway;
        let (identity, provider) = authenticate_proxy_user(gateway, &self.presented).await?;
        let origin = Origin::new(gateway, provider, self.source, "a connection through the egress proxy");
        let mut context = admit(limit(gateway, identity, origin, Charge::Connection).await?).await?;
        let sandbox = context.bound_sandbox().unwrap_or_default().to_owned();
        context.select(&sandbox).await?;
        // A caller's own machine never counts as live, and only its guard has a credential.
        if context.sandbox().is_none_or(|sandbox| sandbox.ended && provider.adapter.is_proxied()) {
            return Err(unauthenticated("this credential's sandbox has ended"));
        }
        Ok(Session { egress: self.egress.clone(), context })
    }
}

impl Session {
    /// A host that never closes its half of a connection would otherwise keep that open for ever.
    pub async fn sandbox_ended(&self) {
        let registry = &self.egress.gateway.records.registry;
        let Some(sandbox) = self.context.sandbox().filter(|it| !it.ended) else { return std::future::pending().await };
        while registry.live_sandbox(&sandbox.provider, &sandbox.details.sandbox.id).is_some() {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}

pub fn unauthenticated(message: &str) -> Refusal {
    Refusal::new(Kind::Unauthenticated, message)
}
