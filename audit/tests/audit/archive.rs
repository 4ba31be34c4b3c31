//! The log's life: archived, held, erased and restored.

use std::sync::Arc;

use chrono::{Days, TimeDelta, Utc};
use futures_util::TryStreamExt;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use sandgate_audit::{
    Archive, Checkpoint, DecisionRecord, ERASED, Eraser, Filter, Outcome, Period, expired, export_proof, hold, query,
    release, restored, verify_export,
};
use sandgate_store::testing::on_both;
use sandgate_store::{Store, on_pool};

use crate::{keys, record, run, signer, verify, write};

fn aged(days: u64, summary: &str) -> DecisionRecord {
    DecisionRecord { time: Utc::now() - Days::new(days), person: Some(summary.into()), ..record(summary) }
}

fn archive() -> (Archive, Arc<InMemory>) {
    let objects = Arc::new(InMemory::new());
    (Archive::new(objects.clone(), keys()), objects)
}

async fn paths(objects: &InMemory, folder: &str) -> Vec<Path> {
    objects.list(Some(&folder.into())).map_ok(|object| object.location).try_collect().await.unwrap()
}

async fn problems(archive: &Archive, store: &Store) -> String {
    let found = archive.verify(store, Period::default(), Vec::new()).await.unwrap();
    found.breaks.into_iter().map(|found| found.problem).collect()
}

async fn archived_summaries(archive: &Archive) -> Vec<String> {
    let extract = archive.extract(Utc::now() - Days::new(400), Utc::now()).await.unwrap();
    let calls = query(&extract.store, &Filter { oldest_first: true, ..Filter::default() }, 100).await.unwrap();
    calls.into_iter().map(|call| call.record.summary).collect()
}

async fn drop_old(store: &Store) {
    expired(store, Utc::now() - Days::new(40), false).await.unwrap().unwrap().remove(store, &signer()).await.unwrap();
}

#[tokio::test]
async fn ended_months_outlive_the_database_and_any_damage_to_them_shows() {
    on_both(async |store| {
        let (archive, objects) = archive();
        write(&store, [aged(200, "a"), aged(199, "b"), aged(130, "c"), aged(0, "now")]).await;
        let save = async |thoroughly| archive.save(&store, &signer(), Utc::now(), thoroughly).await.unwrap();
        assert_eq!(save(false).await.iter().map(|month| month.records).sum::<u64>(), 3);
        let files = paths(&objects, "records").await;
        assert_eq!(files.len(), 3);

        objects.put(&files[0], "other".into()).await.unwrap();
        assert!(problems(&archive, &store).await.contains("was changed"));
        save(true).await;
        drop_old(&store).await;
        // A spool can bring a record for a month that is gone.
        write(&store, [aged(130, "late")]).await;
        save(false).await;
        assert_eq!(archived_summaries(&archive).await, ["a", "b", "c", "late"]);
        assert_eq!(problems(&archive, &store).await, "");

        objects.delete(&paths(&objects, "chains").await[0]).await.unwrap();
        assert!(problems(&archive, &store).await.contains("are missing"));
    })
    .await;
}

#[tokio::test]
async fn a_month_that_was_tampered_with_is_not_archived() {
    for (change, problem) in [
        ("UPDATE audit_records SET body = replace(body, 'first', 'other')", "does not match its hash"),
        ("DELETE FROM audit_checkpoints WHERE chain = (SELECT min(chain) FROM audit_checkpoints)", "has 2 records"),
    ] {
        on_both(async |store| {
            let ((archive, objects), first) = (archive(), aged(200, "first"));
            write(&store, [first.clone()]).await;
            write(&store, [DecisionRecord { time: first.time, ..record("first") }]).await;
            run(&store, change).await;
            let refusal = archive.save(&store, &signer(), Utc::now(), false).await.unwrap_err().to_string();
            assert!(refusal.contains(problem) && paths(&objects, "records").await.is_empty(), "{refusal}");
        })
        .await;
    }
}

#[tokio::test]
async fn a_proof_covers_one_period_in_the_database_and_the_archive() {
    on_both(async |store| {
        let ((archive, _), outside) = (archive(), parking_lot::Mutex::new(Vec::new()));
        let log = write(&store, [aged(200, "a"), aged(130, "b"), aged(0, "c")]).await;
        log.notary().checkpoint(|one| outside.lock().push(one)).await.unwrap();
        archive.save(&store, &signer(), Utc::now(), false).await.unwrap();
        drop_old(&store).await;
        for (until, records) in [(None, 2), (Some(aged(129, "").time), 1)] {
            let period = Period::around(Some(aged(130, "").time), until);
            let proof = export_proof(store.clone(), Some(archive.clone()), period.clone(), signer());
            let proof = proof.try_concat().await.unwrap();
            let found = verify_export(&proof[..], &keys(), outside.lock().clone()).unwrap();
            assert_eq!(
                (found.records, found.outside, found.period, found.breaks),
                (records, records, Some(period), vec![])
            );
        }
    })
    .await;
}

