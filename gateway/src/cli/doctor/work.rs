//! The checks of what an agent does in a sandbox: commands, files and input, and what stops them.

use std::collections::BTreeSet;

use sandgate_adapters::{Client, Kind, Refusal};
use sandgate_audit::{Activity, Filter, query};
use sandgate_guard_protocol::{Mechanism, Presence};

use super::examination::{Checked, Examination, soon};
use super::report::Finding;
use crate::features::guard::GAP;
use crate::pipeline::InternalClient;
use crate::state::store_failed;

/// What a line that has run ends its output with, before its exit code. Not every provider reports that itself.
const ENDED: &str = "ended:";
const NOT_FOUND: i32 = 127;

pub struct Output {
    pub code: i32,
    /// Both streams.
    pub text: String,
}

impl Examination<'_> {
    /// Whether the account can give each registered agent the rules that policy has for it.
    pub fn grants(&self) -> Finding {
        let (gateway, account) = (self.gateway, &self.provider.account);
        if gateway.config.policies.shadow {
            return Finding::Gap("policies.shadow is on, so agents' sandboxes get no network rules".into());
        }
        let (registry, policies, mut tried) = (&gateway.records.registry, gateway.policies.current(), BTreeSet::new());
        let active = registry.agents().into_iter().filter(|agent| agent.admits(chrono::Utc::now()).is_ok());
        for agent in active.map(|agent| registry.principal(&agent.id)) {
            let own = gateway.providers.for_agent(self.adapter.describe().kind, &agent);
            let hosts = gateway.config.grant(&policies, &agent);
            if own.is_ok_and(|own| own.account.name == account.name)
                && tried.insert(hosts.clone())
                && let Err(cause) = gateway.config.check_create(self.adapter, account, self.api, hosts)
            {
                return Finding::Failed(format!("{} can make no sandbox: {cause}", agent.id));
            }
        }
        match tried.is_empty() {
            true => Finding::Skipped("no active agent uses this account".into()),
            false => Finding::Ok("the account can take the network rules of each agent that uses it".into()),
        }
    }

    pub async fn exec(&self, sandbox: &str) -> Checked {
        // These two show an agent the most, which the search of replies needs.
        self.adapter.look(&self.client(sandbox), sandbox).await?;
        match self.run_line(sandbox, "env; echo answer:$((6 * 7))").await? {
            output if output.text.contains("answer:42") => {
                Ok(Finding::Ok("a command ran and its output came back".into()))
            }
            output => Err(Refusal::failed(format!("the command ended with {}, and its output was lost", output.code))),
        }
    }

    pub async fn files(&self, sandbox: &str) -> Checked {
        let (client, path, text) = (self.client(sandbox), self.scratch("file"), uuid::Uuid::new_v4().to_string());
        self.adapter.write_file(&client, sandbox, &path, text.clone().into()).await?;
        if self.adapter.read_file(&client, sandbox, &path).await? != text {
            return Err(Refusal::failed("a file that was read back differs from what was written"));
        }
        match self.run_line(sandbox, &format!("cat {path}")).await? {
            output if output.text.contains(&text) => {
                Ok(Finding::Ok("a file was written, read back and seen by a command".into()))
            }
            output => Err(output.unexpected("a command that reads the written file")),
        }
    }

    pub async fn stdin(&self, sandbox: &str) -> Checked {
        let line = r#"read -r word; echo "got:$word""#;
        let ran = self.adapter.run(&self.client(sandbox), sandbox, line, Some("input\n")).await?;
        match ran.stdout.contains("got:input") {
            true => Ok(Finding::Ok("a running command got its input".into())),
            false => {
                Err(Output { code: ran.exit_code, text: ran.stderr + &ran.stdout }
                    .unexpected("a command that reads input"))
            }
        }
    }

    /// Every policy should refuse this, and it is harmless where one does not.
    pub async fn refusal(&self, sandbox: &str) -> Checked {
        let Some(record) = self.record(sandbox) else {
            return Ok(Finding::Skipped("at this provider, no agent can name another's sandbox".into()));
        };
        let (stranger, path) =
            (InternalClient::for_doctors_agent(self.gateway, self.provider, false), self.scratch("refused"));
        let tried = self.adapter.exec(&stranger, &record.details.sandbox.id, &format!("touch {path}")).await;
        match (tried, self.run_line(sandbox, &format!("test -e {path}")).await?.code == 0) {
            (_, true) if self.gateway.config.policies.shadow => {
                Ok(Finding::Gap("policies.shadow is on, so nothing is refused".into()))
            }
            (_, true) => Err(Refusal::failed("policy let another agent, of no group, run a command in the sandbox")),
            (Err(refusal), _) if refusal.kind == Kind::Forbidden => {
                Ok(Finding::Ok("another agent's command was refused, and did not run".into()))
            }
            (tried, _) => {
                tried.map(|_| Finding::Failed("another agent's command was not refused, and did not run".into()))
            }
        }
    }

    pub async fn guard(&self, sandbox: &str) -> Checked {
        let record = self.record(sandbox);
        let why = match record.as_ref().and_then(|record| Some((record, record.details.guard.clone()?))) {
            Some((record, Presence::Ready(guard))) => {
                let mechanism = if guard.mechanism == Mechanism::Seccomp { "seccomp" } else { "ptrace" };
                let sudo = if guard.keeps_setuid { "works" } else { "gains nothing" };
                let tried = self.run_under_guard(&record.details.sandbox.id).await?;
                return Ok(Finding::Ok(format!("{mechanism}, at {}; sudo {sudo} under it; {tried}", guard.path)));
            }
            Some((_, Presence::Missing { why })) => why,
            Some((_, Presence::Pending)) => "the sandbox could not be asked".to_owned(),
            None => "this account cannot have it".to_owned(),
        };
        Ok(match self.accepts(GAP) {
            true => Finding::Gap(format!("missing, which the account accepts: {why}")),
            false => Finding::Failed(format!("missing: {why}")),
        })
    }

    /// A call under a mandate runs with no guard, so this one is left to policy. Its guard reports to the running gateway.
    async fn run_under_guard(&self, id: &str) -> Result<&'static str, Refusal> {
        let owner = InternalClient::for_doctors_agent(self.gateway, self.provider, true);
        match self.run_as(&owner, id, "uname").await {
            Err(refusal) if refusal.kind == Kind::Forbidden => {
                return Ok("policy lets an agent of no group run nothing to try it on");
            }
            Ok(output) if output.code != 0 => return Err(output.unexpected("a command under the guard")),
            ran => ran?,
        };
        let filter =
            Filter { sandbox: Some(id.to_owned()), action: Some(Activity::ACTION.into()), ..Filter::default() };
        let has_reported =
            || async { Ok(!query(&self.gateway.records.store, &filter, 1).await.map_err(store_failed)?.is_empty()) };
        match soon(has_reported).await? {
            true => Ok("it reported a command to the gateway"),
            false => Err(Refusal::failed("a command ran under the guard, whose report did not reach the gateway")),
        }
    }

    pub fn scratch(&self, name: &str) -> String {
        format!("{}sandgate-doctor-{name}", self.adapter.scratch_directory())
    }

    pub async fn run_line(&self, sandbox: &str, line: &str) -> Result<Output, Refusal> {
        self.run_as(&self.client(sandbox), sandbox, line).await
    }

    async fn run_as(&self, client: &dyn Client, sandbox: &str, line: &str) -> Result<Output, Refusal> {
        let ran = self.adapter.exec(client, sandbox, &format!("{{ {line}; }} 2>&1; echo {ENDED}$?")).await?;
        self.heard.add(format!("{}{}", ran.stdout, ran.stderr));
        let code = |rest: &str| rest.split_whitespace().next()?.parse().ok();
        match ran.stdout.rsplit_once(ENDED).and_then(|(text, rest)| Some((text, code(rest)?))) {
            Some((text, NOT_FOUND)) => {
                Err(Refusal::failed(format!("a program is not found in the sandbox: {:.200}", text.trim())))
            }
            Some((text, code)) => Ok(Output { code, text: format!("{text}{}", ran.stderr) }),
            None => Err(Output { code: ran.exit_code, text: ran.stderr }.unexpected("the shell")),
        }
    }
}

impl Output {
    pub fn unexpected(&self, what: &str) -> Refusal {
        Refusal::failed(format!("{what} ended with {}: {:.400}", self.code, self.text.trim()))
    }
}
