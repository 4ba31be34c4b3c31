//! The gateway's own calls, worded as E2B's SDK words them.

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderValue, Method};
use serde_json::{Value, json};

use super::{E2b, connect, create, process};
use crate::internal_calls::done_or_gone;
use crate::wire::frames::Frames;
use crate::wire::json::{self, succeeded};
use crate::wire::{Body, Request, empty, encode, full, outbound, secret_header};
use crate::{Client, InternalCalls, Ran, Refusal, Warm};

#[async_trait]
impl InternalCalls for E2b {
    fn can_create(&self) -> bool {
        true
    }

    async fn create(&self, client: &dyn Client, template: Option<&str>, ttl_seconds: u32) -> Result<String, Refusal> {
        let body = json::body(&json!({"templateID": template.unwrap_or("base"), "timeout": ttl_seconds}));
        text_field(client, outbound(Method::POST, "", "/v2/sandboxes", body)?, "sandboxID").await
    }

    fn check_warm(&self, warm: &Warm) -> Result<(), Refusal> {
        warm.only(&create::HARMLESS)
    }

    async fn create_warm(&self, client: &dyn Client, warm: &Warm<'_>) -> Result<String, Refusal> {
        let mut body = warm.options.clone();
        body.insert("templateID".into(), warm.template.unwrap_or("base").into());
        body.insert("timeout".into(), warm.life.as_secs().into());
        text_field(client, outbound(Method::POST, "", "/v2/sandboxes", json::body(&body))?, "sandboxID").await
    }

    async fn exec(&self, client: &dyn Client, sandbox: &str, line: &str) -> Result<Ran, Refusal> {
        let start =
            connect::frame(0, &json!({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", line]}, "stdin": false}));
        let request = envd(Method::POST, sandbox, "/process.Process/Start", connect::STREAM, full(start))?;
        let mut frames = Frames::new(full(succeeded(client.call(request).await?).await?), connect::FRAME_LIMIT);
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        while let Some(frame) = frames.next().await? {
            let message: Value = serde_json::from_slice(&frame.message()).unwrap_or_default();
            if let Some((name, bytes)) = process::output(&message) {
                if name == "stderr" { &mut stderr } else { &mut stdout }.extend(bytes);
            } else if let Some(end) = message.pointer("/event/end") {
                let exit_code = end.get("exitCode").and_then(Value::as_i64).unwrap_or(0) as i32;
                let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
                return Ok(Ran { exit_code, stdout: text(&stdout), stderr: text(&stderr) });
            } else if let Some(error) = message.pointer("/error/message").and_then(Value::as_str) {
                return Err(Refusal::failed(error));
            }
        }
        Err(Refusal::failed("the command's stream ended with no exit code"))
    }

    async fn read_file(&self, client: &dyn Client, sandbox: &str, path: &str) -> Result<Bytes, Refusal> {
        let request = envd(Method::GET, sandbox, &format!("/files?path={}", encode(path)), "text/plain", empty())?;
        succeeded(client.call(request).await?).await
    }

    async fn write_file(&self, client: &dyn Client, sandbox: &str, path: &str, content: Bytes) -> Result<(), Refusal> {
        let request = envd(
            Method::POST,
            sandbox,
            &format!("/files?path={}", encode(path)),
            "application/octet-stream",
            full(content),
        )?;
        succeeded(client.call(request).await?).await.map(drop)
    }

    async fn snapshot(&self, client: &dyn Client, sandbox: &str) -> Result<String, Refusal> {
        text_field(client, control(Method::POST, sandbox, "/snapshots")?, "snapshotID").await
    }

    async fn network_update(&self, _: &dyn Client, sandbox: &str) -> Result<Request, Refusal> {
        control(Method::PUT, sandbox, "/network")
    }

    async fn look(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::GET, &route(sandbox)).await
    }

    async fn delete(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::DELETE, &route(sandbox)).await
    }
}

fn control(method: Method, sandbox: &str, rest: &str) -> Result<Request, Refusal> {
    outbound(method, "", &(route(sandbox) + rest), empty())
}

fn route(sandbox: &str) -> String {
    format!("/sandboxes/{}", encode(sandbox))
}

fn envd(method: Method, sandbox: &str, path: &str, content_type: &'static str, body: Body) -> Result<Request, Refusal> {
    let mut request = outbound(method, "", path, body)?;
    secret_header(request.headers_mut(), "e2b-sandbox-id", sandbox)?;
    request.headers_mut().insert("content-type", HeaderValue::from_static(content_type));
    Ok(request)
}

async fn text_field(client: &dyn Client, request: Request, name: &str) -> Result<String, Refusal> {
    let reply = json::object(&succeeded(client.call(request).await?).await?)?;
    json::field(&reply, name)?.ok_or_else(|| Refusal::failed(format!("the provider's reply has no {name}")))
}
