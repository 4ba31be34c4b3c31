//! Docker has no allowlist. A container gets no network, an open one, or an internal one that leads to the egress proxy.

use std::collections::BTreeMap;

use http::{Method, StatusCode};
use serde_json::{Value, json};

use crate::wire::ask::Ask;
use crate::wire::json;
use crate::{Account, Call, Caller, Link, Network, Refusal, manage};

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

impl Mode {
    pub fn choose(asked: &str, network: &Network, account: &Account) -> Result<Self, Refusal> {
        if !["", "bridge", "default", "none"].contains(&asked) {
            return Ok(Self::Named(asked.to_owned()));
        }
        match (&network.hosts, account.options.get("network").filter(|_| network.proxy.is_some())) {
            (_, Some(internal)) => Ok(Self::Proxied(internal.clone())),
            (Some(hosts), None) if hosts.is_empty() => Ok(Self::Off),
            _ => allow_open(network, account).map(|()| Self::Open),
        }
    }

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
        match Ask::own(Method::GET, &["networks", name]).fetch(link).await?.get("Internal") {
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
