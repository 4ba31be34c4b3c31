//! What has ended does not pile up.

use std::time::Duration;

use chrono::{DateTime, Utc};
use sandgate_registry::{Bucket, Lease, NameClaim, Registry, Status};
use sandgate_store::testing::on_both;
use sandgate_store::{Store, on_pool};

use crate::{ID, owned_by, sandbox};

async fn count(store: &Store, table: &str) -> i64 {
    let statement = sqlx::AssertSqlSafe(format!("SELECT count(*) FROM {table}"));
    on_pool!(store, |pool| sqlx::query_scalar(statement).fetch_one(pool).await.unwrap())
}

#[tokio::test]
async fn ended_leases_become_totals_that_a_budget_counts_the_same() {
    on_both(async |store| {
        let registry = Registry::load(store.clone()).await.unwrap();
        let at = |time: &str| format!("2020-{time}:00:00Z").parse::<DateTime<Utc>>().unwrap();
        let lease = |id: String, from, to| Lease {
            id,
            provider: "e2b".into(),
            hourly: 0.5,
            started: at(from).timestamp_micros(),
            ends: at(to).timestamp_micros(),
            ..Lease::default()
        };
        let bucket =
            |day, month| [Bucket { name: "all".into(), usd_per_day: day, usd_per_month: month, ..Bucket::default() }];
        for (place, (from, to)) in
            [("01-31T20", "02-01T02"), ("02-01T23", "02-02T03")].repeat(20).into_iter().enumerate()
        {
            let lease = lease(place.to_string(), from, to);
            registry.reserve(&bucket(None, Some(1e6)), std::slice::from_ref(&lease), at(from)).await.unwrap().unwrap();
            registry.close_lease(&lease).await.unwrap();
        }
        let spent = async |day, month| {
            let asked = [lease("new".into(), "02-02T10", "02-02T12")];
            registry.reserve(&bucket(day, month), &asked, at("02-02T10")).await.unwrap().unwrap_err().detail
        };
        let before = [spent(Some(2.0), None).await, spent(None, Some(2.0)).await];
        assert!(before[0].contains("$30.00 is spent") && before[1].contains("$60.00 is spent"), "{before:?}");

        let now = at("02-02T10").timestamp_micros();
        assert!(registry.total_ended_leases(now).await.unwrap() && !registry.total_ended_leases(now).await.unwrap());
        assert_eq!([spent(Some(2.0), None).await, spent(None, Some(2.0)).await], before);
        registry.forget_totals(now).await.unwrap();
        assert_eq!(count(&store, "usage").await, 3);
        registry.forget_totals(at("03-20T00").timestamp_micros()).await.unwrap();
        assert_eq!(count(&store, "usage").await, 0);
    })
    .await;
}

#[tokio::test]
async fn an_ended_sandbox_is_forgotten_with_its_names_unless_a_snapshot_was_made_of_it() {
    on_both(async |store| {
        let registry = Registry::load(store.clone()).await.unwrap();
        for (id, ends, note) in [("old", true, "name:a"), ("saved", true, "snapshot:b"), ("live", false, "name:c")] {
            let mut details = sandbox(ID);
            std::sync::Arc::make_mut(&mut details.sandbox).id = id.into();
            let mut record = (*registry.add_sandbox("e2b", &details, b"", None).await.unwrap()).clone();
            record.ended = ends;
            registry.replace_sandbox(&record).await.unwrap();
            for (name, value) in [(note.to_owned(), id), (format!("marks {note}"), "[]")] {
                registry.claim_name("e2b", &name, &NameClaim { owner: ID.into(), value: value.into() }).await.unwrap();
            }
        }
        assert!(!registry.forget_sandboxes("e2b", Duration::from_secs(3600)).await.unwrap());
        tokio::time::sleep(Duration::from_millis(5)).await;
        assert!(registry.forget_sandboxes("e2b", Duration::ZERO).await.unwrap());
        assert!(registry.fetch_sandbox("e2b", "old").await.unwrap().is_none());
        assert_eq!((count(&store, "sandboxes").await, count(&store, "notes").await), (2, 4));
    })
    .await;
}

#[tokio::test]
async fn a_fleets_member_is_forgotten_once_it_has_no_call_under_way() {
    on_both(async |store| {
        let (registry, fleet) = (Registry::load(store).await.unwrap(), "spiffe://corp.test/ns/ci/*");
        registry.save_agent(fleet, &owned_by("team"), None).await.unwrap();
        let streaming = registry.admit(ID, Utc::now()).unwrap();
        (0..100).for_each(|number| drop(registry.admit(&format!("{ID}{number}"), Utc::now()).unwrap()));
        for remembered in [101, 1] {
            registry.save_visits().await.unwrap();
            registry.catch_up().await.unwrap();
            assert_eq!(registry.callers(), remembered);
        }
        registry.save_agent(fleet, &owned_by("team"), Some(Status::Suspended)).await.unwrap();
        assert!(streaming.cut.is_cancelled());
    })
    .await;
}
