//! A large build, as the admin API shows it.

use axum::body::{Body, to_bytes};
use sandgate::admin::{Administrator, in_process};
use sandgate_audit::{Activity, DecisionRecord, Guarded};
use sandgate_guard_protocol::Event;
use sandgate_policies::Verdict;
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::rig::Rig;

async fn get(rig: &Rig, path: &str) -> String {
    let mut request = http::Request::get(path).body(Body::empty()).unwrap();
    request.extensions_mut().insert(Administrator { name: "ada".into(), groups: Vec::new() });
    let reply = in_process(rig.gateway.config.clone(), rig.gateway.records.clone()).oneshot(request).await.unwrap();
    assert_eq!(reply.status(), 200, "{path}");
    String::from_utf8(to_bytes(reply.into_body(), usize::MAX).await.unwrap().into()).unwrap()
}

#[tokio::test]
async fn ten_thousand_processes_bury_neither_the_log_nor_the_timeline() {
    let rig = Rig::new("", "").await;
    let exec = DecisionRecord {
        sandbox: Some("s".into()),
        decision: Verdict::Allow,
        guard: Some(Guarded::Enforce),
        ..DecisionRecord::new("spiffe://corp.test/a", "e2b", "exec", "make".into())
    };
    let started = |id: u64| Event::Started {
        id,
        parent: (id > 1).then_some(1),
        pid: 7,
        path: "/bin/cc".into(),
        arguments: vec![format!("<b>{id}")],
    };
    let batches = (0..10).map(|batch| {
        let activity = Activity { events: (1..=1_000).map(|id| started(batch * 1_000 + id)).collect(), dropped: 0 };
        let record = DecisionRecord::activity(&exec.agent, &exec.provider, activity);
        DecisionRecord { parent: Some(exec.id), sandbox: exec.sandbox.clone(), ..record }
    });
    for record in std::iter::once(exec.clone()).chain(batches) {
        rig.gateway.records.audit.decision(record).unwrap().committed().await.unwrap();
    }
    let json = async |path: &str| serde_json::from_str::<Value>(&get(&rig, path).await).unwrap();
    let length = |list: &Value| list.as_array().unwrap().len();

    let calls = json("/v1/audit/calls?sandbox=s").await;
    assert_eq!((length(&calls["items"]), &calls["items"][0]["guard"]), (1, &json!("enforce")));
    assert_eq!(length(&json(&format!("/v1/audit/calls?parent={}", exec.id)).await["items"]), 10);
    assert_eq!(get(&rig, "/v1/audit/exports/jsonl?sandbox=s").await.lines().count(), 11);
    assert_eq!(json("/v1/audit/reports/activity").await["tables"][0]["rows"][0][1], 1);

    let page = json(&format!("/v1/audit/calls/{}/processes?after=9998&limit=1", exec.id)).await;
    assert_eq!(page["items"], json!([{"kind": "started", "depth": 1, "text": "/bin/cc <b>9999", "pid": 7}]));
    assert_eq!((&page["total"], &page["next"]), (&json!(10_000), &json!("9999")));

    assert_eq!(length(&json("/v1/audit/reports/timeline?sandbox=s").await["tables"][0]["rows"]), 2);
    let html = get(&rig, "/v1/audit/reports/timeline.html?sandbox=s").await;
    assert!(html.contains("<summary>10000 programs started</summary>") && html.contains("and 9950 more"), "{html}");
    assert!(html.len() < 10_000 && !html.contains("<b>"));
}
