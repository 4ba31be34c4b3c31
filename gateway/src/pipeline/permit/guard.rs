//! What a call in a guarded sandbox needs between its record and the provider: the guard in place, an exec's settings for
//! it, and a decision on wherever a link would lead a file call.

use std::collections::BTreeMap;
use std::time::Duration;

use sandgate_adapters::{Caller, Guard, Guest, Inside, Refusal, inert};
use sandgate_audit::{Guarded, may_mask_value};
use sandgate_guard_protocol::{Launch, Presence, WatchList};
use sandgate_policies::Operation;
use sandgate_scanner::is_secret_name;

use super::{OpenCall, Permit};
use crate::config::GuardMode;
use crate::features::guard::{self, Files};
use crate::pipeline::decide::Ruling;
use crate::pipeline::{decide, record};
use crate::state::OpenSandbox;

/// Linux takes at most 128 KiB in one variable. A guard with no list waits for the gateway to send it.
const LONGEST_WATCH_LIST: usize = 64 << 10;
const INSTALL_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Needs {
    /// It runs something, under the guard or not.
    runs: bool,
    launch: Option<Launching>,
    files: Vec<Operation>,
}

pub struct Launching {
    /// `None` for a sandbox that is yet to be made.
    watch: Option<WatchList>,
    env: BTreeMap<String, String>,
}

impl Needs {
    pub fn of(Ruling { context, policies, question, findings, .. }: &Ruling) -> Option<Box<Self>> {
        let mut files = Vec::new();
        if context.guarded_files(context.sandbox()).is_some() {
            files.extend(question.operations.iter().filter(|it| matches!(it, Operation::File { .. })).cloned());
        }
        let runs = findings.launches && findings.guarded.is_some();
        let launch = (runs && findings.guarded != Some(Guarded::Unguarded)).then(|| {
            let env = question.operations.iter().find_map(|operation| match operation {
                Operation::Exec(exec) => Some(exec.env.clone()),
                _ => None,
            });
            let of_sandbox = || context.sandbox.as_ref().map(|sandbox| sandbox.vault.env.clone());
            let watch = context.sandbox.is_some().then(|| policies.watch_list(question));
            Launching { watch, env: env.or_else(of_sandbox).unwrap_or_default() }
        });
        (runs || !files.is_empty()).then(|| Box::new(Self { runs, launch, files }))
    }
}

impl Permit {
    /// Must succeed before the adapter gets the call.
    pub(in crate::pipeline) async fn satisfy_guard(&self) -> Result<(), Refusal> {
        let needs = self.call.progress.lock().needs.take();
        match needs {
            Some(needs) => Box::pin(self.satisfy(*needs)).await,
            None => Ok(()),
        }
    }

    async fn satisfy(&self, Needs { runs, launch, files }: Needs) -> Result<(), Refusal> {
        // A create's own command gets its settings once there is a sandbox to name in them.
        if self.call.sandbox().is_err() {
            self.call.progress.lock().launching = launch.map(Box::new);
            return Ok(());
        }
        let installed = self.install().await;
        if runs && !self.call.makes_something {
            installed?;
        }
        if let Some(launch) = launch {
            self.call.prepare_launch(launch)?;
        }
        if files.is_empty() { Ok(()) } else { self.follow_links(&files).await }
    }

