use std::sync::Arc;

use chrono::{Days, Utc};
use sandgate_audit::{
    DecisionRecord, Filter, Outcome, WrittenFile, build_text_index, drop_text_index, has_text_index, query,
};
use sandgate_policies::{Exec, Operation, Question};
use sandgate_store::Store;
use sandgate_store::testing::on_both;
use uuid::Uuid;

use crate::{record, run, verify, write};

/// Pages of two, to the end or the tenth call.
async fn found(store: &Store, mut filter: Filter) -> Vec<Uuid> {
    let mut ids = Vec::new();
    while ids.len() < 10
        && let page @ [.., last] = &query(store, &filter, 2).await.unwrap()[..]
    {
        ids.extend(page.iter().map(|call| call.record.id));
        filter.before = Some((last.record.time, last.record.id));
    }
    ids
}

#[tokio::test]
async fn the_index_finds_what_reading_finds() {
    on_both(async |store| {
        if matches!(store, Store::Sqlite(_)) {
            return assert!(build_text_index(&store).await.unwrap_err().to_string().contains("needs Postgres"));
        }
        let ago = |days, record| DecisionRecord { time: Utc::now() - Days::new(days), ..record };
        let operations = vec![Operation::Exec(Exec::line(format!("{} needle-line", "long ".repeat(300))))];
        let (printed, wrote) = (record("cat"), record("upload"));
        let rare = [
            record("Needle-summary \"100%\" a_b c\\d\n\u{1}é"),
            record("needle-nul \0 \\u0000"),
            DecisionRecord { reason: Some("needle-reason".into()), ..record("x") },
            DecisionRecord { question: Some(Question::new(Arc::default(), operations)), ..record("long…") },
            printed.clone(),
            wrote.clone(),
        ];
        // Enough calls on either side that the rare ones are beyond those which are read one by one.
        let filler = |days| (0..2_100).map(move |_| ago(days, record("make all")));
        let log = write(&store, filler(80).chain(rare.map(|it| ago(40, it))).chain(filler(0))).await;
        log.outcome(printed.id, Outcome { output: Some("needle-output".into()), ..Outcome::default() });
        let file = WrittenFile { path: "needle-file".into(), offset: None, bytes: 0, sha256: "ab".into(), content: None };
        log.outcome(wrote.id, Outcome { files: vec![file], ..Outcome::default() });
        log.flush().await.unwrap();

        let texts = [
            ("NEEDLE", 6),
            ("needle-line", 1),
            ("needle-output", 1),
            ("\"100%\" a_b c\\d\n\u{1}é", 1),
            ("100_", 0),
            ("nul \0", 1),
            ("u0000", 1),
            ("é", 1),
            ("make", 10),
            ("nowhere", 0),
        ];
        let search = async || {
            let mut all = Vec::new();
            for (text, count) in texts {
                for (oldest_first, provider) in [(false, None), (true, Some("e2b".to_owned()))] {
                    let ids = found(&store, Filter { text: Some(text.into()), oldest_first, provider, ..Filter::default() }).await;
                    assert_eq!(ids.len(), count, "{text}");
                    all.push(ids);
                }
            }
            all
        };
        let by_reading = search().await;
        for _again in 0..2 {
            build_text_index(&store).await.unwrap();
        }
        assert_eq!(search().await, by_reading);

        // A month that begins later is indexed as it is written.
        let later = ago(150, record("needle-later"));
        write(&store, [later.clone()]).await;
        let filter = Filter { text: Some("needle-later".into()), ..Filter::default() };
        assert_eq!((found(&store, filter.clone()).await, has_text_index(&store).await.unwrap()), (vec![later.id], true));
        assert_eq!(verify(&store).await.breaks, []);

        // It is the index that answers: with its function made blind, the call is not found.
        run(&store, "CREATE OR REPLACE FUNCTION audit_text(body TEXT) RETURNS TEXT IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN RETURN ''; END $$").await;
        assert!(found(&store, filter.clone()).await.is_empty());
        drop_text_index(&store).await.unwrap();
        assert_eq!((found(&store, filter).await, has_text_index(&store).await.unwrap()), (vec![later.id], false));
    })
    .await;
}
