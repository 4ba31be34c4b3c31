//! A proxy on the sandbox's loopback that carries each connection to the egress port over TLS, which few tools can do
//! themselves. For Java, which takes a credential only from its program, it adds the exec's.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::port::Port;

/// Not 127.0.0.1, whose ports some providers forward.
const HOST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const LONGEST_HEAD: u64 = 64 << 10;

pub struct Relay {
    pub address: SocketAddr,
    listener: TcpListener,
    port: Port,
    header: Option<String>,
}

impl Relay {
    /// `credential` is for requests that come with none.
    pub fn bind(port: Port, credential: Option<&str>) -> io::Result<Self> {
        let listener = TcpListener::bind((HOST, 0))?;
        let header = credential.map(|it| format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(it)));
        Ok(Self { address: listener.local_addr()?, listener, port, header })
    }

    pub fn descriptor(&self) -> RawFd {
        self.listener.as_raw_fd()
    }

    pub fn serve(&self) {
        std::thread::scope(|threads| {
            loop {
                match self.listener.accept() {
                    Ok((client, _)) => {
                        drop(std::thread::Builder::new().spawn_scoped(threads, move || self.carry(&client)))
                    }
                    // Such as no descriptor to spare, just now.
                    Err(_) => std::thread::sleep(std::time::Duration::from_millis(50)),
                }
            }
        });
    }

    fn carry(&self, client: &TcpStream) -> io::Result<()> {
        let (mut from_client, proxy) = (BufReader::new(client), self.port.connect(None)?);
        client.set_nodelay(true)?;
        // SOCKS starts with a number.
        let is_http = from_client.fill_buf()?.first().is_some_and(u8::is_ascii_uppercase);
        if let Some(header) = self.header.as_ref().filter(|_| is_http) {
            (&proxy).write_all(&head_with(header, &mut from_client)?)?;
        }
        std::thread::scope(|threads| {
            std::thread::Builder::new().spawn_scoped(threads, || {
                let _ = io::copy(&mut from_client, &mut &proxy);
                proxy.shutdown(Shutdown::Write)
            })?;
            match io::copy(&mut &proxy, &mut &*client) {
                Ok(_) => client.shutdown(Shutdown::Write),
                // The client has left, and so the gateway has to stop sending.
                Err(_) => proxy.shutdown(Shutdown::Both),
            }
        })
    }
}

/// A request's head, with `credential` unless it has its own. Only a connection's first request can be given one.
fn head_with(credential: &str, client: impl BufRead) -> io::Result<Vec<u8>> {
    let (mut client, mut lines) = (client.take(LONGEST_HEAD), Vec::new());
    loop {
        let mut line = Vec::new();
        client.read_until(b'\n', &mut line)?;
        let is_last = line.trim_ascii().is_empty();
        lines.push(line);
        if is_last {
            break;
        }
    }
    if !lines.iter().any(|line| line.to_ascii_lowercase().starts_with(b"proxy-authorization:")) {
        let is_tunnel = lines.first().is_some_and(|line| line.starts_with(b"CONNECT "));
        lines.insert(1, [credential, if is_tunnel { "" } else { "Connection: close\r\n" }].concat().into());
    }
    Ok(lines.concat())
}
