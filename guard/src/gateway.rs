//! The supervisor's connection to the gateway: its watch list, its answers, and the reports that it is owed. Nothing here
//! makes a command wait, except for an answer.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use sandgate_guard_protocol::{
    AUTHORITY, Event, FromGateway, FromGuard, LONGEST_MESSAGE, Launch, Mechanism, Refusal, Request, WatchList,
};

use crate::hashes::Unhashed;
use crate::notices::Notices;
use crate::port::{CONNECT_TIMEOUT, Port, SILENCE};
use crate::settings::LaunchFile;

const REPORT_EVERY: Duration = Duration::from_secs(1);
const EVENTS_IN_A_REPORT: usize = 1_000;
/// Kept while the gateway cannot be reached.
const MOST_EVENTS: usize = 50_000;
/// A refusal stands this long, so that a loop which meets it does not flood the log.
const REFUSAL_LIFE: Duration = Duration::from_secs(2);

pub struct Gateway {
    pub notices: Notices,
    pub unhashed: Unhashed,
    /// The egress port, and the token for it.
    login: Mutex<(Port, String)>,
    /// Set for a resident process.
    resident: Option<Resident>,
    mechanism: Mechanism,
    connection: Mutex<Option<Arc<Connection>>>,
    watch: Mutex<Option<Arc<WatchList>>>,
    refused: Mutex<HashMap<Vec<Request>, Instant>>,
    last_ask: AtomicU64,
    backlog: Mutex<Backlog>,
    /// Held while a report is on its way, so that the supervisor does not end under it.
    reporting: Mutex<()>,
    is_detached: AtomicBool,
    /// The provider's file calls that are known to be over.
    ended_calls: Mutex<HashSet<String>>,
}

struct Resident {
    file: Mutex<LaunchFile>,
    command: Pid,
    enforces: bool,
    /// How often it has been handed over to a later call.
    turn: AtomicU64,
}

struct Connection {
    stream: Mutex<UnixStream>,
    /// Who waits for which answer. `None` once the connection has ended.
    waiting: Mutex<Option<HashMap<u64, mpsc::Sender<Option<Refusal>>>>>,
}

#[derive(Default)]
struct Backlog {
    events: Vec<Event>,
    dropped: u64,
}

