//! Templates that an agent builds. A build is three kinds of call: one names it, some upload files, and one has the steps.

use aws_lc_rs::digest;
use sandgate_policies::{Command, Own};
use serde::Deserialize;
use serde_json::Value;

use super::api::ControlRequest;
use super::control::{manage_provider, route};
use super::snapshots::{self, TEMPLATES};
use crate::drivers::build::Build;
use crate::drivers::owned::{self, Made};
use crate::drivers::uploads::{self, Target};
use crate::wire::json::{Object, field, only_fields};
use crate::{Call, Caller, Refusal};

const NAMING: [&str; 9] =
    ["name", "alias", "tags", "teamID", "cpuCount", "maxCpuCount", "memoryMB", "maxMemoryMB", "minFreeDiskMb"];
const STARTING: [&str; 7] =
    ["fromImage", "fromTemplate", "fromImageRegistry", "force", "steps", "startCmd", "readyCmd"];

#[derive(Deserialize)]
struct Step {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
}

/// `rest` follows `templates` in the path.
pub async fn decode(mut request: ControlRequest, rest: &[&str], caller: &mut dyn Caller) -> Result<Call, Refusal> {
    let (route, at) = (route(&request), request.path.len() - rest.len());
    let version = request.path.first().cloned().unwrap_or_default();
    match (request.head.method.as_str(), rest) {
        ("POST", []) if version == "v3" && !owned::acts_for_account(caller, &route) => name(request, caller),
        ("GET", []) => Ok(TEMPLATES.list(request, &route, caller)),
        ("GET", ["aliases", _]) => TEMPLATES.one(request, (at + 1, &route), caller).await,
        ("GET", [template, "files", hash]) => upload_link(request, (template, hash), caller).await,
        ("POST", [template, "builds", _]) if version == "v2" => start(request, template, caller).await,
        (method @ ("POST" | "DELETE"), ["tags"]) => {
            let field = if method == "POST" { "target" } else { "name" };
            let found = TEMPLATES.find(caller, &request.get_or_default::<String>(field)?).await?;
            request.set(field, found.name);
            Ok(TEMPLATES.shown(request, owned::operation(Own::Image, found.is_own, &route)))
        }
        ("DELETE", [_]) => snapshots::delete(request, at, caller).await,
        ("GET", [_, ..]) => TEMPLATES.one(request, (at, &route), caller).await,
        _ => Ok(manage_provider(request)),
    }
}

fn name(mut request: ControlRequest, caller: &dyn Caller) -> Result<Call, Refusal> {
    only_fields(&request.body, "", &NAMING, &*caller.account()?)?;
    let alias = request.body.remove("alias");
    if request.text("name")?.is_none() {
        request.set("name", alias);
    }
    let larger = |one, other| Ok::<_, Refusal>(request.get::<u64>(one)?.max(request.get(other)?));
    let (cpus, memory_mib) = (larger("cpuCount", "maxCpuCount")?, larger("memoryMB", "maxMemoryMB")?);
    let route = route(&request);
    TEMPLATES.make(request, (&route, Vec::new()), Made { cpus, memory_mib, ..Made::default() }, caller)
}

/// E2B keeps a team's files under a hash that the client states and that it does not check. With the same hash, another
/// agent could read them or put its own in their place.
fn own_hash(agent: &str, hash: &str) -> String {
    hex::encode(digest::digest(&digest::SHA256, format!("{agent}\0{hash}").as_bytes()))
}

async fn upload_link(
    mut request: ControlRequest,
    (template, hash): (&str, &str),
    caller: &dyn Caller,
) -> Result<Call, Refusal> {
    let (found, last) = (TEMPLATES.find(caller, template).await?, request.path.len() - 1);
    request.set_path_part(last - 2, &found.name);
    if found.is_own {
        request.set_path_part(last, &own_hash(caller.agent(), hash));
    }
    Ok(Call::new(owned::operation(Own::Image, found.is_own, &route(&request)), async move |link| {
        let edit = async |reply: &mut Value| {
            let theirs = reply.as_object_mut().map(std::mem::take).unwrap_or_default();
            let mut ours = Object::from_iter([("present".into(), theirs.get("present").cloned().into())]);
            if let Some(url) = field(&theirs, "url")? {
                let target = Target::Storage { url, headers: field(&theirs, "headers")?.unwrap_or_default() };
                ours.insert("url".into(), uploads::url(&*link, "e2b", &target)?.into());
            }
            *reply = ours.into();
            Ok(())
        };
        request.rewrite(&*link, edit).await
    }))
}

