//! `sandgate policy prove`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use sandgate_policies::PolicySet;
use sandgate_policies::workbench::{prove, prove_under_ceiling};
use serde_json::json;

use super::{Common, answer, print};

#[derive(clap::Args)]
pub struct Args {
    /// The policy directory in force
    old: PathBuf,
    /// The policy directory to compare with it. With none, each team of OLD is held against OLD's ceiling
    new: Option<PathBuf>,
    /// Prove that NEW stays within what OLD's ceiling leaves to this team, instead of within what OLD permits
    #[arg(long = "team", value_name = "NAME")]
    teams: Vec<String>,
}

pub async fn run(common: &Common, args: &Args) -> anyhow::Result<ExitCode> {
    let paths = [&args.old, args.new.as_ref().unwrap_or(&args.old)];
    let [old, new] = paths.map(|path| PolicySet::load(path).with_context(|| path.display().to_string()));
    let (old, new, [from, to]) = (old?, new?, paths.map(|path| path.display()));
    let teams =
        if args.teams.is_empty() && args.new.is_none() { new.teams().cloned().collect() } else { args.teams.clone() };
    ensure!(
        args.new.is_some() || !teams.is_empty(),
        "{from} has no team to prove anything of; name a second directory to compare it with"
    );
    let (examples, holds, fails) = if teams.is_empty() {
        (
            prove(&old, &new).await?,
            format!("{to} permits nothing that {from} refuses"),
            format!("{to} permits what {from} refuses"),
        )
    } else {
        let ceiling = format!("the ceiling that {from} sets for {}", teams.join(", "));
        let examples = prove_under_ceiling(&old, &new, &teams).await?;
        (examples, format!("{to} stays under {ceiling}"), format!("{to} asks for more than {ceiling}"))
    };
    if common.json {
        print::json(&json!({ "proved": examples.is_empty(), "counterexamples": examples }));
    } else if examples.is_empty() {
        print::line(format_args!("proved: {holds}"));
    } else {
        print::line(format_args!("{fails}, such as:"));
        for example in &examples {
            print::line(format_args!(
                "\n{}\n  principal  {}\n  resource   {}",
                example.action, example.principal, example.resource
            ));
            print::line(format_args!("  context    {}", example.context));
            example
                .entities
                .as_array()
                .into_iter()
                .flatten()
                .for_each(|entity| print::line(format_args!("  entity     {entity}")));
        }
    }
    Ok(answer(examples.is_empty()))
}
