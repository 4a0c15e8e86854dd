//! What admission, the broker and the CLI must read alike in a pod.

use cloudtaser_protocol::launch::{SETTING_PREFIX, WAIT_FOR_APP, WRAPPER_PATH};
use k8s_openapi::api::core::v1::{
    Container, ContainerStateTerminated, ContainerStatus, Pod, PodCondition, PodSpec, Probe,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use k8s_openapi::jiff::Timestamp;

/// Followed by a container's name, it is the type of the pod's condition that says whether that container's secrets can
/// still be read.
pub const READABLE_PREFIX: &str = "secrets.cloudtaser.io/";
/// The same for the condition that says whether its app has the store's values. Its `lastProbeTime` names the check that
/// it answers.
pub const CURRENT_PREFIX: &str = "current.secrets.cloudtaser.io/";

/// The init containers, and then the others.
pub fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers
        .iter()
        .flatten()
        .chain(&spec.containers)
}

/// Those of init containers come first.
pub fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists = pod
        .status
        .iter()
        .flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    lists.flatten().flatten()
}

/// How the container's present run has ended or, failing that, the one before it.
pub fn last_termination(status: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    let mut states = status.state.iter().chain(&status.last_state);
    states.find_map(|state| state.terminated.as_ref())
}

/// The policy `None` counts as no, because the pod's own settings may or may not lead to the cluster's DNS.
pub fn uses_cluster_dns(spec: &PodSpec) -> bool {
    match spec.dns_policy.as_deref().unwrap_or("ClusterFirst") {
        "ClusterFirst" => spec.host_network != Some(true),
        "ClusterFirstWithHostNet" => true,
        _ => false,
    }
}

/// Returns the report of a running container that could not get its secrets if it had to start again.
pub fn why_unreadable(pod: &Pod) -> Option<&str> {
    let conditions = pod.status.as_ref()?.conditions.as_deref()?;
    container_statuses(pod).find_map(|container| unreadable_report(container, conditions))
}

/// Returns the value of one of the wrapper's settings, which is empty if it is not set.
pub fn setting<'a>(container: &'a Container, name: &str) -> &'a str {
    let mut variables = container.env.iter().flatten();
    // The last entry of a name is the one that counts.
    let found =
        variables.rfind(|variable| variable.name.strip_prefix(SETTING_PREFIX) == Some(name));
    found
        .and_then(|variable| variable.value.as_deref())
        .unwrap_or_default()
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn controller_of(object: &ObjectMeta) -> Option<&OwnerReference> {
    let mut owners = object.owner_references.iter().flatten();
    owners.find(|owner| owner.controller == Some(true))
}

/// Names a pod's workload as `kubectl` takes it, such as `deployment/web`, without a look-up.
pub fn workload_name(pod: &ObjectMeta) -> String {
    let Some(owner) = controller_of(pod) else {
        let name = pod.name.as_ref().or(pod.generate_name.as_ref());
        return format!("pod/{}", name.map(String::as_str).unwrap_or_default());
    };
    // A Deployment names each ReplicaSet after itself and this label.
    let template_hash = pod
        .labels
        .as_ref()
        .and_then(|labels| labels.get("pod-template-hash"));
    if owner.kind == "ReplicaSet"
        && let Some(hash) = template_hash
        && let Some(deployment) = owner.name.strip_suffix(&format!("-{hash}"))
    {
        return format!("deployment/{deployment}");
    }
    format!("{}/{}", owner.kind.to_ascii_lowercase(), owner.name)
}

/// Whether a controller would make another pod in its place. A Job would count that as a failure, and a node owns only
/// the mirror of a static pod.
pub fn has_a_replacer(pod: &ObjectMeta) -> bool {
    controller_of(pod).is_some_and(|owner| !["Job", "Node"].contains(&owner.kind.as_str()))
}

/// Whether the pod ends when its containers do, as every Job's pod does.
pub fn runs_to_completion(spec: &PodSpec) -> bool {
    spec.restart_policy
        .as_deref()
        .is_some_and(|policy| policy != "Always")
}

/// Older pods sort first, and the name decides between pods of the same second.
pub fn age_order(pod: &Pod) -> (Option<Timestamp>, String) {
    let created_at = pod.metadata.creation_timestamp.as_ref().map(|time| time.0);
    (created_at, pod.metadata.name.clone().unwrap_or_default())
}

pub fn is_our_startup_probe(probe: &Probe) -> bool {
    let command = probe.exec.as_ref().and_then(|exec| exec.command.as_deref());
    matches!(command, Some([program, option, ..]) if program == WRAPPER_PATH && option == WAIT_FOR_APP)
}

pub fn is_ready(pod: &Pod) -> bool {
    ready_since(pod).is_some()
}

/// A pod that is ready and does not say since when counts as always having been.
pub fn ready_since(pod: &Pod) -> Option<Timestamp> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    let ready = conditions
        .iter()
        .find(|condition| condition.type_ == "Ready" && condition.status == "True")?;
    match &ready.last_transition_time {
        Some(time) => Some(time.0),
        None => Some(Timestamp::MIN),
    }
}

fn unreadable_report<'a>(
    container: &ContainerStatus,
    conditions: &'a [PodCondition],
) -> Option<&'a str> {
    let running = container.state.as_ref()?.running.as_ref()?;
    let started_at = running.started_at.as_ref()?;
    let readable = conditions
        .iter()
        .find(|condition| condition.type_.strip_prefix(READABLE_PREFIX) == Some(&container.name))?;
    let reported_at = readable.last_transition_time.as_ref()?;
    // A report from before the container's last start is void.
    if readable.status != "False" || reported_at < started_at {
        return None;
    }
    readable.message.as_deref()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_report_since_the_containers_start_counts() {
        for (status, reported_at, expected) in [
            ("False", "2030-01-02T00:00:00Z", Some("denied")),
            ("False", "2030-01-01T00:00:00Z", None),
            ("True", "2030-01-02T00:00:00Z", None),
        ] {
            let condition = json!({ "type": "secrets.cloudtaser.io/app", "status": status, "message": "denied", "lastTransitionTime": reported_at });
            let container = json!({ "name": "app", "state": { "running": { "startedAt": "2030-01-02T00:00:00Z" } } });
            let pod = json!({ "status": { "conditions": [condition], "containerStatuses": [container] } });
            assert_eq!(
                why_unreadable(&serde_json::from_value(pod).unwrap()),
                expected
            );
        }
    }
}