async fn start(mut request: ControlRequest, template: &str, caller: &dyn Caller) -> Result<Call, Refusal> {
    let found = TEMPLATES.find(caller, template).await?;
    let Some(made) = found.made().filter(|_| found.is_own) else { return Ok(manage_provider(request)) };
    only_fields(&request.body, "", &STARTING, &*caller.account()?)?;
    request.set_path_part(2, &found.name);
    if let Some(base) = request.text("fromTemplate")? {
        request.set("fromTemplate", TEMPLATES.find(caller, &base).await?.usable()?.name);
    }
    let mut build = Build::default();
    build.enter(super::create::HOME);
    request.get_or_default::<Vec<Step>>("steps")?.iter().for_each(|step| follow(&mut build, step));
    // E2B runs these during the build, and keeps the running sandbox as the template.
    for line in [request.text("startCmd")?, request.text("readyCmd")?].into_iter().flatten() {
        build.run(Command::Line(line));
    }
    build.check_network(caller, "E2B runs a template's build steps with an open network")?;
    for step in request.body.get_mut("steps").and_then(Value::as_array_mut).into_iter().flatten() {
        let fields = step.as_object_mut().ok_or_else(|| Refusal::invalid("a step is not an object"))?;
        // Go reads a field's name in any letter case.
        only_fields(fields, "steps.", &["type", "args", "filesHash", "force"], &*caller.account()?)?;
        if let Some(Value::String(hash)) = fields.get_mut("filesHash") {
            *hash = own_hash(caller.agent(), hash);
        }
    }
    build.operations.insert(0, owned::operation(Own::Image, true, &route(&request)));
    Ok(Call::new(build.operations, async move |link| {
        // Claiming them again gives them the marks of what they are built on.
        TEMPLATES.claim(&*link, &found.name, &made).await?;
        TEMPLATES.claim(&*link, &made.name, &made).await?;
        request.send(&*link).await
    }))
}

/// As `orchestrator/pkg/template/build/commands` has them. It puts the other steps' arguments in shell scripts, unescaped.
fn follow(build: &mut Build, Step { kind, args }: &Step) {
    let is_text = |text: &String| !text.contains(['"', '`', '\\']) && !text.contains("$(") && !text.contains("${");
    let is_name = |text: &String| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c));
    // It escapes a variable's value, all but bash's operators inside `${…}`.
    let is_value = |text: &String| {
        let is_plain = |rest: &str| !rest.split('}').next().unwrap_or_default().contains(['@', '[', '!']);
        !text.contains("$[") && text.split("${").skip(1).all(is_plain)
    };
    match (kind.to_uppercase().as_str(), args.as_slice()) {
        ("RUN", [line]) => build.run(Command::Line(line.clone())),
        ("RUN", [line, user, ..]) => {
            let usual = build.user.replace(user.clone());
            build.run(Command::Line(line.clone()));
            build.user = usual;
        }
        ("COPY" | "ADD", [_, to, ..]) if args.iter().all(is_text) => build.copy_to(to),
        ("WORKDIR", [directory]) if is_text(directory) => build.enter(directory),
        ("USER", [user, ..]) if is_name(user) => build.user = Some(user.clone()),
        ("ENV" | "ARG", _) if args.iter().all(is_value) => {
            args.as_chunks().0.iter().for_each(|[name, value]| build.set(name, value));
        }
        _ => build.run(Command::Opaque(format!("{kind} {}", args.join(" ")))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_argument_that_a_script_would_run_is_opaque() {
        for (kind, args, runs) in [
            ("WORKDIR", &["/my app"][..], false),
            ("WORKDIR", &["/a$(b)"], true),
            ("user", &["a; b"], true),
            ("COPY", &["a", "/b", "", ""], false),
            ("COPY", &["a", "/b", "\"; c; \""], true),
            ("ENV", &["PATH", "/a:${PATH}", "B", "$(escaped)"], false),
            ("ENV", &["A", "${B@P}"], true),
            ("FUTURE", &[], true),
        ] {
            let mut build = Build::default();
            follow(&mut build, &Step { kind: kind.into(), args: args.iter().map(ToString::to_string).collect() });
            assert_eq!(build.runs, runs, "{kind} {args:?}");
        }
    }
}
