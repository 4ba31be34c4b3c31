//! A proxy on the sandbox's loopback that adds the exec's credential to each request. Java takes one only from its program.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};

use base64::prelude::{BASE64_STANDARD, Engine};

/// Not 127.0.0.1, whose ports some providers forward.
const HOST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const LONGEST_HEAD: u64 = 64 << 10;

pub struct Relay {
    pub address: SocketAddr,
    listener: TcpListener,
    proxy: SocketAddr,
    header: String,
}

impl Relay {
    pub fn bind(proxy: SocketAddr, credential: &str) -> io::Result<Self> {
        let listener = TcpListener::bind((HOST, 0))?;
        let header = format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(credential));
        Ok(Self { address: listener.local_addr()?, listener, proxy, header })
    }

    pub fn descriptor(&self) -> RawFd {
        self.listener.as_raw_fd()
    }

    pub fn serve(&self) {
        std::thread::scope(|threads| {
            while let Ok((client, _)) = self.listener.accept() {
                let _ = std::thread::Builder::new().spawn_scoped(threads, move || self.carry(&client));
            }
        });
    }

    fn carry(&self, client: &TcpStream) -> io::Result<()> {
        let (mut from_client, mut proxy) = (BufReader::new(client), &TcpStream::connect(self.proxy)?);
        let mut head = Vec::new();
        from_client.by_ref().take(LONGEST_HEAD).read_until(b'\n', &mut head)?;
        head.extend(self.header.as_bytes());
        // Only a connection's first request gets the credential.
        if !head.starts_with(b"CONNECT ") {
            head.extend(b"Connection: close\r\n");
        }
        client.set_nodelay(true).and(proxy.set_nodelay(true))?;
        proxy.write_all(&head)?;
        std::thread::scope(|threads| {
            std::thread::Builder::new().spawn_scoped(threads, || pour(from_client, proxy))?;
            pour(proxy, client)
        })
    }
}

fn pour(mut from: impl Read, mut to: &TcpStream) -> io::Result<()> {
    let _ = io::copy(&mut from, &mut to);
    to.shutdown(Shutdown::Write)
}
