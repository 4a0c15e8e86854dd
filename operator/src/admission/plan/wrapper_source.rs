//! Chooses how a pod gets the wrapper. The copy step is one more container to start, so a pod does without it if it can.

use cloudtaser_kube_api::pod::containers;
use k8s_openapi::api::core::v1::{Container, PodSpec};

use super::pod_plan::PodPlan;
use super::target::Target;
use crate::admission::pod::layout::copy_step_index;
use crate::admission::pod::platform;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WrapperSource {
    CopyStep,
    /// The wrapper's image is mounted as it is.
    ImageVolume,
}

impl WrapperSource {
    pub(super) fn choose(
        spec: &PodSpec,
        pod: &PodPlan,
        targets: &[Target<'_>],
        may_mount_image: bool,
    ) -> Self {
        // Only the copy step can make these files.
        let needs_other_files = pod.is_direct()
            || targets
                .iter()
                .any(|target| target.keeps_capabilities() || target.plan.lifecycle.interposer);
        // Neither shows in the versions that the nodes report.
        let has_another_runtime = spec.runtime_class_name.is_some()
            || platform::asks_for_a_node_without_daemon_sets(spec);
        // The kubelet reports the pod's address only after such a hook, which waits for the app. An init container gets
        // the address reported first, for a network policy or a broker that goes by it.
        let needs_early_status = containers(spec).any(has_post_start_hook);
        // Many releases of containerd cannot map an image volume's owners.
        let has_own_users = spec.host_users == Some(false);
        if may_mount_image
            && !needs_early_status
            && !has_own_users
            && !needs_other_files
            && !has_another_runtime
            && copy_step_index(spec).is_none()
        {
            Self::ImageVolume
        } else {
            Self::CopyStep
        }
    }
}

fn has_post_start_hook(container: &Container) -> bool {
    container
        .lifecycle
        .as_ref()
        .is_some_and(|hooks| hooks.post_start.is_some())
}
