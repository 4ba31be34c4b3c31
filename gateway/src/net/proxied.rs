//! Who is behind a listed proxy. Nothing here is read from any other peer.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::HeaderMap;
use ppp::{HeaderResult, v1, v2};
use sandgate_identity::parse_id;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::Peer;
use crate::config::Proxies;

const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_V1: usize = 107;

/// A client certificate that a mesh has checked.
#[derive(Clone)]
pub struct MeshIdentity {
    pub id: String,
    pub thumbprint: Option<String>,
}

impl Proxies {
    /// Where a connection came from. `None` if it is from a listed proxy and lacks its PROXY header.
    pub async fn source_of(&self, stream: &mut (impl AsyncRead + Unpin), socket: SocketAddr) -> Option<IpAddr> {
        let direct = socket.ip().to_canonical();
        if !self.proxy_protocol.contains(direct) {
            return Some(direct);
        }
        let source = tokio::time::timeout(HEADER_TIMEOUT, read_source(stream)).await.ok()?;
        let source = source.inspect_err(|error| tracing::debug!(proxy = %direct, "no PROXY header: {error}")).ok()?;
        Some(source.map_or(direct, |address| address.to_canonical()))
    }

    /// The caller of one request. A proxy's own certificate says nothing of who that is.
    pub fn caller(&self, peer: Arc<Peer>, headers: &mut HeaderMap) -> Result<Arc<Peer>, &'static str> {
        let (forwards, is_mesh) = (self.forwarded_for.contains(peer.ip), self.mesh.contains(peer.ip));
        if !forwards && !is_mesh {
            return Ok(peer);
        }
        let mut take = |name| {
            let lines: Vec<_> = headers.get_all(name).iter().map(|line| line.as_bytes()).collect();
            let joined = lines.join(b",".as_slice());
            headers.remove(name);
            joined
        };
        let (addresses, certificates) = (take("x-forwarded-for"), take("x-forwarded-client-cert"));
        Ok(Arc::new(Peer {
            ip: if forwards { self.first_stranger(peer.ip, &addresses)? } else { peer.ip },
            certificates: Vec::new(),
            mesh: if is_mesh && !certificates.is_empty() { self.mesh_identity(&certificates)? } else { None },
        }))
    }

    /// From the right, since a client can write whatever it likes to the left of its own address.
    fn first_stranger(&self, mut nearest: IpAddr, header: &[u8]) -> Result<IpAddr, &'static str> {
        for entry in String::from_utf8_lossy(header).rsplit(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            if !self.forwarded_for.contains(nearest) {
                break;
            }
            let address = entry.parse().or_else(|_| entry.parse::<SocketAddr>().map(|socket| socket.ip()));
            nearest = address.map_err(|_| "X-Forwarded-For holds something that is not an address")?.to_canonical();
        }
        Ok(nearest)
    }

    fn mesh_identity(&self, header: &[u8]) -> Result<Option<MeshIdentity>, &'static str> {
        let elements = xfcc_parser::element_list(header).map_err(|_| "X-Forwarded-Client-Cert cannot be read")?;
        let is_hop = |element: &xfcc_parser::Element| matches!(element.uri.as_slice(), [id] if self.mesh_hops.iter().any(|hop| hop == id));
        let Some(element) = elements.into_iter().rev().find(|element| !is_hop(element)) else { return Ok(None) };
        let named = match element.uri.as_slice() {
            [id] => parse_id(id).ok().filter(|(_, domain)| self.mesh_domains.contains(domain)),
            _ => None,
        };
        let (id, _) = named.ok_or("X-Forwarded-Client-Cert does not name one SPIFFE ID in proxies.mesh_domains")?;
        let hash = element.hash.and_then(|hash| hex::decode(hash.as_bytes()).ok());
        Ok(Some(MeshIdentity { id, thumbprint: hash.map(|hash| BASE64_URL_SAFE_NO_PAD.encode(hash)) }))
    }
}

