//! Alerts, as two replicas share them.

use chrono::Utc;
use sandgate_audit::{Acknowledgement, AlertStatus, DecisionRecord};
use sandgate_policies::Severity;
use sandgate_store::testing::on_both;

use crate::{record, run, write};

fn alerting(agent: &str) -> DecisionRecord {
    let alerts = [("watch".into(), Severity::High)].into();
    DecisionRecord { agent: agent.into(), alerts, ..record("mysql -phunter22") }
}

#[tokio::test]
async fn a_loop_on_two_replicas_makes_one_alert_until_it_is_acknowledged_or_quiet() {
    on_both(async |store| {
        let looping = || (0..50).map(|_| alerting("a"));
        let (one, two) = tokio::join!(write(&store, looping()), write(&store, looping().chain([alerting("b")])));
        tokio::try_join!(one.flush(), two.flush()).unwrap();
        let open = async || {
            let mut found = one.alerts().list(Some(AlertStatus::Open), None, 10, |_| true).await.unwrap();
            found.sort_by_key(|alert| (alert.first.agent.clone(), -alert.count));
            found
        };
        let counts = async || open().await.iter().map(|alert| alert.count).collect::<Vec<_>>();
        assert_eq!(counts().await, [100, 1]);
        assert_eq!(open().await[0].first.summary, "mysql -pREDACTED");

        let taken = tokio::try_join!(one.alerts().take_unsent(), two.alerts().take_unsent()).unwrap();
        assert_eq!(taken.0.len() + taken.1.len(), 2);

        let id = open().await[0].id.parse().unwrap();
        let note = Acknowledgement { by: "admin".into(), time: Utc::now(), comment: None };
        assert!(two.alerts().acknowledge(id, &note).await.unwrap().is_some());
        assert!(one.alerts().acknowledge(id, &note).await.unwrap().is_none());
        write(&store, [alerting("a"), alerting("b")]).await.flush().await.unwrap();
        assert_eq!(counts().await, [1, 2]);

        run(&store, "UPDATE alerts SET last_seen = last_seen - 3700000000").await;
        write(&store, [alerting("b")]).await.flush().await.unwrap();
        assert_eq!(counts().await, [1, 2, 1]);
    })
    .await;
}
