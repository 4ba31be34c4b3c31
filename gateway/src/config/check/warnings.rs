//! What a valid config should still be told: above all, of an account that can make no sandbox.

use std::sync::Arc;

use sandgate_adapters::{Account, Adapter, Network, NetworkRequest, Proxy, Refusal};
use sandgate_policies::{Agent, HostPattern, PolicySet, Reach};

use crate::config::{Config, GuardMode, Provider};

const GAP: &str = "guard";

impl Config {
    /// Each account is tried for an agent of each of its groups, or else for one of no group.
    pub fn account_warnings(&self, policies: &PolicySet) -> Vec<String> {
        let mut warnings = Vec::new();
        for (name, settings) in &self.providers {
            let Ok(adapter) = settings.adapter(name) else { continue };
            let Ok(account) = settings.account(name, &*adapter, self.upstream.silence) else { continue };
            let groups = settings.groups.iter().map(Some).chain(settings.groups.is_empty().then_some(None));
            for (group, api) in groups.flat_map(|group| adapter.apis().iter().map(move |api| (group, api))) {
                let agent = Arc::new(Agent { groups: group.cloned().into_iter().collect(), ..Agent::default() });
                if let Err(cause) = self.check_create(&*adapter, &account, api, self.grant(policies, &agent)) {
                    let whom = group.map_or("an agent of no group".to_owned(), |group| format!("the group {group}"));
                    let sandbox = format!("{api} sandbox");
                    warnings.push(format!("[providers.{name}] can make no {} for {whom}: {cause}", sandbox.trim()));
                }
            }
            warnings.extend(self.why_nothing_runs(&*adapter, settings).map(|why| {
                format!(
                    "[providers.{name}] can run no command, since the guard is enforced and {why}. An operator can \
                         accept that with accept_gaps = [\"{GAP}\"]"
                )
            }));
        }
        warnings
    }

    /// The hosts that an agent's sandboxes may reach. `None` is all of them.
    pub fn grant(&self, policies: &PolicySet, agent: &Arc<Agent>) -> Option<Vec<HostPattern>> {
        match policies.reach(agent) {
            Reach::Only(hosts) if !self.policies.shadow => Some(hosts),
            _ => None,
        }
    }

    /// Refuses as the account would refuse every create of an agent that is granted these hosts. Nothing is sent.
    pub fn check_create(
        &self,
        adapter: &dyn Adapter,
        account: &Account,
        api: &str,
        hosts: Option<Vec<HostPattern>>,
    ) -> Result<(), Refusal> {
        let uses_proxy = self.providers.get(&account.name).is_some_and(|settings| settings.egress_proxy != Some(false));
        let proxy = self.egress.as_ref().filter(|_| uses_proxy).map(|egress| {
            let address = egress.address.unwrap_or(egress.listen);
            Proxy {
                address: address.to_string(),
                ips: vec![address.ip()],
                username: "any".into(),
                password: "any".into(),
            }
        });
        adapter.check_create(api, &Network { hosts, proxy, requested: NetworkRequest::default() }, account)
    }

    fn why_nothing_runs(&self, adapter: &dyn Adapter, settings: &Provider) -> Option<&'static str> {
        match (adapter.guest(), settings.egress_proxy) {
            _ if self.guard.mode != GuardMode::Enforce
                || !adapter.is_proxied()
                || settings.accept_gaps.contains(GAP) =>
            {
                None
            }
            (None, _) => Some("cannot be installed at this provider"),
            (_, Some(false)) => Some("needs the egress port, which egress_proxy = false closes"),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_account_that_can_make_no_sandbox_is_named_with_the_way_out() {
        let dir = tempfile::tempdir().unwrap();
        let accounts = ["beam", "daytona", "e2b", "sprites", "vercel"];
        let accounts = accounts.map(|name| format!("providers.{name}.api_key = {{ env = \"KEY\" }}\n")).concat();
        std::fs::write(dir.path().join("sandgate.toml"), accounts + "egress.listen = \"192.0.2.1:3128\"").unwrap();
        let config = Config::load(&dir.path().join("sandgate.toml")).unwrap();
        let warnings = config.account_warnings(&PolicySet::default_packs().unwrap());
        let expected = [
            ("[providers.beam] can make no sandbox", r#"["token"]"#),
            ("[providers.daytona] can make no v0 sandbox", r#"["dns"]"#),
            ("[providers.sprites] can make no sandbox", "egress_proxy = false"),
            ("[providers.vercel] can make no sandbox", "options.team_id"),
        ];
        assert_eq!(warnings.len(), expected.len(), "{warnings:#?}");
        for (warning, (start, way_out)) in warnings.iter().zip(expected) {
            assert!(warning.starts_with(start) && warning.contains(way_out), "{warning}");
        }
    }
}
