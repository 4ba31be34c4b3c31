//! Policies in one signed file.

use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};

use crate::{LoadError, Sources, layout};

/// Names the format, and keeps a signature made for another purpose from passing as a bundle's.
const FORMAT: &str = "sandgate-policy-bundle-1";
/// The same with teams, exceptions or the organisation's settings. A gateway from before those must not open it, since it
/// would take a team's permits for everybody's.
const FORMAT_WITH_TEAMS: &str = "sandgate-policy-bundle-2";
const PUBLIC: &str = "ed25519:";
const SECRET: &str = "ed25519-secret:";

/// Signs and opens bundles: JSON with a `format`, a `payload` string, and a `signature` of both.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bundle {
    format: String,
    signature: String,
    payload: String,
}

#[derive(Serialize, Deserialize)]
struct Payload {
    serial: u64,
    sources: Sources,
}

impl Bundle {
    /// The serial number and text of a bundle that one of `public_keys` signed.
    pub fn open(bytes: &[u8], public_keys: &[String]) -> Result<(u64, Sources), LoadError> {
        let keys = public_keys.iter().enumerate().map(|(index, key)| {
            let key = decode(key, PUBLIC).filter(|key| key.len() == 32);
            key.ok_or_else(|| refuse(format!("trusted key {} is not `{PUBLIC}` and 32 bytes in base64", index + 1)))
        });
        let keys = keys.collect::<Result<Vec<_>, _>>()?;

        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let bundle: Self = serde_json::from_slice(bytes).map_err(|error| {
            refuse(format!("not made by `sandgate policy bundle` (line {}, column {})", error.line(), error.column()))
        })?;
        if ![FORMAT, FORMAT_WITH_TEAMS].contains(&bundle.format.as_str()) {
            return Err(refuse(format!("its format is neither {FORMAT} nor {FORMAT_WITH_TEAMS}")));
        }
        let (message, signature) =
            (message(&bundle.format, &bundle.payload), decode(&bundle.signature, "").unwrap_or_default());
        if !keys.iter().any(|key| UnparsedPublicKey::new(&ED25519, key).verify(&message, &signature).is_ok()) {
            return Err(refuse("it has been changed, or was not signed by a trusted key"));
        }
        let Payload { serial, sources } = serde_json::from_str(&bundle.payload).map_err(refuse)?;
        Ok((serial, sources))
    }

    pub fn sign(sources: &Sources, serial: u64, secret_key: &str) -> Result<Vec<u8>, LoadError> {
        let key = decode(secret_key, SECRET).and_then(|der| Ed25519KeyPair::from_pkcs8(&der).ok());
        let key = key.ok_or_else(|| refuse("the signing key is not a secret key from `sandgate policy keygen`"))?;
        let payload = serde_json::to_string(&Payload { serial, sources: sources.clone() }).map_err(refuse)?;
        let has_teams = sources.files().any(|(name, _)| layout::LATER_SETTINGS.contains(&name));
        let format = if has_teams { FORMAT_WITH_TEAMS } else { FORMAT };
        let signature = BASE64.encode(key.sign(&message(format, &payload)));
        serde_json::to_vec_pretty(&Self { format: format.into(), signature, payload }).map_err(refuse)
    }

    pub fn is_public_key(text: &str) -> bool {
        decode(text, PUBLIC).is_some_and(|key| key.len() == 32)
    }

    /// A new (secret, public) pair of keys.
    pub fn generate_keys() -> Result<(String, String), LoadError> {
        let key = Ed25519KeyPair::generate().map_err(refuse)?;
        let secret = key.to_pkcs8().map_err(refuse)?;
        Ok((format!("{SECRET}{}", BASE64.encode(secret)), format!("{PUBLIC}{}", BASE64.encode(key.public_key()))))
    }
}

fn message(format: &str, payload: &str) -> Vec<u8> {
    format!("{format}\n{payload}").into_bytes()
}

fn decode(text: &str, prefix: &str) -> Option<Vec<u8>> {
    BASE64.decode(text.trim_start_matches('\u{feff}').trim().strip_prefix(prefix)?).ok()
}

fn refuse(cause: impl std::fmt::Display) -> LoadError {
    LoadError::new("policy bundle", cause)
}
