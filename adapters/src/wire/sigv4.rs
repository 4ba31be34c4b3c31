//! AWS Signature Version 4, for a request to S3 whose body streams and so is not signed.

use aws_lc_rs::{digest, hmac};
use chrono::{DateTime, Utc};

use super::{Request, secret_header};
use crate::Refusal;

const UNSIGNED: &str = "UNSIGNED-PAYLOAD";

pub struct Key<'a> {
    pub id: &'a str,
    pub secret: &'a str,
    pub session: &'a str,
    pub region: &'a str,
}

/// The request's path and query must be in canonical form, as [`super::encode`] and [`super::Query`] write them.
pub fn sign(request: &mut Request, key: &Key, now: DateTime<Utc>) -> Result<(), Refusal> {
    let (time, uri) = (now.format("%Y%m%dT%H%M%SZ").to_string(), request.uri().clone());
    let host = uri.authority().map_or("", |host| host.as_str());
    let ours = [
        ("host", host),
        ("x-amz-content-sha256", UNSIGNED),
        ("x-amz-date", &time),
        ("x-amz-security-token", key.session),
    ];
    for (name, value) in ours.into_iter().filter(|(_, value)| !value.is_empty()) {
        secret_header(request.headers_mut(), name, value)?;
    }
    let all = request.headers().iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap_or_default().trim()));
    let mut signed: Vec<_> = all.filter(|(name, _)| *name == "host" || name.starts_with("x-amz-")).collect();
    signed.sort_unstable();
    let names = signed.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(";");
    let lines: String = signed.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
    let canonical = [request.method().as_str(), uri.path(), uri.query().unwrap_or_default(), &lines, &names, UNSIGNED];
    let digest = hex::encode(digest::digest(&digest::SHA256, canonical.join("\n").as_bytes()));

    let scope = format!("{time:.8}/{}/s3/aws4_request", key.region);
    let text = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{digest}");
    let signature =
        scope.split('/').chain([text.as_str()]).fold(format!("AWS4{}", key.secret).into_bytes(), |key, part| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().to_vec()
        });
    let value = format!(
        "AWS4-HMAC-SHA256 Credential={}/{scope}, SignedHeaders={names}, Signature={}",
        key.id,
        hex::encode(signature)
    );
    secret_header(request.headers_mut(), "authorization", &value)
}
