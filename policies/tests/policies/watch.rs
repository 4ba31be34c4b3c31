//! The watch list may pass only what `decide` allows with nothing to note, and should pass ordinary work.

use std::sync::Arc;

use rand::prelude::*;
use sandgate_guard_protocol::{Access, Pattern, Request, WatchList};
use sandgate_policies::{Auth, Operation, PolicySet, Question, Sandbox, Verdict};

use crate::runtime::program;
use crate::{agent, load, policies};

const NAMES: &str = "/usr/bin/ls /usr/bin/rm /bin/rm /usr/bin/git /usr/lib/git-core/git /usr/bin/find /bin/sh /usr/bin/dash \
    /usr/bin/bash /usr/bin/id /usr/bin/a /tmp/a /tmp/sh /usr/bin/sub/a /sbin/mkfs.ext4 /usr/bin/chmod /usr/bin/kill /usr/bin/nc \
    /usr/bin/ssh /usr/bin/python3 /usr/bin/systemctl /usr/bin/gzip";
const WORDS: &str =
    "-c -l -rf -R -e -1 -delete --force --hard push reset status reboot main . .. / /etc /home/user .git x a.key";
const PATHS: &str = "/ /etc /etc/passwd /etc/shadow /usr/lib/libc.so /usr/lib/a.key /dev/null /dev/sda /home/user /home/user/a \
    /home/user/.ssh/id_rsa /home/user/.ssh/known_hosts /home/user/.netrc /home/user/.env /work/a.key /work/.git /work/customers \
    /work/.git/hooks/a /work/.git/hooks/a.sample /tmp/x /tmp/sh-thd.1 /proc/self/environ /proc/1/environ";
const ANY_TESTS: &[&str] = &[
    "context.approved",
    "context.guarded",
    r#"context.stage == "runtime""#,
    r#"context.auth == "jwt""#,
    r#"context.weekday == "thursday""#,
    r#"context.person == "ada""#,
    r#"context.now < datetime("2030-01-01")"#,
    r#"context.source_ip.isInRange(ip("192.0.2.0/24"))"#,
    r#"context.now.offset(duration("106751991160d")) > context.now"#,
    r#"resource.marks.contains("m")"#,
    r#"resource == Sandbox::"one""#,
    r#"resource.template == "base""#,
    "resource.owner == principal",
    r#"resource.owner.risk == "medium""#,
    r#"principal in Group::"analysts""#,
    "context has program",
    r#"context.program == "a""#,
    r#"["sh", "id", "rm", "git"].contains(context.program)"#,
    r#"context.program like "*s*""#,
    r#"context.program_path == """#,
    r#"context.program_path like "/tmp/*""#,
    r#"context.program_path like "*""#,
    r#"["", "/tmp/a"].contains(context.program_path)"#,
];
const EXEC_TESTS: &[&str] = &[
    "context.opaque",
    "context.interactive",
    r#"context.env_names.contains("A")"#,
    r#"context.args.contains("x")"#,
    r#"context.args.containsAny(["/", "push"])"#,
    r#"context.args.containsAll(["-c", "-l"])"#,
    r#"context.flags.contains("-f")"#,
    r#"context.subcommand == "push""#,
    r#"context.subcommand == """#,
    r#"context.command like "*a -*""#,
    r#"context.command like "id*""#,
    r#"context.line == "ls x""#,
    r#"context.user == "root""#,
    r#"context.cwd like "/home/*""#,
];
const FILE_TESTS: &[&str] = &[
    "context.computed",
    "context.bytes > 0",
    r#"context.path like "*.key""#,
    r#"context.path like "/usr/*""#,
    r#"context.path like "/work/*""#,
    r#"context.path like "/*""#,
    r#""/dev/null" == context.path"#,
    r#"["/", "/etc", "/home/user"].contains(context.path)"#,
    "context.path == context.program_path",
];
const EFFECTS: &[&str] = &[
    "permit",
    "permit",
    "forbid",
    "forbid",
    r#"@approval("g") forbid"#,
    r#"@mode("shadow") forbid"#,
    r#"@mode("shadow") permit"#,
    r#"@mark("m") permit"#,
    r#"@mode("mark") @mark("m") permit"#,
    "@snapshot_first permit",
];
const ACCESSES: [Access; 4] = [Access::Read, Access::Write, Access::Delete, Access::List];

#[test]
fn it_is_sound_for_every_shipped_pack() {
    let (mut rng, mut tally) = (StdRng::seed_from_u64(1), Tally::default());
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/packs")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let Some(pack) = name.strip_suffix(".cedar") else { continue };
        let packs = format!("packs = ['baseline', '{pack}']");
        tally.check(&mut rng, &load(&[("packs.toml", &packs)]).unwrap(), &packs, 1_000);
    }
    assert!(tally.passed > 3_000 && tally.held_with_cause > 1_000, "{tally:?}");
}

