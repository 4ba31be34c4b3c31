//! The options of every TCP connection, accepted or dialled.

use tokio::net::TcpStream;

/// Left to itself, the kernel holds 4 MiB for each peer that does not read. A few hundred of those use up its memory
/// for TCP, and it then drops everybody's packets.
const UNSENT_LIMIT: u32 = 128 << 10;

pub fn tuned(stream: TcpStream) -> TcpStream {
    let _ = stream.set_nodelay(true);
    let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_LIMIT);
    stream
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn little_is_held_for_a_peer_that_does_not_read() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream = tuned(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap());
        let mut held = 0;
        while let Ok(written) = tokio::time::timeout(Duration::from_millis(200), stream.write(&[0; 16 << 10])).await {
            held += written.unwrap();
        }
        assert!(held < 1 << 20, "{held}");
    }
}
