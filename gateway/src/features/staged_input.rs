//! A framework may upload a command's input, and run the command on that file. If the command is a shell, the upload is
//! what runs, so the gateway keeps it and decides the two together.

use std::sync::Arc;

use sandgate_policies::{Agent, Command, Exec, Operation, PolicySet, Question, quote};

use crate::state::{OpenSandbox, Vault};

/// How many uploads of one sandbox are kept. A framework runs each as soon as it is there.
const MOST_KEPT: usize = 8;

/// A shell whose input is a staged file.
pub struct Reader {
    exec: Exec,
    shell: String,
    file: String,
}

pub fn keep(vault: &mut Vault, file: &str, content: &str) {
    vault.staged.retain(|(path, _)| path != file);
    vault.staged.push((file.to_owned(), content.to_owned()));
    vault.staged.drain(..vault.staged.len().saturating_sub(MOST_KEPT));
}

impl Reader {
    pub fn of(operations: &[Operation], agent: &Arc<Agent>, policies: &PolicySet) -> Option<Self> {
        let [Operation::Exec(exec)] = operations else { return None };
        let (shell, file) = exec.unwrapped().and_then(|it| Some((it.summary, it.input_file?)))?;
        let alone = Operation::Exec(Exec { interactive: true, ..Exec::line(&shell) });
        let runs_its_input = policies.decide(&Question::new(agent.clone(), vec![alone])).opens_shell;
        runs_its_input.then(|| Self { exec: exec.clone(), shell, file })
    }

    /// An upload that was too large to keep, or is not text, cannot be read.
    pub fn fed_from(self, sandbox: Option<&OpenSandbox>) -> Operation {
        let Self { exec, shell, file } = self;
        let mut kept = sandbox.iter().flat_map(|sandbox| &sandbox.vault.staged);
        let command = match kept.find(|(path, _)| *path == file) {
            Some((_, content)) => Command::Line(format!("{shell} <<< {}", quote(content))),
            None => Command::Opaque(format!("{shell} < {file}")),
        };
        Operation::Exec(Exec { command, ..exec })
    }
}
