//! `sandgate policy`: try, test, compare and sign policies.

mod bundle;
mod check;
mod draft;
mod export;
mod history;
mod judged;
#[cfg(feature = "prove")]
mod prove;
mod replay;
mod suggest;
mod test;
mod validate;

use std::path::PathBuf;
use std::process::ExitCode;

use sandgate_policies::{LoadError, PolicySet};

#[cfg(not(feature = "prove"))]
use super::left_out as prove;
use super::{Common, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Decide a shell line without running it, and explain why. Exits 0 for allow, 1 for deny, 3 for ask
    Check(check::Args),
    /// Check a policy directory's syntax, types and names. Exits 1 if anything is wrong
    Validate(Directory),
    /// Run a policy directory's tests/*.toml, and the examples in its semantic.toml. Exits 1 if any fails
    Test(test::Args),
    /// Have the judge's model draft a rule and its tests from plain words. Nothing is installed
    Draft(draft::Args),
    /// Show which recorded calls other policies would decide differently
    Replay(replay::Args),
    /// Draft a least-privilege policy from what an agent has done
    Suggest(suggest::Args),
    /// Print the policy text that a record was decided by
    Show(history::ShowArgs),
    /// Prove that NEW permits nothing that OLD refuses. Exits 1, with examples, if it does
    Prove(prove::Args),
    /// Print an agent's network grants as another sandbox's settings
    Export(export::Args),
    /// Print the Cedar schema, for editors and other tools
    Schema,
    /// Make a key pair for signing bundles, and print its public half
    Keygen(bundle::KeygenArgs),
    /// Sign a policy directory into one file
    Bundle(bundle::BundleArgs),
}

/// The policies to work on, as an option or as an operand.
#[derive(clap::Args)]
pub struct Directory {
    /// The policy directory [default: the default packs]
    #[arg(long, value_name = "DIR")]
    policies: Option<PathBuf>,
    /// The same as --policies
    #[arg(conflicts_with = "policies")]
    dir: Option<PathBuf>,
}

pub async fn run(common: &Common, command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Check(args) => check::run(common, &args),
        Command::Validate(directory) => validate::run(common, &directory),
        Command::Test(args) => test::run(common, &args).await,
        Command::Draft(args) => draft::run(common, &args).await,
        Command::Replay(args) => replay::run(common, &args).await,
        Command::Suggest(args) => suggest::run(common, &args).await,
        Command::Show(args) => history::show(common, &args).await,
        #[cfg(feature = "prove")]
        Command::Prove(args) => prove::run(common, &args).await,
        #[cfg(not(feature = "prove"))]
        Command::Prove(_) => Err(super::left_out::error("prove")),
        Command::Export(args) => export::run(args),
        Command::Schema => {
            print::line(sandgate_policies::SCHEMA.trim_end());
            Ok(ExitCode::SUCCESS)
        }
        Command::Keygen(args) => bundle::keygen(common, &args),
        Command::Bundle(args) => bundle::sign(common, &args),
    }
}

impl Directory {
    fn path(&self) -> Option<&PathBuf> {
        self.policies.as_ref().or(self.dir.as_ref())
    }

    fn load(&self) -> Result<PolicySet, LoadError> {
        self.path().map_or_else(PolicySet::default_packs, |path| PolicySet::load(path))
    }
}

fn answer(is_yes: bool) -> ExitCode {
    ExitCode::from(u8::from(!is_yes))
}
