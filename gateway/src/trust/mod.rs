//! Whom the gateway trusts, and the certificate that it shows itself. Both follow their sources while it runs.

mod by_spiffe_id;
mod certificate;
mod federation;
mod oidc;
mod workload;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Error};
use arc_swap::{ArcSwap, ArcSwapOption};
use chrono::Utc;
use parking_lot::Mutex;
use rustls::sign::CertifiedKey;
use sandgate_identity::{Bundle, Ca, Verifier, parse_trust_domain};

pub use self::by_spiffe_id::BySpiffeId;
pub use self::certificate::{OwnCertificate, key_pair};
pub use self::oidc::{Discovery, Oidc};
use crate::config::{Config, read_text};

/// Each bundle's trust domain, origin and text.
type Texts = Vec<(String, String, String)>;
type Bundles = Vec<(String, Bundle)>;

pub struct Trust {
    config: Arc<Config>,
    verifier: ArcSwap<Verifier>,
    sources: Mutex<Sources>,
    issuers: Vec<Oidc>,
    /// The Workload API's X.509-SVID for this process.
    svid: Arc<ArcSwapOption<CertifiedKey>>,
}

#[derive(Default)]
struct Sources {
    texts: Texts,
    files: Bundles,
    /// From bundle endpoints, each with when it is due again. It takes the place of its domain's file.
    fetched: HashMap<String, (Bundle, Instant)>,
    workload_roots: Bundles,
    workload_keys: Bundles,
}

impl Trust {
    pub async fn open(config: &Arc<Config>) -> anyhow::Result<Arc<Self>> {
        let mut issuers = Vec::new();
        for settings in &config.identity.oidc {
            issuers.push(Oidc::open(config, &settings.issuer(&config.identity.audience), settings.key_source()).await?);
        }
        let verifier = ArcSwap::from_pointee(Verifier::new(String::new(), HashMap::new(), Vec::new()));
        let trust = Arc::new(Self {
            config: config.clone(),
            verifier,
            sources: Mutex::default(),
            issuers,
            svid: Arc::default(),
        });
        trust.refresh_files()?;
        trust.change(|_| ());
        if let Some(socket) = &config.identity.workload_api {
            workload::follow(trust.clone(), socket.clone()).await?;
        }
        Ok(trust)
    }

    pub fn verifier(&self) -> arc_swap::Guard<Arc<Verifier>> {
        self.verifier.load()
    }

    pub fn refresh_files(&self) -> anyhow::Result<()> {
        let texts = read(&self.config)?;
        if self.sources.lock().texts != texts {
            let parse = |(domain, origin, text): &(String, String, String)| {
                Ok((domain.clone(), Bundle::parse(text.as_bytes()).context(origin.clone())?))
            };
            let files = texts.iter().map(parse).collect::<anyhow::Result<_>>()?;
            self.change(|sources| {
                sources.texts = texts;
                sources.files = files;
            });
        }
        Ok(())
    }

    /// Fetches the keys of the issuers whose copy is old.
    pub async fn refresh_issuers(&self) -> anyhow::Result<()> {
        let fetched = futures_util::future::join_all(self.issuers.iter().map(Oidc::refresh)).await;
        if fetched.iter().any(|fetched| matches!(fetched, Ok(true))) {
            self.change(|_| ());
        }
        fetched.into_iter().try_for_each(|fetched| fetched.map(drop))
    }

    /// For a token with a key id that is not known: the issuer may have a new key.
    pub async fn look_for_new_keys(&self, issuer: &str) {
        for known in self.issuers.iter().filter(|known| known.issuer().url == issuer) {
            known.look_for_new_keys(|| self.change(|_| ())).await;
        }
    }

    fn change(&self, edit: impl FnOnce(&mut Sources)) {
        let (mut sources, mut domains) = (self.sources.lock(), HashMap::<_, Bundle>::new());
        edit(&mut sources);
        domains.extend(sources.fetched.iter().map(|(domain, (bundle, _))| (domain.clone(), bundle.clone())));
        let files = sources.files.iter().filter(|(domain, _)| !sources.fetched.contains_key(domain));
        for (domain, bundle) in files.chain(&sources.workload_roots).chain(&sources.workload_keys) {
            domains.entry(domain.clone()).or_default().merge(bundle.clone());
        }
        let issuers = self.issuers.iter().map(|known| Arc::unwrap_or_clone(known.issuer())).collect();
        self.verifier.store(Arc::new(Verifier::new(self.config.identity.audience.clone(), domains, issuers)));
    }
}

pub fn open_ca(config: &Config) -> anyhow::Result<Ca> {
    let ca = config.identity.ca.as_ref().context("the config has no built-in CA: add [identity.ca]")?;
    Ok(Ca::open(&config.path(&ca.dir), &ca.trust_domain)?)
}

fn read(config: &Config) -> anyhow::Result<Texts> {
    let mut texts = Texts::new();
    if let Some(ca) = &config.identity.ca {
        texts.push((ca.trust_domain.clone(), "the built-in CA".into(), open_ca(config)?.bundle_json(Utc::now())?));
    }
    for (domain, file) in &config.identity.bundles {
        texts.push((
            parse_trust_domain(domain).map_err(Error::msg)?,
            file.display().to_string(),
            read_text(&config.path(file))?,
        ));
    }
    Ok(texts)
}
