//! From a reading to a call: its sandbox, its network, and what is sent and given back.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, StatusCode};
use sandgate_policies::{Access, Operation};
use serde_json::{Value, json};

use super::Declared;
use super::definition::{Action, Sandboxes, Upload};
use super::place::Place;
use super::reading::Reading;
use crate::wire::archive::Archive;
use crate::wire::json::{self, Reply};
use crate::wire::multipart::{Reader, Writer};
use crate::wire::{Body, Request, Response, copy_headers, empty, header, lines, outbound, relay, scoped};
use crate::{Call, Caller, Intent, Link, NetworkRequest, NewSandbox, Refusal, implicit, tombstone};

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
            (self.archive, operations) = (Some(archive), vec![first]);
        }
        let account = caller.account()?;
        let home = account.options.get("home").unwrap_or(&self.adapter.0.home).clone();
        let new = NewSandbox { home, template: self.adapter.0.kind.clone(), ..NewSandbox::default() };
        let operations = if operations.is_empty() { vec![Operation::Inspect] } else { operations };
        let id = match (self.reading.route.action, self.adapter.0.sandboxes) {
            (Action::ManageProvider, _) => return Ok(Call::new(operations, |link| self.send(link, None))),
            (Action::CreateSandbox, _) => return self.create(operations, new, caller),
            (_, Sandboxes::Created) => {
                caller.select(&self.reading.required::<String>("sandbox")?).await?;
                return Ok(Call::new(operations, |link| self.send(link, None)));
            }
            (_, Sandboxes::One) => account.name.clone(),
            // The account is shared, and another agent may choose the same name.
            (_, Sandboxes::Named) => scoped(caller.agent(), self.reading.required::<String>("sandbox")?),
        };
        if !account.accept_gaps.contains("network") {
            caller.new_network(None)?.unenforced(&account)?;
        }
        self.reading.put("sandbox", id.as_str().into());
        implicit::call(caller, NewSandbox { id, ..new }, operations, |link| self.send(link, None)).await
    }

    fn create(mut self, operations: Vec<Operation>, mut new: NewSandbox, caller: &dyn Caller) -> Result<Call, Refusal> {
        let (account, asked) = (caller.account()?, self.reading.get::<Vec<String>>("allowed_hosts")?);
        let only = asked.map(|hosts| NetworkRequest::patterns(&hosts)).transpose()?;
        let (network, mut record) = (caller.new_network(Some(NetworkRequest { only, except: Vec::new() }))?, None);
        if self.reading.route.fields.contains_key("allowed_hosts") {
            record = network.firewall(&account)?.map(|hosts| json!(hosts));
            record.iter().for_each(|hosts| self.reading.put("allowed_hosts", hosts.clone()));
            new.network = network;
        } else {
            network.unenforced(&account)?;
        }
        (new.template, new.env) = (self.reading.get("template")?.unwrap_or("default".into()), self.reading.env()?);
        let network = record.map(|hosts| json!({"allowed_hosts": hosts}));
        Ok(Call::new(Intent { operations, network, input: None }, |link| self.send(link, Some(new))))
    }

    async fn send(mut self, link: Arc<dyn Link>, new: Option<NewSandbox>) -> Result<Response, Refusal> {
        let route = self.reading.route.clone();
        tombstone::check(&*link)?;
        if route.action == Action::Exec && self.adapter.0.sandboxes == Sandboxes::Created {
            let env: BTreeMap<_, _> = self.reading.env()?.into_iter().chain(link.exec().env()).collect();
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
        if route.hide.is_empty() && new.is_none() && !route.fields.contains_key("exit_code") {
            return Ok(relay(reply, &[]));
        }
        if let Some(exit_code) =
            route.fields.get("exit_code").filter(|_| route.hide.is_empty() && lines::is_stream(&reply))
        {
            return Ok(follow(link, relay(reply, &[]), exit_code.clone()));
        }
        let mut reply = Reply::open(reply, &[]).await?;
        let Some(value) = &mut reply.value else { return Ok(reply.close()) };
        let found = |field| route.fields.get(field)?.find(value.as_object()?).cloned();
        found("exit_code").and_then(|code| code.as_i64()).into_iter().for_each(|code| link.exec().exited(code as i32));
        if let Some(new) = new {
            let Some(Value::String(id)) = found("sandbox") else {
                return Err(Refusal::failed("the provider's reply names no sandbox"));
            };
            link.sandboxes().adopt(NewSandbox { id, ..new }).await?;
        }
        json::hide(value, &route.hide);
        Ok(reply.close())
    }

    async fn exchange(&mut self, link: &dyn Link) -> Result<Response, Refusal> {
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

/// Finds an exec's exit code in a stream of JSON lines or of server-sent events.
fn follow(link: Arc<dyn Link>, reply: Response, exit_code: Place) -> Response {
    lines::map(reply, move |line| {
        let event = serde_json::from_slice(line.strip_prefix(b"data:").unwrap_or(&line)).unwrap_or_default();
        exit_code.find(&event).and_then(Value::as_i64).into_iter().for_each(|code| link.exec().exited(code as i32));
        std::future::ready(Ok(line))
    })
}
