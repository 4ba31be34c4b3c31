//! A client that keeps all that an agent would have been sent.

use std::sync::Arc;

use async_trait::async_trait;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use sandgate_adapters::wire::{Body, Request, Response};
use sandgate_adapters::{Client, Refusal};

use crate::pipeline::InternalClient;

#[derive(Clone, Default)]
pub struct Heard(Arc<Mutex<Vec<u8>>>);

pub struct Tap {
    pub client: InternalClient,
    pub heard: Heard,
}

impl Heard {
    pub fn add(&self, bytes: impl AsRef<[u8]>) {
        self.0.lock().extend(bytes.as_ref());
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock()).into_owned()
    }
}

#[async_trait]
impl Client for Tap {
    async fn call(&self, request: Request) -> Result<Response, Refusal> {
        let reply = self.client.call(request).await.inspect_err(|refusal| self.heard.add(&refusal.message))?;
        let heard = self.heard.clone();
        reply.headers().values().for_each(|value| heard.add(value));
        let keep = move |frame: http_body::Frame<_>| {
            frame.data_ref().into_iter().for_each(|data| heard.add(data));
            frame.trailers_ref().into_iter().flat_map(|all| all.values()).for_each(|value| heard.add(value));
            frame
        };
        Ok(reply.map(|body| Body::new(body.map_frame(keep))))
    }
}
