//! Answers the kubelet's credential provider, on a socket that only root can open.
//!
//! The runtime knows whether a pod has a stand-in, so any other pod is answered without the network.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cloudtaser_protocol::node::{
    MAX_PROVIDER_MESSAGE_BYTES, PROVIDER_SOCKET, PULL_STAND_INS, PULL_TIMEOUT,
};
use cloudtaser_protocol::random_bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::kubelet::{self, Request};
use crate::pulls;
use crate::service::Service;

const MAX_CONNECTIONS: usize = 1024;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// During an upgrade, the new service takes the socket's name from the old one in one step.
pub fn listen(folder: &Path) -> Result<UnixListener> {
    let bind = || -> std::io::Result<UnixListener> {
        let new = folder.join(format!(".{:08x}.sock", u32::from_be_bytes(random_bytes())));
        let listener = UnixListener::bind(&new)?;
        fs::set_permissions(&new, Permissions::from_mode(0o600))?;
        fs::rename(&new, folder.join(PROVIDER_SOCKET))?;
        Ok(listener)
    };
    bind().with_context(|| format!("cannot make a socket in {}", folder.display()))
}

/// It never returns.
pub async fn serve(listener: UnixListener, service: &Arc<Service>) {
    let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept the credential provider's connection: {error}");
                sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        let Ok(permit) = connections.clone().try_acquire_owned() else {
            tracing::warn!("dropped a request of the kubelet's, since too many are under way");
            continue;
        };
        let service = service.clone();
        tokio::spawn(async move {
            let _permit = permit;
            let answering = pin!(answer_in_time(&service, stream));
            service.drain.track(answering).await;
        });
    }
}

async fn answer_in_time(service: &Service, stream: UnixStream) {
    match timeout(PULL_TIMEOUT, answer(service, stream)).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::warn!("cannot answer the kubelet: {error:#}"),
        Err(_) => tracing::warn!("the answer to the kubelet took too long"),
    }
}

async fn answer(service: &Service, mut stream: UnixStream) -> Result<()> {
    let mut json = Vec::new();
    (&mut stream)
        .take(MAX_PROVIDER_MESSAGE_BYTES)
        .read_to_end(&mut json)
        .await?;
    let advice = "its request has no pod's token. Write its settings with `cloudtaser-cli target setup-nodes`";
    let request = Request::parse(&json).context(advice)?;
    let pod_uid = request.pod_uid().context(advice)?;
    let Some(stand_ins) = service
        .runtime
        .pod_annotation(&pod_uid, PULL_STAND_INS)
        .await?
    else {
        tracing::debug!(
            pod_uid,
            image = request.image,
            "the pod has no stand-in for a pull secret"
        );
        return Ok(stream.write_all(kubelet::response(&[]).as_bytes()).await?);
    };

    // With this first byte the provider goes on waiting. To the kubelet it is white space before the JSON.
    stream.write_all(b"\n").await?;
    let outcome = pulls::fetch(service, &request, &pod_uid, &stand_ins).await;
    let sent = stream
        .write_all(kubelet::response(&outcome.credentials).as_bytes())
        .await;
    drop(stream);
    pulls::report(service, &request, &pod_uid, outcome).await;
    Ok(sent?)
}
