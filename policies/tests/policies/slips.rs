//! Slips that would fail open are errors once the groups are declared, and warnings before.

use std::fs;

use sandgate_guard_protocol::Access;
use sandgate_policies::workbench::formatted;
use sandgate_policies::{Agent, MISSPELT_GROUP, PolicySet, Question, Sources};

use crate::teams::{CONNECT, EXEC, company, exec, hosts};
use crate::{agent, load};

fn forbid(group: &str) -> String {
    format!(r#"@id("no-{group}") forbid (principal in Group::"{group}", {EXEC}, resource);"#)
}

#[test]
fn each_error_says_where_it_is_and_what_to_write() {
    let rule =
        |start: &str, end: &str| format!(r#"@id("r") {start} (principal, {CONNECT}, resource) when {{ {end} }};"#);
    let exception =
        |more: &str| format!("[[exception]]\nid = 'e'\nowner = 'o'\nreason = 'r'\nexpires = 2999-01-01\n{more}");
    let ceiling = rule(r#"@mode("ceiling") permit"#, "true");
    for (name, text, expected) in [
        ("r.cedar", forbid("Team-B"), ["r.cedar:1:39", "did you mean `team-b`?"]),
        ("r.cedar", rule("forbid", "context.weekday == \"Sat\""), ["never `Sat`", "monday, tuesday"]),
        ("r.cedar", rule("forbid", "resource == Host::“a.test”"), ["r.cedar:1:", "curly quote"]),
        ("r.cedar", rule("forbid", "resource in Domain::\".a.test\""), ["r.cedar:1:", "write Domain::\"a.test\""]),
        ("r.cedar", rule("permit", "resource in Allowlist::\"team-b/own\""), ["r.cedar:1:", "has no list"]),
        ("r.cedar", rule(r#"@mode("ceiling") forbid"#, "true"), ["r.cedar:1:10", "a ceiling is a permit"]),
        (
            "teams/a/r.cedar",
            rule("permit", "resource in Allowlist::\"own\""),
            ["teams/a/r.cedar:1:", "has no list `own`"],
        ),
        ("teams/a/r.cedar", ceiling.clone(), ["teams/a/r.cedar:1:10", "only the organisation sets ceilings"]),
        ("teams/a/r.cedar", rule(r#"@mark("vetted") permit"#, "true"), ["cannot leave the mark `vetted`", "by-mark"]),
        ("teams/a/r.cedar", forbid("a").replace("no-a", "sandgate.x"), ["teams/a/r.cedar:1:1", "the gateway's own"]),
        ("teams/Team-B/r.cedar", forbid("a"), ["declares no team `Team-B`", "did you mean `team-b`?"]),
        ("teams/r.cedar", forbid("a"), ["teams/r.cedar", "would hold for every agent"]),
        ("team/a/r.cedar", forbid("a"), ["team/a/r.cedar", "teams/NAME/"]),
        ("team-b/r.cedar", forbid("a"), ["team-b/r.cedar", "teams/NAME/"]),
        ("teams.toml", "teams = ['a']".into(), ["teams.toml:1:", "one line [NAME] for each team"]),
        ("teams.toml", "[a]\n[A]".into(), ["teams.toml:", "would share a folder"]),
        ("allowlists.toml", "a.hosts = ['.a.test']".into(), ["allowlists.toml:1:12", r#"write "a.test", "*.a.test""#]),
        ("allowlists.toml", "a.test\nb.test\n".into(), ["allowlists.toml:1:", "a line [name], and under it hosts ="]),
        ("allowlists.toml", "hosts = ['a.test']".into(), ["allowlists.toml:1:", "a line [name], and under it hosts ="]),
        ("allowlists.toml", "a.hosts = ['a.test, b.test']".into(), ["allowlists.toml:1:", "a string of its own"]),
        ("allowlists.toml", "[a]\nhosts = [“a.test”]".into(), ["allowlists.toml:2:", "curly quote"]),
        ("organisation.toml", "time_zone = 'Europe/Berln'".into(), ["organisation.toml:1:13", "`Europe/Berlin`?"]),
        ("organisation.toml", "observe = ['teamb']".into(), ["organisation.toml:1:12", "did you mean `team-b`?"]),
        ("semantic.toml", "[[rule]]\nid = 's'\ntext = 'No.'\ngroups = ['A']".into(), ["semantic.toml:1:", "`a`?"]),
        ("exceptions.toml", exception("rule = 'remote-cod'\ngroup = 'a'"), [":6:8", "did you mean `remote-code`?"]),
        ("exceptions.toml", exception("rule = 'own-sandbox'\ngroup = 'a'"), [":6:8", "refuses nothing"]),
        ("exceptions.toml", exception("rule = 'remote-code'"), [":1:1", "one `agent` or one `group`"]),
        ("exceptions.toml", exception("rule = 'remote-code'\ngroup = 'A'"), [":7:9", "did you mean `a`?"]),
        ("exceptions.toml", exception("rule = 'remote-code'\nagent = 'coder'"), [":7:9", "a SPIFFE ID"]),
        ("exceptions.toml", exception("rule = 'remote-code'\ngroup = 'a'\nhosts = []"), [":6:8", "takes no `hosts`"]),
        ("exceptions.toml", exception("rule = 'remote-code'\ngroup = 'a'\n").repeat(2), [":8:1", "already used"]),
        ("exceptions.toml", "[[exception]]\nid = 'e'\nrule = 'r'".into(), [":1:1", "missing field `owner`"]),
        ("teams/a/exceptions.toml", exception("rule = 'remote-code'\ngroup = 'a'"), [":6:8", "not this team's own"]),
    ] {
        let by_mark = format!(
            r#"@id("by-mark") permit (principal, {EXEC}, resource) when {{ resource.marks.contains("vetted") }};"#
        );
        let files = [
            ("packs.toml", "packs = ['default']"),
            ("teams.toml", "[a]\n[team-b]"),
            ("org.cedar", &by_mark),
            ("teams/team-b/allowlists.toml", "own.hosts = []"),
            (name, &text),
        ];
        let error = load(&files).unwrap_err().to_string();
        assert!(expected.iter().all(|part| error.contains(part)), "{expected:?}: {error}");
    }
    assert!(load(&[("r.cedar", &ceiling)]).unwrap_err().to_string().contains("there is no teams.toml"));
}

#[test]
fn a_file_that_is_not_read_is_a_warning_and_then_an_error() {
    for (name, help) in [
        ("x.cedar.txt", Some("named `x.cedar`")),
        ("x.cedar.json", Some("translate-policy")),
        ("x.ceder", Some("`x.cedar`?")),
        ("test/a.toml", Some("tests are read from tests/*.toml")),
        ("teams/a/test/a.toml", Some("tests are read from tests/*.toml")),
        ("teams/a/packs.toml", Some("at the top of the directory")),
        ("organization.toml", Some("`organisation.toml`?")),
        ("exceptions.yaml", Some("`exceptions.toml`?")),
        ("x.cedar.bak", None),
        ("x.cedar~", None),
        ("sandgate.cedarschema", None),
        ("README.txt", None),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            fs::create_dir_all(directory.path().join(name).parent().unwrap()).unwrap();
            fs::write(directory.path().join(name), text).unwrap();
        };
        write("packs.toml", "packs = ['baseline']");
        write(name, if name.contains("test/") { "[[test]]" } else { "" });
        let warning = PolicySet::load(directory.path()).unwrap().warnings().first().map(ToString::to_string);
        write("Teams.toml", "[a]");
        let error = PolicySet::load(directory.path()).err().map(|error| error.to_string());
        assert_eq!(warning, error);
        assert_eq!(
            error.as_ref().map(|error| error.starts_with(name) && error.contains(help.unwrap())),
            help.map(|_| true),
            "{error:?}"
        );
    }
}

#[test]
fn an_agent_in_a_misspelt_group_gets_nothing() {
    let open = format!(r#"@id("net") permit (principal, {CONNECT}, resource);"#);
    let set = company(&[("teams.toml", "[team-b]"), ("org.cedar", &open)]);
    for (group, is_slip) in
        [("Team-B", true), ("team_b", true), ("teem-b", true), ("team-b", false), ("team-c", false), ("other", false)]
    {
        let question = Question::new(agent(&[group]), vec![exec("ls")]);
        assert_eq!(set.decide(&question).policies, [if is_slip { MISSPELT_GROUP } else { "own-sandbox" }], "{group}");
        assert_eq!(hosts(set.reach(&question.agent)), if is_slip { "" } else { "everything" });
        assert_eq!(set.watch_list(&question).holds_file(Access::Write, "/work/a"), is_slip);
        assert_eq!(set.group_slip(group).is_some(), group != "team-b");
    }
}

#[test]
fn without_a_declaration_groups_are_checked_against_each_other_and_the_agents() {
    let warnings = |rules: &[&str], groups: &[&str]| {
        let set = load(&[("r.cedar", &rules.iter().map(|group| forbid(group)).collect::<String>())]).unwrap();
        let slips = set.check_agents("agents.yaml", &[Agent::clone(&agent(groups))]);
        set.warnings().iter().chain(&slips).map(ToString::to_string).collect::<Vec<_>>().join("\n")
    };
    assert_eq!(
        warnings(&["team-a", "team-b", "shard1", "shard2"], &["team-a", "team-b", "shard1", "shard2", "more"]),
        ""
    );
    assert!(warnings(&["team-b"], &["Team-B"]).contains("spiffe://test/a: no rule names the group `Team-B`"));
    assert!(warnings(&["codres"], &["coders"]).contains("is in the group `codres`; did you mean `coders`?"));
    assert!(warnings(&["coder", "coders"], &["coder", "coders"]).contains("`coder` is not the group `coders`"));
}

#[test]
fn a_file_that_is_cut_short_is_seen_to_have_lost_something() {
    let (rules, lists) = (forbid("a") + &forbid("b"), "a.hosts = []\npypi.hosts = []\n");
    let with = |rules: &str, lists: &str| company(&[("r.cedar", rules), ("allowlists.toml", lists)]);
    let whole = with(&rules, lists);
    assert_eq!(whole.lost_in(&with("", lists)), ["no-a", "no-b"]);
    assert_eq!(whole.lost_in(&with(&forbid("a"), "a.hosts = []\n")), ["no-b", "allowlists.toml"]);
    assert!(whole.lost_in(&with(&format!("// more\n{rules}"), "b.hosts = []")).is_empty());
}

#[test]
fn formatting_keeps_comments_and_is_done_after_one_pass() {
    let format = |text: &str| {
        let sources = Sources::from_files([("packs.toml", "packs = ['default']"), ("r.cedar", text)]).unwrap();
        formatted(&sources).map(|mut changed| changed.pop().map(|(_, text)| text)).map_err(|error| error.to_string())
    };
    let tidy = "// why\n@id(\"p\")\npermit (principal, action, resource)\nwhen { 1 < 2 };\n";
    assert_eq!(format("// why\n@id(\"p\")   permit(principal,action,resource) when{1<2};"), Ok(Some(tidy.into())));
    assert_eq!([tidy, "// only this\n", ""].map(format), [Ok(None), Ok(None), Ok(None)]);
    assert!(
        format(&format!("permit(principal,action,resource) when {{{}}};", "(".repeat(9999)))
            .unwrap_err()
            .starts_with("r.cedar")
    );
}
