//! One sandbox's life: start, pause, snapshot, expiry and end.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::process::Child;
use tokio_util::task::AbortOnDropHandle;

use super::wire::{self, Call, Fault};
use super::{Env, Firewall, Runner, Snapshot, Spec, storage};

const MAX_REPLY: u64 = 64 << 20;
const MAX_LIFETIME: Duration = Duration::from_secs(365 * 24 * 3600);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Sandbox {
    id: String,
    user: &'static str,
    home: String,
    root: PathBuf,
    runner: Arc<Runner>,
    env: Mutex<Env>,
    firewall: Arc<Mutex<Firewall>>,
    state: Mutex<State>,
    control: Mutex<Option<Arc<UnixStream>>>,
    /// Locked for the whole of each change of state.
    guest: tokio::sync::Mutex<Option<Guest>>,
    deadline: Mutex<Option<(DateTime<Utc>, AbortOnDropHandle<()>)>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    /// Its processes are frozen.
    Paused,
    /// It has files but no processes.
    Stopped,
    Destroyed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Expiry {
    Pause,
    Destroy,
}

struct Guest {
    process: Child,
    _egress: Option<AbortOnDropHandle<()>>,
}

pub(super) struct Reply<T> {
    pub value: T,
    pub descriptors: Vec<OwnedFd>,
    pub rest: BufReader<UnixStream>,
}

impl Sandbox {
    pub(super) fn new(runner: Arc<Runner>, root: PathBuf, Spec { id, user, env, .. }: Spec<'_>) -> Arc<Self> {
        Arc::new(Self {
            id,
            user,
            home: runner.jail.home(&root, user),
            root,
            runner,
            env: Mutex::new(env),
            firewall: Arc::default(),
            state: Mutex::new(State::Stopped),
            control: Mutex::default(),
            guest: tokio::sync::Mutex::default(),
            deadline: Mutex::default(),
        })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn state(&self) -> State {
        *self.state.lock()
    }

    /// The variables that each new command gets, beyond the defaults.
    pub fn env(&self) -> Env {
        self.env.lock().clone()
    }

    /// A `PATH` with none of the sandbox's own directories.
    pub fn system_path(&self) -> &str {
        &self.runner.jail.search_path
    }

    pub fn change_env(&self, set: Env, unset: &[String]) {
        let mut env = self.env.lock();
        env.retain(|name, _| !unset.contains(name));
        env.extend(set);
    }

    /// Holds for new connections.
    pub fn set_firewall(&self, rules: Firewall) {
        *self.firewall.lock() = rules;
    }

    /// Makes `path` absolute: `~` and relative paths start at the home.
    pub fn resolve(&self, path: &str) -> String {
        // Unisolated, the home is elsewhere on this machine, and its usual name should still lead there.
        let in_home = ["~", &format!("/home/{}", self.user)]
            .into_iter()
            .find_map(|home| path.strip_prefix(home).filter(|rest| rest.is_empty() || rest.starts_with('/')));
        let path = in_home.map_or(path, |rest| rest.trim_start_matches('/'));
        PathBuf::from(&self.home).join(path).components().collect::<PathBuf>().to_string_lossy().into_owned()
    }

    /// Starts a stopped sandbox, or resumes a paused one.
    pub async fn start(&self) -> io::Result<()> {
        let mut guest = self.guest.lock().await;
        match self.state() {
            State::Running => {}
            State::Paused => self.signal_all(Signal::CONT).await?,
            State::Stopped => *guest = Some(self.boot().await?),
            State::Destroyed => return Err(not_running()),
        }
        *self.state.lock() = State::Running;
        Ok(())
    }

    pub async fn pause(&self) -> io::Result<()> {
        let _changing = self.guest.lock().await;
        if self.state() == State::Running {
            self.signal_all(Signal::STOP).await?;
            *self.state.lock() = State::Paused;
        }
        Ok(())
    }

    /// Ends every process and keeps the files.
    pub async fn stop(&self) {
        self.halt(State::Stopped).await;
    }

    pub async fn destroy(self: &Arc<Self>) {
        let sandbox = self.clone();
        // A task, so that the files go even if the caller does not wait.
        let _ = tokio::spawn(async move {
            sandbox.halt(State::Destroyed).await;
            sandbox.deadline.lock().take();
            storage::remove(&sandbox.root).await;
            sandbox.runner.forget(&sandbox.id);
        })
        .await;
    }

    pub async fn snapshot(self: &Arc<Self>) -> io::Result<Snapshot> {
        let sandbox = self.clone();
        // A task, so that a caller who leaves cannot leave the sandbox frozen.
        tokio::spawn(async move {
            let _changing = sandbox.guest.lock().await;
            if sandbox.state() != State::Running {
                return sandbox.runner.storage.snapshot(&sandbox.root).await;
            }
            sandbox.signal_all(Signal::STOP).await?;
            let snapshot = sandbox.runner.storage.snapshot(&sandbox.root).await;
            sandbox.signal_all(Signal::CONT).await?;
            snapshot
        })
        .await?
    }

    /// Replaces any earlier deadline.
    pub fn expire_in(self: &Arc<Self>, lifetime: Duration, expiry: Expiry) {
        let lifetime = lifetime.min(MAX_LIFETIME);
        let sandbox = self.clone();
        let timer = tokio::spawn(async move {
            tokio::time::sleep(lifetime).await;
            match expiry {
                Expiry::Pause => drop(sandbox.pause().await),
                Expiry::Destroy if sandbox.state() == State::Running => sandbox.destroy().await,
                Expiry::Destroy => {}
            }
        });
        *self.deadline.lock() = Some((Utc::now() + lifetime, AbortOnDropHandle::new(timer)));
    }

    pub fn deadline(&self) -> Option<DateTime<Utc>> {
        self.deadline.lock().as_ref().map(|(time, _)| *time)
    }

    /// Dials a port on the sandbox's loopback.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let stream = std::net::TcpStream::from(self.descriptor(Call::Connect { port }).await?);
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        TcpStream::from_std(stream)
    }

    pub(super) fn environment(&self) -> Env {
        self.runner.jail.environment(&self.home, self.user).into_iter().chain(self.env()).collect()
    }

    pub(super) async fn call<T: DeserializeOwned>(&self, call: Call) -> io::Result<Reply<T>> {
        let control = self.control.lock().clone().ok_or_else(not_running)?;
        let exchange = async {
            let (near, far) = std::os::unix::net::UnixStream::pair()?;
            control.async_io(Interest::WRITABLE, || wire::send_descriptors(&*control, &[far.as_fd()])).await?;
            drop((far, control));
            near.set_nonblocking(true)?;
            let mut socket = UnixStream::from_std(near)?;
            socket.write_all(&wire::line(&call)?).await?;
            let descriptors = socket.async_io(Interest::READABLE, || wire::receive_descriptors(&socket)).await?;
            io::Result::Ok((descriptors, BufReader::new(socket)))
        };
        let (descriptors, mut rest) = exchange.await.map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => not_running(),
            _ => error,
        })?;
        let value = read_line::<Result<T, Fault>>(&mut rest).await??;
        Ok(Reply { value, descriptors, rest })
    }

    pub(super) async fn ask<T: DeserializeOwned>(&self, call: Call) -> io::Result<T> {
        Ok(self.call(call).await?.value)
    }

    pub(super) async fn descriptor(&self, call: Call) -> io::Result<OwnedFd> {
        self.call::<()>(call).await?.descriptors.pop().ok_or_else(|| io::Error::other("too many open files"))
    }

    async fn boot(&self) -> io::Result<Guest> {
        let (control, guests_end) = std::os::unix::net::UnixStream::pair()?;
        let mut command = self.runner.jail.prepare(&self.root, self.user)?;
        // Its own group keeps a Ctrl-C at the terminal from reaching it before the runner has cleaned up.
        command.env_clear().process_group(0);
        let process = command.stdin(OwnedFd::from(guests_end)).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        drop(command);
        control.set_nonblocking(true)?;
        *self.control.lock() = Some(Arc::new(UnixStream::from_std(control)?));
        if let Err(error) = self.ask::<()>(Call::Ping).await {
            self.control.lock().take();
            let complaint = process.wait_with_output().await?.stderr;
            return Err(io::Error::other(format!("{error}: {}", String::from_utf8_lossy(&complaint).trim())));
        }
        let Some(proxy) = self.runner.egress_proxy else { return Ok(Guest { process, _egress: None }) };
        let listener = std::net::TcpListener::from(self.descriptor(Call::Listen { port: proxy.port() }).await?);
        listener.set_nonblocking(true)?;
        let relay = tokio::spawn(relay(TcpListener::from_std(listener)?, proxy, self.firewall.clone()));
        Ok(Guest { process, _egress: Some(AbortOnDropHandle::new(relay)) })
    }

    async fn halt(&self, state: State) {
        let mut guest = self.guest.lock().await;
        if self.state() != State::Destroyed {
            *self.state.lock() = state;
        }
        if let Some(control) = self.control.lock().take() {
            let _ = rustix::net::shutdown(&*control, rustix::net::Shutdown::Both);
        }
        if let Some(mut guest) = guest.take()
            && tokio::time::timeout(STOP_TIMEOUT, guest.process.wait()).await.is_err()
        {
            tracing::warn!("sandbox {} is slow to end", self.id);
            // Its processes may still be at work on its files, so it must not start again.
            *self.state.lock() = State::Destroyed;
        }
    }

    async fn signal_all(&self, signal: Signal) -> io::Result<()> {
        self.ask(Call::SignalAll { signal: signal.as_raw() }).await
    }
}

pub(super) async fn read_line<T: DeserializeOwned>(socket: &mut BufReader<UnixStream>) -> io::Result<T> {
    let mut line = Vec::new();
    if socket.take(MAX_REPLY).read_until(b'\n', &mut line).await? == 0 {
        return Err(not_running());
    }
    Ok(serde_json::from_slice(&line)?)
}

/// Carries connections from the sandbox's loopback to the egress proxy.
async fn relay(listener: TcpListener, proxy: SocketAddr, firewall: Arc<Mutex<Firewall>>) {
    loop {
        let Ok((mut inside, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        if !firewall.lock().admits(proxy.ip()) {
            continue;
        }
        tokio::spawn(async move {
            let mut outside = TcpStream::connect(proxy).await?;
            inside.set_nodelay(true)?;
            outside.set_nodelay(true)?;
            tokio::io::copy_bidirectional(&mut inside, &mut outside).await
        });
    }
}

fn not_running() -> io::Error {
    io::Error::new(io::ErrorKind::NotConnected, "the sandbox is not running")
}
