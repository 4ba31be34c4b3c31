//! Sandboxes as MCP tools, over streamable HTTP with no sessions: each request is one POST, to any replica.

mod tools;
mod version;

use std::collections::BTreeSet;
use std::sync::Arc;

use http::{Method, StatusCode};
use sandgate_adapters::wire::json::{self, Object, field};
use sandgate_adapters::wire::{Request, Response, empty, read};
use sandgate_adapters::{Kind, Refusal};
use serde_json::{Value, json};

pub use self::version::mirrored;
use self::version::{Era, VERSIONS};
use crate::net::{Peer, text};
use crate::pipeline::{Gateway, let_in};

pub const PATH: &str = "/mcp";
/// JSON-RPC's codes. The first is in the range that it leaves to servers.
pub const REFUSED: i32 = -32000;
const NO_METHOD: i32 = -32601;
const BAD_PARAMETERS: i32 = -32602;
/// RFC 9728: where a client learns which issuers give tokens for this server.
pub const METADATA_PATH: &str = "/.well-known/oauth-protected-resource/mcp";
const INSTRUCTIONS: &str =
    "Create a sandbox, work in it, and delete it when done. A refusal names its rule and what to do instead.";
const FRESH_MS: u32 = 3_600_000;

pub async fn serve(gateway: &Arc<Gateway>, request: Request, peer: &Peer) -> Response {
    if request.method() != Method::POST {
        return text(StatusCode::METHOD_NOT_ALLOWED, "this MCP server takes only POST");
    }
    answer(gateway, request, peer).await.unwrap_or_else(|refusal| {
        let mut response = json::response(refusal.status(), &error(REFUSED, refusal.for_agent()));
        if refusal.kind == Kind::Unauthenticated {
            let challenge = match gateway.config.identity.oidc.is_empty() {
                true => "Bearer".to_owned(),
                false => format!("Bearer resource_metadata=\"{}{METADATA_PATH}\"", gateway.site.url),
            };
            response.headers_mut().extend(challenge.parse().map(|it| (http::header::WWW_AUTHENTICATE, it)));
        }
        response
    })
}

pub fn metadata(gateway: &Gateway) -> Response {
    let issuers = BTreeSet::from_iter(gateway.config.identity.oidc.iter().map(|it| it.issuer("").url));
    if issuers.is_empty() {
        return text(StatusCode::NOT_FOUND, "this gateway has no [[identity.oidc]]");
    }
    let resource = format!("{}{PATH}", gateway.site.url);
    json::response(StatusCode::OK, &json!({"resource": resource, "authorization_servers": issuers}))
}

pub fn error(code: i32, message: String) -> Value {
    json!({"jsonrpc": "2.0", "id": null, "error": {"code": code, "message": message}})
}

async fn answer(gateway: &Arc<Gateway>, mut request: Request, peer: &Peer) -> Result<Response, Refusal> {
    let caller = let_in(gateway, &mut request, peer).await?;
    let (head, body) = request.into_parts();
    let message = json::object(&read(&head.headers, body).await?)?;
    let (Some(id), Some(method)) = (message.get("id"), field::<String>(&message, "method")?) else {
        let mut accepted = Response::new(empty());
        *accepted.status_mut() = StatusCode::ACCEPTED;
        return Ok(accepted);
    };
    let (id, parameters): (_, Object) = (id.clone(), field(&message, "params")?.unwrap_or_default());
    let reply = |status, mut reply: Value| {
        reply.as_object_mut().map(|reply| reply.insert("id".into(), id));
        Ok(json::response(status, &reply))
    };
    let era = match version::check(&head.headers, &message.into()) {
        Ok(era) => era,
        Err(error) => return reply(StatusCode::BAD_REQUEST, error),
    };
    let server = json!({"name": "sandgate", "version": env!("CARGO_PKG_VERSION")});
    let mut result = match (method.as_str(), era) {
        ("initialize", Era::Handshake) => {
            let (wanted, older) = (field::<String>(&parameters, "protocolVersion")?, || VERSIONS.into_iter().skip(1));
            let version = older().find(|version| Some(*version) == wanted.as_deref()).or(older().next());
            json!({"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": server, "instructions": INSTRUCTIONS})
        }
        ("server/discover", Era::PerRequest) => {
            json!({"supportedVersions": VERSIONS, "capabilities": {"tools": {}}, "instructions": INSTRUCTIONS})
        }
        ("ping", Era::Handshake) => json!({}),
        ("tools/list", _) => json!({"tools": tools::list()}),
        ("tools/call", _) => match field::<String>(&parameters, "name")?.filter(|name| tools::exists(name)) {
            Some(name) => {
                tools::call(gateway, caller, &name, field(&parameters, "arguments")?.unwrap_or_default()).await
            }
            None => return reply(StatusCode::OK, error(BAD_PARAMETERS, "there is no such tool".into())),
        },
        _ => {
            let status = if era == Era::PerRequest { StatusCode::NOT_FOUND } else { StatusCode::OK };
            return reply(status, error(NO_METHOD, format!("there is no method {method:.100}")));
        }
    };
    if let Some(result) = result.as_object_mut().filter(|_| era == Era::PerRequest) {
        result.insert("resultType".into(), "complete".into());
        result.insert("_meta".into(), json!({"io.modelcontextprotocol/serverInfo": server}));
        if method != "tools/call" {
            result.extend([("ttlMs".into(), FRESH_MS.into()), ("cacheScope".into(), "private".into())]);
        }
    }
    reply(StatusCode::OK, json!({"jsonrpc": "2.0", "result": result}))
}
