//! CloudTaser's custom resources as types, and what its parts share in using the API server.
//! The definitions in `packaging/` are generated from them.

pub mod annotations;
pub mod cluster_config;
pub mod config;
pub mod events;
pub mod expansion;
pub mod kubeconfig;
pub mod link;
pub mod node;
pub mod pod;

mod calls;

pub use calls::{
    CallError, DISCOVERY, SIGNING_KEYS, call, is_enrolled, list_in_pages, public_document,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use kube::CustomResourceExt;

/// Where the operator runs unless told otherwise.
pub const DEFAULT_NAMESPACE: &str = "cloudtaser-system";
pub const OPERATOR_ACCOUNT: &str = "cloudtaser-operator";

pub fn definitions() -> Vec<CustomResourceDefinition> {
    let mut all = vec![
        config::CloudTaserConfig::crd(),
        link::CloudTaserLink::crd(),
        node::CloudTaserNode::crd(),
        cluster_config::ClusterCloudTaserConfig::crd(),
    ];
    // The API server drops an empty list, which GitOps tools would report as drift.
    all.iter_mut()
        .for_each(|definition| definition.spec.names.short_names = None);
    all
}

/// A condition that keeps its time from `before` for as long as its status stays the same.
pub fn condition(
    name: &str,
    holds: bool,
    (reason, message): (&str, String),
    of: &ObjectMeta,
    before: &[Condition],
) -> Condition {
    let status = if holds { "True" } else { "False" };
    let unchanged = before
        .iter()
        .find(|it| it.type_ == name && it.status == status);
    Condition {
        type_: name.into(),
        status: status.into(),
        reason: reason.into(),
        message,
        observed_generation: of.generation,
        last_transition_time: unchanged.map_or_else(
            || Time(Timestamp::now()),
            |it| it.last_transition_time.clone(),
        ),
    }
}