#[test]
fn it_is_sound_for_generated_rules() {
    let (mut rng, mut tally) = (StdRng::seed_from_u64(2), Tally::default());
    for _ in 0..300 {
        let text = rules(&mut rng);
        tally.check(&mut rng, &policies(&text), &text, 80);
    }
    assert!(tally.passed > 3_000 && tally.held_with_cause > 3_000, "{tally:?}");
}

#[test]
fn it_is_sound_for_generated_teams_and_ceilings() {
    let (mut rng, mut tally) = (StdRng::seed_from_u64(3), Tally::default());
    for _ in 0..150 {
        let own = rules(&mut rng).replace("@id(\"all\") permit", "@id(\"all\") @mode(\"ceiling\") permit");
        let own =
            own.replace("\") permit (principal, action in", "\") @mode(\"ceiling\") permit (principal, action in");
        // A second mode, or a mark, would be an error on a ceiling.
        let own = ["@mode(\"shadow\")", "@mark(\"m\")"]
            .iter()
            .fold(own, |own, before| own.replace(&format!("{before} @mode(\"ceiling\")"), before));
        let of_team = rules(&mut rng).replace("@id(\"", "@id(\"team-").replace("@mark(\"m\")", "@mark(\"n\")");
        let files = [("teams.toml", "[analysts]"), ("own.cedar", &own), ("teams/analysts/rules.cedar", &of_team)];
        tally.check(&mut rng, &load(&files).unwrap(), &format!("{files:#?}"), 80);
    }
    assert!(tally.passed > 500 && tally.held_with_cause > 1_000, "{tally:?}");
}

#[test]
fn ordinary_work_asks_nothing_under_the_default_packs() {
    let list = watch_list(&PolicySet::default_packs().unwrap());
    for command in [
        "/bin/bash>/usr/bin/bash -l -c make",
        "/usr/bin/cc>/usr/bin/x86_64-linux-gnu-gcc-14 -c a.c -o a.o -I /usr",
        "/usr/bin/git clone /home/user a",
        "/home/user/v/bin/pip install -r requirements.txt",
        "/usr/bin/python3 -m pytest .",
        "/usr/bin/rm -rf build a.o",
        "/usr/bin/chmod -R u+w build",
    ] {
        assert!(!list.holds_exec(&program(command), "/home/user"), "{command}");
    }
    for path in
        ["/usr/include/stdio.h", "/home/user/a/.git/index", "/home/user/.cache/pip/x", "/tmp/cc1.s", "/dev/null"]
    {
        assert!(ACCESSES.iter().all(|access| !list.holds_file(*access, path)), "{path}");
    }
    assert!(list.holds_exec(&program("/usr/bin/rm -rf ."), "/home/user"));
    assert!(list.holds_file(Access::Read, "/home/user/.aws/credentials"));
    let size = serde_json::to_string(&list).unwrap().len();
    assert!(size < 16 << 10, "{size}");
}

#[test]
fn libraries_ask_nothing_under_a_list_of_permits() {
    let rule =
        r#"@id("a") permit (principal, action == Action::"readFile", resource) when { context.path like "/work/*" };"#;
    let list = watch_list(&policies(rule));
    assert!(!list.holds_file(Access::Read, "/usr/lib/libc.so") && !list.holds_file(Access::Read, "/work/a"));
    assert!(list.holds_file(Access::Read, "/srv/a") && list.holds_file(Access::Write, "/work/a"));
}

#[test]
fn a_plain_language_rule_holds_all_of_its_action() {
    let rule = "[[rule]]\nid = 'a'\ntext = 'No.'\nactions = ['deleteFile']";
    let list = watch_list(&load(&[("packs.toml", "packs = ['baseline']"), ("semantic.toml", rule)]).unwrap());
    assert!(list.holds_file(Access::Delete, "/a") && list.holds_exec(&program("/bin/rm a"), "/"));
    assert!(!list.holds_file(Access::Write, "/a") && !list.holds_exec(&program("/bin/ls a"), "/"));
}

#[test]
fn a_pattern_is_kept_where_the_test_does_not_need_it() {
    let rule = r#"@id("a") forbid (principal, action == Action::"readFile", resource)
        when { context.path like "/vault/*" || context.approved };"#;
    let list = watch_list(&policies(rule));
    assert!(list.path_patterns().contains(&&Pattern(vec!["/vault/".into(), String::new()])));
    assert_ne!(list.version, watch_list(&policies(&rule.replace("vault", "safe"))).version);
    assert_eq!(list, watch_list(&policies(rule)));
}

