//! Reads on, and discards, the rest of a request body that nobody wants. Closing a connection with bytes unread resets
//! it, and a client that is still uploading would then see a broken pipe in place of its refusal.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use sandgate_adapters::wire::BoxError;

const MOST_BYTES: usize = 256 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct DrainOnDrop {
    /// `None` once it has ended.
    body: Option<Incoming>,
    /// The client sends nothing until the body is first read, and draining would be what invites it to.
    awaits_continue: bool,
}

impl DrainOnDrop {
    pub fn wrap(request: http::Request<Incoming>) -> http::Request<Self> {
        let awaits_continue = request.headers().contains_key(http::header::EXPECT);
        request.map(|body| Self { body: Some(body), awaits_continue })
    }
}

impl Body for DrainOnDrop {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        self.awaits_continue = false;
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let next = ready!(Pin::new(body).poll_frame(task));
        if !matches!(next, Some(Ok(_))) {
            self.body = None;
        }
        Poll::Ready(next.map(|frame| frame.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for DrainOnDrop {
    fn drop(&mut self) {
        if !self.is_end_stream()
            && !self.awaits_continue
            && let Some(body) = self.body.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async { tokio::time::timeout(TIMEOUT, discard(body)).await });
        }
    }
}

async fn discard(mut body: Incoming) {
    let mut discarded = 0;
    while discarded < MOST_BYTES
        && let Some(Ok(frame)) = body.frame().await
    {
        discarded += frame.data_ref().map_or(0, Bytes::len);
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};

    use crate::net::{serve_http, text};

    #[tokio::test]
    async fn a_client_that_sends_all_before_it_reads_still_gets_its_refusal() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let refuse = |_unread| async { text(StatusCode::FORBIDDEN, "refused") };
        tokio::spawn(serve_http(listener.accept().await.unwrap().0, Default::default(), refuse));

        let body = vec![b'x'; 32 << 20];
        let head = format!("POST /files HTTP/1.1\r\nhost: gateway\r\ncontent-length: {}\r\n\r\n", body.len());
        client.write_all(head.as_bytes()).await.unwrap();
        client.write_all(&body).await.unwrap();
        let mut status = [0; 12];
        client.read_exact(&mut status).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 403");
    }
}
