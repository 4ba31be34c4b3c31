//! `sandgate mcp`: the gateway's MCP server on standard input and output, for clients that start their servers.

use std::process::ExitCode;

use anyhow::Context;
use futures_util::{StreamExt, stream};
use http::Method;
use serde_json::Value;

use super::caller::{self, Caller};
use super::print;
use crate::mcp;

const AT_ONCE: usize = 64;

pub async fn run(args: caller::Args) -> anyhow::Result<ExitCode> {
    let caller = &Caller::open(args).await?;
    let (sender, mut lines) = tokio::sync::mpsc::channel(1);
    // On a thread of its own, so that a read that is waiting cannot hold up the exit.
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.blocking_send(line))
    });
    stream::poll_fn(|task| lines.poll_recv(task))
        .for_each_concurrent(AT_ONCE, |line| async move {
            if let Some(reply) = answer(caller, line).await {
                print::json(&reply);
            }
        })
        .await;
    Ok(ExitCode::SUCCESS)
}

/// A notification has none.
async fn answer(caller: &Caller, line: String) -> Option<Value> {
    let message = serde_json::from_str::<Value>(&line);
    let id = match &message {
        Ok(message) => message.get("id")?.clone(),
        Err(_) if line.trim().is_empty() => return None,
        Err(_) => Value::Null,
    };
    let headers = message.as_ref().map(mcp::mirrored).unwrap_or_default();
    let reply = async {
        let (status, body) = caller.send(Method::POST, mcp::PATH, &headers, line).await?;
        serde_json::from_slice::<Value>(&body).ok().with_context(|| format!("the gateway answered {status}"))
    };
    let mut reply = reply.await.unwrap_or_else(|error| mcp::error(mcp::REFUSED, format!("{error:#}")));
    // A refusal that came before the message was read has no id.
    reply.as_object_mut()?.insert("id".into(), id);
    Some(reply)
}
