//! Links to a sandbox's ports. A private one leads through the gateway, since Daytona's token for it can open the
//! toolbox too.

use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method};
use sandgate_policies::Operation;
use serde_json::{Value, json};

use super::api::{DaytonaRequest, Generation, text_in};
use super::{ISSUED_PREFIX, PREVIEW, signed};
use crate::drivers::links::{ISOLATION, stays_below};
use crate::wire::json::{self, succeeded};
use crate::wire::{Request, encode, pass_through, secret_header};
use crate::{Call, Caller, Link, Refusal, manage};

pub const TOKEN_HEADER: &str = "x-daytona-preview-token";
/// The daemon's own: the toolbox, its SSH server, its web terminal and its recordings.
pub const DAEMON_PORTS: [u16; 5] = [2280, 2281, 22220, 22222, 33333];
const TOKEN_LIFE: Duration = Duration::from_secs(86_400);

/// A request to a port, at `<id>/<port>/<path>`.
pub async fn decode(
    generation: Generation,
    rest: &str,
    request: Request,
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    let mut parts = rest.splitn(3, '/');
    let sandbox = caller.select(parts.next().unwrap_or_default()).await?;
    let port = port(parts.next().unwrap_or_default())?;
    let path = parts.next().unwrap_or_default();
    stays_below(path)?;
    let path = format!("/{path}{}", request.uri().query().map(|query| format!("?{query}")).unwrap_or_default());
    Ok(Call::new(Operation::ExposePort { port }, async move |link| {
        let (url, headers) = locate(&*link, generation, &sandbox.id, port).await?;
        let mut reply = pass_through(link, request, (&url, &path), &[TOKEN_HEADER, "set-cookie"], headers).await?;
        reply.headers_mut().append("content-security-policy", ISOLATION);
        Ok(reply)
    }))
}

/// Daytona's own URL for a port, and the headers that open it.
pub async fn locate(
    link: &dyn Link,
    generation: Generation,
    sandbox: &str,
    port: u16,
) -> Result<(String, HeaderMap), Refusal> {
    let method = generation.pick(Method::GET, Method::POST);
    let lookup = generation.about(method, sandbox, &["ports", &port.to_string(), "preview-url"]);
    let real = Value::from(json::object(&succeeded(lookup.send(link).await?).await?)?);
    let (url, token) = (text_in(&real, "url").unwrap_or_default(), text_in(&real, "token").unwrap_or_default());
    generation.check_url(link, url)?;
    let mut headers = HeaderMap::new();
    secret_header(&mut headers, TOKEN_HEADER, token)?;
    headers.insert("x-daytona-skip-preview-warning", HeaderValue::from_static("true"));
    Ok((url.to_owned(), headers))
}

/// The control plane's calls under a sandbox's `ports`.
pub fn control(request: DaytonaRequest, sandbox: String, rest: &[&str], caller: &dyn Caller) -> Result<Call, Refusal> {
    let expose = |number| Ok::<_, Refusal>(Operation::ExposePort { port: port(number)? });
    // Such a link leads to the port with no gateway on the way.
    let publish = |number| Ok::<_, Refusal>(vec![expose(number)?, manage("publish-port")]);
    let operations = match (request.head.method.as_str(), rest) {
        ("GET", [number, "signed-preview-url"]) | ("POST", [number, "signed-preview-urls"]) => {
            return match caller.would_deny(publish(number)?) {
                true => signed::new_link(request, sandbox, port(number)?),
                false => Ok(request.relayed(publish(number)?)),
            };
        }
        ("POST", [_, "signed-preview-url", token, "expire"]) => return Ok(signed::expire_link(request, token)),
        ("DELETE", [_]) => return Ok(request.relayed(manage("close-port"))),
        ("PUT", [number]) => {
            request.only(&[], &["public"])?;
            if request.get_or_default("public")? { publish(number)? } else { vec![expose(number)?] }
        }
        ("GET" | "POST", [number, "preview-url"]) | ("GET", [number]) => vec![expose(number)?],
        ("GET", []) => vec![Operation::Inspect],
        _ => return Err(request.unknown_route()),
    };
    let asked = rest.first().and_then(|number| number.parse::<u64>().ok());
    Ok(Call::new(operations, async move |link| {
        let base = format!("{}/{PREVIEW}/{}", request.generation().url(link.site()), encode(&sandbox));
        let token = token(&*link, &sandbox)?;
        let disguise = |endpoint: &mut Value| {
            let Some(endpoint) = endpoint.as_object_mut().filter(|it| it.get("public") != Some(&Value::Bool(true)))
            else {
                return;
            };
            let port = endpoint.get("port").and_then(Value::as_u64).or(asked).unwrap_or_default();
            endpoint.insert("url".into(), json!(format!("{base}/{port}")));
            endpoint.entry("token").and_modify(|real| *real = json!(token));
        };
        request
            .rewrite(&*link, async |reply| {
                match reply.get_mut("ports").and_then(Value::as_array_mut) {
                    Some(endpoints) => endpoints.iter_mut().for_each(disguise),
                    None => disguise(reply),
                }
                Ok(())
            })
            .await
    }))
}

pub fn token(link: &dyn Link, sandbox: &str) -> Result<String, Refusal> {
    Ok(format!("{ISSUED_PREFIX}{}", link.issue_token(Some(sandbox), PREVIEW, TOKEN_LIFE)?))
}

fn port(text: &str) -> Result<u16, Refusal> {
    match text.parse() {
        Ok(port) if DAEMON_PORTS.contains(&port) => {
            Err(Refusal::forbidden(format!("port {port} is the sandbox daemon's, and would lead around the gateway")))
        }
        Ok(port) if text == port.to_string() => Ok(port),
        _ => Err(Refusal::invalid("the port is not a plain number")),
    }
}
