//! The decision API, for environments with no API to proxy. The caller asks, acts by itself, and reports back.

use std::collections::BTreeMap;

use async_trait::async_trait;
use http::request::Parts;
use http::{Method, StatusCode};
use sandgate_policies::{Access, Command, Connect, Exec, Operation};
use serde::Deserialize;
use serde_json::json;

use crate::drivers::exec::Execution;
use crate::wire::json::{self, Object, field};
use crate::wire::{Request, Response, bearer, read, scoped};
use crate::{
    Adapter, Call, Caller, Credential, Description, Intent, InternalCalls, Kind, NewSandbox, Recognised, Refusal, Site,
    implicit,
};

const DECIDE: &str = "/v1/decide";
const OUTCOME: &str = "/v1/outcome";
/// The query of a caller that will start its command under the guard, if the answer has one. An older gateway ignores it.
const TAKES_GUARD: &str = "guard=true";

pub struct External;

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "camelCase", deny_unknown_fields)]
enum Action {
    Exec {
        line: Option<String>,
        argv: Option<Vec<String>>,
        cwd: Option<String>,
        user: Option<String>,
        #[serde(default)]
        env: BTreeMap<String, String>,
        #[serde(default)]
        interactive: bool,
    },
    RunCode {
        language: String,
        code: String,
    },
    ReadFile {
        path: String,
    },
    WriteFile {
        path: String,
        bytes: Option<u64>,
    },
    DeleteFile {
        path: String,
    },
    ListFiles {
        path: String,
    },
    Connect {
        host: String,
        port: u16,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Outcome {
    ticket: String,
    exit_code: i32,
}

impl InternalCalls for External {}

#[async_trait]
impl Adapter for External {
    fn describe(&self) -> Description<'_> {
        Description { kind: "external", default_api_url: "none:", gaps: &[], options: &[] }
    }

    fn is_proxied(&self) -> bool {
        false
    }

    fn sdk_env(&self, site: &Site, token: &str) -> Vec<(String, String)> {
        vec![("SANDGATE_URL".into(), site.url.clone()), ("SANDGATE_TOKEN".into(), token.into())]
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        let is_ours = [DECIDE, OUTCOME].contains(&head.uri.path()) && !site.names_a_port(&head.uri, &head.headers);
        is_ours.then(|| Recognised {
            credential: bearer(&head.headers).map(Credential::Identity),
            render: Box::new(refuse),
        })
    }

    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        let (head, body) = request.into_parts();
        if head.method != Method::POST {
            return Err(Refusal::unknown_route(&head.method, head.uri.path()));
        }
        let body = read(&head.headers, body).await?;
        match head.uri.path() {
            DECIDE => decide(json::object(&body)?, head.uri.query() == Some(TAKES_GUARD), caller).await,
            _ => outcome(json::parse(&body)?, caller).await,
        }
    }
}

async fn decide(mut body: Object, takes_guard: bool, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let name: String = field(&body, "environment")?.unwrap_or("default".into());
    let home: String = field(&body, "home")?.unwrap_or("/home/user".into());
    let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter));
    if !is_plain || !(1..=100).contains(&name.len()) {
        return Err(Refusal::invalid("environment is 1 to 100 letters, digits, dots, - and _"));
    }
    if !home.starts_with('/') || home.len() > 4096 || home.contains('\0') {
        return Err(Refusal::invalid("home must be an absolute path"));
    }
    body.retain(|key, _| key != "environment" && key != "home");
    let operation = json::convert::<Action>(body)?.operation()?;
    let has_end = matches!(operation, Operation::Exec(_) | Operation::RunCode { .. });
    let id = format!("{name}-{:.16}", scoped(caller.agent(), &home));
    let sandbox = NewSandbox { id: id.clone(), template: name, home, ..NewSandbox::default() };
    let intent = Intent { takes_guard: takes_guard && matches!(operation, Operation::Exec(_)), ..operation.into() };
    implicit::call(caller, sandbox, intent, async move |link| {
        let audit_id = link.audit_id();
        let ticket = has_end.then(|| format!("{id}/{audit_id}"));
        if has_end {
            Execution::of(&*link).await_exit(&audit_id);
        }
        let mut answer = json!({"decision": "allow", "id": audit_id, "ticket": ticket});
        if let Some((answer, guard)) = answer.as_object_mut().zip(link.exec().guard()) {
            answer.insert("guard".into(), json!(guard.launch));
        }
        Ok(json::response(StatusCode::OK, &answer))
    })
    .await
}

async fn outcome(Outcome { ticket, exit_code }: Outcome, caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let (sandbox, id) = ticket.split_once('/').ok_or_else(|| Refusal::invalid("that is not a ticket"))?;
    caller.select(sandbox).await?;
    let id = id.to_owned();
    Ok(Call::new(Operation::Inspect, async move |link| {
        let unknown = || Refusal::new(Kind::NotFound, "this replica awaits no outcome for that ticket");
        let exec = Execution::pending(&*link, &id).filter(|exec| exec.started_by() == link.agent());
        exec.ok_or_else(unknown)?.exited(exit_code.into());
        Ok(json::response(StatusCode::OK, &json!({"id": id})))
    }))
}

impl Action {
    fn operation(self) -> Result<Operation, Refusal> {
        let file = |access, path, bytes| Operation::File { access, path, user: None, base: None, bytes };
        Ok(match self {
            Self::Exec { line, argv, cwd, user, env, interactive } => {
                let command = match (line, argv) {
                    (Some(line), None) => Command::Line(line),
                    (None, Some(argv)) if !argv.is_empty() => Command::Argv(argv),
                    _ => return Err(Refusal::invalid("an exec has either a line, or an argv that is not empty")),
                };
                Operation::Exec(Exec { command, user, cwd, env, interactive })
            }
            Self::RunCode { language, code } => Operation::RunCode { language, code },
            Self::ReadFile { path } => file(Access::Read, path, None),
            Self::WriteFile { path, bytes } => file(Access::Write, path, bytes),
            Self::DeleteFile { path } => file(Access::Delete, path, None),
            Self::ListFiles { path } => file(Access::List, path, None),
            Self::Connect { host, port } => Operation::Connect(Connect { host, port, ..Connect::default() }),
        })
    }
}

fn refuse(refusal: &Refusal) -> Response {
    json::response(refusal.status(), &json!({"decision": "deny", "reason": refusal.for_agent()}))
}