/// Reads the header and not a byte more. A proxy's own health check names no source.
async fn read_source(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<IpAddr>> {
    let mut header = vec![0; v2::PROTOCOL_PREFIX.len()];
    stream.read_exact(&mut header).await?;
    if header == v2::PROTOCOL_PREFIX {
        let (kind, length) = (stream.read_u16().await?, stream.read_u16().await?);
        header.extend([kind, length].map(u16::to_be_bytes).concat());
        stream.take(length.into()).read_to_end(&mut header).await?;
    }
    while header.starts_with(b"PROXY ") && !header.ends_with(b"\n") && header.len() < LONGEST_V1 {
        header.push(stream.read_u8().await?);
    }
    match HeaderResult::parse(&header) {
        HeaderResult::V1(Ok(header)) => Ok(match header.addresses {
            v1::Addresses::Tcp4(pair) => Some(pair.source_address.into()),
            v1::Addresses::Tcp6(pair) => Some(pair.source_address.into()),
            v1::Addresses::Unknown => None,
        }),
        HeaderResult::V2(Ok(header)) => Ok(match (header.command, header.addresses) {
            (v2::Command::Proxy, v2::Addresses::IPv4(pair)) => Some(pair.source_address.into()),
            (v2::Command::Proxy, v2::Addresses::IPv6(pair)) => Some(pair.source_address.into()),
            _ => None,
        }),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxies() -> Proxies {
        let settings = r#"proxy_protocol = ["10.0.0.1"]
            forwarded_for = ["10.0.0.0/8"]
            mesh = ["127.0.0.6"]
            mesh_domains = ["cluster.test"]
            mesh_hops = ["spiffe://cluster.test/ingress"]"#;
        toml::from_str(settings).unwrap()
    }

    fn caller(from: &str, name: &'static str, lines: &[&str]) -> Result<Arc<Peer>, &'static str> {
        let mut headers = lines.iter().map(|line| (name.parse().unwrap(), line.parse().unwrap())).collect();
        proxies().caller(Arc::new(Peer::at(from.parse().unwrap())), &mut headers)
    }

    #[test]
    fn the_source_is_the_nearest_address_that_is_no_listed_proxy() {
        let source = |from, lines: &[&str]| caller(from, "x-forwarded-for", lines).map(|peer| peer.ip.to_string());
        assert_eq!(source("10.0.0.1", &["forged, 10.1.1.1, 192.0.2.7:4711", "10.0.0.2"]).unwrap(), "192.0.2.7");
        assert_eq!(source("10.0.0.1", &["[2001:db8::1]:80"]).unwrap(), "2001:db8::1");
        assert_eq!(source("10.0.0.1", &[]).unwrap(), "10.0.0.1");
        assert_eq!(source("192.0.2.9", &["10.0.0.5"]).unwrap(), "192.0.2.9");
        assert_eq!(source("127.0.0.6", &["10.0.0.5"]).unwrap(), "127.0.0.6");
        assert!(source("10.0.0.1", &["unknown"]).is_err());
    }

    #[test]
    fn only_the_mesh_names_an_agent_and_only_in_its_last_element() {
        let named = |from, line: &str| {
            caller(from, "x-forwarded-client-cert", &[line]).map(|peer| peer.mesh.clone().map(|it| it.id))
        };
        let element = |name| format!(r#"By=spiffe://cluster.test/gw;Hash=00;Subject="CN=a,URI=x";URI=spiffe://{name}"#);
        let [forged, agent, ingress] = ["admin", "agent", "ingress"].map(|it| element(format!("cluster.test/{it}")));
        let expected = Ok(Some("spiffe://cluster.test/agent".to_owned()));
        assert_eq!(named("127.0.0.6", &format!("{forged},{agent}")), expected);
        assert_eq!(named("127.0.0.6", &format!("{forged},{agent},{ingress}")), expected);
        assert_eq!(named("127.0.0.6", &ingress), Ok(None));
        for stranger in ["10.0.0.1", "127.0.0.1"] {
            assert_eq!(named(stranger, &agent), Ok(None));
        }
        for wrong in [element("other.test/a".into()), format!("{agent};URI=spiffe://cluster.test/b"), "\"".into()] {
            assert!(named("127.0.0.6", &format!("{forged},{wrong}")).is_err(), "{wrong}");
        }
    }

    #[tokio::test]
    async fn a_listed_proxy_has_to_send_a_header_and_nobody_elses_is_read() {
        let read = async |from: &str, bytes: &[u8]| {
            let mut rest = bytes;
            let source = proxies().source_of(&mut rest, format!("{from}:1").parse().unwrap()).await;
            source.map(|source| (source.to_string(), rest.to_vec()))
        };
        let v1 = b"PROXY TCP4 192.0.2.7 10.0.0.9 4711 8700\r\nGET";
        let v2 = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x07\x0a\0\0\x09\x12\x67\x21\xfcGET";
        for header in [&v1[..], v2] {
            assert_eq!(read("10.0.0.1", header).await, Some(("192.0.2.7".into(), b"GET".into())));
            assert_eq!(read("10.0.0.2", header).await, Some(("10.0.0.2".into(), header.into())));
            assert_eq!(read("10.0.0.1", &header[..20]).await, None);
        }
        assert_eq!(read("10.0.0.1", b"PROXY UNKNOWN\r\n").await, Some(("10.0.0.1".into(), Vec::new())));
        assert_eq!(read("10.0.0.1", b"GET / HTTP/1.1\r\n\r\n").await, None);
    }
}
