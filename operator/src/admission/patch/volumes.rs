//! Adds the wrapper's volumes to a pod, and makes each container's mounts of them.

use cloudtaser_kube_api::annotations::{CHECK, CLUSTER_KEY, REISSUE};
use cloudtaser_protocol::POD_TOKEN_AUDIENCE;
use cloudtaser_protocol::launch::{CHECK_FILE, REISSUE_FILE};
use k8s_openapi::api::core::v1::{Container, PodSpec};
use serde_json::{Value, json};

use super::builder::{Location, PatchBuilder};
use crate::admission::plan::{Folder, Injection, Target, WrapperSource};
use crate::admission::pod::layout::{
    CAPABLE_VOLUME, IDENTITY_FOLDER, IDENTITY_VOLUME, RUN_FOLDER, RUN_VOLUME, WRAPPER_FOLDER,
    WRAPPER_VOLUME, has_volume, mounts_wrapper_image,
};
use crate::settings::Wrapper;

const DAY_SECONDS: i64 = 24 * 3600;
/// Kubernetes issues no shorter token.
const MIN_TOKEN_SECONDS: i64 = 600;
/// The kubelet looks at a pod's volumes at least this often.
const KUBELET_SYNC_SECONDS: i64 = 90;
/// The API server's default.
const DEFAULT_GRACE_SECONDS: i64 = 30;

/// Another webhook may have added a container that needs the copy step, or the pod may be a copy of an older one.
pub fn replace_wrapper_volume(
    patch: &mut PatchBuilder,
    spec: &PodSpec,
    source: WrapperSource,
    wrapper: &Wrapper,
) {
    let mut volumes = spec.volumes.iter().flatten();
    if let Some(index) = volumes.position(|volume| volume.name == WRAPPER_VOLUME)
        && mounts_wrapper_image(spec) != (source == WrapperSource::ImageVolume)
    {
        let location = Location::spec().at("volumes").at(index);
        patch.remove(location.clone());
        patch.add(location, wrapper_volume(source, wrapper));
    }
}

pub fn add(patch: &mut PatchBuilder, spec: &PodSpec, injection: &Injection<'_>, wrapper: &Wrapper) {
    let targets = &injection.targets;
    let mut missing = Vec::new();
    if !has_volume(spec, WRAPPER_VOLUME) {
        missing.push(wrapper_volume(injection.wrapper_source, wrapper));
    }
    if !has_volume(spec, IDENTITY_VOLUME) {
        let has_stand_ins = targets
            .iter()
            .any(|target| target.plan.stand_ins_setting.is_some());
        missing.push(identity_volume(spec, has_stand_ins));
    }
    if !has_volume(spec, RUN_VOLUME) {
        // An app may write in a folder that has secret files, so only the pod's own memory limit bounds this volume.
        missing.push(json!({ "name": RUN_VOLUME, "emptyDir": { "medium": "Memory" } }));
    }
    if targets.iter().any(Target::keeps_capabilities) && !has_volume(spec, CAPABLE_VOLUME) {
        missing.push(volume_for_a_wrapper(CAPABLE_VOLUME));
    }
    patch.append(
        Location::spec().at("volumes"),
        spec.volumes.as_deref(),
        missing,
    );
}

pub fn mounts_for(target: &Target<'_>) -> Vec<Value> {
    let wrapper_volume = if target.keeps_capabilities() {
        CAPABLE_VOLUME
    } else {
        WRAPPER_VOLUME
    };
    let mut mounts = vec![
        read_only_mount(wrapper_volume, WRAPPER_FOLDER),
        read_only_mount(IDENTITY_VOLUME, IDENTITY_FOLDER),
        run_mount(target.container),
    ];
    for folder in &target.plan.folders {
        mounts.push(folder_mount(target.container, folder));
    }
    mounts
}

pub fn read_only_mount(volume: &str, folder: &str) -> Value {
    json!({ "name": volume, "mountPath": folder, "readOnly": true })
}

/// Mounts only the container's own part of the run volume.
pub fn run_mount(container: &Container) -> Value {
    json!({ "name": RUN_VOLUME, "mountPath": RUN_FOLDER, "subPath": container.name })
}

fn folder_mount(container: &Container, folder: &Folder) -> Value {
    let part = format!("{}/{}", container.name, folder.part);
    json!({ "name": RUN_VOLUME, "mountPath": folder.path, "subPath": part, "readOnly": folder.is_read_only })
}

fn wrapper_volume(source: WrapperSource, wrapper: &Wrapper) -> Value {
    match source {
        WrapperSource::CopyStep => volume_for_a_wrapper(WRAPPER_VOLUME),
        WrapperSource::ImageVolume => {
            json!({ "name": WRAPPER_VOLUME, "image": { "reference": wrapper.image, "pullPolicy": wrapper.pull_policy } })
        }
    }
}

fn volume_for_a_wrapper(name: &str) -> Value {
    json!({ "name": name, "emptyDir": { "medium": "Memory", "sizeLimit": "16Mi" } })
}

pub fn identity_volume(spec: &PodSpec, may_have_stand_ins: bool) -> Value {
    let token = json!({ "path": "token", "audience": POD_TOKEN_AUDIENCE, "expirationSeconds": token_seconds(spec) });
    let mut items = vec![
        annotation_as_file(CLUSTER_KEY, "cluster-key"),
        annotation_as_file(CHECK, CHECK_FILE),
    ];
    if may_have_stand_ins {
        items.push(annotation_as_file(REISSUE, REISSUE_FILE));
    }
    let sources = json!([{ "serviceAccountToken": token }, { "downwardAPI": { "items": items } }]);
    json!({ "name": IDENTITY_VOLUME, "projected": { "sources": sources } })
}

fn annotation_as_file(annotation: &str, file: &str) -> Value {
    json!({ "path": file, "fieldRef": { "fieldPath": format!("metadata.annotations['{annotation}']") } })
}

/// The kubelet replaces a token when a fifth of its life is left or after a day, and not at all once the pod is
/// terminating. What is left then has to cover the grace period, in which leases are renewed and at last revoked.
fn token_seconds(spec: &PodSpec) -> i64 {
    let grace = spec
        .termination_grace_period_seconds
        .unwrap_or(DEFAULT_GRACE_SECONDS);
    let needed = grace.clamp(0, 365 * DAY_SECONDS) + KUBELET_SYNC_SECONDS;
    let if_replaced_at_a_fifth = 5 * needed;
    let if_replaced_after_a_day = needed + DAY_SECONDS;
    if_replaced_at_a_fifth
        .min(if_replaced_after_a_day)
        .max(MIN_TOKEN_SECONDS)
}
