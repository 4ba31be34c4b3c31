//! The gateway's own keys, which every replica shares. They sign the tokens that it issues, and encrypt providers' tokens.
//! The source has one key a line. The first is used, and the rest are still accepted.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use arc_swap::ArcSwap;
use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::{constant_time, hkdf, hmac, rand};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use rustls::sign::CertifiedKey;
use sandgate_adapters::Refusal;
use sandgate_guard_protocol::PortKey;
use sandgate_store::Store;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Secret;
use crate::config::{Config, Source};

pub struct Keys {
    secret: Secret,
    ring: ArcSwap<Vec<Key>>,
    derived_from: ArcSwap<String>,
    validation: Validation,
}

struct Key {
    signs: EncodingKey,
    verifies: DecodingKey,
    seals: LessSafeKey,
    tags: hmac::Key,
    port: (PortKey, Arc<CertifiedKey>),
}

/// What a credential says of its holder, and the content of a token that the gateway issues.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Claims {
    #[serde(rename = "sub")]
    pub agent: String,
    /// Where it is accepted.
    #[serde(rename = "aud")]
    pub purpose: String,
    pub exp: u64,
    pub account: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub person: Option<String>,
    /// The thumbprint of the client certificate that the agent's own token was bound to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bound_to: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exec: Option<ExecClaim>,
}

/// The exec that a credential for the egress proxy belongs to.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "ExecTuple", into = "ExecTuple")]
pub struct ExecClaim {
    pub record: Uuid,
    /// The replica that relays it.
    pub replica: u32,
    pub programs: BTreeSet<String>,
}

/// Its form in a token.
type ExecTuple = (Uuid, u32, BTreeSet<String>);

impl From<ExecTuple> for ExecClaim {
    fn from((record, replica, programs): ExecTuple) -> Self {
        Self { record, replica, programs }
    }
}

impl From<ExecClaim> for ExecTuple {
    fn from(claim: ExecClaim) -> Self {
        (claim.record, claim.replica, claim.programs)
    }
}

impl Keys {
    pub async fn open(config: &Config, store: &Store) -> anyhow::Result<Self> {
        let secret = Secret::open(&source(config, store)?, &config.dir).await?;
        let mut validation = Validation::new(Algorithm::HS256);
        validation.leeway = 0;
        validation.validate_aud = false;
        Ok(Self {
            ring: ArcSwap::from_pointee(derive(&secret.get())?),
            derived_from: secret.get().into(),
            secret,
            validation,
        })
    }

    pub async fn refresh(&self) -> anyhow::Result<()> {
        self.secret.refresh().await?;
        let lines = self.secret.get();
        if lines != self.derived_from.load_full() {
            self.ring.store(Arc::new(derive(&lines)?));
            self.derived_from.store(lines);
        }
        Ok(())
    }

    pub fn are_rotating(&self) -> bool {
        self.ring.load().len() > 1
    }

    pub fn sign(&self, mut claims: Claims, ttl: Duration) -> Result<String, Refusal> {
        claims.exp = jsonwebtoken::get_current_timestamp().saturating_add(ttl.as_secs());
        self.sign_as_is(&claims)
    }

    /// The same claims give the same token, for as long as the first key stays.
    pub fn sign_as_is(&self, claims: &Claims) -> Result<String, Refusal> {
        let header = Header { typ: None, ..Header::new(Algorithm::HS256) };
        let token = self.ring.load().first().and_then(|key| jsonwebtoken::encode(&header, claims, &key.signs).ok());
        token.ok_or_else(|| Refusal::failed("cannot sign a token"))
    }

    pub fn verify(&self, token: &str, purpose: &str) -> Option<Claims> {
        let decoded = self
            .ring
            .load()
            .iter()
            .find_map(|key| jsonwebtoken::decode::<Claims>(token, &key.verifies, &self.validation).ok());
        decoded.map(|decoded| decoded.claims).filter(|claims| claims.purpose == purpose)
    }

    pub fn port_key(&self) -> Result<PortKey, Refusal> {
        self.ring.load().first().map(|key| key.port.0.clone()).ok_or_else(|| Refusal::failed("the gateway has no key"))
    }

