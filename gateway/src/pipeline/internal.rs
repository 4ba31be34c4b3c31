//! Calls that the gateway makes itself: for the kill switch, warm pools, MCP tools, `doctor`, and a policy that narrows.
//! An adapter words each as its SDK would, and it is read, decided and recorded like an agent's.

use std::sync::Arc;

use async_trait::async_trait;
use sandgate_adapters::wire::{Request, Response};
use sandgate_adapters::{Adapter, Client, Refusal};
use sandgate_policies::HostPattern;

use super::admit::Principal;
use super::context::route;
use super::forward::forward;
use super::limit::count_call;
use super::{CallContext, Charge, DOCTOR, Gateway, Identity, Mandate, Origin, Provider, admit, decide, limit, record};
use crate::features::marks::Inherited;
use crate::state::Claims;

#[derive(Clone)]
pub struct InternalClient(CallContext);

impl InternalClient {
    /// As a caller that has been admitted, at the provider of this adapter.
    pub fn for_caller(mut context: CallContext, adapter: Arc<dyn Adapter>) -> Self {
        context.origin.adapter = adapter;
        Self(context)
    }

    /// As `agent`, who is held to its limits and to policy like any caller.
    pub async fn by_policy(gateway: &Arc<Gateway>, provider: &Provider, agent: &str) -> Result<Self, Refusal> {
        let identity = Identity::internal(claims(provider, agent));
        let within_limits = limit(gateway, identity, Origin::internal(gateway, provider), Charge::Connection).await?;
        admit(within_limits).await.map(Self)
    }

    /// On the gateway's own authority, for `agent`, who need not be admitted.
    pub fn mandated(gateway: &Arc<Gateway>, provider: &Provider, agent: &str, mandate: Mandate) -> Self {
        Self::unadmitted(gateway, provider, agent, Some(mandate))
    }

    /// As `doctor`, whose sandboxes may reach these hosts whatever policy grants.
    pub fn for_doctor(gateway: &Arc<Gateway>, provider: &Provider, hosts: &[HostPattern]) -> Self {
        let Self(context) = Self::mandated(gateway, provider, DOCTOR, Mandate::Doctor);
        Self(CallContext { own_grant: Some(hosts.into()), ..context })
    }

    /// As an agent of no group that is not in the registry, for `doctor` to see what policy and the guard do with a call.
    pub fn for_doctors_agent(gateway: &Arc<Gateway>, provider: &Provider, owns_the_sandbox: bool) -> Self {
        let agent = if owns_the_sandbox { DOCTOR.to_owned() } else { format!("{DOCTOR}/stranger") };
        Self::unadmitted(gateway, provider, &agent, None)
    }

    fn unadmitted(gateway: &Arc<Gateway>, provider: &Provider, agent: &str, mandate: Option<Mandate>) -> Self {
        let principal = Principal::system(gateway, claims(provider, agent), mandate);
        Self(CallContext::new(gateway.clone(), principal, Origin::internal(gateway, provider), None))
    }
}

fn claims(provider: &Provider, agent: &str) -> Claims {
    Claims { agent: agent.to_owned(), account: provider.account.name.clone(), ..Claims::default() }
}

#[async_trait]
impl Client for InternalClient {
    async fn call(&self, request: Request) -> Result<Response, Refusal> {
        let mut context = CallContext { inherited: Inherited::default(), ..self.0.clone() };
        context.origin.route = route(&request);
        context.origin.trace = self.0.origin.trace.child();
        if context.principal.mandate().is_none() {
            count_call(&context.gateway, context.principal.claims(), &context.origin).await?;
        }
        let (call, _memory) = context.decode(request).await?;
        let permit = record(decide(context, call.intent).await).await?;
        forward(permit, call.forward).await
    }
}
