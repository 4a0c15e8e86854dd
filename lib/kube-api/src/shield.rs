//! Shielded claims, and what a pod shows of them.

use cloudtaser_protocol::Invalid;
use cloudtaser_protocol::launch::DISK_STEP;
use cloudtaser_protocol::text::trim;
use cloudtaser_protocol::transit::TransitKey;
use cloudtaser_protocol::volume::{DRIVER, Filesystem, POD_VOLUME_ATTRIBUTE};
use cloudtaser_protocol::wire::claim::Origin;
use k8s_openapi::api::core::v1::{Container, PersistentVolumeClaim, Pod, PodSpec, Volume};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use kube::ResourceExt;

use crate::pod::containers;

/// On a claim, it names the Transit key. The API server refuses a change of it.
pub const SHIELD: &str = "cloudtaser.io/shield";
pub const FILESYSTEM: &str = "cloudtaser.io/shield-filesystem";
/// Admission puts this label on such a claim.
pub const SHIELDED_LABEL: &str = "cloudtaser.io/shielded";
/// The broker adds this annotation before the first mount. It has the claim's UID, so a copy of the manifest means nothing.
pub const OPENED: &str = "cloudtaser.io/opened";

pub struct Shield {
    pub key: TransitKey,
    pub filesystem: Filesystem,
}

impl Shield {
    /// Reads the annotations of a claim or its template. Returns nothing for one that is not shielded.
    pub fn of(claim: &ObjectMeta) -> Result<Option<Self>, Invalid> {
        let annotation = |key: &str| Some(trim(claim.annotations.as_ref()?.get(key)?));
        let Some(key) = annotation(SHIELD) else {
            return Ok(None);
        };
        let filesystem = annotation(FILESYSTEM).map(str::parse).transpose();
        Ok(Some(Self {
            key: key
                .parse()
                .map_err(|error| Invalid(format!("{SHIELD}: {error}")))?,
            filesystem: filesystem
                .map_err(|error| Invalid(format!("{FILESYSTEM}: {error}")))?
                .unwrap_or_default(),
        }))
    }
}

pub fn is_shielded(claim: &ObjectMeta) -> bool {
    claim
        .annotations
        .as_ref()
        .is_some_and(|annotations| annotations.contains_key(SHIELD))
}

/// A provisioner names its volume after the claim's UID. So one that a backup tool has put back, or that was kept from an
/// earlier claim, never counts as provisioned for this one.
pub fn origin_of(claim: &PersistentVolumeClaim) -> Origin {
    let (Some(spec), Some(uid)) = (&claim.spec, &claim.metadata.uid) else {
        return Origin::MadeByHand;
    };
    if claim.annotations().get(OPENED) == Some(uid) {
        return Origin::Opened;
    }
    if spec.data_source.is_some() || spec.data_source_ref.is_some() {
        return Origin::Copy;
    }
    let asked_a_provisioner = claim
        .annotations()
        .contains_key("volume.kubernetes.io/storage-provisioner");
    if asked_a_provisioner
        && spec
            .volume_name
            .as_ref()
            .is_some_and(|name| name.ends_with(&format!("-{uid}")))
    {
        return Origin::Provisioned;
    }
    Origin::MadeByHand
}

/// The claim behind one of a pod's volumes. Kubernetes names that of an ephemeral volume after the two.
pub fn claim_name(pod: &ObjectMeta, volume: &Volume) -> Option<String> {
    match (&volume.persistent_volume_claim, &volume.ephemeral) {
        (Some(source), _) => Some(source.claim_name.clone()),
        (None, Some(_)) => Some(format!("{}-{}", pod.name.as_ref()?, volume.name)),
        (None, None) => None,
    }
}

/// The inline volume that admission has added for one of the pod's own.
pub fn inline_volume_for<'a>(spec: &'a PodSpec, pod_volume: &str) -> Option<&'a Volume> {
    spec.volumes
        .iter()
        .flatten()
        .find(|volume| served_by(volume) == Some(pod_volume))
}

/// For one of our inline volumes: the name of the pod's volume with the claim.
pub fn served_by(volume: &Volume) -> Option<&str> {
    let source = volume
        .csi
        .as_ref()
        .filter(|source| source.driver == DRIVER)?;
    Some(
        source
            .volume_attributes
            .as_ref()?
            .get(POD_VOLUME_ATTRIBUTE)?,
    )
}

pub fn containers_mounting<'a>(
    spec: &'a PodSpec,
    volume: &'a str,
) -> impl Iterator<Item = &'a Container> {
    containers(spec).filter(move |container| {
        container
            .volume_mounts
            .iter()
            .flatten()
            .any(|mount| mount.name == volume)
    })
}

/// The container that would get one of a pod's volumes as a raw device, and so past the encryption.
pub fn container_with_the_device<'a>(spec: &'a PodSpec, volume: &str) -> Option<&'a Container> {
    containers(spec).find(|container| {
        let mut devices = container.volume_devices.iter().flatten();
        container.name != DISK_STEP && devices.any(|device| device.name == volume)
    })
}

/// The claims that a pod mounts as they are. If one is shielded, the pod is older than it, and can never start.
pub fn claims_mounted_directly(pod: &Pod) -> Vec<String> {
    let Some(spec) = &pod.spec else {
        return Vec::new();
    };
    let mounted = spec
        .volumes
        .iter()
        .flatten()
        .filter(|volume| containers_mounting(spec, &volume.name).next().is_some());
    mounted
        .filter_map(|volume| claim_name(&pod.metadata, volume))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_empty_disk_made_for_this_very_claim_counts_as_provisioned() {
        let origin = |annotation: &str, spec| {
            let claim = json!({ "metadata": { "uid": "1234", "annotations": { annotation: "x" } }, "spec": spec });
            origin_of(&serde_json::from_value(claim).unwrap())
        };
        let asked = "volume.kubernetes.io/storage-provisioner";
        assert_eq!(
            origin(asked, json!({ "volumeName": "pvc-1234" })),
            Origin::Provisioned
        );
        assert_eq!(
            origin("other", json!({ "volumeName": "pvc-1234" })),
            Origin::MadeByHand
        );
        assert_eq!(
            origin(asked, json!({ "volumeName": "pvc-5678" })),
            Origin::MadeByHand
        );
        let source = json!({ "kind": "VolumeSnapshot", "name": "a" });
        assert_eq!(
            origin(
                asked,
                json!({ "volumeName": "pvc-1234", "dataSourceRef": source })
            ),
            Origin::Copy
        );
    }
}
