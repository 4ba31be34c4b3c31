//! What the guard asks: a program's names, and what needs no permit.

use sandgate_guard_protocol::{Access, Program, Request};
use sandgate_policies::workbench::Draft;
use sandgate_policies::{Operation, PolicySet, Question, RUNTIME_FLOOR, Verdict};

use crate::{PROBE, agent, decide, policies, run};

const LISTED: &str = r#"
    @id("listed") permit (principal, action == Action::"exec", resource)
    when { ["ls", "awk", "python3"].contains(context.program) && context.program_path == "" };
    @id("work") permit (principal, action in [Action::"readFile", Action::"writeFile"], resource)
    when { context.path like "/work/*" };
"#;

/// `paths` are joined by `>`, and an alias follows a `=`.
pub fn program(command: &str) -> Program {
    let mut words = command.split(' ').map(str::to_owned);
    let names = words.next().unwrap();
    let mut names = names.split('=');
    Program {
        paths: names.next().unwrap().split('>').map(Into::into).collect(),
        aliases: names.map(Into::into).collect(),
        arguments: words.collect(),
        ..Program::default()
    }
}

fn start(command: &str) -> Operation {
    Operation::Runtime(Request::Exec { program: program(command), cwd: "/home/user".into(), user: "user".into() })
}

fn open(access: Access, path: &str, by: &str) -> Operation {
    Operation::Runtime(Request::File { access, path: path.into(), by: program(by) })
}

fn allows(set: &PolicySet, operation: Operation) -> bool {
    decide(set, operation).verdict == Verdict::Allow
}

#[test]
fn a_forbid_holds_for_every_name_of_a_program() {
    let set = policies(PROBE);
    for (command, rule) in [
        ("/usr/bin/banned", "banned"),
        ("/tmp/ls>/opt/banned", "banned"),
        ("/usr/bin/ls>/opt/banned", "banned"),
        ("/tmp/banned>/usr/bin/ls", "banned"),
        ("/tmp/x=/usr/bin/banned", "banned"),
        ("/tmp/x=/usr/bin/git -C a push", "push"),
        ("/tmp/x>/usr/bin/rm -fr a", "rm"),
        ("/tmp/x=/usr/bin/rm safe/../safe/a", "safe"),
    ] {
        let decision = decide(&set, start(command));
        assert_eq!((decision.verdict, decision.policies), (Verdict::Deny, vec![rule.to_owned()]), "{command}");
    }
    // The guard sees what these go on to start.
    for command in ["/usr/bin/bash -c banned", "/usr/bin/env banned", "/usr/bin/bash -c $x", "/tmp/x=/usr/bin/git log"]
    {
        assert!(allows(&set, start(command)), "{command}");
    }
    assert!(!allows(
        &set,
        Operation::Runtime(Request::Exec { program: Program::default(), cwd: "/".into(), user: "".into() })
    ));
}

#[test]
fn only_the_main_name_needs_a_permit() {
    let set = policies(LISTED);
    for command in [
        "/usr/bin/awk>/etc/alternatives/awk>/usr/bin/mawk",
        "/home/user/venv/bin/python>/usr/bin/python3>/usr/bin/python3.13",
    ] {
        let decision = decide(&set, start(command));
        assert_eq!((decision.verdict, decision.policies), (Verdict::Allow, vec!["listed".to_owned()]), "{command}");
    }
    for command in ["/tmp/ls>/usr/bin/curl", "/tmp/ls", "/tmp/x=/usr/bin/ls", "/tmp/sh -c ls", "/tmp/id"] {
        assert!(!allows(&set, start(command)), "{command}");
    }
}

#[test]
fn the_floor_needs_no_permit_but_yields_to_a_rule_about_it() {
    let needed = || {
        [
            start("/usr/bin/id -u"),
            start("/bin/sh>/usr/bin/dash s.sh"),
            open(Access::Read, "/usr/lib/x86_64-linux-gnu/libc.so.6", "/usr/bin/ls"),
            open(Access::Write, "/dev/null", "/usr/bin/ls"),
        ]
    };
    let blanket = r#"@id("only-work") forbid (principal, action in [Action::"readFile", Action::"writeFile"], resource)
        unless { context.path like "/work/*" };"#;
    let explicit = r#"@id("f") forbid (principal, action in [Action::"readFile", Action::"writeFile"], resource)
        when { context.path like "*/libc.so*" || context.path like "/dev/*" };
        @id("p") forbid (principal, action == Action::"exec", resource) when { ["id", "dash", "bash"].contains(context.program) };"#;
    let [lenient, strict] = [blanket, explicit].map(|rules| policies(&format!("{LISTED}{rules}")));
    for operation in needed() {
        assert_eq!(decide(&lenient, operation.clone()).policies, [RUNTIME_FLOOR], "{operation:?}");
        assert!(!allows(&strict, operation));
    }
    assert!(!allows(&lenient, open(Access::Write, "/usr/lib/a.so", "/usr/bin/ls")));
    assert!(!allows(&lenient, open(Access::Read, "/etc/app.conf", "/usr/bin/ls")));
    // It is not for lines, and no rule can refuse the shell that runs an allowed one.
    assert_eq!(run(&lenient, "id").verdict, Verdict::Deny);
    let program = Program { is_command: true, ..program("/bin/bash>/usr/bin/bash -l -c ls") };
    assert!(allows(&strict, Operation::Runtime(Request::Exec { program, cwd: "/".into(), user: "user".into() })));
    assert!(!allows(&strict, start("/bin/bash>/usr/bin/bash -l -c ls")));
    assert!(!allows(&strict, start("/bin/bash>/usr/bin/bash s.sh -c")));
}

#[test]
fn a_file_request_says_who_asks_and_at_what_stage() {
    let asked = |program: &str, path: &str, stage: &str| {
        policies(&format!(
            r#"@id("x") permit (principal, action == Action::"exec", resource);
            @id("r") permit (principal, action == Action::"readFile", resource)
            when {{ context.program == "{program}" && context.program_path == "{path}" && context.stage == "{stage}" }};"#
        ))
    };
    for (by, program, path) in [
        ("/usr/bin/node /usr/bin/npm ci", "npm", ""),
        ("/v/bin/python>/usr/bin/python3 -I /v/bin/pip list", "pip", "/v/bin/pip"),
        ("/usr/bin/python3 -m pip list", "pip", "module:pip"),
        ("/usr/bin/python3 -c x /usr/bin/pip", "python3", ""),
        ("/usr/bin/bash /usr/bin/ssh", "bash", ""),
        ("/tmp/ssh>/usr/bin/cat", "cat", ""),
    ] {
        assert!(allows(&asked(program, path, "runtime"), open(Access::Read, "/a", by)), "{by}");
    }
    assert_eq!(run(&asked("cat", "", "command"), "sudo cat a").verdict, Verdict::Allow);
    assert_eq!(run(&asked("cat", "", "command"), "head a").verdict, Verdict::Deny);
}

#[test]
fn a_draft_allows_what_was_seen_at_run_time() {
    let seen =
        [start("/usr/bin/git status"), start("/usr/bin/rm /work/a"), open(Access::Write, "/work/b", "/usr/bin/cc")];
    let mut draft = Draft::new(&agent(&[]).id).unwrap();
    draft.allow(&Question::new(agent(&[]), seen.to_vec()));
    let set = policies(&draft.policy());
    assert!(seen.into_iter().all(|operation| allows(&set, operation)));
    assert!(!allows(&set, start("/usr/bin/git push")));
}
