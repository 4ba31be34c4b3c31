//! `[audit]`: what is recorded, how it is proved, how long it is kept and where it is sent.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use sandgate_audit::{PublicKey, Redactor};
use serde::Deserialize;

use super::{Source, Text};

const DAY: u64 = 86_400;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Audit {
    pub redact: Vec<String>,
    pub capture_output_bytes: usize,
    /// The largest written file whose text is kept.
    pub capture_file_bytes: usize,
    /// Like `keys`, which it defaults to: one a line, and the first signs.
    pub signing_keys: Option<Source>,
    /// The public halves of keys that once signed.
    retired_keys: Vec<String>,
    #[serde(with = "humantime_serde")]
    pub checkpoint_every: Duration,
    pub checkpoint_file: Option<PathBuf>,
    pub checkpoint_webhook: Option<Webhook>,
    #[serde(with = "humantime_serde")]
    pub retention: Option<Duration>,
    pub archive: Option<Archive>,
    pub forward: Option<Forward>,
    pub on_outage: OnOutage,
    pub spool_file: PathBuf,
    pub spool_mib: u32,
    /// How old the registry may get while records are spooled: a suspension can go unseen for this long.
    #[serde(with = "humantime_serde")]
    pub spool_for: Duration,
}

/// What is not set here comes from the `AWS_*` variables, or the machine's role.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Archive {
    /// `s3://BUCKET/PREFIX`, or a folder.
    pub location: String,
    #[serde(default, deserialize_with = "super::web_url")]
    pub endpoint: Option<url::Url>,
    pub region: Option<String>,
    pub access_key: Option<Text>,
    pub secret_key: Option<Source>,
    pub ca_file: Option<PathBuf>,
    #[serde(default)]
    pub allow_plaintext: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnOutage {
    Refuse,
    Spool,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    pub url: Text,
    /// Signs each request.
    pub secret: Option<Source>,
    #[serde(default)]
    pub headers: BTreeMap<String, Text>,
    pub ca_file: Option<PathBuf>,
    #[serde(default)]
    pub allow_plaintext: bool,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Forward {
    url: Text,
    #[serde(default)]
    pub format: ForwardFormat,
    secret: Option<Source>,
    #[serde(default)]
    headers: BTreeMap<String, Text>,
    ca_file: Option<PathBuf>,
    #[serde(default)]
    allow_plaintext: bool,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ForwardFormat {
    #[default]
    Jsonl,
    Ocsf,
    Otlp,
    Splunk,
    Elastic,
    Datadog,
}

impl Default for Audit {
    fn default() -> Self {
        Self {
            redact: Vec::new(),
            capture_output_bytes: 0,
            capture_file_bytes: 0,
            signing_keys: None,
            retired_keys: Vec::new(),
            checkpoint_every: Duration::from_secs(60),
            checkpoint_file: None,
            checkpoint_webhook: None,
            retention: None,
            archive: None,
            forward: None,
            on_outage: OnOutage::Refuse,
            spool_file: "sandgate-spool.db".into(),
            spool_mib: 1024,
            spool_for: Duration::from_secs(300),
        }
    }
}

impl Audit {
    pub fn spools(&self) -> bool {
        self.on_outage == OnOutage::Spool
    }

    pub fn retired_keys(&self) -> anyhow::Result<Vec<PublicKey>> {
        self.retired_keys.iter().map(|key| key.parse().context("audit.retired_keys")).collect()
    }

    pub(super) fn check(&self) -> anyhow::Result<()> {
        ensure!(self.capture_output_bytes <= 1 << 20, "audit.capture_output_bytes must be at most 1048576");
        ensure!(self.capture_file_bytes <= 64 << 10, "audit.capture_file_bytes must be at most 65536");
        ensure!((1..=DAY).contains(&self.checkpoint_every.as_secs()), "audit.checkpoint_every must be from 1s to 1d");
        ensure!(
            self.retention.is_none_or(|kept| (DAY..=36_525 * DAY).contains(&kept.as_secs())),
            "audit.retention must be from 1d to 100y; `m` is minutes, so write months as in 6months"
        );
        Redactor::new(&self.redact).context("audit.redact")?;
        self.archive.iter().try_for_each(Archive::check).context("audit.archive")?;
        self.retired_keys().map(drop)
    }
}

impl Archive {
    /// With the prefix. `None` for a folder.
    pub fn bucket(&self) -> Option<(&str, &str)> {
        self.location.strip_prefix("s3://").map(|rest| rest.split_once('/').unwrap_or((rest, "")))
    }

    fn check(&self) -> anyhow::Result<()> {
        let is_place = match self.bucket() {
            Some((bucket, _)) => !bucket.is_empty(),
            None => !self.location.is_empty() && !self.location.contains("://"),
        };
        ensure!(is_place, "location must be s3://BUCKET/PREFIX, or a folder");
        ensure!(self.access_key.is_some() == self.secret_key.is_some(), "access_key and secret_key go together");
        ensure!(
            self.endpoint
                .as_ref()
                .is_none_or(|url| super::is_secure(url) || (self.allow_plaintext && url.scheme() == "http")),
            "endpoint must be https://. For http:// beyond loopback, set allow_plaintext = true beside it"
        );
        Ok(())
    }
}

impl Forward {
    pub fn webhook(&self) -> Webhook {
        let Self { url, secret, headers, ca_file, allow_plaintext, .. } = self.clone();
        Webhook { url, secret, headers, ca_file, allow_plaintext }
    }
}
