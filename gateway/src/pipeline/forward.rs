//! Step 7: the adapter sends the call, and its reply streams back.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use http_body::{Frame, SizeHint};
use sandgate_adapters::wire::{Body, BoxError, Response, refusal_in};
use sandgate_adapters::{Forward, Link, Refusal};

use super::Permit;

pub async fn forward(permit: Arc<Permit>, send: Forward) -> Result<Response, Refusal> {
    let mut unfinished = Unfinished(Some(permit.clone()));
    let sent = async {
        permit.plant_decoys().await;
        permit.satisfy_guard().await?;
        let reply = permit.see_through(send(permit.clone())).await?;
        if reply.status().is_success() && reply.headers().get("grpc-status").is_none_or(|status| status == "0") {
            permit.note_effect().await;
        }
        permit.screen_file(reply).await
    };
    match sent.await {
        Ok(reply) => Ok(permit.answer(reply, unfinished)),
        Err(refusal) => {
            unfinished.0 = None;
            permit.failed(&refusal);
            permit.answered(refusal.status());
            Err(refusal.with_audit_id(permit.id()))
        }
    }
}

impl Permit {
    /// Keeps the call open until the agent has the whole reply.
    pub fn relay(self: &Arc<Self>, reply: Response) -> Response {
        self.answer(reply, Unfinished(Some(self.clone())))
    }

    /// Ends a body early if the agent is suspended or the gateway stops.
    pub fn until_cut(self: &Arc<Self>, body: Body) -> Body {
        let permit = self.clone();
        Body::new(UntilCut { body, cut: Box::pin(async move { permit.cut().await }).fuse() })
    }

    fn answer(&self, reply: Response, unfinished: Unfinished) -> Response {
        self.answered(reply.status());
        reply.map(|body| Body::new(Reply { body, unfinished }))
    }
}

/// Notes that the agent left, unless it is emptied first.
struct Unfinished(Option<Arc<Permit>>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some(permit) = &self.0 {
            permit.abandoned();
        }
    }
}

struct Reply {
    body: Body,
    unfinished: Unfinished,
}

impl http_body::Body for Reply {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let next = ready!(Pin::new(&mut self.body).poll_frame(task)).map(|frame| frame.map_err(refusal_in));
        if !matches!(&next, Some(Ok(frame)) if frame.is_data())
            && let (Some(permit), Some(Err(refusal))) = (self.unfinished.0.take(), &next)
        {
            permit.failed(refusal);
        }
        Poll::Ready(next.map(|frame| frame.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Reply {
    /// The server stops reading once a body says that it has ended.
    fn drop(&mut self) {
        if http_body::Body::is_end_stream(self) {
            self.unfinished.0 = None;
        }
    }
}

struct UntilCut<F> {
    body: Body,
    cut: F,
}

impl<F: Future<Output = Refusal> + Unpin> http_body::Body for UntilCut<F> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self.cut.poll_unpin(task) {
            Poll::Ready(refusal) => Poll::Ready(Some(Err(refusal.into()))),
            Poll::Pending => Pin::new(&mut self.body).poll_frame(task),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
