//! A plan that is complete enough to patch a pod.

use k8s_openapi::api::core::v1::LimitRangeItem;

use super::pod_plan::PodPlan;
use super::stand_ins::PodStandIns;
use super::target::Target;
use super::wrapper_source::WrapperSource;

pub struct Injection<'a> {
    pub pod: PodPlan,
    pub wrapper_source: WrapperSource,
    /// In the pod's order, so init containers come first.
    pub targets: Vec<Target<'a>>,
    pub stand_ins: PodStandIns,
    /// A sysctl is to let the pod bind every port.
    pub opens_low_ports: bool,
    /// What the namespace's LimitRanges demand of each container.
    pub container_limits: Vec<LimitRangeItem>,
}
