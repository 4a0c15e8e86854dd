//! Finds the Secrets and ConfigMaps that a pod names.

use std::collections::BTreeSet;

use cloudtaser_kube_api::pod::containers;
use cloudtaser_kube_api::{pulls, secret_references};
use k8s_openapi::api::core::v1::{EnvFromSource, EnvVarSource, KeyToPath, PodSpec, Volume};
use serde_json::json;

/// Where the settings of the various storage drivers name a Secret.
const DRIVER_SECRET_POINTERS: [&str; 3] = [
    "/secretRef/name",
    "/nodePublishSecretRef/name",
    "/secretName",
];

/// One Secret in a volume.
pub struct VolumeSecret<'a> {
    pub name: String,
    /// If it is empty, each key becomes a file.
    pub items: &'a [KeyToPath],
    pub optional: Option<bool>,
    pub default_mode: Option<i32>,
}

/// The names of the Secrets whose values reach a container.
pub fn secrets_for_containers(pod: &PodSpec) -> BTreeSet<String> {
    let names = secret_references::in_pod(pod).into_iter();
    names
        .filter(|name| !name.is_empty())
        .map(String::from)
        .collect()
}

pub fn pull_secrets(pod: &PodSpec) -> BTreeSet<String> {
    let names = pulls::secrets_named_in(pod);
    names
        .filter(|name| !name.is_empty())
        .map(String::from)
        .collect()
}

/// These have to stay, since the kubelet itself reads them.
pub fn storage_drivers_secrets(pod: &PodSpec) -> impl Iterator<Item = String> {
    pod.volumes
        .iter()
        .flatten()
        .filter_map(storage_drivers_secret)
}

/// The names of the ConfigMaps that set variables.
pub fn config_maps(pod: &PodSpec) -> impl Iterator<Item = String> {
    let by_key =
        value_sources(pod).filter_map(|source| Some(&source.config_map_key_ref.as_ref()?.name));
    let whole =
        env_from_sources(pod).filter_map(|source| Some(&source.config_map_ref.as_ref()?.name));
    by_key.chain(whole).filter(|name| !name.is_empty()).cloned()
}

pub fn secrets_in(volume: &Volume) -> Vec<VolumeSecret<'_>> {
    let mut secrets = Vec::new();
    if let Some(secret) = &volume.secret {
        secrets.push(VolumeSecret {
            name: secret.secret_name.clone().unwrap_or_default(),
            items: secret.items.as_deref().unwrap_or_default(),
            optional: secret.optional,
            default_mode: secret.default_mode,
        });
    }
    if let Some(projected) = &volume.projected {
        for secret in projected
            .sources
            .iter()
            .flatten()
            .filter_map(|source| source.secret.as_ref())
        {
            secrets.push(VolumeSecret {
                name: secret.name.clone(),
                items: secret.items.as_deref().unwrap_or_default(),
                optional: secret.optional,
                default_mode: projected.default_mode,
            });
        }
    }
    secrets
}

fn storage_drivers_secret(volume: &Volume) -> Option<String> {
    if volume.secret.is_some() {
        return None;
    }
    // Each driver has a field of its own in the volume, so they are searched as JSON.
    let volume = json!(volume);
    for settings in volume.as_object()?.values() {
        let name = DRIVER_SECRET_POINTERS
            .iter()
            .find_map(|pointer| settings.pointer(pointer)?.as_str());
        if let Some(name) = name {
            return Some(name.to_owned());
        }
    }
    None
}

fn value_sources(pod: &PodSpec) -> impl Iterator<Item = &EnvVarSource> {
    let variables = containers(pod).flat_map(|container| container.env.iter().flatten());
    variables.filter_map(|variable| variable.value_from.as_ref())
}

fn env_from_sources(pod: &PodSpec) -> impl Iterator<Item = &EnvFromSource> {
    containers(pod).flat_map(|container| container.env_from.iter().flatten())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kubelets_secrets_are_told_from_those_of_containers() {
        let pod = json!({
            "imagePullSecrets": [{ "name": "pull" }],
            "containers": [{ "name": "app", "envFrom": [{ "secretRef": { "name": "env" } }] }],
            "volumes": [
                { "name": "a", "secret": { "secretName": "plain" } },
                { "name": "b", "projected": { "sources": [{ "secret": { "name": "projected" } }] } },
                { "name": "c", "csi": { "driver": "d", "nodePublishSecretRef": { "name": "driver" } } },
            ],
        });
        let pod = serde_json::from_value(pod).unwrap();
        assert_eq!(
            Vec::from_iter(secrets_for_containers(&pod)),
            ["env", "plain", "projected"]
        );
        assert_eq!(Vec::from_iter(pull_secrets(&pod)), ["pull"]);
        assert_eq!(Vec::from_iter(storage_drivers_secrets(&pod)), ["driver"]);
    }
}
