//! Long records, and a long life.

use std::time::Duration;

use chrono::{Days, Utc};
use futures_util::TryStreamExt;
use sandgate_audit::{DecisionRecord, Feed, Filter, Outcome, expired, page, pages, query, trusted_time};
use sandgate_policies::{Agent, Exec, Operation, Question};
use sandgate_store::testing::on_both;
use sandgate_store::{Store, on_pool};

use crate::{record, run, signer, verify, write};

fn long(bytes: usize) -> DecisionRecord {
    let operations = vec![Operation::Exec(Exec::line("a".repeat(bytes)))];
    DecisionRecord { question: Some(Question::new(Agent::default().into(), operations)), ..record("long") }
}

fn aged(days: u64) -> DecisionRecord {
    DecisionRecord { time: Utc::now() - Days::new(days), ..record("a") }
}

async fn drain(feed: &Feed) -> Vec<usize> {
    let mut sizes = Vec::new();
    while let Some(batch) = feed.take().await.unwrap() {
        sizes.push(batch.calls.len());
        feed.settle(batch, true).await.unwrap();
    }
    sizes
}

#[tokio::test]
async fn every_reader_pages_by_bytes_and_misses_nothing() {
    on_both(async |store| {
        let records: Vec<_> = (0..7).map(|_| long(3 << 19)).collect();
        let log = write(&store, records.clone()).await;
        records.iter().for_each(|record| log.outcome(record.id, Outcome::default()));
        log.flush().await.unwrap();

        let first = page(&store, &Filter::default(), 100).await.unwrap();
        assert_eq!((first.items.len(), first.is_full), (3, true));
        let lengths: Vec<_> =
            pages(store.clone(), Filter::default()).map_ok(|it| it.len()).try_collect().await.unwrap();
        assert_eq!(lengths, [3, 3, 1]);
        let all = query(&store, &Filter::default(), 100).await.unwrap();
        let whole = all.iter().filter(|call| !call.record.question.as_ref().unwrap().operations.is_empty());
        assert_eq!((all.len(), whole.count()), (7, 3));
        assert_eq!(drain(&Feed::new(store.clone(), Duration::from_secs(60))).await, [1; 14]);
        let found = verify(&store).await;
        assert_eq!((found.records, found.breaks), (14, vec![]));
    })
    .await;
}

#[tokio::test]
async fn retention_waits_for_the_forwarder() {
    on_both(async |store| {
        write(&store, [200, 130, 0].map(aged)).await;
        let (feed, cutoff) = (Feed::new(store.clone(), Duration::from_secs(60)), Utc::now() - Days::new(80));
        let first_kept = async |waits| expired(&store, cutoff, waits).await.unwrap().map(|months| months.first_kept());
        assert_eq!(first_kept(true).await, None);
        feed.settle(feed.take().await.unwrap().unwrap(), true).await.unwrap();
        assert_eq!(first_kept(true).await, Some(aged(130).time.format("%Y-%m").to_string()));
        drain(&feed).await;
        assert_eq!(first_kept(true).await, first_kept(false).await);
    })
    .await;
}

#[tokio::test]
async fn retention_on_sqlite_goes_by_a_checkpoint_that_is_a_day_old() {
    on_both(async |store| {
        write(&store, [record("a")]).await;
        let is_postgres = matches!(store, Store::Postgres(_));
        assert_eq!(trusted_time(&store).await.unwrap().is_some(), is_postgres);
        run(&store, "UPDATE audit_checkpoints SET time = '2020-01-02T03:04:05Z'").await;
        assert_eq!(trusted_time(&store).await.unwrap().unwrap().timestamp() == 1_577_934_245, !is_postgres);
    })
    .await;
}

#[tokio::test]
async fn a_notice_of_retention_excuses_no_record_that_is_there() {
    on_both(async |store| {
        write(&store, [aged(200)]).await;
        expired(&store, Utc::now(), false).await.unwrap().unwrap().remove(&store, &signer()).await.unwrap();
        write(&store, [aged(200)]).await;
        assert_eq!(verify(&store).await.breaks, []);
        run(&store, "UPDATE audit_records SET body = replace(body, 'e2b', 'xyz')").await;
        assert!(verify(&store).await.breaks[0].problem.contains("does not match its hash"));

        if let Store::Postgres(_) = store {
            let ahead = expired(&store, Utc::now() + Days::new(400), false).await.unwrap().unwrap();
            let refusal = ahead.remove(&store, &signer()).await.unwrap_err().to_string();
            assert!(refusal.contains("by the database's clock") && verify(&store).await.records == 1, "{refusal}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_drained_chain_is_set_aside_until_its_writer_is_heard_from() {
    on_both(async |store| {
        let (log, feed) = (write(&store, [record("a")]).await, Feed::new(store.clone(), Duration::from_secs(60)));
        let undrained = async || -> i64 {
            let count = "SELECT count(*) FROM chain_progress WHERE drained_at <> alive_until";
            on_pool!(&store, |pool| sqlx::query_scalar(count).fetch_one(pool).await.unwrap())
        };
        run(&store, "UPDATE chain_progress SET alive_until = 1").await;
        assert_eq!(feed.set_aside_drained().await.unwrap(), 0);
        assert_eq!((drain(&feed).await, feed.set_aside_drained().await.unwrap(), undrained().await), (vec![1], 1, 0));

        log.decision(record("b")).unwrap().committed().await.unwrap();
        log.notary().heartbeat().await.unwrap();
        assert_eq!((drain(&feed).await, feed.set_aside_drained().await.unwrap(), undrained().await), (vec![1], 0, 1));
    })
    .await;
}
