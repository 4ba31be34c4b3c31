//! Beam's sandboxes, over gRPC.

mod api;
mod create;
mod images;
mod internal_calls;
mod network;
mod objects;
mod processes;
mod proto;
mod sandboxes;
mod screened;

use async_trait::async_trait;
use http::request::Parts;

use self::api::{BeamApi, BeamRequest, GATEWAY, IMAGE, POD};
use self::proto::{AnySandboxResponse, CreatePodResponse, ListUrlsResponse};
use crate::drivers::firewall::Firewall;
use crate::wire::grpc;
use crate::wire::proto::Message;
use crate::wire::{Request, Response, bearer, read};
use crate::{Account, Adapter, Call, Caller, Credential, Description, Kind, Network, Recognised, Refusal, Site};

/// Beam's other services, whose calls are refused in words that its SDK can read.
const PACKAGES: [&str; 16] = [
    "bot",
    "disk",
    "endpoint",
    "function",
    "gateway",
    "image",
    "managedendpoint",
    "map",
    "output",
    "pod",
    "secret",
    "shell",
    "signal",
    "simplequeue",
    "taskqueue",
    "volume",
];

pub struct Beam;

/// An extension that only the gateway can set: find out whether the sandbox is still there.
#[derive(Clone, Copy)]
struct Look;

#[async_trait]
impl Adapter for Beam {
    fn describe(&self) -> Description<'_> {
        Description {
            kind: "beam",
            default_api_url: "https://gateway.beam.cloud",
            gaps: &["token", "network", "ports"],
            options: &[],
        }
    }

    fn sdk_env(&self, site: &Site, token: &str) -> Vec<(String, String)> {
        let Ok(url) = url::Url::parse(&site.url) else { return Vec::new() };
        let variables = [
            ("BEAM_TOKEN", token.to_owned()),
            ("BETA9_GATEWAY_HOST", url.host_str().unwrap_or_default().to_owned()),
            ("BETA9_GATEWAY_PORT", url.port_or_known_default().unwrap_or_default().to_string()),
        ];
        variables.map(|(name, value)| (name.to_owned(), value)).into()
    }

    fn check_create(&self, _: &str, network: &Network, account: &Account) -> Result<(), Refusal> {
        create::check_token_gap(account)?;
        network::BeamFirewall.render(network, account).map(drop)
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        let path = head.uri.path();
        let is_grpc = head.headers.get("content-type")?.as_bytes().starts_with(b"application/grpc");
        let (package, _) = path.strip_prefix('/')?.split_once('.')?;
        if !is_grpc || !PACKAGES.contains(&package) || site.names_a_port(&head.uri, &head.headers) {
            return None;
        }
        let tag = error_field(path);
        let render = Box::new(move |refusal: &Refusal| refuse(refusal, tag));
        Some(Recognised { credential: bearer(&head.headers).map(Credential::Identity), render })
    }

    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        let (head, body) = request.into_parts();
        let rpc = BeamRequest::parse(BeamApi, head)?;
        let (service, method) = (rpc.service.clone(), rpc.method.clone());
        let (service, method) = (service.as_str(), method.as_str());
        if (service, method) == (GATEWAY, "PutObjectStream") {
            return objects::put(read(&rpc.head.headers, body).await?, caller).await;
        }
        let rpc = rpc.read(body).await?;
        match (service, method) {
            (IMAGE, "VerifyImageBuild") => images::verify(rpc),
            (IMAGE, "BuildImage") => images::build(rpc),
            (GATEWAY, "HeadObject") => objects::head(rpc, caller),
            (GATEWAY, "GetOrCreateStub") => create::stub(rpc),
            (POD, "CreatePod") => create::pod(rpc, caller).await,
            (GATEWAY, "ListContainers") => Ok(sandboxes::list(rpc)),
            (GATEWAY, "StopContainer") | (POD, _) => {
                let request = rpc.message.clone();
                Ok(screened::call(sandboxes::decode(rpc, method, caller).await?, method, &request))
            }
            _ => Err(rpc.unknown_route()),
        }
    }
}

/// The reply's field whose text the SDK raises as an exception of its own.
fn error_field(path: &str) -> Option<u32> {
    match path.strip_prefix('/')?.strip_prefix(POD)?.strip_prefix('/')? {
        "CreatePod" => Some(CreatePodResponse::ERROR_MSG),
        "SandboxListUrls" => Some(ListUrlsResponse::ERROR_MSG),
        // The SDK would put its own words in place of the gateway's.
        "SandboxExposePort" => None,
        _ => Some(AnySandboxResponse::ERROR_MSG),
    }
}

/// The SDK tries again by itself only after a status.
fn refuse(refusal: &Refusal, field: Option<u32>) -> Response {
    match field.filter(|_| !matches!(refusal.kind, Kind::Unavailable | Kind::Unauthenticated)) {
        Some(tag) => grpc::reply(Message::of(tag, &refusal.for_agent())),
        None => grpc::refuse(refusal),
    }
}
