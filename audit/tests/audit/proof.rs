//! What somebody with the database, but not the key, can and cannot get away with.

use aws_lc_rs::digest::{SHA256, digest};
use chrono::{Days, Utc};
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use sandgate_audit::{AuditLog, Checkpoint, DecisionRecord, Keyring, Redactor, Signer, Verification};
use sandgate_audit::{expired, export_proof, verify_export};
use sandgate_store::testing::on_both;
use sandgate_store::{Store, on_pool};

use crate::{keys, record, run, signer, verify, write};

async fn checkpoint(log: &AuditLog) -> Vec<Checkpoint> {
    let kept = Mutex::new(Vec::new());
    log.notary().checkpoint(|one| kept.lock().push(one)).await.unwrap();
    kept.into_inner()
}

/// Five records, with checkpoints after the second and the fifth.
async fn signed_log(store: &Store) -> Vec<Checkpoint> {
    let log = write(store, ["a", "b"].map(record)).await;
    checkpoint(&log).await;
    for summary in ["c", "d", "e"] {
        log.decision(record(summary)).unwrap().committed().await.unwrap();
    }
    checkpoint(&log).await
}

/// Numbers the records from 1 and gives them hashes that fit.
async fn recompute(store: &Store) {
    let all = "SELECT chain, id, body FROM audit_records ORDER BY seq";
    let rows: Vec<(String, String, String)> =
        on_pool!(store, |pool| sqlx::query_as(all).fetch_all(pool).await.unwrap());
    let mut head = vec![0; 32];
    for ((chain, id, body), seq) in rows.into_iter().zip(1_i64..) {
        head = digest(&SHA256, format!("sandgate-audit-v1\n{chain}\n{seq}\n{}\n{body}", hex::encode(&head)).as_bytes())
            .as_ref()
            .into();
        let update = "UPDATE audit_records SET seq = $1, hash = $2 WHERE id = $3";
        on_pool!(store, |pool| sqlx::query(update)
            .bind(seq)
            .bind(&head)
            .bind(&id)
            .execute(pool)
            .await
            .map(drop)
            .unwrap());
    }
}

fn public_key() -> Keyring {
    Keyring { signers: Vec::new(), public: vec![signer().public_key()] }
}

#[track_caller]
fn assert_break(found: &Verification, seq: i64, problem: &str) {
    assert!(matches!(&found.breaks[..], [only] if only.seq == seq && only.problem.contains(problem)), "{found:?}");
}

const EDIT: &str = "UPDATE audit_records SET body = replace(body, '\"d\"', '\"x\"') WHERE seq = 4";
const REMOVE: &str = "DELETE FROM audit_records WHERE seq = 4";
const SWAP: &str = "UPDATE audit_records SET seq = 9 - seq WHERE seq > 3";
const INSERT: &str = "UPDATE audit_records SET seq = seq + 1 WHERE seq > 3;
    INSERT INTO audit_records SELECT chain, 4, time, kind, 'f' || substr(id, 2), agent, provider, sandbox, action,
    decision, terms, replace(body, id, 'f' || substr(id, 2)), hash, tag FROM audit_records WHERE seq = 1";

#[tokio::test]
async fn names_the_first_record_that_was_tampered_with() {
    for (tampering, seq, problem) in [
        (EDIT, 4, "does not match its hash"),
        (SWAP, 4, "does not match its hash"),
        (INSERT, 4, "does not match its hash"),
        (REMOVE, 4, "missing"),
        ("DELETE FROM audit_records WHERE seq = 1", 1, "missing"),
        ("DELETE FROM audit_records WHERE seq > 3", 4, "cut off"),
        ("UPDATE audit_records SET seq = 2 WHERE seq = 3", 2, "inserted"),
        ("UPDATE audit_records SET agent = 'spiffe://test/b' WHERE seq = 3", 3, "do not match its body"),
        ("UPDATE audit_records SET terms = NULL WHERE seq = 3", 3, "do not match its body"),
        ("UPDATE audit_checkpoints SET seq = 4 WHERE seq = 5", 4, "false signature"),
        ("DELETE FROM audit_checkpoints", 1, "no signed checkpoint"),
    ] {
        on_both(async |store| {
            signed_log(&store).await;
            run(&store, tampering).await;
            assert_break(&verify(&store).await, seq, problem);
        })
        .await;
    }
}

