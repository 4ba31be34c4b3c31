//! `sandgate audit verify`

use std::io::BufReader;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use chrono::{DateTime, Utc};
use http::Method;
use sandgate_adapters::wire::Query;
use sandgate_audit::{Erasure, Keyring, PublicKey, Restore, Verification, verify_export};
use serde_json::json;

use crate::admin::{Outside, read_checkpoints};
use crate::cli::api::Api;
use crate::cli::{Common, print, time};
use crate::config::Config;

#[derive(clap::Args)]
pub struct Args {
    /// Checkpoints that were kept outside the database, one a line. Can be repeated
    #[arg(long, value_name = "FILE")]
    checkpoints: Vec<PathBuf>,
    /// Check a file from `export --format proof`, with no config or database
    #[arg(long, value_name = "FILE", requires = "public_key")]
    export: Option<PathBuf>,
    /// Trust only these keys, from `sandgate audit key`. Can be repeated
    #[arg(long, value_name = "HEX")]
    public_key: Vec<PublicKey>,
    /// Check the archive, and not the database
    #[arg(long, conflicts_with = "public_key")]
    archive: bool,
    /// Only the archive's months from this one on
    #[arg(long, value_name = "WHEN", value_parser = time::past, requires = "archive")]
    since: Option<DateTime<Utc>>,
    /// Only the archive's months that start before this
    #[arg(long, value_name = "WHEN", value_parser = time::past, requires = "archive")]
    until: Option<DateTime<Utc>>,
}

pub async fn run(common: &Common, args: Args) -> anyhow::Result<ExitCode> {
    let mut checkpoints = Vec::new();
    for file in &args.checkpoints {
        let read = read_checkpoints(file)?;
        anyhow::ensure!(!read.is_empty(), "{} holds no checkpoint", file.display());
        checkpoints.extend(read);
    }
    let keys = Keyring { signers: Vec::new(), public: args.public_key };
    let found = if let Some(path) = args.export {
        let file = std::fs::File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        verify_export(BufReader::new(file), &keys, checkpoints).with_context(|| path.display().to_string())?
    } else if !keys.public.is_empty() {
        anyhow::ensure!(
            common.admin_url.is_none() && common.context.is_none(),
            "--public-key is for an export or the database itself, not --admin-url"
        );
        sandgate_audit::verify(&Config::find(common.config.as_deref())?.open_reader().await?, &keys, checkpoints)
            .await?
    } else if args.archive || !checkpoints.is_empty() {
        let times = [("since", args.since), ("until", args.until)].into_iter();
        let mut query = Query(times.filter_map(|(name, time)| Some((name.into(), time?.to_rfc3339()))).collect());
        query.0.extend(args.archive.then(|| ("archive".into(), "true".into())));
        let path = format!("/v1/audit/verification{query}");
        Api::open(common).await?.send(Method::POST, &path, &Outside { checkpoints }).await?
    } else {
        return verify(&Api::open(common).await?, common.json).await;
    };
    Ok(show(&found, common.json))
}

pub async fn verify(api: &Api, json: bool) -> anyhow::Result<ExitCode> {
    Ok(show(&api.get("/v1/audit/verification").await?, json))
}

fn show(found: &Verification, json: bool) -> ExitCode {
    let Verification {
        chains,
        records,
        checkpoints,
        outside,
        unsigned,
        kept_from,
        erased,
        restores,
        lost,
        period,
        breaks,
    } = found;
    if json {
        print::json(&json!(found));
    } else if breaks.is_empty() {
        print::line(format_args!("The log is whole. Records: {records}. Chains: {chains}."));
        print::line(format_args!(
            "Checkpoints: {checkpoints}, of which {outside} from outside. Records since the last checkpoint: {unsigned}."
        ));
        if let Some(month) = &kept_from {
            print::line(format_args!("Retention has dropped the months before {}.", print::plain(month)));
        }
        if let Some(period) = period {
            let [first, last] = [(&period.first, "the first"), (&period.last, "the last")]
                .map(|(it, open)| it.as_deref().unwrap_or(open));
            print::line(print::plain(&format!("This covers the months from {first} to {last}.")));
        }
        for Erasure { id, time, reason, .. } in erased {
            print::line(print::plain(&format!(
                "The text of a record of {id} was erased on {}: {reason}",
                time.date_naive()
            )));
        }
        for Restore { backup, time, reason } in restores {
            let [backup, time] = [backup, time].map(|time| time.format("%FT%TZ"));
            print::line(print::plain(&format!(
                "The database was restored. Records from {backup} to {time} may be lost: {reason}"
            )));
        }
        if *lost > 0 {
            print::line(format_args!("Records that checkpoints show to be lost: {lost}."));
        }
    } else {
        print::line("The log has been tampered with.");
        for found in breaks {
            print::line(print::plain(&format!("  chain {}, position {}: {}", found.chain, found.seq, found.problem)));
        }
        if *outside > 0 {
            print::line("If the database was restored from a backup, record that with `sandgate audit restored`.");
        }
    }
    ExitCode::from(u8::from(!breaks.is_empty()))
}
