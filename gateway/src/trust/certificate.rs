//! The certificate that this process shows. A new one is used from the next handshake, and drops no connection.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use super::Trust;
use crate::config::read_text;
use crate::net::crypto;

pub struct OwnCertificate {
    files: Option<(PathBuf, PathBuf)>,
    loaded: Mutex<(String, String)>,
    current: Arc<ArcSwapOption<CertifiedKey>>,
}

impl OwnCertificate {
    /// From a certificate's file and its key's, or else from the Workload API.
    pub fn open(trust: &Trust, files: Option<(&PathBuf, &PathBuf)>) -> anyhow::Result<Arc<Self>> {
        let files = files.map(|(certificate, key)| (trust.config.path(certificate), trust.config.path(key)));
        let current = if files.is_some() { Arc::default() } else { trust.svid.clone() };
        let own = Self { files, loaded: Mutex::default(), current };
        own.refresh()?;
        ensure!(own.current().is_some(), "there is no certificate");
        Ok(Arc::new(own))
    }

    pub fn current(&self) -> Option<Arc<CertifiedKey>> {
        self.current.load_full()
    }

    /// A certificate and a key that do not match yet leave the last pair in use.
    pub fn refresh(&self) -> anyhow::Result<()> {
        let Some((certificate, key)) = &self.files else { return Ok(()) };
        let texts = (read_text(certificate)?, read_text(key)?);
        if *self.loaded.lock() != texts {
            let (chain, key) = key_pair(&texts.0, &texts.1).with_context(|| certificate.display().to_string())?;
            self.current.store(Some(Arc::new(CertifiedKey::from_der(chain, key, &crypto())?)));
            *self.loaded.lock() = texts;
        }
        Ok(())
    }
}

impl ResolvesServerCert for OwnCertificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.current()
    }
}

impl std::fmt::Debug for OwnCertificate {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("OwnCertificate").field("files", &self.files).finish_non_exhaustive()
    }
}

pub fn key_pair(
    certificate: &str,
    key: &str,
) -> anyhow::Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(certificate.as_bytes())
        .collect::<Result<_, _>>()
        .context("the certificate is not PEM")?;
    ensure!(!chain.is_empty(), "the certificate's file holds no PEM certificate");
    Ok((
        chain,
        PrivateKeyDer::from_pem_slice(key.as_bytes()).ok().context("the key's file holds no unencrypted PEM key")?,
    ))
}
