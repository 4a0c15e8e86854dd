//! Moves a pod's mounts of each shielded claim to an inline volume of our plugin.
//!
//! The claim's own volume keeps its name, which a StatefulSet checks. The kubelet only attaches a volume that a container
//! uses, so an init container that does nothing takes it as a device.

use cloudtaser_kube_api::shield::{containers_mounting, inline_volume_for};
use cloudtaser_protocol::launch::DISK_STEP;
use cloudtaser_protocol::volume::{DRIVER, POD_VOLUME_ATTRIBUTE};
use json_patch::Patch;
use k8s_openapi::api::core::v1::{LimitRangeItem, PodSpec, Volume};
use serde_json::{Value, json};

use super::builder::{Location, PatchBuilder};
use super::{resources, steps};
use crate::admission::pod::layout::{has_volume, init_containers};
use crate::settings::Wrapper;

/// It adds only what is missing, so the API server can call admission again.
pub fn build(
    spec: &PodSpec,
    shielded: &[&Volume],
    limits: &[LimitRangeItem],
    wrapper: &Wrapper,
) -> Patch {
    let mut patch = PatchBuilder::default();
    let mut free_names = (0..)
        .map(|number| format!("cloudtaser-shield-{number}"))
        .filter(|name| !has_volume(spec, name));
    let mut devices = Vec::new();
    for (index, volume) in spec.volumes.iter().flatten().enumerate() {
        if !shielded.iter().any(|one| one.name == volume.name) {
            continue;
        }
        let inline_name = match inline_volume_for(spec, &volume.name) {
            Some(inline) => inline.name.clone(),
            None if containers_mounting(spec, &volume.name).next().is_none() => continue,
            None => {
                let name = free_names.next().unwrap_or_default();
                add_inline_volume(&mut patch, index, volume, &name);
                name
            }
        };
        move_mounts(&mut patch, spec, &volume.name, &inline_name);
        devices.push(json!({ "name": volume.name, "devicePath": format!("/dev/{inline_name}") }));
    }
    if !devices.is_empty() {
        add_step(&mut patch, spec, devices, limits, wrapper);
        steps::add_pull_secrets(&mut patch, spec, wrapper);
    }
    patch.finish()
}

fn add_inline_volume(patch: &mut PatchBuilder, index: usize, volume: &Volume, name: &str) {
    let volumes = Location::spec().at("volumes");
    let is_read_only = volume
        .persistent_volume_claim
        .as_ref()
        .is_some_and(|source| source.read_only == Some(true));
    if is_read_only {
        // The mount is read-only instead. The disk has to take a journal's replay, and may serve another pod too.
        patch.remove(volumes.at(index).at("persistentVolumeClaim").at("readOnly"));
    }
    let source = json!({ "driver": DRIVER, "readOnly": is_read_only, "volumeAttributes": { POD_VOLUME_ATTRIBUTE: volume.name } });
    patch.add(volumes.at("-"), json!({ "name": name, "csi": source }));
}

fn move_mounts(patch: &mut PatchBuilder, spec: &PodSpec, from: &str, to: &str) {
    for (list, containers) in [
        ("initContainers", init_containers(spec)),
        ("containers", &spec.containers),
    ] {
        for (index, container) in containers.iter().enumerate() {
            let mounts = Location::spec().at(list).at(index).at("volumeMounts");
            for (number, mount) in container.volume_mounts.iter().flatten().enumerate() {
                if mount.name == from {
                    patch.add(mounts.at(number).at("name"), to);
                }
            }
        }
    }
}

fn add_step(
    patch: &mut PatchBuilder,
    spec: &PodSpec,
    devices: Vec<Value>,
    limits: &[LimitRangeItem],
    wrapper: &Wrapper,
) {
    let list = Location::spec().at("initContainers");
    if let Some(index) = init_containers(spec)
        .iter()
        .position(|container| container.name == DISK_STEP)
    {
        patch.add(list.at(index).at("volumeDevices"), devices);
        return;
    }
    let Some(model) = spec.containers.first() else {
        return;
    };
    let step = json!({
        "name": DISK_STEP,
        "image": wrapper.image,
        "imagePullPolicy": wrapper.pull_policy,
        "args": ["--version"],
        "resources": resources::for_a_step(&model.resources.clone().unwrap_or_default(), limits),
        "volumeDevices": devices,
        "securityContext": steps::security_context_like(spec, model, &[]),
    });
    patch.append(list, spec.init_containers.as_deref(), vec![step]);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patched(mut pod: Value) -> Value {
        let spec: PodSpec = serde_json::from_value(pod["spec"].clone()).unwrap();
        let shielded = Vec::from_iter(
            spec.volumes
                .iter()
                .flatten()
                .filter(|volume| volume.name.starts_with("data")),
        );
        let wrapper = Wrapper {
            image: "wrapper".into(),
            pull_policy: "Always".into(),
            pull_secrets: vec!["ours".into()],
            platforms: Vec::new(),
            image_volume: false,
        };
        json_patch::patch(&mut pod, &build(&spec, &shielded, &[], &wrapper)).unwrap();
        pod
    }

    #[test]
    fn only_the_mounts_of_shielded_claims_move_and_a_second_call_serves_only_what_is_new() {
        let claim = |name: &str| json!({ "name": name, "persistentVolumeClaim": { "claimName": name, "readOnly": true } });
        let container = |volume: &str| json!({ "name": volume, "volumeMounts": [{ "name": volume, "mountPath": "/a", "subPath": "b" }] });
        let mut pod = patched(
            json!({ "spec": { "volumes": [claim("plain"), claim("data"), claim("data-unused")], "containers": [container("plain"), container("data")] } }),
        );
        let spec = &pod["spec"];
        assert_eq!(spec["containers"][0], container("plain"));
        assert_eq!(
            spec["containers"][1]["volumeMounts"],
            json!([{ "name": "cloudtaser-shield-0", "mountPath": "/a", "subPath": "b" }])
        );
        assert_eq!(
            spec["volumes"][1],
            json!({ "name": "data", "persistentVolumeClaim": { "claimName": "data" } })
        );
        assert_eq!(spec["volumes"][3]["csi"]["readOnly"], true);
        assert_eq!(
            spec["initContainers"][0]["volumeDevices"]
                .as_array()
                .unwrap()
                .len(),
            1
        );
        assert_eq!(patched(pod.clone()), pod);

        pod["spec"]["containers"]
            .as_array_mut()
            .unwrap()
            .extend([container("data"), container("data-unused")]);
        let spec = &patched(pod)["spec"];
        assert_eq!(
            [2, 3].map(|index| &spec["containers"][index]["volumeMounts"][0]["name"]),
            ["cloudtaser-shield-0", "cloudtaser-shield-1"]
        );
        assert_eq!(spec["initContainers"].as_array().unwrap().len(), 1);
        assert_eq!(
            spec["initContainers"][0]["volumeDevices"]
                .as_array()
                .unwrap()
                .len(),
            2
        );
    }
}
