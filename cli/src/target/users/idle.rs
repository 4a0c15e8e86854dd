//! Finds the workloads that would use a path, and have no pod at present, such as a CronJob.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use cloudtaser_host::note;
use cloudtaser_kube_api::is_enrolled;
use cloudtaser_protocol::Label;
use cloudtaser_protocol::text::printable;
use jiff::Timestamp;

use super::pod_use::{PodUse, Question};
use crate::concurrently::concurrently;
use crate::target::cluster::Cluster;
use crate::target::workloads::{self, Kind, Workload};

/// They hold no old value, so a failure here only makes the list shorter, and says so.
pub async fn workloads_without_pods(
    cluster: &Cluster,
    namespace: Option<&Label>,
    path: Option<&str>,
    pods: &[PodUse],
) -> Vec<PodUse> {
    let found = async {
        let idle = list_idle(cluster, namespace, pods).await?;
        concurrently(idle, async |workload| {
            anyhow::Ok(use_by(cluster, &workload, path).await)
        })
        .await
    };
    match found.await {
        Ok(found) => found.into_iter().flatten().collect(),
        Err(error) => {
            note!(
                "Workloads without a pod are not listed: {}",
                printable(&format!("{error:#}"))
            );
            Vec::new()
        }
    }
}

async fn list_idle(
    cluster: &Cluster,
    namespace: Option<&Label>,
    pods: &[PodUse],
) -> Result<Vec<Workload>> {
    let listed = BTreeSet::from_iter(
        pods.iter()
            .map(|pod| (pod.namespace.clone(), pod.workload.clone())),
    );
    let if_idle = |workload: Workload| {
        let has_pods = [
            "/status/replicas",
            "/status/currentNumberScheduled",
            "/status/active",
        ]
        .iter()
        .any(|name| {
            // A CronJob lists its running Jobs, where the others have a count.
            let running = workload.field(name);
            running.as_i64() > Some(0) || running.as_array().is_some_and(|jobs| !jobs.is_empty())
        });
        let is_listed = listed.contains(&(workload.namespace.to_string(), name_of(&workload)));
        if workload.kind == Kind::Pod || has_pods || is_listed {
            None
        } else {
            Some(workload)
        }
    };
    let mut enrolled = BTreeMap::new();
    let mut idle = Vec::new();
    for workload in workloads::list(&cluster.client, namespace, if_idle).await? {
        if !enrolled.contains_key(&workload.namespace) {
            let answer = is_enrolled(&cluster.client, workload.namespace.as_str()).await?;
            enrolled.insert(workload.namespace.clone(), answer);
        }
        if enrolled.get(&workload.namespace) == Some(&true) {
            idle.push(workload);
        }
    }
    Ok(idle)
}

/// Only admission knows what its config and its stand-ins come to, so a dry run asks it.
async fn use_by(cluster: &Cluster, workload: &Workload, path: Option<&str>) -> Option<PodUse> {
    let pod = match workload.try_pod(&cluster.client).await? {
        Ok(pod) => pod,
        Err(error) => {
            note!(
                "{}",
                printable(&format!(
                    "{workload} has no pod, and a dry run cannot show its paths: {error}"
                ))
            );
            return None;
        }
    };
    let question = Question {
        first_check: None,
        changed_at: Timestamp::MAX,
    };
    Some(PodUse {
        name: String::new(),
        workload: name_of(workload),
        ..PodUse::of(&pod, path, question)?
    })
}

fn name_of(workload: &Workload) -> String {
    format!(
        "{}/{}",
        workload.kind.name().to_ascii_lowercase(),
        workload.name()
    )
}
