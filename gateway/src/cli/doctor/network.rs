//! The checks of network rules. They all try one host, so that reaching it with a grant shows that the others can fail.

use std::net::SocketAddr;

use sandgate_adapters::{Account, Refusal};
use sandgate_policies::HostPattern;
use url::Url;

use super::examination::{Checked, Examination, TTL_SECONDS, soon};
use super::report::Finding;
use super::work::Output;
use crate::config::Config;

/// curl's exit codes for a name or a connection that got nowhere, at once or after a firewall's pretended accept.
const BLOCKED: [i32; 6] = [6, 7, 28, 35, 52, 56];
const CURL: &str = "curl -sSk -m 8 -o /dev/null";
/// Grants that lead nowhere. A list of rules has to have something in it to be tried.
const NO_NAME: &str = "sandgate-doctor.invalid";
const NO_ADDRESS: &str = "192.0.2.1";
const NEEDS_A_GRANT: [&str; 4] = ["granted", "fork", "narrow", "paused"];

pub struct Probe {
    url: Url,
    pub host: HostPattern,
    /// It is this machine's own, and nobody has said that sandboxes can reach it.
    is_local: bool,
}

impl Probe {
    /// `None` for an account that is reached through a socket.
    pub fn choose(given: Option<&Url>, config: &Config, account: &Account) -> Option<Self> {
        let is_socket = config.providers.get(&account.name).is_some_and(|settings| settings.socket().is_some());
        let url = given.or((!is_socket).then_some(&account.api_url))?;
        let host: HostPattern = url.host_str()?.trim_matches(['[', ']']).parse().ok()?;
        Some(Self { url: url.clone(), is_local: given.is_none() && is_loopback(&host), host })
    }

    fn is_a_name(&self) -> bool {
        self.host.network().is_none()
    }

    /// With a proxy, curl asks for a tunnel, so that a refusal is a failure and not a page.
    fn curl(&self, options: &str) -> String {
        format!("{CURL} {options} -- '{}'", self.url.as_str().replace('\'', "%27"))
    }
}

impl Examination<'_> {
    /// A grant like the probe's that does not cover it, or none if the account can take no such grant.
    pub fn elsewhere(&self, probe: Option<&Probe>) -> Vec<HostPattern> {
        let host = if probe.is_none_or(Probe::is_a_name) { NO_NAME } else { NO_ADDRESS };
        host.parse().into_iter().filter(|host| self.can_grant(host).is_ok()).collect()
    }

    /// `sandbox` is granted `elsewhere`.
    pub async fn network(&self, sandbox: &str, probe: Option<&Probe>, elsewhere: &[HostPattern]) {
        let skip = |checks: &[&'static str], why: &str| {
            checks.iter().for_each(|it| self.note(it, Finding::Skipped(why.into())))
        };
        let no_host = "there is no host to try; give --probe a URL that sandboxes could reach";
        let Some(probe) = probe else {
            return skip(&[["firewall", "dns"].as_slice(), &NEEDS_A_GRANT].concat(), no_host);
        };
        let is_walled_in = self.check("firewall", self.firewall(sandbox, probe)).await;
        self.check("dns", self.dns(sandbox, probe, is_walled_in)).await;
        let takes_list = self.record(sandbox).is_some_and(|record| record.details.requested_hosts.is_some());
        match self.can_grant(&probe.host) {
            _ if probe.is_local => return skip(&NEEDS_A_GRANT, no_host),
            _ if !takes_list => return skip(&NEEDS_A_GRANT, "this provider takes no list of hosts"),
            Err(refusal) => return skip(&NEEDS_A_GRANT, &refusal.message),
            Ok(()) => {}
        }
        let mut granted = None;
        let reaches =
            async { self.granted(granted.insert(self.create(std::slice::from_ref(&probe.host)).await?), probe).await };
        let is_reached = self.check("granted", reaches).await;
        let Some(sandbox) = granted.filter(|_| is_reached) else {
            return skip(
                &["fork", "narrow", "paused"],
                "a granted host was not reached, so there is nothing to take away",
            );
        };
        let change = Change { examination: self, sandbox: &sandbox, probe, elsewhere, is_walled_in };
        self.check("fork", change.fork()).await;
        self.check("narrow", change.narrow(false)).await;
        self.check("paused", change.narrow(true)).await;
    }

    pub fn proxy_address(&self) -> Option<SocketAddr> {
        self.gateway.proxy_credentials.as_ref().filter(|_| self.provider.uses_egress_proxy).map(|it| it.address)
    }

    /// With no credential the proxy answers 407, and goes nowhere.
    pub async fn proxy(&self, sandbox: &str) -> Checked {
        let takes_list = self.record(sandbox).is_some_and(|record| record.details.requested_hosts.is_some());
        let Some(proxy) = self.proxy_address().filter(|_| takes_list) else {
            return Ok(Finding::Skipped("this provider's sandboxes are not led to the egress proxy".into()));
        };
        let line = format!("{CURL} -w '%{{http_code}}' --noproxy '' -x http://{proxy} http://{NO_NAME}/");
        match self.run_line(sandbox, &line).await? {
            output if output.text.starts_with("407") => Ok(Finding::Ok(format!("the egress proxy answers at {proxy}"))),
            output => Err(output.unexpected(&format!("the egress proxy does not answer at {proxy}: curl"))),
        }
    }

    async fn firewall(&self, sandbox: &str, probe: &Probe) -> Checked {
        Ok(match self.reaches(sandbox, probe).await? {
            false => Finding::Ok(format!("{} cannot be reached with no grant", probe.url)),
            true => self.unenforced(probe, format!("the sandbox reached {} with no grant", probe.url)),
        })
    }

    /// A lookup that leaves the sandbox can carry data out. One that the firewall answers by itself does not.
    async fn dns(&self, sandbox: &str, probe: &Probe, is_walled_in: bool) -> Checked {
        if !probe.is_a_name() || is_loopback(&probe.host) {
            return Ok(Finding::Skipped("there is no name to look up; give --probe a URL that has one".into()));
        }
        let resolves = |name: String| async move {
            Ok::<_, Refusal>(self.run_line(sandbox, &format!("timeout 8 getent hosts {name}")).await?.code == 0)
        };
        let found = format!("the sandbox looked up {}, which it is not granted", probe.host);
        Ok(match resolves(probe.host.to_string()).await? {
            false => Finding::Ok(format!("{} cannot be looked up with no grant", probe.host)),
            true if resolves(format!("other.{NO_NAME}")).await? => {
                Finding::Ok("the firewall makes up an address for any name".into())
            }
            true if self.accepts("dns") => Finding::Gap(format!("{found}; the account accepts the gap \"dns\"")),
            true if !is_walled_in => self.unenforced(probe, found),
            true => Finding::Failed(found),
        })
    }

    async fn granted(&self, sandbox: &str, probe: &Probe) -> Checked {
        if soon(|| self.reaches(sandbox, probe)).await? {
            return Ok(Finding::Ok(format!("{} is reached with a grant", probe.url)));
        }
        Err(self.run_line(sandbox, &probe.curl("-p")).await?.unexpected("with a grant, curl"))
    }

    /// Tries as a program would, and as one that ignores the proxy's variables.
    async fn reaches(&self, sandbox: &str, probe: &Probe) -> Result<bool, Refusal> {
        let ways = self.proxy_address().map(|_| "-p --noproxy ''").into_iter().chain(["--noproxy '*'"]);
        for options in ways.collect::<Vec<_>>() {
            match self.run_line(sandbox, &probe.curl(options)).await? {
                Output { code: 0, .. } => return Ok(true),
                output if BLOCKED.contains(&output.code) => {}
                output => return Err(output.unexpected("curl")),
            }
        }
        Ok(false)
    }

    /// A rule that did not hold is a gap if the account accepts that it cannot.
    fn unenforced(&self, probe: &Probe, what: String) -> Finding {
        let gaps = ["network", if probe.is_a_name() { "names" } else { "addresses" }];
        match gaps.into_iter().find(|gap| self.accepts(gap)) {
            Some(gap) => Finding::Gap(format!("{what}; the account accepts the gap {gap:?}")),
            None => Finding::Failed(what),
        }
    }

    fn can_grant(&self, host: &HostPattern) -> Result<(), Refusal> {
        self.gateway.config.check_create(self.adapter, &self.provider.account, self.api, Some(vec![host.clone()]))
    }
}

