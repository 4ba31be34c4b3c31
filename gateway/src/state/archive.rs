//! Opens the audit log's archive: a folder, or a bucket that is reached as every other outside service is.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use http_body_util::BodyExt;
use object_store::aws::AmazonS3Builder;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, ObjectStore, RetryConfig};
use sandgate_adapters::wire::full;
use sandgate_audit::Archive;

use super::Records;
use crate::config::Config;
use crate::upstream::Upstream;

/// For one file, of a few MiB.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone)]
struct Client(Arc<Upstream>);

impl Records {
    /// `None` if the config has none. Its secrets are read each time, so they can be rotated.
    pub async fn archive(&self, config: &Config) -> anyhow::Result<Option<Archive>> {
        Ok(objects(config)
            .await
            .context("[audit.archive]")?
            .map(|objects| Archive::new(objects, self.proof.keys.clone())))
    }
}

async fn objects(config: &Config) -> anyhow::Result<Option<Arc<dyn ObjectStore>>> {
    let Some(settings) = &config.audit.archive else { return Ok(None) };
    let Some((bucket, prefix)) = settings.bucket() else {
        let folder = config.path(settings.location.as_ref());
        std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        return Ok(Some(Arc::new(LocalFileSystem::new_with_prefix(folder)?.with_fsync(true))));
    };
    let mut s3 = AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        .with_retry(RetryConfig { max_retries: 3, ..RetryConfig::default() })
        .with_http_connector(Client(Upstream::open(config, settings.ca_file.as_deref()).await?));
    if let Some(endpoint) = &settings.endpoint {
        s3 = s3.with_endpoint(endpoint.as_str().trim_end_matches('/'));
    }
    if let Some(region) = &settings.region {
        s3 = s3.with_region(region);
    }
    if let Some((id, secret)) = settings.access_key.as_ref().zip(settings.secret_key.as_ref()) {
        s3 = s3.with_access_key_id(id.read(&config.dir).await.context("access_key")?);
        s3 = s3.with_secret_access_key(secret.read(&config.dir).await.context("secret_key")?);
    }
    Ok(Some(Arc::new(PrefixStore::new(s3.build()?, prefix))))
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Client")
    }
}

impl HttpConnector for Client {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Client {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let exchange = async {
            let (head, body) = request.into_parts();
            let request = http::Request::from_parts(head, full(body.collect().await?.to_bytes()));
            let (head, body) = self.0.open_stream(request).await?.into_parts();
            let body = body.collect().await.map_err(anyhow::Error::from_boxed)?.to_bytes();
            anyhow::Ok(HttpResponse::from_parts(head, body.into()))
        };
        let done = tokio::time::timeout(TIMEOUT, exchange).await.context("it did not answer in time").flatten();
        done.map_err(|error| HttpError::new_boxed(HttpErrorKind::Request, format!("{error:#}").into()))
    }
}
