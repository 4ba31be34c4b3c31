//! A provider in place of the network. It speaks enough of E2B's and Daytona's APIs, and keeps what it was sent.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use sandgate::upstream::{ByteCounts, Interrupts, Transport};
use sandgate_adapters::Refusal;
use sandgate_adapters::wire::{Request, Response, full};
use serde_json::{Value, json};

pub const DAYTONA_SANDBOX: &str = "00000000-0000-4000-8000-000000000001";

#[derive(Clone, Debug)]
pub struct Sent {
    /// Its method and path.
    pub route: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

type Hook = Arc<dyn Fn(&Sent) -> BoxFuture<'static, ()> + Send + Sync>;

#[derive(Default)]
pub struct Provider {
    sent: Mutex<Vec<Sent>>,
    before_answering: Mutex<Option<Hook>>,
    made: AtomicUsize,
}

impl Provider {
    /// The requests whose route starts so.
    pub fn sent(&self, route: &str) -> Vec<Sent> {
        self.sent.lock().iter().filter(|sent| sent.route.starts_with(route)).cloned().collect()
    }

    pub fn before_answering<F>(&self, hook: impl Fn(&Sent) -> F + Send + Sync + 'static)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        *self.before_answering.lock() = Some(Arc::new(move |sent| Box::pin(hook(sent))));
    }

    fn answer(&self, sent: &Sent) -> (&'static str, Vec<u8>) {
        let body = match sent.route.as_str() {
            "POST /v2/sandboxes" => {
                json!({"sandboxID": format!("s{}", self.made.fetch_add(1, Relaxed)), "envdAccessToken": "envd-secret"})
            }
            "POST /process.Process/Start" => {
                let events = [json!({"start": {"pid": 7}}), json!({"end": {"exitCode": 3}})];
                let frames = events.map(|event| frame(0, &json!({"event": event})));
                return ("application/connect+json", [frames.concat(), frame(2, &json!({}))].concat());
            }
            "POST /sandbox" => json!({"id": DAYTONA_SANDBOX, "toolboxProxyUrl": "https://daytona.test/toolbox"}),
            route if route.ends_with("/process/execute") => json!({"exitCode": 0, "result": ""}),
            _ => json!({}),
        };
        ("application/json", body.to_string().into())
    }
}

#[async_trait]
impl Transport for Provider {
    async fn exchange(
        self: Arc<Self>,
        request: Request,
        _: Interrupts,
        _: Arc<ByteCounts>,
    ) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(Refusal::failed)?.to_bytes();
        let sent = Sent { route: format!("{} {}", head.method, head.uri.path()), headers: head.headers, body };
        self.sent.lock().push(sent.clone());
        let hook = self.before_answering.lock().clone();
        if let Some(hook) = hook {
            hook(&sent).await;
        }
        let (content_type, body) = self.answer(&sent);
        Ok(http::Response::builder().header("content-type", content_type).body(full(body)).unwrap())
    }
}

/// One message of a Connect stream.
pub fn frame(flags: u8, message: &Value) -> Vec<u8> {
    let message = message.to_string();
    [&[flags][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat()
}
