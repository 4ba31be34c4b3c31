//! Exceptions: whom they are for, what they lift, and until when.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use sandgate_policies::{Agent, Exec, Operation, PolicySet, Question, Verdict};

use crate::teams::{CONNECT, EXEC, company, connect, exec, hosts};
use crate::{agent, load};

const BEFORE: &str = "2030-01-30T22:59:59Z";
/// The start of 31 January in Berlin.
const END: &str = "2030-01-30T23:00:00Z";
const BERLIN: (&str, &str) = ("organisation.toml", "time_zone = 'Europe/Berlin'");

fn exception(rule: &str, more: &str) -> String {
    format!("[[exception]]\nid = 'e'\nrule = '{rule}'\nowner = 'ada'\nreason = 'why'\nexpires = 2030-01-31\n{more}")
}

fn at(now: &str, agent: Arc<Agent>, operation: Operation) -> Question {
    Question { now: now.parse().unwrap(), ..Question::new(agent, vec![operation]) }
}

fn decided(set: &PolicySet, now: &str, groups: &[&str], operation: Operation) -> (Verdict, String) {
    let decision = set.decide(&at(now, agent(groups), operation));
    (decision.verdict, decision.policies.join(" "))
}

#[test]
fn it_lifts_a_packs_rule_for_its_holder_until_it_ends_and_is_named_only_where_it_decides() {
    for (holder, outsider) in [
        ("group = 'a'", "spiffe://test/a"),
        ("agent = 'spiffe://test/a'", "spiffe://test/ab"),
        ("agent = 'spiffe://test/*'", "spiffe://tests/a"),
    ] {
        let set = company(&[BERLIN, ("exceptions.toml", &exception("credential-files", holder))]);
        let key = || exec("cat ~/.ssh/id_rsa");
        assert_eq!(decided(&set, BEFORE, &["a"], key()), (Verdict::Allow, "own-sandbox e".into()));
        assert_eq!(decided(&set, END, &["a"], key()), (Verdict::Deny, "credential-files".into()));
        assert_eq!(decided(&set, BEFORE, &["a"], exec("ls")), (Verdict::Allow, "own-sandbox".into()));
        assert_eq!(decided(&set, BEFORE, &["a"], exec("cat ~/.ssh/id_rsa; rm -rf /")).0, Verdict::Deny);
        let outsider = Arc::new(Agent { id: outsider.into(), ..Agent::default() });
        assert_eq!(set.decide(&at(BEFORE, outsider, key())).verdict, Verdict::Deny, "{holder}");

        let list = set.watch_list(&at(BEFORE, agent(&["a"]), key()));
        assert!(list.holds_file(sandgate_guard_protocol::Access::Read, "/home/user/.ssh/id_rsa"));
    }
}

