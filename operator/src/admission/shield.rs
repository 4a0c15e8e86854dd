//! Makes a shielded claim a block device, and has its pods mount it through our volume plugin.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use cloudtaser_kube_api::shield::{
    SHIELD, SHIELDED_LABEL, Shield, claim_name, container_with_the_device, is_shielded,
};

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{
    PersistentVolumeClaim, PersistentVolumeClaimSpec, Pod, PodSpec, Volume,
};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde_json::json;

use super::cluster::Cluster;
use super::patch;
use super::patch::builder::{Location, PatchBuilder};
use super::request::{Request, read_as};
use super::response::Approval;
use crate::settings::Settings;

/// No cloud attaches more disks to a node.
const MAX_CLAIMS: usize = 256;
const ACCESS_MODES: [&str; 2] = ["ReadWriteOnce", "ReadWriteOncePod"];

pub async fn serve(cluster: &Cluster, settings: &Settings, request: &Request) -> Result<Approval> {
    match request.resource.resource.as_str() {
        "persistentvolumeclaims" => {
            serve_claim(cluster, &request.namespace, &read_as(&request.object)?).await
        }
        "statefulsets" => {
            check_stateful_set(cluster, &request.namespace, &read_as(&request.object)?).await
        }
        "pods" if request.creates_a_pod() => {
            serve_pod(
                cluster,
                settings,
                &request.namespace,
                &read_as(&request.object)?,
            )
            .await
        }
        _ => bail!("this request is not one that the chart sends here"),
    }
}

/// An update passes here too, since a tool that applies the claim's manifest again sets the mode back.
async fn serve_claim(
    cluster: &Cluster,
    namespace: &str,
    claim: &PersistentVolumeClaim,
) -> Result<Approval> {
    if !check_claim(&claim.metadata, claim.spec.as_ref())? {
        return Ok(Approval::default());
    }
    // A pod that is older than its claim was admitted without regard to it.
    let name = claim.name_any();
    if let Some(pod) = cluster
        .pending_pods(namespace, |pod| takes_as_a_device(pod, &name))
        .await?
        .first()
    {
        bail!(
            "the pod {pod} waits for this claim as a raw device, and would write to it in the clear. Delete that pod"
        );
    }
    let mut patch = PatchBuilder::default();
    patch.add(Location::spec().at("volumeMode"), "Block");
    if claim.metadata.labels.is_none() {
        patch.add(Location::metadata().at("labels"), json!({}));
    }
    patch.add(Location::metadata().at("labels").at(SHIELDED_LABEL), "true");
    Ok(Approval {
        patch: patch.finish(),
        ..Approval::default()
    })
}

fn takes_as_a_device(pod: &Pod, claim: &str) -> bool {
    let Some(spec) = &pod.spec else {
        return false;
    };
    spec.volumes.iter().flatten().any(|volume| {
        claim_name(&pod.metadata, volume).as_deref() == Some(claim)
            && container_with_the_device(spec, &volume.name).is_some()
    })
}

/// Returns whether the claim, or its template, is shielded.
fn check_claim(metadata: &ObjectMeta, spec: Option<&PersistentVolumeClaimSpec>) -> Result<bool> {
    if Shield::of(metadata)?.is_none() {
        return Ok(false);
    }
    for mode in spec
        .and_then(|spec| spec.access_modes.as_ref())
        .into_iter()
        .flatten()
    {
        ensure!(
            ACCESS_MODES.contains(&mode.as_str()),
            "a shielded claim cannot be {mode}, since two nodes would corrupt its file system. Use ReadWriteOnce"
        );
    }
    Ok(true)
}

/// A StatefulSet takes over the claims of an earlier one as they are, so their data would stay in the clear. It may be
/// scaled up later, so each ordinal counts.
async fn check_stateful_set(
    cluster: &Cluster,
    namespace: &str,
    set: &StatefulSet,
) -> Result<Approval> {
    let spec = set.spec.as_ref().context("the StatefulSet has no spec")?;
    for template in spec.volume_claim_templates.iter().flatten() {
        if !check_claim(&template.metadata, template.spec.as_ref())? {
            continue;
        }
        let prefix = format!("{}-{}-", template.name_any(), set.name_any());
        let is_of_the_template = |name: &str| {
            name.strip_prefix(&prefix)
                .is_some_and(|ordinal| ordinal.parse::<u32>().is_ok())
        };
        if let Some(plain) = cluster
            .plain_claims(namespace, is_of_the_template)
            .await?
            .first()
        {
            bail!(
                "the claim {plain} exists without {SHIELD}, and the StatefulSet would use it as it is. Move its data with: cloudtaser-cli target shield-copy"
            );
        }
    }
    Ok(Approval::default())
}

async fn serve_pod(
    cluster: &Cluster,
    settings: &Settings,
    namespace: &str,
    pod: &Pod,
) -> Result<Approval> {
    let spec = pod.spec.as_ref().context("the pod has no spec")?;
    let shielded = shielded_volumes(cluster, namespace, spec).await?;
    if shielded.is_empty() {
        return Ok(Approval::default());
    }
    for volume in &shielded {
        if let Some(container) = container_with_the_device(spec, &volume.name) {
            bail!(
                "the container {} would write to the disk of the shielded volume {} in the clear. Use volumeMounts",
                container.name,
                volume.name
            );
        }
    }
    let limits = cluster.container_limits(namespace).await?;
    Ok(Approval {
        patch: patch::shield::build(spec, &shielded, &limits, &settings.wrapper),
        ..Approval::default()
    })
}

async fn shielded_volumes<'a>(
    cluster: &Cluster,
    namespace: &str,
    spec: &'a PodSpec,
) -> Result<Vec<&'a Volume>> {
    let volumes = spec.volumes.as_deref().unwrap_or_default();
    let named_claim = |volume: &Volume| {
        volume
            .persistent_volume_claim
            .as_ref()
            .map(|source| source.claim_name.clone())
    };
    let names = BTreeSet::from_iter(volumes.iter().filter_map(named_claim));
    ensure!(
        names.len() <= MAX_CLAIMS,
        "the pod has more than {MAX_CLAIMS} claims"
    );
    let claims = cluster.claims(namespace, &names).await?;
    let shielded_names = BTreeSet::from_iter(
        claims
            .into_iter()
            .filter(is_shielded)
            .filter_map(|claim| claim.name),
    );

    let mut shielded = Vec::new();
    for volume in volumes {
        let template = volume
            .ephemeral
            .as_ref()
            .and_then(|source| source.volume_claim_template.as_ref());
        let is_shielded = match template {
            Some(template) => check_claim(
                &template.metadata.clone().unwrap_or_default(),
                Some(&template.spec),
            )?,
            None => named_claim(volume).is_some_and(|name| shielded_names.contains(&name)),
        };
        if is_shielded {
            shielded.push(volume);
        }
    }
    Ok(shielded)
}
