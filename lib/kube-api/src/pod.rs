//! What admission and the CLI must read alike in a pod.

use k8s_openapi::api::core::v1::{Container, PodSpec};

pub fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers
        .iter()
        .flatten()
        .chain(&spec.containers)
}

/// The wrapper finds the broker by the cluster's DNS. With the policy `None`, the pod's own settings may lead there.
pub fn lacks_cluster_dns(spec: &PodSpec) -> bool {
    let policy = spec.dns_policy.as_deref().unwrap_or("ClusterFirst");
    policy == "Default" || policy == "ClusterFirst" && spec.host_network == Some(true)
}
