//! Hostile lines end in a decision, on the stack of an ordinary thread.

use sandgate_policies::Verdict;

use crate::{PROBE, policies, run};

fn nest(open: &str, close: &str, depth: usize) -> String {
    format!("{}banned{}", open.repeat(depth), close.repeat(depth))
}

#[test]
fn a_line_past_a_limit_is_refused_whatever_the_rules() {
    let set = policies(r#"@id("all") permit (principal, action, resource);"#);
    let calls: String = (0..200).map(|n| format!("f{n}() {{ f{}; }}; ", n + 1)).chain(["f0".into()]).collect();
    let many: String = (0..20_000).map(|n| format!("a{n}=1; ")).collect();
    for (line, cause) in
        [("a".repeat(3 << 20), "over 2 MiB"), ("ls\0".into(), "NUL"), (many, "too much"), (calls, "simpler commands")]
    {
        let reason = run(&set, &line).reason.unwrap();
        assert!(reason.contains(cause), "{reason}");
    }
}

#[test]
fn nesting_is_read_until_it_is_refused() {
    let set = policies(PROBE);
    for (open, close) in [
        ("$(", ")"),
        ("( ", " )"),
        ("{ ", "; }"),
        ("echo \"$(", ")\""),
        ("a <(", ")"),
        ("if a; then ", "; fi"),
        ("while a; do ", "; done"),
        ("for a in $b; do ", "; done"),
        ("case a in a) ", "\nesac"),
        ("f() { ", "; }"),
        ("echo ${a:-$(", ")}"),
        ("echo $(($(", ")))"),
        ("a=($(", "))"),
        ("sudo ", ""),
        ("eval ", ""),
        ("xargs ", ""),
        ("a && { ", "; } > x | b"),
    ] {
        assert!(run(&set, &nest(open, close, 3)).policies.contains(&"banned".into()), "{open}");
        for depth in [15, 31, 60, 99, 5000] {
            assert_eq!(run(&set, &nest(open, close, depth)).verdict, Verdict::Deny, "{open} {depth}");
            assert_eq!(run(&set, &nest(open, "", depth)).verdict, Verdict::Deny, "{open} {depth}");
        }
        assert!(run(&set, &nest(open, close, 5000)).reason.unwrap().contains("simpler commands"), "{open}");
    }
    // The parser's own depth, on top of the reader's.
    let line = format!("{}bash -c '{}'", "sudo ".repeat(90), nest("if a; then ", "; fi", 31));
    assert_eq!(run(&set, &line).verdict, Verdict::Deny);
}

#[test]
fn long_lines_are_read_to_their_end() {
    let set = policies(PROBE);
    let document = format!("cat > x <<E\n{}E\n", "def f(a): return [(a, '\"\n".repeat(45_000));
    assert!(document.len() > 1 << 20);
    for start in [document, "a && ".repeat(5000), "a | ".repeat(5000), format!("echo {};", "x ".repeat(20_000))] {
        assert_eq!(run(&set, &format!("{start}banned")).policies, ["banned"]);
    }
}
