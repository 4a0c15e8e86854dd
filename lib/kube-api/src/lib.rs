//! CloudTaser's custom resources as types, and what its parts share in using the API server.
//! The definitions in `packaging/` are generated from them.

pub mod annotations;
pub mod certificate;
pub mod cluster_config;
pub mod cluster_stand_in;
pub mod config;
pub mod container_paths;
pub mod events;
pub mod exec_windows;
pub mod expansion;
pub mod kubeconfig;
pub mod link;
pub mod node;
pub mod node_service;
pub mod pod;
pub mod pulls;
pub mod secret_references;
pub mod shield;
pub mod stand_in;
pub mod versions;

mod calls;

pub use calls::{
    CallError, DISCOVERY, SIGNING_KEYS, call, enrols, is_enrolled, is_url_safe_name, list_in_pages,
    public_document,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use kube::CustomResourceExt;

/// Where the operator runs unless told otherwise.
pub const DEFAULT_NAMESPACE: &str = "cloudtaser-system";
pub const OPERATOR_ACCOUNT: &str = "cloudtaser-operator";

pub fn definitions() -> Vec<CustomResourceDefinition> {
    let mut definitions = vec![
        config::CloudTaserConfig::crd(),
        link::CloudTaserLink::crd(),
        node::CloudTaserNode::crd(),
        cluster_config::ClusterCloudTaserConfig::crd(),
        stand_in::definition(),
        cluster_stand_in::ClusterCloudTaserSecret::crd(),
    ];
    for definition in &mut definitions {
        // The API server drops an empty list, which GitOps tools would report as drift.
        definition.spec.names.short_names = None;
    }
    definitions
}

/// Makes a condition for `object`. It keeps its time from `before` for as long as its status stays the same.
pub fn condition(
    name: &str,
    holds: bool,
    explanation: (&str, String),
    object: &ObjectMeta,
    before: &[Condition],
) -> Condition {
    let status = if holds { "True" } else { "False" };
    condition_with_status(name, status, explanation, object, before)
}

/// The same, for a condition that can also be `Unknown`.
pub fn condition_with_status(
    name: &str,
    status: &str,
    (reason, message): (&str, String),
    object: &ObjectMeta,
    before: &[Condition],
) -> Condition {
    let unchanged = before
        .iter()
        .find(|earlier| earlier.type_ == name && earlier.status == status);
    let last_transition_time = match unchanged {
        Some(earlier) => earlier.last_transition_time.clone(),
        None => Time(Timestamp::now()),
    };
    Condition {
        type_: name.into(),
        status: status.into(),
        reason: reason.into(),
        message,
        observed_generation: object.generation,
        last_transition_time,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_keeps_its_time_until_its_status_changes() {
        let ready = |holds, before: &[Condition]| {
            condition(
                "Ready",
                holds,
                ("Reason", String::new()),
                &ObjectMeta::default(),
                before,
            )
        };
        let long_ago = Time(Timestamp::UNIX_EPOCH);
        let before = [Condition {
            last_transition_time: long_ago.clone(),
            ..ready(true, &[])
        }];
        assert_eq!(ready(true, &before).last_transition_time, long_ago);
        assert_ne!(ready(false, &before).last_transition_time, long_ago);
    }
}
