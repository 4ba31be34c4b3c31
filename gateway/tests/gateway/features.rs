//! Approvals, marks, quotas and shell input, alone and with each other.

use sandgate::state::Vault;
use sandgate_policies::Verdict;
use sandgate_registry::{Approval, ApprovalStatus};
use serde_json::{Value, json};

use crate::rig::{Agent, Rig, eventually, sql};

const RULES: &str = r#"
@id("ask-deploy") @approval("ops")
forbid (principal, action == Action::"exec", resource) when { context.program == "deploy" };

@id("mark-data") @mark("saw-data") @mode("mark")
permit (principal, action == Action::"exec", resource) when { context.program == "load-data" };

@id("no-upload-after-data")
forbid (principal, action == Action::"exec", resource)
when { context.program == "upload" && resource.marks.contains("saw-data") };
"#;

async fn approve(rig: &Rig, agent: &Agent) {
    let registry = &rig.gateway.records.registry;
    let pending = registry.open_approvals(&agent.id).await.unwrap().remove(0);
    let mut approved = Approval { status: ApprovalStatus::Approved, ..pending.clone() };
    approved.answer.answered_by = vec!["an operator".into()];
    assert!(registry.replace_approval(&pending, &approved).await.unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_approval_lets_one_call_through_with_all_that_it_marks() {
    let rig = Rig::new("approvals.hold = '0s'", RULES).await;
    let agent = rig.agent("one").await;
    let sandbox = agent.create().await;
    assert!(sandbox.exec("upload").await.ran());
    assert!(sandbox.exec("load-data; deploy").await.text.contains("is waiting"));
    assert!(sandbox.exec("upload").await.ran(), "a call that did not run marks nothing");

    approve(&rig, &agent).await;
    assert!(sandbox.exec("load-data; deploy").await.ran());
    assert_eq!(rig.last_call().await.record.approval.unwrap().approver.as_deref(), Some("an operator"));
    assert!(sandbox.exec("upload").await.text.contains("no-upload-after-data"));
    assert!(!sandbox.exec("load-data; deploy").await.ran());
    assert_eq!(rig.last_call().await.record.decision, Verdict::Ask);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quota_refuses_a_create_until_a_sandbox_has_ended() {
    let rig = Rig::new("quotas.each.live_sandboxes = 1", "").await;
    let agent = rig.agent("one").await;
    let first = agent.create().await;
    assert_eq!(agent.try_create().await.status, 429);
    assert_eq!(rig.last_call().await.record.policies, ["sandgate.quota.each"]);
    assert_eq!(rig.provider.sent("POST /v2/sandboxes").len(), 1);

    agent.call("DELETE", &format!("/sandboxes/{}", first.id), Value::Null).await;
    assert_eq!(agent.try_create().await.status, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shell_is_unlocked_once_the_store_is_back() {
    let rig = Rig::new("", "").await;
    let sandbox = rig.agent("one").await.create().await;
    sandbox.open_terminal().await;
    let gateway = rig.gateway.clone();
    rig.provider.before_answering(move |_| {
        let gateway = gateway.clone();
        let outage = "CREATE TRIGGER away BEFORE UPDATE ON sandboxes BEGIN SELECT RAISE(FAIL, 'away'); END";
        async move { sql(&gateway, outage).await }
    });
    assert_eq!(sandbox.type_in("cat ~/.ss").await.status, 200);
    rig.provider.before_answering(|_| async {});
    // Long enough for the first tries to fail.
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    sql(&rig.gateway, "DROP TRIGGER away").await;

    assert_eq!(sandbox.type_in("h/id_rsa\n").await.status, 403);
    assert_eq!(rig.last_call().await.record.summary, "cat ~/.ssh/id_rsa");
}

#[tokio::test(flavor = "multi_thread")]
async fn nobody_waits_for_the_lock_of_a_replica_that_died() {
    let rig = Rig::new("", "").await;
    let sandbox = rig.agent("one").await.create().await;
    let record = rig.gateway.records.registry.live_sandbox("e2b", &sandbox.id).unwrap();
    let abandon = |_: &mut _, vault: &mut Vault| {
        let left = json!({"secrets": vault.secrets, "processes": [["7", "busy"]], "busy_since": {"7": "2020-01-01T00:00:00Z"}});
        *vault = serde_json::from_value(left).unwrap();
    };
    rig.gateway.vaults.edit(&record, abandon).await.unwrap();

    // A wait would be for the lock's whole life of five seconds.
    let reply = tokio::time::timeout(std::time::Duration::from_secs(4), sandbox.type_in("ls\n")).await.unwrap();
    assert!(reply.text.contains("whose state is not known"), "{reply:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_that_keeps_being_refused_is_suspended() {
    let rig = Rig::new("auto_suspend = { refusals = 2, within = '1m' }", "").await;
    let sandbox = rig.agent("one").await.create().await;
    for _ in 0..2 {
        sandbox.exec("cat ~/.ssh/id_rsa").await;
    }
    eventually("it is suspended", async || sandbox.exec("ls").await.text.contains("is suspended")).await;
}
