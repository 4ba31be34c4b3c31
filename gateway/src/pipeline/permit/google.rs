//! Access tokens for a Google service account, from its key file, by OAuth's JWT bearer grant (RFC 7523).

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::Mutex;
use sandgate_adapters::wire::full;
use serde::Deserialize;
use serde_json::json;

use crate::config::is_secure;
use crate::upstream::Upstream;

const TIMEOUT: Duration = Duration::from_secs(10);
/// How soon a token endpoint that failed is asked again.
const RETRY: Duration = Duration::from_secs(5);

pub struct GoogleToken {
    scope: String,
    upstream: Arc<Upstream>,
    current: Mutex<Current>,
}

struct Current {
    token: String,
    /// What it was last sought with.
    key: Arc<String>,
    renew: Instant,
}

#[derive(Deserialize)]
struct KeyFile {
    client_email: String,
    private_key: String,
    private_key_id: String,
    token_uri: String,
}

#[derive(Deserialize)]
struct Granted {
    access_token: String,
    expires_in: u32,
}

impl GoogleToken {
    pub async fn open(scope: &str, key: Arc<String>, upstream: Arc<Upstream>) -> anyhow::Result<Self> {
        let current = Mutex::new(Current { token: String::new(), key: Arc::default(), renew: Instant::now() });
        let token = Self { scope: scope.to_owned(), upstream, current };
        token.refresh(key).await.map(|()| token)
    }

    pub fn get(&self) -> String {
        self.current.lock().token.clone()
    }

    /// Renews it halfway through its life, and when the key changes. Keeps the last token if that fails.
    pub async fn refresh(&self, key: Arc<String>) -> anyhow::Result<()> {
        {
            let mut current = self.current.lock();
            if current.key == key && Instant::now() < current.renew {
                return Ok(());
            }
            current.key = key.clone();
            current.renew = Instant::now() + RETRY;
        }
        // Anything but a key file is an access token already, such as gcloud prints.
        let granted = match key.starts_with('{') {
            true => self.exchange(&key).await?,
            false => Granted { access_token: key.to_string(), expires_in: 3600 },
        };
        let renew = Instant::now() + Duration::from_secs(granted.expires_in.into()) / 2;
        *self.current.lock() = Current { token: granted.access_token, key, renew };
        Ok(())
    }

    /// No error of a parser is passed on, since it could quote the key or the token.
    async fn exchange(&self, key: &str) -> anyhow::Result<Granted> {
        let file: KeyFile = serde_json::from_str(key).ok().context(
            "it is not a service account's key file, with client_email, private_key, private_key_id and token_uri",
        )?;
        ensure!(file.token_uri.parse().is_ok_and(|url| is_secure(&url)), "token_uri must be https://, or on loopback");
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer")
            .append_pair("assertion", &self.assertion(&file)?)
            .finish();
        let request = http::Request::post(&file.token_uri).header("content-type", "application/x-www-form-urlencoded");
        let reply = self.upstream.fetch(request.body(full(form))?, TIMEOUT).await;
        let reply = reply.with_context(|| format!("cannot get an access token from {}", file.token_uri))?;
        serde_json::from_slice(&reply).ok().with_context(|| format!("{} gave no access token", file.token_uri))
    }

    fn assertion(&self, file: &KeyFile) -> anyhow::Result<String> {
        let key =
            EncodingKey::from_rsa_pem(file.private_key.as_bytes()).ok().context("private_key is not an RSA key")?;
        let header = Header { kid: Some(file.private_key_id.clone()), ..Header::new(Algorithm::RS256) };
        let now = chrono::Utc::now().timestamp();
        let claims = json!({"iss": file.client_email, "scope": self.scope, "aud": file.token_uri, "iat": now, "exp": now + 3600});
        jsonwebtoken::encode(&header, &claims, &key).ok().context("private_key cannot sign")
    }
}
