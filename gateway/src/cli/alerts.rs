//! `sandgate alerts`.

use std::process::ExitCode;

use http::Method;
use serde_json::Value;
use uuid::Uuid;

use super::api::Api;
use super::{Common, print};
use crate::admin::Comment;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the open alerts, oldest first
    List {
        #[arg(long, default_value = "open", value_parser = ["open", "acknowledged", "all"])]
        status: String,
        /// Only those that are at least this grave
        #[arg(long, value_parser = ["low", "medium", "high", "critical"])]
        severity: Option<String>,
        #[arg(long)]
        agent: Option<String>,
        #[arg(long, default_value_t = 100)]
        limit: usize,
    },
    /// Say that somebody has seen to an alert. Whatever its rule raises next is a new one
    #[command(visible_alias = "ack")]
    Acknowledge {
        id: Uuid,
        #[arg(long)]
        comment: Option<String>,
    },
}

const COLUMNS: [(&str, &str); 9] = [
    ("ID", "/id"),
    ("TIME", "/time"),
    ("STATUS", "/status"),
    ("SEVERITY", "/severity"),
    ("RULE", "/rule"),
    ("COUNT", "/count"),
    ("AGENT", "/agent"),
    ("SANDBOX", "/sandbox"),
    ("SUMMARY", "/summary"),
];

pub async fn run(common: &Common, command: Command) -> anyhow::Result<ExitCode> {
    let api = Api::open(common).await?;
    match command {
        Command::List { status, severity, agent, limit } => {
            let filter = [("status", Some(status).filter(|it| it != "all")), ("severity", severity), ("agent", agent)];
            let mut alerts = api.list("/v1/alerts", &filter, limit).await?;
            alerts.reverse();
            print::list(common.json, &alerts, &COLUMNS);
        }
        Command::Acknowledge { id, comment } => {
            let path = format!("/v1/alerts/{id}/acknowledge");
            print::object(common.json, &api.send::<Value>(Method::POST, &path, &Comment { comment }).await?);
        }
    }
    Ok(ExitCode::SUCCESS)
}
