//! Turns a token or a certificate chain into the identity that it proves.

use std::collections::HashMap;
use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use chrono::{DateTime, Utc};
use parking_lot::RwLock;
use rustls::pki_types::CertificateDer;

use crate::jwt::Unverified;
use crate::{Bundle, Issuer, parse_id, x509};

const REMEMBERED: usize = 100_000;

/// Fixed once built: when a bundle changes a new verifier takes over, and remembers nothing.
pub struct Verifier {
    audience: String,
    domains: HashMap<String, Bundle>,
    issuers: Vec<Issuer>,
    /// Signature checks are most of a call's cost, so each credential gets one, by its digest.
    proven: RwLock<HashMap<Vec<u8>, Arc<Identity>>>,
}

#[derive(Debug, PartialEq)]
pub struct Identity {
    pub id: String,
    /// The person that the agent acts for.
    pub person: Option<String>,
    /// The thumbprint of the only client certificate that this token may come with.
    pub bound_to: Option<String>,
    pub expires: DateTime<Utc>,
}

/// No variant quotes the credential.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Rejected {
    #[error("the token is malformed: {0}")]
    Malformed(&'static str),
    #[error("the token is not signed with an algorithm that JWT-SVIDs allow")]
    Algorithm,
    #[error("the token's signing key is not in the trust bundle")]
    UnknownKey { issuer: Option<String> },
    #[error("the token's signature is wrong")]
    Signature,
    #[error("the token's audience does not include {0:?}")]
    Audience(String),
    #[error("the token's {0:?} claim is missing or not accepted")]
    Claim(String),
    #[error("the token's issuer {0:?} is not listed under [[identity.oidc]]")]
    Issuer(String),
    #[error("the credential has expired")]
    Expired,
    #[error("the credential is not valid yet")]
    NotYetValid,
    #[error("the SPIFFE ID is not valid: {0}")]
    BadId(String),
    #[error("the trust domain {0} is not trusted")]
    TrustDomain(String),
    #[error("the client certificate is not a valid X.509-SVID: {0}")]
    Certificate(&'static str),
}

impl Verifier {
    pub fn new(audience: String, domains: HashMap<String, Bundle>, issuers: Vec<Issuer>) -> Self {
        Self { audience, domains, issuers, proven: RwLock::default() }
    }

    pub fn token(&self, token: &str, now: DateTime<Utc>) -> Result<Arc<Identity>, Rejected> {
        self.remembering("token", [token.as_bytes()], now, || {
            let token = Unverified::read(token)?;
            let issuer = token.claims.iss.as_ref();
            let tried = self.issuers.iter().filter(|known| issuer == Some(&known.url));
            // An issuer may be listed more than once. The entry that has the token's key says best what is wrong.
            let best = tried.map(|known| known.workload(token.clone(), now)).min_by_key(|tried| match tried {
                Ok(_) => 0,
                Err(Rejected::UnknownKey { .. }) => 2,
                Err(_) => 1,
            });
            best.unwrap_or_else(|| self.svid(token, now))
        })
    }

    fn svid(&self, token: Unverified, now: DateTime<Utc>) -> Result<Identity, Rejected> {
        let (subject, actor) = (&token.claims.sub, token.claims.act.as_ref());
        let claimed = actor.map_or(subject, |actor| &actor.sub);
        if let Some(issuer) = token.claims.iss.as_ref().filter(|_| !claimed.starts_with("spiffe:")) {
            return Err(Rejected::Issuer(issuer.chars().take(200).collect()));
        }
        if token.token_type().is_some_and(|kind| !["JWT", "JOSE"].contains(&kind)) {
            return Err(Rejected::Malformed("its typ header is neither JWT nor JOSE"));
        }
        let ((id, bundle), person) = (self.bundle_for(claimed)?, actor.map(|_| subject.clone()));
        let (claims, expires) = token.verify(&bundle.keys, &self.audience, now)?;
        Ok(Identity { id, person, bound_to: claims.cnf.map(|cnf| cnf.certificate), expires })
    }

    /// `chain` starts with the leaf, whose key the TLS handshake has proved.
    pub fn certificate(&self, chain: &[CertificateDer], now: DateTime<Utc>) -> Result<Arc<Identity>, Rejected> {
        self.remembering("chain", chain.iter().map(AsRef::as_ref), now, || {
            let leaf = chain.first().ok_or(Rejected::Certificate("there is none"))?;
            let (id, bundle) = self.bundle_for(&x509::claimed_id(leaf)?)?;
            Ok(Identity { id, person: None, bound_to: None, expires: x509::verify_path(chain, bundle, now)? })
        })
    }

    /// A bundle vouches only for its own trust domain.
    fn bundle_for(&self, claimed: &str) -> Result<(String, &Bundle), Rejected> {
        let (id, domain) = parse_id(claimed)?;
        Ok((id, self.domains.get(&domain).ok_or(Rejected::TrustDomain(domain))?))
    }

    fn remembering<'a>(
        &self,
        kind: &str,
        credential: impl IntoIterator<Item = &'a [u8]>,
        now: DateTime<Utc>,
        verify: impl FnOnce() -> Result<Identity, Rejected>,
    ) -> Result<Arc<Identity>, Rejected> {
        let mut key = Context::new(&SHA256);
        key.update(kind.as_bytes());
        for part in credential {
            key.update(&part.len().to_be_bytes());
            key.update(part);
        }
        let key = key.finish();
        if let Some(known) = self.proven.read().get(key.as_ref()).filter(|known| now < known.expires) {
            return Ok(known.clone());
        }
        let identity = Arc::new(verify()?);
        let mut proven = self.proven.write();
        if proven.len() >= REMEMBERED {
            proven.clear();
        }
        proven.insert(key.as_ref().to_vec(), identity.clone());
        Ok(identity)
    }
}

/// A certificate's `x5t#S256`.
pub fn thumbprint(der: &[u8]) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, der))
}
