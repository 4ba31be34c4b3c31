//! Puts a group of rows into the store, in one commit.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use sandgate_store::{Postgres, Store};
use sqlx::SqlitePool;

use crate::chain::Row;
use crate::notary::Notary;

/// `audit_terms` says in which slots of this many microseconds a term occurs. It is part of the stored format.
pub const SLOT: i64 = 10_000;

macro_rules! insert {
    ($on_conflict:literal) => {
        concat!(
            "WITH terms AS (INSERT INTO audit_terms SELECT * FROM unnest($15::text[], $16::bigint[]))
             INSERT INTO audit_records (chain, seq, time, kind, id, agent, provider, sandbox, action, decision, terms, body, hash, tag)
             SELECT unnest($1::text[]), unnest($2::bigint[]), unnest($3::bigint[]), unnest($4::text[]), unnest($5::text[]),
                 unnest($6::text[]), unnest($7::text[]), unnest($8::text[]), unnest($9::text[]), unnest($10::text[]),
                 unnest($11::text[]), unnest($12::text[]), unnest($13::bytea[]), unnest($14::bytea[]) ",
            $on_conflict
        )
    };
}

pub struct Table {
    store: Store,
    notary: Arc<Notary>,
    /// The terms of the last group. `None` if that may or may not have been stored.
    last_terms: Option<Terms>,
}

type Terms = HashSet<(String, i64)>;

impl Table {
    /// It has a connection of its own.
    pub fn new(store: &Store, notary: Arc<Notary>) -> Self {
        Self { store: store.for_writer(), notary, last_terms: None }
    }

    /// After a failure, or a restart, it is safe to give the same rows again.
    pub async fn insert(&mut self, rows: &[Row], deadline: Duration) -> Result<(), sqlx::Error> {
        let (store, last_terms) = (self.store.within(deadline), self.last_terms.take());
        self.notary.open_chains(&store, rows).await?;
        match &store {
            Store::Postgres(pool) => self.last_terms = Some(into_postgres(pool, last_terms, rows).await?),
            Store::Sqlite(pool) => into_sqlite(pool, rows).await?,
        }
        self.notary.committed(rows);
        Ok(())
    }
}

async fn into_postgres(pool: &Postgres, last_terms: Option<Terms>, rows: &[Row]) -> Result<Terms, sqlx::Error> {
    fn each<'a, T>(rows: &'a [Row], field: impl Fn(&'a Row) -> T) -> Vec<T> {
        rows.iter().map(field).collect()
    }
    // Looking for rows that are there already is slower. Should there be any after all, this fails and the retry looks.
    let statement = if last_terms.is_some() { insert!("") } else { insert!("ON CONFLICT DO NOTHING") };
    let stored = last_terms.unwrap_or_default();
    let terms: HashSet<_> = rows.iter().flat_map(terms_and_slots).collect();
    let terms: HashSet<_> = terms.into_iter().map(|(term, slot)| (term.to_owned(), slot)).collect();
    let (new_terms, slots): (Vec<_>, Vec<_>) =
        terms.difference(&stored).map(|(term, slot)| (term.as_str(), *slot)).unzip();
    sqlx::query(statement)
        .bind(each(rows, |row| row.chain.as_str()))
        .bind(each(rows, |row| row.seq))
        .bind(each(rows, |row| row.columns.time))
        .bind(each(rows, |row| row.columns.kind.as_str()))
        .bind(each(rows, |row| row.columns.id.as_str()))
        .bind(each(rows, |row| row.columns.agent.as_deref()))
        .bind(each(rows, |row| row.columns.provider.as_deref()))
        .bind(each(rows, |row| row.columns.sandbox.as_deref()))
        .bind(each(rows, |row| row.columns.action.as_deref()))
        .bind(each(rows, |row| row.columns.decision.as_deref()))
        .bind(each(rows, |row| row.columns.terms.as_deref()))
        .bind(each(rows, |row| row.body.as_str()))
        .bind(each(rows, |row| row.hash.as_slice()))
        .bind(each(rows, |row| row.tag.as_slice()))
        .bind(new_terms)
        .bind(slots)
        .execute(pool)
        .await?;
    Ok(terms)
}

fn terms_and_slots(row: &Row) -> impl Iterator<Item = (&str, i64)> {
    let slot = row.columns.time / SLOT * SLOT;
    row.columns.terms.iter().flat_map(|terms| terms.split('\n')).map(move |term| (term, slot))
}

pub(crate) async fn into_sqlite(pool: &SqlitePool, rows: &[Row]) -> Result<(), sqlx::Error> {
    let mut statement = sqlx::QueryBuilder::new(
        "INSERT INTO audit_records (chain, seq, time, kind, id, agent, provider, sandbox, action, decision, terms, body, hash, tag) ",
    );
    statement.push_values(rows, |mut values, Row { chain, seq, columns, body, hash, tag }| {
        values.push_bind(chain).push_bind(seq).push_bind(columns.time).push_bind(&columns.kind);
        values.push_bind(&columns.id).push_bind(&columns.agent).push_bind(&columns.provider);
        values.push_bind(&columns.sandbox).push_bind(&columns.action).push_bind(&columns.decision);
        values.push_bind(&columns.terms).push_bind(body).push_bind(hash).push_bind(tag);
    });
    statement.push(" ON CONFLICT DO NOTHING").build().execute(pool).await.map(drop)
}
