//! The process that lives in a sandbox and serves the runner's calls, one thread for each.

mod children;
mod files;

use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::sync::Arc;

use rustix::process::{DumpableBehavior, Signal};
use serde::Serialize;
use serde_json::Value;

use super::wire::{self, Call, Fault, GUEST_ARGUMENT};
use children::Children;

/// Serves as a sandbox's guest and exits, if the local provider started this process as one. Otherwise returns.
pub fn run_guest_if_asked() {
    let mut arguments = std::env::args_os().skip(1);
    if arguments.next().is_none_or(|argument| argument != GUEST_ARGUMENT) {
        return;
    }
    let outcome = match arguments.next().and_then(|account| account.to_str()?.parse().ok()) {
        Some(account) => restart_as(account),
        None => serve(),
    };
    if let Err(error) = &outcome {
        eprintln!("{error}");
    }
    std::process::exit(outcome.is_err().into());
}

fn restart_as(account: u32) -> io::Result<()> {
    Err(std::process::Command::new(std::env::current_exe()?).arg(GUEST_ARGUMENT).uid(account).gid(account).exec())
}

/// Ends when the runner closes its socket, which also happens when the runner is killed.
fn serve() -> io::Result<()> {
    // Keeps commands from tracing this process or opening its descriptors.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let children = Children::adopt()?;
    while let Ok(sockets) = wire::receive_descriptors(io::stdin()) {
        for socket in sockets {
            let children = children.clone();
            // A call that gets no thread fails alone: its socket closes.
            let _ = std::thread::Builder::new().spawn(move || answer(&socket.into(), &children));
        }
    }
    children.signal_all(Signal::KILL);
    Ok(())
}

fn answer(mut socket: &UnixStream, children: &Arc<Children>) -> io::Result<()> {
    let mut request = String::new();
    BufReader::new(socket).read_line(&mut request)?;
    let reply = match serde_json::from_str(&request)? {
        Call::Spawn(command) => match children.spawn(&command) {
            Ok(child) => {
                send(socket, Ok(Reply { value: child.pid.into(), descriptors: child.descriptors }))?;
                return socket.write_all(&wire::line(&child.exit.recv().map_err(io::Error::other)?)?);
            }
            Err(fault) => Err(fault),
        },
        Call::Ping => value("ping", Ok(())),
        Call::Signal { pid, signal } => value("signal", named(signal).and_then(|it| children.signal(pid, it))),
        Call::SignalAll { signal } => value("signal", named(signal).map(|it| children.signal_all(it))),
        Call::Open { path } => descriptor(&path, files::open(&path)),
        Call::OpenAs { path, mode } => descriptor(&path, files::open_as(&path, &mode)),
        Call::Create { path, labels } => descriptor(&path, files::create(&path, &labels)),
        Call::Stat { path } => value(&path, files::stat(path.as_ref())),
        Call::List { path, depth } => value(&path, files::list(path.as_ref(), depth)),
        Call::MakeDir { path } => value(&path, files::make_dir(&path)),
        Call::Rename { from, to } => value(&from, files::rename(&from, &to)),
        Call::Remove { path } => value(&path, files::remove(&path)),
        Call::Connect { port } => {
            let loopback = [IpAddr::from(Ipv6Addr::LOCALHOST), Ipv4Addr::LOCALHOST.into()];
            descriptor("connect", TcpStream::connect(loopback.map(|ip| SocketAddr::new(ip, port)).as_slice()))
        }
        Call::Listen { port } => descriptor("listen", TcpListener::bind((Ipv4Addr::LOCALHOST, port))),
    };
    send(socket, reply)
}

struct Reply {
    value: Value,
    descriptors: Vec<OwnedFd>,
}

fn value(subject: &str, result: io::Result<impl Serialize>) -> Result<Reply, Fault> {
    let value = result.and_then(|value| Ok(serde_json::to_value(value)?));
    Ok(Reply { value: value.map_err(|error| Fault::new(subject, &error))?, descriptors: Vec::new() })
}

fn descriptor(subject: &str, result: io::Result<impl Into<OwnedFd>>) -> Result<Reply, Fault> {
    Ok(Reply { value: Value::Null, descriptors: vec![result.map_err(|error| Fault::new(subject, &error))?.into()] })
}

fn send(mut socket: &UnixStream, reply: Result<Reply, Fault>) -> io::Result<()> {
    let descriptors: Vec<_> = reply.iter().flat_map(|reply| &reply.descriptors).map(AsFd::as_fd).collect();
    wire::send_descriptors(socket, &descriptors)?;
    socket.write_all(&wire::line(&reply.map(|reply| reply.value))?)
}

fn named(signal: i32) -> io::Result<Signal> {
    Signal::from_named_raw(signal).ok_or_else(|| io::ErrorKind::InvalidInput.into())
}
