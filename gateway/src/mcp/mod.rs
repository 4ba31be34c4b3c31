//! Sandboxes as MCP tools, over streamable HTTP with no sessions: each request is one POST, to any replica.

mod tools;

use std::sync::Arc;

use http::{Method, StatusCode};
use sandgate_adapters::wire::json::{self, Object, field};
use sandgate_adapters::wire::{Request, Response, empty, read};
use sandgate_adapters::{Kind, Refusal};
use serde_json::{Value, json};

use crate::net::{Peer, text};
use crate::pipeline::{Gateway, let_in};

pub const PATH: &str = "/mcp";
/// JSON-RPC's codes. The first is in the range that it leaves to servers.
pub const REFUSED: i32 = -32000;
const NO_METHOD: i32 = -32601;
const BAD_PARAMETERS: i32 = -32602;
/// The newest is first.
const VERSIONS: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];

pub async fn serve(gateway: &Arc<Gateway>, request: Request, peer: &Peer) -> Response {
    if request.method() != Method::POST {
        return text(StatusCode::METHOD_NOT_ALLOWED, "this MCP server takes only POST");
    }
    answer(gateway, request, peer).await.unwrap_or_else(|refusal| {
        let mut response = json::response(refusal.status(), &error(REFUSED, refusal.for_agent()));
        if refusal.kind == Kind::Unauthenticated {
            response.headers_mut().insert("www-authenticate", http::HeaderValue::from_static("Bearer"));
        }
        response
    })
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
    let parameters: Object = field(&message, "params")?.unwrap_or_default();
    let result = |result: Value| json!({"jsonrpc": "2.0", "result": result});
    let mut reply = match method.as_str() {
        "initialize" => result(introduce(field::<String>(&parameters, "protocolVersion")?.as_deref())),
        "ping" => result(json!({})),
        "tools/list" => result(json!({"tools": tools::list()})),
        "tools/call" => match field::<String>(&parameters, "name")?.filter(|name| tools::exists(name)) {
            Some(name) => {
                result(tools::call(gateway, caller, &name, field(&parameters, "arguments")?.unwrap_or_default()).await)
            }
            None => error(BAD_PARAMETERS, "there is no such tool".into()),
        },
        _ => error(NO_METHOD, format!("there is no method {method:.100}")),
    };
    if let Some(reply) = reply.as_object_mut() {
        reply.insert("id".into(), id.clone());
    }
    Ok(json::response(StatusCode::OK, &reply))
}

fn introduce(wanted: Option<&str>) -> Value {
    json!({
        "protocolVersion": wanted.filter(|version| VERSIONS.contains(version)).or(VERSIONS.first().copied()),
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "sandgate", "version": env!("CARGO_PKG_VERSION")},
        "instructions": "Create a sandbox, work in it, and delete it when done. A refusal names its rule and what to do instead.",
    })
}
