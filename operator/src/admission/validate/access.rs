//! Keeps people out of injected pods.

use anyhow::{Context, Result, ensure};
use cloudtaser_kube_api::annotations::ALLOW_EXEC_LABEL;
use cloudtaser_kube_api::exec_windows::open_window;
use cloudtaser_kube_api::pod::workload_name;
use cloudtaser_protocol::s3;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::admission::cluster::Cluster;
use crate::admission::pod::layout::{init_containers, is_injected};

/// It does not look at the namespace's label. The webhook's selector leaves out a namespace that allows access, so that
/// permission holds even while the operator is down.
pub async fn check(cluster: &Cluster, namespace: &str, pod: &Pod, action: &str) -> Result<()> {
    if !is_injected(pod) {
        return Ok(());
    }
    let window = open_window(cluster.api(), namespace, &pod.metadata)
        .await
        .context("cannot read the pod's namespace")?;
    ensure!(
        window.is_some(),
        "{action} is refused, since the pod {} holds secrets. To allow it for a time: cloudtaser-cli target allow-exec {} -n {namespace}. \
         For the whole namespace: kubectl label namespace {namespace} {ALLOW_EXEC_LABEL}=true",
        pod.name_any(),
        workload_name(&pod.metadata)
    );
    Ok(())
}

pub fn has_s3_sidecar(pod: &Pod) -> bool {
    pod.spec
        .iter()
        .flat_map(init_containers)
        .any(|container| container.name == s3::CONTAINER)
}
