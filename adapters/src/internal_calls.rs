//! Calls that the gateway makes itself: for `doctor`, the kill switch, and keeping sandboxes in line with policy.
//! An adapter words each as its SDK would and hands it to the gateway, so it is decoded and recorded like any other.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use http::{Method, StatusCode};
use serde_json::Value;

use crate::drivers::firewall;
use crate::wire::json::{self, succeeded};
use crate::wire::{Request, Response, empty, outbound};
use crate::{Kind, Refusal, Warm};

/// How the refusal of a call that an adapter lacks ends.
const UNSUPPORTED: &str = "by itself at this provider";

/// The gateway's own pipeline, with the agent and the account already settled. Requests need no credential or host.
#[async_trait]
pub trait Client: Send + Sync {
    async fn call(&self, request: Request) -> Result<Response, Refusal>;
}

#[async_trait]
pub trait InternalCalls {
    /// Whether MCP tools may use `create`, `exec` and the file calls.
    fn can_create(&self) -> bool {
        false
    }

    /// A sandbox from the provider's default template, unless one is named. Returns its id.
    async fn create(&self, _: &dyn Client, _template: Option<&str>, _ttl_seconds: u32) -> Result<String, Refusal> {
        Err(unsupported("create a sandbox"))
    }

    /// The names of the provider's APIs, if it has several and each makes sandboxes of its own.
    fn apis(&self) -> &[&'static str] {
        &[""]
    }

    /// A running sandbox of that API for `doctor`, which can be paused and forked if any can.
    async fn create_to_examine(
        &self,
        client: &dyn Client,
        _api: &str,
        template: Option<&str>,
        ttl_seconds: u32,
    ) -> Result<String, Refusal> {
        self.create(client, template, ttl_seconds).await
    }

    /// Refuses a pool that this provider could never fill, or never use.
    fn check_warm(&self, _: &Warm) -> Result<(), Refusal> {
        Err(unsupported("keep a warm pool"))
    }

    /// A sandbox for a warm pool. Returns its id.
    async fn create_warm(&self, _: &dyn Client, _: &Warm<'_>) -> Result<String, Refusal> {
        Err(unsupported("keep a warm pool"))
    }

    /// For a provider that answers a create before the sandbox has started.
    async fn until_running(&self, _: &dyn Client, _sandbox: &str) -> Result<(), Refusal> {
        Ok(())
    }

    /// An adapter implements this if its provider takes no input, and otherwise `run`.
    async fn exec(&self, client: &dyn Client, sandbox: &str, line: &str) -> Result<Ran, Refusal> {
        self.run(client, sandbox, line, None).await
    }

    /// Starts a command, and then sends it one line of input, if there is one.
    async fn run(&self, _: &dyn Client, _sandbox: &str, _line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
        Err(unsupported(if input.is_some() { "send input to a command" } else { "run a command" }))
    }

    /// Where both commands and file calls can write: a directory with its slash, or nothing for the home.
    fn scratch_directory(&self) -> &str {
        "/tmp/"
    }

    async fn read_file(&self, _: &dyn Client, _sandbox: &str, _path: &str) -> Result<Bytes, Refusal> {
        Err(unsupported("read a file"))
    }

    async fn write_file(&self, _: &dyn Client, _sandbox: &str, _path: &str, _content: Bytes) -> Result<(), Refusal> {
        Err(unsupported("write a file"))
    }

    /// Returns the snapshot's id.
    async fn snapshot(&self, _: &dyn Client, _sandbox: &str) -> Result<String, Refusal> {
        Err(unsupported("take a snapshot"))
    }

    /// A running sandbox with this one's files, by a fork or from a snapshot. A restore in place gives the same id.
    async fn fork(&self, _: &dyn Client, _sandbox: &str, _ttl_seconds: u32) -> Result<String, Refusal> {
        Err(unsupported("fork or restore a sandbox"))
    }

    /// Ends once the sandbox no longer runs.
    async fn pause(&self, _: &dyn Client, _sandbox: &str) -> Result<(), Refusal> {
        Err(unsupported("pause a sandbox"))
    }

    /// Ends once it runs again.
    async fn resume(&self, _: &dyn Client, _sandbox: &str) -> Result<(), Refusal> {
        Err(unsupported("resume a sandbox"))
    }

