//! The object storage that builds' files are uploaded to: by a signed URL, or by S3's protocol with a key.

use std::collections::BTreeMap;
use std::sync::Arc;

use aws_lc_rs::{digest, hmac};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::StatusCode;
use http::request::Parts;
use md5::{Digest, Md5};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::runner::random_id;
use crate::web::{self, Failure};

pub const PREFIX: &str = "/local/storage/";
/// For all objects together, which are held in memory.
const CAPACITY: usize = 1 << 30;
const BUCKET: &str = "builds";
const ORGANIZATION: &str = "local";
const REGION: &str = "local-1";

#[derive(Clone)]
pub struct Objects {
    secret: Arc<str>,
    stored: Arc<Mutex<BTreeMap<String, Bytes>>>,
}

impl Default for Objects {
    fn default() -> Self {
        Self { secret: format!("storagesecret{}", random_id(32)).into(), stored: Arc::default() }
    }
}

impl Objects {
    pub fn get(&self, key: &str) -> Result<Bytes, Failure> {
        self.stored.lock().get(key).cloned().ok_or_else(|| Failure::not_found(format!("{key} has not been uploaded")))
    }

    pub fn put(&self, key: &str, contents: Bytes) -> Result<(), Failure> {
        let mut stored = self.stored.lock();
        if stored.values().map(Bytes::len).sum::<usize>() + contents.len() > CAPACITY {
            let message = format!("the local provider holds at most {} MiB of builds' files", CAPACITY >> 20);
            return Err(Failure::new(StatusCode::INSUFFICIENT_STORAGE, message));
        }
        stored.insert(key.to_owned(), contents);
        Ok(())
    }

    /// Takes out the objects whose keys start with `prefix`, joined in order.
    pub fn join(&self, prefix: &str) -> Bytes {
        let parts: Vec<_> =
            self.stored.lock().extract_if(.., |key, _| key.starts_with(prefix)).map(|it| it.1).collect();
        parts.concat().into()
    }

    /// `request` is one that reached this provider.
    pub fn signed_url(&self, request: &Parts, key: &str) -> String {
        format!("http://{}{PREFIX}{key}?signature={}", web::authority(request), self.tag(key))
    }

    /// A key for S3's protocol, in Daytona's words.
    pub fn access(&self, request: &Parts) -> Value {
        json!({
            "accessKey": "local", "secret": *self.secret, "sessionToken": self.tag("session"), "region": REGION,
            "storageUrl": format!("http://{}{}", web::authority(request), PREFIX.trim_end_matches('/')),
            "organizationId": ORGANIZATION, "bucket": BUCKET,
        })
    }

    pub fn daytona_context(&self, hash: &str) -> Result<Bytes, Failure> {
        self.get(&format!("{BUCKET}/{ORGANIZATION}/{hash}/context.tar"))
    }

    pub async fn serve(&self, request: Request) -> Response {
        self.answer(request).await.unwrap_or_else(|it| (it.status, it.message).into_response())
    }

    async fn answer(&self, request: Request) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        let (key, query) = (head.uri.path().trim_start_matches(PREFIX), |name| web::query(&head.uri, name));
        if !web::is_secret(query("signature").as_deref(), &self.tag(key)) && self.has_key(&head) != Some(true) {
            return Err(Failure::new(StatusCode::FORBIDDEN, "the signature does not match"));
        }
        if head.method == "PUT" && !head.headers.contains_key("content-length") {
            return Err(Failure::new(StatusCode::LENGTH_REQUIRED, "an upload must state its length"));
        }
        let body = axum::body::to_bytes(body, CAPACITY).await.map_err(Failure::invalid)?;
        let md5 = Md5::digest(&body);
        if web::header(&head.headers, "content-md5").is_some_and(|stated| stated != BASE64_STANDARD.encode(md5)) {
            return Err(Failure::invalid("the contents do not have the MD5 that was stated"));
        }
        let tag = format!("\"{}\"", hex::encode(md5));
        let result = |name, field, value| format!("<{name}Result><{field}>{value}</{field}></{name}Result>");
        let reply = match (head.method.as_str(), query("uploadId"), query("partNumber")) {
            ("GET", ..) if key.trim_end_matches('/') == BUCKET => "<ListBucketResult/>".into(),
            ("HEAD", ..) => {
                let length = self.get(key)?.len().to_string();
                return Ok([("etag", tag), ("content-length", length)].into_response());
            }
            ("PUT", None, None) => self.put(key, body).map(|()| String::new())?,
            ("PUT", Some(id), Some(part)) => {
                self.put(&format!("{key}#{id}#{part:0>5}"), body).map(|()| String::new())?
            }
            ("POST", None, None) => result("InitiateMultipartUpload", "UploadId", random_id(20)),
            ("POST", Some(id), None) => {
                self.put(key, self.join(&format!("{key}#{id}#")))?;
                result("CompleteMultipartUpload", "ETag", tag.clone())
            }
            _ => return Err(Failure::unsupported(format!("{} at its storage", head.method))),
        };
        Ok(([("etag", tag)], reply).into_response())
    }

    /// Checks AWS Signature Version 4.
    fn has_key(&self, request: &Parts) -> Option<bool> {
        let header = |name: &str| web::header(&request.headers, name);
        let field = |name| header("authorization")?.split([' ', ',']).find_map(|part| part.strip_prefix(name));
        let (names, time) = (field("SignedHeaders=")?, header("x-amz-date")?);
        let mut lines = String::new();
        for name in names.split(';') {
            lines += &format!("{name}:{}\n", if name == "host" { web::authority(request) } else { header(name)? });
        }
        let pairs = request.uri.query().unwrap_or_default().split_terminator('&');
        let mut query: Vec<_> = pairs.map(|it| format!("{it}{}", if it.contains('=') { "" } else { "=" })).collect();
        query.sort();
        let (method, path, payload) = (&request.method, request.uri.path(), header("x-amz-content-sha256")?);
        let canonical = format!("{method}\n{path}\n{}\n{lines}\n{names}\n{payload}", query.join("&"));
        let scope = format!("{time:.8}/{REGION}/s3/aws4_request");
        let text = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(canonical.as_bytes()));
        let signature = scope.split('/').chain([&*text]).fold(format!("AWS4{}", self.secret).into_bytes(), keyed);
        let is_covered = |name: &str| !name.starts_with("x-amz-") || names.split(';').any(|signed| signed == name);
        Some(
            web::is_secret(field("Signature="), &hex::encode(signature))
                && web::is_secret(header("x-amz-security-token"), &self.tag("session"))
                && request.headers.keys().all(|name| is_covered(name.as_str())),
        )
    }

    fn tag(&self, text: &str) -> String {
        hex::encode(keyed(self.secret.as_bytes().to_vec(), text))
    }
}

fn keyed(key: Vec<u8>, text: &str) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, bytes))
}
