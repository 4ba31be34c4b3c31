//! Signed file URLs. The SDK signs one by itself, with the token that the gateway issued in place of envd's.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use http::Method;
use http::request::Parts;

use super::ENVD_TOKEN;
use super::port::{ENVD, Port};
use crate::drivers::links;
use crate::wire::{Body, Query};
use crate::{Call, Caller, Credential, Refusal};

const SIGNATURE: &str = "signature";
const EXPIRATION: &str = "signature_expiration";

/// `None` unless the request is by a signed URL. With `E2B_SANDBOX_URL` set, that names no sandbox.
pub fn credential(head: &Parts, port: Option<&Port>) -> Option<Credential> {
    if head.uri.path() != "/files" || port.is_some_and(|port| port.number != ENVD) {
        return None;
    }
    let query = Query::parse(&head.uri).ok().filter(|query| query.get(SIGNATURE).is_some())?;
    let operation = if head.method == Method::GET { "read" } else { "write" };
    let is_signed_with = move |token: &str| {
        let part = |name| query.get(name).unwrap_or_default();
        let parts = [part("path"), operation, part("username"), token].into_iter().chain(query.get(EXPIRATION));
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, Vec::from_iter(parts).join(":").as_bytes());
        let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest));
        links::is_valid(part(SIGNATURE), &expected, query.get(EXPIRATION))
    };
    let sandbox = port.map(|port| port.sandbox.clone());
    Some(Credential::Signed { sandbox, purpose: ENVD_TOKEN, is_signed_with: Box::new(is_signed_with) })
}

pub async fn decode(mut head: Parts, body: Body, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let id = caller.bound_sandbox().ok_or_else(|| Refusal::invalid("the URL is not one of a sandbox"))?.to_owned();
    let sandbox = caller.select(&id).await?;
    links::without_parameters(&mut head, &[SIGNATURE, EXPIRATION])?;
    // This header names a user, and is not signed.
    head.headers.remove("authorization");
    let call = super::files::decode(Port { sandbox: id.clone(), number: ENVD }, sandbox, head, body).await?;
    Ok(links::for_browsers(call).after(async move |link| super::paused::before_traffic(&*link, id).await))
}
