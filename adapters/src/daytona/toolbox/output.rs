//! What v2 says of a process after its start: its record, its end, and its output in pages or as server-sent events.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::{TryStreamExt, stream};
use sandgate_policies::Operation;
use serde_json::{Value, json};

use super::sessions;
use crate::daytona::api::{DaytonaRequest, text_in};
use crate::drivers::exec::{self, Execution};
use crate::wire::{Body, CONTROL_LIMIT, chunks, streamed};
use crate::{Call, Link, Refusal};

pub fn inspect(request: DaytonaRequest, process: Option<String>) -> Call {
    Call::new(Operation::Inspect, async move |link| {
        let (id, is_text) = (process.unwrap_or_default(), request.query.get("encoding") != Some("base64"));
        if request.query.get("follow").is_some_and(|follow| follow != "false") {
            let mut reply = request.send(&*link).await?;
            reply.headers_mut().remove("content-length");
            return Ok(reply.map(|body| follow(link, id, body, is_text)));
        }
        request
            .rewrite(&*link, async |reply| match reply.get("frames") {
                Some(_) if is_text => add_notices(&*link, &id, reply).await,
                _ => observe(&*link, &id, reply).await,
            })
            .await
    })
}

/// Reports a process's end, if `reply` tells of it. The egress proxy's refusals wait for the last page of its output.
pub async fn observe(link: &dyn Link, id: &str, reply: &mut Value) -> Result<(), Refusal> {
    sessions::restore(reply);
    let Some(code) = exit_code(reply) else { return Ok(()) };
    let Some(exec) = Execution::pending(link, id) else {
        exec::exited(link, id, code);
        return Ok(());
    };
    exec.output(|| frames(reply).filter_map(|frame| text_in(frame, "data")).collect::<String>());
    let Some(notices) = exec.finish(code) else { return Ok(()) };
    match reply.get_mut("logs").filter(|page| page.get("eof") == Some(&Value::Bool(true))) {
        Some(page) => append(page, &notices),
        None => exec::hold_notices(link, id, notices).await?,
    }
    Ok(())
}

async fn add_notices(link: &dyn Link, id: &str, page: &mut Value) -> Result<(), Refusal> {
    if page.get("eof") == Some(&Value::Bool(true)) {
        append(page, &exec::take_notices(link, id).await?);
    }
    Ok(())
}

fn frames(process: &Value) -> impl Iterator<Item = &Value> {
    process.pointer("/logs/frames").and_then(Value::as_array).into_iter().flatten()
}

fn append(page: &mut Value, notices: &str) {
    let frame = stderr_frame(notices, page.get("nextCursor"));
    if let Some(Value::Array(frames)) = page.get_mut("frames") {
        frames.extend(frame);
    }
}

fn stderr_frame(text: &str, cursor: Option<&Value>) -> Option<Value> {
    let now = chrono::Utc::now().timestamp_millis();
    (!text.is_empty()).then(|| json!({"channel": "stderr", "cursor": cursor, "data": text, "timestamp": now}))
}

/// A wait that runs out also says `timed_out`, but has neither a code nor a signal.
fn exit_code(reply: &Value) -> Option<i64> {
    let signal = text_in(reply, "signal").map(|name| match name.trim_start_matches("SIG") {
        "HUP" => 129,
        "INT" => 130,
        "KILL" => 137,
        "TERM" => 143,
        _ => -1,
    });
    let has_ended = text_in(reply, "state") == Some("terminal")
        || text_in(reply, "reason").is_some_and(|reason| reason != "timed_out");
    reply.get("exitCode").and_then(Value::as_i64).or(signal).or(has_ended.then_some(-1))
}

/// Passes events on whole, and reads only the one that holds the process's record.
fn follow(link: Arc<dyn Link>, id: String, body: Body, is_text: bool) -> Body {
    streamed(stream::try_unfold((chunks(body), BytesMut::new()), move |(mut chunks, mut held)| {
        let (link, id) = (link.clone(), id.clone());
        async move {
            loop {
                let blank_line = held.windows(2).position(|pair| pair == b"\n\n" || pair == b"\n\r").map(|at| at + 2);
                if let Some(end) = blank_line {
                    let event = read_event(&*link, &id, held.split_to(end).freeze(), is_text).await?;
                    return Ok(Some((event, (chunks, held))));
                }
                match chunks.try_next().await? {
                    Some(_) if held.len() > CONTROL_LIMIT => {
                        return Err(Refusal::failed("an event from the provider is too large"));
                    }
                    Some(chunk) => held.extend_from_slice(&chunk),
                    None => return Ok((!held.is_empty()).then(|| (held.split().freeze(), (chunks, held)))),
                }
            }
        }
    }))
}

async fn read_event(link: &dyn Link, id: &str, event: Bytes, is_text: bool) -> Result<Bytes, Refusal> {
    let text = String::from_utf8_lossy(&event);
    let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let Some(data) = field("data:").filter(|_| field("event:") == Some("state")) else { return Ok(event) };
    let mut record: Value =
        serde_json::from_str(data).map_err(|_| Refusal::failed("an event from the provider is not JSON"))?;
    let notices = if is_text { exec::take_notices(link, id).await? } else { String::new() };
    observe(link, id, &mut record).await?;
    let before = stderr_frame(&notices, record.get("cursor")).map(|frame| format!("event: log\ndata: {frame}\n\n"));
    Ok((before.unwrap_or_default() + &text.replacen(data, &record.to_string(), 1)).into())
}
