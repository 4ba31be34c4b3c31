//! Input to an interactive shell.

use sandgate_policies::{Command, Exec, Operation, Question, Terminal, Verdict};

use crate::{PROBE, agent, decide, policies};

fn shell(line: &str) -> Exec {
    Exec { interactive: true, ..Exec::line(line) }
}

/// The execs that `input` completes. It is fed a byte at a time, through JSON.
fn typed(mut terminal: Terminal, input: &str) -> Vec<Exec> {
    let mut all = Vec::new();
    for byte in input.bytes() {
        let (next, execs) = terminal.feed(&[byte]);
        terminal = serde_json::from_str(&serde_json::to_string(&next).unwrap()).unwrap();
        all.extend(execs);
    }
    all
}

fn refusals(terminal: Terminal, input: &str) -> String {
    let set = policies(PROBE);
    let decisions = typed(terminal, input).into_iter().map(|exec| decide(&set, Operation::Exec(exec)));
    decisions
        .filter(|decision| decision.verdict != Verdict::Allow)
        .flat_map(|decision| decision.policies)
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn only_a_shell_that_waits_for_input_is_opened() {
    let set = policies(PROBE);
    let opens = |exec| decide(&set, Operation::Exec(exec)).opens_shell;
    for line in ["bash", "/bin/sh -i -l", "cd x && exec bash", "sudo -i", "env A=1 bash -c bash", "source /dev/stdin"] {
        assert!(opens(shell(line)), "{line}");
    }
    for line in ["bash -c ls", "bash x.sh", "cat", "python", "bash <<< ls"] {
        assert!(!opens(shell(line)), "{line}");
    }
    assert!(!opens(Exec::line("bash")));
}

#[test]
fn keys_edit_lines_and_constructs_span_them() {
    for (input, lines) in [
        ("ls", &[][..]),
        ("ls\r\n\npwd\r", &["ls", "pwd"]),
        ("lx\x7fs\n", &["ls"]),
        ("no\x15ls\n", &["ls"]),
        ("if a; then\nno\x03ls\n", &["ls"]),
        ("echo é\n", &["echo é"]),
        ("for a in b\ndo c\ndone\n", &["for a in b\ndo c\ndone"]),
        ("a &&\nb\\\nc 'd\ne'\n", &["a &&\nb\\\nc 'd\ne'"]),
        ("cat <<E\nno!x\n\nE\nls\n", &["cat <<E\nno!x\n\nE", "ls"]),
        ("; echo '\nls\n", &["; echo '", "ls"]),
    ] {
        let commands: Vec<_> =
            typed(Terminal::new(&shell("bash")), input).into_iter().map(|exec| exec.command).collect();
        assert_eq!(commands, lines.iter().map(|line| Command::Line((*line).into())).collect::<Vec<_>>(), "{input:?}");
    }
}

#[test]
fn each_line_is_decided_where_the_last_left_off() {
    for (input, rules) in [
        ("cd safe\ncat key\n", "safe"),
        ("cd ..\ncd user/safe\ncat key\ncd /tmp\ncat key\n", "safe"),
        ("f=~/safe/key\ncat $f\n", "safe"),
        ("x=ls\n$x\nx=banned\n$x\n", "banned"),
        ("x=ls\nread x\n$x\n", "opaque"),
        ("x=ls\nbash\n$x y\n", "opaque"),
        ("f() { \"$@\"; }; f ls\n", "opaque"),
        ("x=ls\nsh -c '$x y'\n", "opaque"),
        ("ban\t", "opaque"),
        ("\x1b", "opaque"),
        ("echo !!\n", "opaque"),
        ("^a^b\n", "opaque"),
        ("echo 'a!b' hi! $!\n", ""),
        ("stty kill x\nls\x15", "opaque"),
        // `head` swallows the quote, so the shell runs the line after it.
        ("head -1\n'\nbanned\n", "banned"),
        ("head -1\ncat <<E\nbanned\n", "banned"),
    ] {
        assert_eq!(refusals(Terminal::new(&shell("bash")), input), rules, "{input:?}");
    }
    assert_eq!(refusals(Terminal::new(&shell("cd safe && bash")), "cat key\n"), "safe");
}

#[test]
fn the_lines_of_one_input_share_one_budget() {
    let costly: String = (0..1000).map(|n| format!("a{n}=;")).chain(["\n".into()]).collect();
    let (_, execs) = Terminal::piped(&shell("bash")).feed(costly.repeat(100).as_bytes());
    assert!(execs.len() < 50 && matches!(execs.last().unwrap().command, Command::Opaque(_)), "{}", execs.len());

    let decide = |count| {
        let question = Question::new(agent(&[]), vec![Operation::Exec(Exec::line(&costly)); count]);
        policies(PROBE).decide(&question).verdict
    };
    assert_eq!((decide(1), decide(50)), (Verdict::Allow, Verdict::Deny));
}

#[test]
fn on_a_pipe_every_byte_is_text() {
    let piped = Terminal::piped(&shell("bash"));
    assert_eq!(refusals(piped.clone(), "banned #\x15ls\n"), "banned");
    assert_eq!(refusals(piped.clone(), "echo\ta!b\n"), "");
    let (terminal, execs) = piped.feed(b"banned");
    assert!(execs.is_empty() && piped.close().is_empty());
    assert_eq!(terminal.close()[0].command, Command::Line("banned".into()));
}

#[test]
fn the_rest_of_a_line_does_not_run_without_its_refused_key() {
    let set = policies(PROBE);
    let sent = |inputs: &[&str]| {
        let (mut terminal, mut ran) = (Terminal::new(&shell("bash")), Vec::new());
        for input in inputs.iter().map(|input| input.as_bytes()) {
            let (next, execs) = terminal.feed(input);
            if execs.iter().all(|exec| decide(&set, Operation::Exec(exec.clone())).verdict == Verdict::Allow) {
                ran.extend(execs.iter().map(|exec| exec.command.text().into_owned()));
                terminal = next;
            } else {
                terminal = terminal.refused(input);
            }
        }
        ran
    };
    assert_eq!(sent(&["rm -r bui", "\t", "/old", "\n", "\n", "\x03", "ls\n"]), ["ls"]);
    assert_eq!(sent(&["\x1b", "[A", "\r", "ls\n"]), ["ls"]);
    assert_eq!(sent(&["rm -r a", "\tb\n", "\n", "\x15ls\n"]), ["ls"]);
    assert_eq!(sent(&["ls a\t\n", "ls\n", "banned\n", "pwd\n"]), ["ls", "pwd"]);
}
