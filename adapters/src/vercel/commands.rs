//! Commands. One that is waited for answers with lines of JSON: itself, its output, and itself again with an exit code.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use sandgate_policies::{Command, Exec, Operation};
use serde_json::{Value, json};

use super::{confine, passed_on};
use crate::wire::ask::{Ask, answer, text};
use crate::wire::json::Reply;
use crate::wire::{Response, lines, relay};
use crate::{Call, Caller, Input, Link, Refusal, manage};

pub fn decode(mut ask: Ask, rest: &[&str], home: String, caller: &dyn Caller) -> Result<Call, Refusal> {
    match (ask.head.method.clone().as_str(), rest) {
        ("POST", []) => run(ask, home, caller),
        ("POST", [command, "stdin"]) => input(ask, command, caller),
        ("POST", [_, "kill"]) => confine(&mut ask, caller, &[], &["signal"]).map(|()| passed_on(manage("signal"), ask)),
        ("GET", [] | [_, "logs"]) => confine(&mut ask, caller, &[], &[]).map(|()| passed_on(Operation::Inspect, ask)),
        ("GET", [command]) => {
            confine(&mut ask, caller, &["wait"], &[])?;
            let command = (*command).to_owned();
            Ok(Call::new(Operation::Inspect, async move |link| {
                let reply = Reply::open(ask.send(&*link).await?, &[]).await?;
                if let Some((exec, code)) =
                    link.sandboxes().pending_exec(&command).zip(reply.value.as_ref().and_then(exit_code))
                {
                    exec.exited(code);
                }
                Ok(reply.close())
            }))
        }
        _ => Err(ask.unknown()),
    }
}

fn run(mut ask: Ask, home: String, caller: &dyn Caller) -> Result<Call, Refusal> {
    let fields = ["command", "args", "cwd", "env", "sudo", "wait", "logs", "attachStdin", "timeout"];
    confine(&mut ask, caller, &["wait", "logs"], &fields)?;
    let mut env: BTreeMap<String, String> = ask.get("env")?.unwrap_or_default();
    let exec = Exec {
        command: Command::Argv([vec![ask.required("command")?], ask.get("args")?.unwrap_or_default()].concat()),
        user: (ask.get("sudo")? == Some(true)).then(|| "root".into()),
        // Root's commands too start in the session's directory.
        cwd: Some(ask.get("cwd")?.unwrap_or(home)),
        env: env.clone(),
        interactive: ask.get("attachStdin")? == Some(true),
    };
    Ok(Call::new(Operation::Exec(exec), async move |link| {
        env.extend(link.exec().env());
        ask.body.insert("env".into(), json!(env));
        let reply = ask.send(&*link).await?;
        if lines::is_stream(&reply) {
            return Ok(follow(link, relay(reply, &[])));
        }
        let reply = Reply::open(reply, &[]).await?;
        if let Some(command) = reply.value.as_ref().and_then(|started| text(started, "/command/id")) {
            link.exec().started(command, false).await?;
            link.exec().await_exit(command);
        }
        Ok(reply.close())
    }))
}

fn follow(link: Arc<dyn Link>, reply: Response) -> Response {
    lines::map(reply, move |line| {
        let link = link.clone();
        async move {
            let event: Value = serde_json::from_slice(&line).unwrap_or_default();
            if let Some(code) = exit_code(&event) {
                let notices = link
                    .exec()
                    .notices()
                    .into_iter()
                    .map(|data| format!("{}\n", json!({"stream": "stderr", "data": data})));
                let notices: String = notices.collect();
                link.exec().exited(code);
                return Ok(Bytes::from([notices.as_bytes(), &line].concat()));
            }
            if let Some(command) = text(&event, "/command/id") {
                link.exec().started(command, false).await?;
            } else if let Some(output) = text(&event, "/data") {
                link.exec().printed(&mut || output.into());
            }
            Ok(line)
        }
    })
}

fn input(mut ask: Ask, command: &str, caller: &dyn Caller) -> Result<Call, Refusal> {
    confine(&mut ask, caller, &[], &["data", "offset", "close"])?;
    let data = BASE64_STANDARD.decode(ask.get::<String>("data")?.unwrap_or_default());
    let data = Bytes::from(data.map_err(|_| Refusal::invalid("data is not base64"))?);
    let offset = ask.get::<u64>("offset")?.filter(|_| !data.is_empty());
    let input = Input { process: command.to_owned(), data, eof: ask.get("close")? == Some(true) };
    Ok(Call::new(input, async move |link| {
        // Vercel skips what lies before its count, so the process would get only a part of what was decided on.
        if offset.is_some() {
            let body = std::mem::take(&mut ask.body);
            let counted = ask.send(&*link).await?;
            if !counted.status().is_success() {
                return Ok(relay(counted, &[]));
            }
            if answer(counted).await?.get("bytesWritten").and_then(Value::as_u64) != offset {
                return Err(Refusal::invalid("offset must be the number of bytes written so far"));
            }
            ask.body = body;
        }
        Ok(relay(ask.send(&*link).await?, &[]))
    }))
}

fn exit_code(event: &Value) -> Option<i32> {
    event.pointer("/command/exitCode")?.as_i64().map(|code| code as i32)
}
