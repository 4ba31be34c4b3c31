//! A call to a gRPC API, as the gateway has read it. The request to the provider is built anew from its parts.

use async_trait::async_trait;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Version};

use super::frames::Frame;
use super::grpc::{self, Answer};
use super::proto::Message;
use super::{Body, Request, Response, outbound, read};
use crate::{Call, Intent, Link, Refusal};

#[derive(Clone)]
pub struct GrpcRequest<A> {
    pub api: A,
    pub head: Parts,
    /// With its package.
    pub service: String,
    pub method: String,
    pub message: Message,
}

/// Where a provider's API is, and how a request proves itself there.
#[async_trait]
pub trait GrpcApi: Sized + Send + Sync + 'static {
    /// The base URL for this request, and its metadata: credentials, and what is harmless of the agent's.
    async fn address(request: &GrpcRequest<Self>, link: &dyn Link) -> Result<(String, HeaderMap), Refusal>;
}

impl<A: GrpcApi> GrpcRequest<A> {
    /// The message is still to be read.
    pub fn parse(api: A, head: Parts) -> Result<Self, Refusal> {
        let names = head.uri.path().strip_prefix('/').and_then(|path| path.split_once('/'));
        let (service, method) = names.ok_or_else(|| Refusal::unknown_route(&head.method, head.uri.path()))?;
        Ok(Self { api, service: service.into(), method: method.into(), message: Message::default(), head })
    }

    /// A request of the gateway's own.
    pub fn internal(api: A, service: &str, method: &str, message: Message) -> Self {
        let (head, ()) = http::Request::new(()).into_parts();
        Self { api, head, service: service.into(), method: method.into(), message }
    }

    /// Reads the one message of a call that is not a stream.
    pub async fn read(mut self, body: Body) -> Result<Self, Refusal> {
        self.message = Message::parse(Frame::only(read(&self.head.headers, body).await?)?.message())?;
        Ok(self)
    }

    /// Refuses a field past `last`, which the provider has added since and which could widen access.
    pub fn up_to(self, last: u32) -> Result<Self, Refusal> {
        let unknown = self.message.tags().find(|tag| *tag > last);
        unknown.map_or(Ok(self), |tag| Err(Refusal::invalid(format!("field {tag} is unknown to this gateway"))))
    }

    pub fn unknown_route(&self) -> Refusal {
        Refusal::unknown_route(&self.head.method, self.head.uri.path())
    }

    /// A call whose reply, one message or many, has nothing to hide.
    pub fn relayed(self, intent: impl Into<Intent>) -> Call {
        Call::new(intent, async move |link| grpc::stream(self.send(&*link, grpc::body(&self.message)).await?, ()))
    }

    pub async fn call(&self, link: &dyn Link) -> Result<Answer, Refusal> {
        Answer::read(self.send(link, grpc::body(&self.message)).await?).await
    }

    /// With the provider's error as a refusal.
    pub async fn fetch(&self, link: &dyn Link) -> Result<Message, Refusal> {
        self.call(link).await?.succeeded()
    }

    /// Makes the call, and lets `edit` change a successful reply.
    pub async fn rewrite(
        &self,
        link: &dyn Link,
        edit: impl AsyncFnOnce(Message) -> Result<Message, Refusal>,
    ) -> Result<Response, Refusal> {
        let mut answer = self.call(link).await?;
        if let Some(message) = answer.message.take() {
            answer.message = Some(edit(message).await?);
        }
        Ok(answer.into_response())
    }

    pub async fn send(&self, link: &dyn Link, body: Body) -> Result<Response, Refusal> {
        let (base, metadata) = A::address(self, link).await?;
        let mut request = http_request(&base, &self.service, &self.method, body)?;
        request.headers_mut().extend(metadata);
        link.send(request).await
    }
}

/// A request for the gateway's own pipeline.
pub fn internal_call(service: &str, method: &str, message: &Message) -> Result<Request, Refusal> {
    http_request("", service, method, grpc::body(message))
}

fn http_request(base: &str, service: &str, method: &str, body: Body) -> Result<Request, Refusal> {
    let mut request = outbound(Method::POST, base, &format!("/{service}/{method}"), body)?;
    *request.version_mut() = Version::HTTP_2;
    request.headers_mut().insert("content-type", grpc::CONTENT_TYPE);
    request.headers_mut().insert("te", HeaderValue::from_static("trailers"));
    Ok(request)
}
