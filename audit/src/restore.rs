//! Records that the database was restored from a backup.

use chrono::{DateTime, TimeDelta, Utc};
use sandgate_store::Store;

use crate::Error;
use crate::checkpoint::chain_lengths;
use crate::keys::Signer;
use crate::month::Month;
use crate::notice::{Notice, Restore, Statement};

/// After this, a checkpoint from between `backup` and now no longer shows the records that it signed as cut off.
pub async fn restored(store: &Store, signer: &Signer, backup: DateTime<Utc>, reason: String) -> Result<(), Error> {
    let restore = Restore { backup, time: Utc::now(), reason };
    if backup >= restore.time {
        return Err(Error::Invalid("the backup's time must be in the past".into()));
    }
    let chains = chain_lengths(store, "month >= $1", &restore.first_month()).await?;
    let lengths = chains.into_iter().map(|(_, chain, length)| (chain, length)).collect();
    let statement = Statement::Restored { restore, lengths };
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
