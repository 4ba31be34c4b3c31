//! What the daemon would say of a refused command, had it run and failed.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::StatusCode;
use serde_json::{Value, json};

use crate::daytona::api::DaytonaRequest;
use crate::drivers::refused::{self, ERROR_NAME, EXIT_CODE};
use crate::wire::json::{self, Object};
use crate::wire::socket::{Handshake, Message};
use crate::wire::{Response, typed};
use crate::{Call, Caller, Refusal};

/// Starts each piece of stderr on a v0 socket.
const STDERR_MARK: [u8; 3] = [2; 3];
/// Ends the id of a v2 process that was to run code, whose reason is an error's frame.
const CODE: &str = "-code";

/// v0's `execute` and `code-run`.
pub fn result(stderr: &str) -> Response {
    json::response(StatusCode::OK, &json!({"exitCode": EXIT_CODE, "result": stderr}))
}

/// A command in a v0 session.
pub fn in_session(call: Call, is_async: bool) -> Call {
    let id = refused::new_id();
    call.or_process(id.clone(), move |stderr| match is_async {
        true => json::response(StatusCode::ACCEPTED, &json!({"cmdId": id})),
        false => json::response(
            StatusCode::OK,
            &json!({"cmdId": id, "exitCode": EXIT_CODE, "output": stderr, "stdout": "", "stderr": stderr}),
        ),
    })
}

/// A v2 process, for the request that was to start it.
pub fn process(request: &DaytonaRequest) -> impl FnOnce(Call) -> Call + use<> {
    let is_code = request.body.get("code").is_some_and(Value::is_string);
    let id = refused::new_id() + if is_code { CODE } else { "" };
    let wants_logs = request.query.get("logs").is_some();
    move |call| {
        call.or_process(id.clone(), move |stderr| {
            let mut process = describe(&id);
            process.extend(wants_logs.then(|| ("logs".into(), page(vec![frame(&id, stderr, false)]))));
            json::response(StatusCode::CREATED, &process)
        })
    }
}

/// `None` if the call is not about a refused command.
pub async fn later_call(
    request: &DaytonaRequest,
    path: &[&str],
    caller: &mut dyn Caller,
) -> Result<Option<Call>, Refusal> {
    let (is_v0, id, rest) = match path {
        ["process", "session", _, "command", id, rest @ ..] => (true, id, rest),
        ["processes", id, rest @ ..] => (false, id, rest),
        _ => return Ok(None),
    };
    let Some(stderr) = refused::find(caller, id).await? else { return Ok(None) };
    let socket = request.head.headers.contains_key("upgrade").then(|| Handshake::of(&request.head)).transpose()?;
    if let Some(socket) = socket {
        let output =
            if is_v0 { [&STDERR_MARK, stderr.as_bytes()].concat() } else { stderr.replace('\n', "\r\n").into() };
        let replay = async move |_| Ok(socket.replay(vec![Message::binary(output)]));
        return Ok(Some(Call::new(sandgate_policies::Operation::Inspect, replay)));
    }
    let ok = |value: Value| json::response(StatusCode::OK, &value);
    Ok(Some(Call::answered(match (request.head.method.as_str(), is_v0, rest) {
        ("GET", true, []) => ok(json!({"id": id, "command": "", "exitCode": EXIT_CODE})),
        ("GET", true, ["logs"]) => ok(json!({"output": stderr, "stdout": "", "stderr": stderr})),
        ("GET", false, []) => ok(describe(id).into()),
        ("GET", false, ["wait"]) => ok(json!({"reason": "exited", "exitCode": EXIT_CODE})),
        ("GET", false, ["logs"]) => logs(request, id, &stderr),
        ("GET", ..) => return Err(request.unknown_route()),
        // Input, a signal or a new size, none of which has a process to go to.
        _ => json::response(StatusCode::NO_CONTENT, &()).map(|_| crate::wire::empty()),
    })))
}

fn logs(request: &DaytonaRequest, id: &str, stderr: &str) -> Response {
    let is_unread = request.query.get("cursor").is_none_or(|cursor| cursor == "0");
    let frames = Vec::from_iter(is_unread.then(|| frame(id, stderr, request.query.get("encoding") == Some("base64"))));
    if request.query.get("follow").is_none_or(|follow| follow == "false") {
        return json::response(StatusCode::OK, &page(frames));
    }
    let mut state = describe(id);
    state.insert("cursor".into(), "1".into());
    let events = frames.into_iter().map(|frame| ("log", frame));
    let events = events.chain([("state", state.into()), ("eof", json!({"cursor": "1"}))]);
    typed(
        "text/event-stream",
        events.map(|(name, data)| format!("event: {name}\ndata: {data}\n\n")).collect::<String>(),
    )
}

fn describe(id: &str) -> Object {
    let process = json!({
        "id": id, "kind": if id.ends_with(CODE) { "code" } else { "exec" }, "stdin": "closed", "keepLogs": "on_exit_ttl",
        "createdAt": chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Millis, true), "truncatedHead": false,
        "state": "terminal", "reason": "exited", "exitCode": EXIT_CODE, "cwd": "/",
    });
    process.as_object().cloned().unwrap_or_default()
}

fn page(frames: Vec<Value>) -> Value {
    json!({"frames": frames, "nextCursor": "1", "truncatedHead": false, "eof": true})
}

fn frame(id: &str, stderr: &str, is_base64: bool) -> Value {
    let (channel, data) = match id.ends_with(CODE) {
        true => ("error", json!({"ename": ERROR_NAME, "evalue": stderr.trim_end(), "traceback": []}).to_string()),
        false => ("stderr", stderr.to_owned()),
    };
    let data = if is_base64 { BASE64_STANDARD.encode(data) } else { data };
    json!({"channel": channel, "cursor": "1", "data": data, "timestamp": chrono::Utc::now().timestamp_millis()})
}
