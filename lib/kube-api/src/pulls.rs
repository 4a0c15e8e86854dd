//! Stand-ins for pull secrets, and what a pod shows of them.

use std::collections::BTreeSet;

use cloudtaser_docker_config::{
    CONFIG_KEY, PASSWORD_KEY, REGISTRY_KEY, SECRET_TYPE, USERNAME_KEY, normalised,
};
use cloudtaser_protocol::node::PULL_STAND_INS;
use cloudtaser_protocol::stand_ins::{Entry, KeyOrigin};
use cloudtaser_protocol::wire::{Pull, PullKey};
use cloudtaser_protocol::{Invalid, SecretPath, image};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::stand_in::{StandInSpec, non_empty};

/// Followed by a container's name, it is the type of the pod's condition that says what the kubelet last got when it
/// asked for that container's image.
pub const CONDITION_PREFIX: &str = "pull.secrets.cloudtaser.io/";
/// The reasons of that condition.
pub const SERVED: &str = "Served";
pub const REFUSED: &str = "Refused";
pub const UNMATCHED: &str = "NoEntry";

const KEYS: [&str; 4] = [CONFIG_KEY, REGISTRY_KEY, USERNAME_KEY, PASSWORD_KEY];

/// The stand-ins that admission has taken out of a pod's `imagePullSecrets`.
pub fn served_to(pod: &ObjectMeta) -> BTreeSet<&str> {
    let list = pod
        .annotations
        .as_ref()
        .and_then(|annotations| annotations.get(PULL_STAND_INS));
    list.into_iter().flat_map(|list| list.split(',')).collect()
}

pub fn secrets_named_in(spec: &PodSpec) -> impl Iterator<Item = &str> {
    spec.image_pull_secrets
        .iter()
        .flatten()
        .map(|secret| secret.name.as_str())
}

/// Each container's name with its image, and the same for each volume that is an image.
pub fn images_in(spec: &PodSpec) -> Vec<(&str, &str)> {
    let mut images = Vec::new();
    for container in crate::pod::containers(spec) {
        images.extend(
            container
                .image
                .as_deref()
                .map(|image| (container.name.as_str(), image)),
        );
    }
    for container in spec.ephemeral_containers.iter().flatten() {
        images.extend(
            container
                .image
                .as_deref()
                .map(|image| (container.name.as_str(), image)),
        );
    }
    for volume in spec.volumes.iter().flatten() {
        let reference = volume
            .image
            .as_ref()
            .and_then(|image| image.reference.as_deref());
        images.extend(reference.map(|image| (volume.name.as_str(), image)));
    }
    images
}

/// The first container whose image the kubelet cannot pull.
pub fn first_without_image(pod: &Pod) -> Option<&ContainerStatus> {
    let status = pod.status.as_ref()?;
    let mut containers = status
        .init_container_statuses
        .iter()
        .chain(&status.container_statuses)
        .flatten();
    containers.find(|container| {
        let waiting = container
            .state
            .as_ref()
            .and_then(|state| state.waiting.as_ref());
        let reason = waiting.and_then(|waiting| waiting.reason.as_deref());
        matches!(
            reason,
            Some("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull")
        )
    })
}

pub fn condition_of<'a>(pod: &'a Pod, container: &str) -> Option<&'a PodCondition> {
    let mut conditions = pod.status.as_ref()?.conditions.iter().flatten();
    conditions.find(|condition| condition.type_.strip_prefix(CONDITION_PREFIX) == Some(container))
}

/// Checks the parts of a spec that concern pulls. Returns nothing for a stand-in of another type.
pub(crate) fn source_of(
    spec: &StandInSpec,
    path: Option<&SecretPath>,
    entries: &[Entry],
) -> Result<Option<Pull>, Invalid> {
    let registry = non_empty(spec.registry.as_deref()).unwrap_or_default();
    if !spec.is_for_pulls() {
        if non_empty(spec.secret_type.as_deref())
            .is_some_and(|name| !name.eq_ignore_ascii_case("Opaque"))
        {
            return Err(Invalid(format!(
                "spec.type: only {SECRET_TYPE} has a meaning here. Leave any other out"
            )));
        }
        if !registry.is_empty() {
            return Err(Invalid(format!(
                "spec.registry: it is only for a pull secret. Set spec.type: {SECRET_TYPE}"
            )));
        }
        return Ok(None);
    }
    if !registry.is_empty() && !image::is_grantable(&normalised(registry)) {
        return Err(Invalid(
            "spec.registry: write it like registry.example.eu, perhaps with a port and a path"
                .into(),
        ));
    }
    let mut paths = BTreeSet::from_iter(path);
    let mut keys = Vec::new();
    for entry in entries {
        let key = &entry.key;
        let KeyOrigin::Field { path, field } = &entry.origin else {
            return Err(Invalid(format!(
                "spec.keys.{key}: a pull secret has no template or certificate. Name a field"
            )));
        };
        if !KEYS.contains(&key.as_str()) {
            return Err(Invalid(format!(
                "spec.keys.{key}: a pull secret has no such key. Name one of {}",
                KEYS.join(", ")
            )));
        }
        paths.insert(path);
        keys.push(PullKey {
            key: key.clone(),
            field: field.clone(),
            base64: entry.base64,
        });
    }
    let [path] = Vec::from_iter(paths)[..] else {
        return Err(Invalid(
            "spec.keys: a pull secret's keys are all in one path. Make a stand-in for each path"
                .into(),
        ));
    };
    Ok(Some(Pull {
        image: String::new(),
        path: path.to_string(),
        registry: registry.into(),
        keys,
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn check(mut spec: Value) -> Result<Option<Pull>, String> {
        let fields = spec.as_object_mut().unwrap();
        fields.entry("type").or_insert(SECRET_TYPE.into());
        let stand_in = from_value::<StandInSpec>(spec)
            .unwrap()
            .check("pull")
            .map_err(|error| error.to_string())?;
        Ok(stand_in.pull().cloned())
    }

    #[test]
    fn a_pull_secret_has_one_path_and_only_its_own_keys() {
        let renamed =
            json!({ "keys": { ".dockerconfigjson": { "path": "kv/a", "field": "config" } } });
        assert_eq!(check(renamed).unwrap().unwrap().path, "kv/a");
        assert_eq!(check(json!({ "type": "Opaque", "path": "kv/a" })), Ok(None));
        for (spec, place) in [
            (json!({ "type": "docker", "path": "kv/a" }), "spec.type"),
            (
                json!({ "type": "", "path": "kv/a", "registry": "r.example" }),
                "spec.registry",
            ),
            (
                json!({ "path": "kv/a", "registry": "r.example, s.example" }),
                "spec.registry",
            ),
            (
                json!({ "path": "kv/a", "keys": { "token": {} } }),
                "spec.keys.token",
            ),
            (
                json!({ "path": "kv/a", "keys": { "password": { "template": "x" } } }),
                "spec.keys.password",
            ),
            (
                json!({ "path": "kv/a", "keys": { "password": { "path": "kv/b" } } }),
                "spec.keys:",
            ),
        ] {
            assert!(check(spec).unwrap_err().starts_with(place), "{place}");
        }
    }
}
