//! What v0 does with network rules, after `apps/` of daytonaio/daytona at b5a5d9e and its guide to network limits.

use serde_json::{Map, Value};

use crate::daytona::sandboxes::Instance;
use crate::runner::{self, Firewall};
use crate::switches::{Switch, Switches};
use crate::web::{Failure, is_domain};

const RESTRICTED: &str = "Network access is restricted and cannot be overridden at the sandbox level.";
const MOST_NETWORKS: usize = 10;

/// `api/src/sandbox/utils/network-validation.util.ts`. The cloud has since raised the limit on domains.
pub fn check(settings: &Map<String, Value>, switches: &Switches) -> Result<(), Failure> {
    let (networks, domains) = (entries(settings.get("networkAllowList")), entries(settings.get("domainAllowList")));
    let most_domains = if switches.is_on(Switch::DaytonaSelfHosted) { 10 } else { 100 };
    let kinds = [settings.get("networkBlockAll") == Some(&true.into()), !networks.is_empty(), !domains.is_empty()];
    let complaint = if switches.is_on(Switch::DaytonaLowTier) && !(networks.is_empty() && domains.is_empty()) {
        RESTRICTED.to_owned()
    } else if kinds.into_iter().filter(|is_set| *is_set).count() > 1 {
        "networkBlockAll, networkAllowList and domainAllowList exclude each other".to_owned()
    } else if networks.len() > MOST_NETWORKS || networks.iter().any(|it| it.parse::<ipnet::Ipv4Net>().is_err()) {
        format!("a network allow list holds at most {MOST_NETWORKS} IPv4 networks, each with its prefix length")
    } else if domains.len() > most_domains || !domains.iter().all(|it| is_domain(it)) {
        format!("a domain allow list holds at most {most_domains} valid domain names")
    } else {
        return Ok(());
    };
    Err(Failure::invalid(complaint))
}

/// `updateNetworkSettings`, in `sandbox.controller.ts` and `sandbox.service.ts`: what is not named stays as it was.
pub fn update(instance: &Instance, mut change: Map<String, Value>, switches: &Switches) -> Result<(), Failure> {
    if switches.is_on(Switch::DaytonaLowTier) {
        return Err(Failure::invalid(RESTRICTED));
    }
    check(&change, switches)?;
    // `runner/pkg/docker/network.go`.
    if instance.sandbox.state() == runner::State::Stopped {
        return Err(Failure::invalid("sandbox does not have an IP address"));
    }
    if change.contains_key("outboundProxyUrl") && instance.setting("outboundProxyUrl", Value::Null).is_null() {
        return Err(Failure::invalid("a proxy cannot be added to a sandbox that was made without one"));
    }
    if !entries(change.get("networkAllowList")).is_empty() {
        change.insert("networkBlockAll".into(), false.into());
    } else if change.contains_key("networkBlockAll") {
        change.insert("networkAllowList".into(), "".into());
    }
    instance.settings.lock().extend(change);
    Ok(())
}

/// The open-source runner reads `domainAllowList` nowhere (`runner/pkg/docker/create.go`).
pub fn firewall(settings: &Map<String, Value>, switches: &Switches) -> Firewall {
    let networks = entries(settings.get("networkAllowList"));
    let has_domains =
        !entries(settings.get("domainAllowList")).is_empty() && !switches.is_on(Switch::DaytonaSelfHosted);
    if settings.get("networkBlockAll") == Some(&true.into()) || has_domains || !networks.is_empty() {
        Firewall::only(networks)
    } else {
        Firewall::Open
    }
}

fn entries(list: Option<&Value>) -> Vec<&str> {
    list.and_then(Value::as_str).unwrap_or_default().split(',').map(str::trim).filter(|it| !it.is_empty()).collect()
}
