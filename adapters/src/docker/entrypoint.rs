//! A container's own process and its health check, under the guard. The engine starts them by itself, so the guard
//! finds its settings in a file.

use http::Method;
use sandgate_guard_protocol::{LAUNCH_FILE, Launch};
use serde_json::{Value, json};

use super::execs::words;
use super::guest::{self, DIRECTORY, PATH};
use crate::wire::json::{Object, field};
use crate::wire::rest::JsonRequest;
use crate::{Link, Refusal};

fn start() -> Vec<String> {
    vec![PATH.into(), "resident".into(), format!("{DIRECTORY}/{LAUNCH_FILE}")]
}

/// Puts the guard in front of what a create would run. An entrypoint of the gateway's sets the image's aside, so the
/// image's part is filled in here, as the engine would have.
pub async fn wrap(link: &dyn Link, create: &mut JsonRequest) -> Result<(), Refusal> {
    let name = create.text("Image")?.unwrap_or_default();
    let path: Vec<_> = ["images"].into_iter().chain(name.split('/')).chain(["json"]).collect();
    // With no such image the create fails too, and in the way that tells a client to pull it.
    let found = JsonRequest::internal(Method::GET, &path).open(link).await?.value.unwrap_or_default();
    let image = found.get("Config").and_then(Value::as_object).cloned().unwrap_or_default();

    let (mut entrypoint, mut command) = (words(&create.body, "Entrypoint")?, words(&create.body, "Cmd")?);
    if entrypoint.is_empty() && command.is_empty() {
        command = words(&image, "Cmd")?;
    }
    if create.body.get("Entrypoint").is_none_or(Value::is_null) {
        entrypoint = words(&image, "Entrypoint")?;
    } else if entrypoint == [""] {
        entrypoint.clear();
    }
    create.set("Entrypoint", [start(), entrypoint].concat());
    create.set("Cmd", command);

    let mut health: Object = create.get_or_default("Healthcheck")?;
    let mut test = words(&health, "Test")?;
    if test.is_empty() {
        test = words(&field(&image, "Healthcheck")?.unwrap_or_default(), "Test")?;
    }
    if let Some(check) = check_command(&test) {
        health.insert("Test".into(), json!([vec!["CMD".into()], start(), check].concat()));
        create.set("Healthcheck", health);
    }
    Ok(())
}

/// What a health check's `Test` runs.
pub fn check_command(test: &[String]) -> Option<Vec<String>> {
    match test.split_first()? {
        (kind, argv) if kind == "CMD" => Some(argv.to_vec()),
        (kind, line) if kind == "CMD-SHELL" => Some([&["sh".into(), "-c".into()], line].concat()),
        _ => None,
    }
}

/// Gives the guard its settings, before the container first runs.
pub async fn hand_over(link: &dyn Link, id: &str) -> Result<(), Refusal> {
    let guard = link.exec().guard().ok_or_else(|| Refusal::failed("the container's process has no guard"))?;
    let launch = Launch { state: Some(DIRECTORY.into()), ..guard.launch };
    guest::put(link, id, DIRECTORY, LAUNCH_FILE, json!(launch).to_string().as_bytes()).await
}

/// Takes the guard out of the engine's account of a container, or of its entry in a list.
pub fn unwrap(container: &mut Value) {
    let start = start();
    let mut cut = |pointer: &str, at: usize, words: &[String]| {
        let list = container.pointer_mut(pointer)?.as_array_mut()?;
        (list.get(at..at + words.len())? == words).then(|| drop(list.drain(at..at + words.len())))
    };
    cut("/Config/Entrypoint", 0, &start);
    cut("/Config/Healthcheck/Test", 1, &start);
    let had_guard = cut("/Args", 0, start.get(1..).unwrap_or_default()).is_some();
    let Some(fields) = container.as_object_mut() else { return };
    if let Some(Value::Array(arguments)) = fields.get_mut("Args").filter(|_| had_guard)
        && !arguments.is_empty()
    {
        let program = arguments.remove(0);
        fields.insert("Path".into(), program);
    }
    if let Some(Value::String(line)) = fields.get_mut("Command") {
        *line = line.replacen(&format!("{} ", start.join(" ")), "", 1);
    }
}
