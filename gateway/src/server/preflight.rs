//! What starting would refuse, found without opening the database, dialling or reading a secret.

use std::path::Path;

use anyhow::{Context, ensure};
use sandgate_identity::Bundle;
use sandgate_policies::Host;

use crate::config::{Config, Text, read_text};
use crate::trust::key_pair;
use crate::upstream::{Dialer, Webhook};

/// Gives the files that the config names and this machine lacks. They may be there only where the gateway runs.
pub async fn preflight(config: &Config) -> anyhow::Result<Vec<String>> {
    check_listeners(config)?;
    check_store(config)?;
    if let Some(Text::Literal(_)) = &config.upstream.proxy {
        Dialer::open(config).await?;
    }
    for name in config.egress.iter().flat_map(|egress| egress.hosts.keys()) {
        Host::parse(name).context("egress.hosts")?;
    }
    for name in config.telemetry.otlp_headers.keys() {
        http::HeaderName::try_from(name).with_context(|| format!("telemetry.otlp_headers.{name}"))?;
    }
    let webhooks = [
        ("audit.forward", config.audit.forward.as_ref().map(|forward| forward.webhook())),
        ("audit.checkpoint_webhook", config.audit.checkpoint_webhook.clone()),
        ("approvals.webhook", config.approvals.webhook.clone()),
        ("alerts.webhook", config.alerts.webhook.clone()),
    ];
    for (name, settings) in &webhooks {
        settings.iter().try_for_each(Webhook::check).context(*name)?;
    }
    check_files(config, webhooks.iter().filter_map(|(_, settings)| settings.as_ref()?.ca_file.as_deref()))
}

fn check_listeners(config: &Config) -> anyhow::Result<()> {
    let (egress, admin) = (config.egress.as_ref().map(|it| it.listen), config.admin.as_ref().map(|it| it.listen));
    let mut all: Vec<_> = [Some(config.listen), egress, admin, config.telemetry.listen].into_iter().flatten().collect();
    while let Some(one) = all.pop() {
        let clashes = |other: &std::net::SocketAddr| {
            other.port() == one.port()
                && (other.ip() == one.ip() || other.ip().is_unspecified() || one.ip().is_unspecified())
        };
        ensure!(one.port() == 0 || !all.iter().any(clashes), "two listeners have the port {}", one.port());
    }
    Ok(())
}

fn check_store(config: &Config) -> anyhow::Result<()> {
    let Text::Literal(url) = &config.database else { return Ok(()) };
    if sandgate_store::Store::check_url(url.trim()).context("database")? {
        ensure!(config.keys.is_some(), "replicas on Postgres must share `keys`: make one with `openssl rand -hex 32`");
    } else {
        ensure!(config.store.replica.is_none(), "store.replica needs a Postgres as the database");
    }
    Ok(())
}

fn check_files<'a>(config: &'a Config, more_roots: impl Iterator<Item = &'a Path>) -> anyhow::Result<Vec<String>> {
    let mut missing = Vec::new();
    let mut read = |file: &Path| {
        let path = config.path(file);
        missing.extend((!path.exists()).then(|| format!("{} is not here, and serving needs it", path.display())));
        path.exists().then(|| read_text(&path)).transpose()
    };
    let (identity, admin) = (&config.identity, config.admin.as_ref());
    let roots = [
        config.upstream.ca_file.as_deref(),
        config.audit.archive.as_ref().and_then(|archive| archive.ca_file.as_deref()),
        config.judge.as_ref().and_then(|judge| judge.ca_file.as_deref()),
        admin.and_then(|admin| admin.client_ca.as_deref()),
        admin.and_then(|admin| admin.oidc.as_ref()?.ca_file.as_deref()),
    ];
    let roots = (roots.into_iter())
        .chain(config.providers.values().map(|provider| provider.ca_file.as_deref()))
        .chain(identity.oidc.iter().map(|issuer| issuer.key_source().ca_file))
        .chain(identity.bundle_endpoints.values().map(|endpoint| endpoint.ca_file.as_deref()))
        .chain(identity.bundles.values().map(|file| Some(file.as_path())));
    for file in roots.flatten().chain(more_roots) {
        read(file)?
            .map(|text| Bundle::parse(text.as_bytes()))
            .transpose()
            .with_context(|| file.display().to_string())?;
    }
    let pairs = [config.tls.as_ref().and_then(|it| it.files()), config.sidecar.as_ref().and_then(|it| it.files())];
    for (certificate, key) in pairs.into_iter().flatten() {
        // The key is a secret, and whoever checks may not be allowed to read it.
        if let (Some(chain), Ok(Some(key))) = (read(certificate)?, read(key)) {
            let pair = key_pair(&chain, &key)
                .and_then(|(chain, key)| Ok(rustls::sign::CertifiedKey::from_der(chain, key, &crate::net::crypto())?));
            pair.with_context(|| certificate.display().to_string())?;
        }
    }
    Ok(missing)
}
