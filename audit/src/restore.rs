//! Records that the database was restored from a backup.

use chrono::{DateTime, TimeDelta, Utc};
use sandgate_store::{Store, on_pool};

use crate::Error;
use crate::checkpoint::RETENTION;
use crate::keys::Signer;
use crate::month::Month;
use crate::notice::{Notice, Restore, Statement};

/// After this, a checkpoint from between `backup` and now no longer shows the records that it signed as cut off.
pub async fn restored(store: &Store, signer: &Signer, backup: DateTime<Utc>, reason: String) -> Result<(), Error> {
    let restore = Restore { backup, time: Utc::now(), reason };
    if backup >= restore.time {
        return Err(Error::Invalid("the backup's time must be in the past".into()));
    }
    let statement = "SELECT chain, coalesce((SELECT max(seq) FROM audit_records r WHERE r.chain = c.chain), 0)
                     FROM audit_checkpoints c WHERE month >= $1 AND chain <> $2 GROUP BY chain";
    let lengths: Vec<(String, i64)> = on_pool!(store, |pool| {
        sqlx::query_as(statement).bind(restore.first_month()).bind(RETENTION).fetch_all(pool).await?
    });
    let statement = Statement::Restored { restore, lengths: lengths.into_iter().collect() };
    Ok(Notice::sign(signer, &statement).save(store).await?)
}

impl Restore {
    /// The first whose chains could still have grown after the backup.
    pub(crate) fn first_month(&self) -> String {
        Month::of(self.backup.checked_sub_signed(TimeDelta::days(1)).unwrap_or_default().timestamp_micros()).to_string()
    }

    /// Whether a checkpoint may have been signed in the time that was lost. Its own time is in whole seconds.
    pub(crate) fn covers(&self, month: &str, signed: &str) -> bool {
        let lost = self.backup.timestamp()..=self.time.timestamp();
        *month >= *self.first_month()
            && signed.parse().is_ok_and(|time: DateTime<Utc>| lost.contains(&time.timestamp()))
    }
}
