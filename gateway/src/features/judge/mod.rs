//! The model that judges plain-language rules, behind any OpenAI-compatible endpoint.

mod breaker;
mod review;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Context;
use aws_lc_rs::digest::{SHA256, digest};
use http::Method;
use parking_lot::Mutex;
use sandgate_adapters::wire::{json as wire, outbound, secret_header};
use sandgate_audit::{Judgement, Redactor};
use sandgate_policies::SemanticRule;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::breaker::Breaker;
pub use self::review::review;
use crate::config::{self, Config};
use crate::state::Secret;
use crate::upstream::{Answered, Upstream};

/// Showing the judge only part of a longer call would let the rest go unjudged.
const LONGEST_CASE: usize = 32 << 10;
const REMEMBERED: usize = 50_000;
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);
/// What reasoning models, and Azure's strict schemas, refuse by name.
const OPTIONAL: [&str; 3] = ["temperature", "max_tokens", "maxLength"];

pub struct Judge {
    pub redactor: Redactor,
    url: String,
    /// With its `?`, or empty.
    query: String,
    model: String,
    key: Option<Secret>,
    parameters: Option<Map<String, Value>>,
    /// The model has refused the usual request, and answered one without [`OPTIONAL`].
    is_strict: AtomicBool,
    timeout: Duration,
    upstream: Arc<Upstream>,
    breaker: Breaker,
    verdicts: Mutex<HashMap<Vec<u8>, (Instant, Judgement)>>,
}

/// All that the judge knows of a call. It is already redacted.
#[derive(Serialize)]
pub struct Case {
    #[serde(rename = "agent_purpose")]
    pub purpose: String,
    #[serde(rename = "earlier_operations")]
    pub history: Vec<Step>,
    #[serde(rename = "operations_to_judge")]
    pub operations: Vec<Step>,
}

#[derive(PartialEq, Serialize)]
pub struct Step {
    pub action: String,
    pub text: String,
}

#[derive(Deserialize)]
struct Verdict {
    violates: bool,
    rationale: String,
}

impl Judge {
    pub async fn open(config: &Config, settings: &config::Judge) -> anyhow::Result<Self> {
        let key = match &settings.api_key {
            Some(source) => Some(Secret::open(source, &config.dir).await.context("judge.api_key")?),
            None => None,
        };
        let url = settings.url.as_ref().map(ToString::to_string).unwrap_or_default();
        let (url, query) = url.split_at(url.find('?').unwrap_or(url.len()));
        Ok(Self {
            redactor: config.redactor()?,
            url: url.into(),
            query: query.into(),
            model: settings.model.clone(),
            key,
            parameters: settings.parameters.clone(),
            is_strict: false.into(),
            timeout: settings.timeout.unwrap_or(Duration::from_secs(10)),
            upstream: Upstream::open(config, settings.ca_file.as_deref()).await?,
            breaker: Breaker::default(),
            verdicts: Mutex::default(),
        })
    }

    pub async fn refresh(&self) -> anyhow::Result<()> {
        futures_util::future::try_join_all(self.key.iter().map(Secret::refresh)).await.map(drop)
    }

    pub async fn judge(&self, rule: &SemanticRule, case: &Case) -> Judgement {
        let failed = |cause| Judgement::failed(&rule.id, &self.model, cause);
        // A chat template's own markers start with one of these, and must not be read as markers.
        let data =
            serde_json::to_string(case).unwrap_or_default().replace("<|", r"\u003c|").replace("[INST]", r"\u005bINST]");
        if data.len() > LONGEST_CASE {
            return failed("it is longer than 32 KiB; send it in parts");
        }
        let key = digest(&SHA256, json!([rule.id, rule.text, data]).to_string().as_bytes()).as_ref().to_vec();
        if let Some((_, known)) = self.verdicts.lock().get(&key).filter(|(time, _)| time.elapsed() < REMEMBERED_FOR) {
            return Judgement { cached: true, ..known.clone() };
        }
        if !self.breaker.lets_through() {
            return failed("the judge is down");
        }
        let instructions = include_str!("instructions.txt").replace("{rule}", rule.text.trim());
        let fields = json!({"rationale": {"type": "string", "maxLength": 200}, "violates": {"type": "boolean"}});
        let answer = self.complete(&[("system", &instructions), ("user", &data)], fields, self.timeout).await;
        // A content filter refuses single prompts, which says nothing of anybody else's.
        let is_refused = answer.as_ref().is_err_and(|it| it.downcast_ref().is_some_and(Answered::is_about_the_request));
        self.breaker.note(answer.is_ok() || is_refused);
        let Ok(answer) = answer.inspect_err(|error| tracing::warn!("the judge failed: {error:#}")) else {
            return failed(if is_refused { "the judge refused to read it" } else { "the judge did not answer" });
        };
        let Some(Verdict { violates, rationale }) = read(&answer) else {
            return failed("the judge's answer could not be read");
        };
        let judgement =
            Judgement { violates: Some(violates), rationale: rationale.chars().take(500).collect(), ..failed("") };
        let mut verdicts = self.verdicts.lock();
        if verdicts.len() >= REMEMBERED {
            verdicts.clear();
        }
        verdicts.insert(key, (Instant::now(), judgement.clone()));
        judgement
    }

