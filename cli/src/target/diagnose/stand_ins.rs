//! Reads what the operator has found about each stand-in.

use std::collections::BTreeSet;

use anyhow::Result;
use cloudtaser_host::output::counted;
use cloudtaser_kube_api::stand_in::{CloudTaserSecret, IN_ETCD, PODS_CURRENT, READY};
use cloudtaser_kube_api::{call, is_url_safe_name, secret_references};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tracing::debug;

use crate::checks::{Check, State};
use crate::target::cluster::Cluster;
use crate::target::stand_in_list::list_stand_ins;

/// One check for each stand-in that needs a look, and one for all the others.
pub async fn check_all(cluster: &Cluster) -> Result<Vec<Check>> {
    let mut checks = list_stand_ins(&cluster.api(), |stand_in| check(cluster, &stand_in)).await?;
    let count = checks.len();
    checks.retain(|check| check.state != State::Ok);
    if checks.len() < count {
        let finding = format!(
            "{} ready, with no Secret left",
            counted(count - checks.len(), "stand-in")
        );
        checks.push(Check::ok("stand-ins", finding));
    }
    Ok(checks)
}

/// Each is `NAMESPACE/NAME`.
pub async fn names(cluster: &Cluster) -> Result<BTreeSet<String>> {
    Ok(
        list_stand_ins(&cluster.api(), |stand_in| full_name(&stand_in))
            .await?
            .into_iter()
            .collect(),
    )
}

/// Returns nothing where there is none of that name, or the user may not read it.
pub async fn find(cluster: &Cluster, namespace: &str, name: &str) -> Option<CloudTaserSecret> {
    if name.is_empty() || !is_url_safe_name(name) {
        return None;
    }
    match call(cluster.api_in(namespace).get_opt(name)).await {
        Ok(found) => found,
        Err(error) => {
            debug!(name, status = error.status, "cannot read a stand-in");
            None
        }
    }
}

/// The first stand-in that a pod refers to, and so has not been served.
pub async fn unserved_in(cluster: &Cluster, pod: &Pod) -> Option<String> {
    let namespace = pod.namespace()?;
    for name in secret_references::in_pod(pod.spec.as_ref()?) {
        if find(cluster, &namespace, name).await.is_some() {
            return Some(name.into());
        }
    }
    None
}

pub fn check(cluster: &Cluster, stand_in: &CloudTaserSecret) -> Check {
    let part = format!("stand-in {}", full_name(stand_in));
    let status = stand_in.status.clone().unwrap_or_default();
    if status.observed_generation != stand_in.metadata.generation {
        return Check::warning(
            part,
            "the operator has not looked at it yet",
            format!("See: {}", cluster.command("status")),
        );
    }
    let message_if = |name: &str, state: &str| {
        let mut conditions = status.conditions.iter();
        let found =
            conditions.find(|condition| condition.type_ == name && condition.status == state);
        found.map(|condition| condition.message.trim_end_matches('.'))
    };
    let in_its_namespace = |words: &str| {
        cluster.kubectl(&format!(
            "-n {} {words}",
            stand_in.namespace().unwrap_or_default()
        ))
    };
    if let Some(message) = message_if(READY, "False") {
        return Check::failed_with_message(part, message, "Correct the stand-in.");
    }
    if let Some(message) = message_if(PODS_CURRENT, "False") {
        return Check::warning(
            part,
            message,
            format!("Run: {}", in_its_namespace("rollout restart WORKLOAD")),
        );
    }
    if message_if(IN_ETCD, "True").is_some() {
        let delete = in_its_namespace(&format!("delete secret {}", stand_in.name_any()));
        return Check::warning(
            part,
            "its Secret still rests in etcd",
            format!("Unless an Ingress or a program reads it through the API: {delete}"),
        );
    }
    Check::ok(
        part,
        format!(
            "it is ready, and serves {}",
            counted(status.workloads.len(), "workload")
        ),
    )
}

fn full_name(stand_in: &CloudTaserSecret) -> String {
    format!(
        "{}/{}",
        stand_in.namespace().unwrap_or_default(),
        stand_in.name_any()
    )
}