#[tokio::test]
async fn a_hold_keeps_its_month_until_it_is_released() {
    on_both(async |store| {
        write(&store, [aged(200, "a"), aged(130, "b")]).await;
        let planned = expired(&store, Utc::now(), false).await.unwrap().unwrap();
        hold(&store, "case", aged(130, "").time).await.unwrap();
        hold(&store, "case", Utc::now()).await.unwrap();
        if let Store::Postgres(_) = store {
            assert!(planned.remove(&store, &signer()).await.unwrap_err().to_string().contains("on hold"));
        }
        drop_old(&store).await;
        assert_eq!(verify(&store).await.records, 1);
        release(&store, "case").await.unwrap();
        drop_old(&store).await;
        assert!(verify(&store).await.records == 0 && release(&store, "case").await.is_err());
    })
    .await;
}

#[tokio::test]
async fn an_erasure_takes_the_text_and_excuses_nothing_else() {
    on_both(async |store| {
        let named =
            DecisionRecord { alerts: [("rule".into(), sandgate_policies::Severity::Low)].into(), ..aged(0, "Ada") };
        let log = write(&store, [record("before"), named.clone(), record("after")]).await;
        log.outcome(named.id, Outcome { output: Some("Ada".into()), exit_code: Some(3), ..Outcome::default() });
        log.flush().await.unwrap();
        log.notary().checkpoint(drop).await.unwrap();
        let (signer, keys) = (signer(), keys());
        let eraser = Eraser { id: named.id, reason: "request 7", signer: &signer, keys: &keys };
        for _ in 0..2 {
            assert_eq!(eraser.in_store(&store).await.unwrap(), 2);
        }

        let terms = if let Store::Postgres(_) = store { "UNION SELECT term FROM audit_terms" } else { "" };
        let all = format!(
            "SELECT body || coalesce(terms, '') FROM audit_records UNION SELECT first || latest FROM alerts {terms}"
        );
        let stored: Vec<String> =
            on_pool!(&store, |pool| sqlx::query_scalar(sqlx::AssertSqlSafe(all)).fetch_all(pool).await.unwrap());
        assert!(!stored.concat().contains("Ada"));
        let call = query(&store, &Filter { id: Some(named.id), ..Filter::default() }, 1).await.unwrap().remove(0);
        assert_eq!((call.record.summary.as_str(), call.outcome.unwrap().exit_code), (ERASED, Some(3)));
        let proof = export_proof(store.clone(), None, Period::default(), signer.clone()).try_concat().await.unwrap();
        for found in [verify(&store).await, verify_export(&proof[..], &keys, Vec::new()).unwrap()] {
            assert_eq!((found.erased.len(), found.unsigned, found.breaks), (2, 0, vec![]));
        }

        run(&store, "UPDATE audit_records SET body = replace(body, 'ERASED', 'other')").await;
        assert!(verify(&store).await.breaks[0].problem.contains("does not match its hash"));
        assert!(eraser.in_store(&store).await.unwrap_err().to_string().contains("not as it was written"));
        run(&store, "UPDATE audit_notices SET body = replace(body, 'request 7', 'other')").await;
        assert!(verify(&store).await.breaks[0].problem.contains("false signature"));
    })
    .await;
}

#[tokio::test]
async fn an_erasure_reaches_a_month_that_only_the_archive_has() {
    on_both(async |store| {
        let ((archive, objects), named) = (archive(), aged(200, "Ada"));
        let beside = |summary| DecisionRecord { time: named.time, ..record(summary) };
        write(&store, [beside("kept"), named.clone(), beside("kept")]).await.notary().checkpoint(drop).await.unwrap();
        archive.save(&store, &signer(), Utc::now(), false).await.unwrap();
        drop_old(&store).await;
        let eraser = Eraser { id: named.id, reason: "request 7", signer: &signer(), keys: &keys() };
        assert_eq!(archive.erase(&eraser, named.time).await.unwrap(), 1);
        assert_eq!(archived_summaries(&archive).await, [ERASED, "kept", "kept"]);
        let found = archive.verify(&store, Period::default(), Vec::new()).await.unwrap();
        assert_eq!((found.erased.len(), found.breaks, paths(&objects, "records").await.len()), (1, vec![], 1));
    })
    .await;
}

#[tokio::test]
async fn a_restore_excuses_only_what_was_written_after_the_backup() {
    on_both(async |store| {
        let outside = parking_lot::Mutex::new(Vec::<Checkpoint>::new());
        let log = write(&store, ["a", "b", "c"].map(record)).await;
        log.notary().checkpoint(|one| outside.lock().push(one)).await.unwrap();
        run(&store, "DELETE FROM audit_records WHERE seq = 3; DELETE FROM audit_checkpoints WHERE seq > 0").await;
        let outside = outside.into_inner();
        let check = async || sandgate_audit::verify(&store, &keys(), outside.clone()).await.unwrap();
        assert_eq!(check().await.breaks.len(), 1);

        tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
        restored(&store, &signer(), Utc::now() - TimeDelta::milliseconds(1), "later".into()).await.unwrap();
        assert_eq!(check().await.breaks.len(), 1);
        restored(&store, &signer(), Utc::now() - TimeDelta::hours(1), "a lost disk".into()).await.unwrap();
        let found = check().await;
        assert_eq!((found.restores.len(), found.lost, found.breaks), (2, 1, vec![]));
        run(&store, "DELETE FROM audit_records WHERE seq = 2").await;
        assert_eq!(check().await.breaks.len(), 1);
    })
    .await;
}