    /// The model's text, which it is asked to make a JSON object with exactly these fields.
    pub async fn complete(
        &self,
        messages: &[(&str, &str)],
        fields: Value,
        timeout: Duration,
    ) -> anyhow::Result<String> {
        let is_strict = self.is_strict.load(Relaxed);
        let objects = |it: &Answered| it.is_about_the_request() && OPTIONAL.iter().any(|name| it.said.contains(name));
        match self.ask(messages, fields.clone(), timeout, is_strict).await {
            Err(error) if !is_strict && error.downcast_ref().is_some_and(objects) => {
                self.ask(messages, fields, timeout, true).await.inspect(|_| self.is_strict.store(true, Relaxed))
            }
            answer => answer,
        }
    }

    async fn ask(
        &self,
        messages: &[(&str, &str)],
        mut fields: Value,
        timeout: Duration,
        is_strict: bool,
    ) -> anyhow::Result<String> {
        let mut usual = Map::from_iter([("temperature".into(), json!(0)), ("max_tokens".into(), json!(1000))]);
        if is_strict {
            // Its reasoning counts too.
            usual = Map::from_iter([("max_completion_tokens".into(), json!(8000))]);
            let schemas = fields.as_object_mut().into_iter().flat_map(Map::values_mut).filter_map(Value::as_object_mut);
            schemas.for_each(|schema| drop(schema.remove("maxLength")));
        }
        let names: Vec<_> = fields.as_object().into_iter().flat_map(Map::keys).collect();
        let schema = json!({"type": "object", "properties": fields, "required": names, "additionalProperties": false});
        let mut body = Map::from_iter([
            ("model".into(), json!(self.model)),
            (
                "messages".into(),
                messages.iter().map(|(role, content)| json!({"role": role, "content": content})).collect(),
            ),
            (
                "response_format".into(),
                json!({"type": "json_schema", "json_schema": {"name": "answer", "strict": true, "schema": schema}}),
            ),
        ]);
        body.extend(self.parameters.clone().unwrap_or(usual));
        let mut request =
            outbound(Method::POST, &self.url, &format!("/chat/completions{}", self.query), wire::body(&body))?;
        request.headers_mut().insert("content-type", wire::CONTENT_TYPE);
        match self.key.as_ref().map(Secret::get) {
            // Azure's deployment URLs take only an Entra token as a bearer.
            Some(key) if self.query.contains("api-version=") && !key.starts_with("eyJ") => {
                secret_header(request.headers_mut(), "api-key", &key)?;
            }
            Some(key) => secret_header(request.headers_mut(), "authorization", &format!("Bearer {key}"))?,
            None => {}
        }
        let reply: Value = serde_json::from_slice(&self.upstream.fetch(request, timeout).await?).unwrap_or_default();
        Ok(reply.pointer("/choices/0/message/content").and_then(Value::as_str).unwrap_or_default().to_owned())
    }
}

/// The whole answer has to be the object, since a model that quotes the agent could be quoting a forged verdict.
pub fn read<T: DeserializeOwned>(answer: &str) -> Option<T> {
    let fenced = answer.trim().strip_prefix("```").and_then(|text| text.strip_suffix("```"));
    serde_json::from_str(fenced.map_or(answer, |text| text.trim_start_matches("json"))).ok()
}
