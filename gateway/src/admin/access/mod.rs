//! Who is using the admin API. People sign in by token, client certificate or OIDC. An agent's identity never does.

mod browser;
mod journal;
mod role;
mod roles;
mod session;
mod single_sign_on;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use chrono::Utc;
use http::{HeaderMap, Method, StatusCode};
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use sandgate_identity::{Bundle, ClaimSet, Rejected};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

pub use self::browser::routes;
use self::journal::Journal;
pub use self::journal::SIGN_IN;
pub use self::role::{ACTIONS, Role};
pub use self::roles::Roles;
use self::session::{Credential, TERMINAL_PREFIX};
pub use self::session::{new_terminal_secret, session_id};
use super::{Administrator, Problem};
use crate::config::{self, KeySource, read_text};
use crate::net::{Peer, crypto};
use crate::pipeline::Gateway;
use crate::state::Secret;
use crate::trust::Oidc;

const SHORTEST_TOKEN: usize = 32;
const USUAL_SESSION: Duration = Duration::from_secs(8 * 3600);

pub struct Access {
    pub roles: Roles,
    pub journal: Journal,
    pub gateway: Arc<Gateway>,
    tokens: Vec<(Administrator, Secret)>,
    client_ca: Option<Arc<dyn ClientCertVerifier>>,
    oidc: Option<Oidc>,
    session_life: Duration,
}

impl Access {
    pub async fn open(gateway: &Arc<Gateway>, settings: &config::Admin) -> anyhow::Result<Self> {
        let (config, mut tokens) = (&gateway.config, Vec::new());
        for (name, token) in &settings.tokens {
            let secret = Secret::open(&token.value, &config.dir).await.with_context(|| format!("tokens.{name}"))?;
            ensure!(secret.get().len() >= SHORTEST_TOKEN, "tokens.{name} is shorter than {SHORTEST_TOKEN} characters");
            tokens.push((Administrator { name: name.clone(), groups: token.groups.clone() }, secret));
        }
        let mut client_ca = None;
        if let Some(file) = &settings.client_ca {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(
                Bundle::parse(read_text(&config.path(file))?.as_bytes()).context("client_ca")?.roots().to_vec(),
            );
            client_ca = Some(WebPkiClientVerifier::builder_with_provider(roots.into(), crypto()).build()?);
        }
        let oidc = match &settings.oidc {
            Some(oidc) => Some(
                Oidc::open(
                    config,
                    &oidc.issuer(),
                    KeySource { ca_file: oidc.ca_file.as_deref(), ..KeySource::default() },
                )
                .await?,
            ),
            None => None,
        };
        let (roles, journal) = (Roles::open(config)?, Journal::new(gateway.records.clone()));
        journal.roles_are(roles.describe(config), None);
        let session_life = settings.session.unwrap_or(USUAL_SESSION);
        Ok(Self { roles, journal, gateway: gateway.clone(), tokens, client_ca, oidc, session_life })
    }

    pub async fn refresh(&self) -> anyhow::Result<()> {
        for (_, token) in &self.tokens {
            token.refresh().await?;
        }
        let config = &self.gateway.config;
        let refreshed = self.roles.refresh(config);
        self.journal.roles_are(self.roles.describe(config), refreshed.as_ref().err().map(|error| format!("{error:#}")));
        refreshed
    }

    pub async fn refresh_issuer(&self) -> anyhow::Result<()> {
        match &self.oidc {
            Some(oidc) => oidc.refresh().await.map(drop),
            None => Ok(()),
        }
    }

