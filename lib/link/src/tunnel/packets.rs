//! In the stream, each packet follows its length, in two big-endian bytes.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc::{Receiver, Sender};
use tokio::time::timeout;

const MAX_PACKET_BYTES: usize = 1500;
/// In each direction. A full queue makes the sender wait, so nothing is lost.
pub const QUEUED_PACKETS: usize = 64;
/// A peer that reads nothing for so long has outlasted QUIC's own patience.
const WRITE_TIMEOUT: Duration = Duration::from_secs(15);

pub fn framed(packet: &[u8]) -> io::Result<Vec<u8>> {
    let length = u16::try_from(packet.len()).map_err(io::Error::other)?;
    Ok([&length.to_be_bytes(), packet].concat())
}

pub async fn read_packets(mut from: impl AsyncRead + Unpin, read: Sender<Vec<u8>>) -> Option<()> {
    loop {
        let length = Some(usize::from(from.read_u16().await.ok()?))
            .filter(|length| *length <= MAX_PACKET_BYTES)?;
        let mut packet = vec![0; length];
        from.read_exact(&mut packet).await.ok()?;
        // If QUIC has finished, its last packets may still be on their way out.
        _ = read.send(packet).await;
    }
}

pub async fn write_packets(
    mut to: impl AsyncWrite + Unpin,
    mut queue: Receiver<Vec<u8>>,
) -> Option<()> {
    let mut frames = Vec::new();
    while queue.recv_many(&mut frames, QUEUED_PACKETS).await > 0 {
        let batch = std::mem::take(&mut frames).concat();
        timeout(WRITE_TIMEOUT, async {
            to.write_all(&batch).await.and(to.flush().await)
        })
        .await
        .ok()?
        .ok()?;
    }
    None
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_framing_is_as_released() {
        assert_eq!(super::framed(b"abc").unwrap(), b"\0\x03abc");
    }
}
