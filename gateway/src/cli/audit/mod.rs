//! `sandgate audit`.

mod activity;
mod export;
mod filter;
mod query;
mod upkeep;
mod verify;

use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::Value;

use self::filter::Filter;
#[cfg(feature = "local")]
pub use self::verify::verify;
use super::api::Api;
use super::{Common, print, progress};
use crate::admin::REPORTS;
use crate::config::Config;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the newest calls that match, oldest first
    Query(query::Query),
    /// Sum up a period, by default the last 30 days
    Report {
        #[arg(default_value = "overview", value_parser = REPORTS)]
        name: String,
        /// [default: by the extension of --out, or else table]
        #[arg(long, value_parser = ["table", "json", "csv", "html"], ignore_case = true)]
        format: Option<String>,
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        #[command(flatten)]
        filter: Filter,
    },
    /// Write out every call that matches, whole months with their proof, or the output of the call that --id names
    Export {
        #[arg(long, default_value = "jsonl", value_parser = ["jsonl", "csv", "ocsf", "proof", "asciicast"], ignore_case = true)]
        format: String,
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        #[command(flatten)]
        filter: Filter,
    },
    /// Check that no record was changed or removed; exits 1 if one was
    Verify(verify::Args),
    #[command(flatten)]
    Upkeep(upkeep::Command),
    /// Print the public keys that verify the log, the one in use first
    Key,
    /// Bring Postgres's schema up to date, and let ROLE run a gateway that can only add to the log
    Grant {
        role: String,
        #[command(flatten)]
        owner: upkeep::Owner,
    },
}

pub async fn run(common: &Common, command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Verify(args) => return progress::showing("Verifying", verify::run(common, args)).await,
        Command::Query(query) => query::run(&Api::open(common).await?, common.json, query).await?,
        Command::Report { name, format, out, filter } => {
            progress::showing("Reading the log", export::report(common, &name, format, out, &filter)).await?;
        }
        Command::Export { format, out, filter } => {
            let path = match (format.to_lowercase().as_str(), &filter.id) {
                ("asciicast", Some(id)) => {
                    format!("/v1/audit/calls/{}/cast", sandgate_adapters::wire::encode(id.trim()))
                }
                ("asciicast", None) => anyhow::bail!("an asciicast is of one command: name its record with --id"),
                (format, _) => format!("/v1/audit/exports/{format}{}", filter.query()),
            };
            progress::showing("Exporting", export::save(&Api::open(common).await?, &path, out)).await?;
        }
        Command::Upkeep(command) => upkeep::run(common, command).await?,
        Command::Key => {
            let answer: Value = Api::open(common).await?.get("/v1/audit/keys").await?;
            for key in answer.get("keys").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str) {
                if common.json { print::json(&serde_json::json!({"key": key})) } else { print::line(print::plain(key)) }
            }
        }
        Command::Grant { role, owner } => {
            let config = Config::find(common.config.as_deref())?;
            let store = owner.open(&config).await?;
            sandgate_audit::grant(&store, &role, config.audit.retention).await?;
            eprintln!("{role} can now run a gateway. It can add to the audit log, and cannot change it.");
        }
    }
    Ok(ExitCode::SUCCESS)
}
