//! How a call reaches Beam, and how Beam says that one failed.

use async_trait::async_trait;
use http::HeaderMap;

use crate::wire::proto::Message;
use crate::wire::rpc::{GrpcApi, GrpcRequest};
use crate::wire::{header, scoped, secret_header};
use crate::{Link, Refusal};

pub const GATEWAY: &str = "gateway.GatewayService";
pub const IMAGE: &str = "image.ImageService";
pub const POD: &str = "pod.PodService";
/// By this, Beam knows a call that the SDK repeats, and does not run it twice.
const REQUEST_ID: &str = "x-beta9-request-id";

pub type BeamRequest = GrpcRequest<BeamApi>;

#[derive(Clone, Copy)]
pub struct BeamApi;

#[async_trait]
impl GrpcApi for BeamApi {
    async fn address(rpc: &BeamRequest, link: &dyn Link) -> Result<(String, HeaderMap), Refusal> {
        let mut metadata = HeaderMap::new();
        secret_header(&mut metadata, "authorization", &format!("Bearer {}", link.api_key().secret))?;
        let id =
            header(&rpc.head.headers, REQUEST_ID)?.and_then(|id| uuid::Uuid::try_parse(&scoped(link.agent(), id)).ok());
        if let Some(id) = id {
            secret_header(&mut metadata, REQUEST_ID, &id.to_string())?;
        }
        Ok((link.account().api_url.to_string(), metadata))
    }
}

/// A call of the gateway's own, on the way to another.
pub fn internal(service: &str, method: &str, message: Message) -> BeamRequest {
    GrpcRequest::internal(BeamApi, service, method, message)
}

/// Beam fails most calls by leaving out `ok`, and giving the cause in `error`.
pub fn accepted(reply: Message, ok: u32, error: u32) -> Result<Message, Refusal> {
    if reply.is_set(ok) {
        return Ok(reply);
    }
    Err(Refusal::failed(format!("the provider refused: {:.500}", reply.text(error)?)))
}
