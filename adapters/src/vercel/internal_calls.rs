//! The gateway's own calls, worded as Vercel's SDK words them.

use async_compression::tokio::bufread::GzipEncoder;
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::Method;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use super::{KIND, SANDBOXES, Vercel};
use crate::internal_calls::{done_or_gone, fetch, fresh_name, required, until};
use crate::wire::json::{self, succeeded, text_at};
use crate::wire::{Body, Request, archive, empty, encode, full, outbound, secret_header};
use crate::{Client, InternalCalls, Ran, Refusal};

#[async_trait]
impl InternalCalls for Vercel {
    async fn create(&self, client: &dyn Client, template: Option<&str>, ttl_seconds: u32) -> Result<String, Refusal> {
        create(client, &format!("/providers/{KIND}/v3/sandboxes"), template, ttl_seconds).await
    }

    async fn run(&self, client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
        run(client, sandbox, line, input).await
    }

    async fn read_file(&self, client: &dyn Client, sandbox: &str, path: &str) -> Result<Bytes, Refusal> {
        let route = session(client, sandbox).await? + "/fs/read";
        bytes(client, Method::POST, &route, json::body(&json!({"path": path}))).await
    }

    async fn write_file(&self, client: &dyn Client, sandbox: &str, path: &str, content: Bytes) -> Result<(), Refusal> {
        let (plain, mut packed) = (archive::of_one(path.trim_start_matches('/'), 0o644, &content)?, Vec::new());
        GzipEncoder::new(plain.as_slice()).read_to_end(&mut packed).await.map_err(Refusal::failed)?;
        let mut request = outbound(Method::POST, session(client, sandbox).await?, "/fs/write", full(packed))?;
        secret_header(request.headers_mut(), "x-cwd", "/")?;
        succeeded(client.call(request).await?).await.map(drop)
    }

    async fn fork(&self, client: &dyn Client, sandbox: &str, ttl_seconds: u32) -> Result<String, Refusal> {
        // A fork starts from the last snapshot, which a stop takes.
        self.pause(client, sandbox).await?;
        let fork = create(client, &(route(sandbox) + "/fork"), None, ttl_seconds).await;
        self.resume(client, sandbox).await.and(fork)
    }

    async fn pause(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        fetch(client, Method::POST, &(session(client, sandbox).await? + "/stop"), Value::Null).await?;
        until("stop", || async { Ok(text_at(&describe(client, sandbox).await?, "/sandbox/status") == "stopped") }).await
    }

    async fn resume(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        fetch(client, Method::GET, &(route(sandbox) + "?resume=true"), Value::Null).await.map(drop)
    }

    async fn network_update(&self, _: &dyn Client, sandbox: &str) -> Result<Request, Refusal> {
        outbound(Method::PATCH, "", &route(sandbox), empty())
    }

    async fn look(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::GET, &route(sandbox)).await
    }

    async fn delete(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::DELETE, &route(sandbox)).await
    }

    async fn delete_examined(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::DELETE, &(route(sandbox) + "?deleteOrphanSnapshots=true")).await
    }
}

async fn create(client: &dyn Client, route: &str, image: Option<&str>, ttl_seconds: u32) -> Result<String, Refusal> {
    let name = fresh_name();
    let mut body = json!({"name": name, "timeout": u64::from(ttl_seconds) * 1000});
    body.as_object_mut().into_iter().for_each(|body| body.extend(image.map(|image| ("image".into(), image.into()))));
    fetch(client, Method::POST, route, body).await.map(|_| name)
}

async fn run(client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
    let commands = session(client, sandbox).await? + "/cmd";
    let start =
        json!({"command": "sh", "args": ["-c", line], "env": {}, "sudo": false, "attachStdin": input.is_some()});
    let started = fetch(client, Method::POST, &commands, start).await?;
    let command = format!("{commands}/{}", encode(&required(&started, "/command/id")?));
    if let Some(input) = input {
        let typed = json!({"data": BASE64_STANDARD.encode(input), "close": true});
        fetch(client, Method::POST, &format!("{command}/stdin"), typed).await?;
    }
    let ended = fetch(client, Method::GET, &format!("{command}?wait=true"), Value::Null).await?;
    let mut ran = Ran::of(ended.pointer("/command/exitCode").and_then(Value::as_i64).unwrap_or(-1), &[], &[]);
    let logs = bytes(client, Method::GET, &format!("{command}/logs"), empty()).await?;
    for event in serde_json::Deserializer::from_slice(&logs).into_iter::<Value>().map_while(Result::ok) {
        let output = if text_at(&event, "/stream") == "stdout" { &mut ran.stdout } else { &mut ran.stderr };
        output.push_str(text_at(&event, "/data"));
    }
    Ok(ran)
}

/// The route of the sandbox's current session.
async fn session(client: &dyn Client, sandbox: &str) -> Result<String, Refusal> {
    let id = required(&describe(client, sandbox).await?, "/session/id")?;
    Ok(format!("/providers/{KIND}{SANDBOXES}/sessions/{}", encode(&id)))
}

async fn describe(client: &dyn Client, sandbox: &str) -> Result<Value, Refusal> {
    fetch(client, Method::GET, &(route(sandbox) + "?resume=false"), Value::Null).await
}

async fn bytes(client: &dyn Client, method: Method, route: &str, body: Body) -> Result<Bytes, Refusal> {
    succeeded(client.call(outbound(method, "", route, body)?).await?).await
}

fn route(sandbox: &str) -> String {
    format!("/providers/{KIND}{SANDBOXES}/{}", encode(sandbox))
}
