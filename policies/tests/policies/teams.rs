//! Teams under the organisation's ceiling, observe mode, local time and effective rights.

use std::sync::Arc;

use rand::prelude::*;
use sandgate_policies::workbench::{Draft, run_tests};
use sandgate_policies::{
    Agent, Bundle, Connect, CreateSandbox, Decision, Exec, OBSERVE_MODE, Operation, PolicySet, Question, Reach,
    Sandbox, Verdict, WouldBe,
};

use crate::{agent, load};

pub const CONNECT: &str = r#"action == Action::"connect""#;
pub const EXEC: &str = r#"action == Action::"exec""#;

/// With the default packs and the teams `a` and `b`.
pub fn company(files: &[(&str, &str)]) -> PolicySet {
    let usual = [("packs.toml", "packs = ['default']"), ("teams.toml", "[a]\n[b]")];
    load(&[&usual, files].concat()).unwrap_or_else(|error| panic!("{error}\n{files:?}"))
}

pub fn connect(host: &str) -> Operation {
    Operation::Connect(Connect { host: host.into(), port: 443, ..Connect::default() })
}

pub fn exec(line: &str) -> Operation {
    Operation::Exec(Exec::line(line))
}

pub fn hosts(reach: Reach) -> String {
    match reach {
        Reach::Everything => "everything".into(),
        Reach::Only(hosts) => hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "),
    }
}

fn ask(set: &PolicySet, groups: &[&str], operation: Operation) -> Decision {
    set.decide_in_effect(&Question::new(agent(groups), vec![operation]))
}

