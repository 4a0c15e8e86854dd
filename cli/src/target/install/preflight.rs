//! Checks what can be known about a cluster and its nodes before anything is installed.

use anyhow::{Context, Result};
use cloudtaser_host::output::counted;
use cloudtaser_host::stamp;
use cloudtaser_kube_api::versions::major_and_minor;
use cloudtaser_kube_api::{call, list_in_pages};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use k8s_openapi::api::core::v1::{Node, NodeSystemInfo};
use kube::ResourceExt;
use kube::api::{ListParams, PostParams};
use serde_json::Value;

use crate::checks::Check;
use crate::target::cluster::{Cluster, Settings};

const OLDEST_KUBERNETES: [u32; 2] = [1, 30];
/// The first kernel with `bpf_task_pt_regs`.
const OLDEST_KERNEL: [u32; 2] = [5, 15];
/// Marks a kernel of RHEL 9, whose 5.14 has the BPF of much later kernels.
const RHEL_9: &str = ".el9";
const OLDEST_TRIED_KERNEL: [u32; 2] = [6, 1];
/// How the images' names start in a chart that no release has stamped.
const PLACEHOLDER_IMAGES: &str = "localhost/cloudtaser/";
/// The API groups and resources of the chart's cluster-wide objects.
const CLUSTER_WIDE: [(&str, &str); 4] = [
    ("apiextensions.k8s.io", "customresourcedefinitions"),
    (
        "admissionregistration.k8s.io",
        "mutatingwebhookconfigurations",
    ),
    (
        "admissionregistration.k8s.io",
        "validatingadmissionpolicies",
    ),
    ("rbac.authorization.k8s.io", "clusterrolebindings"),
];

pub async fn check_cluster(cluster: &Cluster) -> Result<Vec<Check>> {
    let version = call(cluster.client.apiserver_version())
        .await
        .context("cannot reach the API server")?;
    Ok(vec![
        check_kubernetes_version(&version.git_version),
        check_rights(cluster).await?,
    ])
}

pub fn check_images(objects: &[Value]) -> Check {
    if objects
        .iter()
        .any(|object| object.to_string().contains(PLACEHOLDER_IMAGES))
    {
        return Check::failed(
            "images",
            "they have their placeholder names",
            "Push them with `scripts/images`, and pass what it prints as --values.",
        );
    }
    Check::ok(
        "chart",
        format!("version {} renders with these values", stamp::version()),
    )
}

/// A warning for each node of the agent's pool that does not qualify, and then a summary.
pub async fn check_nodes(cluster: &Cluster, settings: &Settings) -> Result<Vec<Check>> {
    let nodes = list_in_pages(&cluster.api(), ListParams::default(), |node| {
        assess_node(node, settings)
    })
    .await
    .context("cannot list the nodes")?;
    Ok(summarise(nodes, settings))
}

fn check_kubernetes_version(version: &str) -> Check {
    if major_and_minor(version) < OLDEST_KUBERNETES {
        return Check::failed(
            "Kubernetes",
            format!("{version} is too old"),
            "Upgrade to 1.30 or later.",
        );
    }
    Check::ok("Kubernetes", version)
}

async fn check_rights(cluster: &Cluster) -> Result<Check> {
    let mut forbidden = Vec::new();
    for (group, resource) in CLUSTER_WIDE {
        if !may_create(cluster, group, resource).await? {
            forbidden.push(resource);
        }
    }
    if !forbidden.is_empty() {
        let finding = format!("you may not create {}", forbidden.join(", "));
        return Ok(Check::failed(
            "rights",
            finding,
            "Use an administrator's context.",
        ));
    }
    Ok(Check::ok(
        "rights",
        "you may create the cluster-wide objects",
    ))
}

async fn may_create(cluster: &Cluster, group: &str, resource: &str) -> Result<bool> {
    let attributes = ResourceAttributes {
        group: Some(group.into()),
        resource: Some(resource.into()),
        verb: Some("create".into()),
        ..Default::default()
    };
    let question = SelfSubjectAccessReview {
        spec: SelfSubjectAccessReviewSpec {
            resource_attributes: Some(attributes),
            ..Default::default()
        },
        ..Default::default()
    };
    let answer = call(cluster.api().create(&PostParams::default(), &question)).await?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}

