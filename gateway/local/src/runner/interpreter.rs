//! A Python process that keeps its variables from one piece of code to the next.

use std::io;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;
use tokio::sync::{Mutex, mpsc};

use super::{Command, Env, Event, Process, Sandbox, Signal, wire};

pub const KERNEL: &str = include_str!("kernel.py");
const MAX_EVENT: usize = 64 << 20;

pub struct Interpreter {
    sandbox: Arc<Sandbox>,
    cwd: String,
    argv: Vec<String>,
    /// Started at first use, and again after it dies.
    kernel: Mutex<Option<Kernel>>,
    process: parking_lot::Mutex<Option<Arc<Process>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", tag = "type")]
pub enum CodeEvent {
    Started {
        count: u64,
    },
    Stdout {
        text: String,
    },
    Stderr {
        text: String,
    },
    /// The value of a final expression, by format: `text`, `html`, `png` and so on.
    Result {
        formats: serde_json::Map<String, serde_json::Value>,
    },
    Error {
        name: String,
        value: String,
        traceback: String,
    },
    Done,
}

struct Kernel {
    process: Arc<Process>,
    output: mpsc::Receiver<Event>,
    unread: Vec<u8>,
}

impl Interpreter {
    pub fn new(sandbox: Arc<Sandbox>, cwd: &str) -> Arc<Self> {
        Self::started_by(sandbox, cwd, ["python3", "-u", "-c", KERNEL].map(String::from).into())
    }

    /// `argv` has to run [`KERNEL`].
    pub fn started_by(sandbox: Arc<Sandbox>, cwd: &str, argv: Vec<String>) -> Arc<Self> {
        let cwd = sandbox.resolve(cwd);
        Arc::new(Self { sandbox, cwd, argv, kernel: Mutex::default(), process: parking_lot::Mutex::default() })
    }

    pub fn cwd(&self) -> &str {
        &self.cwd
    }

    /// Runs `code` after any that came before it. Dropping the receiver interrupts it.
    pub fn run(self: &Arc<Self>, code: String, env: Env) -> mpsc::Receiver<CodeEvent> {
        let (events, receiver) = mpsc::channel(4);
        let interpreter = self.clone();
        tokio::spawn(async move {
            let mut kernel = interpreter.kernel.lock().await;
            if events.is_closed() {
                return;
            }
            if let Err(error) = interpreter.execute(&mut kernel, &code, &env, &events).await {
                interpreter.reset().await;
                *kernel = None;
                let (name, value) = ("InterpreterError".to_owned(), error.to_string());
                let _ = events.send(CodeEvent::Error { name, value, traceback: String::new() }).await;
            }
        });
        receiver
    }

    /// Ends any running code and forgets all variables.
    pub async fn reset(&self) {
        let process = self.process.lock().take();
        if let Some(process) = process {
            let _ = process.signal(Signal::KILL).await;
        }
    }

    async fn execute(
        &self,
        kernel: &mut Option<Kernel>,
        code: &str,
        env: &Env,
        events: &mpsc::Sender<CodeEvent>,
    ) -> io::Result<()> {
        let is_alive = self.process.lock().as_ref().is_some_and(|process| !process.has_exited());
        let kernel = match kernel {
            Some(kernel) if is_alive => kernel,
            _ => kernel.insert(self.start().await?),
        };
        kernel.process.write(&wire::line(&json!({"code": code, "env": env}))?).await?;
        let (mut is_started, mut is_interrupted) = (false, false);
        loop {
            let event = tokio::select! {
                event = kernel.next() => event?,
                () = events.closed(), if is_started && !is_interrupted => {
                    is_interrupted = true;
                    kernel.process.signal(Signal::INT).await?;
                    continue;
                }
            };
            if matches!(event, CodeEvent::Done) {
                return Ok(());
            }
            is_started = true;
            let _ = events.send(event).await;
        }
    }

    async fn start(&self) -> io::Result<Kernel> {
        let command =
            Command { argv: self.argv.clone(), cwd: Some(self.cwd.clone()), stdin: true, ..Command::default() };
        let (process, output) = self.sandbox.spawn(command).await?;
        *self.process.lock() = Some(process.clone());
        Ok(Kernel { process, output, unread: Vec::new() })
    }
}

impl Kernel {
    async fn next(&mut self) -> io::Result<CodeEvent> {
        let mut searched = 0;
        loop {
            if let Some(end) = self.unread.iter().skip(searched).position(|byte| *byte == b'\n') {
                let line: Vec<u8> = self.unread.drain(..=searched + end).collect();
                return Ok(serde_json::from_slice(&line)?);
            }
            searched = self.unread.len();
            match self.output.recv().await {
                Some(Event::Stdout(chunk)) if searched < MAX_EVENT => self.unread.extend_from_slice(&chunk),
                Some(Event::Stdout(_)) => return Err(io::Error::other("the result is larger than 64 MiB")),
                Some(Event::Stderr(_)) => {}
                Some(Event::Exit(_)) | None => return Err(io::Error::other("the interpreter exited")),
            }
        }
    }
}