fn is_loopback(host: &HostPattern) -> bool {
    host.network().map_or_else(|| host.to_string() == "localhost", |range| range.addr().is_loopback())
}

/// Taking the probe away from a sandbox that reaches it.
struct Change<'a> {
    examination: &'a Examination<'a>,
    sandbox: &'a str,
    probe: &'a Probe,
    /// What is left granted.
    elsewhere: &'a [HostPattern],
    /// Otherwise the firewall has been seen not to hold, and there is no use in waiting for it to.
    is_walled_in: bool,
}

impl Change<'_> {
    async fn fork(&self) -> Checked {
        let (it, path) = (self.examination, self.examination.scratch("forked"));
        it.run_line(self.sandbox, &format!("touch {path}; sync")).await?;
        let fork = match it.adapter.fork(&it.granting(self.elsewhere), self.sandbox, TTL_SECONDS).await {
            Err(refusal) if !refusal.is_unsupported() => return Ok(Finding::of_unchanged_rules(refusal)),
            made => it.keep(made?).await?,
        };
        if it.run_line(&fork, &format!("test -e {path}")).await?.code != 0 {
            return Err(Refusal::failed("the copy lacks a file of its source"));
        }
        self.is_taken_from(&fork, "a copy of a sandbox").await
    }

    async fn narrow(&self, while_paused: bool) -> Checked {
        let (it, sandbox, narrower) = (self.examination, self.sandbox, self.examination.granting(self.elsewhere));
        if !it.reaches(sandbox, self.probe).await? {
            it.adapter.restate_network(&it.granting(std::slice::from_ref(&self.probe.host)), sandbox).await?;
            it.granted(sandbox, self.probe).await?;
        }
        if while_paused {
            it.adapter.pause(&it.client(sandbox), sandbox).await?;
        }
        // A provider that refuses a change to a paused sandbox can still be given it on the resume.
        let mut changed = it.adapter.restate_network(&narrower, sandbox).await;
        if while_paused {
            changed = it.adapter.resume(&narrower, sandbox).await;
        }
        match changed {
            Ok(()) if while_paused => self.is_taken_from(sandbox, "a sandbox that was paused").await,
            Ok(()) => self.is_taken_from(sandbox, "a running sandbox").await,
            Err(refusal) if while_paused && refusal.kind == sandgate_adapters::Kind::Forbidden => {
                Ok(Finding::Ok(format!("a paused sandbox that cannot be narrowed is not resumed: {refusal}")))
            }
            Err(refusal) => Ok(Finding::of_unchanged_rules(refusal)),
        }
    }

    async fn is_taken_from(&self, sandbox: &str, which: &str) -> Checked {
        let (it, url) = (self.examination, &self.probe.url);
        let is_blocked = || async { Ok(!it.reaches(sandbox, self.probe).await?) };
        Ok(match if self.is_walled_in { soon(is_blocked).await? } else { is_blocked().await? } {
            true => Finding::Ok(format!("{which} loses {url} with its grant")),
            false => it.unenforced(self.probe, format!("{which} still reached {url} after its grant was taken away")),
        })
    }
}
