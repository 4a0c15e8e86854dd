//! Explains why a pod waits for a shielded claim.

use cloudtaser_kube_api::shield::{self, claims_mounted_directly};
use cloudtaser_kube_api::{call, list_in_pages};
use cloudtaser_protocol::volume::is_claim_name;
use k8s_openapi::api::core::v1::{Event, PersistentVolumeClaim, Pod};
use kube::ResourceExt;
use kube::api::ListParams;
use tracing::debug;

use crate::checks::Check;
use crate::target::cluster::Cluster;

/// What gRPC puts in front of the plugin's own words.
const BEFORE_OUR_WORDS: &str = " desc = ";

/// Returns nothing unless a shielded claim keeps the pod from starting.
pub async fn find(cluster: &Cluster, pod: &Pod) -> Option<Check> {
    let status = pod.status.as_ref()?;
    // The kubelet only makes a pod's sandbox after it has mounted its volumes.
    let has_its_volumes = status.conditions.iter().flatten().any(|condition| {
        condition.type_ == "PodReadyToStartContainers" && condition.status == "True"
    });
    let namespace = pod.namespace()?;
    let part = format!("pod {namespace}/{}", pod.name_any());
    if status.phase.as_deref() == Some("Pending") {
        let claims = cluster.api_in::<PersistentVolumeClaim>(&namespace);
        for name in claims_mounted_directly(pod)
            .iter()
            .filter(|name| is_claim_name(name))
        {
            if call(claims.get_metadata(name))
                .await
                .inspect_err(|error| debug!(claim = name, %error, "cannot read a claim"))
                .is_ok_and(|claim| shield::is_shielded(&claim.metadata))
            {
                let fix = "Check that shield.enabled is on and the namespace is enrolled, and make the pod again.";
                return Some(Check::failed(
                    part,
                    format!("admission has not served it the shielded claim {name}"),
                    fix,
                ));
            }
        }
    }
    let has_ended = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
    if has_its_volumes || has_ended || !has_a_shielded_volume(pod) {
        return None;
    }

    let about_it =
        ListParams::default().fields(&format!("involvedObject.uid={},type=Warning", pod.uid()?));
    let about_a_volume = |event: Event| {
        matches!(
            event.reason.as_deref(),
            Some("FailedMount" | "FailedMapVolume" | "FailedAttachVolume")
        )
        .then_some(event)
    };
    let events = list_in_pages(&cluster.api_in(&namespace), about_it, about_a_volume)
        .await
        .inspect_err(|error| debug!(%error, "cannot list a pod's events"))
        .ok()?;
    let message = events
        .into_iter()
        .max_by_key(|event| event.last_timestamp.clone())?
        .message?;
    let words = message
        .split_once(BEFORE_OUR_WORDS)
        .map_or(message.as_str(), |(_, words)| words);
    let see = format!(
        "See: {}",
        cluster.kubectl(&format!("-n {namespace} describe pod {}", pod.name_any()))
    );
    Some(Check::failed_with_message(
        part,
        &format!("it waits for a volume: {words}"),
        &see,
    ))
}

pub fn has_a_shielded_volume(pod: &Pod) -> bool {
    let mut volumes = pod
        .spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten());
    volumes.any(|volume| shield::served_by(volume).is_some())
}
