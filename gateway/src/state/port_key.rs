//! The key by which the egress port proves itself to the guard. It is derived, so every replica has the same.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{CertificateParams, KeyPair, PublicKeyData};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::CertifiedKey;
use sandgate_guard_protocol::PortKey;

use crate::net::crypto;

/// What comes before an Ed25519 seed in PKCS #8 (RFC 8410, section 10.3).
const PKCS8: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

pub fn derive(seed: &[u8; 32]) -> anyhow::Result<(PortKey, Arc<CertifiedKey>)> {
    let private = PrivatePkcs8KeyDer::from([PKCS8, seed].concat());
    let pair = KeyPair::try_from(&private)?;
    let name = format!("k{:.12}.sandgate.invalid", hex::encode(pair.der_bytes()));
    let certificate = CertificateParams::new([name.clone()])?.self_signed(&pair)?;
    let certified = CertifiedKey::from_der(vec![certificate.into()], private.into(), &crypto())?;
    Ok((PortKey { name, public: BASE64_STANDARD.encode(pair.subject_public_key_info()) }, certified.into()))
}