    pub async fn identify(&self, method: &Method, headers: &HeaderMap, peer: &Peer) -> Result<Administrator, Problem> {
        let bearer = headers.get("authorization").and_then(|value| value.to_str().ok()?.split_once(' '));
        let (how, found) = match bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
            Some((_, secret)) if secret.starts_with(TERMINAL_PREFIX) => {
                let ended = || unknown("the session has ended: run `sandgate login` again");
                return self.session(secret.trim()).await?.ok_or_else(ended);
            }
            Some((_, token)) => ("token", self.credential(token.trim()).await.and_then(|it| self.person(&it))),
            None => {
                // A browser sends a cookie and a certificate by itself, whichever site made it ask.
                browser::refuse_forgery(method, headers)?;
                if let Some(cookie) = browser::cookie(browser::SESSION, headers)
                    && let Some(person) = self.session(cookie).await?
                {
                    return Ok(person);
                }
                if peer.certificates.is_empty() {
                    return Err(unknown("sign in, or send a bearer token or a client certificate"));
                }
                let stranger = || unknown("the client certificate is not a person's from admin.client_ca");
                ("certificate", self.by_certificate(&peer.certificates).ok_or_else(stranger))
            }
        };
        match &found {
            Ok(person) => self.journal.credential_used(person, how, peer.ip),
            Err(problem) => self.journal.sign_in_failed(peer.ip, &problem.detail),
        }
        found
    }

    /// What a bearer token proves, as an admin token or as an ID token. Tokens are compared by their hashes.
    async fn credential(&self, token: &str) -> Result<Credential, Problem> {
        if self.gateway.trust.verifier().token(token, Utc::now()).is_ok() {
            return Err(unknown("an agent's identity cannot use the admin API"));
        }
        let own = Credential::Token(session_id(token));
        if token.len() >= SHORTEST_TOKEN && self.holder_of(&own).is_some() {
            return Ok(own);
        }
        self.credential_in(&self.id_claims(token).await?)
    }

    async fn id_claims(&self, token: &str) -> Result<ClaimSet, Problem> {
        let oidc =
            self.oidc.as_ref().filter(|_| token.contains('.')).ok_or_else(|| unknown("the token is not known"))?;
        let verify = || oidc.issuer().claims(token, Utc::now());
        if let Err(Rejected::UnknownKey { .. }) = verify() {
            oidc.look_for_new_keys(|| ()).await;
        }
        verify().map_err(unknown)
    }

    fn credential_in(&self, claims: &ClaimSet) -> Result<Credential, Problem> {
        let settings = self.sign_in().ok_or_else(|| unknown("the token is not known"))?;
        let issuer = settings.issuer();
        let mut person =
            issuer.person(claims, settings.groups_claim.as_deref().unwrap_or("groups")).map_err(unknown)?;
        // An issuer may list them in another order each time.
        person.groups.sort();
        Ok(Credential::Oidc { issuer: issuer.url, person: Administrator { name: person.name, groups: person.groups } })
    }

    /// The common name is the person, and the organisational units are their groups.
    fn by_certificate(&self, chain: &[CertificateDer]) -> Option<Administrator> {
        let (leaf, rest) = chain.split_first()?;
        self.client_ca.as_ref()?.verify_client_cert(leaf, rest, UnixTime::now()).ok()?;
        let (_, leaf) = X509Certificate::from_der(leaf).ok()?;
        let names = leaf.subject_alternative_name().ok()?.into_iter().flat_map(|names| &names.value.general_names);
        if names
            .into_iter()
            .any(|name| matches!(name, GeneralName::URI(uri) if spiffe::spiffe_id::uri_has_spiffe_scheme(uri)))
        {
            return None;
        }
        let groups =
            leaf.subject().iter_organizational_unit().flat_map(|unit| unit.as_str()).map(str::to_owned).collect();
        Some(Administrator { name: leaf.subject().iter_common_name().next()?.as_str().ok()?.to_owned(), groups })
    }

    fn sign_in(&self) -> Option<&config::SignIn> {
        self.gateway.config.admin.as_ref()?.oidc.as_ref()
    }
}

fn unknown(detail: impl ToString) -> Problem {
    Problem::new(StatusCode::UNAUTHORIZED, detail)
}
