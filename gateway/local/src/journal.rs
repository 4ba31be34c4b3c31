//! A line for each request that arrives, so that a test can tell what got past the gateway.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::request::Parts;
use parking_lot::Mutex;
use serde_json::json;

#[derive(Clone)]
pub struct Journal(Option<Arc<Mutex<File>>>);

impl Journal {
    pub fn open(path: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = path else { return Ok(Self(None)) };
        let file = OpenOptions::new().create(true).append(true).mode(0o600).open(path);
        let file = file.with_context(|| format!("cannot open the journal {}", path.display()))?;
        Ok(Self(Some(Arc::new(Mutex::new(file)))))
    }

    /// Headers are left out, since they carry the credentials.
    pub fn note(&self, provider: &str, request: &Parts, sandbox: Option<&str>, body: Option<&[u8]>) -> io::Result<()> {
        let Some(file) = &self.0 else { return Ok(()) };
        let query = request.uri.query().map(|query| percent_encoding::percent_decode_str(query).decode_utf8_lossy());
        let mut line = json!({
            "provider": provider,
            "method": request.method.as_str(),
            "path": request.uri.path(),
            "query": query,
            "sandbox": sandbox,
            "body": body.map(String::from_utf8_lossy),
        });
        if let (Some(line), Some(body), "modal") = (line.as_object_mut(), body, provider) {
            line.insert("base64".into(), BASE64_STANDARD.encode(body).into());
        }
        file.lock().write_all(format!("{line}\n").as_bytes())
    }
}
