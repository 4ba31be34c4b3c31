//! Secrets that a sandbox can use and never holds: it has a placeholder, and the proxy puts the value in one header.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName, HeaderValue};
use sandgate_adapters::Refusal;
use sandgate_adapters::wire::header;

use super::gate::Target;
use super::scrub::Scrubber;
use super::session::Session;
use crate::config::InjectedSecret;
use crate::features::proxy_credentials::placeholder;
use crate::state;

pub struct Secret {
    name: String,
    placeholder: String,
    settings: InjectedSecret,
    header: HeaderName,
    value: state::Secret,
}

impl Secret {
    pub async fn open(name: &str, settings: &InjectedSecret, dir: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            placeholder: placeholder(name),
            settings: settings.clone(),
            header: settings.header.parse()?,
            value: state::Secret::open(&settings.value, dir).await?,
        })
    }

    pub async fn refresh(&self) -> anyhow::Result<()> {
        self.value.refresh().await
    }

    pub fn is_bound(&self, session: &Session, target: &Target) -> bool {
        !self.settings.groups.is_disjoint(&session.context.caller().groups)
            && self.settings.hosts.iter().any(|host| host.matches(&target.host, target.port))
    }

    /// The header's new text, if it is to change.
    fn fill(&self, given: Option<&str>, value: &str) -> Option<String> {
        let Some(given) = given else { return self.settings.format.as_ref().map(|format| format.replace("{}", value)) };
        let basic = given
            .strip_prefix("Basic ")
            .and_then(|encoded| String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok());
        match basic.filter(|pair| pair.contains(&self.placeholder)) {
            Some(pair) => Some(format!("Basic {}", BASE64_STANDARD.encode(pair.replace(&self.placeholder, value)))),
            None => given.contains(&self.placeholder).then(|| given.replace(&self.placeholder, value)),
        }
    }
}

/// Returns what takes these secrets out of the reply, whether or not this request carries them: a host may show what
/// an earlier one sent.
pub fn apply<'a>(
    secrets: impl Iterator<Item = &'a Secret>,
    headers: &mut HeaderMap,
) -> Result<Option<Scrubber>, Refusal> {
    let mut values = Vec::new();
    for secret in secrets {
        let value = secret.value.get();
        if let Some(text) = secret.fill(header(headers, secret.header.as_str())?, &value) {
            let mut filled = HeaderValue::try_from(text)
                .map_err(|_| Refusal::failed(format!("{} is not valid in a header", secret.name)))?;
            filled.set_sensitive(true);
            headers.insert(&secret.header, filled);
        }
        values.push(value);
    }
    if values.is_empty() {
        return Ok(None);
    }
    // A compressed or partial reply could hold the value where it cannot be seen.
    headers.insert("accept-encoding", HeaderValue::from_static("identity"));
    headers.remove("range");
    Ok(Some(Scrubber::new(values.iter().map(|value| value.as_str()))))
}
