//! Docker has no allowlist. A container gets no network, an open one, or an internal one that leads to the egress proxy.

use std::collections::BTreeMap;

use http::{Method, StatusCode};
use serde_json::{Value, json};

use crate::drivers::firewall::Firewall;
use crate::wire::json;
use crate::wire::rest::JsonRequest;
use crate::{Account, Call, Caller, Link, Network, NetworkRequest, Refusal, manage};

/// Kept with a container that was given the engine's open network.
const OPEN: &str = "open-network";

#[derive(Clone)]
pub enum Mode {
    Off,
    Open,
    /// The operator's internal network.
    Proxied(String),
    /// One that the agent named, which policy has to grant.
    Named(String),
}

/// With the `NetworkMode` that the agent gave.
pub struct DockerFirewall(pub String);

impl Firewall for DockerFirewall {
    /// `NetworkDisabled`.
    type Settings = bool;
    type Rendered = Mode;

    fn parse(&self, is_disabled: bool, _: &Account) -> Result<NetworkRequest, Refusal> {
        Ok(if is_disabled || self.0 == "none" { NetworkRequest::off() } else { NetworkRequest::default() })
    }

    fn render(&self, network: &Network, account: &Account) -> Result<Mode, Refusal> {
        if !["", "bridge", "default", "none"].contains(&self.0.as_str()) {
            return Ok(Mode::Named(self.0.clone()));
        }
        match (&network.hosts, account.options.get("network").filter(|_| network.proxy.is_some())) {
            (_, Some(internal)) => Ok(Mode::Proxied(internal.clone())),
            (Some(hosts), None) if hosts.is_empty() => Ok(Mode::Off),
            _ => allow_open(network, account).map(|()| Mode::Open),
        }
    }

    fn record(mode: &Mode) -> Value {
        json!({"NetworkMode": mode.name()})
    }
}

impl Mode {
    pub fn name(&self) -> &str {
        match self {
            Self::Off => "none",
            Self::Open => "bridge",
            Self::Proxied(name) | Self::Named(name) => name,
        }
    }

    /// On any other network, a program could ignore the proxy.
    pub async fn check(&self, link: &dyn Link) -> Result<(), Refusal> {
        let Self::Proxied(name) = self else { return Ok(()) };
        match JsonRequest::internal(Method::GET, &["networks", name]).fetch(link).await?.get("Internal") {
            Some(Value::Bool(true)) => Ok(()),
            _ => Err(Refusal::forbidden(format!(
                "the Docker network {name} is not internal, so it would lead around the egress proxy"
            ))),
        }
    }

    pub fn secrets(&self) -> BTreeMap<String, String> {
        matches!(self, Self::Open).then(|| (OPEN.to_owned(), "yes".to_owned())).into_iter().collect()
    }
}

fn allow_open(network: &Network, account: &Account) -> Result<(), Refusal> {
    if network.hosts.is_none() {
        return Ok(());
    }
    account.gap(
        "network",
        "Docker has no allowlist, and this container is not on an internal network with the egress proxy",
    )
}

/// The proxy follows policy by itself, so there is nothing to tell the engine.
pub async fn restate(caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let network = caller.network(None)?;
    if caller.secret(OPEN).await?.is_some() {
        allow_open(&network, &*caller.account()?)?;
    }
    Ok(Call::new(manage("set-network"), async move |link| {
        link.sandboxes().network_applied(&network).await.map(|()| json::response(StatusCode::OK, &json!({})))
    }))
}
