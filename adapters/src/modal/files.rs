//! File calls, which the SDKs make as execs of a tool in the sandbox.
//!
//! The SDKs replace any error in starting that tool with "contact support". So a refused call is made to look like a
//! run of the tool that failed, and its refusal reaches the agent as the tool's own error.

use sandgate_policies::{Access, Operation};
use serde_json::{Value, json};

use crate::wire::{json, scoped};
use crate::{Caller, Link, Refusal};

/// Takes one argument of JSON, such as `{"ReadFile":{"path":"/a"}}`.
pub const PROGRAM: &str = "/__modal/.bin/modal-sandbox-fs-tools";

/// The file operation that an exec is, if it is one.
pub fn operation(arguments: &[String], cwd: &Option<String>) -> Result<Option<Operation>, Refusal> {
    let [program, rest @ ..] = arguments else { return Ok(None) };
    if program != PROGRAM {
        return Ok(None);
    }
    let unreadable = || Refusal::invalid("the call to Modal's file tool is not one that this gateway knows");
    let [call] = rest else { return Err(unreadable()) };
    let call = json::object(call.as_bytes())?;
    let (name, details) = call.iter().next().filter(|_| call.len() == 1).ok_or_else(unreadable)?;
    let access = match name.as_str() {
        "ReadFile" => Access::Read,
        "WriteFile" | "MakeDirectory" => Access::Write,
        "Remove" => Access::Delete,
        "ListFiles" | "Stat" | "Watch" => Access::List,
        _ => return Err(unreadable()),
    };
    let path = details.get("path").and_then(Value::as_str).ok_or_else(unreadable)?.to_owned();
    if !path.starts_with('/') {
        return Err(Refusal::invalid("Modal's file tool takes only an absolute path"));
    }
    Ok(Some(Operation::File { access, path, user: None, base: cwd.clone(), bytes: None }))
}

pub async fn store_refusal(link: &dyn Link, process: &str, refusal: &Refusal) -> Result<(), Refusal> {
    let stderr = json!({"error_kind": "PermissionDenied", "message": refusal.for_agent()});
    link.sandboxes().store_secrets([(slot(process), format!("{}{stderr}", scoped("", process)))].into()).await
}

/// The tool's stderr, if this process is a refused call.
pub fn refusal(link: &dyn Link, process: &str) -> Option<String> {
    link.sandboxes().secret(&slot(process))?.strip_prefix(&scoped("", process)).map(String::from)
}

pub async fn is_refused(process: &str, caller: &mut dyn Caller) -> Result<bool, Refusal> {
    Ok(caller.secret(&slot(process)).await?.is_some_and(|kept| kept.starts_with(&scoped("", process))))
}

/// For an id that has been used again.
pub async fn forget_refusal(link: &dyn Link, process: &str) -> Result<(), Refusal> {
    link.sandboxes()
        .store_secrets(refusal(link, process).map(|_| (slot(process), String::new())).into_iter().collect())
        .await
}

/// Nothing says when a refusal has been read, so each sandbox has 256 places for them, and new ones replace old.
fn slot(process: &str) -> String {
    format!("refused:{:.2}", scoped("", process))
}
