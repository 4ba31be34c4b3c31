//! Which programs a command runs, whatever the rules are. Redaction checks by this that a mask has hidden none.

use crate::shell::{self, Account, Fuel, Programs, ShellEffect};
use crate::{Exec, PolicySet, Sandbox};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Invocation {
    pub program: String,
    /// Empty for a bare name or a system directory.
    pub path: String,
    pub subcommand: String,
}

impl Exec {
    /// Empty for a command that is too large to read.
    pub fn invocations(&self) -> Vec<Invocation> {
        let account = Account::new(Sandbox::DEFAULT_HOME, self.user.as_deref());
        let reading =
            Programs::built_in().and_then(|known| shell::read(self, &account, known, &mut Fuel::default()).ok());
        let runs = reading.iter().flat_map(|reading| &reading.effects).filter_map(|effect| match effect.as_ref() {
            ShellEffect::Run(run) if !run.program.is_empty() => Some(Invocation {
                program: run.program.clone(),
                path: run.program_path.clone(),
                subcommand: run.subcommand.clone(),
            }),
            _ => None,
        });
        runs.collect()
    }
}

impl PolicySet {
    /// Whether the table of programs, or some rule, has this name.
    pub fn knows_program(&self, name: &str) -> bool {
        let is_named = || self.rules.iter().any(|rule| rule.condition.strings().any(|text| text == name));
        self.programs.get(name).is_some() || is_named()
    }
}
