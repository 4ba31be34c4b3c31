//! A gateway with no sockets, and agents that call it as E2B's SDK does.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;
use sandgate::config::Config;
use sandgate::net::Peer;
use sandgate::pipeline::{self, Addresses, Gateway};
use sandgate::state::Claims;
use sandgate_adapters::wire::full;
use sandgate_audit::{Call, DecisionRecord, Filter, query};
use sandgate_identity::{Ca, TokenRequest};
use sandgate_registry::Profile;
use sandgate_store::Store;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::provider::{Provider, frame};

pub const PROVIDER_KEY: &str = "the-providers-own-key";
const CONFIG: &str = r#"
identity.ca = { trust_domain = "corp.test", dir = "ca" }
policies.dir = "policies"
providers.external = {}
providers.e2b = { api_url = "https://api.test", sandbox_url = "https://sandbox.test", api_key = { file = "key" } }
providers.daytona = { api_url = "https://daytona.test", api_key = { file = "key" } }
"#;

pub struct Rig {
    pub gateway: Arc<Gateway>,
    pub provider: Arc<Provider>,
    dir: TempDir,
}

#[derive(Clone)]
pub struct Agent {
    pub id: String,
    pub token: String,
    gateway: Arc<Gateway>,
}

pub struct Sandbox {
    pub id: String,
    token: String,
    agent: Agent,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub text: String,
}

impl Rig {
    /// `settings` are dotted keys on top of the usual config, and `rules` come on top of the default packs.
    pub async fn new(settings: &str, rules: &str) -> Self {
        Self::with_files(settings, &[("policies/own.cedar", rules)]).await
    }

    pub async fn with_files(settings: &str, more: &[(&str, &str)]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let config = format!("{CONFIG}{settings}");
        let files = [
            ("sandgate.toml", config.as_str()),
            ("key", PROVIDER_KEY),
            ("policies/packs.toml", "packs = [\"default\"]"),
        ];
        for (name, text) in files.iter().chain(more) {
            write(&dir, name, text);
        }
        Self::open(dir).await
    }

    pub fn write(&self, name: &str, text: &str) {
        write(&self.dir, name, text);
    }

    /// Over a directory that has a `sandgate.toml`.
    pub async fn open(dir: TempDir) -> Self {
        let provider = Arc::<Provider>::default();
        Self { gateway: open(&dir, &provider).await, provider, dir }
    }

    /// Another gateway on the same store and provider.
    pub async fn replica(&self) -> Arc<Gateway> {
        open(&self.dir, &self.provider).await
    }

    pub async fn agent(&self, name: &str) -> Agent {
        self.member(name, &[]).await
    }

    pub async fn member(&self, name: &str, groups: &[&str]) -> Agent {
        let agent = self.stranger(name);
        let profile = Profile { groups: groups.iter().map(ToString::to_string).collect(), ..Profile::default() };
        self.gateway.records.registry.save_agent(&agent.id, &profile, None).await.unwrap();
        agent
    }

    /// An agent with a valid token that nobody has registered.
    pub fn stranger(&self, name: &str) -> Agent {
        let id = format!("spiffe://corp.test/{name}");
        let audience = &self.gateway.config.identity.audience;
        let request = TokenRequest { id: &id, audience, ttl: Duration::from_secs(600), person: None, bound_to: None };
        let token = Ca::open(&self.dir.path().join("ca"), "corp.test").unwrap().token(&request).unwrap();
        Agent { id, token, gateway: self.gateway.clone() }
    }

    /// Every call on record, oldest first. Loading the policies is not one.
    pub async fn calls(&self) -> Vec<Call> {
        self.gateway.records.audit.flush().await.unwrap();
        let mut calls = query(&self.gateway.records.store, &Filter::default(), 1_000).await.unwrap();
        calls.retain(|call| call.record.action != "loadPolicies");
        calls.reverse();
        calls
    }

    /// The records of one action, oldest first.
    pub async fn records(&self, action: &str) -> Vec<DecisionRecord> {
        self.gateway.records.audit.flush().await.unwrap();
        let filter = Filter { action: Some(action.into()), oldest_first: true, ..Filter::default() };
        query(&self.gateway.records.store, &filter, 1_000).await.unwrap().into_iter().map(|call| call.record).collect()
    }

    pub async fn last_call(&self) -> Call {
        self.calls().await.pop().unwrap()
    }
}

