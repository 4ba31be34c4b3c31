//! A sidecar's mutual TLS with the central gateway.

use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwap;
use chrono::Utc;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{DigitallySignedStruct, Error, SignatureScheme};

use crate::config::Config;
use crate::net::crypto;
use crate::trust::{OwnCertificate, Trust};
use crate::upstream::{Upstream, client_tls};

pub struct Central {
    pub upstream: Arc<ArcSwap<Upstream>>,
    config: Arc<Config>,
    trust: Arc<Trust>,
    own: Arc<OwnCertificate>,
    shown: ArcSwap<CertifiedKey>,
}

impl Central {
    pub async fn open(config: Arc<Config>, trust: Arc<Trust>, own: Arc<OwnCertificate>) -> anyhow::Result<Self> {
        let shown = own.current().context("there is no SVID")?;
        let upstream = Arc::new(ArcSwap::new(connect(&config, &trust, shown.clone()).await?));
        Ok(Self { upstream, config, trust, own, shown: ArcSwap::new(shown) })
    }

    /// A connection is only as good as the SVID that opened it, so a new SVID gets new ones. Old ones finish their streams.
    pub async fn follow_certificate(&self) -> anyhow::Result<()> {
        if let Some(next) = self.own.current().filter(|next| next.cert != self.shown.load().cert) {
            self.upstream.store(connect(&self.config, &self.trust, next.clone()).await?);
            self.shown.store(next);
        }
        Ok(())
    }
}

async fn connect(config: &Config, trust: &Arc<Trust>, shown: Arc<CertifiedKey>) -> anyhow::Result<Arc<Upstream>> {
    let mut tls = client_tls(config, None)?;
    tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(shown));
    if let Some(id) = config.sidecar.as_ref().and_then(|sidecar| sidecar.central_id.clone()) {
        tls.dangerous().set_certificate_verifier(Arc::new(BySpiffeId { id, trust: trust.clone() }));
    }
    Upstream::with_tls(config, tls).await
}

/// Knows the server by its SVID, not by its host name.
struct BySpiffeId {
    id: String,
    trust: Arc<Trust>,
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
