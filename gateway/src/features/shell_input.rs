//! Input to a running process. A shell's is decided line by line, so the gateway has to know what it has been sent so
//! far. That is kept with the sandbox, where every replica finds it, and a lock there puts inputs in order.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use sandgate_adapters::{Input, Refusal, off_runtime_if_long};
use sandgate_policies::{Command, Exec, Operation, PolicySet, Terminal};
use tokio_util::task::TaskTracker;

use crate::state::{OpenSandbox, Process, Prompt, Vault, Vaults, store_failed};

/// How long a lock is waited for, from when it was taken. Its holder may have died.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// An unlock that the store fails is tried again after each of these, or the shell's state would be lost.
const UNLOCK_PAUSES_IN_MS: [u64; 8] = [0, 100, 400, 1_000, 3_000, 10_000, 30_000, 60_000];

pub struct ShellInput {
    pub vaults: Vaults,
    pub tasks: TaskTracker,
}

/// What an input amounts to.
pub struct Reading {
    /// Any lines that it makes a shell run, and `sendInput`.
    pub operations: Vec<Operation>,
    /// To be taken before the input is sent to a shell.
    pub lock: Option<InputLock>,
    /// The lines that a program is taken to read in place of the shell.
    pub answers: Vec<String>,
}

/// One input's hold on a shell. Dropping it lets the next go.
pub struct InputLock {
    vaults: Vaults,
    tasks: TaskTracker,
    sandbox: OpenSandbox,
    process: String,
    is_taken: bool,
    /// What the shell has been sent, as far as is known. `None` when that cannot be known any more.
    known: Option<Box<Terminal>>,
    with_input: Box<Terminal>,
    /// Where it differs from `known`.
    if_refused: Option<Box<Terminal>>,
    /// Before the input until that is delivered, and after it.
    prompts: [Prompt; 2],
}

impl ShellInput {
    /// Leaves `sandbox` as it was when the input was read.
    pub async fn read(
        &self,
        sandbox: Option<&mut OpenSandbox>,
        input: &Input,
        policies: &PolicySet,
    ) -> Result<Reading, Refusal> {
        let sent = Operation::SendInput { bytes: input.data.len() as u64 };
        let reading = |lines: Vec<Exec>, lock| Reading {
            operations: lines.into_iter().map(Operation::Exec).chain([sent]).collect(),
            lock,
            answers: Vec::new(),
        };
        let Some(sandbox) = sandbox else { return Ok(reading(unknown(input), None)) };
        self.wait_until_free(sandbox, &input.process).await?;
        Ok(match sandbox.vault.process(&input.process) {
            Some(Process::Plain) => reading(Vec::new(), None),
            Some(Process::Shell(known)) => {
                let (next, mut lines) = off_runtime_if_long(input.data.len(), || known.feed(&input.data));
                if input.eof {
                    lines.extend(next.close());
                }
                let before = sandbox.vault.prompts.get(&input.process).copied().unwrap_or_default();
                let mut after = before;
                let answers = off_runtime_if_long(input.data.len(), || after.answers(&lines, policies));
                let lock = InputLock {
                    vaults: self.vaults.clone(),
                    tasks: self.tasks.clone(),
                    sandbox: sandbox.clone(),
                    process: input.process.clone(),
                    is_taken: false,
                    known: Some(known.clone()),
                    with_input: Box::new(next),
                    if_refused: Some(Box::new(known.refused(&input.data))).filter(|refused| refused != known),
                    prompts: [before, after],
                };
                Reading { answers, ..reading(lines, Some(lock)) }
            }
            Some(Process::Busy) | None => reading(unknown(input), None),
        })
    }

    async fn wait_until_free(&self, sandbox: &mut OpenSandbox, process: &str) -> Result<(), Refusal> {
        if matches!(sandbox.vault.process(process), Some(Process::Plain)) {
            return Ok(());
        }
        let began = Instant::now();
        loop {
            *sandbox = self.vaults.refresh(sandbox).await?;
            let is_busy = matches!(sandbox.vault.process(process), Some(Process::Busy));
            let has_lapsed = sandbox.vault.busy_since(process).is_some_and(|since| since + LOCK_TIMEOUT < Utc::now());
            if !is_busy || has_lapsed || began.elapsed() >= LOCK_TIMEOUT {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(2) + began.elapsed() / 4).await;
        }
    }
}

/// The process may be a shell, in the middle of any line. The text stays out of the record.
fn unknown(input: &Input) -> Vec<Exec> {
    if input.data.is_empty() {
        return Vec::new();
    }
    vec![Exec::new(Command::Opaque(format!("input to process {:.100}, whose state is not known", input.process)))]
}

impl InputLock {
    /// False if the sandbox's record changed after the input was read.
    pub async fn take(&mut self) -> Result<bool, Refusal> {
        let mut record = Arc::unwrap_or_clone(self.sandbox.record.clone());
        let mut vault = Vault::clone(&self.sandbox.vault);
        vault.set_process(&self.process, Some(Process::Busy));
        record.sealed = self.vaults.seal(&vault, &record.provider, self.sandbox.id())?;
        if let Some(stored) = self.vaults.registry.replace_sandbox(&record).await.map_err(store_failed)? {
            self.sandbox.record = stored;
            self.is_taken = true;
        }
        Ok(self.is_taken)
    }

    /// Has the shell's state note a refused input. False if the sandbox's record changed after the input was read.
    pub async fn refuse(&mut self) -> Result<bool, Refusal> {
        let Some(refused) = self.if_refused.take() else { return Ok(true) };
        self.known = Some(refused);
        self.take().await
    }

    pub fn delivered(&mut self) {
        self.known = Some(self.with_input.clone());
        self.prompts[0] = self.prompts[1];
    }

    pub fn perhaps_delivered(&mut self) {
        self.known = None;
    }
}

impl Drop for InputLock {
    fn drop(&mut self) {
        if self.is_taken {
            let state = self.known.take().map(Process::Shell);
            self.tasks.spawn(unlock(
                self.vaults.clone(),
                self.sandbox.clone(),
                self.process.clone(),
                state,
                self.prompts[0],
            ));
        }
    }
}

async fn unlock(vaults: Vaults, locked: OpenSandbox, process: String, state: Option<Process>, prompt: Prompt) {
    let Ok(locked) = vaults.open(locked.record) else { return };
    for pause in UNLOCK_PAUSES_IN_MS {
        tokio::time::sleep(Duration::from_millis(pause)).await;
        let unlocked = vaults.edit(&locked.record, |_, vault| {
            // An earlier try may have gone through with only its reply lost, and the shell moved on since.
            if vault.busy_since(&process) == locked.vault.busy_since(&process) {
                vault.prompts.insert(process.clone(), prompt);
                vault.set_process(&process, state.clone());
            }
        });
        if unlocked.await.is_ok() {
            return;
        }
    }
    tracing::warn!(sandbox = locked.id(), "cannot unlock a shell: its later input will count as opaque");
}