#[test]
fn a_team_that_permits_everything_gets_its_ceiling_and_nobody_else_gets_anything() {
    let ceiling =
        format!(r#"@id("roof") @mode("ceiling") permit (principal, {CONNECT}, resource in Allowlist::"pypi");"#);
    let set = company(&[
        ("org.cedar", &ceiling),
        ("teams/a/all.cedar", r#"@id("greedy") permit (principal, action, resource);"#),
        ("teams/a/allowlists.toml", "pypi.hosts = ['evil.test']"),
        ("teams/b/none.cedar", &format!(r#"@id("strict") forbid (principal, {EXEC}, resource);"#)),
    ]);
    assert_eq!(ask(&set, &["a"], connect("pypi.org")).policies, ["greedy", "roof"]);
    let over = ask(&set, &["a"], connect("evil.test"));
    assert_eq!(
        over.reason.unwrap(),
        "connect `evil.test:443` is refused: the team's rule greedy permits it, but no ceiling does"
    );
    assert_eq!(ask(&set, &["a"], Operation::ManageProvider { route: "x".into(), own: None }).verdict, Verdict::Deny);
    assert_eq!(ask(&set, &["a"], exec("cat ~/.ssh/id_rsa")).policies, ["credential-files"]);
    assert_eq!(hosts(set.reach(&agent(&["a"]))), "files.pythonhosted.org pypi.org");
    for others in [&["b"][..], &[]] {
        assert_eq!(ask(&set, others, connect("pypi.org")).verdict, Verdict::Deny);
        assert_eq!(hosts(set.reach(&agent(others))), "");
    }
    assert_eq!(ask(&set, &["a"], exec("ls")).policies, ["own-sandbox"]);
    assert_eq!(ask(&set, &["a", "b"], exec("ls")).policies, ["strict"]);
}

#[test]
fn without_teams_toml_a_teams_folder_is_like_any_other() {
    let set = load(&[("teams/a/all.cedar", r#"@id("all") permit (principal, action, resource);"#)]).unwrap();
    assert_eq!(ask(&set, &[], connect("a.test")).verdict, Verdict::Allow);
    assert!(set.warnings()[0].message.contains("hold for every agent"));
}

#[test]
fn two_teams_can_each_have_a_list_of_one_name() {
    let rule =
        |id| format!(r#"@id("{id}") permit (principal, {CONNECT}, resource) when {{ resource in Allowlist::"own" }};"#);
    let set = company(&[
        ("org.cedar", &format!(r#"@id("roof") @mode("ceiling") permit (principal, {CONNECT}, resource);"#)),
        ("teams/a/r.cedar", &rule("a")),
        ("teams/b/r.cedar", &rule("b")),
        ("teams/a/allowlists.toml", "own.hosts = ['a.test']"),
        ("teams/b/allowlists.toml", "own.hosts = ['b.test']"),
    ]);
    assert_eq!(
        [&["a"][..], &["b"], &["a", "b"]].map(|teams| hosts(set.reach(&agent(teams)))),
        ["a.test", "b.test", "a.test b.test"]
    );
}

#[test]
fn only_the_organisations_list_opens_a_private_address_to_a_team() {
    let is_listed = |ceiling: &str, groups: &[&str]| {
        let rules = format!(
            r#"@id("roof") @mode("ceiling") permit (principal, {CONNECT}, {ceiling});
               @id("public") permit (principal in Group::"b", {CONNECT}, resource);"#
        );
        let set = company(&[
            ("org.cedar", &rules),
            ("allowlists.toml", "inside.hosts = ['10.0.0.0/8']"),
            ("teams/a/r.cedar", &format!(r#"@id("a") permit (principal, {CONNECT}, resource in Allowlist::"db");"#)),
            ("teams/a/allowlists.toml", "db.hosts = ['10.1.0.0/16']"),
        ]);
        set.lists_address(&agent(groups), "10.1.2.3".parse().unwrap(), 5432)
    };
    let inside = r#"resource in Allowlist::"inside""#;
    assert_eq!(
        [is_listed("resource", &["a"]), is_listed(inside, &["a"]), is_listed(inside, &["b"])],
        [false, true, false]
    );
}

/// The hosts are plain names and no rule reads the context, so the firewall has to be exact.
#[test]
fn decisions_and_the_firewall_follow_the_definition_for_generated_companies() {
    const HOSTS: [&str; 4] = ["h0.test", "h1.test", "h2.test", "h3.test"];
    const KINDS: [(&str, &str); 7] = [
        ("org", "permit"),
        ("org", "forbid"),
        ("org", r#"@mode("ceiling") permit"#),
        ("teams/a/r", "permit"),
        ("teams/a/r", "forbid"),
        ("teams/b/r", "permit"),
        ("teams/b/r", "forbid"),
    ];
    let (mut rng, mut by_team) = (StdRng::seed_from_u64(19), 0);
    for _ in 0..150 {
        let odds = [0.2, 0.15, 0.6, 0.6, 0.15, 0.6, 0.15];
        let matches = odds.map(|odds| HOSTS.map(|_| rng.random_bool(odds)));
        let mut files = vec![("teams.toml".to_owned(), "[a]\n[b]".to_owned())];
        for (at, (file, effect)) in KINDS.iter().enumerate() {
            let named = HOSTS.iter().zip(matches[at]).filter(|(_, matches)| *matches);
            let test: String = named.map(|(host, _)| format!(r#" || resource == Host::"{host}""#)).collect();
            let rule = format!(r#"@id("r{at}") {effect} (principal, {CONNECT}, resource) when {{ false{test} }};"#);
            files.push((format!("{file}{at}.cedar"), rule));
        }
        let (lifted, lifted_host) = (*[1, 2, 4].choose(&mut rng).unwrap(), rng.random_range(0..HOSTS.len()));
        let exception = format!(
            "[[exception]]\nid = 'e'\nrule = 'r{lifted}'\ngroup = 'a'\nhosts = ['{}']\nowner = 'o'\nreason = 'r'\nexpires = 2999-01-01",
            HOSTS[lifted_host]
        );
        files.push(("exceptions.toml".into(), exception));
        let set = load(&files.iter().map(|(name, text)| (&**name, &**text)).collect::<Vec<_>>()).unwrap();

        for groups in [&[][..], &["a"], &["b"], &["a", "b"]] {
            let (a, b, mut open) = (groups.contains(&"a"), groups.contains(&"b"), Vec::new());
            for (at, host) in HOSTS.into_iter().enumerate() {
                let mut holds = matches.map(|rule| rule[at]);
                if a && at == lifted_host {
                    holds[lifted] = lifted == 2;
                }
                let [permit, forbid, ceiling, a_permit, a_forbid, b_permit, b_forbid] = holds;
                let is_allowed = (permit || (ceiling && (a && a_permit || b && b_permit)))
                    && !(forbid || a && a_forbid || b && b_forbid);
                assert_eq!(
                    ask(&set, groups, connect(host)).verdict == Verdict::Allow,
                    is_allowed,
                    "{groups:?} {host} {files:#?}"
                );
                open.extend(is_allowed.then_some(host));
                by_team += usize::from(is_allowed && !permit);
            }
            assert_eq!(hosts(set.reach(&agent(groups))), open.join(" "), "{groups:?} {files:#?}");
        }
    }
    assert!(by_team > 200, "{by_team}");
}

#[test]
fn observe_mode_waives_all_but_what_is_anothers() {
    let rules = format!(
        r#"@id("ask") @approval("ops") forbid (principal, {EXEC}, resource) when {{ context.program == "deploy" }};
           @id("taint") @mode("mark") @mark("seen") permit (principal, {EXEC}, resource) when {{ context.program == "peek" }};"#
    );
    let set = company(&[("organisation.toml", "observe = ['a']"), ("org.cedar", &rules)]);
    let would_be = |decision, rules: &[&str]| {
        Some(WouldBe { decision, policies: rules.iter().map(ToString::to_string).collect() })
    };
    for (operation, expected) in [
        (connect("a.test"), would_be(Verdict::Deny, &[])),
        (exec("cat ~/.ssh/id_rsa"), would_be(Verdict::Deny, &["credential-files"])),
        (exec("deploy"), would_be(Verdict::Ask, &["ask"])),
    ] {
        let decision = ask(&set, &["a"], operation.clone());
        assert_eq!(
            (decision.verdict, decision.policies, decision.would_be),
            (Verdict::Allow, vec![OBSERVE_MODE.into()], expected)
        );
        assert_ne!(ask(&set, &["b"], operation).verdict, Verdict::Allow);
    }
    assert_eq!(ask(&set, &["a"], exec("ls")).would_be, None);
    assert_eq!(ask(&set, &["a"], exec("peek; cat ~/.ssh/id_rsa")).marks, ["seen".to_owned()].into());
    assert_eq!([["a"], ["b"]].map(|team| hosts(set.reach(&agent(&team)))), ["everything", ""]);

    let other = Some(Arc::new(Sandbox { owner: "spiffe://test/other".into(), ..Sandbox::default() }));
    let fork = CreateSandbox { template_owner: Some("spiffe://test/other".into()), ..CreateSandbox::default() };
    for (sandbox, operation) in [
        (other.clone(), exec("ls")),
        (other, Operation::Inspect),
        (None, Operation::CreateSandbox(fork)),
        (None, Operation::ManageProvider { route: "GET /secrets".into(), own: None }),
    ] {
        let question = Question { sandbox, ..Question::new(agent(&["a"]), vec![operation]) };
        assert_eq!(set.decide_in_effect(&question).verdict, Verdict::Deny, "{question:?}");
    }
}

#[test]
fn a_shadow_forbid_says_what_it_would_have_done() {
    let rules = format!(
        r#"@id("trial") @mode("shadow") forbid (principal, {EXEC}, resource) when {{ context.program == "x" }};
           @id("more") @mode("shadow") permit (principal, {EXEC}, resource);"#
    );
    let set = company(&[("org.cedar", &rules)]);
    assert_eq!(
        ask(&set, &[], exec("x")).would_be,
        Some(WouldBe { decision: Verdict::Deny, policies: vec!["trial".into()] })
    );
    assert_eq!([exec("ls"), exec("x; reboot")].map(|line| ask(&set, &[], line).would_be), [None, None]);
}

#[test]
fn the_hour_and_weekday_are_local_in_summer_and_winter() {
    let rule = format!(
        r#"@id("then") permit (principal, {EXEC}, resource) when {{ context.hour == 0 && context.weekday == "monday" }};"#
    );
    for (zone, now, holds) in [
        ("time_zone = ' europe/berlin'", "2030-01-06T23:30:00Z", true),
        ("time_zone = 'Europe/Berlin'", "2030-07-07T22:30:00Z", true),
        ("time_zone = 'Europe/Berlin'", "2030-07-07T23:30:00Z", false),
        ("time_zone = 'America/New York'", "2030-01-07T05:00:00Z", true),
        ("", "2030-01-07T00:59:59Z", true),
        ("", "2030-01-06T23:30:00Z", false),
    ] {
        let set = load(&[("p.cedar", &rule), ("organisation.toml", zone)]).unwrap();
        let question = Question { now: now.parse().unwrap(), ..Question::new(agent(&[]), vec![exec("ls")]) };
        assert_eq!(set.decide(&question).verdict == Verdict::Allow, holds, "{zone} {now}");
    }
}

#[test]
fn rights_leave_out_what_forbids_and_ceilings_take() {
    let rules = r#"@id("asks") @approval("ops") forbid (principal, action == Action::"snapshot", resource);
        @id("only-x") forbid (principal, action == Action::"createSandbox", resource) unless { resource.name == "x" };"#;
    let set = company(&[
        ("packs.toml", "packs = ['default', 'read-only-analyst']"),
        ("organisation.toml", "observe = ['b']"),
        ("org.cedar", rules),
        ("teams/a/r.cedar", r#"@id("greedy") permit (principal, action, resource);"#),
    ]);
    let analyst = set.rights(&agent(&["analysts"]));
    let reading =
        ["createSandbox", "exec", "sendInput", "readFile", "listFiles", "manageSandbox", "deleteSandbox", "inspect"];
    assert_eq!(analyst.actions, reading);
    let member = set.rights(&agent(&["a"]));
    assert!(
        member.actions.contains(&"writeFile")
            && !member.actions.contains(&"manageProvider")
            && !member.permits.contains("greedy")
    );
    assert_eq!(member.with_approval, ["snapshot"]);
    assert_eq!(set.rights(&agent(&["b"])).actions.len(), Operation::ACTIONS.len() - 1);
}

#[test]
fn a_test_asks_as_its_team_or_as_a_registered_agent() {
    let forbid = format!(r#"@id("no") forbid (principal, {EXEC}, resource);"#);
    let fleet = Agent { id: "spiffe://test/a/*".into(), groups: ["a".into()].into(), ..Agent::default() };
    let registered = [fleet, Agent { id: "spiffe://test/a/b".into(), groups: ["b".into()].into(), ..Agent::default() }];
    let passes = |file, asker: &str| {
        let set = company(&[
            ("teams/a/r.cedar", &forbid),
            (file, &format!("[[test]]\nexec = 'ls'\nexpect = 'deny'\n{asker}")),
        ]);
        run_tests(&set, &registered).map(|run| run.results[0].failure.is_none()).map_err(|error| error.to_string())
    };
    assert_eq!([passes("teams/a/tests/t.toml", ""), passes("tests/t.toml", "")], [Ok(true), Ok(false)]);
    assert_eq!(passes("tests/t.toml", "agent = 'spiffe://test/a/1'"), Ok(true));
    assert_eq!(passes("tests/t.toml", "agent = 'spiffe://test/a/b'"), Ok(false));
    assert!(passes("tests/t.toml", "agent = 'spiffe://test/typo'").unwrap_err().contains("is not among the agents"));
    assert!(passes("tests/t.toml", "groups = ['A']").unwrap_err().contains("did you mean `a`?"));
}

#[test]
fn a_groups_draft_allows_what_each_member_did_in_its_own_sandbox() {
    let member = |id: &str, line| {
        let agent = Arc::new(Agent { id: id.into(), ..Agent::clone(&agent(&["a"])) });
        let sandbox = Some(Arc::new(Sandbox { owner: id.into(), ..Sandbox::default() }));
        Question { sandbox, ..Question::new(agent, vec![exec(line)]) }
    };
    let mut draft = Draft::for_group("a").unwrap();
    [member("spiffe://test/1", "id"), member("spiffe://test/2", "pwd")]
        .iter()
        .for_each(|question| draft.allow(question));
    let set = load(&[("a.cedar", &draft.policy())]).unwrap();
    assert_eq!(set.decide(&member("spiffe://test/3", "id; pwd")).verdict, Verdict::Allow);
    let intruder = Question { sandbox: member("spiffe://test/1", "").sandbox, ..member("spiffe://test/3", "id") };
    assert_eq!([set.decide(&intruder).verdict, ask(&set, &[], exec("id")).verdict], [Verdict::Deny; 2]);
}

#[test]
fn a_bundle_with_teams_has_a_format_that_an_older_gateway_refuses() {
    let (secret, public) = Bundle::generate_keys().unwrap();
    for (set, format) in [(PolicySet::default_packs().unwrap(), "bundle-1"), (company(&[]), "bundle-2")] {
        let text = String::from_utf8(Bundle::sign(set.sources(), 1, &secret).unwrap()).unwrap();
        let open = |text: &str| Bundle::open(text.as_bytes(), std::slice::from_ref(&public));
        assert!(text.contains(format) && open(&text).unwrap().1 == *set.sources());
        assert_eq!(open(&text.replace("bundle-2", "bundle-1")).is_ok(), format == "bundle-1");
    }
}
