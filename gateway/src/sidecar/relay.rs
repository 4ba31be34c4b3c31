//! Passes requests to a gateway unread, in whichever protocol they come.

use std::net::SocketAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use http::{HeaderValue, StatusCode, Version};
use hyper_util::rt::TokioIo;
use sandgate_adapters::wire::{Request, Response, end_to_end, outbound, raw_upgrade};
use sandgate_adapters::{Refusal, Site};
use tokio_util::sync::CancellationToken;

use super::{SITE, loopback_site, refuse_web_page};
use crate::net::text;
use crate::upstream::{Interrupts, Transport, Upstream};

pub struct Relay {
    pub site: Site,
    gateway: String,
    address: SocketAddr,
    upstream: Arc<ArcSwap<Upstream>>,
    halt: CancellationToken,
    /// Text that the agent holds, and the token that it stands for.
    token: Option<(String, Arc<ArcSwap<String>>)>,
}

impl Relay {
    pub fn new(
        gateway: &str,
        address: SocketAddr,
        upstream: Arc<ArcSwap<Upstream>>,
        halt: CancellationToken,
        token: Option<(String, Arc<ArcSwap<String>>)>,
    ) -> Self {
        Self { site: loopback_site(address), gateway: gateway.to_owned(), address, upstream, halt, token }
    }

    pub async fn handle(self: Arc<Self>, request: Request) -> Response {
        if let Some(refusal) = refuse_web_page(&request) {
            return refusal;
        }
        crate::net::welcome();
        let (head, body) = request.into_parts();
        let render = sandgate_adapters::built_in()
            .iter()
            .find_map(|adapter| adapter.recognise(&head, &self.site))
            .map(|found| found.render);
        self.forward(Request::from_parts(head, body)).await.unwrap_or_else(|refusal| {
            let refusal = Refusal { message: refusal.message.replace("the provider", "the gateway"), ..refusal };
            render.map_or_else(|| text(refusal.status(), &refusal.for_agent()), |render| render(&refusal))
        })
    }

    async fn forward(&self, mut request: Request) -> Result<Response, Refusal> {
        let agent_side = request.extensions_mut().remove::<hyper::upgrade::OnUpgrade>();
        let (head, body) = request.into_parts();
        let path = self.with_token(head.uri.path_and_query().map_or("/", |path| path.as_str()));
        let mut request = outbound(head.method, &self.gateway, &path, body)?;
        let has = |name, start: &[u8]| {
            head.headers.get(name).is_some_and(|value| value.as_bytes().to_ascii_lowercase().starts_with(start))
        };
        let (grpc, websocket) = (has("content-type", b"application/grpc"), has("upgrade", b"websocket"));
        // A host that names a sandbox's port has to get there.
        let host = head
            .headers
            .get("host")
            .and_then(|host| host.to_str().ok())
            .or(head.uri.authority().map(|host| host.as_str()));
        let host = host
            .filter(|host| self.site.sandbox_label(host).is_some())
            .and_then(|host| HeaderValue::from_str(host).ok());

        // Docker's streams. The gateway opens one only on a route that it reads.
        let raw = has("upgrade", b"tcp");
        let mut headers = head.headers;
        end_to_end(&mut headers, websocket, &[]);
        headers.extend(raw.then(raw_upgrade).unwrap_or_default());
        for value in headers.values_mut() {
            if let Ok(text) = value.to_str() {
                *value = self
                    .with_token(text)
                    .try_into()
                    .map_err(|_| Refusal::failed("the token is not valid in a header"))?;
            }
        }
        headers.insert(SITE, self.address.to_string().try_into().map_err(Refusal::failed)?);
        headers.extend(host.map(|host| (http::header::HOST, host)));
        headers.extend(grpc.then_some((http::header::TE, HeaderValue::from_static("trailers"))));
        *request.headers_mut() = headers;
        *request.version_mut() = if grpc { Version::HTTP_2 } else { Version::HTTP_11 };

        let interrupts = Interrupts { suspended: CancellationToken::new(), halt: self.halt.clone() };
        let mut reply = self.upstream.load_full().exchange(request, interrupts, Arc::default()).await?;
        let switching = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
        end_to_end(reply.headers_mut(), switching, &[]);
        reply.headers_mut().extend((raw && switching).then(raw_upgrade).unwrap_or_default());
        if let Some(agent_side) = agent_side.filter(|_| switching) {
            let gateway_side = hyper::upgrade::on(&mut reply);
            tokio::spawn(async move {
                let (agent, gateway) = tokio::try_join!(agent_side, gateway_side).ok()?;
                tokio::io::copy_bidirectional(&mut TokioIo::new(agent), &mut TokioIo::new(gateway)).await.ok()
            });
        }
        Ok(reply)
    }

    fn with_token(&self, text: &str) -> String {
        self.token.as_ref().map_or_else(|| text.to_owned(), |(held, token)| text.replace(held, &token.load()))
    }
}
