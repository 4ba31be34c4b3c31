//! A browser's session. Its cookie is a random number, and the store says what the person signed in with. That is looked
//! up in the config for every request, so a token that is removed or demoted takes its sessions with it.

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use chrono::Utc;
use sandgate_registry::Session;
use serde::{Deserialize, Serialize};

use super::Access;
use crate::admin::{Administrator, Problem};

#[derive(Serialize, Deserialize)]
pub enum Credential {
    /// The hash of an admin token.
    Token(String),
    /// What the issuer said of the person when they signed in.
    Oidc { issuer: String, person: Administrator },
}

impl Access {
    pub(super) async fn begin_session(&self, cookie: &str, name: &str, credential: &Credential) -> Result<(), Problem> {
        let (id, plain) = (hash(cookie), serde_json::to_string(credential).map_err(Problem::unavailable)?);
        let basis = hash(&plain);
        // Sealed, so that whoever can write to the database cannot make themselves an administrator.
        let sealed = self.gateway.keys.seal(&id, plain.into()).ok_or_else(|| Problem::unavailable("cannot seal it"))?;
        let expires = Utc::now() + self.session_life;
        let session = Session { id, person: name.to_owned(), credential: BASE64.encode(sealed), basis, expires };
        Ok(self.gateway.records.registry.begin_session(&session).await?)
    }

    pub(super) async fn session(&self, cookie: &str) -> Result<Option<Administrator>, Problem> {
        let id = hash(cookie);
        let stored = self.gateway.records.registry.session(&id).await?;
        let plain = stored.and_then(|stored| self.gateway.keys.unseal(&id, &BASE64.decode(stored).ok()?));
        Ok(plain.and_then(|(plain, _)| self.holder_of(serde_json::from_slice(&plain).ok()?)))
    }

    pub(super) async fn end_session(&self, cookie: &str) -> Result<(), Problem> {
        Ok(self.gateway.records.registry.end_session(&hash(cookie)).await?)
    }

    fn holder_of(&self, credential: Credential) -> Option<Administrator> {
        match credential {
            Credential::Token(known) => {
                self.tokens.iter().find(|(_, token)| hash(&token.get()) == known).map(|(holder, _)| holder.clone())
            }
            Credential::Oidc { issuer, person } => {
                self.sign_in().is_some_and(|settings| settings.issuer().url == issuer).then_some(person)
            }
        }
    }

    /// For a person whom `token` has just proved, as an admin token or an ID token.
    pub(super) fn credential(&self, token: &str, person: &Administrator) -> Credential {
        match self.sign_in().filter(|_| self.holder_of(Credential::Token(hash(token))).is_none()) {
            Some(settings) => Credential::Oidc { issuer: settings.issuer().url, person: person.clone() },
            None => Credential::Token(hash(token)),
        }
    }
}

fn hash(token: &str) -> String {
    BASE64.encode(digest(&SHA256, token.as_bytes()))
}
