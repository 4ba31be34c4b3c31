//! Puts a call to Cedar, and applies what the registry and the config add to Cedar's answer.

use std::sync::Arc;

use chrono::Utc;
use sandgate_adapters::{Refusal, off_runtime_if_long};
use sandgate_policies::{Command, Decision, OBSERVE_MODE, Operation, Own, PolicySet, Question, Sandbox, Verdict};

use crate::config::GuardMode;
use crate::features::proxy_credentials::guard_mode;
use crate::pipeline::CallContext;

pub fn question(
    context: &CallContext,
    sandbox: Option<Arc<Sandbox>>,
    mut operations: Vec<Operation>,
) -> Result<Question, Refusal> {
    let agent = context.caller().clone();
    let mut owner = sandbox.as_ref().map(|sandbox| sandbox.owner.clone());
    for operation in &mut operations {
        if has_nul(operation) {
            return Err(Refusal::invalid("a command, variable or path cannot hold a NUL byte"));
        }
        match operation {
            Operation::Exec(exec) => {
                for (name, value) in context.sandbox.iter().flat_map(|sandbox| &sandbox.vault.env) {
                    exec.env.entry(name.clone()).or_insert_with(|| value.clone());
                }
            }
            Operation::CreateSandbox(create) => owner = owner.or(create.template_owner.clone()),
            _ => {}
        }
    }
    Ok(Question {
        owner: owner.filter(|owner| *owner != agent.id).map(|owner| context.gateway.records.registry.principal(&owner)),
        provider: context.origin.kind().to_owned(),
        account: context.provider()?.account.name.clone(),
        sandbox,
        now: Utc::now(),
        source_ip: context.origin.source_ip,
        auth: context.principal.auth(),
        person: context.principal.claims().person.clone(),
        guarded: guard_mode(context.principal.claims()) == GuardMode::Enforce,
        ..Question::new(agent, operations)
    })
}

pub fn evaluate(context: &CallContext, policies: &PolicySet, question: &Question) -> Decision {
    let mut decision = off_runtime_if_long(text_length(question), || policies.decide(question));
    if let Some(mandate) = context.principal.mandate() {
        return Decision {
            verdict: Verdict::Allow,
            policies: vec![mandate.rule().to_owned()],
            reason: None,
            advice: None,
            marks: Default::default(),
            snapshot_first: false,
            alerts: Default::default(),
            quarantine: None,
            would_be: None,
            ..decision
        };
    }
    let approved = &context.principal.admitted().record.profile.templates;
    for operation in &question.operations {
        if let Operation::CreateSandbox(create) = operation
            && !(approved.is_empty() || approved.contains(&create.template) || create.template_owner.is_some())
        {
            let names = approved.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
            let reason =
                format!("the template {:.200} is not approved for this agent, which may use {names}.", create.template);
            deny(&mut decision, "sandgate.approved-templates", reason);
        }
        if matches!(operation, Operation::ManageProvider { own: Some(Own::Image), .. }) && !approved.is_empty() {
            let reason = "an agent with approved templates cannot build its own.".into();
            deny(&mut decision, "sandgate.approved-templates", reason);
        }
    }
    waive_if_unenforced(context, policies, question, &mut decision);
    decision
}

/// For filtering a list. It is not recorded, since the call that asked for the list is.
pub fn may_inspect(context: &CallContext, policies: &PolicySet, sandbox: Arc<Sandbox>) -> bool {
    let question = question(context, Some(sandbox), vec![Operation::Inspect]);
    question.is_ok_and(|question| evaluate(context, policies, &question).verdict == Verdict::Allow)
}

/// For an adapter that has two ways to serve a call. The one that it takes is then decided and recorded.
pub fn would_deny(context: &CallContext, operations: Vec<Operation>) -> bool {
    let question = question(context, context.sandbox.as_ref().map(|sandbox| sandbox.facts().clone()), operations);
    let policies = context.gateway.policies.current();
    !question.is_ok_and(|question| evaluate(context, &policies, &question).verdict != Verdict::Deny)
}

/// Shadow mode and observe mode never open another agent's sandbox. A guard that only observes can refuse nothing.
pub fn waive_if_unenforced(context: &CallContext, policies: &PolicySet, question: &Question, decision: &mut Decision) {
    if context.gateway.config.policies.shadow && !question.is_about_anothers() {
        decision.waive("sandgate.shadow-mode");
    } else if policies.only_observes(question) {
        decision.waive(OBSERVE_MODE);
    } else if guard_mode(context.principal.claims()) == GuardMode::Observe {
        decision.waive("sandgate.guard-observes");
    }
}

pub fn deny(decision: &mut Decision, rule: &str, reason: String) {
    decision.verdict = Verdict::Deny;
    decision.policies = vec![rule.to_owned()];
    decision.reason = Some(format!("refused by {rule}: {reason}"));
    decision.advice = None;
}

/// How much of the agent's text there is to read, and to redact.
pub fn text_length(question: &Question) -> usize {
    let length = |operation: &Operation| match operation {
        Operation::Exec(exec) => {
            let env = exec.env.iter().map(|(name, value)| name.len() + value.len());
            env.chain(words(&exec.command).iter().map(String::len)).sum()
        }
        Operation::RunCode { code, .. } => code.len(),
        _ => 0,
    };
    question.operations.iter().map(length).sum()
}

/// The system would end the text at a NUL, so policy would have read something else than what runs.
fn has_nul(operation: &Operation) -> bool {
    let nul = |text: &String| text.contains('\0');
    match operation {
        Operation::Exec(exec) => {
            let words = if matches!(exec.command, Command::Opaque(_)) { &[] } else { words(&exec.command) };
            words.iter().chain(&exec.cwd).chain(&exec.user).chain(exec.env.keys()).chain(exec.env.values()).any(nul)
        }
        Operation::File { path, .. } => nul(path),
        _ => false,
    }
}

fn words(command: &Command) -> &[String] {
    match command {
        Command::Line(text) | Command::Opaque(text) => std::slice::from_ref(text),
        Command::Argv(argv) => argv,
    }
}