    /// For a guard that asks for its key by name.
    pub fn port_certificate(&self, name: &str) -> Option<Arc<CertifiedKey>> {
        self.ring.load().iter().find(|key| key.port.0.name == name).map(|key| key.port.1.clone())
    }

    /// A password for `name`, where there is no room for a token.
    pub fn tag(&self, name: &str) -> String {
        self.ring.load().first().map(|key| hex::encode(hmac::sign(&key.tags, name.as_bytes()))).unwrap_or_default()
    }

    pub fn is_tag(&self, name: &str, tag: &str) -> bool {
        self.is_start_of_tag(name, tag, hmac::HMAC_SHA256.digest_algorithm().output_len())
    }

    /// For where there is room for only a tag's first `bytes`.
    pub fn is_start_of_tag(&self, name: &str, start: &str, bytes: usize) -> bool {
        let start = hex::decode(start).unwrap_or_default();
        let matches = |key: &Key| {
            let tag = hmac::sign(&key.tags, name.as_bytes());
            tag.as_ref().get(..bytes).is_some_and(|tag| constant_time::verify_slices_are_equal(tag, &start).is_ok())
        };
        self.ring.load().iter().any(matches)
    }

    /// `place` ties the result to one row, so that it cannot be copied into another.
    pub fn seal(&self, place: &str, mut plain: Vec<u8>) -> Option<Vec<u8>> {
        let mut nonce = [0; NONCE_LEN];
        rand::fill(&mut nonce).ok()?;
        self.ring
            .load()
            .first()?
            .seals
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(place), &mut plain)
            .ok()?;
        Some([&nonce, plain.as_slice()].concat())
    }

    /// Also says whether the key in use sealed it.
    pub fn unseal(&self, place: &str, sealed: &[u8]) -> Option<(Vec<u8>, bool)> {
        let (nonce, cipher) = sealed.split_first_chunk::<NONCE_LEN>()?;
        self.ring.load().iter().enumerate().find_map(|(index, key)| {
            let mut bytes = cipher.to_vec();
            let length =
                key.seals.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(place), &mut bytes).ok()?.len();
            bytes.truncate(length);
            Some((bytes, index == 0))
        })
    }
}

pub(super) fn source(config: &Config, store: &Store) -> anyhow::Result<Source> {
    if let Some(source) = &config.keys {
        return Ok(source.clone());
    }
    ensure!(
        matches!(store, Store::Sqlite(_)),
        "replicas on Postgres must share a key: make one with `openssl rand -hex 32`"
    );
    generate_key_file(&config.dir.join("sandgate.keys"))?;
    Ok(Source::File { file: "sandgate.keys".into() })
}

fn derive(lines: &str) -> anyhow::Result<Vec<Key>> {
    let key = |(index, line): (usize, &str)| {
        ensure!(line.len() >= 32, "key {} is shorter than 32 characters", index + 1);
        let root = hkdf::Salt::new(hkdf::HKDF_SHA256, b"sandgate").extract(line.as_bytes());
        let expand = |purpose: &str| {
            let mut bytes = [0; 32];
            root.expand(&[purpose.as_bytes()], hkdf::HKDF_SHA256)?.fill(&mut bytes).map(|()| bytes)
        };
        Ok(Key {
            signs: EncodingKey::from_secret(&expand("stand-in")?)?,
            verifies: DecodingKey::from_secret(&expand("stand-in")?)?,
            seals: LessSafeKey::new(UnboundKey::new(&AES_256_GCM_SIV, &expand("seal")?)?),
            tags: hmac::Key::new(hmac::HMAC_SHA256, &expand("tag")?),
            port: super::port_key::derive(&expand("egress-port")?)?,
        })
    };
    lines.lines().map(str::trim).filter(|line| !line.is_empty()).enumerate().map(key).collect()
}

/// Writes a random key that only its owner can read, unless the file exists.
pub fn generate_key_file(path: &Path) -> anyhow::Result<()> {
    if path.exists() {
        return Ok(());
    }
    let mut key = [0; 32];
    rand::fill(&mut key)?;
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        writeln!(file, "{}", hex::encode(key))?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path).map(drop).or_else(|error| if path.exists() { Ok(()) } else { Err(error.error) })
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
