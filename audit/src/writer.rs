//! The one writer of a gateway process: it chains records and commits them in groups.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use sandgate_store::Store;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use uuid::Uuid;

use crate::chain::{Chains, Row};
use crate::keys::Signer;
use crate::notary::Notary;
use crate::record::{Columns, DecisionRecord, Outcome, OutcomeRecord, Record};
use crate::redact::Redactor;
use crate::spool::Spool;
use crate::table::Table;

const QUEUE: usize = 65_536;
/// Decisions may take only part of the queue, so that the outcomes of calls under way always find room.
const ROOM_KEPT_FOR_OUTCOMES: usize = QUEUE - 8_192;
const GROUP_RECORDS: usize = 512;
const GROUP_BYTES: usize = 8 << 20;
/// Nobody waits for an outcome, so it waits this long to share a decision's commit.
const OUTCOME_LINGER: Duration = Duration::from_millis(20);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(5);
const SPOOL_AFTER: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct AuditLog {
    queue: mpsc::Sender<Entry>,
    down: watch::Receiver<bool>,
    redactor: Arc<Redactor>,
    notary: Arc<Notary>,
}

#[derive(Debug, thiserror::Error)]
#[error("the audit store is unavailable, and no call is forwarded without a record")]
pub struct Unavailable;

/// A record that is on its way to the store. It gets there even if this is dropped.
pub struct Pending {
    id: Uuid,
    committed: oneshot::Receiver<()>,
    down: watch::Receiver<bool>,
}

/// Proof that a record has been committed. Only [`Pending::committed`] makes one.
pub struct Durable(Uuid);

struct Entry {
    /// `None` only waits for what is ahead of it.
    record: Option<(Columns, String)>,
    committed: Option<oneshot::Sender<()>>,
}

impl AuditLog {
    pub fn start(store: Store, redactor: Redactor, signer: Arc<Signer>) -> Self {
        Self::start_with(store, redactor, signer, None)
    }

    /// With a spool, a record counts as committed once it is there, and reaches the store later.
    pub fn start_with(store: Store, redactor: Redactor, signer: Arc<Signer>, spool: Option<Spool>) -> Self {
        let (queue, entries) = mpsc::channel(QUEUE);
        let (report, down) = watch::channel(false);
        let notary = Arc::new(Notary::new(store.clone(), signer.clone()));
        let spool = spool.map(Arc::new);
        let table = || Table::new(store.clone(), notary.clone());
        if let Some(spool) = &spool {
            tokio::spawn(drain(spool.clone(), table()));
        }
        tokio::spawn(write(table(), spool, Chains::new(signer), entries, report));
        Self { queue, down, redactor: Arc::new(redactor), notary }
    }

    pub fn notary(&self) -> &Notary {
        &self.notary
    }

    pub fn decision(&self, mut record: DecisionRecord) -> Result<Pending, Unavailable> {
        if self.is_down() || self.queue.capacity() < ROOM_KEPT_FOR_OUTCOMES {
            return Err(Unavailable);
        }
        self.redactor.decision(&mut record);
        let (sender, committed) = oneshot::channel();
        let id = record.id;
        self.enqueue(&Record::Decision(Box::new(record)), Some(sender))?;
        Ok(Pending { id, committed, down: self.down.clone() })
    }

    pub fn outcome(&self, id: Uuid, mut outcome: Outcome) {
        for text in outcome.error.iter_mut().chain(&mut outcome.output) {
            self.redactor.redact(text);
        }
        if self.enqueue(&Record::Outcome(OutcomeRecord { id, time: Utc::now(), outcome }), None).is_err() {
            tracing::error!(%id, "the audit queue is full: this call's outcome is lost");
        }
    }

    /// Waits until everything handed in so far is committed.
    pub async fn flush(&self) -> Result<(), Unavailable> {
        let (sender, committed) = oneshot::channel();
        self.queue.try_send(Entry { record: None, committed: Some(sender) }).map_err(|_| Unavailable)?;
        timeout(COMMIT_TIMEOUT, committed).await.map_err(|_| Unavailable)?.map_err(|_| Unavailable)
    }

    pub fn redact(&self, text: &mut String) {
        self.redactor.redact(text);
    }

    pub fn redactor(&self) -> &Redactor {
        &self.redactor
    }

    pub fn is_down(&self) -> bool {
        *self.down.borrow()
    }

