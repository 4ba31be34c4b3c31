//! Network rules in Modal's words: an `OutboundPolicy`. With an egress proxy, a sandbox can reach only that.
//!
//! Unlike the older allowlists, a policy can be narrowed to nothing while the sandbox runs, answers no lookup of a name
//! that it does not list, and takes `*.example.com` not to cover `example.com`.

use std::collections::BTreeSet;

use sandgate_policies::{HostPattern, Operation};
use serde_json::{Value, json};

use super::CONTROL;
use super::api::{ModalRequest, versioned};
use super::outbound::{Asked, Injection};
use super::proto::{
    AnyRoute, AnySandboxRequest, NetworkAccess, NetworkAccessType, OutboundPolicy, Redirect, Route, Sandbox,
    SandboxCreateV2Request, SandboxSetOutboundPolicyRequest, TaskSetNetworkAccessRequest, TlsDecryption,
};
use crate::drivers::firewall::{self, Applied, Firewall, Rules};
use crate::wire::proto::Message;
use crate::{Account, Call, Caller, Network, NetworkRequest, Refusal, account_wide};

/// Where a sandbox's [`Injection`] is kept.
pub const INJECTION: &str = "injection";
/// The one port on which Modal matches a name.
const TLS_PORT: u16 = 443;

pub struct ModalFirewall {
    pub injection: Injection,
    pub is_blocked: bool,
}

#[derive(Clone, Default)]
pub struct Routes {
    is_open: bool,
    is_blocked: bool,
    cidrs: BTreeSet<String>,
    domains: BTreeSet<HostPattern>,
    pub injection: Injection,
}

impl Firewall for ModalFirewall {
    type Settings = NetworkRequest;
    type Rendered = Routes;

    fn parse(&self, request: NetworkRequest, _: &Account) -> Result<NetworkRequest, Refusal> {
        Ok(request)
    }

    fn render(&self, network: &Network, account: &Account) -> Result<Routes, Refusal> {
        let mut routes = Routes { injection: self.injection.clone(), ..Routes::default() };
        match (&network.hosts, &network.proxy) {
            (None, _) => routes.is_open = true,
            (Some(_), Some(proxy)) => {
                routes.cidrs.extend(proxy.ips.iter().map(|ip| ipnet::IpNet::from(*ip).to_string()))
            }
            (Some(hosts), None) => {
                if hosts.iter().any(|host| host.port().is_some() && host.network().is_some()) {
                    account.gap("ports", "Modal's firewall cannot limit an address to a port")?;
                }
                routes.is_blocked = self.is_blocked;
                routes.cidrs.extend(hosts.iter().filter_map(|host| Some(host.network()?.to_string())));
                routes.domains.extend(hosts.iter().filter(|host| can_be_routed(host)).map(HostPattern::without_port));
            }
        }
        Ok(routes)
    }

    fn record(routes: &Routes) -> Value {
        let kind = match routes {
            Routes { is_open: true, .. } => "OPEN",
            _ if routes.cidrs.is_empty() && routes.domains.is_empty() => "BLOCKED",
            _ => "ALLOWLIST",
        };
        json!({"network_access_type": kind, "allowed_cidrs": routes.cidrs, "allowed_domains": routes.domains})
    }
}

/// Any other name stays closed. Modal refuses a whole policy for one name that has no dot, or has an underscore.
fn can_be_routed(host: &HostPattern) -> bool {
    let name = host.without_port().to_string();
    let is_valid = name.trim_start_matches("*.").contains('.') && !name.contains('_');
    host.network().is_none() && host.port().is_none_or(|port| port == TLS_PORT) && is_valid
}

impl Routes {
    /// What else a call needs that asks for these. Refuses headers that Modal would never get to replace.
    pub fn needs(&self, call: &str) -> Result<Option<Operation>, Refusal> {
        let is_lost = |route: &Message| route.is_set(AnyRoute::HEADER_REPLACEMENTS) && self.narrowed(route).is_none();
        if self.injection.routes.iter().any(is_lost) {
            return Err(Refusal::forbidden(
                "Modal can replace headers only for a granted host that the sandbox reaches with no egress proxy. The \
                 gateway's own secret injection works through the proxy",
            ));
        }
        Ok(self.injection.replaces_headers().then(|| account_wide(&format!("{call} with header_replacements"))))
    }

