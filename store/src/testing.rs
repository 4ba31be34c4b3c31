//! Empty stores for tests, so that one suite runs on both.
#![allow(clippy::expect_used)]

use sqlx::{AssertSqlSafe, Connection, PgConnection};

use crate::Store;

/// Runs `test` on an empty SQLite store, then on an empty Postgres store.
pub async fn on_both(test: impl AsyncFn(Store)) {
    let dir = tempfile::tempdir().expect("a temporary directory");
    test(Store::open("sqlite:test.db", dir.path()).await.expect("SQLite opens")).await;
    test(Store::open(&new_postgres_database().await, dir.path()).await.expect("Postgres opens")).await;
}

/// Returns its URL.
pub async fn new_postgres_database() -> String {
    let server = std::env::var("SANDGATE_TEST_POSTGRES").expect(
        "this test needs a Postgres: run it through tests/run, or set SANDGATE_TEST_POSTGRES to a server's URL",
    );
    let name = format!("test_{}", uuid::Uuid::new_v4().simple());
    let mut admin = PgConnection::connect(&server).await.expect("the test Postgres is up");
    sqlx::query(AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(&mut admin).await.expect("a new database");
    format!("{server}{}dbname={name}", if server.contains('?') { '&' } else { '?' })
}
