//! Describes a pod's shielded claim. That goes into the voucher, so a node cannot choose the key, or call a disk new.

use cloudtaser_kube_api::call;
use cloudtaser_kube_api::shield::{self, OPENED, SHIELD, Shield};
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::volume::is_claim_name;
use cloudtaser_protocol::wire::{Claim, VolumeRequest, Voucher};
use cloudtaser_protocol::{Reason, Refusal};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::pod_check::CheckedPod;
use crate::token_review::api_server_unavailable;

/// A grant's `--image` has to hold for every container that gets the files, and a voucher names one image.
const SEVERAL_IMAGES: &str = "(several images)";

/// Returns the pod's claims for a voucher. Its container is the last that mounts the volume.
pub async fn add_claim(
    api: &Client,
    CheckedPod { pod, claims }: CheckedPod,
    request: &VolumeRequest,
) -> Result<Voucher, Refusal> {
    let pod_volume = request.pod_volume.as_str();
    let spec = pod.spec.unwrap_or_default();
    let volume = spec
        .volumes
        .iter()
        .flatten()
        .find(|volume| volume.name == pod_volume);
    let name = volume
        .and_then(|volume| shield::claim_name(&pod.metadata, volume))
        .filter(|name| is_claim_name(name));
    let containers = shield::inline_volume_for(&spec, pod_volume)
        .map(|inline| Vec::from_iter(shield::containers_mounting(&spec, &inline.name)))
        .unwrap_or_default();
    let (Some(name), Some(container)) = (name, containers.last()) else {
        let message = format!(
            "the pod mounts no shielded claim as its volume {}",
            clipped(pod_volume, 63)
        );
        return Err(Reason::ClaimUnusable.refuse(message, ""));
    };

    let in_namespace = Api::<PersistentVolumeClaim>::namespaced(api.clone(), &claims.namespace);
    let found = call(in_namespace.get_opt(&name))
        .await
        .map_err(|error| api_server_unavailable(&error.message))?;
    let claim = describe(&found.unwrap_or_default())
        .map_err(|why| Reason::ClaimUnusable.refuse(format!("the claim {name} {why}"), ""))?;
    if request.has_opened {
        // The API server refuses another UID, so a later claim of that name is not marked.
        let mark =
            json!({ "metadata": { "uid": claim.uid, "annotations": { OPENED: claim.uid } } });
        call(in_namespace.patch_metadata(&name, &PatchParams::default(), &Patch::Merge(mark)))
            .await
            .map_err(|error| api_server_unavailable(&error.message))?;
    }
    let image = if containers
        .iter()
        .all(|other| other.image == container.image)
    {
        container.image.clone().unwrap_or_default()
    } else {
        SEVERAL_IMAGES.into()
    };
    Ok(Voucher {
        container: container.name.clone(),
        image,
        claim: Some(claim),
        ..claims
    })
}

fn describe(claim: &PersistentVolumeClaim) -> Result<Claim, String> {
    let uid = claim.uid().ok_or("does not exist")?;
    let shield =
        Shield::of(&claim.metadata).map_err(|mistake| format!("has a mistake: {mistake}"))?;
    let shield = shield.ok_or_else(|| format!("lacks the annotation {SHIELD}"))?;
    let persistent_volume = claim
        .spec
        .as_ref()
        .and_then(|spec| spec.volume_name.clone());
    Ok(Claim {
        name: claim.name_any(),
        uid,
        key_path: shield.key.to_string(),
        origin: shield::origin_of(claim).into(),
        persistent_volume: persistent_volume.ok_or("is not bound yet")?,
        filesystem: shield.filesystem.name().into(),
    })
}
