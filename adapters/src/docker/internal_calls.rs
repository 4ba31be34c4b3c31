//! The gateway's own calls, worded as Docker's clients word them.

use std::io::Read;

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Docker, KIND};
use crate::internal_calls::{done_or_gone, fetch, required};
use crate::wire::json::{self, succeeded};
use crate::wire::{Request, archive, empty, encode, full, in_memory, outbound};
use crate::{Client, InternalCalls, Ran, Refusal};

const STDERR: u64 = 2;

#[async_trait]
impl InternalCalls for Docker {
    async fn create(&self, client: &dyn Client, template: Option<&str>, ttl_seconds: u32) -> Result<String, Refusal> {
        let (engine, image) = (format!("/providers/{KIND}"), template.unwrap_or("python:3.12"));
        let known = client.call(outbound(Method::GET, &engine, &format!("/images/{image}/json"), empty())?).await?;
        if known.status() == StatusCode::NOT_FOUND {
            // With no tag, the engine would pull them all.
            let tag = if image.rsplit('/').next().is_some_and(|name| name.contains(':')) { "" } else { ":latest" };
            let pull = format!("{engine}/images/create?fromImage={}{tag}", encode(image));
            fetch(client, Method::POST, &pull, Value::Null).await?;
        } else {
            succeeded(known).await?;
        }
        let body = json!({"Image": image, "Entrypoint": ["sleep"], "Cmd": [ttl_seconds.to_string()]});
        required(&fetch(client, Method::POST, &format!("{engine}/containers/create"), body).await?, "/Id")
    }

    async fn until_running(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        fetch(client, Method::POST, &(route(sandbox) + "/start"), Value::Null).await.map(drop)
    }

    async fn run(&self, client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
        run(client, sandbox, line, input).await
    }

    async fn read_file(&self, client: &dyn Client, sandbox: &str, path: &str) -> Result<Bytes, Refusal> {
        let request = outbound(Method::GET, route(sandbox), &format!("/archive?path={}", encode(path)), empty())?;
        let (packed, mut content) = (succeeded(client.call(request).await?).await?, Vec::new());
        for entry in tar::Archive::new(packed.as_ref()).entries().map_err(Refusal::failed)?.take(1) {
            entry.and_then(|mut file| file.read_to_end(&mut content)).map_err(Refusal::failed)?;
        }
        Ok(content.into())
    }

    async fn write_file(&self, client: &dyn Client, sandbox: &str, path: &str, content: Bytes) -> Result<(), Refusal> {
        let packed = full(archive::of_one(path.trim_start_matches('/'), 0o644, &content)?);
        succeeded(client.call(outbound(Method::PUT, route(sandbox), "/archive?path=/", packed)?).await?).await.map(drop)
    }

    async fn pause(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        fetch(client, Method::POST, &(route(sandbox) + "/stop?t=0"), Value::Null).await.map(drop)
    }

    /// Stopping would delete a container that removes itself. A conflict means that nothing in it runs.
    async fn freeze(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_conflict(client, &(route(sandbox) + "/pause")).await
    }

    async fn thaw(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        let state = fetch(client, Method::GET, &(route(sandbox) + "/json"), Value::Null).await?;
        match state.pointer("/State/Paused") {
            Some(Value::Bool(true)) => done_or_conflict(client, &(route(sandbox) + "/unpause")).await,
            _ => Ok(()),
        }
    }

    async fn resume(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        self.until_running(client, sandbox).await
    }

    async fn network_update(&self, _: &dyn Client, sandbox: &str) -> Result<Request, Refusal> {
        outbound(Method::POST, route(sandbox), "/network", empty())
    }

    async fn look(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::GET, &format!("{}/json", route(sandbox))).await
    }

    async fn delete(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::DELETE, &format!("{}?force=1&v=1", route(sandbox))).await
    }
}

async fn run(client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
    let exec =
        json!({"Cmd": ["sh", "-c", line], "AttachStdin": input.is_some(), "AttachStdout": true, "AttachStderr": true});
    let id = required(&fetch(client, Method::POST, &(route(sandbox) + "/exec"), exec).await?, "/Id")?;
    let exec = format!("/providers/{KIND}/exec/{}", encode(&id));
    let start = outbound(Method::POST, &exec, "/start", json::body(&json!({})))?;
    let (mut stream, mut output) = (in_memory::upgrade(client, start, "tcp").await?, Vec::new());
    stream.write_all(input.unwrap_or_default().as_bytes()).await.map_err(Refusal::failed)?;
    stream.read_to_end(&mut output).await.map_err(Refusal::failed)?;
    drop(stream);
    let ended = fetch(client, Method::GET, &format!("{exec}/json"), Value::Null).await?;
    Ok(unframed(ended.get("ExitCode").and_then(Value::as_i64).unwrap_or(-1), output.into()))
}

/// The engine puts each piece of output after a header, which names its stream and gives its length.
pub fn unframed(exit_code: i64, mut frames: Bytes) -> Ran {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    while let Ok(header) = frames.try_get_u64() {
        let text = frames.split_to(frames.len().min(header as u32 as usize));
        if header >> 56 == STDERR { &mut stderr } else { &mut stdout }.extend(text);
    }
    Ran::of(exit_code, &stdout, &stderr)
}

async fn done_or_conflict(client: &dyn Client, path: &str) -> Result<(), Refusal> {
    let reply = client.call(outbound(Method::POST, "", path, empty())?).await?;
    if reply.status() == StatusCode::CONFLICT { Ok(()) } else { succeeded(reply).await.map(drop) }
}

fn route(sandbox: &str) -> String {
    format!("/providers/{KIND}/containers/{}", encode(sandbox))
}
