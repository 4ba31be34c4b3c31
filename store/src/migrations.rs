//! The schema's migrations, built into the binary. sqlx's own `migrate!` would build every driver again for the host.

use sqlx::SqlStr;
use sqlx::migrate::{Migration, MigrationType, Migrator};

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
const SCRIPTS: &[Script] = scripts!["0001_initial", "0002_usage", "0003_rollout"];

pub fn postgres() -> Migrator {
    migrator(|script| script.postgres)
}

pub fn sqlite() -> Migrator {
    migrator(|script| script.sqlite)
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
