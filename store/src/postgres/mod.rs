//! A pool of connections to Postgres that outlives a failover. Each statement has a deadline, and a connection goes back only
//! after one that succeeded. sqlx's own pool waits for ever on a connection that has gone silent, and has one host.

mod executor;
mod listen;
mod start;
mod target;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use parking_lot::{Mutex, RwLock};
use sqlx::{Error, PgConnection};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use self::target::{Connected, Target};
use crate::{DEADLINE, WAIT_TIMEOUT};

/// A connection that has rested longer is checked before it is used. A check each time would double a commit's cost.
const REST: Duration = Duration::from_millis(100);
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(600);
const LIFE: Duration = Duration::from_secs(1800);
/// For a connection that takes no writes: its server may be a former primary, which its name no longer leads to.
const READ_ONLY_LIFE: Duration = Duration::from_secs(1);
const TOO_MANY_CONNECTIONS: &str = "53300";
const READ_ONLY: &str = "25006";

#[derive(Clone)]
pub struct Postgres {
    server: Arc<Server>,
    pool: Arc<Pool>,
    deadline: Duration,
}

/// What the pools for one URL share.
struct Server {
    target: RwLock<Arc<Target>>,
    is_refusing: AtomicBool,
}

struct Pool {
    places: Arc<Semaphore>,
    /// The most recently used is last.
    idle: Mutex<Vec<Live>>,
    /// It is for searches: none of its statements writes, and none may take more than one of the server's cores.
    only_reads: bool,
}

struct Live {
    connection: PgConnection,
    target: Arc<Target>,
    is_read_only: bool,
    used: Instant,
    ends: Instant,
}

/// One connection, until this is dropped.
pub struct Lease {
    /// `None` while a statement runs, so that one which is given up takes the connection with it.
    live: Option<Live>,
    of: Postgres,
    in_transaction: bool,
    _place: OwnedSemaphorePermit,
}

/// Dropping it closes its connection, which rolls it back.
pub struct Transaction(Lease);

impl Postgres {
    /// Connects only when it is first used.
    pub(crate) fn new(url: &str, size: usize) -> Result<Self, Error> {
        let server = Server { target: Arc::new(Target::parse(url)?).into(), is_refusing: false.into() };
        Ok(Self { server: server.into(), pool: Pool::new(size, false), deadline: DEADLINE })
    }

    pub(crate) fn apart(&self, size: usize, only_reads: bool) -> Self {
        Self { pool: Pool::new(size, only_reads), ..self.clone() }
    }

    pub(crate) fn within(&self, deadline: Duration) -> Self {
        Self { deadline, ..self.clone() }
    }

    /// New connections use this URL, and the old ones are closed as they come free.
    pub(crate) fn follow(&self, url: &str) -> Result<(), Error> {
        if self.target().url != url {
            *self.server.target.write() = Arc::new(Target::parse(url)?);
        }
        Ok(())
    }

    pub(crate) fn is_refusing(&self) -> bool {
        self.server.is_refusing.load(Relaxed)
    }

    pub async fn begin(&self) -> Result<Transaction, Error> {
        let mut lease = self.acquire().await?;
        lease.in_transaction = true;
        sqlx::raw_sql("BEGIN").execute(&mut lease).await?;
        Ok(Transaction(lease))
    }

    pub async fn acquire(&self) -> Result<Lease, Error> {
        let (began, patience) = (Instant::now(), self.deadline.max(WAIT_TIMEOUT));
        let place = timeout(patience, self.pool.places.clone().acquire_owned()).await;
        let place = place.map_err(|_| timed_out("waiting for a free connection", patience))?;
        let _place = place.map_err(|_| Error::PoolClosed)?;
        let live = loop {
            if let Some(live) = self.reuse().await {
                break live;
            }
            match self.open().await {
                // One of the pool's own may come free.
                Err(error) if has_code(&error, TOO_MANY_CONNECTIONS) && began.elapsed() < WAIT_TIMEOUT => {
                    tokio::time::sleep(REST / 2).await;
                }
                opened => break opened?,
            }
        };
        Ok(Lease { live: Some(live), of: self.clone(), in_transaction: false, _place })
    }

    async fn reuse(&self) -> Option<Live> {
        let (target, now) = (self.target(), Instant::now());
        let mut live = {
            let mut idle = self.pool.idle.lock();
            idle.retain(|it| Arc::ptr_eq(&it.target, &target) && now < it.ends && now < it.used + LONGEST_REST);
            idle.pop()?
        };
        if now < live.used + REST {
            return Some(live);
        }
        match timeout(CHECK_TIMEOUT, target::is_read_only(&mut live.connection)).await {
            Ok(Ok(is_read_only)) if is_read_only == live.is_read_only => Some(live),
            // The others have rested longer still.
            _ => {
                self.pool.idle.lock().clear();
                None
            }
        }
    }

    async fn open(&self) -> Result<Live, Error> {
        let target = self.target();
        let connected = target.connect().await;
        self.server.is_refusing.store(connected.is_err(), Relaxed);
        let Connected { mut connection, is_read_only, .. } = connected?;
        if self.pool.only_reads {
            let alone = sqlx::raw_sql("SET max_parallel_workers_per_gather = 0").execute(&mut connection);
            timeout(DEADLINE, alone).await.map_err(|_| timed_out("connecting", DEADLINE))??;
        }
        let life = if is_read_only && !self.pool.only_reads { READ_ONLY_LIFE } else { LIFE };
        Ok(Live { connection, target, is_read_only, used: Instant::now(), ends: Instant::now() + life })
    }

    fn target(&self) -> Arc<Target> {
        self.server.target.read().clone()
    }
}

impl Pool {
    fn new(size: usize, only_reads: bool) -> Arc<Self> {
        Arc::new(Self { places: Arc::new(Semaphore::new(size)), idle: Mutex::default(), only_reads })
    }
}

impl Lease {
    /// Runs one statement within the deadline. The last parameter only says how long `work`'s borrows last.
    pub async fn run<'a, T>(
        &mut self,
        work: impl for<'c> FnOnce(&'c mut PgConnection, &'c &'a ()) -> BoxFuture<'c, Result<T, Error>>,
    ) -> Result<T, Error> {
        let mut live = self.live.take().ok_or(Error::PoolClosed)?;
        let done = timeout(self.of.deadline, work(&mut live.connection, &&())).await;
        let done = done.unwrap_or_else(|_| Err(timed_out("a statement", self.of.deadline)));
        match &done {
            Ok(_) => self.live = Some(Live { used: Instant::now(), ..live }),
            Err(error) if matches!(error, Error::Io(_)) || has_code(error, READ_ONLY) => {
                self.of.pool.idle.lock().clear()
            }
            Err(_) => {}
        }
        done
    }

    /// For a statement whose rows were not all read. Closing its connection stops the server from sending them.
    pub fn close(mut self) {
        self.live = None;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.of.pool.idle.lock().extend(self.live.take().filter(|_| !self.in_transaction));
    }
}

impl Transaction {
    pub async fn commit(mut self) -> Result<(), Error> {
        sqlx::raw_sql("COMMIT").execute(&mut self.0).await?;
        self.0.in_transaction = false;
        Ok(())
    }
}

impl Deref for Transaction {
    type Target = Lease;

    fn deref(&self) -> &Lease {
        &self.0
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut Lease {
        &mut self.0
    }
}

fn has_code(error: &Error, code: &str) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|own| own == code)
}

fn timed_out(what: &str, after: Duration) -> Error {
    Error::Io(std::io::Error::new(std::io::ErrorKind::TimedOut, format!("{what} took more than {after:?}")))
}
