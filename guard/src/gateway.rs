//! The supervisor's connection to the gateway: its watch list, its answers, and the reports that it is owed. Nothing here
//! makes a command wait, except for an answer.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use sandgate_guard_protocol::{
    AUTHORITY, Event, FromGateway, FromGuard, LONGEST_MESSAGE, Launch, Mechanism, Refusal, Request, WatchList,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A gateway that acknowledges nothing for this long is lost. One that only thinks, or waits for an approval, is not.
const SILENCE: Duration = Duration::from_secs(20);
const REPORT_EVERY: Duration = Duration::from_secs(1);
const EVENTS_IN_A_REPORT: usize = 1_000;
/// Kept while the gateway cannot be reached.
const MOST_EVENTS: usize = 50_000;
/// A refusal stands this long, so that a loop which meets it does not flood the log.
const REFUSAL_LIFE: Duration = Duration::from_secs(2);
const MOST_NOTICES: usize = 20;

pub struct Gateway {
    address: SocketAddr,
    token: String,
    mechanism: Mechanism,
    connection: Mutex<Option<Arc<Connection>>>,
    watch: Mutex<Option<Arc<WatchList>>>,
    refused: Mutex<HashMap<Vec<Request>, Instant>>,
    last_ask: AtomicU64,
    backlog: Mutex<Backlog>,
    /// Held while a report is on its way, so that the supervisor does not end under it.
    reporting: Mutex<()>,
    is_detached: AtomicBool,
    notices: Mutex<Notices>,
}

struct Connection {
    stream: Mutex<TcpStream>,
    /// Who waits for which answer. `None` once the connection has ended.
    waiting: Mutex<Option<HashMap<u64, mpsc::Sender<Option<Refusal>>>>>,
}

#[derive(Default)]
struct Backlog {
    events: Vec<Event>,
    dropped: u64,
}

struct Notices {
    /// The command's, until it ends. A guard that only observes has nothing to tell it.
    stderr: Option<Arc<File>>,
    told: HashSet<String>,
}

