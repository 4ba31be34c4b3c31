//! `sandgate audit archive`, `hold`, `erase`, `restored` and `text-index`. They need the log's key, so they have no route.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use chrono::{DateTime, Utc};
use sandgate_audit::{DecisionRecord, Eraser, Outcome, time_of_id};
use sandgate_policies::{Severity, Verdict};
use sandgate_registry::Status;
use sandgate_store::{LONG_DEADLINE, Store};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::cli::api::local_person;
use crate::cli::{Common, print, progress, time};
use crate::config::{Config, read_text};
use crate::state::{ADMINISTRATION, Records};

const RESUME: &str = "resumeAgent";
const STATUS_CHANGES: [&str; 3] = ["suspendAgent", "retireAgent", RESUME];

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy the months that have ended to [audit.archive], and check what is there
    Archive,
    /// Keep a month and all later ones from retention. With no name, list the holds
    Hold {
        #[arg(requires = "change")]
        name: Option<String>,
        /// A time in the first month to keep
        #[arg(long, value_name = "WHEN", value_parser = time::past, group = "change", requires = "name")]
        since: Option<DateTime<Utc>>,
        /// End the hold
        #[arg(long, group = "change", requires = "name")]
        release: bool,
        #[command(flatten)]
        owner: Owner,
    },
    /// Erase the text of one call's records for good, and leave a signed notice
    Erase {
        /// The call's audit id
        id: Uuid,
        /// Stays in the log
        #[arg(long)]
        reason: String,
        #[command(flatten)]
        owner: Owner,
    },
    /// Record that the database was restored from a backup, so that the lost records do not read as tampering
    Restored {
        /// The time up to which the backup has everything
        #[arg(long, value_name = "WHEN", value_parser = time::past)]
        backup: DateTime<Utc>,
        #[arg(long)]
        reason: String,
        /// The lost time's records from your SIEM, as JSON Lines. They show which agents were stopped in it
        #[arg(long, value_name = "FILE")]
        forwarded: Option<PathBuf>,
    },
    /// Build or drop the index that finds rare text quickly, on Postgres. With neither, say whether it is there
    TextIndex {
        #[arg(value_parser = ["on", "off"])]
        state: Option<String>,
        #[command(flatten)]
        owner: Owner,
    },
}

#[derive(clap::Args)]
pub struct Owner {
    /// The URL of the tables' owner [default: the config's database]
    #[arg(long, value_name = "URL", env = "SANDGATE_OWNER_DATABASE", hide_env_values = true)]
    database: Option<String>,
}

impl Owner {
    pub async fn open(self, config: &Config) -> anyhow::Result<Store> {
        match self.database {
            Some(url) => Ok(Store::open(&url, &config.dir).await?),
            None => config.open_store().await,
        }
    }
}

pub async fn run(common: &Common, command: Command) -> anyhow::Result<()> {
    ensure!(
        common.admin_url.is_none() && common.context.is_none(),
        "this command needs the gateway's config, database and signing key, not --admin-url"
    );
    let config = Config::find(common.config.as_deref())?;
    let records = Records::open(&config).await?;
    let store = records.store.within(LONG_DEADLINE);
    match command {
        Command::Archive => {
            let archive = records.archive(&config).await?.context("the config has no [audit.archive]")?;
            let saving = archive.save(&store, records.proof.signer()?, Utc::now(), true);
            let months: Vec<_> =
                progress::showing("Archiving", saving).await?.iter().map(|month| json!(month)).collect();
            print::list(common.json, &months, &[("MONTH", "/month"), ("RECORDS", "/records"), ("ERASED", "/erased")]);
        }
        Command::Hold { name, since, owner, .. } => {
            let store = owner.open(&config).await?;
            match (&name, since) {
                (Some(name), Some(since)) => {
                    let record = change("holdRecords", format!("{name}, from {}", since.format("%Y-%m")));
                    recorded(&records, record, async { Ok(sandgate_audit::hold(&store, name, since).await?) }).await?;
                    if let Some(kept) = sandgate_audit::kept_from(&store).await?.filter(|kept| since < *kept) {
                        eprintln!("warning: retention has already dropped the months before {}", kept.format("%Y-%m"));
                    }
                }
                (Some(name), None) => {
                    let releasing = async { Ok(sandgate_audit::release(&store, name).await?) };
                    recorded(&records, change("releaseRecords", name.clone()), releasing).await?;
                }
                (None, _) => {}
            }
            let holds = sandgate_audit::holds(&store).await?.into_iter();
            let holds: Vec<_> = holds.map(|(name, month)| json!({"name": name, "month": month})).collect();
            print::list(common.json, &holds, &[("HOLD", "/name"), ("FROM", "/month")]);
        }
        Command::Erase { id, reason, owner } => {
            let (store, reason) = (owner.open(&config).await?.within(LONG_DEADLINE), redacted(&records, reason)?);
            let eraser = Eraser { id, reason: &reason, signer: records.proof.signer()?, keys: &records.proof.keys };
            let erasing = erase(&config, &records, &store, &eraser);
            let (stored, archived) =
                recorded(&records, change("eraseRecord", format!("{id}: {reason}")), erasing).await?;
            print::object(common.json, &json!({"id": id, "in_database": stored, "in_archive": archived}));
        }
        Command::Restored { backup, reason, forwarded } => {
            let (reason, agents) =
                (redacted(&records, reason)?, may_have_been_stopped(&records, forwarded.as_deref(), backup)?);
            let mut record = change("restoreDatabase", format!("to {}: {reason}", backup.format("%FT%TZ")));
            record.alerts = [("sandgate.restored".into(), Severity::High)].into();
            let signer = records.proof.signer()?;
            recorded(&records, record, async { Ok(sandgate_audit::restored(&store, signer, backup, reason).await?) })
                .await?;
            match forwarded {
                _ if agents.is_empty() => {}
                Some(_) => eprintln!("warning: these agents were stopped after the backup, and are active again."),
                None => {
                    eprintln!("warning: these agents are active. If one was stopped after the backup, stop it again.")
                }
            }
            print::list(common.json, &agents, &[("AGENT", "/id"), ("OWNER", "/owner")]);
        }
        Command::TextIndex { state, owner } => {
            let store = owner.open(&config).await?;
            if let Some(state) = state {
                let switching = async {
                    let switched = match state.as_str() {
                        "on" => sandgate_audit::build_text_index(&store).await,
                        _ => sandgate_audit::drop_text_index(&store).await,
                    };
                    switched.context("cannot change the index, which takes the tables' owner and the extension pg_trgm")
                };
                recorded(&records, change("indexText", state.clone()), switching).await?;
            }
            let is_on = sandgate_audit::has_text_index(&store).await?;
            print::object(common.json, &json!({"text_index": if is_on { "on" } else { "off" }}));
        }
    }
    Ok(())
}

