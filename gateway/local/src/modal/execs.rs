//! A command in a Modal sandbox, whose input and output are addressed by byte offset.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use tokio::sync::Mutex;

use super::messages::{Terminal, Written};
use crate::runner::{Command, Event, Log, Process, Sandbox, TerminalSize};
use crate::web::Failure;

/// The program that the SDKs run for every file call, and the script that does its work here.
const FILE_PROGRAM: &str = "/__modal/.bin/modal-sandbox-fs-tools";
const FILE_TOOL: &str = include_str!("file_tool.py");

pub struct Exec {
    pub log: Arc<Log>,
    /// `None` once it has exited, which frees its descriptors.
    process: parking_lot::Mutex<Option<Arc<Process>>>,
    pub written: Mutex<Written>,
}

impl Exec {
    pub async fn start(
        sandbox: &Arc<Sandbox>,
        mut command: Command,
        terminal: Option<&Terminal>,
        merges_stderr: bool,
        timeout_secs: u32,
    ) -> Result<Arc<Self>, Failure> {
        if command.argv.first().is_some_and(|program| program == FILE_PROGRAM) {
            // Like the real tool, it is made of nothing that a command in the sandbox can change.
            command.argv.splice(..1, ["python3", "-I", "-c", FILE_TOOL].map(String::from));
            command.env.insert("PATH".into(), sandbox.system_path().into());
        }
        let fit = |cells: u32| cells.try_into().unwrap_or(u16::MAX);
        command.terminal = terminal.map(|it| TerminalSize { cols: fit(it.cols), rows: fit(it.rows) });
        command.stdin = true;
        let (process, mut events) = sandbox.spawn(command).await.map_err(Failure::invalid)?;
        if timeout_secs > 0 {
            process.kill_after(Duration::from_secs(timeout_secs.into()));
        }
        let exec = Arc::new(Self { log: Arc::default(), process: Some(process).into(), written: Mutex::default() });
        let recorded = exec.clone();
        tokio::spawn(async move {
            while let Some(event) = events.recv().await {
                match event {
                    Event::Stderr(data) if !merges_stderr => recorded.log.push(Log::STDERR, data),
                    Event::Stdout(data) | Event::Stderr(data) => recorded.log.push(Log::STDOUT, data),
                    Event::Exit(exit) => recorded.log.finish(exit),
                }
            }
            recorded.process.lock().take();
        });
        Ok(exec)
    }

    /// Bytes before the offset reached so far are a retry's, and are skipped.
    pub async fn write(&self, offset: Option<u64>, data: &[u8], eof: bool) -> Result<(), Failure> {
        let mut written = self.written.lock().await;
        let repeated = written.bytes.checked_sub(offset.unwrap_or(written.bytes));
        let repeated = repeated.ok_or_else(|| Failure::invalid("the offset leaves a gap in the input"))?;
        let fresh = data.get(repeated as usize..).unwrap_or_default();
        // What a process leaves unread is dropped, as in a pipe.
        let process = self.process.lock().clone();
        if let Some(process) = process {
            let _ = process.write(fresh).await;
            if eof {
                process.close_input().await;
            }
        }
        written.bytes += fresh.len() as u64;
        written.closed |= eof;
        Ok(())
    }

    /// One stream's output from `offset` on, each piece with its own offset.
    pub fn read(&self, is_stderr: bool, offset: u64) -> impl Stream<Item = (u64, Bytes)> + Send + use<> {
        let channel = if is_stderr { Log::STDERR } else { Log::STDOUT };
        self.log.follow(0).filter_map(move |frame| {
            let skip = offset.saturating_sub(frame.offset);
            let is_wanted = frame.channel == channel && skip < frame.data.len() as u64;
            std::future::ready(is_wanted.then(|| (frame.offset + skip, frame.data.slice(skip as usize..))))
        })
    }
}
