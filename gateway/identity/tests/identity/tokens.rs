use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use chrono::Utc;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use rcgen::KeyPair;
use sandgate_identity::{Issuer, Keys, Rejected, Verifier};
use serde_json::{Value, json};

use crate::{HOUR, ID, trusting};

struct Signer(KeyPair);

impl Signer {
    fn new() -> Self {
        Self(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())
    }

    fn bundle(&self, purpose: &str) -> String {
        let (x, y) = (BASE64.encode(&self.0.public_key_raw()[1..33]), BASE64.encode(&self.0.public_key_raw()[33..]));
        json!({"keys": [{"use": purpose, "kid": "k", "kty": "EC", "crv": "P-256", "x": x, "y": y}]}).to_string()
    }

    fn sign(&self, changes: Value) -> String {
        let header = Header { kid: Some("k".into()), ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, &claims(changes), &EncodingKey::from_ec_der(self.0.serialized_der())).unwrap()
    }

    fn verifier(&self) -> Verifier {
        trusting(&[("corp.test", &self.bundle("jwt-svid"))])
    }
}

/// Good claims with `changes`; null removes one.
fn claims(changes: Value) -> Value {
    let mut claims = json!({"sub": ID, "aud": "sandgate", "exp": Utc::now().timestamp() + 600});
    claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    claims
}

fn rejection(changes: Value) -> Rejected {
    let signer = Signer::new();
    signer.verifier().token(&signer.sign(changes), Utc::now()).unwrap_err()
}

#[test]
fn accepts_a_good_token_until_it_expires_even_when_remembered() {
    let signer = Signer::new();
    let (verifier, token) = (signer.verifier(), signer.sign(json!({"aud": ["other", "sandgate"]})));
    assert_eq!(verifier.token(&token, Utc::now()).unwrap().id, ID);
    assert_eq!(verifier.token(&token, Utc::now() + HOUR), Err(Rejected::Expired));
}

#[test]
fn refuses_an_expired_token() {
    assert_eq!(rejection(json!({"exp": Utc::now().timestamp() - 1})), Rejected::Expired);
}

#[test]
fn refuses_a_token_with_no_expiry() {
    assert_eq!(rejection(json!({"exp": null})), Rejected::Malformed("it has no expiry"));
}

#[test]
fn refuses_a_token_that_is_not_yet_valid() {
    assert_eq!(rejection(json!({"nbf": Utc::now().timestamp() + 300})), Rejected::NotYetValid);
}

#[test]
fn refuses_the_wrong_audience() {
    assert_eq!(rejection(json!({"aud": ["sandgate-2"]})), Rejected::Audience("sandgate".into()));
}

#[test]
fn refuses_a_missing_audience() {
    assert_eq!(rejection(json!({"aud": null})), Rejected::Audience("sandgate".into()));
}

#[test]
fn refuses_an_unknown_trust_domain() {
    assert_eq!(rejection(json!({"sub": "spiffe://other.test/a"})), Rejected::TrustDomain("other.test".into()));
}

#[test]
fn refuses_a_subject_that_is_not_a_workloads_id() {
    for subject in ["alice", "spiffe://corp.test", "spiffe://corp.test/a/../b", "spiffe://corp.test/*"] {
        assert!(matches!(rejection(json!({"sub": subject})), Rejected::BadId(_)), "{subject}");
    }
}

#[test]
fn one_trust_domain_cannot_sign_for_another() {
    let (ours, theirs) = (Signer::new(), Signer::new());
    let verifier = trusting(&[("corp.test", &ours.bundle("jwt-svid")), ("other.test", &theirs.bundle("jwt-svid"))]);
    assert!(verifier.token(&theirs.sign(json!({"sub": "spiffe://other.test/a"})), Utc::now()).is_ok());
    for claims in [json!({}), json!({"sub": "spiffe://other.test/a", "act": {"sub": ID}})] {
        assert_eq!(verifier.token(&theirs.sign(claims), Utc::now()), Err(Rejected::Signature));
    }
}

