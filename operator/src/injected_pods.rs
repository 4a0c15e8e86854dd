//! The leader's one watch of injected pods. It writes Events for failed starts, gives pods a new cluster key, and has
//! the status of their stand-ins updated.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cloudtaser_kube_api::annotations::{CLUSTER_KEY, INJECTED_LABEL, STAND_INS};
use cloudtaser_kube_api::{CallError, call};
use cloudtaser_protocol::PublicKey;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use crate::failure_events;
use crate::stand_ins::Queue;

/// The operator keeps no pod in memory, so this bounds the memory that a listing takes.
const PAGE_SIZE: u32 = 100;
/// The webhook refuses a new key while replicas with the old one still answer, so a failed patch is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(10);
/// A round of the stand-ins lists the namespace's pods. A pod changes several times as it starts, and the API server is
/// busy with that just then, so the round waits.
const PAUSE_BEFORE_A_ROUND: Duration = Duration::from_secs(2);

pub async fn run(api: Client, cluster_key: PublicKey, stand_ins: Arc<Queue>) {
    loop {
        watch_until_retry(&api, cluster_key, &stand_ins).await;
        tracing::debug!("listing the injected pods again");
    }
}

/// Returns when it is time to retry failed patches. The next watch starts with a listing, which brings those pods
/// again.
async fn watch_until_retry(api: &Client, cluster_key: PublicKey, stand_ins: &Queue) {
    let injected = watcher::Config::default()
        .labels(INJECTED_LABEL)
        .page_size(PAGE_SIZE);
    let changes = watcher(Api::<Pod>::all(api.clone()), injected);
    let mut changes = pin!(changes.default_backoff().touched_objects());
    let mut retry_at = None;
    loop {
        let change = tokio::select! {
            biased;
            Some(change) = changes.next() => change,
            () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => return,
            else => return,
        };
        let pod = match change {
            Ok(pod) => pod,
            Err(error) => {
                tracing::warn!("cannot watch injected pods: {error}");
                continue;
            }
        };
        if pod.annotations().contains_key(STAND_INS) {
            stand_ins.add(pod.namespace().unwrap_or_default(), PAUSE_BEFORE_A_ROUND);
        }
        failure_events::write_events(api, &pod).await;
        if let Err(error) = update_cluster_key(api, &pod, cluster_key).await {
            // One warning for each listing is enough.
            if retry_at.is_none() {
                tracing::warn!(
                    "cannot give the pod {} the new cluster key yet: {error}",
                    pod.name_any()
                );
            }
            retry_at = Some(Instant::now() + RETRY_PAUSE);
        }
    }
}

/// The kubelet copies the annotation into the file that the wrapper reads for each connection.
async fn update_cluster_key(
    api: &Client,
    pod: &Pod,
    cluster_key: PublicKey,
) -> Result<(), CallError> {
    let key = cluster_key.to_string();
    let annotated_key = pod.annotations().get(CLUSTER_KEY);
    let has_another_key = annotated_key.is_some_and(|annotated| *annotated != key);
    if !has_another_key {
        return Ok(());
    }
    let pods = Api::<Pod>::namespaced(api.clone(), &pod.namespace().unwrap_or_default());
    let name = pod.name_any();
    let patch = Patch::Merge(json!({ "metadata": { "annotations": { CLUSTER_KEY: key } } }));
    match call(pods.patch(&name, &PatchParams::default(), &patch)).await {
        Ok(_) => tracing::debug!(pod = name, "gave a pod the new cluster key"),
        // The pod is gone, or its namespace is not enrolled any more. Trying again would not help.
        Err(error) if matches!(error.status, Some(404 | 422)) => {
            tracing::debug!(
                pod = name,
                status = error.status,
                "left a pod with its old cluster key"
            );
        }
        Err(error) => return Err(error),
    }
    Ok(())
}
