//! Uploads of a build's files. A provider hands out a signed URL at its storage. The agent gets one at the gateway, which
//! holds the provider's sealed, so that any replica can serve it and each upload is decided and recorded.

use std::collections::BTreeMap;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderName, HeaderValue, Method};
use sandgate_policies::{Operation, Own};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{links, owned};
use crate::wire::{Query, Request, Response, copy_headers, json, outbound, relay, typed};
use crate::{Call, Caller, Credential, Link, Recognised, Refusal, Site};

const PREFIX: &str = "/uploads/";
pub const PURPOSE: &str = "upload";
const LIFE: Duration = Duration::from_secs(6 * 3600);

/// Where an upload goes.
#[derive(Serialize, Deserialize)]
pub enum Target {
    Storage {
        url: String,
        /// Those that the URL's signature covers.
        headers: BTreeMap<String, String>,
    },
    /// Nowhere: the gateway answers with this XML.
    Answer(String),
}

pub fn operation() -> Operation {
    owned::operation(Own::Image, true, "upload build files")
}

pub fn token(link: &dyn Link) -> Result<String, Refusal> {
    link.issue_token(None, PURPOSE, LIFE)
}

pub fn seal(link: &dyn Link, target: &impl Serialize) -> Result<String, Refusal> {
    link.seal(PURPOSE, &serde_json::json!(target).to_string())
}

pub fn unseal<T: DeserializeOwned>(caller: &dyn Caller, sealed: &str) -> Result<T, Refusal> {
    json::parse(caller.unseal(PURPOSE, sealed)?.as_bytes())
}

/// Both of its secrets are in the query, which no record holds.
pub fn url(link: &dyn Link, provider: &str, target: &impl Serialize) -> Result<String, Refusal> {
    Ok(format!("{}{PREFIX}{provider}?token={}&to={}", link.site().url, token(link)?, seal(link, target)?))
}

pub fn is_one(head: &Parts, site: &Site, provider: &str) -> bool {
    head.uri.path().strip_prefix(PREFIX) == Some(provider) && !site.names_a_port(&head.uri, &head.headers)
}

pub fn recognised(head: &Parts) -> Recognised {
    let token = Query::parse(&head.uri).ok().and_then(|mut query| query.0.remove("token"));
    let credential = token.map(|token| Credential::Issued { token, purpose: PURPOSE });
    Recognised { credential, render: Box::new(links::refuse) }
}

/// What [`url`] was given.
pub fn target<T: DeserializeOwned>(head: &Parts, caller: &dyn Caller) -> Result<T, Refusal> {
    if ![Method::PUT, Method::POST].contains(&head.method) {
        return Err(Refusal::unknown_route(&head.method, head.uri.path()));
    }
    unseal(caller, Query::parse(&head.uri)?.get("to").unwrap_or_default())
}

/// For a URL that holds a [`Target`].
pub fn decode(request: Request, caller: &dyn Caller) -> Result<Call, Refusal> {
    let (head, body) = request.into_parts();
    let target = target(&head, caller)?;
    Ok(Call::new(operation(), async move |link| match target {
        Target::Answer(text) => Ok(typed("application/xml", text)),
        Target::Storage { url, headers } => {
            let mut request = outbound(head.method, "", &url, body)?;
            copy_headers(&head.headers, request.headers_mut(), &["content-length", "content-type"]);
            for (name, value) in headers {
                let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
                let header =
                    header.ok_or_else(|| Refusal::failed("the provider asks for a header that is not valid"))?;
                request.headers_mut().insert(header.0, header.1);
            }
            send(&*link, request).await
        }
    }))
}

/// A storage's error can repeat the signature, so only its status goes on.
pub async fn send(link: &dyn Link, request: Request) -> Result<Response, Refusal> {
    if request.uri().scheme_str() != Some("https") && link.account().api_url.scheme() != "http" {
        return Err(Refusal::failed("the provider gave an address for uploads that is not https"));
    }
    let reply = link.send(request).await?;
    if reply.status().is_success() {
        return Ok(relay(reply, &["x-amz-checksum-"]));
    }
    let mut refused = typed("text/plain", format!("The provider's storage answered {}.\n", reply.status()));
    *refused.status_mut() = reply.status();
    Ok(refused)
}
