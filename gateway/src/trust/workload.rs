//! Bundles and this process's SVID from the SPIFFE Workload API. While it is away, the last ones stay in use.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, bail};
use futures_util::StreamExt;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use sandgate_identity::{Bundle, Keys};
use spiffe::{JwtBundleSet, WorkloadApiClient, X509Context};
use tokio::sync::watch;

use super::Trust;
use crate::net::crypto;

/// An agent that starts beside the gateway needs time to attest it.
const FIRST_ANSWER: Duration = Duration::from_secs(60);
/// One that accepts a connection and then says nothing for this long is dialled again.
const SILENCE: Duration = Duration::from_secs(10);

/// Returns once the first answers are in use, and goes on following.
pub async fn follow(trust: Arc<Trust>, socket: String) -> anyhow::Result<()> {
    let (report, mut state) = watch::channel(Err("it has not answered".to_owned()));
    let failure = format!("the Workload API at {socket} gave no identity");
    tokio::spawn(async move {
        loop {
            let Err(error) = stream(&trust, &socket, &report).await;
            let cause = Err(format!("{error:#}"));
            if report.send_replace(cause.clone()) != cause {
                tracing::warn!("cannot follow the Workload API: {error:#}");
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    });
    let _ = tokio::time::timeout(FIRST_ANSWER, state.wait_for(Result::is_ok)).await;
    state.borrow().clone().map_err(Error::msg).context(failure)
}

async fn stream(
    trust: &Trust,
    socket: &str,
    report: &watch::Sender<Result<(), String>>,
) -> anyhow::Result<std::convert::Infallible> {
    let first_answers = async {
        let client = WorkloadApiClient::connect_to(socket).await?;
        let (mut certificates, mut keys) =
            (client.stream_x509_contexts().await?.boxed(), client.stream_jwt_bundles().await?.boxed());
        take_certificates(trust, &certificates.next().await.context("its stream ended")??)?;
        take_keys(trust, &keys.next().await.context("its stream ended")??)?;
        anyhow::Ok((client, certificates, keys))
    };
    let (_client, mut certificates, mut keys) =
        tokio::time::timeout(SILENCE, first_answers).await.context("it has not answered")??;
    let _ = report.send_replace(Ok(()));
    loop {
        tokio::select! {
            next = certificates.next() => take_certificates(trust, &next.context("its stream ended")??)?,
            next = keys.next() => take_keys(trust, &next.context("its stream ended")??)?,
        }
    }
}

fn take_certificates(trust: &Trust, context: &X509Context) -> anyhow::Result<()> {
    let mut roots = Vec::new();
    for (domain, given) in context.bundle_set().iter() {
        let mut bundle = Bundle::default();
        given
            .authorities()
            .iter()
            .try_for_each(|root| bundle.add_root(root.as_bytes().to_vec()))
            .map_err(Error::msg)?;
        roots.push((domain.as_str().to_owned(), bundle));
    }
    let Some(svid) = context.default_svid() else { bail!("it has no SVID for this process") };
    let chain = svid.cert_chain().iter().map(|certificate| certificate.as_bytes().to_vec().into()).collect();
    let key = PrivateKeyDer::Pkcs8(svid.private_key().as_bytes().to_vec().into());
    // The roots go first, since the new SVID may be from a new authority.
    trust.change(|sources| sources.workload_roots = roots);
    trust.svid.store(Some(Arc::new(CertifiedKey::from_der(chain, key, &crypto())?)));
    Ok(())
}

fn take_keys(trust: &Trust, bundles: &JwtBundleSet) -> anyhow::Result<()> {
    let mut keys = Vec::new();
    for (domain, given) in bundles.iter() {
        let listed =
            given.jwt_authorities().map(|key| String::from_utf8_lossy(key.jwk_json())).collect::<Vec<_>>().join(",");
        let mut bundle = Bundle::default();
        bundle.add_keys(Keys::parse(format!("{{\"keys\":[{listed}]}}").as_bytes())?);
        keys.push((domain.as_str().to_owned(), bundle));
    }
    trust.change(|sources| sources.workload_keys = keys);
    Ok(())
}
