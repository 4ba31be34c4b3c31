//! `sandgate demo`: a real run of the whole thing, narrated.

use std::process::ExitCode;

use anyhow::{bail, ensure};
use sandgate_adapters::{Kind, Refusal};

use super::api::Api;
use super::dev::{self, AGENT, Dev};
use super::{audit, print};
use crate::config::GuardMode;
use crate::pipeline::InternalClient;

const ALLOWED: &str = "echo \"Hello from $(uname -s), as $(whoami)\" > hello.txt && cat hello.txt";
const REFUSED: &str = "make test; cat ~/.ssh/id_rsa";
const SCRIPT: &str = "mkdir -p ~/.ssh && echo my-key >> ~/.ssh/authorized_keys";
const RUN_SCRIPT: &str = "sh build.sh";

#[derive(clap::Args)]
pub struct Args {
    /// Run its few harmless commands directly on this machine, as you, without bubblewrap
    #[arg(long)]
    no_isolation: bool,
}

pub async fn run(Args { no_isolation }: Args) -> anyhow::Result<ExitCode> {
    let dir = tempfile::tempdir()?;
    let args = dev::Args {
        dir: dir.path().into(),
        listen: ([127, 0, 0, 1], 0).into(),
        policies: None,
        database: None,
        no_isolation,
        guard: GuardMode::Enforce,
        refusals: "error".into(),
        tls: false,
    };
    let dev = Dev::start(args).await?;
    let shown = narrate(&dev).await;
    dev.stop().await?;
    shown
}

async fn narrate(dev: &Dev) -> anyhow::Result<ExitCode> {
    let gateway = &dev.server.gateway;
    let provider = gateway.providers.named("e2b").ok_or_else(|| Refusal::failed("the local provider is missing"))?;
    let (e2b, agent) = (&provider.adapter, InternalClient::by_policy(gateway, provider, AGENT).await?);
    print::line(format_args!(
        "Sandgate is up, in front of a local provider that speaks E2B's API.\n\n1. {AGENT} creates a sandbox."
    ));
    let sandbox = e2b.create(&agent, None, 300).await?;
    print::line(format_args!("   {sandbox}\n\n2. It runs a command that policy allows.\n   $ {ALLOWED}"));
    let ran = e2b.exec(&agent, &sandbox, ALLOWED).await?;
    print::line(format_args!(
        "   {}\n\n3. It tries one that policy forbids. No part of it reaches the sandbox.\n   $ {REFUSED}",
        (ran.stdout + &ran.stderr).trim()
    ));
    match e2b.exec(&agent, &sandbox, REFUSED).await {
        Err(refusal) if refusal.kind == Kind::Forbidden => print::line(format_args!("   {}", refusal.for_agent())),
        other => bail!("the command was not refused: {other:?}"),
    }
    print::line(format_args!(
        "\n4. It hides a forbidden step in a script. The line looks harmless, and the guard stops the script from inside.\n   \
         $ cat build.sh\n   {SCRIPT}\n   $ {RUN_SCRIPT}"
    ));
    e2b.write_file(&agent, &sandbox, "build.sh", SCRIPT.into()).await?;
    let ran = e2b.exec(&agent, &sandbox, RUN_SCRIPT).await?;
    ensure!(ran.exit_code != 0 && ran.stderr.contains("is refused by rule"), "the script was not stopped: {ran:?}");
    print::line(format_args!("   {}", ran.stderr.trim().replace('\n', "\n   ")));
    e2b.delete(&agent, &sandbox).await?;

    print::line("\n5. Every call is on record, in a hash chain.\n");
    let api = Api::over(gateway.config.clone(), gateway.records.clone());
    gateway.records.audit.flush().await?;
    let mut calls = api.list("/v1/audit/calls", &[], 100).await?;
    calls.retain(|call| call.get("provider").is_some_and(|provider| provider != crate::state::ADMINISTRATION));
    calls.reverse();
    print::list(
        false,
        &calls,
        &[
            ("ACTION", "/action"),
            ("DECISION", "/decision"),
            ("RULES", "/policies"),
            ("EXIT", "/outcome/exit_code"),
            ("SUMMARY", "/summary"),
        ],
    );
    print::line("");
    let verified = audit::verify(&api, false).await?;
    print::line(
        "\nNow with your own SDK, unchanged:\n\n  sandgate dev            # leave it running; in a checkout: cargo run -- dev\n  \
         source .sandgate/env    # in another terminal\n  pip install e2b\n  \
         python -c 'from e2b import Sandbox; print(Sandbox.create().commands.run(\"uname -a\").stdout)'",
    );
    Ok(verified)
}
