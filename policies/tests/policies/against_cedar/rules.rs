//! Random rules that are valid for an action.

use rand::prelude::*;

const PRINCIPALS: &[&str] = &[
    "principal is Agent",
    r#"principal == Agent::"spiffe://test/a""#,
    r#"principal in Agent::"spiffe://test/b""#,
    r#"principal in Group::"g""#,
    r#"principal is Agent in Group::"h""#,
];
const FAILS_TO_EVALUATE: &str = "9223372036854775807 + 1 > 0";
const FOR_ANY_ACTION: &[&str] = &[
    "context.approved",
    r#"context.auth == "x509""#,
    r#"["jwt", "stand-in"].contains(context.auth)"#,
    r#"context.person like "a*""#,
    r#"context.now < datetime("2030-01-01")"#,
    r#"context.source_ip.isInRange(ip("192.0.2.0/24"))"#,
    r#"principal in Group::"g""#,
    r#"principal in [Group::"h", Group::"i"]"#,
    r#"principal == Agent::"spiffe://test/a""#,
    r#"principal.risk == "high""#,
    r#"principal.owner == "ops""#,
    r#"principal.hasTag("env")"#,
    r#"(principal.hasTag("env") && principal.getTag("env") == "prod")"#,
];

/// Two permits and two forbids, with the ids that Cedar would give them.
pub fn random(rng: &mut StdRng, action: &str) -> String {
    let rules = ["permit", "permit", "forbid", "forbid"].into_iter().enumerate().map(|(id, effect)| {
        let principal = if rng.random() { "principal" } else { PRINCIPALS.choose(rng).unwrap() };
        let resource = if rng.random() { "resource" } else { resource_scopes(action).choose(rng).unwrap() };
        let other = if action == "snapshot" { "inspect" } else { "snapshot" };
        // A rule that also covers other actions can test only what they all have.
        let (actions, own_tests) = match rng.random_range(0..10) {
            0 => (String::new(), Vec::new()),
            1 => (format!(r#"in [Action::"{other}", Action::"{action}"]"#), Vec::new()),
            2 => (format!(r#"== Action::"{other}""#), Vec::new()),
            3 | 4 => (format!(r#"in [Action::"{action}"]"#), own_tests(action)),
            _ => (format!(r#"== Action::"{action}""#), own_tests(action)),
        };
        let resource = if actions.starts_with("==") && own_tests.is_empty() { "resource" } else { resource };
        let clause = ["when", "when", "unless"].choose(rng).unwrap();
        let condition = condition(rng, &own_tests, 2);
        format!(
            "@id(\"policy{id}\") {effect} ({principal}, action {actions}, {resource}) {clause} {{ {condition} }};\n"
        )
    });
    rules.collect()
}

fn condition(rng: &mut StdRng, own_tests: &[&'static str], depth: u32) -> String {
    let choice = if depth == 0 { 0 } else { rng.random_range(0..6) };
    if choice < 2 {
        let tests = match rng.random_range(0..16) {
            0 => &[FAILS_TO_EVALUATE][..],
            1..=10 if !own_tests.is_empty() => own_tests,
            _ => FOR_ANY_ACTION,
        };
        return tests.choose(rng).unwrap().to_string();
    }
    let [a, b, c] = [(); 3].map(|()| condition(rng, own_tests, depth - 1));
    match choice {
        2 | 3 => format!("({a} && {b})"),
        4 => format!("({a} || !({b}))"),
        _ => format!("(if {a} then {b} else {c})"),
    }
}

fn resource_scopes(action: &str) -> &'static [&'static str] {
    match action {
        "createSandbox" => &["resource is Template", r#"resource == Template::"base""#],
        "manageProvider" => &["resource is Provider", r#"resource == Provider::"e2b""#],
        "connect" => &[
            "resource is Host",
            r#"resource == Host::"ok.test""#,
            r#"resource in Domain::"wild.test""#,
            r#"resource in Allowlist::"ok""#,
            r#"resource is Host in Domain::"test""#,
        ],
        _ => &["resource is Sandbox", r#"resource == Sandbox::"one""#, r#"resource in Sandbox::"two""#],
    }
}

fn own_tests(action: &str) -> Vec<&'static str> {
    [resource_tests(action), context_tests(action)].concat()
}

fn resource_tests(action: &str) -> &'static [&'static str] {
    match action {
        "createSandbox" => &[
            r#"resource.name like "ba*""#,
            r#"resource.provider == "e2b""#,
            "resource has owner",
            "(resource has owner && resource.owner == principal)",
        ],
        "manageProvider" => &[r#"resource.provider == "e2b""#, r#"resource.account == "main""#],
        "connect" => &[
            r#"resource in Allowlist::"ok""#,
            r#"resource in Domain::"wild.test""#,
            r#"resource in [Domain::"tls.test", Domain::"b.wild.test"]"#,
            r#"resource == Host::"192.0.2.7""#,
        ],
        _ => &[
            "resource.owner == principal",
            r#"resource.owner in Group::"g""#,
            r#"resource.owner.hasTag("env")"#,
            r#"resource.template == "base""#,
            r#"resource.provider == "e2b""#,
            r#"resource.account == "main""#,
            r#"resource.marks.contains("tainted")"#,
            r#"(resource.hasTag("env") && resource.getTag("env") == "prod")"#,
        ],
    }
}

fn context_tests(action: &str) -> &'static [&'static str] {
    match action {
        "createSandbox" => &[
            "context.ttl_seconds > 60",
            "context.cpus == 0",
            "context.memory_mib <= 100",
            r#"context.gpu != """#,
            r#"context.region like "e*""#,
            r#"context.env_names.contains("A")"#,
            "context.wants_internet",
        ],
        "exec" => &[
            r#"["a", "d", "e", "f", "g", "h", "i", "j", "k"].contains(context.program)"#,
            r#"context.program == "a""#,
            r#""b" != context.program"#,
            r#"["a", "c"].contains(context.program)"#,
            r#"context.command like "*-x*""#,
            r#"context.line like "a *y""#,
            r#"context.flags.contains("-x")"#,
            r#"context.flags.containsAny(["-x", "-y"])"#,
            r#"context.flags.containsAll(["-x", "-y"])"#,
            r#"["-x"].containsAll(context.flags)"#,
            "context.flags.contains(context.program)",
            "context has program",
            "context.interactive == false",
            r#"(context.guarded && context.stage == "command")"#,
            r#"context.user == "root""#,
            r#"context.cwd like "/srv*""#,
        ],
        "runCode" => &[r#"context.language == "python""#, r#"context.code like "*import*""#],
        "sendInput" => &["context.bytes > 60", "context.bytes == 1"],
        "readFile" | "writeFile" | "deleteFile" | "listFiles" => &[
            r#"context.path like "*.key""#,
            r#"context.path like "/etc*""#,
            "context.bytes > 60",
            "context.computed",
            r#"(context.guarded && context.stage == "call" && context.program == "")"#,
        ],
        "connect" => &[
            "context.port == 443",
            "[80, 8080].contains(context.port)",
            r#"context.scheme == "https""#,
            r#"context.method == "GET""#,
            r#"context.path like "/a*""#,
            r#"context.query like "*=1""#,
            r#"context.programs.contains("pip")"#,
            r#"context.stage == "proxy""#,
            "context.sandbox.owner == principal",
            r#"context.sandbox.hasTag("env")"#,
        ],
        "exposePort" => &["context.port == 443", "context.port < 1024"],
        "manageSandbox" => &[r#"context.verb == "pause""#],
        "manageProvider" => &[r#"context.route like "GET *""#],
        _ => &[],
    }
}