#[test]
fn its_hosts_leave_the_firewall_when_it_ends() {
    let forbid = format!(
        r#"@id("all") permit (principal, {CONNECT}, resource);
           @id("r") forbid (principal, {CONNECT}, resource) unless {{ resource == Host::"a.test" }};"#
    );
    let ceiling = format!(
        r#"@id("r") @mode("ceiling") permit (principal in Group::"b", {CONNECT}, resource == Host::"a.test");"#
    );
    let of_team = format!(r#"@id("team") permit (principal, {CONNECT}, resource);"#);
    for (rules, more, during, after, by) in [
        (&forbid, "hosts = ['x.test:443']", "a.test x.test:443", "a.test", "all e"),
        (&forbid, "", "everything", "a.test", "all e"),
        (&ceiling, "hosts = ['*.y.test', 'x.test']", "x.test *.y.test", "", "team e"),
    ] {
        let lifts = exception("r", &format!("group = 'a'\n{more}"));
        let set = company(&[BERLIN, ("org.cedar", rules), ("teams/a/r.cedar", &of_team), ("exceptions.toml", &lifts)]);
        let reach = |now: &str| hosts(set.reach_at(&agent(&["a"]), now.parse().unwrap()));
        assert_eq!([reach(BEFORE), reach(END)], [during, after]);
        assert_eq!(decided(&set, BEFORE, &["a"], connect("x.test")), (Verdict::Allow, by.into()));
        assert_eq!(decided(&set, BEFORE, &["a"], connect("z.test")).0 == Verdict::Allow, more.is_empty());
        assert_eq!(decided(&set, END, &["a"], connect("x.test")).0, Verdict::Deny);
    }
}

#[test]
fn it_spares_an_approval_and_a_judge_but_not_a_mark() {
    let rule = format!(r#"@id("r") @approval("ops") @mark("m") forbid (principal, {EXEC}, resource);"#);
    let set = company(&[("org.cedar", &rule), ("exceptions.toml", &exception("r", "group = 'a'"))]);
    let decision = set.decide(&at(BEFORE, agent(&["a"]), exec("ls")));
    assert_eq!((decision.verdict, decision.marks), (Verdict::Allow, ["m".to_owned()].into()));

    let judged = ("semantic.toml", "[[rule]]\nid = 'r'\ntext = 'No.'");
    let set = company(&[judged, ("exceptions.toml", &exception("r", "group = 'a'"))]);
    for (team, rules, policies) in [("a", 0, "own-sandbox e"), ("b", 1, "own-sandbox")] {
        let question = at(BEFORE, agent(&[team]), exec("ls"));
        let mut decision = set.decide(&question);
        assert_eq!(
            (set.rules_to_judge(&question, &mut decision).len(), decision.policies.join(" ")),
            (rules, policies.into())
        );
    }
}

#[test]
fn an_expiry_reads_alike_however_it_is_spelled() {
    let expiry = |written: &str| {
        let text = exception("remote-code", "group = 'g'").replace("2030-01-31", written);
        load(&[("packs.toml", "packs = ['default']"), BERLIN, ("exceptions.toml", &text)])
            .map(|set| set.exceptions()[0].expires)
    };
    for written in
        ["2030-01-31", "' 2030/1/31 '", "'2030-01-31 00:00'", "2030-01-31T00:00:00", END, "'2030-01-30T18:00-05:00'"]
    {
        assert_eq!(expiry(written).unwrap(), END.parse::<DateTime<Utc>>().unwrap(), "{written}");
    }
    for written in ["'01/02/2030'", "'30d'", "2030", "'2030-02-30'", "''"] {
        assert!(
            expiry(written).unwrap_err().to_string().contains("exceptions.toml:6:11: `expires` is not a date"),
            "{written}"
        );
    }
}

#[test]
fn one_that_is_pinned_to_a_call_lifts_its_rule_for_no_other() {
    let call = "group = 'a'\n[[exception.call]]\naction = 'exec'\ntext = 'cat ~/.ssh/id_rsa'\ndirectory = '/srv'";
    let set = company(&[("exceptions.toml", &exception("credential-files", call))]);
    let pinned = Exec { cwd: Some("/srv".into()), ..Exec::line("cat ~/.ssh/id_rsa") };
    let verdict = |exec| decided(&set, BEFORE, &["a"], Operation::Exec(exec)).0;
    assert_eq!(verdict(pinned.clone()), Verdict::Allow);
    for other in [
        Exec { cwd: None, ..pinned.clone() },
        Exec { user: Some("root".into()), ..pinned.clone() },
        Exec { env: [("BASH_ENV".into(), "x".into())].into(), ..pinned.clone() },
        Exec { cwd: pinned.cwd.clone(), ..Exec::line("cat ~/.ssh/id_rsa; true") },
    ] {
        assert_eq!(verdict(other.clone()), Verdict::Deny, "{other:?}");
    }
}

#[test]
fn one_with_paths_lifts_its_rule_for_those_files_alone() {
    let paths = "group = 'a'\npaths = ['/home/user/.aws']";
    let set = company(&[("exceptions.toml", &exception("credential-files", paths))]);
    let verdict = |line| decided(&set, BEFORE, &["a"], exec(line)).0;
    assert_eq!(verdict("cat ~/.aws/credentials"), Verdict::Allow);
    assert_eq!(verdict("cat ~/.aws/credentials ~/.ssh/id_rsa"), Verdict::Deny);
    assert_eq!(verdict("cat ~/.aws/../.ssh/id_rsa"), Verdict::Deny);
}