/// A panic ends the process, so no lock is ever left half way.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gateway {
    pub fn new(settings: &Launch, mechanism: Mechanism, stderr: OwnedFd) -> Self {
        Self {
            address: settings.gateway,
            token: settings.token.clone(),
            mechanism,
            connection: Mutex::default(),
            watch: Mutex::new(settings.watch.clone().map(Arc::new)),
            refused: Mutex::default(),
            last_ask: AtomicU64::new(0),
            backlog: Mutex::default(),
            reporting: Mutex::default(),
            is_detached: AtomicBool::new(false),
            notices: Mutex::new(Notices {
                stderr: settings.enforces.then(|| Arc::new(stderr.into())),
                told: HashSet::new(),
            }),
        }
    }

    /// `None` if the launch had none, and the gateway cannot be reached for it.
    pub fn watch_list(&'static self) -> Option<Arc<WatchList>> {
        let known = || lock(&self.watch).clone();
        known().or_else(|| self.connection().inspect_err(|error| self.tell_lost(error)).ok().and_then(|_| known()))
    }

    /// Waits for the decision, and tells the command's stderr of a refusal.
    pub fn allows(&'static self, requests: &[Request]) -> bool {
        if lock(&self.refused).get(requests).is_some_and(|since| since.elapsed() < REFUSAL_LIFE) {
            return false;
        }
        match self.ask(requests) {
            Ok(None) => return true,
            Ok(Some(refusal)) => self.tell(&refusal.cause, &refusal.message),
            Err(error) => self.tell_lost(&error),
        }
        let mut refused = lock(&self.refused);
        refused.retain(|_, since| since.elapsed() < REFUSAL_LIFE);
        refused.insert(requests.to_vec(), Instant::now());
        false
    }

    pub fn report(&self, event: Event) {
        let mut backlog = lock(&self.backlog);
        if backlog.events.len() < MOST_EVENTS { backlog.events.push(event) } else { backlog.dropped += 1 }
    }

    /// Writes a line to the command's stderr, once for each cause.
    pub fn tell(&self, cause: &str, message: &str) {
        let stderr = {
            let mut notices = lock(&self.notices);
            let is_new = notices.told.len() < MOST_NOTICES && notices.told.insert(cause.to_owned());
            notices.stderr.clone().filter(|_| is_new)
        };
        if let Some(stderr) = stderr {
            let end = if stderr.is_terminal() { "\r\n" } else { "\n" };
            let _ = (&*stderr).write_all(format!("Sandgate: {message}{end}").as_bytes());
        }
    }

    /// Lets go of the command's stderr, which its provider waits to see closed.
    pub fn command_ended(&self) {
        lock(&self.notices).stderr = None;
    }

    /// The command has left processes running, which are to keep their network.
    pub fn detached(&'static self) {
        self.is_detached.store(true, Relaxed);
        let _ = self.connection().and_then(|connection| connection.send(&FromGuard::Detached));
    }

    /// Also keeps the connection up, since a new watch list comes over it.
    pub fn keep_reporting(&'static self) {
        loop {
            let _ = self.connection();
            std::thread::sleep(REPORT_EVERY);
            let _ = self.send_reports();
        }
    }

    /// Sends what is left, and waits for the gateway to have read it.
    pub fn finish(&'static self) {
        let Ok(connection) = self.send_reports() else { return };
        let (waiter, ended) = mpsc::channel();
        if let Some(waiting) = &mut *lock(&connection.waiting) {
            waiting.insert(0, waiter);
            let _ = lock(&connection.stream).shutdown(Shutdown::Write);
        } else {
            return;
        }
        let _ = ended.recv_timeout(CONNECT_TIMEOUT);
    }

    fn tell_lost(&self, error: &io::Error) {
        self.tell(
            "lost",
            &format!("the guard cannot reach the gateway ({error}), so what needs its decision is refused."),
        );
    }

    fn ask(&'static self, requests: &[Request]) -> io::Result<Option<Refusal>> {
        // So that the log has the programs that led to a decision before it has the decision.
        let connection = self.send_reports()?;
        let id = self.last_ask.fetch_add(1, Relaxed) + 1;
        let (waiter, answer) = mpsc::channel();
        lock(&connection.waiting).as_mut().ok_or(io::ErrorKind::ConnectionAborted)?.insert(id, waiter);
        connection.send(&FromGuard::Ask { id, requests: requests.to_vec() })?;
        answer.recv().map_err(|_| io::ErrorKind::ConnectionAborted.into())
    }

    fn send_reports(&'static self) -> io::Result<Arc<Connection>> {
        let _reporting = lock(&self.reporting);
        let connection = self.connection()?;
        loop {
            let (events, dropped) = {
                let mut backlog = lock(&self.backlog);
                let count = backlog.events.len().min(EVENTS_IN_A_REPORT);
                (backlog.events.drain(..count).collect::<Vec<_>>(), std::mem::take(&mut backlog.dropped))
            };
            let count = events.len() as u64 + dropped;
            if count == 0 {
                return Ok(connection);
            }
            connection
                .send(&FromGuard::Report { events, dropped })
                .inspect_err(|_| lock(&self.backlog).dropped += count)?;
        }
    }

    fn connection(&'static self) -> io::Result<Arc<Connection>> {
        let mut current = lock(&self.connection);
        match current.clone().filter(|connection| lock(&connection.waiting).is_some()) {
            Some(connection) => Ok(connection),
            None => Ok(current.insert(self.connect()?).clone()),
        }
    }

    fn connect(&'static self) -> io::Result<Arc<Connection>> {
        let mut stream = TcpStream::connect_timeout(&self.address, CONNECT_TIMEOUT)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(CONNECT_TIMEOUT))?;
        stream.set_write_timeout(Some(SILENCE))?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, SILENCE / 2)?;
        sockopt::set_tcp_keepintvl(&stream, SILENCE / 4)?;
        sockopt::set_tcp_user_timeout(&stream, SILENCE.as_millis() as u32)?;
        let head = format!(
            "CONNECT {AUTHORITY} HTTP/1.1\r\nhost: {AUTHORITY}\r\nproxy-authorization: Bearer {}\r\n\r\n",
            self.token
        );
        stream.write_all(head.as_bytes())?;
        let mut lines = BufReader::new(stream.try_clone()?).lines();
        let mut next_line = || lines.next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()));
        let status = next_line()?;
        if status.split(' ').nth(1) != Some("200") {
            return Err(io::Error::other(format!("it answered {status:.60}")));
        }
        while !next_line()?.is_empty() {}

        let connection = Arc::new(Connection { stream: Mutex::new(stream), waiting: Mutex::new(Some(HashMap::new())) });
        let watch_version = lock(&self.watch).as_ref().map(|watch| watch.version.clone());
        let needs_watch_list = watch_version.is_none();
        connection.send(&FromGuard::Hello { mechanism: self.mechanism, watch_version })?;
        if self.is_detached.load(Relaxed) {
            connection.send(&FromGuard::Detached)?;
        }
        if needs_watch_list {
            self.take(&connection, &next_line()?)?;
        }
        lock(&connection.stream).set_read_timeout(None)?;
        let reading = connection.clone();
        std::thread::Builder::new().spawn(move || {
            let _ = lines.try_for_each(|line| self.take(&reading, &line?));
            *lock(&reading.waiting) = None;
        })?;
        Ok(connection)
    }

    fn take(&self, connection: &Connection, line: &str) -> io::Result<()> {
        match serde_json::from_str(line)? {
            FromGateway::Watch(watch) => {
                *lock(&self.watch) = Some(Arc::new(watch));
                lock(&self.refused).clear();
            }
            FromGateway::Answer { id, refusal } => {
                if let Some(waiter) = lock(&connection.waiting).as_mut().and_then(|waiting| waiting.remove(&id)) {
                    let _ = waiter.send(refusal);
                }
            }
        }
        Ok(())
    }
}

impl Connection {
    fn send(&self, message: &FromGuard) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        if line.len() >= LONGEST_MESSAGE {
            return Err(io::Error::other("the request is over 8 MiB"));
        }
        line.push(b'\n');
        let mut stream = lock(&self.stream);
        // Half a line would garble the next.
        stream.write_all(&line).inspect_err(|_| drop(stream.shutdown(Shutdown::Both)))
    }
}