    /// Does nothing unless the sandbox is waiting for the guard. Only the call that finds it missing gets an error for that.
    pub(super) async fn install(&self) -> Result<(), Refusal> {
        let (Ok(sandbox), Some(guest), Some(program)) =
            (self.call.sandbox(), self.guest(), self.call.context.guard_program())
        else {
            return Ok(());
        };
        if sandbox.record.details.guard != Some(Presence::Pending) {
            return Ok(());
        }
        let found = tokio::time::timeout(INSTALL_TIMEOUT, guest.install(&self.inside(&sandbox), program)).await;
        let found = found.unwrap_or_else(|_| Err(Refusal::failed("the sandbox did not answer in time")));
        let found = found.map_err(|cause| Refusal::failed(format!("the guard cannot be installed: {cause}")))?;
        // Of two calls that install it at once, the first one's finding stands.
        let keep = |known: &mut Option<Presence>| {
            if *known == Some(Presence::Pending) {
                *known = Some(found.clone());
            }
        };
        self.call.edit(|record, _| keep(&mut record.details.guard)).await?;
        let (account, mode) = (&self.call.provider.account, self.call.context.gateway.config.guard.mode);
        match &self.call.sandbox()?.record.details.guard {
            Some(Presence::Missing { why })
                if mode == GuardMode::Enforce && !account.accept_gaps.contains(guard::GAP) =>
            {
                Err(Refusal::forbidden(guard::missing(&account.name, why)))
            }
            // The call was decided as if the guard would be there.
            Some(Presence::Missing { why }) => {
                Err(Refusal::unavailable(format!("the guard does not work here: {why}. Try again")))
            }
            _ => Ok(()),
        }
    }

    async fn follow_links(&self, operations: &[Operation]) -> Result<(), Refusal> {
        let sandbox = self.call.sandbox()?;
        let Some(files) = self.call.context.guarded_files(Some(&sandbox.record)) else { return Ok(()) };
        let candidates = files.candidates(operations);
        let lookups: Vec<_> = candidates.iter().map(|candidate| candidate.lookup.clone()).collect();
        let real_paths = files.guest.resolve(&self.inside(&sandbox), files.installed(), &lookups).await?;
        let elsewhere = files.elsewhere(&candidates, real_paths);
        if !elsewhere.is_empty() {
            record(decide(self.part(), elsewhere.into()).await).await?;
        }
        Ok(())
    }

    fn guest(&self) -> Option<&dyn Guest> {
        self.call.provider.adapter.guest()
    }

    fn inside<'a>(&'a self, sandbox: &'a OpenSandbox) -> Inside<'a> {
        let call = self.call.context.parent.unwrap_or(self.id()).to_string();
        Inside { link: self, sandbox: sandbox.id(), call, env: inert(sandbox.vault.env.keys()) }
    }
}

impl OpenCall {
    pub(super) fn prepare_launch(&self, Launching { watch, env }: Launching) -> Result<(), Refusal> {
        let (sandbox, gateway) = (self.sandbox()?, &self.context.gateway);
        let credentials =
            gateway.proxy_credentials.as_ref().ok_or_else(|| Refusal::failed("there is no egress port"))?;
        let guest = self.provider.adapter.guest();
        let files = guest.map(|guest| Files { guest, sandbox: &sandbox.record.details });
        let installed = files.as_ref().and_then(Files::installed).cloned();
        if files.is_some() && installed.is_none() && !self.makes_something {
            return Err(Refusal::failed("the guard is not installed"));
        }
        let enforces = self.guarded == Some(Guarded::Enforce);
        let is_secret = |(name, value): &(&String, &String)| is_secret_name(name) && may_mask_value(value);
        let launch = Launch {
            gateway: credentials.address,
            more_addresses: credentials.more_addresses(),
            port_key: Some(gateway.keys.port_key()?),
            token: credentials.guard_token(self.claims(Some(sandbox.id()), String::new()), self.id, enforces)?,
            enforces,
            watch: watch.filter(|list| serde_json::to_vec(list).is_ok_and(|it| it.len() <= LONGEST_WATCH_LIST)),
            closed_ports: guest.map(|guest| guest.closed_ports().to_vec()).unwrap_or_default(),
            protected_paths: files.as_ref().map(Files::protected_paths).unwrap_or_default(),
            state: installed.as_ref().map(|guard| guard.state.clone()),
            run_as: None,
            mechanism: None,
            env: Default::default(),
            secret_variables: env.iter().filter(is_secret).map(|(name, _)| name.clone()).collect(),
        };
        self.progress.lock().guard = Some(Box::new(Guard { installed, launch, env }));
        Ok(())
    }
}
