//! The keys that sign the audit log, and the places outside the database where its checkpoints go.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use parking_lot::Mutex;
use sandgate_audit::{Checkpoint, Keyring, Signer};
use sandgate_store::Store;
use uuid::Uuid;

use crate::config::Config;
use crate::upstream::Webhook;

pub struct Proof {
    /// Reading the log takes no secret, so one that is out of reach is an error only once it is needed.
    signers: anyhow::Result<Vec<Arc<Signer>>>,
    pub keys: Keyring,
    pub file: Option<PathBuf>,
    webhook: anyhow::Result<Option<Webhook>>,
    /// The latest checkpoint of each chain that has yet to reach the file, and the webhook.
    unsent: [Mutex<BTreeMap<String, Checkpoint>>; 2],
}

impl Proof {
    pub async fn open(config: &Config, store: &Store) -> anyhow::Result<Self> {
        let signers = signers(config, store).await;
        let keys =
            Keyring { signers: signers.iter().flatten().cloned().collect(), public: config.audit.retired_keys()? };
        let webhook =
            Webhook::open(config, config.audit.checkpoint_webhook.clone()).await.context("[audit.checkpoint_webhook]");
        let file = config.audit.checkpoint_file.as_ref().map(|file| config.path(file));
        Ok(Self { signers, keys, file, webhook, unsent: Default::default() })
    }

    pub fn signer(&self) -> anyhow::Result<&Arc<Signer>> {
        let signers = self.signers.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        signers.first().context("there is no key to sign the audit log with")
    }

    /// With no key at hand, one that nobody trusts. Whatever writes asks for `signer` first.
    pub fn writing_key(&self) -> anyhow::Result<Arc<Signer>> {
        Ok(self.signer().cloned().or_else(|_| Signer::derive(&Uuid::new_v4().to_string()))?)
    }

    pub fn check_serving(&self) -> anyhow::Result<()> {
        self.signer()?;
        if let Some(file) = &self.file {
            append(file, b"").context("audit.checkpoint_file")?;
        }
        self.webhook().map(drop)
    }

    /// It goes out with the next `Records::checkpoint`.
    pub fn publish(&self, checkpoint: Checkpoint) {
        for unsent in &self.unsent {
            unsent.lock().insert(checkpoint.chain.clone(), checkpoint.clone());
        }
    }

    fn webhook(&self) -> anyhow::Result<Option<&Webhook>> {
        self.webhook.as_ref().map(Option::as_ref).map_err(|error| anyhow!("{error:#}"))
    }

    pub(super) async fn deliver(&self) -> anyhow::Result<()> {
        let [for_file, for_webhook] = &self.unsent;
        let filed = drain(for_file, |checkpoint| async move {
            let line = format!("{}\n", serde_json::to_string(&checkpoint)?);
            let Some(file) = self.file.clone() else { return Ok(()) };
            tokio::task::spawn_blocking(move || append(&file, line.as_bytes())).await?.context("audit.checkpoint_file")
        });
        let posted = drain(for_webhook, |checkpoint| async move {
            let Some(webhook) = self.webhook()? else { return Ok(()) };
            let id = format!("{}_{}_{}", checkpoint.chain, checkpoint.month, checkpoint.seq);
            webhook
                .post(&id, "application/json", serde_json::to_vec(&checkpoint)?)
                .await
                .context("audit.checkpoint_webhook")
        });
        let (filed, posted) = tokio::join!(filed, posted);
        filed.and(posted)
    }
}

async fn signers(config: &Config, store: &Store) -> anyhow::Result<Vec<Arc<Signer>>> {
    let (name, source) = match &config.audit.signing_keys {
        Some(source) => ("audit.signing_keys", source.clone()),
        None => ("keys", super::keys::source(config, store).context("keys")?),
    };
    let lines = source.read(&config.dir).await.context(name)?;
    lines
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .map(|line| Signer::derive(line).context(name))
        .collect()
}

/// What cannot be sent stays for the next time.
async fn drain<F>(unsent: &Mutex<BTreeMap<String, Checkpoint>>, send: impl Fn(Checkpoint) -> F) -> anyhow::Result<()>
where
    F: Future<Output = anyhow::Result<()>>,
{
    let waiting: Vec<_> = unsent.lock().values().cloned().collect();
    for checkpoint in waiting {
        send(checkpoint.clone()).await?;
        unsent.lock().retain(|_, other| *other != checkpoint);
    }
    Ok(())
}

fn append(path: &Path, line: &[u8]) -> anyhow::Result<()> {
    let write = || {
        let mut file = std::fs::OpenOptions::new().create(true).read(true).append(true).open(path)?;
        // A line that a full disk cut short must not take this one with it.
        let mut last = [b'\n'];
        let _ = file.seek(SeekFrom::End(-1)).and_then(|_| file.read_exact(&mut last));
        file.write_all(&[if last == *b"\n" { &b""[..] } else { b"\n" }, line].concat())?;
        file.sync_data()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
