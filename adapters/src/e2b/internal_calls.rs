//! The gateway's own calls, worded as E2B's SDK words them.

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode};
use serde_json::{Value, json};

use super::{E2b, connect, create, process};
use crate::internal_calls::{done_or_gone, fetch, required};
use crate::wire::frames::Frames;
use crate::wire::json::{self, succeeded};
use crate::wire::{Body, Request, empty, encode, full, outbound, secret_header};
use crate::{Client, InternalCalls, Ran, Refusal, Warm};

const OUTPUT_LIMIT: usize = 64 << 20;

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

    async fn run(&self, client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
        run(client, sandbox, line, input).await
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

    async fn fork(&self, client: &dyn Client, sandbox: &str, ttl_seconds: u32) -> Result<String, Refusal> {
        let forks = fetch(client, Method::POST, &(route(sandbox) + "/fork"), json!({"timeout": ttl_seconds})).await?;
        let failure = json::text(&forks, "/0/error/message");
        failure.map_or_else(|| required(&forks, "/0/sandbox/sandboxID"), |cause| Err(Refusal::failed(cause)))
    }

    async fn pause(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        fetch(client, Method::POST, &(route(sandbox) + "/pause"), Value::Null).await.map(drop)
    }

    async fn freeze(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        // A conflict means that it is paused already.
        let reply = client.call(control(Method::POST, sandbox, "/pause")?).await?;
        if reply.status() != StatusCode::CONFLICT {
            succeeded(reply).await?;
        }
        // A server that lacks this route keeps every paused sandbox.
        let for_ever = json::body(&json!({"pausedRetentionSeconds": null}));
        let reply = client.call(outbound(Method::PUT, "", &(route(sandbox) + "/paused-retention"), for_ever)?).await?;
        if reply.status() == StatusCode::NOT_FOUND { Ok(()) } else { succeeded(reply).await.map(drop) }
    }

    async fn resume(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        fetch(client, Method::POST, &(route(sandbox) + "/connect"), json!({"timeout": 300})).await.map(drop)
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

async fn run(client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
    let start = json!({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", line]}, "stdin": input.is_some()});
    let start =
        envd(Method::POST, sandbox, "/process.Process/Start", connect::STREAM, full(connect::frame(0, &start)))?;
    let reply = client.call(start).await?;
    let events = if reply.status().is_success() { reply.into_body() } else { full(succeeded(reply).await?) };
    let mut frames = Frames::new(events, connect::FRAME_LIMIT);
    let (mut stdout, mut stderr, mut exit_code) = (Vec::new(), Vec::new(), None);
    while let Some(frame) = frames.next().await? {
        let message: Value = serde_json::from_slice(&frame.message()).unwrap_or_default();
        if let Some((name, bytes)) = process::output(&message) {
            if name == "stderr" { &mut stderr } else { &mut stdout }.extend(bytes);
        } else if let Some((pid, input)) = message.pointer("/event/start/pid").zip(input) {
            let typed =
                json::body(&json!({"process": {"pid": pid}, "input": {"stdin": BASE64_STANDARD.encode(input)}}));
            let send = envd(Method::POST, sandbox, "/process.Process/SendInput", "application/json", typed)?;
            succeeded(client.call(send).await?).await?;
        } else if let Some(end) = message.pointer("/event/end") {
            exit_code = Some(end.get("exitCode").and_then(Value::as_i64).unwrap_or(0));
        } else if let Some(error) = json::text(&message, "/error/message").filter(|_| exit_code.is_none()) {
            return Err(Refusal::failed(error));
        }
        if stdout.len() + stderr.len() > OUTPUT_LIMIT {
            return Err(Refusal::failed(format!("the command's output is over {} MiB", OUTPUT_LIMIT >> 20)));
        }
    }
    let exit_code = exit_code.ok_or_else(|| Refusal::failed("the command's stream ended with no exit code"))?;
    Ok(Ran::of(exit_code, &stdout, &stderr))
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
