//! Has a controller make a pod again that was admitted before its shielded claim existed, and so can never start.

use std::pin::pin;
use std::time::Duration;

use cloudtaser_kube_api::pod::controller_of;
use cloudtaser_kube_api::shield::{SHIELDED_LABEL, claims_mounted_directly, is_shielded};
use cloudtaser_kube_api::{CallError, call, list_in_pages};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::api::{DeleteParams, EvictParams, ListParams, Preconditions};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::time::sleep;

const PAGE_SIZE: u32 = 100;
const ATTEMPTS: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// A claim changes again when it is bound, which catches a pod that was still in admission when the claim was made.
pub async fn run(api: Client) {
    let shielded = watcher::Config::default()
        .labels(SHIELDED_LABEL)
        .page_size(PAGE_SIZE);
    let mut claims = pin!(
        watcher(Api::<PersistentVolumeClaim>::all(api.clone()), shielded)
            .default_backoff()
            .applied_objects()
    );
    while let Some(change) = claims.next().await {
        match change {
            Ok(claim) if is_shielded(&claim.metadata) => replace_with_retries(&api, &claim).await,
            Ok(_) => {}
            Err(error) => tracing::warn!("cannot watch the shielded claims: {error}"),
        }
    }
}

async fn replace_with_retries(api: &Client, claim: &PersistentVolumeClaim) {
    for _ in 0..ATTEMPTS {
        let Err(error) = replace_older_pods(api, claim).await else {
            return;
        };
        tracing::warn!(
            "cannot replace the pods that are older than the claim {}: {error}",
            claim.name_any()
        );
        sleep(RETRY_PAUSE).await;
    }
}

/// No disruption budget holds up the eviction of a pod that is pending.
async fn replace_older_pods(api: &Client, claim: &PersistentVolumeClaim) -> Result<(), CallError> {
    let namespace = claim.namespace().unwrap_or_default();
    let pods = Api::<Pod>::namespaced(api.clone(), &namespace);
    let if_stuck = |pod: Pod| {
        let is_stuck = controller_of(&pod.metadata).is_some()
            && pod.metadata.deletion_timestamp.is_none()
            && claims_mounted_directly(&pod).contains(&claim.name_any());
        is_stuck.then(|| (pod.name_any(), pod.uid()))
    };
    for (name, uid) in list_in_pages(
        &pods,
        ListParams::default().fields("status.phase=Pending"),
        if_stuck,
    )
    .await?
    {
        let only_that_pod = DeleteParams::default().preconditions(Preconditions {
            uid,
            resource_version: None,
        });
        call(pods.evict(
            &name,
            &EvictParams {
                delete_options: Some(only_that_pod),
                ..EvictParams::default()
            },
        ))
        .await?;
        tracing::info!(
            namespace,
            pod = name,
            "evicted a pod that is older than its shielded claim"
        );
    }
    Ok(())
}
