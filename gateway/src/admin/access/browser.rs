//! Signing a browser in, with a token or by OIDC's code flow, and out again.

use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use axum::extract::{Query, State};
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use chrono::Utc;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use sandgate_adapters::wire::{full, outbound};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Access, unknown};
use crate::admin::{Administrator, Problem};
use crate::config::is_secure;
use crate::net::Peer;

/// A cookie's name and `SameSite`.
type Cookie = (&'static str, &'static str);

pub const SESSION: Cookie = ("sandgate_session", "Strict");
/// It has to come back with the issuer's redirect.
const FLOW: Cookie = ("sandgate_flow", "Lax");
const FLOW_SECONDS: u64 = 600;

pub fn routes(access: Arc<Access>) -> Router {
    Router::new()
        .route("/auth/methods", get(methods))
        .route("/auth/session", post(start_session).delete(end_session))
        .route("/auth/login", get(login))
        .route("/auth/callback", get(callback))
        .with_state(access)
}

/// Another site's page cannot make a browser send a header of our choosing.
pub fn refuse_forgery(method: &Method, headers: &HeaderMap) -> Result<(), Problem> {
    let from_browser = ["cookie", "origin", "sec-fetch-site"].iter().any(|name| headers.contains_key(*name));
    if from_browser && !method.is_safe() && !headers.contains_key("x-sandgate-console") {
        return Err(Problem::new(StatusCode::FORBIDDEN, "a change from a browser needs the X-Sandgate-Console header"));
    }
    Ok(())
}

async fn methods(State(access): State<Arc<Access>>) -> Json<Value> {
    Json(json!({"oidc": access.oidc.is_some() && access.callback_url().is_ok()}))
}

/// Trades a bearer token for a cookie, which scripts cannot read.
async fn start_session(
    State(access): State<Arc<Access>>,
    Extension(peer): Extension<Arc<Peer>>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let token = headers.get("authorization").and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let token = token.ok_or_else(|| unknown("send a bearer token"))?.trim();
    let person = access.by_token(token).await.map(|person| (person, token.to_owned()));
    let (cookie, person) = access.let_in(person, "token", &peer).await?;
    Ok((AppendHeaders([cookie]), Json(person)).into_response())
}

async fn end_session(State(access): State<Arc<Access>>, headers: HeaderMap) -> Result<Response, Problem> {
    refuse_forgery(&Method::DELETE, &headers)?;
    if let Some(cookie) = cookie(SESSION, &headers) {
        access.end_session(cookie).await?;
    }
    Ok((StatusCode::NO_CONTENT, [access.set(SESSION, "", 0)]).into_response())
}

#[derive(Serialize, Deserialize)]
struct Flow {
    expires: i64,
    state: String,
    nonce: String,
    verifier: String,
}

async fn login(State(access): State<Arc<Access>>) -> Result<Response, Problem> {
    let (oidc, settings) = access.oidc.as_ref().zip(access.sign_in()).ok_or_else(not_set_up)?;
    let expires = Utc::now().timestamp().saturating_add_unsigned(FLOW_SECONDS);
    let flow = Flow { expires, state: random(), nonce: random(), verifier: random() };
    let mut url = endpoint(oidc.discover().await.map_err(issuer_failed)?.authorization_endpoint)?;
    url.query_pairs_mut().extend_pairs([
        ("response_type", "code"),
        ("client_id", &settings.client_id),
        ("redirect_uri", &access.callback_url()?),
        ("scope", settings.scopes.as_deref().unwrap_or("openid email profile")),
        ("state", &flow.state),
        ("nonce", &flow.nonce),
        ("code_challenge", &BASE64.encode(digest(&SHA256, flow.verifier.as_bytes()))),
        ("code_challenge_method", "S256"),
    ]);
    let sealed = access.gateway.keys.seal(FLOW.0, json!(flow).to_string().into()).unwrap_or_default();
    Ok((AppendHeaders([access.set(FLOW, &BASE64.encode(sealed), FLOW_SECONDS)]), Redirect::to(url.as_str()))
        .into_response())
}

#[derive(Deserialize)]
struct Answer {
    state: String,
    code: Option<String>,
    error: Option<String>,
}

async fn callback(
    State(access): State<Arc<Access>>,
    Extension(peer): Extension<Arc<Peer>>,
    headers: HeaderMap,
    Query(answer): Query<Answer>,
) -> Result<Response, Problem> {
    let (cookie, _) = access.let_in(redeem(&access, &headers, answer).await, "OIDC", &peer).await?;
    Ok((AppendHeaders([cookie]), Redirect::to("/")).into_response())
}

