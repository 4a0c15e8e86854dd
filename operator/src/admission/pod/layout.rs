//! The names of what injection adds to a pod, and how admission recognises those parts again.

use anyhow::{Result, ensure};
use cloudtaser_kube_api::pod::setting;
use cloudtaser_protocol::launch::{
    BROKER, COPY_STEP, DISK_STEP, FOLDER_STEP_PREFIX, SETTING_PREFIX, STAND_INS,
    SUB_PATH_STEP_PREFIX, WRAPPER_PATH,
};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, Volume};

/// This is the wrapper's image, or else the copy step puts the wrapper here.
pub const WRAPPER_VOLUME: &str = "cloudtaser";
pub const WRAPPER_FOLDER: &str = "/cloudtaser";
/// Takes the place of [`WRAPPER_VOLUME`] in a container whose wrapper keeps capabilities.
pub const CAPABLE_VOLUME: &str = "cloudtaser-capable";
/// Holds the pod's token and the cluster key.
pub const IDENTITY_VOLUME: &str = "cloudtaser-identity";
/// It is not under /var/run, where an app's own read-only volume may be in the way.
pub const IDENTITY_FOLDER: &str = "/cloudtaser-identity";
/// The wrappers write here. Each container mounts only its own part, and mounts parts of that once more over the
/// folders that have secret files.
pub const RUN_VOLUME: &str = "cloudtaser-run";
pub const RUN_FOLDER: &str = "/cloudtaser-run";
/// With a number after it, this names a volume with the sources that shared a projected volume with a stand-in.
pub const SOURCES_VOLUME_PREFIX: &str = "cloudtaser-sources-";
/// Each of those is mounted in here, under its name.
pub const SOURCES_FOLDER: &str = "/cloudtaser-sources";

pub const MEMORY_VOLUMES: [&str; 3] = [WRAPPER_VOLUME, CAPABLE_VOLUME, RUN_VOLUME];

/// It looks at the volumes, because nobody can edit those, unlike labels and annotations.
pub fn is_injected(pod: &Pod) -> bool {
    pod.spec
        .as_ref()
        .is_some_and(|spec| has_volume(spec, IDENTITY_VOLUME))
}

/// The wrapper need not be the command's first word, since another injector may have put its own in front.
pub fn is_wrapped(container: &Container) -> bool {
    let mut variables = container.env.iter().flatten();
    let has_settings =
        variables.any(|variable| variable.name.strip_prefix(SETTING_PREFIX) == Some(BROKER));
    let mut words = container.command.iter().chain(&container.args).flatten();
    has_settings && words.any(|word| word == WRAPPER_PATH)
}

pub fn has_served_stand_ins(container: &Container) -> bool {
    is_wrapped(container) && !setting(container, STAND_INS).is_empty()
}

/// Whether a container's name is that of an init container which injection adds.
pub fn is_our_step(name: &str) -> bool {
    name == COPY_STEP
        || name == DISK_STEP
        || name.starts_with(FOLDER_STEP_PREFIX)
        || name.starts_with(SUB_PATH_STEP_PREFIX)
}

/// The copy step's index among the init containers.
pub fn copy_step_index(spec: &PodSpec) -> Option<usize> {
    init_containers(spec)
        .iter()
        .position(|container| container.name == COPY_STEP)
}

pub fn mounts_wrapper_image(spec: &PodSpec) -> bool {
    spec.volumes.iter().flatten().any(is_wrapper_image)
}

fn is_wrapper_image(volume: &Volume) -> bool {
    volume.name == WRAPPER_VOLUME && volume.image.is_some()
}

pub fn init_containers(spec: &PodSpec) -> &[Container] {
    spec.init_containers.as_deref().unwrap_or_default()
}

pub fn has_volume(spec: &PodSpec, name: &str) -> bool {
    spec.volumes
        .iter()
        .flatten()
        .any(|volume| volume.name == name)
}

/// Refuses a volume of the pod's own that has one of our names, because it would be taken for ours.
pub fn check_volume_names(spec: &PodSpec) -> Result<()> {
    for volume in spec.volumes.iter().flatten() {
        let name = volume.name.as_str();
        let misuses_our_name = if name == IDENTITY_VOLUME {
            volume.projected.is_none()
        } else if is_wrapper_image(volume) {
            !has_volume(spec, IDENTITY_VOLUME)
        } else {
            MEMORY_VOLUMES.contains(&name) && !is_in_memory(volume)
        };
        ensure!(
            !misuses_our_name,
            "the wrapper needs the volume name {name}. Rename the pod's own"
        );
    }
    Ok(())
}

fn is_in_memory(volume: &Volume) -> bool {
    volume
        .empty_dir
        .as_ref()
        .is_some_and(|source| source.medium.as_deref() == Some("Memory"))
}