    fn enqueue(&self, record: &Record, committed: Option<oneshot::Sender<()>>) -> Result<(), Unavailable> {
        let mut body = Vec::with_capacity(if committed.is_some() { 2048 } else { 256 });
        serde_json::to_writer(&mut body, record).map_err(|_| Unavailable)?;
        let body = String::from_utf8(body).map_err(|_| Unavailable)?;
        self.queue.try_send(Entry { record: Some((record.columns(), body)), committed }).map_err(|_| Unavailable)
    }
}

impl Pending {
    /// Ends once the record is durable, or as soon as the store is known to be down.
    pub async fn committed(mut self) -> Result<Durable, Unavailable> {
        tokio::select! {
            biased;
            committed = self.committed => committed.map(|()| Durable(self.id)).map_err(|_| Unavailable),
            _ = self.down.wait_for(|down| *down) => Err(Unavailable),
        }
    }
}

impl Durable {
    pub fn id(&self) -> Uuid {
        self.0
    }
}

async fn write(
    mut table: Table,
    spool: Option<Arc<Spool>>,
    mut chains: Chains,
    mut entries: mpsc::Receiver<Entry>,
    down: watch::Sender<bool>,
) {
    while let Some(group) = next_group(&mut entries).await {
        let (records, waiting): (Vec<_>, Vec<_>) =
            group.into_iter().map(|entry| (entry.record, entry.committed)).unzip();
        let rows: Vec<Row> =
            records.into_iter().flatten().map(|(columns, body)| chains.append(columns, body)).collect();
        match &spool {
            _ if rows.is_empty() => {}
            Some(spool) => commit_or_spool(&mut table, spool, &rows, &down).await,
            None => commit(&mut table, &rows, &down).await,
        }
        for caller in waiting.into_iter().flatten() {
            let _ = caller.send(());
        }
    }
}

async fn next_group(entries: &mut mpsc::Receiver<Entry>) -> Option<Vec<Entry>> {
    let mut next = Some(entries.recv().await?);
    let linger = Instant::now() + OUTCOME_LINGER;
    let (mut group, mut bytes, mut awaited) = (Vec::new(), 0, false);
    while let Some(entry) = next {
        bytes += entry.record.as_ref().map_or(0, |(_, body)| body.len());
        awaited |= entry.committed.is_some();
        group.push(entry);
        next = if group.len() >= GROUP_RECORDS || bytes >= GROUP_BYTES {
            None
        } else if awaited {
            entries.try_recv().ok()
        } else {
            timeout_at(linger, entries.recv()).await.ok().flatten()
        };
    }
    Some(group)
}

/// Sends the same rows until the store has them. A failed commit may have gone through with only its reply lost, and
/// repeating it unchanged is the one course that neither forks the chain nor stores a record twice.
async fn commit(table: &mut Table, rows: &[Row], down: &watch::Sender<bool>) {
    // A first quick failure is usually a stale connection, and not worth refusing calls for.
    let mut forgiven = false;
    loop {
        let cause = match timeout(COMMIT_TIMEOUT, table.insert(rows)).await {
            Ok(Ok(())) => break,
            Ok(Err(_)) if !std::mem::replace(&mut forgiven, true) => continue,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "timed out".to_owned(),
        };
        if !down.send_replace(true) {
            tracing::error!(%cause, "the audit store is down");
        }
        sleep(RETRY_PAUSE).await;
    }
    if down.send_if_modified(std::mem::take) {
        tracing::info!("the audit store is back");
    }
}

/// While the spool holds anything, new rows queue behind it, so the store gets every chain in order.
async fn commit_or_spool(table: &mut Table, spool: &Spool, rows: &[Row], down: &watch::Sender<bool>) {
    while !(spool.is_empty() && matches!(timeout(SPOOL_AFTER, table.insert(rows)).await, Ok(Ok(())))) {
        let cause = match spool.push(rows).await {
            Ok(true) => break,
            Ok(false) => "it is full".to_owned(),
            Err(error) => error.to_string(),
        };
        if !down.send_replace(true) {
            tracing::error!(%cause, "the audit spool takes no more: calls are refused");
        }
        sleep(RETRY_PAUSE).await;
    }
    down.send_if_modified(std::mem::take);
}

/// A crash between the commit and the removal only makes the same rows be sent again, which stores nothing twice.
async fn drain(spool: Arc<Spool>, mut table: Table) {
    let away = watch::Sender::new(false);
    loop {
        let drained = async {
            let (last, rows) = spool.oldest().await?;
            commit(&mut table, &rows, &away).await;
            spool.remove_through(last).await
        };
        if let Err(error) = drained.await {
            tracing::error!(%error, "cannot drain the audit spool");
            sleep(COMMIT_TIMEOUT).await;
        }
    }
}