async fn erase(
    config: &Config,
    records: &Records,
    store: &Store,
    eraser: &Eraser<'_>,
) -> anyhow::Result<(usize, usize)> {
    let time = time_of_id(eraser.id).context("that is not an audit id")?;
    let month = time.format("%Y-%m").to_string();
    if let Some((name, _)) = sandgate_audit::holds(store).await?.into_iter().find(|(_, first)| *first <= month) {
        anyhow::bail!("that record is under the hold {}, which has to be released first", print::plain(&name));
    }
    let stored = eraser.in_store(store).await.context("in the database, where it takes the tables' owner")?;
    let archived = match records.archive(config).await? {
        Some(archive) => archive.erase(eraser, time).await?,
        None => 0,
    };
    ensure!(stored + archived > 0, "no record has the id {}", eraser.id);
    Ok((stored, archived))
}

/// The active agents, or of those the ones whose last change in `forwarded` was a suspension or retirement.
fn may_have_been_stopped(
    records: &Records,
    forwarded: Option<&Path>,
    backup: DateTime<Utc>,
) -> anyhow::Result<Vec<Value>> {
    let mut agents = records.registry.agents();
    agents.retain(|agent| agent.status == Status::Active);
    if let Some(path) = forwarded {
        let mut changes = Vec::new();
        for (line, number) in read_text(path)?.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
            let place = || format!("{}:{number} is not a record in the format jsonl", path.display());
            let record: DecisionRecord = serde_json::from_str(line).with_context(place)?;
            let is_change = record.provider == ADMINISTRATION && record.decision == Verdict::Allow;
            if is_change && record.time >= backup && STATUS_CHANGES.contains(&record.action.as_str()) {
                changes.push(record);
            }
        }
        changes.sort_by_key(|record| record.time);
        agents.retain(|agent| changes.iter().rfind(|it| it.agent == agent.id).is_some_and(|it| it.action != RESUME));
    }
    Ok(agents.iter().map(|agent| json!({"id": agent.id, "owner": agent.profile.owner})).collect())
}

fn redacted(records: &Records, mut reason: String) -> anyhow::Result<String> {
    ensure!(!reason.trim().is_empty() && reason.len() <= 1000, "the reason must have from 1 to 1000 bytes");
    records.audit.redact(&mut reason);
    Ok(reason)
}

fn change(action: &str, summary: String) -> DecisionRecord {
    let record = DecisionRecord::new("", ADMINISTRATION, action, summary);
    DecisionRecord { decision: Verdict::Allow, person: Some(local_person()), ..record }
}

async fn recorded<T>(
    records: &Arc<Records>,
    record: DecisionRecord,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    records.proof.signer()?;
    let id = record.id;
    records.audit.decision(record)?.committed().await?;
    let done = work.await;
    records
        .audit
        .outcome(id, Outcome { error: done.as_ref().err().map(|error| format!("{error:#}")), ..Outcome::default() });
    records.audit.flush().await?;
    if let Err(error) = records.checkpoint().await {
        eprintln!("warning: the change is on record, but its checkpoint was not delivered: {error:#}");
    }
    done
}
