//! Calls that differ from a drafted one in one way, to show how far the draft reaches.

use std::sync::Arc;

use sandgate_policies::{Agent, Command, Exec, Operation, PolicySet, Question, Sandbox, Verdict};
use serde_json::{Value, json};

/// Each that `old` refuses, with what `new` says of it.
pub fn near_misses(old: &PolicySet, new: &PolicySet, question: &Question) -> Vec<Value> {
    let refused = variants(old, question).into_iter().filter(|(_, other)| old.decide(other).verdict != Verdict::Allow);
    let row = |(change, other): (&str, Question)| {
        let summary = other.operations.first().map(Operation::summary);
        json!({"change": change, "summary": summary, "decision": new.decide(&other).verdict})
    };
    refused.map(row).collect()
}

fn variants(set: &PolicySet, question: &Question) -> Vec<(&'static str, Question)> {
    let id = format!("{}-other", question.agent.id);
    let sandbox = question.sandbox.as_ref().map(|it| Arc::new(Sandbox { owner: id.clone(), ..Sandbox::clone(it) }));
    let agent = Arc::new(Agent { id, ..Agent::clone(&question.agent) });
    let operations = match question.operations.first() {
        Some(Operation::Exec(exec)) => {
            let requests = set.decide(question).requests.into_iter();
            let parts = requests.filter(|it| it.action == "exec" && it.verdict != Verdict::Allow).map(|it| it.part);
            execs(exec, parts.take(3)).into_iter().map(|(change, exec)| (change, Operation::Exec(exec))).collect()
        }
        Some(Operation::File { access, path, user, base, bytes }) => {
            let (access, path, user, base, bytes) = (*access, format!("{path}-"), user.clone(), base.clone(), *bytes);
            vec![("another file", Operation::File { access, path, user, base, bytes })]
        }
        _ => Vec::new(),
    };
    let others =
        operations.into_iter().map(|(change, it)| (change, Question { operations: vec![it], ..question.clone() }));
    others.chain([("another agent", Question { agent, sandbox, ..question.clone() })]).collect()
}

fn execs(exec: &Exec, refused_parts: impl Iterator<Item = String>) -> Vec<(&'static str, Exec)> {
    let text = Operation::Exec(exec.clone()).summary();
    let line = |line: String| Exec { command: Command::Line(line), ..exec.clone() };
    let other_user = if exec.user.as_deref() == Some("root") { "nobody" } else { "root" };
    let with_variable = exec.env.clone().into_iter().chain([("LD_PRELOAD".into(), "/tmp/other.so".into())]).collect();
    let mut execs = vec![
        ("another directory", Exec { cwd: Some("/srv/other".into()), ..exec.clone() }),
        ("another user", Exec { user: Some(other_user.into()), ..exec.clone() }),
        ("one more variable", Exec { env: with_variable, ..exec.clone() }),
        ("one more command", line(format!("{text}\necho more"))),
    ];
    for part in refused_parts.filter(|part| *part != text) {
        execs.push(("its refused part alone", line(part.clone())));
        execs.extend(text.contains('|').then(|| ("other input", line(format!("cat other | {part}")))));
    }
    execs
}
