//! What an earlier release stored still opens, whole. `tests/releases` says how it was made.

use std::path::Path;
use std::process::Command;

use sandgate_store::testing::new_postgres_database;
use sqlx::{Connection, PgConnection};
use tempfile::TempDir;

use crate::rig::{Rig, eventually};

#[tokio::test(flavor = "multi_thread")]
async fn release_1_opens_on_sqlite() {
    let dir = copy("sqlite");
    std::fs::write(dir.path().join("database"), "sqlite:sandgate.db").unwrap();
    check(dir, &[]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn release_1_opens_on_postgres_and_its_spool_drains() {
    let (dir, url) = (copy("postgres"), new_postgres_database().await);
    let dump = sqlx::AssertSqlSafe(std::fs::read_to_string(dir.path().join("dump.sql")).unwrap());
    let mut owner = PgConnection::connect(&url).await.unwrap();
    sqlx::raw_sql(dump).execute(&mut owner).await.unwrap();
    let role = format!("Limited {}", uuid::Uuid::new_v4().simple());
    let limit = format!("RESET search_path; CREATE ROLE \"{role}\"; SELECT sandgate_grant('{role}', NULL)");
    sqlx::raw_sql(sqlx::AssertSqlSafe(limit)).execute(&mut owner).await.unwrap();
    std::fs::write(dir.path().join("database"), url).unwrap();
    check(dir, &["echo spooled"]).await;

    // A role that was limited before the upgrade can use the tables that came with it.
    let may = "SELECT has_table_privilege($1, 'policy_replicas', 'UPDATE'), has_table_privilege($1, 'audit_records', 'UPDATE')";
    assert_eq!(sqlx::query_as::<_, (bool, bool)>(may).bind(role).fetch_one(&mut owner).await.unwrap(), (true, false));
}

async fn check(dir: TempDir, spooled: &[&str]) {
    let path = dir.path().to_owned();
    let rig = Rig::open(dir).await;
    let stored = ["echo hello", "cat ~/.ssh/id_rsa", "deploy", "/bin/bash -i -l"];
    let execs = async || -> Vec<String> {
        let calls = rig.calls().await.into_iter().filter(|call| call.record.action == "exec");
        calls.map(|call| call.record.summary).collect()
    };
    eventually("every record is there", async || execs().await.len() == stored.len() + spooled.len()).await;
    assert_eq!(execs().await, [&stored, spooled].concat());

    let registry = &rig.gateway.records.registry;
    assert_eq!(registry.agent("spiffe://corp.test/coder").unwrap().profile.owner, "platform");
    let sandbox = rig.gateway.vaults.open(registry.live_sandboxes().remove(0)).unwrap();
    assert_eq!((&*sandbox.vault.env["STAGE"], &*sandbox.facts().tags["job"]), ("old", "1"));

    // The old CA, bundle, sealed tokens and half-typed line all take part in new calls.
    let sandbox = rig.stranger("coder").connect(sandbox.id());
    assert!(sandbox.exec("ls").await.ran());
    assert!(sandbox.exec("deploy").await.text.contains("ask-deploy"));
    sandbox.type_in("h/id_rsa\n").await;
    assert_eq!(rig.last_call().await.record.summary, "cat ~/.ssh/id_rsa");

    let key = std::fs::read_to_string(path.join("audit-key")).unwrap();
    for arguments in [&[][..], &["--export", "proof.jsonl", "--public-key", key.trim()]] {
        let mut verify = Command::new(env!("CARGO_BIN_EXE_sandgate"));
        let output = verify.current_dir(&path).args(["audit", "verify"]).args(arguments).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

/// The files that both stores share, with those of one store on top.
fn copy(store: &str) -> TempDir {
    let (dir, release) = (tempfile::tempdir().unwrap(), Path::new("tests/releases/1"));
    for from in [release.join("."), release.join(store).join(".")] {
        assert!(Command::new("cp").arg("-R").arg(from).arg(dir.path()).status().unwrap().success());
    }
    dir
}