    pub fn put_in_create(&self, create: Message) -> Result<Message, Refusal> {
        let kind = if self.is_blocked { NetworkAccessType::BLOCKED } else { NetworkAccessType::OPEN };
        let definition = create
            .message(SandboxCreateV2Request::DEFINITION)?
            .without(&[Sandbox::BLOCK_NETWORK, Sandbox::EXPERIMENTAL_OUTBOUND_POLICY])
            .with(Sandbox::NETWORK_ACCESS, Message::of(NetworkAccess::NETWORK_ACCESS_TYPE, u64::from(kind)))
            .with_all(Sandbox::OUTBOUND_POLICY, (!self.is_blocked).then(|| self.policy()));
        Ok(create.with(SandboxCreateV2Request::DEFINITION, definition))
    }

    /// The call that gives a running sandbox these routes.
    pub fn update(&self, beside: &ModalRequest, sandbox: &str) -> ModalRequest {
        let message = Message::of(AnySandboxRequest::SANDBOX_ID, sandbox)
            .with(SandboxSetOutboundPolicyRequest::OUTBOUND_POLICY, self.policy())
            .with_all(SandboxSetOutboundPolicyRequest::EPHEMERAL_SECRETS, self.injection.secrets.clone());
        beside.beside(CONTROL, &versioned("SandboxSetOutboundPolicy", sandbox), message)
    }

    fn policy(&self) -> Message {
        let https =
            self.injection.routes.iter().filter_map(|route| Some(Message::of(Route::HTTPS, self.narrowed(route)?)));
        let listing = |kind, list: Vec<String>| {
            (!list.is_empty()).then(|| Message::of(kind, Message::default().with_all(AnyRoute::DESTINATIONS, &list)))
        };
        let block = (!self.is_open).then(|| Message::of(Redirect::BLOCK, Message::default()));
        let routes = https
            .chain(listing(Route::TLS, self.domains.iter().map(ToString::to_string).collect()))
            .chain(listing(Route::IP, self.cidrs.iter().cloned().collect()))
            .chain([Message::of(Route::ANY, Message::default().with_all(AnyRoute::REDIRECT, block))]);
        Message::of(OutboundPolicy::TLS_DECRYPTION, Message::of(TlsDecryption::ALLOWED, self.injection.decrypts))
            .with_all(OutboundPolicy::ROUTES, routes)
    }

    /// An agent's HTTPS route with only its granted domains, if it has any.
    fn narrowed(&self, route: &Message) -> Option<Message> {
        let is_granted = |text: &String| text.parse().is_ok_and(|name| self.domains.iter().any(|it| it.covers(&name)));
        let mut domains = route.texts(AnyRoute::DESTINATIONS).ok()?;
        domains.retain(|domain| self.is_open || is_granted(domain));
        (!domains.is_empty()).then(|| route.clone().with_all(AnyRoute::DESTINATIONS, &domains))
    }
}

/// A field that Modal has added since could widen access. It is named as `Message.number`.
pub fn only_known(
    message: &Message,
    name: &str,
    is_known: impl Fn(u32) -> bool,
    account: &Account,
) -> Result<(), Refusal> {
    message.tags().filter(|tag| !is_known(*tag)).try_for_each(|tag| account.unknown_field(&format!("{name}.{tag}")))
}

/// `SandboxSetOutboundPolicy`, or the deprecated `TaskSetNetworkAccess`, which Modal refuses once there is a policy.
pub async fn update(rpc: ModalRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let account = caller.account()?;
    let (request, injection, is_own) = if firewall::is_restated(&rpc.head) {
        (None, Injection::load(caller.secret(INJECTION).await?)?, false)
    } else if rpc.is_for_router() {
        let field = TaskSetNetworkAccessRequest::NETWORK_ACCESS;
        only_known(&rpc.message, "TaskSetNetworkAccessRequest", |tag| tag <= field, &account)?;
        let asked = Asked::in_lists(&rpc.message.message(field)?, &account)?;
        (Some(asked.request), Injection::load(caller.secret(INJECTION).await?)?, false)
    } else {
        let asked = Asked::in_update(&rpc.message, &account)?;
        (Some(asked.request), asked.injection, true)
    };
    let rules = Rules::for_existing(ModalFirewall { injection, is_blocked: false }, request, caller)?;
    let needs = if is_own { rules.rendered.needs("update")? } else { None };
    Ok(rules.update(Vec::from_iter(needs), async move |link, routes| {
        let answer = routes.update(&rpc, &rpc.api.sandbox).call(&*link).await?;
        Ok(Applied { secrets: [(INJECTION.to_owned(), routes.injection.store())].into(), ..Applied::from_grpc(answer) })
    }))
}
