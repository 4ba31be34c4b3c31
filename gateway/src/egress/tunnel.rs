//! A tunnel, however it was asked for. It is passed on unread, unless its host is inspected or bound to a secret.

use std::sync::Arc;

use rustls::server::Acceptor;
use sandgate_adapters::{Link, Refusal};
use sandgate_policies::Host;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::gate::{Pass, Target};
use super::session::{Login, Session};
use super::{Io, OPENING_TIMEOUT, http};

const HANDSHAKE: u8 = 0x16;
const HELLO_LIMIT: usize = 64 << 10;
/// A fatal `access_denied`, which is the only refusal that a TLS client can read.
const ALERT: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 49];

pub struct Tunnel {
    login: Login,
    session: Session,
    target: Target,
    /// `None` when it is intercepted: each request in it is then decided and dialled by itself.
    far_end: Option<(Pass, TcpStream)>,
    /// A provider that routes a sandbox's traffic may know only the address that a name was resolved to.
    pub may_name_address: bool,
}

impl Tunnel {
    pub async fn open(login: Login, session: Session, host: &str, port: u16) -> Result<Self, Refusal> {
        let (egress, target) = (&login.egress, session.target(host, port).await?);
        let mut far_end = None;
        let is_listed = egress.inspected.iter().any(|host| host.matches(&target.host, target.port));
        if !is_listed && !egress.secrets.iter().any(|secret| secret.is_bound(&session, &target)) {
            let pass = session.pass(&target, None).await?;
            let stream = pass.dial(egress).await?;
            far_end = Some((pass, stream));
        }
        Ok(Self { login, session, target, far_end, may_name_address: false })
    }

    pub async fn run(mut self, near_end: Box<dyn Io>) {
        let Some((pass, mut stream)) = self.far_end.take() else { return self.intercept(near_end).await };
        let (permit, (mut from_host, mut to_host), (mut from_sandbox, to_sandbox)) =
            (&*pass.permit, stream.split(), tokio::io::split(near_end));
        let mut to_sandbox = to_sandbox;
        let outward = async {
            let first = self.check_first_bytes(&mut from_sandbox).await?;
            pump(&mut first.as_slice().chain(&mut from_sandbox), &mut to_host, |bytes| permit.moved(bytes, 0)).await
        };
        // Both run from the start, since in some protocols the server speaks first.
        let inward = pump(&mut from_host, &mut to_sandbox, |bytes| permit.moved(0, bytes));
        let ended = tokio::select! {
            both = async { tokio::try_join!(outward, inward) } => both.map(drop),
            refusal = permit.cut() => Err(refusal),
            () = self.session.sandbox_ended() => Err(Refusal::failed("its sandbox has ended")),
        };
        if let Err(refusal) = ended {
            permit.failed(&refusal);
            if refusal.message.contains("TLS") {
                let _ = timeout(OPENING_TIMEOUT, to_sandbox.write_all(&ALERT)).await;
            }
        }
    }

    /// Many hosts share an address, and the name in a TLS hello picks among them.
    async fn check_first_bytes(&self, sandbox: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>, Refusal> {
        let mut bytes = Vec::with_capacity(2048);
        sandbox.read_buf(&mut bytes).await.map_err(broken)?;
        if bytes.first() != Some(&HANDSHAKE) {
            return Ok(bytes);
        }
        let name = timeout(OPENING_TIMEOUT, server_name(sandbox, &mut bytes)).await.ok().flatten();
        let cause = match name.map(|name| name.map(|name| Host::parse(&name))) {
            Some(None) => return Ok(bytes),
            Some(Some(Ok(host))) if host == self.target.host => return Ok(bytes),
            Some(Some(Ok(host))) if self.may_name_address && matches!(self.target.host, Host::Address(_)) => {
                // A tunnel that is open by address cannot be read any more.
                if self.login.egress.inspected.iter().any(|listed| listed.matches(&host, self.target.port)) {
                    let cause =
                        format!("{host} is inspected, so a program has to reach it by this command's HTTPS_PROXY");
                    return Err(self.session.refuse(&self.target.to_string(), Refusal::forbidden(cause)).await);
                }
                return self.session.pass(&Target { host, port: self.target.port }, None).await.map(|_| bytes);
            }
            Some(Some(Ok(host))) => {
                format!("the TLS server name {host} differs from the tunnel's host, {}", self.target.host)
            }
            _ => "the TLS hello cannot be read".to_owned(),
        };
        Err(self.session.refuse(&self.target.to_string(), Refusal::forbidden(cause)).await)
    }

    async fn intercept(self, mut near_end: Box<dyn Io>) {
        let Ok(Ok(first)) = timeout(OPENING_TIMEOUT, self.check_first_bytes(&mut near_end)).await else {
            let _ = timeout(OPENING_TIMEOUT, near_end.write_all(&ALERT)).await;
            return;
        };
        let secure = first.first() == Some(&HANDSHAKE);
        let mut near_end: Box<dyn Io> = Box::new(crate::net::Prefixed::new(first, near_end));
        if secure {
            let config = self.login.egress.mint.as_ref().and_then(|mint| mint.config_for(&self.target.host).ok());
            let Some(acceptor) = config.map(|config: Arc<_>| tokio_rustls::TlsAcceptor::from(config)) else { return };
            let Ok(Ok(stream)) = timeout(OPENING_TIMEOUT, acceptor.accept(near_end)).await else {
                let cause = format!(
                    "the program does not trust the gateway's CA, which answers for {} to inspect its requests",
                    self.target.host
                );
                self.session.refuse(&self.target.to_string(), Refusal::forbidden(cause)).await;
                return;
            };
            near_end = Box::new(stream);
        }
        http::serve_inside(self.login, near_end, self.target, secure).await;
    }
}

/// Reads on into `bytes` until they hold a whole hello. The outer `None` is one that cannot be read.
async fn server_name(sandbox: &mut (impl AsyncRead + Unpin), bytes: &mut Vec<u8>) -> Option<Option<String>> {
    let (mut acceptor, mut fed) = (Box::new(Acceptor::default()), 0);
    loop {
        while let Some(mut rest) = bytes.get(fed..).filter(|rest| !rest.is_empty()) {
            fed += acceptor.read_tls(&mut rest).ok().filter(|taken| *taken > 0)?;
            if let Some(accepted) = acceptor.accept().ok()? {
                return Some(accepted.client_hello().server_name().map(str::to_owned));
            }
        }
        sandbox.read_buf(bytes).await.ok().filter(|read| *read > 0 && bytes.len() <= HELLO_LIMIT)?;
    }
}

/// Copies until the reader ends. The buffer grows only for a connection that fills it.
async fn pump(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    count: impl Fn(u64),
) -> Result<(), Refusal> {
    let mut buffer = Vec::with_capacity(8 << 10);
    while from.read_buf(&mut buffer).await.map_err(broken)? > 0 {
        to.write_all(&buffer).await.map_err(broken)?;
        to.flush().await.map_err(broken)?;
        count(buffer.len() as u64);
        let wanted = (buffer.len() * 2).min(256 << 10);
        buffer.clear();
        buffer.reserve(wanted);
    }
    let _ = to.shutdown().await;
    Ok(())
}

fn broken(_: std::io::Error) -> Refusal {
    Refusal::failed("the connection broke off")
}
