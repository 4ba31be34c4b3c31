//! The process tree and changed files that `sandgate audit query --parent` prints.

use sandgate_audit::Line;
use serde::Deserialize;
use uuid::Uuid;

use crate::cli::api::Api;
use crate::cli::print;

#[derive(Deserialize)]
struct Totals {
    summary: String,
    total: usize,
}

/// At most `limit` lines of each.
pub async fn print(api: &Api, exec: Uuid, limit: usize) -> anyhow::Result<()> {
    for (part, title) in [("processes", "PROCESSES"), ("files", "CHANGED FILES")] {
        let path = format!("/v1/audit/calls/{exec}/{part}");
        let Totals { summary, total } = api.get(&format!("{path}?limit=1")).await?;
        if part == "processes" && !summary.is_empty() {
            print::line(format_args!("\n{}", print::plain(&summary)));
        }
        if total == 0 {
            continue;
        }
        print::line(format_args!("\n{title}"));
        for line in api.list(&path, &[], limit).await? {
            print::line(print::plain(&serde_json::from_value::<Line>(line)?.to_string()));
        }
        if total > limit {
            print::line(format_args!("… and {} more; --limit {total} prints them all", total - limit));
        }
    }
    Ok(())
}
