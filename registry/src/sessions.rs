//! People's sessions in the console. They live in the store alone, so one that has ended has ended on every replica.

use chrono::{DateTime, Utc};
use sandgate_store::on_pool;

use crate::{Error, Registry};

pub struct Session {
    /// A hash of the cookie.
    pub id: String,
    pub person: String,
    /// What the person signed in with, sealed, and a hash of it.
    pub credential: String,
    pub basis: String,
    pub expires: DateTime<Utc>,
}

impl Registry {
    /// Ends the person's sessions that have another basis, such as the groups that they were in before.
    pub async fn begin_session(&self, session: &Session) -> Result<(), Error> {
        let Session { id, person, credential, basis, expires } = session;
        let end = "DELETE FROM sessions WHERE (person = $1 AND basis <> $2) OR expires < $3";
        let insert = "INSERT INTO sessions (person, basis, credential, id, expires) VALUES ($1, $2, $3, $4, $5)";
        on_pool!(&self.store, |pool| {
            sqlx::query(end).bind(person).bind(basis).bind(Utc::now().timestamp_micros()).execute(pool).await?;
            let insert = sqlx::query(insert).bind(person).bind(basis).bind(credential);
            insert.bind(id).bind(expires.timestamp_micros()).execute(pool).await?;
        });
        Ok(())
    }

    /// The credential of a session that has neither ended nor expired.
    pub async fn session(&self, id: &str) -> Result<Option<String>, Error> {
        let (statement, now) = ("SELECT credential FROM sessions WHERE id = $1 AND expires > $2", Utc::now());
        Ok(on_pool!(&self.store, |pool| {
            sqlx::query_scalar(statement).bind(id).bind(now.timestamp_micros()).fetch_optional(pool).await?
        }))
    }

    pub async fn end_session(&self, id: &str) -> Result<(), Error> {
        let statement = "DELETE FROM sessions WHERE id = $1";
        Ok(on_pool!(&self.store, |pool| sqlx::query(statement).bind(id).execute(pool).await.map(drop))?)
    }
}
