//! The rules that span more than one key.

mod warnings;

use std::time::Duration;

use anyhow::{Context, bail, ensure};

use super::{Config, GuardMode, is_loopback};

impl Config {
    /// What serving needs. Administration can do with less.
    pub fn check_complete(&self) -> anyhow::Result<()> {
        if self.is_relay() {
            let unused = !self.providers.is_empty()
                || self.egress.is_some()
                || self.admin.is_some()
                || self.policies.dir.is_some();
            ensure!(!unused, "a sidecar with a central gateway takes no providers, policies, egress or admin");
            return Ok(());
        }
        ensure!(!self.providers.is_empty(), "the config has no [providers.NAME] table");
        let trusts_nobody = self.identity.is_empty() && self.proxies.mesh_domains.is_empty();
        ensure!(!trusts_nobody, "[identity] trusts nobody: give it a ca, bundles, workload_api or oidc");
        Ok(())
    }

    /// Not an error, since a tunnel can bring a sandbox's loopback here.
    pub fn guard_warning(&self) -> Option<String> {
        let egress = self.egress.as_ref().filter(|_| self.guard.mode != GuardMode::Off)?;
        let address = Some(egress.address.unwrap_or(egress.listen)).filter(|address| address.ip().is_loopback())?;
        let (name, _) = self.providers.iter().find(|(name, provider)| {
            let takes_guard = provider.adapter(name).is_ok_and(|adapter| adapter.guest().is_some());
            takes_guard && !provider.api_url.as_ref().is_some_and(is_loopback)
        })?;
        Some(format!(
            "the guard asks the gateway at {address}, which sandboxes of [providers.{name}] cannot reach. Give [egress] an \
             address that they can, or set [guard] mode = \"off\""
        ))
    }

    fn check_certificates(&self) -> anyhow::Result<()> {
        let serving = self.tls.iter().map(|tls| ("tls", &tls.certificate, &tls.key));
        for (table, certificate, key) in
            serving.chain(self.sidecar.iter().map(|sidecar| ("sidecar", &sidecar.certificate, &sidecar.key)))
        {
            ensure!(certificate.is_some() == key.is_some(), "[{table}] takes both certificate and key, or neither");
            ensure!(
                key.is_some() || self.identity.workload_api.is_some(),
                "[{table}] needs certificate and key, or identity.workload_api"
            );
        }
        let Some(sidecar) = &self.sidecar else { return Ok(()) };
        ensure!(
            self.listen.ip().is_loopback() && self.tls.is_none(),
            "a sidecar asks for no credential, so it listens on loopback, with no [tls]"
        );
        ensure!(sidecar.central.as_ref().is_none_or(|url| url.scheme() == "https"), "sidecar.central must be https://");
        if let Some(id) = &sidecar.central_id {
            sandgate_identity::parse_id(id).context("sidecar.central_id")?;
        }
        Ok(())
    }

    pub(super) fn check(&mut self) -> anyhow::Result<()> {
        let mut listeners = self.admin.iter().map(|admin| admin.listen).chain([self.listen]);
        ensure!(
            self.tls.is_some() || self.allow_plaintext || listeners.all(|address| address.ip().is_loopback()),
            "listen or admin.listen is not a loopback address and there is no [tls]: add it, or set allow_plaintext = true if a mesh or \
             load balancer encrypts for you"
        );
        ensure!(
            self.public_url.is_some() || !self.listen.ip().is_unspecified(),
            "public_url is needed when listen is every address: it is where agents are sent"
        );
        let silence = Duration::from_secs(1)..=Duration::from_secs(3600);
        ensure!(silence.contains(&self.upstream.silence), "upstream.silence must be from 1s to 1h");
        ensure!((1..=30 * 86_400).contains(&self.reconcile_every.as_secs()), "reconcile_every must be from 1s to 30d");
        self.audit.check()?;
        self.store.check()?;
        self.limits.check()?;
        self.approvals.check()?;
        self.screening.check()?;
        for (account, prices) in &self.prices {
            ensure!(self.providers.contains_key(account), "[prices.{account}] names no [providers.{account}]");
            prices.check().with_context(|| format!("[prices.{account}]"))?;
        }
        match (&self.policies.dir, &self.policies.bundle, self.policies.bundle_keys.is_empty()) {
            (Some(_), Some(_), _) => bail!("[policies] takes dir or bundle, not both"),
            (_, Some(_), true) | (_, None, false) => bail!("policies.bundle and policies.bundle_keys go together"),
            _ => {}
        }
        self.check_certificates()?;
        let has_prices = self.providers.keys().all(|name| self.prices.contains_key(name));
        self.quotas
            .iter()
            .try_for_each(|(name, quota)| quota.check(has_prices).with_context(|| format!("[quotas.{name}]")))?;
        if let Some(admin) = &self.admin {
            admin.check(&self.identity).context("[admin]")?;
        }
        self.identity.check().context("[identity]")?;
        self.proxies.check().context("[proxies]")?;
        ensure!(
            self.guard.mode == GuardMode::Off || self.egress.is_some(),
            "[guard] needs [egress]: the guard asks the gateway over the egress port. Add it, or set mode = \"off\""
        );
        if let Some(egress) = &self.egress {
            egress.check(self.tls.is_some()).context("[egress]")?;
        }
        for (name, provider) in &mut self.providers {
            provider.check(name, &self.dir).with_context(|| format!("[providers.{name}]"))?;
        }
        super::provider::check_kinds(&self.providers)?;
        self.pools.iter().try_for_each(|(name, pool)| pool.check(self).with_context(|| format!("[pools.{name}]")))
    }
}
