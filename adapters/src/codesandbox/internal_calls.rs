//! The gateway's own calls, worded as CodeSandbox's SDK words them.

use async_trait::async_trait;
use bytes::Bytes;
use http::Method;
use rmpv::Value as Packed;
use serde_json::json;

use super::pitcher::{map, pack, unpack};
use super::{CodeSandbox, HOME, KIND, OwnSession, PITCHER};
use crate::internal_calls::{done_or_gone, fetch, required};
use crate::wire::in_memory::OwnSocket;
use crate::wire::quoting::quote;
use crate::wire::{empty, encode, outbound};
use crate::{Client, InternalCalls, Ran, Refusal};

/// The template that the SDK starts from.
const UNIVERSAL: &str = "pcz35m";

#[async_trait]
impl InternalCalls for CodeSandbox {
    /// A sandbox has no lifetime, and hibernates when it is idle.
    async fn create(&self, client: &dyn Client, template: Option<&str>, _: u32) -> Result<String, Refusal> {
        let fork = route("sandbox", template.unwrap_or(UNIVERSAL)) + "/fork";
        required(&fetch(client, Method::POST, &fork, json!({"tags": ["sdk"], "path": "/SDK"})).await?, "/data/id")
    }

    async fn until_running(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        fetch(client, Method::POST, &(route("vm", sandbox) + "/start"), json!({})).await.map(drop)
    }

    async fn run(&self, client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
        run(client, sandbox, line, input).await
    }

    async fn read_file(&self, client: &dyn Client, sandbox: &str, path: &str) -> Result<Bytes, Refusal> {
        let mut pitcher = Connection::open(client, sandbox).await?;
        let file = pitcher.ask("fs/readFile", map([("path", path.into())])).await?;
        pitcher.socket.close().await;
        Ok(field(&file, "content").as_slice().unwrap_or_default().to_vec().into())
    }

    async fn write_file(&self, client: &dyn Client, sandbox: &str, path: &str, content: Bytes) -> Result<(), Refusal> {
        let mut pitcher = Connection::open(client, sandbox).await?;
        let content = Packed::Binary(content.into());
        let file =
            map([("path", path.into()), ("content", content), ("create", true.into()), ("overwrite", true.into())]);
        pitcher.ask("fs/writeFile", file).await?;
        pitcher.socket.close().await;
        Ok(())
    }

    async fn fork(&self, client: &dyn Client, sandbox: &str, ttl_seconds: u32) -> Result<String, Refusal> {
        self.create(client, Some(sandbox), ttl_seconds).await
    }

    async fn look(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::GET, &route("sandbox", sandbox)).await
    }

    async fn delete(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::DELETE, &route("vm", sandbox)).await
    }
}

/// Every command has a terminal, so all its output counts as stdout.
async fn run(client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
    let mut pitcher = Connection::open(client, sandbox).await?;
    let start = map([
        ("command", format!("bash -c {}", quote(line)).into()),
        ("size", map([("cols", 1000.into()), ("rows", 24.into())])),
        ("type", "TERMINAL".into()),
        ("isSystemShell", true.into()),
        ("cwd", HOME.into()),
    ]);
    let mut state = pitcher.ask("shell/create", start).await?;
    let shell = field(&state, "shellId").clone();
    let mut output: String =
        field(&state, "buffer").as_array().into_iter().flatten().filter_map(Packed::as_str).collect();
    pitcher.ask("shell/rename", map([("shellId", shell.clone()), ("name", "sandgate".into())])).await?;
    if let Some(input) = input {
        let size = map([("cols", 1000.into()), ("rows", 24.into())]);
        pitcher.ask("shell/in", map([("shellId", shell.clone()), ("input", input.into()), ("size", size)])).await?;
    }
    while !field(&state, "exitCode").is_i64() {
        let notice = match pitcher.notices.pop_front() {
            Some(notice) => notice,
            None => pitcher.receive().await?,
        };
        if *field(field(&notice, "params"), "shellId") == shell {
            state = field(&notice, "params").clone();
            output.push_str(field(&state, "out").as_str().unwrap_or_default());
        }
    }
    pitcher.socket.close().await;
    Ok(Ran::of(field(&state, "exitCode").as_i64().unwrap_or(-1), output.as_bytes(), &[]))
}

/// A connection to a sandbox's Pitcher server, with one request under way at a time.
struct Connection {
    socket: OwnSocket,
    asked: u64,
    /// What came while a reply was awaited.
    notices: std::collections::VecDeque<Packed>,
}

impl Connection {
    async fn open(client: &dyn Client, sandbox: &str) -> Result<Self, Refusal> {
        let mut request = outbound(Method::GET, "", &route(PITCHER, "default"), empty())?;
        request.extensions_mut().insert(OwnSession(sandbox.to_owned()));
        let mut pitcher =
            Self { socket: OwnSocket::open(client, request).await?, asked: 0, notices: Default::default() };
        let join = map([
            ("clientInfo", map([("protocolVersion", "0.367.10".into()), ("appId", "sdk".into())])),
            ("asyncProgress", true.into()),
            ("subscriptions", map([("shell", map([("status", true.into())]))])),
        ]);
        pitcher.ask("client/join", join).await.map(|_| pitcher)
    }

    async fn ask(&mut self, method: &str, params: Packed) -> Result<Packed, Refusal> {
        self.asked += 1;
        self.socket
            .send(pack(&map([("id", self.asked.into()), ("method", method.into()), ("params", params)])))
            .await?;
        loop {
            let message = self.receive().await?;
            if field(&message, "id").as_u64() != Some(self.asked) {
                self.notices.push_back(message);
                continue;
            }
            return match field(field(&message, "error"), "message").as_str() {
                Some(cause) => Err(Refusal::failed(format!("{method} failed: {cause:.500}"))),
                None => Ok(field(&message, "result").clone()),
            };
        }
    }

    async fn receive(&mut self) -> Result<Packed, Refusal> {
        Ok(unpack(&self.socket.receive().await?).unwrap_or(Packed::Nil))
    }
}

/// Nil if there is none.
fn field<'a>(map: &'a Packed, name: &str) -> &'a Packed {
    let found = map.as_map().into_iter().flatten().find(|(key, _)| key.as_str() == Some(name));
    found.map_or(&Packed::Nil, |(_, value)| value)
}

fn route(collection: &str, id: &str) -> String {
    format!("/providers/{KIND}/{collection}/{}", encode(id))
}
