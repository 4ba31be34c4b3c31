//! What the gateway does at each turn of an exec's life.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use sandgate_adapters::{ExecHandle, Guard, Refusal};
use sandgate_policies::Terminal;

use super::open_call::{OpenCall, TakesInput, after_the_fact};
use super::pending::ExecName;
use crate::state::{Process, Start};

#[async_trait]
impl ExecHandle for OpenCall {
    fn started_by(&self) -> &str {
        &self.context.caller().id
    }

    fn env(&self) -> BTreeMap<String, String> {
        let mut env = self.context.gateway.decoys.variables.clone();
        let (Some(credentials), Ok(sandbox)) = (self.context.proxy_credentials(), self.sandbox()) else {
            return env;
        };
        let claims = self.claims(Some(sandbox.id()), String::new());
        env.extend(credentials.for_exec(claims, self.context.caller(), self.id, &self.programs, self.ssh.as_deref()));
        env
    }

    fn guard(&self) -> Option<Guard> {
        self.progress.lock().guard.as_deref().cloned()
    }

    async fn started(&self, name: &str, terminal: bool) -> Result<(), Refusal> {
        self.progress.lock().outcome.process = Some(name.to_owned());
        if terminal {
            self.progress.lock().output.keep_timing();
        }
        let process = match &self.takes_input {
            Some(TakesInput::Commands(exec)) if terminal => Process::Shell(Box::new(Terminal::new(exec))),
            Some(TakesInput::Commands(exec)) => Process::Shell(Box::new(Terminal::piped(exec))),
            Some(TakesInput::Data) => Process::Plain,
            None => return Ok(()),
        };
        let (gateway, start) = (&self.context.gateway, Start { name: name.to_owned(), process, guarded: self.guarded });
        let record = gateway.starts.note(self.sandbox()?.record, start).await.map_err(after_the_fact)?;
        self.progress.lock().sandbox = Some(gateway.vaults.open(record)?);
        Ok(())
    }

    fn await_exit(self: Arc<Self>, process: &str) {
        if let Some(name) = self.name_of(process) {
            self.progress.lock().outcome.process = Some(process.to_owned());
            self.progress.lock().pending_as = Some(name.clone());
            self.context.gateway.pending_execs.insert(name, self.clone());
        }
    }

    fn notices(&self) -> Vec<String> {
        let credentials = self.context.gateway.proxy_credentials.as_ref();
        credentials.map(|credentials| credentials.execs.take_notices(self.id)).unwrap_or_default()
    }

    fn printed(&self, output: &mut dyn FnMut() -> Vec<u8>) {
        self.progress.lock().output.add(self.began.elapsed(), output);
    }

    fn exited(&self, code: i32) {
        let pending_as = {
            let mut progress = self.progress.lock();
            progress.outcome.exit_code = Some(code);
            progress.pending_as.take()
        };
        if let Some(credentials) = &self.context.gateway.proxy_credentials {
            credentials.execs.end(self.id);
        }
        if let Some(name) = pending_as {
            self.context.gateway.pending_execs.exited(&name);
        }
    }
}

impl OpenCall {
    pub(super) fn name_of(&self, process: &str) -> Option<ExecName> {
        let sandbox = self.sandbox().ok()?.id().to_owned();
        Some(ExecName { account: self.provider.account.name.clone(), sandbox, process: process.to_owned() })
    }
}