#[test]
fn refuses_alg_none() {
    let token = format!("{}.{}.", BASE64.encode(r#"{"alg":"none"}"#), BASE64.encode(claims(json!({})).to_string()));
    assert_eq!(Signer::new().verifier().token(&token, Utc::now()), Err(Rejected::Algorithm));
}

#[test]
fn refuses_a_token_keyed_by_hmac_with_the_public_key() {
    let signer = Signer::new();
    let key = EncodingKey::from_secret(signer.0.public_key_raw()).unwrap();
    let token = jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims(json!({})), &key).unwrap();
    assert_eq!(signer.verifier().token(&token, Utc::now()), Err(Rejected::Algorithm));
}

#[test]
fn a_key_signs_tokens_only_if_that_is_its_stated_use() {
    let signer = Signer::new();
    for purpose in ["x509-svid", "sig"] {
        let verifier = trusting(&[("corp.test", &signer.bundle(purpose))]);
        assert_eq!(verifier.token(&signer.sign(json!({})), Utc::now()), Err(Rejected::UnknownKey { issuer: None }));
    }
}

#[test]
fn a_token_can_name_a_person_and_a_certificate() {
    let signer = Signer::new();
    let token = signer.sign(json!({"sub": "user@corp.test", "act": {"sub": ID}, "cnf": {"x5t#S256": "print"}}));
    let found = signer.verifier().token(&token, Utc::now()).unwrap();
    assert_eq!(
        (&*found.id, found.person.as_deref(), found.bound_to.as_deref()),
        (ID, Some("user@corp.test"), Some("print"))
    );
    assert!(matches!(rejection(json!({"cnf": {"jkt": "key"}})), Rejected::Malformed(_)));
}

#[test]
fn an_oidc_token_is_mapped_to_a_spiffe_id() {
    let signer = Signer::new();
    let issuer = Issuer {
        url: "https://cluster.test".into(),
        audience: "sandgate".into(),
        name: "spiffe://corp.test/ns/{/kubernetes.io/namespace}/sa/{/kubernetes.io/serviceaccount/name}".into(),
        require: vec![("team".into(), "ours".into())],
        keys: Keys::parse(signer.bundle("sig").as_bytes()).unwrap(),
        ..Issuer::default()
    };
    let verifier = Verifier::new("sandgate".into(), [].into(), vec![issuer]);
    let check = |team: &str, name: &str| {
        let pod = json!({"namespace": "ci", "serviceaccount": {"name": name}});
        let claims =
            json!({"iss": "https://cluster.test", "sub": "system:serviceaccount", "team": team, "kubernetes.io": pod});
        verifier.token(&signer.sign(claims), Utc::now()).map(|identity| identity.id.clone())
    };
    assert_eq!(check("ours", "builder").unwrap(), "spiffe://corp.test/ns/ci/sa/builder");
    assert_eq!(check("theirs", "builder"), Err(Rejected::Claim("team".into())));
    assert!(matches!(check("ours", "../admin"), Err(Rejected::BadId(_))));
}

fn issuer(signer: &Signer, name: &str) -> Issuer {
    let keys = Keys::parse(signer.bundle("sig").as_bytes()).unwrap();
    Issuer { url: "https://idp.test".into(), audience: "sandgate".into(), name: name.into(), keys, ..Issuer::default() }
}

/// The agent and the person.
fn workload(issuers: &[Issuer], signer: &Signer, mut claims: Value) -> Result<(String, Option<String>), Rejected> {
    claims["iss"] = json!("https://idp.test");
    let identity =
        Verifier::new("sandgate".into(), [].into(), issuers.to_vec()).token(&signer.sign(claims), Utc::now());
    identity.map(|identity| (identity.id.clone(), identity.person.clone()))
}

#[test]
fn an_issuer_can_name_spiffe_ids_in_its_own_domain_alone() {
    let signer = Signer::new();
    let issuers = [Issuer { trust_domain: Some("agents.test".into()), ..issuer(&signer, "{sub}") }];
    let check = |subject: &str| workload(&issuers, &signer, json!({"sub": subject}));
    assert_eq!(check("spiffe://agents.test/resources/a"), Ok(("spiffe://agents.test/resources/a".into(), None)));
    assert_eq!(check(ID), Err(Rejected::TrustDomain("corp.test".into())));
    assert_eq!(workload(&[], &signer, json!({"sub": "job"})), Err(Rejected::Issuer("https://idp.test".into())));
}

#[test]
fn an_issuers_actor_is_the_agent_and_its_subject_the_person() {
    let (signer, claims) = (Signer::new(), json!({"sub": "u1", "email": "u@corp.test", "act": {"sub": "bot"}}));
    for name in ["spiffe://corp.test/{sub}", "spiffe://corp.test/{/act/sub}"] {
        let found = workload(&[issuer(&signer, name)], &signer, claims.clone());
        assert_eq!(found, Ok(("spiffe://corp.test/bot".into(), Some("u1".into()))));
    }
    let by_address = Issuer { person: Some("{email}".into()), ..issuer(&signer, "spiffe://corp.test/{sub}") };
    assert_eq!(workload(&[by_address], &signer, claims).unwrap().1.unwrap(), "u@corp.test");
}

#[test]
fn one_issuer_can_be_listed_twice_require_an_item_and_escape_a_claim() {
    let (east, west) = (Signer::new(), Signer::new());
    let required = vec![("roles".to_owned(), "agent".to_owned())];
    let issuers = [
        issuer(&east, "spiffe://corp.test/east/{sub|escape}"),
        Issuer { require: required, ..issuer(&west, "spiffe://corp.test/west/{sub}") },
    ];
    let id = |signer, claims| workload(&issuers, signer, claims).map(|(id, _)| id);
    assert_eq!(id(&east, json!({"sub": "a_b@x.y:/z"})).unwrap(), "spiffe://corp.test/east/a_5fb_40x.y_3a_2fz");
    assert_eq!(id(&west, json!({"sub": "a", "roles": ["other", "agent"]})).unwrap(), "spiffe://corp.test/west/a");
    assert!(id(&west, json!({"sub": "a", "roles": ["agents"]})).is_err());
}

#[test]
fn a_person_is_read_as_issuers_write_them() {
    let person = |claims: Value, groups| {
        Issuer::default().person(claims.as_object().unwrap(), groups).map(|it| (it.name, it.groups.join(" ")))
    };
    let nested = json!({"sub": "1", "realm_access": {"roles": ["a", "b"]}});
    assert_eq!(person(nested, "/realm_access/roles"), Ok(("1".into(), "a b".into())));
    let as_text = json!({"email": "a@b", "email_verified": "true", "https://corp.test/groups": "a"});
    assert_eq!(person(as_text, "https://corp.test/groups"), Ok(("a@b".into(), "a".into())));
    for unverified in [json!(false), json!("false")] {
        assert!(person(json!({"email": "a@b", "email_verified": unverified}), "groups").is_err());
    }
}
