//! From a reading to a call: its sandbox, its network, and what is sent and given back.

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, StatusCode};
use sandgate_policies::{Access, Operation};
use serde_json::json;

use super::definition::{Action, Sandboxes, Upload};
use super::output::{self, Output};
use super::reading::Reading;
use super::{Declared, create};
use crate::drivers::exec::{self, AsIs, Launch};
use crate::wire::archive::Archive;
use crate::wire::json::{self, Reply};
use crate::wire::multipart::{Reader, Writer};
use crate::wire::{Body, Request, Response, copy_headers, empty, header, lines, outbound, relay, scoped};
use crate::{Call, Caller, Link, NewSandbox, Refusal, implicit, tombstone};

pub struct Forward {
    pub adapter: Declared,
    pub reading: Reading,
    pub head: Parts,
    /// The body, if it is a file and so has not been read.
    pub upload: Option<Body>,
    /// In its place, a tar upload whose first entry has been read.
    pub archive: Option<Archive>,
}

impl Forward {
    pub async fn into_call(mut self, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        let mut operations = self.reading.operations()?;
        if let Some(body) = self.upload.take_if(|_| self.reading.route.upload == Some(Upload::Tar)) {
            let (archive, first) = Archive::open(body, false, self.reading.get("base")?).await?;
            self.archive = Some(archive);
            operations = vec![first];
        }
        let account = caller.account()?;
        let home = account.options.get("home").unwrap_or(&self.adapter.0.home).clone();
        let new = NewSandbox { home, template: self.adapter.0.kind.clone(), ..NewSandbox::default() };
        let operations = if operations.is_empty() { vec![Operation::Inspect] } else { operations };
        let id = match (self.reading.route.action, self.adapter.0.sandboxes) {
            (Action::ManageProvider, _) => return Ok(Call::new(operations, |link| self.send(link))),
            (Action::CreateSandbox, _) => return create::call(self, operations, new, caller),
            (_, Sandboxes::Created) => {
                caller.select(&self.reading.required::<String>("sandbox")?).await?;
                return Ok(Call::new(operations, |link| self.send(link)));
            }
            (_, Sandboxes::One) => account.name.clone(),
            // The account is shared, and another agent may choose the same name.
            (_, Sandboxes::Named) => scoped(caller.agent(), self.reading.required::<String>("sandbox")?),
        };
        if !account.accept_gaps.contains("network") {
            caller.new_network(None)?.unenforced(&account)?;
        }
        self.reading.put("sandbox", id.as_str().into());
        implicit::call(caller, NewSandbox { id, ..new }, operations, |link| self.send(link)).await
    }

    async fn send(mut self, link: Arc<dyn Link>) -> Result<Response, Refusal> {
        let route = self.reading.route.clone();
        tombstone::check(&*link)?;
        // Only a sandbox that the gateway made can reach the egress proxy.
        if route.action == Action::Exec
            && route.fields.contains_key("env")
            && self.adapter.0.sandboxes == Sandboxes::Created
        {
            let Launch { env, .. } = exec::launch(&*link, AsIs, self.reading.env()?);
            if !env.is_empty() {
                self.reading.put("env", json!(env));
            }
        }
        let reply = self.exchange(&*link).await?;
        let is_deleted = route.action == Action::DeleteSandbox && reply.status().is_success();
        if is_deleted || (route.is_the_sandbox() && reply.status() == StatusCode::NOT_FOUND) {
            link.sandboxes().ended().await;
        }
        if is_deleted && self.adapter.0.sandboxes == Sandboxes::Created {
            tombstone::set(&*link).await?;
        }
        let output = Output::of(&route, &*link);
        let reply = match output {
            None if route.hide.is_empty() => relay(reply, &[]),
            Some(output) if route.hide.is_empty() && lines::is_stream(&reply) => output.follow(relay(reply, &[])),
            _ => Reply::open(reply, &[]).await?.edited(|value| {
                if let (Some(output), Some(fields)) = (output, value.as_object_mut()) {
                    output.read_whole(fields);
                }
                json::hide(value, &route.hide);
            }),
        };
        output::screened(route, &*link, reply).await
    }

    pub async fn exchange(&mut self, link: &dyn Link) -> Result<Response, Refusal> {
        let (mut request, reading) = (self.request(link)?, &self.reading);
        if let Some(archive) = self.archive.take() {
            request.headers_mut().insert("content-type", HeaderValue::from_static("application/x-tar"));
            return archive.send(link, request).await;
        }
        match (self.upload.take(), reading.route.upload) {
            (Some(body), Some(Upload::Multipart)) => {
                let mut parts = Reader::new(header(&self.head.headers, "content-type")?.unwrap_or_default(), body)?;
                return Writer::send(link, request, |mut out| async move {
                    while let Some(part) = parts.next().await? {
                        // Servers differ in where they put an absolute name.
                        let name = part.file_name.clone().filter(|name| !name.is_empty() && !name.starts_with('/'));
                        let name =
                            name.ok_or_else(|| Refusal::invalid("each part must be a file with a relative name"))?;
                        let decided = link.admit(reading.file(Access::Write, name.clone())?.into()).await?;
                        out.file(&name, part).await.inspect_err(|refusal| decided.failed(refusal))?;
                    }
                    Ok(out)
                })
                .await;
            }
            (Some(body), _) => {
                copy_headers(&self.head.headers, request.headers_mut(), &["content-length"]);
                request.headers_mut().insert("content-type", HeaderValue::from_static("application/octet-stream"));
                *request.body_mut() = body;
            }
            _ if reading.body.is_empty() && [Method::GET, Method::DELETE].contains(&reading.method) => {}
            _ => {
                request.headers_mut().insert("content-type", json::CONTENT_TYPE);
                *request.body_mut() = json::body(&reading.body);
            }
        }
        link.send(request).await
    }

    fn request(&self, link: &dyn Link) -> Result<Request, Refusal> {
        let (reading, slot) = (&self.reading, &self.adapter.0.credential);
        let mut request =
            outbound(reading.method.clone(), &link.account().api_url, &reading.path_and_query(), empty())?;
        copy_headers(&self.head.headers, request.headers_mut(), &["accept", "user-agent"]);
        let key = HeaderValue::try_from(format!("{}{}", slot.prefix, link.api_key().secret));
        let mut key = key.map_err(|_| Refusal::failed("the provider's key is not valid in a header"))?;
        key.set_sensitive(true);
        request.headers_mut().insert(HeaderName::try_from(&slot.header).map_err(Refusal::failed)?, key);
        Ok(request)
    }
}
