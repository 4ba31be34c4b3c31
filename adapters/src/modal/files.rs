//! File calls, which the SDKs make as execs of a tool in the sandbox.
//!
//! The SDKs replace any error in starting that tool with "contact support". So a refused call is made to look like a
//! run of the tool that failed, and its refusal reaches the agent as the tool's own error.

use sandgate_policies::{Access, Operation};
use serde_json::{Value, json};

use crate::Refusal;
use crate::wire::json;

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

/// What the tool would print for this refusal.
pub fn error(stderr: &str) -> String {
    json!({"error_kind": "PermissionDenied", "message": stderr.trim_end()}).to_string()
}
