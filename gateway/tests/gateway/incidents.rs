//! Alerts and quarantine beside roles, fleets, shadow mode and the gateway's own upkeep.

use sandgate::upkeep;
use sandgate_policies::Severity;
use serde_json::{Value, json};

use crate::rig::{Rig, eventually, sql};
use crate::roles::{Company, path};

const MINING: &str = r#"@id("mining") @alert("critical") @quarantine
    forbid (principal, action == Action::"exec", resource) when { context.program == "xmrig" };"#;

async fn alerts(rig: &Rig) -> Vec<(String, Severity)> {
    let audit = &rig.gateway.records.audit;
    audit.flush().await.unwrap();
    let found = audit.alerts().list(None, None, 10, |_| true).await.unwrap();
    found.into_iter().map(|alert| (alert.first.rule, alert.first.severity)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lead_handles_the_alerts_and_sandboxes_of_one_team() {
    let company = Company::new("").await;
    let rig = &company.rig;
    let _jobs = upkeep::start(&rig.gateway).await.unwrap();
    let (own, other) = (rig.member("one", &["a"]).await.create().await, rig.member("two", &["b"]).await.create().await);
    for sandbox in [&own, &other] {
        sandbox.exec("nmap").await;
        eventually("it alerted", async || company.get("admin", "/v1/alerts").await.text.contains(&sandbox.id)).await;
    }
    assert_eq!(company.list("lead", "/v1/alerts?", "agent").await, ["one"]);
    assert_eq!(company.get("member", "/v1/alerts").await.status, 403);
    let ids = company.list("auditor", "/v1/alerts?", "id").await;

    let post = async |person, path: String| company.send(person, "POST", &path, json!({})).await.status;
    let acknowledge = |at: usize| format!("/v1/alerts/{}/acknowledge", ids[at]);
    assert_eq!([post("lead", acknowledge(0)).await, post("auditor", acknowledge(1)).await], [403, 403]);
    assert_eq!([post("lead", acknowledge(1)).await, post("admin", acknowledge(1)).await], [200, 409]);

    assert_eq!(company.get("lead", &format!("/v1/sandboxes/{}", other.id)).await.status, 403);
    for verb in ["quarantine", "snapshot", "restore", "release", "kill"] {
        assert_eq!(post("lead", format!("/v1/sandboxes/{}/{verb}", other.id)).await, 403, "{verb}");
        assert_eq!(post("auditor", format!("/v1/sandboxes/{}/{verb}", own.id)).await, 403, "{verb}");
    }
    for (verb, runs) in [("quarantine", false), ("release", true), ("kill", false)] {
        assert_eq!(post("lead", format!("/v1/sandboxes/{}/{verb}", own.id)).await, 200, "{verb}");
        assert_eq!([own.exec("ls").await.ran(), other.exec("ls").await.ran()], [runs, true], "{verb}");
        let records = rig.records(&format!("{verb}Sandbox")).await;
        assert!(records.iter().any(|record| record.sandbox.as_ref() == Some(&own.id)), "{verb}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_suspended_fleet_stops_a_member_that_has_its_own_entry() {
    let company = Company::new("").await;
    company.send("admin", "PUT", &path("fleet/*", ""), json!({"groups": ["a"]})).await.json();
    let sandbox = company.rig.member("fleet/moved", &["b"]).await.create().await;
    let post = async |person, name, verb| company.send(person, "POST", &path(name, verb), json!({})).await.status;

    assert_eq!([post("lead", "fleet/*", "/suspend").await, post("admin", "fleet/*", "/suspend").await], [403, 200]);
    assert!(sandbox.exec("ls").await.text.contains("suspended"));
    assert_eq!([post("admin", "fleet/moved", "/resume").await, post("admin", "fleet/*", "/resume").await], [409, 200]);
    assert!(sandbox.exec("ls").await.ran());
}

#[tokio::test(flavor = "multi_thread")]
async fn another_replica_contains_a_sandbox_and_retiring_its_owner_does_not_end_it() {
    let company = Company::new("").await;
    let (rig, agent) = (&company.rig, company.rig.agent("one").await);
    let (held, other) = (agent.create().await, agent.create().await);
    let replica = rig.replica().await;
    let _jobs = upkeep::start(&replica).await.unwrap();
    let route = format!("/v1/sandboxes/{}", held.id);
    let state = company.send("admin", "POST", &format!("{route}/quarantine"), json!({})).await.json();
    assert_eq!(["network", "processes", "files"].map(|part| &state["quarantine"][part]["state"]), ["done"; 3]);

    company.send("admin", "POST", &path("one", "/retire"), json!({})).await.json();
    eventually("the other has ended", async || replica.records.registry.live_sandbox("e2b", &other.id).is_none()).await;
    assert_eq!(rig.provider.sent("DELETE").len(), 1);
    assert_ne!(company.get("admin", &route).await.json()["ended"], Value::Bool(true));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rule_alerts_in_shadow_mode_and_quarantines_only_when_it_is_enforced() {
    for (settings, goes_on) in [("", false), ("policies.shadow = true", true)] {
        let rig = Rig::new(settings, MINING).await;
        let sandbox = rig.agent("one").await.create().await;
        assert_eq!([sandbox.exec("xmrig").await.ran(), sandbox.exec("ls").await.ran()], [goes_on; 2]);
        assert_eq!(alerts(&rig).await, [("mining".into(), Severity::Critical)]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_automatic_suspension_alerts() {
    let rig = Rig::new("auto_suspend = { refusals = 1, within = '1m' }", "").await;
    rig.agent("one").await.create().await.exec("cat ~/.ssh/id_rsa").await;
    eventually("it alerted", async || alerts(&rig).await == [("sandgate.auto-suspend".into(), Severity::High)]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_verification_alerts() {
    let company = Company::new("").await;
    company.rig.agent("one").await.create().await.exec("echo one").await;
    company.get("auditor", "/v1/audit/verification").await.json();
    assert_eq!(alerts(&company.rig).await, []);
    let edit = "UPDATE audit_records SET body = replace(body, 'echo one', 'echo two')";
    sql(&company.rig.gateway, edit).await;
    company.get("auditor", "/v1/audit/verification").await.json();
    assert_eq!(alerts(&company.rig).await, [("sandgate.verification-failed".into(), Severity::Critical)]);
}
