//! Screens a request that the proxy can read: its path and query, its headers and its body.

use http::HeaderValue;
use sandgate_adapters::wire::Request;
use sandgate_adapters::{Refusal, screen};
use sandgate_policies::{Channel, Disclose};

use super::gate::Target;
use crate::pipeline::Permit;

/// It comes before any secret is injected, and before the host is dialled.
pub async fn request(permit: &Permit, target: &Target, request: Request) -> Result<Request, Refusal> {
    let (host, path) = (target.host.to_string(), request.uri().path().to_owned());
    let Some(mut screen) = permit.screen_at(Disclose { channel: Channel::Egress, host, path, ..Disclose::default() })
    else {
        return Ok(request);
    };
    let (mut head, body) = request.into_parts();
    let uri = screen.pass("", head.uri.to_string().as_bytes(), true).await?;
    head.uri = uri.try_into().map_err(|_| Refusal::invalid("the request's path cannot be masked"))?;
    for (name, value) in &mut head.headers {
        // With its name, which may say that it is a secret.
        let line = screen.pass("", &[name.as_ref(), &b": "[..], value.as_bytes()].concat(), true).await?;
        let masked = HeaderValue::from_bytes(line.get(name.as_str().len() + 2..).unwrap_or_default());
        *value = masked.map_err(|_| Refusal::invalid("a header cannot be masked"))?;
    }
    let is_empty = http_body::Body::is_end_stream(&body);
    Ok(Request::from_parts(head, if is_empty { body } else { screen::body(screen, body, true).await? }))
}
