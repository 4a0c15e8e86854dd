//! QUIC in a byte stream, for networks that block UDP.
//!
//! The stream stands in for a socket, so above this file there is one protocol and one multiplexer.

mod packets;

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use quinn::udp::{RecvMeta, Transmit};
use quinn::{
    AsyncUdpSocket, Connecting, Connection, Endpoint, EndpointConfig, ServerConfig, UdpPoller,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::PollSender;

use self::packets::{QUEUED_PACKETS, read_packets, write_packets};
use crate::LinkError;
use crate::quic::{self, Close};

/// For the last packets, which may say why the peer has left.
const LAST_WORDS: Duration = Duration::from_millis(100);

pub(crate) async fn connect(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    peer: SocketAddr,
    config: quinn::ClientConfig,
) -> Result<Connection, LinkError> {
    let (endpoint, pump) = open(stream, peer, None)?;
    let connecting = quic::connect(&endpoint, config, peer)?;
    tokio::spawn(end_together(endpoint, pump));
    Ok(connecting.await?)
}

/// A stream carries one connection.
pub async fn accept(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    peer: SocketAddr,
    config: ServerConfig,
) -> Option<Connecting> {
    let (endpoint, mut pump) = open(stream, peer, Some(config)).ok()?;
    let connecting = tokio::select! {
        incoming = endpoint.accept() => incoming?.accept().ok()?,
        _ = &mut pump => return None,
    };
    endpoint.set_server_config(None);
    tokio::spawn(end_together(endpoint, pump));
    Some(connecting)
}

fn open(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    peer: SocketAddr,
    server: Option<ServerConfig>,
) -> io::Result<(Endpoint, JoinHandle<()>)> {
    let ((outgoing, to_write), (read, incoming)) =
        (mpsc::channel(QUEUED_PACKETS), mpsc::channel(QUEUED_PACKETS));
    let socket = Arc::new(Socket {
        peer,
        outgoing,
        incoming: incoming.into(),
    });
    let endpoint = Endpoint::new_with_abstract_socket(
        EndpointConfig::default(),
        server,
        socket,
        Arc::new(quinn::TokioRuntime),
    )?;
    let (from, to) = tokio::io::split(stream);
    let pump = tokio::spawn(async move {
        tokio::select! {
            _ = read_packets(from, read) => {}
            _ = write_packets(to, to_write) => {}
        }
    });
    Ok((endpoint, pump))
}

/// Otherwise QUIC would only notice a closed stream at its idle timeout.
async fn end_together(endpoint: Endpoint, pump: JoinHandle<()>) {
    tokio::select! {
        () = endpoint.wait_idle() => {}
        _ = pump => {
            sleep(LAST_WORDS).await;
            endpoint.close(Close::Stopping.code(), b"");
        }
    }
}

#[derive(Debug)]
struct Socket {
    peer: SocketAddr,
    outgoing: Sender<Vec<u8>>,
    incoming: Mutex<Receiver<Vec<u8>>>,
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Room(PollSender::new(self.outgoing.clone())))
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        match self.outgoing.try_send(packets::framed(transmit.contents)?) {
            Err(TrySendError::Full(_)) => Err(io::ErrorKind::WouldBlock.into()),
            Ok(()) | Err(TrySendError::Closed(_)) => Ok(()),
        }
    }

    fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let packet = ready!(self.incoming.lock().poll_recv(context));
        // After the stream's end nothing comes, and `end_together` closes the connection.
        let (Some(packet), Some(buffer), Some(meta)) =
            (packet, buffers.first_mut(), metas.first_mut())
        else {
            return Poll::Pending;
        };
        let len = io::Read::read(&mut packet.as_slice(), buffer)?;
        *meta = RecvMeta {
            addr: self.peer,
            len,
            stride: len,
            ecn: None,
            dst_ip: None,
        };
        Poll::Ready(Ok(1))
    }

    /// quinn only asks for its family.
    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.peer)
    }
}

#[derive(Debug)]
struct Room(PollSender<Vec<u8>>);

impl UdpPoller for Room {
    fn poll_writable(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        _ = ready!(self.0.poll_reserve(context));
        self.0.abort_send();
        Poll::Ready(Ok(()))
    }
}