fn write(dir: &TempDir, name: &str, text: &str) {
    let path = dir.path().join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}

async fn open(dir: &TempDir, provider: &Arc<Provider>) -> Arc<Gateway> {
    let config = Config::load(&dir.path().join("sandgate.toml")).unwrap();
    let addresses = Addresses { gateway: config.listen, egress: config.egress.as_ref().map(|egress| egress.listen) };
    Gateway::open_over(config, addresses, Some(provider.clone())).await.unwrap()
}

impl Agent {
    pub async fn create(&self) -> Sandbox {
        let reply = self.try_create().await.json();
        let text = |name: &str| reply[name].as_str().unwrap().to_owned();
        Sandbox { id: text("sandboxID"), token: text("envdAccessToken"), agent: self.clone() }
    }

    /// A sandbox that exists already, with a token like the one that its create gave.
    pub fn connect(&self, id: &str) -> Sandbox {
        let claims = Claims {
            agent: self.id.clone(),
            purpose: "e2b:envdAccessToken".into(),
            account: "e2b".into(),
            sandbox: Some(id.to_owned()),
            ..Claims::default()
        };
        let token = self.gateway.keys.sign(claims, Duration::from_secs(600)).unwrap();
        Sandbox { id: id.to_owned(), token, agent: self.clone() }
    }

    pub async fn try_create(&self) -> Reply {
        self.call("POST", "/v2/sandboxes", json!({"templateID": "base"})).await
    }

    pub async fn call(&self, method: &str, path: &str, body: Value) -> Reply {
        let request = http::Request::builder().method(method).uri(path).header("content-type", "application/json");
        let request = match path.starts_with("/v1/") || path.starts_with("/daytona/") {
            true => request.header("authorization", format!("Bearer {}", self.token)),
            false => request.header("x-api-key", &self.token),
        };
        self.send(request, if body.is_null() { Vec::new() } else { body.to_string().into() }).await
    }

    async fn send(&self, request: http::request::Builder, body: Vec<u8>) -> Reply {
        let peer = Peer::at(Ipv4Addr::LOCALHOST.into());
        let request = request.body(full(body)).unwrap();
        let response = pipeline::handle(&self.gateway, request, &peer, self.gateway.site.clone()).await;
        let status = response.status().as_u16();
        let body = response.into_body().collect().await.unwrap().to_bytes();
        Reply { status, text: String::from_utf8_lossy(&body).into_owned() }
    }
}

impl Sandbox {
    pub async fn exec(&self, line: &str) -> Reply {
        self.start(json!({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", line]}, "stdin": false})).await
    }

    /// Its pid is 7.
    pub async fn open_terminal(&self) -> Reply {
        self.start(json!({"process": {"cmd": "/bin/bash", "args": ["-i"]}, "pty": {"size": {"cols": 80}}})).await
    }

    pub async fn type_in(&self, keys: &str) -> Reply {
        let input = json!({"process": {"pid": 7}, "input": {"pty": BASE64_STANDARD.encode(keys)}});
        self.envd("SendInput", "application/json", input.to_string().into()).await
    }

    async fn start(&self, start: Value) -> Reply {
        self.envd("Start", "application/connect+json", frame(0, &start)).await
    }

    async fn envd(&self, method: &str, content_type: &str, body: Vec<u8>) -> Reply {
        let request = http::Request::post(format!("/process.Process/{method}")).header("content-type", content_type);
        self.agent.send(request.header("e2b-sandbox-id", &self.id).header("x-access-token", &self.token), body).await
    }
}

impl Reply {
    pub fn json(&self) -> Value {
        assert!(self.status < 300, "{self:?}");
        serde_json::from_str(&self.text).unwrap()
    }

    /// Whether the scripted provider ran it.
    pub fn ran(&self) -> bool {
        self.text.contains("exitCode")
    }
}

pub async fn sql(gateway: &Gateway, statement: &str) {
    let Store::Sqlite(pool) = &gateway.records.store else { panic!("the rig's store is SQLite") };
    sqlx::raw_sql(sqlx::AssertSqlSafe(statement)).execute(pool).await.unwrap();
}

/// Waits for what happens beside a call. The limit only keeps a broken test from hanging.
pub async fn eventually(what: &str, has_happened: impl AsyncFn() -> bool) {
    let waiting = async {
        while !has_happened().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), waiting).await.unwrap_or_else(|_| panic!("never happened: {what}"));
}
