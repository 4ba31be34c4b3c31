//! What each step lets through, and in which order.

use std::sync::Arc;

use parking_lot::Mutex;
use sandgate_audit::{Filter, query};
use sandgate_policies::Verdict;
use serde_json::{Value, json};

use crate::provider::DAYTONA_SANDBOX;
use crate::rig::{PROVIDER_KEY, Rig, sql};

#[tokio::test(flavor = "multi_thread")]
async fn a_call_is_in_the_store_before_the_provider_sees_it() {
    let rig = Rig::new("", "").await;
    let sandbox = rig.agent("one").await.create().await;
    let stored_by_then = Arc::new(Mutex::new(Vec::new()));
    let (store, stored) = (rig.gateway.records.store.clone(), stored_by_then.clone());
    rig.provider.before_answering(move |_| {
        let (store, stored) = (store.clone(), stored.clone());
        async move {
            let newest = query(&store, &Filter::default(), 1).await.unwrap().remove(0);
            stored.lock().push(newest.record.summary);
        }
    });

    assert!(sandbox.exec("make test").await.ran());
    assert_eq!(*stored_by_then.lock(), ["make test"]);
    assert!(String::from_utf8_lossy(&rig.provider.sent("POST /process")[0].body).contains("make test"));
    let call = rig.last_call().await;
    assert_eq!((call.record.decision, call.outcome.unwrap().exit_code), (Verdict::Allow, Some(3)));
}

#[tokio::test(flavor = "multi_thread")]
async fn each_side_sees_only_its_own_credentials() {
    let rig = Rig::new("", "").await;
    let agent = rig.agent("one").await;
    assert!(!agent.try_create().await.text.contains("envd-secret"));
    agent.create().await.exec("true").await;

    assert_eq!(rig.provider.sent("POST /v2/sandboxes")[0].headers["x-api-key"], PROVIDER_KEY);
    assert_eq!(rig.provider.sent("POST /process")[0].headers["x-access-token"], "envd-secret");
    assert!(!format!("{:?}", rig.provider.sent("")).contains(&agent.token));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_denied_call_is_recorded_and_never_sent() {
    let rig = Rig::new("", "").await;
    let reply = rig.agent("one").await.create().await.exec("cat ~/.ssh/id_rsa").await;

    let record = rig.last_call().await.record;
    assert_eq!((record.decision, record.policies.len()), (Verdict::Deny, 1));
    assert!(reply.text.contains(&record.policies[0]) && reply.text.contains(&record.id.to_string()), "{reply:?}");
    assert!(rig.provider.sent("POST /process").is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_caller_is_stopped_at_the_first_step_that_it_fails() {
    let rig = Rig::new("", "").await;
    let (owner, other) = (rig.agent("owner").await, rig.agent("other").await);
    let mut forger = other.clone();
    forger.token.push('x');
    let sandbox = format!("/sandboxes/{}", owner.create().await.id);

    let mut seen = Vec::new();
    for (agent, path) in
        [(&forger, &*sandbox), (&rig.stranger("new"), &sandbox), (&other, "/nowhere"), (&other, &sandbox)]
    {
        let status = agent.call("DELETE", path, Value::Null).await.status;
        let calls = rig.calls().await;
        seen.push((status, calls.len() - 1, calls.last().unwrap().record.action.clone()));
    }
    let expected = [(401, 0, "createSandbox"), (403, 1, "unknown"), (403, 2, "unknown"), (403, 3, "deleteSandbox")];
    assert_eq!(seen, expected.map(|(status, records, action)| (status, records, action.to_owned())));
    assert!(rig.provider.sent("DELETE").is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_sent_while_it_cannot_be_recorded() {
    let rig = Rig::new("", "").await;
    let agent = rig.agent("one").await;
    sql(&rig.gateway, "CREATE TRIGGER full BEFORE INSERT ON audit_records BEGIN SELECT RAISE(FAIL, 'full'); END").await;

    assert_eq!(agent.try_create().await.status, 503);
    assert!(rig.provider.sent("").is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_that_hangs_up_leaves_an_outcome() {
    let rig = Rig::new("", "").await;
    let sandbox = rig.agent("one").await.create().await;
    rig.provider.before_answering(|_| std::future::pending());
    tokio::select! {
        reply = sandbox.exec("sleep 100") => panic!("{reply:?}"),
        () = crate::rig::eventually("it is sent", async || !rig.provider.sent("POST /process").is_empty()) => {}
    }
    assert_eq!(rig.last_call().await.outcome.unwrap().error.as_deref(), Some("the agent disconnected"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_exec_needs_nothing_of_the_store_but_its_record() {
    let rig = Rig::new("", "").await;
    let agent = rig.agent("one").await;
    let at_e2b = agent.create().await;
    agent.call("POST", "/daytona/v0/sandbox", json!({})).await.json();
    let hide =
        ["agents", "sandboxes", "notes", "usage"].map(|table| format!("ALTER TABLE {table} RENAME TO away_{table};"));
    sql(&rig.gateway, &hide.concat()).await;

    assert!(at_e2b.exec("ls").await.ran());
    let at_daytona = format!("/daytona/v0/toolbox/{DAYTONA_SANDBOX}/process/execute");
    assert_eq!(agent.call("POST", &at_daytona, json!({"command": "ls"})).await.json()["exitCode"], 0);
}
