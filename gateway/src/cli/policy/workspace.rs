//! A policy directory together with the `agents.yaml` that it is checked against.

use std::path::PathBuf;

use sandgate_policies::{Agent, LoadError, PolicySet, Problem};

use super::Directory;
use crate::cli::agents::apply;

#[derive(clap::Args)]
pub struct Inputs {
    #[command(flatten)]
    pub directory: Directory,
    /// The agents that tests can name [default: agents.yaml in the directory, or beside it]
    #[arg(long, value_name = "FILE")]
    agents: Option<PathBuf>,
}

pub struct Workspace {
    pub set: PolicySet,
    pub agents: Vec<Agent>,
    pub warnings: Vec<Problem>,
}

impl Inputs {
    /// A slip in the agents is an error if the directory declares its groups, and otherwise a warning.
    pub fn load(&self) -> Result<Workspace, LoadError> {
        let set = self.directory.load()?;
        let mut warnings = set.warnings().to_vec();
        let Some(file) = self.agents_file() else {
            warnings.extend(set.unchecked_group());
            return Ok(Workspace { set, agents: Vec::new(), warnings });
        };
        let (agents, slips) = match apply::read(&file) {
            Ok(entries) => {
                let agents: Vec<_> = entries.iter().map(|(id, (profile, _))| profile.principal(id)).collect();
                let slips = set.check_agents(&file.display().to_string(), &agents);
                (agents, slips)
            }
            Err(error) => {
                let problem = Problem::new(file.display(), format!("its agents cannot be read: {error:#}"));
                if self.agents.is_some() {
                    return Err(problem.into());
                }
                (Vec::new(), vec![problem])
            }
        };
        match set.declares_groups() {
            true => LoadError::unless_empty(slips)?,
            false => warnings.extend(slips),
        }
        Ok(Workspace { set, agents, warnings })
    }

    fn agents_file(&self) -> Option<PathBuf> {
        let usual = || {
            let directory = self.directory.path()?;
            let beside = directory.parent().filter(|_| directory.file_name().is_some());
            let beside = beside.map_or_else(|| directory.join(".."), PathBuf::from);
            [directory, &beside].into_iter().map(|folder| folder.join("agents.yaml")).find(|file| file.is_file())
        };
        self.agents.clone().or_else(usual)
    }
}
