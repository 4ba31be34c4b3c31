//! The schema's migrations, built into the binary. sqlx's own `migrate!` would build every driver again for the host.

use sqlx::SqlStr;
use sqlx::migrate::{Migration, MigrationType, Migrator};

use crate::OpenError;

struct Script {
    name: &'static str,
    postgres: &'static str,
    sqlite: &'static str,
}

macro_rules! scripts {
    ($($name:literal),*) => {
        &[$(Script {
            name: $name,
            postgres: include_str!(concat!("../../migrations/postgres/", $name, ".sql")),
            sqlite: include_str!(concat!("../../migrations/sqlite/", $name, ".sql")),
        }),*]
    };
}

/// In order: a migration's version is its place here.
const SCRIPTS: &[Script] = scripts![
    "0001_initial",
    "0002_usage",
    "0003_rollout",
    "0004_upkeep",
    "0005_incidents",
    "0006_sessions",
    "0007_notices"
];

pub fn postgres() -> Migrator {
    migrator(|script| script.postgres)
}

pub fn sqlite() -> Migrator {
    migrator(|script| script.sqlite)
}

/// What a database says of its schema.
pub struct Stored {
    pub checksums: Vec<Vec<u8>>,
    /// How many migrations a binary must know to run on it. One that older binaries cannot live with raises this.
    pub needs: Option<i64>,
}

/// The [`Stored`] of either store, or `None` if it is empty.
macro_rules! stored {
    ($executor:expr) => {{
        let checksums = sqlx::query_scalar("SELECT checksum FROM _sqlx_migrations WHERE success ORDER BY version");
        let checksums = checksums.fetch_all($executor).await.ok();
        let needs = sqlx::query_scalar("SELECT migrations FROM schema_needs").fetch_one($executor).await.ok();
        checksums.map(|checksums| $crate::migrations::Stored { checksums, needs })
    }};
}
pub(crate) use stored;

/// `None` if there is nothing to do. Even a migration that does nothing needs rights that an append-only role lacks.
pub fn pending(known: Migrator, stored: Option<Stored>) -> Result<Option<Migrator>, OpenError> {
    let own: Vec<_> = known.iter().map(|migration| migration.checksum.to_vec()).collect();
    match stored.filter(|stored| stored.checksums.starts_with(&own)) {
        None => Ok(Some(known)),
        Some(Stored { checksums, .. }) if checksums.len() == own.len() => Ok(None),
        Some(Stored { needs: Some(needs), .. }) if needs <= own.len() as i64 => {
            tracing::warn!("the database's schema is from a later release, which lets this one run on it");
            Ok(None)
        }
        Some(_) => Err(OpenError::TooNew),
    }
}

fn migrator(sql: fn(&Script) -> &'static str) -> Migrator {
    let migrations = (1..).zip(SCRIPTS).map(|(version, script)| {
        let description = script.name.trim_start_matches(|c: char| c.is_ascii_digit() || c == '_').replace('_', " ");
        Migration::new(version, description.into(), MigrationType::Simple, SqlStr::from_static(sql(script)), false)
    });
    Migrator::with_migrations(migrations.collect())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::{Store, on_pool};

    #[tokio::test]
    async fn a_later_releases_schema_opens_unless_it_says_that_it_needs_more() {
        let dir = tempfile::tempdir().unwrap();
        for url in ["sqlite:test.db".to_owned(), crate::testing::new_postgres_database().await] {
            let store = Store::open(&url, dir.path()).await.unwrap();
            let run = async |sql| on_pool!(&store, |pool| sqlx::raw_sql(sql).execute(pool).await.map(drop).unwrap());
            run("INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time)
                 SELECT 99, 'later', true, checksum, 0 FROM _sqlx_migrations WHERE version = 1")
            .await;
            assert!(Store::open(&url, dir.path()).await.is_ok());
            run("UPDATE schema_needs SET migrations = 99").await;
            assert!(matches!(Store::open(&url, dir.path()).await, Err(OpenError::TooNew)));
        }
    }

    #[tokio::test]
    async fn the_list_is_what_sqlx_reads_from_the_folders() {
        let facts = |migrator: Migrator| -> Vec<_> {
            migrator
                .iter()
                .map(|script| (script.version, script.description.clone(), script.checksum.clone()))
                .collect()
        };
        for (folder, built_in) in [("../migrations/postgres", postgres()), ("../migrations/sqlite", sqlite())] {
            assert_eq!(facts(built_in), facts(Migrator::new(Path::new(folder)).await.unwrap()));
        }
    }
}
