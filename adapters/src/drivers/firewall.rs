//! A sandbox's network rules: parse what the agent asks for, narrow policy's grant by it, render the result for the
//! provider, apply it, and count it as enforced only if the provider took it.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::request::Parts;
use sandgate_policies::Operation;
use serde_json::Value;

use crate::wire::grpc::{self, Answer};
use crate::wire::json::succeeded;
use crate::wire::{Request, Response};
use crate::{Account, Call, Caller, Client, Intent, Link, Network, NetworkRequest, Refusal, manage};

/// A provider's words for network rules.
pub trait Firewall: Sized {
    /// The agent's own settings, as they came.
    type Settings;
    /// What the provider is sent.
    type Rendered: Clone + Send + Sync + 'static;

    fn parse(&self, settings: Self::Settings, account: &Account) -> Result<NetworkRequest, Refusal>;

    /// Refuses what the provider cannot enforce, unless the account accepts that gap.
    fn render(&self, network: &Network, account: &Account) -> Result<Self::Rendered, Refusal>;

    /// The rules for the audit log, with no credential.
    fn record(rendered: &Self::Rendered) -> Value;
}

pub struct Rules<F: Firewall> {
    pub network: Network,
    pub rendered: F::Rendered,
    /// What the agent asked for in this call, if anything.
    pub requested: Option<NetworkRequest>,
}

/// How the provider answered a change of rules.
pub struct Applied {
    pub response: Response,
    pub is_enforced: bool,
    /// What to store with the sandbox if it is.
    pub secrets: BTreeMap<String, String>,
}

/// An extension on a network update that has no settings of its own. Only the gateway can set an extension.
#[derive(Clone, Copy)]
struct Restate;

impl<F: Firewall> Rules<F> {
    /// For a new sandbox. With no settings, a fork has those of its parent.
    pub fn for_new(firewall: F, settings: Option<F::Settings>, caller: &dyn Caller) -> Result<Self, Refusal> {
        Self::plan(firewall, settings, caller, |requested| caller.new_network(requested))
    }

    /// For the selected sandbox. With no settings, it keeps those that it has.
    pub fn for_existing(firewall: F, settings: Option<F::Settings>, caller: &dyn Caller) -> Result<Self, Refusal> {
        Self::plan(firewall, settings, caller, |requested| caller.network(requested))
    }

    /// For a call that changes the selected sandbox's rules, which may come from [`restate`].
    pub fn for_update(firewall: F, settings: F::Settings, head: &Parts, caller: &dyn Caller) -> Result<Self, Refusal> {
        Self::for_existing(firewall, (!is_restated(head)).then_some(settings), caller)
    }

    fn plan(
        firewall: F,
        settings: Option<F::Settings>,
        caller: &dyn Caller,
        narrow: impl FnOnce(Option<NetworkRequest>) -> Result<Network, Refusal>,
    ) -> Result<Self, Refusal> {
        let account = caller.account()?;
        let requested = settings.map(|settings| firewall.parse(settings, &account)).transpose()?;
        let network = narrow(requested.clone())?;
        Ok(Self { rendered: firewall.render(&network, &account)?, network, requested })
    }

    /// Whether the agent named hosts that it wants to reach.
    pub fn wants_internet(&self) -> bool {
        self.requested.as_ref().and_then(|request| request.only.as_ref()).is_some_and(|hosts| !hosts.is_empty())
    }

    /// These operations, with the rules on record beside them.
    pub fn intent(&self, operations: Vec<Operation>) -> Intent {
        Intent { operations, network: Some(F::record(&self.rendered)), ..Intent::default() }
    }

    /// The call that changes a sandbox's rules, and needs `also` too. `apply` sends them.
    pub fn update<A>(
        self,
        also: Vec<Operation>,
        apply: impl FnOnce(Arc<dyn Link>, F::Rendered) -> A + Send + 'static,
    ) -> Call
    where
        A: Future<Output = Result<Applied, Refusal>> + Send + 'static,
    {
        let intent = self.intent([vec![manage("set-network")], also].concat());
        let Self { network, rendered, .. } = self;
        Call::new(intent, async move |link| {
            let applied = apply(link.clone(), rendered).await?;
            if applied.is_enforced {
                link.sandboxes().network_applied(&network).await?;
                link.sandboxes().store_secrets(applied.secrets).await?;
            }
            Ok(applied.response)
        })
    }
}

impl Applied {
    /// From a provider that answers with an HTTP status.
    pub fn from_http(response: Response) -> Self {
        Self { is_enforced: response.status().is_success(), response, secrets: BTreeMap::new() }
    }

    pub fn from_grpc(answer: Answer) -> Self {
        Self { is_enforced: answer.message.is_some(), response: answer.into_response(), secrets: BTreeMap::new() }
    }
}

/// Sends a network update that asks for nothing, so that the sandbox gets its rules as policy has them today.
pub async fn restate(client: &dyn Client, mut update: Request) -> Result<(), Refusal> {
    let is_grpc = update.headers().get("content-type") == Some(&grpc::CONTENT_TYPE);
    update.extensions_mut().insert(Restate);
    let reply = client.call(update).await?;
    if is_grpc { Answer::read(reply).await?.succeeded().map(drop) } else { succeeded(reply).await.map(drop) }
}

pub fn is_restated(head: &Parts) -> bool {
    head.extensions.get::<Restate>().is_some()
}
