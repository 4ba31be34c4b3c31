//! An exec's life: it is launched, starts, prints and exits. Adapters reach an [`ExecHandle`] only through here.
//!
//! A notice is a line for an exec's stderr about a connection that the egress proxy refused. A provider may tell of an
//! exec's output and of its end in separate calls, in either order, so notices can outlive their exec.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandgate_guard_protocol::{Installed, LAUNCH_VARIABLE, RunAs};
use sandgate_policies::Command;

use crate::{ExecHandle, Link, Refusal};

pub type Env = BTreeMap<String, String>;

/// What the provider is to be sent, in place of what the agent sent.
pub struct Launch<C> {
    pub command: C,
    pub env: Env,
    pub exec: Execution,
}

/// The forms that a provider takes a command in: an argv, a provider's own kind of shell line, or [`AsIs`].
pub trait CommandForm {
    /// The same command, started by the guard at this path.
    fn under(self, guard: &str) -> Self;
}

impl CommandForm for Vec<String> {
    fn under(self, guard: &str) -> Self {
        [vec![guard.to_owned(), "run".to_owned()], self].concat()
    }
}

impl CommandForm for AsIs {
    fn under(self, _: &str) -> Self {
        self
    }
}

/// A command that the adapter cannot rewrite, such as a shell or an interpreter that the provider picks. Its call must
/// not say that it takes the guard, unless something else has the provider start it under that.
pub struct AsIs;

/// A program and its arguments. A provider may hand them to a shell or to `nice`, which would take some first words for
/// an option, an assignment or a keyword, and then run a later word.
pub fn argv(words: Vec<String>) -> Result<Command, Refusal> {
    const KEYWORDS: &str = "! { [[ case coproc for function if select until while";
    let program = words.first().map_or("", String::as_str);
    let assigns = program.split('/').next().is_some_and(|start| start.contains('='));
    if program.starts_with('-') || assigns || KEYWORDS.split(' ').any(|keyword| keyword == program) {
        return Err(Refusal::invalid(
            "a command's first word must name a program, and not be an option, an assignment or a shell keyword",
        ));
    }
    Ok(Command::Argv(words))
}

/// Prepares the exec that `link` was given for. Whatever the gateway adds to a command or its variables is added here.
pub fn launch<C: CommandForm>(link: &dyn Link, command: C, env: Env) -> Launch<C> {
    launch_as(link, command, env, |_| None)
}

/// The same, at a provider that can start the guard as root. `run_as` is called if there is a guard, and has to arrange
/// that if it names a user.
pub fn launch_as<C: CommandForm>(
    link: &dyn Link,
    mut command: C,
    mut env: Env,
    run_as: impl FnOnce(&Installed) -> Option<RunAs>,
) -> Launch<C> {
    let exec = Execution::of(link);
    env.extend(exec.0.env());
    if let Some(guard) = exec.0.guard()
        && let Some(installed) = &guard.installed
    {
        command = command.under(&installed.path);
        let run_as = run_as(installed);
        guard.add_to(&mut env, run_as);
    }
    Launch { command, env, exec }
}

/// One exec. Its outcome stays open while a copy of this is held.
#[derive(Clone)]
pub struct Execution(Arc<dyn ExecHandle>);

impl Execution {
    /// For a call that has nothing to [`launch`]: it follows a process, or its provider takes no variables.
    pub fn of(link: &dyn Link) -> Self {
        Self(link.exec())
    }

    /// The exec that an earlier call left running under this name, if this replica has it.
    pub fn pending(link: &dyn Link, process: &str) -> Option<Self> {
        link.sandboxes().pending_exec(process).map(Self)
    }

    /// For code that runs in a process which is there already, and so has nothing to [`launch`].
    pub fn proxy_variables(&self) -> Env {
        self.0.env()
    }

    pub fn is_guarded(&self) -> bool {
        self.0.guard().is_some()
    }

    pub fn started_by(&self) -> &str {
        self.0.started_by()
    }

    /// Input for it will come under this name. Call it before the agent can learn the name.
    pub async fn started(&self, process: &str, has_terminal: bool) -> Result<(), Refusal> {
        self.0.started(process, has_terminal).await
    }

    /// It has [`started`](Self::started), and another call will tell of its end.
    pub async fn detached(&self, process: &str, has_terminal: bool) -> Result<(), Refusal> {
        self.started(process, has_terminal).await?;
        self.await_exit(process);
        Ok(())
    }

    /// The same, for a process that takes no input.
    pub fn await_exit(&self, process: &str) {
        self.0.clone().await_exit(process);
    }

    /// Every adapter reports output here. `read` is called only if the output is wanted, as decoding it has a cost.
    pub fn output<B: Into<Vec<u8>>>(&self, mut read: impl FnMut() -> B) {
        self.0.printed(&mut || read().into());
    }

    /// Takes the notices so far.
    pub fn notices(&self) -> Option<String> {
        Some(self.0.notices().concat()).filter(|text| !text.is_empty())
    }

    /// Leaves any notices to whoever relays its output.
    pub fn exited(&self, code: i64) {
        self.0.exited(code as i32);
    }

    /// It has exited, and the reply that says so has room for these last notices.
    #[must_use]
    pub fn finish(&self, code: i64) -> Option<String> {
        let notices = self.notices();
        self.exited(code);
        notices
    }
}

/// An exec that an earlier call started has exited.
pub fn exited(link: &dyn Link, process: &str, code: i64) {
    link.sandboxes().exec_exited(process, code as i32);
}

/// A pending exec has exited, and its output is read by another call, which gets its notices from [`take_notices`].
pub async fn exited_elsewhere(link: &dyn Link, process: &str, code: i64) -> Result<(), Refusal> {
    let notices = Execution::pending(link, process).and_then(|exec| exec.notices());
    exited(link, process, code);
    match notices {
        Some(notices) => hold_notices(link, process, notices).await,
        None => Ok(()),
    }
}

pub async fn hold_notices(link: &dyn Link, process: &str, notices: String) -> Result<(), Refusal> {
    link.sandboxes().store_secrets([(notices_key(process), notices)].into()).await
}

/// All that the exec has still to be told, whether or not it has exited.
pub async fn take_notices(link: &dyn Link, process: &str) -> Result<String, Refusal> {
    let mut notices = link.sandboxes().secret(&notices_key(process)).unwrap_or_default();
    link.sandboxes().store_secrets([(notices_key(process), String::new())].into()).await?;
    notices.extend(Execution::pending(link, process).and_then(|exec| exec.notices()));
    Ok(notices)
}

/// Whether a variable may hold one of an exec's credentials, which a reply that repeats variables must leave out.
pub fn is_credential_variable(name: &str) -> bool {
    name.to_lowercase().ends_with("_proxy") || name == LAUNCH_VARIABLE
}

fn notices_key(process: &str) -> String {
    format!("notices:{process}")
}
