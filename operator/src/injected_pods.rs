//! The leader's one watch of injected pods.

use std::pin::pin;
use std::time::Duration;

use cloudtaser_kube_api::annotations::{CLUSTER_KEY, INJECTED_LABEL};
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

/// No pod is kept, so this bounds the memory of a relist.
const PAGE_SIZE: u32 = 100;
/// While replicas with the old key still answer, the webhook refuses the new one.
const RETRY: Duration = Duration::from_secs(10);

pub async fn run(api: Client, cluster_key: PublicKey) {
    loop {
        let injected = watcher::Config::default()
            .labels(INJECTED_LABEL)
            .page_size(PAGE_SIZE);
        let mut changes = pin!(
            watcher(Api::<Pod>::all(api.clone()), injected)
                .default_backoff()
                .applied_objects()
        );
        let mut list_again_at = None;
        loop {
            let change = tokio::select! {
                biased;
                Some(change) = changes.next() => change,
                () = sleep_until(list_again_at.unwrap_or_else(Instant::now)), if list_again_at.is_some() => break,
                else => break,
            };
            let Ok(pod) =
                change.inspect_err(|error| tracing::warn!("cannot watch injected pods: {error}"))
            else {
                continue;
            };
            failure_events::repeat(&api, &pod).await;
            // One that is gone, or whose namespace is no longer enrolled, is not ours to mend.
            if let Err(error) = tell_the_key(&api, &pod, cluster_key).await
                && !matches!(error.status, Some(404 | 422))
                && list_again_at.replace(Instant::now() + RETRY).is_none()
            {
                tracing::warn!(
                    "cannot give the pod {} the new cluster key yet: {error}",
                    pod.name_any()
                );
            }
        }
    }
}

/// The kubelet copies the annotation into the file that the wrapper reads for each connection.
async fn tell_the_key(api: &Client, pod: &Pod, cluster_key: PublicKey) -> Result<(), CallError> {
    let key = cluster_key.to_string();
    if pod
        .annotations()
        .get(CLUSTER_KEY)
        .is_none_or(|known| *known == key)
    {
        return Ok(());
    }
    let pods = Api::<Pod>::namespaced(api.clone(), &pod.namespace().unwrap_or_default());
    let patch = Patch::Merge(json!({ "metadata": { "annotations": { CLUSTER_KEY: key } } }));
    call(pods.patch(&pod.name_any(), &PatchParams::default(), &patch))
        .await
        .map(drop)
}
