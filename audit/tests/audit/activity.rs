//! What the guard reports: kept apart from calls, found by its exec, and put back together.

use sandgate_audit::{Activity, DecisionRecord, Filter, State, count, query, trees};
use sandgate_guard_protocol::{Event, Program, Request};
use sandgate_policies::{Operation, Question};
use sandgate_store::testing::on_both;

use crate::{record, verify, write};

fn started(id: u64, parent: Option<u64>, command: &[&str]) -> Event {
    let arguments = command[1..].iter().map(ToString::to_string).collect();
    Event::Started { id, parent, pid: 100 + id as i32, path: command[0].into(), arguments }
}

fn batch(exec: &DecisionRecord, events: Vec<Event>) -> DecisionRecord {
    let record = DecisionRecord::activity(&exec.agent, &exec.provider, Activity { events, dropped: 0 });
    DecisionRecord { parent: Some(exec.id), sandbox: exec.sandbox.clone(), ..record }
}

#[tokio::test]
async fn activity_is_found_by_its_exec_and_is_not_a_call() {
    on_both(async |store| {
        let (exec, other) = (record("make"), record("ls"));
        let program = Program {
            paths: vec!["/usr/bin/mysql".into()],
            arguments: vec!["--password".into(), "hunter2".into()],
            ..Program::default()
        };
        let asked = Operation::Runtime(Request::Exec { program, cwd: "/".into(), user: "user".into() });
        let (summary, question) = (asked.summary(), Some(Question::new(Default::default(), vec![asked])));
        let asked = DecisionRecord { parent: Some(exec.id), question, ..record(&summary) };
        let first = vec![
            started(1, None, &["/bin/make"]),
            started(2, Some(1), &["/bin/sh", "-c", "cc a.c"]),
            started(3, Some(1), &["/bin/mysql", "--password", "hunter2"]),
        ];
        let second = vec![
            started(4, Some(2), &["/bin/cc", "a.c"]),
            Event::Closed { by: Some(4), what: "mount".into() },
            Event::Written { by: Some(4), path: "/a.o\n7  forged".into() },
            Event::Deleted { by: None, path: "/a.s".into() },
            started(5, Some(5), &["/bin/own-parent"]),
        ];
        let batches = [batch(&exec, first), batch(&exec, second), batch(&other, vec![started(1, None, &["/bin/ls"])])];
        write(&store, [exec.clone(), other, asked].into_iter().chain(batches)).await;

        let found = async |filter| query(&store, &filter, 100).await.unwrap();
        assert_eq!(found(Filter::default()).await.len(), 3);
        assert_eq!(found(Filter { with_activity: true, ..Filter::default() }).await.len(), 6);
        assert_eq!(found(Filter { action: Some("activity".into()), ..Filter::default() }).await.len(), 3);
        let counts =
            count(&store, &Filter::default(), sandgate_audit::Steps { seconds: 60, utc_offset: 0 }).await.unwrap();
        assert_eq!(counts.iter().map(|count| count.calls).sum::<u64>(), 3);

        let of_exec = Filter { parent: Some(exec.id), oldest_first: true, ..Filter::default() };
        let children = found(of_exec.clone()).await;
        assert_eq!(children.iter().map(|call| call.state).collect::<Vec<_>>(), [State::Ended; 3]);
        assert_eq!(children[0].record.summary, "/usr/bin/mysql --password REDACTED");
        assert!(!format!("{children:?}").contains("hunter2"));

        let tree = trees(&store, of_exec).await.unwrap().remove(&exec.id).unwrap();
        assert_eq!(tree.summary, "5 programs started, 1 file written, 1 deleted, 1 closed call refused");
        let lines: Vec<_> = tree.processes.iter().chain(&tree.files).map(ToString::to_string).collect();
        let expected = [
            "101  /bin/make",
            "  102  /bin/sh -c \"cc a.c\"",
            "    104  /bin/cc a.c",
            "      closed  mount",
            "  103  /bin/mysql --password REDACTED",
            "105  /bin/own-parent",
            "written  /a.o\\n7  forged  (by /bin/cc)",
            "deleted  /a.s",
        ];
        assert_eq!(lines, expected);
        assert!(verify(&store).await.breaks.is_empty());
    })
    .await;
}
