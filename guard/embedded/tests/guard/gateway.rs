//! A gateway that refuses whatever its watch list holds, but for what a test has it allow.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use sandgate_guard_protocol::{Event, FromGateway, FromGuard, Pattern, Refusal, Request, Test, WatchList};

pub struct Gateway {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

pub struct State {
    pub watch: WatchList,
    pub allows: fn(&Request) -> bool,
    pub asked: Vec<Request>,
    pub events: Vec<Event>,
    pub detached: usize,
    /// The file calls that a guard waits for, with the id of its question and its connection.
    pub awaited: Vec<(String, u64, TcpStream)>,
    /// Every guard that has connected, and how many of them have left.
    guards: Vec<TcpStream>,
    left: usize,
    is_away: bool,
}

pub fn pattern(text: &str) -> Pattern {
    Pattern(text.split('*').map(str::to_owned).collect())
}

impl Gateway {
    pub fn start(home: &str) -> Self {
        let vault = Test::Any(vec![Test::Path(pattern(&format!("{home}/vault/*"))), Test::Path(pattern("*/.keys/*"))]);
        let (read, write, delete) = (vault.clone(), vault.clone(), vault);
        let watch = WatchList {
            version: "1".into(),
            exec: Test::Name(pattern("blocked*")),
            read,
            write,
            delete,
            list: Test::NEVER,
        };
        let (asked, events, guards, awaited) = Default::default();
        let state =
            State { watch, allows: |_| false, asked, events, awaited, detached: 0, guards, left: 0, is_away: false };
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(state)));
        let gateway = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten().filter(|_| !state.lock().unwrap().is_away) {
                let state = state.clone();
                std::thread::spawn(move || serve(stream, &state));
            }
        });
        gateway
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Once every guard has sent its last report.
    pub fn settled(&self) -> MutexGuard<'_, State> {
        self.wait_until(|state| state.left > 0 && state.left == state.guards.len());
        self.state()
    }

    pub fn wait_until(&self, holds: impl Fn(&State) -> bool) {
        let began = Instant::now();
        while !holds(&self.state()) {
            assert!(began.elapsed() < Duration::from_secs(30), "it never happened");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn send_watch_list(&self, watch: WatchList) {
        self.wait_until(|state| !state.guards.is_empty());
        for guard in &self.state().guards {
            send(guard, &FromGateway::Watch(watch.clone()));
        }
    }

    pub fn end_file_calls(&self) {
        for (_, id, guard) in &self.state().awaited {
            send(guard, &FromGateway::Answer { id: *id, refusal: None });
        }
    }

    pub fn go_away(&self) {
        let mut state = self.state();
        state.is_away = true;
        for guard in &state.guards {
            let _ = guard.shutdown(Shutdown::Both);
        }
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    stream.set_nodelay(true).unwrap();
    let mut lines = BufReader::new(stream.try_clone().unwrap()).lines().map_while(Result::ok);
    let head: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
    if !head.contains(&"proxy-authorization: Bearer the-guards-token".to_owned()) {
        return;
    }
    let _ = stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n");
    state.lock().unwrap().guards.push(stream.try_clone().unwrap());
    for line in lines {
        let mut state = state.lock().unwrap();
        match serde_json::from_str(&line).unwrap() {
            FromGuard::Hello { watch_version: None, .. } => send(&stream, &FromGateway::Watch(state.watch.clone())),
            FromGuard::Hello { .. } => {}
            FromGuard::Ask { id, requests } => {
                let refusal = Refusal { cause: "the rule".into(), message: "refused by the rule".into() };
                send(
                    &stream,
                    &FromGateway::Answer { id, refusal: Some(refusal).filter(|_| !requests.iter().all(state.allows)) },
                );
                state.asked.extend(requests);
            }
            FromGuard::Await { id, call } => state.awaited.push((call, id, stream.try_clone().unwrap())),
            FromGuard::Report { events, .. } => state.events.extend(events),
            FromGuard::Detached => state.detached += 1,
        }
    }
    let _ = stream.shutdown(Shutdown::Both);
    state.lock().unwrap().left += 1;
}

fn send(mut stream: &TcpStream, message: &FromGateway) {
    let _ = stream.write_all(format!("{}\n", serde_json::to_string(message).unwrap()).as_bytes());
}
