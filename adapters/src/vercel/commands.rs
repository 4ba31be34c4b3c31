//! Commands. One that is waited for answers with lines of JSON: itself, its output, and itself again with an exit code.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::StatusCode;
use sandgate_policies::{Exec, Operation};
use serde_json::{Value, json};

use super::confine;
use crate::drivers::exec::{self, Env, Execution, Launch};
use crate::drivers::refused;
use crate::drivers::screen::{self, Field};
use crate::wire::json::{self, Reply, answer, text};
use crate::wire::rest::JsonRequest;
use crate::wire::{Response, lines, typed};
use crate::{Call, Caller, Input, Refusal, manage};

const LINES: &str = "application/x-ndjson";

pub async fn decode(
    mut request: JsonRequest,
    rest: &[&str],
    home: String,
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    if let [command, later @ ..] = rest
        && let Some(stderr) = refused::find(caller, command).await?
    {
        return Ok(Call::answered(match later {
            ["logs"] => typed(LINES, stderr_line(&stderr)),
            _ => json::response(StatusCode::OK, &refused_command(&request, command, true)),
        }));
    }
    match (request.head.method.clone().as_str(), rest) {
        ("POST", []) => run(request, home, caller),
        ("POST", [command, "stdin"]) => input(request, command, caller),
        ("POST", [_, "kill"]) => {
            confine(&mut request, caller, &[], &["signal"]).map(|()| request.relayed(manage("signal")))
        }
        ("GET", []) => confine(&mut request, caller, &[], &[]).map(|()| request.relayed(Operation::Inspect)),
        ("GET", [_, "logs"]) => {
            confine(&mut request, caller, &[], &[])?;
            Ok(request.relayed(Operation::Inspect).then(async |link, reply| Ok(screen::events(&*link, reply, output))))
        }
        ("GET", [command]) => {
            confine(&mut request, caller, &["wait"], &[])?;
            let command = (*command).to_owned();
            Ok(Call::new(Operation::Inspect, async move |link| {
                let reply = request.open(&*link).await?;
                if let Some(code) = reply.value.as_ref().and_then(exit_code) {
                    exec::exited(&*link, &command, code);
                }
                Ok(reply.close())
            }))
        }
        _ => Err(request.unknown_route()),
    }
}

fn run(mut request: JsonRequest, home: String, caller: &dyn Caller) -> Result<Call, Refusal> {
    let fields = ["command", "args", "cwd", "env", "sudo", "wait", "logs", "attachStdin", "timeout"];
    confine(&mut request, caller, &["wait", "logs"], &fields)?;
    let argv = [vec![request.required("command")?], request.get_or_default("args")?].concat();
    let env: Env = request.get_or_default("env")?;
    let exec = Exec {
        command: exec::argv(argv.clone())?,
        user: (request.get("sudo")? == Some(true)).then(|| "root".into()),
        // Root's commands too start in the session's directory.
        cwd: Some(request.get("cwd")?.unwrap_or(home)),
        env: env.clone(),
        interactive: request.get("attachStdin")? == Some(true),
    };
    let id = refused::new_id();
    let [started, ended] = [false, true].map(|has_ended| refused_command(&request, &id, has_ended));
    let asks = |name| request.body.get(name) == Some(&true.into()) || request.query.get(name) == Some("true");
    let (waits, wants_logs) = (asks("wait"), asks("logs"));
    let call = Call::new(Operation::Exec(exec), async move |link| {
        let Launch { command: argv, env, exec } = exec::launch(&*link, argv, env);
        let mut argv = argv.into_iter();
        request.set("command", argv.next());
        if argv.len() > 0 {
            request.set("args", Value::from_iter(argv));
        }
        request.set("env", json!(env));
        let reply = request.send(&*link).await?;
        if lines::is_stream(&reply) {
            return Ok(screen::events(&*link, follow(exec, reply), output));
        }
        let reply = Reply::open(reply, &[]).await?;
        if let Some(command) = reply.value.as_ref().and_then(|started| text(started, "/command/id")) {
            exec.detached(command, false).await?;
        }
        Ok(reply.close())
    });
    Ok(call.or_process(id, move |stderr| match (waits, wants_logs) {
        (true, true) => typed(LINES, format!("{started}\n{}{ended}\n", stderr_line(stderr))),
        (true, false) => typed(LINES, format!("{started}\n{ended}\n")),
        (false, _) => json::response(StatusCode::OK, &started),
    }))
}

fn refused_command(request: &JsonRequest, id: &str, has_ended: bool) -> Value {
    let command = json!({
        "id": id, "name": "", "args": [], "cwd": "/", "sessionId": request.path.get(3),
        "startedAt": chrono::Utc::now().timestamp_millis(), "exitCode": has_ended.then_some(refused::EXIT_CODE),
    });
    json!({"command": command, "bytesWritten": 0})
}

fn stderr_line(text: &str) -> String {
    format!("{}\n", json!({"stream": "stderr", "data": text}))
}

fn follow(exec: Execution, reply: Response) -> Response {
    lines::map(reply, move |line| {
        let exec = exec.clone();
        async move {
            let event: Value = serde_json::from_slice(&line).unwrap_or_default();
            if let Some(code) = exit_code(&event) {
                let notices = exec.finish(code).map(|text| stderr_line(&text)).unwrap_or_default();
                return Ok(Bytes::from([notices.as_bytes(), &line].concat()));
            }
            if let Some(command) = text(&event, "/command/id") {
                exec.started(command, false).await?;
            } else if let Some(output) = text(&event, "/data") {
                exec.output(|| output);
            }
            Ok(line)
        }
    })
}

fn input(mut request: JsonRequest, command: &str, caller: &dyn Caller) -> Result<Call, Refusal> {
    confine(&mut request, caller, &[], &["data", "offset", "close"])?;
    let data = BASE64_STANDARD.decode(request.get_or_default::<String>("data")?);
    let data = Bytes::from(data.map_err(|_| Refusal::invalid("data is not base64"))?);
    let offset = request.get::<u64>("offset")?.filter(|_| !data.is_empty());
    let input = Input { process: command.to_owned(), data, eof: request.get("close")? == Some(true) };
    Ok(Call::new(input, async move |link| {
        // Vercel skips what lies before its count, so the process would get only a part of what was decided on.
        if offset.is_some() {
            let body = std::mem::take(&mut request.body);
            let counted = request.send(&*link).await?;
            if !counted.status().is_success() {
                return Ok(counted);
            }
            if answer(counted).await?.get("bytesWritten").and_then(Value::as_u64) != offset {
                return Err(Refusal::invalid("offset must be the number of bytes written so far"));
            }
            request.body = body;
        }
        request.send(&*link).await
    }))
}

fn output(_: &str, event: &Value) -> Option<Field> {
    Some(Field::text(text(event, "/stream")?, "/data"))
}

fn exit_code(event: &Value) -> Option<i64> {
    event.pointer("/command/exitCode")?.as_i64()
}
