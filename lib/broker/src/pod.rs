//! What the broker reads from a pod's spec and status.

use cloudtaser_kube_api::pod::{containers, setting};
use cloudtaser_protocol::launch::{ROTATION, Rotation};
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::{Reason, Refusal};
use k8s_openapi::api::core::v1::{Container, Pod};

pub fn has_ended(pod: &Pod) -> bool {
    let status = pod.status.as_ref();
    let phase = status.and_then(|status| status.phase.as_deref());
    matches!(phase, Some("Succeeded" | "Failed"))
}

pub fn container_named<'a>(pod: &'a Pod, name: &str) -> Result<&'a Container, Refusal> {
    let mut all = pod.spec.iter().flat_map(containers);
    all.find(|container| container.name == name).ok_or_else(|| {
        Reason::UnknownContainer.refuse(
            format!("the pod has no container named {:?}", clipped(name, 80)),
            "Set CLOUDTASER_WRAPPER_CONTAINER to the container's name.",
        )
    })
}

pub fn rotates_by_restart(container: &Container) -> bool {
    setting(container, ROTATION) == Rotation::Restart.as_str()
}
