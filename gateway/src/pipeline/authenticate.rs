//! Who is calling: by client certificate, by token, or by a stand-in that the gateway issued.

use std::net::IpAddr;
use std::sync::Arc;

use chrono::Utc;
use rustls::pki_types::CertificateDer;
use sandgate_adapters::wire::Request;
use sandgate_adapters::{Adapter, Credential, Kind, Refusal, Site};
use sandgate_audit::DecisionRecord;
use sandgate_identity::{Rejected, thumbprint};
use sandgate_policies::Auth;
use sandgate_registry::{Admitted, NotAdmitted};

use super::record::store_refusal;
use super::{Principal, Scope};
use crate::state::{Gateway, StandIn};
use crate::telemetry::{METRICS, Trace};

/// The other end of a connection.
pub struct Peer {
    pub ip: IpAddr,
    /// Leaf first. The handshake has proved only that the peer holds the leaf's key.
    pub certificates: Vec<CertificateDer<'static>>,
}

pub struct Arrived {
    pub gateway: Arc<Gateway>,
    pub adapter: Arc<dyn Adapter>,
    pub peer: Arc<Peer>,
    pub site: Arc<Site>,
    pub credential: Option<Credential>,
    pub request: Request,
}

pub struct Authenticated {
    pub(super) scope: Scope,
    pub(super) request: Request,
}

pub async fn authenticate(
    Arrived { gateway, adapter, peer, site, credential, request }: Arrived,
) -> Result<Authenticated, Refusal> {
    let (kind, trace) = (adapter.describe().kind, Trace::continuing(request.headers()));
    if let Some(Credential::Identity(token)) = credential.as_ref().filter(|_| !gateway.config.identity.oidc.is_empty())
    {
        let verified = gateway.trust.verifier().token(token, Utc::now());
        if let Err(Rejected::UnknownKey { issuer: Some(issuer) }) = verified {
            gateway.trust.look_for_new_keys(&issuer).await;
        }
    }
    let (claims, auth) = identify(&gateway, kind, &peer, credential).map_err(|cause| {
        METRICS.unauthenticated();
        tracing::debug!(source = %peer.ip, cause, "refused a credential");
        Refusal::new(Kind::Unauthenticated, cause)
    })?;
    let route = format!("{} {}", request.method(), request.uri().path());
    let admitted = admit(&gateway, &claims, kind, &route).await?;
    let mut scope = Scope::new(gateway, adapter, Principal::new(admitted, auth, claims), peer.ip, trace);
    (scope.route, scope.site) = (route, site);
    scope.take_place().await?;
    Ok(Authenticated { scope, request })
}

/// A valid identity still has to be active in the registry. One that is not is refused on the record.
pub async fn admit(gateway: &Gateway, claims: &StandIn, provider: &str, attempt: &str) -> Result<Admitted, Refusal> {
    let registry = &gateway.records.registry;
    let mut admitted = registry.admit(&claims.agent, Utc::now());
    // It may have been registered or resumed a moment ago, through another process.
    if admitted.is_err() && registry.catch_up().await.is_ok() {
        admitted = registry.admit(&claims.agent, Utc::now());
    }
    let cause = match admitted {
        Ok(admitted) => return Ok(admitted),
        Err(cause) => cause,
    };
    if cause == NotAdmitted::Unregistered {
        let _ = registry.note_pending(&claims.agent).await;
    }
    let record = DecisionRecord {
        person: claims.person.clone(),
        sandbox: claims.sandbox.clone(),
        ..DecisionRecord::new(&claims.agent, provider, "unknown", attempt.to_owned())
    };
    Err(store_refusal(
        gateway,
        &Trace::default(),
        record,
        Refusal::forbidden(format!("the agent {} {cause}", claims.agent)),
    )
    .await)
}

fn identify(
    gateway: &Gateway,
    kind: &str,
    peer: &Peer,
    credential: Option<Credential>,
) -> Result<(StandIn, Auth), String> {
    let (verifier, now) = (gateway.trust.verifier(), Utc::now());
    let certified = (!peer.certificates.is_empty()).then(|| verifier.certificate(&peer.certificates, now));
    let certified = certified.transpose().map_err(|rejected| rejected.to_string())?;
    let claims = match (credential, &certified) {
        (Some(Credential::Issued { token, purpose }), _) => {
            let claims = gateway.keys.verify(&token, &format!("{kind}:{purpose}"));
            (
                claims.ok_or("the sandbox's access token is not one that this gateway issued for this use")?,
                Auth::StandIn,
            )
        }
        // With a certificate, the SDK's key slot may hold any filler that is not a JWT.
        (Some(Credential::Identity(token)), _) if certified.is_none() || token.starts_with("eyJ") => {
            let identity = verifier.token(&token, now).map_err(|rejected| rejected.to_string())?;
            let (agent, person, bound_to) = (identity.id.clone(), identity.person.clone(), identity.bound_to.clone());
            (StandIn { agent, person, bound_to, ..StandIn::default() }, Auth::Jwt)
        }
        (_, Some(identity)) => (StandIn { agent: identity.id.clone(), ..StandIn::default() }, Auth::X509),
        (_, None) => {
            return Err(
                "the call has no identity: put a JWT-SVID in the SDK's API key, or use a client certificate".into()
            );
        }
    };
    let (claims, auth) = claims;
    if claims.bound_to.is_some() && claims.bound_to != peer.certificates.first().map(|leaf| thumbprint(leaf)) {
        return Err("the token is bound to a client certificate that this connection did not present".into());
    }
    match certified {
        Some(identity) if identity.id != claims.agent => {
            Err("the client certificate and the token name different agents".into())
        }
        Some(_) => Ok((claims, Auth::X509)),
        None if gateway.config.tls.as_ref().is_some_and(|tls| tls.require_client_certificate) => {
            Err("this gateway requires a client certificate".into())
        }
        None => Ok((claims, auth)),
    }
}
