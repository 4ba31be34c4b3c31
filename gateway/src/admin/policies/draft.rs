//! Drafts what would allow one refused call: an exception, pinned to that call, from each forbid that stops it, and a
//! permit where it has none.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{Days, Utc};
use http::StatusCode;
use sandgate_audit::MASK;
use sandgate_policies::{Operation, Particulars, PolicySet, Question, Request, Verdict};
use serde::Serialize;
use uuid::Uuid;

use super::with_files;
use crate::admin::Problem;

const EXCEPTIONS: &str = "exceptions.toml";
const PERMITS: &str = "exceptions.cedar";
const ROUNDS: usize = 3;
const LIFE: Days = Days::new(30);

#[derive(Serialize)]
pub struct Edit {
    file: &'static str,
    rule: String,
    /// Always false: `text` goes at the end of the file.
    replaces: bool,
    text: String,
}

#[derive(Serialize)]
struct Exception<'a> {
    id: &'a str,
    rule: &'a str,
    agent: &'a str,
    owner: &'a str,
    reason: String,
    expires: String,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    paths: BTreeSet<&'a str>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    hosts: BTreeSet<&'a str>,
    call: Vec<Particulars>,
}

/// The edits, and the policies with them made. `owner` is who asks.
pub fn draft(set: &PolicySet, question: &Question, call: Uuid, owner: &str) -> Result<(Vec<Edit>, PolicySet), Problem> {
    let cannot = |why: &str| Problem::new(StatusCode::CONFLICT, why);
    let decision = set.decide(question);
    if decision.verdict == Verdict::Allow {
        return Err(cannot("today's Cedar policies allow this call: they have changed, or something else refused it"));
    }
    if set.is_computed(question) {
        return Err(cannot(
            "part of this command is computed, so a rule for its text would allow whatever that turns out to be. \
             Have the agent write it out",
        ));
    }
    if question.particulars().iter().flat_map(BTreeMap::values).any(|text| text.contains(MASK)) {
        return Err(cannot("this call held a secret, which its record lacks. Have the agent pass it in another way"));
    }
    let name = |what: &str| format!("{what}-{:08x}", call.as_u128() as u32);
    let (mut edits, mut refused) = (Vec::new(), decision.requests);
    // A forbid that denies hides one that asks, and the want of a permit.
    for _ in 0..ROUNDS {
        refused.retain(|request| request.verdict != Verdict::Allow);
        for rule in BTreeSet::from_iter(refused.iter().flat_map(|request| &request.policies)) {
            let own = || refused.iter().filter(|request| request.policies.contains(rule));
            // Under the guard, the command's processes get the exception too. These hold them to what its line named.
            let parts = |is_kind: fn(&str) -> bool| {
                own()
                    .filter(|_| own().all(|it| is_kind(it.action)))
                    .map(|request| request.part.as_str())
                    .collect::<Vec<_>>()
            };
            let id = name(&format!("allow-{rule}"));
            let exception = Exception {
                id: &id,
                rule,
                agent: &question.agent.id,
                owner,
                reason: format!("For the call with the audit id {call}"),
                expires: (Utc::now().date_naive() + LIFE).to_string(),
                paths: parts(|action| action.contains("File")).into_iter().collect(),
                hosts: parts(|action| action == "connect").into_iter().filter_map(|it| it.split('/').next()).collect(),
                call: question.particulars(),
            };
            let text = toml::to_string(&BTreeMap::from([("exception", [exception])])).map_err(Problem::unavailable)?;
            edits.push(Edit { file: EXCEPTIONS, rule: id, replaces: false, text });
        }
        let unpermitted = refused.iter().filter(|request| request.policies.is_empty());
        let permits = unpermitted.filter_map(|request| Some((request.action, condition(request, question)?)));
        for (action, condition) in permits.collect::<BTreeSet<_>>() {
            let id = format!("{}-{}", name("exception"), edits.len() + 1);
            let scope =
                format!("principal == Agent::{}, action == Action::{}", quote(&question.agent.id), quote(action));
            let text = format!("@id(\"{id}\")\npermit ({scope}, resource)\nwhen {{ {condition} }};\n");
            edits.push(Edit { file: PERMITS, rule: id, replaces: false, text });
        }
        let drafted = with_edits(set, &edits)?;
        let decision = drafted.decide(question);
        if decision.verdict == Verdict::Allow {
            return Ok((edits, drafted));
        }
        refused = decision.requests;
    }
    Err(cannot("no narrow rule allows this call: it is too long to quote, could not be read, or makes a rule fail"))
}

fn with_edits(set: &PolicySet, edits: &[Edit]) -> Result<PolicySet, Problem> {
    let mut files = BTreeMap::<String, String>::new();
    for Edit { file, text, .. } in edits {
        let stored = || set.sources().files().find(|(known, _)| known == file).map(|(_, text)| text.to_owned());
        files.entry((*file).to_owned()).or_insert_with(|| stored().unwrap_or_default()).extend(["\n", text]);
    }
    let conflict = |problem: Problem| Problem::new(StatusCode::CONFLICT, format!("no draft loads: {}", problem.detail));
    with_files(set, files).map_err(conflict)
}

/// Holds for this very request, and for as little else as can be said.
fn condition(request: &Request, question: &Question) -> Option<String> {
    let part = quote(&request.part);
    let owner = question.sandbox.as_ref().map(|sandbox| &sandbox.owner).filter(|owner| **owner != question.agent.id);
    let owner =
        format!("resource.owner == {}", owner.map_or("principal".into(), |owner| format!("Agent::{}", quote(owner))));
    Some(match request.action {
        "exec" => {
            let Some(Operation::Exec(exec)) = question.operations.first() else {
                return Some(format!("{owner} && context.command == {part}"));
            };
            // What the guard sees starting has no line but its own.
            let line = format!("(context.line == {} || context.stage == \"runtime\")", quote(&exec.command.text()));
            let (cwd, user) = request.place.as_ref()?;
            let place = format!("context.cwd == {} && context.user == {}", quote(cwd), quote(user));
            format!("{owner} && context.command == {part} &&\n  {place} &&\n  {line}")
        }
        "runCode" => format!("{owner} && context.code == {part}"),
        "readFile" | "writeFile" | "deleteFile" | "listFiles" => format!("{owner} && context.path == {part}"),
        "manageSandbox" => format!("{owner} && context.verb == {part}"),
        "exposePort" => {
            format!("{owner} && context.port == {}", request.part.strip_prefix("port ")?.parse::<u16>().ok()?)
        }
        "createSandbox" => format!("resource.name == {part}"),
        "manageProvider" => format!("context.route == {part}"),
        "connect" => {
            let (host, port) = request.part.split('/').next()?.rsplit_once(':')?;
            format!(
                "resource == Host::{} && context.port == {}",
                quote(host.trim_matches(['[', ']'])),
                port.parse::<u16>().ok()?
            )
        }
        "" => return None,
        _ => owner,
    })
}

/// Cedar's strings have Rust's escapes.
fn quote(text: &str) -> String {
    format!("\"{}\"", text.escape_debug())
}
