//! The connections to one account, and its key. Anything may keep them fresh, but only a permit can use them.

use std::sync::Arc;

use anyhow::Context;
use sandgate_adapters::{Adapter, ApiKey};

use super::google::GoogleToken;
use crate::config::{self, Config, Text};
use crate::state::Secret;
use crate::upstream::{Transport, Upstream};

pub struct ProviderAccess {
    transport: Arc<dyn Transport>,
    key: Option<Secret>,
    key_id: Option<KeyId>,
    /// Sent in place of the key.
    token: Option<GoogleToken>,
}

enum KeyId {
    Fixed(String),
    Rotating(Secret),
}

impl ProviderAccess {
    pub async fn open(
        config: &Config,
        settings: &config::Provider,
        adapter: &dyn Adapter,
        transport: Option<Arc<dyn Transport>>,
    ) -> anyhow::Result<Self> {
        let key_id = match &settings.api_key_id {
            Some(Text::Literal(id)) => Some(KeyId::Fixed(id.clone())),
            Some(Text::From(source)) => {
                Some(KeyId::Rotating(Secret::open(source, &config.dir).await.context("api_key_id")?))
            }
            None => None,
        };
        let upstream = Upstream::for_account(config, settings).await?;
        let key = match &settings.api_key {
            Some(source) => Some(Secret::open(source, &config.dir).await.context("api_key")?),
            None => None,
        };
        let token = match adapter.access_token_scope().zip(key.as_ref()) {
            Some((scope, key)) => Some(GoogleToken::open(scope, key.get(), upstream.clone()).await.context("api_key")?),
            None => None,
        };
        Ok(Self { transport: transport.unwrap_or(upstream), key, key_id, token })
    }

    pub async fn refresh(&self) -> anyhow::Result<()> {
        if let Some(KeyId::Rotating(id)) = &self.key_id {
            id.refresh().await?;
        }
        let Some(key) = &self.key else { return Ok(()) };
        let read = key.refresh().await;
        // The token has to be renewed even while the key's source fails.
        if let Some(token) = &self.token {
            token.refresh(key.get()).await?;
        }
        read
    }

    pub(super) fn transport(&self) -> Arc<dyn Transport> {
        self.transport.clone()
    }

    pub(super) fn api_key(&self) -> ApiKey {
        let id = self.key_id.as_ref().map(|id| match id {
            KeyId::Fixed(id) => id.clone(),
            KeyId::Rotating(id) => id.get().to_string(),
        });
        let key = || self.key.as_ref().map(|key| key.get().to_string()).unwrap_or_default();
        ApiKey { id, secret: self.token.as_ref().map_or_else(key, GoogleToken::get) }
    }
}
