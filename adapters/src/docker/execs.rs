//! Execs. One is decided when it is made, and its record stays open until the engine reports its end.

use std::sync::Arc;

use http::{Method, StatusCode};
use sandgate_policies::{Command, Exec, Operation, Sandbox};
use serde_json::{Value, json};

use super::{aim, guest, stream};
use crate::drivers::exec::{self, Launch};
use crate::drivers::{guard, refused};
use crate::wire::json::{self, Object, field, text_at};
use crate::wire::rest::JsonRequest;
use crate::wire::{Body, variables};
use crate::{Call, Caller, Kind, Link, Refusal, manage};

/// The names under which a container's own user and directory are kept.
pub const USER: &str = "user";
pub const DIRECTORY: &str = "directory";

const KNOWN: [&str; 14] = [
    "AttachStderr",
    "AttachStdin",
    "AttachStdout",
    "Cmd",
    "ConsoleSize",
    "Container",
    "Detach",
    "DetachKeys",
    "Env",
    "Privileged",
    "Tty",
    "User",
    "WorkingDir",
    "detachKeys",
];

/// The agent knows an exec as `CONTAINER.EXEC`, so that any replica can tell which sandbox it is in.
#[derive(Clone)]
pub struct ExecId {
    container: String,
    pub exec: String,
}

pub async fn create(
    request: JsonRequest,
    body: Body,
    sandbox: Arc<Sandbox>,
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    let mut request = request.with_query(&[])?.with_body(body, &KNOWN).await?;
    // The engine swallows detach keys, so with others than its own a shell could read something else than policy did.
    request.body.retain(|name, _| !["Container", "DetachKeys", "detachKeys"].contains(&name.as_str()));
    let argv = words(&request.body, "Cmd")?;
    let env = variables::parse(request.get_or_default::<Vec<String>>("Env")?);
    let exec = Exec {
        command: Command::Argv(argv.clone()),
        user: request.text("User")?.map(|user| user_name(&user)).or(caller.secret(USER).await?),
        cwd: request.text("WorkingDir")?.or(caller.secret(DIRECTORY).await?),
        env: env.clone(),
        interactive: request.get_or_default("AttachStdin")?,
    };
    let privileged = crate::account_wide("exec with Privileged");
    let operations =
        [Operation::Exec(exec)].into_iter().chain(request.get_or_default::<bool>("Privileged")?.then_some(privileged));
    let terminal = request.get_or_default("Tty")?;
    let user = request.text("User")?;
    let refused_id = refused::new_id();
    let made = json!({"Id": format!("{}.{refused_id}", sandbox.id)});
    let call = Call::new(operations.collect::<Vec<_>>(), async move |link| {
        let run_as = |_: &_| guest::run_as(&*link, user).inspect(|_| request.set("User", "0"));
        let Launch { command, env, exec } = exec::launch_as(&*link, argv, env, run_as);
        request.set("Cmd", command);
        request.set("Env", variables::list(env));
        let mut reply = request.open(&*link).await?;
        if let Some(id) = reply.value.as_mut().and_then(|made| made.get_mut("Id")) {
            let process = text_at(id, "").to_owned();
            exec.detached(&process, terminal).await?;
            *id = format!("{}.{process}", sandbox.id).into();
        }
        Ok(reply.close())
    });
    Ok(call.taking_guard().or_process(refused_id, move |_| json::response(StatusCode::CREATED, &made)))
}

pub async fn decode(
    mut request: JsonRequest,
    body: Body,
    name: &str,
    verb: &str,
    caller: &mut dyn Caller,
) -> Result<Call, Refusal> {
    let (container, exec) = name.split_once('.').ok_or_else(unknown)?;
    let id = ExecId { container: caller.select(container).await?.id.clone(), exec: exec.to_owned() };
    if let Some(stderr) = refused::find(caller, exec).await? {
        request.read(body).await?;
        return match verb {
            "start" => stream::replay(&request, stderr),
            _ => Ok(Call::answered(json::response(StatusCode::OK, &id.refused()))),
        };
    }
    aim(&mut request, exec, 1);
    match (request.head.method.clone().as_str(), verb) {
        ("POST", "start") => {
            let mut request = request.with_query(&[])?.with_body(body, &["ConsoleSize", "Detach", "Tty"]).await?;
            // The engine insists on a body.
            request.set("Detach", request.get_or_default::<bool>("Detach")?);
            stream::start(request, id)
        }
        ("POST", "resize") => {
            let request = request.with_query(&["h", "w"])?;
            Ok(Call::new(manage("resize"), async move |link| {
                id.look(&*link).await?;
                request.send(&*link).await
            }))
        }
        ("GET", "json") => Ok(Call::new(Operation::Inspect, async move |link| {
            Ok(json::response(StatusCode::OK, &id.look(&*link).await?))
        })),
        _ => Err(request.unknown_route()),
    }
}

impl ExecId {
    fn refused(&self) -> Value {
        json!({
            "ID": format!("{}.{}", self.container, self.exec), "ContainerID": self.container, "Running": false,
            "ExitCode": refused::EXIT_CODE, "Pid": 0, "ProcessConfig": {"entrypoint": "", "arguments": []},
        })
    }

    /// The engine's account of it. Refuses one of another container, and records the end of one that is over.
    pub async fn look(&self, link: &dyn Link) -> Result<Value, Refusal> {
        let reply = JsonRequest::internal(Method::GET, &["exec", &self.exec, "json"]).open(link).await?;
        let mut exec =
            reply.value.filter(|exec| text_at(exec, "/ContainerID") == self.container).ok_or_else(unknown)?;
        let code = exec.get("ExitCode").and_then(Value::as_i64).filter(|_| exec.get("Running") != Some(&true.into()));
        if let Some(code) = code {
            exec::exited(link, &self.exec, code);
        }
        if let Some(process) = exec.get_mut("ProcessConfig").and_then(Value::as_object_mut) {
            guard::unwrap_command(process, "entrypoint", "arguments");
        }
        if let Some(id) = exec.get_mut("ID") {
            *id = format!("{}.{}", self.container, self.exec).into();
        }
        Ok(exec)
    }
}

fn unknown() -> Refusal {
    Refusal::new(Kind::NotFound, "no such exec was made through this gateway")
}

/// A list of words, which the engine also takes as one.
pub fn words(object: &Object, name: &str) -> Result<Vec<String>, Refusal> {
    match object.get(name) {
        Some(Value::String(word)) => Ok(vec![word.clone()]),
        _ => Ok(field(object, name)?.unwrap_or_default()),
    }
}

/// From `USER[:GROUP]`. The engine reads `00` and `+0` as root's number.
pub fn user_name(given: &str) -> String {
    let user = given.split(':').next().unwrap_or_default();
    match user.parse::<i64>() {
        Ok(0) => "root".into(),
        Ok(number) => number.to_string(),
        Err(_) if user.is_empty() => "root".into(),
        Err(_) => user.to_owned(),
    }
}
