//! A sandbox provider that runs on this machine.
//!
//! `runner` runs sandboxes and knows no provider. Each other folder speaks one provider's protocol on top of it.

mod daytona;
mod e2b;
mod journal;
mod modal;
mod objects;
mod runner;
mod switches;
mod volumes;
mod web;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::Request;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use journal::Journal;
use runner::Runner;
pub use runner::run_guest_if_asked;

/// How long open requests get to finish at shutdown, once their sandboxes are gone.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);

pub struct Options {
    /// Holds the sandboxes' files, which last no longer than the provider.
    pub dir: PathBuf,
    /// The key that callers must present.
    pub api_key: String,
    pub isolation: Isolation,
    pub listen: SocketAddr,
    /// A file to append one JSON line to for each request.
    pub journal: Option<PathBuf>,
    /// The one address that sandboxes can reach: the same port on their own loopback leads to it.
    pub egress_proxy: Option<SocketAddr>,
    /// CA certificates that each sandbox gets, read-only, as `/etc/sandgate/ca.pem`.
    pub ca_bundle: Option<PathBuf>,
    /// How much longer each create takes, to stand in for a slow provider.
    pub create_delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    Bubblewrap,
    /// Commands run as this user, with this machine's files and network.
    None,
}

/// A running provider. The program that starts one must call [`run_guest_if_asked`] first in `main`.
pub struct Provider {
    address: SocketAddr,
    runner: Arc<Runner>,
    stop: CancellationToken,
    server: JoinHandle<()>,
}

/// What each protocol is built on.
#[derive(Clone)]
struct Backend {
    runner: Arc<Runner>,
    journal: Journal,
    api_key: Arc<str>,
    switches: switches::Switches,
    objects: objects::Objects,
}

impl Provider {
    /// The protocols served, by the names that [`Provider::url`] takes.
    pub const KINDS: &[&str] = &["e2b", "daytona", "modal"];

    pub async fn start(options: Options) -> anyhow::Result<Self> {
        anyhow::ensure!(!options.api_key.is_empty(), "the local provider's API key is empty");
        let journal = Journal::open(options.journal.as_deref())?;
        let listener =
            TcpListener::bind(options.listen).await.with_context(|| format!("cannot listen on {}", options.listen))?;
        let address = listener.local_addr()?;
        let runner = Runner::start(&options).await?;
        let backend = Backend {
            runner: runner.clone(),
            journal,
            api_key: options.api_key.into(),
            switches: Default::default(),
            objects: Default::default(),
        };

        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        let stop = CancellationToken::new();
        let serving = axum::serve(listener, router(backend)).with_graceful_shutdown(stop.clone().cancelled_owned());
        let server = tokio::spawn(async move { drop(serving.await) });
        Ok(Self { address, runner, stop, server })
    }

    /// The API URL for one of [`Provider::KINDS`].
    pub fn url(&self, kind: &str) -> String {
        format!("http://{}{}", self.address, if kind == "daytona" { daytona::PREFIX } else { "" })
    }

    /// Stops serving, ends every sandbox and removes its files.
    pub async fn shutdown(self) {
        self.stop.cancel();
        self.runner.shutdown().await;
        let _ = tokio::time::timeout(SHUTDOWN_GRACE, self.server).await;
    }
}

/// Tells the protocols apart, so that they can share a port.
fn router(backend: Backend) -> Router {
    let (e2b, daytona, modal) =
        (e2b::router(backend.clone()), daytona::router(backend.clone()), modal::router(backend.clone()));
    let objects = backend.objects.clone();
    Router::new().route(switches::PATH, axum::routing::put(switches::set)).with_state(backend).fallback(
        async move |request: Request| {
            let protocol = match request.uri().path() {
                _ if request.headers().contains_key("e2b-sandbox-id") => e2b,
                path if path.starts_with(objects::PREFIX) => return Ok(objects.serve(request).await),
                path if path.starts_with(daytona::PREFIX) => daytona,
                path if path.starts_with(modal::PREFIX) => modal,
                _ => e2b,
            };
            protocol.oneshot(request).await
        },
    )
}
