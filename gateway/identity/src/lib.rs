//! SPIFFE identities: checking them, and issuing them from the built-in CA.

mod bundle;
mod ca;
mod jwt;
mod oidc;
mod verifier;
mod x509;

pub use bundle::{Bundle, BundleError, Keys};
pub use ca::{Ca, CaError, Issued, TokenRequest};
pub use oidc::{ClaimSet, Issuer, Person};
pub use verifier::{Identity, Rejected, Verifier, thumbprint};

use spiffe::SpiffeId;

/// The canonical form of a workload's SPIFFE ID, and its trust domain.
pub fn parse_id(text: &str) -> Result<(String, String), Rejected> {
    let id = SpiffeId::new(text).map_err(|error| Rejected::BadId(error.to_string()))?;
    if id.path().is_empty() {
        return Err(Rejected::BadId("it names a trust domain, not a workload in one".into()));
    }
    Ok((id.to_string(), id.trust_domain_name().to_owned()))
}

/// The canonical form of a trust domain's name, given bare or as `spiffe://name`.
pub fn parse_trust_domain(text: &str) -> Result<String, String> {
    let domain = spiffe::TrustDomain::new(text).map_err(|error| format!("{text:?} is not a trust domain: {error}"))?;
    Ok(domain.as_str().to_owned())
}
