//! Asks the node service about the image of a container that has no agent, where admission has left that to the node.

use std::time::Duration;

use cloudtaser_kube_api::pod::{container_statuses, node_of, setting};
use cloudtaser_protocol::launch::{
    ENTRYPOINT, ENTRYPOINT_FROM_IMAGE, STOP_SIGNAL, STOP_SIGNAL_FROM_IMAGE,
};
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::wire::{ImageReply, ImageRequest};
use cloudtaser_protocol::{Reason, Refusal, SecretKey};
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;
use tokio::time::timeout;

use crate::node_services::NodeServices;

/// The node service waits up to 3 s for the runtime to list a new container.
const DEADLINE: Duration = Duration::from_secs(6);

pub struct ImageLookup<'a> {
    pub services: &'a NodeServices,
    pub cluster_key: &'a SecretKey,
    pub pod: &'a Pod,
    pub container: &'a Container,
}

impl ImageLookup<'_> {
    /// The reply has only what the container's settings ask for, and so may be empty.
    pub async fn run(&self, is_start: bool) -> Result<ImageReply, Refusal> {
        if setting(self.container, ENTRYPOINT) == ENTRYPOINT_FROM_IMAGE {
            // Each voucher names the digest, since a grant can demand it. A running app must not depend on the service.
            return match self.ask().await {
                Err(_) if !is_start => Ok(self.as_the_kubelet_reports()),
                outcome => outcome,
            };
        }
        if is_start && setting(self.container, STOP_SIGNAL) == STOP_SIGNAL_FROM_IMAGE {
            // The app can start without it.
            let command = self.ask().await.ok().and_then(|reply| reply.command);
            return Ok(ImageReply {
                command,
                ..ImageReply::default()
            });
        }
        Ok(ImageReply::default())
    }

    async fn ask(&self) -> Result<ImageReply, Refusal> {
        let node = node_of(self.pod).unwrap_or_default();
        let request = ImageRequest {
            pod_uid: self.pod.uid().unwrap_or_default(),
            container: self.container.name.clone(),
            wants_addresses: false,
        };
        let fault = match self.services.on_node(node) {
            None => "no node service runs there".into(),
            Some(service) => match timeout(DEADLINE, service.ask(self.cluster_key, &request)).await
            {
                Ok(Ok(reply)) if reply.fault.is_empty() => return Ok(reply),
                Ok(Ok(reply)) => clipped(&reply.fault, 300).into_owned(),
                Ok(Err(error)) => format!(
                    "its node service at {} does not answer: {error}",
                    service.address
                ),
                Err(_) => format!("its node service at {} took too long", service.address),
            },
        };
        tracing::debug!(
            node,
            pod = self.pod.name_any(),
            "the node service has not told about an image"
        );
        Err(Reason::NodeServiceNotReady.refuse(
            format!("the node {node} has not told the image's entrypoint: {fault}"),
            "See `cloudtaser-cli target validate`, or set the container's `command`.",
        ))
    }

    /// The pod's status lags behind a start, so it only serves afterwards.
    fn as_the_kubelet_reports(&self) -> ImageReply {
        let own = container_statuses(self.pod).filter(|status| status.name == self.container.name);
        ImageReply {
            digests: own.map(|status| status.image_id.clone()).collect(),
            ..ImageReply::default()
        }
    }
}
