//! A drafted policy allows what it was drafted from, and little else.

use sandgate_policies::workbench::Draft;
use sandgate_policies::{Access, Connect, CreateSandbox, Exec, Operation, Question, Verdict};

use crate::{agent, decide, load, run};

#[test]
fn a_draft_allows_the_history_and_no_more() {
    let lines = [
        "git status && ./run.sh > /tmp/out/log",
        "cat 'src/a \"*\\ é\u{301}/x' src/b ~/.bashrc",
        "curl https://ok.test/a localhost:8000 \"$url\"",
        "python -c 'print(1)'",
        "x=1",
    ];
    let many = (0..100).map(|n| format!("touch /srv/{n}/x"));
    let mut history: Vec<_> =
        lines.map(String::from).into_iter().chain(many).map(|line| Operation::Exec(Exec::line(line))).collect();
    history.extend([
        Operation::CreateSandbox(CreateSandbox { template: "base".into(), ..CreateSandbox::default() }),
        Operation::File { access: Access::Delete, path: "a.txt".into(), user: None, base: None, bytes: None },
        Operation::Connect(Connect { host: "2001:db8::1".into(), port: 22, ..Connect::default() }),
        Operation::ManageSandbox { verb: "pause".into() },
        Operation::ExposePort { port: 80 },
        Operation::DeleteSandbox,
    ]);
    let mut draft = Draft::new(&agent(&[]).id).unwrap();
    draft.allow(&Question::new(agent(&[]), history.clone()));
    let set = load(&[("a.cedar", &draft.policy()), ("allowlists.toml", &draft.allowlists().unwrap())]).unwrap();

    for operation in history {
        assert_eq!(decide(&set, operation).reason, None);
    }
    for line in
        ["git push", "rm src/b", "./cat src/b", "cat ~/.profile", "curl http://ok.test", "curl https://no.test", "$x"]
    {
        assert_eq!(run(&set, line).verdict, Verdict::Deny, "{line}");
    }
    let loopback = Connect { host: "localhost".into(), port: 8000, ..Connect::default() };
    for operation in [Operation::Connect(loopback), Operation::Snapshot, Operation::ExposePort { port: 81 }] {
        assert_eq!(decide(&set, operation).verdict, Verdict::Deny);
    }
}
