//! Tells the broker what the runtime knows of a container's image, or of its pod's addresses. Only the holder of the cluster key is answered.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use cloudtaser_cri::Runtime;
use cloudtaser_net::framed;
use cloudtaser_net::http::{Limit, accept_each};
use cloudtaser_protocol::tls::{self, Alpn};
use cloudtaser_protocol::wire::{ImageCommand, ImageReply, ImageRequest};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::service::Service;

const LIMIT: Limit = Limit {
    // Enough for all of a node's pods to start at once, twice over.
    connections: 512,
    source: |address| address.ip(),
};
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 1024;

/// It only returns if it cannot start.
pub async fn serve(listener: TcpListener, service: &Arc<Service>) -> Result<()> {
    let acceptor = TlsAcceptor::from(tls::server_config(service.client.key(), &[Alpn::Node])?);
    accept_each(listener, LIMIT, |accepted| {
        let service = service.clone();
        let acceptor = acceptor.clone();
        let connection = async move {
            let answering =
                std::pin::pin!(answer(&service, acceptor, accepted.socket, accepted.from));
            service.drain.track(answering).await;
            Some(())
        };
        accepted.slot.hold_during(CONNECTION_LIFETIME, connection)
    })
    .await;
    Ok(())
}

async fn answer(
    service: &Service,
    acceptor: TlsAcceptor,
    socket: TcpStream,
    from: std::net::SocketAddr,
) {
    if let Err(error) = exchange(service, acceptor, socket).await {
        tracing::debug!(%from, "a question of the broker was not answered: {error:#}");
    }
}

async fn exchange(service: &Service, acceptor: TlsAcceptor, socket: TcpStream) -> Result<()> {
    socket.set_nodelay(true)?;
    let mut stream = acceptor.accept(socket).await?;
    let peer = tls::peer_key(stream.get_ref().1.peer_certificates());
    ensure!(
        peer == Some(service.client.config().read_cluster_key()?),
        "the peer does not hold the cluster key"
    );
    let request = framed::read(&mut stream, MAX_REQUEST_BYTES).await?;
    let reply = look_up(&service.runtime, &request)
        .await
        .unwrap_or_else(|error| ImageReply {
            fault: format!("{error:#}"),
            ..ImageReply::default()
        });
    Ok(framed::write(&mut stream, &reply).await?)
}

async fn look_up(runtime: &Runtime, request: &ImageRequest) -> Result<ImageReply> {
    if request.wants_addresses {
        return Ok(ImageReply {
            addresses: runtime.pod_addresses(&request.pod_uid).await?,
            ..ImageReply::default()
        });
    }
    let container = runtime
        .wait_for_container(&request.pod_uid, &request.container)
        .await?;
    let image = runtime.image_of(&container).await?;
    let command = ImageCommand {
        entrypoint: image.entrypoint,
        cmd: image.cmd,
        stop_signal: image.stop_signal,
    };
    Ok(ImageReply {
        command: Some(command),
        digests: image.digests,
        ..ImageReply::default()
    })
}
