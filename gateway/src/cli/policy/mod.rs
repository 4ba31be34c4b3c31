//! `sandgate policy`: try, test, compare, sign and roll out policies.

mod bundle;
mod check;
mod draft;
mod export;
mod fmt;
mod history;
mod judged;
#[cfg(feature = "prove")]
mod prove;
mod replay;
mod rollout;
mod sarif;
mod suggest;
mod test;
mod validate;
mod workspace;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use sandgate_policies::{LoadError, PolicySet};

#[cfg(not(feature = "prove"))]
use super::left_out as prove;
use super::{Common, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Decide a shell line without running it, and explain why. Exits 0 for allow, 1 for deny, 3 for ask
    Check(check::Args),
    /// Check a policy directory's syntax, types and names. Exits 1 if anything is wrong
    Validate(validate::Args),
    /// Lay a policy directory's rules out as Cedar's formatter does
    Fmt(fmt::Args),
    /// Run a policy directory's tests/*.toml, and the examples in its semantic.toml. Exits 1 if any fails
    Test(test::Args),
    /// Have the judge's model draft a rule and its tests from plain words. Nothing is installed
    Draft(draft::Args),
    /// Show which recorded calls other policies would decide differently
    Replay(replay::Args),
    /// Draft a least-privilege policy from what an agent or a group has done
    Suggest(suggest::Args),
    /// Print the policy text that a record was decided by
    Show(history::ShowArgs),
    /// Prove that NEW permits nothing that OLD refuses, or that teams stay under the ceiling. Exits 1, with examples, if not
    Prove(prove::Args),
    /// Print an agent's network grants as another sandbox's settings
    Export(export::Args),
    /// Print the Cedar schema, for editors and other tools
    Schema,
    /// Make a key pair for signing bundles, and print its public half
    Keygen(bundle::KeygenArgs),
    /// Sign a policy directory into one file
    Bundle(bundle::BundleArgs),
    /// Put a signed bundle in force on every replica. Exits 1 if one does not load it
    Push(rollout::PushArgs),
    /// Show the latest releases, and the version that each replica has. Exits 1 if they are not in step
    Status,
    /// Put an earlier release in force again. It needs no signing key
    Rollback(rollout::RollbackArgs),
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
        Command::Validate(args) => validate::run(common, &args),
        Command::Fmt(args) => fmt::run(common, &args),
        Command::Test(args) => test::run(common, &args).await,
        Command::Draft(args) => draft::run(common, &args).await,
        Command::Replay(args) => super::progress::showing("Replaying", replay::run(common, &args)).await,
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
        Command::Push(args) => rollout::push(common, args).await,
        Command::Status => rollout::status(common).await,
        Command::Rollback(args) => rollout::roll_back(common, args).await,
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

/// A gateway that watches the file never sees half of it.
fn replace(path: &Path, bytes: &[u8], permissions: std::fs::Permissions) -> anyhow::Result<()> {
    let write = || {
        let path = std::path::absolute(path)?;
        let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(path.parent().unwrap_or(&path))?;
        file.write_all(bytes)?;
        file.persist(&path).map(drop).map_err(|error| error.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn answer(is_yes: bool) -> ExitCode {
    ExitCode::from(u8::from(!is_yes))
}