/// Trades the issuer's code for the person and their ID token.
async fn redeem(access: &Access, headers: &HeaderMap, answer: Answer) -> Result<(Administrator, String), Problem> {
    let (oidc, settings) = access.oidc.as_ref().zip(access.sign_in()).ok_or_else(not_set_up)?;
    let flow = access.flow(headers).filter(|flow| flow.state == answer.state);
    let flow = flow.ok_or_else(|| unknown("this sign-in did not start in this browser, or took too long"))?;
    let code =
        answer.code.ok_or_else(|| unknown(format!("the issuer refused: {:.100}", answer.error.unwrap_or_default())))?;
    let mut form = vec![
        ("grant_type", "authorization_code".to_owned()),
        ("code", code),
        ("client_id", settings.client_id.clone()),
        ("redirect_uri", access.callback_url()?),
        ("code_verifier", flow.verifier),
    ];
    if let Some(secret) = &settings.client_secret {
        form.push(("client_secret", secret.read(&access.gateway.config.dir).await.map_err(issuer_failed)?));
    }
    let url = endpoint(oidc.discover().await.map_err(issuer_failed)?.token_endpoint)?;
    let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
    let mut request = outbound(Method::POST, "", url.as_str(), full(form)).map_err(Problem::unavailable)?;
    request.headers_mut().insert("content-type", HeaderValue::from_static("application/x-www-form-urlencoded"));
    let tokens = oidc.upstream.fetch(request, std::time::Duration::from_secs(10)).await.map_err(issuer_failed)?;
    let tokens: Value = serde_json::from_slice(&tokens).unwrap_or_default();
    let token = tokens.get("id_token").and_then(Value::as_str).unwrap_or_default();
    let person = access.by_id_token(token).await?;
    if person.nonce != Some(flow.nonce) {
        return Err(unknown("the ID token is for another sign-in"));
    }
    Ok((Administrator { name: person.name, groups: person.groups }, token.to_owned()))
}

pub fn cookie((name, _): Cookie, headers: &HeaderMap) -> Option<&str> {
    let pairs = headers.get_all("cookie").iter().flat_map(HeaderValue::to_str).flat_map(|line| line.split(';'));
    Some(pairs.filter_map(|pair| pair.trim().split_once('=')).find(|(known, _)| *known == name)?.1)
}

impl Access {
    /// Begins a session for a person and the token that proved them. Records the sign-in, whichever way it went.
    async fn let_in(
        &self,
        proved: Result<(Administrator, String), Problem>,
        how: &str,
        peer: &Peer,
    ) -> Result<((&'static str, String), Administrator), Problem> {
        let (person, token) = proved.inspect_err(|problem| self.journal.sign_in_failed(peer.ip, &problem.detail))?;
        let cookie = random();
        self.begin_session(&cookie, &person.name, &self.credential(&token, &person)).await?;
        self.journal.session_began(&person, how, peer.ip);
        Ok((self.set(SESSION, &cookie, self.session_life.as_secs()), person))
    }

    fn set(&self, (name, same_site): Cookie, value: &str, seconds: u64) -> (&'static str, String) {
        let secure = self.gateway.config.tls.is_some() || self.callback_url().is_ok_and(|url| url.starts_with("https"));
        let secure = if secure { "; Secure" } else { "" };
        ("set-cookie", format!("{name}={value}; Path=/; Max-Age={seconds}; HttpOnly; SameSite={same_site}{secure}"))
    }

    fn flow(&self, headers: &HeaderMap) -> Option<Flow> {
        let (plain, _) = self.gateway.keys.unseal(FLOW.0, &BASE64.decode(cookie(FLOW, headers)?).ok()?)?;
        serde_json::from_slice(&plain).ok().filter(|flow: &Flow| Utc::now().timestamp() < flow.expires)
    }

    fn callback_url(&self) -> Result<String, Problem> {
        let url =
            self.gateway.config.admin.as_ref().and_then(|admin| admin.public_url.as_ref()?.join("/auth/callback").ok());
        url.map(Into::into).ok_or_else(not_set_up)
    }
}

fn random() -> String {
    format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple())
}

fn endpoint(url: Option<String>) -> Result<url::Url, Problem> {
    url.and_then(|url| url.parse().ok())
        .filter(is_secure)
        .ok_or_else(|| Problem::unavailable("the issuer names no https endpoint for signing in"))
}

fn not_set_up() -> Problem {
    Problem::new(StatusCode::NOT_FOUND, "signing in through a browser needs admin.oidc and admin.public_url")
}

fn issuer_failed(error: anyhow::Error) -> Problem {
    tracing::warn!("cannot sign a person in: {error:#}");
    Problem::unavailable("the issuer cannot be used; the gateway's log says why")
}