#[test]
fn a_deep_rule_gives_a_list_that_the_guard_can_read() {
    let nest = |inner, at| format!(r#"if context.path like "/{at}*" then context.path like "*a" else {inner}"#);
    let condition = (0..70).fold(r#"context.path == "/""#.to_owned(), nest);
    let rule =
        format!(r#"@id("a") permit (principal, action == Action::"readFile", resource) when {{ {condition} }};"#);
    // Cedar's parser needs more than a test's stack for this, when it is not optimised.
    let compile = std::thread::Builder::new().stack_size(64 << 20).spawn(move || watch_list(&policies(&rule)));
    let list = compile.unwrap().join().unwrap();
    assert_eq!(serde_json::from_str::<WatchList>(&serde_json::to_string(&list).unwrap()).unwrap(), list);
}

fn watch_list(set: &PolicySet) -> WatchList {
    set.watch_list(&Question::new(agent(&[]), Vec::new()))
}

#[derive(Debug, Default)]
struct Tally {
    passed: usize,
    held_with_cause: usize,
}

impl Tally {
    /// One set serves many sandboxes and agents, so its cache is checked too.
    fn check(&mut self, rng: &mut StdRng, set: &PolicySet, text: &str, cases: usize) {
        let askers: Vec<_> = (0..4).map(|_| asker(rng)).collect();
        let lists: Vec<_> = askers.iter().map(|question| set.watch_list(question)).collect();
        for (asker, list) in askers.iter().zip(&lists).cycle().take(cases) {
            let request = request(rng);
            let is_held = match &request {
                Request::Exec { program, cwd, .. } => list.holds_exec(program, cwd),
                Request::File { access, path, .. } => list.holds_file(*access, path),
            };
            let marks = rng.random::<bool>().then(|| "m".to_owned()).into_iter().collect();
            let question = Question {
                operations: vec![Operation::Runtime(request)],
                sandbox: Some(Arc::new(Sandbox { marks, ..Sandbox::clone(asker.sandbox.as_ref().unwrap()) })),
                now: word(rng, "1970-01-01T00:00:00Z 2031-01-01T00:00:00Z").parse().unwrap(),
                source_ip: word(rng, "192.0.2.1 2001:db8::1").parse().unwrap(),
                auth: *[Auth::Jwt, Auth::StandIn].choose(rng).unwrap(),
                approved: rng.random(),
                guarded: rng.random(),
                ..asker.clone()
            };
            let decision = set.decide(&question);
            let is_plain = decision.verdict == Verdict::Allow
                && decision.shadowed.is_empty()
                && decision.marks.is_empty()
                && !decision.snapshot_first;
            assert!(is_held || is_plain, "{text}\n{question:?}\n{decision:?}");
            self.passed += usize::from(!is_held);
            self.held_with_cause += usize::from(!is_plain);
        }
    }
}

fn asker(rng: &mut StdRng) -> Question {
    let agent = agent(if rng.random() { &["analysts"] } else { &[] });
    let owner = if rng.random_ratio(1, 8) { "spiffe://test/b".into() } else { agent.id.clone() };
    let (id, template) = (word(rng, "one two").into(), word(rng, "base other").into());
    Question {
        sandbox: Some(Arc::new(Sandbox { id, owner, template, ..Sandbox::default() })),
        person: rng.random::<bool>().then(|| "ada".into()),
        ..Question::new(agent, Vec::new())
    }
}

fn request(rng: &mut StdRng) -> Request {
    let mut command = word(rng, NAMES).to_owned();
    for (joint, choices, most) in [(">", NAMES, 1), ("=", NAMES, 1), (" ", WORDS, 3)] {
        for _ in 0..rng.random_range(0..=most) {
            command = format!("{command}{joint}{}", word(rng, choices));
        }
    }
    let program = program(&command);
    match rng.random() {
        true => {
            Request::Exec { program, cwd: word(rng, "/ /home/user /work").into(), user: word(rng, "root user").into() }
        }
        false => Request::File { access: *ACCESSES.choose(rng).unwrap(), path: word(rng, PATHS).into(), by: program },
    }
}

fn rules(rng: &mut StdRng) -> String {
    let mut text = String::from(if rng.random() { "@id(\"all\") permit (principal, action, resource);\n" } else { "" });
    for id in 0..rng.random_range(1..5) {
        let (actions, tests) = match rng.random() {
            true => (r#"Action::"exec""#, EXEC_TESTS),
            false => {
                (r#"Action::"readFile", Action::"writeFile", Action::"deleteFile", Action::"listFiles""#, FILE_TESTS)
            }
        };
        let (effect, clause) = (EFFECTS.choose(rng).unwrap(), word(rng, "when when unless"));
        let condition = condition(rng, tests, 2);
        text += &format!(
            "@id(\"r{id}\") {effect} (principal, action in [{actions}], resource) {clause} {{ {condition} }};\n"
        );
    }
    text
}

fn condition(rng: &mut StdRng, tests: &[&str], depth: u32) -> String {
    let choice = if depth == 0 { 0 } else { rng.random_range(0..7) };
    if choice < 2 {
        let tests = if rng.random() { tests } else { ANY_TESTS };
        return tests.choose(rng).unwrap().to_string();
    }
    let [a, b, c] = [(); 3].map(|()| condition(rng, tests, depth - 1));
    match choice {
        2 | 3 => format!("({a} && {b})"),
        4 => format!("({a} || !({b}))"),
        5 => format!("(({a}) == ({b}))"),
        _ => format!("(if {a} then {b} else {c})"),
    }
}

fn word(rng: &mut StdRng, words: &'static str) -> &'static str {
    words.split_whitespace().choose(rng).unwrap()
}
