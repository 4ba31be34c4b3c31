//! The guard in a Modal sandbox. Modal starts an argv with no shell, and has no daemon on a port.

use async_trait::async_trait;

use super::Modal;
use super::api::{self, TASK};
use super::internal_calls::run_in;
use super::proto::AnyTaskRequest;
use crate::wire::proto::Message;
use crate::wire::{Request, Response};
use crate::{Client, Guest, Inside, Job, Ran, Refusal};

#[async_trait]
impl Guest for Modal {
    /// The file tool is there, which Modal runs for each file call.
    fn protected_paths(&self, _: &str) -> Vec<String> {
        vec!["/__modal/".into()]
    }

    async fn run(&self, inside: &Inside<'_>, Job { argv, input, .. }: Job) -> Result<Ran, Refusal> {
        let task = inside.link.sandboxes().secret(TASK);
        let task = task.ok_or_else(|| Refusal::unavailable("the sandbox has not started yet"))?;
        let arguments: Vec<_> = argv.iter().map(String::as_str).collect();
        let (task, input) = (Message::of(AnyTaskRequest::TASK_ID, &task), Some(input).filter(|it| !it.is_empty()));
        let (code, stdout, stderr) = run_in(&Direct(self, inside), task, &arguments, inside.env.clone(), input).await?;
        Ok(Ran::of(code.into(), &stdout, stderr.as_bytes()))
    }
}

/// Sends the gateway's own calls over a link that it already has.
struct Direct<'a>(&'a Modal, &'a Inside<'a>);

#[async_trait]
impl Client for Direct<'_> {
    async fn call(&self, request: Request) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let mut rpc = api::parse(self.0.tokens.clone(), head)?;
        rpc.api.sandbox = self.1.sandbox.to_owned();
        rpc.send(self.1.link, body).await
    }
}
