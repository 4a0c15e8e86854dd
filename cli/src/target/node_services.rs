//! Reads the node services' pods.

use anyhow::{Context, Result};
use cloudtaser_kube_api::pod::{container_statuses, last_termination};
use cloudtaser_kube_api::{list_in_pages, node_service};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;

use super::cluster::{Cluster, Installation};

/// Those that are not being deleted.
pub async fn pods(cluster: &Cluster, installation: &Installation) -> Result<Vec<Pod>> {
    let ours = ListParams::default().labels(&node_service::label_selector());
    let keep = |mut pod: Pod| {
        pod.metadata.managed_fields = None;
        pod.metadata.deletion_timestamp.is_none().then_some(pod)
    };
    list_in_pages(&cluster.api_in(&installation.namespace), ours, keep)
        .await
        .context("cannot list the node services' pods")
}

/// What it said when it last ended.
pub fn last_words(pod: &Pod) -> Option<String> {
    let message = container_statuses(pod)
        .find_map(last_termination)?
        .message
        .as_ref()?;
    message.trim().lines().last().map(String::from)
}
