//! CA certificates as a Java key store, in the JKS format, which every Java reads.

use base64::prelude::{BASE64_STANDARD, Engine};

const MAGIC: u32 = 0xFEED_FEED;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
/// Far more than all the public roots.
const MOST_BYTES: u64 = 4 << 20;

/// The format ends with a digest of its password. Java checks that only if it is given a password, and here it is not.
pub fn of_bundle(path: &str) -> Option<Vec<u8>> {
    let text = std::io::read_to_string(std::io::Read::take(std::fs::File::open(path).ok()?, MOST_BYTES)).ok()?;
    let decode =
        |block: &str| BASE64_STANDARD.decode(block.split_once('-')?.0.split_whitespace().collect::<String>()).ok();
    let certificates: Vec<_> = text.split("-----BEGIN CERTIFICATE-----").skip(1).filter_map(decode).collect();
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    for (alias, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&alias.to_string()));
        // When it was added.
        store.extend(0_u64.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend(certificate);
    }
    store.extend([0; 20]);
    Some(store)
}
