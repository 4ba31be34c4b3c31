//! The authority that answers for hosts bound to a secret. It is not the one that names agents: sandboxes trust this
//! one for the whole web, and the gateway trusts it for nothing.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use sandgate_policies::Host;

use crate::config::{Config, read_text};
use crate::net::crypto;
use crate::trust::key_pair;

const DAY: Duration = Duration::from_secs(86_400);
const KEPT: usize = 1_000;

pub struct Mint {
    issuer: Issuer<'static, KeyPair>,
    minted: Mutex<HashMap<String, (Instant, Arc<ServerConfig>)>>,
}

impl Mint {
    /// Makes `authority.pem` in `dir` if there is none, and beside it `sandbox-ca.pem` for sandboxes to trust.
    pub fn open(dir: &Path, config: &Config) -> anyhow::Result<Self> {
        let path = dir.join("authority.pem");
        if !path.exists() {
            create(dir, &path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        let text = read_text(&path)?;
        let (chain, key) = key_pair(&text, &text).with_context(|| path.display().to_string())?;
        let root = chain.first().context("no certificate")?;
        // Most tools take a CA file in place of their usual roots, so it has to hold those too.
        let mut bundle: String =
            [root.clone()].iter().chain(&rustls_native_certs::load_native_certs().certs).map(|der| pem(der)).collect();
        bundle.extend(config.upstream.ca_file.as_ref().map(|file| read_text(&config.path(file))).transpose()?);
        // The directory may be a read-only mount, prepared earlier.
        let _ = std::fs::write(dir.join("sandbox-ca.pem"), bundle);
        Ok(Self { issuer: Issuer::from_ca_cert_der(root, KeyPair::try_from(&key)?)?, minted: Mutex::default() })
    }

    pub(super) fn config_for(&self, host: &Host) -> anyhow::Result<Arc<ServerConfig>> {
        let name = host.to_string();
        if let Some((_, config)) = self.minted.lock().get(&name).filter(|(made, _)| made.elapsed() < DAY) {
            return Ok(config.clone());
        }
        let (mut leaf, key) = (
            params(vec![name.clone()], "Sandgate egress proxy", 7 * DAY)?,
            KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?,
        );
        leaf.use_authority_key_identifier_extension = true;
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![leaf.signed_by(&key, &self.issuer)?.into()];
        let mut config = ServerConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        let (config, mut minted) = (Arc::new(config), self.minted.lock());
        if minted.len() >= KEPT {
            minted.clear();
        }
        minted.insert(name, (Instant::now(), config.clone()));
        Ok(config)
    }
}

fn create(dir: &Path, path: &Path) -> anyhow::Result<()> {
    let (mut root, key) =
        (params(Vec::new(), "Sandgate egress CA", 3650 * DAY)?, KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?);
    root.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    root.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    std::fs::create_dir_all(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    write!(file, "{}{}", root.self_signed(&key)?.pem(), key.serialize_pem())?;
    file.as_file().sync_all()?;
    // Another replica may have been first.
    file.persist_noclobber(path).map(drop).or_else(|error| if path.exists() { Ok(()) } else { Err(error.into()) })
}

fn params(names: Vec<String>, common_name: &str, life: Duration) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    (params.not_before, params.not_after) = ((SystemTime::now() - DAY).into(), (SystemTime::now() + life).into());
    Ok(params)
}

pub fn pem(der: &[u8]) -> String {
    let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
