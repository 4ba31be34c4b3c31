//! The one decision that every connection goes through, and the dialling of what was decided.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use sandgate_adapters::{Link, Refusal};
use sandgate_policies::{Connect, ExecCause, Host, Operation};
use tokio::net::TcpStream;

use super::session::Session;
use super::{Egress, OPENING_TIMEOUT, addresses};
use crate::pipeline::{Allowed, DOCTOR, Denied, Permit, decide, record};
use crate::state::ExecClaim;

#[derive(Clone, PartialEq)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

/// What is seen of a request that is not inside a tunnel.
pub struct Seen {
    pub scheme: &'static str,
    pub method: String,
    pub path: String,
}

/// A connection that is allowed and on record.
pub struct Pass {
    pub permit: Arc<Permit>,
    target: Target,
    /// The addresses that were checked. `None` leaves the name to the corporate proxy.
    addresses: Option<Vec<IpAddr>>,
}

impl std::fmt::Display for Target {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.host {
            Host::Address(address) => SocketAddr::new(*address, self.port).fmt(out),
            name => write!(out, "{name}:{}", self.port),
        }
    }
}

impl Session {
    pub async fn target(&self, host: &str, port: u16) -> Result<Target, Refusal> {
        match Host::parse(host) {
            Ok(host) => Ok(Target { host, port }),
            Err(error) => Err(self.refuse(host, Refusal::invalid(error)).await),
        }
    }

    pub async fn pass(&self, target: &Target, seen: Option<Seen>) -> Result<Pass, Refusal> {
        let cause = |exec: &ExecClaim| ExecCause { id: exec.record.to_string(), programs: exec.programs.clone() };
        let connect = Connect {
            host: target.host.to_string(),
            port: target.port,
            scheme: seen.as_ref().map(|seen| seen.scheme.to_owned()),
            method: seen.as_ref().map(|seen| seen.method.clone()),
            path: seen.map(|seen| seen.path),
            exec: self.context.exec().map(cause),
        };
        let mut addresses = None;
        let decided = match decide(self.context.clone(), Operation::Connect(connect).into()).await {
            Ok(allowed) => self.check_destination(allowed, target, &mut addresses).await,
            Err(denied) => Err(denied),
        };
        match record(decided).await {
            Ok(permit) => Ok(Pass { permit, target: target.clone(), addresses }),
            Err(refusal) => Err(self.tell(&target.to_string(), refusal).await),
        }
    }

    /// Records a refusal that policy had no part in, and tells the exec.
    pub async fn refuse(&self, destination: &str, refusal: Refusal) -> Refusal {
        self.tell(destination, self.context.refuse(format!("a connection to {destination:.300}"), refusal).await).await
    }

    /// The proxy's own rules, which leave in `addresses` what may be dialled. A lookup can carry data out by itself, so
    /// it takes an [`Allowed`].
    async fn check_destination(
        &self,
        allowed: Allowed,
        target: &Target,
        addresses: &mut Option<Vec<IpAddr>>,
    ) -> Result<Allowed, Denied> {
        if !self.sandbox_allows(&target.host, target.port) {
            let reason = format!("this sandbox's own network rules leave out {target}.");
            return Err(allowed.overrule("sandgate.sandbox-network", reason));
        }
        let Some(found) = self.resolve(&self.egress, target).await else { return Ok(allowed) };
        let reachable: Vec<_> = found.iter().copied().filter(|address| self.may_dial(*address, target.port)).collect();
        if reachable.is_empty() && !found.is_empty() {
            let reason =
                format!("{target} is not a public address, and no allowlist of this agent lists it by address.");
            return Err(allowed.overrule("sandgate.private-address", reason));
        }
        *addresses = Some(reachable);
        Ok(allowed)
    }

    pub async fn tell(&self, destination: &str, refusal: Refusal) -> Refusal {
        if let Some((exec, credentials)) = self.context.exec().zip(self.egress.gateway.proxy_credentials.as_ref()) {
            credentials.execs.notify(exec.record, destination, &refusal.for_agent()).await;
        }
        refusal
    }

    fn sandbox_allows(&self, host: &Host, port: u16) -> bool {
        let requested = self.context.sandbox().and_then(|sandbox| sandbox.details.requested_hosts.as_ref());
        // With no list, policy alone limits a sandbox, and policy does not decide for `doctor`.
        let is_doctor = self.context.caller().id == DOCTOR;
        requested.map_or(!is_doctor, |hosts| hosts.iter().any(|pattern| pattern.matches(host, port)))
            && !self.excludes(host, port)
    }

    fn excludes(&self, host: &Host, port: u16) -> bool {
        let mut excluded = self.context.sandbox().into_iter().flat_map(|sandbox| &sandbox.details.excluded_hosts);
        excluded.any(|pattern| pattern.matches(host, port))
    }

    fn may_dial(&self, address: IpAddr, port: u16) -> bool {
        let listed = || self.egress.gateway.policies.current().lists_address(self.context.caller(), address, port);
        (addresses::is_public(address) || listed()) && !self.excludes(&Host::Address(address), port)
    }

    async fn resolve(&self, egress: &Egress, target: &Target) -> Option<Vec<IpAddr>> {
        let name = match &target.host {
            Host::Address(address) => return Some(vec![*address]),
            Host::Name(name) => name,
        };
        if let Some(address) = egress.names.get(name) {
            return Some(vec![address.to_canonical()]);
        }
        if egress.gateway.config.upstream.proxy_resolves && egress.dialer.is_proxied(&target.host, target.port) {
            return None;
        }
        let found = tokio::time::timeout(OPENING_TIMEOUT, tokio::net::lookup_host((name.as_str(), target.port))).await;
        Some(found.into_iter().flatten().flatten().map(|found| found.ip().to_canonical()).collect())
    }
}

impl Pass {
    pub async fn dial(&self, egress: &Egress) -> Result<TcpStream, Refusal> {
        let Target { host, port } = &self.target;
        let candidates: Vec<String> = match &self.addresses {
            Some(addresses) => {
                addresses.iter().take(4).map(|address| SocketAddr::new(*address, *port).to_string()).collect()
            }
            None => vec![self.target.to_string()],
        };
        let mut cause = "its name does not resolve".to_owned();
        for candidate in candidates.iter().flat_map(|candidate| format!("http://{candidate}").parse()) {
            match egress.dialer.connect(candidate, egress.dialer.is_proxied(host, *port)).await {
                Ok(stream) => return Ok(stream),
                Err(error) => cause = error.source().map_or(error.to_string(), ToString::to_string),
            }
        }
        let refusal = Refusal::unavailable(format!("{} is allowed, but cannot be reached: {cause}", self.target));
        self.permit.failed(&refusal);
        Err(refusal)
    }
}
