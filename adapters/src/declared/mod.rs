//! Adapters that are a TOML file: for a JSON API whose every call is one request. Each is served under
//! `/providers/<kind>`.

mod call;
mod create;
mod definition;
mod internal_calls;
mod output;
mod place;
mod reading;

use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::request::Parts;
use http::{Method, StatusCode, Uri};
use serde_json::Value;

use self::call::Forward;
use self::definition::{Route, Sample};
use self::reading::Reading;
use crate::wire::{Request, Response, header, json, read, rest, typed, with_reason};
use crate::{Account, Adapter, Call, Caller, Credential, Description, Network, Recognised, Refusal, Site};

pub use self::definition::Definition;

/// The tests check each of these files, so none is ever left out.
pub(crate) static SHIPPED: LazyLock<Vec<Declared>> = LazyLock::new(|| {
    let files =
        [include_str!("azure-sessions.toml"), include_str!("cloudflare.toml"), include_str!("sandbox-agent.toml")];
    files.iter().filter_map(|text| Declared::new(toml::from_str(text).ok()?).ok()).collect()
});

#[derive(Clone)]
pub struct Declared(Arc<Definition>, Arc<[Arc<Route>]>);

/// One of a file's sample requests, with what the file says of it and what the adapter makes of it.
#[derive(serde::Serialize)]
pub struct Trial {
    pub request: String,
    pub expected: String,
    pub found: String,
    pub ok: bool,
}

impl Declared {
    pub fn new(mut definition: Definition) -> Result<Self, Refusal> {
        definition.check().map_err(Refusal::invalid)?;
        let routes = definition.routes.drain(..).map(Arc::new).collect();
        Ok(Self(Arc::new(definition), routes))
    }

    pub fn try_samples(&self) -> Vec<Trial> {
        let trial = |sample: &Sample| {
            let found = self.read_sample(sample).unwrap_or_else(|refusal| format!("refused: {refusal}"));
            let ok = found == sample.expect || (sample.expect == "refused" && found.starts_with("refused"));
            Trial { request: sample.request.clone(), expected: sample.expect.clone(), found, ok }
        };
        self.0.samples.iter().map(trial).collect()
    }

    fn read_sample(&self, sample: &Sample) -> Result<String, Refusal> {
        let parse = |(method, uri): (&str, &str)| method.parse::<Method>().ok().zip(uri.parse::<Uri>().ok());
        let parsed = sample.request.trim().split_once(' ').and_then(parse);
        let (method, uri) = parsed.ok_or_else(|| Refusal::invalid("a request is like GET /path?query"))?;
        let mut reading = Reading::new(&self.1, &method, uri.path(), &uri)?;
        reading.take_body(json::object(sample.body.as_ref().map(Value::to_string).unwrap_or_default().as_bytes())?)?;
        let operations = reading.operations()?.into_iter();
        let described = operations.map(|it| format!("{} {}", it.action(), it.summary()).trim_end().to_owned());
        Ok(described.collect::<Vec<_>>().join("; "))
    }

    fn own_path<'a>(&self, uri: &'a Uri) -> Option<&'a str> {
        rest::own_path(&self.0.kind, uri)
    }

    /// With the status line too, since some clients show nothing else.
    fn refuse(&self, refusal: &Refusal) -> Response {
        let mut body = self.0.error.clone();
        fill(&mut body, &refusal.for_agent(), refusal.status());
        with_reason(json::response(refusal.status(), &body), &refusal.for_agent())
    }
}

#[async_trait]
impl Adapter for Declared {
    fn describe(&self) -> Description<'_> {
        Description { kind: &self.0.kind, default_api_url: "", gaps: &["network", "ports", "dns"], options: &["home"] }
    }

    fn check_create(&self, _: &str, network: &Network, account: &Account) -> Result<(), Refusal> {
        match self.1.iter().any(|route| route.fields.contains_key("allowed_hosts")) {
            true => network.firewall(account).map(drop),
            false => network.unenforced(account),
        }
    }

    fn recognise(&self, head: &Parts, site: &Site) -> Option<Recognised> {
        self.own_path(&head.uri).filter(|_| !site.names_a_port(&head.uri, &head.headers))?;
        let (slot, adapter) = (&self.0.credential, self.clone());
        let token = header(&head.headers, &slot.header).ok().flatten().and_then(|it| it.strip_prefix(&slot.prefix));
        let credential = token.map(|token| Credential::Identity(token.to_owned()));
        Some(Recognised { credential, render: Box::new(move |refusal| adapter.refuse(refusal)) })
    }

    async fn decode(&self, request: Request, caller: &mut dyn Caller) -> Result<Call, Refusal> {
        let (head, body) = request.into_parts();
        let mut reading = Reading::new(&self.1, &head.method, self.own_path(&head.uri).unwrap_or_default(), &head.uri)?;
        let upload = match reading.route.upload {
            Some(_) => Some(body),
            None => reading.take_body(json::object(&read(&head.headers, body).await?)?).map(|()| None)?,
        };
        let refused = reading.route.refused.clone();
        let call = Forward { adapter: self.clone(), reading, head, upload, archive: None }.into_call(caller).await?;
        let Some(mut reply) = refused else { return Ok(call) };
        Ok(call.or_result(|stderr| {
            fill(&mut reply, stderr, StatusCode::OK);
            match reply {
                Value::String(events) => typed("text/event-stream", events),
                reply => json::response(StatusCode::OK, &reply),
            }
        }))
    }
}

fn fill(shape: &mut Value, message: &str, status: StatusCode) {
    match shape {
        Value::String(text) if text == "{status}" => *shape = status.as_u16().into(),
        Value::String(text) => {
            *text = text.replace("{base64}", &BASE64_STANDARD.encode(message)).replace("{message}", message);
        }
        Value::Object(object) => object.values_mut().for_each(|inner| fill(inner, message, status)),
        Value::Array(list) => list.iter_mut().for_each(|inner| fill(inner, message, status)),
        _ => {}
    }
}
