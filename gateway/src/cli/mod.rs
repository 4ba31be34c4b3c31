//! The command line: one module for each group of commands.

mod adapters;
mod agents;
mod alerts;
mod api;
mod approvals;
mod audit;
mod ca;
mod caller;
mod contexts;
#[cfg(feature = "local")]
mod demo;
#[cfg(feature = "local")]
mod dev;
mod doctor;
mod exec;
mod init;
#[cfg(not(all(feature = "local", feature = "prove")))]
mod left_out;
#[cfg(feature = "local")]
mod local_provider;
mod login;
mod may;
mod mcp;
mod policy;
mod print;
mod progress;
mod run;
mod sandboxes;
mod serve;
mod time;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::{Args, CommandFactory, Parser, Subcommand};

#[cfg(not(feature = "local"))]
use self::{left_out as demo, left_out as dev, left_out as local_provider};

/// The exit code of any command that could not do its work. Codes 1 and 3 are answers, not errors.
const ERROR: u8 = 2;

#[derive(Parser)]
#[command(name = "sandgate", version, about)]
struct Cli {
    #[command(flatten)]
    common: Common,
    #[command(subcommand)]
    command: Command,
}

/// The options that every command takes.
#[derive(Args)]
pub struct Common {
    /// The gateway's config file [default: ./sandgate.toml, then ./.sandgate/sandgate.toml]
    #[arg(long, global = true, env = "SANDGATE_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Work through a running gateway's admin API, signed in by SANDGATE_ADMIN_TOKEN or SANDGATE_ADMIN_CERT
    #[arg(long, global = true, env = "SANDGATE_ADMIN_URL", value_name = "URL")]
    pub admin_url: Option<String>,
    /// Or through one that `sandgate login` has saved [default: the current one, if there is no config]
    #[arg(long, global = true, env = "SANDGATE_CONTEXT", value_name = "NAME")]
    pub context: Option<String>,
    /// Print JSON; lists have one object a line
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// See it work: an allowed command, a refused one, and their audit trail
    Demo(demo::Args),
    /// Run a gateway in front of a local sandbox provider, with no account or set-up
    Dev(dev::Args),
    /// Write a commented starting config and policy directory
    Init(init::Args),
    /// Check a config
    #[command(subcommand)]
    Config(init::ConfigCommand),
    /// Run the gateway
    Serve,
    /// Start an agent with every SDK's variables set and its identity kept fresh
    Run(run::Args),
    /// Run a command on this machine, if the gateway allows it. Exits 126 if not
    Exec(exec::Args),
    /// Ask, as an agent, what it may do, or what would become of a line
    May(may::Args),
    /// Offer governed sandboxes to an MCP client, on standard input and output
    Mcp(caller::Args),
    /// Sign in to a running gateway, and save it as the current context
    Login(login::Args),
    /// End a context's session, and forget it
    Logout,
    /// List the saved gateways, or choose one
    Contexts(login::Choice),
    /// Publish or rotate the built-in CA's keys
    #[command(subcommand)]
    Ca(ca::Command),
    /// Register agents, issue their credentials, and suspend them
    #[command(subcommand)]
    Agents(agents::Command),
    /// Try, test, compare, sign and roll out policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Answer the calls that wait for a person
    #[command(subcommand)]
    Approvals(approvals::Command),
    /// List alerts, and acknowledge them
    #[command(subcommand)]
    Alerts(alerts::Command),
    /// List sandboxes, and quarantine, snapshot, restore or end one
    #[command(subcommand)]
    Sandboxes(sandboxes::Command),
    /// Search, sum up, export and verify the audit log
    #[command(subcommand)]
    Audit(audit::Command),
    /// Try each provider account for real: credentials, create, exec, firewall, delete
    Doctor(doctor::Args),
    /// Check an adapter file
    #[command(subcommand)]
    Adapters(adapters::Command),
    /// Run the local sandbox provider alone, with no gateway in front
    LocalProvider(local_provider::Args),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    run(cli).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(ERROR)
    })
}

#[tokio::main]
async fn run(Cli { common, command }: Cli) -> anyhow::Result<ExitCode> {
    let level = if matches!(command, Command::Serve | Command::Dev(_)) { "warn,sandgate=info" } else { "error" };
    crate::telemetry::start_logging(level);
    match command {
        #[cfg(feature = "local")]
        Command::Demo(args) => demo::run(args).await,
        #[cfg(feature = "local")]
        Command::Dev(args) => dev::run(args).await,
        Command::Init(args) => init::init(args),
        Command::Config(init::ConfigCommand::Check) => init::check(&common).await,
        Command::Run(args) => run::run(&common, args).await,
        Command::Exec(args) => exec::run(args).await,
        Command::May(args) => may::run(&common, args).await,
        Command::Mcp(args) => mcp::run(args).await,
        Command::Login(args) => login::login(&common, args).await,
        Command::Logout => login::logout(&common).await,
        Command::Contexts(choice) => login::contexts(&common, choice),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sandgate", &mut script);
            print::line(String::from_utf8(script)?);
            Ok(ExitCode::SUCCESS)
        }
        Command::Ca(command) => ca::run(&common, command).await,
        Command::Serve => serve::run(&common).await,
        Command::Agents(command) => agents::run(&common, command).await,
        Command::Policy(command) => policy::run(&common, command).await,
        Command::Approvals(command) => approvals::run(&common, command).await,
        Command::Alerts(command) => alerts::run(&common, command).await,
        Command::Sandboxes(command) => sandboxes::run(&common, command).await,
        Command::Audit(command) => audit::run(&common, command).await,
        Command::Adapters(command) => adapters::run(&common, command),
        Command::Doctor(args) => doctor::run(&common, args).await,
        #[cfg(feature = "local")]
        Command::LocalProvider(args) => local_provider::run(args).await,
        #[cfg(not(feature = "local"))]
        Command::Demo(_) | Command::Dev(_) | Command::LocalProvider(_) => Err(left_out::error("local")),
    }
}

/// Replaces a file in one step with one that only its owner can read.
fn write_private(path: &Path, text: &str) -> anyhow::Result<()> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(text.as_bytes())?;
        file.persist(path).map(drop).map_err(|error| error.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    /// clap checks a command's definition only when that command is run.
    #[test]
    fn every_command_is_well_defined() {
        <super::Cli as super::CommandFactory>::command().debug_assert();
    }
}
