//! SOCKS5 with a user and password, which is how E2B routes a whole sandbox's traffic.

use std::net::IpAddr;
use std::sync::Arc;

use sandgate_adapters::Kind;
use socks5_proto::handshake::{self, Method, password};
use socks5_proto::{Address, Command, Reply, Request, Response};

use super::session::{Login, Session};
use super::tunnel::Tunnel;
use super::{Egress, OPENING_TIMEOUT};
use crate::pipeline::Presented;
use crate::upstream::Io;

pub const VERSION: u8 = socks5_proto::SOCKS_VERSION;

/// Gives the connection back if it is to the egress port itself: an exec's own use of that arrives inside its provider's.
pub async fn serve(egress: Arc<Egress>, mut stream: Box<dyn Io>, source: IpAddr) -> Option<Box<dyn Io>> {
    let greeted = tokio::time::timeout(OPENING_TIMEOUT, greet(egress.clone(), &mut stream, source)).await;
    let (login, session, Request { command, address }) = greeted.ok()??;
    let answer =
        async |stream: &mut Box<dyn Io>, reply| Response::new(reply, Address::unspecified()).write_to(stream).await;
    let (host, port) = match address {
        _ if command != Command::Connect => {
            return answer(&mut stream, Reply::CommandNotSupported).await.ok().and(None);
        }
        Address::SocketAddress(address) => (address.ip().to_string(), address.port()),
        Address::DomainAddress(name, port) => (String::from_utf8_lossy(&name).into_owned(), port),
    };
    if egress.gateway.proxy_credentials.as_ref().is_some_and(|credentials| credentials.is_own(&host, port)) {
        return answer(&mut stream, Reply::Succeeded).await.ok().map(|()| stream);
    }
    match Tunnel::open(login, session, &host, port).await {
        Ok(mut tunnel) if answer(&mut stream, Reply::Succeeded).await.is_ok() => {
            tunnel.may_name_address = true;
            tunnel.run(stream).await;
        }
        Ok(_) => {}
        Err(refusal) if refusal.kind == Kind::Unavailable => drop(answer(&mut stream, Reply::HostUnreachable).await),
        Err(_) => drop(answer(&mut stream, Reply::ConnectionNotAllowed).await),
    }
    None
}

async fn greet(egress: Arc<Egress>, stream: &mut Box<dyn Io>, source: IpAddr) -> Option<(Login, Session, Request)> {
    let offered = handshake::Request::read_from(stream).await.ok()?.methods.contains(&Method::PASSWORD);
    handshake::Response::new(if offered { Method::PASSWORD } else { Method::UNACCEPTABLE })
        .write_to(stream)
        .await
        .ok()
        .filter(|()| offered)?;
    let password::Request { username, password } = password::Request::read_from(stream).await.ok()?;
    let presented = Presented::Password {
        username: String::from_utf8(username).ok()?,
        password: String::from_utf8(password).ok()?,
    };
    let login = Login { egress, source, presented };
    let session = login.session().await;
    password::Response::new(session.is_ok()).write_to(stream).await.ok()?;
    Some((login, session.ok()?, Request::read_from(stream).await.ok()?))
}
