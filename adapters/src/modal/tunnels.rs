//! Tunnels. An agent that may publish ports gets Modal's own. Any other gets links through the gateway, for HTTP and WebSockets.

use std::time::Duration;

use http::HeaderMap;
use sandgate_policies::Operation;

use super::api::ModalRequest;
use super::create;
use super::proto::{AnySandboxRequest, PortSpec, PortSpecs, Sandbox, SandboxGetTunnelsResponse, TunnelData};
use crate::drivers::links::{self, Visit};
use crate::wire::proto::Message;
use crate::wire::{Request, secret_header};
use crate::{Call, Caller, Kind, Link, Refusal, publish};

pub const TAG: char = 'm';
/// Where a sandbox's open ports are kept.
pub const PORTS: &str = "ports";
/// No sandbox at Modal lives longer.
const LINK_LIFE: Duration = Duration::from_secs(86_400);
/// The SDKs leave this port out of a tunnel's URL.
const HTTPS: u64 = 443;

/// The ports that a create opens, or that a sandbox has.
pub struct Ports {
    pub numbers: Vec<u16>,
    pub are_carried: bool,
}

impl Ports {
    /// `create` is the operation that makes their sandbox, if it is not there yet.
    pub fn new(numbers: Vec<u16>, create: Option<&Operation>, caller: &dyn Caller) -> Self {
        let operations = create.cloned().into_iter().chain(publish(numbers.clone())).collect();
        Self { are_carried: !numbers.is_empty() && caller.would_deny(operations), numbers }
    }

    pub fn operations(&self) -> Vec<Operation> {
        match self.are_carried {
            true => self.numbers.iter().map(|port| Operation::ExposePort { port: *port }).collect(),
            false => publish(self.numbers.clone()),
        }
    }
}

pub fn asked_for(definition: &Message) -> Result<Vec<u16>, Refusal> {
    let specs = definition.message(Sandbox::OPEN_PORTS)?.messages(PortSpecs::PORTS)?;
    specs.iter().map(|spec| create::port(spec.small(PortSpec::PORT)?)).collect()
}

/// An unencrypted tunnel would be a numbered port on a host that anyone can scan. An encrypted one's host cannot be guessed.
pub fn only_encrypted(definition: Message) -> Result<Message, Refusal> {
    let specs = definition.message(Sandbox::OPEN_PORTS)?.messages(PortSpecs::PORTS)?;
    let specs = specs.into_iter().map(|spec| spec.without(&[PortSpec::UNENCRYPTED]));
    Ok(definition.with(Sandbox::OPEN_PORTS, Message::default().with_all(PortSpecs::PORTS, specs)))
}

pub async fn get(mut rpc: ModalRequest, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    rpc.select(AnySandboxRequest::SANDBOX_ID, caller).await?;
    let numbers = serde_json::from_str(&caller.secret(PORTS).await?.unwrap_or_default()).unwrap_or_default();
    let ports = Ports::new(numbers, None, caller);
    if !ports.are_carried {
        return Ok(rpc.relayed(if ports.numbers.is_empty() { vec![Operation::Inspect] } else { ports.operations() }));
    }
    Ok(Call::new(ports.operations(), async move |link| {
        rpc.rewrite(&*link, async |reply| disguise(&*link, reply, SandboxGetTunnelsResponse::TUNNELS).await).await
    }))
}

/// Puts links in place of the tunnels in a field. Callers build `https://HOST/…`, so the host holds all of a link.
pub async fn disguise(link: &dyn Link, reply: Message, field: u32) -> Result<Message, Refusal> {
    let mut ours = Vec::new();
    for tunnel in remember(link, &reply, field).await? {
        let url = link.issue_link(&format!("{tunnel}-{TAG}"), LINK_LIFE).await?.url;
        let host = Message::of(TunnelData::HOST, url.split_once("://").unwrap_or_default().1);
        ours.push(host.with(TunnelData::PORT, HTTPS).with(TunnelData::CONTAINER_PORT, u64::from(tunnel)));
    }
    Ok(reply.with_all(field, ours))
}

/// Keeps each tunnel's real address, and returns their ports.
async fn remember(link: &dyn Link, reply: &Message, field: u32) -> Result<Vec<u32>, Refusal> {
    let (mut ports, mut addresses) = (Vec::new(), std::collections::BTreeMap::new());
    for tunnel in reply.messages(field)? {
        let port = tunnel.small(TunnelData::CONTAINER_PORT)?;
        addresses.insert(key(port), format!("{}:{}", tunnel.text(TunnelData::HOST)?, tunnel.small(TunnelData::PORT)?));
        ports.push(port);
    }
    link.sandboxes().store_secrets(addresses).await.map(|()| ports)
}

pub async fn visit(visit: Visit, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let id = caller.bound_sandbox().unwrap_or_default().to_owned();
    caller.select(&id).await?;
    let address = caller.secret(&key(visit.port.into())).await?;
    let address = address.ok_or_else(|| Refusal::new(Kind::NotFound, "the sandbox has no such tunnel"))?;
    // Modal routes by TLS alone. With its host in this header, the sandbox's program would learn a way around the gateway.
    let mut headers = HeaderMap::new();
    secret_header(&mut headers, "host", links::host(request.uri(), request.headers()).unwrap_or("localhost"))?;
    Ok(visit.call(request, async move |link| {
        let scheme = if link.account().api_url.scheme() == "http" { "http" } else { "https" };
        Ok((format!("{scheme}://{address}"), headers))
    }))
}

fn key(port: u32) -> String {
    format!("tunnel:{port}")
}
