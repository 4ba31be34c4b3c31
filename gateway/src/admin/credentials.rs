//! Tokens and certificates from the built-in CA.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use http::StatusCode;
use sandgate_identity::Ca;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::agents::entry_id;
use super::authorize::Asking;
use super::{Admin, Administrator, Problem};
use crate::trust::open_ca;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    pub ttl_seconds: u64,
    pub person: Option<String>,
    pub certificate_thumbprint: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CertificateRequest {
    pub ttl_seconds: u64,
    /// PEM. With it, the key never leaves its holder.
    pub csr: Option<String>,
    #[serde(default)]
    pub hosts: Vec<String>,
}

pub async fn token(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Path(id): Path<String>,
    Json(asked): Json<TokenRequest>,
) -> Result<Json<Value>, Problem> {
    let (ttl, person) = (Duration::from_secs(asked.ttl_seconds), asked.person.as_deref());
    if let Some(person) = person {
        let agent = admin.records.registry.principal(&entry_id(&id)?);
        if !asking.role.clone().acting_for(person).allows("actForPerson", Some(&agent)) {
            return Err(asking.refuse("actForPerson", &agent.id, &format!("for {person:.200} with this agent")));
        }
    }
    check_life(ttl, admin.config.admin.as_ref().and_then(|settings| settings.longest_token), "token")?;
    let summary = format!(
        "for {}{}",
        humantime::format_duration(ttl),
        person.map(|person| format!(", acting for {person}")).unwrap_or_default()
    );
    let issue = async {
        let (audience, bound_to) = (&admin.config.identity.audience, asked.certificate_thumbprint.as_deref());
        let token = ca(&admin)?.token(&sandgate_identity::TokenRequest { id: &id, audience, ttl, person, bound_to });
        Ok(Json(json!({"token": token.map_err(Problem::invalid)?})))
    };
    admin.change(&asking.person, ("issueToken", &id, summary), issue).await
}

pub async fn certificate(
    State(admin): State<Arc<Admin>>,
    Extension(asking): Extension<Asking>,
    Path(id): Path<String>,
    Json(asked): Json<CertificateRequest>,
) -> Result<Json<Value>, Problem> {
    let ttl = Duration::from_secs(asked.ttl_seconds);
    // With a host's name, its holder could pose as the gateway.
    if !asked.hosts.is_empty() {
        asking.require("issueCredentials", None)?;
    }
    check_life(ttl, admin.config.admin.as_ref().and_then(|settings| settings.longest_certificate), "certificate")?;
    let issue = async {
        let ca = ca(&admin)?;
        let (certificate, key) = match &asked.csr {
            Some(_) if !asked.hosts.is_empty() => {
                return Err(Problem::invalid("a signing request cannot be given hosts"));
            }
            Some(csr) => (ca.sign_request(&id, csr, ttl).map_err(Problem::invalid)?, None),
            None => ca
                .certificate(&id, &asked.hosts, ttl)
                .map(|issued| (issued.certificate, Some(issued.key)))
                .map_err(Problem::invalid)?,
        };
        Ok(Json(json!({"certificate": certificate, "key": key, "bundle": ca.bundle_pem(chrono::Utc::now())})))
    };
    let summary = format!("for {} {}", humantime::format_duration(ttl), asked.hosts.join(" "));
    admin.change(&asking.person, ("issueCertificate", &id, summary.trim_end().to_owned()), issue).await
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rotation {
    pub notice_seconds: u64,
    pub overlap_seconds: u64,
}

pub async fn rotate(
    State(admin): State<Arc<Admin>>,
    Extension(by): Extension<Administrator>,
    Json(asked): Json<Rotation>,
) -> Result<Json<Value>, Problem> {
    let (notice, overlap) = (Duration::from_secs(asked.notice_seconds), Duration::from_secs(asked.overlap_seconds));
    let summary = format!(
        "signs in {}, with {} of overlap",
        humantime::format_duration(notice),
        humantime::format_duration(overlap)
    );
    admin
        .change(&by, ("rotateCa", "", summary), async { ca(&admin)?.rotate(notice, overlap).map_err(Problem::invalid) })
        .await?;
    bundle(State(admin)).await
}

pub async fn bundle(State(admin): State<Arc<Admin>>) -> Result<Json<Value>, Problem> {
    let text = ca(&admin)?.bundle_json(chrono::Utc::now()).map_err(Problem::unavailable)?;
    serde_json::from_str(&text).map(Json).map_err(Problem::unavailable)
}

fn check_life(ttl: Duration, longest: Option<Duration>, kind: &str) -> Result<(), Problem> {
    match longest.filter(|longest| ttl > *longest).map(humantime::format_duration) {
        Some(longest) => Err(Problem::invalid(format!(
            "a {kind} can last at most {longest} (admin.longest_{kind}); ask for a shorter ttl"
        ))),
        None => Ok(()),
    }
}

fn ca(admin: &Admin) -> Result<Ca, Problem> {
    open_ca(&admin.config).map_err(|error| Problem::new(StatusCode::CONFLICT, format!("{error:#}")))
}