enum NodeFitness {
    Fit { has_untried_kernel: bool },
    Unfit(Check),
}

/// Returns `None` for a node outside the agent's pool, or one that has not reported yet.
fn assess_node(node: Node, settings: &Settings) -> Option<NodeFitness> {
    if let Some(agent) = &settings.agent {
        let is_in_the_pool = agent
            .node_selector
            .iter()
            .all(|(key, value)| node.labels().get(key) == Some(value));
        if !is_in_the_pool {
            return None;
        }
    }
    let part = format!("node {}", node.name_any());
    let info = node.status?.node_info?;
    Some(match why_unfit(&info, settings) {
        Some(why) => {
            NodeFitness::Unfit(Check::warning(part, why, "No protected pod can run there."))
        }
        None => NodeFitness::Fit {
            has_untried_kernel: major_and_minor(&info.kernel_version) < OLDEST_TRIED_KERNEL,
        },
    })
}

fn why_unfit(info: &NodeSystemInfo, settings: &Settings) -> Option<String> {
    let platform = format!("{}/{}", info.operating_system, info.architecture);
    if !settings.wrapper.platforms.contains(&platform) {
        return Some(format!("the wrapper is not built for {platform}"));
    }
    if settings.agent.is_some() {
        why_unfit_for_the_agent(info)
    } else {
        None
    }
}

fn why_unfit_for_the_agent(info: &NodeSystemInfo) -> Option<String> {
    let kernel = &info.kernel_version;
    if major_and_minor(kernel) < OLDEST_KERNEL && !kernel.contains(RHEL_9) {
        return Some(format!(
            "the agent needs Linux 5.15 or later, and this is {kernel}"
        ));
    }
    let runtime = &info.container_runtime_version;
    if !runtime.starts_with("containerd:") && !runtime.starts_with("cri-o:") {
        return Some(format!("the agent does not know {runtime}"));
    }
    None
}

fn summarise(nodes: Vec<NodeFitness>, settings: &Settings) -> Vec<Check> {
    let mut checks = Vec::new();
    let mut fit_count = 0;
    let mut any_untried_kernel = false;
    for node in nodes {
        match node {
            NodeFitness::Unfit(warning) => checks.push(warning),
            NodeFitness::Fit { has_untried_kernel } => {
                fit_count += 1;
                any_untried_kernel |= has_untried_kernel;
            }
        }
    }
    let fit = counted(fit_count, "node");
    let summary = if fit_count == 0 {
        Check::failed(
            "nodes",
            "none qualifies",
            "Check ebpf.nodeSelector and wrapper.platforms, or do without the agent: --set ebpf.enabled=false",
        )
    } else if settings.agent.is_none() {
        Check::ok(
            "nodes",
            format!("{fit} can run the wrapper. The agent is off"),
        )
    } else if any_untried_kernel {
        let finding = format!(
            "{fit} may qualify, some with a kernel older than any that the agent was tried on"
        );
        Check::warning("nodes", finding, "")
    } else {
        let finding =
            format!("{fit} may qualify. Only the agent can see whether BPF LSM is active");
        Check::warning("nodes", finding, "")
    };
    checks.push(summary);
    checks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_as_numbers() {
        assert!(!check_kubernetes_version("v1.30.3-gke.100").has_failed());
        assert!(!check_kubernetes_version("v1.100.0").has_failed());
        assert!(check_kubernetes_version("v1.9.11").has_failed());
    }

    #[test]
    fn the_agent_needs_a_recent_kernel_or_rhel_9_and_a_known_runtime() {
        let is_fit = |kernel: &str, runtime: &str| {
            let info = NodeSystemInfo {
                kernel_version: kernel.into(),
                container_runtime_version: runtime.into(),
                ..Default::default()
            };
            why_unfit_for_the_agent(&info).is_none()
        };
        assert!(is_fit("5.15.0-91-generic", "containerd://2.0.0"));
        assert!(is_fit("5.14.0-427.el9.x86_64", "cri-o://1.30.0"));
        assert!(!is_fit("5.14.0", "containerd://2.0.0"));
        assert!(!is_fit("6.12.0", "docker://27.0.0"));
    }
}