/// A panic ends the process, so no lock is ever left half way.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gateway {
    pub fn new(settings: &Launch, mechanism: Mechanism, notices: Notices, file: Option<(LaunchFile, Pid)>) -> Self {
        let enforces = settings.enforces;
        Self {
            notices,
            unhashed: Unhashed::default(),
            login: Mutex::new((Port::of(settings), settings.token.clone())),
            resident: file.map(|(file, command)| Resident { file: file.into(), command, enforces, turn: 0.into() }),
            mechanism,
            connection: Mutex::default(),
            watch: Mutex::new(settings.watch.clone().map(Arc::new)),
            refused: Mutex::default(),
            last_ask: AtomicU64::new(0),
            backlog: Mutex::default(),
            reporting: Mutex::default(),
            is_detached: AtomicBool::new(false),
            ended_calls: Mutex::default(),
        }
    }

    /// For a resident process: from now on asks and reports for the call that the gateway last handed it to.
    pub fn follow_launch_file(&'static self) {
        let Some(resident) = &self.resident else { return };
        let mut file = lock(&resident.file);
        let Some(newer) = file.newer() else { return };
        // A filter cannot be changed. The provider starts the process again, in the new mode.
        if newer.enforces != resident.enforces {
            let _ = kill_process(resident.command, Signal::KILL);
        }
        self.report_hashes(Duration::ZERO);
        let mut connection = lock(&self.connection);
        if let Some(old) = connection.take() {
            let backlog = Mutex::new(std::mem::take(&mut *lock(&self.backlog)));
            let _ = std::thread::Builder::new().spawn(move || old.report(&backlog).map(|()| old.close_when_answered()));
        }
        *lock(&self.login) = (Port::of(&newer), newer.token);
        *lock(&self.watch) = newer.watch.map(Arc::new);
        lock(&self.refused).clear();
        self.notices.forget();
        resident.turn.fetch_add(1, Relaxed);
    }

    /// Tells one call's reports from those of the call before it.
    pub fn turn(&self) -> u64 {
        self.resident.as_ref().map_or(0, |resident| resident.turn.load(Relaxed))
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
        match self.ask(|id| FromGuard::Ask { id, requests: requests.to_vec() }) {
            Ok(None) => return true,
            Ok(Some(refusal)) => self.notices.tell(&refusal.cause, &refusal.message),
            Err(error) => self.tell_lost(&error),
        }
        let mut refused = lock(&self.refused);
        refused.retain(|_, since| since.elapsed() < REFUSAL_LIFE);
        refused.insert(requests.to_vec(), Instant::now());
        false
    }

    /// Waits until a file call is over. False if the gateway cannot say.
    pub fn await_end(&'static self, call: &str) -> bool {
        let answer = self.ask(|id| FromGuard::Await { id, call: call.into() });
        let has_ended = answer.inspect_err(|error| self.tell_lost(error)).is_ok_and(|refusal| refusal.is_none());
        lock(&self.ended_calls).extend(has_ended.then(|| call.to_owned()));
        has_ended
    }

    pub fn has_ended(&self, call: &str) -> bool {
        lock(&self.ended_calls).contains(call)
    }

    pub fn report(&self, event: Event) {
        let mut backlog = lock(&self.backlog);
        if backlog.events.len() < MOST_EVENTS { backlog.events.push(event) } else { backlog.dropped += 1 }
    }

    fn report_hashes(&self, quiet: Duration) {
        self.unhashed.take(quiet).into_iter().for_each(|event| self.report(event));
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
            self.follow_launch_file();
            // These may never end.
            if self.resident.is_some() || self.is_detached.load(Relaxed) {
                self.report_hashes(REPORT_EVERY);
            }
            let _ = self.send_reports();
        }
    }

    /// Sends what is left, and waits for the gateway to have read it.
    pub fn finish(&'static self) {
        self.report_hashes(Duration::ZERO);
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
        self.notices.tell(
            "lost",
            &format!("the guard cannot reach the gateway ({error}), so what needs its decision is refused."),
        );
    }

    fn ask(&'static self, question: impl FnOnce(u64) -> FromGuard) -> io::Result<Option<Refusal>> {
        // So that the log has the programs that led to a decision before it has the decision.
        let connection = self.send_reports()?;
        let id = self.last_ask.fetch_add(1, Relaxed) + 1;
        let (waiter, answer) = mpsc::channel();
        lock(&connection.waiting).as_mut().ok_or(io::ErrorKind::ConnectionAborted)?.insert(id, waiter);
        connection.send(&question(id))?;
        answer.recv().map_err(|_| io::ErrorKind::ConnectionAborted.into())
    }

    fn send_reports(&'static self) -> io::Result<Arc<Connection>> {
        let _reporting = lock(&self.reporting);
        let connection = self.connection()?;
        connection.report(&self.backlog).map(|()| connection)
    }

    fn connection(&'static self) -> io::Result<Arc<Connection>> {
        let mut current = lock(&self.connection);
        match current.clone().filter(|connection| lock(&connection.waiting).is_some()) {
            Some(connection) => Ok(connection),
            None => Ok(current.insert(self.connect()?).clone()),
        }
    }

    fn connect(&'static self) -> io::Result<Arc<Connection>> {
        let (port, token) = lock(&self.login).clone();
        let mut stream = port.connect(Some(SILENCE))?;
        stream.set_read_timeout(Some(CONNECT_TIMEOUT))?;
        stream.set_write_timeout(Some(SILENCE))?;
        let head =
            format!("CONNECT {AUTHORITY} HTTP/1.1\r\nhost: {AUTHORITY}\r\nproxy-authorization: Bearer {token}\r\n\r\n");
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
    fn report(&self, backlog: &Mutex<Backlog>) -> io::Result<()> {
        loop {
            let (events, dropped) = {
                let mut backlog = lock(backlog);
                let count = backlog.events.len().min(EVENTS_IN_A_REPORT);
                (backlog.events.drain(..count).collect::<Vec<_>>(), std::mem::take(&mut backlog.dropped))
            };
            let count = events.len() as u64 + dropped;
            if count == 0 {
                return Ok(());
            }
            self.send(&FromGuard::Report { events, dropped }).inspect_err(|_| lock(backlog).dropped += count)?;
        }
    }

    fn close_when_answered(&self) {
        // A question may be about to be sent.
        std::thread::sleep(REPORT_EVERY);
        while lock(&self.waiting).as_ref().is_some_and(|waiting| !waiting.is_empty()) {
            std::thread::sleep(REPORT_EVERY);
        }
        let _ = lock(&self.stream).shutdown(Shutdown::Write);
    }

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
