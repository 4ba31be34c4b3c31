//! Loading policies, and the calls that they do not enforce.

use std::time::Instant;

use sandgate::state::SETTLING;
use sandgate_policies::{Verdict, WouldBe};
use serde_json::Value;

use crate::rig::{Rig, eventually};

fn forbid(program: &str) -> String {
    format!(
        r#"@id("no-{program}") forbid (principal, action == Action::"exec", resource) when {{ context.program == "{program}" }};"#
    )
}

/// Two looks have to agree.
async fn refresh(rig: &Rig) -> anyhow::Result<()> {
    let look = || rig.gateway.policies.refresh(&rig.gateway.config, &rig.gateway.records);
    look().await?;
    look().await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_is_caught_while_it_is_saved_keeps_its_forbids_and_each_load_is_on_record() {
    let rig = Rig::new("", &(forbid("a") + &forbid("b"))).await;
    let has = |id| rig.gateway.policies.current().rule(id).is_some();
    for part in [String::new(), forbid("a"), forbid("c")] {
        let began = Instant::now();
        rig.write("policies/own.cedar", &part);
        refresh(&rig).await.unwrap();
        assert!(has("no-b") || began.elapsed() >= SETTLING, "{part}");
    }
    rig.write("policies/own.cedar", &["c", "a", "b"].map(forbid).concat());
    refresh(&rig).await.unwrap();
    assert!(has("no-c"), "a change that drops nothing does not wait");

    rig.write("policies/own.cedar", "forbid (");
    assert!(refresh(&rig).await.is_err() && refresh(&rig).await.is_err());
    rig.write("policies/own.cedar", &forbid("c"));
    eventually("a forbid that is meant to go does", async || refresh(&rig).await.is_ok() && !has("no-b")).await;

    let records = rig.records("loadPolicies").await;
    let [.., refused, last] = &records[..] else { panic!("{records:?}") };
    assert_eq!(records.iter().filter(|record| record.decision == Verdict::Deny).count(), 1);
    assert!(refused.reason.as_ref().unwrap().starts_with("own.cedar:1:"), "{refused:?}");
    assert!(last.summary.ends_with("loads the policy files, without no-a, no-b"), "{last:?}");
    assert_eq!(last.policy_version, rig.gateway.policies.current().version());
}

#[tokio::test(flavor = "multi_thread")]
async fn neither_observe_mode_nor_shadow_mode_opens_another_agents_sandbox() {
    for (settings, observed, rule) in
        [("", "['new']", "sandgate.observe-mode"), ("policies.shadow = true", "[]", "sandgate.shadow-mode")]
    {
        let files =
            [("policies/own.cedar", &*forbid("a")), ("policies/organisation.toml", &format!("observe = {observed}"))];
        let rig = Rig::with_files(settings, &files).await;
        let (newcomer, other) = (rig.member("newcomer", &["new"]).await, rig.agent("other").await);
        let (own, foreign) = (newcomer.create().await, other.create().await);

        assert!(own.exec("a").await.ran());
        let record = rig.last_call().await.record;
        let would_be = WouldBe { decision: Verdict::Deny, policies: vec!["no-a".into()] };
        assert_eq!((record.policies, record.would_be), (vec![rule.to_owned()], Some(would_be)));
        assert_eq!(foreign.exec("a").await.ran(), !settings.is_empty());

        assert!(!newcomer.connect(&foreign.id).exec("ls").await.ran());
        assert_eq!(newcomer.call("DELETE", &format!("/sandboxes/{}", foreign.id), Value::Null).await.status, 403);
        assert!(rig.provider.sent("DELETE").is_empty());
    }
}
