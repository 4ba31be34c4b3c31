//! How rules add up to a decision, and the words of a refusal.

use std::sync::Arc;

use sandgate_policies::{Access, Agent, Exec, Operation, PolicySet, Question, Sandbox, Verdict};

use crate::{agent, decide, policies, run};

const RULES: &str = r#"
    @id("exec") permit (principal, action == Action::"exec", resource);
    @id("no-a") @reason("a is unsafe") @advice("Use b.")
    forbid (principal, action == Action::"exec", resource) when { context.program == "a" };
    @id("deploy") @approval("ops")
    forbid (principal, action == Action::"exec", resource) when { context.program == "deploy" };
    @id("trial") @mode("shadow")
    forbid (principal, action == Action::"exec", resource) when { context.program == "t" };
    @id("trial-reads") @mode("shadow") permit (principal, action == Action::"readFile", resource);
    @id("ask-writes") @approval("ops") forbid (principal, action == Action::"writeFile", resource);
"#;

#[test]
fn a_refusal_names_the_part_the_rule_and_what_to_do() {
    let decision = run(&policies(RULES), "ls && deploy && a --now");
    assert_eq!((decision.verdict, &decision.policies[..]), (Verdict::Deny, &["no-a".to_owned()][..]));
    assert_eq!(decision.reason.unwrap(), "exec `a --now` is refused by rule no-a: a is unsafe");
    assert_eq!(decision.advice.unwrap(), "Use b.");
    assert!(decision.approvers.is_empty());
    let verdicts: Vec<_> = decision.requests.iter().map(|request| request.verdict).collect();
    assert_eq!(verdicts, [Verdict::Allow, Verdict::Ask, Verdict::Deny]);
}

#[test]
fn an_approval_lifts_only_its_own_forbid() {
    let set = policies(RULES);
    let asked = run(&set, "deploy");
    assert_eq!((asked.verdict, asked.approvers), (Verdict::Ask, vec!["ops".to_owned()]));
    assert_eq!(asked.reason.unwrap(), "exec `deploy` needs the approval of ops under rule deploy");
    let approved = |line| {
        set.decide(&Question { approved: true, ..Question::new(agent(&[]), vec![Operation::Exec(Exec::line(line))]) })
    };
    assert_eq!(approved("deploy").verdict, Verdict::Allow);
    assert_eq!(approved("deploy; a").verdict, Verdict::Deny);
    // Nothing permits the write, so approving it could not help.
    assert_eq!(run(&set, "ls > x").reason.unwrap(), "writeFile `/home/user/x` is refused: no rule permits it");
}

#[test]
fn a_shadow_rule_is_recorded_and_changes_nothing() {
    let set = policies(RULES);
    let (forbid, permit) = (run(&set, "t"), run(&set, "cat x"));
    assert_eq!((forbid.verdict, forbid.shadowed), (Verdict::Allow, vec!["trial".to_owned()]));
    assert_eq!((permit.verdict, permit.shadowed), (Verdict::Deny, vec!["trial-reads".to_owned()]));
}

#[test]
fn a_rule_that_fails_denies() {
    let set = policies(
        r#"@id("all") permit (principal, action, resource);
        @id("sum") forbid (principal, action == Action::"exposePort", resource)
        when { context.port + 9223372036854775807 < 0 && context.port == 1 };"#,
    );
    let decision = decide(&set, Operation::ExposePort { port: 80 });
    assert!(decision.reason.unwrap().contains("rule sum failed to evaluate: integer overflow"));
    assert_eq!(set.decide(&Question::new(agent(&[]), Vec::new())).verdict, Verdict::Deny);
}

#[test]
fn rules_see_the_agent_the_owner_the_time_and_the_address() {
    let set = policies(
        r#"@id("p") permit (principal in Group::"leads", action, resource is Sandbox) when {
        resource.owner in Group::"team" && resource.owner.owner == "ann" && resource.provider == "e2b" &&
        resource.hasTag("k") && resource.getTag("k") == "v" && context.auth == "jwt" &&
        context.now > datetime("2020-01-01") && context.source_ip.isInRange(ip("127.0.0.0/8")) };"#,
    );
    let owner =
        Agent { id: "spiffe://test/b".into(), owner: "ann".into(), groups: ["team".into()].into(), ..Agent::default() };
    let sandbox = Sandbox { owner: owner.id.clone(), tags: [("k".into(), "v".into())].into(), ..Sandbox::default() };
    let question = Question {
        sandbox: Some(Arc::new(sandbox)),
        owner: Some(Arc::new(owner)),
        source_ip: "::ffff:127.0.0.9".parse().unwrap(),
        ..Question::new(agent(&["leads"]), vec![Operation::Inspect])
    };
    assert_eq!(set.decide(&question).verdict, Verdict::Allow);
    assert_eq!(set.decide(&Question { owner: None, ..question.clone() }).verdict, Verdict::Deny);
    assert_eq!(set.decide(&Question { now: chrono::DateTime::UNIX_EPOCH, ..question }).verdict, Verdict::Deny);
}

#[test]
fn file_calls_are_resolved_like_paths_in_commands() {
    let set = PolicySet::default_packs().unwrap();
    let part = |path: &str, user: Option<&str>, base: Option<&str>| {
        let (user, base) = (user.map(Into::into), base.map(Into::into));
        decide(&set, Operation::File { access: Access::Read, path: path.into(), user, base, bytes: None })
            .requests
            .remove(0)
            .part
    };
    assert_eq!(part("a/../b", None, None), "/home/user/b");
    assert_eq!(part("~/b", Some("root"), Some("/w")), "/root/b");
    assert_eq!(part("../../../b/", None, Some("/w")), "/b");
    assert_eq!(decide(&set, Operation::Inspect).verdict, Verdict::Allow);
}
