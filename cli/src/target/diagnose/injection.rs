//! Tells which namespaces and pods get the wrapper, and why a pod did not.

use anyhow::{Context, Result};
use cloudtaser_kube_api::annotations::{ENROL_LABEL, INJECT, INJECTED_LABEL, opts_in};
use cloudtaser_kube_api::list_in_pages;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::ResourceExt;
use kube::api::ListParams;

use crate::checks::Check;
use crate::target::cluster::{Cluster, is_never_injected};

pub fn is_injected(pod: &Pod) -> bool {
    pod.labels().contains_key(INJECTED_LABEL)
}

/// Whether it is injected, or pulls its images with a stand-in.
pub fn is_served(pod: &Pod) -> bool {
    is_injected(pod) || !cloudtaser_kube_api::pulls::served_to(&pod.metadata).is_empty()
}

/// The namespaces whose new pods come to the webhook.
pub async fn enrolled_namespaces(
    cluster: &Cluster,
    operator_namespace: &str,
) -> Result<Vec<String>> {
    let name_if_served = |namespace: Namespace| {
        let name = namespace.name_any();
        let is_being_deleted = namespace.metadata.deletion_timestamp.is_some();
        if is_being_deleted || is_never_injected(&name, operator_namespace) {
            return None;
        }
        Some(name)
    };
    let labelled = ListParams::default().labels(&format!("{ENROL_LABEL}=true"));
    list_in_pages(&cluster.api(), labelled, name_if_served)
        .await
        .context("cannot list the namespaces")
}

/// `stand_in` is one that the pod refers to.
pub fn why_not_injected(
    cluster: &Cluster,
    pod: &Pod,
    stand_in: Option<&str>,
    is_enrolled: bool,
    operator_namespace: &str,
) -> Check {
    let namespace = pod.namespace().unwrap_or_default();
    let name = pod.name_any();
    let part = format!("pod {namespace}/{name}");
    if !opts_in(pod.annotations()) && stand_in.is_none() {
        let fix = format!(
            "Give one of its Secrets a CloudTaserSecret, or put {INJECT}: \"true\" among the annotations of its pod template."
        );
        return Check::failed(part, "it does not ask for secrets", fix);
    }
    if is_never_injected(&namespace, operator_namespace) {
        let finding = format!("pods in {namespace} are never injected");
        return Check::failed(part, finding, "Move it to another namespace.");
    }

    let delete = cluster.kubectl(&format!("-n {namespace} delete pod {name}"));
    let recreate = if pod.owner_references().is_empty() {
        format!("delete it and make it again: {delete}")
    } else {
        format!("have it made again: {delete}")
    };
    if is_enrolled && let Some(stand_in) = stand_in {
        let finding =
            format!("it was made before the stand-in {stand_in}, and refers to the Secret");
        return Check::failed(part, finding, format!("Now {recreate}"));
    }
    if is_enrolled {
        let finding =
            "it was made before its namespace was enrolled, or while CloudTaser was not installed";
        return Check::failed(part, finding, format!("Now {recreate}"));
    }
    let enrol = cluster.kubectl(&format!(
        "label namespace {namespace} {ENROL_LABEL}=true --overwrite"
    ));
    let finding = format!("the namespace {namespace} is not enrolled");
    Check::failed(part, finding, format!("Run `{enrol}`, and then {recreate}"))
}
