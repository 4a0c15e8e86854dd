//! Finds what is left to do about a plan's Secrets once their workloads have moved.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use cloudtaser_kube_api::{call, list_in_pages};
use cloudtaser_protocol::Label;
use k8s_openapi::api::core::v1::{Pod, PodSpec, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::ListParams;
use serde::Serialize;

use super::readers::{self, Readers};
use super::{references, stand_ins};
use crate::plan::{self, Plan};
use crate::target::cluster::Cluster;
use crate::target::workloads::{self, NOT_ENDED, Workload};

/// Deleting any other owner, such as a database's object, would take more than the Secret away.
const ONLY_WRITE_A_SECRET: [&str; 3] = ["ExternalSecret", "SealedSecret", "VaultStaticSecret"];

/// The Secrets that still exist, and that no pod gets. Each is `NAMESPACE/NAME`.
#[derive(Default, Serialize)]
pub struct Leftovers {
    /// Nothing reads or writes these.
    pub unused_secrets: Vec<String>,
    /// Nothing reads these. Each has the object that would write it again.
    pub rewritten_secrets: BTreeMap<String, String>,
    pub must_stay: Readers,
    /// The revisions that have a value, by `NAMESPACE/NAME` of their own Secrets.
    pub helm_history: BTreeSet<String>,
}

pub async fn find(
    cluster: &Cluster,
    plan: &Plan,
    unmoved_workloads: &[String],
) -> Result<Leftovers> {
    let candidates = secrets_that_no_pod_uses(cluster, plan, unmoved_workloads).await?;
    let secrets = Vec::from_iter(candidates.iter().map(|(secret, _)| *secret));
    let mut leftovers = Leftovers {
        must_stay: readers::find(cluster, &secrets).await?,
        ..Leftovers::default()
    };
    for (secret, owner) in candidates {
        let name = secret.to_string();
        let revisions = secret.helm_history.iter();
        leftovers
            .helm_history
            .extend(revisions.map(|revision| format!("{}/{revision}", secret.namespace)));
        match (&secret.written_by, owner) {
            _ if leftovers.must_stay.contains_key(&name) => {}
            (Some(writer), _) => _ = leftovers.rewritten_secrets.insert(name, writer.clone()),
            (
                None,
                Some(OwnerReference {
                    kind, name: owner, ..
                }),
            ) if ONLY_WRITE_A_SECRET.contains(&kind.as_str()) => {
                let writer = format!("{}/{owner}", kind.to_lowercase());
                leftovers.rewritten_secrets.insert(name, writer);
            }
            (
                None,
                Some(OwnerReference {
                    kind, name: owner, ..
                }),
            ) => {
                let reason =
                    format!("it belongs to the {kind} {owner}, which would write it again");
                leftovers.must_stay.entry(name).or_default().insert(reason);
            }
            (None, None) => leftovers.unused_secrets.push(name),
        }
    }
    Ok(leftovers)
}

/// Returns each with its owner.
async fn secrets_that_no_pod_uses<'a>(
    cluster: &Cluster,
    plan: &'a Plan,
    unmoved_workloads: &[String],
) -> Result<Vec<(&'a plan::Secret, Option<OwnerReference>)>> {
    let unmoved_workloads = BTreeSet::from_iter(unmoved_workloads);
    let mut still_needed = BTreeSet::new();
    for workload in &plan.workloads {
        if unmoved_workloads.contains(&workload.to_string()) {
            still_needed.extend(workload.secret_names());
        }
    }

    let mut unused = Vec::new();
    let namespaces = BTreeSet::from_iter(plan.workloads.iter().map(|workload| &workload.namespace));
    for namespace in namespaces {
        let needed_by_pods = names_needed_by_pods(cluster, namespace).await?;
        let secrets = cluster.api_in::<Secret>(namespace.as_str());
        for secret in plan
            .secrets
            .iter()
            .filter(|secret| secret.namespace == *namespace)
        {
            if needed_by_pods.contains(&secret.name) || still_needed.contains(&secret.to_string()) {
                continue;
            }
            if let Some(live) = call(secrets.get_metadata_opt(&secret.name)).await? {
                unused.push((secret, live.owner_references().first().cloned()));
            }
        }
    }
    Ok(unused)
}

/// The Secrets that a live pod names, and those that a pod template names and that have no stand-in.
async fn names_needed_by_pods(cluster: &Cluster, namespace: &Label) -> Result<BTreeSet<String>> {
    let stand_ins = stand_ins::list(cluster, namespace.as_str()).await?;
    let of_workload = |workload: Workload| Some(names_in(&workload.pod, &stand_ins));
    let of_pod = |pod: Pod| {
        if pod.metadata.deletion_timestamp.is_some() {
            return None;
        }
        Some(names_in(pod.spec.as_ref()?, &BTreeMap::new()))
    };
    let in_templates = workloads::list(&cluster.client, Some(namespace), of_workload).await?;
    let pods = cluster.api_in(namespace.as_str());
    let in_pods = list_in_pages(&pods, ListParams::default().fields(NOT_ENDED), of_pod).await?;
    Ok(in_templates.into_iter().chain(in_pods).flatten().collect())
}

/// Without those that a stand-in would serve.
fn names_in(pod: &PodSpec, stand_ins: &BTreeMap<String, CloudTaserSecret>) -> BTreeSet<String> {
    let mut names = references::secrets_for_containers(pod);
    names.retain(|name| !stand_ins.contains_key(name));
    let is_unserved = |name: &String| {
        !stand_ins
            .get(name)
            .is_some_and(|stand_in| stand_in.spec.is_for_pulls())
    };
    names.extend(
        references::pull_secrets(pod)
            .into_iter()
            .filter(is_unserved),
    );
    names.extend(references::storage_drivers_secrets(pod));
    names
}
