//! Shell sessions, in which a command starts where the last one left off and takes no variables of its own.

use sandgate_policies::{Command, Exec, Operation, Terminal};
use serde_json::{Value, json};

use super::inheriting;
use super::shell::{SessionLine, ShellCall};
use crate::daytona::api::{DaytonaRequest, Generation};
use crate::daytona::guest::{OWN_TAG, restore_shell};
use crate::drivers::exec::{self, Env, Execution, Launch};
use crate::drivers::guard;
use crate::wire::json::{self, Object};
use crate::wire::quoting::quote;
use crate::{Call, Caller, Kind, Link, Refusal};

/// Ends the text that the gateway puts before a command.
const MARK: &str = "; : sandgate; ";

/// A command in a session.
pub struct SessionCommand {
    pub exec: Exec,
    session: String,
    after: Exec,
}

fn key(session: &str) -> String {
    format!("session:{session}")
}

/// Stores where a session's next command starts, as an exec with that directory and those variables.
pub async fn save(link: &dyn Link, session: &str, state: &Exec) -> Result<(), Refusal> {
    let state = Exec { command: Command::Argv(vec!["bash".into()]), interactive: false, ..state.clone() };
    link.sandboxes().store_secrets([(key(session), json!(state).to_string())].into()).await
}

/// A call that ends `session`, if that is one.
pub fn delete(request: DaytonaRequest, operation: Operation, session: &str) -> Call {
    let forgotten = [(key(session), String::new())];
    Call::new(operation, async move |link| {
        let reply = request.send(&*link).await?;
        if reply.status().is_success() {
            link.sandboxes().store_secrets(forgotten.into()).await?;
        }
        Ok(reply)
    })
}

impl SessionCommand {
    pub async fn new(session: &str, line: &str, interactive: bool, caller: &mut dyn Caller) -> Result<Self, Refusal> {
        let unknown = || {
            Refusal::new(Kind::NotFound, format!("no session with the id {session:.100} was made through this gateway"))
        };
        let before: Exec = json::parse(caller.secret(&key(session)).await?.ok_or_else(unknown)?.as_bytes())?;
        let exec =
            inheriting(Exec { command: Command::Line(line.to_owned()), interactive, ..before.clone() }, caller).await?;
        // A line that is left unfinished runs nothing, and so changes nothing.
        let (shell, _) = Terminal::piped(&before).feed(format!("{line}\n").as_bytes());
        let after = shell.feed(b":\n").1.pop().filter(|_| shell.close().is_empty()).unwrap_or(before);
        Ok(Self { exec, session: session.to_owned(), after })
    }

    /// The session has run it.
    pub async fn ran(&self, link: &dyn Link) -> Result<(), Refusal> {
        save(link, &self.session, &self.after).await
    }
}

/// Launches a line in a session, which takes variables only as part of the line, and puts it in the field `name`.
pub fn launch(link: &dyn Link, request: &mut DaytonaRequest, name: &str, line: String) -> Execution {
    let Launch { command, env, exec } = exec::launch(link, SessionLine(line.clone()), Env::new());
    let may_meet_zsh = request.generation() == Generation::V0 && command.0 == line;
    let command = if may_meet_zsh { command.out_of_zsh() } else { command };
    request.set(name, with_env(&command.0, &env));
    exec
}

/// `line`, after an `export` of these variables.
fn with_env(line: &str, env: &Env) -> String {
    // A name is the agent's text if the guard holds its value back. No shell was given one that is not a plain word.
    let is_plain = |name: &str| name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    let plain = env.iter().filter(|(name, _)| is_plain(name));
    let assignments: String = plain.map(|(name, value)| format!(" {name}={}", quote(value))).collect();
    if env.is_empty() { line.to_owned() } else { format!("export{assignments}{MARK}{line}") }
}

/// Takes what the gateway added out of a reply that repeats commands or their variables.
pub fn restore(reply: &mut Value) {
    match reply {
        Value::Array(items) => {
            items.retain(|item| item.get("tag").is_none_or(|tag| tag != OWN_TAG));
            items.iter_mut().for_each(restore);
        }
        Value::Object(fields) => {
            restore_process(fields);
            for (name, value) in fields {
                match (name.as_str(), value) {
                    ("command" | "shellCommand", Value::String(line)) => {
                        let added = line.find(MARK).filter(|_| line.starts_with("export "));
                        line.drain(..added.map_or(0, |at| at + MARK.len()));
                        if let Some(own) = SessionLine::unwrap(line) {
                            *line = own;
                        }
                    }
                    ("envs", Value::Object(env)) => {
                        restore_shell(env);
                        env.retain(|name, _| !exec::is_credential_variable(name));
                    }
                    ("env", Value::Object(env)) => guard::restore(env),
                    (_, value) => restore(value),
                }
            }
        }
        _ => {}
    }
}

/// Takes the guard out of v2's account of a process.
fn restore_process(process: &mut Object) {
    if let Some(Value::Array(argv)) = process.get_mut("argv")
        && matches!(argv.as_slice(), [Value::String(path), verb, ..] if guard::is_guard(path) && verb == "run")
    {
        argv.drain(..2);
    }
    if let Some(call) = process.get("shellCommand").and_then(Value::as_str).and_then(ShellCall::unwrap) {
        call.put_in(process);
    }
}
