//! What a pod shows of its stand-ins for pull secrets.

use std::collections::BTreeSet;

use cloudtaser_protocol::node::PULL_STAND_INS;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// Followed by a container's name, it is the type of the pod's condition that says what the kubelet last got when it
/// asked for that container's image.
pub const CONDITION_PREFIX: &str = "pull.secrets.cloudtaser.io/";
/// The reasons of that condition.
pub const SERVED: &str = "Served";
pub const REFUSED: &str = "Refused";
pub const UNMATCHED: &str = "NoEntry";

/// The stand-ins that admission has taken out of a pod's `imagePullSecrets`.
pub fn served_to(pod: &ObjectMeta) -> BTreeSet<&str> {
    let list = pod
        .annotations
        .as_ref()
        .and_then(|annotations| annotations.get(PULL_STAND_INS));
    list.into_iter().flat_map(|list| list.split(',')).collect()
}

pub fn secrets_named_in(spec: &PodSpec) -> impl Iterator<Item = &str> {
    spec.image_pull_secrets
        .iter()
        .flatten()
        .map(|secret| secret.name.as_str())
}

/// Each container's name with its image, and the same for each volume that is an image.
pub fn images_in(spec: &PodSpec) -> Vec<(&str, &str)> {
    let mut images = Vec::new();
    for container in crate::pod::containers(spec) {
        images.extend(
            container
                .image
                .as_deref()
                .map(|image| (container.name.as_str(), image)),
        );
    }
    for container in spec.ephemeral_containers.iter().flatten() {
        images.extend(
            container
                .image
                .as_deref()
                .map(|image| (container.name.as_str(), image)),
        );
    }
    for volume in spec.volumes.iter().flatten() {
        let reference = volume
            .image
            .as_ref()
            .and_then(|image| image.reference.as_deref());
        images.extend(reference.map(|image| (volume.name.as_str(), image)));
    }
    images
}

/// The first container whose image the kubelet cannot pull.
pub fn first_without_image(pod: &Pod) -> Option<&ContainerStatus> {
    crate::pod::container_statuses(pod).find(|container| {
        let waiting = container
            .state
            .as_ref()
            .and_then(|state| state.waiting.as_ref());
        let reason = waiting.and_then(|waiting| waiting.reason.as_deref());
        matches!(
            reason,
            Some("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull")
        )
    })
}

pub fn condition_of<'a>(pod: &'a Pod, container: &str) -> Option<&'a PodCondition> {
    let mut conditions = pod.status.as_ref()?.conditions.iter().flatten();
    conditions.find(|condition| condition.type_.strip_prefix(CONDITION_PREFIX) == Some(container))
}
