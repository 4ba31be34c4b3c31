//! Beam's sandboxes, over gRPC.
//!
//! Field numbers are those of `beta9.clients` in Beam's SDK. Each is named where it is used.

mod create;
mod images;
mod network;
mod objects;
mod processes;
mod rpc;
mod sandboxes;

use async_trait::async_trait;
use http::request::Parts;

use self::rpc::{GATEWAY, IMAGE, POD, Rpc};
use crate::wire::grpc::{self, Answer};
use crate::wire::proto::Message;
use crate::wire::{Request, Response, bearer, read};
use crate::{
    Adapter, Call, Caller, Client, Credential, Description, InternalCalls, Kind, Recognised, Refusal, Restate, Site,
};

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

/// An extension that only an errand can set: find out whether the sandbox is still there.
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
        let (path, body) = (head.uri.path(), read(&head.headers, body).await?);
        let unknown = || Refusal::unknown_route(&head.method, path);
        let (service, method) = path.get(1..).and_then(|path| path.split_once('/')).ok_or_else(unknown)?;
        if (service, method) == (GATEWAY, "PutObjectStream") {
            return objects::put(body, caller).await;
        }
        let rpc = Rpc::read(&head, body, caller.agent())?;
        match (service, method) {
            (IMAGE, "VerifyImageBuild") => images::verify(rpc),
            (IMAGE, "BuildImage") => images::build(rpc),
            (GATEWAY, "HeadObject") => objects::head(rpc, caller),
            (GATEWAY, "GetOrCreateStub") => create::stub(rpc),
            (POD, "CreatePod") => create::pod(rpc, caller).await,
            (GATEWAY, "ListContainers") => Ok(sandboxes::list(rpc)),
            (GATEWAY, "StopContainer") | (POD, _) => sandboxes::decode(rpc, &head, method, caller).await,
            _ => Err(unknown()),
        }
    }
}

#[async_trait]
impl InternalCalls for Beam {
    async fn restate_network(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        let mut request =
            rpc::request("", POD, "SandboxUpdateNetworkPermissions", grpc::body(&Message::of(1, sandbox)))?;
        request.extensions_mut().insert(Restate);
        rpc::accepted(errand(client, request).await?, 1, 2).map(drop)
    }

    async fn look(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        let mut request = rpc::request("", POD, "SandboxConnect", grpc::body(&Message::of(1, sandbox)))?;
        request.extensions_mut().insert(Look);
        errand(client, request).await.map(drop)
    }

    async fn delete(&self, client: &dyn Client, sandbox: &str) -> Result<(), Refusal> {
        let reply =
            errand(client, rpc::request("", GATEWAY, "StopContainer", grpc::body(&Message::of(1, sandbox)))?).await?;
        if sandboxes::is_gone(&reply)? { Ok(()) } else { rpc::accepted(reply, 1, 2).map(drop) }
    }
}

async fn errand(client: &dyn Client, request: Request) -> Result<Message, Refusal> {
    Answer::read(client.call(request).await?).await?.succeeded()
}

/// The reply's field whose text the SDK raises as an exception of its own.
fn error_field(path: &str) -> Option<u32> {
    match path.strip_prefix('/')?.strip_prefix(POD)?.strip_prefix('/')? {
        "CreatePod" | "SandboxListUrls" => Some(3),
        // The SDK would put its own words in place of the gateway's.
        "SandboxExposePort" => None,
        _ => Some(2),
    }
}

/// The SDK tries again by itself only after a status.
fn refuse(refusal: &Refusal, field: Option<u32>) -> Response {
    match field.filter(|_| !matches!(refusal.kind, Kind::Unavailable | Kind::Unauthenticated)) {
        Some(tag) => grpc::reply(Message::of(tag, &refusal.for_agent())),
        None => grpc::refuse(refusal),
    }
}
