//! Tokens from OpenID Connect issuers: workloads' are mapped to SPIFFE IDs, and people's name a person.

use chrono::{DateTime, Utc};
use serde_json::{Map, Value};

use crate::jwt::{Claims, Unverified};
use crate::{Identity, Keys, Rejected, parse_id};

/// A token's claims, or UserInfo's.
pub type ClaimSet = Map<String, Value>;

#[derive(Clone, Default)]
pub struct Issuer {
    /// Exactly as in its tokens' `iss`.
    pub url: String,
    pub audience: String,
    /// What a token's holder is called. `{claim}` and `{/json/pointer}` stand for claims.
    pub name: String,
    /// The only trust domain that a workload's name may be in.
    pub trust_domain: Option<String>,
    /// What the person is called in a token that has an actor. By default, its subject.
    pub person: Option<String>,
    /// Claims that must have these values, or be lists that do. A shared issuer signs for strangers too.
    pub require: Vec<(String, String)>,
    pub keys: Keys,
}

pub struct Person {
    pub name: String,
    pub groups: Vec<String>,
}

impl Issuer {
    /// Checks all but `require`, which may be about claims that only UserInfo has.
    pub fn claims(&self, token: &str, now: DateTime<Utc>) -> Result<ClaimSet, Rejected> {
        Ok(self.verify(Unverified::read(token)?, now)?.0.into_set())
    }

    /// With no `name` of the issuer's own, a person is called by their address, or by their subject if they have none.
    pub fn person(&self, claims: &ClaimSet, groups_claim: &str) -> Result<Person, Rejected> {
        self.check_required(claims)?;
        let usual = if text(claims, "email").is_some() { "{email}" } else { "{sub}" };
        let name = if self.name.is_empty() { usual } else { &self.name };
        // Anyone can type someone else's address into a profile.
        if name.contains("{email}") && text(claims, "email_verified").is_some_and(|verified| verified != "true") {
            return Err(Rejected::Claim("email_verified".into()));
        }
        Ok(Person { name: fill(name, claims)?, groups: texts(claims, groups_claim) })
    }

    /// In a token with an actor (RFC 8693), the actor's claims name the agent, and the subject is the person.
    pub(crate) fn workload(&self, token: Unverified, now: DateTime<Utc>) -> Result<Identity, Rejected> {
        let (claims, expires) = self.verify(token, now)?;
        let (bound_to, has_actor) = (claims.cnf.as_ref().map(|cnf| cnf.certificate.clone()), claims.act.is_some());
        let mut claims = claims.into_set();
        self.check_required(&claims)?;
        let person = has_actor.then(|| fill(self.person.as_deref().unwrap_or("{sub}"), &claims)).transpose()?;
        claims.extend(claims.get("act").and_then(Value::as_object).cloned().unwrap_or_default());
        let (id, domain) = parse_id(&fill(&self.name, &claims)?)?;
        if self.trust_domain.as_ref().is_some_and(|own| *own != domain) {
            return Err(Rejected::TrustDomain(domain));
        }
        Ok(Identity { id, person, bound_to, expires })
    }

    fn verify(&self, token: Unverified, now: DateTime<Utc>) -> Result<(Claims, DateTime<Utc>), Rejected> {
        if token.claims.iss.as_ref() != Some(&self.url) {
            return Err(Rejected::Claim("iss".into()));
        }
        token.verify(&self.keys, &self.audience, now)
    }

    fn check_required(&self, claims: &ClaimSet) -> Result<(), Rejected> {
        let missing = self.require.iter().find(|(name, value)| !texts(claims, name).contains(value));
        missing.map_or(Ok(()), |(name, _)| Err(Rejected::Claim(name.clone())))
    }
}

fn fill(template: &str, claims: &ClaimSet) -> Result<String, Rejected> {
    let mut parts = template.split('{');
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (field, rest) = part.split_once('}').unwrap_or((part, ""));
        let name = field.strip_suffix("|escape").unwrap_or(field);
        let value = text(claims, name).ok_or_else(|| Rejected::Claim(name.into()))?;
        filled += &if name == field { value } else { escape(&value) };
        filled += rest;
    }
    Ok(filled)
}

/// One segment of a SPIFFE ID. No two texts give the same.
fn escape(text: &str) -> String {
    let byte = |byte: u8| match byte {
        b'.' | b'-' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("_{byte:02x}"),
    };
    text.bytes().map(byte).collect()
}

fn find<'a>(claims: &'a ClaimSet, name: &str) -> Option<&'a Value> {
    match name.strip_prefix('/').map(|pointer| pointer.split_at(pointer.find('/').unwrap_or(pointer.len()))) {
        Some((first, rest)) => claims.get(&first.replace("~1", "/").replace("~0", "~"))?.pointer(rest),
        None => claims.get(name),
    }
}

fn text(claims: &ClaimSet, name: &str) -> Option<String> {
    find(claims, name).and_then(scalar).filter(|text| !text.is_empty())
}

/// Some issuers write a list of one as its only item.
fn texts(claims: &ClaimSet, name: &str) -> Vec<String> {
    match find(claims, name) {
        Some(Value::Array(items)) => items.iter().filter_map(scalar).collect(),
        other => other.and_then(scalar).into_iter().collect(),
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}