#[tokio::test]
async fn a_record_cannot_be_hidden_from_searches() {
    on_both(async |store| {
        signed_log(&store).await;
        let is_postgres = matches!(store, Store::Postgres(_));
        run(&store, if is_postgres { "DELETE FROM audit_terms" } else { "UPDATE audit_records SET terms = ''" }).await;
        assert_break(&verify(&store).await, 1, "do not match its body");
    })
    .await;
}

#[tokio::test]
async fn recomputed_hashes_hide_nothing() {
    for tampering in [EDIT, REMOVE, SWAP, INSERT] {
        on_both(async |store| {
            let outside = signed_log(&store).await;
            run(&store, tampering).await;
            run(&store, "DELETE FROM audit_checkpoints WHERE seq = 5").await;
            recompute(&store).await;
            assert_break(&verify(&store).await, 4, "recomputed");
            let found = sandgate_audit::verify(&store, &public_key(), outside).await.unwrap();
            if tampering == REMOVE {
                assert_break(&found, 5, "cut off")
            } else {
                assert_break(&found, 3, "records 3 to 5")
            }
        })
        .await;
    }
}

#[tokio::test]
async fn an_outside_checkpoint_shows_a_lost_tail_or_chain() {
    for (kept, problem) in [(2, "cut off"), (-1, "whole chain is missing")] {
        on_both(async |store| {
            let outside = signed_log(&store).await;
            run(
                &store,
                &format!(
                    "DELETE FROM audit_records WHERE seq > {kept}; DELETE FROM audit_checkpoints WHERE seq > {kept}"
                ),
            )
            .await;
            assert_eq!(verify(&store).await.breaks, []);
            assert_break(&sandgate_audit::verify(&store, &keys(), outside).await.unwrap(), kept.max(0) + 1, problem);
        })
        .await;
    }
}

#[tokio::test]
async fn a_chain_under_another_key_is_not_trusted() {
    on_both(async |store| {
        let log = AuditLog::start(store.clone(), Redactor::new(&[]).unwrap(), Signer::derive(&"x".repeat(32)).unwrap());
        log.decision(record("forged")).unwrap().committed().await.unwrap();
        assert_break(&verify(&store).await, 0, "not a trusted key");
    })
    .await;
}

#[tokio::test]
async fn retention_drops_whole_months_and_the_rest_verifies() {
    on_both(async |store| {
        let aged = |days| DecisionRecord { time: Utc::now() - Days::new(days), ..record("a") };
        let log = write(&store, [200, 0, 130, 200, 0, 40].map(aged)).await;
        let outside = checkpoint(&log).await;
        assert_eq!(outside.len(), 4);

        let cutoff = Utc::now() - Days::new(80);
        let notice = expired(&store, cutoff, false).await.unwrap().unwrap().remove(&store, &signer()).await.unwrap();
        assert!(expired(&store, cutoff, false).await.unwrap().is_none());
        let found = sandgate_audit::verify(&store, &keys(), outside.clone()).await.unwrap();
        assert_eq!((found.records, found.kept_from, found.breaks), (3, Some(notice.month), vec![]));

        run(&store, "UPDATE audit_checkpoints SET month = '2999-01' WHERE chain = 'retention'").await;
        assert_eq!(sandgate_audit::verify(&store, &keys(), outside).await.unwrap().breaks.len(), 3);
    })
    .await;
}

#[tokio::test]
async fn an_export_verifies_with_the_public_key_until_a_line_changes() {
    on_both(async |store| {
        signed_log(&store).await;
        write(&store, (0..1200).map(|_| record("unsigned"))).await;
        let export =
            String::from_utf8(export_proof(store, None, Default::default(), signer()).try_concat().await.unwrap())
                .unwrap();
        let check = |text: &str| verify_export(text.as_bytes(), &public_key(), Vec::new()).unwrap();
        let found = check(&format!("\u{feff}{}\r\n", export.replace('\n', "\r\n")));
        assert_eq!((found.chains, found.records, found.unsigned, found.breaks), (2, 1205, 1200, vec![]));

        let lines: Vec<&str> = export.lines().collect();
        assert_break(&check(&lines[..lines.len() - 1].join("\n")), 0, "cut short");
        assert_break(&check(&lines[8..].join("\n")), 0, "changed after it was sealed");
        assert_eq!(check(&export.replace(r#"\"d\""#, r#"\"x\""#)).breaks[0].seq, 4);
    })
    .await;
}