    /// Stops its processes and keeps its files, so that no time-out of the provider's takes them.
    async fn freeze(&self, _: &dyn Client, _sandbox: &str) -> Result<(), Refusal> {
        Err(unsupported("stop a sandbox's processes and keep its files"))
    }

    /// Lets it run again after `freeze`.
    async fn thaw(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        self.resume(client, sandbox).await
    }

    /// A new sandbox from what `snapshot` gave for this one. Returns its id.
    async fn restore(
        &self,
        client: &dyn Client,
        _sandbox: &str,
        snapshot: &str,
        ttl_seconds: u32,
    ) -> Result<String, Refusal> {
        self.create(client, Some(snapshot), ttl_seconds).await
    }

    /// The request with which an SDK changes the sandbox's network rules, with no rules in it.
    async fn network_update(&self, _: &dyn Client, _sandbox: &str) -> Result<Request, Refusal> {
        Err(unsupported("change a running sandbox's network"))
    }

    /// Sends the sandbox's network rules again, as policy has them today.
    async fn restate_network(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        firewall::restate(client, self.network_update(client, sandbox).await?).await
    }

    /// Looks at the sandbox, which marks it ended if the provider no longer has it.
    async fn look(&self, _: &dyn Client, _sandbox: &str) -> Result<(), Refusal> {
        Err(unsupported("look at a sandbox"))
    }

    async fn delete(&self, _: &dyn Client, _sandbox: &str) -> Result<(), Refusal> {
        Err(unsupported("delete a sandbox"))
    }

    /// The same, by what `create_to_examine` gave, which need not be the sandbox's id in the gateway.
    async fn delete_examined(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        self.delete(client, sandbox).await
    }
}

#[derive(Debug, Default, serde::Serialize)]
pub struct Ran {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub(crate) fn of(exit_code: i64, stdout: &[u8], stderr: &[u8]) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self { exit_code: exit_code as i32, stdout: text(stdout), stderr: text(stderr) }
    }
}

/// A call about a sandbox that may be gone already.
pub(crate) async fn done_or_gone(client: &dyn Client, method: Method, path: &str) -> Result<(), Refusal> {
    let reply = client.call(outbound(method, "", path, empty())?).await?;
    if reply.status() == StatusCode::NOT_FOUND { Ok(()) } else { succeeded(reply).await.map(drop) }
}

/// A JSON call that has to succeed. Gives null for a reply with no JSON.
pub(crate) async fn fetch(client: &dyn Client, method: Method, path: &str, body: Value) -> Result<Value, Refusal> {
    let body = if body.is_null() { empty() } else { json::body(&body) };
    let reply = succeeded(client.call(outbound(method, "", path, body)?).await?).await?;
    Ok(serde_json::from_slice(&reply).unwrap_or_default())
}

/// The text that a reply has to have at `pointer`.
pub(crate) fn required(reply: &Value, pointer: &str) -> Result<String, Refusal> {
    let found = json::text(reply, pointer).map(str::to_owned);
    found.ok_or_else(|| Refusal::failed(format!("the provider's reply has nothing at {pointer}")))
}

/// Asks until the answer is yes, for up to ten minutes. `what` completes "the sandbox did not".
pub(crate) async fn until<F: Future<Output = Result<bool, Refusal>>>(
    what: &str,
    ask: impl Fn() -> F,
) -> Result<(), Refusal> {
    let began = Instant::now();
    while !ask().await? {
        if began.elapsed() > Duration::from_secs(600) {
            return Err(Refusal::failed(format!("the sandbox did not {what} within ten minutes")));
        }
        tokio::time::sleep((began.elapsed() / 4).clamp(Duration::from_millis(50), Duration::from_secs(2))).await;
    }
    Ok(())
}

/// A name for something that `doctor` makes.
pub(crate) fn fresh_name() -> String {
    format!("doctor-{:08x}", uuid::Uuid::new_v4().as_fields().0)
}

pub(crate) fn unsupported(what: &str) -> Refusal {
    Refusal::invalid(format!("the gateway cannot {what} {UNSUPPORTED}"))
}

impl Refusal {
    /// Whether the adapter has no such call of its own.
    pub fn is_unsupported(&self) -> bool {
        self.kind == Kind::Invalid && self.message.ends_with(UNSUPPORTED)
    }
}
