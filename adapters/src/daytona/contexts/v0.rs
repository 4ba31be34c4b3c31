//! v0's SDKs upload to S3 with a key for the whole organisation's contexts. The gateway stands in for that storage, and
//! keeps the key sealed inside the session token that the agent gets.

use http::request::Parts;
use http::{Method, StatusCode};
use sandgate_policies::Own;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::daytona::api::{DaytonaRequest, Generation};
use crate::drivers::{owned, uploads};
use crate::wire::{
    Body, Query, Request, Response, archive, copy_headers, encode, full, header, json, outbound, scoped, segments,
    sigv4, typed,
};
use crate::{Call, Caller, Credential, Link, Recognised, Refusal};

/// Where the gateway serves the storage, under v0's URL.
pub const STORAGE: &str = "storage";
const FILE: &str = "context.tar";
/// Stands for the key, the bucket and the organisation, all of which the gateway fills in.
const FILLER: &str = "sandgate";
const SESSION: &str = "x-amz-security-token";
const USUAL_REGION: &str = "us-east-1";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Access {
    access_key: String,
    secret: String,
    session_token: String,
    storage_url: String,
    organization_id: String,
    bucket: String,
    region: Option<String>,
}

impl Access {
    async fn fetch(link: &dyn Link) -> Result<Self, Refusal> {
        let reply = Generation::V0.internal(Method::GET, &["object-storage", "push-access"]).fetch(link).await?;
        serde_json::from_value(reply).map_err(|_| Refusal::failed("Daytona's access to its storage cannot be read"))
    }

    fn request(&self, method: Method, hash: &str, query: &Query, body: Body) -> Result<Request, Refusal> {
        let path = format!("/{}/{}/{hash}/{FILE}{query}", encode(&self.bucket), encode(&self.organization_id));
        outbound(method, &self.storage_url, &path, body)
    }

    async fn send(&self, link: &dyn Link, mut request: Request) -> Result<Response, Refusal> {
        let region = self.region.as_deref().unwrap_or(USUAL_REGION);
        let key = sigv4::Key { id: &self.access_key, secret: &self.secret, session: &self.session_token, region };
        sigv4::sign(&mut request, &key, chrono::Utc::now())?;
        uploads::send(link, request).await
    }
}

/// The client states a context's hash and Daytona does not check it, so each agent's are kept apart.
pub fn own_hash(agent: &str, hash: &str) -> String {
    scoped(agent, format!("context {hash}"))
}

pub fn push_access(request: &DaytonaRequest) -> Call {
    Call::new(owned::operation(Own::Image, true, &request.route()), async move |link| {
        let session = format!("{}~{}", uploads::token(&*link)?, uploads::seal(&*link, &Access::fetch(&*link).await?)?);
        let reply = json!({
            "accessKey": FILLER, "secret": FILLER, "organizationId": FILLER, "bucket": FILLER, "region": USUAL_REGION,
            "sessionToken": session, "storageUrl": format!("{}/{STORAGE}", Generation::V0.url(link.site())),
        });
        Ok(json::response(StatusCode::OK, &reply))
    })
}

fn session(head: &Parts) -> Option<(&str, &str)> {
    header(&head.headers, SESSION).ok()??.split_once('~')
}

pub fn recognised(head: &Parts) -> Recognised {
    let credential =
        session(head).map(|(token, _)| Credential::Issued { token: token.into(), purpose: uploads::PURPOSE });
    Recognised { credential, render: Box::new(refuse) }
}

fn refuse(refusal: &Refusal) -> Response {
    let message = refusal.for_agent().replace('&', "&amp;").replace('<', "&lt;");
    let mut response =
        typed("application/xml", format!("<Error><Code>Sandgate</Code><Message>{message}</Message></Error>"));
    *response.status_mut() = refusal.status();
    response
}

/// `path` follows [`STORAGE`]. Nothing can be downloaded.
pub fn decode(path: &str, request: Request, caller: &dyn Caller) -> Result<Call, Refusal> {
    let (head, body) = request.into_parts();
    let access: Access = uploads::unseal(caller, session(&head).unwrap_or_default().1)?;
    let path = segments(path.trim_end_matches('/'))?;
    let hash = match (head.method.as_str(), &path[..]) {
        // The JavaScript SDK lists to see whether it can skip an upload.
        ("GET", [_]) => {
            return Ok(Call::new(uploads::operation(), async |_| Ok(typed("application/xml", "<ListBucketResult/>"))));
        }
        ("HEAD" | "PUT" | "POST", [_, _, hash, file]) if file == FILE => own_hash(caller.agent(), hash),
        _ => return Err(Refusal::unknown_route(&head.method, head.uri.path())),
    };
    let query = Query::parse(&head.uri)?.only(&["uploads", "uploadId", "partNumber", "x-id"])?;
    let mut request = access.request(head.method, &hash, &query, body)?;
    let described =
        ["content-length", "content-type", "content-md5", "x-amz-checksum-", "x-amz-sdk-checksum-algorithm"];
    copy_headers(&head.headers, request.headers_mut(), &described);
    Ok(Call::new(uploads::operation(), async move |link| access.send(&*link, request).await))
}

pub fn pinned_hash(agent: &str, dockerfile: &str) -> String {
    scoped(agent, format!("dockerfile {dockerfile}"))
}

/// Daytona unpacks the contexts over the Dockerfile, in order (`runner/pkg/docker/image_build.go`), so one of them could
/// replace the steps that were decided. This uploads the context that goes last.
pub async fn pin_dockerfile(link: &dyn Link, dockerfile: &str) -> Result<(), Refusal> {
    let (access, hash) = (Access::fetch(link).await?, pinned_hash(link.agent(), dockerfile));
    let context = archive::of_one("Dockerfile", 0o644, dockerfile.as_bytes())?;
    let length = context.len();
    let mut request = access.request(Method::PUT, &hash, &Query::default(), full(context))?;
    request.headers_mut().insert("content-length", length.into());
    json::succeeded(access.send(link, request).await?).await.map(drop)
}
