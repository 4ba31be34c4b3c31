//! What an agent asks of its sandbox's network, in any of Modal's three spellings.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::network::only_known;
use super::proto::{
    AnyRoute, ExperimentalHeaderReplacement, ExperimentalOutboundPolicy, HeaderReplacement, NetworkAccess,
    NetworkAccessType, OutboundPolicy, Redirect, Route, Sandbox, SandboxCreateV2Request,
    SandboxSetOutboundPolicyRequest, TlsDecryption,
};
use crate::wire::proto::Message;
use crate::{Account, NetworkRequest, Refusal};

/// The part of an agent's policy that the gateway passes on, and has to repeat in each of its own updates.
#[derive(Clone, Default)]
pub struct Injection {
    /// Modal fixes this when the sandbox is made.
    pub decrypts: bool,
    /// The HTTPS routes that replace headers.
    pub routes: Vec<Message>,
    /// The entries of the map of secrets that they name.
    pub secrets: Vec<Message>,
}

#[derive(Default)]
pub struct Asked {
    pub request: NetworkRequest,
    pub injection: Injection,
    /// By `block_network`, which cuts a sandbox off for good.
    pub is_blocked: bool,
}

impl Asked {
    pub fn in_create(create: &Message, account: &Account) -> Result<Self, Refusal> {
        let definition = create.message(SandboxCreateV2Request::DEFINITION)?;
        let mut lists = Self::in_lists(&definition.message(Sandbox::NETWORK_ACCESS)?, account)?;
        if definition.is_set(Sandbox::BLOCK_NETWORK) {
            lists = Self::blocked();
        }
        let has_experimental = definition.is_set(Sandbox::EXPERIMENTAL_OUTBOUND_POLICY);
        if definition.one(Sandbox::OUTBOUND_POLICY)?.is_none() {
            let routes = experimental_routes(&definition.message(Sandbox::EXPERIMENTAL_OUTBOUND_POLICY)?)?;
            return Ok(Self {
                injection: Injection { decrypts: has_experimental, routes, secrets: Vec::new() },
                ..lists
            });
        }
        if has_experimental || lists.request != NetworkRequest::default() {
            return Err(Refusal::invalid("outbound_policy cannot be combined with Modal's older network options"));
        }
        let secrets = create.messages(SandboxCreateV2Request::OUTBOUND_POLICY_EPHEMERAL_SECRETS)?;
        Self::in_policy(&definition.message(Sandbox::OUTBOUND_POLICY)?, secrets, account)
    }

    /// From a `SandboxSetOutboundPolicyRequest`.
    pub fn in_update(update: &Message, account: &Account) -> Result<Self, Refusal> {
        let secrets = SandboxSetOutboundPolicyRequest::EPHEMERAL_SECRETS;
        only_known(update, "SandboxSetOutboundPolicyRequest", |tag| tag <= secrets, account)?;
        let policy = update.message(SandboxSetOutboundPolicyRequest::OUTBOUND_POLICY)?;
        Self::in_policy(&policy, update.messages(secrets)?, account)
    }

    /// From a `NetworkAccess`, which Modal has deprecated.
    pub fn in_lists(access: &Message, account: &Account) -> Result<Self, Refusal> {
        only_known(access, "NetworkAccess", |tag| tag <= NetworkAccess::ALLOWED_DOMAINS, account)?;
        let hosts = [access.texts(NetworkAccess::ALLOWED_CIDRS)?, access.texts(NetworkAccess::ALLOWED_DOMAINS)?];
        match access.small(NetworkAccess::NETWORK_ACCESS_TYPE)? {
            NetworkAccessType::UNSPECIFIED | NetworkAccessType::OPEN => Ok(Self::default()),
            NetworkAccessType::BLOCKED => Ok(Self::blocked()),
            NetworkAccessType::ALLOWLIST => Ok(Self { request: only(&hosts.concat())?, ..Self::default() }),
            _ => Err(Refusal::invalid("the kind of network access is unknown to this gateway")),
        }
    }

    fn blocked() -> Self {
        Self { request: NetworkRequest::off(), is_blocked: true, ..Self::default() }
    }

