//! The gateway's own calls, worded as Microsandbox's SDK words them.

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use cbor4ii::core::Value as Cbor;
use http::Method;
use serde_json::{Value, json};

use super::frame::{FIRST, Frame};
use super::{KIND, Microsandbox};
use crate::internal_calls::{done_or_gone, fetch, fresh_name, required};
use crate::wire::in_memory::OwnSocket;
use crate::wire::json::text;
use crate::wire::socket::Message;
use crate::wire::{empty, encode, outbound};
use crate::{Client, InternalCalls, Ran, Refusal};

#[async_trait]
impl InternalCalls for Microsandbox {
    async fn create(&self, client: &dyn Client, template: Option<&str>, ttl_seconds: u32) -> Result<String, Refusal> {
        let body = json!({
            "source": "oci",
            "reference": template.unwrap_or("python:3.12"),
            "name": fresh_name(),
            "network": {"enabled": true, "strict": true},
            "resources": {"vcpus": 1, "memory_mib": 512},
            "lifecycle": {"ephemeral": false, "max_duration_secs": ttl_seconds},
        });
        let route = format!("/providers/{KIND}/v1/sandboxes?start=true&wait_for=running&wait_timeout=90");
        required(&fetch(client, Method::POST, &route, body).await?, "/id")
    }

    async fn run(&self, client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
        run(client, sandbox, line, input).await
    }

    async fn read_file(&self, client: &dyn Client, sandbox: &str, path: &str) -> Result<Bytes, Refusal> {
        let mut guest = Connection::open(client, sandbox).await?;
        let handle = guest.open_file(path, false).await?;
        guest.request("fs.request", json!({"op": {"Read": {"handle": handle, "offset": 0, "len": null}}})).await?;
        let (content, _) = guest.until("fs.response").await?;
        guest.close_file(handle).await.map(|()| content.stdout.into())
    }

    async fn write_file(&self, client: &dyn Client, sandbox: &str, path: &str, content: Bytes) -> Result<(), Refusal> {
        let mut guest = Connection::open(client, sandbox).await?;
        let handle = guest.open_file(path, true).await?;
        let write = json!({"op": {"Write": {"handle": handle, "offset": 0, "len": content.len()}}});
        guest.request("fs.request", write).await?;
        guest.stream("fs.data", &content).await?;
        guest.until("fs.response").await?;
        guest.close_file(handle).await
    }

    async fn look(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::GET, &route(sandbox)).await
    }

    /// The provider may refuse to delete one that runs. Then it is stopped, and the next try deletes it.
    async fn delete(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        let path = route(sandbox);
        if done_or_gone(client, Method::DELETE, &path).await.is_ok() {
            return Ok(());
        }
        done_or_gone(client, Method::POST, &format!("{path}/stop")).await?;
        done_or_gone(client, Method::DELETE, &path).await
    }
}

async fn run(client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
    let mut guest = Connection::open(client, sandbox).await?;
    let start =
        json!({"cmd": "sh", "args": ["-c", line], "cwd": "/", "tty": false, "rows": 24, "cols": 80, "rlimits": []});
    guest.request("exec.request", start).await?;
    guest.stream("exec.stdin", input.unwrap_or_default().as_bytes()).await?;
    let (output, end) = guest.until("exec.exited").await?;
    guest.socket.close().await;
    Ok(Ran::of(end.get("code").and_then(Value::as_i64).unwrap_or(-1), &output.stdout, &output.stderr))
}

/// A connection to a sandbox's agent, with one request under way at a time.
struct Connection {
    socket: OwnSocket,
    greeting: Frame,
    /// That of the request under way.
    number: u32,
}

#[derive(Default)]
struct Output {
    /// Or a file's content.
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

impl Connection {
    async fn open(client: &dyn Client, sandbox: &str) -> Result<Self, Refusal> {
        let request =
            outbound(Method::GET, format!("/providers/{KIND}/v1/sandboxes/{}", encode(sandbox)), "/agent", empty());
        let mut socket = OwnSocket::open(client, request?).await?;
        let mut first = socket.receive().await?.into_data();
        let numbers = first.try_get_u64().map_err(Refusal::failed)?;
        Ok(Self { socket, greeting: Frame::read(&Message::Binary(first))?, number: (numbers >> 32) as u32 })
    }

    async fn request(&mut self, kind: &str, payload: Value) -> Result<(), Refusal> {
        self.number = self.number.saturating_add(1);
        self.socket.send(self.greeting.followed_by(self.number, kind, &payload).write(FIRST)).await
    }

    /// Sends the data, and the empty piece that ends it.
    async fn stream(&mut self, kind: &str, data: &[u8]) -> Result<(), Refusal> {
        for piece in data.chunks(1 << 20).map(<[u8]>::to_vec).chain([Vec::new()]).collect::<Vec<_>>() {
            let mut frame = self.greeting.followed_by(self.number, kind, &json!({}));
            frame.set("data", Cbor::Bytes(piece));
            self.socket.send(frame.write(0)).await?;
        }
        Ok(())
    }

    /// What comes before the frame of kind `last`, and that frame's payload.
    async fn until(&mut self, last: &str) -> Result<(Output, Value), Refusal> {
        let mut output = Output::default();
        loop {
            let frame = Frame::read(&self.socket.receive().await?)?;
            let payload = frame.json()?;
            match (frame.kind.as_str(), ["/message", "/error"].into_iter().find_map(|name| text(&payload, name))) {
                (_, Some(cause)) => return Err(Refusal::failed(format!("{cause:.500}"))),
                ("exec.stdout" | "fs.data", _) => output.stdout.extend(frame.data()?),
                ("exec.stderr", _) => output.stderr.extend(frame.data()?),
                (kind, _) if kind == last => return Ok((output, payload)),
                _ => {}
            }
        }
    }

    async fn open_file(&mut self, path: &str, write: bool) -> Result<Value, Refusal> {
        let options = json!({
            "read": !write, "write": write, "append": false, "create": write, "truncate": write, "create_new": false,
        });
        self.request("fs.request", json!({"op": {"OpenFile": {"path": path, "options": options}}})).await?;
        Ok(self.until("fs.response").await?.1.pointer("/data/Handle").cloned().unwrap_or_default())
    }

    async fn close_file(mut self, handle: Value) -> Result<(), Refusal> {
        self.request("fs.request", json!({"op": {"CloseHandle": {"handle": handle}}})).await?;
        self.until("fs.response").await?;
        self.socket.close().await;
        Ok(())
    }
}

fn route(sandbox: &str) -> String {
    format!("/providers/{KIND}/v1/sandboxes/by-name/{}", encode(sandbox))
}
