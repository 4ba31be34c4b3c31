//! Signed links to a port, and signed file URLs. They have the gateway's signature, and lead through it.

use std::time::Duration;

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use chrono::{DateTime, SecondsFormat, Utc};
use http::StatusCode;
use http::request::Parts;
use sandgate_policies::{Access, Operation};
use serde_json::json;

use super::api::{DaytonaRequest, Generation};
use super::{TOOLBOX, preview};
use crate::drivers::links::{self, Visit};
use crate::wire::{Query, Request, encode, json, scoped};
use crate::{Call, Caller, Credential, Kind, Link, Refusal, manage};

/// Starts a link's tag. The rest counts how often the sandbox's links had all been revoked.
pub const TAG: char = 'd';
const REVOCATIONS: &str = "link-revocations";
const FILES: &str = "files";
const KEY_LIFE: Duration = Duration::from_secs(366 * 86_400);
const USUAL_SECONDS: u64 = 60;
const MOST_SECONDS: u64 = 86_400;

pub fn new_link(request: DaytonaRequest, sandbox: String, port: u16) -> Result<Call, Refusal> {
    let in_query = request.query.get("expiresInSeconds").map(|seconds| seconds.parse().unwrap_or(0));
    let seconds = in_query.or(request.get("expires_in_seconds")?).unwrap_or(USUAL_SECONDS);
    if !(1..=MOST_SECONDS).contains(&seconds) {
        return Err(Refusal::invalid(format!("a link lasts from 1 to {MOST_SECONDS} seconds")));
    }
    Ok(Call::new(Operation::ExposePort { port }, async move |link| {
        let (life, revocations) = (Duration::from_secs(seconds), link.sandboxes().secret(REVOCATIONS));
        let issued = link.issue_link(&format!("{port}-{TAG}{}", revocations.unwrap_or_default()), life).await?;
        let expires = (Utc::now() + life).to_rfc3339_opts(SecondsFormat::Secs, true);
        let reply = json!({"sandboxId": sandbox, "port": port, "url": issued.url, "token": issued.label, "expires_at": expires});
        Ok(json::response(StatusCode::OK, &reply))
    }))
}

pub async fn visit(visit: Visit, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let id = caller.bound_sandbox().unwrap_or_default().to_owned();
    caller.select(&id).await?;
    let tag = format!("{TAG}{}", caller.secret(REVOCATIONS).await?.unwrap_or_default());
    if visit.tag != tag || caller.secret(&revoked_key(&visit.label)).await?.is_some() {
        return Err(Refusal::new(Kind::Unauthenticated, "the link has been revoked; ask for a new one"));
    }
    let port = visit.port;
    Ok(visit.call(request, async move |link| preview::locate(&*link, Generation::of_sandbox(&id), &id, port).await))
}

/// `token` may be the gateway's label, or Daytona's own.
pub fn expire_link(request: DaytonaRequest, token: &str) -> Call {
    if !token.contains(&format!("-{TAG}")) {
        return request.relayed(manage("close-port"));
    }
    let revoked = [(revoked_key(token), "yes".to_owned())];
    Call::new(manage("close-port"), async move |link| {
        link.sandboxes().store_secrets(revoked.into()).await.map(|()| Default::default())
    })
}

pub fn revoke_links(request: DaytonaRequest) -> Call {
    Call::new(manage("close-port"), async move |link| {
        let count: u32 = link.sandboxes().secret(REVOCATIONS).and_then(|count| count.parse().ok()).unwrap_or(0);
        link.sandboxes().store_secrets([(REVOCATIONS.to_owned(), (count + 1).to_string())].into()).await?;
        request.send(&*link).await
    })
}

fn revoked_key(label: &str) -> String {
    format!("revoked:{}", scoped("", label))
}

/// v0's SDK signs file URLs by itself, with this key.
pub fn signing_key(sandbox: String, rotates: bool) -> Call {
    Call::new(if rotates { manage("rotate-signing-key") } else { Operation::Inspect }, async move |link| {
        if rotates {
            link.sandboxes().forget_secrets(links::SIGNER).await?;
        }
        Ok(json::response(StatusCode::OK, &key(&*link, &sandbox).await?))
    })
}

/// v2's asks for each signature. Policy is asked now, and again at each use.
pub fn sign_file(request: DaytonaRequest, sandbox: String) -> Result<Call, Refusal> {
    request.only(&[], &["method", "path", "expires_at"])?;
    let (method, path): (String, String) = (request.required("method")?, request.required("path")?);
    let expires: DateTime<Utc> = request.required("expires_at")?;
    let (access, route) = match method.as_str() {
        "GET" => (Access::Read, "download"),
        "POST" => (Access::Write, "upload"),
        _ => return Err(Refusal::invalid("the method must be GET or POST")),
    };
    let operation = Operation::File { access, path: path.clone(), user: None, base: None, bytes: None };
    Ok(Call::new(operation, async move |link| {
        let time = expires.timestamp().to_string();
        let signature = signature(&key(&*link, &sandbox).await?, &method, &path, &time);
        let toolbox = format!("{}/{TOOLBOX}/{}", request.generation().url(link.site()), encode(&sandbox));
        let url = format!("{toolbox}/files/{route}?path={}&expires={time}&signature={signature}", encode(&path));
        Ok(json::response(StatusCode::OK, &json!({"signature": signature, "expires_at": expires, "url": url})))
    }))
}

/// `None` unless the request, at this path under the API, is by a signed file URL.
pub fn credential(head: &Parts, path: &str) -> Option<Credential> {
    let sandbox = match (head.method.as_str(), &path.split('/').collect::<Vec<_>>()[..]) {
        ("GET", [TOOLBOX, id, "files", "download"]) | ("POST", [TOOLBOX, id, "files", "upload" | "upload-v2"]) => *id,
        _ => return None,
    };
    let query = Query::parse(&head.uri).ok().filter(|query| query.get("signature").is_some())?;
    let method = head.method.clone();
    let is_signed_with = move |key: &str| {
        let part = |name| query.get(name).unwrap_or_default();
        let expected = signature(key, method.as_str(), part("path"), part("expires"));
        links::is_valid(part("signature"), &expected, Some(part("expires")).filter(|time| *time != "0"))
    };
    Some(Credential::Signed { sandbox: Some(sandbox.into()), purpose: FILES, is_signed_with: Box::new(is_signed_with) })
}

async fn key(link: &dyn Link, sandbox: &str) -> Result<String, Refusal> {
    // A key that is made in the second of a rotation must still differ from the last.
    let life = KEY_LIFE + Duration::from_secs(u64::from(uuid::Uuid::new_v4().as_fields().0 >> 12));
    let (name, key) = link.issue_signing_token(sandbox, FILES, life)?;
    link.sandboxes().store_secrets([(name, key.clone())].into()).await.map(|()| key)
}

fn signature(key: &str, method: &str, path: &str, expires: &str) -> String {
    let signed = format!("v1:files:{method}:{path}:{expires}");
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), signed.as_bytes());
    format!("v1_{}", BASE64_URL_SAFE_NO_PAD.encode(tag))
}
