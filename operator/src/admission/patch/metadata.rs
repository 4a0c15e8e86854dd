//! Adds the annotations and the label of an injected pod.

use cloudtaser_kube_api::annotations::{CLUSTER_KEY, EBPF, INJECTED_LABEL, STAND_INS};
use cloudtaser_kube_api::stand_in;
use cloudtaser_protocol::PublicKey;
use kube::api::ObjectMeta;
use serde_json::json;

use super::builder::{Location, PatchBuilder};
use crate::admission::plan::{Injection, PodPlan};
use crate::admission::pod::backups;

pub fn add(
    patch: &mut PatchBuilder,
    metadata: &ObjectMeta,
    injection: &Injection<'_>,
    cluster_key: PublicKey,
) {
    add_for_any_asker(patch, metadata, &injection.pod, cluster_key);
    let annotations = metadata.annotations.clone().unwrap_or_default();
    set(
        patch,
        metadata,
        backups::EXCLUDED,
        backups::exclusions(&annotations),
    );
    if !injection.stand_ins.is_empty() {
        let mut served = stand_in::served_to(metadata);
        for (name, fingerprint) in &injection.stand_ins.fingerprints {
            served.insert(name, fingerprint);
        }
        let entries = served
            .iter()
            .map(|(name, fingerprint)| format!("{name}:{fingerprint}"));
        set(
            patch,
            metadata,
            STAND_INS,
            Vec::from_iter(entries).join(","),
        );
    }
}

/// What a pod needs for the broker to serve it, whether a wrapper or the S3 proxy asks.
pub fn add_for_any_asker(
    patch: &mut PatchBuilder,
    metadata: &ObjectMeta,
    pod: &PodPlan,
    cluster_key: PublicKey,
) {
    set(patch, metadata, CLUSTER_KEY, cluster_key.to_string());
    if pod.is_protected() {
        set(patch, metadata, EBPF, pod.enforcement.as_str().into());
    }
    add_label(patch, metadata);
}

fn set(patch: &mut PatchBuilder, metadata: &ObjectMeta, key: &str, value: String) {
    if metadata
        .annotations
        .as_ref()
        .and_then(|annotations| annotations.get(key))
        != Some(&value)
    {
        patch.add(Location::metadata().at("annotations").at(key), value);
    }
}

fn add_label(patch: &mut PatchBuilder, metadata: &ObjectMeta) {
    let location = Location::metadata().at("labels");
    match &metadata.labels {
        Some(labels) if labels.contains_key(INJECTED_LABEL) => return,
        Some(_) => {}
        None => patch.add(location.clone(), json!({})),
    }
    patch.add(location.at(INJECTED_LABEL), "true");
}
