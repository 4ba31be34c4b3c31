//! Step 1: who is calling, by client certificate, by token, or by a credential that the gateway issued.

use std::sync::Arc;

use chrono::Utc;
use sandgate_adapters::{Credential, Kind, Refusal};
use sandgate_identity::{Rejected, thumbprint};
use sandgate_policies::Auth;

use super::{Gateway, Origin, Provider};
use crate::features::proxy_credentials::Presented;
use crate::net::Peer;
use crate::state::Claims;
use crate::telemetry::METRICS;

/// The purpose of the token that a link stands for.
pub(super) const LINK: &str = "link";

/// A credential that has been checked. Its holder may still be unregistered or suspended.
pub struct Identity {
    claims: Arc<Claims>,
    auth: Auth,
    is_proxy_user: bool,
}

pub async fn authenticate(
    gateway: &Gateway,
    origin: &Origin,
    peer: &Peer,
    credential: Option<Credential>,
) -> Result<Identity, Refusal> {
    if let Some(Credential::Identity(token)) = &credential
        && !gateway.config.identity.oidc.is_empty()
    {
        let verified = gateway.trust.verifier().token(token, Utc::now());
        if let Err(Rejected::UnknownKey { issuer: Some(issuer) }) = verified {
            Box::pin(gateway.trust.look_for_new_keys(&issuer)).await;
        }
    }
    let credential = match credential {
        Some(in_url @ (Credential::Link(_) | Credential::Signed { .. })) => {
            Some(Box::pin(token_behind(gateway, origin, in_url)).await.inspect_err(|_| METRICS.unauthenticated())?)
        }
        other => other,
    };
    let (claims, auth) = identify(gateway, origin.kind(), peer, credential).map_err(|cause| {
        METRICS.unauthenticated();
        tracing::debug!(source = %peer.ip, cause, "refused a credential");
        Refusal::new(Kind::Unauthenticated, cause)
    })?;
    Ok(Identity { claims: Arc::new(claims), auth, is_proxy_user: false })
}

/// The issued token that a link or a signed URL stands for.
async fn token_behind(gateway: &Gateway, origin: &Origin, credential: Credential) -> Result<Credential, Refusal> {
    let accounts: Vec<_> = gateway.providers.of_kind(origin.kind()).map(|it| it.account.name.as_str()).collect();
    Ok(match credential {
        Credential::Link(label) => {
            let token = gateway.keys.sign_as_is(&gateway.signed_urls.of_link(&accounts, &label).await?)?;
            Credential::Issued { token, purpose: LINK }
        }
        Credential::Signed { sandbox, purpose, is_signed_with } => {
            let token = gateway.signed_urls.signer(&accounts, sandbox.as_deref(), is_signed_with).await?;
            Credential::Issued { token, purpose }
        }
        other => other,
    })
}

/// For the egress port, where a sandbox presents a credential that the gateway gave it. Also returns its account.
pub async fn authenticate_proxy_user<'a>(
    gateway: &'a Gateway,
    presented: &Presented,
) -> Result<(Identity, &'a Provider), Refusal> {
    let credentials = gateway.proxy_credentials.as_ref().ok_or_else(|| Refusal::failed("there is no egress proxy"))?;
    let claims = credentials.verify(presented).await?;
    let gone = || Refusal::new(Kind::Unauthenticated, "the proxy credential's account is no longer in the config");
    let provider = gateway.providers.named(&claims.account).ok_or_else(gone)?;
    Ok((Identity { is_proxy_user: true, ..Identity::internal(claims) }, provider))
}

impl Identity {
    /// One that the gateway vouches for itself.
    pub(super) fn internal(claims: Claims) -> Self {
        Self { claims: Arc::new(claims), auth: Auth::StandIn, is_proxy_user: false }
    }

    pub(super) fn claims(&self) -> &Arc<Claims> {
        &self.claims
    }

    pub(super) fn is_proxy_user(&self) -> bool {
        self.is_proxy_user
    }

    pub(super) fn auth(&self) -> Auth {
        self.auth
    }
}

fn identify(
    gateway: &Gateway,
    kind: &str,
    peer: &Peer,
    credential: Option<Credential>,
) -> Result<(Claims, Auth), String> {
    let (verifier, now) = (gateway.trust.verifier(), Utc::now());
    let certified = (!peer.certificates.is_empty()).then(|| verifier.certificate(&peer.certificates, now));
    let certified = certified.transpose().map_err(|rejected| rejected.to_string())?;
    let certified = certified.as_ref().map(|identity| &identity.id).or(peer.mesh.as_ref().map(|mesh| &mesh.id));
    let (claims, auth) = match (credential, certified) {
        (Some(Credential::Issued { token, purpose }), _) => {
            let claims = gateway.keys.verify(&token, &format!("{kind}:{purpose}"));
            (
                claims.ok_or(
                    "the sandbox's access token has expired, or is not one that this gateway issued for this use. \
                     Connecting to the sandbox again gives a new one",
                )?,
                Auth::StandIn,
            )
        }
        // With a certificate, the SDK's key slot may hold any filler that is not a JWT.
        (Some(Credential::Identity(token)), _) if certified.is_none() || token.starts_with("eyJ") => {
            let identity = verifier.token(&token, now).map_err(explain)?;
            let (agent, person, bound_to) = (identity.id.clone(), identity.person.clone(), identity.bound_to.clone());
            (Claims { agent, person, bound_to, ..Claims::default() }, Auth::Jwt)
        }
        (_, Some(id)) => (Claims { agent: id.clone(), ..Claims::default() }, Auth::X509),
        (_, None) => {
            return Err(
                "the call has no identity: put a JWT-SVID in the SDK's API key, or use a client certificate".into()
            );
        }
    };
    let shown = || peer.certificates.first().map(|leaf| thumbprint(leaf)).or_else(|| peer.mesh.clone()?.thumbprint);
    if claims.bound_to.is_some() && claims.bound_to != shown() {
        return Err("the token is bound to a client certificate that this connection did not present".into());
    }
    match certified {
        Some(id) if *id != claims.agent => Err("the client certificate and the token name different agents".into()),
        Some(_) => Ok((claims, Auth::X509)),
        None if gateway.config.tls.as_ref().is_some_and(|tls| tls.require_client_certificate) => {
            Err("this gateway requires a client certificate".into())
        }
        None => Ok((claims, auth)),
    }
}

fn explain(rejected: Rejected) -> String {
    match rejected {
        Rejected::Expired => format!(
            "{rejected}. Get a new token from its issuer (for the built-in CA, `sandgate agents token ID`), or start the \
             agent with `sandgate run`, which renews it"
        ),
        _ => rejected.to_string(),
    }
}
