//! Puts a call that Cedar has not refused to the judge, once for each plain-language rule that covers it.

use futures_util::future::join_all;
use sandgate_audit::{Filter, Judgement, query};
use sandgate_guard_protocol::Request;
use sandgate_policies::{Decision, Operation, PolicySet, Question, Verdict};

use super::{Case, Judge, Step};
use crate::state::Records;

/// How many of the sandbox's earlier operations the judge is shown.
const HISTORY: usize = 8;

/// The judge can only make `decision` stricter. `purpose` is the agent's, from the registry.
pub async fn review(
    judge: Option<&Judge>,
    records: &Records,
    purpose: &str,
    policies: &PolicySet,
    question: &Question,
    decision: &mut Decision,
) -> Vec<Judgement> {
    let rules = policies.rules_to_judge(question, decision);
    if rules.is_empty() || decision.verdict == Verdict::Deny {
        return Vec::new();
    }
    let case = match judge {
        Some(judge) => case(judge, records, purpose, question).await,
        None => None,
    };
    let judgements = join_all(rules.iter().map(|rule| async {
        match (judge, &case) {
            (Some(judge), Some(case)) => judge.judge(rule, case).await,
            (None, _) => Judgement::failed(&rule.id, "", "the gateway has no [judge]"),
            (_, None) => Judgement::failed(&rule.id, "", "the sandbox's history could not be read"),
        }
    }));
    let mut judgements = judgements.await;
    for (rule, judgement) in rules.iter().zip(&mut judgements) {
        records.audit.redact(&mut judgement.rationale);
        rule.tighten(decision, judgement.violates.ok_or(&judgement.rationale));
    }
    judgements
}

async fn case(judge: &Judge, records: &Records, purpose: &str, question: &Question) -> Option<Case> {
    let step = |operation: Operation| {
        let action = operation.action().to_owned();
        let text = match operation {
            Operation::Connect(to) => {
                format!("{} {}:{}{}", to.method.unwrap_or_default(), to.host, to.port, to.path.unwrap_or_default())
            }
            // A link can give a program any name, so the judge is also told what it leads to.
            Operation::Runtime(Request::Exec { ref program, .. }) => match program.paths.as_slice() {
                [_, .., real] => format!("{} (the program is {real})", operation.summary()),
                _ => operation.summary(),
            },
            Operation::Runtime(Request::File { path, by, .. }) => {
                format!("{path} (by {})", by.paths.last().map_or("a running program", String::as_str))
            }
            other => other.summary(),
        };
        Step { action, text }
    };
    let operations: Vec<_> = judge.redactor.operations(question).into_iter().map(step).collect();
    let mut history = Vec::new();
    if let Some(sandbox) = &question.sandbox {
        let filter = Filter { sandbox: Some(sandbox.id.clone()), decision: Some(Verdict::Allow), ..Filter::default() };
        for call in query(&records.store, &filter, 8 * HISTORY as u32).await.ok()? {
            let earlier = Step { action: call.record.action, text: call.record.summary.chars().take(300).collect() };
            // Leaving out repeats keeps a repeated call's case the same, and so its verdict cached.
            if history.len() < HISTORY
                && earlier.action != "inspect"
                && !history.contains(&earlier)
                && !operations.contains(&earlier)
            {
                history.insert(0, earlier);
            }
        }
    }
    Some(Case { purpose: purpose.to_owned(), history, operations })
}
