//! The routes that begin and end sessions, and the cookies that they use.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use chrono::Utc;
use http::{HeaderMap, Method, StatusCode};
use sandgate_adapters::wire::bearer;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use uuid::Uuid;

use super::session::{Credential, Held, session_id};
use super::single_sign_on::{FAILURE, callback, login};
use super::{Access, unknown};
use crate::admin::{Administrator, Problem};
use crate::net::Peer;

/// A cookie's name and `SameSite`.
pub type Cookie = (&'static str, &'static str);
type SetCookie = (&'static str, String);

pub const SESSION: Cookie = ("sandgate_session", "Strict");

pub fn routes(access: Arc<Access>) -> Router {
    Router::new()
        .route("/auth/methods", get(methods))
        .route("/auth/session", get(show_session).post(start_session).delete(end_session))
        .route("/auth/terminals", post(let_terminal_in))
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

async fn methods(State(access): State<Arc<Access>>, headers: HeaderMap) -> Response {
    let (oidc, failure) = (access.oidc.is_some() && access.callback_url().is_ok(), access.sealed(FAILURE, &headers));
    let shown_once = failure.as_ref().map(|_: &String| access.set(FAILURE, "", 0));
    (AppendHeaders(shown_once), Json(json!({"oidc": oidc, "failure": failure}))).into_response()
}

/// Trades a bearer token for a cookie, which scripts cannot read.
async fn start_session(
    State(access): State<Arc<Access>>,
    Extension(peer): Extension<Arc<Peer>>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let token = bearer(&headers).ok_or_else(|| unknown("send a bearer token"))?;
    let (cookie, person) = access.let_in(access.credential(token.trim()).await, "token", &peer).await?;
    Ok((AppendHeaders([cookie]), Json(person)).into_response())
}

/// `sandgate login` asks this until the person has confirmed, so a refusal is no failed sign-in.
async fn show_session(State(access): State<Arc<Access>>, headers: HeaderMap) -> Result<Json<Administrator>, Problem> {
    let person = access.session(&bearer(&headers).unwrap_or_default()).await?;
    person.map(Json).ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, "there is no such session"))
}

async fn end_session(State(access): State<Arc<Access>>, headers: HeaderMap) -> Result<Response, Problem> {
    refuse_forgery(&Method::DELETE, &headers)?;
    if let Some(secret) = bearer(&headers).as_deref().or(cookie(SESSION, &headers)) {
        access.end_session(secret).await?;
    }
    Ok((StatusCode::NO_CONTENT, [access.set(SESSION, "", 0)]).into_response())
}

#[derive(Deserialize)]
struct Terminal {
    /// The hash of a secret that only the terminal has.
    session: String,
}

/// Gives `sandgate login` a session like the browser's own, which expires when that does.
async fn let_terminal_in(
    State(access): State<Arc<Access>>,
    Extension(peer): Extension<Arc<Peer>>,
    headers: HeaderMap,
    Json(terminal): Json<Terminal>,
) -> Result<StatusCode, Problem> {
    refuse_forgery(&Method::POST, &headers)?;
    let held = access.held(cookie(SESSION, &headers).unwrap_or_default()).await?;
    let found = held.and_then(|held| Some((access.holder_of(&held.credential)?, held)));
    let (person, held) = found.ok_or_else(|| unknown("sign in with a token or by single sign-on first"))?;
    if terminal.session.len() != session_id("").len() || BASE64.decode(&terminal.session).is_err() {
        return Err(Problem::invalid("this link is not whole: copy it from the terminal again"));
    }
    access.begin_session(terminal.session, &person.name, &held).await?;
    access.journal.session_began(&person, "a terminal's session, by the console", peer.ip);
    Ok(StatusCode::NO_CONTENT)
}

pub fn cookie((name, _): Cookie, headers: &HeaderMap) -> Option<&str> {
    let pairs = headers.get_all("cookie").iter().flat_map(http::HeaderValue::to_str).flat_map(|line| line.split(';'));
    Some(pairs.filter_map(|pair| pair.trim().split_once('=')).find(|(known, _)| *known == name)?.1)
}

impl Access {
    /// Begins a browser's session. Records the sign-in, whichever way it went.
    pub(super) async fn let_in(
        &self,
        proved: Result<Credential, Problem>,
        how: &str,
        peer: &Peer,
    ) -> Result<(SetCookie, Administrator), Problem> {
        let found = proved.and_then(|credential| Ok((self.person(&credential)?, credential)));
        let (person, credential) =
            found.inspect_err(|problem| self.journal.sign_in_failed(peer.ip, &problem.detail))?;
        let (cookie, held) = (random(), Held { credential, expires: Utc::now() + self.session_life });
        self.begin_session(session_id(&cookie), &person.name, &held).await?;
        self.journal.session_began(&person, &format!("a browser's session, by {how}"), peer.ip);
        Ok((self.set(SESSION, &cookie, self.session_life.as_secs()), person))
    }

    fn set(&self, (name, same_site): Cookie, value: &str, seconds: u64) -> SetCookie {
        let secure = self.gateway.config.tls.is_some() || self.callback_url().is_ok_and(|url| url.starts_with("https"));
        let secure = if secure { "; Secure" } else { "" };
        ("set-cookie", format!("{name}={value}; Path=/; Max-Age={seconds}; HttpOnly; SameSite={same_site}{secure}"))
    }

    pub(super) fn set_sealed(&self, cookie: Cookie, value: &impl Serialize, seconds: u64) -> SetCookie {
        let sealed = self.gateway.keys.seal(cookie.0, json!(value).to_string().into()).unwrap_or_default();
        self.set(cookie, &BASE64.encode(sealed), seconds)
    }

    pub(super) fn sealed<T: DeserializeOwned>(&self, which: Cookie, headers: &HeaderMap) -> Option<T> {
        let (plain, _) = self.gateway.keys.unseal(which.0, &BASE64.decode(cookie(which, headers)?).ok()?)?;
        serde_json::from_slice(&plain).ok()
    }
}

pub fn random() -> String {
    format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple())
}
