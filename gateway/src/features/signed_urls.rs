//! Credentials that fit in a URL: links to ports, and file URLs that an SDK signs. Each stands for a token that the gateway
//! issued, so a request with one is that agent's, and is decided like any other.

use std::sync::Arc;
use std::time::Duration;

use sandgate_adapters::wire::scoped;
use sandgate_adapters::{Kind, Refusal, SIGNER};
use sandgate_registry::{NameClaim, SandboxRecord};
use tokio::sync::Semaphore;

use crate::state::{Claims, Keys, Vault, Vaults, store_failed};

/// The size of each half of a link's secret: a random name, and its tag. A label has room for 63 characters.
const HALF: usize = 12;
/// The most requests that may wait for a search of every sandbox.
const MOST_SEARCHES: usize = 32;

pub struct SignedUrls {
    vaults: Vaults,
    keys: Arc<Keys>,
    /// Anyone can ask for a search, so only one runs at a time.
    searching: Arc<tokio::sync::Mutex<()>>,
    waiting: Semaphore,
}

impl SignedUrls {
    pub fn new(vaults: Vaults, keys: Arc<Keys>) -> Self {
        Self { vaults, keys, searching: Arc::default(), waiting: Semaphore::new(MOST_SEARCHES) }
    }

    /// Returns its label. The store gets the claims and not the tag, so it holds nothing that opens the link.
    pub async fn issue_link(&self, prefix: &str, mut claims: Claims, ttl: Duration) -> Result<String, Refusal> {
        let mut random = [0; HALF];
        aws_lc_rs::rand::fill(&mut random).map_err(Refusal::failed)?;
        let name = format!("{prefix}-{}", hex::encode(random));
        claims.exp = now().saturating_add(ttl.as_secs());
        let claim = NameClaim { owner: claims.agent.clone(), value: serde_json::json!(claims).to_string() };
        self.vaults.registry.claim_name(&claims.account, &link_key(&name), &claim).await.map_err(store_failed)?;
        Ok(format!("{name}{:.*}", 2 * HALF, self.keys.tag(&link_key(&name))))
    }

    /// Reads the store only for a label that the gateway made.
    pub async fn of_link(&self, accounts: &[&str], label: &str) -> Result<Claims, Refusal> {
        let (name, tag) = label.split_at_checked(label.len().saturating_sub(2 * HALF)).unwrap_or_default();
        if self.keys.is_start_of_tag(&link_key(name), tag, HALF) {
            for account in accounts {
                let claim = self.vaults.registry.lookup_name(account, &link_key(name)).await.map_err(store_failed)?;
                let claims = claim.and_then(|claim| serde_json::from_str::<Claims>(&claim.value).ok());
                if let Some(claims) = claims.filter(|claims| claims.exp > now()) {
                    return Ok(claims);
                }
            }
        }
        Err(Refusal::new(Kind::Unauthenticated, "the link has expired or is not this gateway's; ask for a new one"))
    }

    /// The name to keep it under, and the token. It is the one in the vault while that has half of its life left.
    pub fn signing_token(
        &self,
        vault: Option<&Vault>,
        mut claims: Claims,
        ttl: Duration,
    ) -> Result<(String, String), Refusal> {
        claims.exp = 0;
        let name = format!("{SIGNER}{}", scoped("", serde_json::json!(claims).to_string()));
        let kept = vault.and_then(|vault| self.keys.verify(vault.secrets.get(&name)?, &claims.purpose));
        let kept = kept.map(|kept| kept.exp).filter(|end| *end > now() + ttl.as_secs() / 2);
        claims.exp = kept.unwrap_or(now() + ttl.as_secs());
        Ok((name, self.keys.sign_as_is(&claims)?))
    }

    /// The token that a URL was signed with, among those of one sandbox or of all.
    pub async fn signer(
        &self,
        accounts: &[&str],
        sandbox: Option<&str>,
        is_signed_with: Box<dyn Fn(&str) -> bool + Send + Sync>,
    ) -> Result<String, Refusal> {
        let (registry, vaults) = (&self.vaults.registry, self.vaults.clone());
        let signer_in = move |sandbox: Arc<SandboxRecord>| {
            let vault = vaults.open(sandbox).ok()?.vault;
            let mut tokens = vault.secrets.iter().filter(|(name, _)| name.starts_with(SIGNER)).map(|(_, token)| token);
            tokens.find(|token| is_signed_with(token)).cloned()
        };
        let found = match sandbox {
            Some(id) => accounts.iter().filter_map(|account| registry.live_sandbox(account, id)).find_map(signer_in),
            None => {
                let busy = |_| Refusal::unavailable("too many signed URLs are being checked");
                let _place = self.waiting.try_acquire().map_err(busy)?;
                let turn = self.searching.clone().lock_owned().await;
                let mut all = registry.live_sandboxes();
                all.retain(|sandbox| accounts.contains(&sandbox.provider.as_str()));
                let search = move || (all.into_iter().find_map(signer_in), turn).0;
                tokio::task::spawn_blocking(search).await.map_err(Refusal::failed)?
            }
        };
        found.ok_or_else(|| Refusal::new(Kind::Unauthenticated, "the URL has expired, or its signature is not valid"))
    }
}

fn link_key(name: &str) -> String {
    format!("link:{name}")
}

fn now() -> u64 {
    jsonwebtoken::get_current_timestamp()
}
