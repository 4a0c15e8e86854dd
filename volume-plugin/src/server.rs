//! Answers the kubelet, on one socket for both its registration and its calls.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cloudtaser_host::files;
use cloudtaser_protocol::volume::DRIVER;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::net::UnixListener;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use self::csi::node_server::NodeServer;
use self::registration::registration_server::RegistrationServer;
use crate::node::Node;
use crate::request::{Mount, Target};
use crate::{publish, release};

#[allow(clippy::all, clippy::unwrap_used, reason = "generated")]
mod csi {
    tonic::include_proto!("csi.v1");
}
#[allow(clippy::all, clippy::unwrap_used, reason = "generated")]
mod registration {
    tonic::include_proto!("pluginregistration");
}

/// The kubelet sends the socket's percent-encoded path as the HTTP/2 authority. That is only valid before an `@`, and
/// hyper refuses any other.
const SOCKET: &str = "plugins_registry/shield@cloudtaser.sock";
/// The kubelet ignores a name with a leading dot.
const LOCK_FILE: &str = "plugins_registry/.cloudtaser-shield.lock";
const MAX_CONNECTIONS: usize = 512;
const PAUSE: Duration = Duration::from_millis(100);

pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
    _lock: File,
}

struct Plugin(Arc<Node>);

impl Socket {
    /// During an upgrade a node has two plugins. The new one waits here, so that only one ever works on a disk.
    pub async fn take_over(kubelet_folder: &Path) -> Result<Self> {
        let lock = File::create(kubelet_folder.join(LOCK_FILE)).with_context(|| {
            format!(
                "{} is no kubelet's folder. Check the chart's shield.kubeletDir",
                kubelet_folder.display()
            )
        })?;
        while let Err(error) = lock.try_lock() {
            match error {
                TryLockError::WouldBlock => sleep(PAUSE).await,
                TryLockError::Error(error) => {
                    return Err(error).context("cannot lock out other plugins");
                }
            }
        }
        let path = kubelet_folder.join(SOCKET);
        files::remove(&path)?;
        let listener = UnixListener::bind(&path)
            .with_context(|| format!("cannot listen at {}", path.display()))?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(Self {
            listener,
            path,
            _lock: lock,
        })
    }

    pub fn deregister(&self) {
        if let Err(error) = files::remove(&self.path) {
            tracing::debug!("the socket stays: {error:#}");
        }
    }
}

/// It never returns. The accept loop is ours, since tonic's server has no limit on connections.
pub async fn serve(socket: &Socket, node: &Arc<Node>) {
    let plugin = Arc::new(Plugin(node.clone()));
    let routes = Routes::new(RegistrationServer::from_arc(plugin.clone()))
        .add_service(NodeServer::from_arc(plugin));
    let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = connections.clone().acquire_owned().await {
        let stream = match socket.listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept the kubelet's connection: {error}");
                sleep(PAUSE).await;
                continue;
            }
        };
        let service = TowerToHyperService::new(routes.clone());
        tokio::spawn(async move {
            let _permit = permit;
            if let Err(error) = http2::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(stream), service)
                .await
            {
                tracing::debug!(%error, "a connection of the kubelet's broke");
            }
        });
    }
}

#[tonic::async_trait]
impl registration::registration_server::Registration for Plugin {
    async fn get_info(
        &self,
        _: Request<registration::Empty>,
    ) -> Result<Response<registration::PluginInfo>, Status> {
        Ok(Response::new(registration::PluginInfo {
            r#type: "CSIPlugin".into(),
            name: DRIVER.into(),
            supported_versions: vec!["1.0.0".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<registration::RegistrationStatus>,
    ) -> Result<Response<registration::Empty>, Status> {
        let status = request.into_inner();
        if status.plugin_registered {
            tracing::info!("the kubelet has registered the volume plugin");
        } else {
            tracing::warn!(error = ?status.error, "the kubelet has not registered the volume plugin");
        }
        Ok(Response::new(registration::Empty {}))
    }
}

#[tonic::async_trait]
impl csi::node_server::Node for Plugin {
    /// Only a driver that attaches disks has a use for the id.
    async fn node_get_info(
        &self,
        _: Request<csi::Empty>,
    ) -> Result<Response<csi::NodeGetInfoResponse>, Status> {
        Ok(Response::new(csi::NodeGetInfoResponse {
            node_id: "node".into(),
        }))
    }

    async fn node_get_capabilities(
        &self,
        _: Request<csi::Empty>,
    ) -> Result<Response<csi::Empty>, Status> {
        Ok(Response::new(csi::Empty {}))
    }

    async fn node_publish_volume(
        &self,
        request: Request<csi::NodePublishVolumeRequest>,
    ) -> Result<Response<csi::Empty>, Status> {
        let request = request.into_inner();
        let mount = move |node: &Node| {
            let target = Target::parse(&node.kubelet_folder, &request.target_path)?;
            publish::run(node, &Mount::parse(target, &request.volume_context)?)
        };
        reply("mount", self.0.run(mount).await)
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<csi::NodeUnpublishVolumeRequest>,
    ) -> Result<Response<csi::Empty>, Status> {
        let request = request.into_inner();
        let unmount = move |node: &Node| {
            release::run(
                node,
                &Target::parse(&node.kubelet_folder, &request.target_path)?,
            )
        };
        reply("unmount", self.0.run(unmount).await)
    }
}

/// After `Unavailable` the kubelet takes the volume as perhaps mounted, and so calls us to clean up before the pod goes.
fn reply(action: &str, outcome: Result<()>) -> Result<Response<csi::Empty>, Status> {
    match outcome {
        Ok(()) => Ok(Response::new(csi::Empty {})),
        Err(error) => {
            let message = format!("{error:#}");
            tracing::warn!(error = ?message, "cannot {action} a volume");
            Err(Status::unavailable(message))
        }
    }
}
