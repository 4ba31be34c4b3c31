//! A browser's or a terminal's session. Its secret is a random number, and the store says what the person signed in with.
//! That is looked up in the config for every request, so a token that is removed or demoted takes its sessions with it.

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use chrono::{DateTime, Utc};
use sandgate_registry::Session;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Access, browser, unknown};
use crate::admin::{Administrator, Problem};

/// Starts the secret of a terminal's session, which is sent as a bearer token.
pub const TERMINAL_PREFIX: &str = "sandgate-session-";

#[derive(Serialize, Deserialize)]
pub enum Credential {
    /// The hash of an admin token.
    Token(String),
    /// What the issuer said of the person when they signed in.
    Oidc { issuer: String, person: Administrator },
}

/// Sealed in the store, so that whoever can write to the database cannot make themselves an administrator.
#[derive(Serialize, Deserialize)]
pub struct Held {
    pub credential: Credential,
    pub expires: DateTime<Utc>,
}

impl Access {
    pub(super) async fn begin_session(&self, id: String, name: &str, held: &Held) -> Result<(), Problem> {
        let sealed = self.gateway.keys.seal(&id, json!(held).to_string().into());
        let credential = BASE64.encode(sealed.ok_or_else(|| Problem::unavailable("cannot seal it"))?);
        let basis = session_id(&json!(held.credential).to_string());
        let session = Session { id, person: name.to_owned(), credential, basis, expires: held.expires };
        Ok(self.gateway.records.registry.begin_session(&session).await?)
    }

    pub(super) async fn session(&self, secret: &str) -> Result<Option<Administrator>, Problem> {
        Ok(self.held(secret).await?.and_then(|held| self.holder_of(&held.credential)))
    }

    pub(super) async fn held(&self, secret: &str) -> Result<Option<Held>, Problem> {
        let id = session_id(secret);
        let stored = self.gateway.records.registry.session(&id).await?;
        let plain = stored.and_then(|stored| self.gateway.keys.unseal(&id, &BASE64.decode(stored).ok()?));
        Ok(plain.and_then(|(plain, _)| serde_json::from_slice(&plain).ok()).filter(|it: &Held| it.expires > Utc::now()))
    }

    pub(super) async fn end_session(&self, secret: &str) -> Result<(), Problem> {
        Ok(self.gateway.records.registry.end_session(&session_id(secret)).await?)
    }

    pub(super) fn holder_of(&self, credential: &Credential) -> Option<Administrator> {
        match credential {
            Credential::Token(known) => {
                self.tokens.iter().find(|(_, token)| session_id(&token.get()) == *known).map(|(it, _)| it.clone())
            }
            Credential::Oidc { issuer, person } => {
                let settings = self.sign_in().filter(|settings| settings.issuer().url == *issuer)?;
                Some(Administrator {
                    name: person.name.clone(),
                    groups: settings.groups_of(&person.name, &person.groups),
                })
            }
        }
    }

    pub(super) fn person(&self, credential: &Credential) -> Result<Administrator, Problem> {
        self.holder_of(credential).ok_or_else(|| unknown("the token is not known"))
    }
}

pub fn new_terminal_secret() -> String {
    format!("{TERMINAL_PREFIX}{}", browser::random())
}

pub fn session_id(secret: &str) -> String {
    BASE64.encode(digest(&SHA256, secret.as_bytes()))
}
