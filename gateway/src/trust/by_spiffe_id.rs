//! Knows a TLS server by its SVID, not by its host name.

use std::sync::Arc;

use chrono::Utc;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, Error, SignatureScheme};

use super::Trust;
use crate::net::crypto;

pub struct BySpiffeId {
    id: String,
    trust: Arc<Trust>,
}

impl BySpiffeId {
    pub fn new(id: &str, trust: &Arc<Trust>) -> Arc<Self> {
        Arc::new(Self { id: id.to_owned(), trust: trust.clone() })
    }
}

impl ServerCertVerifier for BySpiffeId {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        rest: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let chain: Vec<_> = std::iter::once(leaf).chain(rest).cloned().collect();
        match self.trust.verifier().certificate(&chain, Utc::now()) {
            Ok(identity) if identity.id == self.id => Ok(ServerCertVerified::assertion()),
            Ok(identity) => Err(Error::General(format!("the server is {}, not {}", identity.id, self.id))),
            Err(rejected) => Err(Error::General(rejected.to_string())),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, leaf, signed, &crypto().signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signed, &crypto().signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto().signature_verification_algorithms.supported_schemes()
    }
}

impl std::fmt::Debug for BySpiffeId {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.id)
    }
}
