//! The kill switch, beside routine work and across replicas.

use std::sync::Arc;
use std::time::Instant;

use sandgate::upkeep;
use sandgate_policies::Sandbox;
use sandgate_registry::{SandboxDetails, SandboxRecord};

use crate::rig::{Rig, eventually, sql};

async fn request_kill(rig: &Rig, id: &str) {
    let registry = &rig.gateway.records.registry;
    let kill = |record: &mut SandboxRecord| {
        record.details.kill_requested = true;
        Ok::<_, sandgate_registry::Error>(())
    };
    registry.edit_sandbox(&registry.live_sandbox("e2b", id).unwrap(), kill).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kill_does_not_wait_for_two_thousand_checks_that_never_end() {
    let rig = Rig::new("", "").await;
    let agent = rig.agent("one").await;
    let registry = &rig.gateway.records.registry;
    let sandbox = Arc::new(Sandbox { id: "old".into(), owner: agent.id.clone(), ..Sandbox::default() });
    let never_checked = SandboxDetails { sandbox, allowed_hosts: Some(Vec::new()), ..SandboxDetails::default() };
    registry.add_sandbox("e2b", &never_checked, &[], None).await.unwrap();
    let copies = r#"
        WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 1999)
        INSERT INTO sandboxes (provider, id, owner, ended, details, sealed, revision, changed_at)
        SELECT provider, id || n, owner, ended, json_set(details, '$.id', id || n), sealed, revision, changed_at
        FROM sandboxes, numbers"#;
    sql(&rig.gateway, copies).await;
    registry.catch_up().await.unwrap();
    assert_eq!(registry.live_sandboxes().len(), 2_000);
    let target = agent.create().await;
    rig.provider.before_answering(|sent| {
        let is_check = sent.route.starts_with("GET");
        async move {
            if is_check {
                std::future::pending::<()>().await;
            }
        }
    });
    let _jobs = upkeep::start(&rig.gateway).await.unwrap();
    eventually("checks have begun", async || !rig.provider.sent("GET /sandboxes/old").is_empty()).await;

    let asked = Instant::now();
    request_kill(&rig, &target.id).await;
    eventually("it has ended", async || registry.live_sandbox("e2b", &target.id).is_none()).await;
    println!("the kill took {:?}", asked.elapsed());
    assert_eq!(rig.provider.sent("DELETE").len(), 1);
    assert_eq!(registry.live_sandboxes().len(), 2_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_replica_does_each_kill() {
    let rig = Rig::new("", "").await;
    let target = rig.agent("one").await.create().await;
    request_kill(&rig, &target.id).await;
    let replica = rig.replica().await;
    // Long enough for both replicas to have looked several times.
    rig.provider.before_answering(|_| tokio::time::sleep(std::time::Duration::from_secs(1)));
    let _jobs = (upkeep::start(&rig.gateway).await.unwrap(), upkeep::start(&replica).await.unwrap());

    for gateway in [&rig.gateway, &replica] {
        eventually("it has ended", async || gateway.records.registry.live_sandboxes().is_empty()).await;
    }
    assert_eq!(rig.provider.sent("DELETE").len(), 1);
}
