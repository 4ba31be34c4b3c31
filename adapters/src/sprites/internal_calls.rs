//! The gateway's own calls, worded as Fly's SDK words them.

use async_trait::async_trait;
use bytes::Bytes;
use http::Method;
use serde_json::{Value, json};

use super::commands::{EXIT, STDERR, STDIN, STDIN_EOF, STDOUT};
use super::{KIND, Sprites};
use crate::internal_calls::{done_or_gone, fetch, fresh_name, required};
use crate::wire::in_memory::OwnSocket;
use crate::wire::json::{succeeded, text_at};
use crate::wire::socket::Message;
use crate::wire::{Request, empty, encode, full, outbound};
use crate::{Client, InternalCalls, Ran, Refusal};

#[async_trait]
impl InternalCalls for Sprites {
    /// A sprite has no lifetime.
    async fn create(&self, client: &dyn Client, template: Option<&str>, _: u32) -> Result<String, Refusal> {
        let fields =
            [("name", fresh_name())].into_iter().chain(template.map(|runtime| ("runtime", runtime.to_owned())));
        required(&fetch(client, Method::POST, &format!("/providers/{KIND}/v1/sprites"), fields.collect()).await?, "/id")
    }

    async fn run(&self, client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
        run(client, sandbox, line, input).await
    }

    /// A checkpoint leaves `/tmp` out.
    fn scratch_directory(&self) -> &str {
        "/home/sprite/"
    }

    async fn read_file(&self, client: &dyn Client, sandbox: &str, path: &str) -> Result<Bytes, Refusal> {
        let request = outbound(Method::GET, route(sandbox), &format!("/fs/read?path={}", encode(path)), empty())?;
        succeeded(client.call(request).await?).await
    }

    async fn write_file(&self, client: &dyn Client, sandbox: &str, path: &str, content: Bytes) -> Result<(), Refusal> {
        let request =
            outbound(Method::PUT, route(sandbox), &format!("/fs/write?path={}", encode(path)), full(content))?;
        succeeded(client.call(request).await?).await.map(drop)
    }

    /// The rules change between the checkpoint and its restore, which must not bring the old ones back.
    async fn fork(&self, client: &dyn Client, sandbox: &str, _: u32) -> Result<String, Refusal> {
        let (sprite, comment) = (route(sandbox), fresh_name());
        fetch(client, Method::POST, &format!("{sprite}/checkpoint"), json!({"comment": comment})).await?;
        let all = fetch(client, Method::GET, &format!("{sprite}/checkpoints"), Value::Null).await?;
        let own = all.as_array().into_iter().flatten().find(|one| text_at(one, "/comment") == comment);
        let id = required(own.ok_or_else(|| Refusal::failed("Fly took no checkpoint"))?, "/id")?;
        self.restate_network(client, sandbox).await?;
        fetch(client, Method::POST, &format!("{sprite}/checkpoints/{}/restore", encode(&id)), Value::Null).await?;
        Ok(sandbox.to_owned())
    }

    async fn network_update(&self, _: &dyn Client, sandbox: &str) -> Result<Request, Refusal> {
        outbound(Method::POST, route(sandbox), "/policy/network", empty())
    }

    async fn look(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::GET, &route(sandbox)).await
    }

    async fn delete(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        done_or_gone(client, Method::DELETE, &route(sandbox)).await
    }
}

async fn run(client: &dyn Client, sandbox: &str, line: &str, input: Option<&str>) -> Result<Ran, Refusal> {
    let start = format!("/exec?cmd=sh&cmd=-c&cmd={}&stdin={}", encode(line), input.is_some());
    let mut socket = OwnSocket::open(client, outbound(Method::GET, route(sandbox), &start, empty())?).await?;
    if let Some(input) = input {
        socket.send(Message::binary([&[STDIN], input.as_bytes()].concat())).await?;
        socket.send(Message::binary(vec![STDIN_EOF])).await?;
    }
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let exit_code = loop {
        match socket.receive().await?.into_data().as_ref() {
            [STDOUT, output @ ..] => stdout.extend(output),
            [STDERR, output @ ..] => stderr.extend(output),
            [EXIT, code @ ..] => break code.first().copied().unwrap_or(0).into(),
            text => match serde_json::from_slice::<Value>(text).ok().and_then(|event| event.get("exit_code")?.as_i64())
            {
                Some(code) => break code,
                None => continue,
            },
        }
    };
    socket.close().await;
    Ok(Ran::of(exit_code, &stdout, &stderr))
}

fn route(sandbox: &str) -> String {
    format!("/providers/{KIND}/v1/sprites/{}", encode(sandbox))
}
