#![allow(clippy::unwrap_used, clippy::indexing_slicing)]

mod activity;
mod alerts;
mod archive;
mod proof;
mod redaction;
mod search;
mod text_index;
mod upkeep;

use std::sync::Arc;

use chrono::Utc;
use futures_util::future::try_join_all;
use sandgate_audit::{AuditLog, DecisionRecord, Filter, Keyring, Outcome, Redactor, Signer, Verification, query};
use sandgate_policies::Verdict;
use sandgate_store::testing::on_both;
use sandgate_store::{Store, on_pool};
use uuid::Uuid;

fn record(summary: &str) -> DecisionRecord {
    let refusal = DecisionRecord::new("spiffe://test/a", "e2b", "exec", summary.into());
    DecisionRecord { sandbox: Some("s1".into()), decision: Verdict::Allow, ..refusal }
}

async fn write(store: &Store, records: impl IntoIterator<Item = DecisionRecord>) -> AuditLog {
    let log = AuditLog::start(store.clone(), Redactor::new(&[]).unwrap(), signer());
    try_join_all(records.into_iter().map(|record| log.decision(record).unwrap().committed())).await.unwrap();
    log
}

fn signer() -> Arc<Signer> {
    Signer::derive("a key of thirty-two characters or more").unwrap()
}

fn keys() -> Keyring {
    Keyring { signers: vec![signer()], public: Vec::new() }
}

async fn verify(store: &Store) -> Verification {
    sandgate_audit::verify(store, &keys(), Vec::new()).await.unwrap()
}

async fn run(store: &Store, statement: &str) {
    on_pool!(store, |pool| sqlx::raw_sql(sqlx::AssertSqlSafe(statement)).execute(pool).await.map(drop).unwrap());
}

#[tokio::test]
async fn a_call_is_listed_once_with_its_outcome_and_the_sandbox_it_made() {
    on_both(async |store| {
        let create = DecisionRecord { sandbox: None, ..record("base") };
        let log = write(&store, [create.clone(), record("other")]).await;
        let outcome = Outcome { status: Some(201), sandbox: Some("new".into()), ..Outcome::default() };
        log.outcome(create.id, outcome.clone());
        log.flush().await.unwrap();

        let calls = query(&store, &Filter { sandbox: Some("new".into()), ..Filter::default() }, 10).await.unwrap();
        let found: Vec<_> = calls.into_iter().map(|call| (call.record, call.outcome)).collect();
        assert_eq!(found, [(DecisionRecord { sandbox: Some("new".into()), ..create }, Some(outcome))]);
    })
    .await;
}

#[tokio::test]
async fn pages_cover_every_call_once_and_each_writer_has_its_own_chain() {
    on_both(async |store| {
        let time = Utc::now();
        let records = || (0..700).map(|n| DecisionRecord { time, ..record(&n.to_string()) });
        tokio::join!(write(&store, records()), write(&store, records()));

        let (mut filter, mut ids) = (Filter::default(), Vec::new());
        while let page @ [.., last] = query(&store, &filter, 300).await.unwrap().as_slice() {
            ids.extend(page.iter().map(|call| call.record.id));
            filter.before = Some((last.record.time, last.record.id));
        }
        assert!(ids.len() == 1400 && ids.is_sorted_by(|a, b| a > b));
        let found = verify(&store).await;
        assert_eq!((found.chains, found.records, found.breaks.len()), (2, 1400, 0));
    })
    .await;
}

#[tokio::test]
async fn no_value_fails_the_commit_of_its_group() {
    on_both(async |store| {
        let incompressible: String = (0..4000).map(|_| Uuid::new_v4().to_string()).collect();
        let hostile = DecisionRecord { agent: incompressible, sandbox: Some("a\0b".into()), ..record("x\0y") };
        write(&store, [record("before"), hostile, record(&"é".repeat(3 << 20)), record("after")]).await;

        let calls = query(&store, &Filter::default(), 10).await.unwrap();
        assert_eq!(calls.iter().map(|call| call.record.summary.len()).collect::<Vec<_>>(), [5, 1003, 6, 3]);
        assert_eq!(verify(&store).await.breaks, []);
    })
    .await;
}

#[tokio::test]
async fn an_outage_refuses_calls_and_leaves_the_chain_whole() {
    on_both(async |store| {
        let log = write(&store, [record("before")]).await;
        run(&store, "ALTER TABLE audit_records RENAME TO away").await;
        assert!(log.decision(record("caught")).unwrap().committed().await.is_err());
        assert!(log.decision(record("turned away")).is_err());

        run(&store, "ALTER TABLE away RENAME TO audit_records").await;
        log.flush().await.unwrap();
        log.decision(record("after")).unwrap().committed().await.unwrap();
        let found = verify(&store).await;
        assert_eq!((found.chains, found.records, found.breaks.len()), (1, 3, 0));
    })
    .await;
}