    /// The gateway writes the routes anew, so it refuses whatever it would lose in that: ports, transports, redirects.
    fn in_policy(policy: &Message, secrets: Vec<Message>, account: &Account) -> Result<Self, Refusal> {
        only_known(policy, "OutboundPolicy", |tag| tag <= OutboundPolicy::ROUTES, account)?;
        let decrypts = policy.message(OutboundPolicy::TLS_DECRYPTION)?.is_set(TlsDecryption::ALLOWED);
        let (mut injection, mut hosts) = (Injection { decrypts, routes: Vec::new(), secrets }, Vec::new());
        let mut routes = policy.messages(OutboundPolicy::ROUTES)?;
        let last = routes.pop().filter(|route| route.tags().eq([Route::ANY]));
        let last = last.ok_or_else(|| Refusal::invalid("an outbound policy must end with an `any` route"))?;
        for route in routes {
            let (kind, known): (_, &[_]) = match route.tags().collect::<Vec<_>>()[..] {
                [kind @ (Route::IP | Route::TLS)] => (kind, &[AnyRoute::DESTINATIONS]),
                [Route::HTTPS] => (Route::HTTPS, &[AnyRoute::DESTINATIONS, AnyRoute::HEADER_REPLACEMENTS]),
                _ => return Err(unreadable()),
            };
            let route = route.message(kind)?;
            if route.tags().any(|tag| !known.contains(&tag)) {
                return Err(unreadable());
            }
            hosts.extend(route.texts(AnyRoute::DESTINATIONS)?);
            injection.routes.extend((kind == Route::HTTPS).then_some(route));
        }
        let last = last.message(Route::ANY)?;
        let request = match last.tags().collect::<Vec<_>>()[..] {
            [] => NetworkRequest::default(),
            [AnyRoute::REDIRECT] if last.message(AnyRoute::REDIRECT)?.tags().eq([Redirect::BLOCK]) => only(&hosts)?,
            _ => return Err(unreadable()),
        };
        Ok(Self { request, injection, is_blocked: false })
    }
}

impl Injection {
    pub fn replaces_headers(&self) -> bool {
        self.routes.iter().any(|route| route.is_set(AnyRoute::HEADER_REPLACEMENTS))
    }

    /// As text, to keep with the sandbox.
    pub fn store(&self) -> String {
        let parts = Message::of(1, self.decrypts).with_all(2, self.routes.clone()).with_all(3, self.secrets.clone());
        if self.decrypts { BASE64_STANDARD.encode(parts.encode()) } else { String::new() }
    }

    pub fn load(stored: Option<String>) -> Result<Self, Refusal> {
        let parts =
            Message::parse(BASE64_STANDARD.decode(stored.unwrap_or_default()).map_err(Refusal::failed)?.into())?;
        Ok(Self { decrypts: parts.is_set(1), routes: parts.messages(2)?, secrets: parts.messages(3)? })
    }
}

fn only(hosts: &[String]) -> Result<NetworkRequest, Refusal> {
    let is_open = hosts.iter().any(|host| host == "*");
    Ok(NetworkRequest { only: (!is_open).then(|| NetworkRequest::patterns(hosts)).transpose()?, except: Vec::new() })
}

/// One route for each domain, since only the first route that matches counts.
fn experimental_routes(policy: &Message) -> Result<Vec<Message>, Refusal> {
    let mut by_domain = std::collections::BTreeMap::<String, Vec<Message>>::new();
    for old in policy.messages(ExperimentalOutboundPolicy::HEADER_REPLACEMENTS)? {
        let secret = old.optional_text(ExperimentalHeaderReplacement::SECRET_ID)?;
        let replacement = Message::default()
            .with_all(HeaderReplacement::SECRET_ID, &secret)
            .with_map(HeaderReplacement::HEADERS, old.map(ExperimentalHeaderReplacement::HEADERS)?);
        by_domain.entry(old.text(ExperimentalHeaderReplacement::DOMAIN)?).or_default().push(replacement);
    }
    // In reverse, a name comes before the wildcard that covers it.
    let routes = by_domain.into_iter().rev().map(|(domain, replacements)| {
        Message::of(AnyRoute::DESTINATIONS, &domain).with_all(AnyRoute::HEADER_REPLACEMENTS, replacements)
    });
    Ok(routes.collect())
}

fn unreadable() -> Refusal {
    Refusal::forbidden(
        "an outbound policy can have ip, tls and https routes with no ports or redirects, and then one `any` route",
    )
}
