//! One connection, from its handshake to its last request.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use sandgate_adapters::wire::{Request, Response};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::drain::DrainOnDrop;
use super::{Peer, Prefixed, STREAM_WINDOW, strangers};

/// For the TLS handshake, and again for the head of the first request.
const OPENING: Duration = Duration::from_secs(10);
/// For the head of each later request, so it is also how long an idle connection is kept.
const IDLE: Duration = Duration::from_secs(90);
const HEAD_LIMIT: usize = 64 << 10;
const STREAMS: u32 = 256;

pub async fn serve<F>(
    stream: TcpStream,
    source: IpAddr,
    tls: Option<TlsAcceptor>,
    closing: CancellationToken,
    handle: impl Fn(Request, Arc<Peer>) -> F + Send + Sync + 'static,
) where
    F: Future<Output = Response> + Send + 'static,
{
    let peer = |certificates| Arc::new(Peer { certificates, ..Peer::at(source) });
    let Some(tls) = tls else {
        let peer = peer(Vec::new());
        return serve_http(stream, closing, move |request| handle(request, peer.clone())).await;
    };
    if let Ok(Ok(stream)) = timeout(OPENING, Box::pin(tls.accept(stream))).await {
        let peer = peer(stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec());
        serve_http(Box::new(stream), closing, move |request| handle(request, peer.clone())).await;
    }
}

/// HTTP/1.1 or HTTP/2, whichever the peer opens with.
pub async fn serve_http<Io, F>(
    mut io: Io,
    closing: CancellationToken,
    handle: impl Fn(Request) -> F + Send + Sync + 'static,
) where
    Io: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    let Some(head) = first_head(&mut io, &closing).await else { return };
    let service = hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
        let response = strangers::of_this_connection(handle(DrainOnDrop::wrap(request).map(BodyExt::boxed_unsync)));
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    // With hyper's larger default, a fast upload leaves the allocator holding tens of megabytes of freed buffers.
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(HEAD_LIMIT);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(IDLE)
        .keep_alive_timeout(IDLE)
        .max_concurrent_streams(STREAMS);
    builder
        .http2()
        .max_header_list_size(HEAD_LIMIT as u32)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(16 * STREAM_WINDOW);
    let mut connection =
        std::pin::pin!(builder.serve_connection_with_upgrades(TokioIo::new(Prefixed::new(head, io)), service));
    tokio::select! {
        // A request that has already arrived is served, even when the server is closing.
        biased;
        _ = connection.as_mut() => return,
        () = closing.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

/// Reads up to the first blank line, which HTTP/2's preface has too, and tells a slow or long-winded peer why not.
async fn first_head(io: &mut (impl AsyncRead + AsyncWrite + Unpin), closing: &CancellationToken) -> Option<Vec<u8>> {
    let mut head = Vec::with_capacity(2048);
    let reading = async {
        // What cannot start a request is left to the HTTP parser to refuse.
        while !head.windows(3).any(|end| end == b"\n\r\n" || end.starts_with(b"\n\n"))
            && head.first().is_none_or(u8::is_ascii_uppercase)
        {
            if head.len() > HEAD_LIMIT {
                return Err(Some(("431 Request Header Fields Too Large", "the request's head is over 64 KiB")));
            }
            if io.read_buf(&mut head).await.unwrap_or(0) == 0 {
                return Err(None);
            }
        }
        Ok(())
    };
    let too_late = async {
        closing.cancelled().await;
        tokio::time::sleep(Duration::from_millis(500)).await;
    };
    let (status, cause) = tokio::select! {
        read = timeout(OPENING, reading) => match read {
            Ok(Ok(())) => return Some(head),
            Ok(Err(answer)) => answer?,
            Err(_) if head.is_empty() => return None,
            Err(_) => ("408 Request Timeout", "the request's head took more than 10 s to arrive"),
        },
        () = too_late => return None,
    };
    let answer = format!(
        "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\nSandgate: {cause}\n",
        cause.len() + 11
    );
    let _ = timeout(Duration::from_secs(1), async {
        io.write_all(answer.as_bytes()).await?;
        io.shutdown().await?;
        // Closing with bytes unread would reset the connection before the answer is read.
        tokio::io::copy(io, &mut tokio::io::sink()).await
    })
    .await;
    None
}
