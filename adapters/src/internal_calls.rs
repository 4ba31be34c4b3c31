//! Calls that the gateway makes itself: for `doctor`, the kill switch, and keeping sandboxes in line with policy.
//! An adapter words each as its SDK would and hands it to the gateway, so it is decoded and recorded like any other.

use async_trait::async_trait;
use bytes::Bytes;
use http::{Method, StatusCode};

use crate::drivers::firewall;
use crate::wire::json::succeeded;
use crate::wire::{Request, Response, empty, outbound};
use crate::{Refusal, Warm};

/// The gateway's own pipeline, with the agent and the account already settled. Requests need no credential or host.
#[async_trait]
pub trait Client: Send + Sync {
    async fn call(&self, request: Request) -> Result<Response, Refusal>;
}

#[async_trait]
pub trait InternalCalls {
    /// Whether `create`, `exec` and the file calls are there.
    fn can_create(&self) -> bool {
        false
    }

    /// A sandbox from the provider's default template, unless one is named. Returns its id.
    async fn create(&self, _: &dyn Client, _template: Option<&str>, _ttl_seconds: u32) -> Result<String, Refusal> {
        Err(unsupported("create a sandbox"))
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

    async fn exec(&self, _: &dyn Client, _sandbox: &str, _line: &str) -> Result<Ran, Refusal> {
        Err(unsupported("run a command"))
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

fn unsupported(what: &str) -> Refusal {
    Refusal::invalid(format!("the gateway cannot {what} by itself at this provider"))
}
