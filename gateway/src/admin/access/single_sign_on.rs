//! Signing a browser in by OpenID Connect's code flow.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use axum::Extension;
use axum::extract::{Query, State};
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use chrono::Utc;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use sandgate_adapters::wire::{empty, encode, full, outbound, secret_header};
use sandgate_identity::ClaimSet;
use serde::{Deserialize, Serialize};

use super::browser::{Cookie, random};
use super::session::Credential;
use super::{ACTIONS, Access, unknown};
use crate::admin::Problem;
use crate::config::{SignIn, is_secure};
use crate::net::Peer;
use crate::trust::{Discovery, Oidc};

/// It has to come back with the issuer's redirect.
const FLOW: Cookie = ("sandgate_flow", "Lax");
/// Why the last sign-in failed, for the sign-in page to show. In the address, anybody could write it.
pub const FAILURE: Cookie = ("sandgate_failure", "Strict");
const FLOW_SECONDS: u64 = 600;
const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_PLACE: usize = 1_500;

#[derive(Serialize, Deserialize)]
struct Flow {
    expires: i64,
    state: String,
    nonce: String,
    verifier: String,
    /// The console's page that was asked for.
    place: String,
}

#[derive(Deserialize)]
pub struct Wish {
    next: Option<String>,
}

#[derive(Deserialize)]
pub struct Answer {
    #[serde(default)]
    state: String,
    code: Option<String>,
    error: Option<String>,
    error_description: Option<String>,
}

#[derive(Deserialize)]
struct Tokens {
    id_token: String,
    access_token: Option<String>,
}

pub async fn login(State(access): State<Arc<Access>>, headers: HeaderMap, Query(wish): Query<Wish>) -> Response {
    // Only a fragment, so that it cannot lead to another site.
    let is_page = |next: &String| next.starts_with("#/") && next.bytes().all(|byte| byte.is_ascii_graphic());
    let place =
        format!("/{}", wish.next.filter(|next| is_page(next) && next.len() <= LONGEST_PLACE).unwrap_or_default());
    let expires = Utc::now().timestamp().saturating_add_unsigned(FLOW_SECONDS);
    let flow = Flow { expires, state: random(), nonce: random(), verifier: random(), place };
    match access.authorization_url(&flow).await {
        Ok(url) => ([access.set_sealed(FLOW, &flow, FLOW_SECONDS)], Redirect::to(url.as_str())).into_response(),
        Err(problem) => access.failed(problem, &headers, &flow.place),
    }
}

pub async fn callback(
    State(access): State<Arc<Access>>,
    Extension(peer): Extension<Arc<Peer>>,
    headers: HeaderMap,
    Query(answer): Query<Answer>,
) -> Response {
    let flow = access.sealed::<Flow>(FLOW, &headers);
    let flow = flow.filter(|flow| flow.state == answer.state && Utc::now().timestamp() < flow.expires);
    let place = flow.as_ref().map_or("/".into(), |flow| flow.place.clone());
    let redeemed = match flow {
        Some(flow) => access.redeem(flow, answer).await.inspect_err(|problem| {
            tracing::warn!(source = %peer.ip, "a sign-in failed: {:?}", problem.detail);
        }),
        None => Err(unknown("this sign-in did not start in this browser, or took too long")),
    };
    match access.let_in(redeemed, "OIDC", &peer).await {
        Ok((cookie, _)) => (AppendHeaders([cookie]), Redirect::to(&place)).into_response(),
        Err(problem) => access.failed(problem, &headers, &place),
    }
}

impl Access {
    pub(super) fn callback_url(&self) -> Result<String, Problem> {
        let url = self.gateway.config.admin.as_ref().and_then(|it| it.public_url.as_ref()?.join("/auth/callback").ok());
        url.map(Into::into).ok_or_else(not_set_up)
    }

    fn issuer(&self) -> Result<(&Oidc, &SignIn), Problem> {
        self.oidc.as_ref().zip(self.sign_in()).ok_or_else(not_set_up)
    }

