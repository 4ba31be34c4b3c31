//! Lets sqlx's queries run on the pool or on one of its connections, within the deadline.

use std::fmt;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use sqlx::postgres::{PgQueryResult, PgRow, PgStatement, PgTypeInfo};
use sqlx::{Either, Error, Execute, Executor, SqlStr};

use super::{Lease, Postgres};

/// `$lease` gives a connection of `$this`.
macro_rules! executor {
    ($kind:ty, |$this:ident| $lease:expr) => {
        impl<'c> Executor<'c> for $kind {
            type Database = sqlx::Postgres;

            /// The rows are all read first, so that the deadline is the server's and not the reader's.
            fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, Result<Either<PgQueryResult, PgRow>, Error>>
            where
                'c: 'e,
                E: 'q + Execute<'q, sqlx::Postgres>,
            {
                let $this = self;
                let all = async move { $lease.run(|it, _: &&'e ()| it.fetch_many(query).try_collect().boxed()).await };
                all.map_ok(|all: Vec<_>| stream::iter(all).map(Ok)).try_flatten_stream().boxed()
            }

            fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, Result<Option<PgRow>, Error>>
            where
                'c: 'e,
                E: 'q + Execute<'q, sqlx::Postgres>,
            {
                self.fetch_all(query).map_ok(|rows| rows.into_iter().next()).boxed()
            }

            fn prepare_with<'e>(self, sql: SqlStr, types: &'e [PgTypeInfo]) -> BoxFuture<'e, Result<PgStatement, Error>>
            where
                'c: 'e,
            {
                let $this = self;
                async move { $lease.run(|it, _: &&'e ()| it.prepare_with(sql, types)).await }.boxed()
            }
        }
    };
}

executor!(&'c Postgres, |pool| pool.acquire().await?);
executor!(&'c mut Lease, |lease| lease);

impl fmt::Debug for Postgres {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Postgres")
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Lease")
    }
}
