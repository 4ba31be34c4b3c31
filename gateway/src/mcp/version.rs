//! Which revision of MCP a request speaks. From 2026-07-28 each request says so itself, in its body and its headers.

use http::HeaderMap;
use serde_json::{Value, json};

use super::{BAD_PARAMETERS, error};

/// The newest is first. All but that one begin with `initialize`.
pub const VERSIONS: [&str; 4] = ["2026-07-28", "2025-11-25", "2025-06-18", "2025-03-26"];
const HEADER: &str = "mcp-protocol-version";
const HEADER_MISMATCH: i32 = -32020;
const UNSUPPORTED: i32 = -32022;

#[derive(Clone, Copy, PartialEq)]
pub enum Era {
    Handshake,
    PerRequest,
}

/// The headers that repeat parts of a request's body, for intermediaries to read. There are none before 2026-07-28.
pub fn mirrored(message: &Value) -> Vec<(&'static str, &str)> {
    let text = |pointer| message.pointer(pointer).and_then(Value::as_str);
    let Some(version) = text("/params/_meta/io.modelcontextprotocol~1protocolVersion") else { return Vec::new() };
    let name = text("/params/name").filter(|_| text("/method") == Some("tools/call"));
    let all = [(HEADER, Some(version)), ("mcp-method", text("/method")), ("mcp-name", name)];
    all.into_iter().filter_map(|(header, value)| Some((header, value?))).collect()
}

/// The error is the whole reply.
pub fn check(headers: &HeaderMap, message: &Value) -> Result<Era, Value> {
    let (sent, in_body) =
        (|name| headers.get(name).map(|it| String::from_utf8_lossy(it.as_bytes())), mirrored(message));
    let version = in_body.first().map(|(_, version)| (*version).into()).or_else(|| sent(HEADER));
    // The handshake is where an older client learns which versions there are.
    let is_handshake = in_body.is_empty() && message.get("method").is_some_and(|method| method == "initialize");
    let Some(version) = version.filter(|_| !is_handshake) else { return Ok(Era::Handshake) };
    match VERSIONS.iter().position(|known| *known == version) {
        Some(0) => {}
        Some(_) => return Ok(Era::Handshake),
        None => {
            let data = json!({"supported": VERSIONS, "requested": format!("{version:.100}")});
            let error = json!({"code": UNSUPPORTED, "message": "Unsupported protocol version", "data": data});
            return Err(json!({"jsonrpc": "2.0", "error": error}));
        }
    }
    if in_body.is_empty() || message.pointer("/params/_meta/io.modelcontextprotocol~1clientCapabilities").is_none() {
        return Err(error(
            BAD_PARAMETERS,
            "params._meta needs the protocol version and the client's capabilities".into(),
        ));
    }
    match in_body.into_iter().find(|(name, value)| sent(name).as_deref() != Some(value)) {
        Some((name, _)) => {
            Err(error(HEADER_MISMATCH, format!("the header {name} is missing, or differs from the body")))
        }
        None => Ok(Era::PerRequest),
    }
}
