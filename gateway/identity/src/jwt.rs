//! The checks that every token must pass, whoever issued it.

use chrono::{DateTime, Utc};
use jsonwebtoken::{Algorithm, Validation};
use serde::{Deserialize, Serialize};

use crate::{ClaimSet, Keys, Rejected};

const MAX_BYTES: usize = 16 << 10;
/// An issuer's clock may run this many seconds ahead of ours.
const CLOCK_SKEW: f64 = 30.0;

#[derive(Clone, Deserialize)]
pub struct Claims {
    pub sub: String,
    pub iss: Option<String>,
    aud: Option<Audience>,
    exp: Option<f64>,
    nbf: Option<f64>,
    pub act: Option<Actor>,
    pub cnf: Option<Confirmation>,
    #[serde(flatten)]
    rest: ClaimSet,
}

impl Claims {
    /// Those that a name or a requirement can use.
    pub fn into_set(mut self) -> ClaimSet {
        self.rest.insert("sub".into(), self.sub.into());
        self.rest.extend(self.act.map(|actor| ("act".into(), serde_json::json!(actor))));
        self.rest
    }
}

#[derive(Clone, Deserialize)]
#[serde(untagged)]
enum Audience {
    One(String),
    Many(Vec<String>),
}

/// RFC 8693: `sub` is the person, and the actor is who acts for them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Actor {
    pub sub: String,
    #[serde(flatten)]
    rest: ClaimSet,
}

/// RFC 8705. Any other way to confirm cannot be checked here, and so makes the token unreadable.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Confirmation {
    #[serde(rename = "x5t#S256")]
    pub certificate: String,
}

/// A token whose claims only say which keys to check it with.
#[derive(Clone)]
pub struct Unverified<'a> {
    token: &'a str,
    header: jsonwebtoken::Header,
    pub claims: Claims,
}

impl<'a> Unverified<'a> {
    pub fn read(token: &'a str) -> Result<Self, Rejected> {
        use Algorithm::{ES256, ES384, PS256, PS384, PS512, RS256, RS384, RS512};
        if token.len() > MAX_BYTES {
            return Err(Rejected::Malformed("it is longer than 16 KiB"));
        }
        let claims = jsonwebtoken::dangerous::insecure_decode_claims(token)
            .map_err(|_| Rejected::Malformed("it is not a JWT with a subject"))?;
        // The library knows no `none`, so such a header does not parse.
        let header = jsonwebtoken::decode_header(token).map_err(|_| Rejected::Algorithm)?;
        if ![RS256, RS384, RS512, ES256, ES384, PS256, PS384, PS512].contains(&header.alg) {
            return Err(Rejected::Algorithm);
        }
        if header.crit.is_some() {
            return Err(Rejected::Malformed("it has a crit header"));
        }
        Ok(Self { token, header, claims })
    }

    pub fn token_type(&self) -> Option<&str> {
        self.header.typ.as_deref()
    }

    /// The claims and the time that they lapse.
    pub fn verify(self, keys: &Keys, audience: &str, now: DateTime<Utc>) -> Result<(Claims, DateTime<Utc>), Rejected> {
        self.check_signature(keys)?;
        let Self { claims, .. } = self;
        let addressed = match &claims.aud {
            Some(Audience::One(one)) => one == audience,
            Some(Audience::Many(many)) => many.iter().any(|one| one == audience),
            None => false,
        };
        if !addressed {
            return Err(Rejected::Audience(audience.to_owned()));
        }
        let expires = claims.exp.and_then(|seconds| DateTime::from_timestamp(seconds as i64, 0));
        let expires = expires.ok_or(Rejected::Malformed("it has no expiry"))?;
        if expires <= now {
            return Err(Rejected::Expired);
        }
        if claims.nbf.is_some_and(|start| start > now.timestamp() as f64 + CLOCK_SKEW) {
            return Err(Rejected::NotYetValid);
        }
        Ok((claims, expires))
    }

    fn check_signature(&self, keys: &Keys) -> Result<(), Rejected> {
        let mut signature_only = Validation::new(self.header.alg);
        signature_only.required_spec_claims.clear();
        signature_only.validate_exp = false;
        signature_only.validate_aud = false;
        let mut named = keys.0.iter().filter(|(id, _)| self.header.kid.is_none() || *id == self.header.kid).peekable();
        if named.peek().is_none() {
            return Err(Rejected::UnknownKey { issuer: self.claims.iss.clone() });
        }
        let signed = named
            .any(|(_, key)| jsonwebtoken::decode::<serde::de::IgnoredAny>(self.token, key, &signature_only).is_ok());
        if signed { Ok(()) } else { Err(Rejected::Signature) }
    }
}
