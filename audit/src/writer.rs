//! The one writer of a gateway process: it chains records and commits them in groups.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use sandgate_store::{DEADLINE, Store};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use uuid::Uuid;

use crate::alerts::Alerts;
use crate::chain::{Chains, Row};
use crate::keys::Signer;
use crate::notary::Notary;
use crate::oversized;
use crate::pace::Pace;
use crate::record::{Columns, DecisionRecord, Outcome, OutcomeRecord, Record};
use crate::redact::Redactor;
use crate::spool::Spool;
use crate::table::Table;

const QUEUE: usize = 65_536;
/// Decisions may take only part of the queue, so that the outcomes of calls under way always find room.
const ROOM_KEPT_FOR_OUTCOMES: usize = QUEUE - 8_192;
/// Records longer than this share [`QUEUE_BYTES`], so that they cannot take the room of ordinary ones.
const LONG_RECORD: usize = 8 << 10;
const QUEUE_BYTES: usize = 64 << 20;
const GROUP_RECORDS: usize = 512;
const GROUP_BYTES: usize = 8 << 20;
/// Nobody waits for an outcome, so it waits this long to share a decision's commit.
const OUTCOME_LINGER: Duration = Duration::from_millis(20);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// Each try at a commit gets twice as long as the last, in case it is only slow, and then starts over.
const DOUBLINGS: u32 = 4;
const SPOOL_AFTER: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct AuditLog {
    queue: mpsc::Sender<Entry>,
    room: Arc<Semaphore>,
    down: watch::Receiver<bool>,
    redactor: Arc<Redactor>,
    notary: Arc<Notary>,
    alerts: Arc<Alerts>,
    pace: Arc<Pace>,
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
    _room: Option<OwnedSemaphorePermit>,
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
        let table = || Table::new(&store, notary.clone());
        if let Some(spool) = &spool {
            tokio::spawn(drain(spool.clone(), table()));
        }
        let pace = Arc::<Pace>::default();
        tokio::spawn(write(table(), spool, Chains::new(signer), entries, report, pace.clone()));
        let alerts = Alerts::start(store.clone());
        Self {
            queue,
            room: Semaphore::new(QUEUE_BYTES).into(),
            down,
            redactor: Arc::new(redactor),
            notary,
            alerts,
            pace,
        }
    }

    pub fn alerts(&self) -> &Alerts {
        &self.alerts
    }

    /// What a commit takes at the least: mostly the way to the store, and its disk.
    pub fn quickest_commit(&self) -> Duration {
        self.pace.quickest()
    }

    pub fn notary(&self) -> &Notary {
        &self.notary
    }

    pub fn decision(&self, mut record: DecisionRecord) -> Result<Pending, Unavailable> {
        if self.is_down() || self.queue.capacity() < ROOM_KEPT_FOR_OUTCOMES {
            return Err(Unavailable);
        }
        oversized::abridge(&mut record, &self.redactor);
        self.redactor.decision(&mut record);
        self.alerts.raise(&record);
        let (sender, committed) = oneshot::channel();
        let id = record.id;
        self.enqueue(&Record::Decision(Box::new(record)), Some(sender))?;
        Ok(Pending { id, committed, down: self.down.clone() })
    }

    pub fn outcome(&self, id: Uuid, mut outcome: Outcome) {
        // Captured output is redacted already, and its frames count on its length.
        let files = outcome.files.iter_mut().flat_map(|file| std::iter::once(&mut file.path).chain(&mut file.content));
        for text in outcome.error.iter_mut().chain(files) {
            self.redactor.redact(text);
        }
        let enqueue =
            |outcome| self.enqueue(&Record::Outcome(Box::new(OutcomeRecord { id, time: Utc::now(), outcome })), None);
        let is_long = outcome.output.is_some() || outcome.files.iter().any(|file| file.content.is_some());
        let whole = is_long.then(|| enqueue(outcome.clone()));
        outcome.lighten();
        if whole.is_none_or(|sent| sent.is_err()) && enqueue(outcome).is_err() {
            tracing::error!(%id, "the audit queue is full: this call's outcome is lost");
        }
    }

    /// Waits until everything handed in so far is committed.
    pub async fn flush(&self) -> Result<(), Unavailable> {
        let (sender, committed) = oneshot::channel();
        self.queue.try_send(Entry { record: None, committed: Some(sender), _room: None }).map_err(|_| Unavailable)?;
        timeout(FLUSH_TIMEOUT, committed).await.map_err(|_| Unavailable)?.map_err(|_| Unavailable)?;
        self.alerts.save().await.map_err(|_| Unavailable)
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
        let room = |bytes: usize| self.room.clone().try_acquire_many_owned(bytes.min(QUEUE_BYTES) as u32);
        let _room = (body.len() > LONG_RECORD).then(|| room(body.len())).transpose().map_err(|_| Unavailable)?;
        self.queue.try_send(Entry { record: Some((record.columns(), body)), committed, _room }).map_err(|_| Unavailable)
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
    pace: Arc<Pace>,
) {
    while let Some(group) = next_group(&mut entries).await {
        let (records, waiting): (Vec<_>, Vec<_>) =
            group.into_iter().map(|entry| (entry.record, entry.committed)).unzip();
        let rows: Vec<Row> =
            records.into_iter().flatten().map(|(columns, body)| chains.append(columns, body)).collect();
        let began = Instant::now();
        match &spool {
            _ if rows.is_empty() => {}
            Some(spool) => commit_or_spool(&mut table, spool, &rows, &down).await,
            None => commit(&mut table, &rows, &down).await,
        }
        if !rows.is_empty() {
            pace.observe(began.elapsed());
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
    let (mut forgiven, mut time_outs) = (false, 0);
    loop {
        let (began, deadline) = (Instant::now(), DEADLINE * (1 << (time_outs % DOUBLINGS)));
        let Err(cause) = table.insert(rows, deadline).await else { break };
        time_outs += u32::from(began.elapsed() >= deadline);
        if !std::mem::replace(&mut forgiven, true) {
            continue;
        }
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
    while !(spool.is_empty() && matches!(timeout(SPOOL_AFTER, table.insert(rows, DEADLINE)).await, Ok(Ok(())))) {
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
            sleep(FLUSH_TIMEOUT).await;
        }
    }
}