    async fn authorization_url(&self, flow: &Flow) -> Result<url::Url, Problem> {
        let (oidc, settings) = self.issuer()?;
        let mut url = endpoint(&oidc.discover().await.map_err(issuer_failed)?.authorization_endpoint)?;
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &settings.client_id),
            ("redirect_uri", &self.callback_url()?),
            ("scope", settings.scopes.as_deref().unwrap_or("openid email profile")),
            ("state", &flow.state),
            ("nonce", &flow.nonce),
            ("code_challenge", &BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, flow.verifier.as_bytes()))),
            ("code_challenge_method", "S256"),
        ]);
        Ok(url)
    }

    /// Trades the issuer's code for what it says of the person.
    async fn redeem(&self, flow: Flow, answer: Answer) -> Result<Credential, Problem> {
        let (oidc, _) = self.issuer()?;
        let why = [answer.error, answer.error_description].into_iter().flatten().collect::<Vec<_>>().join(": ");
        let code = answer.code.ok_or_else(|| unknown(format!("the issuer refused: {why:.300}")))?;
        let discovery = oidc.discover().await.map_err(issuer_failed)?;
        let tokens = self.tokens_for(&discovery, code, flow.verifier).await?;
        let mut claims = self.id_claims(&tokens.id_token).await?;
        if claims.get("nonce").is_none_or(|nonce| *nonce != flow.nonce) {
            return Err(unknown("the ID token is for another sign-in"));
        }
        if let Some(token) = tokens.access_token.filter(|_| discovery.userinfo_endpoint.is_some()) {
            match user_info(oidc, &discovery, &token).await {
                Ok(mut more) if more.get("sub") == claims.get("sub") => {
                    more.extend(claims);
                    claims = more;
                }
                Ok(_) => return Err(unknown("UserInfo is about another person than the ID token")),
                // The ID token may say enough.
                Err(error) => tracing::warn!("cannot read UserInfo: {error:#}"),
            }
        }
        self.with_a_role(self.credential_in(&claims)?)
    }

    async fn tokens_for(&self, discovery: &Discovery, code: String, verifier: String) -> Result<Tokens, Problem> {
        let (oidc, settings) = self.issuer()?;
        let (url, mut headers) = (endpoint(&discovery.token_endpoint)?, HeaderMap::new());
        headers.insert("content-type", HeaderValue::from_static("application/x-www-form-urlencoded"));
        let mut form = vec![
            ("grant_type", "authorization_code".to_owned()),
            ("code", code),
            ("client_id", settings.client_id.clone()),
            ("redirect_uri", self.callback_url()?),
            ("code_verifier", verifier),
        ];
        if let Some(secret) = &settings.client_secret {
            let secret = secret.read(&self.gateway.config.dir).await.map_err(issuer_failed)?;
            let methods = discovery.token_endpoint_auth_methods_supported.as_deref().unwrap_or_default();
            let takes_only_basic = !methods.is_empty() && !methods.iter().any(|it| it == "client_secret_post");
            if settings.basic_auth.unwrap_or(takes_only_basic) {
                let pair = BASE64_STANDARD.encode(format!("{}:{}", encode(&settings.client_id), encode(&secret)));
                secret_header(&mut headers, "authorization", &format!("Basic {pair}")).map_err(Problem::unavailable)?;
            } else {
                form.push(("client_secret", secret));
            }
        }
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        let mut request = outbound(Method::POST, "", url.as_str(), full(form)).map_err(Problem::unavailable)?;
        request.headers_mut().extend(headers);
        let tokens = oidc.upstream.fetch(request, TIMEOUT).await.map_err(issuer_failed)?;
        serde_json::from_slice(&tokens).map_err(|_| unknown("the issuer gave no ID token: is `openid` in the scopes?"))
    }

    fn with_a_role(&self, credential: Credential) -> Result<Credential, Problem> {
        let role = self.holder_of(&credential).map(|person| self.roles.of(&person, self.gateway.policies.current()));
        match &credential {
            Credential::Oidc { person, .. }
                if !role.is_some_and(|it| ACTIONS.iter().any(|action| it.might(action))) =>
            {
                let groups = if person.groups.is_empty() { "none".into() } else { person.groups.join(", ") };
                let detail = format!(
                    "{} has no role here. An administrator can give one under admin.oidc.groups or admin.oidc.people. The \
                     groups that the issuer sent: {groups:.1000}",
                    person.name
                );
                Err(Problem::new(StatusCode::FORBIDDEN, detail))
            }
            _ => Ok(credential),
        }
    }

    /// A browser goes back to the sign-in page, which says why.
    fn failed(&self, problem: Problem, headers: &HeaderMap, place: &str) -> Response {
        if !headers.get("accept").is_some_and(|accept| accept.as_bytes().starts_with(b"text/html")) {
            return problem.into_response();
        }
        let detail = problem.detail.get(..problem.detail.floor_char_boundary(2_000));
        ([self.set_sealed(FAILURE, &detail, 60)], Redirect::to(place)).into_response()
    }
}

async fn user_info(oidc: &Oidc, discovery: &Discovery, token: &str) -> anyhow::Result<ClaimSet> {
    let url = endpoint(&discovery.userinfo_endpoint).map_err(|problem| anyhow::anyhow!(problem.detail))?;
    let mut request = outbound(Method::GET, "", url.as_str(), empty())?;
    secret_header(request.headers_mut(), "authorization", &format!("Bearer {token}"))?;
    Ok(serde_json::from_slice(&oidc.upstream.fetch(request, TIMEOUT).await?)?)
}

fn endpoint(url: &Option<String>) -> Result<url::Url, Problem> {
    let url = url.as_ref().and_then(|url| url.parse().ok()).filter(is_secure);
    url.ok_or_else(|| Problem::unavailable("the issuer names no https endpoint for signing in"))
}

fn not_set_up() -> Problem {
    Problem::new(StatusCode::NOT_FOUND, "signing in through a browser needs admin.oidc and admin.public_url")
}

fn issuer_failed(error: anyhow::Error) -> Problem {
    tracing::warn!("cannot sign a person in: {error:#}");
    Problem::unavailable("the issuer cannot be used; the gateway's log says why")
}
