//! Listening sockets, and stopping them in order.

use std::future::ready;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::FutureExt;
use http::StatusCode;
use sandgate_adapters::wire::{Request, Response};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{Peer, connection, strangers, text, tuned};
use crate::config::{Proxies, Shutdown};

/// The stages of stopping, in order.
#[derive(Clone, Default)]
pub struct Lifecycle {
    /// Readiness fails, so that a load balancer looks elsewhere.
    pub leaving: CancellationToken,
    /// No new connections, and open ones finish their calls.
    pub closing: CancellationToken,
    /// The time for open streams to finish is up.
    pub halt: CancellationToken,
    /// Work that has to end before the process does.
    pub tasks: TaskTracker,
}

impl Lifecycle {
    pub fn serve<F>(
        &self,
        listener: TcpListener,
        tls: Option<TlsAcceptor>,
        handle: impl Fn(Request, Arc<Peer>) -> F + Clone + Send + Sync + 'static,
    ) where
        F: Future<Output = Response> + Send + 'static,
    {
        self.serve_behind(Arc::default(), listener, tls, handle);
    }

    pub fn serve_behind<F>(
        &self,
        proxies: Arc<Proxies>,
        listener: TcpListener,
        tls: Option<TlsAcceptor>,
        handle: impl Fn(Request, Arc<Peer>) -> F + Clone + Send + Sync + 'static,
    ) where
        F: Future<Output = Response> + Send + 'static,
    {
        let (Self { tasks, closing, .. }, listed) = (self.clone(), proxies.clone());
        let handle = move |mut request: Request, peer| match listed.caller(peer, request.headers_mut()) {
            Ok(caller) => handle(request, caller).left_future(),
            Err(cause) => ready(text(StatusCode::BAD_REQUEST, &format!("Sandgate: {cause}"))).right_future(),
        };
        accept(listener, self.closing.clone(), move |mut stream, socket| {
            let (proxies, tls, closing, handle) = (proxies.clone(), tls.clone(), closing.clone(), handle.clone());
            tasks.track_future(async move {
                if let Some(source) = proxies.source_of(&mut stream, socket).await {
                    connection::serve(stream, source, tls, closing, handle).await;
                }
            })
        });
    }

    pub async fn drain(&self, shutdown: &Shutdown) {
        self.leaving.cancel();
        self.halt.run_until_cancelled(sleep(shutdown.notice)).await;
        self.closing.cancel();
        self.tasks.close();
        let _ = timeout(shutdown.grace, self.tasks.wait()).await;
        self.halt.cancel();
    }
}

pub fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    raise_open_file_limit();
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.set_keepalive(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}

pub fn accept<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    until: CancellationToken,
    serve: impl Fn(TcpStream, SocketAddr) -> F + Send + 'static,
) {
    tokio::spawn(async move {
        while let Some(accepted) = until.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, source)) => drop(tokio::spawn(strangers::admit(Box::pin(serve(tuned(stream), source))))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    });
}

/// Each open stream takes two descriptors, and the usual soft limit is 1,024.
fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
