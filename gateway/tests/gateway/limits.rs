//! Limits hold for every caller, and never lock out one that is within them.

use sandgate_registry::{Profile, Status};
use serde_json::{Value, json};

use crate::rig::{Rig, eventually};

#[tokio::test(flavor = "multi_thread")]
async fn execs_that_await_an_exit_code_hold_no_slot() {
    let rig = Rig::new("limits = { calls_per_agent = 2, pending_execs_per_agent = 5 }", "").await;
    let agent = rig.agent("one").await;
    let mut tickets = Vec::new();
    for _ in 0..7 {
        let allowed = agent.call("POST", "/v1/decide", json!({"action": "exec", "line": "ls"})).await;
        tickets.push(allowed.json()["ticket"].clone());
    }

    let mut reported = Vec::new();
    for ticket in tickets {
        reported.push(agent.call("POST", "/v1/outcome", json!({"ticket": ticket, "exit_code": 0})).await.status);
    }
    assert_eq!(reported, [404, 404, 200, 200, 200, 200, 200]);
    let first = rig.calls().await.into_iter().find(|call| call.record.action == "exec").unwrap();
    assert_eq!(first.outcome.unwrap().error.as_deref(), Some("its end was not seen"));
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_under_way_are_limited_for_each_agent_alone() {
    let rig = Rig::new("limits.calls_per_agent = 2", "").await;
    let (busy, other) = (rig.agent("busy").await, rig.agent("other").await);
    let sandbox = busy.create().await;
    rig.provider.before_answering(|_| std::future::pending());
    let checks = async {
        eventually("both are sent", async || rig.provider.sent("POST /process").len() == 2).await;
        [
            busy.call("GET", "/nowhere", Value::Null).await.status,
            other.call("GET", "/nowhere", Value::Null).await.status,
        ]
    };
    tokio::select! {
        replies = async { tokio::join!(sandbox.exec("sleep 1"), sandbox.exec("sleep 2")) } => panic!("{replies:?}"),
        statuses = checks => assert_eq!(statuses, [429, 403]),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn unreadable_calls_and_suspended_agents_count_against_the_rate() {
    let rig = Rig::new("quotas.each.calls_per_minute = 3", "").await;
    let (active, suspended) = (rig.agent("active").await, rig.agent("suspended").await);
    rig.gateway.records.registry.save_agent(&suspended.id, &Profile::default(), Some(Status::Suspended)).await.unwrap();

    for agent in [&active, &suspended] {
        let mut statuses = Vec::new();
        for _ in 0..5 {
            statuses.push(agent.call("GET", "/nowhere", Value::Null).await.status);
        }
        assert_eq!(statuses, [403, 403, 403, 429, 429]);
        assert_eq!(rig.last_call().await.record.policies, ["sandgate.quota.each"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_that_is_turned_away_cannot_flood_the_log() {
    let rig = Rig::new("", "").await;
    let stranger = rig.stranger("new");
    let replies = futures_util::future::join_all((0..200).map(|_| stranger.try_create())).await;

    assert!(replies.iter().all(|reply| reply.status == 403 && reply.text.contains("is not registered")));
    let recorded = rig.calls().await.len();
    assert!((10..50).contains(&recorded), "{recorded}");
    assert_eq!(replies.iter().filter(|reply| reply.text.contains("audit id")).count(), recorded);
}
